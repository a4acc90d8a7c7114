"""More columns than rows: work in the space of the rows, at O(n^2 d) and with no d x d array."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from . import lapack
from .cholesky import diagonal, diagonal_matrix, inflation, inverse_factor
from .moments import combine, gram
from .rows import AbstractRows, Block
from .tracing import compiled, epsilon, is_eager, positive_or_one, precise, root

Design = Float[Array, "rows features"]


class Centred(NamedTuple):
    """Rows less their mean, times `roots`: `design' design` is their covariance."""

    design: Design
    center: Float[Array, " features"]
    roots: Float[Array, " rows"]


@compiled
def centred(block: Block) -> Centred:
    """Centre on a real row first, so that a constant column becomes exactly zero."""
    share = block.weight / block.weight.sum()
    anchor = lax.stop_gradient(combine(jax.nn.one_hot(share.argmax()[None], len(share)), block.x))
    shift = (jnp.stack([share, share]) @ (block.x - anchor))[:1]  # One sum alone is slower.
    design = ((block.x - anchor) - shift) * root(share)[:, None]
    return Centred(design, (anchor + shift)[0], root(share))


def _differences(rows: Centred) -> tuple[Design, Bool[Array, " rows"]]:
    """The rows less the heaviest, and which are then zero. Their span owes nothing to the mean."""
    heaviest = rows.roots.argmax()
    unused = (rows.roots == 0) | (jnp.arange(len(rows.roots)) == heaviest)
    anchor = jnp.outer(rows.roots / rows.roots[heaviest], rows.design[heaviest])
    return jnp.where(unused[:, None], 0, rows.design - anchor), unused


@compiled
def row_basis(rows: Centred) -> Float[Array, "rows features"]:
    """An orthonormal basis of the rows' span, as rows, with zero rows past its rank.

    Sorted by size and pivoted, QR keeps the digits of columns in small units.
    """
    size = jnp.abs(rows.design).max(0)
    order = jnp.argsort(-size)
    qr: Any = lapack.singly(lax.linalg.qr, pivoting=True, full_matrices=False)
    q, r, _ = qr(_differences(rows)[0][:, order].T)
    basis = q[jnp.argsort(order)].T
    magnitude = jnp.maximum(size, jnp.abs(rows.center) * rows.roots.max() * (size > 0))
    rounding = 8 * epsilon() * jnp.abs(basis) @ magnitude
    kept = jnp.cumprod(jnp.abs(jnp.diagonal(r)) > rounding) > 0
    return jnp.where(kept[:, None], basis, 0)


def any_basis(runner: AbstractRows, rows: Centred) -> Float[Array, "rows features"]:
    """`row_basis` with its zero rows anywhere, which is far quicker if the rows are independent."""
    basis, unreliable = _by_cholesky(rows)
    return runner.when(unreliable, lambda: row_basis(rows), basis)


@compiled
def _by_cholesky(rows: Centred) -> tuple[Array, Array]:
    differences, unused = _differences(rows)

    def orthonormal(vectors: Array) -> tuple[Array, Array]:
        kernel = gram(vectors.T) + diagonal_matrix(unused.astype(vectors.dtype))
        factor = inverse_factor(kernel)
        return factor @ vectors, inflation(factor, diagonal(kernel))

    rough, inflated = orthonormal(differences)
    # Under a large offset, what looks like one more direction may be rounding.
    offsets = (rows.center**2).sum() / (rows.design**2).sum()
    return orthonormal(rough)[0], ~(inflated * (1 + epsilon() * offsets) < 1e3 + 200 * len(rough))


def in_own_span(rows: AbstractRows) -> tuple[AbstractRows, Float[Array, "rows features"]]:
    """The centred rows in the coordinates of their `row_basis`, and that basis."""
    center, basis = _span(rows.whole())
    return rows.then(Partial(_rotated, center, basis), width=len(basis)), basis


@compiled
def _span(block: Block) -> tuple[Array, Array]:
    rows = centred(lax.stop_gradient(block))
    return rows.center, row_basis(rows)


def _rotated(center: Array, basis: Array, block: Block) -> Block:
    return block._replace(x=(block.x - center) @ basis.T)


class _Dual(NamedTuple):
    weights: Float[Array, "targets features"]
    inverse: Float[Array, "rows rows"]
    """Of the kernel `design design' + l2 + filler roots roots'`."""
    filler: Float[Array, ""]
    """Centring makes `roots` a null direction. The targets have no part in it, so it is filled."""


def ridge(
    runner: AbstractRows, rows: Centred, targets: Float[Array, "targets rows"], l2: Array
) -> Float[Array, "targets features"]:
    """The shortest `W` that minimises `|W design' - targets|^2 + l2 |W|^2`, for centred targets."""
    fixed = (rows, targets, l2) if is_eager() else lax.stop_gradient((rows, targets, l2))
    dual, unreliable = _by_kernel(*fixed)
    dual = runner.when(unreliable, lambda: _by_basis(*fixed), dual)
    return dual.weights if is_eager() else _with_derivative(dual, rows, targets, l2)


@compiled
def _by_kernel(rows: Centred, targets: Array, l2: Array) -> tuple[_Dual, Array]:
    kernel = gram(rows.design.T)
    typical = diagonal(kernel).max() + l2
    kernel += typical * jnp.outer(rows.roots, rows.roots)
    kernel += diagonal_matrix(jnp.where(rows.roots == 0, typical, l2))
    factor = inverse_factor(kernel)
    inverse, inflated = gram(factor), inflation(factor, diagonal(kernel))
    reliable = inflated * np.finfo(np.float32).eps < 0.01 + 1e-4 * len(kernel)
    corrections = jnp.where(reliable & (inflated > 2 * len(kernel)), 2, 0)

    def correct(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Solve again for the residual, which the rows give more accurately than the kernel."""
        a, weights = state
        step = (targets - weights @ rows.design.T - l2 * a) @ inverse
        return a + step, weights + step @ rows.design

    a = targets @ inverse
    weights = lax.fori_loop(0, corrections, correct, (a, a @ rows.design))[1]
    return _Dual(weights, inverse, typical), ~reliable


@compiled
def _by_basis(rows: Centred, targets: Array, l2: Array) -> _Dual:
    basis = row_basis(rows)
    z = rows.design @ basis.T
    scale = positive_or_one(jnp.maximum(jnp.abs(z).max(0), jnp.sqrt(l2)))
    z, dropped = z / scale, ~basis.any(1)
    factor = inverse_factor(
        z.T @ z + diagonal_matrix(jnp.where(dropped, 1, (jnp.sqrt(l2) / scale) ** 2))
    )
    solved = z @ factor.T @ factor / scale
    # The kernel's inverse within the span of `z`, and `1 / l2` outside it.
    q = z / positive_or_one(jnp.abs(z).max(0))
    left = q @ lapack.inverse(q.T @ q + diagonal_matrix(dropped.astype(z.dtype)))
    inside = (left / (scale * positive_or_one(jnp.abs(z).max(0)))) @ solved.T
    outside = diagonal_matrix(jnp.sign(rows.roots)) - jnp.outer(rows.roots, rows.roots) - left @ q.T
    deficient = (l2 > 0) & ((~dropped).sum() < (rows.roots > 0).sum() - 1)
    filler = scale.max() ** 2
    filled = jnp.outer(rows.roots, rows.roots) / (filler + l2)
    inverse = inside + filled + jnp.where(deficient, outside / l2, 0)
    return _Dual(targets @ solved @ basis, inverse, filler)


@jax.custom_jvp
def _with_derivative(dual: _Dual, rows: Centred, targets: Array, l2: Array) -> Array:
    return dual.weights


@_with_derivative.defjvp
@precise
def _with_derivative_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """`W = a design` with `a (design design' + l2) = targets`: differentiate both."""
    (dual, rows, targets, l2), (_, d_rows, d_targets, d_l2) = primals, tangents
    design, roots = rows.design, rows.roots

    def filled(a: Array, roots: Array) -> Array:
        return dual.filler * jnp.outer(a @ roots, roots)

    def solve(right: Array) -> Array:
        return lax.custom_linear_solve(
            precise(lambda a: (a @ design) @ design.T + l2 * a + filled(a, roots)),
            right,
            precise(lambda _, b: b @ dual.inverse),
            symmetric=True,
        )

    weights, a = _with_derivative(*primals), solve(targets)
    direct = a @ d_rows.design
    d_filled = jax.jvp(lambda roots: filled(a, roots), (roots,), (d_rows.roots,))[1]
    d_kernel = direct @ design.T + weights @ d_rows.design.T + d_l2 * a + d_filled
    return weights, direct + solve(d_targets - d_kernel) @ design
