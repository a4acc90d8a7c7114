"""Stacks of like pytrees, such as models, and one piece of work on the rows for each of them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax import lax

from .._backend import Boxed
from .host import HostRows
from .rows import AbstractRows

T = TypeVar("T")

# About how many numbers the items of one batch may hold between them.
_BATCH_ENTRIES = 2**24
# About how many rows of a block each item has a copy of.
_BLOCK_ROWS = 4096


def stack(items: Sequence[T]) -> T:
    """Concrete pytrees as one with a leading axis. NumPy does it, since that compiles nothing."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *map(Boxed, items)).value


def item(stacked: T, index: Any) -> T:
    """One pytree of a stack, or a stack of some."""
    return jax.tree.map(lambda leaf: leaf[index], Boxed(stacked)).value


def unstack(stacked: T) -> list[T]:
    """The pytrees of a concrete stack."""
    stacked = jax.device_get(Boxed(stacked)).value
    return [item(stacked, i) for i in range(_length(stacked))]


def _length(stacked: Any) -> int:
    return len(next(filter(eqx.is_array, jax.tree.leaves(stacked))))


def each(
    rows: AbstractRows, function: Callable[[Any], T], stacked: Any, *, batched: bool = True
) -> T:
    """Stack `function(item)`, which makes passes over `rows`, for the items of a stack.

    Host rows take them in turn. Traced rows take them under `vmap`, so that they share each pass,
    in as few equal batches as keep the memory small; or in turn too, if not `batched`.
    """
    if isinstance(rows, HostRows):
        return stack([function(one) for one in unstack(stacked)])
    count = _length(stacked)
    entries = (min(rows.size or 0, _BLOCK_ROWS) + rows.width * (not rows.is_wide)) * rows.width
    most = max(_BATCH_ENTRIES // entries, 1) if batched else 1
    size = max(size for size in range(1, min(most, count) + 1) if count % size == 0)

    def boxed(one: Boxed[Any]) -> Boxed[T]:
        return Boxed(function(one.value))

    if size == count:
        return jax.vmap(boxed)(Boxed(stacked)).value
    # JAX 0.10 can't transpose a scan with an unused result, unless a barrier makes its zeros real.
    return lax.optimization_barrier(
        lax.map(boxed, Boxed(stacked), batch_size=size if size > 1 else None)
    ).value
