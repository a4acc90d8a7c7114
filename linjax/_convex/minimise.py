"""From rows to the optimum: choose a preconditioner, descend, and attach the derivative."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int

from .._backend import Boxed, epsilon, known, stop_gradient, xp
from .._data.rows import ASSUMED_ROWS, AbstractRows
from .._numerics.guarded import positive_or_one
from . import implicit, lasso, newton, working_set
from .factored import Factored
from .family import Point
from .hessian import pass_cost
from .preparation import Prepared, Task, centred, with_origin, with_whitening, without_whitening

# The most features for which a Hessian is factorised: of dense rows, and of sparse or few rows.
_MOST_FACTORED, _MOST_FACTORED_SPARSE = 4096, 512
# A well-conditioned system takes up to this many products with the diagonal preconditioner.
_EASY_PRODUCTS = 15
# A fit is unresolved if rounding its parameters could cost this share of the loss without features.
_UNRESOLVED_SHARE = 3e-3
_DEFAULT_STEPS = 200


class Minimum(NamedTuple):
    """Where the search ended, and why.

    Attributes:
        stalled: Whether no step would lower the loss, though the optimum was not proved.
        separating: The terms that can grow without end, if the loss has no minimum.
        unresolved: The features whose weights `float_dtype` can't hold finely enough.
        finite: Whether the features are.
        counts: Each class's weight, or one total if there are no classes.
    """

    point: Point
    loss: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    stalled: Bool[Array, ""]
    separating: Bool[Array, " terms"]
    unresolved: Bool[Array, " features"]
    finite: Bool[Array, ""]
    counts: Float[Array, " classes"]


def minimise(rows: AbstractRows, task: Task, searcher: Callable[..., Any] | None = None) -> Minimum:
    """Minimise `mean family(weight @ x + bias + offset) + l2/2 weight^2 + l1 |weight|`.

    The minimum's point is differentiable in the rows, the penalties and the family's leaves.
    A `searcher` takes the place of `search`.
    """
    l2, l1 = task.penalties()
    most = _MOST_FACTORED_SPARSE if rows.sparse or rows.is_wide else _MOST_FACTORED
    factored = l1 is None and rows.width <= most
    # Sparse rows can't be centred, which takes float64 to do without, nor mirrored.
    if factored and not (task.use_bias and rows.epsilon < epsilon()):
        rows = rows.densified()
    prepared, end = (searcher or search)(*stop_gradient((rows, task)), factored)
    origin, problem = prepared.origin, prepared.problem

    problem = dataclasses.replace(problem, family=task.family, l2=l2, l1=l1)
    optimum = implicit.Optimum(end.point, end.preconditioner, ~end.separating.any())
    point = implicit.differentiable(optimum, Boxed((centred(rows, origin), problem)))
    point = with_origin(point, origin)
    if task.family.shift_invariant and l1 is not None:  # Such weights don't sum to zero.
        shift = problem.present * (problem.present @ point[:, -1]) / problem.present.sum()
        point = xp.concatenate([point[:, :-1], (point[:, -1] - shift)[:, None]], 1)
    return Minimum(
        point,
        xp.where(end.steps < 0, xp.nan, end.loss),
        xp.maximum(end.steps, 0),
        end.converged,
        _is_stalled(end, task),
        end.separating,
        prepared.unresolved | _unresolved(prepared, end),
        prepared.finite,
        prepared.counts,
    )


def search(rows: AbstractRows, task: Task, factored: bool) -> tuple[Prepared, newton.State]:
    """Descend with `factored` Hessians or with the diagonal, as cheaply as the problem allows.

    If whitening is costly and there is a ridge, which bounds the error left, the diagonal is tried
    first. If rounding is what stops the descent, the host resumes it in float64.
    """
    prepare = with_whitening if factored else without_whitening
    size, terms = rows.size or ASSUMED_ROWS, rows.width + 1
    cost = int((size + terms) * terms**2 / 2 / pass_cost(size, terms, len(task.start)))
    if factored and cost >= 2 * _EASY_PRODUCTS and known(xp.all(task.l2 > 0)):
        prepared, end = _descend(without_whitening(rows, task), task, cost // 2)
        if _is_stalled(end, task):
            prepared, end = _resume(prepare, rows, task, prepared, end)
    else:
        prepared, end = _descend(prepare(rows, task), task)
    if rows.in_double() is not rows and is_imprecise(task, prepared, end):
        return _resume(prepare, rows.in_double(), task, prepared, end)
    return prepared, end


def is_imprecise(task: Task, prepared: Prepared, end: newton.State) -> bool:
    """On the host, whether the rounding of the rows may be what ended a descent."""
    separable = end.separating.any()
    noisy = end.noise > epsilon() * abs((prepared.state if separable else end).loss)
    noisy |= lasso.has_imprecise_slopes(prepared.problem, end, prepared.rows.epsilon)
    return bool(
        _is_stalled(end, task) or (end.converged and (noisy or (end.far and not separable)))
    )


def _resume(
    prepare: Callable[[AbstractRows, Task], Prepared],
    rows: AbstractRows,
    task: Task,
    prepared: Prepared,
    end: newton.State,
) -> tuple[Prepared, newton.State]:
    start, rest = with_origin(end.point, prepared.origin), _max_steps(task) - end.steps
    task = task._replace(start=start, max_steps=xp.maximum(rest, 1))
    prepared, last = _descend(prepare(rows, task), task)
    return prepared, last._replace(steps=end.steps + last.steps)


def _is_stalled(end: newton.State, task: Task) -> Bool[Array, ""]:
    return ~end.converged & (end.steps >= 0) & (end.steps < _max_steps(task))


def _descend(
    prepared: Prepared, task: Task, max_products: int | None = None
) -> tuple[Prepared, newton.State]:
    limits = limits_of(prepared, task, max_products)
    return prepared, working_set.descend(prepared.rows, prepared.problem, limits, prepared.state)[0]


def limits_of(prepared: Prepared, task: Task, max_products: int | None) -> newton.Limits:
    """When a descent stops."""
    tol = epsilon() ** 1.5 if task.tol is None else task.tol
    return newton.Limits(_max_steps(task), tol, xp.abs(prepared.state.loss), max_products)


def _max_steps(task: Task) -> Any:
    return _DEFAULT_STEPS if task.max_steps is None else task.max_steps


def _unresolved(prepared: Prepared, end: newton.State) -> Bool[Array, " features"]:
    """The features that matter in the rounding error of the model's scores, if it is too large."""
    errors = epsilon() * end.point[:, :-1] * xp.hypot(end.preconditioner.size, prepared.origin)
    cost = (end.preconditioner.curvature * prepared.problem.present) @ xp.square(errors)
    if isinstance(end.preconditioner, Factored) and len(end.point) > 1:
        least = end.preconditioner.least
        # Rounding may have ended the descent while an outlier's noise still hid a large gradient.
        left = (xp.square(end.gradient) * (least > 0) / positive_or_one(least))[:, :-1].sum(0)
        cost += left / 4 * (end.far & ~end.separating.any())
    large = end.converged & (cost.sum() > _UNRESOLVED_SHARE * xp.abs(prepared.state.loss))
    return large & (cost > cost.max(initial=0) / 100)
