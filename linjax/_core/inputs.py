"""Turn what users pass into rows: check shapes and dtypes, and choose the runner."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.chunks import LazyArray
from .._numerics.host import HostRows
from .._numerics.rows import AbstractRows, Block
from .._numerics.sharded import device_rows
from .._numerics.tracing import float_dtype, is_eager
from .faults import refuse_labels, require_resolvable
from .schema import Classes, Schema


def as_array(name: str, value: Any) -> Any:
    """`value` as a JAX, NumPy or lazy array of real numbers, with no copy where none is needed."""
    if hasattr(value, "tocsr"):
        raise TypeError(
            f"{name} is sparse, and the core takes dense arrays. The estimators in linjax.sklearn "
            "read a sparse matrix a block at a time."
        )
    if isinstance(value, list | tuple) and not is_eager():
        value = jnp.asarray(value)
    array = value if isinstance(value, jax.Array | LazyArray | np.memmap) else np.asarray(value)
    if array.dtype == object:  # As from a frame that mixes numbers and booleans.
        array = _from_objects(value)
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{name} must hold real numbers, but has dtype {array.dtype}. Encode text and "
            "categories as numbers first, and drop or impute missing values."
        )
    return array


def _from_objects(value: Any) -> np.ndarray:
    """Numbers held as objects, or the objects themselves if some are not numbers."""
    objects = np.asarray(value)
    if any(isinstance(item, str | bytes) for item in objects[:1].flat):
        return objects
    try:
        return objects.astype(np.float64)
    except (TypeError, ValueError):
        return objects


def require_shape(name: str, array: Any, shape: tuple[Any, ...], meaning: str) -> None:
    """Raise `ValueError` unless `array` has `shape`, in chex's notation."""
    try:
        chex.assert_shape(array, shape)
    except AssertionError:
        raise ValueError(f"{name} has shape {array.shape}, but must be {meaning}.") from None


def _for_each_row(name: str, value: Any, size: int) -> Any:
    if value is None:
        return None
    array = as_array(name, value)
    array = array[:, 0] if array.shape == (size, 1) else array
    require_shape(name, array, (size,), f"({size},): one value for each row of X")
    return array


def _labels(schema: Schema, y: Any, size: int) -> Any:
    labels = schema.labels
    if labels is None or y is None:
        if labels is not None or y is not None:
            raise TypeError("This model takes no y." if labels is None else "This model needs y.")
        return None
    if isinstance(labels, Classes):
        try:
            y = as_array("y", y)
        except TypeError:
            refuse_labels(np.asarray(y), labels)
        if labels.soft is not None and y.ndim == 2 and y.shape[1] > 1:
            meaning = f"({size},) labels or ({size}, {labels.count}) soft labels"
            require_shape("y", y, (size, labels.count), meaning)
            return y
    return _for_each_row("y", y, size)


def read_block(schema: Schema, X: Any, y: Any, weight: Any = None, offset: Any = None) -> Block:
    """Arrays whose shapes agree with each other and with the schema."""
    x = as_array("X", X)
    if schema.width is None:
        require_shape("X", x, (None, None, ...), "(rows, features)")
    else:
        meaning = f"(rows, {schema.width}), since the model has {schema.width} features"
        require_shape("X", x, (None, schema.width), meaning)
    size = len(x)
    return Block(
        x,
        _labels(schema, y, size),
        _for_each_row("sample_weight", weight, size),
        _for_each_row("offset", offset, size),
    )


def on_host(x: Any) -> bool:
    """Whether NumPy can read `x` in place."""
    if not isinstance(x, jax.Array):
        return True
    devices = x.sharding.device_set
    return len(devices) == 1 and next(iter(devices)).platform == "cpu"


def rows_of(block: Block) -> AbstractRows:
    """The runner that suits where the block's features are, with no stages yet."""
    x, shape = block.x, block.x.shape[1:]
    soft = block.y is not None and block.y.ndim == 2
    if is_eager() and on_host(x):
        return HostRows((_to_host(block),), shape, math.prod(shape), soft)
    block = block._replace(x=x[:]) if isinstance(x, LazyArray) else block
    return device_rows(jax.tree.map(_narrowed, block), math.prod(shape), soft)


def _to_host(block: Block) -> Block:
    return Block(*(np.asarray(a) if isinstance(a, jax.Array) else a for a in block))


def _narrowed(array: Any) -> Any:
    """JAX would wrap a large int64 around, where a float keeps its size."""
    if isinstance(array, np.ndarray) and array.itemsize > 4:
        with np.errstate(over="ignore"):
            return array.astype(float_dtype(), copy=False)
    return array


def is_batches(X: Any, y: Any) -> bool:
    """Whether `X` yields `(X, y)` batches, as opposed to being an array or a nested list."""
    if (
        y is not None
        or hasattr(X, "shape")
        or not (isinstance(X, Iterable) or hasattr(X, "__getitem__"))
    ):
        return False
    if isinstance(X, list | tuple):
        return bool(X) and isinstance(X[0], list | tuple) and bool(X[0]) and np.ndim(X[0][0]) >= 2
    return True


@dataclasses.dataclass(frozen=True)
class Batches:
    """A user's batches, each checked as it comes."""

    source: Any
    schema: Schema

    def __iter__(self) -> Iterator[Block]:
        empty = True
        for number, batch in enumerate(self.source):
            try:
                block = self._read(batch)
            except (TypeError, ValueError) as error:
                raise type(error)(f"Batch {number}: {error}") from None
            empty &= not len(block.x)
            yield block
        if empty:
            raise ValueError(
                "The batches have no rows. If they had some on an earlier pass, they can be read "
                "only once: pass a list, a loader, or an object whose __iter__ starts afresh."
            )

    def _read(self, batch: Any) -> Block:
        if not isinstance(batch, list | tuple) or not 1 <= len(batch) <= 4:
            raise TypeError("A batch must be a tuple (X, y) or (X, y, sample_weight).")
        block = _to_host(read_block(self.schema, *(*batch, None)[: max(len(batch), 2)]))
        require_resolvable(block)
        return block


def read_rows(
    schema: Schema, X: Any, y: Any, weight: Any = None, offset: Any = None
) -> AbstractRows:
    """The rows of arrays or batches, with the schema as their first stage."""
    if not is_batches(X, y):
        block = read_block(schema, X, y, weight, offset)
        if not len(block.x):
            raise ValueError("X has no rows.")
        require_resolvable(block)
        return rows_of(block).then(schema)
    if isinstance(X, Iterator):
        raise TypeError(
            "The batches are a one-shot iterator, but a fit may need a second pass. Pass a list, a "
            "loader, or an object whose __iter__ starts afresh; or merge Moments.of(batch)."
        )
    if weight is not None or offset is not None:
        raise TypeError("With batches, put weights and offsets in each: (X, y, weight, offset).")
    if not is_eager():
        raise TypeError("Batches are read from Python, so they can't be used under jit or grad.")
    batches = Batches(X, schema)
    first = rows_of(next(block for block in batches if len(block.x)))
    assert isinstance(first, HostRows)
    return dataclasses.replace(first, batches=batches).then(schema)
