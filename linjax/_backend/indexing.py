"""Sums and maxima by index, which NumPy and JAX spell differently."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from .context import is_host
from .control import scan

# A run of rows is long enough for a quick product, and short enough that little of it is padding.
_LONGEST_RUN = 256


def add_at(shape: tuple[int, ...], index: tuple[Any, ...], values: Any) -> Any:
    """A table of zeros with each of `values` added at its place: one array of `index` an axis."""
    if not is_host():
        return jnp.zeros(shape, values.dtype).at[index].add(values, mode="promise_in_bounds")
    places = sum(place * np.intp(math.prod(shape[i + 1 :])) for i, place in enumerate(index))
    places, values = np.broadcast_arrays(places, values)
    return np.bincount(places.ravel(), values.ravel(), math.prod(shape)).reshape(shape)


def segment_sum(values: Any, segments: Any, count: int) -> Any:
    """The sum of the rows of `values` in each of `count` segments."""
    if not is_host():
        return jax.ops.segment_sum(values, segments, count)
    size = len(values)
    if values.ndim == 1:
        return np.bincount(segments, values, count)
    member = (np.ones(size, values.dtype), segments, np.arange(size + 1))
    totals = scipy.sparse.csc_array(member, (count, size)) @ values.reshape(size, -1)
    return totals.reshape(count, *values.shape[1:])


def segment_max(values: Any, segments: Any, count: int) -> Any:
    """The greatest of the rows of floats in each of `count` segments; -inf if it has none."""
    if not is_host():
        return jax.ops.segment_max(values, segments, count)
    greatest = np.full((count, *values.shape[1:]), -np.inf, values.dtype)
    np.maximum.at(greatest, segments, values)
    return greatest


def grouped_sum(function: Callable[..., Any], groups: Any, count: int, *arrays: Any) -> Any:
    """Stack `function(k, *rows)` of the rows of `arrays` in each of `count` groups.

    The function must be a sum over its rows, to which a row of zeros adds nothing. A trace needs
    fixed shapes, so it sorts the rows into runs of one group each, and fills those up with zeros.
    """
    if is_host():
        order = np.argsort(groups.astype(np.min_scalar_type(count)), kind="stable")
        members = np.split(order, np.bincount(groups, minlength=count).cumsum()[:-1])
        return np.stack(
            [function(k, *(a.take(i, 0) for a in arrays)) for k, i in enumerate(members)]
        )
    length = min(max(len(groups) // (4 * count), 1), _LONGEST_RUN)
    sizes = jnp.bincount(groups, length=count)
    runs = -(-sizes // length)
    owner = jnp.repeat(jnp.arange(count), runs, total_repeat_length=len(groups) // length + count)
    place = (jnp.arange(len(owner)) - (runs.cumsum() - runs)[owner])[:, None] * length
    place += jnp.arange(length)
    index = jnp.argsort(groups).at[(sizes.cumsum() - sizes)[owner, None] + place].get(mode="clip")
    index = jnp.where(place < sizes[owner, None], index, len(groups))
    gathered = [array.at[index].get(mode="fill", fill_value=0) for array in arrays]

    def add_run(totals: jax.Array, run: Any) -> tuple[jax.Array, None]:
        k, rows = run
        return jax.lax.dynamic_update_index_in_dim(
            totals, totals[k] + function(k, *rows), k, 0
        ), None

    one = jax.eval_shape(function, 0, *(rows[0] for rows in gathered))
    return scan(add_run, jnp.zeros((count, *one.shape), one.dtype), (owner, gathered))[0]
