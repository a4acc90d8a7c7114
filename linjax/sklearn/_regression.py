"""The estimator of a numeric response."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

import linjax as lj

from ._base import AbstractEstimator, LinearMixin, Penalty
from ._data import read_target, read_weights


class GLM(LinearMixin, RegressorMixin, AbstractEstimator):
    """`linjax.GLM` as a regressor. `l2` is the `alpha` of `PoissonRegressor`, and 0 by default.

    Args:
        family: As in `linjax.GLM`.
        loss_keywords: The further keywords of a family that is your own function.

    Example:
        ```python
        from linjax.sklearn import GLM

        counts, exposure = y, X[:, 3]
        estimator = GLM(family="poisson").fit(X[:, :3], counts, offset=np.log(exposure))
        expected = estimator.predict(X[:, :3], offset=np.log(exposure))
        ```
    """

    _model, _options = lj.GLM, ("family", "use_bias")

    def __init__(
        self,
        *,
        family: Any = "gaussian",
        loss_keywords: Mapping[str, Any] | None = None,
        l2: Penalty = 0.0,
        l1: Penalty = 0.0,
        use_bias: bool = True,
        max_steps: int | None = None,
        tol: float | None = None,
    ) -> None:
        self.family, self.l2, self.l1, self.use_bias = family, l2, l1, use_bias
        self.loss_keywords, self.max_steps, self.tol = loss_keywords, max_steps, tol

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.family != "gaussian"
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """Minimise the model's loss: in float32 if that holds `X`'s dtype, else in float64.

        Args:
            X: An array, a data frame or a SciPy sparse matrix.
            y: The responses.
            sample_weight: How many times each row counts.
            offset: A known term of each row's predictor, such as the logarithm of its exposure.
        """
        self._forget()
        x = self._features(X, reset=True)
        weight = read_weights(sample_weight, x.shape[0])
        return self._fit(x.shape[1:], x, read_target(y), weight, offset=offset)

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The mean response."""
        return self._evaluate("predict", X, offset=offset)

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """The share of the variance of `y` that the predictions explain, R^2."""
        return float(r2_score(y, self.predict(X, offset), sample_weight=sample_weight))

    @property
    def coef_(self) -> np.ndarray:
        """A weight for each feature."""
        return self._parameter("weight")[0]

    @property
    def intercept_(self) -> float:
        """The bias."""
        return self._parameter("bias")[0]
