"""The regularised covariances that models make of moments, in standardised units."""

from typing import Any, NamedTuple

from jaxtyping import Array, ArrayLike, Float

from .._backend import (
    epsilon,
    stop_gradient,
    xp,
)
from .._data.design import gram
from .cholesky import diagonal, diagonal_matrix
from .guarded import positive_or_one, root
from .moments import Sums, power_of_two
from .penalty import for_each_feature

Matrix = Float[Array, "features features"]
Matrices = Float[Array, "groups features features"]

# A spread of up to this many machine epsilons of the values may be their rounding error.
ROUNDINGS = 4
# The least within-class spread, in machine epsilons of the total: well clear of rounding errors.
_FLOOR_ROUNDINGS = 128


def variance_floor() -> float:
    """The share of the total variance that stands in for a within-class variance of zero.

    A column that is constant in each class then separates them, with finite weights.
    """
    return (_FLOOR_ROUNDINGS * epsilon()) ** 2


class Blend(NamedTuple):
    """Which covariances to whiten. With `W` a mix of the classes' scatters, each one is

    `(1 - shrinkage) W + shrinkage diag(W) + between * (covariance of the class means) + l2`.
    """

    between: ArrayLike
    l2: Any = 0.0
    """One number, one for each feature, or a matrix."""
    shrinkage: ArrayLike = 0.0
    """One value, or one for each group."""
    mix: Float[Array, "groups classes"] | None = None
    """Each group's multiple of each class's scatter. By default `W` is the pooled covariance.

    There is one group, or one for each class that has the same multiple of all the other classes.
    """
    rounding: Float[Array, "classes features"] | None = None
    """The errors of the means, to be added as spread: a class with none would miss its own rows."""


class Covariance(NamedTuple):
    """A blend in standardised units, in the parts that a second pass treats differently."""

    scatter: Matrices
    mix: Float[Array, "groups classes"]
    means: Float[Array, "classes features"]
    ridge: Matrices
    null: Matrix

    def matrices(self) -> Matrices:
        return self.scatter + gram(self.means) + self.ridge + self.null


def standard_units(sums: Sums, l2: Any) -> tuple[Array, Array]:
    """Each feature's scale, and whether it is constant up to rounding."""
    center, means = stop_gradient(sums.centred())
    priors, l2 = stop_gradient((sums.priors, xp.asarray(l2)))
    l2 = diagonal(l2) if l2.ndim == 2 else for_each_feature("l2", l2, len(center))
    spread = xp.maximum(sums.spread(), (xp.abs(means) * xp.sqrt(priors)[:, None]).max(0))
    scale = xp.maximum(spread, xp.sqrt(l2))
    constant = scale <= ROUNDINGS * epsilon() * xp.abs(center)
    scale = xp.where(constant, positive_or_one(xp.abs(center)), scale)
    scale = power_of_two(scale * 2**0.5)  # Dividing by it is exact, and it has no derivative.
    return scale, constant


def blended(sums: Sums, blend: Blend, scale: Array, null: Matrix) -> Covariance:
    """The `blend` of `sums` in units of `scale`, with unit variance added in `null` directions."""
    inverse = 1 / scale
    scatter = sums.rescaled(inverse)
    if blend.mix is None:
        mix = xp.full((1, len(sums.counts)), 1 / sums.total_weight)
        within = scatter.sum(0, keepdims=True) / sums.total_weight
    else:
        mix, within = blend.mix, xp.tensordot(blend.mix[:, : len(scatter)], scatter, 1)
    shrinkage, l2 = xp.asarray(blend.shrinkage).reshape(-1, 1), xp.asarray(blend.l2)
    if l2.ndim == 2:
        ridge = (l2 * inverse) * inverse[:, None] + diagonal_matrix(shrinkage * diagonal(within))
    else:
        ridge = diagonal_matrix((l2 * inverse) * inverse + shrinkage * diagonal(within))
    means = sums.centred()[1] * inverse * root(sums.priors * blend.between)[:, None]
    if blend.rounding is not None:
        means = xp.concatenate([means, blend.rounding * inverse])
    return Covariance(
        (1 - shrinkage[..., None]) * within, (1 - shrinkage) * mix, means, ridge, null
    )
