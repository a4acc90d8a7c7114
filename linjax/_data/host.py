"""Rows on the host: blocks are slices of NumPy arrays or batches, shared among threads."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool

from .._backend import WORKERS, float_dtype, in_threads, to_numpy
from .design import dense, entrywise, is_sparse
from .joining import concatenate, joined
from .limits import require_room
from .rows import AbstractRows, Block, add, run_stages, spread_over

T = TypeVar("T")
Loader = Callable[[], Block]

# A block of this many entries stays in the last cache from one product to the next. With smaller
# ones, the threads mostly wait for the interpreter's lock.
_BLOCK_ENTRIES = 2**21
# Past the most rows, the vectors of a block leave the cache. Under the least, merging matrices of
# features by features costs more than making them, unless the block would be of the largest size.
_MOST_ROWS, _LEAST_ROWS, _LARGEST_BLOCK = 2**15, 2**11, 2**23
# Fewer rows or entries than this don't repay the start of a thread. Dense ones count twice.
_THREAD_ROWS, _THREAD_ENTRIES = 2**12, 2**17
# A product takes about this many times as long over a stored entry as over a dense one.
_SPARSE_COST = 4
# Features that a stage has widened are kept between passes up to this many entries.
_RETAINED_ENTRIES = 2**25


class Picked:
    """Chosen rows of an array, gathered on demand."""

    def __init__(self, array: Any, index: np.ndarray) -> None:
        self.array, self.index = array, index
        self.shape, self.dtype = (len(index), *array.shape[1:]), array.dtype
        self.ndim = array.ndim

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: slice | np.ndarray) -> Any:
        return gather(self.array, self.index[rows])


def gather(array: Any, index: np.ndarray) -> Any:
    """The rows of an array at `index`."""
    contiguous = isinstance(array, np.ndarray) and array.flags.c_contiguous
    return np.take(array, index, axis=0) if contiguous else array[index]  # `take` is quicker.


def _source(x: Any) -> Any:
    return _source(x.array) if isinstance(x, Picked) else x


def _each_field(function: Callable[[Any], Any], block: Block) -> Block:
    return Block(*(None if array is None else function(array) for array in block))


def block_dtype(x: Any) -> np.dtype:
    """The float that holds both the features `x` and the parameters exactly.

    A sparse product adds its terms one by one, which float32 would not survive.
    """
    wide = is_sparse(x) or x.dtype.itemsize > 4 or x.dtype.str[1:] in ("i4", "u4")
    return np.dtype(np.float64) if wide else float_dtype()


@dataclasses.dataclass(frozen=True)
class HostRows(AbstractRows):
    """Rows in NumPy arrays: `batches` is a one-element tuple for data that is all in one array.

    Attributes:
        dtype: Of the blocks. Sums over blocks are in float64.
        kept: From `retained`: loaders that remember their blocks, and how many stages they run.
    """

    batches: Iterable[Block]
    dtype: np.dtype
    kept: tuple[list[Loader], int] | None = None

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
    def known_size(self) -> int | None:
        """The size, also of batches once they have been through a pass."""
        return getattr(self.batches, "size", self.size)

    @property
    def epsilon(self) -> float:
        return float(np.finfo(self.dtype).eps)

    # Blocks

    def _floats(self, values: np.ndarray) -> np.ndarray:
        """Features in the blocks' dtype. One too large for `float_dtype` is infinite."""
        floats, largest = np.asarray(values, self.dtype), np.finfo(float_dtype()).max
        if values.dtype.kind != "f" or values.itemsize <= largest.itemsize or values.ndim > 2:
            return floats
        if np.abs(floats @ np.ones(floats.shape[-1])).max(initial=0) <= largest:
            return floats
        return np.where(np.abs(floats) > largest, np.inf, floats)

    def _block(self, batch: Block, rows: slice) -> Block:
        """Some rows of a batch, converted to floats and passed through the stages."""
        x, y, weight, offset = _each_field(lambda array: array[rows], batch)
        x = entrywise(self._floats, x)
        if self.densify:
            x = dense(x)
        elif not is_sparse(x) and x.itemsize not in x.strides:  # BLAS needs one contiguous axis.
            x = np.ascontiguousarray(x)
        others = _each_field(
            lambda array: np.asarray(array, self.dtype), Block(None, None, weight, offset)
        )
        return run_stages(self.stages, others._replace(x=x, y=y))

    def _slices(self, x: Any) -> list[slice]:
        """Blocks of equal size, as many for each thread."""
        size, source = len(x), _source(x)
        if is_sparse(source) and not self.densify:  # Each has results as large as the parameters.
            entries = len(source.entries) * size // max(len(source), 1)
            count = max(min(entries // _THREAD_ENTRIES, WORKERS), 1)
        else:
            width = max(math.prod(x.shape[1:]), self.width, 1)
            least = max(min(_LEAST_ROWS, _LARGEST_BLOCK // width), 1)
            count = -(-size // min(max(_BLOCK_ENTRIES // width, least), _MOST_ROWS))
            threads = min(size // _THREAD_ROWS, 2 * size * width // _THREAD_ENTRIES, WORKERS)
            count = max(count, threads, 1)
            count += -count % WORKERS if WORKERS < count < size - WORKERS else 0
        edges = [size * i // count for i in range(count + 1)]
        return list(itertools.starmap(slice, itertools.pairwise(edges)))

    def _rounds(self) -> Iterator[list[Loader]]:
        """For each batch, a function that makes each of its blocks.

        A user's loader may reuse its buffer, so one round must end before the next is asked for.
        """
        if self.kept is not None:
            loaders, done = self.kept
            yield [lambda load=load: run_stages(self.stages[done:], load()) for load in loaders]
            return
        for batch in joined(self.batches) if self.size is None else self.batches:
            yield [functools.partial(self._block, batch, rows) for rows in self._slices(batch.x)]

    # Passes

    def reduce(self, function: Callable[..., T], merge: Callable[[T, T], T], *args: Any) -> T:
        def of_share(loaders: list[Loader]) -> T:
            return functools.reduce(merge, (to_numpy(function(load(), *args)) for load in loaders))

        return self._merged(of_share, merge)

    def sum_picked(
        self, pick: Callable[..., Any], picking: tuple, function: Callable[..., T], args: tuple
    ) -> T:
        def of_share(loaders: list[Loader]) -> T:
            picks = (pick(load(), *picking) for load in loaders)
            return to_numpy(function(jax.tree.map(lambda *a: np.concatenate(a), *picks), *args))

        return self._merged(of_share, add)

    def _merged(self, of_share: Callable[[list[Loader]], T], merge: Callable[[T, T], T]) -> T:
        def of_round(loaders: list[Loader]) -> T:
            # Each thread's share is fixed, so that the rounding is the same on every run.
            shares = [loaders[i::WORKERS] for i in range(min(WORKERS, len(loaders)))]
            return functools.reduce(merge, in_threads(of_share, shares))

        return functools.reduce(merge, map(of_round, self._rounds()))

    def map(self, function: Callable[..., T], *args: Any) -> T:
        def result(load: Loader) -> T:
            values = function(load(), *args)  # They may be views of a buffer that is reused.
            return jax.tree.map(np.array, values) if self.size is None else values

        stored: Any = None if self.size is None else _source(self.data.x)
        entries = (
            _SPARSE_COST * len(stored.entries)
            if is_sparse(stored)
            else (self.size or np.inf) * self.width
        )
        each = in_threads if entries >= _BLOCK_ENTRIES else map  # A map does little for each entry.
        parts = [part for loaders in self._rounds() for part in each(result, loaders)]
        return parts[0] if len(parts) == 1 else jax.tree.map(lambda *a: np.concatenate(a), *parts)

    def whole(self) -> Block:
        if not self.sparse:
            alternative = "Use LogisticRegression, or train with a batch_size: they read blocks."
            require_room("A copy of the data", (len(self.data.x), self.width), alternative)
        return self._block(self.data, slice(None))

    # Other rows

    def like(self, block: Block) -> "HostRows":
        x = block.x
        return HostRows((block,), x.dtype, width=x.shape[1], soft=self.soft, sparse=is_sparse(x))

    def _of(self, data: Block) -> Self:
        return dataclasses.replace(self, batches=(data,), kept=None)

    def pick(self, index: np.ndarray) -> Self:
        """The rows at `index`, in that order, with the features left where they are."""
        others = _each_field(lambda array: array[index], self.data._replace(x=None))
        return self._of(others._replace(x=Picked(self.data.x, index)))

    def subset(self, keep: Bool[ArrayLike, " rows"]) -> Self:
        return self.pick(np.flatnonzero(keep))

    def sample(self, count: int) -> Self:
        size = self.known_size or sum(len(batch.x) for batch in self.batches)
        if self.size is not None and size <= count:
            return self
        index, start, parts = spread_over(size, count), 0, []
        for batch in self.batches:
            here = index[(index >= start) & (index < start + len(batch.x))] - start
            parts.append(_each_field(functools.partial(gather, index=here), batch))
            start += len(batch.x)
        return self._of(concatenate(parts))

    def columns(self, index: Any) -> AbstractRows:
        chosen = super().columns(index)
        if self.kept is None or self.sparse:  # Sparse blocks are already as few as the threads.
            return chosen if self.kept is None else chosen.retained()
        blocks = in_threads(lambda load: load(), next(HostRows._rounds(chosen)))  # pyright: ignore[reportArgumentType]
        return self.like(concatenate(blocks)).retained()

    def retained(self) -> Self:
        if self.size is None or isinstance(_source(self.data.x), np.memmap):
            return self
        stored = 0 if self.densify else math.prod(self.data.x.shape)
        if self.size * self.width > max(stored, _RETAINED_ENTRIES):
            return self
        loaders = [functools.cache(load) for load in next(HostRows._rounds(self))]
        return dataclasses.replace(self, kept=(loaders, len(self.stages)))

    def densified(self) -> Self:
        return dataclasses.replace(super().densified(), kept=None) if self.sparse else self

    def in_double(self) -> Self:
        if self.dtype == np.float64:
            return self
        return dataclasses.replace(self, dtype=np.dtype(np.float64), kept=None)
