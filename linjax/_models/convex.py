"""Models that minimise a smooth loss of linear scores, plus the elastic-net penalty."""

import abc
from collections.abc import Mapping
from typing import Any, Self

import equinox as eqx
from jaxtyping import Array, Float

from .._backend import xp
from .._convex.family import AbstractFamily, Point
from .._convex.minimise import Task
from .._core.model import AbstractModel, Options, replace
from .._core.solution import Solution
from .._data.rows import AbstractRows, Block
from .._numerics.guarded import positive_or_one
from . import linear

KEYWORDS: Mapping[str, Any] = {"l2": 0.0, "l1": None, "offset": None}


class AbstractConvexModel(AbstractModel):
    """A model fitted by Newton's method. A subclass gives each row's loss, and the predictions."""

    use_bias: eqx.AbstractVar[bool]

    @abc.abstractmethod
    def _family_for(self, rows: AbstractRows, keywords: Mapping[str, Any]) -> AbstractFamily:
        """The loss of each row, given checked keywords."""

    @property
    def _point(self) -> Point:
        """The parameters as one matrix: a row for each output, with the bias last."""
        return linear.as_point(self.weight, linear.used_bias(self))  # pyright: ignore[reportAttributeAccessIssue]

    def _at(self, point: Point) -> Self:
        """The model with these parameters, or with a stack of them."""
        return replace(self, weight=point[..., :-1], bias=point[..., -1])

    @property
    def _start(self) -> Point:
        """Where a fit begins. Zeros leave the choice to the minimiser."""
        return self._point

    def _loss(self, rows: AbstractRows, /, **keywords: Any) -> Float[Array, ""]:
        family, point = self._family_for(rows, keywords), self._point
        l2, l1 = keywords["l2"], keywords["l1"]
        loss = linear.mean_loss(rows, family, point[:, :-1], point[:, -1], l2, l1)
        return loss + constant(rows, family)

    def _solve(self, rows: AbstractRows, options: Options, /, **keywords: Any) -> Solution[Self]:
        family, l2, l1 = self._family_for(rows, keywords), keywords["l2"], keywords["l1"]
        return linear.solve_convex(
            rows,
            options,
            Task(family, self._start, l2, l1, use_bias=self.use_bias),
            self._at,
            lambda model: model._loss(rows, **keywords),
            constant=constant(rows, family),
        )


def constant(rows: AbstractRows, family: Any) -> Any:
    """The terms of the mean negative log-likelihood that no parameter changes."""
    if isinstance(value := family.saturated(xp.ones(1)), float):
        return value
    total, count = rows.sum(_saturated, family)
    return total / positive_or_one(count)


def _saturated(block: Block, family: AbstractFamily) -> tuple[Array, Array]:
    return (family.saturated(block.y) * block.weight).sum(), block.weight.sum()
