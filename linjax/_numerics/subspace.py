"""The covariance of fewer rows than features: a small one in their span, and a diagonal outside."""

import math
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from .._backend import as_result, rounded, stop_gradient, when, xp
from .._data.design import combine, gram, project
from .._data.limits import require_room
from .._data.rows import AbstractRows
from . import wide
from .cholesky import diagonal, diagonal_matrix, safe_inverse_factor
from .covariance import standard_units, variance_floor
from .discriminant import span_blend, uniform_ridge_scale
from .gaussian import Precision, Vectors, positive, unconstrained
from .moments import Sums, class_sums
from .whitening import whiten


class SubspacePrecision(eqx.Module):
    """An inverse covariance with no array of features by features, and `Precision`'s methods.

    Times `scales`, differences of rows have the precision `inner` in the span of `basis`. Outside
    it they have unit variance, or without regularisation, none.

    Attributes:
        raw_scales: `s - 1/s` for the `scales` `s`.
        basis: Orthonormal rows, of which those past its rank are zero.
        outside: 1 if there is variance outside the span, and otherwise 0.
        filled: 1 for each column whose unit variance stands in for none.
        log_volume: What the directions without variance add to the log density.
    """

    raw_scales: Float[Array, " features"]
    inner: Precision
    basis: Float[Array, "rank features"]
    outside: Float[Array, ""]
    filled: Float[Array, " features"]
    log_volume: Float[Array, ""]

    @classmethod
    def identity(cls, width: int) -> "SubspacePrecision":
        """The identity, with the first feature as the span."""
        scales, *rest = as_result(
            (np.zeros(width), np.eye(1, width), np.ones(()), np.zeros(width), np.zeros(()))
        )
        return cls(scales, Precision.identity(1), *rest)

    @classmethod
    def of(cls, rows: AbstractRows, features: Sums, l2: Any, shrinkage: Any) -> "SubspacePrecision":
        """The regularised within-class precision of `rows`, whose diagonal sums are `features`."""
        unit, regularised, filled = uniform_ridge_scale(features, l2, shrinkage)
        raw_scales = rounded(unconstrained(1 / unit))
        scales, block = positive(raw_scales), rows.whole()
        centred = wide.centred(
            block._replace(x=block.x * scales.astype(block.x.dtype)), regularised
        )
        basis = wide.row_basis(centred)
        narrow = wide.in_span(rows, rounded(features.centred()[0]), basis * scales).retained()
        sums, present = class_sums(narrow, len(features.counts)), basis.any(1)
        blend = span_blend(sums, 1.0 * (regularised | ~present), shrinkage)
        inner = Precision.of(whiten(narrow, sums, blend, "solution"))

        # As in `Precision`, a direction without variance has the floor's, in standard units.
        standard, constant = standard_units(features, l2)
        log_floor = math.log(variance_floor()) / 2

        def without_outside() -> Array:
            spanning = stop_gradient(basis) * (standard.min() / standard).astype(basis.dtype)
            kernel = gram(spanning.T) + diagonal_matrix(1.0 * ~present)
            shrunk = diagonal(safe_inverse_factor(kernel, rows.epsilon)) * standard.min()
            stretch = -xp.where(present, xp.log(shrunk), 0).sum()
            return -stretch - xp.log(standard).sum() - (len(unit) - present.sum()) * log_floor

        in_constants = (filled & constant) * (xp.log(stop_gradient(unit) / standard) - log_floor)
        log_volume = when(~regularised, without_outside, in_constants.sum())
        return cls(raw_scales, inner, basis, 1.0 * regularised, 1.0 * filled, log_volume)

    @property
    def scales(self) -> Float[Array, " features"]:
        return positive(self.raw_scales)

    @property
    def log_normaliser(self) -> Float[Array, ""]:
        """The log density at the mean."""
        others = (len(self.raw_scales) - len(self.basis)) * math.log(2 * math.pi) / 2
        return self.inner.log_normaliser + xp.log(self.scales).sum() + self.log_volume - others

    @property
    def covariance_root(self) -> Float[Array, "features features"]:
        """`R` with `R'R` the covariance."""
        width = len(self.raw_scales)
        require_room("The covariance", (width, width), "The model predicts and samples without it.")
        return self.coloured(xp.eye(width, dtype=self.basis.dtype))

    def _parts(self, vectors: Vectors) -> tuple[Vectors, Vectors]:
        """The coordinates in the span, and what counts of the rest."""
        along = project(self.basis, vectors).T
        return along, self.outside * (vectors - combine(along, self.basis))

    def whitened(self, differences: Vectors) -> Vectors:
        along, rest = self._parts(differences * self.scales)
        return xp.concatenate([self.inner.whitened(along), rest], -1)

    def weights(self, whitened: Vectors) -> Vectors:
        along, rest = whitened[:, : len(self.basis)], whitened[:, len(self.basis) :]
        return (self.inner.weights(along) @ self.basis + self._parts(rest)[1]) * self.scales

    def coloured(self, noise: Vectors) -> Vectors:
        along, rest = self._parts(noise)
        return (self.inner.coloured(along) @ self.basis + rest) * (1 - self.filled) / self.scales

    def squared_lengths(self, differences: Vectors) -> Float[Array, "1 rows"]:
        return (self.whitened(differences) ** 2).sum(1)[None]

    def diagonal(self) -> tuple[Float[Array, " features"], Float[Array, "1 features"]]:
        inside = self.inner.squared_lengths(self.basis.T)
        unit = stop_gradient(1 / self.scales)
        return unit, (inside + self.outside * (1 - (self.basis**2).sum(0))) * (
            self.scales * unit
        ) ** 2

    def filler_trace(self) -> Float[Array, " 1"]:
        rank = self.basis.any(1).sum()
        dropped = (1 - self.outside) * (len(self.raw_scales) - rank)
        return self.inner.filler_trace() + self.diagonal()[1] @ self.filled + dropped
