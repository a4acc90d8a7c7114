"""The leading eigenvectors of a positive semidefinite matrix that is known by its products.

The method is Knyazev's locally optimal block conjugate gradients (LOBPCG). Each step takes the best
vectors in the span of the present ones, their residuals and their last moves. Being a block method,
it finds every vector of a repeated eigenvalue. Vectors are rows here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._backend import attach, epsilon, loop, tracing, xp
from .._convex.conjugate import conjugate_gradients
from .cholesky import diagonal, diagonal_matrix, inverse_factor
from .eigen import eigh
from .guarded import positive_or_one
from .profiles import inverse_root

Vectors = Float[Array, "vectors size"]
Product = Callable[[Vectors], Vectors]

# Spare vectors keep the rate up when the last wanted eigenvalue is close to the next.
_SPARE = 2
# The steps needed grow as the inverse root of that gap, so these are enough for a gap of 1e-5.
MAX_STEPS = 3000


class _State(NamedTuple):
    basis: Vectors
    """The vectors, then their last moves. Rows are orthonormal or zero."""
    image: Vectors
    """The products of the basis."""
    residual: Vectors
    steps: Any
    converged: Any


def lobpcg(
    times: Product, size: int, count: int, precision: float, max_steps: Any
) -> tuple[Vectors, Any, Bool[Array, ""]]:
    """The `count` leading eigenvectors, the steps taken, and whether they converged.

    The matrix is `Z'Z`, where `Z` has a norm of at most 1 and rounding errors of size `precision`.
    """
    block = min(count + _SPARE, size)
    # A vector's error is its residual over the gap, so the residual goes below what results hold.
    tolerance = epsilon() / 100

    def step(old: _State) -> _State:
        new = _orthonormal(old.residual, old.basis)
        basis, image = xp.concatenate([old.basis, new]), xp.concatenate([old.image, times(new)])
        small, live = basis @ image.T, basis.any(1)
        last = diagonal_matrix(~live * positive_or_one(xp.abs(diagonal(small)).max()))
        values, vectors = eigh((small + small.T) / 2 - last)
        values, best = values[:block], vectors.T[:block] * live
        turn = xp.concatenate([best, _orthonormal(best * (xp.arange(3 * block) >= block), best)])
        basis, image = turn @ basis, turn @ image
        residual = _outside(image[:block] - values[:, None] * basis[:block], basis)
        singular = xp.sqrt(xp.abs(values))
        rounding = precision * (singular[0] + precision) * xp.sqrt(old.steps + 1.0)  # It builds up.
        allowed = tolerance * singular[0] * singular + rounding
        unsolved = (residual * residual).sum(1) > allowed**2
        return _State(basis, image, residual, old.steps + 1, ~unsolved[:count].any())

    start = xp.asarray(np.random.default_rng(0).standard_normal((block, size)))
    empty = xp.zeros((2 * block, size))
    state = _State(empty, empty, start, xp.int32(0), xp.zeros((), bool))
    end = loop(lambda state: ~state.converged & (state.steps < max_steps), step, state)
    return end.basis[:count], end.steps, end.converged


def _outside(vectors: Vectors, basis: Vectors) -> Vectors:
    """What is left of `vectors` once their parts in the span of `basis` are removed."""
    return vectors - (vectors @ basis.T) @ basis


def _orthonormal(vectors: Vectors, basis: Vectors) -> Vectors:
    """Orthonormal rows that span what `vectors` add to `basis`, and zeros for what they don't.

    The first round may magnify rounding errors, which the second removes.
    """
    for first in (True, False):
        vectors = _outside(vectors, basis)
        gram = vectors @ vectors.T
        scale = inverse_root(diagonal(gram)) if first else xp.ones(len(gram))
        values, axes = eigh(gram * scale * scale[:, None])
        least = len(gram) * xp.finfo(gram.dtype).eps if first else 1 / 4
        vectors = (axes * inverse_root(xp.where(values > least, values, 0))).T * scale @ vectors
    return vectors


def differentiable(times: Product, vectors: Vectors, noise: float) -> Vectors:
    """Leading eigenvectors, however they were found, with the derivatives of their span.

    Those come from the implicit function theorem. An eigenvalue up to `noise` is taken for 0.
    """

    def formula() -> Vectors:
        values = lax.stop_gradient((times(vectors) * vectors).sum(1, keepdims=True))
        real = values > noise + (len(values) * epsilon()) ** 2 * values[0]
        fixed, values = vectors * real, xp.where(real, values, 1)

        def inside(rows: Vectors) -> Vectors:
            return (rows @ fixed.T) @ fixed

        def residual(span: Vectors) -> Vectors:
            """Zero for the invariant subspace's one basis whose part inside `fixed` is `fixed`."""
            image = times(span)
            gap = (image @ fixed.T) @ span - image
            return xp.where(real, (gap - inside(gap)) / values + inside(span - fixed), span)

        @tracing
        def solve(matrix: Product, right: Vectors) -> Vectors:
            enough = epsilon() ** 2 * xp.vdot(right, right)
            return conjugate_gradients(
                matrix, lambda v: v, right, lambda _, size: size > enough, MAX_STEPS
            )[0]

        def tangent_solve(matrix: Product, right: Vectors) -> Vectors:
            return lax.custom_linear_solve(matrix, right, solve, solve)

        return lax.custom_root(residual, fixed, lambda _, root: root, tracing(tangent_solve))

    span = attach(vectors, formula)
    return inverse_factor(span @ span.T + diagonal_matrix(1.0 * ~span.any(1))) @ span
