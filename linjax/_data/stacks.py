"""Work that is repeated: for each of a stack of like pytrees, and on chosen rows.

Arrays that have values take it in turn, each piece at its own size. A trace needs one shape for
all, so it loops or batches, and gives weight 0 to the rows that are left out.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from .._backend import WORKERS, Boxed, float_dtype, in_threads, is_eager, to_numpy, xp
from .design import is_sparse
from .host import HostRows
from .inputs import readable
from .rows import AbstractRows, Block
from .sharded import replicated

T = TypeVar("T")

# About how many numbers the items of one batch, or the results of one run of rows, may hold.
_BATCH_ENTRIES = 2**24
_RUN_ENTRIES = 2**20
# About how many rows of a block each item of a batch has a copy of.
_BLOCK_ROWS = 4096


def stack(items: Sequence[T]) -> T:
    """Stack concrete pytrees of one structure along a new leading axis."""
    return jax.tree.map(lambda *leaves: np.array(leaves), *map(Boxed, items)).value


def item(stacked: T, index: Any) -> T:
    """One pytree of a stack, or a stack of some."""
    return jax.tree.map(lambda leaf: leaf[index], Boxed(stacked)).value


def length(stacked: Any) -> int:
    """The number of pytrees in a stack."""
    return len(jax.tree.leaves(Boxed(stacked))[0])


def unstack(stacked: T) -> list[T]:
    """The pytrees of a concrete stack."""
    leaves, structure = jax.tree.flatten(Boxed(stacked))
    return [structure.unflatten(one).value for one in zip(*map(np.asarray, leaves), strict=True)]


def mapped(function: Callable[[Any], T], stacked: Any) -> T:
    """`jax.vmap(function)(stacked)`, on either back end."""
    if is_eager():
        return stack([function(one) for one in unstack(stacked)])
    return jax.vmap(lambda one: Boxed(function(one.value)))(Boxed(stacked)).value


def each(
    rows: AbstractRows,
    function: Callable[[Any], T],
    stacked: Any,
    *,
    batched: bool = True,
    threads: bool = False,
    needed: Bool[Array, " items"] | None = None,
) -> T:
    """Stack `function(item)`, which makes passes over `rows`, for the items of a stack.

    Args:
        batched: Whether a trace takes them under `vmap`, so that they share each pass, in as few
            equal batches as keep the memory small.
        threads: Whether the host's threads take an item each, which keeps them busier than short
            passes do, and multiplies the memory.
        needed: The items to work on. The others get the result of the first of those.
    """
    count = length(stacked)
    if is_eager():
        source = _sources(np.ones(count, bool) if needed is None else needed)
        distinct, places = np.unique(source, return_inverse=True)
        items = unstack(stacked if len(distinct) == count else item(stacked, distinct))
        # Batches have one reader at a time. Items that are left over share each pass instead.
        shared = len(items) // WORKERS * WORKERS if threads and rows.size is not None else 0
        results = [*in_threads(function, items[:shared]), *map(function, items[shared:])]
        return stack([results[place] for place in places])
    if needed is not None:
        stacked = item(jax.tree.map(jnp.asarray, Boxed(stacked)).value, _sources(needed))
    entries = (min(rows.size or 0, _BLOCK_ROWS) + rows.width * (not rows.is_wide)) * rows.width
    most = max(_BATCH_ENTRIES // entries, 1) if batched else 1
    size = max(size for size in range(1, min(most, count) + 1) if count % size == 0)
    if size == count:
        return mapped(function, stacked)
    results = lax.map(
        lambda one: Boxed(function(one.value)),
        Boxed(stacked),
        batch_size=size if size > 1 else None,
    )
    # JAX 0.10 can't transpose a scan with an unused result, unless a barrier makes its zeros real.
    return lax.optimization_barrier(results).value


def _sources(needed: Any) -> Any:
    arrays = needed.__array_namespace__()
    return arrays.where(needed, arrays.arange(len(needed)), needed.argmax())


def runs(block: Block, width: int) -> list[Block]:
    """Split a block, to bound the memory of `width` numbers a row. A trace keeps it whole."""
    size, most = block.x.shape[0], max(_RUN_ENTRIES // width, 1)
    if not is_eager() or size <= most:
        return [block]
    starts = range(0, size, most)
    return [Block(*(a if a is None else a[i : i + most] for a in block)) for i in starts]


def counted(rows: Any, counts: Int[Array, " rows"], most: int | None = None) -> AbstractRows:
    """The rows, each counted `counts` times. In a trace, `most` bounds how many are gathered."""
    if isinstance(rows, HostRows):
        index = np.flatnonzero(counts)
        return rows.pick(index if counts.dtype == bool else index.repeat(counts[index]))
    weight = jnp.ones((), float_dtype()) if rows.data.weight is None else rows.data.weight
    rows = dataclasses.replace(rows, data=rows.data._replace(weight=weight * counts))
    if most is None:
        return rows
    return rows.take(jnp.flatnonzero(counts, size=most), xp.arange(most) < (counts > 0).sum())


def as_given(data: Block, counts: Int[Array, " rows"], most: int) -> tuple[Any, Any, Any]:
    """`X`, `y` and the weights of the rows that have `counts`, in the forms that users pass.

    A trace fills them up to `most` with rows of zeros, of weight 0.
    """
    weight = counts if data.weight is None else counts * readable(replicated(data.weight))
    if is_eager():
        index = np.flatnonzero(weight)
        x, y = (array if is_sparse(array) else np.asarray(array) for array in data[:2])
        x = x[index]
        return getattr(x, "matrix", x), y[index], np.asarray(weight, float)[index]
    index = jnp.flatnonzero(weight, size=most, fill_value=len(weight))

    def picked(array: Any) -> Any:
        if not is_sparse(array):
            return jnp.asarray(replicated(array)).at[index].get(mode="fill", fill_value=0)
        from jax.experimental.sparse import BCOO  # It is slow to import.

        part = array[index]
        return BCOO((part.entries, jnp.stack([part.row, part.column], 1)), shape=part.shape)

    return picked(data.x), picked(data.y), picked(weight.astype(float_dtype()))


def predictor_for(rows: AbstractRows, model: Any) -> Any:
    """`model._predictor()`, in the dtype of the rows' blocks, so that it promotes none."""
    predictor = model._predictor() if hasattr(model, "_predictor") else model
    return to_numpy(predictor, rows.dtype) if isinstance(rows, HostRows) else predictor


def pair_picker(
    rows: AbstractRows, num_classes: int, *, same_size: bool
) -> Callable[[Int[Array, "2"]], AbstractRows]:
    """A function from two classes to rows that hold theirs, and as few others as it can pick.

    With `same_size`, other rows fill each set up to the size of the largest.
    """
    if not isinstance(rows, HostRows) or rows.size is None or rows.soft:
        return lambda pair: rows
    labels = rows.data.y
    of_class = [np.flatnonzero(labels == k) for k in range(num_classes)]
    least = max(sum(sorted(map(len, of_class))[-2:]) * same_size, 1)

    def pick(pair: Any) -> AbstractRows:
        index = np.concatenate([of_class[k] for k in pair])
        if (lacking := least - len(index)) > 0:
            index = np.r_[index, np.flatnonzero(~np.isin(labels[:least], pair))[:lacking]]
        return rows.pick(np.sort(index, kind="stable"))

    return pick
