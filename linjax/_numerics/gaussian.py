"""Gaussian densities, in a form that is positive definite for any values of its parameters."""

import functools
import math
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from .._backend import (
    as_result,
    float_dtype,
    known,
    rounded,
    scan,
    stop_gradient,
    xp,
)
from .._data.design import project, zeroed
from .._data.rows import Block
from .cholesky import diagonal, inverse_lower
from .classes import own
from .covariance import Blend, variance_floor
from .guarded import positive_or_one, root
from .moments import Sums
from .penalty import for_each_feature
from .whitening import Whitening

Vectors = Float[Array, "*count features"]
Factors = Float[Array, "*groups features features"]


def positive(raw: Array) -> Array:
    """The `s > 0` with `s - 1/s = raw`. Unlike a logarithm, `raw` keeps every digit of any `s`."""
    half = xp.where(raw >= 0, raw, -raw) / 2
    large = half + xp.hypot(half, 1)
    return xp.where(raw >= 0, large, 1 / large)


def unconstrained(scales: Array) -> Array:
    """The inverse of `positive`."""
    return scales - 1 / scales


def log_normaliser(scales: Float[Array, "*groups features"], num_null: Array) -> Array:
    """The log density at the mean, from the diagonal of a triangular root of the precision.

    A direction with no spread has unit variance in that root, and counts as having the floor.
    """
    constant = scales.shape[-1] * math.log(2 * math.pi) + num_null * math.log(variance_floor())
    return xp.log(scales).sum(-1) - constant / 2


def relative_log_normaliser(scales: Float[Array, "classes features"]) -> Float[Array, " classes"]:
    """`log_normaliser` less a constant, which extreme units would make too large to round well."""
    return xp.log(scales / stop_gradient(scales.min(0))).sum(-1)


def class_means(sums: Sums) -> Float[Array, "classes features"]:
    """The class means. A class with no rows gets the plain average of the others."""
    present = (sums.counts != 0)[:, None]
    origin = sums.means[sums.counts.argmax()]
    average = origin + xp.where(present, sums.means - origin, 0).sum(0) / present.sum()
    return xp.where(present, sums.means, average)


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
        if known(~self.dropped.any()):
            return differences
        return differences - ((differences / self.unit) @ self.dropped.T) * self.unit

    def kept_weights(self, weights: Vectors) -> Vectors:
        """The weights that act on a difference as `weights` act on its kept part."""
        return weights - ((weights * self.unit) @ self.dropped) / self.unit

    def without_null(self, differences: Vectors) -> Vectors:
        """Remove the unit variance that was added in the null directions."""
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
        width = shape[-1]
        zeros = functools.partial(np.zeros, dtype=float_dtype())
        support = Support._make((np.ones(width), zeros((width, width)), zeros((width, width))))
        return cls(*as_result((zeros(shape), zeros((*shape, width)), support)))

    @classmethod
    def of(cls, whitening: Whitening, *groups: int) -> "Precision":
        """The precision of the covariance that `whitening` whitens, or of each of `groups`."""
        scale, null, keep = whitening.scale, whitening.null, whitening.keep
        factor = whitening.factor.reshape(*groups, *null.shape) / scale
        raw_scales = unconstrained(diagonal(factor))
        return cls(
            raw_scales,
            xp.tril(factor / positive(rounded(raw_scales))[..., None, :], -1),
            Support(xp.where(null.any(), scale, 1), null, xp.eye(len(keep)) - keep),
        )

    @property
    def support(self) -> Support:
        return stop_gradient(self._support)

    @property
    def scales(self) -> Float[Array, "*groups features"]:
        """The diagonal of `U`."""
        return positive(self.raw_scales)

    @property
    def factor(self) -> Factors:
        """`U`."""
        identity = xp.eye(self.shear.shape[-1], dtype=self.shear.dtype)
        return (xp.tril(self.shear, -1) + identity) * self.scales[..., None, :]

    @property
    def log_normaliser(self) -> Float[Array, "*groups"]:
        """The log density at the mean."""
        return log_normaliser(self.scales, xp.trace(self.support.null))

    @property
    def covariance_root(self) -> Factors:
        """`R` with `R'R` the covariance: standard normal rows times `R` have that covariance."""
        width = self.shear.shape[-1]
        sheared = (xp.tril(self.shear, -1) + xp.eye(width, dtype=self.shear.dtype)).reshape(
            -1, width, width
        )
        inverse = scan(lambda _, one: (None, inverse_lower(one)), None, sheared)[1]
        return self.support.without_null(
            inverse.reshape(self.shear.shape).mT / self.scales[..., None, :]
        )

    # What LDA's scores and the loss need. `SubspacePrecision` has the same methods.

    def whitened(self, differences: Vectors) -> Vectors:
        """Differences of rows, in coordinates where one covariance is the identity."""
        return self.support.kept(differences) @ self.factor.T

    def weights(self, whitened: Vectors) -> Vectors:
        """Weights on those coordinates, as weights on the features."""
        return self.support.kept_weights(whitened @ self.factor)

    def coloured(self, noise: Vectors) -> Vectors:
        """Standard normal rows, given one covariance."""
        return noise @ self.covariance_root

    @property
    def _factors(self) -> Float[Array, "groups features features"]:
        return self.factor.reshape(-1, *self.shear.shape[-2:])

    def squared_lengths(self, differences: Vectors) -> Float[Array, "groups rows"]:
        """`|U difference|^2`, a group at a time, so that no array is larger than the rows."""
        kept = self.support.kept(differences)
        return scan(
            lambda _, factor: (None, (project(factor, kept) ** 2).sum(0)), None, self._factors
        )[1]

    def diagonal(self) -> tuple[Float[Array, " features"], Float[Array, "groups features"]]:
        """Units for the features in which nothing overflows, and the diagonals in those units."""
        unit = stop_gradient(1 / xp.abs(self._factors).max((0, 1)))
        return unit, ((self._factors * unit) ** 2).sum(1) * (diagonal(self.support.dropped) != 1)

    def filler_trace(self) -> Float[Array, " groups"]:
        """The trace of its product with the unit variance added in the null directions."""
        return (((self._factors * self.support.unit) @ self.support.null) ** 2).sum((1, 2))


def excess(z: Array, axis: int) -> Array:
    """`|z|^2` less its expected value. The partial sums stay small, and so does their rounding."""
    terms = z * z
    terms -= 1
    return terms.sum(axis)


def scatter_traces(
    block: Block, means: Array, mix: Array, precision: Any
) -> Float[Array, " groups"]:
    """`tr(U W U')`, with `W` each group's `mix` of the classes' scatters about `means`.

    Measured on the rows, since the product with a matrix `W` loses `eps * condition^2`.
    """
    residuals = zeroed(block.weight == 0, block.x - own(means, block.y))
    return (precision.squared_lengths(residuals) * own(mix.T, block.y).T) @ block.weight


def variances_about(sums: Sums, means: Array, scale: Array) -> Float[Array, "classes features"]:
    """From diagonal sums, each class's mean squared distance from `means`, in units of `scale`."""
    gap = xp.where((sums.counts == 0)[:, None], 0, (sums.anchor - means) + sums.residual) / scale
    return sums.rescaled(1 / scale) / positive_or_one(sums.counts)[:, None] + gap**2


def blend_traces(
    precision: Any, means: Array, sums: Sums, blend: Blend, measured: Array
) -> Float[Array, " groups"]:
    """`tr(U C U')` for each covariance `C` of the blend, taken about `means`.

    `sums` are diagonal, and `measured` is the sum of `scatter_traces`.
    """
    assert blend.mix is not None
    unit, diagonals = precision.diagonal()
    l2 = for_each_feature("l2", blend.l2, len(unit))
    variances = (blend.mix * sums.counts) @ variances_about(sums, means, unit)
    between = sums.centred()[1] * root(sums.priors * blend.between)[:, None]
    return (
        (1 - blend.shrinkage) * measured
        + blend.shrinkage * (variances * diagonals).sum(1)
        + precision.squared_lengths(between).sum(1)
        + (l2 / unit / unit * diagonals).sum(1)  # In this order, l2 = 0 can't overflow.
        + precision.filler_trace()
    )
