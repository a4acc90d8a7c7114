"""Join a loader's small batches: each block has a fixed cost, and one alone uses one thread."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import scipy.sparse

from .design import is_sparse
from .rows import Block
from .sparse import HostSparse

# The room in the buffer: a few blocks for each thread.
_ENTRIES, _ROWS = 1 << 22, 1 << 16


def joined(batches: Iterable[Block]) -> Iterator[Block]:
    """The same rows in the same order. Each small batch is copied before the next is asked for.

    Like a loader, this reuses its buffer.
    """
    held: Any = None
    form, filled = None, 0
    for batch in batches:
        size, columns = len(batch.x), math.prod(batch.x.shape[1:])
        room = min(_ENTRIES // max(columns, 1), _ROWS)
        small = size < room // 4 and not is_sparse(batch.x)
        if filled and not (small and _form(batch) == form and filled + size <= room):
            yield _first(held, filled)
            filled = 0
        if not small and size:
            yield batch
        if not (small and size):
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


def concatenate(batches: list[Block]) -> Block:
    """Batches as one. Those without weights or offsets get ones or zeros, if others have any."""

    def field(name: str, default: float) -> Any:
        arrays = [getattr(batch, name) for batch in batches]
        if all(array is None for array in arrays):
            return None
        if is_sparse(arrays[0]):
            return HostSparse(scipy.sparse.vstack([array.matrix for array in arrays], "csr"))
        shape = next(array.shape[1:] for array in arrays if array is not None)
        filled = (
            np.full((len(batch.x), *shape), default) if array is None else array
            for batch, array in zip(batches, arrays, strict=True)
        )
        return np.concatenate(list(filled))

    if len(batches) == 1:
        return batches[0]
    return Block(field("x", 0), field("y", 0), field("weight", 1), field("offset", 0))
