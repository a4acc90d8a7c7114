"""The training loop: gradient, update, and on to the next batch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Int, PyTree

from .._backend import call_traced, float_dtype, is_host, scan, stop_gradient, tracing, when
from . import progress
from .feeds import Feed, Resident, weight_of
from .objective import Objective
from .optimizers import Optimizer, moving

# The most steps in one run of the compiled loop from the host, which so serves any number of steps.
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


class Descent(NamedTuple):
    """How the steps ended.

    Attributes:
        history: The loss before each step.
        parameters: Those to predict with.
        slope: Their loss and gradient on all the data, as constants.
    """

    state: TrainState
    history: Any
    parameters: PyTree
    slope: Any


def descend(
    parameters: PyTree,
    state: TrainState | None,
    feed: Feed,
    objective: Objective,
    optimizer: Optimizer,
    steps: int,
    bar: Any,
) -> Descent:
    """Take `steps` steps from `state`, or if there is none, from `parameters`."""
    form = jax.eval_shape(functools.partial(_start, optimizer), parameters)
    if state is not None and not (isinstance(state, TrainState) and _form(state) == _form(form)):
        raise ValueError(
            "state must be the `state` of a solution that train gave for the same model, "
            "trainable leaves, kind of optimiser and precision."
        )
    if is_host():
        fresh = state is None
        state = _blank(form, parameters) if state is None else state
        return _from_host(state, fresh, feed, objective, optimizer, steps, bar)
    assert isinstance(feed, Resident)
    # A derivative then keeps the parameters of each step, and not an array for each row.
    step = jax.checkpoint(_stepper(feed, objective, optimizer), prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]

    def body(state: TrainState, done: Array) -> tuple[TrainState, Array]:
        state, loss = step(state)
        if bar is not None:
            progress.show_from_loop(bar, done, steps, loss)
        return state, loss

    state = _start(optimizer, parameters) if state is None else state
    state, history = scan(body, state, jnp.arange(1, steps + 1))
    parameters = optimizer.result(state.parameters, state.optimizer_state)
    return Descent(
        state, history, parameters, _slope(*stop_gradient((feed, objective, parameters)))
    )


def _form(tree: PyTree) -> Any:
    return jax.tree.structure(tree), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]


@tracing
def _start(optimizer: Optimizer, parameters: PyTree) -> TrainState:
    state = TrainState(jnp.int32(0), *optimizer.init(parameters))
    # A weak type would turn strong in the first step.
    return jax.tree.map(lambda a: jnp.asarray(a, jnp.asarray(a).dtype), state)


def _stepper(
    feed: Resident, objective: Objective, optimizer: Optimizer
) -> Callable[[TrainState], tuple[TrainState, Array]]:
    """One step, which also gives the loss before it."""
    on_batch = feed.batches()

    def step(state: TrainState) -> tuple[TrainState, Array]:
        usual = feed.usual_weight
        share = 1 if usual is None else on_batch(weight_of, state.step) / usual

        def counted(parameters: PyTree) -> Array:
            loss = functools.partial(objective.loss, parameters, step=state.step)
            return share * on_batch(loss, state.step)

        *moved, value = optimizer.step(counted, state.parameters, state.optimizer_state)
        return TrainState(state.step + 1, *moved), (value / share).astype(float_dtype())

    return step


def _slope(feed: Feed, objective: Objective, parameters: PyTree) -> tuple[Array, PyTree]:
    return feed.mean(Partial(Objective.slope, objective, parameters))


# From the host, one program starts the optimiser, takes any number of steps, and finds the slope.


def _blank(form: TrainState, parameters: PyTree) -> TrainState:
    """The first state, with zeros in place of the optimiser's own. NumPy has no random keys."""

    def zeros(leaf: Any) -> Any:
        return (np if isinstance(leaf.dtype, np.dtype) else jnp).zeros(leaf.shape, leaf.dtype)

    if isinstance(form.parameters, optax.LookaheadParams):
        parameters = optax.LookaheadParams.init_synced(parameters)
    return TrainState(zeros(form.step), parameters, jax.tree.map(zeros, form.optimizer_state))


def _stretch(
    state: TrainState,
    feed: Resident,
    objective: Objective,
    optimizer: Optimizer,
    steps: Array,
    first: Array,
    last: Array | None,
) -> Descent:
    """A run of steps. The `first` run starts the optimiser; the `last` also gives the gradient."""
    step = _stepper(feed, objective, optimizer)

    def body(i: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
        state, loss = step(carry[0])
        return state, lax.dynamic_update_index_in_dim(carry[1], loss, i, 0)

    parameters = moving(state.parameters)
    state = lax.cond(first, lambda: _start(optimizer, parameters), lambda: state)
    state, history = lax.fori_loop(0, steps, body, (state, jnp.zeros(_STRETCH, float_dtype())))
    parameters = optimizer.result(state.parameters, state.optimizer_state)
    if last is None:
        return Descent(state, history, parameters, None)
    measure = functools.partial(_slope, feed, objective, parameters)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(measure))
    return Descent(state, history, parameters, when(last, measure, zeros))


def _from_host(
    state: TrainState,
    fresh: bool,
    feed: Feed,
    objective: Objective,
    optimizer: Optimizer,
    steps: int,
    bar: Any,
) -> Descent:
    history, done, end = np.full(steps, np.nan, float_dtype()), 0, None
    longest = _STRETCH if bar is None else min(progress.stride(steps), _STRETCH)
    with progress.shown(bar, steps) as show:
        for part, most in feed.stretches(int(state.step), longest):
            count = min(most, steps - done)
            first, last = np.bool_(fresh and end is None), np.bool_(done + count == steps)
            flags = np.int32(count), first, last if part is feed else None
            end = call_traced(_stretch, state, part, objective, optimizer, *flags)
            history[done : done + count] = np.asarray(end.history)[:count]
            state, done = end.state, done + count
            if count:
                show(done, history[done - 1])
            if last or (np.isnan(history[done - 1]) and _has_diverged(state)):
                break
    assert end is not None
    slope = end.slope or _slope(feed, objective, end.parameters)
    return Descent(state, history, end.parameters, slope)


def _has_diverged(state: TrainState) -> bool:
    """A NaN loss alone isn't the end: an optimiser may skip that step."""
    return any(np.isnan(leaf).any() for leaf in jax.tree.leaves(state.parameters))
