"""Quantification II: Fisher's discriminant on categories."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._backend import as_result, dispatched, epsilon, linalg, stop_gradient, xp
from .._core.model import AbstractProbabilisticClassifier, Options, replace, require_count
from .._core.running import per_row, report, run
from .._core.solution import Solution, conclude
from .._data.limits import require_room
from .._data.rows import AbstractRows, Block
from .._data.schema import Classes, Codes, Schema
from .._numerics import categories
from .._numerics.cholesky import diagonal_matrix, inverse_factor
from .._numerics.guarded import root
from .._numerics.moments import class_sums
from .._numerics.profiles import ROUNDINGS, inverse_root, principal, standardised
from .bases import read_levels
from .correspondence import generic
from .fisher import FisherDiscriminant
from .priors import nearness

MAX_PATTERNS = 1_000_000


class QuantificationII(AbstractProbabilisticClassifier):
    """Scores for categories, whose sums best separate the classes.

    `X` holds a category code for each item. A row's coordinates are the sum of its categories'
    scores, and the loss is Fisher's, `-tr(A^-1 B)`, for their covariances `A` within and `B`
    between the classes. A row goes to the nearest class centroid, allowing for priors.

    Args:
        levels: The number of categories of each item.
        num_classes: The number of classes.
        interactions: Score each whole response pattern instead, of which there may be a million.
        key: For a random starting point; without it the start is a fixed one.

    Attributes:
        category_scores: A row for each category, item by item, with mean 0 in each item; or a row
            for each pattern, in the order of `np.ravel_multi_index`. 0 for one that had no rows.
        category_shares: The share of the rows in each.
        eigenvalues: Each axis's ratio of between-class to within-class variance.
        centroids: The class means, transformed.

    Example:
        ```python
        codes = (X > np.median(X, axis=0)).astype(int)
        model = lj.solve(lj.QuantificationII((2, 2, 2, 2), 3), codes, y).model
        importance = model.item_ranges[:, 0]
        ```
    """

    category_scores: Float[Array, "categories components"]
    category_shares: Float[Array, " categories"]
    eigenvalues: Float[Array, " components"]
    centroids: Float[Array, "classes components"]
    log_priors: Float[Array, " classes"]
    levels: tuple[int, ...] = eqx.field(static=True)
    num_classes: int = eqx.field(static=True)
    interactions: bool = eqx.field(static=True)

    _keywords: ClassVar[Mapping[str, Any]] = {}

    def __init__(
        self,
        levels: Sequence[int],
        num_classes: int,
        *,
        interactions: bool = False,
        key: PRNGKeyArray | None = None,
    ) -> None:
        self.levels, self.interactions = read_levels(levels), bool(interactions)
        self.num_classes = classes = require_count("num_classes", num_classes, 2)
        size = sum(self._scored)
        if interactions and size > MAX_PATTERNS:
            shown = f"{size:,}" if size < 10**30 else f"about 10^{math.log10(size):.0f}"
            raise ValueError(
                f"The items have {shown} response patterns, past the limit of {MAX_PATTERNS:,}. "
                "Use interactions=False, with each group of items that interact coded as one."
            )
        require_room("The table of categories by classes", (size, classes), "Merge rare ones.")
        count = min(classes - 1, size - len(self._scored))
        if not count:
            raise ValueError(f"levels is {self.levels}, but some item needs two categories.")
        self.category_scores, self.category_shares = as_result(
            [generic((size, count), key), np.zeros(size)]
        )
        self.eigenvalues, self.centroids, self.log_priors = as_result(
            [np.zeros(count), np.zeros((classes, count)), np.full(classes, -np.log(classes))]
        )

    @property
    def _schema(self) -> Schema:
        return Schema(len(self.levels), Classes(self.num_classes), Codes(self.levels))

    @property
    def _scored(self) -> tuple[int, ...]:
        """The levels of the items that get scores: with interactions, the pattern is the one."""
        return (math.prod(self.levels),) if self.interactions else self.levels

    def _recoded(self, block: Block) -> Block:
        if self.interactions:
            return block._replace(x=categories.patterns(block.x, self.levels))
        return block

    # Scores

    def _along(self, block: Block) -> Block:
        x = self._recoded(block).x
        return block._replace(x=categories.summed(self.category_scores, x, self._scored))

    def _transform(self, x: Float[Array, "rows items"]) -> Float[Array, "rows components"]:
        return self._along(Block(x)).x

    def transform(self, X: Float[ArrayLike, "*batch items"]) -> Float[Array, "*batch components"]:
        """Coordinates on the axes: centred, with unit covariance within the classes."""
        return per_row(QuantificationII._transform, self, X)

    def _scores(self, x: Float[Array, "rows items"]) -> Float[Array, "rows classes"]:
        return nearness(self._transform(x), self.centroids) + self.log_priors

    @property
    @dispatched
    def correlation_ratios(self) -> Float[Array, " components"]:
        """The share of each axis's variance that lies between the classes."""
        return self.eigenvalues / (1 + self.eigenvalues)

    @property
    @dispatched
    def item_ranges(self) -> Float[Array, "items components"]:
        """The most that a change in each item alone moves a row along each axis."""
        if self.interactions:
            seen = self.category_shares != 0
            return categories.pattern_ranges(self.category_scores, seen, self.levels)
        return categories.item_ranges(self.category_scores, self.levels)

    # The loss is that of Fisher's discriminant, with the coordinates as its features.

    def _coordinates(self, rows: AbstractRows) -> tuple[FisherDiscriminant, AbstractRows]:
        count = len(self.eigenvalues)
        along = rows.then(Partial(QuantificationII._along, self), width=count)
        return FisherDiscriminant(count, self.num_classes), along

    def _loss(self, rows: AbstractRows) -> Float[Array, ""]:
        fisher, along = self._coordinates(rows)
        return fisher._negative_ratio(class_sums(along, self.num_classes), xp.zeros(()), None)

    def _trainable(self) -> Any:
        return replace(jax.tree.map(lambda _: False, self), category_scores=True)

    # The exact solution

    def _counts(self, rows: AbstractRows) -> Float[Array, "categories classes"]:
        recoded = rows.then(Partial(QuantificationII._recoded, self))
        return categories.class_counts(recoded, self._scored, self.num_classes)

    def _solve(self, rows: AbstractRows, options: Options) -> Solution[Self]:
        pairs = None if self.interactions else categories.pair_counts(rows, self.levels)
        counts = self._counts(rows)
        return self._canonical(counts, pairs)._calibrated(rows, counts)

    def _canonical(self, counts: Array, pairs: categories.Pairs | None) -> Self:
        """The canonical variates of the dummies and the classes, which span Fisher's axes."""
        joint = counts / counts.sum() * len(self._scored)
        shares, priors = joint.sum(1), joint.sum(0) / len(self._scored)
        masses = stop_gradient(shares) if pairs is not None else shares
        scale = inverse_root(masses)[:, None]
        cross = (joint - xp.outer(shares, priors)) * scale * inverse_root(priors)
        factor = None if pairs is None else _whitener(pairs.covariance, masses, self.levels)
        whitened = cross if factor is None else factor @ cross
        axes = principal(whitened, len(self.eigenvalues), epsilon()).left
        return replace(self, category_scores=(axes if factor is None else factor.T @ axes) * scale)

    def _calibrated(self, rows: AbstractRows, counts: Array) -> Solution[Self]:
        """The best axes among the combinations of the present ones."""
        fisher, along = self._coordinates(rows)
        solution = fisher._solve(along, Options(), l2=xp.zeros(()), shrinkage=None)
        fisher, levels = solution.model, self._scored
        shares = counts.sum(1, keepdims=True) / counts.sum() * len(levels)
        scores = self.category_scores @ fisher.components.T
        means = categories.item_sums(shares * scores, levels)[categories.item_of(levels)]
        model = replace(
            self,
            category_scores=xp.where(shares == 0, 0, scores - means),
            category_shares=shares[:, 0],
            eigenvalues=fisher.eigenvalues,
            centroids=fisher.centroids,
            log_priors=fisher.log_priors,
        )
        return conclude(model, solution.loss, solution.status)

    def _finish(self, rows: AbstractRows) -> Self:
        return _calibrate(rows, self).model

    def calibrate(self, X: Any, y: Any = None, *, sample_weight: Any = None) -> Self:
        """Keep the span of the scores, which is all that the loss fixes, and set everything else.

        Call it after training the scores in your own loop.
        """
        rows, _ = self._read(X, y, sample_weight, {})
        return report(run(_calibrate, rows, self), self._schema, rows).model


def _calibrate(rows: AbstractRows, model: QuantificationII) -> Solution:
    return model._calibrated(rows, model._counts(rows))


def _whitener(covariance: Array, shares: Array, levels: tuple[int, ...]) -> Array:
    """Whiten the standardised dummies, with the directions in which they can't vary filled in.

    Those are each item's sum, the unseen categories, and any that other items determine.
    """
    item = categories.item_of(levels)
    sums = xp.where(item == item[:, None], xp.outer(root(shares), root(shares)), 0)
    matrix = standardised(covariance, shares) + sums + diagonal_matrix(1.0 * (shares == 0))
    values, vectors = linalg.eigh(stop_gradient(matrix))
    aliased = xp.where(values < ROUNDINGS * epsilon() * values[-1], vectors, 0)
    return inverse_factor(matrix + aliased @ aliased.T)
