"""Naive Bayes for counts, such as those of the words in a document."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from jaxtyping import Array, Float, PRNGKeyArray

from .._backend import dispatched, xp
from .._core.model import AbstractLinearClassifier, LinearPredictor, Options, replace
from .._core.solution import Solution, conclude, data_status
from .._data.rows import AbstractRows, Block, total_weight
from .._data.schema import NON_NEGATIVE, Classes, Schema
from .._numerics.classes import class_counts, class_totals
from .._numerics.guarded import log_softmax, positive_or_one, softmax
from .._numerics.moments import Scatter, Sums
from . import generative
from .generative import AbstractBayesClassifier
from .linear import outputs
from .naive_bayes import log_share
from .priors import log_priors

Totals = Float[Array, "classes features"]


class MultinomialNaiveBayes(AbstractLinearClassifier, AbstractBayesClassifier):
    """Counts of independent draws, each of which is feature `j` with probability `m_kj`.

    The loss is the mean of `-log P(y) - sum_j x_j log m_yj`, with `smoothing` imagined counts added
    to each class and feature. Its minimiser has `m_kj` in proportion to `counts_kj + smoothing`.
    `smoothing` is 1 by default. Counts may be fractions, as tf-idf's are, but not negative.

    Args:
        in_features: The number of features.
        num_classes: The number of classes.
        key: For random starting logits; without it they are zero.

    Attributes:
        log_priors: The logarithms of the priors, up to a constant.
        logits: The logarithms of `probabilities`, up to a constant for each class.

    Example:
        ```python
        model = lj.solve(lj.MultinomialNaiveBayes(4, 3), np.round(10 * X), y).model
        ```
    """

    log_priors: Float[Array, " classes"]
    logits: Float[Array, "classes features"]

    _keywords: ClassVar[Mapping[str, Any]] = {"smoothing": 1.0}
    _scatter: ClassVar[Scatter] = "diagonal"

    def __init__(
        self, in_features: int, num_classes: int, *, key: PRNGKeyArray | None = None
    ) -> None:
        self.logits, self.log_priors = generative.initial(in_features, num_classes, key)

    @property
    def _schema(self) -> Schema:
        return Schema(self.logits.shape[-1], Classes(self.num_classes), NON_NEGATIVE, sparse=True)

    @property
    @dispatched
    def probabilities(self) -> Float[Array, "classes features"]:
        """`m_kj`."""
        return softmax(self.logits)

    @property
    @dispatched
    def weight(self) -> Float[Array, "outputs features"]:
        """`log m_kj`."""
        return outputs(log_softmax(self.logits))

    @property
    @dispatched
    def bias(self) -> Float[Array, " outputs"]:
        """`log P(k)`."""
        return outputs(log_softmax(self.log_priors))

    def _predictor(self) -> Any:
        return LinearPredictor(self.weight, self.bias)

    def _resolve(self, rows: AbstractRows, keywords: dict[str, Any]) -> dict[str, Any]:
        """The imagined counts are spread over all the rows, however few a minibatch has."""
        return keywords | {"total": total_weight(rows)}

    def _totals(self, block: Block) -> tuple[Float[Array, " classes"], Totals]:
        x, y, weight, classes = *block[:3], self.num_classes
        return class_counts(y, weight, classes), class_totals(x, y, weight, classes)

    def _loss(self, rows: AbstractRows, *, smoothing: Any, total: Any) -> Float[Array, ""]:
        counts, totals = rows.sum(self._totals)
        shares = totals / positive_or_one(counts.sum()) + smoothing / positive_or_one(total)
        likelihood = (shares * log_softmax(self.logits)).sum()
        return self._label_loss(counts / positive_or_one(counts.sum())) - likelihood

    def _solve(
        self, rows: AbstractRows, options: Options, *, smoothing: Any, total: Any
    ) -> Solution[Self]:
        return self._estimate(rows.sum_by_column(self._totals), smoothing)

    def _from_sums(
        self, sums: Sums, rows: AbstractRows | None, *, smoothing: Any, total: Any = None
    ) -> Solution[Self]:
        means = xp.where(sums.means < 0, xp.nan, sums.means)
        return self._estimate((sums.counts, sums.counts[:, None] * means), smoothing)

    def _estimate(self, tallies: tuple[Array, Totals], smoothing: Any) -> Solution[Self]:
        counts, totals = tallies[0], tallies[1] + smoothing
        sizes = totals.sum(1)
        logits = log_share(totals, sizes[:, None])
        model = replace(self, log_priors=log_priors(counts), logits=logits)
        loss = (
            model._label_loss(counts / counts.sum())
            - xp.einsum("kj,kj", totals, logits) / counts.sum()
        )
        return conclude(model, loss, data_status(counts, xp.isfinite(sizes).all()))
