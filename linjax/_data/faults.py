"""Errors that name a bad value's place. Passes only detect faults; this looks for them after."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from .._backend import float_dtype
from .design import dense, is_sparse
from .rows import Block
from .schema import NON_NEGATIVE, REALS, AbstractDomain, Classes, Schema

_SEARCH_ENTRIES = 1 << 22
_SHOWN_LABELS = 12


def refuse_labels(labels: np.ndarray, domain: Classes, place: str = "") -> NoReturn:
    """Raise the error for labels that are not `0..K-1`."""
    if labels.dtype.kind in "biuf":
        found = [f"{label:.8g}" for label in np.unique(labels)[: _SHOWN_LABELS + 1].tolist()]
    else:
        values = labels.ravel().tolist()  # Objects may be NumPy's strings, whose repr says so.
        found = sorted({repr(str(value) if isinstance(value, str) else value) for value in values})
    shown = ", ".join(found[:_SHOWN_LABELS]) + (", ..." if len(found) > _SHOWN_LABELS else "")
    raise ValueError(f"{place}y holds the labels {shown}, but they must be {domain.rule}.")


def _fetched(array: Any) -> Any:
    """A JAX array as NumPy, unless it is a table on several devices or is in several processes."""
    if not isinstance(array, jax.Array) or not array.is_fully_addressable:
        return array
    return np.asarray(array) if array.ndim == 1 or len(array.devices()) == 1 else array


def row_of(array: Any, row: int) -> np.ndarray:
    """One row, as a batch of one. From a sharded array it is the only row that travels."""
    if isinstance(array, jax.Array):
        return np.asarray(_picked(array, row))
    return np.asarray(dense(array[np.array([row])]))


@jax.jit
def _picked(array: jax.Array, row: int) -> jax.Array:
    chosen = jnp.expand_dims(jnp.arange(len(array)) == row, range(1, array.ndim))
    return jnp.where(chosen, array, 0).sum(0, keepdims=True)


@functools.partial(jax.jit, static_argnums=0)
def _first_bad_row(domain: AbstractDomain, array: Any, weight: Any) -> jax.Array:
    """The position of the first row that is outside the domain, or the length if none is."""
    good = domain.contains(array.astype(float_dtype())).all(tuple(range(1, array.ndim)))
    good = good if weight is None else good | (weight == 0)
    return jnp.where(good, len(array), jnp.arange(len(array))).min()


def _suspects(domain: AbstractDomain, array: Any, weight: Any) -> Iterator[tuple[int, Any, Any]]:
    """Runs of rows that may hold the first bad value: their start, values and deleted rows."""
    if is_sparse(array):
        rows = np.asarray(array.by_row(np.arange(len(array))))
        with np.errstate(over="ignore"):
            bad = rows[~domain.contains(np.asarray(array.entries, float_dtype()))]
        for row in np.unique(bad if weight is None else bad[np.asarray(weight)[bad] != 0])[:1]:
            yield int(row), row_of(array, row), False
        return
    if isinstance(array, jax.Array) or isinstance(weight, jax.Array):
        if (row := int(_first_bad_row(domain, array, weight))) < len(array):
            yield row, row_of(array, row), False
        return
    step = max(_SEARCH_ENTRIES // max(array[:1].size, 1), 1)
    for start in range(0, len(array), step):
        rows = slice(start, start + step)
        yield start, array[rows], weight is not None and weight[rows] == 0


def _first_outside(domain: AbstractDomain, array: Any, weight: Any) -> tuple[list[int], Any] | None:
    for start, values, deleted in _suspects(domain, array, weight):
        with np.errstate(over="ignore", invalid="ignore"):
            bad = ~domain.contains(np.asarray(values, float_dtype()))
        bad[deleted] = False
        if bad.any():
            row, *columns = map(int, np.unravel_index(bad.argmax(), bad.shape))
            return [start + row, *columns], float(values[row, *columns])
    return None


def _live(array: Any, weight: Any) -> np.ndarray | None:
    """The entries of the rows that count, if this process can read them all."""
    if isinstance(array, jax.Array) or isinstance(weight, jax.Array):
        return None
    return array if weight is None else array[weight != 0]


def refuse_bad_values(schema: Schema, block: Block, place: str = "") -> None:
    """Raise `ValueError` for the first value outside its domain, in a row that counts."""
    for name, array, domain in (
        ("sample_weight", block.weight, NON_NEGATIVE),
        ("y", block.y, schema.labels),
        ("offset", block.offset, REALS),
        ("X", block.x, schema.features),
    ):
        if array is None or domain is None:
            continue
        if (fault := _first_outside(domain, array, block.weight)) is None:
            continue
        index, value = fault
        where = f"row {index[0]}" + "".join(f", column {column}" for column in index[1:])
        found = f"{place}{name}{index} ({where}) is {_show(value)}"
        if isinstance(domain, Classes) and array.ndim == 2:
            domain = domain.soft or domain
        elif isinstance(domain, Classes) and np.isnan(value):
            domain = REALS  # A missing label is no fault of the encoding.
        elif isinstance(domain, Classes) and (labels := _live(array, block.weight)) is not None:
            refuse_labels(labels, domain, f"{found}: ")
        rule = domain.rule + (f" in {float_dtype()}" if domain == REALS and value == value else "")
        fix = "" if array is block.weight else " Mend or drop the row, or give it sample_weight 0."
        raise ValueError(f"{found}, but the values of {name} must be {rule}.{fix}")


def _show(value: float) -> str:
    return "NaN" if np.isnan(value) else "infinite (inf)" if np.isinf(value) else f"{value:.8g}"


def refuse_bad_data(schema: Schema, batches: Iterable[Block], *, numbered: bool) -> None:
    """Raise `ValueError` for the first fault in the data, if there is one."""
    weighted, classes = False, set()
    for number, block in enumerate(batches):
        block = Block(*map(_fetched, block))
        refuse_bad_values(schema, block, f"Batch {number}: " if numbered else "")
        weighted |= bool(len(block.x) if block.weight is None else block.weight.any())
        if isinstance(schema.labels, Classes) and (y := _live(block.y, block.weight)) is not None:
            classes.update((np.unique(y) if y.ndim == 1 else np.flatnonzero(y.any(0))).tolist())
    if not weighted:
        raise ValueError("All sample weights are zero, so there are no rows to fit.")
    if len(classes) == 1:
        raise ValueError(
            f"Only one class has rows (class {int(classes.pop())}), but a classifier needs rows in "
            "at least two classes."
        )
