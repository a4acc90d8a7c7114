"""The traced runner: passes are compiled loops over the blocks of a device array."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, ArrayLike, Bool, Int

from .rows import AbstractRows, Block, Stage, as_pytree, run_stages, tile_rows
from .tracing import float_dtype, is_perturbed, jvp_of_perturbed, precise, select
from .varying import varying

T = TypeVar("T")

# Tiles are merged in groups, and the groups with each other, so that rounding errors stay small.
_GROUP = 64


@jax.jit
@precise
def visit(function: Callable[..., T], stages: tuple[Stage, ...], block: Block, args: Any) -> T:
    """Apply `function` to a raw block. Jitted so that finding its shapes costs no second trace."""
    return function(run_stages(stages, block), *args)


def masked(block: Block, live: Bool[ArrayLike, " rows"]) -> Block:
    """Give weight 0 to the rows that are not `live`."""
    weight = jnp.ones((), float_dtype()) if block.weight is None else block.weight
    return block._replace(weight=jnp.where(live, weight, 0))


def window(arrays: T, start: ArrayLike, length: int) -> T:
    """The same `length` rows of each array."""
    return jax.tree.map(
        lambda a: lax.dynamic_slice_in_dim(a, start, length, allow_negative_indices=False), arrays
    )


def merge_range(
    part: Callable[[Array], T], merge: Callable[[T, T], T], start: ArrayLike, stop: ArrayLike
) -> T:
    """Merge `part(i)` for `i` from `start` to `stop`."""
    zeros = _zeros(part, jnp.asarray(start))
    return lax.fori_loop(start, stop, lambda i, total: merge(total, part(i)), zeros)


def _zeros(function: Callable[[Any], T], argument: Any) -> T:
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, argument))


def in_tiles(data: Block, tile: int) -> Block:
    """Pad with rows of weight 0, and reshape to (tiles, tile, ...)."""

    def stack(array: Array) -> Array:
        padding = [(0, -len(array) % tile)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(-1, tile, *array.shape[1:])

    return jax.tree.map(stack, masked(data, jnp.ones(len(data.x), bool)))


def _tile_at(data: Block, i: Array, tile: int) -> Block:
    """A tile sliced out in place, so that the data is never copied. The last one overlaps."""
    start = jnp.minimum(i * tile, len(data.x) - tile)
    return masked(window(data, start, tile), start + jnp.arange(tile) >= i * tile)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
@precise
def _reduce(merge: Callable[[T, T], T], tile: int, work: Any) -> T:
    function, stages, data, args = work
    tiles = -(-len(data.x) // tile)

    def part(i: Array) -> T:
        return visit(function, stages, _tile_at(data, i, tile), args)

    def group(g: Array) -> T:
        return merge_range(part, merge, g * _GROUP, jnp.minimum((g + 1) * _GROUP, tiles))

    if tiles <= 4 * _GROUP:
        return merge_range(part, merge, 0, tiles)
    return merge_range(group, merge, 0, -(-tiles // _GROUP))


@functools.partial(_reduce.defjvp, symbolic_zeros=True)
@precise
def _reduce_jvp(merge: Callable[[T, T], T], tile: int, primals: Any, tangents: Any) -> tuple[T, T]:
    """A scan that stores no tile's intermediate values."""
    # The transpose of each slice would be as large as the data, so moving data is stacked instead.
    stack = is_perturbed(tangents[0][2])

    def scanned(work: Any) -> T:
        function, stages, data, args = work

        @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
        def part(item: Any) -> T:
            return visit(function, stages, item if stack else _tile_at(data, item, tile), args)

        items = in_tiles(data, tile) if stack else jnp.arange(-(-len(data.x) // tile))
        zeros = _zeros(part, jax.tree.map(lambda a: a[0], items))
        return lax.scan(lambda total, item: (merge(total, part(item)), None), zeros, items)[0]

    return jvp_of_perturbed(scanned, primals[0], tangents[0])


def write_range(part: Callable[[Array], tuple[Array, T]], size: int, start: Any, stop: Any) -> T:
    """Arrays of `size` rows. For `i` from `start` to `stop`, `part(i)` gives a place and rows."""

    def write(i: Array, out: T) -> T:
        place, rows = part(i)
        return jax.tree.map(lambda o, r: lax.dynamic_update_slice_in_dim(o, r, place, 0), out, rows)

    shapes = jax.eval_shape(part, jnp.asarray(start))[1]
    empty = jax.tree.map(lambda s: lax.empty((size, *s.shape[1:]), s.dtype), shapes)
    return lax.fori_loop(start, stop, write, empty)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@precise
def _map(tile: int, work: Any) -> Any:
    function, stages, data, args = work

    def part(i: Array) -> tuple[Array, Any]:
        start = jnp.minimum(i * tile, len(data.x) - tile)
        block = masked(window(data, start, tile), jnp.ones(tile, bool))
        return start, visit(function, stages, block, args)

    return write_range(part, len(data.x), 0, -(-len(data.x) // tile))


@functools.partial(_map.defjvp, symbolic_zeros=True)
@precise
def _map_jvp(tile: int, primals: Any, tangents: Any) -> tuple[Any, Any]:
    def stacked(work: Any) -> Any:
        function, stages, data, args = work
        tiles = lax.map(lambda block: visit(function, stages, block, args), in_tiles(data, tile))
        return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[: len(data.x)], tiles)

    return jvp_of_perturbed(stacked, primals[0], tangents[0])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceRows(AbstractRows):
    """Rows in JAX arrays, for use inside a compiled function. A pytree."""

    data: Block
    width: int = dataclasses.field(metadata={"static": True})
    soft: bool = dataclasses.field(default=False, metadata={"static": True})
    stages: tuple[Stage, ...] = ()

    @property
    def size(self) -> int:
        return len(self.data.x)

    @property
    def is_wide(self) -> bool:
        return self.size < self.width

    def then(self, stage: Stage, *, width: int | None = None, soft: bool | None = None) -> Self:
        return dataclasses.replace(
            self,
            stages=(*self.stages, as_pytree(stage)),
            width=self.width if width is None else width,
            soft=self.soft if soft is None else soft,
        )

    def _tile(self, least: int = 0) -> int:
        # One loop has the whole thread pool, which needs larger tiles than one thread does.
        multiple = 16 if 32 < self.width <= 128 else 4
        return max(multiple * tile_rows(self.width), least)

    def reduce(
        self,
        function: Callable[..., T],
        merge: Callable[[T, T], T],
        *args: Any,
        least: int = 0,
    ) -> T:
        tiles = -(-self.size // self._tile(least))
        if tiles <= 1:
            return precise(function)(self.whole(), *args)
        work = (as_pytree(function), self.stages, self.data, args)
        return _reduce(merge, -(-self.size // tiles), work)

    def map(self, function: Callable[..., T], *args: Any) -> T:
        if self.size <= self._tile():
            return precise(function)(self.whole(), *args)
        return _map(self._tile(), (as_pytree(function), self.stages, self.data, args))

    def whole(self) -> Block:
        return precise(run_stages)(self.stages, masked(self.data, jnp.ones(self.size, bool)))

    def like(self, block: Block) -> "DeviceRows":
        return DeviceRows(block, block.x.shape[1], self.soft)

    def subset(self, keep: Bool[ArrayLike, " rows"]) -> Self:
        return dataclasses.replace(self, data=masked(self.data, keep))

    def take(self, index: Int[Array, " picked"], live: Bool[Array, " picked"]) -> Self:
        """A copy of the rows at `index`, with weight 0 where not `live`."""
        picked = jax.tree.map(lambda a: a.at[index].get(mode="clip"), self.data)
        return dataclasses.replace(self, data=masked(picked, live))

    def loop(self, more: Callable[[T], Bool[Array, ""]], body: Callable[[T], T], state: T) -> T:
        state = varying(state, (self, state))
        return lax.while_loop(more, lambda state: varying(body(state), state), state)

    def when(self, needed: Bool[Array, ""], work: Callable[[], T], otherwise: T) -> T:
        # A loop of one turn would not do: XLA lifts out of it all that no turn changes.
        like = (self, needed, otherwise)
        return lax.cond(
            _in_any_member(needed),
            lambda: varying(select(needed, work(), otherwise), like),
            lambda: varying(jax.tree.map(jnp.asarray, otherwise), like),
        )


@custom_vmap
def _in_any_member(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    return flag


@_in_any_member.def_vmap
def _in_any_member_vmap(size: int, batched: Any, flags: Array) -> tuple[Array, bool]:
    return _in_any_member(flags.any()), False
