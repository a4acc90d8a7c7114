"""Quantification III: correspondence analysis of the table of cases by categories."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._backend import as_result, dispatched, epsilon, xp
from .._core.model import AbstractModel, Options, replace, require_components
from .._core.running import per_row
from .._core.solution import Solution, conclude, data_status
from .._data.rows import AbstractRows, Block
from .._data.schema import Codes, Schema
from .._numerics import categories
from .._numerics.guarded import positive_or_one
from .._numerics.moments import class_sums
from .._numerics.profiles import low_rank_loss, quantify, standardised
from .bases import read_levels
from .correspondence import Points


class QuantificationIII(AbstractModel):
    """Multiple correspondence analysis: scores for categories, so that like cases lie together.

    `X` holds a category code for each item, and there is no `y`. The fit needs only the counts of
    category pairs. With `C` the covariance of the rows' dummies over the squared number of items,
    and `P` the categories' masses, the loss of their coordinates `F` is `-2 tr(F'CF) + |F'PF|^2`.

    Args:
        levels: The number of categories of each item.
        num_components: How many axes to keep: at most the categories less the items.
        key: For a random starting point; without it the start is a fixed one.

    Attributes:
        categories: The categories as `Points`, item by item, with their `masses`, `contributions`
            and `squared_cosines`. `categories.coordinates` is `F`, the one leaf that is trained.
        eigenvalues: Each axis's inertia, which is the mean of its correlation ratios.

    Example:
        ```python
        codes = (X > np.median(X, axis=0)).astype(int)
        model = lj.solve(lj.QuantificationIII((2, 2, 2, 2), num_components=2), codes).model
        coordinates = model.transform(codes)
        ```
    """

    categories: Points
    eigenvalues: Float[Array, " components"]
    levels: tuple[int, ...] = eqx.field(static=True)

    _keywords: ClassVar[Mapping[str, Any]] = {}

    def __init__(
        self, levels: Sequence[int], *, num_components: int, key: PRNGKeyArray | None = None
    ) -> None:
        self.levels = levels = read_levels(levels)
        count = require_components(num_components, sum(levels) - len(levels), f"levels={levels}")
        self.categories = Points.start(sum(levels), count, key)
        (self.eigenvalues,) = as_result([np.zeros(count)])

    @property
    def _schema(self) -> Schema:
        return Schema(len(self.levels), None, Codes(self.levels))

    # The map

    @property
    def category_scores(self) -> Float[Array, "categories components"]:
        """The categories' standard coordinates, item by item; 0 for one that had no rows."""
        return self.categories.scores

    @property
    def category_coordinates(self) -> Float[Array, "categories components"]:
        """The categories' principal coordinates."""
        return self.categories.coordinates

    @property
    @dispatched
    def total_inertia(self) -> Float[Array, ""]:
        """The sum of all the eigenvalues, kept or not."""
        return self.categories.inertias.sum(-1)

    @property
    @dispatched
    def correlation_ratios(self) -> Float[Array, "items components"]:
        """The share of each axis's variance that lies between each item's categories."""
        shares = categories.item_sums(self.categories.contributions, self.levels)
        return len(self.levels) * shares * self.eigenvalues

    @property
    @dispatched
    def item_ranges(self) -> Float[Array, "items components"]:
        """The highest score of each item's categories less the lowest."""
        return categories.item_ranges(self.category_scores, self.levels)

    def _transform(self, x: Float[Array, "rows items"]) -> Float[Array, "rows components"]:
        return categories.summed(self.category_scores, x, self.levels) / len(self.levels)

    def transform(self, X: Float[ArrayLike, "*batch items"]) -> Float[Array, "*batch components"]:
        """The cases' principal coordinates: each is the mean of its categories' scores."""
        return per_row(QuantificationIII._transform, self, X)

    # The loss

    def _along(self, block: Block) -> Block:
        summed = categories.summed(self.category_coordinates, block.x, self.levels)
        return block._replace(x=summed / len(self.levels))

    def _loss(self, rows: AbstractRows) -> Float[Array, ""]:
        along = rows.then(Partial(QuantificationIII._along, self), width=len(self.eigenvalues))
        sums = class_sums(along, 1, "diagonal")
        counts = categories.class_counts(rows, self.levels)
        variance = sums.rescaled(xp.ones_like(sums.unit)).sum() / sums.total_weight
        f = self.category_coordinates
        return low_rank_loss(variance, (f * counts / positive_or_one(counts.sum())).T @ f)

    def _trainable(self) -> Any:
        frozen = jax.tree.map(lambda _: False, self)
        return replace(frozen, categories=replace(frozen.categories, coordinates=True))

    # The exact solution

    def _solve(self, rows: AbstractRows, options: Options) -> Solution[Self]:
        return self._fit(rows, None)

    def _finish(self, rows: AbstractRows) -> Self:
        """The loss fixes `F` only up to a rotation."""
        return self._fit(rows, self.category_coordinates).model

    def _fit(self, rows: AbstractRows, span: Array | None) -> Solution[Self]:
        pairs = categories.pair_counts(rows, self.levels)
        items, count = len(self.levels), len(self.eigenvalues)
        masses, covariance = pairs.shares / items, pairs.covariance / items**2
        eigenvalues, scores, coordinates = quantify(covariance, masses, count, epsilon(), span)
        inertias = xp.diagonal(standardised(covariance, masses))
        return conclude(
            replace(
                self,
                categories=Points(coordinates, scores, masses, inertias),
                eigenvalues=eigenvalues,
            ),
            -(eigenvalues**2).sum(),
            data_status(pairs.total[None], xp.isfinite(pairs.counts).all()),
        )
