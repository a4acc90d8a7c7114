"""From rows to the optimum: measure the features, choose coordinates, descend, check."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from ..._backend import compiled, is_eager, select
from ..._data.limits import MAX_ENTRIES
from ..._data.rows import AbstractRows, Block
from .. import wide
from ..covariance import Blend
from ..moments import target_sums
from ..regrouping import with_indicators
from ..whitening import whiten
from . import implicit
from .implicit import Inverse, Optimum
from .plan import Plan, choose, scouting
from .preparation import Task, prepare
from .problem import Linear
from .separation import descend_or_diverge


class Minimum(NamedTuple):
    """The optimum of the scores `weight @ x + bias`, and how the search for it ended."""

    weight: Float[Array, "outputs features"]
    bias: Float[Array, " outputs"]
    loss: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    unbounded: Bool[Array, ""]
    """Whether the loss has no minimum, because the scores of some rows can grow without end."""
    finite: Bool[Array, ""]
    """Whether the features are."""
    counts: Float[Array, " classes"]


class _End(NamedTuple):
    """Where a descent ended, in a form that doesn't depend on its plan."""

    optimum: Optimum
    loss: Float[Array, ""]
    """Before the last step, which has a `length` and a `decrement`."""
    length: Float[Array, ""]
    decrement: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    present: Bool[Array, " outputs"]
    finite: Bool[Array, ""]
    counts: Float[Array, " classes"]


def minimise(rows: AbstractRows, task: Task) -> Minimum:
    """Minimise `mean family(weight @ x + bias) + l2/2 |weight|^2 + l1 |weight|_1`.

    The result is differentiable.
    """
    if is_eager():
        end, _ = _find(rows.retained(), task)
        return _minimum(end.optimum.at, end, task.l1)
    end, inverse = _find(*lax.stop_gradient((rows, task)))
    at = implicit.differentiable(task.family, end.optimum, inverse, (rows, task.l2, task.l1))
    return _minimum(at, end, task.l1)


@compiled
def _minimum(at: Linear, end: _End, l1: Any) -> Minimum:
    bias = at.bias - at.weight @ end.optimum.center
    if l1 is not None and len(bias) > 1:  # Such weights don't sum to zero over the classes.
        bias -= jnp.where(end.present, bias, 0).sum() / end.present.sum()
    loss = end.loss - end.converged * jnp.clip(end.length * end.decrement / 2, 0, end.loss)
    steps, unbounded = end.steps + end.converged, end.optimum.unbounded
    return Minimum(at.weight, bias, loss, steps, end.converged, unbounded, end.finite, end.counts)


def _size(rows: AbstractRows) -> int:
    """Batches don't tell their size, and are taken to be many."""
    return rows.size or 2**20


def _find(rows: AbstractRows, task: Task) -> tuple[_End, Any]:
    """Among many features, first try whether a penalised problem is easy enough as it is."""
    plan = scouting(_size(rows), rows.width, len(task.start.bias))
    if plan is None or task.l1 is not None or task.family.quadratic or (is_eager() and not task.l2):
        return _in_span(rows, task)
    scouted = _follow(plan, rows, task._replace(known=None))
    easy = scouted[0].converged

    def in_full() -> tuple[_End, Inverse]:
        return _in_span(rows, task._replace(start=_resumed(task.start, scouted[0])))

    if is_eager():
        return scouted if easy else in_full()
    end, inverse = rows.when(~easy, in_full, jax.tree.map(jnp.ones_like, jax.eval_shape(in_full)))
    return select(easy, scouted[0], end), implicit.Either(easy, scouted[1], inverse)


@compiled
def _resumed(start: Linear, end: _End) -> Linear:
    """Where a scout gave up, if it had come near."""
    near = (end.steps > 0) & (end.decrement < 1e-4 * end.loss)
    (weight, bias), center, _ = end.optimum
    return select(near, Linear(weight, bias - weight @ center), start)


def _in_span(rows: AbstractRows, task: Task) -> tuple[_End, Inverse]:
    """A smooth problem has its optimum in the span of the rows, which is small if they are few."""
    if not rows.is_wide or task.l1 is not None or _size(rows) * rows.width > MAX_ENTRIES // 4:
        return _follow(_plan(rows, task), rows, task)
    block = rows.whole()
    centred = wide.centred(block)
    basis, center = wide.any_basis(rows, centred), centred.center
    block, start = _in_row_space(block, task.start, basis, center)
    rows = rows.like(block)
    end, inverse = _follow(_plan(rows, task), rows, task._replace(start=start, known=None))
    optimum = _from_row_space(end.optimum, basis, center)
    return end._replace(optimum=optimum), inverse._replace(basis=basis)


def _plan(rows: AbstractRows, task: Task) -> Plan:
    traits = {"quadratic": task.family.quadratic, "sparse": task.l1 is not None}
    return choose(_size(rows), rows.width, len(task.start.bias), **traits)


def _follow(plan: Plan, rows: AbstractRows, task: Task) -> tuple[_End, Inverse]:
    family, pooled = task.family, plan.whiten or plan.kind != "diagonal"
    if task.known is not None and pooled:
        sums = with_indicators(task.known)
    else:
        targets = Partial(type(family).targets, family)
        sums = target_sums(rows, targets, "pooled" if pooled else "diagonal")
    whitening = whiten(rows, sums, Blend(1.0, task.l2), "preconditioner") if plan.whiten else None
    problem, limits, state, *found = prepare(task._replace(known=None), plan, sums, whitening)
    (position, search, _, hessian), unbounded = descend_or_diverge(
        rows, family, plan, problem, limits, state
    )
    optimum = Optimum(search.trial, problem.frame.center, unbounded)
    last = (position.loss, search.length, search.decrement, position.steps, search.converged)
    return _End(optimum, *last, problem.present, *found), Inverse(problem, hessian)


@compiled
def _in_row_space(block: Block, start: Linear, basis: Array, center: Array) -> tuple[Block, Linear]:
    x = jnp.where((block.weight == 0)[:, None], 0, block.x - center) @ basis.T
    return block._replace(x=x), Linear(start.weight @ basis.T, start.bias + start.weight @ center)


@compiled
def _from_row_space(optimum: Optimum, basis: Array, center: Array) -> Optimum:
    (weight, bias), inner, unbounded = optimum
    return Optimum(Linear(weight @ basis, bias - weight @ inner), center, unbounded)
