"""Count rows of category codes a block at a time, so that their dummy table never exists whole.

An item is a column of codes. The categories of all the items are numbered together, item by item.
A NaN code, which is how a bad one arrives, makes whatever it enters NaN.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._data.limits import require_room
from .._data.rows import AbstractRows, Block

Levels = tuple[int, ...]
Codes = Float[Array, "rows items"]

# Past this many categories an item, adding each row to its cells beats a product of dummies.
_MANY_LEVELS = 48


def item_of(levels: Levels) -> Int[np.ndarray, " categories"]:
    """The item that each category belongs to."""
    return np.repeat(np.arange(len(levels)), levels)


def _starts(levels: Levels) -> Int[np.ndarray, " items"]:
    return np.cumsum((0, *levels[:-1]), dtype=np.int32)


def dummies(x: Codes, levels: Levels) -> Float[Array, "rows categories"]:
    """1 in each row's categories, and 0 in the others."""
    item = item_of(levels)
    codes = (np.arange(len(item)) - _starts(levels)[item]).astype(x.dtype)
    return jnp.maximum(1 - jnp.abs(lax.stop_gradient(x)[:, item] - codes), 0)


def patterns(x: Codes, levels: Levels) -> Float[Array, "rows 1"]:
    """Each row's whole response pattern, as the code of one item. The last item runs fastest."""
    strides = [math.prod(levels[j + 1 :]) for j in range(len(levels))]
    return (x * np.array(strides, x.dtype)).sum(1, keepdims=True)


def _locate(x: Codes, levels: Levels) -> tuple[Int[Array, "rows items"], Float[Array, " rows"]]:
    """The numbers of each row's categories, and a factor that is NaN for a row with a bad code."""
    bad = jnp.isnan(x)
    index = jnp.where(bad, 0, x).astype(jnp.int32) + _starts(levels)
    return index, jnp.where(bad.any(1), jnp.nan, 1).astype(x.dtype)


def summed(
    scores: Float[Array, "categories axes"], x: Codes, levels: Levels
) -> Float[Array, "rows axes"]:
    """The sum of the scores of each row's categories."""
    index, valid = _locate(x, levels)
    return scores.at[index].get(mode="promise_in_bounds").sum(1) * valid[:, None]


def item_sums(values: Float[Array, "categories ..."], levels: Levels) -> Float[Array, "items ..."]:
    """The sum over each item's categories."""
    return jax.ops.segment_sum(values, item_of(levels), len(levels), indices_are_sorted=True)


def item_ranges(scores: Float[Array, "categories axes"], levels: Levels) -> Array:
    """The highest of each item's scores less the lowest."""
    both = jax.ops.segment_max(jnp.stack([scores, -scores], -1), item_of(levels), len(levels))
    return both.sum(-1)


def pattern_ranges(
    scores: Float[Array, "patterns axes"], seen: Bool[Array, " patterns"], levels: Levels
) -> Float[Array, "items axes"]:
    """For each item, the widest gap between seen patterns that differ in that item alone."""
    both = jnp.where(seen[:, None, None], jnp.stack([scores, -scores], -1), -jnp.inf)
    ranges = []
    for j, count in enumerate(levels):
        lines = both.reshape(math.prod(levels[:j]), count, -1, *both.shape[1:])
        ranges.append(lines.max(1).sum(-1).max((0, 1), initial=0))
    return jnp.stack(ranges)


def tally(shape: tuple[int, ...], index: tuple[Array, ...], weight: Float[Array, " rows"]) -> Array:
    """Add each row's weight to its cells of a table. `index` has the rows on its first axis.

    A long run of additions drifts, so each weight is split in two: a multiple of the total's last
    digit, which adds exactly, and a small remainder.
    """
    total = lax.stop_gradient(weight.sum())
    coarse = (lax.stop_gradient(weight) + total) - total
    parts = jnp.stack([coarse, weight - coarse], -1)
    parts = jnp.expand_dims(parts, tuple(range(1, index[0].ndim)))
    table = jnp.zeros((*shape, 2), weight.dtype).at[index].add(parts, mode="promise_in_bounds")
    return table[..., 0] + table[..., 1]


def class_counts(
    rows: AbstractRows, levels: Levels, num_classes: int = 1
) -> Float[Array, "categories classes"]:
    """The weight of each category in each class. One class stands for no labels at all."""
    return rows.sum(_ClassCounts(levels, num_classes))


class Pairs(NamedTuple):
    """Burt's table, the weight of the rows that are in both of two categories, and all rows'."""

    counts: Float[Array, "categories categories"]
    total: Float[Array, ""]

    @property
    def shares(self) -> Float[Array, " categories"]:
        """The means of the dummies."""
        return jnp.diagonal(self.counts) / self.total

    @property
    def covariance(self) -> Float[Array, "categories categories"]:
        """The covariance of the dummies."""
        return self.counts / self.total - jnp.outer(self.shares, self.shares)


def pair_counts(rows: AbstractRows, levels: Levels) -> Pairs:
    """Count the pairs of categories."""
    alternative = "Merge the rare categories."
    require_room("The table of category pairs", (sum(levels),) * 2, alternative)
    measure = _PairCounts(levels)
    return rows.sum(measure)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _ClassCounts:
    levels: Levels
    num_classes: int

    def __call__(self, block: Block) -> Float[Array, "categories classes"]:
        index, valid = _locate(block.x, self.levels)
        y = block.y[:, None] if self.num_classes > 1 else jnp.zeros_like(index)
        return tally((sum(self.levels), self.num_classes), (index, y), block.weight * valid)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _PairCounts:
    levels: Levels

    @property
    def sparse(self) -> bool:
        return sum(self.levels) > _MANY_LEVELS * len(self.levels)

    def __call__(self, block: Block) -> Pairs:
        return Pairs(self._table(block), block.weight.sum())

    def _table(self, block: Block) -> Float[Array, "categories categories"]:
        if self.sparse:
            index, valid = _locate(block.x, self.levels)
            cells = (index[:, :, None], index[:, None, :])
            return tally((sum(self.levels),) * 2, cells, block.weight * valid)
        table = dummies(block.x, self.levels)
        return (table * block.weight[:, None]).T @ table
