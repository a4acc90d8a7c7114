"""Count rows of category codes a block at a time, so that their dummy table never exists whole.

An item is a column of codes. The categories of all the items are numbered together, item by item.
A NaN code, which is how a bad one arrives, makes whatever it enters NaN.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._backend import add_at, float_dtype, known, segment_max, segment_sum, stop_gradient, xp
from .._data.design import gram, scale_rows, zeroed
from .._data.limits import require_room
from .._data.rows import AbstractRows, Block
from .moments import labels

Levels = tuple[int, ...]
Codes = Float[Array, "rows items"]

# Past this many categories an item, adding each row to its cells beats a product of dummies.
_MANY_LEVELS = 48


def item_of(levels: Levels) -> Int[np.ndarray, " categories"]:
    """The item that each category belongs to."""
    return np.repeat(np.arange(len(levels)), levels)


def _locate(x: Codes, levels: Levels) -> tuple[Int[Array, "items rows"], Float[Array, " rows"]]:
    """The numbers of each row's categories, and a factor that is NaN for a row with a bad code."""
    bad = xp.isnan(x @ xp.ones(len(levels), x.dtype))
    codes = zeroed(bad, x).T.astype(xp.int32).copy()  # The copy has each item contiguous.
    starts = np.cumsum((0, *levels[:-1]), dtype=np.int32)
    return codes + starts[:, None], xp.where(bad, xp.nan, 1).astype(x.dtype)


def _indicators(index: Int[Array, "items rows"], levels: Levels) -> Bool[Array, "rows categories"]:
    return (index[item_of(levels)] == np.arange(sum(levels), dtype=np.int32)[:, None]).T


def dummies(x: Codes, levels: Levels) -> Float[Array, "rows categories"]:
    """1 in each row's categories, and 0 in the others."""
    index, valid = _locate(x, levels)
    return scale_rows(_indicators(index, levels).astype(x.dtype), valid)


def patterns(x: Codes, levels: Levels) -> Float[Array, "rows 1"]:
    """Each row's whole response pattern, as the code of one item. The last item runs fastest."""
    strides = [math.prod(levels[j + 1 :]) for j in range(len(levels))]
    return (x @ np.array(strides, x.dtype))[:, None]


def summed(
    scores: Float[Array, "categories axes"], x: Codes, levels: Levels
) -> Float[Array, "rows axes"]:
    """The sum of the scores of each row's categories."""
    index, valid = _locate(x, levels)
    return scale_rows(xp.take(scores, index, 0, mode="clip").sum(0), valid)


def item_sums(values: Float[Array, "categories ..."], levels: Levels) -> Float[Array, "items ..."]:
    """The sum over each item's categories."""
    return segment_sum(values, item_of(levels), len(levels))


def item_ranges(scores: Float[Array, "categories axes"], levels: Levels) -> Array:
    """The highest of each item's scores less the lowest."""
    return segment_max(xp.stack([scores, -scores], -1), item_of(levels), len(levels)).sum(-1)


def pattern_ranges(
    scores: Float[Array, "patterns axes"], seen: Bool[Array, " patterns"], levels: Levels
) -> Float[Array, "items axes"]:
    """For each item, the widest gap between seen patterns that differ in that item alone."""
    both = xp.where(seen[:, None, None], xp.stack([scores, -scores], -1), -xp.inf)
    ranges = []
    for j, count in enumerate(levels):
        lines = both.reshape(math.prod(levels[:j]), count, -1, *both.shape[1:])
        ranges.append(lines.max(1).sum(-1).max((0, 1), initial=0))
    return xp.stack(ranges)


def _tally(shape: tuple[int, ...], index: tuple[Array, ...], weight: Array) -> Array:
    """Add each row's weight to its cells of a table. `index` has the rows on its last axis.

    A long run of additions drifts, so each weight is split in two: a multiple of the total's last
    digit, which adds exactly, and a small remainder.
    """
    total = stop_gradient(weight.sum())
    coarse = (stop_gradient(weight) + total) - total
    table = add_at(shape, index, coarse)
    return (
        table if known((coarse == weight).all()) else table + add_at(shape, index, weight - coarse)
    )


def class_counts(
    rows: AbstractRows, levels: Levels, num_classes: int = 1
) -> Float[Array, "categories classes"]:
    """The weight of each category in each class. One class stands for no labels at all."""

    def of_block(block: Block) -> Array:
        index, valid = _locate(block.x, levels)
        cells = (index, labels(block, num_classes))
        return _tally((sum(levels), num_classes), cells, block.weight * valid)

    return rows.sum(of_block)


class Pairs(NamedTuple):
    """Burt's table, the weight of the rows that are in both of two categories, and all rows'."""

    counts: Float[Array, "categories categories"]
    total: Float[Array, ""]

    @property
    def shares(self) -> Float[Array, " categories"]:
        """The means of the dummies."""
        return xp.diagonal(self.counts) / self.total

    @property
    def covariance(self) -> Float[Array, "categories categories"]:
        """The covariance of the dummies."""
        return self.counts / self.total - xp.outer(self.shares, self.shares)


def pair_counts(rows: AbstractRows, levels: Levels) -> Pairs:
    """Count the pairs of categories."""
    shape = (sum(levels),) * 2
    require_room("The table of category pairs", shape, "Merge the rare categories.")

    def of_block(block: Block) -> Pairs:
        index, valid = _locate(block.x, levels)
        weight = block.weight * valid
        if sum(levels) > _MANY_LEVELS * len(levels):
            return Pairs(_tally(shape, (index[:, None], index), weight), block.weight.sum())
        table = _indicators(index, levels).astype(float_dtype())
        return Pairs(gram(table, weight), block.weight.sum())

    return rows.sum(of_block)
