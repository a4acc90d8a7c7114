"""The step under an `l1` penalty: the minimum of the quadratic model plus that penalty."""

from typing import NamedTuple

from jaxtyping import Array

from .._backend import loop, select, xp
from .._numerics.guarded import positive_or_one
from .conjugate import Operator
from .diagonal import Diagonal
from .family import Point
from .problem import Problem

# A short move leaves up to the condition number times as much to gain, so stop this much later.
_CAUTION = 1e-3
_MOST_PRODUCTS = 3000


class _Iterate(NamedTuple):
    step: Point
    product: Point
    ahead: Point
    ahead_product: Point
    momentum: Array
    bound: Array
    """The multiple of the diagonal that exceeds the Hessian along every move so far."""
    size: Array
    count: Array


def proximal_step(
    problem: Problem,
    times: Operator,
    metric: Diagonal,
    point: Point,
    gradient: Point,
    target: Array,
) -> Point:
    """Accelerated soft thresholding in the `metric`, until about `target` is left to gain."""
    assert problem.l1 is not None
    movable = problem.present[:, None] & problem.movable
    inverse, center = metric.inverse**2 * movable[:, :-1], metric.center
    bias_inverse = movable[:, -1] / metric.curvature

    def iterate(old: _Iterate) -> _Iterate:
        slope = (gradient + old.ahead_product) / old.bound
        # Written as a step, not a point, so that a small step keeps its digits.
        plain = old.ahead[:, :-1] - (slope[:, :-1] - center * slope[:, -1:]) * inverse
        most = problem.l1[:-1] / old.bound * inverse
        weight = xp.clip(-point[:, :-1], plain - most, plain + most)
        moved, shift = weight - old.ahead[:, :-1], -slope[:, -1] * bias_inverse
        bias = old.ahead[:, -1] + shift - (center * moved).sum(1)
        step = xp.concatenate([weight, bias[:, None]], 1)
        stiff = moved / positive_or_one(inverse)
        size = old.bound * (xp.vdot(moved, stiff) + shift**2 @ metric.curvature)
        change = times(step - old.ahead)
        product = old.ahead_product + change
        momentum = xp.where(xp.vdot(stiff, (step - old.step)[:, :-1]) < 0, 1, old.momentum + 1)
        push = (momentum - 1) / (momentum + 2)
        ahead = step + push * (step - old.step), product + push * (product - old.product)
        taken = _Iterate(step, product, *ahead, momentum, old.bound, size, old.count + 1)
        refused = old._replace(bound=2 * old.bound, count=old.count + 1)
        return select(xp.vdot(step - old.ahead, change) > size, refused, taken)

    zeros, one = xp.zeros_like(point), xp.ones_like(target)
    start = _Iterate(zeros, zeros, zeros, zeros, one, one, xp.inf * one, xp.int32(0))
    end = loop(lambda s: (s.size > _CAUTION * target) & (s.count < _MOST_PRODUCTS), iterate, start)
    return problem.free(end.step)


def subgradient(problem: Problem, point: Point, gradient: Point) -> Point:
    """The shortest subgradient of the objective, which is 0 at the optimum."""
    shrunk = gradient - xp.clip(gradient, -problem.l1, problem.l1)
    return xp.where(point == 0, shrunk, gradient + problem.l1 * xp.sign(point))


def penalty_change(problem: Problem, point: Point, step: Point) -> Array:
    """The change of the `l1` penalty over `step`, without cancellation."""
    if problem.l1 is None:
        return xp.zeros((), point.dtype)
    sign = xp.sign(point + step)
    return (problem.l1 * (sign * step + (sign * point - xp.abs(point)))).sum()
