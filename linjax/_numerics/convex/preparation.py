"""From the moments to a problem in good coordinates, and a point to start from."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._backend import compiled, epsilon, select
from ..._data.design import gram
from ..cholesky import diagonal_matrix
from ..covariance import standard_units
from ..moments import Sums
from ..unported import singly
from ..whitening import Whitening
from .plan import Plan
from .problem import AbstractFamily, Frame, Linear, Point, Problem
from .state import Limits, State, begin, solved

# The bias of a class with no rows: its probability underflows, and its loss stays finite.
_ABSENT = -100.0


class Task(NamedTuple):
    """What is asked for, beside the rows."""

    family: AbstractFamily
    start: Linear
    """Zeros are replaced by a guess from the moments."""
    l2: Any
    l1: Any
    max_steps: Any
    tol: Any
    known: Sums | None
    """Pooled class sums, which spare a pass if the family's targets are class indicators."""


def _frame(
    family: AbstractFamily,
    plan: Plan,
    sums: Sums,
    whitening: Whitening | None,
    l2: Array,
    weight: Array,
) -> tuple[Frame, Array]:
    """The frame, and `weight` in it."""
    center = sums.means[0]
    if whitening is None:
        scale, _, constant = standard_units(sums, l2)
        scale = jnp.where(constant, jnp.inf, scale)  # Its weight stays at zero.
        covariance = sums.rescaled(1 / scale)[0] / sums.total_weight
        stiffness = (jnp.sqrt(l2) / scale) ** 2 + constant
        stiffness = stiffness if plan.kind == "diagonal" else diagonal_matrix(stiffness)
        return Frame(center, scale, None, covariance, stiffness), jnp.where(
            constant, 0, weight * scale
        )
    scale, factor = whitening.scale, whitening.factor[0]
    matrix = lax.cond(whitening.null.any(), jnp.matmul, lambda a, _: a, factor, whitening.keep)
    weight = singly(lax.linalg.triangular_solve, lower=True)(factor, weight * scale)
    if family.quadratic:  # The whitening is that of its Hessian.
        return Frame(center, scale, matrix, jnp.ones_like(scale), jnp.zeros_like(scale)), weight
    stiffness = gram((factor * (jnp.sqrt(l2) / scale)).T)
    stiffness += lax.cond(
        whitening.null.any(), lambda: factor @ whitening.null @ factor.T, lambda: 0 * stiffness
    )
    if plan.kind != "diagonal":
        covariance = jnp.eye(len(scale), dtype=scale.dtype) * (1 + 8 * epsilon()) - stiffness
        return Frame(center, scale, matrix, covariance, stiffness), weight
    # Turn to the axes on which the covariance and the penalty are both diagonal.
    stiffness, axes = singly(jnp.linalg.eigh)(stiffness)
    stiffness = stiffness.clip(0, 1)
    return Frame(center, scale, axes.T @ matrix, 1 - stiffness, stiffness), weight @ axes


@compiled
def prepare(
    task: Task, plan: Plan, sums: Sums, whitening: Whitening | None
) -> tuple[Problem, Limits, State, Bool[Array, ""], Float[Array, " classes"]]:
    """What a descent needs; whether the features are finite; and each class's weight."""
    family, start, l2, l1, max_steps, tol, _ = task
    frame, weight = _frame(family, plan, sums, whitening, l2, start.weight)
    assert sums.targets is not None
    total, (mean, squares, products) = sums.total_weight, sums.targets
    counts, bias, loss, guess = family.start(
        mean, squares / total, frame.vectors(products / total) if plan.whiten else None
    )
    present = counts > 0 if len(bias) > 1 else jnp.ones(1, bool)
    problem = Problem(frame, total, present, l2, l1)

    def settled(point: Point) -> Point:
        return problem.free(point).at[:, -1].add(jnp.where(present, 0, _ABSENT))

    fallback = jnp.concatenate([jnp.zeros_like(weight), bias[:, None]], 1)
    given = jnp.concatenate([weight, (start.bias + start.weight @ frame.center)[:, None]], 1)
    usable = (start.weight.any() | start.bias.any()) & jnp.isfinite(given).all()
    point = jnp.where(usable, given, fallback if guess is None else guess)
    # With nothing to fit, or a fault in the data, a NaN ends the search at once.
    finite = jnp.isfinite(sums.residual).all()
    fit = ((counts > 0).sum() >= min(len(counts), 2)) & finite & (l2 >= 0)
    loss = jnp.where(fit, loss, jnp.nan)
    unpenalised = (l2 == 0) & (l1 is None or l1 == 0) & (not family.quadratic)
    limits = Limits(
        jnp.int32(100 if plan.exact else 2000) if max_steps is None else max_steps,
        epsilon() ** (1.5 if plan.kind == "coupled" else 1.4) if tol is None else tol,
        loss,
        jnp.where(unpenalised, loss, 0),
    )
    if plan.scouting:  # Rounding would hide its optimum behind too weak a penalty.
        loss = jnp.where(20 * limits.tol * frame.stiffness.min() > epsilon() ** 2, loss, jnp.nan)
    state = begin(problem, plan, settled(fallback), loss, settled(point))
    if family.quadratic and whitening is not None and guess is not None:
        # On columns that are nearly uncorrelated the guess is exact, and so is its loss unless it
        # is a small difference.
        end = solved(state, guess, problem)
        benign = (whitening.factor**2).sum() < 4 * len(frame.scale)
        state = select(benign & (end.search.decrement < 1.8 * loss), end, state)
    return problem, limits, state, finite, counts * total
