"""Fit a model at each point of a grid without each fold, and score it on that fold."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from .._backend import as_result, is_eager, known, on_host, scan, xp
from .._core.keywords import PENALTIES
from .._core.model import Options
from .._core.running import run
from .._core.solution import Status, is_failure
from .._data.rows import AbstractRows, Block
from .._data.schema import Classes
from .._data.sharded import replicated
from .._data.stacks import as_given, counted, each, item
from .._models.expansion import BasisExpansion
from .._models.linear import class_weights
from .._models.priors import AbstractPriorClassifier
from .._numerics.moments import Sums, class_sums, merge
from .accuracy import accuracies
from .folds import Folds, Partition
from .path import Grid, fits_along, has_part, keywords_at, shares_sums

# The most entries that all the folds' moments may have between them.
_MAX_SHARED = 2**25
# Up to this many entries, a copy of the data for each thread is no burden.
_SMALL = 2**24

Seen = Bool[Array, " classes"] | None
"""The classes that a fold's training rows have, if the labels are classes."""


class Scored(NamedTuple):
    """How a fit did on rows that it hadn't seen, and how it had ended."""

    loss: Float[Array, "..."]
    accuracy: Float[Array, "..."]
    score: Float[Array, "..."]
    status: Status


class GridSearch(NamedTuple):
    """The fits to make: the first arguments of `fits_along` after the rows."""

    model: Any
    options: Options
    fixed: dict[str, Any]
    grid: Grid

    @property
    def is_scored_by_loss(self) -> bool:
        """Whether the points share one loss, and it measures predictions, as a density doesn't."""
        return self.grid.keys() <= PENALTIES and not has_part(self.model, AbstractPriorClassifier)


def score_folds(rows: AbstractRows, search: GridSearch, folds: Folds) -> Scored:
    """The `(folds, points)` scores."""
    model = search.model
    if isinstance(model, BasisExpansion):
        return score_folds(model._expanded(rows), search._replace(model=model.head), folds)
    tasks, small = (np.arange(folds.count),), (rows.size or 0) * rows.width <= _SMALL
    if _can_share(rows, search, folds):

        def fold_sums(fold: Any) -> Sums:
            held = counted(rows, folds.sides(fold)[1], folds.largest)
            return class_sums(held, model.num_classes, model._scatter)

        parts = each(rows, fold_sums, *tasks, batched=False)
        tasks += (_complements(parts), parts)
    return each(
        rows, lambda task: _fold(rows, search, folds, *task)[0], tasks, batched=False, threads=small
    )


def _can_share(rows: AbstractRows, search: GridSearch, folds: Folds) -> bool:
    """Whether every fit is a formula of the other folds' moments, and there is room for those."""
    model, width = search.model, rows.width
    if not isinstance(folds, Partition) or not shares_sums(rows, model, search.fixed, search.grid):
        return False
    matrices = {"pooled": 1, "per_class": model.num_classes, "diagonal": 0}[model._scatter]
    return folds.count * (matrices * width + 3 * model.num_classes) * width <= _MAX_SHARED


def _complements(parts: Sums) -> Sums:
    """For each fold's sums in a stack, the merged sums of all the other folds.

    Taking one away from the total would cancel, so those before it merge with those after it.
    """
    zeros, backwards = jax.tree.map(xp.zeros_like, item(parts, 0)), np.s_[::-1]
    before = scan(lambda total, part: (merge(total, part), total), zeros, parts)[1]

    def with_later(later: Sums, task: tuple[Sums, Sums]) -> tuple[Sums, Sums]:
        return merge(later, task[0]), merge(later, task[1])

    return item(scan(with_later, zeros, item((parts, before), backwards))[1], backwards)


def _fold(
    rows: AbstractRows,
    search: GridSearch,
    folds: Folds,
    fold: Any,
    training_sums: Sums | None = None,
    held_sums: Sums | None = None,
) -> tuple[Scored, Any, Seen]:
    """One fold's scores and models at each point."""
    in_training, in_held = folds.sides(fold)
    training, held = counted(rows, in_training), counted(rows, in_held, folds.largest).retained()
    seen, labels = None, search.model._schema.labels
    if training_sums is not None:
        seen = training_sums.counts != 0
    elif isinstance(labels, Classes):
        training = training.retained()
        seen = class_weights(training, labels.count) != 0
    fits = fits_along(training, *search, training_sums)
    # A fit knows nothing of a class that it hasn't seen, so its rows can't rank the fits.
    complete = seen is None or known(seen.all())
    ranking = held if complete else held.then(Partial(_only_seen, seen))
    empty = xp.where(ranking.sum(lambda block: block.weight.sum()) == 0, xp.nan, 0)

    def loss_of(task: tuple[Any, dict[str, Any]]) -> Float[Array, ""]:
        model, point = task
        loss = model._loss_from_sums(held_sums, held.epsilon) if held_sums and complete else None
        if loss is None:
            return _unpenalised_loss(model, ranking, keywords_at(model, search.fixed, point))
        return loss

    loss = each(held, loss_of, (fits.model, search.grid))
    accuracy = xp.where(is_failure(fits.status), xp.nan, accuracies(held, fits.model))
    score = empty - loss if search.is_scored_by_loss else accuracy
    return Scored(loss + empty, accuracy, score, fits.status), fits.model, seen


def _is_seen(seen: Array, y: Array) -> Bool[Array, " rows"]:
    return seen[y] if y.ndim == 1 else (seen | (y == 0)).all(1)


def _only_seen(seen: Array, block: Block) -> Block:
    return block._replace(weight=block.weight * _is_seen(seen, block.y))


def _unpenalised_loss(model: Any, rows: AbstractRows, keywords: dict[str, Any]) -> Float[Array, ""]:
    zeros = keywords_at(model, keywords, dict.fromkeys(keywords.keys() & PENALTIES, 0.0))
    return model._loss(rows, **model._resolve(rows, zeros))


def score_folds_by(
    score: Callable[..., Any], rows: Any, search: GridSearch, folds: Folds
) -> Scored:
    """`score_folds` with a user's `score`, which gets arrays with values if the call is eager."""

    def one_fold(fold: Any) -> Scored:
        scored, models, seen = run(_fold, rows, search, folds, fold)
        X, y, weight = _scored_rows(rows, folds, fold, seen)
        failed = is_eager() and is_failure(jax.device_get(scored.status)).any()
        if failed or not len(y):
            return scored

        def of_model(model: Any) -> Any:
            value = score(as_result(model)._named(rows.names), X, y, weight)
            if np.shape(value) != () or value is None:
                raise TypeError(f"score must return one number, not {value!r:.80}.")
            return np.asarray(value, float) if is_eager() else xp.asarray(value, float)

        return scored._replace(score=each(rows, of_model, models, batched=False))

    return as_result(each(rows, one_fold, np.arange(folds.count), batched=False))


def _scored_rows(rows: Any, folds: Folds, fold: Any, seen: Seen) -> tuple[Any, Any, Any]:
    """A fold's rows of seen classes, as a user would hold them."""
    with on_host() if is_eager() else contextlib.nullcontext():
        folds, y = jax.tree.map(xp.asarray, (folds, replicated(rows.data.y)))
        counts = folds.sides(fold)[1]
        if seen is not None:
            y = y if y.ndim == 2 else xp.clip(y.astype(int), 0, len(seen) - 1)
            counts = counts * _is_seen(xp.asarray(seen), y)
    return as_given(rows.data, counts, folds.largest)
