"""Minimise one loss under a sequence of penalties, and reuse what each fit leaves behind."""

import contextlib
import dataclasses
from typing import Any

from jaxtyping import Array

from .._backend import known, single_threaded_blas, xp
from .._data.rows import AbstractRows
from .._numerics.guarded import positive_or_one
from . import newton, working_set
from .family import Point
from .minimise import Minimum, is_imprecise, limits_of, minimise, search
from .preparation import Prepared, Task, with_origin

# The rank of the rows is judged beside the ridge, so again once `l2` changes by this factor.
_DRIFT = 1e4
# Where whitening is possible, a system may take this many products without it.
_MAX_PRODUCTS = 50
# A penalty above any slope, so that every weight is zero.
_HUGE_L1 = 1e30


class Continuation:
    """A stand-in for `minimise`, for tasks that differ only in their penalties.

    A fit starts where the last ones point to, with their measurements of the rows, their
    preconditioner and their working set. In a trace nothing is kept.
    """

    def __init__(self) -> None:
        self._prepared: Any = None
        self._last: Any = None
        self._kept: working_set.WorkingSet | None = None
        self._history: list[tuple[Array, Point]] = []

    def __call__(self, rows: AbstractRows, task: Task) -> Minimum:
        with contextlib.nullcontext() if task.l1 is None else single_threaded_blas():
            return minimise(rows, task, self._search)

    def _search(
        self, rows: AbstractRows, task: Task, factored: bool
    ) -> tuple[Prepared, newton.State]:
        l2, l1 = task.penalties()
        strength = l2 if l1 is None else l2 + l1
        found = (
            self._continued(task, factored, strength) if self._can_reuse(task, factored) else None
        )
        if found is None:
            found = search(rows, task, factored)
            self._prepared, self._kept = found[0], None
        prepared, end = found
        if known(end.converged & ~end.separating.any()):
            point = with_origin(end.point, prepared.origin)
            self._last, self._history = end, [*self._history[-2:], (strength, point)]
        else:
            self._prepared, self._history = None, []
        return found

    def _can_reuse(self, task: Task, factored: bool) -> bool:
        """Whether what was prepared suits the task. A quadratic's whitening holds its ridge."""
        if self._prepared is None or (factored and task.family.quadratic):
            return False
        old, (l2, l1) = self._prepared.problem, task.penalties()
        if l1 is not None or old.l1 is not None:
            return l1 is not None and old.l1 is not None
        return bool(((l2 * _DRIFT >= old.l2) & (old.l2 * _DRIFT >= l2)).all())

    def _continued(
        self, task: Task, factored: bool, strength: Array
    ) -> tuple[Prepared, newton.State] | None:
        """The fit from what is at hand, unless it needs whitening or more precision than that."""
        (l2, l1), old, last = task.penalties(), self._prepared, self._last
        problem = dataclasses.replace(old.problem, l2=l2, l1=l1)
        start = with_origin(self._extrapolated(strength, l1), -old.origin)
        state = newton.begin(old.state.point, old.state.loss, start, last.preconditioner)
        diagonal = factored and not last.preconditioner.sees_correlations
        limits = limits_of(old, task, _MAX_PRODUCTS if diagonal else None)
        state = state._replace(spent=last.spent)
        end, self._kept = working_set.descend(old.rows, problem, limits, state, self._kept)
        prepared = old._replace(problem=problem)
        imprecise = old.rows.in_double() is not old.rows and is_imprecise(task, prepared, end)
        ended = end.converged or end.steps >= limits.max_steps
        return (prepared, end) if ended and not imprecise else None

    def _extrapolated(self, strength: Array, l1: Array | None) -> Point:
        """Go on along the last move, at the pace of the last two. Under `l1`, stop at zero."""
        if len(self._history) < 3:
            return self._history[-1][1]
        strengths, points = zip(*self._history, strict=True)
        earlier, last, coming = xp.diff(xp.stack([*strengths, strength]), axis=0)
        size = xp.append(self._last.preconditioner.size, 1)
        before, move = points[1] - points[0], points[2] - points[1]
        # How the move for each unit of the penalties changed, from the one step to the next.
        pace = _coefficient(move * size, before * size) / positive_or_one(
            _coefficient(last, earlier)
        )
        length = xp.clip(_coefficient(coming, last) * xp.clip(pace, 0.5, None), 0, 1)
        ahead = points[2] + length * move
        return ahead if l1 is None else xp.where((ahead * points[2] > 0) | (l1 == 0), ahead, 0)


def _coefficient(vector: Array, other: Array) -> Array:
    """The multiple of `other` that is nearest to `vector`."""
    return xp.vdot(vector, other) / positive_or_one(xp.vdot(other, other))


def slopes_at_zero(rows: AbstractRows, task: Task) -> Minimum:
    """A stand-in for `minimise` that gives, as each weight, its slope at zero over its `l1`.

    The greatest is the least multiple of `l1` under which all weights are zero.
    """
    found = []

    def remembered(*arguments: Any) -> Any:
        found.extend(search(*arguments))
        return found

    empty = task._replace(start=xp.zeros_like(task.start), l1=_HUGE_L1)
    minimum = minimise(rows, empty, remembered)
    (rows, _, problem, *_), end = found
    slopes = problem.free(problem.evaluate(problem.at(rows, end.point), end.point)[1])
    point = xp.concatenate([slopes[:, :-1] / task.l1, minimum.point[:, -1:]], 1)
    return minimum._replace(point=point)
