"""Preconditioned conjugate gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array

from .._backend import loop, select, xp

Operator = Callable[[Array], Array]


class _Iterate(NamedTuple):
    solution: Array
    residual: Array
    preconditioned: Array
    direction: Array
    size: Array
    """The residual's squared length under the preconditioner: about twice what is left to gain."""
    shortest: Array
    """The least step length so far, and at most 1."""
    count: Array
    positive: Array


def inner(a: Array, b: Array) -> Array:
    """The sum of the products of the entries. `vdot` would copy matrices stored by columns."""
    axes = "ijk"[: a.ndim]
    return xp.einsum(f"{axes},{axes}", a, b)


def _plus(vector: Array, multiple: Array, other: Array) -> Array:
    total = multiple * other
    total += vector  # In place, where arrays can be changed.
    return total


def conjugate_gradients(
    times: Operator,
    precondition: Operator,
    right: Array,
    unsolved: Callable[[Array, Array], Any],
    limit: Any,
    preconditioned: Array | None = None,
) -> tuple[Array, Array, Array]:
    """The `x` with `times(x) = right`, the products that it took, and whether those were enough.

    It goes on while `unsolved(residual, size)`, for at most `limit` products, or until a direction
    has no positive curvature. `preconditioned` is `precondition(right)`, if that is at hand.
    """

    def iterate(old: _Iterate) -> _Iterate:
        product = times(old.direction)
        curvature = inner(old.direction, product)
        length = old.size / curvature
        residual = _plus(old.residual, -length, product)
        preconditioned = precondition(residual)
        size = inner(residual, preconditioned)
        new = _Iterate(
            _plus(old.solution, length, old.direction),
            residual,
            preconditioned,
            _plus(preconditioned, size / old.size, old.direction),
            size,
            xp.minimum(old.shortest, length),
            old.count + 1,
            (curvature > 0) & xp.isfinite(size),
        )
        return select(new.positive, new, old._replace(positive=new.positive))

    first = precondition(right) if preconditioned is None else preconditioned
    size = inner(right, first)
    start = _Iterate(
        xp.zeros_like(first), right, first, first, size, xp.ones_like(size), xp.int32(0), size > 0
    )
    end = loop(
        lambda s: s.positive & (s.count < limit) & unsolved(s.residual, s.size), iterate, start
    )
    # One more step needs no product, if it is no longer than those that the products allowed.
    solution = end.solution + end.shortest * end.preconditioned
    return solution, end.count, xp.logical_not(unsolved(end.residual, end.size))
