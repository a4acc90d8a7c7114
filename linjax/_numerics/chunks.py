"""Cut host arrays into chunks of a few fixed shapes, so that a new row count compiles nothing."""

import abc
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.lib.stride_tricks import as_strided

from .rows import Block, tile_rows
from .tracing import float_dtype

# JAX uses a NumPy buffer in place when it starts on such a boundary, and copies it otherwise.
_ALIGNMENT = 64
_SMALL_CAPACITIES = (256, 2048)


class LazyArray(abc.ABC):
    """Features that become a NumPy array only a few rows at a time, such as a sparse matrix."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @abc.abstractmethod
    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        """The given rows, dense."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]


class Picked(LazyArray):
    """Chosen rows of an array, gathered on demand."""

    def __init__(self, array: np.ndarray | LazyArray, index: np.ndarray) -> None:
        self.array, self.index = array, index
        self.shape, self.dtype = (len(index), *array.shape[1:]), array.dtype

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        array, index = self.array, self.index[rows]
        if isinstance(array, np.ndarray) and array.flags.c_contiguous:
            return np.take(array, index, axis=0)  # Quicker than indexing.
        return array[index]


def pick(data: Block, index: np.ndarray) -> Block:
    """The rows of `data` at `index`, with the features left where they are."""
    return Block(Picked(data.x, index), *(a if a is None else a[index] for a in data[1:]))


class Chunk(NamedTuple):
    """Room for a fixed number of rows, of which some are live. `data.x` is flat."""

    data: Block
    bounds: Any
    """The entry of `data.x` at which the first row starts, and the range of the live rows."""


class Span(NamedTuple):
    """The rows of `data` that go into one chunk."""

    data: Block
    start: int
    stop: int
    capacity: int


def _most_rows(columns: int) -> int:
    """A chunk's largest capacity: a few megabytes, and more where results are columns^2 large."""
    entries = (columns - 1).bit_length()
    rows = max(min(2**20 >> entries, 32768), min(2**23 >> entries, 4096), 16)
    return rows if jax.default_backend() == "cpu" else max(rows, tile_rows(columns))


def spans(data: Block, *, kept: bool = False) -> Iterator[Span]:
    """Cover `data` with spans of about equal length, an even number if there are several.

    They are longer where that takes no more memory: if they are views, or will all be `kept`.
    """
    size, columns = len(data.x), math.prod(data.x.shape[1:])
    largest = _most_rows(columns)
    capacity = min(rows for rows in (*_SMALL_CAPACITIES, largest) if rows >= min(size, largest))
    if size > 6 * largest and (kept or _is_viewable(data.x)):
        capacity = 4 * largest
    count = -(-size // capacity)
    if count > 1 or size > 4 * tile_rows(columns):
        count += count % 2
    unit = min(tile_rows(columns), capacity)
    length = max(-(-size // (max(count, 1) * unit)) * unit, 1)
    for start in range(0, size, length):
        yield Span(data, start, min(start + length, size), capacity)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array that JAX can take without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def feature_dtype(dtype: np.dtype) -> np.dtype:
    """Narrow features travel as they are, and are converted a tile at a time."""
    return dtype if dtype.itemsize < 4 and dtype.isnative else float_dtype()


def padded(array: np.ndarray, rows: int, dtype: np.dtype) -> np.ndarray:
    """A copy of `array` with room for `rows`. The padding is arbitrary: give it weight 0."""
    result = aligned_empty((rows, *array.shape[1:]), dtype)
    with np.errstate(over="ignore"):  # An overflow becomes infinity, which the fit reports.
        result[: len(array)] = array
    return result


def _is_viewable(x: Any) -> bool:
    """Whether JAX can read the features where they are."""
    plain = isinstance(x, np.ndarray) and x.dtype == feature_dtype(x.dtype)
    return plain and x.flags.c_contiguous and x.flags.aligned


def _view(x: np.ndarray, start: int, length: int) -> np.ndarray:
    """`length` entries of `x` from its entry `start`, which may be a little before its first."""
    first = as_strided(x, (2,), (start * x.itemsize,))[1:]
    return as_strided(first, (length,), (x.itemsize,), writeable=False)


def load(span: Span) -> Chunk:
    """Make a span's chunk, as a view of the features when they allow it."""
    (x, *others), start, stop, capacity = span
    dtype, columns = feature_dtype(x.dtype), math.prod(x.shape[1:])
    line = _ALIGNMENT // dtype.itemsize
    length, first = capacity * columns + line, min(start, len(x) - capacity)
    if len(x) >= capacity + line and length % line == 0 and _is_viewable(x):
        # At either end of `x` the view takes in the rest of a cache line. That is readable
        # wherever part of the line is, and no pass uses it.
        skip = (x.ctypes.data // dtype.itemsize + first * columns) % line
        skip += line * (not skip and first + capacity == len(x))
        flat = _view(x, first * columns - skip, length)
    else:
        first, skip, flat = start, 0, aligned_empty((length,), dtype)
        with np.errstate(over="ignore"):
            flat[: (stop - start) * columns].reshape(-1, *x.shape[1:])[...] = x[start:stop]
    others = (a if a is None else padded(a[first:stop], capacity, float_dtype()) for a in others)
    return Chunk(Block(flat, *others), np.array([skip, start - first, stop - first], np.int32))
