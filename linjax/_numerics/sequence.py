"""A fold over the rows one after another, for rules whose result depends on their order.

A row of weight 3 is visited three times, each at its own place in the order, just as three copies
of it would be. A row of weight 2.5 is visited three times too, with weight 2.5 / 3.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Float, Int

from linjax._numerics.unported import jitted

from .._backend import float_dtype
from .._data.host import HostRows
from .._data.rows import AbstractRows, Block, add
from .._data.traced import TracedRows
from .shuffle import shuffled
from .unported import Chunk, Tiles, chunks

T = TypeVar("T")
Fold = Callable[[T], T]

_SEED = np.uint32(1957)
# Weights that add up to more visits than both of these are spread over fewer, heavier visits.
_VISITS, _VISITS_PER_ROW = 2**20, 16
_TILE_ENTRIES = 1 << 16
_ORDER_LENGTHS = (2048, 32768)


def folding(rows: AbstractRows, step: Callable[[T, Block], T], *, shuffle: bool) -> Fold[T]:
    """A function that takes a state through `step(state, block)` for all the rows, in one order.

    With `shuffle` the order is a fixed pseudo-random one, within each batch if there are batches.
    """
    if isinstance(rows, HostRows):
        return _on_host(rows, step, shuffle)
    assert isinstance(rows, TracedRows)
    return _on_device(rows, step, shuffle)


def row_by_row(step: Callable[[T, Block], T], state: T, block: Block) -> T:
    """Take `state` through `step(state, row)` for each row of a block."""

    def loop(state: T, block: Block) -> T:
        return lax.scan(lambda state, row: (step(state, row), None), state, block)[0]

    if jax.default_backend() != "cpu":
        return loop(state, block)

    # XLA starts a kernel for each operation on each row, unless it is told to make the loop one.
    @sequential_vmap
    def kernel(state: T, block: Block) -> Any:
        result = jax.jit(loop)(state, block)
        return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")

    return kernel(state, block)


def products(
    weight: Float[Array, "outputs features"], x: Float[Array, " features"]
) -> Float[Array, " outputs"]:
    """`weight @ x`, for use in `row_by_row`.

    XLA hands a plain product or sum to a library, which can't be called from within one kernel, or
    makes a slow tree of it. Two sums at once stay one vectorised loop, so add a second, of zeros.
    """
    terms, zero = weight * x, np.zeros((), x.dtype)
    total, nothing = lax.reduce((terms, terms * 0), (zero, zero), add, (1,))
    return total + nothing


def _visits(weight: Float[Array, " rows"]) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    """How often each row is visited, and with what weight. For NumPy and JAX arrays alike."""
    xp, usable = weight.__array_namespace__(), (weight > 0) & (weight < np.inf)
    positive = xp.where(usable, weight, 0)
    most = xp.clip(_VISITS_PER_ROW * usable.sum(dtype=weight.dtype), _VISITS, 2**30)
    count = xp.maximum(xp.ceil(positive / xp.maximum((positive / most).sum(), 1)), 1)
    return (count * (weight != 0)).astype(np.int32), weight / count


def _length(width: int) -> int:
    """The rows in a block: a power of two, and few enough to stay in a core's own cache."""
    return min(max(_TILE_ENTRIES >> width.bit_length(), 8), 4096)


def _on_device(rows: TracedRows, step: Callable[[T, Block], T], shuffle: bool) -> Fold[T]:
    total, ends = rows.size, None
    if rows.data.weight is not None:
        counts, weight = _visits(jnp.asarray(rows.data.weight, float_dtype()))
        rows = dataclasses.replace(rows, data=rows.data._replace(weight=weight))
        ends = jnp.cumsum(counts)
        total = ends[-1]
    length = min(_length(rows.width), rows.size)

    def visit(i: Array, state: T) -> T:
        places = i * length + jnp.arange(length)
        index = shuffled(places, total, _SEED) if shuffle else places
        index = index if ends is None else jnp.searchsorted(ends, index, side="right")
        return step(state, rows.take(index, places < total).whole())

    return lambda state: lax.fori_loop(0, -(-total // length), visit, state)


def _on_host(rows: HostRows, step: Callable[[T, Block], T], shuffle: bool) -> Fold[T]:
    fold, length = jitted(Tiles.fold, ("step", "length"), "full"), _length(rows.width)

    def through(loaded: Iterable[Chunk], state: T) -> T:
        for chunk in loaded:
            previous, state = state, fold(rows.tiles(chunk), state, step=step, length=length)
            jax.block_until_ready(previous)  # The next chunk is loaded meanwhile, and no more.
        return jax.block_until_ready(state)  # A loader may then reuse its buffer.

    def through_batches(state: T) -> T:
        for batch in rows.batches:
            state = through(_loading(_in_order(batch, shuffle)), state)
        return state

    if rows.size is None:
        return through_batches
    ordered = dataclasses.replace(rows, batches=(_in_order(rows.data, shuffle),), loaded=None)
    if len(ordered.data.x) <= max(rows.size, _VISITS // rows.width):
        ordered = ordered.retained()
    return lambda state: through(ordered.loaded or _loading(ordered.data), state)


def _loading(data: Block) -> Iterator[Chunk]:
    return map(chunks.load, chunks.spans(data))


def _in_order(data: Block, shuffle: bool) -> Block:
    """One row for each visit, with the features left where they are."""
    if data.weight is None:
        return chunks.pick(data, _order(len(data.x))) if shuffle else data
    with np.errstate(all="ignore"):  # The tally reports a bad weight.
        counts, weight = _visits(np.asarray(data.weight, float_dtype()))  # pyright: ignore[reportArgumentType]
    index = np.repeat(np.arange(len(counts)), counts)
    return chunks.pick(
        data._replace(weight=weight), index[_order(len(index))] if shuffle else index
    )


def _order(count: int) -> np.ndarray:
    length = _ORDER_LENGTHS[count > _ORDER_LENGTHS[0]]
    starts = range(0, max(count, 1), length)
    return np.concatenate([_part_of_order(start, count, length) for start in starts])[:count]


@functools.partial(jax.jit, static_argnums=2)
def _part_of_order(start: Any, count: Any, length: int) -> Int[Array, " length"]:
    return shuffled(start + jnp.arange(length), count, _SEED)
