"""Whether training ended at an optimum.

A small gradient doesn't show it: the gradient is also small along a column in small units, and on
the way to infinity when classes are separable. So it only decides whether to look further, at how
much lower the loss could still go.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.tree_util import Partial
from jaxtyping import Array, Float, PyTree

from .._backend import epsilon, loop, when, xp
from .._core.model import AbstractModel, Options
from .._core.running import run
from .._core.solution import Status, code, first_of
from .._data.rows import AbstractRows
from .._models.expansion import BasisExpansion
from .._models.nonlinear import NonlinearDiscriminant
from .._models.perceptron import Perceptron
from .._numerics.guarded import positive_or_one
from .descent import Descent
from .feeds import Feed
from .objective import Objective, has_own_loss

# Past this many columns an exact fit may cost far more than the training did.
_WIDEST = 4096
_CONJUGATE_STEPS = 50
# The gradient is plainly not zero if `sum |parameter * gradient|` is over this share of the loss.
_LARGE_GRADIENT = 1e-2
# A loss may exceed its minimum by this many roundings, or in float64 by this share of itself.
_ROUNDINGS, _LEAST_SHARE = 32, 1e-9
# A smaller loss gets the tolerance of this one, since its minimum may be 0.
_SMALL_LOSS = 0.1


def trained_status(
    rows: AbstractRows,
    feed: Feed,
    objective: Objective,
    end: Descent,
    model: Any,
    loss: Float[Array, ""],
    *,
    whole: bool,
) -> Status:
    """The status of the trained `model`. `whole` says that its usual parameters were trained."""
    built_in, keywords = not has_own_loss(model), objective.keywords
    if built_in and _contains(model, lambda part: isinstance(part, Perceptron)):
        return run(_by_mistakes, rows, model, keywords)
    parameters, gradient = jax.tree.map(xp.asarray, (end.parameters, end.slope[1]))

    def look_further() -> Status:
        narrow = all(max(a.shape, default=1) <= _WIDEST for a in jax.tree.leaves(parameters))
        if built_in and whole and narrow and not _contains(model, _learns_features):
            return run(_by_solving, rows, model, keywords, loss)
        product = Partial(Objective.curvature, objective, end.parameters)
        return _by_curvature(lambda v: feed.mean(Partial(product, v)), gradient, loss)

    change = _dot(*jax.tree.map(xp.abs, (parameters, gradient)))
    return when(
        change <= _LARGE_GRADIENT * xp.maximum(xp.abs(loss), 1), look_further, Status.max_steps
    )


def _contains(model: AbstractModel, test: Callable[[Any], bool]) -> bool:
    """Whether the model, or any model within it, passes `test`."""
    return any(map(test, jax.tree.leaves(model, is_leaf=test)))


def _learns_features(part: Any) -> bool:
    """Whether `train` changes parameters of `part` that `solve` leaves alone."""
    if isinstance(part, NonlinearDiscriminant):
        return not isinstance(part.classifier, AbstractModel)
    return isinstance(part, BasisExpansion) and part.train_basis


def _tolerance(loss: Array) -> Float[Array, ""]:
    """How far a loss may be above its minimum."""
    return max(_ROUNDINGS * epsilon(), _LEAST_SHARE) * xp.maximum(xp.abs(loss), _SMALL_LOSS)


def _by_mistakes(rows: AbstractRows, model: AbstractModel, keywords: dict[str, Any]) -> Status:
    """Zero weights minimise the perceptron's loss, so its condition is that no row is a mistake."""
    return first_of((model._loss(rows, **keywords, mistakes=True) != 0, Status.max_steps))


def _by_solving(
    rows: AbstractRows, model: AbstractModel, keywords: dict[str, Any], loss: Array
) -> Status:
    best = model._solve(rows, Options(), **keywords)
    near = loss - best.model._loss(rows, **keywords) <= _tolerance(loss)
    return first_of(
        (code(best.status) == code(Status.separable), Status.separable),
        (near & (code(best.status) == code(Status.converged)), Status.converged),
        otherwise=Status.max_steps,
    )


class _Iterate(NamedTuple):
    """The state of conjugate gradients. `spare` is the tolerance less the gain found so far."""

    residual: PyTree
    direction: PyTree
    spare: Array
    steps: Array
    more: Array


def _by_curvature(
    hessian_times: Callable[[PyTree], PyTree], gradient: PyTree, loss: Array
) -> Status:
    """Find the gain of a Newton step, `g' H^-1 g / 2`, by conjugate gradients."""

    def step(state: _Iterate) -> _Iterate:
        residual, direction, spare, steps, _ = state
        # The damping keeps rounding errors in a flat direction from counting as a gain.
        product = _plus(hessian_times(direction), epsilon(), direction)
        curvature, before = _dot(direction, product), _dot(residual, residual)
        length = before / positive_or_one(xp.abs(curvature))
        residual = _plus(residual, -length, product)
        after, spare = _dot(residual, residual), spare - length * before / 2
        more = (spare >= 0) & (curvature > 0) & (after > epsilon() * spare)
        direction = _plus(residual, after / positive_or_one(before), direction)
        return _Iterate(
            residual, direction, spare, steps + 1, more & (steps + 1 < _CONJUGATE_STEPS)
        )

    start = _Iterate(gradient, gradient, _tolerance(loss), xp.int32(0), xp.asarray(True))
    spare = loop(lambda state: state.more, step, start).spare
    return first_of((spare >= 0, Status.converged), otherwise=Status.max_steps)


def _dot(a: PyTree, b: PyTree) -> Float[Array, ""]:
    return xp.stack(jax.tree.leaves(jax.tree.map(xp.vdot, a, b))).sum().real


def _plus(a: PyTree, scale: Any, b: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: (a + scale * b).astype(a.dtype), a, b)
