"""Under an `l1` penalty most weights are zero, so the descent needs only some of the columns.

Those are the columns in use, and the others whose slopes most exceed their penalties. The descent
runs on a copy of them, and one pass over all the columns shows whether any other should join.
"""

import dataclasses
from typing import Any, NamedTuple

from jaxtyping import Array, Float, Int

from .._backend import known, single_threaded_blas, xp
from .._data.rows import AbstractRows
from . import lasso, newton
from .diagonal import Diagonal
from .family import Point
from .problem import Problem

# Fewer columns than this save no time.
_FEWEST = 256
# For each column in use, a set has room for this many that violate optimality, and this many more.
_GROWTH, _SPARE = 4, 0.4
# While the columns that wait to join are over this share of those in use, a descent takes only
# this many steps.
_MANY, _ROUGH_STEPS = 0.1, 3


class WorkingSet(NamedTuple):
    """Some terms, of which the bias is the last; their `rows` and `hessian`; and every gradient."""

    terms: Int[Array, " chosen"]
    rows: AbstractRows
    hessian: lasso.Hessian
    gradient: Point


def descend(
    rows: AbstractRows,
    problem: Problem,
    limits: newton.Limits,
    state: newton.State,
    kept: WorkingSet | None = None,
) -> tuple[newton.State, WorkingSet | None]:
    """`newton.descend`, and the working set that it ended with, to be `kept` for a nearby problem.

    A trace can't choose shapes by values, so there the descent has all the columns.
    """
    if problem.l1 is None or not known(state.more) or rows.width <= 2 * _FEWEST:
        return newton.descend(rows, problem, limits, state), None
    with single_threaded_blas():  # Products outside the passes are too small to share.
        return _in_rounds(rows, problem, limits, state, kept)


def _in_rounds(
    rows: AbstractRows, problem: Problem, limits: newton.Limits, state: Any, kept: Any
) -> tuple[newton.State, WorkingSet | None]:
    """Descend in a working set, and renew it, until no column outside violates optimality."""
    null, point, steps, rough = state.point, state.point + state.step, 0, True
    if kept is None:
        loss, gradient = problem.evaluate(problem.at(rows, point), point)
        if not loss <= state.loss and point[:, :-1].any():
            return _in_rounds(rows, problem, limits, state._replace(step=0 * null), None)
    else:
        gradient = kept.gradient
    end, paused = None, False
    while True:
        excess = _excess(problem, point, gradient)
        waiting = excess > 1
        if kept is not None:
            waiting[kept.terms] = False
        if end is not None and not (waiting.any() if end.converged else paused):
            return end, kept
        used, left = xp.isinf(excess).sum(), limits._replace(max_steps=limits.max_steps - steps)
        # From here the set only grows, so that no column can come and go for ever.
        if kept is not None and not rough:
            excess[kept.terms] = xp.inf
        if kept is None or waiting.any():
            count = used + min((excess > 1).sum() - used, _GROWTH * used) + _SPARE * used
            terms = _greatest(excess, max(int(count), xp.isinf(excess).sum() + 1, _FEWEST))
            if 2 * len(terms) > rows.width:
                end = newton.descend(rows, problem, left, state._replace(step=point - null))
                return end._replace(steps=end.steps + steps), None
            kept = _working_set(rows, problem, state.preconditioner, terms, gradient)
        rough = rough and waiting.sum() > _MANY * used and left.max_steps > _ROUGH_STEPS
        left = left._replace(max_steps=_ROUGH_STEPS) if rough else left
        end, hessian = _descend_within(kept, problem, left, state, point)
        point, steps = end.point, steps + max(end.steps, 0)
        paused = rough and end.steps == _ROUGH_STEPS
        gradient = problem.evaluate(problem.at(rows, point), point)[1]
        end = end._replace(steps=steps, gradient=gradient)
        kept = kept._replace(hessian=hessian, gradient=gradient)


def _excess(problem: Problem, point: Point, gradient: Point) -> Float[Array, " terms"]:
    """Each term's greatest slope over its penalty; infinite if it is in use or has no penalty."""
    ratio = xp.abs(problem.free(gradient)).max(0) / problem.l1
    return xp.where(point.any(0) | (problem.l1 == 0), xp.inf, ratio)


def _greatest(values: Array, count: int) -> Int[Array, " chosen"]:
    """The places of the `count` greatest values that are not 0, and of any that tie with them."""
    least = xp.partition(values, -count)[-count] if count < len(values) else 0
    return xp.flatnonzero((values >= least) & (values > 0))


def _working_set(
    rows: AbstractRows, problem: Problem, whole: Any, terms: Array, gradient: Point
) -> WorkingSet:
    rows, old = rows.columns(terms[:-1]), whole.diagonal
    diagonal = Diagonal.empty(len(gradient), old.scale[terms[:-1]], old.uniform, rows.sparse)
    return WorkingSet(terms, rows, lasso.Hessian.empty(rows, problem.family, diagonal), gradient)


def _descend_within(
    kept: WorkingSet, problem: Any, limits: newton.Limits, state: Any, start: Point
) -> tuple[newton.State, Any]:
    """The descent in the working set's terms, told in all the terms; and its own Hessian."""
    terms, count = kept.terms, start.shape[1]

    def among_all(values: Array) -> Array:
        full = xp.zeros((*values.shape[:-1], count), values.dtype)
        full[..., terms] = values
        return full

    parts = {name: getattr(problem, name)[terms] for name in ("l2", "l1", "movable")}
    problem = dataclasses.replace(problem, **parts)
    first = newton.begin(state.point[:, terms], state.loss, start[:, terms], kept.hessian)
    end = newton.descend(kept.rows, problem, limits, first)
    hessian, whole = end.preconditioner, state.preconditioner
    size = among_all(xp.append(hessian.size, 0))[:-1]
    diagonal = dataclasses.replace(whole.diagonal, size=size, curvature=hessian.curvature)
    whole = dataclasses.replace(whole, diagonal=diagonal, spent=xp.inf)
    point, separating = among_all(end.point), among_all(end.separating)
    return end._replace(point=point, separating=separating, preconditioner=whole), hessian
