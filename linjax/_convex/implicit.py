"""The derivative of the optimum, by the implicit function theorem.

The gradient is zero at the optimum, so the optimum moves by `-H^-1 d(gradient)`. Conjugate
gradients solve that by passes over the rows, without forming `H` or storing the fit's steps.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .._backend import Boxed, custom_jvp, epsilon, stop_gradient, tracing
from .._backend.derivatives import jvp_of_perturbed
from .._data.rows import AbstractRows, total_weight
from .conjugate import Operator, conjugate_gradients
from .family import Point
from .newton import Preconditioner
from .problem import Problem

_MOST_PRODUCTS = 1000


class Optimum(NamedTuple):
    """A fit. None of it is differentiated."""

    point: Point
    preconditioner: Preconditioner
    exists: Bool[Array, ""]


@custom_jvp
def differentiable(optimum: Optimum, inputs: Boxed[tuple[AbstractRows, Problem]]) -> Point:
    """`optimum.point`, as a function of the rows, the penalties and the family's leaves."""
    return optimum.point


def _jvp(primals: Any, tangents: Any) -> tuple[Point, Point]:
    optimum, inputs = primals
    point, (rows, problem) = differentiable(optimum, inputs), inputs.value
    fixed = stop_gradient(problem)
    signs, active = _active_set(fixed, optimum.point)

    def gradient(inputs: Boxed[tuple[AbstractRows, Problem]]) -> Point:
        rows, problem = inputs.value
        problem = dataclasses.replace(problem, total_weight=total_weight(rows))
        smooth = problem.evaluate(problem.at(rows, point), point)[1]
        return smooth if problem.l1 is None else smooth + problem.l1 * signs

    def hessian_times(direction: Point) -> Point:
        current = dataclasses.replace(problem, total_weight=total_weight(rows))
        return current.hessian_times(problem.at(rows, point), direction)

    def free(direction: Point) -> Point:
        return fixed.free(direction) * active

    def solve(times: Operator, right: Point) -> Point:
        # The iteration stays in the preconditioner's range, so it never meets a null direction.
        def precondition(residual: Point) -> Point:
            return free(optimum.preconditioner.solve(residual))

        right = free(right)
        first = precondition(right)
        target = epsilon() ** 1.5 * jnp.vdot(right, first)
        return conjugate_gradients(
            lambda direction: free(times(direction)),
            precondition,
            right,
            lambda _, size: size > target,
            _MOST_PRODUCTS,
            first,
        )[0]

    change = jvp_of_perturbed(gradient, inputs, tangents[1])[1]
    move = lax.custom_linear_solve(tracing(hessian_times), change, tracing(solve), symmetric=True)
    return point, move * jnp.where(optimum.exists, -1, jnp.nan)


differentiable.defjvp(_jvp, symbolic_zeros=True)


def _active_set(problem: Problem, point: Point) -> tuple[Any, Any]:
    """The slopes of `|weight|`, and which parameters `l1` doesn't hold at zero."""
    if problem.l1 is None:
        return None, True
    active = (point != 0) | (problem.l1 == 0)
    if not problem.family.shift_invariant:
        return jnp.sign(point), active
    # With no penalty a shift is free, and the least `l1` would make each feature's median zero.
    order = jnp.sign(point[:, None] - point) * problem.present[:, None]
    return jnp.sign(jnp.where(problem.penalised, point, order.sum(1))), active
