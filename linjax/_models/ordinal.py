"""Ordinal regression: ordered classes that are intervals of one linear function."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .. import losses
from .._backend import as_result, xp
from .._convex.family import AbstractFamily, Point
from .._core.model import AbstractProbabilisticClassifier, replace, require_count
from .._data.design import project
from .._data.rows import AbstractRows
from .._data.schema import NON_NEGATIVE, Classes, Schema
from .._numerics.guarded import log_sigmoid
from . import linear
from .convex import AbstractConvexModel
from .families import CumulativeLogit


class OrdinalRegression(AbstractProbabilisticClassifier, AbstractConvexModel):
    """The proportional odds model, `P(y <= k) = sigmoid(thresholds[k] - weight @ x)`.

    The loss is the mean negative log-likelihood plus `l2/2 |weight|^2 + l1 |weight|_1`. Labels may
    be soft. The scores are log probabilities, so `predict` gives the likeliest class.

    Args:
        in_features: The number of features.
        num_classes: The number of classes, whose order is that of their labels.
        key: For a random starting point; without it every class is as likely.

    Attributes:
        weight: The one linear function, `(1, in_features)`.
        thresholds: Increasing, `(num_classes - 1,)`. Any that an optimiser swaps are read in order.

    Example:
        ```python
        model = lj.solve(lj.OrdinalRegression(4, 3), X, y, l2=1e-3).model
        at_most_one = model.predict_proba(X)[:, :2].sum(1)
        ```
    """

    weight: Float[Array, "1 features"]
    thresholds: Float[Array, " thresholds"]

    use_bias: ClassVar[bool] = True
    _keywords: ClassVar[Mapping[str, Any]] = {"l2": 0.0, "l1": None}

    def __init__(
        self, in_features: int, num_classes: int, *, key: PRNGKeyArray | None = None
    ) -> None:
        below = np.arange(1, require_count("num_classes", num_classes, 2))
        self.weight = linear.initial(in_features, 1, key)[0]
        self.thresholds = as_result(np.log(below / below[::-1]))  # pyright: ignore[reportAttributeAccessIssue]

    @property
    def num_classes(self) -> int:
        """The number of classes."""
        return self.thresholds.shape[-1] + 1

    @property
    def _schema(self) -> Schema:
        return Schema(self.weight.shape[-1], Classes(self.num_classes, NON_NEGATIVE), sparse=True)

    def _scores(self, x: Float[Array, "rows features"]) -> Float[Array, "rows classes"]:
        thresholds = xp.sort(self.thresholds)[:, None]
        return ordered_scores(project(self.weight, x) - thresholds, xp.diff(thresholds, axis=0)).T

    def _family_for(self, rows: AbstractRows, keywords: Mapping[str, Any]) -> AbstractFamily:
        return CumulativeLogit(self.num_classes)

    @property
    def _point(self) -> Point:
        thresholds = xp.sort(self.thresholds)
        weight = xp.pad(self.weight, ((0, len(thresholds) - 1), (0, 0)))
        return linear.as_point(weight, xp.concatenate([-thresholds[:1], xp.diff(thresholds)]))

    def _at(self, point: Point) -> Self:
        steps = xp.concatenate([-point[..., :1, -1], point[..., 1:, -1]], -1)
        return replace(self, weight=point[..., :1, :-1], thresholds=xp.cumsum(steps, -1))

    @property
    def _start(self) -> Point:
        return self._point * self.weight.any()

    def _finish(self, rows: AbstractRows, **keywords: Any) -> Self:
        return replace(self, thresholds=xp.sort(self.thresholds))


def ordered_scores(above: Float[Array, "thresholds rows"], gaps: Array) -> Array:
    """The log of `P(y = k) = P(y <= k) P(y >= k) (1 - exp(-gap_k))`, in which nothing cancels."""
    at_most = xp.pad(log_sigmoid(-above), ((0, 1), (0, 0)))
    at_least = xp.pad(log_sigmoid(above), ((1, 0), (0, 0)))
    return at_most + at_least + xp.pad(xp.log(losses.share_between(gaps)), ((1, 1), (0, 0)))
