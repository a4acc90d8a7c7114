"""The principal axes of profiles under the chi-square distance: the quantification methods' core.

Vectors here are standardised, that is, times the roots of their masses, so that axes are
orthonormal. Each factor is written so that products which don't depend on a choice among tied axes,
such as distances, have exact derivatives at a tie.
"""

from typing import NamedTuple

from jaxtyping import Array, ArrayLike, Float

from .._backend import epsilon, stop_gradient, xp
from .cholesky import diagonal, diagonal_matrix, inverse_factor, inverse_lower
from .discriminant import signs
from .eigen import eigh, leading_eigenvectors, weighted_gram_eigh
from .guarded import positive_or_one, root

Axes = Float[Array, "points axes"]
Masses = Float[Array, " points"]
Square = Float[Array, "points points"]

# How many roundings a quantity must exceed to count as more than noise.
ROUNDINGS = 32


def inverse_root(masses: Array) -> Array:
    """`1 / sqrt(masses)`, and 0 for a point with no mass."""
    return xp.where(masses == 0, 0, 1 / xp.sqrt(positive_or_one(masses)))


def standardised(covariance: Square, masses: Masses) -> Square:
    """`P^-1/2 covariance P^-1/2`, for the masses `P`."""
    scale = inverse_root(masses)
    return covariance * scale * scale[:, None]


def low_rank_loss(explained: Float[Array, ""], gram: Float[Array, "axes axes"]) -> Float[Array, ""]:
    """`-2 tr(F'CF) + |G|^2`, from the trace and `G = F'PF`."""
    return (gram**2).sum() - 2 * explained


def leading(scatter: Square, masses: Masses, count: int) -> Axes:
    """The leading eigenvectors of a standardised, centred scatter.

    The constant axis and the empty points are moved below zero, behind even the weakest real axis.
    """
    trivial = xp.outer(root(masses), root(masses)) + diagonal_matrix(1.0 * (masses == 0))
    depth = stop_gradient(positive_or_one(diagonal(scatter).max()))
    return leading_eigenvectors(count, scatter - depth * trivial)


class Principal(NamedTuple):
    """A singular value decomposition: `matrix @ right = left @ stretch`. Noise axes are zero."""

    squares: Float[Array, " axes"]
    left: Axes
    stretch: Float[Array, "axes axes"]
    """The diagonal matrix of singular values. At a tie its derivative is not diagonal."""
    right: Float[Array, "columns axes"]


def principal(
    matrix: Float[Array, "points columns"],
    count: int,
    noise: ArrayLike = 0.0,
    masses: Masses | None = None,
) -> Principal:
    """The `count` leading axes of `matrix`, whose entries have rounding errors of size `noise`.

    With `masses`, each point counts that much, so that `left' diag(masses) left = I`.
    """
    masses = xp.ones(len(matrix), matrix.dtype) if masses is None else masses
    squares, right = weighted_gram_eigh(matrix, masses)
    squares, right = squares[:count], right[:, :count]
    real = squares > ROUNDINGS**2 * (epsilon() ** 2 * squares[0] + noise**2)
    squares, right = xp.where(real, squares, 0), xp.where(real, right, 0)
    turned = matrix @ right
    left = turned * inverse_root(squares)
    left = left @ inverse_factor(left.T * masses @ left + diagonal_matrix(1.0 * ~real)).T
    return Principal(squares, left, left.T * masses @ turned, right)


class Quantified(NamedTuple):
    """The solution of `C scores = P scores diag(eigenvalues)` with `scores' P scores = I`."""

    eigenvalues: Float[Array, " axes"]
    scores: Axes
    coordinates: Axes
    """The scores times the roots of the eigenvalues."""


def quantify(
    covariance: Square, masses: Masses, count: int, noise: float, span: Axes | None = None
) -> Quantified:
    """The leading axes, or with `span`, the best that one step of power iteration from it holds."""
    scatter = standardised(covariance, masses)
    if span is None:
        axes = leading(scatter, masses, count)
    else:
        axes = principal(scatter @ (span * root(masses)[:, None]), count).left
        axes = axes @ eigh(axes.T @ scatter @ axes)[1]
    axes *= signs(axes * inverse_root(masses)[:, None])
    inner = axes.T @ scatter @ axes
    real = diagonal(inner) > ROUNDINGS * epsilon() * inner[0, 0] + noise
    inner = xp.where(real & real[:, None], inner, 0)
    scores = xp.where(real, axes, 0) * inverse_root(masses)[:, None]
    stretch = inverse_lower(inverse_factor(inner + diagonal_matrix(1.0 * ~real)))
    return Quantified(diagonal(inner), scores, scores @ stretch)
