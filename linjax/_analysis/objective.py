"""A model that minimises a convex loss of linear scores, in the terms of the minimiser."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from jaxtyping import Array, Float

from .. import losses
from .._backend import xp
from .._convex.family import AbstractFamily, Point, Scores
from .._core.model import class_scores, replace
from .._data.rows import AbstractRows
from .._models.expansion import BasisExpansion
from .._models.families import Margins
from .._models.glm import GLM
from .._models.least_squares import LeastSquaresClassifier
from .._models.linear import as_point
from .._models.ordinal import OrdinalRegression, ordered_scores
from .._numerics.penalty import for_each_feature


class Objective(NamedTuple):
    """The sum of `family` over the rows, plus the penalty times their weight, near `point`."""

    family: AbstractFamily
    point: Point
    l2: Float[Array, " features"]
    use_bias: bool


def objective_of(head: Any, rows: AbstractRows, keywords: dict[str, Any]) -> Objective:
    """The objective of a linear model, at its own parameters."""
    if isinstance(head, LeastSquaresClassifier):
        family = Margins(losses.squared_error, head.num_classes)
    else:
        family = head._family_for(rows, keywords)
    l2 = for_each_feature("l2", keywords["l2"], head.weight.shape[-1])
    return Objective(family, point_of(head), l2, head.use_bias)


def point_of(head: Any) -> Point:
    """A linear model's parameters."""
    return head._point if isinstance(head, OrdinalRegression) else as_point(head.weight, head.bias)


def at_point(head: Any, point: Point) -> Any:
    """The linear model with other parameters, or with a stack of them."""
    if isinstance(head, OrdinalRegression):
        return head._at(point)
    return replace(head, weight=point[..., :-1], bias=point[..., -1])


def extras_of(head: Any) -> int:
    """How many of the outputs have no weights: the gaps between thresholds."""
    return head.num_classes - 2 if isinstance(head, OrdinalRegression) else 0


def require_smooth(function: str, keywords: dict[str, Any], alternative: str) -> None:
    """Refuse an `l1` penalty."""
    if keywords.get("l1") is not None:
        raise ValueError(f"{function} needs a smooth loss, which l1 is not. {alternative}")


# Through a basis


def head_of(model: Any) -> Any:
    """The linear model: the head of a `BasisExpansion`, or else the model itself."""
    return head_of(model.head) if isinstance(model, BasisExpansion) else model


def with_head(model: Any, head: Any) -> Any:
    """`model` with another linear model."""
    expansion = isinstance(model, BasisExpansion)
    return replace(model, head=with_head(model.head, head)) if expansion else head


def head_rows(model: Any, rows: AbstractRows) -> AbstractRows:
    """The rows as the linear model sees them, in dense blocks."""
    expansion = isinstance(model, BasisExpansion)
    return head_rows(model.head, model._expanded(rows)) if expansion else rows.densified()


# What users see


def shown_terms(head: Any, points: Float[Array, "*lead outputs terms"]) -> Array:
    """Each linear function's bias or thresholds, if it has any, and then its weights."""
    if isinstance(head, OrdinalRegression):
        at = head._at(points)
        return xp.concatenate([at.thresholds[..., None, :], at.weight], -1)
    return xp.roll(points, 1, -1) if head.use_bias else points[..., :-1]


def flat_terms(head: Any, points: Float[Array, "*lead outputs terms"]) -> Array:
    """The same, with the functions one after another."""
    return shown_terms(head, points).reshape(*points.shape[:-2], -1)


def term_names(
    head: Any, features: Iterable[str] | None, classes: Sequence[Any] | None = None
) -> tuple[str, ...]:
    """The names of the `shown_terms`. A threshold is named for the classes that it parts."""
    features = (f"x{j}" for j in range(head.weight.shape[-1])) if features is None else features
    if isinstance(head, OrdinalRegression):
        return *(f"{a}|{b}" for a, b in pairwise(classes or range(head.num_classes))), *features
    return ("bias",) * head.use_bias + tuple(features)


def shown_scores(head: Any, scores: Scores) -> Float[Array, "classes rows"]:
    """The family's scores, as a call of the model gives them."""
    if isinstance(head, OrdinalRegression):
        return ordered_scores(2 * scores[:1] - xp.cumsum(scores, 0), xp.maximum(scores[1:], 0))
    return scores if isinstance(head, GLM) else class_scores(scores)
