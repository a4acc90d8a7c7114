"""The iteration: one pass at a trial point, then a step that needs no data."""

import functools
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool

from ..._backend import compiled, epsilon, select
from ..._data.rows import AbstractRows, Block
from ..cholesky import diagonal_matrix
from ..guarded import positive_or_one
from ..penalty import penalty
from . import curvature, directions
from .curvature import Hessian
from .plan import Plan
from .problem import AbstractFamily, Evaluation, Frame, Linear, Point, Problem, evaluate
from .state import History, Limits, Position, Scalar, Search, State


def descend(
    rows: AbstractRows,
    family: AbstractFamily,
    plan: Plan,
    problem: Problem,
    limits: Limits,
    state: State,
) -> State:
    """Iterate until the decrement is small, or the steps run out."""
    frame = problem.frame

    def newton(state: State) -> State:
        measured = rows.sum(_evaluate_with_hessian, family, plan, frame, state.search.trial)
        return _newton_step(family, plan, problem, limits, state, *measured)

    def quasi_newton(state: State) -> State:
        position, search, history, hessian = state
        value = rows.sum(evaluate, family, frame.center, search.trial)
        position, length, history, first, stale = _remember(
            plan, problem, limits, position, search, history, value
        )

        def remeasured() -> Hessian:
            measured = curvature.sampled(rows, family, plan, frame, search.trial)
            return _hessian(family, plan, problem, position, measured)

        def guessed() -> Hessian:
            return _hessian(family, plan, problem, position, None)

        if plan.lazy:
            hessian = rows.when(first, guessed, hessian)
        hessian = rows.when(stale, remeasured, hessian)
        search = _propose(plan, problem, limits, position, search, length, hessian, history)
        return State(position, search, history, hessian)

    return rows.loop(lambda state: state.search.more, newton if plan.exact else quasi_newton, state)


def _evaluate_with_hessian(
    block: Block, family: AbstractFamily, plan: Plan, frame: Frame, at: Linear
) -> tuple[Evaluation, Hessian]:
    return evaluate(block, family, frame.center, at), curvature.measure(
        block, family, plan, frame, at
    )


@compiled
def _newton_step(
    family: AbstractFamily,
    plan: Plan,
    problem: Problem,
    limits: Limits,
    state: State,
    value: Evaluation,
    measured: Hessian,
) -> State:
    position, length, _ = _judge(problem, state.position, state.search, value)
    hessian = _hessian(family, plan, problem, position, measured)
    search = _propose(plan, problem, limits, position, state.search, length, hessian, None)
    return State(position, search, None, hessian)


def _rounding(problem: Problem, at: Linear) -> Scalar:
    """The error with which scores are computed."""
    standard = jnp.concatenate([at.weight * problem.frame.scale, at.bias[:, None]], 1)
    return epsilon() * jnp.sqrt(
        (jnp.where(problem.present[:, None], standard, 0) ** 2).sum(1).max()
    )


def _slope(problem: Problem, point: Point, gradient: Point, step: Point) -> Point:
    """Each coordinate's part in the change of the objective's linear model over `step`."""
    if problem.l1 is None:
        return gradient * step
    sign = jnp.sign(point + step)
    return gradient * step + problem.thresholds * (sign * step + (sign * point - jnp.abs(point)))


def _judge(
    problem: Problem, position: Position, search: Search, value: Evaluation
) -> tuple[Position, Scalar, Position]:
    """Move to the trial point if it is good enough, or else give a shorter length to try.

    Returns the position, that length (NaN after a move), and the trial point.
    """
    (weight, _), step = search.trial, search.length * search.direction
    total = problem.total_weight
    gradient = Linear(
        value.gradient.weight / total + problem.l2 * weight, value.gradient.bias / total
    )
    trial = Position(
        position.point + step,
        value.loss / total + penalty(weight, problem.l2, problem.l1),
        problem.free(problem.frame.gradient(gradient)),
        value.curvature / total,
        position.steps + 1,
    )
    before = _slope(problem, position.point, position.gradient, step).sum()
    bend = jnp.vdot(trial.gradient - position.gradient, step)
    # Near the optimum the difference of two losses is rounding noise; the slopes still tell.
    mean = position.curvature.sum()
    noise = _rounding(problem, search.trial) * (mean + jnp.sqrt(mean * position.loss))
    near = -before < 1e-4 * position.loss + 100 * noise
    change = jnp.where(near, before + bend / 2, trial.loss - position.loss)
    first = position.steps < 0
    good = jnp.where(
        first, (trial.loss <= 1.001 * position.loss) | (search.length == 0), change <= 1e-4 * before
    )
    shorter = search.length * jnp.clip(jnp.nan_to_num(before / (before - change) / 2), 0.1, 0.5)
    shorter = jnp.where(
        first, (search.length == 1) * (trial.loss < 4 * position.loss) * 0.4, shorter
    )
    return select(good, trial, position), jnp.where(good, jnp.nan, shorter), trial


def _is_slow(
    plan: Plan, limits: Limits, at: Position, decrement: Scalar, history: History
) -> Array:
    """Whether, at the recent pace, the steps to come would cost more than a better Hessian."""
    assert plan.cost is not None
    age, level = at.steps - history.steps, jnp.log(decrement)
    pace = (history.level - level) / (age / 3)
    to_gain = level - jnp.log(jnp.maximum(limits.tol, epsilon() ** 2) * at.loss)
    patience = 3 + plan.cost / (16 if plan.scouting else 4)
    return (age >= patience) & (to_gain > pace * (plan.cost + 8))


@compiled
def _remember(
    plan: Plan,
    problem: Problem,
    limits: Limits,
    position: Position,
    search: Search,
    history: Any,
    value: Evaluation,
) -> tuple[Position, Scalar, History, Bool[Array, ""], Bool[Array, ""]]:
    """Judge the trial, learn from it, and say if it is the first and if the Hessian is stale."""
    new, length, trial = _judge(problem, position, search, value)
    age, gain, moved = new.steps - history.steps, history.loss / new.loss - 1, jnp.isnan(length)
    first = moved & (new.steps == 0)
    if plan.cost is None or plan.kind == "diagonal":
        stale = first | (gain > 0.03) | ((age >= 6) & (gain > 0.001)) | (age >= 38)
    else:
        slow = _is_slow(plan, limits, new, search.decrement, history)
        stale = (first & (not plan.lazy)) | (slow & (gain > 0.001)) | (age >= 4 * plan.cost + 30)
    stale &= moved
    # The diagonal is too crude to start afresh from.
    forget = (position.steps < 0) | (stale & (plan.kind != "diagonal"))
    memory = history.memory.after(
        trial.point - position.point, trial.gradient - position.gradient, forget
    )
    # A scout's pace is judged over its whole run.
    since = (new.loss, jnp.where(plan.scouting, 0, new.steps))
    change = (jnp.log(search.decrement) - history.level) * 2 / (age + 1)
    level = history.level + jnp.where(moved & (search.decrement > 0), change, 0)
    history = History(memory, *select(stale, since, history[1:3]), level)
    return new, length, history, first, stale


@compiled
def _hessian(
    family: AbstractFamily,
    plan: Plan,
    problem: Problem,
    position: Position,
    measured: Hessian | None,
) -> Hessian:
    gradient = position.gradient
    if problem.l1 is not None:
        gradient = jnp.maximum(jnp.abs(gradient) - problem.thresholds, 0)
    # This bounds the step: by a constant near zero, and by the point's own length far out.
    reach = jnp.maximum(family.damping * jnp.sqrt((position.point[:, :-1] ** 2).sum(1).max()), 1)
    damping = family.damping * jnp.sqrt((gradient**2).sum(1)) / reach
    hessian = curvature.assemble(problem, plan, measured, position.curvature, damping)
    hessian = curvature.inverse_root(hessian) if problem.l1 is None else hessian
    if measured is None and plan.kind != "diagonal":
        return diagonal_matrix(hessian.reshape(1, -1) if plan.kind == "coupled" else hessian)
    return hessian


def flatness(limits: Limits, position: Position) -> Scalar:
    """The curvature under which a direction is flat: small, but well above rounding error."""
    return 0.1 * epsilon() ** 0.5 * (limits.baseline + position.curvature.sum())


def _is_flat(limits: Limits, position: Position, step: Point, decrement: Scalar) -> Array:
    """Whether a step is long for what it gains, and gains next to nothing."""
    negligible = 0.03 * epsilon() ** 0.5 * position.loss + epsilon() * limits.baseline
    cheap = jnp.abs(decrement) < jnp.minimum(negligible, limits.doubt)
    return cheap & (decrement < flatness(limits, position) * (step**2).sum())


@compiled
def _propose(
    plan: Plan,
    problem: Problem,
    limits: Limits,
    position: Position,
    search: Search,
    length: Scalar,
    hessian: Hessian,
    history: History | None,
) -> Search:
    """After a move, a new line and the test of optimality; otherwise a shorter step on the old."""
    point, gradient, moved = position.point, position.gradient, jnp.isnan(length)
    memory = None if history is None else history.memory
    guessed = plan.lazy and history is not None and history.loss == jnp.inf
    if problem.l1 is None:
        solve = functools.partial(curvature.solve, hessian, is_diagonal=guessed)
        direction = directions.newton(problem, solve, memory, gradient)
    else:
        direction = problem.free(directions.proximal(problem, hessian, memory, point, gradient))
    gains = -_slope(problem, point, gradient, direction).sum(1)
    # Weigh each output by its own curvature, or a rare class would be left far from its optimum.
    mean = position.curvature.sum()
    share = jnp.where(mean > 0, position.curvature / positive_or_one(mean), 1).clip(1e-6)
    balanced = jnp.nan_to_num(
        (jnp.abs(gains) / share * problem.present).sum() / problem.present.sum()
    )
    # The last step is taken too. If the Hessian is close to the true one, little is left after it.
    if plan.kind == "coupled":
        trusted = (search.decrement > 0) & jnp.logical_not(guessed)
        pace = gains.sum() / positive_or_one(search.decrement)
        balanced *= jnp.clip(pace, 1e-4 if plan.exact else 0.01, 1) ** trusted
    matrix = problem.frame.matrix
    amplification = point.shape[1] if matrix is None else (matrix**2).sum()
    noise = (
        mean * _rounding(problem, search.trial) ** 2
        + epsilon() ** 2 * amplification * position.loss / 64
    )
    enough = limits.tol * position.loss + noise
    # A line on which even tiny steps fail is as far as rounding lets the search go.
    stuck = (
        ~moved & (position.steps >= 0) & (length < 1e-8 + 0.01 * (search.decrement < 100 * enough))
    )
    converged = jnp.where(moved, balanced <= enough, stuck & (search.decrement < 100 * enough))
    if plan.scouting and history is not None:
        assert plan.cost is not None
        # It may have missed a direction of little curvature, but none has less than the penalty.
        bound = (gradient[:, :-1] ** 2 / problem.frame.stiffness).sum()
        converged &= bound <= 10 * limits.tol * position.loss
        slow = _is_slow(plan, limits, position, search.decrement, history)
        stuck |= slow | (gains.sum() < noise / 1000) | (position.steps > 2 * plan.cost + 20)
    paused = moved & ~converged & _is_flat(limits, position, direction, gains.sum())
    converged |= paused
    more = ~converged & ~stuck & (position.steps < limits.max_steps) & jnp.isfinite(position.loss)
    direction = jnp.where(moved, direction, search.direction)
    length = jnp.where(more | converged, jnp.where(moved, 1, length), 0)
    trial = problem.frame.weights(point + length * direction)
    decrement = jnp.where(moved, gains.sum(), search.decrement)
    return Search(
        direction, length, trial, decrement, converged, paused, converged & (limits.doubt > 0), more
    )
