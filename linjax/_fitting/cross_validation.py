"""`cross_validate`: choose a model's keywords by its loss on held-out rows."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, Generic

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._backend import compiled, epsilon
from .._core.keywords import read_keywords
from .._core.model import replace
from .._core.running import explain, report, run
from .._core.solution import Solution, Status, code, is_failure
from .._data.host import HostRows
from .._data.inputs import is_batches
from .._data.rows import AbstractRows
from .._data.stacks import item
from .._models.expansion import BasisExpansion
from .._models.perceptron import Perceptron
from .folds import Folds, read_folds
from .held_out import Scored, Search, score_folds
from .solve import Model, fit, read_options, require_model, with_keywords_checked


class CrossValidation(eqx.Module, Generic[Model]):
    """How each point of a grid did on each held-out fold, and the fit at the best one.

    Attributes:
        grid: For each keyword that varies, its value at each point.
        loss: The model's loss on the held-out rows, with no penalty.
        accuracy: The share of their weight that `predict` gets right. NaN for a Gaussian or
            Poisson `GLM`.
        best: The keywords that vary, at the point of least mean loss. Of equal points, the one
            with the largest values. If the loss is the same everywhere, accuracy decides.
        solution: The fit to all the rows, at `best`.
        status: How each fit ended, as a `Status`.
    """

    grid: dict[str, Float[Array, " points"]]
    loss: Float[Array, "points folds"]
    accuracy: Float[Array, "points folds"]
    best: dict[str, Any]
    solution: Solution[Model]
    status: Status


def cross_validate(
    model: Model,
    X: Any,
    y: Any,
    *,
    grid: Mapping[str, Any] | None = None,
    folds: Any = 5,
    key: PRNGKeyArray | None = None,
    sample_weight: Any = None,
    max_steps: int | None = None,
    tol: float | None = None,
    **keywords: Any,
) -> CrossValidation[Model]:
    """Solve a model without each fold at each point of a grid, and score it on that fold.

    Closed forms take all their fits from one set of moments for each fold. Iterative fits run from
    the strongest penalty to the weakest, each starting from the last. Like `solve`, this is a pure
    function: it can be jitted, batched and differentiated.

    Args:
        model: Any model that takes labels.
        X: The features, `(rows, features)`.
        y: The labels.
        grid: The values to try for some of the model's keywords. Several keywords give every
            combination, with the last one changing fastest. Without it there is one point.
        folds: A count, or each row's fold, such as the group that it belongs to. For a count, the
            rows are sorted by label and dealt to the folds in turn, so each has its share of every
            class.
        key: Shuffles each class's rows before they are dealt.
        sample_weight: How many times each row counts, in fitting and in scoring.
        max_steps: As in `solve`.
        tol: As in `solve`.
        **keywords: The model's keywords that don't vary.

    Example:
        ```python
        grid = {"l2": np.logspace(-4, 0, 9)}
        result = lj.cross_validate(lj.LogisticRegression(4, 3), X, y, grid=grid)
        print(result.best, result.accuracy.mean(1))
        labels = result.solution.model.predict(X)
        ```
    """
    require_model(model)
    if model._schema.labels is None:
        raise TypeError(f"{type(model).__name__} takes no labels, so it has no held-out score.")
    if is_batches(X, y):
        raise TypeError("cross_validate needs X and y as arrays, which may be memory maps.")
    rows: Any
    rows, fixed = model._read(X, y, sample_weight, keywords)
    points = _read_grid(model, {} if grid is None else grid, keywords)
    split = read_folds(folds, rows.data, key)
    order = _strongest_first(points)
    search = Search(
        _unlearnt(model), read_options(max_steps, tol), fixed, item(points, order), order
    )
    scored, best, solution = run(_validate, rows, search, split)
    _report(scored.status, model, rows)
    best = {name: best[name] for name in points}  # A compiled function sorts the names.
    if not isinstance(scored.loss, Tracer):
        best = {name: np.asarray(value).item() for name, value in best.items()}
    solution = report(solution, model._schema, rows)
    return CrossValidation(points, scored.loss, scored.accuracy, best, solution, scored.status)


def _unlearnt(model: Model) -> Model:
    """A perceptron's fit depends on its start, which may have seen the held-out rows: zero it."""

    def is_perceptron(part: Any) -> bool:
        return isinstance(part, Perceptron)

    def zeroed(part: Any) -> Any:
        return jax.tree.map(jnp.zeros_like, part) if is_perceptron(part) else part

    return jax.tree.map(zeroed, model, is_leaf=is_perceptron)


def _read_grid(model: Any, grid: Any, fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Each keyword's value at each point of the product."""
    if not isinstance(grid, Mapping):
        raise TypeError(f'grid must be a dict such as {{"l2": [0.1, 1.0]}}, not {grid!r:.80}.')
    axes = []
    for name, given in grid.items():
        if name in fixed or name == "offset":
            reason = "it is data" if name == "offset" else "it is also given as a keyword"
            raise TypeError(f"{name} can't be in the grid, since {reason}.")
        traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(given))
        values = jnp.asarray(given) if traced else np.asarray(given)
        if values.ndim != 1 or not len(values) or values.dtype.kind not in "iuf":
            raise ValueError(f"grid[{name!r}] must be a list of numbers, not {given!r:.80}.")
        for value in [0.0] if traced else values:
            read_keywords(type(model).__name__, model._keywords, {name: value})
        axes.append(values if traced else values.astype(float))
    index = np.array(list(itertools.product(*(range(len(axis)) for axis in axes)))).T
    return {name: axis[at] for name, axis, at in zip(grid, axes, index, strict=True)}


def _strongest_first(points: dict[str, Any]) -> Any:
    if not points:
        return np.zeros(1, int)
    columns = list(points.values())[::-1]
    xp: Any = jnp if any(isinstance(column, jax.Array) for column in columns) else np
    return xp.lexsort([-column for column in columns])


def _validate(
    rows: AbstractRows, search: Search, folds: Folds
) -> tuple[Scored, dict[str, Any], Solution]:
    """The `(points, folds)` scores in the user's order, the best point, and the fit there."""
    model = search.model
    if isinstance(model, BasisExpansion):
        expanded, inner = model._expanded(rows), search._replace(model=model.head)
        if inner.shares_sums(expanded, folds):
            scored, best, solution = _validate(expanded, inner, folds)
            fitted = replace(model, head=solution.model)
            return scored, best, dataclasses.replace(solution, model=fitted)
    scored, sums = score_folds(rows, search, folds)
    scored, place = _tabulated(scored, search.places)
    best = item(search.grid, int(place) if isinstance(rows, HostRows) else place)
    keywords = search.keywords(best)
    if sums is None:
        return scored, best, fit(rows, model, search.options, keywords)
    solution = search.model._from_sums(sums, rows, **keywords)
    return scored, best, with_keywords_checked(solution, keywords)


@compiled
def _tabulated(scored: Scored, order: Int[Array, " points"]) -> tuple[Scored, Int[Array, ""]]:
    # A class that only one fold has gives that fold a vast loss, the same at every point.
    least = jnp.nanmin(scored.loss, 1, keepdims=True)
    # Fisher's loss is the same at every point when its axes span all the features.
    flat = (scored.loss - least <= epsilon() ** 0.5 * jnp.abs(least)).all()
    errors, excess = -scored.accuracy.sum(0), (scored.loss - least).sum(0)
    excess = jnp.where(flat & (errors.max() > errors.min()), errors, excess)
    back = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))
    best = jnp.where(jnp.isnan(excess), jnp.inf, excess).argmin()
    return jax.tree.map(lambda table: table.T[back], scored), best


def _report(status: Status, model: Any, rows: AbstractRows) -> None:
    """Raise or warn for the fits on the folds, if their statuses are concrete."""
    if isinstance(code(status), Tracer):
        return
    codes = np.asarray(code(status))
    if is_failure(jax.device_get(status)).any():
        explain(model._schema, rows)
    if (lacking := np.argwhere(codes == code(Status.too_few_classes))).size:
        raise ValueError(
            f"Without fold {lacking[0, 1]}, fewer than two classes have rows. Give folds a count, "
            "which stratifies them, and see that at least two classes have two rows or more."
        )
    blank: Any = None
    Solution(blank, blank, blank, status).check()
