"""From a fitted scikit-learn classifier to an Equinox module."""

from typing import Any

import numpy as np
from sklearn import discriminant_analysis, linear_model, svm
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

import linjax as lj

from .._backend import as_result
from .._core.model import replace
from ._base import AbstractEstimator


def from_sklearn(estimator: Any) -> Any:
    """The linjax module that predicts as a fitted scikit-learn linear classifier does.

    It predicts positions in `estimator.classes_`, in the precision of JAX's x64 setting.

    | Estimator | Module |
    |---|---|
    | `LogisticRegression`, `LinearDiscriminantAnalysis` | `LogisticRegression` |
    | `SGDClassifier(loss="log_loss")` | `LogisticRegression`, or `OneVsRest` of it |
    | `RidgeClassifier` | `LeastSquaresClassifier` |
    | `Perceptron`, `LinearSVC` and others with `coef_` | `Perceptron`, which has only scores |

    Example:
        ```python
        from sklearn.linear_model import RidgeClassifier

        from linjax.sklearn import from_sklearn

        model = from_sklearn(RidgeClassifier().fit(X, y))
        labels = eqx.filter_jit(model.predict)(X)
        ```
    """
    while isinstance(estimator, FrozenEstimator):
        estimator = estimator.estimator
    check_is_fitted(estimator)
    if isinstance(estimator, AbstractEstimator):
        return estimator.model_
    return _converted(estimator)._named(getattr(estimator, "feature_names_in_", None))


def _converted(estimator: Any) -> Any:
    weight, bias = _linear_functions(estimator)
    width, classes = weight.shape[1], len(estimator.classes_)
    if _is_logistic(estimator) and classes > 2 and _is_one_vs_rest(estimator):
        model = lj.OneVsRest(lj.LogisticRegression(width, 2), classes)
        members = replace(model.members, weight=weight[:, None], bias=bias[:, None])
        return replace(model, members=members)
    ridge = isinstance(estimator, linear_model.RidgeClassifier | linear_model.RidgeClassifierCV)
    scores_only = lj.LeastSquaresClassifier if ridge else lj.Perceptron
    kind = lj.LogisticRegression if _is_logistic(estimator) else scores_only
    return replace(kind(width, classes), weight=weight, bias=bias)


def _linear_functions(estimator: Any) -> tuple[Any, Any]:
    """The weights and biases, if the predicted class is the one whose function is highest."""
    name = type(estimator).__name__
    if not all(hasattr(estimator, part) for part in ("coef_", "intercept_", "classes_")):
        raise TypeError(
            f"{name} is not a linear classifier: it needs coef_, intercept_ and classes_. From a "
            "pipeline take the last step, and from a search its best_estimator_."
        )
    classes = len(estimator.classes_)
    if isinstance(estimator, svm.SVC | svm.NuSVC) and classes > 2:
        raise ValueError(f"{name} votes among pairs of classes. Fit LinearSVC instead.")
    targets = getattr(getattr(estimator, "_label_binarizer", None), "y_type_", "")
    coef = estimator.coef_  # Sparse after `sparsify`.
    weight = np.atleast_2d(getattr(coef, "toarray", lambda: coef)())
    if targets.startswith("multilabel") or len(weight) != (1 if classes == 2 else classes):
        raise ValueError(f"This {name} doesn't choose one class by the highest of linear scores.")
    bias = np.broadcast_to(estimator.intercept_, len(weight))
    return as_result((np.array(weight, float), np.array(bias, float)))


def _is_logistic(estimator: Any) -> bool:
    """Whether the scores are log odds."""
    kinds = linear_model.LogisticRegression | discriminant_analysis.LinearDiscriminantAnalysis
    return isinstance(estimator, kinds) or getattr(estimator, "loss", None) == "log_loss"


def _is_one_vs_rest(estimator: Any) -> bool:
    """Whether the probabilities are normalised sigmoids, and not a softmax."""
    return (
        isinstance(estimator, linear_model.SGDClassifier)
        or getattr(estimator, "multi_class", None) == "ovr"
        or getattr(estimator, "solver", None) == "liblinear"
    )
