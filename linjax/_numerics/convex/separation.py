"""Tell a minimum from a loss that has none, because some outcomes can be predicted perfectly.

There the loss stops falling only because those rows have no more to give, and Newton's method would
push them on for ever. An unpenalised descent pauses when its steps have become long and cheap,
while rounding still lets it see that. One pass then asks which rows the expected gain comes from.
Where the descent has run past that stage, a direction without curvature that harms no row tells.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._backend import compiled, select
from ..._data.rows import AbstractRows, Block
from . import curvature, descent
from .curvature import Hessian
from .plan import Plan
from .problem import AbstractFamily, Frame, Linear, Point, Problem, Scores, scores_of
from .state import Limits, Position, State, begin

# At a minimum, the rows that matter move by far less than this in the last step.
_LONG_STEP = 0.1
# Along a direction of unit length, a score that moves by less than this is taken to stay.
_NO_STEP = 0.002
# The share of the mean curvature under which a row may go unnoticed by a quasi-Newton descent.
_IDLE = 0.015


class _Inquiry(NamedTuple):
    state: State
    limits: Limits
    unbounded: Bool[Array, ""]
    restarted: Bool[Array, ""]
    more: Bool[Array, ""]


def descend_or_diverge(
    rows: AbstractRows,
    family: AbstractFamily,
    plan: Plan,
    problem: Problem,
    limits: Limits,
    state: State,
) -> tuple[State, Bool[Array, ""]]:
    """The end of the descent from `state`, and whether the loss has no minimum."""
    fallback = state.position.point

    def attempt(inquiry: _Inquiry) -> _Inquiry:
        state = rows.fused(descent.descend, family, plan, problem, inquiry.limits, inquiry.state)
        ended = inquiry._replace(state=state, more=np.False_)

        def examined() -> _Inquiry:
            return _verdict(
                plan, problem, fallback, ended, *_examine(rows, family, plan, problem, ended)
            )

        return rows.when(state.search.doubtful, examined, ended)

    start = _Inquiry(state, limits, np.False_, np.False_, np.True_)  # pyright: ignore[reportArgumentType]
    inquiry = rows.loop(lambda inquiry: inquiry.more, attempt, start)
    return inquiry.state, inquiry.unbounded


def _examine(
    rows: AbstractRows, family: AbstractFamily, plan: Plan, problem: Problem, inquiry: _Inquiry
) -> tuple[Array, Array, Array, Array]:
    """The last step's `_gains`, whether a direction is flat, and the `_harm` of going along it."""
    (position, search, _, hessian), frame = inquiry.state, problem.frame
    step = _last_step(problem, search.direction)
    far, near, idle = rows.sum(_gains, family, frame, search.trial, step, position.curvature)
    if problem.l1 is not None:  # Then there is no inverse Hessian to ask.
        return far, near, np.False_, near  # pyright: ignore[reportReturnType]

    def remeasured() -> Hessian:
        measured = curvature.sampled(rows, family, plan, frame, search.trial)
        return _bare_hessian(plan, problem, measured, position.curvature)

    def harm() -> Array:
        flattest = _flattest(problem, hessian, position.point)
        return rows.sum(_harm, family, frame.center, search.trial, flattest)

    # A quasi-Newton Hessian is old and padded, and hides a direction with no curvature.
    if not plan.exact:
        hessian = rows.when(_may_be_flat(problem, idle), remeasured, hessian)
    flat = _is_flat(inquiry.limits, position, hessian)
    return far, near, flat, rows.when(flat, harm, near)


@compiled
def _last_step(problem: Problem, direction: Point) -> Linear:
    return problem.frame.weights(direction)


def _gains(
    block: Block, family: AbstractFamily, frame: Frame, at: Linear, step: Linear, mean: Array
) -> tuple[Float[Array, ""], Float[Array, ""], Float[Array, " outputs"]]:
    """The step's expected gain from the scores that it moves far, and from the others.

    Also, roughly, the leverage of the rows that have far less than the `mean` curvature.
    """
    centred, scores = scores_of(block, frame.center, at)
    change = _changes(family, block, scores, scores_of(block, frame.center, step)[1])
    variance = family.curvature(scores, block)[0]
    inflation = jnp.ones_like(frame.scale) if frame.matrix is None else (frame.matrix**2).sum(0)
    leverage = (1 + (centred * (1 / frame.scale)) ** 2 @ inflation) * block.weight
    idle = jnp.where(variance < _IDLE * mean[:, None], leverage, 0).sum(1)
    gain, far = block.weight * variance * change**2, jnp.abs(change) > _LONG_STEP
    return jnp.where(far, gain, 0).sum(), jnp.where(far, 0, gain).sum(), idle


@compiled
def _may_be_flat(problem: Problem, idle: Float[Array, " outputs"]) -> Bool[Array, ""]:
    """Only idle rows vary along a flat direction, and so their leverages add up to at least 1."""
    return (problem.present & (idle > 0.5 * problem.total_weight)).any()


@compiled
def _bare_hessian(plan: Plan, problem: Problem, measured: Hessian | None, mean: Array) -> Hessian:
    """The inverse root of the unpadded Hessian. One that can't be measured counts as flat."""
    unpadded = dataclasses.replace(plan, stride=1)
    mean = 0 * mean if measured is None else mean
    return curvature.inverse_root(curvature.assemble(problem, unpadded, measured, mean, 0 * mean))


@compiled
def _is_flat(limits: Limits, position: Position, root: Hessian) -> Bool[Array, ""]:
    return jnp.abs(root).max() ** 2 * descent.flatness(limits, position) > 1


@compiled
def _flattest(problem: Problem, root: Hessian, point: Point) -> Linear:
    """The part of `point` that has least curvature, by inverse iteration, at unit length."""
    for _ in range(3):
        point = problem.free(curvature.solve(root, problem.free(point)))
        point /= jnp.abs(point).max()
    return problem.frame.weights(point / jnp.linalg.norm(point))


def _changes(family: AbstractFamily, block: Block, scores: Scores, change: Scores) -> Scores:
    """A change of scores, less the part that a softmax can't see."""
    probabilities = family.curvature(scores, block)[1]
    if probabilities is None:
        return change
    return change - (probabilities * change).sum(0) / probabilities.sum(0).clip(1e-30)


def _harm(block: Block, family: AbstractFamily, center: Array, at: Linear, step: Linear) -> Array:
    """The weight of the scores that a step moves the wrong way."""
    scores = scores_of(block, center, at)[1]
    change = _changes(family, block, scores, scores_of(block, center, step)[1])
    harmless = jnp.sign(family.slope(scores, block)) * change < _NO_STEP
    return jnp.where(harmless, 0, block.weight).sum()


@compiled
def _verdict(
    plan: Plan,
    problem: Problem,
    fallback: Point,
    inquiry: _Inquiry,
    far: Array,
    near: Array,
    flat: Array,
    harm: Array,
) -> _Inquiry:
    state, limits = inquiry.state, inquiry.limits
    position, search = state.position, state.search
    unbounded = far > 0.02 * near  # A quasi-Newton step carries much noise beside the escape.
    unbounded |= flat & (harm == 0)
    resume = search.paused & ~unbounded
    going_on = position.steps < limits.max_steps
    resumed = search._replace(converged=jnp.array(False), paused=jnp.array(False), more=going_on)
    state = state._replace(search=select(resume, resumed._replace(doubtful=going_on), search))
    # Deep among separated rows there is no step to judge. If the flat direction proves nothing
    # either, the start may be to blame.
    restart = flat & ~unbounded & ~resume & ~inquiry.restarted
    afresh = begin(problem, plan, fallback, limits.baseline, fallback)
    return _Inquiry(
        select(restart, afresh, state),
        limits._replace(doubt=jnp.where(resume, search.decrement / 10, limits.doubt)),
        unbounded,
        inquiry.restarted | restart,
        (resume & going_on) | restart,
    )
