"""Gaussian classes with full covariances: what linear and quadratic discriminant analysis share."""

import abc
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.model import Options, replace
from .._core.schema import Classes, Schema
from .._core.solution import Solution, Status, conclude, first_of, sums_status
from .._numerics import gaussian
from .._numerics.covariance import Blend
from .._numerics.gaussian import Precision
from .._numerics.limits import require_room
from .._numerics.moments import Sums, class_sums
from .._numerics.rows import AbstractRows
from .._numerics.tracing import compiled
from .._numerics.whitening import Whitening
from .generative import AbstractGenerativeClassifier
from .priors import log_priors


class AbstractGaussianClassifier(AbstractGenerativeClassifier):
    """Classes with densities `N(mean_k, Q_k^-1)`.

    Let `C_k` be the regularised covariance of the rows about the current means. The loss is

    `sum_k N_k/N (-log P(k) + (tr(Q_k C_k) - logdet Q_k + d log(2 pi)) / 2)`,

    which is least at the class shares, the class means and `Q_k = C_k^-1`. With no regularisation
    it is the mean of `-log p(x, y)`.
    """

    means: eqx.AbstractVar[Float[Array, "classes features"]]
    precision: eqx.AbstractVar[Precision]

    @abc.abstractmethod
    def _blend(self, counts: Float[Array, " classes"], **keywords: Any) -> Blend:
        """How `C_k` is made of the classes' scatters, for `_loss` and `_solve` alike."""

    @property
    def _schema(self) -> Schema:
        return Schema(self.means.shape[-1], Classes(self.num_classes))

    @property
    def covariance(self) -> Float[Array, "*classes features features"]:
        """The covariance, or each class's, with its regularisation."""
        return self._covariance()

    @compiled
    def _covariance(self) -> Array:
        root = self.precision.covariance_root
        return root.mT @ root

    # The loss

    def _loss(self, rows: AbstractRows, *, sizes: Any = None, **keywords: Any) -> Float[Array, ""]:
        """`sizes` are the classes' in all the data, where those of a minibatch would bias it."""
        sums = class_sums(rows, self.num_classes, "diagonal")
        counts = sums.counts if sizes is None else _expected_counts(sums, sizes)
        blend = self._blend(counts, **keywords)
        measured = rows.sum(gaussian.scatter_traces, self.means, blend.mix, *self._factors())
        return self._blend_loss(sums, counts, blend, measured)

    @compiled
    def _factors(self) -> tuple[Float[Array, "groups features features"], gaussian.Support]:
        factor = self.precision.factor
        return factor.reshape(-1, *factor.shape[-2:]), self.precision.support

    @compiled
    def _blend_loss(self, sums: Sums, counts: Array, blend: Blend, measured: Array) -> Array:
        traces = gaussian.blend_traces(self.precision, self.means, sums, blend, measured)
        return self._likelihood(counts / counts.sum(), traces)

    def _likelihood(self, shares: Float[Array, " classes"], traces: Any) -> Float[Array, ""]:
        densities = traces / 2 - self.precision.log_normaliser
        return self._label_loss(shares) + (shares * densities).sum()

    def _trainable(self) -> Any:
        flags = jax.tree.map(lambda _: True, self)
        return eqx.tree_at(lambda model: model.precision._support, flags, False)

    # The exact solution

    def _solve(self, rows: AbstractRows, options: Options, **keywords: Any) -> Solution[Self]:
        return self._from_sums(class_sums(rows, self.num_classes, self._scatter), rows, **keywords)

    @compiled
    def _from_whitening(self, sums: Sums, whitening: Whitening) -> Solution[Self]:
        model = replace(
            self,
            log_priors=log_priors(sums.counts),
            means=gaussian.class_means(sums),
            precision=self.precision.fitted(whitening),
        )
        loss = model._likelihood(sums.priors, self.means.shape[1])  # There, Q C is the identity.
        status = first_of((whitening.inaccurate | jnp.isnan(loss), Status.ill_conditioned))
        return conclude(model, loss, sums_status(sums, otherwise=status))


@compiled
def _expected_counts(sums: Sums, sizes: Float[Array, " classes"]) -> Float[Array, " classes"]:
    return sizes / sizes.sum() * sums.total_weight


def initial_precision(*shape: int) -> Precision:
    """The identity for `(features,)` or `(classes, features)`, if there is room for it."""
    alternative = "Use FisherDiscriminant or GaussianNaiveBayes, which need no such matrix."
    require_room("The covariance", (*shape, shape[-1]), alternative)
    return Precision.identity(*shape)
