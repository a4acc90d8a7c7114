"""Join a loader's small batches: each chunk has a fixed cost, and one alone uses one thread."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from .rows import Block, tile_rows

_ENTRIES, _ROWS = 1 << 22, 1 << 16


def joined(batches: Iterable[Block]) -> Iterator[Block]:
    """The same rows in the same order. Each small batch is copied before the next is asked for."""
    held, form, filled = None, None, 0
    for batch in batches:
        size, columns = len(batch.x), math.prod(batch.x.shape[1:])
        room = min(_ENTRIES // columns, _ROWS)
        small = size < min(4 * tile_rows(columns), room // 2)
        if held is not None and not (small and _form(batch) == form and filled + size <= room):
            yield _first(held, filled)
            held = None
        if not small:
            yield batch
            continue
        if held is None:
            held, form, filled = _empty(batch, room), _form(batch), 0
        for target, source in zip(held, batch, strict=True):
            if source is not None:
                target[filled : filled + size] = source[:]
        filled += size
    if held is not None:
        yield _first(held, filled)


def _form(batch: Block) -> list[Any]:
    return [(i, array.dtype) for i, array in enumerate(batch) if array is not None]


def _empty(like: Block, rows: int) -> Block:
    return jax.tree.map(lambda a: np.empty((rows, *a.shape[1:]), a.dtype), like)


def _first(block: Block, rows: int) -> Block:
    return jax.tree.map(lambda a: a[:rows], block)
