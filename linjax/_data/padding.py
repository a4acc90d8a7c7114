"""Host rows in the fixed shapes that let one compiled loop serve many blocks."""

from typing import Any

import jax
import numpy as np

from .._backend import float_dtype
from .design import is_sparse
from .rows import Block
from .sparse import TracedSparse


def next_power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def _narrowed_dtype(array: np.ndarray) -> np.dtype:
    """The dtype in which JAX can hold `array`. It would wrap a large integer around."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if dtype.itemsize == array.itemsize:
        return dtype
    fits = dtype.kind != "f" and max(-int(array.min(initial=0)), int(array.max(initial=0))) < 2**31
    return dtype if fits else float_dtype()


def extended(array: np.ndarray, length: int) -> Any:
    """`array` for JAX, with zeros after it up to `length` rows."""
    array = np.asarray(array)
    dtype = _narrowed_dtype(array)
    if len(array) == length:
        with np.errstate(over="ignore"):
            return array.astype(dtype, copy=False)
    longer = np.zeros((length, *array.shape[1:]), dtype)
    longer[: len(array)] = array
    return longer


def padded(block: Block, length: int | None = None, entries: int = 0) -> Block:
    """`block` for JAX, filled up to `length` with rows of weight 0, if there is a length.

    Sparse features are filled up with zeros to at least `entries`.
    """
    if length is not None and block.weight is None:
        block = block._replace(weight=np.ones(len(block.x), float_dtype()))
    length = length or len(block.x)

    def filled(array: Any) -> Any:
        if not is_sparse(array):
            return None if array is None else extended(array, length)
        places = array.matrix.tocoo()
        parts = (extended(a, max(entries, places.nnz, 1)) for a in (places.data, *places.coords))
        return TracedSparse(*parts, shape=(length, array.shape[1]))

    return Block(*map(filled, block))
