"""Which rows each step of training sees.

A step on part of the data counts for that part's weight over an average part's. So the gradients
of an epoch average to the gradient of the whole loss, whatever the weights and the batch sizes.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from .._backend import compiled, float_dtype, scan, xp
from .._core.running import run
from .._data.design import is_sparse
from .._data.host import HostRows
from .._data.padding import next_power_of_two, padded
from .._data.rows import AbstractRows, Block, add
from .._data.schema import Schema
from .._data.traced import TracedRows
from .._models.tally import Tally, tally
from .._numerics.shuffle import scramble, shuffled

T = TypeVar("T")

# A pass over data on disk reads this many entries at a time.
_PART_ENTRIES = 2**22
# A user's batches are padded to the largest, unless they are this many times smaller.
_MOST_PADDING = 16


def _seed(key: PRNGKeyArray) -> Array:
    return jax.random.bits(key, (), np.uint32)


def _order(positions: Array, count: Any, seed: Any, epoch: Any) -> Array:
    """The rows at some positions of an epoch: in order, or with a seed, shuffled anew."""
    if seed is None:
        return positions
    return shuffled(positions, count, seed ^ scramble(xp.asarray(epoch).astype(np.uint32)))


def weight_of(rows: TracedRows) -> Any:
    """The total weight of rows that are known to be valid."""
    return rows.size if rows.data.weight is None else rows.data.weight.sum(dtype=float_dtype())


class Resident(NamedTuple):
    """Rows on the device, from which a compiled loop takes its own batches.

    Attributes:
        usual_weight: That of an average batch, or None if each step sees all the data.
        size: The rows in a minibatch, or None for all of `rows`.
        kept: The positions of the `count` rows whose weight is not 0, and then of the others.
        own: Whether the loss is a module's own. That is given no weights unless the user gave
            some, and never more rows than a minibatch, since it may need much memory for each.
    """

    rows: TracedRows
    usual_weight: Any = None
    size: int | None = None
    count: Any = None
    kept: Int[Array, " rows"] | None = None
    key: PRNGKeyArray | None = None
    own: bool = False

    def batches(self, shuffle: bool = True) -> Callable[[Callable[[TracedRows], T], Any], T]:
        """A function that applies a function to the rows of a step."""
        rows, size, count = self.rows, self.size, self.count
        if size is None:
            return lambda function, step: function(rows)
        seed = _seed(self.key) if shuffle and self.key is not None else None

        def on_batch(function: Callable[[TracedRows], T], step: Any) -> T:
            epoch, batch = jnp.divmod(step, jnp.maximum(-(-count // size), 1))
            positions = batch * size + jnp.arange(size, dtype=np.int32)
            live = positions < count  # The last batch of an epoch may be short.
            index = _order(jnp.where(live, positions, 0), count, seed, epoch)
            if self.kept is not None or not self.own:
                return function(rows.take(index if self.kept is None else self.kept[index], live))

            def on_first(length: int) -> T:
                data = rows.take(index[:length], live[:length]).data._replace(weight=None)
                return function(dataclasses.replace(rows, data=data))

            rest = rows.size % size
            if not rest:
                return on_first(size)
            return lax.cond(live[-1], lambda: on_first(size), lambda: on_first(rest))

        return on_batch

    def stretches(self, first: int, longest: int) -> Iterator[tuple["Resident", int]]:
        """From step `first` on, the rows for each run of the compiled loop, and its length."""
        return itertools.repeat((self, longest))

    @compiled
    def mean(self, function: Callable[[TracedRows], T]) -> T:
        """`function` of all the rows, or its weighted mean over an epoch's minibatches."""
        if self.size is None or not self.own:
            return function(self.rows)
        on_batch, total = self.batches(shuffle=False), weight_of(self.rows)

        def part(step: Any) -> T:
            scale = (step * self.size < self.count) / total
            return on_batch(functools.partial(_weighted, function, scale), step)

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, 0))
        steps = jnp.arange(-(-self.rows.size // self.size))
        return scan(lambda mean, step: (add(mean, jax.checkpoint(part)(step)), None), zeros, steps)[
            0
        ]  # pyright: ignore[reportPrivateImportUsage]


def _weighted(function: Callable[[TracedRows], T], scale: Any, rows: TracedRows) -> T:
    share = scale * weight_of(rows)
    return jax.tree.map(lambda a: (share * a).astype(a.dtype), function(rows))


@dataclasses.dataclass(frozen=True)
class Streamed:
    """Rows that reach the device a batch at a time.

    Attributes:
        batches: The batches from a given step on, without end.
        parts: All the data, once.
    """

    batches: Callable[[int], Iterator[TracedRows]]
    parts: Callable[[], Iterator[TracedRows]]
    weight: Any
    per_epoch: int

    def stretches(self, first: int, longest: int) -> Iterator[tuple[Resident, int]]:
        """From step `first` on, the rows for each run of the compiled loop, and its length."""
        usual = np.asarray(self.weight / self.per_epoch, float_dtype())
        return ((Resident(batch, usual), 1) for batch in self.batches(first))

    def mean(self, function: Callable[[TracedRows], T]) -> T:
        """The weighted mean of `function` over the parts of the data."""
        scale = np.asarray(1 / self.weight, float_dtype())
        shares = (compiled(_weighted)(function, scale, part) for part in self.parts())
        return functools.reduce(add, shares)


Feed = Resident | Streamed


def feed_of(
    rows: AbstractRows, schema: Schema, batch_size: int | None, key: Any, *, own: bool
) -> tuple[Feed, Tally]:
    """The feed that suits where the rows are, and their tally."""
    if isinstance(rows, HostRows) and rows.size is None:
        return _from_batches(rows, schema, own)
    found = run(tally, rows, schema)
    if isinstance(rows, HostRows):
        x = rows.data.x
        # A compiled loop could take a minibatch of sparse rows only by reading all the entries.
        if batch_size is not None and (isinstance(x, np.memmap) or is_sparse(x)):
            return _from_host(rows, found.weight, batch_size, key, own), found
        weight, rows = rows.data.weight, jax.device_put(_traced(rows, padded(rows.data)))
    else:
        weight = cast(TracedRows, rows).data.weight
    assert isinstance(rows, TracedRows)
    if batch_size is None:
        return Resident(rows), found
    size, count, kept = min(batch_size, rows.size), np.int32(rows.size), None
    if weight is not None:
        count, kept = (weight != 0).sum(dtype=np.int32), xp.argsort(weight == 0, stable=True)
    return Resident(rows, found.weight / -(-count // size), size, count, kept, key, own), found


def _traced(rows: HostRows, data: Block) -> TracedRows:
    form = {field.name: getattr(rows, field.name) for field in dataclasses.fields(AbstractRows)}
    return TracedRows(data, **form)


def _entries(block: Block) -> int:
    return len(block.x.entries) if is_sparse(block.x) else 0


def _streamed(rows: HostRows, batch: Block, length: int | None, entries: int) -> TracedRows:
    """A batch padded to one of a few shapes, since each new shape compiles the loop again."""
    return _traced(rows, padded(batch, length, next_power_of_two(max(entries, _entries(batch)))))


def _from_host(rows: HostRows, total: Any, batch_size: int, key: Any, own: bool) -> Streamed:
    """The batches that `Resident` would take, read one at a time."""
    data, seed = rows.data, None if key is None else compiled(_seed)(key)
    kept = np.arange(len(data.x)) if data.weight is None else np.flatnonzero(data.weight)
    count = max(len(kept), 1)
    size = min(batch_size, count)
    ample = 2 * _entries(data) * size // len(data.x)

    def read(index: np.ndarray, length: int, first: int = 0) -> Iterator[TracedRows]:
        for start in range(first * length, count, length):
            picked = index[start : start + length]
            batch = Block(*(None if array is None else array[picked] for array in data))
            yield _streamed(rows, batch, None if own else length, ample)

    def batches(first: int) -> Iterator[TracedRows]:
        start, skipped = divmod(first, -(-count // size))
        for epoch in itertools.count(start):
            index = kept[_order(xp.arange(count), count, seed, epoch)]
            yield from read(index, size, skipped * (epoch == start))

    large = count if rows.sparse else max(min(_PART_ENTRIES // rows.width, count), 1)
    return Streamed(batches, lambda: read(kept, size if own else large), total, -(-count // size))


def _from_batches(rows: HostRows, schema: Schema, own: bool) -> tuple[Streamed, Tally]:
    def given() -> Iterator[Block]:
        return (b for b in rows.batches if len(b.x) and (b.weight is None or b.weight.any()))

    tallies, largest, entries = [], 0, 0
    for batch in given():
        tallies.append(run(tally, dataclasses.replace(rows, batches=(batch,)), schema))
        largest, entries = max(largest, len(batch.x)), max(entries, _entries(batch))

    def streamed(batch: Block) -> TracedRows:
        length = max(largest, len(batch.x))
        while length >= _MOST_PADDING * max(len(batch.x), _MOST_PADDING):
            length //= _MOST_PADDING
        return _streamed(rows, batch, None if own else length, entries)

    def batches(first: int) -> Iterator[TracedRows]:
        endless = itertools.chain.from_iterable(given() for _ in itertools.count())
        return map(streamed, itertools.islice(endless, first % len(tallies), None))

    found = functools.reduce(add, tallies) if tallies else run(tally, rows, schema)
    return Streamed(batches, lambda: map(streamed, given()), found.weight, len(tallies)), found
