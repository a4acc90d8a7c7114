"""Gaussian classes with full covariances: what linear and quadratic discriminant analysis share."""

import abc
from typing import Any, Self

import equinox as eqx
import jax
from jaxtyping import Array, Bool, Float

from .._backend import (
    dispatched,
    xp,
)
from .._core.model import replace
from .._core.solution import Solution, conclude, sums_status, whitening_status
from .._data.rows import AbstractRows
from .._data.schema import Classes, Schema
from .._numerics import gaussian
from .._numerics.covariance import Blend
from .._numerics.gaussian import Precision
from .._numerics.guarded import positive_or_one
from .._numerics.moments import Sums, class_sums
from .._numerics.subspace import SubspacePrecision
from .._numerics.whitening import Whitening
from .generative import AbstractGenerativeClassifier
from .priors import log_priors

# Rounding may move a class mean by this share of a standard deviation, or of its distance.
_TOLERATED_MOVE = 0.03


class AbstractGaussianClassifier(AbstractGenerativeClassifier):
    """Classes with densities `N(mean_k, Q_k^-1)`.

    Let `C_k` be the regularised covariance of the rows about the current means. The loss is

    `sum_k N_k/N (-log P(k) + (tr(Q_k C_k) - logdet Q_k + d log(2 pi)) / 2)`,

    which is least at the class shares, the class means and `Q_k = C_k^-1`. With no regularisation
    it is the mean of `-log p(x, y)`.
    """

    means: eqx.AbstractVar[Float[Array, "classes features"]]
    precision: eqx.AbstractVar[Precision | SubspacePrecision]

    @abc.abstractmethod
    def _blend(self, counts: Float[Array, " classes"], **keywords: Any) -> Blend:
        """How `C_k` is made of the classes' scatters, for `_loss` and `_solve` alike."""

    @property
    def _schema(self) -> Schema:
        linear = self._scatter == "pooled"
        return Schema(self.means.shape[-1], Classes(self.num_classes), sparse=linear)

    @property
    @dispatched
    def covariance(self) -> Float[Array, "*classes features features"]:
        """The covariance, or each class's, with its regularisation."""
        root = self.precision.covariance_root
        return root.mT @ root

    # The loss

    def _loss(self, rows: AbstractRows, *, sizes: Any = None, **keywords: Any) -> Float[Array, ""]:
        """`sizes` are the classes' in all the data, where those of a minibatch would bias it."""
        sums = class_sums(rows, self.num_classes, "diagonal")
        counts = (
            sums.counts
            if sizes is None
            else sizes / positive_or_one(sizes.sum()) * sums.total_weight
        )
        blend = self._blend(counts, **keywords)
        measured = rows.densified().sum(
            gaussian.scatter_traces, self.means, blend.mix, self.precision
        )
        traces = gaussian.blend_traces(self.precision, self.means, sums, blend, measured)
        return self._likelihood(counts / sums.total_weight, traces)

    def _likelihood(self, shares: Float[Array, " classes"], traces: Any) -> Float[Array, ""]:
        densities = traces / 2 - self.precision.log_normaliser
        return self._label_loss(shares) + (shares * densities).sum()

    def _trainable(self) -> Any:
        """All but the support and the span, which are found by `solve`."""
        flags = jax.tree.map(lambda _: False, self)

        def trained(precision: Any) -> Any:
            if isinstance(precision, SubspacePrecision):
                return replace(precision, raw_scales=True, inner=trained(precision.inner))
            return replace(precision, raw_scales=True, shear=True)

        return replace(flags, log_priors=True, means=True, precision=trained(flags.precision))

    # The exact solution

    def _from_whitening(self, sums: Sums, whitening: Whitening, *groups: int) -> Solution[Self]:
        unresolved = whitening.unresolved | _lost_in_rounding(sums, whitening)
        return self._estimate(
            sums, Precision.of(whitening, *groups), whitening.inaccurate, unresolved
        )

    def _estimate(
        self, sums: Sums, precision: Any, inaccurate: Any, unresolved: Array
    ) -> Solution[Self]:
        means = gaussian.class_means(sums)
        model = replace(self, log_priors=log_priors(sums.counts), means=means, precision=precision)
        loss = model._likelihood(sums.priors, means.shape[1])  # There, Q C is the identity.
        status = sums_status(
            sums, otherwise=whitening_status(inaccurate | xp.isnan(loss), unresolved)
        )
        return conclude(model, loss, status, columns=unresolved)


def _lost_in_rounding(sums: Sums, whitening: Whitening) -> Bool[Array, " features"]:
    """The columns whose class means a model can't hold well enough for their covariance."""
    lost = sums.lost_in_rounding() / whitening.scale @ whitening.keep.T
    moves, gaps = (
        xp.abs(whitening.factor @ vectors[..., None])[..., 0]
        for vectors in (lost, sums.centred()[1] / whitening.scale @ whitening.keep.T)
    )
    spoilt = (moves > _TOLERATED_MOVE * xp.maximum(gaps, 1)).any(0)
    parts = xp.abs(whitening.factor).max(0)
    return (spoilt[:, None] & (parts > _TOLERATED_MOVE * parts.max(1, keepdims=True))).any(0)
