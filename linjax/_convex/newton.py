"""Newton's method with a line search, and the rule that stops it."""

import functools
import math
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int

from .._backend import known, loop, select, when, xp
from .._data.rows import AbstractRows, Block
from . import lasso, separation
from .conjugate import conjugate_gradients
from .diagonal import Diagonal
from .factored import Factored
from .family import AbstractFamily, Point
from .problem import Problem, predictor

Scalar = Float[Array, ""]
Flag = Bool[Array, ""]
Preconditioner = Diagonal | Factored

# Armijo's rule: a step must gain this share of what its slope promises.
_SUFFICIENT = 1e-4
# A difference of two losses that is under this share of them is mostly rounding error.
_INDISTINCT = 1e-4
# A line search gives up at this length.
_SHORTEST = 1e-20
# What is left of a step that leaps, and of a start that is worse than none.
_RETREAT = 0.3
# A step leaps if it takes a score past saturation plus this multiple of what it was.
_GROWTH = 4
# Far from the optimum, a system is solved until this share of its gain is left.
_FORCING = 0.03
# A preconditioner that costs at most this many passes is measured at every step.
_CHEAP = 2.5


class Limits(NamedTuple):
    """When to stop. `tol` is the share of the loss that may be left."""

    max_steps: Int[Array, ""]
    tol: Scalar
    baseline: Scalar
    """The size of the loss without features."""


class State(NamedTuple):
    """The best point so far, and the line from it that is being searched.

    Attributes:
        steps: -1 until the first point has been evaluated.
        spent: The passes made since the preconditioner was measured.
        noise: The decrement that rounding errors alone would give.
        small: Whether the decrement of `step` is negligible.
        separating: The terms that can grow without end.
    """

    point: Point
    loss: Scalar
    gradient: Point
    step: Point
    length: Scalar
    preconditioner: Preconditioner
    steps: Int[Array, ""]
    spent: Scalar
    noise: Scalar
    small: Flag
    separating: Bool[Array, " terms"]
    converged: Flag
    more: Flag


def begin(null: Point, loss: Scalar, start: Point, preconditioner: Preconditioner) -> State:
    """Try `start`, and retreat to the model without features, `null`, if its `loss` is lower."""
    zero, false = xp.zeros_like(loss), xp.zeros((), bool)
    return State(
        point=null,
        loss=loss,
        gradient=xp.zeros_like(null),
        step=start - null,
        length=zero + 1,
        preconditioner=preconditioner,
        steps=xp.int32(-1),
        spent=zero + xp.inf,
        noise=zero,
        small=false,
        separating=xp.zeros(null.shape[1], bool),
        converged=false,
        more=xp.isfinite(loss),
    )


def descend(rows: AbstractRows, problem: Problem, limits: Limits, state: State) -> State:
    """Take Newton's steps until the optimum is proved, or shown not to exist, or steps run out."""

    def iterate(state: State) -> State:
        step = state.length * state.step
        point = state.point + step
        expanded = problem.at(rows, point)
        loss, gradient = problem.evaluate(expanded, point)
        gradient = problem.free(gradient)
        accepted, shorter = _judge(
            problem, state, step, loss, gradient, _leaps(problem, expanded, step)
        )
        refused = state._replace(
            length=shorter, more=(shorter > _SHORTEST) | (state.steps < 0) & (state.length > 0)
        )
        if known(~accepted):
            return refused
        moved = state._replace(point=point, loss=loss, gradient=gradient, steps=state.steps + 1)
        return select(accepted, _propose(expanded, problem, limits, moved, accepted), refused)

    end = loop(lambda state: state.more, iterate, state)
    # The last step is too short to need a test, and squares the error.
    last = end.converged & ~end.separating.any()
    finished = end._replace(
        point=end.point + end.step,
        loss=end.loss - _decrement(problem, end, end.step) / 2,
        steps=end.steps + 1,
    )
    return select(last, finished, end)


def _decrement(problem: Problem, state: State, step: Point) -> Scalar:
    """What `step` gains if the loss is linear. Of Newton's step, twice what it is to gain."""
    return -xp.vdot(state.gradient, step) - lasso.penalty_change(problem, state.point, step)


def _leaps(problem: Problem, expanded: AbstractRows, step: Point) -> Flag:
    """Whether `step` has saturated some row at once. That would hide a separation."""
    held = problem.penalised[:-1].all()
    if problem.family.saturation == math.inf or known(held):
        return xp.zeros((), bool)
    return ~held & (expanded.sum(_count_leaps, problem.family, step) > 0)


def _count_leaps(block: Block, family: AbstractFamily, step: Point) -> Scalar:
    after = block.y.scores
    excess = xp.abs(after) - family.saturation
    if known(excess.max() <= 0):
        return xp.zeros((), after.dtype)
    before = xp.sign(after) * (after - predictor(step, block.x, family.extras))
    return (
        ((excess > _GROWTH * xp.maximum(before, 0)) & (block.weight > 0)).any().astype(after.dtype)
    )


def _judge(
    problem: Problem, state: State, step: Point, loss: Scalar, gradient: Point, leaps: Flag
) -> tuple[Flag, Scalar]:
    """Whether to accept `step`, which ends at this `loss` and `gradient`; or the length to try."""
    promised = _decrement(problem, state, step)
    # Where the losses can't be told apart, the slopes at the two ends still give their difference.
    by_slopes = promised - xp.vdot(gradient - state.gradient, step) / 2
    margin = _INDISTINCT * xp.abs(state.loss) + 100 * state.noise
    gained = xp.where(xp.abs(state.loss - loss) < margin, by_slopes, state.loss - loss)
    parabola = xp.clip(xp.nan_to_num(promised / (promised - gained) / 2), 0.1, 0.5)
    later = gained >= _SUFFICIENT * promised, state.length * xp.where(leaps, _RETREAT, parabola)
    first = (loss <= state.loss + margin) | (state.length == 0), (state.length == 1) * _RETREAT
    accepted, shorter = select(state.steps < 0, first, later)
    return accepted & ~leaps & xp.isfinite(loss), shorter


def rounding_errors(point: Point, size: Float[Array, " features"], epsilon: float) -> Point:
    """What the rounding of each term adds to a score, for features of this `size`."""
    return epsilon * xp.abs(point) * xp.append(size, 1)


def _propose(
    expanded: AbstractRows, problem: Problem, limits: Limits, state: State, wanted: Flag
) -> State:
    """Newton's step from a new point, and whether that point is the end.

    Work that isn't `wanted` is skipped.
    """
    family, loss = problem.family, xp.abs(state.loss)
    # The last step leaves far less than it gains.
    negligible = limits.tol ** (2 / 3) * loss
    right = -state.gradient
    if problem.l1 is not None:
        right = -lasso.subgradient(problem, state.point, state.gradient)
    hessian, fresh = _refreshed(expanded, problem, state, right, negligible, wanted)

    errors = rounding_errors(state.point, hessian.size, expanded.epsilon)
    squared = xp.where(problem.present, (errors**2).sum(1), 0)
    noise = hessian.curvature @ squared + expanded.epsilon**2 * hessian.amplification * loss
    noise = xp.where(fresh, noise, 0)

    step, products = _newton_step(
        expanded, problem, limits, state, hessian, right, noise, fresh, wanted
    )
    decrement = _decrement(problem, state, step)
    solved = products < hessian.patience
    small = fresh & solved & (decrement <= negligible + noise)

    far = escaping = xp.zeros((), bool)
    separating = state.separating
    if not family.quadratic:
        # An escape must be seen before it sinks into the gradient's rounding error.
        suspect = ~problem.penalised[:-1].all() & (decrement <= _INDISTINCT * limits.baseline)
        examine = functools.partial(separation.moves, problem, expanded, step, squared.max() ** 0.5)
        far, escaping = when(wanted & (small | suspect), examine, (far, escaping))
        terms = functools.partial(separation.separating_terms, problem, expanded, step)
        separating = when(escaping & ~separating.any(), terms, separating)
    # A second small step that is still far, with no row escaping, is rounding error.
    optimal = small & (~far | state.small & ~escaping)
    spent = separating.any() & (decrement <= limits.tol ** (2 / 3) * limits.baseline + noise)
    converged = (optimal | spent) & (state.steps < limits.max_steps)
    patient = solved | (hessian.patience >= Factored.patience)
    return state._replace(
        step=step,
        length=xp.ones_like(state.length),
        preconditioner=hessian,
        spent=xp.where(far, xp.inf, xp.where(fresh, 0, state.spent) + 1 + products),
        noise=noise,
        small=small,
        separating=separating,
        converged=converged,
        more=~converged & patient & (state.steps < limits.max_steps) & xp.isfinite(decrement),
    )


def _refreshed(
    expanded: AbstractRows,
    problem: Problem,
    state: State,
    right: Point,
    negligible: Scalar,
    wanted: Flag,
) -> tuple[Preconditioner, Flag]:
    """The preconditioner, and whether it is that of this point.

    It is measured again when the passes since have cost as much, and for the last step.
    """
    old, true = state.preconditioner, xp.ones((), bool)
    if problem.family.quadratic and old.sees_correlations:
        return old, true
    if old.cost <= _CHEAP:
        return old.measured(problem, expanded), true
    near = xp.vdot(right, old.solve(right)) <= negligible + state.noise
    stale = (state.spent >= old.cost) | near
    return when(wanted & stale, lambda: old.measured(problem, expanded), old), stale


def _newton_step(
    expanded: AbstractRows,
    problem: Problem,
    limits: Limits,
    state: State,
    hessian: Preconditioner,
    right: Point,
    noise: Scalar,
    fresh: Flag,
    wanted: Flag,
) -> tuple[Point, Any]:
    """The minimum of the quadratic model, as nearly as is useful, and the products that it took."""

    def precondition(residual: Point) -> Point:
        return problem.free(hessian.solve(residual))

    def times(direction: Point) -> Point:
        return problem.free(problem.hessian_times(expanded, direction))

    first, loss = precondition(right), xp.abs(state.loss)
    if hessian.exact and hessian.cost <= _CHEAP and not problem.family.quadratic:
        return first, 0
    # The model's own error is about the square of its gain, as shares of the loss.
    size = xp.vdot(right, first)
    useful = size * xp.fmin(_FORCING, size / loss) * (not problem.family.quadratic)
    target = xp.maximum(useful, limits.tol * loss + noise / 100)
    if isinstance(hessian, Diagonal) and problem.l1 is not None:
        return lasso.proximal_step(problem, times, hessian, state.point, state.gradient, target), 0

    def unsolved(residual: Point, size: Scalar) -> Flag:
        if hessian.sees_correlations or known(size > target):
            return size > target
        # A diagonal can't see a direction of little curvature, but none has less than the penalty.
        bound = (residual**2).sum(0) @ xp.where(problem.l2 > 0, 1 / problem.l2, 0)
        return (size > target) | (useful < target) & (bound > limits.tol ** (2 / 3) * loss + noise)

    idle = ~wanted | fresh & (hessian.exact and not problem.family.quadratic)
    limit = xp.where(idle, 0, hessian.patience)
    return conjugate_gradients(times, precondition, right, unsolved, limit, first)
