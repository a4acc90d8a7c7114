"""Quadratic discriminant analysis: Gaussian classes, each with its own covariance."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._backend import (
    scan,
    xp,
)
from .._core.keywords import AUTO
from .._core.model import Options
from .._core.solution import Solution
from .._data.design import project
from .._data.limits import require_room
from .._data.rows import AbstractRows
from .._numerics import gaussian
from .._numerics.cholesky import diagonal_matrix
from .._numerics.covariance import Blend, variance_floor
from .._numerics.discriminant import within_blend
from .._numerics.gaussian import Precision
from .._numerics.guarded import positive_or_one
from .._numerics.moments import Scatter, Sums, class_sums
from .._numerics.shrinkage import ledoit_wolf
from .._numerics.whitening import whiten
from . import generative
from .gaussian import AbstractGaussianClassifier
from .tally import tally


class _Quadratics(NamedTuple):
    """What QDA predicts with."""

    support: gaussian.Support
    means: Float[Array, "classes features"]
    factors: Float[Array, "classes features features"]
    peaks: Float[Array, " classes"]

    def _scores(self, x: Float[Array, "rows features"]) -> Float[Array, "rows classes"]:
        kept = self.support.kept(x)

        def distance(_: None, gaussian_class: tuple[Array, Array]) -> tuple[None, Array]:
            mean, factor = gaussian_class
            return None, gaussian.excess(project(factor, kept - mean), 0)

        return self.peaks - scan(distance, None, (self.means, self.factors))[1].T / 2

    _contrasts = _scores


class QuadraticDiscriminantAnalysis(AbstractGaussianClassifier):
    """Gaussian classes with a covariance `S_k` each, which makes the boundaries quadratic.

    The loss is the mean of `-log p(x, y)`, regularised so that its minimiser has
    `S_k = (1 - shrinkage) V_k + shrinkage diag(V_k) + l2 I`, where `V_k` is the covariance of class
    `k` moved toward the pooled one by `pooling`. `pooling=1` is LDA, and `shrinkage=1` is naive
    Bayes. `shrinkage="auto"` is Ledoit and Wolf's choice for each class.

    Args:
        in_features: The number of features.
        num_classes: The number of classes.
        key: For random starting means; without it they are zero.

    Attributes:
        log_priors: The logarithms of the priors, up to a constant.
        means: The class means.
        precision: The inverses of `covariance`, in a form that stays positive definite.

    Example:
        ```python
        model = lj.solve(lj.QuadraticDiscriminantAnalysis(4, 3), X, y, pooling=0.2).model
        new_X, new_y = model.sample(jax.random.key(0), 100)
        ```
    """

    log_priors: Float[Array, " classes"]
    means: Float[Array, "classes features"]
    precision: Precision

    _keywords: ClassVar[Mapping[str, Any]] = {"l2": 0.0, "shrinkage": None, "pooling": None}
    _scatter: ClassVar[Scatter] = "per_class"

    def __init__(
        self, in_features: int, num_classes: int, *, key: PRNGKeyArray | None = None
    ) -> None:
        self.means, self.log_priors = generative.initial(in_features, num_classes, key)
        alternative = "Use FisherDiscriminant or GaussianNaiveBayes, which need no such matrix."
        require_room("The covariance", (*self.means.shape, in_features), alternative)
        self.precision = Precision.identity(*self.means.shape)

    # Scores

    def _predictor(self) -> _Quadratics:
        precision, support = self.precision, self.precision.support
        peaks = self.log_priors + gaussian.relative_log_normaliser(precision.scales)
        return _Quadratics(support, support.kept(self.means), precision.factor, peaks)

    def _scores(self, x: Float[Array, "rows features"]) -> Float[Array, "rows classes"]:
        return self._predictor()._scores(x)

    def _draw(self, key: PRNGKeyArray, y: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        noise = jax.random.normal(key, (len(y), self.means.shape[1]), self.means.dtype)
        roots = self.precision.covariance_root

        def add_class(k: Array, x: Array) -> Array:
            return x + xp.where((y == k)[:, None], noise @ roots[k], 0)

        return lax.fori_loop(0, self.num_classes, add_class, self.means[y])

    # The covariances

    def _resolve(self, rows: AbstractRows, keywords: dict[str, Any]) -> dict[str, Any]:
        if keywords["pooling"] is not None:
            keywords = keywords | {"sizes": tally(rows, self._schema).counts}
        if keywords["shrinkage"] is not AUTO:
            return keywords
        return keywords | {"shrinkage": ledoit_wolf(rows, self.num_classes, per_class=True)}

    def _blend(self, counts: Array, *, l2: Any, shrinkage: Any, pooling: Any) -> Blend:
        return within_blend(l2, shrinkage)._replace(mix=_mix(counts, pooling))

    def _solve(self, rows: AbstractRows, options: Options, **keywords: Any) -> Solution[Self]:
        return self._from_sums(class_sums(rows, self.num_classes, "per_class"), rows, **keywords)

    def _from_sums(
        self, sums: Sums, rows: AbstractRows | None, *, sizes: Any = None, **keywords: Any
    ) -> Solution[Self]:
        blend = self._blend(sums.counts, **keywords)._replace(rounding=sums.lost_in_rounding())
        whitening = whiten(rows, sums, blend, "density")
        return self._from_whitening(sums, whitening, self.num_classes)


def _mix(counts: Float[Array, " classes"], pooling: Any) -> Float[Array, "classes classes"]:
    """A class with no rows takes the pooled covariance, and every class the floor of it."""
    pooled = xp.where(counts == 0, 1, 0 if pooling is None else pooling)
    own = diagonal_matrix((1 - pooled) / positive_or_one(counts))
    return own + (pooled[:, None] + variance_floor()) / positive_or_one(counts.sum())
