"""Linear discriminant analysis: Gaussian classes that share one covariance."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._backend import (
    attach,
    dispatched,
    linalg,
    stop_gradient,
    xp,
)
from .._core.keywords import AUTO
from .._core.model import AbstractLinearClassifier, Options, class_scores
from .._core.solution import Solution
from .._data.design import project_centred
from .._data.rows import AbstractRows
from .._numerics.covariance import Blend, standard_units
from .._numerics.discriminant import within_blend
from .._numerics.gaussian import Precision
from .._numerics.guarded import log_softmax, positive_or_one
from .._numerics.moments import Scatter, Sums, class_sums
from .._numerics.rank import unresolved_constants
from .._numerics.shrinkage import ledoit_wolf
from .._numerics.subspace import SubspacePrecision
from .._numerics.whitening import whiten
from . import generative
from .gaussian import AbstractGaussianClassifier
from .linear import outputs
from .priors import FEW_CLASSES, nearness

# Up to this many features, a matrix of them by themselves is quicker than the span of a few rows.
_NARROW = 256
# Past this many features, a new model's covariance is diagonal until it is fitted.
_WIDEST_START = 2048


class _Discriminants(NamedTuple):
    """What LDA predicts with, at O(K d) a row."""

    center: Float[Array, " features"]
    weights: Float[Array, "classes features"]
    at_center: Float[Array, " classes"]
    log_priors: Float[Array, " classes"]
    axes: Float[Array, "axes features"] | None = None
    """Whitened axes that span the class means, where distances in them gain accuracy."""
    centroids: Float[Array, "classes axes"] | None = None

    def _scores(self, x: Float[Array, "rows features"]) -> Float[Array, "rows classes"]:
        scores = project_centred(outputs(self.weights), x, self.center)
        return class_scores(scores + outputs(self.at_center)[:, None]).T

    def _contrasts(self, x: Float[Array, "rows features"]) -> Float[Array, "rows classes"]:
        if self.axes is None or self.centroids is None:
            return self._scores(x)
        distances = nearness(project_centred(self.axes, x, self.center).T, self.centroids)
        return attach(distances + self.log_priors, lambda: self._scores(x))


class LinearDiscriminantAnalysis(AbstractLinearClassifier, AbstractGaussianClassifier):
    """Gaussian classes that share a covariance `S`, which makes the scores linear.

    The loss is the mean of `-log p(x, y)`, regularised so that its minimiser has
    `S = (1 - shrinkage) W + shrinkage diag(W) + l2 I`, where `W` is the within-class scatter over
    the total weight. `shrinkage="auto"` is Ledoit and Wolf's choice.

    Args:
        in_features: The number of features.
        num_classes: The number of classes.
        key: For random starting means; without it they are zero.

    Attributes:
        log_priors: The logarithms of the priors, up to a constant.
        means: The class means.
        precision: The inverse of `covariance`, in a form that stays positive definite. Fitted
            to fewer rows than features, it holds their span, and `covariance` is formed on demand.

    Example:
        ```python
        model = lj.solve(lj.LinearDiscriminantAnalysis(4, 3), X, y, shrinkage="auto").model
        probabilities = model.with_priors([0.8, 0.1, 0.1]).predict_proba(X)
        ```
    """

    log_priors: Float[Array, " classes"]
    means: Float[Array, "classes features"]
    precision: Precision | SubspacePrecision

    _keywords: ClassVar[Mapping[str, Any]] = {"l2": 0.0, "shrinkage": None}
    _scatter: ClassVar[Scatter] = "pooled"

    def __init__(
        self, in_features: int, num_classes: int, *, key: PRNGKeyArray | None = None
    ) -> None:
        self.means, self.log_priors = generative.initial(in_features, num_classes, key)
        start = SubspacePrecision.identity if in_features > _WIDEST_START else Precision.identity
        self.precision = start(self.means.shape[1])

    # Scores

    def _predictor(self) -> _Discriminants:
        center, log_priors = self.means.mean(0), log_softmax(self.log_priors)
        whitened = self.precision.whitened(self.means - center)
        weights = self.precision.weights(whitened)
        linear = _Discriminants(center, weights, log_priors - (whitened**2).sum(1) / 2, log_priors)
        if not 2 < self.num_classes <= FEW_CLASSES:
            return linear
        basis, centroids = linalg.qr(stop_gradient(whitened.T))
        return linear._replace(axes=self.precision.weights(basis.T), centroids=centroids.T)

    @property
    @dispatched
    def weight(self) -> Float[Array, "outputs features"]:
        """`S^-1 (mean_k - c)`, with `c` the average of the class means."""
        return outputs(self._predictor().weights)

    @property
    @dispatched
    def bias(self) -> Float[Array, " outputs"]:
        """`log P(k) - weight_k @ (mean_k + c) / 2`."""
        linear = self._predictor()
        return outputs(linear.at_center - (linear.weights * linear.center).sum(1))

    def _scores(self, x: Float[Array, "rows features"]) -> Float[Array, "rows classes"]:
        return self._predictor()._scores(x)

    def _contrasts(self, x: Float[Array, "rows features"]) -> Float[Array, "rows classes"]:
        return self._predictor()._contrasts(x)

    def _draw(self, key: PRNGKeyArray, y: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        noise = jax.random.normal(key, (len(y), self.means.shape[1]), self.means.dtype)
        return self.means[y] + self.precision.coloured(noise)

    # The covariance

    def _resolve(self, rows: AbstractRows, keywords: dict[str, Any]) -> dict[str, Any]:
        if keywords["shrinkage"] is not AUTO:
            return keywords
        return keywords | {"shrinkage": ledoit_wolf(rows, self.num_classes)}

    def _blend(self, counts: Array, *, l2: Any, shrinkage: Any) -> Blend:
        return within_blend(l2, shrinkage)._replace(
            mix=xp.full((1, len(counts)), 1 / positive_or_one(counts.sum()))
        )

    def _solve(self, rows: AbstractRows, options: Options, **keywords: Any) -> Solution[Self]:
        if not rows.is_wide or rows.width <= _NARROW:
            return self._from_sums(class_sums(rows, self.num_classes), rows, **keywords)
        rows = rows.like(rows.densified().whole())
        sums = class_sums(rows, self.num_classes, "diagonal")
        unresolved = unresolved_constants(sums, *standard_units(sums, keywords["l2"]))
        return self._estimate(sums, SubspacePrecision.of(rows, sums, **keywords), False, unresolved)

    def _from_sums(self, sums: Sums, rows: AbstractRows | None, **keywords: Any) -> Solution[Self]:
        return self._from_whitening(sums, whiten(rows, sums, within_blend(**keywords), "solution"))
