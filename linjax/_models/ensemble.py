"""What one-vs-rest and one-vs-one share: a stack of two-class members, fitted and scored."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._backend import WORKERS, Boxed, compiled, epsilon, float_dtype, in_threads
from .._core.model import (
    AbstractClassifier,
    AbstractClosedForm,
    AbstractProbabilisticClassifier,
    Options,
    replace,
)
from .._core.running import per_row
from .._core.solution import Solution, conclude, data_status, worst
from .._data.host import HostRows
from .._data.limits import require_room
from .._data.rows import AbstractRows, Block
from .._data.schema import NON_NEGATIVE, Classes, Schema
from .._data.stacks import each, item, stack, unstack
from .._numerics.guarded import positive_or_one
from .._numerics.moments import Scatter, class_sums
from .._numerics.regrouping import regrouped
from . import linear
from .logistic import LogisticRegression
from .priors import ABSENT

T = TypeVar("T")

# The most entries of the classes' scatters that members share.
_MAX_SHARED = 2**21

Margins = Float[Array, "rows members"]
Sides = Bool[Array, "2 classes"]
"""The classes on a member's negative side, and those on its positive side."""


class _Roster(NamedTuple):
    """Which members have work to do. The others repeat one that has, so that none meets 0/0."""

    active: Bool[Array, " members"]
    source: Int[Array, " members"]


class AbstractEnsemble(AbstractClassifier):
    """Two-class members, each of which separates some classes from some others.

    A member with no rows on one side is left as it was, and has no say.
    """

    members: eqx.AbstractVar[Any]
    absent: eqx.AbstractVar[Float[Array, " classes"]]

    _drops_rows: eqx.AbstractClassVar[bool]
    """Whether some classes are on neither side of a member."""

    @property
    @abc.abstractmethod
    def _sides(self) -> Bool[np.ndarray, "members 2 classes"]: ...

    @abc.abstractmethod
    def _combined(self, margins: Margins) -> Float[Array, "rows classes"]:
        """The classes' scores."""

    @abc.abstractmethod
    def _coupled(self, margins: Margins) -> Float[Array, "rows classes"]:
        """Log probabilities up to a constant for each row, if the margins are log odds."""

    @abc.abstractmethod
    def _undecided(self, margins: Margins) -> Bool[Array, " rows"]: ...

    @property
    def num_classes(self) -> int:
        """The number of classes."""
        return self.absent.shape[-1]

    @property
    def _schema(self) -> Schema:
        schema = self.members._schema
        soft = None if schema.labels.soft is None else NON_NEGATIVE
        return dataclasses.replace(schema, labels=Classes(self.num_classes, soft))

    @property
    def _keywords(self) -> Mapping[str, Any]:
        return self.members._keywords

    # Scores

    @property
    def _present(self) -> Bool[Array, " classes"]:
        return ~(self.absent > 0)

    def _margins(self, x: Float[Array, "rows features"]) -> Margins:
        """How far each member favours its positive side."""

        def margin(member: Boxed[Any]) -> Array:
            return jnp.diff(member.value._contrasts(x))[:, 0]

        return jax.vmap(margin, out_axes=1)(Boxed(self.members))

    def _scores(self, x: Float[Array, "rows features"]) -> Float[Array, "rows classes"]:
        return jnp.where(self._present, self._combined(self._margins(x)), ABSENT)

    def _contrasts(self, x: Float[Array, "rows features"]) -> Float[Array, "rows classes"]:
        scores = self._scores(x)
        if not hasattr(self.members, "predict_proba"):
            return scores
        # No class is likelier than the predicted one, even where rounding or a cycle would have it.
        coupled = jnp.where(self._present, self._coupled(self._margins(x)), ABSENT)
        best = scores == scores.max(1, keepdims=True)
        level = jnp.where(best, coupled, -jnp.inf).max(1, keepdims=True)
        return jnp.where(best, coupled - level, jnp.minimum(coupled - level, -4 * epsilon()))

    def _if_members_have(self, method: str) -> Callable[[ArrayLike], Array]:
        getattr(self.members, method)
        return functools.partial(getattr(AbstractProbabilisticClassifier, method), self)

    @property
    def predict_proba(self) -> Callable[[ArrayLike], Float[Array, "*batch classes"]]:
        """`predict_proba(X)`, each class's probability, if the members have it."""
        return self._if_members_have("predict_proba")

    @property
    def predict_log_proba(self) -> Callable[[ArrayLike], Float[Array, "*batch classes"]]:
        """`predict_log_proba(X)`, if the members have it."""
        return self._if_members_have("predict_log_proba")

    def undecided(self, X: Float[ArrayLike, "*batch features"]) -> Bool[Array, "*batch"]:
        """Where the members' verdicts name no single class, and `predict` goes by their margins."""
        return per_row(_undecided, self, X)

    # Each member's own problem

    def _rows_of(self, rows: AbstractRows, sides: Sides) -> AbstractRows:
        if not self._drops_rows or self.num_classes == 2:
            return rows.then(Partial(_relabel, sides))
        if isinstance(rows, HostRows) and rows.size is not None and not rows.soft:
            keep = np.isin(rows.data.y, np.flatnonzero(sides.any(0)), kind="sort")
            rows = rows.subset(keep) if keep.any() else rows
        return rows.then(Partial(_restrict, sides, self.members._schema))

    def _each(
        self, rows: AbstractRows, roster: _Roster, work: Callable[..., T], *stacked: Any
    ) -> T:
        """Stack `work(member, its rows, *its part of stacked)`."""

        def one(task: Any) -> T:
            member, sides, *parts = task
            return work(member, self._rows_of(rows, sides), *parts)

        tasks = (self.members, self._sides, *stacked)
        if isinstance(rows, HostRows):
            tasks, source = unstack(tasks), roster.source.tolist()
            # Many members with few rows each keep the threads busier than one's passes do.
            many = self._drops_rows and rows.size is not None and len(tasks) >= 4 * WORKERS
            working = sorted(set(source))
            done = (in_threads if many else map)(one, [tasks[index] for index in working])
            results = dict(zip(working, done, strict=True))
            return stack([results[index] for index in source])
        return each(rows, one, item(jax.device_put(Boxed(tasks)).value, roster.source))

    # The loss and the exact solution

    def _resolve(self, rows: AbstractRows, keywords: dict[str, Any]) -> dict[str, Any]:
        """Add `own`: the keywords that each member settles for itself, stacked."""

        def own(member: Any, rows: AbstractRows) -> dict[str, Any]:
            resolved = member._resolve(rows, keywords)
            return {k: v for k, v in resolved.items() if k not in keywords or v is not keywords[k]}

        roster = _with_rows(self._sides, linear.class_weights(rows, self.num_classes), self.absent)
        return keywords | {"own": self._each(rows, roster, own)}

    def _loss(self, rows: AbstractRows, *, own: Any, **keywords: Any) -> Float[Array, ""]:
        counts = linear.class_weights(rows, self.num_classes)
        roster = _with_rows(self._sides, counts, self.absent)
        losses = self._each(
            rows, roster, lambda member, rows, own: member._loss(rows, **keywords | own), own
        )
        return _total(losses, roster, counts)

    def _solve(
        self, rows: AbstractRows, options: Options, *, own: Any, **keywords: Any
    ) -> Solution[Self]:
        sums = class_sums(rows, self.num_classes, kind) if (kind := self._shared(rows)) else None
        counts = linear.class_weights(rows, self.num_classes) if sums is None else sums.counts
        roster = _with_both_sides(self._sides, counts)

        def solve(member: Any, rows: AbstractRows, own: dict[str, Any], sides: Sides) -> Solution:
            if sums is None:
                return member._solve(rows, options, **keywords | own)
            if isinstance(member, LogisticRegression):
                known = options._replace(sums=regrouped(sums, sides, pooled=True))
                return member._solve(rows, known, **keywords)
            settled = {name: (keywords | own)[name] for name in keywords}
            two = regrouped(sums, sides, pooled=member._scatter == "pooled")
            return member._from_sums(two, rows, **settled)

        solutions = self._each(rows, roster, solve, own, self._sides)
        return _concluded(Boxed((self, solutions)), roster, counts).value

    def _shared(self, rows: AbstractRows) -> Scatter | None:
        """The scatter for one pass over the classes, if it gives every member its moments."""
        logistic = isinstance(self.members, LogisticRegression)
        if (
            rows.soft
            or rows.is_wide
            or not (logistic or isinstance(self.members, AbstractClosedForm))
        ):
            return None
        needed = "pooled" if logistic else self.members._scatter
        if needed == "diagonal":
            return needed
        if needed == "pooled" and not self._drops_rows and rows.width**2 <= _MAX_SHARED:
            return needed
        return "per_class" if self.num_classes * rows.width**2 <= _MAX_SHARED else None

    def _finish(self, rows: AbstractRows, *, own: Any, **keywords: Any) -> Self:
        counts = linear.class_weights(rows, self.num_classes)
        roster = _with_both_sides(self._sides, counts)
        members = self._each(
            rows, roster, lambda member, rows, own: member._finish(rows, **keywords | own), own
        )
        return _with_members(Boxed((self, members)), roster, counts).value

    def _trainable(self) -> Any:
        return replace(jax.tree.map(lambda _: False, self), members=self.members._trainable())


def initial(binary_model: Any, count: int, num_classes: int) -> tuple[Any, Array]:
    """A stack of `count` copies of a two-class model, and no absent class."""
    if not isinstance(binary_model, AbstractClassifier) or not hasattr(binary_model, "num_classes"):
        raise TypeError(
            "binary_model must be a classifier, such as LogisticRegression(4, 2), not "
            f"{binary_model!r:.80}."
        )
    if binary_model.num_classes != 2:
        raise ValueError(
            f"binary_model must have two classes, but has {binary_model.num_classes}. Build it "
            "with num_classes=2."
        )
    size = sum(leaf.size for leaf in jax.tree.leaves(Boxed(binary_model)))
    require_room("The members' parameters", (count, size), "Fit one model to all the classes.")
    members = _repeated(Boxed(binary_model), count=count).value
    return members, jax.device_put(np.zeros(num_classes, float_dtype()))


@compiled
def _repeated(model: Boxed[Any], *, count: int) -> Boxed[Any]:
    return jax.tree.map(lambda leaf: jax.lax.broadcast(leaf, (count,)), model)


def _undecided(model: AbstractEnsemble, x: Array) -> Bool[Array, " rows"]:
    margins = model._margins(x)
    return model._undecided(margins) | jnp.isnan(margins).any(1)


def _relabel(sides: Sides, block: Block) -> Block:
    """Label the rows by their side. The features stay as they are, so that members share them."""
    if block.y.ndim == 2:
        return block._replace(y=block.y @ sides.T.astype(block.y.dtype))
    return block._replace(y=sides[1][block.y].astype(jnp.int32))


def _restrict(sides: Sides, schema: Schema, block: Block) -> Block:
    """Also delete the rows that are on neither side. A soft label counts by its share on them."""
    y = _relabel(sides, block).y
    if y.ndim == 1:
        return schema(block._replace(y=y, weight=block.weight * sides.any(0)[block.y]))
    share = y.sum(1) / positive_or_one(block.y.sum(1))
    y = y / positive_or_one(share)[:, None]
    return schema(block._replace(y=y, weight=block.weight * share))


def _roster(active: Bool[Array, " members"]) -> _Roster:
    return _Roster(active, jnp.where(active, jnp.arange(len(active)), active.argmax()))


@compiled
def _with_both_sides(sides: Any, counts: Array) -> _Roster:
    return _roster((sides & (counts != 0)).any(2).all(1))


@compiled
def _with_rows(sides: Any, counts: Array, absent: Array) -> _Roster:
    """A minibatch may lack a side, and its loss counts unless the fit lacked that side too."""
    known = (sides & ((counts != 0) | (absent == 0))).any(2).all(1)
    return _roster(known & (sides & (counts != 0)).any((1, 2)))


@compiled
def _total(losses: Array, roster: _Roster, counts: Array) -> Float[Array, ""]:
    return (losses * roster.active).sum() * jnp.where(counts.sum() > 0, 1, jnp.nan)


@compiled
def _with_members(models: Boxed[Any], roster: _Roster, counts: Array) -> Boxed[Any]:
    ensemble, members = models.value
    chosen = jax.vmap(lambda active, *both: jax.tree.map(Partial(jnp.where, active), *both))(
        roster.active, Boxed(members), Boxed(ensemble.members)
    )
    return Boxed(replace(ensemble, members=chosen.value, absent=(counts == 0).astype(counts.dtype)))


@compiled
def _concluded(results: Boxed[Any], roster: _Roster, counts: Array) -> Boxed[Any]:
    ensemble, solutions = results.value
    model = _with_members(Boxed((ensemble, solutions.model)), roster, counts).value
    status = data_status(counts, True, otherwise=worst(solutions.status))
    loss = _total(solutions.loss, roster, counts)
    return Boxed(conclude(model, loss, status, solutions.steps.max()))
