"""Turn what users pass into rows: check shapes and dtypes, and choose the runner."""

import dataclasses
import math
from typing import Any, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.chunks import LazyArray
from .._numerics.host import HostRows
from .._numerics.rows import AbstractRows, Block
from .._numerics.sharded import device_rows
from .._numerics.tracing import float_dtype, is_eager
from .batches import Batches, is_batches
from .faults import refuse_labels
from .resolution import Resolution
from .schema import Classes, Schema

T = TypeVar("T")


def as_array(name: str, value: Any) -> Any:
    """`value` as a JAX, NumPy or lazy array of real numbers, with no copy where none is needed."""
    if hasattr(value, "tocsr"):
        raise TypeError(
            f"{name} is sparse, and the core takes dense arrays. The estimators in linjax.sklearn "
            "read a sparse matrix a block at a time."
        )
    array = _converted(name, value)
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        text = array.dtype.kind in "OSU" and any(isinstance(a, str | bytes) for a in array.flat)
        raise TypeError(
            f"{name} must hold real numbers, but has dtype {array.dtype}"
            f"{' and holds text' if text else ''}. Encode text, dates and categories as numbers."
        )
    return array


def _converted(name: str, value: Any) -> Any:
    """An array of any dtype, in which missing values are NaN."""
    if isinstance(value, jax.Array | LazyArray | np.memmap):
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.where(value.mask, np.nan, as_array(name, value.data))
    if hasattr(value, "iloc"):
        return _from_pandas(name, value)
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be an array, with rows of one length: {error}") from None
    return _from_objects(array)


def _from_pandas(name: str, table: Any) -> np.ndarray:
    """NumPy would read mixed or nullable columns as objects, one value at a time."""
    if table.ndim == 1:
        plain = isinstance(table.dtype, np.dtype) or not table.hasnans
        return _from_objects(np.asarray(table) if plain else table.to_numpy(object, na_value=None))
    dtypes = set(table.dtypes)
    if len(dtypes) <= 1 and all(isinstance(d, np.dtype) and d.kind in "biuf" for d in dtypes):
        return np.asarray(table)
    columns = [as_array(f"{name}'s column {label!r}", column) for label, column in table.items()]
    return np.stack(columns).T


def _from_objects(array: np.ndarray) -> np.ndarray:
    """Numbers held as objects become floats. Text stays, even if it spells a number."""
    if array.dtype != object or any(issubclass(t, str | bytes) for t in set(map(type, array.flat))):
        return array
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError):
        return array


def require_shape(name: str, array: Any, shape: tuple[Any, ...], meaning: str) -> None:
    """Raise `ValueError` unless `array` has `shape`, in chex's notation."""
    try:
        chex.assert_shape(array, shape)
    except AssertionError:
        raise ValueError(f"{name} has shape {array.shape}, but must be {meaning}.") from None


def _for_each_row(name: str, value: Any, size: int, hint: str = "") -> Any:
    if value is None:
        return None
    array = as_array(name, value)
    array = array[:, 0] if array.shape == (size, 1) else array
    require_shape(name, array, (size,), f"({size},): one value for each row of X{hint}")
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
        if y.shape == (size, labels.count):
            return _for_each_row("y", y, size, ". This model takes no soft labels: use y.argmax(1)")
    return _for_each_row("y", y, size)


def read_block(schema: Schema, X: Any, y: Any, weight: Any = None, offset: Any = None) -> Block:
    """Arrays whose shapes agree with each other and with the schema."""
    x = as_array("X", X)
    if x.shape == (0,):
        raise ValueError("X has no rows.")
    if schema.width is None:
        require_shape("X", x, (None, None, ...), "(rows, features)")
    else:
        meaning = f"(rows, {schema.width}), since the model has {schema.width} features"
        if x.ndim == 1:
            meaning += ". Use X[:, None] for one feature, or X[None] for one row"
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


def on_one_device(tree: T) -> T:
    """A model that was fitted on a mesh, freed from it for use on this process's own rows."""

    def freed(leaf: Any) -> Any:
        on_mesh = isinstance(leaf, jax.Array) and isinstance(leaf.sharding, jax.NamedSharding)
        return np.asarray(leaf) if on_mesh and jnp.issubdtype(leaf.dtype, jnp.number) else leaf

    return jax.tree.map(freed, tree)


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
    if isinstance(array, np.ndarray) and (array.itemsize > 4 or not array.dtype.isnative):
        with np.errstate(over="ignore"):
            return array.astype(float_dtype(), copy=False)
    return array


def read_rows(
    schema: Schema, X: Any, y: Any, weight: Any = None, offset: Any = None, *, fitting: bool = True
) -> AbstractRows:
    """The rows of arrays or batches, with the schema as their first stage.

    For `fitting`, a column is refused if the fit would take it for a constant.
    """
    resolution = Resolution(schema) if fitting else None
    if not is_batches(X, y):
        block = read_block(schema, X, y, weight, offset)
        if not len(block.x):
            raise ValueError("X has no rows.")
        rows = rows_of(block)
        if resolution is not None:
            resolution.add(rows.data if isinstance(rows, HostRows) else block)
            resolution.require()
        return rows.then(schema)
    batches = Batches(X, lambda *parts: _to_host(read_block(schema, *parts)), resolution)
    if weight is not None or offset is not None:
        raise TypeError("With batches, put weights and offsets in each: (X, y, weight, offset).")
    if not is_eager():
        raise TypeError(
            "Batches are read from Python, so they can't be used under jit, grad or vmap. Pass X "
            "and y as arrays, which may be sharded."
        )
    first = rows_of(next(block for block in batches if len(block.x)))
    assert isinstance(first, HostRows)
    return dataclasses.replace(first, batches=batches).then(schema)
