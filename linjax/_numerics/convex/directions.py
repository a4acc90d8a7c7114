"""The step that minimises a quadratic model: the plan's Hessian, corrected by the last steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._backend import select
from ..cholesky import diagonal
from ..guarded import positive_or_one
from ..unported import singly
from . import curvature
from .curvature import Hessian
from .problem import Point, Problem

_MEMORY = 12


class Memory(NamedTuple):
    """The last steps and the changes of gradient over them, oldest first. Empty slots are zero.

    Each pair is scaled so that its product is 1.
    """

    steps: Float[Array, "memory parameters"]
    changes: Float[Array, "memory parameters"]

    @classmethod
    def empty(cls, point: Point) -> "Memory":
        zeros = jnp.zeros((_MEMORY, point.size), point.dtype)
        return cls(zeros, zeros)

    def after(self, step: Point, change: Point, forget: Bool[Array, ""]) -> "Memory":
        """With one more pair, if it shows positive curvature; or with none at all."""
        product = jnp.vdot(step, change)
        valid = (product > 0) & jnp.isfinite(product)

        def pushed(old: Array, new: Point) -> Array:
            longer = jnp.concatenate([old[1:], new.reshape(1, -1) * lax.rsqrt(product)])
            return jnp.where(forget, 0, jnp.where(valid, longer, old))

        return Memory(pushed(self.steps, step), pushed(self.changes, change))


def newton(
    problem: Problem, solve: Callable[[Array], Array], memory: Memory | None, gradient: Point
) -> Point:
    """`-H^-1 gradient`, for the `H` that `solve` inverts and its BFGS updates in compact form."""
    if memory is None:
        return -problem.free(solve(gradient))
    steps, changes = memory
    triangle = jnp.triu(steps @ changes.T, 1) + jnp.eye(len(steps), dtype=steps.dtype)

    def solved(right: Array, transposed: bool) -> Array:
        options = {"left_side": True, "transpose_a": transposed}
        return singly(lax.linalg.triangular_solve, **options)(triangle, right)

    along = solved(steps @ gradient.ravel(), False)
    pair = jnp.stack([gradient.ravel() - along @ changes, changes[-1]])
    rest, newest = solve(pair.reshape(2, *gradient.shape))
    # Scale the plan's Hessian to agree with the newest pair.
    rest = problem.free(rest).ravel() / positive_or_one(jnp.vdot(newest, changes[-1]))
    return -(rest + solved(along - changes @ rest, True) @ steps).reshape(gradient.shape)


def _updated(hessian: Hessian, memory: Memory | None) -> Callable[[Point], Point]:
    """The product with the Hessian after its BFGS updates."""
    if memory is None:
        return lambda v: curvature.times(hessian, v)
    steps, changes = memory
    products = curvature.times(hessian, steps.reshape(len(steps), hessian.shape[0], -1)).reshape(
        steps.shape
    )
    scale = 1 / positive_or_one(jnp.vdot(products[-1], steps[-1]))

    def unroll(removed: Array, i: Array) -> tuple[Array, None]:
        older = (jnp.arange(len(steps)) < i) * (changes @ steps[i])
        product = scale * products[i] + older @ changes - (removed @ steps[i]) @ removed
        size = jnp.vdot(product, steps[i])
        return removed.at[i].set(jnp.where(size > 0, product * lax.rsqrt(size), 0)), None

    removed = lax.scan(unroll, jnp.zeros_like(steps), jnp.arange(len(steps)))[0]

    def times(v: Point) -> Point:
        update = (changes @ v.ravel()) @ changes - (removed @ v.ravel()) @ removed
        return scale * curvature.times(hessian, v) + update.reshape(v.shape)

    return times


class _Descent(NamedTuple):
    step: Point
    product: Point
    ahead: Point
    ahead_product: Point
    momentum: Array
    bound: Array
    count: Array
    first: Array
    latest: Array


def proximal(
    problem: Problem, hessian: Hessian, memory: Memory | None, point: Point, gradient: Point
) -> Point:
    """Minimise the quadratic model plus the `l1` penalty, by accelerated soft thresholding.

    It needs no data. The metric is the Hessian's diagonal times a `bound`, raised when too low.
    """
    times = _updated(hessian, memory)
    metric = hessian if hessian.ndim == 2 else diagonal(hessian).reshape(point.shape)
    metric = jnp.maximum(metric, 1e-6 * metric.max() + jnp.finfo(metric.dtype).tiny)
    limit = min(max(10**8 // (hessian.size + 4 * _MEMORY * point.size), 30), 3000)

    def descend(s: _Descent) -> _Descent:
        stiff = s.bound * metric
        # Written as a step, not a point, so that small steps keep their digits.
        plain, most = s.ahead - (gradient + s.ahead_product) / stiff, problem.thresholds / stiff
        step = jnp.where(problem.present[:, None], jnp.clip(-point, plain - most, plain + most), 0)
        move = step - s.ahead
        moved = times(move)
        size, product = jnp.vdot(move, stiff * move), s.ahead_product + moved
        restart = jnp.vdot(move * metric, step - s.step) < 0
        momentum = jnp.where(restart, 1, s.momentum + 1)
        push = (momentum - 1) / (momentum + 2)
        ahead, ahead_product = step + push * (step - s.step), product + push * (product - s.product)
        first = jnp.where(s.first < 0, size, s.first)
        taken = _Descent(
            step, product, ahead, ahead_product, momentum, s.bound, s.count + 1, first, size
        )
        refused = s._replace(bound=2 * s.bound, count=s.count + 1)
        return select(jnp.vdot(move, moved) > size, refused, taken)

    zeros, one = jnp.zeros_like(point), jnp.ones_like(point, shape=())
    start = _Descent(
        zeros, zeros, zeros, zeros, one, one, jnp.zeros_like(one, jnp.int32), -one, one
    )
    return lax.while_loop(
        lambda s: (s.count < limit) & (s.latest > 1e-7 * s.first), descend, start
    ).step
