"""What one-vs-rest and one-vs-one share: a stack of two-class members, fitted and scored."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._backend import WORKERS, Boxed, dispatched, epsilon, known, xp
from .._core.model import (
    AbstractClassifier,
    AbstractClosedForm,
    AbstractLinearClassifier,
    AbstractProbabilisticClassifier,
    Options,
    replace,
)
from .._core.running import per_row
from .._core.solution import Solution, conclude, data_status, worst
from .._data.design import Design, project
from .._data.limits import require_room
from .._data.rows import AbstractRows, Block
from .._data.schema import NON_NEGATIVE, Classes, Schema
from .._data.stacks import each, mapped, runs
from .._numerics.moments import Scatter, Sums, class_sums
from . import linear
from .priors import ABSENT

T = TypeVar("T")

# The most entries of the classes' scatters that members share.
_MAX_SHARED = 2**23

Margins = Float[Array, "members rows"]
Scores = Float[Array, "classes rows"]
Sides = Bool[Array, "2 classes"]
"""The classes on a member's negative side, and those on its positive side."""


class AbstractEnsemble(AbstractClassifier):
    """Two-class members, each of which separates some classes from some others.

    A member with no rows on one side is not fitted, and has no say.
    """

    members: eqx.AbstractVar[Any]
    absent: eqx.AbstractVar[Float[Array, " classes"]]

    _drops_rows: eqx.AbstractClassVar[bool]
    """Whether some classes are on neither side of a member."""

    @property
    @abc.abstractmethod
    def _sides(self) -> Bool[np.ndarray, "members 2 classes"]: ...

    @abc.abstractmethod
    def _splitter(self, rows: AbstractRows) -> Callable[[Sides], AbstractRows]:
        """A function that gives a member's rows, labelled by their side."""

    @abc.abstractmethod
    def _side_sums(self, sums: Sums, sides: Sides) -> Sums:
        """The moments of a member's two sides, from those of the classes."""

    @abc.abstractmethod
    def _combined(self, margins: Margins) -> Scores:
        """The classes' scores."""

    @abc.abstractmethod
    def _coupled(self, margins: Margins) -> Scores:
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
        return {name: value for name, value in self.members._keywords.items() if name != "offset"}

    # Scores

    @property
    def _present(self) -> Bool[Array, "classes 1"]:
        return ~(self.absent[:, None] > 0)

    def _predictor(self) -> "_Predictor":
        members = self.members
        if not isinstance(members, AbstractLinearClassifier):
            return _Predictor(self)
        if has_weight_leaves(members):
            return _Predictor(self, members.weight[:, 0], members.bias)
        return _Predictor(self, *mapped(lambda member: (member.weight[0], member.bias), members))

    def _scores(self, x: Design) -> Float[Array, "rows classes"]:
        return self._predictor()._scores(x)

    def _contrasts(self, x: Design) -> Float[Array, "rows classes"]:
        return self._predictor()._contrasts(x)

    def _class_scores(self, margins: Margins) -> Scores:
        return xp.where(self._present, self._combined(margins), ABSENT)

    def _log_odds(self, margins: Margins) -> Scores:
        """No class is likelier than the predicted one, even where rounding or a cycle has it so."""
        scores = self._class_scores(margins)
        coupled = xp.where(self._present, self._coupled(margins), ABSENT)
        best = scores == scores.max(0)
        coupled = coupled - xp.where(best, coupled, -xp.inf).max(0)
        return xp.where(best, coupled, xp.minimum(coupled, -4 * epsilon()))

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
        return per_row(_Predictor.undecided, self, X)

    # Each member's own problem

    def _each(self, rows: AbstractRows, active: Array, work: Callable[..., T], *stacked: Any) -> T:
        """Stack `work(member, its rows, *its part of stacked)` for the `active` members."""
        rows_of = self._splitter(rows)

        def one(task: Any) -> T:
            member, sides, *parts = task
            return work(member, rows_of(sides), *parts)

        threads = self._drops_rows and self.num_classes >= 2 * WORKERS  # Their rows are one copy.
        tasks = (self.members, self._sides, *stacked)
        return each(rows, one, tasks, threads=threads, needed=active)

    def _with_both_sides(self, present: Bool[Array, " classes"]) -> Bool[Array, " members"]:
        return xp.any(self._sides & present, 2).all(1)

    def _in_loss(self, counts: Float[Array, " classes"]) -> Bool[Array, " members"]:
        """A minibatch may lack a side, and its loss counts unless the fit lacked that side too."""
        return self._with_both_sides((counts != 0) | (self.absent == 0))

    def _with_members(self, members: Any, counts: Float[Array, " classes"]) -> Self:
        """The fitted scheme. A member that lacks a side stays as it was, if it has that shape."""
        members = where_active(self._with_both_sides(counts != 0), members, self.members)
        # XLA would drop the NaN of a failed fit from a product with converted flags.
        return replace(self, members=members, absent=xp.where(counts == 0, 1, 0 * counts))

    # The loss and the exact solution

    def _resolve(self, rows: AbstractRows, keywords: dict[str, Any]) -> dict[str, Any]:
        """Add `own`: the keywords that each member settles for itself, stacked."""
        own = functools.partial(own_keywords, keywords)
        counts = linear.class_weights(rows, self.num_classes)
        return keywords | {"own": self._each(rows, self._in_loss(counts), own)}

    def _loss(self, rows: AbstractRows, *, own: Any, **keywords: Any) -> Float[Array, ""]:
        counts = linear.class_weights(rows, self.num_classes)
        active = self._in_loss(counts)
        losses = self._each(
            rows, active, lambda member, rows, own: member._loss(rows, **keywords | own), own
        )
        return losses @ active + 0 * counts.sum()  # A bad label spoils it, whoever has the row.

    def _solve(
        self, rows: AbstractRows, options: Options, *, own: Any, **keywords: Any
    ) -> Solution[Self]:
        sums = (
            class_sums(rows, self.num_classes, kind)
            if (kind := self._shared(rows, keywords))
            else None
        )
        counts = linear.class_weights(rows, self.num_classes) if sums is None else sums.counts
        active = self._with_both_sides(counts != 0)

        def solve(member: Any, rows: AbstractRows, own: dict[str, Any], sides: Sides) -> Solution:
            if sums is None:
                return member._solve(rows, options, **keywords | own)
            settled = {name: own.get(name, value) for name, value in keywords.items()}
            return member._from_sums(self._side_sums(sums, sides), rows, **settled)

        fits = self._each(rows, active, solve, own, self._sides)
        return conclude(
            self._with_members(fits.model, counts),
            fits.loss @ active,
            data_status(counts, True, otherwise=worst(fits.status)),
            fits.steps.max(),
            None if fits._columns is None else fits._columns.any(0),
        )

    def _shared(self, rows: AbstractRows, keywords: dict[str, Any]) -> Scatter | None:
        """The scatter for one pass over the classes, if it gives every member its moments."""
        closed = isinstance(self.members, AbstractClosedForm)
        if not (closed and self.members._uses_sums(rows, keywords)) or rows.soft or rows.sparse:
            return None
        needed = self.members._scatter
        if needed == "diagonal":
            return needed
        kind = "per_class" if self._drops_rows else needed
        entries = rows.width**2 * (self.num_classes if kind == "per_class" else 1)
        return kind if entries <= _MAX_SHARED and not rows.is_wide else None

    def _finish(self, rows: AbstractRows, *, own: Any, **keywords: Any) -> Self:
        counts = linear.class_weights(rows, self.num_classes)
        active = self._with_both_sides(counts != 0)
        members = self._each(
            rows, active, lambda member, rows, own: member._finish(rows, **keywords | own), own
        )
        return self._with_members(members, counts)

    def _trainable(self) -> Any:
        return replace(jax.tree.map(lambda _: False, self), members=self.members._trainable())


class _Predictor(NamedTuple):
    """A scheme, with its members' hyperplanes if they have them: one product then scores all."""

    scheme: AbstractEnsemble
    weight: Float[Array, "members features"] | None = None
    bias: Float[Array, "members 1"] | None = None

    @property
    def _schema(self) -> Schema:
        return self.scheme._schema

    def _margins(self, x: Design) -> Margins:
        """How far each member favours its positive side."""
        if self.weight is not None and self.bias is not None:
            return project(self.weight, x) + self.bias
        return mapped(lambda member: xp.diff(member._contrasts(x))[:, 0], self.scheme.members)

    def _by(self, rule: Callable[[Margins], Array], x: Design) -> Array:
        width = self.scheme.num_classes ** (2 if self.scheme._drops_rows else 1)
        return xp.concatenate([rule(self._margins(run.x)) for run in runs(Block(x), width)], -1).T

    def _scores(self, x: Design) -> Float[Array, "rows classes"]:
        return self._by(self.scheme._class_scores, x)

    def _contrasts(self, x: Design) -> Float[Array, "rows classes"]:
        if hasattr(self.scheme.members, "predict_proba"):
            return self._by(self.scheme._log_odds, x)
        return self._scores(x)

    def undecided(self, x: Design) -> Bool[Array, " rows"]:
        return self._by(lambda f: self.scheme._undecided(f) | xp.isnan(f).any(0), x)


def own_keywords(keywords: dict[str, Any], member: Any, rows: AbstractRows) -> dict[str, Any]:
    """The keywords that a member settles for itself from its rows."""
    resolved = member._resolve(rows, keywords)
    return {k: v for k, v in resolved.items() if k not in keywords or v is not keywords[k]}


def where_active(active: Bool[Array, " members"], fitted: Any, before: Any) -> Any:
    """The `fitted` members, with those that are not `active` as `before`, if the shapes allow."""
    new, old = Boxed(fitted), Boxed(before)
    if known(active.all()) or _shapes(new) != _shapes(old):
        return fitted
    return jax.tree.map(lambda a, b: xp.where(active, a.T, b.T).T, new, old).value


def has_weight_leaves(model: Any) -> bool:
    """Whether a model is linear and holds its `weight` and `bias` as they are."""
    return isinstance(model, AbstractLinearClassifier) and "weight" in vars(model)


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
    return _repeated(binary_model, count, num_classes)


@dispatched
def _repeated(model: Any, count: int, num_classes: int) -> tuple[Any, Array]:
    members = jax.tree.map(lambda leaf: xp.repeat(leaf[None], count, 0), Boxed(model))
    return members.value, xp.zeros(num_classes)


def _shapes(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [leaf.shape for leaf in leaves]
