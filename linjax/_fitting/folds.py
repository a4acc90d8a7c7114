"""Which rows each fold holds out, and the rows on either side of that split."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Int, PRNGKeyArray

from .._core.model import require_count
from .._data.host import HostRows
from .._data.inputs import require_shape
from .._data.rows import AbstractRows, Block
from .._data.sharded import gathered
from .._data.traced import TracedRows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Folds:
    """Each row's fold, from 0 to `count - 1`, or `count` for a row of weight 0."""

    of_row: Int[Array | np.ndarray, " rows"]
    count: int = dataclasses.field(metadata={"static": True})
    largest: int = dataclasses.field(metadata={"static": True})
    """No fold has more rows than this."""

    def training(self, rows: AbstractRows, fold: Any) -> AbstractRows:
        """The rows outside a fold. Its own get weight 0, so the features stay where they are."""
        keep = self.of_row != fold
        if not isinstance(rows, HostRows):
            return rows.subset(keep)
        weight = keep if rows.data.weight is None else np.where(keep, rows.data.weight, 0)
        return dataclasses.replace(rows, batches=(rows.data._replace(weight=weight),), loaded=None)

    def held_out(self, rows: AbstractRows, fold: Any) -> AbstractRows:
        """The rows of a fold."""
        keep = self.of_row == fold
        if not isinstance(rows, TracedRows):
            return rows.subset(keep)
        index = jnp.flatnonzero(keep, size=self.largest)
        return rows.take(index, jnp.arange(self.largest) < keep.sum())


def read_folds(folds: Any, data: Block, key: PRNGKeyArray | None) -> Folds:
    """Check a user's `folds`: a count, or each row's fold."""
    size, data = len(data.x), data._replace(y=gathered(data.y), weight=gathered(data.weight))
    if np.ndim(folds) == 0:
        count = require_count("folds", folds, 2)
        return Folds(_stratified(count, data, key), count, -(-size // count))
    if key is not None:
        raise TypeError(
            "key shuffles the rows into a count of folds, but each row's fold is given."
        )
    if isinstance(folds, Tracer):
        raise TypeError("Each row's fold sets the shapes of the results, so it can't be traced.")
    given = np.asarray(folds)
    require_shape("folds", given, (size,), f"a count, or ({size},): the fold of each row of X")
    live = np.ones(size, bool) if not _known(data.weight) else np.asarray(data.weight) != 0
    if (given != given)[live].any():
        raise ValueError(f"folds is NaN in row {((given != given) & live).argmax()}.")
    names, numbers, sizes = np.unique(given[live], return_inverse=True, return_counts=True)
    if len(names) < 2:
        raise ValueError(f"Cross-validation needs rows in two folds or more, not {len(names)}.")
    of_row = np.full(size, len(names), np.int32)
    of_row[live] = numbers
    return Folds(of_row, len(names), int(sizes.max()))


def _known(array: Any) -> bool:
    return array is not None and not isinstance(array, Tracer)


def _stratified(count: int, data: Block, key: PRNGKeyArray | None) -> Any:
    """Sort the rows by label, and deal them to the folds in turn."""
    size = len(data.x)
    places = np.arange(size) if key is None else jax.random.permutation(key, size)
    weight = np.ones(size, bool) if data.weight is None else data.weight
    concrete = all(map(_known, (places, data.y, weight)))
    xp: Any = np if concrete else jnp
    places, y, deleted = xp.asarray(places), xp.asarray(data.y), xp.asarray(weight) == 0
    live = size - int(deleted.sum()) if concrete else size
    if live < count:
        raise ValueError(
            f"{count} folds need as many rows of positive weight, but there are {live}."
        )
    order = xp.lexsort((places, y if y.ndim == 1 else y.argmax(1), deleted))
    turns = (np.arange(size) % count).astype(np.int32)
    if not concrete:
        return jnp.where(deleted, count, jnp.zeros_like(turns).at[order].set(turns))
    of_row = np.empty_like(turns)
    of_row[order] = turns
    return np.where(deleted, np.int32(count), of_row)
