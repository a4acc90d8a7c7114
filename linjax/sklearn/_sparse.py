"""Sparse features for a dense core: tall ones a block at a time, wide ones in their rows' span."""

from typing import Any

import numpy as np

from linjax._numerics.unported import bucket

from .._backend import float_dtype
from .._data.faults import refuse_bad_values
from .._data.limits import MAX_ENTRIES, require_room
from .._data.rows import Block
from .._data.schema import Schema
from .._numerics.unported import LazyArray


class SparseRows(LazyArray):
    """A CSR matrix, made dense a block of rows at a time."""

    def __init__(self, matrix: Any) -> None:
        self.matrix, self.shape, self.dtype = matrix, matrix.shape, matrix.dtype

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        block = self.matrix[rows]
        alternative = "Keep fewer columns, for example with TruncatedSVD or SelectKBest."
        require_room("The rows of sparse X that this fit needs at once", block.shape, alternative)
        return block.toarray()


class RowSpace:
    """`n` sparse rows as `x`, their coordinates on about `2n` orthonormal axes that span them.

    The core's fits to more columns than rows need all the rows at once, so they get these. The
    axes come from the rows' products, in which a column in large units would drown the rest: the
    `n` largest columns therefore stay as they are.
    """

    def __init__(self, rows: SparseRows, weight: np.ndarray | None) -> None:
        matrix, size = rows.matrix.astype(np.float64), bucket(len(rows))
        if weight is not None:
            matrix.data[np.repeat(weight == 0, np.diff(matrix.indptr))] = 0
        if not np.isfinite(matrix.data).all():
            refuse_bad_values(Schema(rows.shape[1], None), Block(rows, None, weight))
        by_size = np.argsort(-np.bincount(matrix.indices, np.abs(matrix.data), rows.shape[1]))
        self.largest, self.others = by_size[:size], by_size[size:]
        self.rest = matrix[:, self.others]
        values, vectors = principal((self.rest @ self.rest.T).toarray(), np.finfo(float).eps)
        padding = ((0, 0), (0, size - len(values)))
        self.dual = np.pad(vectors / np.sqrt(values), padding)
        coordinates = np.pad(vectors * np.sqrt(values), padding)
        self.x = np.hstack([matrix[:, self.largest].toarray(), coordinates], dtype=float_dtype())

    @staticmethod
    def saves_memory(x: Any) -> bool:
        """Whether `x` is sparse, and its coordinates are both smaller than it and affordable."""
        width = 2 * bucket(len(x))
        return isinstance(x, SparseRows) and width < x.shape[1] and len(x) * width <= MAX_ENTRIES

    def lifted(self, leaf: Any, like: Any) -> Any:
        """A leaf of a model of the coordinates, as the leaf `like` of a model of the features."""
        if leaf.shape == like.shape:
            return leaf
        kept, turned = np.hsplit(np.asarray(leaf).reshape(-1, leaf.shape[-1]), 2)
        lifted = np.empty((len(kept), like.shape[-1]), like.dtype)
        lifted[:, self.largest], lifted[:, self.others] = kept, turned @ self.dual.T @ self.rest
        return lifted.reshape(like.shape)


def principal(products: np.ndarray, rounding: float) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues that stand clear of relative `rounding`, and their vectors as columns."""
    values, vectors = np.linalg.eigh(products)
    clear = values > 32 * rounding * values.max(initial=0)
    return values[clear], vectors[:, clear]
