"""Loops and branches: Python's own on the host, and `jax.lax`'s in a trace."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from .context import is_host, varying

T = TypeVar("T")


def select(condition: Any, on_true: T, on_false: T) -> T:
    """One of two pytrees, by a single flag."""
    if is_host():
        return on_true if condition else on_false
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), on_true, on_false)


def loop(more: Callable[[T], Any], body: Callable[[T], T], state: T) -> T:
    """Apply `body` while `more(state)`. It has no reverse-mode derivative."""
    if not is_host():
        return lax.while_loop(more, lambda state: varying(body(state)), varying(state))
    while more(state):
        state = body(state)
    return state


def scan(step: Callable[[T, Any], tuple[T, Any]], state: T, items: Any) -> tuple[T, Any]:
    """`jax.lax.scan`: take `state` through the leading axis of `items`, and stack the outputs."""
    if not is_host():
        return lax.scan(lambda state, item: varying(step(state, item)), varying(state), items)
    leaves, structure = jax.tree.flatten(items)
    outputs = []
    for item in zip(*leaves, strict=True):
        state, output = step(state, structure.unflatten(item))
        outputs.append(output)
    return state, jax.tree.map(lambda *parts: np.stack(parts), *outputs)


def when(needed: Any, work: Callable[[], T], otherwise: T) -> T:
    """`work()` if `needed`. Unlike `lax.cond`, free under `vmap` when no member needs it."""
    if is_host():
        return work() if needed else otherwise
    # A loop of one turn would not do: XLA lifts out of it all that no turn changes.
    return lax.cond(
        _in_any_member(needed),
        lambda: varying(select(needed, work(), otherwise)),
        lambda: varying(jax.tree.map(jnp.asarray, otherwise)),
    )


@custom_vmap
def _in_any_member(flag: jax.Array) -> jax.Array:
    return flag


@_in_any_member.def_vmap
def _in_any_member_vmap(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return _in_any_member(flags.any()), False
