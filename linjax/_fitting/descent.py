"""The training loop: gradient, update, and on to the next batch."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from .._backend import float_dtype, is_eager
from .._core.running import run
from .._data.rows import AbstractRows
from .._data.traced import TracedRows
from . import progress
from .feeds import Feed, Resident
from .optimizers import Optimizer

# The most steps in one eager run of the compiled loop, which so serves any number of steps.
_STRETCH = 4096


class TrainState(eqx.Module):
    """Where a call of `train` stopped. It holds only arrays, so Equinox can serialise it.

    Attributes:
        step: How many steps have been taken, which also fixes the place in the data.
        parameters: The trained leaves of the model, as the optimiser left them.
        optimizer_state: The optimiser's own state.

    Example:
        ```python
        settings = dict(optimizer=optax.lbfgs(), steps=200, l2=1e-2)
        first = lj.train(lj.LogisticRegression(4, 3), X, y, **settings)
        second = lj.train(first.model, X, y, state=first.state, **settings)
        ```
    """

    step: Int[Array, ""]
    parameters: PyTree
    optimizer_state: optax.OptState


class Objective(NamedTuple):
    """A model's loss as a function of its trained leaves."""

    frozen: PyTree
    keywords: dict[str, Any]

    def loss(self, parameters: PyTree, rows: AbstractRows) -> Float[Array, ""]:
        return eqx.combine(parameters, self.frozen)._loss(rows, **self.keywords)


@functools.partial(jax.jit, static_argnums=1)
def start(parameters: PyTree, optimizer: Optimizer) -> TrainState:
    """The state before the first step."""
    parameters = jax.tree.map(lambda a: a.astype(float_dtype()), parameters)
    state = TrainState(jnp.int32(0), parameters, optimizer.init(parameters))
    # A weak type would turn strong in the first step, and compile the loop a second time.
    return jax.tree.map(lambda a: jnp.asarray(a, jnp.asarray(a).dtype), state)


def _step(
    state: TrainState, feed: Resident, objective: Objective, optimizer: Optimizer
) -> tuple[TrainState, Float[Array, ""]]:
    rows, share = feed.batch(state.step)

    def counted(parameters: PyTree) -> Array:
        return share * objective.loss(parameters, rows)

    value, gradient = jax.value_and_grad(counted)(state.parameters)
    updates, optimizer_state = optimizer.update(
        gradient,
        state.optimizer_state,
        state.parameters,
        value=value,
        grad=gradient,
        value_fn=counted,
    )
    parameters = optax.apply_updates(state.parameters, updates)
    return TrainState(state.step + 1, parameters, optimizer_state), value / share


def _scanned(
    state: TrainState,
    feed: Resident,
    objective: Objective,
    optimizer: Optimizer,
    steps: int,
    bar: Any,
) -> tuple[TrainState, Array]:
    # A derivative then keeps the parameters of each step, and not an array for each row.
    step = jax.checkpoint(lambda s: _step(s, feed, objective, optimizer), prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]

    def body(state: TrainState, done: Array) -> tuple[TrainState, Array]:
        state, loss = step(state)
        if bar is not None:
            progress.show_from_loop(bar, done, steps, loss)
        return state, loss

    return lax.scan(body, state, None if bar is None else jnp.arange(1, steps + 1), length=steps)


def _stretch(
    _: TracedRows,
    state: TrainState,
    feed: Resident,
    objective: Objective,
    optimizer: Optimizer,
    steps: Array,
) -> tuple[TrainState, Array]:
    def body(i: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
        state, loss = _step(carry[0], feed, objective, optimizer)
        return state, lax.dynamic_update_index_in_dim(carry[1], loss, i, 0)

    return lax.fori_loop(np.int32(0), steps, body, (state, jnp.zeros(_STRETCH, float_dtype())))


def descend(
    state: TrainState, feed: Feed, objective: Objective, optimizer: Optimizer, steps: int, bar: Any
) -> tuple[TrainState, Float[Array, " steps"]]:
    """Take `steps` steps, and give the loss before each."""
    if not is_eager():
        assert isinstance(feed, Resident)
        return _scanned(state, feed, objective, optimizer, steps, bar)
    history, done = np.full(steps, np.nan, float_dtype()), 0
    longest = _STRETCH if bar is None else min(progress.stride(steps), _STRETCH)
    stretches = feed.stretches(int(state.step), longest)
    with progress.shown(bar, steps) as show:
        while done < steps:
            part, count = next(stretches)
            count = min(count, steps - done)
            state, losses = run(
                _stretch, part.rows, state, part, objective, optimizer, np.int32(count)
            )
            history[done : done + count] = np.asarray(losses)[:count]
            done += count
            show(done, history[done - 1])
            if np.isnan(history[done - 1]) and _is_lost(state):
                break
    return state, jax.device_put(history)


def _is_lost(state: TrainState) -> bool:
    """A NaN loss alone isn't the end: an optimiser may skip that step."""
    return any(np.isnan(leaf).any() for leaf in jax.tree.leaves(state.parameters))
