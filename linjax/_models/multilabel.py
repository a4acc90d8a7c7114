"""Several independent labels for each row, with a two-class model for each label."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from .._backend import special, xp
from .._convex.family import AbstractFamily, Derivatives, Scores, Start
from .._convex.minimise import Task
from .._core.model import (
    AbstractClassifier,
    AbstractModel,
    Options,
    checked_labels,
    replace,
    require_count,
)
from .._core.running import per_row
from .._core.solution import Solution, conclude, data_status, worst
from .._data.design import Design, project
from .._data.rows import AbstractRows, Block
from .._data.schema import LabelMatrix, Schema
from .._data.stacks import each, item, mapped
from .._numerics.guarded import log_sigmoid
from . import ensemble, linear
from .convex import AbstractConvexModel
from .families import ABSENT

T = TypeVar("T")


class Multilabel(AbstractModel):
    """A two-class member for each column of `y`, which is an `(n, num_labels)` matrix of 0 and 1.

    The scores are the members' margins, and the loss is the sum of their losses, with their
    keywords. Members that are `LogisticRegression` or `LinearClassifier` share each pass.

    Args:
        binary_model: A classifier with two classes, which each member starts as.
        num_labels: The number of labels.

    Attributes:
        members: The members, as one model whose arrays have a leading axis.
        constant: -1 for a label that no row of the fit had, and 1 for one that all had; else 0.
            Such a label is always predicted so, and its member has no say and no loss.

    Example:
        ```python
        labels = np.stack([y == 0, y > 0, X[:, 1] > 3], 1)
        model = lj.solve(lj.Multilabel(lj.LogisticRegression(4, 2), 3), X, labels, l2=1e-3).model
        probabilities = model.predict_proba(X)
        ```
    """

    members: Any
    constant: Float[Array, " labels"]

    def __init__(self, binary_model: AbstractClassifier, num_labels: int) -> None:
        count = require_count("num_labels", num_labels, 1)
        self.members, self.constant = ensemble.initial(binary_model, count, count)

    @property
    def num_labels(self) -> int:
        """The number of labels."""
        return self.constant.shape[-1]

    @property
    def _schema(self) -> Schema:
        return dataclasses.replace(self.members._schema, labels=LabelMatrix(self.num_labels))

    @property
    def _keywords(self) -> Mapping[str, Any]:
        return {name: value for name, value in self.members._keywords.items() if name != "offset"}

    # Scores

    def _scores(self, x: Design) -> Float[Array, "rows labels"]:
        if ensemble.has_weight_leaves(self.members):
            margins = project(self.members.weight[:, 0], x) + self.members.bias
        else:
            margins = mapped(lambda member: xp.diff(member._contrasts(x))[:, 0], self.members)
        return xp.where(self.constant[:, None] == 0, margins, -ABSENT * self.constant[:, None]).T

    def __call__(
        self, x: Float[ArrayLike, "*batch features"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch labels"]:
        """How far each member favours its label. `key` is unused."""
        return per_row(Multilabel._scores, self, x)

    def predict(self, X: Float[ArrayLike, "*batch features"]) -> Int[Array, "*batch labels"]:
        """1 where a score is at least 0, else 0. On NaN it raises, or gives -1 when traced."""
        return checked_labels(self, X, per_row(_predict, self, X), axes=(-1,))

    @property
    def predict_proba(self) -> Callable[[ArrayLike], Float[Array, "*batch labels"]]:
        """`predict_proba(X)`, each label's probability, if the members have it."""
        return self._if_members_have("predict_proba", _probabilities)

    @property
    def predict_log_proba(self) -> Callable[[ArrayLike], Float[Array, "*batch labels"]]:
        """`predict_log_proba(X)`, if the members have it."""
        return self._if_members_have("predict_log_proba", _log_probabilities)

    def _if_members_have(self, name: str, method: Callable[..., Array]) -> Any:
        getattr(self.members, name)
        return functools.partial(per_row, method, self)

    # The loss and the exact solution

    @property
    def _shares_passes(self) -> bool:
        return isinstance(self.members, AbstractConvexModel)

    def _family(self, rows: AbstractRows, active: Array, keywords: Any) -> AbstractFamily:
        return _EachLabel(item(self.members, 0)._family_for(_of_label(rows, 0), keywords), active)

    def _each(self, rows: AbstractRows, active: Array, work: Callable[..., T], *stacked: Any) -> T:
        """Stack `work(member, its rows, *its part of stacked)` for the `active` members."""
        tasks = (self.members, np.arange(self.num_labels), *stacked)
        return each(rows, lambda t: work(t[0], _of_label(rows, t[1]), *t[2:]), tasks, needed=active)

    def _with_loss(self, rows: AbstractRows) -> Bool[Array, " labels"]:
        """A label may be constant in a minibatch, and counts unless it was in the fit too."""
        return (self.constant == 0) | (_constants(rows.sum(_counts)) == 0)

    def _resolve(self, rows: AbstractRows, keywords: dict[str, Any]) -> dict[str, Any]:
        """Add `own`: the keywords that each member settles for itself, stacked."""
        if self._shares_passes:
            return keywords | {"own": None}
        own = functools.partial(ensemble.own_keywords, keywords)
        return keywords | {"own": self._each(rows, self._with_loss(rows), own)}

    def _loss(self, rows: AbstractRows, /, *, own: Any, **keywords: Any) -> Float[Array, ""]:
        active = self._with_loss(rows)
        if not self._shares_passes:
            losses = self._each(rows, active, lambda m, r, o: m._loss(r, **keywords | o), own)
            return losses @ active
        point = mapped(lambda member: member._point[0], self.members) * active[:, None]
        family, l2, l1 = self._family(rows, active, keywords), keywords["l2"], keywords["l1"]
        return linear.mean_loss(rows, family, point[:, :-1], point[:, -1], l2, l1)

    def _solve(
        self, rows: AbstractRows, options: Options, /, *, own: Any, **keywords: Any
    ) -> Solution[Self]:
        counts = rows.sum(_counts)
        model = replace(self, constant=_constants(counts))
        active = model.constant == 0
        sides = counts[:, active.argmax()]  # Both have rows, unless every label is constant.
        if self._shares_passes:
            start = mapped(lambda member: member._start[0], self.members) * active[:, None]
            family, l2, l1 = self._family(rows, active, keywords), keywords["l2"], keywords["l1"]
            return linear.solve_convex(
                rows,
                options,
                Task(family, start, l2, l1, use_bias=self.members.use_bias),
                lambda point: replace(model, members=self.members._at(point[:, None])),
                lambda fitted: fitted._loss(rows, own=own, **keywords),
                counts=sides,
            )
        fits = self._each(rows, active, lambda m, r, o: m._solve(r, options, **keywords | o), own)
        return conclude(
            replace(model, members=ensemble.where_active(active, fits.model, self.members)),
            fits.loss @ active,
            data_status(sides, True, otherwise=worst(fits.status)),
            fits.steps.max(),
            None if fits._columns is None else fits._columns.any(0),
        )

    def _finish(self, rows: AbstractRows, /, *, own: Any, **keywords: Any) -> Self:
        model = replace(self, constant=_constants(rows.sum(_counts)))
        if self._shares_passes:
            return model
        active = model.constant == 0
        members = self._each(rows, active, lambda m, r, o: m._finish(r, **keywords | o), own)
        return replace(model, members=ensemble.where_active(active, members, self.members))

    def _trainable(self) -> Any:
        return replace(jax.tree.map(lambda _: False, self), members=self.members._trainable())


def _predict(model: Multilabel, x: Design) -> Int[Array, "rows labels"]:
    scores = model._scores(x)
    return xp.where(xp.isnan(scores), -1, scores >= 0).astype(xp.int32)


def _probabilities(model: Multilabel, x: Design) -> Float[Array, "rows labels"]:
    return special.expit(model._scores(x))


def _log_probabilities(model: Multilabel, x: Design) -> Float[Array, "rows labels"]:
    return log_sigmoid(model._scores(x))


def _counts(block: Block) -> Float[Array, "2 labels"]:
    """The weight of the rows that lack each label, and of those that have it."""
    return xp.stack([block.weight @ (1 - block.y), block.weight @ block.y])


def _constants(counts: Float[Array, "2 labels"]) -> Float[Array, " labels"]:
    return (counts[0] == 0).astype(counts.dtype) - (counts[1] == 0)


def _of_label(rows: AbstractRows, label: Any) -> AbstractRows:
    return rows.then(Partial(_one_label, label), soft=False)


def _one_label(label: Any, block: Block) -> Block:
    return block._replace(y=(block.y[:, label] == 1).astype(xp.int32))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _EachLabel(AbstractFamily):
    """The sum over the `active` labels of a two-class family, which sees them as more rows."""

    member: AbstractFamily
    active: Bool[Array, " labels"]

    @property
    def saturation(self) -> float:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.member.saturation

    @property
    def convex(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.member.convex

    @property
    def may_be_flat(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.member.may_be_flat

    def damped(self, damping: Array) -> AbstractFamily:
        return _EachLabel(self.member.damped(damping), self.active)

    def _flat(self, block: Block) -> Block:
        weight = (block.weight * self.active[:, None]).ravel()
        return Block(block.x, (block.y.T == 1).astype(xp.int32).ravel(), weight)

    def derivatives(self, scores: Scores, block: Block) -> Derivatives:
        loss, slope, curvature = self.member.derivatives(scores.reshape(1, -1), self._flat(block))
        curvature = self.member.diagonal(curvature)
        active = self.active.astype(scores.dtype)
        loss, slope, curvature = (a.reshape(scores.shape) for a in (loss, slope, curvature))
        return Derivatives(active @ loss, slope * active[:, None], curvature)

    def targets(self, block: Block) -> Float[Array, "labels rows"]:
        return block.y.T

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        def of_label(moments: Any) -> Any:
            share, spread, products = moments
            both = None if products is None else xp.stack([-products, products])
            start = self.member.start(xp.stack([1 - share, share]), xp.stack([spread] * 2), both)
            guess = None if start.guess is None else start.guess[0]
            return start.bias[0], start.loss, guess, xp.sum(start.curvature)

        shares = xp.where(self.active, mean, 0.5)
        bias, loss, guess, curvature = mapped(of_label, (shares, variance, covariance))
        loss = None if loss is None else loss @ self.active
        return Start(xp.ones(1), bias, loss, guess, self.active, curvature)
