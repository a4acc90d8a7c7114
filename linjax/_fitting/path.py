"""`path`: the fits of one model to the same rows, at each point of a grid of its keywords."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, Int

from .._backend import Boxed, dispatched, float_dtype, scan, stop_gradient, xp
from .._convex.continuation import Continuation, slopes_at_zero
from .._core.keywords import AUTO, PENALTIES, read_keywords
from .._core.model import AbstractClosedForm, AbstractModel, Options
from .._core.running import report, run
from .._core.solution import Solution
from .._data.limits import require_room
from .._data.rows import AbstractRows
from .._data.stacks import each, item
from .._models.convex import AbstractConvexModel
from .._models.least_squares import LeastSquaresClassifier
from .._numerics.guarded import positive_or_one
from .._numerics.moments import Sums, class_sums
from .moments import Moments
from .passes import with_progress_bar
from .solve import fit, read_options, require_model, solve, with_keywords_checked

Model = TypeVar("Model", bound=AbstractModel)
Grid = dict[str, Float[Array, "points ..."]]
"""For each keyword that varies, its value at each point. With none there is one point."""

# `l1="auto"` ends at this share of its first value: sooner for wide data, which it would soon fit
# perfectly.
_AUTO_POINTS, _AUTO_END, _AUTO_END_WIDE = 100, 1e-4, 1e-2
# The first value exceeds the greatest slope by more than the slope's rounding error.
_MARGIN = 1 + 1e-5


def path(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    max_steps: int | None = None,
    tol: float | None = None,
    progress: bool = False,
    **keywords: Any,
) -> Solution[Model]:
    """`solve` at each value of the one keyword that is given as a sequence.

    The fits share their work, and are stacked as by `jax.vmap`, in the order of the values. Those
    are in the solution's `grid`. Like `solve`, it is a pure function.

    Args:
        model: Gives the sizes.
        X: As in `solve`.
        y: The labels.
        sample_weight: How many times each row counts.
        max_steps: As in `solve`, for each fit.
        tol: As in `solve`.
        progress: As in `solve`.
        **keywords: The model's keywords. `l1="auto"` is 100 values, evenly spaced in their
            logarithms, from the least that zeroes every weight down to 1e-4 of it, or to 1e-2 if
            there are fewer rows than features. A sequence of penalties for each feature has the
            shape `(points, features)`.

    Example:
        ```python
        fits = lj.path(lj.LogisticRegression(4, 3), X, y, l1="auto")
        in_use = (fits.model.weight != 0).sum((1, 2))
        model = jax.tree.map(lambda leaf: leaf[40], fits.model)  # At fits.grid["l1"][40].
        ```
    """
    require_model(model)
    name = _varying(model, keywords)
    given = keywords.pop(name)
    values = None if isinstance(given, str) else _read_values(model, name, given)
    if isinstance(X, Moments):
        if values is None:
            raise TypeError("l1 needs the rows, not their moments.")
        fits = [
            solve(model, X, y, sample_weight=sample_weight, **keywords, **{name: value})
            for value in values
        ]
        return _stacked(fits, {name: values})
    rows, fixed = model._read(X, y, sample_weight, keywords)
    count = _AUTO_POINTS if values is None else len(values)
    size = sum(np.size(leaf) for leaf in jax.tree.leaves(model))
    require_room("The path's models", (count, size), "Give fewer values, or keep fewer columns.")
    with with_progress_bar(rows, progress) as shown:
        solution = run(_path, shown, model, read_options(max_steps, tol), fixed, name, values)
    return report(solution, model._schema, rows)


def _varying(model: AbstractModel, keywords: Mapping[str, Any]) -> str:
    """The keyword of the path. Beside it, others may be arrays that `solve` would take."""
    linear = linear_part(model)
    features = () if linear is None else linear.weight.shape[-1:]
    shapes = {
        name: (0,) if name == "l1" and isinstance(value, str) else _as_array(value).shape
        for name, value in keywords.items()
        if name != "offset"
    }
    names = [name for name, shape in shapes.items() if shape]
    if len(names) > 1:
        names = [name for name in names if name in PENALTIES and shapes[name] != features] or names
    if len(names) != 1:
        found = f"{' and '.join(names)} are" if names else "none is"
        raise TypeError(
            f'path needs one keyword as a sequence, such as l2=[1, 0.1] or l1="auto", but {found}. '
            "To vary several, use cross_validate or jax.vmap."
        )
    (name,) = names
    if isinstance(keywords[name], str):
        _keyword(model, name, 1.0 if keywords[name] == "auto" else None)
        if keywords[name] != "auto":
            raise ValueError(f'l1 must be numbers or "auto", not {keywords[name]!r}.')
    return name


def _as_array(value: Any) -> Any:
    traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value))
    return (jnp if traced else np).asarray(value)


def _read_values(model: AbstractModel, name: str, given: Any) -> Any:
    values = _as_array(given)
    if not len(values) or values.dtype.kind not in "iuf":
        raise ValueError(f"{name} must be a sequence of numbers, not {given!r:.80}.")
    for value in values[:1] if isinstance(values, Tracer) else values:
        _keyword(model, name, value)
    return values.astype(float_dtype())


def _keyword(model: Any, name: str, value: Any) -> Any:
    return read_keywords(type(model).__name__, model._keywords, {name: value})[name]


@dispatched
def _stacked(fits: list[Solution], grid: Grid) -> Solution:
    return dataclasses.replace(jax.tree.map(lambda *leaves: xp.stack(leaves), *fits), grid=grid)


def _path(
    rows: AbstractRows, model: Any, options: Options, fixed: dict[str, Any], name: str, values: Any
) -> Solution:
    rows = rows.retained()
    grid = {name: _automatic(*stop_gradient((rows, model, fixed))) if values is None else values}
    return dataclasses.replace(fits_along(rows, model, options, fixed, grid), grid=grid)


def _automatic(rows: AbstractRows, model: Any, fixed: dict[str, Any]) -> Float[Array, " points"]:
    """Values of `l1`, from the least that zeroes every weight. The fits will report bad data."""
    slopes = fit(rows, model, Options(minimise=slopes_at_zero), fixed | {"l1": xp.ones(())})
    weight = linear_part(slopes.model).weight
    end = _AUTO_END_WIDE if (rows.size or np.inf) < weight.shape[-1] else _AUTO_END
    first = positive_or_one(xp.nan_to_num(xp.abs(weight).max())) * _MARGIN
    return first * xp.asarray(np.geomspace(1, end, _AUTO_POINTS))


def linear_part(model: Any) -> Any:
    """The model, or the head or the stack of members inside it, that has a `weight`; or None."""
    while (inner := getattr(model, "head", getattr(model, "members", None))) is not None:
        model = inner
    return model if "weight" in vars(model) else None


def strongest_first(grid: Grid) -> Int[Array, " points"]:
    """The points in descending order of their values, and of the first keyword's above all."""
    totals = [-column.reshape(len(column), -1).sum(1) for column in reversed(grid.values())]
    return xp.lexsort(totals) if grid else xp.zeros(1, int)


def keywords_at(model: Any, fixed: dict[str, Any], point: dict[str, Any]) -> dict[str, Any]:
    """All the checked keywords at one point of a grid."""
    return fixed | {name: _keyword(model, name, value) for name, value in point.items()}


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
    # An ensemble's members each have a loss of their own, and so have other keywords.
    one_loss = isinstance(
        getattr(model, "head", model), AbstractConvexModel | LeastSquaresClassifier
    )
    if one_loss and grid.keys() <= PENALTIES:
        options = options._replace(minimise=Continuation())

    def fit_at(start: Any, point: dict[str, Any]) -> Solution:
        keywords = keywords_at(model, fixed, point)
        if sums is None:
            return fit(rows, start, options, keywords)
        return with_keywords_checked(model._from_sums(sums, rows, **keywords), keywords)

    iterative = (fixed | grid).get("l1") is not None or rows.is_too_sparse
    if has_part(model, AbstractClosedForm) and not iterative:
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
