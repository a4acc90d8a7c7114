"""Fit a model at each point of a grid without each fold, and score it on that fold."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._backend import Boxed, compiled
from .._core.keywords import AUTO, read_keywords
from .._core.model import AbstractClosedForm, Options
from .._core.running import run
from .._core.solution import Solution, Status, code
from .._data.host import HostRows
from .._data.rows import AbstractRows, Block
from .._data.schema import UNIT_INTERVAL, Classes
from .._data.stacks import each, item, stack, unstack
from .._numerics.moments import Sums, class_sums, merge
from .._numerics.unported import Loan, RecallingRows
from .folds import Folds
from .solve import fit, with_keywords_checked

# The most entries of a held-out fold that are gathered at once, and of all the folds' scatters.
_MAX_GATHERED = 2**24
_MAX_SHARED = 2**23


class Scored(NamedTuple):
    """How a fit did on rows that it hadn't seen, and how it had ended."""

    loss: Float[Array, "..."]
    accuracy: Float[Array, "..."]
    status: Status


class Search(NamedTuple):
    """The fits to make: one for each point of the `grid`, in that order."""

    model: Any
    options: Options
    fixed: dict[str, Any]
    grid: dict[str, Float[Array, " points"]]
    places: Array
    """The points' numbers, which give an empty grid its length."""

    def keywords(self, point: dict[str, Any]) -> dict[str, Any]:
        """All the keywords at a point."""
        defaults = {name: self.model._keywords[name] for name in point}
        return self.fixed | read_keywords("", defaults, point)

    def shares_sums(self, rows: AbstractRows, folds: Folds) -> bool:
        """Whether every fit is a formula of the folds' moments, and there is room for those."""
        model, width = self.model, rows.width
        if not isinstance(model, AbstractClosedForm) or rows.soft or AUTO in self.fixed.values():
            return False
        classes: int = self.model.num_classes
        entries = {"pooled": width**2, "per_class": classes * width**2}.get(model._scatter)
        fits = folds.count * ((entries or 0) + 3 * classes * width) <= _MAX_SHARED
        return fits and not (entries and rows.is_wide)


def score_folds(rows: AbstractRows, search: Search, folds: Folds) -> tuple[Scored, Sums | None]:
    """The `(folds, points)` scores, and the moments of all the rows if the fits used moments."""
    numbers = np.arange(folds.count)
    if not search.shares_sums(rows, folds):
        return _by_refits(rows, search, folds), None

    def fold_sums(fold: Any) -> Sums:
        model = search.model
        return class_sums(folds.held_out(rows, fold), model.num_classes, model._scatter)

    others, total = _complements(each(rows, fold_sums, numbers, batched=False))

    def one_fold(task: tuple[Any, Sums]) -> Scored:
        fold, sums = task
        held = _gathered(folds.held_out(rows, fold))
        if not isinstance(rows, HostRows):
            return _from_sums(held, search, sums, folds.training(rows, fold))
        if not isinstance(held, HostRows):
            scored = run(_from_sums, held, search, sums, None)
            if (np.asarray(code(scored.status)) != code(Status.ill_conditioned)).all():
                return scored
        return _from_sums(held, search, sums, folds.training(rows, fold), runner=rows)

    return each(rows, one_fold, (numbers, others), batched=False), total


@compiled
def _complements(parts: Sums) -> tuple[Sums, Sums]:
    """For each of a stack of sums, all the others merged; and all of them.

    Taking one away from the total would cancel, so those before it merge with those after it.
    """

    def before_each(parts: Sums) -> tuple[Sums, Sums]:
        zeros = jax.tree.map(jnp.zeros_like, item(parts, 0))
        return lax.scan(lambda total, part: (merge(total, part), total), zeros, parts)

    totals, runs = jax.vmap(before_each)(jax.tree.map(lambda a: jnp.stack([a, a[::-1]]), parts))
    return jax.vmap(merge)(item(runs, 0), item(runs, np.s_[1, ::-1])), item(totals, 0)


def _gathered(held: AbstractRows) -> AbstractRows:
    """A fold as traced rows, on which all the models are scored together, unless it is large."""
    small = isinstance(held, HostRows) and np.prod(held.data.x.shape) <= _MAX_GATHERED
    return held.on_device() if isinstance(held, HostRows) and small else held


def _from_sums(
    held: AbstractRows,
    search: Search,
    sums: Sums,
    training: AbstractRows | None,
    runner: AbstractRows | None = None,
) -> Scored:
    """The closed forms. Only ill-conditioned ones read the `training` rows, and fail with none."""

    def fitted(task: Any) -> Solution:
        keywords = search.keywords(task[0])
        return with_keywords_checked(search.model._from_sums(sums, training, **keywords), keywords)

    if runner is None:
        return each(held, lambda task: _score(held, fitted(task)), (search.grid, search.places))
    return run(_score_all, held, each(runner, fitted, (search.grid, search.places)))


def _by_refits(rows: AbstractRows, search: Search, folds: Folds) -> Scored:
    """Fit each fold along the grid, from the fit at the point before."""
    last: list[Any] = []
    loans = [Loan() for _ in range(len(search.places))]

    def host_path(training: HostRows) -> Solution:
        solutions, start, recalling = [], search.model, RecallingRows.of(training)
        for place, (point, _) in enumerate(unstack((search.grid, search.places))):
            if place and last:  # The path of the fold before shows which way this one will turn.
                start = _moved(start, last[place - 1], last[place])
            solution = fit(
                recalling.sharing(loans[place]), start, search.options, search.keywords(point)
            )
            solutions.append(jax.device_get(Boxed(solution)).value)
            start = solutions[-1].model
        last[:] = [solution.model for solution in solutions]
        return stack(solutions)

    def traced_path(training: AbstractRows) -> Solution:
        def step(start: Boxed[Any], point: dict[str, Any]) -> tuple[Boxed[Any], Boxed[Any]]:
            model = _warm(search.model, start.value)
            solution = fit(training, model, search.options, search.keywords(point))
            return Boxed(solution.model), Boxed(solution)

        fits = lax.scan(step, Boxed(search.model), search.grid, length=len(search.places))[1]
        return lax.optimization_barrier(fits).value

    def one_fold(fold: Any) -> Scored:
        path: Callable[..., Solution] = host_path if isinstance(rows, HostRows) else traced_path
        solutions = path(folds.training(rows, fold).retained())
        return run(_score_all, _gathered(folds.held_out(rows, fold)), solutions)

    return each(rows, one_fold, np.arange(folds.count), batched=False)


def _moved(model: Any, before: Any, after: Any) -> Any:
    def move(leaf: Any, before: Any, after: Any) -> Any:
        return leaf + (after - before) if leaf.dtype.kind == "f" else leaf

    with np.errstate(all="ignore"):  # A solver ignores a start that is not finite.
        return jax.tree.map(move, *map(Boxed, (model, before, after))).value


def _warm(model: Any, fitted: Any) -> Any:
    """`fitted`, unless its fit failed, which must not spread to the next."""
    return jax.tree.map(
        lambda first, leaf: jnp.where(jnp.isnan(leaf), first, leaf), Boxed(model), Boxed(fitted)
    ).value


def _score_all(held: AbstractRows, solutions: Solution) -> Scored:
    return each(held, lambda solution: _score(held, solution), solutions)


def _score(held: AbstractRows, solution: Solution) -> Scored:
    model = solution.model
    zeros = dict.fromkeys(model._keywords, 0.0)
    loss = model._loss(held, **model._resolve(held, read_keywords("", model._keywords, zeros)))
    predictor = model._predictor() if hasattr(model, "num_classes") else model
    return Scored(loss, _share(*held.sum(_correct, Boxed(predictor)), loss), solution.status)


def _correct(block: Block, boxed: Boxed[Any]) -> tuple[Array, Array]:
    """The weight of the rows that `predict` gets right, and of all. NaN if there are no classes."""
    model, y = boxed.value, block.y
    if isinstance(model._schema.labels, Classes):
        scores, y = model._contrasts(block.x).T, y if y.ndim == 1 else y.argmax(1)
        labels = jnp.arange(len(scores))[:, None]
        own = jnp.where(labels == y, scores, -jnp.inf).max(0)
        right = jnp.where(labels > y, scores < own, scores <= own).all(0)
    elif model._schema.labels == UNIT_INTERVAL:
        predictor = model._scores(block.x)[:, 0] + (0 if block.offset is None else block.offset)
        right = jnp.where(predictor >= 0, y, 1 - y)
    else:
        right = jnp.nan
    return (right * block.weight).sum(), block.weight.sum()


@compiled
def _share(right: Array, total: Array, loss: Array) -> Float[Array, ""]:
    return jnp.where(jnp.isnan(loss), jnp.nan, right / total)
