"""Inverse Cholesky factors, their reliability and their derivative."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from .lapack import Square, invert_lower, over_groups, singly
from .tracing import epsilon, precise

# Up to this size, a stack of matrices is quicker without LAPACK.
_SMALL = 28


def diagonal(matrix: Square) -> Float[Array, "*groups size"]:
    """The diagonal of each matrix."""
    return jnp.diagonal(matrix, 0, -2, -1)


def diagonal_matrix(values: Float[Array, "*groups size"]) -> Square:
    """A diagonal matrix for each vector."""
    return jnp.where(jnp.eye(values.shape[-1], dtype=bool), values[..., None], 0)


def inverse_factor(matrix: Square) -> Square:
    """The lower-triangular `U` with `U matrix U' = I`; NaN if the factorisation fails."""
    if jax.default_backend() == "cpu" and matrix.shape[-1] <= _SMALL:
        factorise = _by_size
    else:
        factorise = singly(_by_lapack)
    return with_derivative(over_groups(factorise, lax.stop_gradient(matrix)), matrix)


def _by_lapack(matrix: Square) -> Square:
    return invert_lower(lax.linalg.cholesky(matrix, symmetrize_input=False))


_by_size = custom_vmap(_by_lapack)


@_by_size.def_vmap
def _by_elimination(size: int, batched: Any, stack: Square) -> tuple[Square, bool]:
    """Gauss's elimination on all the matrices at once, with the stack as the contiguous axis."""
    index = jnp.arange(stack.shape[-1])[:, None]

    def eliminate(k: Array, work: Array) -> Array:
        """Columns up to `k` hold the row operations so far, and the others what is left to do."""
        column = lax.dynamic_index_in_dim(work, k, 1, False, allow_negative_indices=False)
        row = lax.dynamic_index_in_dim(work, k, 0, False, allow_negative_indices=False)
        pivot = lax.dynamic_index_in_dim(row, k, allow_negative_indices=False)
        row = jnp.where(index < k, row, jnp.where(index == k, 1, column))
        multiples = jnp.where(index > k, column / pivot, 0)
        return jnp.where((index == k) & (index[:, None] > k), 0, work) - multiples[:, None] * row

    work = lax.fori_loop(0, len(index), eliminate, jnp.moveaxis(stack, 0, -1))
    work = jnp.moveaxis(work, -1, 0)
    scales = lax.rsqrt(diagonal(work))[..., None]
    factor = jnp.where(index > index.T, work, index == index.T) * scales
    return jnp.where(jnp.isfinite(scales).all(1, keepdims=True), factor, jnp.nan), True


def inflation(factor: Square, variances: Float[Array, "*groups size"]) -> Float[Array, "*groups"]:
    """`sum_j variances_j (U'U)_jj`. With the matrix's diagonal, its summed inflation factors."""
    return (factor * factor * variances[..., None, :]).sum((-2, -1))


def row_inflations(factor: Square, variances: Float[Array, "*groups size"]) -> Array:
    """`inflation`, row by row. A column that depends on those before it shows in its own row."""
    return (factor**2 * variances[..., None, :]).sum(-1)


def safe_inverse_factor(matrix: Square) -> Square:
    """`inverse_factor`, of a slightly raised diagonal where rounding has hidden the rank."""
    size, variances = matrix.shape[-1], diagonal(matrix)
    raised = matrix + diagonal_matrix(4 * size * epsilon() * variances)
    plain, shifted = inverse_factor(jnp.stack([matrix, raised]))
    return jnp.where(
        (inflation(plain, variances) * epsilon() < 0.1)[..., None, None], plain, shifted
    )


@jax.custom_jvp
def with_derivative(factor: Square, matrix: Square) -> Square:
    """`factor`, however it was found, as the differentiable `inverse_factor(matrix)`."""
    return factor


@with_derivative.defjvp
@precise
def _with_derivative_jvp(
    primals: tuple[Square, Square], tangents: tuple[Square, Square]
) -> tuple[Square, Square]:
    factor = with_derivative(*primals)
    change = factor @ tangents[1] @ factor.mT
    size = factor.shape[-1]
    half = jnp.tri(size, dtype=factor.dtype) - jnp.eye(size, dtype=factor.dtype) / 2
    return factor, -(change * half) @ factor
