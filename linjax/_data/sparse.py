"""Sparse design matrices: SciPy's compressed rows on the host, and coordinates in a trace."""

import abc
import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from .limits import require_room


class AbstractSparse(abc.ABC):
    """A matrix of which only some `entries` are stored, at most one other than 0 in each place."""

    shape: tuple[int, int]
    entries: Any
    ndim = 2

    @property
    def dtype(self) -> np.dtype:
        return self.entries.dtype

    def __len__(self) -> int:
        return self.shape[0]

    @abc.abstractmethod
    def __getitem__(self, rows: Any) -> Self:
        """Some distinct rows."""

    @abc.abstractmethod
    def with_entries(self, entries: Any) -> Self:
        """The matrix with other values in the same places."""

    @abc.abstractmethod
    def by_row(self, values: Any) -> Any:
        """For each entry, its row's value."""

    @abc.abstractmethod
    def by_column(self, values: Any) -> Any:
        """For each entry, its column's value."""

    @abc.abstractmethod
    def cells(self, groups: Any) -> tuple[Any, Any]:
        """For each entry, its row's group and its column."""

    @abc.abstractmethod
    def matmul(self, right: Any) -> Any:
        """`x @ right`, for a dense matrix."""

    @abc.abstractmethod
    def rmatmul(self, right: Any) -> Any:
        """`x.T @ right`, for a dense matrix."""

    @abc.abstractmethod
    def cross(self, other: Self) -> Any:
        """`x.T @ other`, as a dense matrix."""

    @abc.abstractmethod
    def columns(self, index: Any) -> Self:
        """Some distinct columns."""

    @abc.abstractmethod
    def _dense(self) -> Any: ...

    def dense(self) -> Any:
        """The matrix as an array, if there is room for it."""
        alternative = "Keep fewer columns, or use a model that reads sparse rows as they are."
        require_room("The rows of sparse X that this needs at once", self.shape, alternative)
        return self._dense()


class HostSparse(AbstractSparse):
    """A SciPy matrix in compressed rows, and perhaps a copy that has `quicker` products."""

    def __init__(self, matrix: Any, quicker: Any = None) -> None:
        self.matrix, self.shape, self.entries = matrix, matrix.shape, matrix.data
        self._factor = matrix if quicker is None else quicker

    @classmethod
    def of(cls, matrix: Any) -> Self:
        """From any of SciPy's formats. The caller's matrix is never changed."""
        rows = matrix.tocsr()
        if not rows.has_canonical_format:
            rows = rows.copy()
            rows.sum_duplicates()
        return cls(scipy.sparse.csr_array(rows))

    def _of_parts(self, entries: np.ndarray, indices: np.ndarray, starts: np.ndarray) -> Self:
        shape = (len(starts) - 1, self.shape[1])
        return type(self)(scipy.sparse.csr_array((entries, indices, starts), shape))

    def __getitem__(self, rows: Any) -> Self:
        if not isinstance(rows, slice) or rows.step is not None:
            return type(self)(self.matrix[rows])
        start, stop, _ = rows.indices(len(self))
        if stop - start == len(self):
            return self
        starts = self.matrix.indptr[start : stop + 1]
        kept = slice(starts[0], starts[-1])
        return self._of_parts(self.entries[kept], self.matrix.indices[kept], starts - starts[0])

    def with_entries(self, entries: np.ndarray) -> Self:
        if entries is self.entries:
            return self
        return self._of_parts(entries, self.matrix.indices, self.matrix.indptr)

    def by_row(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, np.diff(self.matrix.indptr))

    def by_column(self, values: np.ndarray) -> np.ndarray:
        return values[self.matrix.indices]

    def cells(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.by_row(groups), self.matrix.indices

    def matmul(self, right: np.ndarray) -> np.ndarray:
        return self._factor @ right

    def rmatmul(self, right: np.ndarray) -> np.ndarray:
        return self._factor.T @ right

    def cross(self, other: Self) -> np.ndarray:
        return (self.matrix.T @ other.matrix).toarray()

    def columns(self, index: np.ndarray) -> Self:
        chosen = self.matrix[:, index]  # Its rows are short, and a product pays for each.
        return type(self)(chosen, chosen.tocsc())

    def _dense(self) -> np.ndarray:
        return self.matrix.toarray()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedSparse(AbstractSparse):
    """Entries, with the row and column of each. Padding is an entry of 0 in any place."""

    entries: jax.Array
    row: jax.Array
    column: jax.Array
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, entries: Any, row: Any, column: Any, shape: tuple[int, int]) -> Self:
        """From coordinates that may repeat, or lie past the edge as `BCOO`'s padding does."""
        row, column, order = jax.lax.sort((row, column, jnp.arange(len(row))), num_keys=2)
        first = (jnp.diff(row, prepend=-1) != 0) | (jnp.diff(column, prepend=-1) != 0)
        run = jnp.cumsum(first) - 1
        totals = jax.ops.segment_sum(entries[order], run, len(run), indices_are_sorted=True)
        return cls(jnp.where(first, totals[run], 0), row, column, shape)._within(shape)

    def _within(self, shape: tuple[int, int], **places: jax.Array) -> Self:
        """The entries that lie within `shape` once they are moved to new `places`."""
        row, column = places.get("row", self.row), places.get("column", self.column)
        inside = (row < shape[0]) & (column < shape[1])
        parts = (jnp.where(inside, part, 0) for part in (self.entries, row, column))
        return type(self)(*parts, shape=shape)

    def __getitem__(self, rows: Any) -> Self:
        shape = (len(rows), self.shape[1])
        return self._within(shape, row=_positions(rows, self.shape[0])[self.row])

    def columns(self, index: Any) -> Self:
        shape = (self.shape[0], len(index))
        return self._within(shape, column=_positions(index, self.shape[1])[self.column])

    def with_entries(self, entries: jax.Array) -> Self:
        return dataclasses.replace(self, entries=entries)

    def by_row(self, values: jax.Array) -> jax.Array:
        return jnp.asarray(values)[self.row]

    def by_column(self, values: jax.Array) -> jax.Array:
        return jnp.asarray(values)[self.column]

    def cells(self, groups: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.by_row(groups), self.column

    def matmul(self, right: jax.Array) -> jax.Array:
        terms = self.entries[:, None] * self.by_column(right)
        return jax.ops.segment_sum(terms, self.row, self.shape[0])

    def rmatmul(self, right: jax.Array) -> jax.Array:
        terms = self.entries[:, None] * self.by_row(right)
        return jax.ops.segment_sum(terms, self.column, self.shape[1])

    def cross(self, other: Self) -> jax.Array:
        return self.rmatmul(other.dense())

    def _dense(self) -> jax.Array:
        return jnp.zeros(self.shape, self.dtype).at[self.row, self.column].add(self.entries)


def _positions(index: jax.Array, size: int) -> jax.Array:
    """Where each number below `size` stands in `index`; past its end if it doesn't."""
    return jnp.full(size, len(index)).at[index].set(jnp.arange(len(index)), mode="drop")
