"""From rows to the optimum: measure the features, choose coordinates, descend, check."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from .. import wide
from ..cholesky import diagonal_matrix
from ..covariance import Blend, standard_units
from ..lapack import singly
from ..limits import MAX_ENTRIES
from ..moments import Sums, target_sums
from ..regrouping import with_indicators
from ..rows import AbstractRows, Block
from ..tracing import compiled, epsilon, is_eager
from ..whitening import Whitening, whiten
from . import descent, implicit
from .descent import Limits, State
from .plan import Plan, choose
from .problem import AbstractFamily, Frame, Linear, Point, Problem
from .separation import descend_or_diverge

# The bias of a class with no rows: its probability underflows, and its loss stays finite.
_ABSENT = -100.0


class Minimum(NamedTuple):
    """The optimum of the scores `weight @ x + bias`, and how the search for it ended."""

    weight: Float[Array, "outputs features"]
    bias: Float[Array, " outputs"]
    loss: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    unbounded: Bool[Array, ""]
    """Whether the loss has no minimum, because the scores of some rows can grow without end."""
    sums: Sums
    counts: Float[Array, " classes"]


class _Found(NamedTuple):
    optimum: implicit.Optimum
    state: State
    sums: Sums
    counts: Array


def minimise(
    rows: AbstractRows,
    family: AbstractFamily,
    start: Linear,
    l2: Any,
    l1: Any,
    max_steps: Any,
    tol: Any,
    known: Sums | None,
) -> Minimum:
    """Minimise `mean family(weight @ x + bias) + l2/2 |weight|^2 + l1 |weight|_1`.

    A `start` of zeros is replaced by a guess from the moments. The result is differentiable.
    Pooled class sums that are `known` spare a pass, if the family's targets are class indicators.
    """
    if is_eager():
        found = _find(rows.retained(), family, start, l2, l1, max_steps, tol, known)
        return _minimum(found.optimum.at, found)
    found = _find(*lax.stop_gradient((rows, family, start, l2, l1, max_steps, tol, known)))
    return _minimum(implicit.differentiable(family, found.optimum, (rows, l2, l1)), found)


@compiled
def _minimum(at: Linear, found: _Found) -> Minimum:
    position, search = found.state.position, found.state.search
    bias, problem = at.bias - at.weight @ found.optimum.center, found.optimum.problem
    if problem.l1 is not None and len(bias) > 1:  # Such weights don't sum to zero over the classes.
        bias -= jnp.where(problem.present, bias, 0).sum() / problem.present.sum()
    return Minimum(
        at.weight,
        bias,
        position.loss
        - search.converged * jnp.clip(search.length * search.decrement / 2, 0, position.loss),
        position.steps + search.converged,
        search.converged,
        found.optimum.unbounded,
        found.sums,
        found.counts,
    )


def _find(
    rows: AbstractRows,
    family: AbstractFamily,
    start: Linear,
    l2: Any,
    l1: Any,
    max_steps: Any,
    tol: Any,
    known: Sums | None,
) -> _Found:
    basis = center = None
    if rows.is_wide and l1 is None and (rows.size or 0) * rows.width <= MAX_ENTRIES // 4:
        # The optimum lies in the span of the rows.
        block, basis, center, start = _in_row_space(rows.whole(), start)
        rows = rows.like(block)
    outputs, targets = len(start.bias), Partial(type(family).targets, family)
    # Batches don't tell their size, and are taken to be many.
    size = rows.size or 2**20
    plan = choose(size, rows.width, outputs, quadratic=family.quadratic, sparse=l1 is not None)
    pooled = plan.whiten or plan.kind != "diagonal"
    if known is not None and pooled and basis is None:
        sums = with_indicators(known)
    else:
        sums = target_sums(rows, targets, "pooled" if pooled else "diagonal")
    whitening = whiten(rows, sums, Blend(1.0, l2), "preconditioner") if plan.whiten else None
    problem, limits, state, counts = _prepare(
        family, plan, sums, whitening, start, l2, l1, max_steps, tol
    )
    state, unbounded = descend_or_diverge(rows, family, plan, problem, limits, state)
    at = state.search.trial
    if basis is not None and center is not None:
        at, center = _from_row_space(at, problem.frame.center, basis, center)
    center = problem.frame.center if center is None else center
    optimum = implicit.Optimum(at, center, problem, state.hessian, basis, unbounded)
    return _Found(
        optimum, state._replace(history=None, hessian=None), sums._replace(scatter=None), counts
    )


@compiled
def _in_row_space(block: Block, start: Linear) -> tuple[Block, Array, Array, Linear]:
    centred = wide.centred(block)
    basis = wide.row_basis(centred)
    x = jnp.where((block.weight == 0)[:, None], 0, block.x - centred.center) @ basis.T
    start = Linear(start.weight @ basis.T, start.bias + start.weight @ centred.center)
    return block._replace(x=x), basis, centred.center, start


@compiled
def _from_row_space(at: Linear, inner: Array, basis: Array, outer: Array) -> tuple[Linear, Array]:
    return Linear(at.weight @ basis, at.bias - at.weight @ inner), outer


def _frame(
    plan: Plan, sums: Sums, whitening: Whitening | None, l2: Array, weight: Array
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
    matrix = factor @ whitening.keep
    stiffness = factor @ (whitening.null + diagonal_matrix((jnp.sqrt(l2) / scale) ** 2)) @ factor.T
    weight = singly(lax.linalg.triangular_solve, lower=True)(factor, weight * scale)
    if plan.kind != "diagonal":
        covariance = jnp.eye(len(scale), dtype=scale.dtype) * (1 + 8 * epsilon()) - stiffness
        return Frame(center, scale, matrix, covariance, stiffness), weight
    # Turn to the axes on which the covariance and the penalty are both diagonal.
    stiffness, axes = singly(jnp.linalg.eigh)(stiffness)
    stiffness = stiffness.clip(0, 1)
    return Frame(center, scale, axes.T @ matrix, 1 - stiffness, stiffness), weight @ axes


@compiled
def _prepare(
    family: AbstractFamily,
    plan: Plan,
    sums: Sums,
    whitening: Whitening | None,
    start: Linear,
    l2: Any,
    l1: Any,
    max_steps: Any,
    tol: Any,
) -> tuple[Problem, Limits, State, Array]:
    frame, weight = _frame(plan, sums, whitening, l2, start.weight)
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
    fit = (
        ((counts > 0).sum() >= min(len(counts), 2)) & jnp.isfinite(sums.residual).all() & (l2 >= 0)
    )
    loss = jnp.where(fit, loss, jnp.nan)
    unpenalised = (l2 == 0) & (l1 is None or l1 == 0) & (not family.quadratic)
    limits = Limits(
        jnp.int32(100 if plan.exact else 2000) if max_steps is None else max_steps,
        epsilon() ** (1.5 if plan.kind == "coupled" else 1.4) if tol is None else tol,
        loss,
        jnp.where(unpenalised, loss, 0),
    )
    state = descent.begin(problem, plan, settled(fallback), loss, settled(point))
    return problem, limits, state, counts * total
