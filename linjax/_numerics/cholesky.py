"""Inverse Cholesky factors, their reliability and their derivative."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .tracing import epsilon, precise

Square = Float[Array, "*groups size size"]


def diagonal(matrix: Square) -> Float[Array, "*groups size"]:
    """The diagonal of each matrix."""
    return jnp.diagonal(matrix, 0, -2, -1)


def diagonal_matrix(values: Float[Array, "*groups size"]) -> Square:
    """A diagonal matrix for each vector."""
    return jnp.where(jnp.eye(values.shape[-1], dtype=bool), values[..., None], 0)


def inverse_factor(matrix: Square) -> Square:
    """The lower-triangular `U` with `U matrix U' = I`; NaN if the factorisation fails."""
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


def inflation(factor: Square, variances: Float[Array, "*groups size"]) -> Float[Array, "*groups"]:
    """`sum_j variances_j (U'U)_jj`. With the matrix's diagonal, its summed inflation factors."""
    return (factor * factor * variances[..., None, :]).sum((-2, -1))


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
