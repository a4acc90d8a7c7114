"""Newton's method with a line search, and the rule that stops it."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int

from .._backend import known, loop, select, when, xp
from .._data.rows import AbstractRows, Block
from .._numerics.guarded import positive_or_one
from . import lasso, separation
from .conjugate import conjugate_gradients, inner
from .diagonal import Diagonal
from .factored import Factored
from .family import AbstractFamily, Point
from .problem import Problem, loss_and_gradient, predictor

Scalar = Float[Array, ""]
Flag = Bool[Array, ""]
Preconditioner = Diagonal | Factored | lasso.Hessian

# Armijo's rule: a step must gain this share of what its slope promises.
_SUFFICIENT = 1e-4
# A difference of two losses that is under this share of them may be float32's rounding error.
_INDISTINCT = 1e-4
# A descent gives up after this many rejected steps with no gain above rounding error.
_MOST_REFUSED = 100
# Bounds on the backtracking factor: for a loss that saturates, and for one that may have kinks.
_SHARES, _SHARES_AT_KINK = (0.1, 0.5), (0.01, 0.999)
# The backtracking factor after a leap (see below), or a start that is worse than the null model.
_RETREAT = 0.3
# A step leaps if it takes an unsaturated score past saturation plus this multiple of what it was.
_GROWTH = 4
# Far from the optimum, a system is solved until this share of its gain is left.
_FORCING = 0.2
# While a step promises this share of the loss, the curvature soon changes, so few products pay;
# a few more are allowed after each so many steps. Among very many classes, each has so few rows
# that an exact step overshoots until much later.
_EARLY, _EARLY_AMONG_MANY = (0.03, 1), (1e-4, 12)
# On separable data the decrement falls by a factor of about e at each step, and never by this.
_SETTLING = 30
# After a step whose decrement is under this share of the loss, the next may be the last.
_NEAR = 1e-3
# A loss that may be flat is damped from a step this much too long, and within these bounds.
_TOO_LONG, _LEAST_DAMPING, _MOST_DAMPING = 30, 1e-3, 100
# A residual that a fresh preconditioner makes this much smaller than asked lies in its null space.
_OVERLOOKED = 1e-10
# The products that a system takes with a good preconditioner, and the most that it may take.
_FEW_PRODUCTS, _MOST_PRODUCTS = 2, 500


class Limits(NamedTuple):
    """When to stop.

    Attributes:
        tol: The share of the loss that may be left.
        baseline: The size of the loss without features.
        max_products: If given, the descent gives up when a system takes more products than this.
    """

    max_steps: Int[Array, ""]
    tol: Scalar
    baseline: Scalar
    max_products: int | None = None

    @property
    def negligible(self) -> Scalar:
        """The decrement, as a share of the loss, of a step that leaves about `tol`."""
        return self.tol ** (2 / 3)


class State(NamedTuple):
    """The best point so far, and the line from it that is being searched.

    Attributes:
        steps: -1 until the first point has been evaluated.
        spent: The passes that a better preconditioner would have saved since this was measured.
        noise: The decrement that rounding errors alone would give.
        decrement: Twice what the quadratic model expects `step` to gain.
        far: Whether `step` was found to move some row too far for that model.
        damping: Levenberg and Marquardt's, of the Hessian that gave `step`.
        separating: The terms that can grow without end.
    """

    point: Point
    loss: Scalar
    gradient: Point
    step: Point
    length: Scalar
    preconditioner: Preconditioner
    steps: Int[Array, ""]
    refused: Int[Array, ""]
    spent: Scalar
    noise: Scalar
    decrement: Scalar
    damping: Scalar
    far: Flag
    separating: Bool[Array, " terms"]
    converged: Flag
    more: Flag


def begin(null: Point, loss: Scalar, start: Point, preconditioner: Preconditioner) -> State:
    """A line search from `null`, the featureless model of this `loss`, to `start`."""
    zero, false = xp.zeros_like(loss), xp.zeros((), bool)
    return State(
        point=null,
        loss=loss,
        gradient=xp.zeros_like(null),
        step=start - null,
        length=zero + 1,
        preconditioner=preconditioner,
        steps=xp.int32(-1),
        refused=xp.int32(0),
        spent=zero + (0 if preconditioner.usable else xp.inf),
        noise=zero,
        decrement=zero + xp.inf,
        damping=zero,
        far=false,
        separating=xp.zeros(null.shape[1], bool),
        converged=false,
        more=xp.isfinite(loss),
    )


def descend(rows: AbstractRows, problem: Problem, limits: Limits, state: State) -> State:
    """Take Newton's steps until the optimum is proved, or shown not to exist, or steps run out."""

    def iterate(state: State) -> State:
        step = state.length * state.step
        point = state.point + step
        damping = _damping(state, limits) if problem.family.may_be_flat else state.damping
        damped = dataclasses.replace(problem, family=problem.family.damped(damping))
        expanded = damped.at(rows, point)
        sums, leaps = expanded.sum(_evaluate, problem.family, step, problem.penalised[:-1].all())
        loss, gradient = problem.averaged(sums[0], sums[1], point)
        gradient = problem.free(gradient)
        margin = min(_INDISTINCT, rows.epsilon**0.5) * xp.abs(state.loss)
        accepted, shorter = _armijo_test(problem, state, step, loss, gradient, leaps > 0, margin)
        more = (state.refused < _MOST_REFUSED) & (state.length > 0)
        if problem.family.may_be_flat:  # Stay, and find a damped step, rather than search on.
            shorter *= (shorter * _TOO_LONG >= 1) | (state.damping >= _MOST_DAMPING)
        refused = state._replace(length=shorter, refused=state.refused + 1, more=more)
        if known(~accepted):
            return refused
        moved = state._replace(point=point, loss=loss, gradient=gradient, steps=state.steps + 1)
        moved = moved._replace(
            damping=damping, refused=state.refused * (state.loss - loss < margin)
        )
        wanted = accepted & (moved.steps < limits.max_steps)
        if known(~wanted):
            return moved._replace(more=wanted)
        return select(accepted, _next_step(expanded, problem, limits, moved, wanted), refused)

    end = loop(lambda state: state.more, iterate, state)
    # The last step is too short to need a test, and squares the error.
    loss = end.loss - end.decrement / 2
    finished = end._replace(point=end.point + end.step, loss=loss, steps=end.steps + 1)
    return select(end.converged & ~end.separating.any(), finished, end)


def _damping(state: State, limits: Limits) -> Scalar:
    """Levenberg-Marquardt damping: more after a cut step, less after a whole one, 0 at the end."""
    start = xp.where((state.length == 0) & (state.steps >= 0), _LEAST_DAMPING, 0)
    more = xp.where(state.damping > 0, state.damping, start) / xp.maximum(
        state.length, 1 / _TOO_LONG
    )
    done = state.decrement <= limits.negligible * xp.abs(state.loss) + state.noise
    return xp.where(state.length < 1, xp.minimum(more, _MOST_DAMPING), state.damping / 4 * ~done)


def _evaluate(block: Block, family: AbstractFamily, step: Point, penalised: Flag) -> tuple:
    """The loss and gradient at the end of `step`, and whether it has saturated some row at once.

    Such a leap would hide a separation, so it matters only where there may be one.
    """
    sums, after = loss_and_gradient(block, family), block.y.scores
    if (
        family.saturation == math.inf
        or known(penalised)
        or known(abs(after).max() <= family.saturation)
    ):
        return sums, xp.zeros(())
    before = xp.sign(after) * (after - predictor(step, block.x, family.extras))
    limit = family.saturation + _GROWTH * xp.maximum(before, 0)
    leaps = (xp.abs(after) > limit) & (before < family.saturation)
    return sums, (leaps * block.weight).sum() * ~penalised


def _decrement(problem: Problem, state: State, step: Point) -> Scalar:
    """`-gradient' step`, less the change of the `l1` penalty. For Newton's step, `g' H^-1 g`."""
    return -inner(state.gradient, step) - lasso.penalty_change(problem, state.point, step)


def _armijo_test(
    problem: Problem,
    state: State,
    step: Point,
    loss: Scalar,
    gradient: Point,
    leaps: Flag,
    margin: Scalar,
) -> tuple[Flag, Scalar]:
    """Whether to accept `step`, which ends at this `loss` and `gradient`; or the length to try."""
    promised = _decrement(problem, state, step)
    # Where the losses are within the `margin`, the slopes at the ends still give their difference.
    bend = inner(gradient - state.gradient, step)
    gained = xp.where(xp.abs(state.loss - loss) < margin, promised - bend / 2, state.loss - loss)
    if problem.family.saturation < math.inf:  # The minimum of a parabola through the losses.
        share = xp.clip(xp.nan_to_num(promised / (promised - gained) / 2), *_SHARES)
    else:  # That of a line that turns into a parabola: past the kink, which the next step must see.
        share = 1 - 2 * (promised - gained) / bend * (1 - promised / bend)
        share = xp.clip(xp.nan_to_num(share), *_SHARES_AT_KINK)
    later = gained >= _SUFFICIENT * promised, state.length * xp.where(leaps, _RETREAT, share)
    first = (loss <= state.loss + margin) | (state.length == 0), (state.length == 1) * _RETREAT
    accepted, shorter = select(state.steps < 0, first, later)
    return accepted & ~leaps & xp.isfinite(loss), shorter


def _next_step(
    expanded: AbstractRows, problem: Problem, limits: Limits, state: State, wanted: Flag
) -> State:
    """Newton's step from a new point, and whether that point is the end.

    Work that isn't `wanted` is skipped.
    """
    state, fresh = _refreshed(expanded, problem, state, wanted)
    rounding, noise = _rounding(problem, state, expanded.epsilon)
    state = state._replace(noise=xp.where(fresh, noise, 0))
    hessian, loss = state.preconditioner, xp.abs(state.loss)
    if isinstance(hessian, lasso.Hessian):
        step, hessian, solved = lasso.newton_step(expanded, problem, limits, state, wanted)
        products = 0
    else:
        step, products, solved = _newton_step(expanded, problem, limits, state, fresh, wanted)
    previous, decrement = state.decrement, _decrement(problem, state, step)
    state = state._replace(step=step, decrement=decrement, preconditioner=hessian)

    # Without a ridge, only a preconditioner of this very point can show that it is the last.
    ridge = (problem.l2[:-1] > 0).all()
    sound = solved & (hessian.settled if isinstance(hessian, Factored) else True)
    small = (fresh | ridge) & sound & (decrement <= limits.negligible * loss + state.noise)
    # An escape must be seen before it sinks into the gradient's rounding error.
    suspect = ~problem.penalised[:-1].all() & (decrement <= _INDISTINCT * limits.baseline)
    suspect &= decrement > previous / _SETTLING
    rounding, needed = xp.where(fresh, rounding, 0), wanted & (small | suspect)
    far, escaping, separating = _test_separation(expanded, problem, limits, state, rounding, needed)

    # A far move is rounding error if no row is escaping and the decrement has stopped falling.
    optimal = small & (~far | ~escaping & (decrement > previous / 4)) & (state.damping == 0)
    exhausted = separating.any() & (decrement <= limits.negligible * limits.baseline + state.noise)
    going = (state.steps < limits.max_steps) & xp.isfinite(decrement)
    stale = far | ~sound | ~ridge & (decrement <= _NEAR * loss)
    return state._replace(
        length=xp.ones_like(state.length),
        spent=xp.where(stale, xp.inf, state.spent + xp.maximum(products - _FEW_PRODUCTS, 0)),
        far=far,
        separating=separating,
        converged=going & (optimal | exhausted),
        more=going & ~(optimal | exhausted) & (solved | (limits.max_products is None)),
    )


def _rounding(problem: Problem, state: State, epsilon: float) -> tuple[Scalar, Scalar]:
    """The rounding error of a score, and the decrement that it and the gradient's would give."""
    hessian = state.preconditioner
    terms = xp.square(state.point * xp.append(hessian.size, 1)).sum(1) * problem.present
    noise = hessian.curvature @ terms + hessian.amplification * xp.abs(state.loss)
    return epsilon * xp.sqrt(terms.max()), epsilon**2 * noise


def _test_separation(
    expanded: AbstractRows,
    problem: Problem,
    limits: Limits,
    state: State,
    rounding: Scalar,
    needed: Flag,
) -> tuple[Flag, Flag, Bool[Array, " terms"]]:
    """Whether the step moves any row far, whether any is escaping, and the terms that separate."""
    false = xp.zeros((), bool)
    if problem.family.quadratic:
        return false, false, state.separating
    moves = functools.partial(separation.moves, problem, expanded, state.step, rounding)
    far, escaping = when(needed, moves, (false, false))
    nothing = limits.negligible * xp.minimum(limits.baseline, 1) / 10
    flat, perfect = state.decrement <= nothing, xp.abs(state.loss) <= nothing

    def terms() -> Bool[Array, " terms"]:
        return separation.separating_terms(problem, expanded, state.step, flat, perfect)

    return far, escaping, when(escaping & ~state.separating.any(), terms, state.separating)


def _refreshed(
    expanded: AbstractRows, problem: Problem, state: State, wanted: Flag
) -> tuple[State, Flag]:
    """Measure the preconditioner if the passes since have cost as much. Say if it is current."""
    old, true = state.preconditioner, xp.ones((), bool)
    if isinstance(old, lasso.Hessian):
        return state._replace(preconditioner=old.refreshed(problem, expanded, wanted)), true
    if problem.family.quadratic and old.sees_correlations:
        return state, true
    if old.cost == 0:
        return state._replace(preconditioner=old.measured(problem, expanded)), true
    stale = state.spent >= old.cost
    new = when(wanted & stale, lambda: old.measured(problem, expanded), old)
    return state._replace(preconditioner=new, spent=xp.where(stale, 0, state.spent)), stale


def _newton_step(
    expanded: AbstractRows,
    problem: Problem,
    limits: Limits,
    state: State,
    fresh: Flag,
    wanted: Flag,
) -> tuple[Point, Any, Flag]:
    """The minimum of the quadratic model, the passes that it took, and whether it was reached."""
    hessian, loss, true = state.preconditioner, xp.abs(state.loss), xp.ones((), bool)
    assert not isinstance(hessian, lasso.Hessian)

    def precondition(residual: Point) -> Point:
        return problem.free(hessian.solve(residual))

    def times(direction: Point) -> Point:
        return problem.fitted(problem.hessian_times(expanded, direction))

    right = -state.gradient
    first = precondition(right)
    if hessian.direct:
        return first, 0, true
    # The model's own error is about the square of its gain, as shares of the loss.
    size = inner(right, first)
    useful = size * xp.fmin(_FORCING, size / loss) * (not problem.family.quadratic)
    target = xp.maximum(useful, limits.tol * loss + state.noise / 100)

    # The preconditioner may overlook a direction of little curvature. But none has less than the
    # ridge, which so bounds what the last step leaves to gain. A fresh Hessian overlooks one only
    # beside an outlier's, and only with several outputs.
    negligible = limits.negligible * loss + state.noise
    least = problem.l2 + fresh * hessian.least
    needs_bound = (size <= negligible) & ~(fresh & (hessian.sees_correlations and len(right) == 1))

    def unsolved(residual: Point, size: Scalar) -> Flag:
        if known((size > target) | ~needs_bound):
            return size > target
        bound = inner(residual * ((least > 0) / positive_or_one(least)), residual)
        overlooked = (bound > negligible) & (~fresh | (size > _OVERLOOKED * target))
        return (size > target) | needs_bound & overlooked

    most = limits.max_products or _MOST_PRODUCTS
    if hessian.sees_correlations:  # Rather than go on for long with a stale one, measure it again.
        most = xp.where(fresh, most, hessian.cost / 2 + 2 * _FEW_PRODUCTS)
    crowded = isinstance(hessian, Factored) and hessian.centers is not None
    share, steps = _EARLY_AMONG_MANY if crowded else _EARLY
    early = (size > share * loss) & (not problem.family.quadratic)
    most = xp.where(early, xp.minimum(most, _FEW_PRODUCTS * (state.steps // steps + 1)), most)
    step, products, solved = conjugate_gradients(
        times, precondition, right, unsolved, most * wanted, first
    )
    # A direction without curvature ends the iteration early. A fresh preconditioner can do no more.
    return step, products, solved | early | fresh & (products < most)
