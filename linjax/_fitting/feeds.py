"""Which rows each step of training sees.

A step on part of the data counts for that part's weight over an average part's. So the gradients
of an epoch average to the gradient of the whole loss, whatever the weights and the batch sizes.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from .._backend import compiled, float_dtype
from .._core.running import run
from .._core.solution import Status
from .._data.host import HostRows
from .._data.rows import AbstractRows, add, total_weight
from .._data.schema import Schema
from .._data.sharded import ShardedRows
from .._data.traced import TracedRows
from .._models.tally import tally
from .._numerics.shuffle import scramble, shuffled
from .._numerics.unported import LazyArray

T = TypeVar("T")

_SLICE_ENTRIES = 1 << 22


class Schedule(eqx.Module):
    """Minibatches of `size` among `count` rows, in order or, with a seed, shuffled each epoch."""

    size: int = eqx.field(static=True)
    count: Int[Array, ""] | np.int32
    seed: UInt32[Array, ""] | None

    @property
    def per_epoch(self) -> Any:
        return (self.count + self.size - 1) // self.size

    @compiled
    def at(self, step: Any) -> tuple[Int[Array, " size"], Bool[Array, " size"]]:
        """A step's rows, and which of them are real: the last batch of an epoch may be short."""
        epoch, batch = jnp.divmod(step, jnp.maximum(self.per_epoch, 1))
        positions = batch * self.size + jnp.arange(self.size, dtype=np.int32)
        live = positions < self.count
        positions = jnp.where(live, positions, 0)
        if self.seed is None:
            return positions, live
        return shuffled(positions, self.count, self.seed ^ scramble(epoch.astype(np.uint32))), live


class Resident(eqx.Module):
    """Rows on the device, from which a compiled loop takes its own batches."""

    rows: TracedRows
    usual_weight: Any = None
    """The weight of an average batch, or None if each step sees all the data."""
    schedule: Schedule | None = None
    kept: Int[Array, " rows"] | None = None
    """The positions of the rows whose weight is not 0."""

    def batch(self, step: Array) -> tuple[TracedRows, Any]:
        """A step's rows, and how much the step counts."""
        rows = self.rows
        if self.schedule is not None:
            index, live = self.schedule.at(step)
            rows = rows.take(index if self.kept is None else self.kept[index], live)
        return rows, 1 if self.usual_weight is None else total_weight(rows) / self.usual_weight

    def stretches(self, first: int, longest: int) -> Iterator[tuple["Resident", int]]:
        """From step `first` on, the rows for each run of the compiled loop, and its length."""
        return itertools.repeat((self, longest))

    def mean(self, function: Callable[..., T], *args: Any) -> T:
        """`function(rows, *args)` on all the data."""
        return run(function, self.rows, *args)


@dataclasses.dataclass(frozen=True)
class Streamed:
    """Rows that reach the device a batch at a time, because they may not fit there."""

    batches: Callable[[int], Iterator[HostRows]]
    """The batches from a given step on, without end."""
    parts: Callable[[], Iterator[HostRows]]
    """All the data, once."""
    weight: Any
    per_epoch: int

    def stretches(self, first: int, longest: int) -> Iterator[tuple[Resident, int]]:
        """From step `first` on, the rows for each run of the compiled loop, and its length."""
        usual = self.weight / self.per_epoch
        return ((Resident(batch.on_device(), usual), 1) for batch in self.batches(first))

    def mean(self, function: Callable[..., T], *args: Any) -> T:
        """The weighted mean of `function(rows, *args)` over the parts of the data."""
        shares = (
            jax.device_get(run(_share, part.on_device(), function, self.weight, args))
            for part in self.parts()
        )
        return functools.reduce(add, shares)


def _share(rows: TracedRows, function: Callable[..., T], total: Array, args: Any) -> T:
    share = total_weight(rows) / total
    return jax.tree.map(lambda a: share * a, function(rows, *args))


Feed = Resident | Streamed


def feed_of(
    rows: AbstractRows, schema: Schema, batch_size: int | None, seed: Any
) -> tuple[Feed, Status]:
    """The feed that suits where the rows are, and whether they can be fitted."""
    if isinstance(rows, HostRows) and rows.size is None:
        return _from_batches(rows, schema)
    found = tally(rows, schema)
    if isinstance(rows, HostRows):
        if batch_size is not None and isinstance(rows.data.x, np.memmap | LazyArray):
            return _from_disk(rows, found.weight, batch_size, seed), found.status()
        rows = jax.device_put(rows.on_device())
    assert isinstance(rows, TracedRows)
    if batch_size is None:
        return Resident(rows), found.status()
    usual, schedule, kept = run(_minibatches, rows, found.weight, batch_size, seed)
    return Resident(rows, usual, schedule, kept), found.status()


def _minibatches(
    rows: TracedRows, total: Array, batch_size: int, seed: Any
) -> tuple[Array, Schedule, Array | None]:
    weight, count, kept = rows.data.weight, jnp.int32(rows.size), None
    if weight is not None:
        if isinstance(rows, ShardedRows) and rows.mesh.explicit_axes:
            weight = jax.reshard(weight, jax.NamedSharding(rows.mesh, jax.P()))
        rank, position = jnp.cumsum(weight != 0, dtype=np.int32), jnp.arange(rows.size)
        slot = jnp.where(weight != 0, rank - 1, rows.size)
        count, kept = rank[-1], jnp.zeros_like(position).at[slot].set(position, mode="drop")
    schedule = Schedule(min(batch_size, rows.size), count, seed)
    return total / schedule.per_epoch, schedule, kept


def _picked(rows: HostRows, index: np.ndarray, live: np.ndarray) -> HostRows:
    data = rows.pick(index).data
    weight = np.where(live, 1 if data.weight is None else data.weight, 0)
    return dataclasses.replace(rows, batches=(data._replace(weight=weight),))


def _from_disk(rows: HostRows, total: Any, batch_size: int, seed: Any) -> Streamed:
    """The batches that `Resident` would take, read one at a time."""
    weight = rows.data.weight
    kept = None if weight is None else np.flatnonzero(weight)
    count = len(rows.data.x if kept is None else kept)

    def read(schedule: Schedule, step: int) -> HostRows:
        index, live = jax.device_get(schedule.at(np.int32(step)))
        return _picked(rows, index if kept is None else kept[index], live)

    small = Schedule(min(batch_size, max(count, 1)), np.int32(count), seed)
    large = Schedule(max(min(_SLICE_ENTRIES // rows.width, count), 1), np.int32(count), None)
    return Streamed(
        lambda first: (read(small, step) for step in itertools.count(first)),
        lambda: (read(large, step) for step in range(large.per_epoch)),
        np.asarray(total),
        int(small.per_epoch),
    )


def _from_batches(rows: HostRows, schema: Schema) -> tuple[Streamed, Status]:
    def given() -> Iterator[HostRows]:
        for block in rows.batches:
            if len(block.x) and (block.weight is None or block.weight.any()):
                yield dataclasses.replace(rows, batches=(block,))

    tallies, largest = [], 0
    for batch in given():
        tallies.append(jax.tree.map(np.float64, jax.device_get(tally(batch, schema))))
        largest = max(largest, len(batch.data.x))

    def padded(batch: HostRows) -> HostRows:
        """To one of very few sizes, since each size compiles the loop again."""
        size, room = len(batch.data.x), largest
        while room >= 16 * max(size, 16):
            room //= 16
        index = np.arange(room)
        return batch if size >= room else _picked(batch, index % size, index < size)

    def batches(first: int) -> Iterator[HostRows]:
        endless = itertools.chain.from_iterable(given() for _ in itertools.count())
        return map(padded, itertools.islice(endless, first % len(tallies), None))

    found = functools.reduce(add, tallies) if tallies else tally(rows, schema)
    found = jax.tree.map(lambda a: np.asarray(a, float_dtype()), found)
    feed = Streamed(batches, lambda: map(padded, given()), found.weight, len(tallies))
    return feed, found.status()
