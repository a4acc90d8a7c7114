"""Errors that name a bad value's place. Passes only detect faults; this looks for them after."""

from collections.abc import Iterable
from typing import Any, NoReturn

import jax
import numpy as np

from .._numerics.rows import Block
from .._numerics.tracing import float_dtype
from .schema import NON_NEGATIVE, REALS, AbstractDomain, Classes, Schema

_SEARCH_ENTRIES = 1 << 22
_SAMPLE_ROWS = 256


def refuse_labels(labels: np.ndarray, domain: Classes, place: str = "") -> NoReturn:
    """Raise the error for labels that are not `0..K-1`."""
    found = sorted(
        set(labels.ravel().tolist()), key=lambda label: (str(type(label)), label != label or label)
    )
    shown = ", ".join(map(repr, found[:12])) + (", ..." if len(found) > 12 else "")
    raise ValueError(f"{place}y holds the labels {shown}, but they must be {domain.rule}.")


def _first_outside(domain: AbstractDomain, array: Any, live: np.ndarray) -> tuple[int, ...] | None:
    step = max(_SEARCH_ENTRIES // max(array[:1].size, 1), 1)
    for start in range(0, len(array), step):
        with np.errstate(over="ignore", invalid="ignore"):
            bad = ~domain.contains(np.asarray(array[start : start + step], float_dtype()))
        bad[~live[start : start + step]] = False
        if bad.any():
            row, *rest = np.unravel_index(bad.argmax(), bad.shape)
            return (start + int(row), *map(int, rest))
    return None


def _refuse_bad_values(schema: Schema, block: Block, place: str) -> None:
    live = np.ones(len(block.x), bool) if block.weight is None else block.weight != 0
    for name, array, domain in (
        ("sample_weight", block.weight, NON_NEGATIVE),
        ("y", block.y, schema.labels),
        ("offset", block.offset, REALS),
        ("X", block.x, schema.features),
    ):
        index = None if array is None or domain is None else _first_outside(domain, array, live)
        if index is None:
            continue
        value = array[index[0] : index[0] + 1][(0, *index[1:])]
        where = f"row {index[0]}" + "".join(f", column {column}" for column in index[1:])
        found = f"{place}{name}[{', '.join(map(str, index))}] ({where}) is {_show(value)}"
        if isinstance(domain, Classes):
            if array.ndim == 1:
                refuse_labels(array[live], domain, f"{found}: ")
            domain = domain.soft
        assert domain is not None
        rule = f"{domain.rule} in {float_dtype()}" if domain == REALS else domain.rule
        fix = (
            "" if name == "sample_weight" else " Mend or drop the row, or give it sample_weight 0."
        )
        raise ValueError(f"{found}, but the values of {name} must be {rule}.{fix}")


def _show(value: Any) -> str:
    return (
        "NaN" if np.isnan(value) else "infinite (inf)" if np.isinf(value) else f"{float(value):g}"
    )


def refuse_bad_data(schema: Schema, batches: Iterable[Block], *, numbered: bool) -> None:
    """Raise `ValueError` for the first fault in the data, if there is one."""
    weighted, classes = False, set()
    for number, block in enumerate(batches):
        block = Block(*(np.asarray(a) if isinstance(a, jax.Array) else a for a in block))
        _refuse_bad_values(schema, block, f"Batch {number}: " if numbered else "")
        live = np.ones(len(block.x), bool) if block.weight is None else block.weight != 0
        weighted |= bool(live.any())
        if isinstance(schema.labels, Classes):
            y = block.y[live]
            classes.update((np.unique(y) if y.ndim == 1 else np.flatnonzero(y.any(0))).tolist())
    if not weighted:
        raise ValueError("All sample weights are zero, so there are no rows to fit.")
    if len(classes) == 1:
        raise ValueError(
            f"Only one class has rows (class {int(classes.pop())}), but a classifier needs rows in "
            "at least two classes."
        )


def require_resolvable(block: Block) -> None:
    """Refuse a host column whose variation would vanish on the way to float32.

    A sample of the rows clears almost every column; the few that it doesn't are read whole.
    """
    x, dtype = block.x, float_dtype()
    wider = x.dtype.itemsize > dtype.itemsize or (
        x.dtype.kind in "iu" and x.dtype.itemsize == dtype.itemsize
    )
    if not (wider and isinstance(x, np.ndarray) and x.ndim == 2 and len(x)):
        return
    known = isinstance(block.weight, np.ndarray) or (
        isinstance(block.weight, jax.Array) and not isinstance(block.weight, jax.core.Tracer)
    )
    live = np.flatnonzero(block.weight) if known else np.arange(len(x))
    if not len(live):
        return
    coarse, tiny = 64 * np.finfo(dtype).eps, np.finfo(dtype).tiny / np.finfo(dtype).eps

    def extent(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        low, high = values.min(0).astype(np.float64), values.max(0).astype(np.float64)
        size = np.maximum(-low, high)
        return high - low, size, (size > 0) & (high - low < np.maximum(coarse * size, tiny))

    with np.errstate(invalid="ignore", over="ignore"):
        doubtful = np.flatnonzero(extent(x[live[:: -(-len(live) // _SAMPLE_ROWS)]])[2])
        for column in doubtful:
            spread, size, lost = extent(x[live, column] if known else x[:, column])
            # Differences that small are the source's own rounding, in a column meant as constant.
            if lost and spread > (x.dtype.kind == "f") * 4 * np.finfo(np.float64).eps * size:
                raise ValueError(
                    f"X's column {column} varies by {spread:.3g} around {size:.3g}, which {dtype} "
                    "can't resolve. Subtract the column's mean and rescale it, or turn on float64 "
                    "with jax.config.update('jax_enable_x64', True)."
                )
