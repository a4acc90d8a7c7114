"""Gaussian densities, in a form that is positive definite for any values of its parameters."""

import math
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from . import lapack
from .cholesky import diagonal
from .covariance import Blend, variance_floor
from .moments import Sums, own
from .rows import Block
from .tracing import compiled, positive_or_one, root
from .whitening import Whitening

Vectors = Float[Array, "*count features"]
Factors = Float[Array, "*groups features features"]


def positive(raw: Array) -> Array:
    """The `s > 0` with `s - 1/s = raw`. Unlike a logarithm, `raw` keeps every digit of any `s`."""
    half = jnp.where(raw >= 0, raw, -raw) / 2
    large = half + jnp.hypot(half, 1)
    return jnp.where(raw >= 0, large, 1 / large)


def unconstrained(scales: Array) -> Array:
    """The inverse of `positive`."""
    return scales - 1 / scales


def log_normaliser(scales: Float[Array, "*groups features"], num_null: Array) -> Array:
    """The log density at the mean, from the diagonal of a triangular root of the precision.

    A direction with no spread has unit variance in that root, and counts as having the floor.
    """
    constant = scales.shape[-1] * math.log(2 * math.pi) + num_null * math.log(variance_floor())
    return jnp.log(scales).sum(-1) - constant / 2


def relative_log_normaliser(scales: Float[Array, "classes features"]) -> Float[Array, " classes"]:
    """`log_normaliser` less a constant, which extreme units would make too large to round well."""
    return jnp.log(scales / lax.stop_gradient(scales.min(0))).sum(-1)


def class_means(sums: Sums) -> Float[Array, "classes features"]:
    """The class means. A class with no rows gets the plain average of the others."""
    present = (sums.counts != 0)[:, None]
    origin = sums.means[sums.counts.argmax()]
    average = origin + jnp.where(present, sums.means - origin, 0).sum(0) / present.sum()
    return jnp.where(present, sums.means, average)


class Support(NamedTuple):
    """The directions in which the data had no spread, which a density leaves out.

    In multiples of `unit`, `null` is their orthogonal projector, and `dropped` takes from a vector
    what `l2 -> 0` would ignore. Both are zero at full rank. They are found, never trained.
    """

    unit: Float[Array, " features"]
    null: Float[Array, "features features"]
    dropped: Float[Array, "features features"]

    def kept(self, differences: Vectors) -> Vectors:
        """A projection, after which differences of rows lie in the support."""
        return differences - ((differences / self.unit) @ self.dropped.T) * self.unit

    def kept_weights(self, weights: Vectors) -> Vectors:
        """The weights that act on a difference as `weights` act on its kept part."""
        return weights - ((weights * self.unit) @ self.dropped) / self.unit

    def without_null(self, differences: Vectors) -> Vectors:
        """Remove the unit variance that stands in for none."""
        return differences - ((differences / self.unit) @ self.null) * self.unit


class Precision(eqx.Module):
    """An inverse covariance `U'U`, or one for each class, with `U` lower-triangular.

    `U = (I + tril(shear, -1)) diag(s)`, where `s > 0` solves `s - 1/s = raw_scales`. Zeros are the
    identity, and `shear` doesn't depend on the units of the features.
    """

    raw_scales: Float[Array, "*groups features"]
    shear: Factors
    _support: Support

    @classmethod
    def identity(cls, *shape: int) -> "Precision":
        """The identity, for `raw_scales` of the given shape."""
        return _identity(shape=shape)

    def fitted(self, whitening: Whitening) -> "Precision":
        """The precision of the covariances that `whitening` whitens."""
        scale, null, keep = whitening.scale, whitening.null, whitening.keep
        factor = whitening.factor.reshape(self.shear.shape) / scale
        raw_scales = unconstrained(diagonal(factor))
        dropped = jnp.eye(len(keep), dtype=keep.dtype) - keep
        return Precision(
            raw_scales,
            jnp.tril(factor / positive(raw_scales)[..., None, :], -1),
            Support(jnp.where(null.any(), scale, 1), null, dropped),
        )

    @property
    def support(self) -> Support:
        return lax.stop_gradient(self._support)

    @property
    def scales(self) -> Float[Array, "*groups features"]:
        """The diagonal of `U`."""
        return positive(self.raw_scales)

    @property
    def factor(self) -> Factors:
        """`U`."""
        identity = jnp.eye(self.shear.shape[-1], dtype=self.shear.dtype)
        return (jnp.tril(self.shear, -1) + identity) * self.scales[..., None, :]

    @property
    def log_normaliser(self) -> Float[Array, "*groups"]:
        """The log density at the mean."""
        return log_normaliser(self.scales, jnp.trace(self.support.null))

    @property
    def covariance_root(self) -> Factors:
        """`R` with `R'R` the covariance: standard normal rows times `R` have that covariance."""
        identity = jnp.eye(self.shear.shape[-1], dtype=self.shear.dtype)
        inverse = lapack.inverse(jnp.tril(self.shear, -1) + identity, True)
        return self.support.without_null(inverse.mT / self.scales[..., None, :])


@compiled
def _identity(*, shape: tuple[int, ...]) -> Precision:
    width = shape[-1]
    support = Support(jnp.ones(width), jnp.zeros((width, width)), jnp.zeros((width, width)))
    return Precision(jnp.zeros(shape), jnp.zeros((*shape, width)), support)


def excess(z: Array, axis: int) -> Array:
    """`|z|^2` less its expected value. The partial sums stay small, and so does their rounding."""
    return (z * z - 1).sum(axis)


def squared_lengths(
    differences: Float[Array, "rows features"], factors: Float[Array, "groups features features"]
) -> Float[Array, "groups rows"]:
    """`|U difference|^2`, a group at a time, so that no array is larger than the rows."""
    return lax.map(lambda factor: ((factor @ differences.T) ** 2).sum(0), factors)


def scatter_traces(
    block: Block, means: Array, mix: Array, factors: Array, support: Support
) -> Float[Array, " groups"]:
    """`tr(U W U')`, with `W` each group's `mix` of the classes' scatters about `means`.

    Measured on the rows, since the product with a matrix `W` loses `eps * condition^2`.
    """
    residuals = jnp.where((block.weight == 0)[:, None], 0, block.x - own(means, block.y))
    lengths = squared_lengths(support.kept(residuals), factors)
    return (lengths * own(mix.T, block.y).T) @ block.weight


def variances_about(sums: Sums, means: Array, scale: Array) -> Float[Array, "classes features"]:
    """From diagonal sums, each class's mean squared distance from `means`, in units of `scale`."""
    gap = jnp.where((sums.counts == 0)[:, None], 0, (sums.anchor - means) + sums.residual) / scale
    return sums.rescaled(1 / scale) / positive_or_one(sums.counts)[:, None] + gap**2


def blend_traces(
    precision: Precision, means: Array, sums: Sums, blend: Blend, measured: Array
) -> Float[Array, " groups"]:
    """`tr(U C U')` for each covariance `C` of the blend, taken about `means`.

    `sums` are diagonal, and `measured` is the sum of `scatter_traces`.
    """
    assert blend.mix is not None
    support, width = precision.support, means.shape[1]
    factors = precision.factor.reshape(-1, width, width)
    scale = lax.stop_gradient(1 / jnp.abs(factors).max((0, 1)))
    variances = (blend.mix * sums.counts) @ variances_about(sums, means, scale)
    variances *= diagonal(support.dropped) != 1
    diagonal_part = (variances * ((factors * scale) ** 2).sum(1)).sum(1)
    between = support.kept(sums.centred()[1]) * root(sums.priors * blend.between)[:, None]
    standard = factors * support.unit
    return (
        (1 - blend.shrinkage) * measured
        + blend.shrinkage * diagonal_part
        + squared_lengths(between, factors).sum(1)
        + ((blend.l2 * factors) * factors).sum((1, 2))  # In this order, l2 = 0 can't overflow.
        + ((standard @ support.null) ** 2).sum((1, 2))
    )
