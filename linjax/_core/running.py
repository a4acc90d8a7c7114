"""Run a model's private methods on users' data, on its back end, and report what they found."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.core import Tracer

from .._backend import (
    call_on_host,
    is_eager,
    known,
    single_threaded_blas,
    xp,
)
from .._data.design import finite_rows
from .._data.faults import refuse_bad_data
from .._data.host import HostRows
from .._data.inputs import as_array, as_design, readable, require_shape, rows_of
from .._data.names import aligned
from .._data.rows import AbstractRows, Block
from .._data.schema import REALS, Schema
from .._data.sharded import call_on_mesh, map_on_mesh
from .._data.stacks import predictor_for
from .._data.traced import TracedRows
from .solution import Solution, Status, code

T = TypeVar("T")

# Past this many features, products and factorisations outside the passes need BLAS's threads.
_LARGE_WIDTH = 1024


def run(function: Callable[..., T], rows: AbstractRows, *args: Any) -> T:
    """`function(rows, *args)`: on NumPy for host rows, and otherwise as one JAX program."""
    if isinstance(rows, TracedRows):
        return call_on_mesh(function, rows, *args)
    large = rows.width > _LARGE_WIDTH and not rows.sparse
    with contextlib.nullcontext() if large else single_threaded_blas():
        return call_on_host(lambda *args: function(rows, *args), *args)


def report(solution: Solution[T], schema: Schema, rows: AbstractRows | None) -> Solution[T]:
    """The solution for a user, whose model has the names of the rows' columns.

    It raises or warns if the status is concrete, naming the first bad value if there is one.
    """
    if rows is not None and hasattr(solution.model, "_named"):
        solution = dataclasses.replace(solution, model=solution.model._named(rows.names))  # pyright: ignore[reportAttributeAccessIssue]
    status = code(solution.status)
    if isinstance(status, Tracer) or (worst_code := np.asarray(status).max()) == code(
        Status.converged
    ):
        return solution
    if worst_code > code(Status.separable):
        raise_data_error(schema, rows)
    return solution.check()


def raise_data_error(schema: Schema, rows: AbstractRows | None) -> None:
    """Raise `ValueError` for the first bad value in the data. Traced data is not searched."""
    if isinstance(rows, HostRows):
        refuse_bad_data(schema, rows.batches, numbered=rows.size is None)
    elif isinstance(rows, TracedRows):
        data = jax.lax.stop_gradient(rows.data)
        if not any(isinstance(array, Tracer) for array in jax.tree.leaves(data)):
            refuse_bad_data(schema, [data], numbered=False)


def per_row(method: Callable[..., Any], model: Any, X: Any, *, offset: Any = None) -> Any:
    """`method(model._predictor(), x)` of blocks of rows `x`, for `X` with any leading axes.

    An `offset` for each row is passed on as a third argument. The results of a row that is not
    finite are NaN, or -1 for a label. An eager call raises on a value outside a restricted range.
    """
    x, schema = as_design(aligned(X, getattr(model, "feature_names", None))), model._schema
    width = schema.width
    if width is not None:
        require_shape("X", x, (..., width), f"(..., {width}), since the model has {width} features")
    lead = x.shape[:-1] if width is not None or x.ndim == 1 else x.shape[:1]
    if len(lead) != 1:
        x = readable(x).reshape(-1, x.shape[-1])
    if offset is not None:
        offset = readable(as_array("offset", offset))
        require_shape("offset", offset, (*lead, ...), f"{lead}: one value for each row of X")
        offset = offset.reshape(-1, *offset.shape[len(lead) :])
    rows = rows_of(Block(x, offset=offset), sparse=schema.sparse)
    call = map_on_mesh if isinstance(rows, TracedRows) else run
    values = call(_map_rows, rows, method, model, lead)  # pyright: ignore[reportArgumentType]
    if schema.features != REALS and is_eager() and _has_nan(values):
        raise_data_error(Schema(width, None, schema.features), rows)
    return values


def _map_rows(rows: AbstractRows, method: Callable[..., Any], model: Any, lead: tuple) -> Any:
    features = model._schema.features

    def of_block(block: Block, predictor: Any) -> Any:
        x = features.marked(block.x)
        values = method(predictor, x, *(() if block.offset is None else (block.offset,)))
        finite = finite_rows(x)
        if known(finite.all()):
            return values
        spoilt = {"i": -1, "b": True}.get(values.dtype.kind, xp.nan)
        return xp.where(finite.reshape(-1, *(1,) * (values.ndim - 1)), values, spoilt)

    values = rows.map(of_block, predictor_for(rows, model))
    return values.reshape(lead + values.shape[1:])


def _has_nan(values: Any) -> bool:
    """Whether some result is NaN, or the label -1 that stands for it."""
    values = readable(values)
    return bool((values < 0 if values.dtype.kind == "i" else values != values).any())
