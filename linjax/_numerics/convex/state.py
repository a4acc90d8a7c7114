"""What a descent carries from one step to the next."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .curvature import Hessian
from .directions import Memory
from .plan import Plan
from .problem import Linear, Point, Problem

Scalar = Float[Array, ""]


class Limits(NamedTuple):
    """When to stop."""

    max_steps: Int[Array, ""]
    tol: Scalar
    baseline: Scalar
    """The loss of the best model without features."""
    doubt: Scalar
    """The decrement under which a flat step may be a sign of no minimum; 0 if there must be one."""


class Position(NamedTuple):
    """The best point so far."""

    point: Point
    loss: Scalar
    gradient: Point
    curvature: Float[Array, " outputs"]
    steps: Int[Array, ""]
    """-1 until the first point has been evaluated."""


class Search(NamedTuple):
    """The line from the position that is being tried, and what is known of the end."""

    direction: Point
    length: Scalar
    trial: Linear
    decrement: Scalar
    """Twice the loss that the quadratic model expects the whole step to gain."""
    converged: Bool[Array, ""]
    paused: Bool[Array, ""]
    """Whether it counts as converged only because the step is flat."""
    doubtful: Bool[Array, ""]
    """Whether it has ended where there may be no minimum."""
    more: Bool[Array, ""]


class History(NamedTuple):
    """What quasi-Newton steps remember."""

    memory: Memory
    loss: Scalar
    steps: Int[Array, ""]
    """The position's, when the Hessian was last measured. The loss is infinite before that."""
    level: Scalar
    """The mean logarithm of the decrements since then, each weighted by its age."""


class State(NamedTuple):
    position: Position
    search: Search
    history: History | None
    hessian: Hessian
    """Its inverse root, unless there is an `l1` penalty."""


def begin(problem: Problem, plan: Plan, fallback: Point, loss: Scalar, start: Point) -> State:
    """Try `start`, and retreat toward `fallback` while it does worse than that one's `loss`."""
    zero, (outputs, size) = jnp.zeros_like(loss), start.shape
    position = Position(
        fallback, loss, jnp.zeros_like(start), jnp.zeros_like(start[:, 0]), jnp.int32(-1)
    )
    search = Search(
        start - fallback,
        zero + 1,
        problem.frame.weights(start),
        zero,
        converged=jnp.array(False),
        paused=jnp.array(False),
        doubtful=jnp.array(False),
        more=jnp.isfinite(loss),
    )
    history = None
    if not plan.exact:
        history = History(Memory.empty(start), zero + jnp.inf, jnp.int32(0), zero)
    shapes = {"coupled": (1, start.size, start.size), "blocks": (outputs, size, size)}
    return State(
        position, search, history, jnp.zeros(shapes.get(plan.kind, start.shape), start.dtype)
    )


def solved(state: State, minimum: Point, problem: Problem) -> State:
    """The end of a descent from its `begin`, if the Hessian is the identity and `minimum` known."""
    direction, true = minimum - state.position.point, jnp.array(True)
    search = state.search._replace(
        direction=direction,
        trial=problem.frame.weights(minimum),
        decrement=(direction**2).sum(),
        converged=true,
        more=~true,
    )
    return state._replace(search=search, hessian=jnp.ones_like(state.hessian))
