"""The compiled half of the eager runner: loops over the tiles of one chunk."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .chunks import Chunk
from .device import masked, merge_range, visit, window, write_range
from .rows import Block, Stage, add, as_pytree, run_stages, tile_rows

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiles:
    """A chunk's rows inside a compiled function, with the passes and loops of `AbstractRows`."""

    chunk: Chunk
    stages: tuple[Stage, ...]
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    width: int = dataclasses.field(metadata={"static": True})

    @property
    def capacity(self) -> int:
        """The chunk's rows: a power of two, before the slack that alignment adds."""
        return 1 << ((len(self.chunk.data.x) // math.prod(self.shape)).bit_length() - 1)

    @property
    def live(self) -> slice:
        """The rows that count, of a chunk that is not traced."""
        return slice(*np.asarray(self.chunk.bounds)[1:].tolist())

    def _length(self, least: int) -> int:
        # Much of a small chunk may be padding, which is worth skipping if the rows are long.
        most = self.capacity // 8 if self.width > 128 and self.capacity <= 2048 else self.capacity
        return min(max(min(tile_rows(self.width), max(most, 64)), least), self.capacity)

    def _tile(self, i: Any, length: int) -> Block:
        (skip, start, stop), columns = self.chunk.bounds, math.prod(self.shape)
        x = window(self.chunk.data.x, skip + i * length * columns, length * columns)
        block = Block(
            x.reshape(length, *self.shape), *window(self.chunk.data[1:], i * length, length)
        )
        index = i * length + jnp.arange(length)
        return masked(block, (index >= start) & (index < stop))

    def _in_use(self, length: int) -> tuple[Array, Array]:
        """The range of the tiles that have live rows."""
        _, start, stop = self.chunk.bounds
        return lax.div(start, np.int32(length)), lax.div(stop + (length - 1), np.int32(length))

    def reduce(
        self, function: Callable[..., T], args: Any, *, merge: Callable[[T, T], T], least: int
    ) -> T:
        length = self._length(least)

        def part(i: Any) -> T:
            return visit(function, self.stages, self._tile(i, length), args)

        return (
            part(0) if length == self.capacity else merge_range(part, merge, *self._in_use(length))
        )

    def map(self, function: Callable[..., Any], args: Any) -> Any:
        """A value for each row that there is room for, live or not."""
        length = self._length(0)

        def part(i: Any) -> tuple[Any, Any]:
            return i * length, visit(function, self.stages, self._tile(i, length), args)

        if length == self.capacity:
            return part(0)[1]
        return write_range(part, self.capacity, *self._in_use(length))

    def fold(self, state: T, *, step: Callable[[T, Block], T], length: int) -> T:
        """Take `state` through `step(state, block)` for each `length` rows in turn."""
        length = min(length, self.capacity)

        def advance(i: Array, state: T) -> T:
            return step(state, run_stages(self.stages, self._tile(i, length)))

        return lax.fori_loop(*self._in_use(length), advance, state)

    def sum(self, function: Callable[..., T], *args: Any, least: int = 0) -> T:
        return self.reduce(as_pytree(function), args, merge=add, least=least)

    loop = staticmethod(lax.while_loop)

    def when(self, needed: Array, work: Callable[[], T], otherwise: T) -> T:
        return lax.cond(needed, work, lambda: otherwise)
