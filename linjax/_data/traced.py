"""Rows in a trace: a pass is a compiled loop over the blocks of a JAX array."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

from .._backend import Boxed, attach, custom_jvp, epsilon, float_dtype, scan, stop_gradient
from .._backend.context import varying
from .._backend.derivatives import is_perturbed, jvp_of_perturbed
from .design import dense, entrywise, is_sparse
from .rows import AbstractRows, Block, run_stages, spread_over

T = TypeVar("T")

# A block is large enough to occupy an accelerator or a thread pool, and small enough that a sum
# over it keeps its digits. Data of one block needs no loop, which makes the program smaller.
_BLOCK_ENTRIES, _MOST_ROWS, _LEAST_ROWS = 2**21, 2**15, 2**11
# Blocks are merged in groups, and the groups with each other, so that rounding errors stay small.
_GROUP = 64


def masked(block: Block, live: Bool[ArrayLike, " rows"]) -> Block:
    """Give weight 0 to the rows that are not `live`."""
    weight = jnp.ones((), float_dtype()) if block.weight is None else block.weight
    return block._replace(weight=jnp.where(live, weight, 0))


def stacked(data: Block, length: int, mode: str) -> tuple[Block, Bool[Array, "blocks length"]]:
    """Blocks on a leading axis, filled up in a `mode` of `jnp.pad`; and which rows are real."""
    size = len(data.x)

    def stack(array: Array) -> Array:
        padding = [(0, -size % length)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding, mode).reshape(-1, length, *array.shape[1:])

    return jax.tree.map(stack, data), jnp.arange(size + -size % length).reshape(-1, length) < size


def _window(data: Block, i: Any, length: int) -> tuple[Array, Block, Bool[Array, " length"]]:
    """Block `i`, sliced out in place: its start, its rows, and which no earlier block holds."""
    start = jnp.minimum(i * length, len(data.x) - length)
    block = jax.tree.map(
        lambda a: lax.dynamic_slice_in_dim(a, start, length, allow_negative_indices=False), data
    )
    return start, block, start + jnp.arange(length) >= i * length


def _zeros(function: Callable[..., T], *args: Any) -> T:
    return varying(jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args)))


@functools.partial(custom_jvp, nondiff_argnums=(0, 1))
def _reduce(merge: Callable[[T, T], T], length: int, work: Boxed[Any]) -> T:
    visit, data = work.value
    count = -(-len(data.x) // length)

    def part(i: Any) -> T:
        return visit(*_window(data, i, length)[1:])

    def merged(part: Callable[[Any], T], start: Any, stop: Any) -> T:
        return lax.fori_loop(start, stop, lambda i, total: merge(total, part(i)), zeros)

    def group(g: Any) -> T:
        return merged(part, g * _GROUP, jnp.minimum((g + 1) * _GROUP, count))

    zeros = _zeros(part, 0)
    return merged(part, 0, count) if count <= _GROUP else merged(group, 0, -(-count // _GROUP))


@functools.partial(_reduce.defjvp, symbolic_zeros=True)
def _reduce_jvp(merge: Callable[[T, T], T], length: int, primals: Any, tangents: Any) -> Any:
    """A scan that stores no block's intermediate values."""
    # The transpose of each slice would be as large as the data, so moving data is stacked instead.
    moving = is_perturbed(tangents[0].value[1])

    def scanned(work: Boxed[Any]) -> T:
        visit, data = work.value

        @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
        def part(item: Any) -> T:
            return visit(*(item if moving else _window(data, item, length)[1:]))

        items = stacked(data, length, "edge") if moving else jnp.arange(-(-len(data.x) // length))
        zeros = _zeros(part, jax.tree.map(lambda a: a[0], items))
        return scan(lambda total, item: (merge(total, part(item)), None), zeros, items)[0]

    return jvp_of_perturbed(scanned, primals[0], tangents[0])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedRows(AbstractRows):
    """Rows in JAX arrays, for use inside a compiled function. A pytree."""

    data: Block

    @property
    def size(self) -> int:
        return self.data.x.shape[0]

    @property
    def epsilon(self) -> float:
        return epsilon()

    @property
    def _length(self) -> int:
        """The rows in each block. Under `jax.export` the size may be a symbol."""
        if not isinstance(self.size, int) or is_sparse(self.data.x):
            return self.size
        most = min(max(_BLOCK_ENTRIES // max(self.width, 1), _LEAST_ROWS), _MOST_ROWS)
        return -(-self.size // max(-(-self.size // most), 1))

    def _block(self, raw: Block) -> Block:
        """Some rows, converted to floats and passed through the stages."""
        x = entrywise(lambda entries: jnp.asarray(entries, float_dtype()), raw.x)
        weight, offset = jax.tree.map(lambda a: jnp.asarray(a, x.dtype), (raw.weight, raw.offset))
        y = None if raw.y is None else jnp.asarray(raw.y)
        return run_stages(self.stages, Block(dense(x) if self.densify else x, y, weight, offset))

    def reduce(self, function: Callable[..., T], merge: Callable[[T, T], T], *args: Any) -> T:
        if self._length == self.size:
            return function(self._block(self.data), *args)

        def visit(raw: Block, live: Array) -> T:
            return function(masked(self._block(raw), live), *args)

        # A custom derivative must be given every array that the function closes over.
        explicit = eqx.filter_closure_convert(visit, *_window(self.data, 0, self._length)[1:])
        return _reduce(merge, self._length, Boxed((explicit, self.data)))

    def map(self, function: Callable[..., T], *args: Any) -> T:
        def at_once() -> T:
            return function(self._block(self.data), *args)

        def part(i: Any) -> tuple[Array, T]:
            start, raw, _ = _window(self.data, i, self._length)
            return start, function(self._block(raw), *args)

        def write(i: Array, out: T) -> T:
            start, rows = stop_gradient(part(i))
            return jax.tree.map(
                lambda o, r: lax.dynamic_update_slice_in_dim(o, r, start, 0), out, rows
            )

        if self._length == self.size:
            return at_once()
        # Each step of one expression would cross main memory, so only the derivative is left to it.
        formula = at_once()
        empty = varying(jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), formula))
        return attach(
            lax.fori_loop(0, -(-self.size // self._length), write, empty), lambda: formula
        )

    def whole(self) -> Block:
        return self._block(self.data)

    def like(self, block: Block) -> "TracedRows":
        return TracedRows(block, width=block.x.shape[1], soft=self.soft, sparse=is_sparse(block.x))

    def subset(self, keep: Bool[ArrayLike, " rows"]) -> Self:
        return dataclasses.replace(self, data=masked(self.data, keep))

    def take(self, index: Int[Array, " picked"], live: Bool[Array, " picked"]) -> Self:
        """A copy of the rows at `index`, with weight 0 where not `live`."""

        def picked(array: Any) -> Any:
            if is_sparse(array):
                return array[jnp.where(live, index, self.size)]
            return jnp.asarray(array).at[index].get(mode="clip")

        data = jax.tree.map(picked, self.data, is_leaf=is_sparse)
        return dataclasses.replace(self, data=masked(data, live))

    def sample(self, count: int) -> Self:
        if self.size <= count:
            return self
        return self.take(jnp.asarray(spread_over(self.size, count)), jnp.ones(count, bool))
