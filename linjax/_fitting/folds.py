"""Which rows each fold is fitted to, and which it holds out."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from .._backend import add_at, on_host, xp
from .._core.model import require_count
from .._data.inputs import require_shape
from .._data.rows import STATIC, Block
from .._data.sharded import replicated
from .._numerics.shuffle import scramble, shuffled

Counts = Int[Array, " rows"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Partition:
    """Folds that are each fitted to all the others. A row of weight 0 has the fold `count`."""

    of_row: Any
    count: int = dataclasses.field(metadata=STATIC)
    largest: int = dataclasses.field(metadata=STATIC)
    """No fold holds out more rows than this."""

    def sides(self, fold: Any) -> tuple[Counts, Counts]:
        """How many times each row is among a fold's training rows, and its held-out ones."""
        return self.of_row != fold, self.of_row == fold


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Splits:
    """Folds of any training and held-out rows, as `(2, folds, rows)` counts."""

    counts: Any
    count: int = dataclasses.field(metadata=STATIC)
    largest: int = dataclasses.field(metadata=STATIC)

    def sides(self, fold: Any) -> tuple[Counts, Counts]:
        """As for a `Partition`."""
        return self.counts[0, fold], self.counts[1, fold]


Folds = Partition | Splits


def read_folds(folds: Any, data: Block, key: PRNGKeyArray | None) -> Folds:
    """Check a user's `folds`: a count, each row's fold, or `(train, test)` indices."""
    size = len(data.x)
    known = data.weight is not None and not isinstance(data.weight, Tracer)
    live = np.asarray(data.weight) != 0 if known else np.ones(size, bool)
    if hasattr(folds, "get_n_splits"):
        raise TypeError(
            "Give folds the splits, and not the splitter: splitter.split(X, y, groups)."
        )
    folds = list(folds) if isinstance(folds, Iterator) else folds
    paired = isinstance(folds, list | tuple) and len(folds) and isinstance(folds[0], list | tuple)
    if not paired and np.ndim(folds) == 0:
        count = require_count("folds", folds, 2)
        if live.sum() < count:
            raise ValueError(
                f"{count} folds need as many rows of positive weight, but there are {live.sum()}."
            )
        return Partition(_stratified(count, data, key), count, -(-size // count))
    if key is not None:
        raise TypeError("key shuffles the rows into a count of folds, but the folds are given.")
    if _is_traced(folds):
        raise TypeError("The folds set the shapes of the results, so they can't be traced.")
    return _from_splits(folds, live) if paired else _from_names(np.asarray(folds), live)


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def _stratified(count: int, data: Block, key: PRNGKeyArray | None) -> Any:
    """Sort the rows by label, and deal them to the folds in turn."""
    size, words = len(data.x), None if key is None else jax.random.key_data(key)
    given = data.y, np.ones(size) if data.weight is None else data.weight
    with contextlib.nullcontext() if _is_traced((given, words)) else on_host():
        y, weight = (xp.asarray(replicated(array)) for array in given)
        ranks = [y if y.ndim == 1 else y.argmax(1), weight == 0]
        if words is not None:
            seed = functools.reduce(lambda a, b: scramble(a) ^ b, xp.asarray(words)[:, None])
            ranks.insert(0, shuffled(xp.arange(size), xp.asarray(size), seed))
        turns = add_at((size,), (xp.lexsort(ranks),), xp.arange(size) % count)
        return xp.where(weight == 0, count, turns).astype(np.int32)


def _from_names(given: np.ndarray, live: Bool[np.ndarray, " rows"]) -> Partition:
    meaning = f"a count, a list of (train, test) indices, or {live.shape}: the fold of each row"
    require_shape("folds", given, live.shape, meaning)
    if (missing := (given != given) & live).any():
        raise ValueError(f"folds is NaN in row {missing.argmax()}.")
    names, numbers, sizes = np.unique(given[live], return_inverse=True, return_counts=True)
    if len(names) < 2:
        raise ValueError(f"Cross-validation needs rows in two folds or more, not {len(names)}.")
    of_row = np.full(len(live), len(names), np.int32)
    of_row[live] = numbers
    return Partition(of_row, len(names), int(sizes.max()))


def _from_splits(splits: Any, live: Bool[np.ndarray, " rows"]) -> Folds:
    """Folds from `(train, test)` pairs: a `Partition` if they form one, as it shares moments."""
    sides: tuple[list, list] = [], []
    for fold, split in enumerate(splits):
        if not isinstance(split, list | tuple) or len(split) != 2:
            raise TypeError(f"folds[{fold}] must be a pair of indices (train, test).")
        for side, name, index in zip(sides, ("train", "test"), split, strict=True):
            side.append(_counts(f"The {name} indices of folds[{fold}]", np.asarray(index), live))
    training, held = counts = np.array(sides)
    if (held.sum(0)[live] == 1).all() and (counts.sum(0, int)[:, live] == 1).all():
        return _from_names(held.argmax(0), live)
    return Splits(counts, len(training), int(np.count_nonzero(held, axis=1).max()))


def _counts(what: str, index: np.ndarray, live: Bool[np.ndarray, " rows"]) -> np.ndarray:
    """How many times indices, or a mask, name each row."""
    size = len(live)
    index = np.flatnonzero(index) if index.dtype == bool and index.shape == live.shape else index
    whole = index.ndim == 1 and index.dtype.kind in "iu"
    if index.size and not (whole and 0 <= index.min() <= index.max() < size):
        raise ValueError(f"{what} must be a list of integers from 0 to {size - 1}, or a mask.")
    counts = np.bincount(index.astype(int).ravel(), minlength=size)
    if not counts[live].any():
        raise ValueError(f"{what} name no row of positive weight.")
    return counts.astype(np.min_scalar_type(counts.max()))
