"""What the models whose leaves are `weight` and `bias` share: a start, a loss and a solver."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._backend import (
    as_result,
    attach,
    float_dtype,
    xp,
)
from .._core.model import Options, replace, require_count
from .._core.solution import Model, Solution, Status, conclude, data_status, first_of
from .._data.design import project
from .._data.rows import AbstractRows, Block, as_pytree
from .._data.schema import Classes, Schema
from .._numerics.convex.minimise import Minimum, minimise
from .._numerics.convex.preparation import Task
from .._numerics.convex.problem import AbstractFamily, Linear
from .._numerics.penalty import penalty

RowLoss = Callable[[Float[Array, "outputs rows"], Block], Float[Array, " rows"]]


def num_outputs(num_classes: int) -> int:
    """Two classes share one linear function."""
    return 1 if require_count("num_classes", num_classes, 2) == 2 else num_classes


def outputs(per_class: Float[Array, "classes ..."]) -> Float[Array, "outputs ..."]:
    """Two classes share one linear function: the difference of theirs."""
    return xp.diff(per_class, axis=0) if len(per_class) == 2 else per_class


def initial(in_features: int, count: int, key: PRNGKeyArray | None) -> tuple[Array, Array]:
    """A weight and a bias: zeros, or with a key, weights that give scores of about unit size."""
    shape = (count, require_count("in_features", in_features, 1))
    weight, bias = as_result((np.zeros(shape), np.zeros(count)))
    if key is not None:
        weight = jax.random.normal(key, shape, float_dtype()) / in_features**0.5
    return weight, bias


def indicators(block: Block, num_classes: int) -> Float[Array, "classes rows"]:
    """The labels as a row for each class: one-hot, or soft as they were given."""
    if block.y.ndim == 2:
        return block.y.T
    return (block.y == xp.arange(num_classes)[:, None]).astype(block.x.dtype)


def class_weights(rows: AbstractRows, num_classes: int) -> Float[Array, " classes"]:
    """Each class's total weight."""
    return rows.sum(_class_weights, Schema(None, Classes(num_classes)))


def _class_weights(block: Block, schema: Any) -> Float[Array, " classes"]:
    return (indicators(block, schema.labels.count) * block.weight).sum(1)


def mean_loss(
    rows: AbstractRows, row_loss: RowLoss, weight: Array, bias: Array, l2: Any = 0.0, l1: Any = None
) -> Float[Array, ""]:
    """The weighted mean of `row_loss(scores, block)`, plus `l2/2 |weight|^2 + l1 |weight|_1`."""
    return _penalised(*rows.sum(_total_loss, as_pytree(row_loss), weight, bias), weight, l2, l1)


def _total_loss(block: Block, row_loss: RowLoss, weight: Array, bias: Array) -> tuple[Array, Array]:
    scores = project(weight, block.x) + bias[:, None]
    # A deleted row may overflow on its own, and 0 times infinity is NaN.
    losses = row_loss(xp.where(block.weight == 0, 0, scores), block)
    return (losses * block.weight).sum(), block.weight.sum()


def _penalised(total: Array, count: Array, weight: Array, l2: Any, l1: Any) -> Array:
    return total / count + penalty(weight, l2, l1)


def solve_convex(
    model: Model, family: AbstractFamily, rows: AbstractRows, options: Options, l2: Any, l1: Any
) -> Solution[Model]:
    """The minimiser of `mean_loss` for a convex `family`, from the model's parameters."""
    start = Linear(*(getattr(model, name) for name in Linear._fields))
    minimum = minimise(rows, Task(family, start, l2, l1, *options))
    loss = attach(
        minimum.loss, lambda: mean_loss(rows, family, minimum.weight, minimum.bias, l2, l1)
    )
    minimum = minimum._replace(loss=loss)
    return _concluded(model, minimum)


def _concluded(model: Model, minimum: Minimum) -> Solution[Model]:
    status = first_of(
        (~xp.isfinite(minimum.loss), Status.diverged),
        (minimum.unbounded, Status.separable),
        (~minimum.converged, Status.max_steps),
    )
    return conclude(
        replace(model, weight=minimum.weight, bias=minimum.bias),
        minimum.loss,
        data_status(minimum.counts, minimum.finite, otherwise=status),
        minimum.steps,
    )
