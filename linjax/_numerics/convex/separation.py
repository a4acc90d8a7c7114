"""Tell a minimum from a loss that has none, because some outcomes can be predicted perfectly.

There the loss stops falling only because those rows have no more to give, and Newton's method would
push them on for ever. An unpenalised descent pauses when its steps have become long and cheap,
while rounding still lets it see that. One pass then asks which rows the expected gain comes from.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..rows import AbstractRows, Block
from ..tracing import compiled, select
from . import descent
from .descent import Limits, State
from .plan import Plan
from .problem import AbstractFamily, Linear, Point, Problem, scores_of

# At a minimum, the rows that matter move by far less than this in the last step.
_LONG_STEP = 0.1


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
        state = descent.descend(rows, family, plan, problem, inquiry.limits, inquiry.state)
        ended = inquiry._replace(state=state, more=np.False_)

        def examined() -> _Inquiry:
            step = _last_step(problem, state.search.direction)
            gains = rows.sum(_gains, family, problem.frame.center, state.search.trial, step)
            return _verdict(plan, problem, fallback, ended, *gains)

        return rows.when(state.search.doubtful, examined, ended)

    start = _Inquiry(state, limits, np.False_, np.False_, np.True_)  # pyright: ignore[reportArgumentType]
    inquiry = rows.loop(lambda inquiry: inquiry.more, attempt, start)
    return inquiry.state, inquiry.unbounded


@compiled
def _last_step(problem: Problem, direction: Point) -> Linear:
    return problem.frame.weights(direction)


def _gains(
    block: Block, family: AbstractFamily, center: Array, at: Linear, step: Linear
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The step's expected gain from the scores that it moves far, and from the others."""
    scores, change = scores_of(block, center, at)[1], scores_of(block, center, step)[1]
    curvature, probabilities = family.curvature(scores, block)
    if probabilities is not None:
        change = change - (probabilities * change).sum(0) / probabilities.sum(0).clip(1e-30)
    gain, far = block.weight * curvature * change**2, jnp.abs(change) > _LONG_STEP
    return jnp.where(far, gain, 0).sum(), jnp.where(far, 0, gain).sum()


@compiled
def _verdict(
    plan: Plan, problem: Problem, fallback: Point, inquiry: _Inquiry, far: Array, near: Array
) -> _Inquiry:
    state, limits = inquiry.state, inquiry.limits
    position, search = state.position, state.search
    unbounded = far > 0.02 * near  # A quasi-Newton step carries much noise beside the escape.
    resume = search.paused & ~unbounded
    going_on = position.steps < limits.max_steps
    resumed = search._replace(converged=jnp.array(False), paused=jnp.array(False), more=going_on)
    state = state._replace(search=select(resume, resumed._replace(doubtful=going_on), search))
    # A start deep among separated rows shows no step at all, only a direction with no curvature.
    flat = jnp.abs(state.hessian).max() ** 2 * descent.flatness(limits, position) > 1
    restart = flat & ~unbounded & ~resume & ~inquiry.restarted & (problem.l1 is None)
    afresh = descent.begin(problem, plan, fallback, limits.baseline, fallback)
    return _Inquiry(
        select(restart, afresh, state),
        limits._replace(doubt=jnp.where(resume, search.decrement / 10, limits.doubt)),
        unbounded,
        inquiry.restarted | restart,
        (resume & going_on) | restart,
    )
