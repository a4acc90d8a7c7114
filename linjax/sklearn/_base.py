"""What every estimator does: read the data, run the core in its precision, and keep the model."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

import jax
import numpy as np
import sklearn.exceptions
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if

import linjax as lj

from .._backend import float_dtype, on_host, to_numpy
from .._core.solution import reporting
from .._data.faults import refuse_bad_values
from .._data.rows import Block
from ._data import (
    needs_float64,
    positions,
    read_features,
    read_labels,
    read_target,
    read_weights,
    row_weights,
    stored,
)

ClassWeight = dict[Any, float] | Literal["balanced"] | None
Penalty = float | np.ndarray

# The parameters that go to `solve`.
_KEYWORDS = "l2", "l1", "shrinkage", "pooling", "smoothing", "max_steps", "tol"


class ConvergenceWarning(lj.ConvergenceWarning, sklearn.exceptions.ConvergenceWarning):
    """What the estimators warn with: a filter for either of its bases matches it."""


class AbstractEstimator(BaseEstimator):
    """A linjax model behind scikit-learn's interface.

    Attributes:
        model_: The Equinox module. Its leaves are NumPy arrays, so float64 survives pickling
            whatever JAX's x64 setting is.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if `X` was a data frame.
        n_iter_: The iterations or epochs taken; 0 for a closed form.
    """

    _model: ClassVar[Any]
    _options: ClassVar[tuple[str, ...]] = ()
    """The parameters that go to the model's constructor."""

    _x64: bool = True
    """Whether the fit was in float64."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Parameters that are newer than a pickle take their defaults."""
        defaults = type(self).__init__.__kwdefaults__ or {}
        super().__setstate__(defaults | state)

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def _features(self, X: Any, *, reset: bool) -> Any:
        """`X` as the model takes it. With `reset` its columns are recorded, and else checked."""
        x = read_features(self, X, reset=reset)
        if reset:
            self._x64 = needs_float64(x.dtype)
        return self._prepared(x)

    def _prepared(self, x: Any) -> Any:
        return x

    @contextlib.contextmanager
    def _core(self, *, x64: bool = False) -> Iterator[None]:
        """Call the core in the fit's precision, with NumPy results and scikit-learn's warning."""
        names = getattr(self, "feature_names_in_", None)
        with jax.enable_x64(x64 or self._x64), on_host(), reporting(ConvergenceWarning, names):
            yield

    # Fitting

    def _unfitted(self, *sizes: Any) -> Any:
        return self._model(*sizes, **{name: getattr(self, name) for name in self._options})

    def _keywords(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in _KEYWORDS if hasattr(self, name)}
        return given | dict(getattr(self, "loss_keywords", None) or {})

    def _forget(self) -> None:
        """Drop the last fit, so that one that fails leaves no model beside other columns' names."""
        for name in ("model_", "classes_", "n_iter_"):
            vars(self).pop(name, None)

    def _fit(self, sizes: tuple[Any, ...], x: Any, y: Any, weight: Any, **data: Any) -> Self:
        try:
            with self._core():
                self._keep(self._solve(self._unfitted(*sizes), x, y, weight, **data))
        except ValueError as error:
            self._forget()
            if get_tags(self).input_tags.positive_only and (stored(x) < 0).any():
                raise ValueError(f"Negative values in data. {error}") from None  # The usual words.
            raise
        return self

    def _solve(self, model: Any, x: Any, y: Any, weight: Any, **data: Any) -> lj.Solution:
        return lj.solve(model, x, y, sample_weight=weight, **data, **self._keywords())

    def _keep(self, solution: lj.Solution) -> None:
        self.model_ = to_numpy(solution.model, float_dtype())._named(self._names())
        self.n_iter_ = int(np.max(solution.steps))

    def _names(self) -> Any:
        """The names of the model's columns."""
        return getattr(self, "feature_names_in_", None)

    def _as_fitted(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        """The features, labels and weights as `model_` got them, for `summary`."""
        x = self._features(X, reset=False)
        return x, read_target(y), read_weights(sample_weight, x.shape[0])

    # Predicting

    def _fitted(self) -> Any:
        if not self.__sklearn_is_fitted__():
            raise sklearn.exceptions.NotFittedError(
                f"This {type(self).__name__} is not fitted yet. Call fit first, and give a "
                "classifier rows of at least two classes."
            )
        return self.model_

    def _evaluate(self, method: str, X: Any, **data: Any) -> np.ndarray:
        self._fitted()
        return self._apply(method, self._features(X, reset=False), **data)

    def _apply(self, method: str, x: Any, **data: Any) -> np.ndarray:
        with self._core():
            values = to_numpy(getattr(self.model_, method)(x, **data), float_dtype())
            if np.isnan(values.min()):  # A bad feature makes its row's results NaN.
                others = {name: np.asarray(a) for name, a in data.items() if a is not None}
                refuse_bad_values(self.model_._schema, Block(x, **others))
                raise ValueError("The scores overflow: some of X is far from the rows of the fit.")
        return values

    def _parameter(self, name: str) -> np.ndarray:
        model = self._fitted()
        with self._core():
            return to_numpy(operator.attrgetter(name)(model), float_dtype())


class AxesMixin(ClassNamePrefixFeaturesOutMixin, TransformerMixin):
    """For an estimator whose model finds axes."""

    def transform(self: Any, X: Any) -> np.ndarray:
        """The coordinates of each row on the axes."""
        return self._evaluate("transform", X)

    @property
    def eigenvalues_(self: Any) -> np.ndarray:
        """Each axis's eigenvalue, from the largest down."""
        return self._parameter("eigenvalues")

    @property
    def _n_features_out(self) -> int:
        return len(self.eigenvalues_)


class LinearMixin:
    """For an estimator whose model may have weights and biases."""

    @property
    def coef_(self: Any) -> np.ndarray:
        """A linear model's weights: `(classes, features)`, or `(1, features)` for two classes."""
        return self._parameter("weight")

    @property
    def intercept_(self: Any) -> np.ndarray:
        """A linear model's biases."""
        return self._parameter("bias")

    @property
    def penalty(self: Any) -> str | None:
        """`"l1"` if there is one, so that `SelectFromModel` keeps each nonzero weight."""
        return "l1" if np.any(self._keywords().get("l1")) else None


def _has_probabilities(estimator: "AbstractClassifier") -> bool:
    return estimator._is_probabilistic()


class AbstractClassifier(LinearMixin, ClassifierMixin, AbstractEstimator):
    """An estimator that predicts labels.

    Attributes:
        classes_: The labels, sorted. `model_` predicts positions among them.
    """

    class_weight: Any

    def _is_probabilistic(self) -> bool:
        return hasattr(self._model, "predict_proba")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Minimise the model's loss: in float32 if that holds `X`'s dtype, else in float64.

        Args:
            X: An array, a data frame or a SciPy sparse matrix.
            y: Labels of any kind that can be sorted.
            sample_weight: How many times each row counts.
        """
        return self._classify(X, y, sample_weight)

    def _read_labels(self, y: Any) -> tuple[np.ndarray, np.ndarray]:
        return read_labels(y)

    @property
    def _model_classes(self) -> np.ndarray:
        """The labels, as `model_` numbers them."""
        return self.classes_

    def _classify(self, X: Any, y: Any, sample_weight: Any, **data: Any) -> Self:
        self._forget()
        x = self._features(X, reset=True)
        classes, codes = self._read_labels(y)
        if len(classes) < 2:
            raise ValueError(f"y has {len(classes)} class, but a classifier needs at least two.")
        weight = row_weights(sample_weight, self.class_weight, classes, codes)
        self._fit((x.shape[1], len(classes)), x, codes, weight, **data)
        self.classes_ = np.sort(classes)
        return self

    def _as_fitted(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        codes = positions(y, self._model_classes)
        weight = row_weights(sample_weight, self.class_weight, self._model_classes, codes)
        return self._features(X, reset=False), codes, weight

    def predict(self, X: Any) -> np.ndarray:
        """The label of highest score, with ties going to the later class."""
        codes = self._evaluate("predict", X)
        return self.classes_[codes]

    def decision_function(self, X: Any) -> np.ndarray:
        """Each class's score; for two classes, one number that is positive for `classes_[1]`."""
        scores = self._evaluate("__call__", X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability."""
        return self._evaluate("predict_proba", X)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of each class's probability."""
        return self._evaluate("predict_log_proba", X)


class AbstractOffsetClassifier(AbstractClassifier):
    """A classifier whose scores may have a known term.

    An `offset` is `(rows, classes)`, or `(rows,)` for the second of two classes.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """Minimise the model's loss, with `offset` added to the scores."""
        return self._classify(X, y, sample_weight, offset=offset)

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The label of highest score, with ties going to the later class."""
        codes = self._evaluate("predict", X, offset=offset)
        return self.classes_[codes]
