"""Whether training ended at an optimum.

A small gradient doesn't show it: the gradient is also small along a column in small units, and on
the way to infinity when classes are separable. So it only decides whether to look further, at how
much lower the loss could still go.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from .._backend import compiled, epsilon, loop, when
from .._core.model import AbstractModel, Options
from .._core.solution import Status, code, first_of
from .._data.rows import AbstractRows, Block
from .._data.traced import TracedRows
from .._models.expansion import BasisExpansion
from .._models.nonlinear import NonlinearDiscriminant
from .._models.perceptron import Perceptron
from .._numerics.guarded import positive_or_one
from .descent import Objective
from .feeds import Feed

# Past this many columns an exact fit may cost far more than the training did.
_WIDEST = 4096
_CONJUGATE_STEPS = 50


def judge(
    rows: AbstractRows,
    feed: Feed,
    objective: Objective,
    parameters: PyTree,
    loss: Float[Array, ""],
    *,
    whole: bool,
) -> Status:
    """The status of finite parameters. `whole` says that they are those that train by default."""
    model = eqx.combine(parameters, objective.frozen)
    if _holds(model, lambda part: isinstance(part, Perceptron)):
        return _if_zero(feed.mean(_mistaken, objective, parameters))
    gradient = feed.mean(_gradient, objective, parameters)

    def by_solving() -> Status:
        best = model._solve(rows, Options(), **objective.keywords)
        return _against(best.status, best.model._loss(rows, **objective.keywords), loss)

    def by_curvature() -> Status:
        def step(search: _Search) -> _Search:
            return search.advanced(feed.mean(_curvature, objective, parameters, search.direction))

        return loop(lambda s: s.more, step, _search(gradient, loss)).status()

    narrow = all(max(a.shape, default=1) <= _WIDEST for a in jax.tree.leaves(parameters))
    solvable = whole and narrow and not _holds(model, _learns_features)
    look = by_solving if solvable else by_curvature
    return when(_is_level(parameters, loss, gradient), look, Status.max_steps)


def _holds(model: AbstractModel, test: Callable[[Any], bool]) -> bool:
    """Whether the model, or any model within it, passes `test`."""
    return any(map(test, jax.tree.leaves(model, is_leaf=test)))


def _learns_features(part: Any) -> bool:
    """Whether `train` changes parameters of `part` that `solve` leaves alone."""
    if isinstance(part, NonlinearDiscriminant):
        return not isinstance(part.classifier, AbstractModel)
    return isinstance(part, BasisExpansion) and part.train_basis


def _allowance(loss: Array) -> Float[Array, ""]:
    """How far a loss may be above its minimum."""
    return max(32 * epsilon(), 1e-9) * jnp.maximum(jnp.abs(loss), 0.1)


def _gradient(rows: TracedRows, objective: Objective, parameters: PyTree) -> PyTree:
    return jax.grad(objective.loss)(parameters, rows)


@compiled
def _is_level(parameters: PyTree, loss: Array, gradient: PyTree) -> Bool[Array, ""]:
    """Whether changing every parameter by a share of itself changes the loss by far less."""
    change = optax.tree.sum(jax.tree.map(lambda p, g: jnp.abs(p * g), parameters, gradient))
    return 1e-2 * jnp.maximum(jnp.abs(loss), 1) >= change


@compiled
def _against(exact: Status, least: Array, loss: Array) -> Status:
    near = loss - least <= _allowance(loss)
    return first_of(
        (code(exact) == code(Status.separable), Status.separable),
        (near & (code(exact) == code(Status.converged)), Status.converged),
        otherwise=Status.max_steps,
    )


# Where `solve` can't tell: the gain of a Newton step, `g' H^-1 g / 2`, by conjugate gradients.


def _curvature(
    rows: TracedRows, objective: Objective, parameters: PyTree, direction: PyTree
) -> PyTree:
    return jax.jvp(lambda p: _gradient(rows, objective, p), (parameters,), (direction,))[1]


def _dot(a: PyTree, b: PyTree) -> Float[Array, ""]:
    return jnp.asarray(optax.tree.vdot(a, b))


class _Search(NamedTuple):
    residual: PyTree
    direction: PyTree
    spare: Float[Array, ""]
    """The allowance, less the gain found so far."""
    steps: Array
    more: Bool[Array, ""]

    @compiled
    def advanced(self, product: PyTree) -> "_Search":
        plus = optax.tree.add_scale
        # The damping keeps rounding errors in a flat direction from counting as a gain.
        product = plus(product, epsilon(), self.direction)
        curvature, before = _dot(self.direction, product), _dot(self.residual, self.residual)
        length = before / positive_or_one(jnp.abs(curvature))
        residual = plus(self.residual, -length, product)
        after, spare = _dot(residual, residual), self.spare - length * before / 2
        direction = plus(residual, after / positive_or_one(before), self.direction)
        more = (spare >= 0) & (curvature > 0) & (after > epsilon() * spare)
        more &= self.steps + 1 < _CONJUGATE_STEPS
        return _Search(residual, direction, spare, self.steps + 1, more)

    @compiled
    def status(self) -> Status:
        return first_of((self.spare >= 0, Status.converged), otherwise=Status.max_steps)


@compiled
def _search(gradient: PyTree, loss: Array) -> _Search:
    return _Search(gradient, gradient, _allowance(loss), jnp.int32(0), jnp.array(True))


# Zero weights minimise the perceptron's loss, so its condition is that no row is a mistake.


def _irregular(block: Block) -> Block:
    position = lax.iota(block.weight.dtype, len(block.weight))
    return block._replace(weight=block.weight * (2 + jnp.sin(position)))


def _mistaken(rows: TracedRows, objective: Objective, parameters: PyTree) -> Float[Array, ""]:
    """Only mistakes have gradients, and under irregular weights no two of them cancel."""
    gradient = _gradient(rows.then(_irregular), objective, parameters)
    return jnp.asarray(optax.tree.sum(jax.tree.map(jnp.abs, gradient)))


@compiled
def _if_zero(mistaken: Array) -> Status:
    return first_of((mistaken == 0, Status.converged), otherwise=Status.max_steps)
