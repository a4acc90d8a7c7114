"""A progress bar that a compiled loop can move, since all that it needs of the bar is a number."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

_REDRAWS = 100
_BARS: dict[int, Any] = {}
_NUMBERS = itertools.count()


def new_bar() -> np.int32:
    """The number of a bar, which appears when it is first shown at step 0."""
    return np.int32(next(_NUMBERS))


def stride(steps: int) -> int:
    """How many steps pass between two redraws."""
    return max(steps // _REDRAWS, 1)


def _show(bar: Any, done: Any, steps: Any, loss: Any = None) -> None:
    """Move a bar to `done` of `steps`, and close it at the end."""
    from tqdm.auto import tqdm  # Slow to import, and seldom wanted.

    number, done = int(bar), int(done)
    if done == 0:
        _BARS[number] = tqdm(total=int(steps), desc="train", unit="step")
    if number in _BARS:  # Under vmap, each fit reports the last step.
        if loss is not None:
            _BARS[number].set_postfix(loss=float(loss), refresh=False)
        _BARS[number].update(done - _BARS[number].n)
    if done == steps:
        _close(bar)


def _close(bar: Any) -> None:
    if int(bar) in _BARS:
        _BARS.pop(int(bar)).close()


@contextlib.contextmanager
def shown(bar: Any, steps: int) -> Iterator[Callable[[int, Any], None]]:
    """For a Python loop: a function of the steps done and the loss, which moves the bar, if any."""
    if bar is None:
        yield lambda done, loss: None
        return
    _show(bar, 0, steps)
    try:
        yield lambda done, loss: _show(bar, done, steps, loss)
    finally:
        _close(bar)


def show_from_loop(bar: Any, done: Array, steps: int, loss: Array) -> None:
    """Move a bar, now and then, from inside a compiled loop."""
    lax.cond(done == 1, lambda: jax.debug.callback(_show, bar, 0, steps), lambda: None)
    due = jnp.logical_or(done % stride(steps) == 0, done == steps)
    lax.cond(due, lambda: jax.debug.callback(_show, bar, done, steps, loss), lambda: None)
