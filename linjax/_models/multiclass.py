"""Many classes from two-class models: one against the rest, and one against one."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.model import AbstractClassifier, require_count
from . import ensemble
from .ensemble import AbstractEnsemble, Margins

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

    def _combined(self, margins: Margins) -> Float[Array, "rows classes"]:
        return jnp.pad(margins, ((0, 0), (0, int(self.reference_class))))

    def _coupled(self, margins: Margins) -> Float[Array, "rows classes"]:
        return self._combined(margins) if self.reference_class else jax.nn.log_sigmoid(margins)

    def _undecided(self, margins: Margins) -> Bool[Array, " rows"]:
        claims = ((self._combined(margins) > 0) & self._present).sum(1)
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

    def _duels(self, margins: Margins) -> Float[Array, "rows classes classes"]:
        """The margin of each class over each other; 0 over itself and over an absent class."""
        member = np.zeros((self.num_classes,) * 2, np.int32)
        member[np.triu_indices(self.num_classes, 1)] = np.arange(margins.shape[1])
        sign = np.tri(self.num_classes, dtype=margins.dtype)
        return margins[:, member + member.T] * ((sign - sign.T) * self._present)

    def _votes(self, margins: Margins) -> Float[Array, "rows classes"]:
        duels, larger = self._duels(margins), np.tri(self.num_classes, k=-1, dtype=bool)
        wins = jnp.where(larger, duels >= 0, duels > 0) & self._present
        return jnp.where(self._present, wins.sum(2, dtype=margins.dtype), -1)

    def _combined(self, margins: Margins) -> Float[Array, "rows classes"]:
        total = self._duels(margins).sum(2)
        return self._votes(margins) + total / (3 * jnp.abs(total) + 3)

    def _coupled(self, margins: Margins) -> Float[Array, "rows classes"]:
        return self._duels(margins).min(2)

    def _undecided(self, margins: Margins) -> Bool[Array, " rows"]:
        votes = self._votes(margins)
        return (votes == votes.max(1, keepdims=True)).sum(1) > 1
