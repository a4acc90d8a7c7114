"""The sharded runner: each device passes over its own rows, and only the results travel."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from .device import DeviceRows
from .rows import add, as_pytree

T = TypeVar("T")


def row_axes(x: Any) -> tuple[Any, tuple[str, ...]] | None:
    """The mesh that `x` lives on and the axes that split its rows, or None if none do."""
    if not isinstance(x, jax.Array):
        return None
    traced = isinstance(x, jax.core.Tracer)
    sharding = jax.typeof(x).sharding if traced else x.sharding
    if not isinstance(sharding, jax.NamedSharding) or sharding.mesh.size <= 1:
        return None
    mesh, first = sharding.mesh, (*sharding.spec, None)[0]
    axes = (first,) if isinstance(first, str) else tuple(first or ())
    if traced and not axes:  # A tracer doesn't say how automatic axes split it.
        axes = tuple(mesh.auto_axes)
    if not axes or len(x) % math.prod(mesh.shape[axis] for axis in axes):
        return None
    return mesh, axes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ShardedRows(DeviceRows):
    """Rows split over the `axes` of a mesh, automatic or explicit."""

    mesh: Any = dataclasses.field(default=None, metadata={"static": True})
    axes: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})

    @property
    def is_wide(self) -> bool:
        return False

    def _on_shards(self, work: Callable[..., T], args: Any, *, per_row: bool) -> T:
        """Run `work(local_rows, *args)` on each device."""
        split, whole = jax.P(self.axes), jax.P()

        def local(data: Any, stages: Any, args: Any) -> T:
            return work(DeviceRows(data, self.width, self.soft, stages), *args)

        data = self.data
        if self.mesh.explicit_axes:
            explicit = tuple(axis for axis in self.axes if axis in self.mesh.explicit_axes)
            data = jax.reshard(data, jax.NamedSharding(self.mesh, jax.P(explicit)))
        return jax.shard_map(
            local,
            mesh=self.mesh,
            in_specs=(split, whole, whole),
            out_specs=split if per_row else whole,
            check_vma=False,
        )(data, self.stages, args)

    def reduce(
        self,
        function: Callable[..., T],
        merge: Callable[[T, T], T],
        *args: Any,
        coarse: bool = False,
    ) -> T:
        def work(rows: DeviceRows, function: Callable[..., T], *args: Any) -> T:
            part = rows.reduce(function, merge, *args, coarse=coarse)
            if merge is add:
                return lax.psum(part, self.axes)
            return _merge_across(part, merge, self.axes)

        return self._on_shards(work, (as_pytree(function), *args), per_row=False)

    def map(self, function: Callable[..., T], *args: Any) -> T:
        return self._on_shards(DeviceRows.map, (as_pytree(function), *args), per_row=True)

    def take(self, index: Int[Array, " picked"], live: Bool[Array, " picked"]) -> Self:
        """Each device gets every picked position, live only for the rows that it holds."""

        def work(rows: DeviceRows, index: Array, live: Array) -> Any:
            local = index - lax.axis_index(self.axes) * rows.size
            return rows.take(local, live & (local >= 0) & (local < rows.size)).data

        return dataclasses.replace(self, data=self._on_shards(work, (index, live), per_row=True))


def _merge_across(part: T, merge: Callable[[T, T], T], axes: tuple[str, ...]) -> T:
    """Give every device all the parts, each in its own slot of a sum, and merge them in order."""
    count, index = lax.axis_size(axes), lax.axis_index(axes)
    slots = jax.tree.map(lambda a: jnp.zeros((count, *a.shape), a.dtype).at[index].set(a), part)
    zeros = jax.tree.map(jnp.zeros_like, part)
    parts = lax.psum(slots, axes)
    return lax.scan(lambda total, part: (merge(total, part), None), zeros, parts)[0]
