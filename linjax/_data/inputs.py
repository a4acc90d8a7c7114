"""Turn what users pass into rows: check shapes and dtypes, and choose the back end."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from .._backend import as_result, float_dtype, is_eager, is_host, is_on_host
from .batches import Batches, is_batches
from .design import is_sparse
from .faults import refuse_labels
from .host import HostRows, block_dtype
from .multilabel import ADVICE, SeveralLabels, with_one_label
from .names import Names, aligned, column_names, names_to_read
from .padding import extended
from .resolution import Resolution
from .rows import AbstractRows, Block
from .schema import Classes, LabelMatrix, Schema
from .sharded import traced_rows
from .sparse import AbstractSparse, HostSparse, TracedSparse

# Host arrays of this many entries go to an accelerator, if that is the default device. The host
# fits fewer before a program would be compiled, and more may not fit in the accelerator's memory.
_ACCELERATED_ENTRIES = range(2**26, 2**30)


def as_array(name: str, value: Any) -> Any:
    """`value` as a JAX or NumPy array of real numbers, with no copy where none is needed."""
    if hasattr(value, "nse"):
        return value.todense()
    return _real(name, value.toarray() if scipy.sparse.issparse(value) else _converted(name, value))


def owned(name: str, value: Any) -> Any:
    """`value` as floats for a model to keep: a copy, since JAX may share a NumPy array's memory."""
    array = as_array(name, value)
    if not (is_eager() and is_on_host(array)):
        return jnp.asarray(
            array if isinstance(array, jax.Array) else np.array(array), float_dtype()
        )
    with np.errstate(over="ignore"):
        return as_result(np.array(array, float_dtype()))


def as_design(X: Any) -> Any:
    """The features as an array, or as a sparse matrix if they are SciPy's, `BCOO` or `BCSR`."""
    if isinstance(X, AbstractSparse):
        return X
    if scipy.sparse.issparse(X) and X.ndim == 2:
        return _real("X", HostSparse.of(X))
    if not hasattr(X, "nse") or X.ndim != 2 or X.n_batch or X.n_dense:
        return as_array("X", X)
    X = X.to_bcoo() if hasattr(X, "to_bcoo") else X
    if not (is_eager() and is_on_host(X.data)):
        return _real("X", TracedSparse.of(X.data, X.indices[:, 0], X.indices[:, 1], X.shape))
    entries, index = np.asarray(X.data, np.float64), np.asarray(X.indices)
    inside = (index < X.shape).all(1)
    return as_design(scipy.sparse.coo_array((entries[inside], tuple(index[inside].T)), X.shape))


def _real(name: str, array: Any) -> Any:
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        text = array.dtype.kind in "OSU" and any(isinstance(a, str | bytes) for a in array.flat)
        raise TypeError(
            f"{name} must hold real numbers, but has dtype {array.dtype}"
            f"{' and holds text' if text else ''}. Encode text, dates and categories as numbers."
        )
    return array


def _converted(name: str, value: Any) -> Any:
    """An array of any dtype, in which missing values are NaN."""
    if isinstance(value, jax.Array | np.memmap):
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.where(value.mask, np.nan, as_array(name, value.data))
    if hasattr(value, "iloc"):
        return _from_pandas(name, value)
    if column_names(value):
        return _from_arrow(name, value)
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


def _from_arrow(name: str, table: Any) -> np.ndarray:
    """A polars or Arrow table, which as a whole would turn dates into numbers unasked."""
    columns = ((label, table[label]) for label in column_names(table) or ())
    return np.stack([as_array(f"{name}'s column {label!r}", column) for label, column in columns]).T


def _from_objects(array: np.ndarray) -> np.ndarray:
    """Numbers held as objects become floats. Text stays, even if it spells a number."""
    if array.dtype != object or any(issubclass(t, str | bytes) for t in set(map(type, array.flat))):
        return array
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError):
        return array


def is_missing(value: Any) -> bool:
    """Whether a value is None, NaN, NaT or pandas' NA."""
    same = value == value
    return value is None or not (isinstance(same, bool | np.bool_) and same)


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
        if y.ndim == 2 and y.shape[1] > 1:
            if labels.soft is None:
                hint = f". This model takes no soft labels: use y.argmax(1). {ADVICE}"
                return _for_each_row("y", y, size, hint)
            meaning = f"({size},) labels or ({size}, {labels.count}) soft labels. {ADVICE}"
            require_shape("y", y, (size, labels.count), meaning)
            return y
    if isinstance(labels, LabelMatrix):
        y, shape = as_array("y", y), (size, labels.count)
        y = y[:, None] if y.ndim == labels.count == 1 else y
        require_shape("y", y, shape, f"{shape}: 0 or 1 for each row and label")
        return y
    return _for_each_row("y", y, size)


def _offsets(schema: Schema, offset: Any, size: int) -> Any:
    """One value for each row, or for a classifier one for each row and class."""
    classes = schema.labels.count if isinstance(schema.labels, Classes) else None
    if offset is None or classes is None or (classes == 2 and np.shape(offset)[1:] in ((), (1,))):
        return _for_each_row("offset", offset, size)
    offset, shape = as_array("offset", offset), (size, classes)
    require_shape("offset", offset, shape, f"{shape}: one value for each row and class")
    return offset


def readable(array: Any) -> Any:
    """`array` as NumPy's if its values are on the host, so that using it compiles nothing."""
    return np.asarray(array) if is_eager() and is_on_host(array) else array


def as_rows(X: Any, *others: Any) -> tuple[Any, ...]:
    """Features of shape `(..., d)`, and arrays with those leading axes, with one such axis."""
    x = X if hasattr(X, "shape") else as_array("X", X)
    lead = x.shape[:-1]
    if len(x.shape) in (0, 2) or (
        x.ndim == 1 and np.shape(others[0]) == x.shape
    ):  # Or a lone column.
        return x, *others

    def flat(name: str, value: Any) -> Any:
        array = readable(as_array(name, value))
        require_shape(name, array, (*lead, ...), f"{lead}: one value for each row of X")
        return array.reshape(-1, *array.shape[len(lead) :])

    named = zip(("y", "sample_weight", "offset"), others, strict=True)
    return flat("X", x), *(value if value is None else flat(name, value) for name, value in named)


def read_block(schema: Schema, X: Any, y: Any, weight: Any = None, offset: Any = None) -> Block:
    """Arrays whose shapes agree with each other and with the schema."""
    x = as_design(X)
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
        _offsets(schema, offset, size),
    )


def rows_of(block: Block, *, sparse: bool = False) -> AbstractRows:
    """The block's rows, with no stages yet, on the back end that suits where its features are.

    Sparse features stay sparse only if the reader takes `sparse` blocks.
    """
    x = block.x
    if is_eager() and not isinstance(x, TracedSparse) and is_on_host(x) and not _is_accelerated(x):
        return _host_rows(_to_host(block), sparse)
    if isinstance(x, HostSparse):
        places = x.matrix.tocoo()
        block = block._replace(x=TracedSparse(places.data, places.row, places.col, x.shape))
    return traced_rows(jax.tree.map(_narrowed, block), **_form(block, sparse))


def _host_rows(block: Block, sparse: bool) -> HostRows:
    return HostRows((block,), block_dtype(block.x), **_form(block, sparse))


def _form(block: Block, sparse: bool) -> dict[str, Any]:
    return {
        "width": math.prod(block.x.shape[1:]),
        "soft": block.y is not None and block.y.ndim == 2,
        "sparse": is_sparse(block.x) and sparse,
        "densify": is_sparse(block.x) and not sparse,
    }


def _is_accelerated(x: Any) -> bool:
    if is_host() or type(x) is not np.ndarray or x.size not in _ACCELERATED_ENTRIES:
        return False
    return not is_on_host(jax.device_put(0))


def _to_host(block: Block) -> Block:
    if isinstance(x := block.x, TracedSparse):
        entries, *places = map(np.asarray, (x.entries, x.row, x.column))
        block = block._replace(
            x=as_design(scipy.sparse.coo_array((entries, tuple(places)), x.shape))
        )
    return Block(*(np.asarray(a) if isinstance(a, jax.Array) else a for a in block))


def _narrowed(array: Any) -> Any:
    return extended(array, len(array)) if isinstance(array, np.ndarray) else array


def read_rows(
    schema: Schema,
    X: Any,
    y: Any,
    weight: Any = None,
    offset: Any = None,
    *,
    fitting: bool = True,
    names: Names | None = None,
    read: Callable[..., Block] = read_block,
) -> AbstractRows:
    """The rows of arrays or batches, with the schema as their first stage.

    For `fitting`, a column is refused if the fit would take it for a constant. Frames are
    aligned with the model's `names`, or else with the first batch.
    """
    resolution = Resolution(schema) if fitting else None
    # A minibatch of successes and failures could look like several labels, so `loss` allows it.
    one_label = isinstance(schema.labels, Classes) and (fitting or schema.labels.count > 2)
    if not is_batches(X, y):
        names = names_to_read(X, names, fitting)
        block = read(schema, aligned(X, names), y, weight, offset)
        if not len(block.x):
            raise ValueError("X has no rows.")
        rows = rows_of(with_one_label(block) if one_label else block, sparse=schema.sparse)
        if resolution is not None:
            resolution.add(rows.data if isinstance(rows, HostRows) else block)
            resolution.require()
        return dataclasses.replace(rows, names=names).then(schema)

    def read_batch(x: Any, *others: Any) -> Block:
        nonlocal names, fitting
        names, fitting = names_to_read(x, names, fitting), False
        return _to_host(read(schema, aligned(x, names), *others))

    batches = Batches(X, read_batch, [resolution] * fitting + [SeveralLabels()] * one_label)
    if weight is not None or offset is not None:
        raise TypeError("With batches, put weights and offsets in each: (X, y, weight, offset).")
    if not is_eager():
        raise TypeError(
            "Batches are read from Python, so they can't be used under jit, grad or vmap. Pass X "
            "and y as arrays, which may be sharded."
        )
    first = _host_rows(next(block for block in batches if len(block.x)), schema.sparse)
    return dataclasses.replace(first, batches=batches, names=names).then(schema)
