"""`cross_validate`: choose a model's keywords by how it does on held-out rows."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, Generic

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._backend import dispatched, epsilon, xp
from .._core.keywords import read_keywords
from .._core.running import raise_data_error, report, run
from .._core.solution import Solution, Status, code, is_failure, status_counts
from .._data.inputs import is_batches
from .._data.rows import AbstractRows
from .._display import Displayed, Table, abridged
from .._models.perceptron import Perceptron
from .folds import read_folds
from .held_out import GridSearch, Scored, score_folds, score_folds_by
from .path import keywords_at, strongest_first
from .solve import Model, fit, read_options, require_model

# Scores that are this close are equal.
_TIED_ROUNDINGS = 4


class CrossValidation(Displayed, eqx.Module, Generic[Model]):
    """How each point of a grid did on each held-out fold, and the fit at the best one.

    Held-out rows of a class that the training rows lack count as errors in `accuracy`, and are
    left out of `loss` and of a given `score`.

    Attributes:
        grid: For each keyword that varies, its value at each point.
        loss: The model's loss on the held-out rows, with no penalty.
        accuracy: The share of their weight that `predict` gets right. NaN for a `GLM` whose
            response is not a proportion.
        best: The keywords that vary, at the point of highest mean `score`. Of equal points, the
            one of least mean loss, and then the one with the largest values.
        solution: The fit to all the rows, at `best`.
        status: How each fit ended, as a `Status`.
        score: The given `score` of each fit. By default it is minus the loss. It is the accuracy
            for Fisher's discriminant and the generative classifiers, whose losses don't measure
            their predictions, and where the grid changes the loss itself.
    """

    grid: dict[str, Float[Array, " points"]]
    loss: Float[Array, "points folds"]
    accuracy: Float[Array, "points folds"]
    best: dict[str, Any]
    solution: Solution[Model]
    status: Status
    score: Float[Array, "points folds"]

    def _table(self) -> Table:
        """A line of means over the folds for each point."""
        name, shape = type(self.solution.model).__name__, self.loss.shape
        caption = f"Cross-validation of {name}, {shape[-1]} folds: {status_counts(self.status)}"
        if len(shape) > 2:
            return Table(caption)
        means = {n: np.asarray(getattr(self, n)).mean(1) for n in ("score", "loss", "accuracy")}
        columns = jax.device_get(self.grid) | means
        best = int(np.argmin(sum(abs(columns[name] - self.best[name]) for name in self.grid)))

        def line(point: int) -> list[str]:
            label = f"{point} (best)" if point == best and self.grid else str(point)
            return [label, *(f"{columns[name][point]:.4g}" for name in names)]

        names = [*self.grid, *means]
        return Table(caption, [["point", *names], *abridged(len(self.loss), line, [best])])


def cross_validate(
    model: Model,
    X: Any,
    y: Any,
    *,
    grid: Mapping[str, Any] | None = None,
    folds: Any = 5,
    key: PRNGKeyArray | None = None,
    score: Callable[..., Any] | None = None,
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
        folds: A count; or each row's fold, such as the group that it belongs to; or `(train, test)`
            indices for each fold, as scikit-learn's splitters give. For a count, the rows are
            sorted by label and dealt to the folds in turn, so each has its share of every class.
        key: Shuffles each class's rows before they are dealt.
        score: `score(model, X, y, weight)` of a fit and its held-out rows. The highest mean wins.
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
    if score is not None and not callable(score):
        raise TypeError(f"score must be a function of (model, X, y, weight), not {score!r:.80}.")
    rows: Any
    rows, fixed = model._read(X, y, sample_weight, keywords)
    points = _read_grid(model, {} if grid is None else grid, keywords)
    split = read_folds(folds, rows.data, key)
    search = GridSearch(_with_zero_start(model), read_options(max_steps, tol), fixed, points)
    if score is None:
        scored = run(score_folds, rows, search, split)
    else:
        scored = score_folds_by(score, rows, search, split)
    (loss, accuracy, scores, status), place = _by_point(scored, tuple(points.values()))
    _report(status, model, rows)
    if isinstance(place, Tracer):
        best = {name: jnp.asarray(values)[place] for name, values in points.items()}
    else:
        best = {name: values[int(place)].item() for name, values in points.items()}
    solution = run(fit, rows, search.model, search.options, keywords_at(model, fixed, best))
    solution = report(solution, model._schema, rows)
    return CrossValidation(points, loss, accuracy, best, solution, status, scores)


def _with_zero_start(model: Model) -> Model:
    """A perceptron's fit depends on its start, which may have seen the held-out rows: zero it."""

    def is_perceptron(part: Any) -> bool:
        return isinstance(part, Perceptron)

    def zeroed(part: Any) -> Any:
        return (
            jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), part)
            if is_perceptron(part)
            else part
        )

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


@dispatched
def _by_point(scored: Scored, columns: tuple[Array, ...]) -> tuple[Scored, Int[Array, ""]]:
    """The `(points, folds)` tables and the best point. A dictionary of columns would be sorted."""
    tables = jax.tree.map(lambda table: table.T, scored)
    best = xp.ones(len(tables.loss), bool)
    for merit in (tables.score, -tables.loss):
        # A fold with no finite value, such as an AUC of one class, has no say.
        finite = xp.isfinite(merit)
        total = xp.where(finite.any(0), xp.where(finite, merit, -xp.inf), 0).sum(1)
        top = xp.where(best, total, -xp.inf).max()
        best &= total >= top - _TIED_ROUNDINGS * epsilon() * xp.abs(top)
    order = strongest_first({str(i): column for i, column in enumerate(columns)})
    return tables, order[best[order].argmax()]


def _report(status: Status, model: Any, rows: AbstractRows) -> None:
    """Raise or warn for the fits on the folds, if their statuses are concrete."""
    if isinstance(code(status), Tracer):
        return
    codes = np.asarray(code(status))
    if is_failure(jax.device_get(status)).any():
        raise_data_error(model._schema, rows)
    if (lacking := np.argwhere(codes == code(Status.too_few_classes))).size:
        raise ValueError(
            f"Without fold {lacking[0, 1]}, fewer than two classes have rows. Give folds a count, "
            "which stratifies them, and see that at least two classes have two rows or more."
        )
    blank: Any = None
    Solution(blank, blank, blank, status).check()
