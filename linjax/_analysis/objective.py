"""A model that minimises a convex loss of linear scores, in the terms of the minimiser."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxtyping import Array, Float

from .._backend import xp
from .._convex.family import AbstractFamily, Point, Scores
from .._core.model import class_scores, replace
from .._data.rows import AbstractRows
from .._models.expansion import BasisExpansion
from .._models.glm import GLM
from .._models.linear import as_point
from .._models.logistic import LogisticRegression
from .._numerics.penalty import for_each_feature

CONVEX = (LogisticRegression, GLM)


class Objective(NamedTuple):
    """The sum of `family` over the rows, plus the penalty times their weight, near `point`."""

    family: AbstractFamily
    point: Point
    l2: Float[Array, " features"]
    use_bias: bool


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


def point_of(head: Any) -> Point:
    """A linear model's parameters."""
    return as_point(head.weight, head.bias)


def at_point(head: Any, point: Point) -> Any:
    """The linear model with other parameters, or with a stack of them."""
    return replace(head, weight=point[..., :-1], bias=point[..., -1])


def shown_terms(head: Any, points: Float[Array, "*lead outputs terms"]) -> Array:
    """Parameters in the order that users see: each output's bias, if it has one, comes first."""
    return xp.roll(points, 1, -1) if head.use_bias else points[..., :-1]


def flat_terms(head: Any, points: Float[Array, "*lead outputs terms"]) -> Array:
    """The same, with the outputs one after another."""
    return shown_terms(head, points).reshape(*points.shape[:-2], -1)


def shown_scores(head: Any, scores: Scores) -> Float[Array, "classes rows"]:
    """The family's scores, as a call of the model gives them."""
    return scores if isinstance(head, GLM) else class_scores(scores)


def term_names(head: Any, features: Iterable[str] | None) -> tuple[str, ...]:
    """The names of the `shown_terms`."""
    features = (f"x{j}" for j in range(head._schema.width)) if features is None else features
    return ("bias",) * head.use_bias + tuple(features)


def objective_of(head: Any, keywords: dict[str, Any]) -> Objective:
    """The objective of a linear model, at its own parameters."""
    point = point_of(head)
    l2 = for_each_feature("l2", keywords["l2"], point.shape[1] - 1)
    return Objective(head._family, point, l2, head.use_bias)


def require_smooth(function: str, keywords: dict[str, Any], alternative: str) -> None:
    """Refuse an `l1` penalty."""
    if keywords.get("l1") is not None:
        raise ValueError(f"{function} needs a smooth loss, which l1 is not. {alternative}")
