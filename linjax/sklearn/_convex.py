"""Classifiers under other losses: any loss of the scores, ordered classes, and several labels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags

import linjax as lj

from .._data.inputs import as_array, require_shape
from ._base import AbstractClassifier, AbstractOffsetClassifier, ClassWeight, Penalty
from ._data import read_labels, read_weights
from ._estimators import AbstractWrapper
from ._frames import declared_order


class LinearClassifier(AbstractOffsetClassifier):
    """`linjax.LinearClassifier` as an estimator: by default a linear support vector machine.

    Args:
        row_loss: One of `lj.losses`, or a JAX function `f(scores, y, **loss_keywords)`.
        loss_keywords: The further keywords of `row_loss`.

    Example:
        ```python
        from linjax.sklearn import LinearClassifier

        LinearClassifier(row_loss=lj.losses.squared_hinge, l2=1e-2).fit(X, y).score(X, y)
        ```
    """

    _model, _options = lj.LinearClassifier, ("row_loss", "use_bias")

    def __init__(
        self,
        *,
        row_loss: Callable[..., Any] = lj.losses.squared_hinge,
        loss_keywords: Mapping[str, Any] | None = None,
        l2: Penalty = 0.0,
        l1: Penalty = 0.0,
        use_bias: bool = True,
        max_steps: int | None = None,
        tol: float | None = None,
        class_weight: ClassWeight = None,
    ) -> None:
        self.row_loss, self.loss_keywords, self.use_bias = row_loss, loss_keywords, use_bias
        self.l2, self.l1, self.class_weight = l2, l1, class_weight
        self.max_steps, self.tol = max_steps, tol


class OrdinalRegression(AbstractClassifier):
    """`linjax.OrdinalRegression` as an estimator.

    Args:
        order: The labels from lowest to highest. Numbers need none, and nor does an ordered pandas
            categorical or a polars `Enum`.

    Attributes:
        order_: The labels from lowest to highest, as `model_` numbers them. `classes_` and the
            columns of `predict_proba` are sorted, as scikit-learn's metrics assume.

    Example:
        ```python
        from linjax.sklearn import OrdinalRegression

        order = ["low", "medium", "high"]
        thresholds = OrdinalRegression(order=order).fit(X, np.array(order)[y]).thresholds_
        ```
    """

    _model = lj.OrdinalRegression

    def __init__(
        self,
        *,
        order: Sequence[Any] | None = None,
        l2: Penalty = 0.0,
        l1: Penalty = 0.0,
        max_steps: int | None = None,
        tol: float | None = None,
        class_weight: ClassWeight = None,
    ) -> None:
        self.order, self.l2, self.l1, self.class_weight = order, l2, l1, class_weight
        self.max_steps, self.tol = max_steps, tol

    def _read_labels(self, y: Any) -> tuple[np.ndarray, np.ndarray]:
        classes, codes = read_labels(y)
        labels = classes.tolist()
        order = declared_order(y) if self.order is None else list(self.order)
        if order is None and isinstance(labels[0], str | bytes):
            raise ValueError(
                f"The labels {labels} are text, which has no order but the alphabet's. Give "
                "order=[lowest, ..., highest], or make y an ordered categorical."
            )
        if order is not None and (unknown := [label for label in labels if label not in order]):
            raise ValueError(f"y holds {unknown}, but order is {order}.")
        rising = np.argsort([(order or labels).index(label) for label in labels])
        self.order_ = classes[rising]
        return self.order_, np.argsort(rising)[codes]

    @property
    def _model_classes(self) -> np.ndarray:
        return self.order_

    def _apply(self, method: str, x: Any) -> np.ndarray:
        values, places = super()._apply(method, x), np.argsort(self.order_)
        return np.argsort(places)[values] if method == "predict" else values[:, places]

    @property
    def thresholds_(self) -> np.ndarray:
        """`P(y <= order_[k]) = sigmoid(thresholds_[k] - coef_ @ x)`."""
        return self._parameter("thresholds")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        assert tags.classifier_tags is not None
        tags.classifier_tags.poor_score = True  # On the unordered classes of the common checks.
        return tags


class Multilabel(AbstractWrapper):
    """`linjax.Multilabel` as an estimator, over another of these estimators.

    Example:
        ```python
        from linjax.sklearn import LogisticRegression, Multilabel

        labels = np.stack([y == 1, X[:, 1] > 3], 1)
        probabilities = Multilabel(LogisticRegression(l2=1e-2)).fit(X, labels).predict_proba(X)
        ```
    """

    _model = lj.Multilabel

    def __init__(self, estimator: AbstractClassifier) -> None:
        self.estimator = estimator

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit a member to each column of `y`, a dense or sparse matrix of 0 and 1."""
        self._forget()
        if self.class_weight is not None:
            raise ValueError("The labels share each row's weight, so use no class_weight.")
        x, labels = self._features(X, reset=True), as_array("y", y)
        require_shape("y", labels, (None, None), "(rows, labels)")
        weight = read_weights(sample_weight, x.shape[0])
        self._fit((x.shape[1], labels.shape[1]), x, labels, weight)
        self.classes_ = np.arange(labels.shape[1])
        return self

    def predict(self, X: Any) -> np.ndarray:
        """1 for each label that a row has, and else 0."""
        return self._evaluate("predict", X)

    def decision_function(self, X: Any) -> np.ndarray:
        """How far each member favours its label."""
        return self._evaluate("__call__", X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        assert tags.classifier_tags is not None
        tags.classifier_tags.multi_label = tags.target_tags.multi_output = True
        tags.classifier_tags.multi_class = tags.target_tags.single_output = False
        return tags
