"""The fits of one model to the same rows, at each point of a grid of its keywords."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from .._backend import Boxed, scan, xp
from .._core.keywords import AUTO, read_keywords
from .._core.model import AbstractClosedForm, Options
from .._core.solution import Solution
from .._data.rows import AbstractRows
from .._data.stacks import each, item
from .._numerics.moments import Sums, class_sums
from .solve import fit, with_keywords_checked

Grid = dict[str, Float[Array, " points"]]
"""For each keyword that varies, its value at each point. With none there is one point."""


def strongest_first(grid: Grid) -> Int[Array, " points"]:
    """The points in descending order of their values, and of the first keyword's above all."""
    return xp.lexsort([-column for column in reversed(grid.values())]) if grid else xp.zeros(1, int)


def keywords_at(model: Any, fixed: dict[str, Any], point: dict[str, Any]) -> dict[str, Any]:
    """All the checked keywords at one point of a grid."""
    return fixed | read_keywords("", {name: model._keywords[name] for name in point}, point)


def shares_sums(rows: AbstractRows, model: Any, fixed: dict[str, Any], grid: Grid) -> bool:
    """Whether the fit at every point is a formula of the rows' class sums."""
    keywords = fixed | grid
    if not isinstance(model, AbstractClosedForm) or any(v is AUTO for v in keywords.values()):
        return False
    narrow = model._scatter == "diagonal" or not rows.is_wide
    return narrow and not rows.soft and model._uses_sums(rows, keywords)


def has_part(model: Any, kind: Any) -> bool:
    """Whether a model is of a class, or holds one that is."""
    parts = jax.tree.leaves(model, is_leaf=lambda part: isinstance(part, kind))
    return any(isinstance(part, kind) for part in parts)


def fits_along(
    rows: AbstractRows,
    model: Any,
    options: Options,
    fixed: dict[str, Any],
    grid: Grid,
    sums: Sums | None = None,
) -> Solution:
    """The fits at the points of `grid`, stacked. Give the rows' `sums` if they are shared."""
    order = strongest_first(grid)
    if sums is None and shares_sums(rows, model, fixed, grid):
        sums = class_sums(rows, model.num_classes, model._scatter)
    rows = rows.retained()

    def fit_at(start: Any, point: dict[str, Any]) -> Solution:
        keywords = keywords_at(model, fixed, point)
        if sums is None:
            return fit(rows, start, options, keywords)
        return with_keywords_checked(model._from_sums(sums, rows, **keywords), keywords)

    if has_part(model, AbstractClosedForm):
        return each(rows, lambda task: fit_at(model, task[0]), (grid, np.arange(len(order))))

    def step(start: Boxed[Any], point: Any) -> tuple[Boxed[Any], Boxed[Any]]:
        solution = fit_at(start.value, point[0])
        # A fit that failed must not spread to the next.
        warm = jax.tree.map(
            lambda old, new: xp.where(xp.isnan(new), old, new), start, Boxed(solution.model)
        )
        return warm, Boxed(solution)

    fits = scan(step, Boxed(model), (item(grid, order), order))[1].value
    return item(fits, xp.argsort(order))
