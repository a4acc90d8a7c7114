"""`solve`: the exact minimiser of a model's loss."""

from typing import Any, TypeVar

import numpy as np
from jax.core import Tracer

from .._backend import dispatched, known
from .._core.keywords import AUTO, in_range, read_keywords
from .._core.model import AbstractClosedForm, AbstractModel, Options, require_count
from .._core.running import report, run
from .._core.solution import Solution, Status, conclude, first_of
from .._data.rows import AbstractRows
from .moments import Moments
from .passes import with_progress_bar

Model = TypeVar("Model", bound=AbstractModel)


def solve(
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
    """Minimise `model.loss(X, y, **keywords)` exactly.

    A pure function: it can be jitted, batched, differentiated and given sharded rows.

    Args:
        model: Gives the sizes and, for an iterative solver, the starting point.
        X: The features, `(rows, features)`; or `Moments`; or a re-iterable of batches `(X, y)` or
            `(X, y, sample_weight)`.
        y: The labels.
        sample_weight: How many times each row counts. Weight 0 deletes a row.
        max_steps: The most iterations, or the perceptron's epochs. Closed forms take none.
        tol: The share of the loss that an iterative solver may leave. The default is close to
            rounding error.
        progress: Whether to show a bar for each pass over host arrays or batches.
        **keywords: The model's penalties, such as `l2`.

    Raises:
        ValueError: On bad data, naming the first bad value. Under a transformation that hides the
            values, the parameters are NaN instead, and `Solution.check` raises.

    Example:
        ```python
        solution = lj.solve(lj.LogisticRegression(4, 3), X, y, l2=1e-3)
        labels = solution.model.predict(X)
        ```
    """
    require_model(model)
    if isinstance(X, Moments):
        if y is not None or sample_weight is not None:
            raise TypeError("Moments already hold the labels and weights: pass neither.")
        return report(_solve_moments(model, X, keywords), model._schema, None)
    rows, checked = model._read(X, y, sample_weight, keywords)
    with with_progress_bar(rows, progress) as shown:
        solution = run(fit, shown, model, read_options(max_steps, tol), checked)
    return report(solution, model._schema, rows)


def require_model(model: Any) -> None:
    """Raise `TypeError` unless `model` is one of linjax's, with linjax's loss."""
    if not isinstance(model, AbstractModel):
        raise TypeError(
            "The first argument must be a model, such as LogisticRegression(4, 3), not "
            f"{model!r:.80}."
        )
    if type(model).loss is not AbstractModel.loss:
        raise TypeError(
            f"{type(model).__name__} has a loss of its own, which solve would not minimise. Use "
            "train, or give a loss of one row's scores to LinearClassifier(..., row_loss=)."
        )


def read_options(max_steps: Any, tol: Any) -> Options:
    """Check the options that have values. They become arrays, so that none causes a retrace."""
    if max_steps is not None and not isinstance(max_steps, Tracer):
        max_steps = np.int32(
            min(require_count("max_steps", np.asarray(max_steps).item(), 1), 2**31 - 1)
        )
    if tol is not None and not isinstance(tol, Tracer):
        tol = np.asarray(tol, float)
        if not tol >= 0:
            raise ValueError(f"tol must be at least 0, not {tol}.")
    return Options(max_steps, tol)


def fit(
    rows: AbstractRows, model: Model, options: Options, keywords: dict[str, Any]
) -> Solution[Model]:
    """`solve`, on checked rows and keywords. It never raises."""
    return with_keywords_checked(
        model._solve(rows, options, **model._resolve(rows, keywords)), keywords
    )


def with_keywords_checked(solution: Solution[Model], keywords: dict[str, Any]) -> Solution[Model]:
    """The solution, or a failure if a keyword that was traced is out of range."""
    allowed = in_range(keywords)
    if known(allowed):
        return solution
    status = first_of((~allowed, Status.bad_keyword), otherwise=solution.status)
    return conclude(solution.model, solution.loss, status, solution.steps, solution._columns)


def _solve_moments(model: Model, moments: Moments, keywords: dict[str, Any]) -> Solution[Model]:
    name = type(model).__name__
    if not isinstance(model, AbstractClosedForm):
        raise TypeError(f"{name} is not a formula of moments. Give solve the rows, or batches.")
    checked = read_keywords(name, model._keywords, keywords)
    if not model._uses_sums(None, checked):
        raise ValueError("With l1 or use_bias=False, solve needs the rows, or batches of them.")
    if checked.get("shrinkage") is AUTO:
        raise ValueError(
            'shrinkage="auto" needs a second pass over the rows. Give solve the rows, or a number.'
        )
    if moments.scatter not in (model._scatter, "per_class"):
        raise ValueError(f'{name} needs Moments.of(..., scatter="{model._scatter}").')
    expected = (getattr(model, "num_classes", None), model._schema.width)
    if (shape := moments._sums.anchor.shape) != expected:
        shape = moments._sums.anchor.shape
        raise ValueError(f"The moments have (classes, features) {shape}, but the model {expected}.")
    return _from_moments(model._named(moments._names), moments, checked)


@dispatched
def _from_moments(model: Any, moments: Moments, keywords: dict[str, Any]) -> Solution:
    solution = model._from_sums(moments._as(model._scatter), None, **keywords)
    return with_keywords_checked(solution, keywords)
