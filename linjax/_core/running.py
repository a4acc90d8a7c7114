"""Run a model's private methods on users' data, and report what they found."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

from .._numerics import blas
from .._numerics.chunks import LazyArray
from .._numerics.device import DeviceRows
from .._numerics.host import HostRows
from .._numerics.rows import AbstractRows, Block
from .._numerics.sharded import ShardedRows, on_mesh
from .._numerics.tracing import Boxed, attach, float_dtype, is_eager, precise
from .faults import refuse_bad_data
from .inputs import as_array, on_host, on_one_device, require_shape, rows_of
from .schema import REALS, Schema
from .solution import Solution, Status, code

T = TypeVar("T")

# Past this many rows and features, factorisations gain more from threads than the passes lose.
_LARGE_WIDTH = 1024
_LARGE_LAYER = 2**20


@functools.partial(jax.jit, static_argnums=0)
@precise
def _traced(function: Callable[..., T], rows: DeviceRows, args: Boxed[Any]) -> Boxed[T]:
    return Boxed(function(rows, *args.value))


def run(function: Callable[..., T], rows: AbstractRows, *args: Any) -> T:
    """`function(rows, *args)`: from Python for host rows, else as one compiled program."""
    if isinstance(rows, HostRows):
        if function is _call_on_blocks or min(rows.width, rows.size or rows.width) > _LARGE_WIDTH:
            return function(rows, *on_one_device(args))
        with blas.single_threaded():
            return function(rows, *on_one_device(args))
    assert isinstance(rows, DeviceRows)
    return on_mesh(functools.partial(_traced, function), rows, Boxed(args)).value


def report(solution: Solution[T], schema: Schema, rows: AbstractRows | None) -> Solution[T]:
    """Raise or warn if the status is concrete, naming the first bad value if there is one."""
    status = code(solution.status)
    if isinstance(status, Tracer) or int(status) == code(Status.converged):
        return solution
    if int(status) > code(Status.separable):
        explain(schema, rows)
    return solution.check()


def explain(schema: Schema, rows: AbstractRows | None) -> None:
    """Raise the error for the first fault in the data, if it has values and has one."""
    if isinstance(rows, HostRows):
        refuse_bad_data(schema, rows.batches, numbered=rows.size is None)
    elif isinstance(rows, DeviceRows):
        data = lax.stop_gradient(rows.data)
        if not any(isinstance(array, Tracer) for array in jax.tree.leaves(data)):
            refuse_bad_data(schema, [data], numbered=False)


def _call(block: Block, method: Callable[..., T], model: Boxed[Any]) -> T:
    x, features = block.x.astype(float_dtype()), model.value._schema.features
    x = jnp.where(features.contains(x), x, jnp.nan)
    return method(model.value, x, *(() if block.offset is None else (block.offset,)))


def _call_on_blocks(rows: AbstractRows, method: Callable[..., T], model: Any) -> T:
    return rows.map(_call, jax.tree_util.Partial(method), Boxed(model))


def per_row(
    method: Callable[..., Any], model: Any, X: Any, *, offset: Any = None, on_device: bool = True
) -> Any:
    """`method(model, x)` of rows `x`, for `X` with any leading axes; in blocks on the host.

    An `offset` for each row is passed on as a third argument. Without `on_device` the result may
    be a NumPy array. An eager call raises on a value outside a model's restricted range.
    """
    x, schema = as_array("X", X), model._schema
    width = schema.width
    if width is not None:
        require_shape("X", x, (..., width), f"(..., {width}), since the model has {width} features")
    lead = x.shape[:-1] if width is not None or x.ndim == 1 else x.shape[:1]
    if len(lead) != 1:
        x = x.reshape(-1, x.shape[-1])
    if offset is not None:
        offset = as_array("offset", offset)
        require_shape("offset", offset, lead, f"{lead}: one value for each row of X")
        offset = offset.reshape(-1)
    if isinstance(x, LazyArray) or (is_eager() and on_host(x) and len(x)):
        values = run(_call_on_blocks, rows_of(Block(x, offset=offset)), method, model)
    else:
        values = run(_call_whole, rows_of(Block(jnp.asarray(x), offset=offset)), method, model)
    if schema.features != REALS and is_eager() and _has_gaps(values):
        explain(Schema(width, None, schema.features), rows_of(Block(x)))
    values = values.reshape(lead + values.shape[1:])
    return jax.device_put(values) if on_device and isinstance(values, np.ndarray) else values


def _has_gaps(values: Any) -> bool:
    """Whether some result is NaN, or the label -1 that stands for it."""
    values = np.asarray(values)
    return bool((values < 0 if values.dtype.kind == "i" else np.isnan(values)).any())


def _call_whole(rows: DeviceRows, method: Callable[..., Any], model: Any) -> Any:
    """As a layer: one plain expression, which XLA can fuse and shard with what surrounds it."""
    if isinstance(rows, ShardedRows) and rows.axes:
        return _call_on_blocks(rows, method, model)
    x, offset = rows.data.x.astype(float_dtype()), rows.data.offset
    if model._schema.features != REALS or x.ndim != 2:
        return _call(rows.data, method, Boxed(model))
    values = method(model, x, *(() if offset is None else (offset,)))
    # The results of a row that is not finite are spoilt afterwards, since its mending is a copy.
    bad = ~jnp.isfinite(lax.stop_gradient(x) @ jnp.full(x.shape[1], 2.0**-32, x.dtype))
    bad = jnp.expand_dims(bad, range(1, values.ndim))
    values = jnp.where(bad, {"i": -1, "b": True}.get(values.dtype.kind, jnp.nan), values)
    # Under `jax.export` the size may be a symbol.
    if isinstance(rows, ShardedRows) or not isinstance(x.size, int) or x.size <= _LARGE_LAYER:
        return values
    # Each step of it would cross main memory, so only the derivative is left to it.
    fixed, boxed = lax.stop_gradient((rows, Boxed(model)))
    return attach(_call_on_blocks(fixed, method, boxed.value), values)
