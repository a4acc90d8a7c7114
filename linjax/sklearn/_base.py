"""What every estimator does: read the data, run the core in its precision, and keep the model."""

import dataclasses
import functools
from typing import Any, ClassVar, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from .._core.solution import Solution
from .._data.faults import refuse_bad_values
from .._data.rows import Block
from .._fitting.solve import solve
from ._data import needs_float64, read_features, read_labels, read_weights
from ._sparse import RowSpace

_SMALL = 1024


@functools.lru_cache(maxsize=16, typed=True)
def _small_model(model: Any, x64: bool, *sizes: int, **options: Any) -> Any:
    """Constructing a model is a quarter of a tiny fit's time, and models never change: reuse it."""
    return model(*sizes, **options)


def _has_probabilities(estimator: "AbstractEstimator") -> bool:
    return estimator._is_probabilistic()


class AbstractEstimator(ClassifierMixin, BaseEstimator):
    """A linjax classifier behind scikit-learn's interface.

    Attributes:
        model_: The Equinox module, which predicts positions in `classes_`. Its leaves are NumPy
            arrays, so float64 survives pickling whatever JAX's x64 setting is.
        classes_: The labels, sorted.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if `X` was a data frame.
        n_iter_: The iterations or epochs taken; 0 for a closed form.
    """

    _model: ClassVar[Any]
    _options: ClassVar[tuple[str, ...]] = ()
    """The parameters that go to the model's constructor."""
    _controls: ClassVar[tuple[str, ...]] = ()
    """The parameters that go to `solve`, besides the keywords of the model's loss."""

    class_weight: Any

    def _unfitted(self, in_features: int, num_classes: int) -> Any:
        options = {name: getattr(self, name) for name in self._options}
        if in_features * num_classes > _SMALL:
            return self._model(in_features, num_classes, **options)
        return _small_model(self._model, jax.enable_x64.value, in_features, num_classes, **options)

    def _keywords(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*self._model._keywords, *self._controls)}

    def _is_probabilistic(self) -> bool:
        return hasattr(self._model, "predict_proba")

    def _is_isotropic(self) -> bool:
        """Whether turning the features only turns the fit, which lies in the span of the rows."""
        return False

    def _prepared(self, x: Any) -> Any:
        """The features as the model takes them."""
        return x

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    # Fitting

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Minimise the model's loss: in float32 if that holds `X`'s dtype, else in float64.

        Args:
            X: An array, a data frame or a SciPy sparse matrix.
            y: Labels of any kind that can be sorted.
            sample_weight: How many times each row counts.
        """
        self._forget()
        x = self._prepared(read_features(self, X, reset=True))
        classes, codes = read_labels(y)
        if len(classes) < 2:
            raise ValueError(f"y has {len(classes)} class, but a classifier needs at least two.")
        weight = read_weights(sample_weight, self.class_weight, classes, codes)
        with jax.enable_x64(needs_float64(x.dtype)):
            self._keep(self._solve(self._unfitted(x.shape[1], len(classes)), x, codes, weight))
        self.classes_ = classes
        return self

    def _forget(self) -> None:
        """Drop the last fit, so that one that fails leaves no model beside other columns' names."""
        for name in ("model_", "classes_", "n_iter_"):
            vars(self).pop(name, None)

    def _solve(self, model: Any, x: Any, codes: np.ndarray, weight: Any) -> Solution:
        keywords = self._keywords() | {"sample_weight": weight}
        if not (RowSpace.saves_memory(x) and self._is_isotropic()):
            return solve(model, x, codes, **keywords)
        space = RowSpace(x, weight)
        small = solve(
            self._unfitted(space.x.shape[1], model.num_classes), space.x, codes, **keywords
        )
        return dataclasses.replace(small, model=jax.tree.map(space.lifted, small.model, model))

    def _keep(self, solution: Solution) -> None:
        self.model_ = jax.tree.map(np.asarray, solution.model)
        self.n_iter_, self._x64 = int(np.max(solution.steps)), jax.enable_x64.value

    # Predicting

    def _fitted(self) -> Any:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(
                f"This {type(self).__name__} is not fitted yet: it needs rows of at least two "
                "classes. Call fit first."
            )
        return self.model_

    def _evaluate(self, method: str, X: Any) -> np.ndarray:
        self._fitted()
        return self._apply(method, read_features(self, X, reset=False))

    def _apply(self, method: str, x: Any) -> np.ndarray:
        model, x = self._fitted(), self._prepared(x)
        with jax.enable_x64(self._x64):
            values = np.array(getattr(model, method)(x))
            if np.isnan(values.min()):  # A bad feature makes its row's results NaN.
                refuse_bad_values(model._schema, Block(x))
                raise ValueError("The scores overflow: some of X is far from the rows of the fit.")
        return values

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

    def _parameter(self, name: str) -> np.ndarray:
        model = self._fitted()
        with jax.enable_x64(self._x64):
            return np.asarray(getattr(model, name))

    @property
    def coef_(self) -> np.ndarray:
        """A linear model's weights: `(classes, features)`, or `(1, features)` for two classes."""
        return self._parameter("weight")

    @property
    def intercept_(self) -> np.ndarray:
        """A linear model's biases."""
        return self._parameter("bias")
