"""An estimator for each classifier: its parameters, and the model that it stands for.

Pickles of release 0.1.0 name this module.
"""

from typing import Any, Literal

import numpy as np
from sklearn.base import MetaEstimatorMixin
from sklearn.utils import Tags

import linjax as lj

from .._data.rows import AbstractRows, add
from .._models.naive_bayes import Tallies, block_tallies, tallies_from_sums
from ._base import AbstractClassifier, AbstractOffsetClassifier, AxesMixin, ClassWeight, Penalty
from ._categorical import QuantificationII
from ._data import binarized
from ._incremental import AbstractClosedForm, AbstractCounting

Shrinkage = float | Literal["auto"]


class LeastSquaresClassifier(AbstractClosedForm):
    """`linjax.LeastSquaresClassifier` as an estimator. `RidgeClassifier`'s `alpha` is `l2 n / 2`.

    Example:
        ```python
        from linjax.sklearn import LeastSquaresClassifier

        LeastSquaresClassifier(l2=1e-3).fit(X, y).score(X, y)
        ```
    """

    _model, _options = lj.LeastSquaresClassifier, ("targets", "use_bias")

    def __init__(
        self,
        *,
        l2: Penalty = 0.0,
        l1: Penalty = 0.0,
        targets: Literal["standard", "fisher"] = "standard",
        use_bias: bool = True,
        class_weight: ClassWeight = None,
    ) -> None:
        self.l2, self.l1, self.class_weight = l2, l1, class_weight
        self.targets, self.use_bias = targets, use_bias


class FisherDiscriminant(AxesMixin, AbstractClosedForm):
    """`linjax.FisherDiscriminant` as an estimator and a transformer.

    Example:
        ```python
        from linjax.sklearn import FisherDiscriminant

        coordinates = FisherDiscriminant(num_components=2).fit_transform(X, y)
        ```
    """

    _model, _options = lj.FisherDiscriminant, ("num_components", "threshold", "criterion")

    def __init__(
        self,
        *,
        l2: Penalty = 0.0,
        shrinkage: Shrinkage = 0.0,
        num_components: int | None = None,
        threshold: Literal["bayes", "midpoint", "grand_mean"] = "bayes",
        criterion: Literal["trace", "determinant"] = "trace",
        class_weight: ClassWeight = None,
    ) -> None:
        self.l2, self.shrinkage, self.class_weight = l2, shrinkage, class_weight
        self.num_components, self.threshold, self.criterion = num_components, threshold, criterion

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        assert tags.transformer_tags is not None
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class LogisticRegression(AbstractOffsetClassifier):
    """`linjax.LogisticRegression` as an estimator. It has no penalty by default; `C` is `1/(l2 n)`.

    Example:
        ```python
        from linjax.sklearn import LogisticRegression

        probabilities = LogisticRegression(l2=1 / len(X)).fit(X, y).predict_proba(X)
        ```
    """

    _model, _options = lj.LogisticRegression, ("use_bias",)

    def __init__(
        self,
        *,
        l2: Penalty = 0.0,
        l1: Penalty = 0.0,
        use_bias: bool = True,
        max_steps: int | None = None,
        tol: float | None = None,
        class_weight: ClassWeight = None,
    ) -> None:
        self.l2, self.l1, self.class_weight = l2, l1, class_weight
        self.use_bias, self.max_steps, self.tol = use_bias, max_steps, tol

    def predict_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """Each class's probability."""
        return self._evaluate("predict_proba", X, offset=offset)

    def predict_log_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """The logarithm of each class's probability."""
        return self._evaluate("predict_log_proba", X, offset=offset)


class Perceptron(AbstractClassifier):
    """`linjax.Perceptron` as an estimator. `max_steps` counts epochs.

    Example:
        ```python
        from linjax.sklearn import Perceptron

        epochs = Perceptron().fit(X, y == 0).n_iter_
        ```
    """

    _model, _options = lj.Perceptron, ("shuffle", "average")

    def __init__(
        self,
        *,
        shuffle: bool = True,
        average: bool = True,
        max_steps: int | None = None,
        class_weight: ClassWeight = None,
    ) -> None:
        self.shuffle, self.average = shuffle, average
        self.max_steps, self.class_weight = max_steps, class_weight


class LinearDiscriminantAnalysis(AbstractClosedForm):
    """`linjax.LinearDiscriminantAnalysis` as an estimator. `FisherDiscriminant` has the axes.

    Example:
        ```python
        from linjax.sklearn import LinearDiscriminantAnalysis

        means = LinearDiscriminantAnalysis(shrinkage="auto").fit(X, y).model_.means
        ```
    """

    _model = lj.LinearDiscriminantAnalysis

    def __init__(
        self, *, l2: Penalty = 0.0, shrinkage: Shrinkage = 0.0, class_weight: ClassWeight = None
    ) -> None:
        self.l2, self.shrinkage, self.class_weight = l2, shrinkage, class_weight


class QuadraticDiscriminantAnalysis(AbstractClosedForm):
    """`linjax.QuadraticDiscriminantAnalysis` as an estimator.

    Example:
        ```python
        from linjax.sklearn import QuadraticDiscriminantAnalysis

        QuadraticDiscriminantAnalysis(pooling=0.5).fit(X, y).score(X, y)
        ```
    """

    _model = lj.QuadraticDiscriminantAnalysis

    def __init__(
        self,
        *,
        l2: Penalty = 0.0,
        shrinkage: Shrinkage = 0.0,
        pooling: float = 0.0,
        class_weight: ClassWeight = None,
    ) -> None:
        self.l2, self.shrinkage, self.pooling = l2, shrinkage, pooling
        self.class_weight = class_weight


class GaussianNaiveBayes(AbstractClosedForm):
    """`linjax.GaussianNaiveBayes` as an estimator.

    Example:
        ```python
        from linjax.sklearn import GaussianNaiveBayes

        estimator = GaussianNaiveBayes().partial_fit(X[:75], y[:75], classes=[0, 1, 2])
        estimator.partial_fit(X[75:], y[75:])
        ```
    """

    _model = lj.GaussianNaiveBayes

    def __init__(self, *, l2: float = 0.0, class_weight: ClassWeight = None) -> None:
        self.l2, self.class_weight = l2, class_weight


class BernoulliNaiveBayes(AbstractCounting):
    """`linjax.BernoulliNaiveBayes` as an estimator.

    Features lie in [0, 1], unless `binarize` gives the threshold above which one counts as 1.

    Example:
        ```python
        from linjax.sklearn import BernoulliNaiveBayes

        BernoulliNaiveBayes(binarize=0.0).fit(X - X.mean(0), y).score(X - X.mean(0), y)
        ```
    """

    _model = lj.BernoulliNaiveBayes

    def __init__(
        self,
        *,
        smoothing: float = 1.0,
        binarize: float | None = None,
        class_weight: ClassWeight = None,
    ) -> None:
        self.smoothing, self.binarize, self.class_weight = smoothing, binarize, class_weight

    def _prepared(self, x: Any) -> Any:
        return x if self.binarize is None else binarized(x, self.binarize)

    def _tallies(self, rows: AbstractRows, model: Any) -> Any:
        new = rows.sum(block_tallies, model.num_classes)
        if self._moments is None:
            return new
        old = Tallies(*self._moments)  # Either may be of sparse rows, with no tally of zeros.
        return Tallies(new.counts + old.counts, *add(new.smoothed(0), old.smoothed(0)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(self._moments, lj.Moments):  # From release 0.1.0.
            with self._core():
                self._moments = tuple(tallies_from_sums(self._moments._sums))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        assert tags.classifier_tags is not None
        tags.classifier_tags.poor_score = True  # On the continuous features of the common checks.
        return tags


class MultinomialNaiveBayes(AbstractCounting):
    """`linjax.MultinomialNaiveBayes` as an estimator. `smoothing` is `MultinomialNB`'s `alpha`.

    Example:
        ```python
        from linjax.sklearn import MultinomialNaiveBayes

        MultinomialNaiveBayes().fit(np.round(10 * X), y).score(np.round(10 * X), y)
        ```
    """

    _model = lj.MultinomialNaiveBayes

    def __init__(self, *, smoothing: float = 1.0, class_weight: ClassWeight = None) -> None:
        self.smoothing, self.class_weight = smoothing, class_weight

    def _tallies(self, rows: AbstractRows, model: Any) -> Any:
        new = rows.sum(model._totals)
        return new if self._moments is None else add(new, self._moments)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        assert tags.classifier_tags is not None
        tags.input_tags.positive_only = tags.classifier_tags.poor_score = True
        return tags


class AbstractWrapper(MetaEstimatorMixin, AbstractClassifier):
    """Two-class copies of `estimator`."""

    estimator: AbstractClassifier

    def _member(self) -> AbstractClassifier:
        categorical = isinstance(self.estimator, QuantificationII)
        if not isinstance(self.estimator, AbstractClassifier) or categorical:
            raise TypeError(
                f"estimator must be one of linjax.sklearn's classifiers of numbers, not "
                f"{self.estimator!r:.80}. sklearn.multiclass has the schemes for others."
            )
        return self.estimator

    @property
    def class_weight(self) -> ClassWeight:
        return self._member().class_weight

    def _unfitted(self, in_features: int, num_classes: int) -> Any:
        return super()._unfitted(self._member()._unfitted(in_features, 2), num_classes)

    def _keywords(self) -> dict[str, Any]:
        return self._member()._keywords()

    def _is_probabilistic(self) -> bool:
        return hasattr(self.estimator, "predict_proba")

    def _prepared(self, x: Any) -> Any:
        return self._member()._prepared(x)


class AbstractScheme(AbstractWrapper):
    """Members that choose one class. Their `class_weight` applies to the original classes."""

    def undecided(self, X: Any) -> np.ndarray:
        """Whether the members' own answers leave each row without a single class."""
        return self._evaluate("undecided", X)


class OneVsRest(AbstractScheme):
    """`linjax.OneVsRest` as an estimator, over another of these estimators.

    Example:
        ```python
        from linjax.sklearn import LogisticRegression, OneVsRest

        OneVsRest(LogisticRegression(l2=1e-2)).fit(X, y).score(X, y)
        ```
    """

    _model, _options = lj.OneVsRest, ("reference_class",)

    def __init__(self, estimator: AbstractClassifier, *, reference_class: bool = False) -> None:
        self.estimator, self.reference_class = estimator, reference_class


class OneVsOne(AbstractScheme):
    """`linjax.OneVsOne` as an estimator, over another of these estimators.

    Example:
        ```python
        from linjax.sklearn import FisherDiscriminant, OneVsOne

        OneVsOne(FisherDiscriminant()).fit(X, y).score(X, y)
        ```
    """

    _model = lj.OneVsOne

    def __init__(self, estimator: AbstractClassifier) -> None:
        self.estimator = estimator
