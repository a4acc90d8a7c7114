"""The regularised covariances that models make of moments, in standardised units."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .cholesky import diagonal, diagonal_matrix
from .moments import Sums, gram, power_of_two
from .tracing import epsilon, positive_or_one, root

Matrix = Float[Array, "features features"]
Matrices = Float[Array, "groups features features"]


def variance_floor() -> float:
    """The share of the total variance that stands in for a within-class variance of zero.

    A column that is constant in each class then separates them, with finite weights.
    """
    return (128 * epsilon()) ** 2


class Blend(NamedTuple):
    """Which covariances to whiten. With `W` a mix of the classes' scatters, each one is

    `(1 - shrinkage) W + shrinkage diag(W) + between * (covariance of the class means) + l2`.
    """

    between: ArrayLike
    l2: Any = 0.0
    """A multiple of the identity, or a matrix."""
    shrinkage: ArrayLike = 0.0
    """One value, or one for each group."""
    mix: Float[Array, "groups classes"] | None = None
    """Each group's multiple of each class's scatter. By default `W` is the pooled covariance.

    There is one group, or one for each class that has the same multiple of all the other classes.
    """


class Covariance(NamedTuple):
    """A blend in standardised units, in the parts that a second pass treats differently."""

    scatter: Matrices
    mix: Float[Array, "groups classes"]
    means: Float[Array, "classes features"]
    ridge: Matrices
    null: Matrix

    def matrices(self) -> Matrices:
        return self.scatter + gram(self.means) + self.ridge + self.null


def standard_units(sums: Sums, l2: Any) -> tuple[Array, Array, Array]:
    """Each feature's scale, its rounding noise as a variance in that unit, and if it's constant."""
    center, means = lax.stop_gradient(sums.centred())
    priors, l2 = lax.stop_gradient((sums.priors, jnp.asarray(l2)))
    spread = jnp.maximum(sums.spread(), (jnp.abs(means) * jnp.sqrt(priors)[:, None]).max(0))
    scale = jnp.maximum(spread, jnp.sqrt(diagonal(l2) if l2.ndim else l2))
    rounding = 4 * epsilon() * jnp.maximum(jnp.abs(center), spread)
    constant = scale <= rounding
    scale = jnp.where(constant, positive_or_one(jnp.abs(center)), scale)
    scale = power_of_two(scale * 2**0.5)  # Dividing by it is exact, and it has no derivative.
    return scale, (rounding / scale) ** 2, constant


def blended(sums: Sums, blend: Blend, scale: Array, null: Matrix) -> Covariance:
    """The `blend` of `sums` in units of `scale`, with unit variance added in `null` directions."""
    inverse = 1 / scale
    scatter = sums.rescaled(inverse)
    if blend.mix is None:
        mix = jnp.full((1, len(sums.counts)), 1 / sums.total_weight)
        within = scatter.sum(0, keepdims=True) / sums.total_weight
    else:
        mix, within = blend.mix, jnp.tensordot(blend.mix[:, : len(scatter)], scatter, 1)
    shrinkage, l2 = jnp.reshape(blend.shrinkage, (-1, 1)), jnp.asarray(blend.l2)
    l2 = l2 if l2.ndim else diagonal_matrix(jnp.full_like(scale, l2))
    ridge = (l2 * inverse) * inverse[:, None] + diagonal_matrix(shrinkage * diagonal(within))
    means = sums.centred()[1] * inverse * root(sums.priors * blend.between)[:, None]
    return Covariance(
        (1 - shrinkage[..., None]) * within, (1 - shrinkage) * mix, means, ridge, null
    )
