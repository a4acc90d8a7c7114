"""The derivative of the optimum, by the implicit function theorem.

The gradient is zero at the optimum, so the optimum moves by `-H^-1 d(gradient)`. Conjugate
gradients solve that by passes over the rows, without forming `H` or storing the fit's steps.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._backend import epsilon, select, tracing
from ..._backend.derivatives import jvp_of_perturbed
from ..._data.rows import AbstractRows, Block
from ..guarded import positive_or_one
from . import curvature
from .curvature import Hessian
from .problem import AbstractFamily, Linear, Point, Problem, evaluate

_MAX_ITERATIONS = 1000


class Optimum(NamedTuple):
    """A fit. None of it is differentiated."""

    at: Linear
    center: Float[Array, " features"]
    unbounded: Bool[Array, ""]


class Inverse(NamedTuple):
    """A fit's inverse Hessian, whose range is just the directions that the optimum can move in.

    Conjugate gradients never leave that range. So null directions, absent classes and weights that
    `l1` holds at zero need no further care.
    """

    problem: Problem
    hessian: Hessian
    basis: Float[Array, "rank features"] | None = None
    """For a fit in the span of few rows, whose `problem` is in these coordinates."""

    def at(self, optimum: Linear) -> Callable[[Linear], Linear]:
        """The product with it."""
        problem, root, basis = self
        active = True
        if problem.l1 is not None:
            active = jnp.pad(optimum.weight != 0, ((0, 0), (0, 1)), constant_values=True)
            root = curvature.inverse_root(curvature.restricted(root, active))

        def free(point: Point) -> Point:
            return problem.free(point) * active

        def precondition(residual: Linear) -> Linear:
            reduced = (
                residual if basis is None else residual._replace(weight=residual.weight @ basis.T)
            )
            solved = problem.frame.weights(
                free(curvature.solve(root, free(problem.frame.gradient(reduced))))
            )
            if basis is None:
                return solved
            # Outside the span of the rows there is only the penalty.
            outside = free(residual.weight - reduced.weight @ basis)
            outside = free(outside - (outside @ basis.T) @ basis)  # Again, for what rounding left.
            inverse = jnp.where(problem.l2 > 0, 1 / positive_or_one(problem.l2), 0)
            return solved._replace(weight=solved.weight @ basis + inverse * outside)

        return precondition


class Either(NamedTuple):
    """The inverse Hessian of whichever of two descents ended the fit."""

    is_first: Bool[Array, ""]
    first: Inverse
    second: Inverse

    def at(self, optimum: Linear) -> Callable[[Linear], Linear]:
        first, second = self.first.at(optimum), self.second.at(optimum)
        return lambda residual: select(self.is_first, first(residual), second(residual))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def differentiable(
    family: AbstractFamily,
    optimum: Optimum,
    inverse: Inverse | Either,
    inputs: tuple[AbstractRows, Any, Any],
) -> Linear:
    """`optimum.at`, as a function of the rows, `l2` and `l1`."""
    return optimum.at


@functools.partial(differentiable.defjvp, symbolic_zeros=True)
@tracing
def _differentiable_jvp(
    family: AbstractFamily, primals: Any, tangents: Any
) -> tuple[Linear, Linear]:
    optimum, inverse, inputs = primals
    rows, l2, _ = inputs
    at, center = differentiable(family, optimum, inverse, inputs), optimum.center

    def gradient(inputs: tuple[AbstractRows, Any, Any]) -> Linear:
        rows, l2, l1 = inputs
        penalty = l2 * at.weight + (0 if l1 is None else l1 * jnp.sign(optimum.at.weight))
        return _mean(*rows.sum(_gradient, family, center, at), penalty)

    def hessian_times(v: Linear) -> Linear:
        sums, total = rows.sum(_hessian_times, family, center, at, v)
        return _mean(sums, total, l2 * v.weight)

    def solve(times: Callable[[Linear], Linear], right: Linear) -> Linear:
        return _conjugate_gradients(times, inverse.at(optimum.at), right)

    change = jvp_of_perturbed(gradient, inputs, tangents[2])[1]
    # The solve can be transposed only if both parts move, and a penalty alone moves no bias.
    change = change._replace(bias=change.bias + 0 * change.weight[:, 0])
    move = lax.custom_linear_solve(tracing(hessian_times), change, tracing(solve), symmetric=True)
    return at, jax.tree.map(lambda a: a * jnp.where(optimum.unbounded, jnp.nan, -1), move)


def _gradient(
    block: Block, family: AbstractFamily, center: Array, at: Linear
) -> tuple[Linear, Array]:
    return evaluate(block, family, center, at).gradient, block.weight.sum()


def _hessian_times(
    block: Block, family: AbstractFamily, center: Array, at: Linear, v: Linear
) -> tuple[Linear, Array]:
    return jax.jvp(lambda at: _gradient(block, family, center, at)[0], (at,), (v,))[
        1
    ], block.weight.sum()


def _mean(sums: Linear, total: Array, penalty: Array) -> Linear:
    return Linear(sums.weight / total + penalty, sums.bias / total)


def _conjugate_gradients(
    times: Callable[[Linear], Linear], precondition: Callable[[Linear], Linear], right: Linear
) -> Linear:
    def dot(a: Linear, b: Linear) -> Array:
        return jnp.vdot(a.weight, b.weight) + jnp.vdot(a.bias, b.bias)

    def plus(a: Linear, multiple: Array, b: Linear) -> Linear:
        return jax.tree.map(lambda a, b: a + multiple * b, a, b)

    def iterate(state: tuple) -> tuple:
        solution, residual, direction, size, count = state
        product = times(direction)
        length = size / dot(direction, product)
        residual = plus(residual, -length, product)
        steepest = precondition(residual)
        new_size = dot(residual, steepest)
        turned = plus(steepest, new_size / size, direction)
        return plus(solution, length, direction), residual, turned, new_size, count + 1

    steepest = precondition(right)
    first = dot(right, steepest)
    # The product keeps a NaN on the right from becoming a zero answer.
    start = (jax.tree.map(lambda a: 0 * a, steepest), right, steepest, first, 0)
    return lax.while_loop(
        lambda s: (s[3] > epsilon() ** 1.5 * first) & (s[4] < _MAX_ITERATIONS), iterate, start
    )[0]
