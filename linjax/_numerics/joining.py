"""Join a loader's small batches: each chunk has a fixed cost, and one alone uses one thread."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from .rows import Block

_ENTRIES, _ROWS = 1 << 22, 1 << 16


def joined(batches: Iterable[Block]) -> Iterator[Block]:
    """The same rows in the same order. Each small batch is copied before the next is asked for.

    Like a loader, this reuses its buffer.
    """
    held: Any = None
    form, filled = None, 0
    for batch in batches:
        size, columns = len(batch.x), math.prod(batch.x.shape[1:])
        room = min(_ENTRIES // columns, _ROWS)
        small = size < room // 4
        if filled and not (small and _form(batch) == form and filled + size <= room):
            yield _first(held, filled)
            filled = 0
        if not small:
            yield batch
            continue
        if _form(batch) != form:
            held, form = _empty(batch, room), _form(batch)
        for target, source in zip(held, batch, strict=True):
            if source is not None:
                target[filled : filled + size] = source[:]
        filled += size
    if filled:
        yield _first(held, filled)


def _form(batch: Block) -> list[Any]:
    return [(i, array.dtype, array.shape[1:]) for i, array in enumerate(batch) if array is not None]


def _empty(like: Block, rows: int) -> Block:
    return jax.tree.map(lambda a: np.empty((rows, *a.shape[1:]), a.dtype), like)


def _first(block: Block, rows: int) -> Block:
    return jax.tree.map(lambda a: a[:rows], block)
