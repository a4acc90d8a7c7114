"""Inverse Cholesky factors, their reliability and their derivative."""

from typing import Any

from jaxtyping import Array, Float

from .._backend import custom_jvp, linalg, loop, stop_gradient, xp

Square = Float[Array, "*groups size size"]

# A factor is mostly rounding error once its summed inflation factors reach this share of 1 / eps.
_UNRELIABLE = 0.1
# Each attempt raises the diagonal this many times further. The first is then almost always enough.
_SHIFT_GROWTH = 16


def diagonal(matrix: Square) -> Float[Array, "*groups size"]:
    """The diagonal of each matrix."""
    size = matrix.shape[-1]  # XLA fuses a slice with its use, where `xp.diagonal` is a kernel.
    return matrix.reshape(*matrix.shape[:-2], size * size)[..., :: size + 1]


def diagonal_matrix(values: Float[Array, "*groups size"]) -> Square:
    """A diagonal matrix for each vector."""
    return xp.where(xp.eye(values.shape[-1], dtype=bool), values[..., None], 0)


def inverse_factor(matrix: Square) -> Square:
    """The lower-triangular `U` with `U matrix U' = I`; NaN if the factorisation fails."""
    return with_derivative(linalg.inverse_cholesky(stop_gradient(matrix)), matrix)


def row_inflations(factor: Square, variances: Float[Array, "*groups size"]) -> Array:
    """`sum_j U_ij^2 variances_j`. A column that depends on those before it shows in its own row."""
    return ((factor * factor) @ variances[..., None])[..., 0]


def inflation(factor: Square, variances: Float[Array, "*groups size"]) -> Float[Array, "*groups"]:
    """With the matrix's own diagonal as `variances`, the sum of its variance inflation factors."""
    return row_inflations(factor, variances).sum(-1)


def safe_inverse_factor(matrix: Square, precision: float) -> Square:
    """`inverse_factor` with no derivative, of a diagonal raised if rounding has hidden the rank.

    `precision` is the relative error of the matrix's entries.
    """
    variances = diagonal(matrix)

    def attempt(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        shift = state[2]
        factor = linalg.inverse_cholesky(matrix + diagonal_matrix(shift[..., None] * variances))
        failed = ~(inflation(factor, variances) * precision < _UNRELIABLE) & (shift < 1)
        larger = _SHIFT_GROWTH * xp.maximum(shift, matrix.shape[-1] * precision)
        return factor, failed.any(), xp.where(failed, larger, shift)

    start = matrix, True, xp.zeros(matrix.shape[:-2], matrix.dtype)
    return loop(lambda state: state[1], attempt, start)[0]


@custom_jvp
def with_derivative(factor: Square, matrix: Square) -> Square:
    """`factor`, however it was found, as the differentiable `inverse_factor(matrix)`."""
    return factor


@with_derivative.defjvp
def _with_derivative_jvp(primals: tuple, tangents: tuple) -> tuple[Square, Square]:
    factor = with_derivative(*primals)
    change = factor @ tangents[1] @ factor.mT
    size = factor.shape[-1]
    half = xp.tri(size, dtype=factor.dtype) - xp.eye(size, dtype=factor.dtype) / 2
    return factor, -(change * half) @ factor


@custom_jvp
def inverse(matrix: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """The inverse of a matrix."""
    return linalg.inverse(matrix)


@custom_jvp
def inverse_lower(matrix: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """The inverse of a lower-triangular matrix."""
    return linalg.solve_triangular(matrix, xp.eye(len(matrix), dtype=matrix.dtype), lower=True)


def _inverse_change(result: Square, change: Square) -> tuple[Square, Square]:
    return result, -result @ change @ result


inverse.defjvp(lambda primals, tangents: _inverse_change(inverse(*primals), *tangents))
inverse_lower.defjvp(lambda primals, tangents: _inverse_change(inverse_lower(*primals), *tangents))
