"""The minimum of a quadratic plus an `l1` penalty, by an active-set method.

While no variable changes its sign the penalty is linear, so conjugate gradients apply. They move
the *active* variables: those that are not zero, and those whose slope exceeds their penalty. A
variable that would cross zero stops there.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array

from .._backend import known, linalg, loop, select, when, xp
from .._numerics.guarded import positive_or_one
from .conjugate import Operator

# A move in which several variables stop at zero must keep this share of its gain.
_KEPT_GAIN = 0.25
_MOST_ITERATIONS = 2000


class Quadratic(NamedTuple):
    """`gradient' s + s' H s / 2 + l1' |point + s|`, in variables of about unit curvature.

    Attributes:
        times: The product with `H`.
        blocks: The blocks on the diagonal of `H`, if they are at hand and are all of it.
        epsilon: The precision of `H`.
    """

    point: Array
    gradient: Array
    l1: Array
    times: Operator
    blocks: Array | None
    epsilon: float


class _Iterate(NamedTuple):
    """A step, and the state of the conjugate gradients that led to it.

    Attributes:
        slope: The gradient of the quadratic after the step.
        size: The residual's squared length under the preconditioner.
        longest: The greatest step length so far: about the inverse of the least curvature.
        barred: The variables that cut the last moves short. They stay at zero for now.
        factor: The inverse Cholesky factors of the blocks, for the `active` variables.
    """

    step: Array
    slope: Array
    residual: Array
    direction: Array
    size: Array
    longest: Array
    gain: Array
    barred: Array
    active: Array
    factor: Any
    count: Array
    more: Array


def minimum(
    model: Quadratic, solved: Callable[[Array, Array, Array], Any], wanted: Array
) -> tuple[Array, Array]:
    """The best step if it is `wanted`, and whether it was reached.

    It is when `solved(size, longest, gain)`: about `size * longest` is then left, after `gain`.
    """
    free, exact = model.l1 == 0, model.blocks is not None

    def iterate(old: _Iterate) -> _Iterate:
        value = model.point + old.step
        signs, moving = xp.sign(value), (value != 0) | free
        residual = steepest_descent(value, old.slope, model.l1) * ~old.barred
        new, direction = old, residual
        if exact:
            active = moving | (residual != 0)
            changed = (active != old.active).any() | (old.count == 0)
            factor = when(changed, lambda: _factor(model.blocks, active), old.factor)
            half = factor @ residual.reshape(len(factor), -1, 1)
            direction = (half.mT @ factor).reshape(residual.shape)
            new = old._replace(active=active, factor=factor)
        size, cut = xp.vdot(residual, direction), old.barred.any()
        if not exact:  # Polak and Ribiere's formula forgets a direction that no longer serves.
            share = (size - xp.vdot(direction, old.residual)) / old.size * ~cut
            conjugate = direction + xp.maximum(share, 0) * old.direction * moving
            direction = select(xp.vdot(residual, conjugate) > size / 2, conjugate, direction)
        more = cut | (size > 0) & ((old.count == 0) | ~solved(size, old.longest, old.gain))
        new = new._replace(
            residual=residual, direction=direction, size=size, count=old.count + 1, more=more
        )
        return new if known(~more) else select(more, _moved(model, new, value, signs), new)

    zeros, one = xp.zeros_like(model.point), xp.ones((), model.point.dtype)
    none, counters = xp.zeros_like(free), (xp.int32(0), wanted)
    start = _Iterate(
        zeros, model.gradient, zeros, zeros, one, one, 0 * one, none, none, model.blocks, *counters
    )
    end = loop(lambda state: state.more & (state.count < _MOST_ITERATIONS), iterate, start)
    return end.step, ~end.more


def steepest_descent(value: Array, slope: Array, l1: Array) -> Array:
    """The negative of the shortest subgradient, where the smooth part has this `slope`."""
    held = xp.minimum(xp.maximum(-slope, -l1), l1)
    return -(slope + xp.where(value == 0, held, l1 * xp.sign(value)))


def _factor(blocks: Any, active: Array) -> Array:
    """If the loss is not convex there may be none. Steepest descent then takes its place."""
    active, identity = active.reshape(len(blocks), -1, 1), xp.eye(blocks.shape[1])
    factor = linalg.inverse_cholesky(xp.where(active & active.mT, blocks, identity))
    return select(xp.isfinite(factor[:, -1, -1]).all(), factor, identity + xp.zeros_like(blocks))


def _moved(model: Quadratic, old: _Iterate, value: Array, signs: Array) -> _Iterate:
    """Go to the minimum along the direction, and put the variables that crossed zero back there.

    If that loses too much, go only as far as the first of them.
    """
    direction, product = old.direction, model.times(old.direction)
    descent, curvature = xp.vdot(old.residual, direction), xp.vdot(direction, product)
    least = model.epsilon * xp.vdot(direction, direction)
    length = descent / positive_or_one(xp.maximum(xp.abs(curvature), least))
    step, change = old.step + length * direction, length * product
    signs = xp.where(signs == 0, xp.sign(old.residual), signs)
    crossed = (signs * (model.point + step) < 0) & (model.l1 > 0)
    gain = length * descent / 2
    whole = old._replace(
        step=step,
        slope=old.slope + change,
        longest=xp.maximum(old.longest, length),
        gain=old.gain + gain,
        barred=xp.zeros_like(crossed),
        more=curvature >= -least,
    )

    def stopped() -> _Iterate:
        excess = (model.point + step) * crossed
        back = model.times(excess)
        kept = gain + xp.vdot(excess, change - old.residual - back / 2)
        projected = whole._replace(
            step=xp.where(crossed, -model.point, step),
            slope=whole.slope - back,
            longest=old.longest,
            gain=old.gain + kept,
        )
        if known(kept >= _KEPT_GAIN * gain):
            return projected
        lengths = xp.where(crossed, xp.abs(value) / positive_or_one(xp.abs(direction)), xp.inf)
        first = lengths.min()
        cut = old._replace(
            step=xp.where(lengths == first, -model.point, old.step + first * direction),
            slope=old.slope + first * product,
            gain=old.gain + first * (descent - first * curvature / 2),
            barred=old.barred | (lengths == first),
        )
        return select(kept >= _KEPT_GAIN * gain, projected, cut)

    return when(crossed.any(), stopped, whole)
