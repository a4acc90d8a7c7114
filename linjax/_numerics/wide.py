"""More columns than rows: work in the space of the rows, at O(n^2 d) and with no d x d array."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from .._backend import (
    attach,
    custom_jvp,
    epsilon,
    is_differentiated,
    linalg,
    loop,
    scan,
    stop_gradient,
    tracing,
    when,
    xp,
)
from .._data.design import combine, gram, project, project_centred
from .._data.rows import AbstractRows, Block
from .cholesky import diagonal, diagonal_matrix, inflation, inverse_factor
from .covariance import ROUNDINGS
from .guarded import positive_or_one, root

Design = Float[Array, "rows features"]

# A weight of 0 is raised to this share where its derivative is wanted, since its root has none.
_LEAST_SHARE = 1e-14
# Cholesky's QR is trusted while the summed inflation factors are under this much, and this much
# more for each row. Independent rows come to far less, and dependent ones to about `1 / eps`.
_INFLATION, _INFLATION_PER_ROW = 1000, 200


class Centred(NamedTuple):
    """Rows less their mean, times `roots`: `design' design` is their covariance."""

    design: Design
    center: Float[Array, " features"]
    roots: Float[Array, " rows"]


def centred(block: Block, regularised: Any = False) -> Centred:
    """Centre on a real row first, so that a constant column becomes exactly zero.

    Unless it is `regularised`, a fit goes through every row and has no derivative at weight 0.
    """
    share = block.weight / block.weight.sum()
    share = share + _LEAST_SHARE * ((share == 0) & regularised & is_differentiated(share))
    anchor = stop_gradient(block.x[share.argmax()])
    design = block.x - anchor
    shift = combine(share[None], design)[0]
    design -= shift
    design *= root(share).astype(design.dtype)[:, None]
    return Centred(design, xp.asarray(anchor, float) + shift, root(xp.asarray(share, float)))


def _differences(rows: Centred) -> tuple[Design, Bool[Array, " rows"]]:
    """The rows less the heaviest, and which are then zero. Their span owes nothing to the mean."""
    heaviest = rows.roots.argmax()
    unused = (rows.roots == 0) | (xp.arange(len(rows.roots)) == heaviest)
    plain = rows.design / positive_or_one(rows.roots).astype(rows.design.dtype)[:, None]
    return xp.where(unused[:, None], 0, plain - plain[heaviest]), unused


def row_basis(rows: Centred) -> Design:
    """An orthonormal basis of the rows' span, as rows, of which those past its rank are zero."""
    fixed = stop_gradient(rows)
    differences, unused = _differences(fixed)
    basis, reliable = _by_cholesky(differences, unused, fixed.center)
    basis = when(~reliable, lambda: _by_reflections(differences, fixed.center), basis)

    def turning() -> Design:
        """The same combinations of the rows as they move, made orthonormal."""
        absent = diagonal_matrix(1.0 * ~basis.any(1))
        q, r = linalg.qr(xp.concatenate([differences @ basis.T, absent]))
        moved = linalg.solve_triangular(r, q[: len(r)].T, lower=False) @ _differences(rows)[0]
        return inverse_factor(moved @ moved.T + absent) @ moved

    return attach(basis, turning)


def _by_cholesky(differences: Design, unused: Array, center: Array) -> tuple[Design, Array]:
    """Cholesky's QR, twice; and whether the rows were independent enough for it."""

    def orthonormal(vectors: Array, _: Any) -> tuple[Array, Array]:
        kernel = gram(vectors.T) + diagonal_matrix(1.0 * unused)
        factor = linalg.inverse_cholesky(kernel)
        return combine(factor, vectors), inflation(factor, diagonal(kernel))

    basis, inflated = scan(orthonormal, differences, xp.arange(2))
    # Under a large offset, what looks like one more direction may be rounding.
    offsets = (center**2).sum() * len(differences) / (differences**2).sum()
    return basis, inflated[0] * (1 + epsilon() * offsets) < _INFLATION + _INFLATION_PER_ROW * len(
        basis
    )


def _by_reflections(differences: Design, center: Array) -> Design:
    """Householder's QR, of the rows that are more than rounding away from those before them."""
    count = len(differences)
    size = xp.abs(differences).max(0)
    standard = differences / positive_or_one(xp.asarray(xp.maximum(size, xp.abs(center)), float))
    noise = ROUNDINGS * epsilon() * xp.sqrt((size > 0).sum().clip(1)) * xp.eye(count)
    triangle = linalg.qr(xp.concatenate([standard.T, noise]), "r")
    independent = (linalg.solve_triangular(triangle.T, noise, lower=True) ** 2).sum(1) < 1 / 2
    # An echelon form, with the largest columns first, keeps the digits of those in small units.
    rows, columns = xp.argsort(~independent, stable=True), xp.argsort(-size)
    kept = xp.asarray(xp.where(independent[:, None], differences, 0)[rows][:, columns], float)
    basis = linalg.qr(linalg.qr(kept, "r").T)[0][xp.argsort(columns)].T
    return xp.where(independent[rows, None], basis, 0)


def in_span(rows: AbstractRows, center: Array, basis: Design) -> AbstractRows:
    """The rows less `center`, in the coordinates of a `basis`."""
    return rows.then(Partial(_rotated, center, basis), width=len(basis))


def _rotated(center: Array, basis: Array, block: Block) -> Block:
    return block._replace(x=project_centred(basis, block.x, center).T)


class _Dual(NamedTuple):
    weights: Float[Array, "targets features"]
    inverse: Float[Array, "rows rows"]
    """Of the kernel `design design' + l2 + filler roots roots'`."""
    filler: Float[Array, ""]
    """Centring makes `roots` a null direction. The targets have no part in it, so it is filled."""


def ridge(
    rows: Centred, targets: Float[Array, "targets rows"], l2: Array
) -> Float[Array, "targets features"]:
    """The shortest `W` that minimises `|W design' - targets|^2 + l2 |W|^2`, for centred targets."""
    fixed = stop_gradient((rows, targets, l2))
    dual, unreliable = _by_kernel(*fixed)
    dual = when(unreliable, lambda: _by_basis(*fixed), dual)
    return _with_derivative(dual, rows, targets, l2)


def _by_kernel(rows: Centred, targets: Array, l2: Array) -> tuple[_Dual, Array]:
    """Solve the dual problem by Cholesky, and say whether it was too ill-conditioned for that."""
    kernel = xp.asarray(gram(rows.design.T), float)
    typical = diagonal(kernel).max() + l2
    kernel += typical * xp.outer(rows.roots, rows.roots)
    kernel += diagonal_matrix(xp.where(rows.roots == 0, typical, l2))
    factor = inverse_factor(kernel)
    inverse, inflated = gram(factor), inflation(factor, diagonal(kernel))
    reliable = inflated * np.finfo(np.float32).eps < 0.01 + 1e-4 * len(kernel)
    corrections = xp.where(reliable & (inflated > 2 * len(kernel)), 2, 0)

    def correct(state: tuple) -> tuple:
        """Solve again for the residual, which the rows give more accurately than the kernel."""
        a, weights, done = state
        step = (targets - project(weights, rows.design) - l2 * a) @ inverse
        return a + step, weights + combine(step, rows.design), done + 1

    a = targets @ inverse
    start = a, xp.asarray(combine(a, rows.design), float), 0
    weights = loop(lambda state: state[2] < corrections, correct, start)[1]
    return _Dual(weights, inverse, typical), ~reliable


def _by_basis(rows: Centred, targets: Array, l2: Array) -> _Dual:
    """Solve the primal problem in an orthonormal basis of the rows' span."""
    basis = _by_reflections(_differences(rows)[0], rows.center)
    z = rows.design @ basis.T
    scale = positive_or_one(xp.maximum(xp.abs(z).max(0), xp.sqrt(l2)))
    z, dropped = z / scale, ~basis.any(1)
    factor = inverse_factor(
        z.T @ z + diagonal_matrix(xp.where(dropped, 1, (xp.sqrt(l2) / scale) ** 2))
    )
    solved = z @ factor.T @ factor / scale
    # The kernel's inverse within the span of `z`, and `1 / l2` outside it.
    q = z / positive_or_one(xp.abs(z).max(0))
    left = q @ linalg.inverse(q.T @ q + diagonal_matrix(dropped.astype(z.dtype)))
    inside = (left / (scale * positive_or_one(xp.abs(z).max(0)))) @ solved.T
    outside = diagonal_matrix(xp.sign(rows.roots)) - xp.outer(rows.roots, rows.roots) - left @ q.T
    deficient = (l2 > 0) & ((~dropped).sum() < (rows.roots > 0).sum() - 1)
    filler = scale.max() ** 2
    filled = xp.outer(rows.roots, rows.roots) / (filler + l2)
    inverse = inside + filled + xp.where(deficient, outside / l2, 0)
    return _Dual(targets @ solved @ basis, inverse, filler)


@custom_jvp
def _with_derivative(dual: _Dual, rows: Centred, targets: Array, l2: Array) -> Array:
    return dual.weights


@_with_derivative.defjvp
def _with_derivative_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """`W = a design` with `a (design design' + l2) = targets`: differentiate both."""
    (dual, rows, targets, l2), (_, d_rows, d_targets, d_l2) = primals, tangents
    design, roots = rows.design, rows.roots

    def filled(a: Array, roots: Array) -> Array:
        return dual.filler * xp.outer(a @ roots, roots)

    def solve(right: Array) -> Array:
        return lax.custom_linear_solve(
            tracing(lambda a: (a @ design) @ design.T + l2 * a + filled(a, roots)),
            right,
            tracing(lambda _, b: b @ dual.inverse),
            symmetric=True,
        )

    weights, a = _with_derivative(*primals), solve(targets)
    direct = a @ d_rows.design
    d_filled = jax.jvp(lambda roots: filled(a, roots), (roots,), (d_rows.roots,))[1]
    d_kernel = direct @ design.T + weights @ d_rows.design.T + d_l2 * a + d_filled
    return weights, direct + solve(d_targets - d_kernel) @ design
