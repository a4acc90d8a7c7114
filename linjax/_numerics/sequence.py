"""Visits to the rows one after another, for a compiled rule whose result depends on their order.

A row of weight 3 is visited three times, each at its own place in the order, just as three copies
of it would be. A row of weight 2.5 is visited three times too, with weight 2.5 / 3.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._backend import WORKERS, float_dtype, in_threads, xp
from .._backend.context import varying
from .._data.host import HostRows
from .._data.padding import extended, next_power_of_two
from .._data.rows import AbstractRows, Block, add
from .._data.traced import TracedRows
from .shuffle import shuffled

T = TypeVar("T")
Weight = Float[Array, "outputs features"]
Step = Callable[[T, Block, Any], T]

_SEED = np.uint32(1957)
# Weights that add up to more visits than both of these are spread over fewer, heavier visits.
_VISITS, _VISITS_PER_ROW = 2**20, 16
# A block stays in the cache, and a running sum over its rows keeps its digits.
_BLOCK_ENTRIES, _MOST_ROWS = 2**19, 2**13
# The host keeps this many entries in the order of the visits. More are gathered in each epoch.
_KEPT_ENTRIES = 2**27
# Positions are shuffled this many at a time, which stay in the cache.
_SHUFFLED_AT_ONCE = 2**16


class DenseRows(NamedTuple):
    """The features of a block, as a rule reads them."""

    x: Float[Array, "rows features"]

    def product(self, weight: Weight, row: Array) -> Float[Array, " outputs"]:
        """`weight @ x[row]`.

        XLA hands a plain product or sum to a library, which can't be called from within one kernel.
        Two sums at once stay one vectorised loop, so there is a second, of zeros.
        """
        terms, zero = weight * at(self.x, row), np.zeros((), weight.dtype)
        total, nothing = lax.reduce((terms, terms * 0), (zero, zero), add, (1,))
        return total + nothing

    def added(self, weight: Weight, k: Any, size: Array, row: Array) -> Weight:
        """`weight`, with `size * x[row]` added to its output `k`."""
        return plus_at(weight, (k, 0), size * at(self.x, row)[None])


class SparseRows(NamedTuple):
    """The same for sparse features: a row is the entries from its `start` to its `stop`."""

    entries: Float[Array, " entries"]
    column: Int[Array, " entries"]
    start: Int[Array, " rows"]
    stop: Int[Array, " rows"]

    def _over_entries(self, step: Callable[[T, Array, Array], T], state: T, row: Array) -> T:
        def body(i: Array, state: T) -> T:
            return step(state, at(self.column, i), at(self.entries, i))

        return lax.fori_loop(at(self.start, row), at(self.stop, row), body, state)

    def product(self, weight: Weight, row: Array) -> Float[Array, " outputs"]:
        zeros = jnp.zeros(len(weight), weight.dtype)
        return self._over_entries(lambda total, j, x: total + x * at(weight, j, 1), zeros, row)

    def added(self, weight: Weight, k: Any, size: Array, row: Array) -> Weight:
        return self._over_entries(lambda w, j, x: plus_at(w, (k, j), size * x), weight, row)


def at(array: Array, index: Array, axis: int = 0) -> Array:
    """`array[index]` along an axis, with no test for a negative index."""
    return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)


def plus_at(array: Array, corner: tuple[Any, ...], change: Array) -> Array:
    """`array` with `change` added from `corner` on. A scatter can't be part of one kernel."""
    corner = tuple(jnp.asarray(i, np.int32) for i in corner)
    change = lax.broadcast_to_rank(change, array.ndim)
    old = lax.dynamic_slice(array, corner, change.shape, allow_negative_indices=False)
    return lax.dynamic_update_slice(array, old + change, corner, allow_negative_indices=False)


def epoch(rows: AbstractRows, step: Step[T], *, shuffle: bool) -> Callable[[T], T]:
    """A function that takes a state through `step(state, block, count)`, for all the visits.

    The first `count` rows of a block are real, and its features are `DenseRows` or `SparseRows`.
    With `shuffle` the order is a fixed pseudo-random one, within each batch if there are batches.
    """
    if isinstance(rows, TracedRows):
        return _traced_epoch(rows, step, shuffle)
    assert isinstance(rows, HostRows)
    kept = None
    if rows.size is not None:
        ordered = _in_order(rows, shuffle)
        small = rows.sparse or len(ordered.data.x) * rows.width <= _KEPT_ENTRIES
        kept = list(_blocks(ordered, rows.size)) if small else None

    def blocks() -> Iterator[tuple[Block, Any]]:
        for batch in rows.batches:
            one = dataclasses.replace(rows, batches=(batch,))
            yield from _blocks(_in_order(one, shuffle), len(batch.x))

    def through_kept(state: T) -> T:
        for block, count in kept or ():
            state = step(state, block, count)
        return jax.device_get(state)

    def through_loaded(state: T) -> T:
        for block, count in blocks():
            state = step(jax.block_until_ready(state), block, count)  # Or blocks would pile up.
        return jax.device_get(state)

    return through_loaded if kept is None else through_kept


def _visits(weight: Float[Array, " rows"]) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    """How often each row is visited, and with what weight."""
    weight = xp.asarray(weight, float_dtype())
    usable = (weight > 0) & (weight < np.inf)
    positive = xp.where(usable, weight, 0)
    most = xp.clip(_VISITS_PER_ROW * usable.sum(dtype=weight.dtype), _VISITS, 2**30)
    count = xp.maximum(xp.ceil(positive / xp.maximum((positive / most).sum(), 1)), 1)
    return (count * (weight != 0)).astype(np.int32), weight / count


def _length(width: int) -> int:
    """The rows in a dense block."""
    return min(max(_BLOCK_ENTRIES // next_power_of_two(width), 1), _MOST_ROWS)


def _traced_epoch(rows: TracedRows, step: Step[T], shuffle: bool) -> Callable[[T], T]:
    total, ends = rows.size, None
    if rows.data.weight is not None:
        counts, weight = _visits(rows.data.weight)
        rows = dataclasses.replace(rows, data=rows.data._replace(weight=weight))
        ends = jnp.cumsum(counts)
        total = ends[-1]
    length = rows.size if rows.sparse else min(_length(rows.width), rows.size)
    take = _sparse_taker(rows.whole()) if rows.sparse else _dense_taker(rows)

    def visit(i: Array, state: T) -> T:
        places = i * length + jnp.arange(length)
        index = shuffled(places, total, _SEED) if shuffle else places
        index = index if ends is None else jnp.searchsorted(ends, index, side="right")
        return step(state, take(index), jnp.minimum(total - i * length, length))

    return lambda state: lax.fori_loop(0, -(-total // length), visit, varying(state))


def _dense_taker(rows: TracedRows) -> Callable[[Array], Block]:
    def take(index: Array) -> Block:
        block = rows.take(index, jnp.ones(len(index), bool)).whole()
        return block._replace(x=DenseRows(block.x))

    return take


def _sparse_taker(whole: Block) -> Callable[[Array], Block]:
    x = whole.x
    row, column, entries = lax.sort((x.row, x.column, x.entries), num_keys=1)
    edges = jnp.searchsorted(row, jnp.arange(len(x) + 1))

    def take(index: Array) -> Block:
        features = SparseRows(entries, column, edges[index], edges[index + 1])
        return Block(features, whole.y[index], whole.weight[index])

    return take


def _in_order(rows: HostRows, shuffle: bool) -> HostRows:
    """One row for each visit, with the features left where they are."""
    data, index = rows.data, np.arange(len(rows.data.x))
    if data.weight is not None:
        counts, weight = _visits(data.weight)
        rows = dataclasses.replace(rows, batches=(data._replace(weight=weight),))
        index = np.repeat(index, counts)
    if shuffle:
        places = np.array_split(np.arange(len(index)), len(index) // _SHUFFLED_AT_ONCE + 1)
        index = index[np.concatenate(in_threads(lambda p: shuffled(p, len(index), _SEED), places))]
    return rows.pick(index)


def _blocks(ordered: HostRows, size: int) -> Iterator[tuple[Block, Any]]:
    """The visits to `size` rows as blocks on the device, each with its number of real rows."""
    visits = len(ordered.data.x)
    length = next_power_of_two(size) if ordered.sparse else _length(ordered.width)

    def load(start: int) -> tuple[Block, Any]:
        index = np.arange(start, min(start + length, visits))
        x, y, weight, _ = ordered.pick(index).whole()
        if ordered.sparse:
            room, edges = next_power_of_two(len(x.entries)), x.matrix.indptr
            entries, column = extended(x.entries, room), extended(x.matrix.indices, room)
            x = SparseRows(
                entries, column, extended(edges[:-1], length), extended(edges[1:], length)
            )
        else:
            x = DenseRows(extended(x, length))
        block = Block(x, extended(y, length), extended(weight, length))
        return jax.device_put(block), np.int32(len(index))

    starts, at_once = range(0, visits, length), 4 * WORKERS
    for first in range(0, len(starts), at_once):
        yield from in_threads(load, starts[first : first + at_once])
