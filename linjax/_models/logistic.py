"""Logistic regression, for two classes and for many."""

from collections.abc import Mapping
from typing import Any, ClassVar

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from .._convex.family import AbstractFamily
from .._core.model import AbstractLinearClassifier, AbstractProbabilisticClassifier
from .._data.rows import AbstractRows
from .._data.schema import NON_NEGATIVE, Classes, Schema
from . import linear
from .convex import KEYWORDS, AbstractConvexModel
from .families import logistic


class LogisticRegression(
    AbstractLinearClassifier, AbstractProbabilisticClassifier, AbstractConvexModel
):
    """Probabilities that are the softmax of linear scores.

    The loss is the mean cross-entropy plus `l2/2 |weight|^2 + l1 |weight|_1`. Labels may be soft.
    `offset`, a keyword of the loss, is a known term of each score.
    Without a penalty, separable classes leave it no minimum: the fit then stops with a warning.

    Args:
        in_features: The number of features.
        num_classes: The number of classes.
        use_bias: Whether there is a bias. Without one it stays at zero.
        key: For a random starting point; without it the parameters are zero.

    Example:
        ```python
        model = lj.solve(lj.LogisticRegression(4, 3), X, y, l2=1e-3).model
        probabilities = model.predict_proba(X)
        ```
    """

    weight: Float[Array, "outputs features"]
    bias: Float[Array, " outputs"]
    num_classes: int = eqx.field(static=True)
    use_bias: bool = eqx.field(static=True, default=True)

    _keywords: ClassVar[Mapping[str, Any]] = KEYWORDS

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        use_bias: bool = True,
        key: PRNGKeyArray | None = None,
    ) -> None:
        self.weight, self.bias = linear.initial(in_features, linear.num_outputs(num_classes), key)
        self.num_classes, self.use_bias = int(num_classes), bool(use_bias)

    @property
    def _schema(self) -> Schema:
        return Schema(
            self.weight.shape[-1], Classes(self.num_classes, soft=NON_NEGATIVE), sparse=True
        )

    @property
    def _family(self) -> AbstractFamily:
        return logistic(self.num_classes)

    def _family_for(self, rows: AbstractRows, keywords: Mapping[str, Any]) -> AbstractFamily:
        return self._family
