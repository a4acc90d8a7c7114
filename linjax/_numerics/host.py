"""The eager runner: Python threads feed chunks of host arrays or batches to a compiled pass.

A thread for each chunk keeps the cores busier than XLA does when it splits one small product.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from . import chunks
from .chunks import Chunk, Span
from .device import DeviceRows
from .joining import joined
from .limits import require_room
from .rows import AbstractRows, Block, Stage, add, as_pytree, bucket, zeroed
from .threads import in_threads
from .tiles import Tiles
from .tracing import compiled, float_dtype, jitted

T = TypeVar("T")

_SMALL_CHUNK = 2**17


def _is_small(tiles: Tiles) -> bool:
    return len(tiles.chunk.data.x) <= _SMALL_CHUNK


def _on_chunk(kernel: Callable[..., T], tiles: Tiles, *args: Any, **static: Any) -> T:
    return jitted(kernel, tuple(static), "some" if _is_small(tiles) else "full")(
        tiles, *args, **static
    )


@compiled
def _merged(a: T, b: T, *, merge: Callable[[T, T], T]) -> T:
    return merge(a, b)


@compiled
def _whole(rows: DeviceRows) -> Block:
    return rows.whole()


def _cleared(block: Block) -> Block:
    """The padding of a chunk is arbitrary."""
    return jax.tree.map(functools.partial(zeroed, block.weight == 0), block)


def _whole_labels(block: Block) -> Block:
    """Chunks carry labels as floats."""
    return block._replace(y=block.y.astype(jnp.int32))


def _add_on_host(a: T, b: T) -> T:
    with np.errstate(all="ignore"):  # A trial step may overflow; its caller looks for that.
        return jax.tree.map(np.add, a, b)


def _pairwise(parts: Iterable[T], merge: Callable[[T, T], T]) -> T:
    """Merge in a balanced tree, holding a logarithmic number of partial results."""
    stack: list[T] = []
    for count, part in enumerate(parts, start=1):
        stack.append(part)
        for _ in range((count & -count).bit_length() - 1):
            stack[-2:] = [merge(*stack[-2:])]
    return functools.reduce(merge, reversed(stack))


@dataclasses.dataclass(frozen=True)
class HostRows(AbstractRows):
    """Rows in NumPy arrays: `batches` is a one-element tuple for data that is all in one array."""

    batches: Iterable[Block]
    shape: tuple[int, ...]
    """The shape of one raw row."""
    width: int
    soft: bool = False
    stages: tuple[Stage, ...] = ()
    loaded: list[Chunk] | None = None

    @property
    def data(self) -> Block:
        """The one batch of data that is in one array."""
        if not isinstance(self.batches, tuple):
            raise ValueError("This needs X as one array, not as batches.")
        return self.batches[0]

    @property
    def size(self) -> int | None:
        return len(self.data.x) if isinstance(self.batches, tuple) else None

    @property
    def is_wide(self) -> bool:
        return self.size is not None and self.size < self.width

    def then(self, stage: Stage, *, width: int | None = None, soft: bool | None = None) -> Self:
        return dataclasses.replace(
            self,
            stages=(*self.stages, as_pytree(stage)),
            width=self.width if width is None else width,
            soft=self.soft if soft is None else soft,
        )

    def tiles(self, chunk: Chunk) -> Tiles:
        return Tiles(chunk, self.stages, self.shape, self.width)

    def _each_chunk(self, function: Callable[[Tiles], T]) -> Iterator[T]:
        if self.loaded is not None:
            yield from in_threads(function, list(map(self.tiles, self.loaded)))
            return

        def load_and_run(span: Span) -> T:
            return function(self.tiles(chunks.load(span)))

        # A loader may reuse its buffer, so one batch is finished before the next is asked for.
        for batch in joined(self.batches) if self.size is None else self.batches:
            yield from in_threads(load_and_run, list(chunks.spans(batch)))

    def reduce(
        self,
        function: Callable[..., T],
        merge: Callable[[T, T], T],
        *args: Any,
        least: int = 0,
    ) -> T:
        work = as_pytree(function)
        parts = self._each_chunk(
            lambda tiles: _on_chunk(Tiles.reduce, tiles, work, args, merge=merge, least=least)
        )
        if merge is add:
            return _pairwise(parts, _add_on_host)
        return _pairwise(parts, functools.partial(_merged, merge=merge))

    def map(self, function: Callable[..., T], *args: Any) -> T:
        work = as_pytree(function)

        def run(tiles: Tiles) -> Any:
            values = _on_chunk(Tiles.map, tiles, work, args)
            return jax.tree.map(lambda a: np.asarray(a)[tiles.live], values)

        def concatenate(*parts: np.ndarray) -> np.ndarray:
            if len(parts) == 1:
                return parts[0]
            shape = (sum(map(len, parts)), *parts[0].shape[1:])
            return np.concatenate(parts, out=chunks.aligned_empty(shape, parts[0].dtype))

        return jax.tree.map(concatenate, *self._each_chunk(run))

    def on_device(self) -> DeviceRows:
        """A copy of these rows for the traced runner, padded to a size bucket."""
        (x, y, weight, offset), size = self.data, len(self.data.x)
        rows, dtype = bucket(size), float_dtype()
        weights = np.zeros(rows, dtype)
        weights[:size] = 1 if weight is None else weight
        y, offset = (a if a is None else chunks.padded(a, rows, dtype) for a in (y, offset))
        data = Block(chunks.padded(x[:], rows, chunks.feature_dtype(x.dtype)), y, weights, offset)
        return DeviceRows(data, self.width, self.soft, self.stages)

    def whole(self) -> Block:
        alternative = "Use LogisticRegression, or train with a batch_size: they read it in blocks."
        require_room("A copy of the data", (len(self.data.x), self.width), alternative)
        return _whole(self.on_device())

    def like(self, block: Block) -> "HostRows":
        shape = block.x.shape[1:]
        rows = HostRows((jax.device_get(block),), shape, shape[0], self.soft).then(_cleared)
        return (rows.then(_whole_labels) if block.y.dtype.kind == "i" else rows).retained()

    def pick(self, index: np.ndarray) -> Self:
        """The rows at `index`, in that order."""
        return dataclasses.replace(self, batches=(chunks.pick(self.data, index),), loaded=None)

    def subset(self, keep: Bool[ArrayLike, " rows"]) -> Self:
        return self.pick(np.flatnonzero(keep))

    def retained(self) -> Self:
        if self.loaded is not None or self.size is None or not _in_memory(self.data.x):
            return self
        loaded = list(in_threads(chunks.load, list(chunks.spans(self.data, kept=True))))
        if jax.default_backend() != "cpu":
            loaded = jax.device_put(loaded)
        return dataclasses.replace(self, loaded=loaded)

    def fused(self, function: Callable[..., T], *args: Any) -> T:
        if self.loaded is None or len(self.loaded) > 1:
            return function(self, *args)
        tiles = self.tiles(self.loaded[0])
        return _on_chunk(function, tiles, *args) if _is_small(tiles) else function(self, *args)

    def loop(self, more: Callable[[T], Bool[Array, ""]], body: Callable[[T], T], state: T) -> T:
        while more(state):
            state = body(state)
        return state

    def when(self, needed: Bool[Array, ""], work: Callable[[], T], otherwise: T) -> T:
        return work() if needed else otherwise


def _in_memory(x: np.ndarray | chunks.LazyArray) -> bool:
    """Whether a copy of `x` takes no more memory than its owner already holds."""
    if isinstance(x, chunks.Picked):
        return _in_memory(x.array)
    return isinstance(x, np.ndarray) and not isinstance(x, np.memmap)
