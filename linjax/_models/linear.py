"""What the models whose leaves are `weight` and `bias` share: a start, a loss and a solver."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._backend import as_result, attach, float_dtype, stop_gradient, xp
from .._convex.family import Point
from .._convex.minimise import Task, minimise
from .._convex.problem import scores_of, weighted
from .._core.model import Options, require_count
from .._core.solution import Model, Solution, Status, conclude, data_status, first_of
from .._data.rows import AbstractRows, Block, as_pytree
from .._numerics.classes import targets
from .._numerics.guarded import positive_or_one
from .._numerics.penalty import penalty

RowLoss = Callable[[Float[Array, "outputs rows"], Block], Float[Array, " rows"]]


def num_outputs(num_classes: int) -> int:
    """Two classes share one linear function."""
    return 1 if require_count("num_classes", num_classes, 2) == 2 else num_classes


def outputs(per_class: Float[Array, "classes ..."]) -> Float[Array, "outputs ..."]:
    """Two classes share one linear function: the difference of theirs."""
    return per_class[1:] - per_class[:1] if len(per_class) == 2 else per_class


def initial(in_features: int, count: int, key: PRNGKeyArray | None) -> tuple[Array, Array]:
    """A weight and a bias: zeros, or with a key, weights that give scores of about unit size."""
    shape = (count, require_count("in_features", in_features, 0))
    weight, bias = as_result((np.zeros(shape, float_dtype()), np.zeros(count, float_dtype())))
    if key is not None:
        weight = jax.random.normal(key, shape, float_dtype()) / in_features**0.5
    return weight, bias  # pyright: ignore[reportReturnType]


def indicators(block: Block, num_classes: int) -> Float[Array, "classes rows"]:
    """The labels as a row for each class: one-hot, or soft as they were given."""
    return targets(block.y, num_classes, block.x.dtype)


def class_weights(rows: AbstractRows, num_classes: int) -> Float[Array, " classes"]:
    """Each class's total weight."""
    return rows.sum(lambda block: indicators(block, num_classes) @ block.weight)


def as_point(weight: Array, bias: Array) -> Point:
    """The parameters as one matrix, with the bias last."""
    return xp.concatenate([weight, bias[:, None]], 1)


def used_bias(model: Any) -> Float[Array, " outputs"]:
    """The model's bias, which has no gradient if it was made with `use_bias=False`."""
    return model.bias if model.use_bias else stop_gradient(model.bias)


def mean_loss(
    rows: AbstractRows, row_loss: RowLoss, weight: Array, bias: Array, l2: Any = 0.0, l1: Any = None
) -> Float[Array, ""]:
    """The weighted mean of `row_loss(scores, block)`, plus `l2/2 |weight|^2 + l1 |weight|_1`.

    The scores include the offsets. The mean of no rows is 0.
    """
    total, count = rows.sum(_total_loss, as_pytree(row_loss), as_point(weight, bias))
    return total / positive_or_one(count) + penalty(weight, l2, l1)


def _total_loss(block: Block, row_loss: RowLoss, point: Point) -> tuple[Array, Array]:
    losses = row_loss(scores_of(point, block, getattr(row_loss, "extras", 0)), block)
    return weighted(losses, block.weight).sum(), block.weight.sum()


def solve_convex(
    rows: AbstractRows,
    options: Options,
    task: Task,
    model_at: Callable[[Point], Model],
    loss_of: Callable[[Model], Float[Array, ""]],
    *,
    constant: Any = 0.0,
    counts: Float[Array, " classes"] | None = None,
) -> Solution[Model]:
    """Minimise `task` within the limits of `options`, and say how the fit ended.

    Args:
        model_at: Gives the model that has these parameters.
        loss_of: A model's loss. Only its derivative is used: the minimiser has the value.
        constant: What that loss adds to the task's objective.
        counts: The class weights by which to judge the data, in place of the minimiser's.
    """
    task = task._replace(max_steps=options.max_steps, tol=options.tol)
    minimum = (options.minimise or minimise)(rows, task)
    model = model_at(minimum.point)
    loss = attach(minimum.loss + constant, lambda: loss_of(model))
    separable = minimum.separating.any()
    status = first_of(
        (~xp.isfinite(loss), Status.bad_loss),
        (separable, Status.separable),
        (minimum.unresolved.any(), Status.unresolved),
        (~minimum.converged, Status.max_steps),
    )
    totals: Any = minimum.counts if counts is None else counts
    status = data_status(totals, minimum.finite, otherwise=status)
    columns = xp.where(separable, minimum.separating[:-1], minimum.unresolved)
    return conclude(model, loss, status, minimum.steps, columns)
