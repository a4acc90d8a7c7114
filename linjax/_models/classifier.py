"""A linear classifier under any loss of its scores."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from .. import losses
from .._convex.family import AbstractFamily
from .._core.loss import Loss
from .._core.model import AbstractLinearClassifier
from .._data.rows import AbstractRows
from .._data.schema import NON_NEGATIVE, Classes, Schema
from . import linear
from .convex import AbstractConvexModel
from .families import Margins, logistic
from .user_loss import UserLoss, keywords_of, require_function


class LinearClassifier(AbstractLinearClassifier, AbstractConvexModel):
    """Linear scores, fitted to the mean of `row_loss` plus `l2/2 |weight|^2 + l1 |weight|_1`.

    A loss that is not convex gets a local minimum. `offset`, a keyword, is a known term of each
    score. All other keywords go to `row_loss`, and a fit is differentiable in them.

    Args:
        in_features: The number of features.
        num_classes: The number of classes.
        row_loss: One of `lj.losses`, or a JAX function `f(scores, y, **keywords)` that gives a loss
            for each row. `scores` is `(rows, num_classes)`, so `[0, f]` for two classes, and `y`
            is integer labels, or soft labels if the fit is given those.
        use_bias: Whether there is a bias. Without one it stays at zero.
        key: For a random starting point; without it the parameters are zero.

    Example:
        ```python
        machine = lj.LinearClassifier(4, 3, row_loss=lj.losses.squared_hinge)
        labels = lj.solve(machine, X, y, l2=1e-2).model.predict(X)
        ```
    """

    weight: Float[Array, "outputs features"]
    bias: Float[Array, " outputs"]
    num_classes: int = eqx.field(static=True)
    row_loss: Callable[..., Array] = eqx.field(static=True)
    use_bias: bool = eqx.field(static=True)

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        row_loss: Callable[..., Array],
        use_bias: bool = True,
        key: PRNGKeyArray | None = None,
    ) -> None:
        self.weight, self.bias = linear.initial(in_features, linear.num_outputs(num_classes), key)
        self.num_classes, self.use_bias = int(num_classes), bool(use_bias)
        self.row_loss = require_function("row_loss", row_loss)
        if row_loss is losses.fisher_ratio:
            raise TypeError("fisher_ratio is not a loss of each row. Use FisherDiscriminant.")
        if isinstance(row_loss, Loss) and row_loss.response is not None:
            raise TypeError(f"{row_loss} is a loss of one predictor. Give it to GLM(family=).")

    @property
    def _schema(self) -> Schema:
        soft = None if self.row_loss is losses.perceptron_criterion else NON_NEGATIVE
        return Schema(self.weight.shape[-1], Classes(self.num_classes, soft), sparse=True)

    @property
    def _keywords(self) -> Mapping[str, Any]:
        return keywords_of(self.row_loss)

    def _family_for(self, rows: AbstractRows, keywords: Mapping[str, Any]) -> AbstractFamily:
        if self.row_loss is losses.cross_entropy:
            return logistic(self.num_classes)
        if isinstance(self.row_loss, Loss):
            return Margins(self.row_loss, self.num_classes)
        return UserLoss.of(self.row_loss, self.num_classes, rows, keywords)
