"""Many classes from two-class models: one against the rest, and one against one."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from .._backend import xp
from .._core.model import AbstractClassifier, Options, replace, require_count
from .._core.solution import Solution, conclude
from .._data.rows import AbstractRows, Block
from .._data.schema import Schema
from .._data.stacks import item, pair_picker
from .._numerics.guarded import log_sigmoid, positive_or_one
from .._numerics.moments import Sums
from .._numerics.regrouping import regrouped
from . import ensemble
from .convex import AbstractConvexModel
from .ensemble import AbstractEnsemble, Margins, Scores, Sides
from .linear import class_weights, indicators
from .multilabel import Multilabel

# The pairs of 316 classes. Every row is scored by every member.
_MAX_PAIRS = 50_000


class OneVsRest(AbstractEnsemble):
    """A two-class member for each class, which separates it from all the others.

    The scores are the members' margins `f_k(x)`. The loss is the sum of the members' losses, with
    their keywords. A row is `undecided` unless just one margin is positive. If the members have
    probabilities, the classes' are proportional to `sigmoid(f_k)`.

    Args:
        binary_model: A classifier with two classes, which each member starts as.
        num_classes: The number of classes.
        reference_class: Give the last class no member and the score 0, so that it takes the rows
            that no other class claims. A row is then `undecided` if several margins are positive,
            and the probabilities are the softmax of the scores.

    Attributes:
        members: The members, as one model whose arrays have a leading axis.
        absent: 1 for a class that had no rows in the fit, and is never predicted; else 0.

    Example:
        ```python
        model = lj.solve(lj.OneVsRest(lj.LogisticRegression(4, 2), 3), X, y, l2=1e-3).model
        doubtful = X[model.undecided(X)]
        ```
    """

    members: Any
    absent: Float[Array, " classes"]
    reference_class: bool = eqx.field(static=True)

    _drops_rows: ClassVar[bool] = False

    def __init__(
        self, binary_model: AbstractClassifier, num_classes: int, *, reference_class: bool = False
    ) -> None:
        classes = require_count("num_classes", num_classes, 2)
        self.reference_class = bool(reference_class)
        count = classes - self.reference_class
        self.members, self.absent = ensemble.initial(binary_model, count, classes)

    @property
    def _sides(self) -> Bool[np.ndarray, "members 2 classes"]:
        own = np.eye(self.num_classes - self.reference_class, self.num_classes, dtype=bool)
        return np.stack([~own, own], 1)

    def _splitter(self, rows: AbstractRows) -> Callable[[Sides], AbstractRows]:
        return lambda sides: rows.then(Partial(_relabel, sides))

    def _side_sums(self, sums: Sums, sides: Sides) -> Sums:
        return regrouped(sums, sides, pooled=self.members._scatter == "pooled")

    def _solve(self, rows: AbstractRows, options: Options, /, **keywords: Any) -> Solution[Self]:
        """Convex members share each pass, as the labels of a `Multilabel` do."""
        if rows.soft or not isinstance(self.members, AbstractConvexModel):
            return super()._solve(rows, options, **keywords)
        count, counts = len(self._sides), class_weights(rows, self.num_classes)
        first: Any = item(self.members, 0)
        labels = replace(Multilabel(first, count), members=self.members)
        one_hot = rows.then(lambda block: block._replace(y=indicators(block, count).T), soft=True)
        fit = labels._solve(one_hot, options, **keywords)
        model = self._with_members(fit.model.members, counts)
        return conclude(model, fit.loss, fit.status, fit.steps, fit._columns)

    def _combined(self, margins: Margins) -> Scores:
        return xp.pad(margins, ((0, 1), (0, 0))) if self.reference_class else margins

    def _coupled(self, margins: Margins) -> Scores:
        return self._combined(margins) if self.reference_class else log_sigmoid(margins)

    def _undecided(self, margins: Margins) -> Bool[Array, " rows"]:
        claims = ((self._combined(margins) > 0) & self._present).sum(0)
        return (claims > 1) | ((claims == 0) & ~(self.reference_class & self._present[-1]))


class OneVsOne(AbstractEnsemble):
    """A two-class member for each pair of classes, fitted to the rows of those two, and a vote.

    The members are in the order (0, 1), (0, 2), ..., (1, 2), ..., with the larger label as the
    positive class. The loss is the sum of their losses, with their keywords.

    A class's score is its votes plus `s / (3 |s| + 3)`, where `s` is the sum of its margins. That
    matters only where the vote is tied, and such a row is `undecided`. If the members have
    probabilities, a class's is proportional to its odds against its strongest rival, or to 1 if it
    beats them all. That is exact whenever the members' odds agree with one distribution.

    Args:
        binary_model: A classifier with two classes, which each member starts as.
        num_classes: The number of classes, at most 316.

    Attributes:
        members: The members, as one model whose arrays have a leading axis.
        absent: 1 for a class that had no rows in the fit, and is never predicted; else 0.

    Example:
        ```python
        model = lj.solve(lj.OneVsOne(lj.FisherDiscriminant(4, 2), 3), X, y).model
        labels = model.predict(X)
        ```
    """

    members: Any
    absent: Float[Array, " classes"]

    _drops_rows: ClassVar[bool] = True

    def __init__(self, binary_model: AbstractClassifier, num_classes: int) -> None:
        classes = require_count("num_classes", num_classes, 2)
        count = classes * (classes - 1) // 2
        if count > _MAX_PAIRS:
            raise ValueError(
                f"{classes:,} classes would have {count:,} members, past the limit of "
                f"{_MAX_PAIRS:,}. Use OneVsRest, or fit one model to all the classes."
            )
        self.members, self.absent = ensemble.initial(binary_model, count, classes)

    @property
    def _sides(self) -> Bool[np.ndarray, "members 2 classes"]:
        pairs = np.transpose(np.triu_indices(self.num_classes, 1))
        return pairs[:, :, None] == np.arange(self.num_classes)

    def _splitter(self, rows: AbstractRows) -> Callable[[Sides], AbstractRows]:
        # The members must stack, and the shapes of a wide LDA follow its number of rows.
        same_size = not ensemble.has_weight_leaves(self.members)
        pick, schema = (
            pair_picker(rows, self.num_classes, same_size=same_size),
            self.members._schema,
        )
        return lambda sides: pick(sides.argmax(1)).then(Partial(_restrict, sides, schema))

    def _side_sums(self, sums: Sums, sides: Sides) -> Sums:
        pair = sides.argmax(1)
        scatter = sums.scatter[pair]
        scatter = scatter.sum(0, keepdims=True) if self.members._scatter == "pooled" else scatter
        return Sums(sums.counts[pair], sums.anchor[pair], sums.residual[pair], sums.unit, scatter)

    def _duels(self, margins: Margins) -> Float[Array, "classes classes rows"]:
        """The margin of each class over each other; 0 over itself and over an absent class."""
        member = np.zeros((self.num_classes,) * 2, np.int32)
        member[np.triu_indices(self.num_classes, 1)] = np.arange(len(margins))
        sign = np.tri(self.num_classes, dtype=margins.dtype)
        return margins[member + member.T] * ((sign - sign.T)[..., None] * self._present)

    def _votes(self, duels: Float[Array, "classes classes rows"]) -> Scores:
        """A margin of 0 is a win for the larger label."""
        larger = np.tri(self.num_classes, k=-1, dtype=bool)[..., None] & self._present
        wins = ((duels > 0) | (duels == 0) & larger).sum(1, dtype=duels.dtype)
        return xp.where(self._present, wins, -1)

    def _combined(self, margins: Margins) -> Scores:
        duels = self._duels(margins)
        total = duels.sum(1)
        return self._votes(duels) + total / (3 * xp.abs(total) + 3)

    def _coupled(self, margins: Margins) -> Scores:
        return self._duels(margins).min(1)

    def _undecided(self, margins: Margins) -> Bool[Array, " rows"]:
        votes = self._votes(self._duels(margins))
        return (votes == votes.max(0)).sum(0) > 1


def _relabel(sides: Sides, block: Block) -> Block:
    """Label the rows by their side. The features stay as they are, so that members share them."""
    if block.y.ndim == 2:
        return block._replace(y=block.y @ sides.T.astype(block.y.dtype))
    return block._replace(y=sides[1][block.y].astype(block.y.dtype))


def _restrict(sides: Sides, schema: Schema, block: Block) -> Block:
    """Also delete the rows that are on neither side. A soft label counts by its share on them."""
    y = _relabel(sides, block).y
    if y.ndim == 1:
        return schema(block._replace(y=y, weight=block.weight * sides.any(0)[block.y]))
    share = y.sum(1) / positive_or_one(block.y.sum(1))
    y = y / positive_or_one(share)[:, None]
    return schema(block._replace(y=y, weight=block.weight * share))
