"""The sharded runner: each device passes over its own rows, and only the results travel.

Where the layout of the rows is known, a pass is a `shard_map`. Under `jit`, automatic axes hide
it: a pass is then a `vmap` over as many runs of rows as there are devices, which XLA's partitioner
leaves where they lie. It would gather the rows for a plain loop over blocks.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Bool, Int

from .device import DeviceRows, in_tiles
from .rows import Block, add, as_pytree
from .varying import varying

T = TypeVar("T")

_RUNS = "linjax_runs"


def device_rows(data: Block, width: int, soft: bool) -> DeviceRows:
    """The traced runner for `data`: a sharded one if its rows may be on several devices."""
    layouts = [layout for layout in map(_layout, jax.tree.leaves(data)) if layout is not None]
    for mesh, axes in layouts:
        if axes:
            return ShardedRows(_placed(data, mesh, axes), width, soft, (), mesh, axes)
    for mesh, axes in layouts:
        # So few rows are smaller than the sums that their runs would exchange.
        if axes is None and len(data.x) > _count(mesh, mesh.auto_axes) * width:
            return ShardedRows(data, width, soft, (), mesh, None)
    return DeviceRows(data, width, soft)


def _layout(array: Any) -> tuple[Any, tuple[str, ...] | None] | None:
    """An array's mesh and the axes that split its rows, or None for those if they are hidden."""
    if not isinstance(array, jax.Array):
        return None
    traced = isinstance(array, Tracer)
    sharding = jax.typeof(array).sharding if traced else array.sharding
    if not isinstance(sharding, jax.NamedSharding):
        return None
    mesh = sharding.mesh
    rows, *columns = (_names(entry) for entry in (*sharding.spec, None))
    if traced and not rows and _count(mesh, mesh.auto_axes) > 1:
        return mesh, None
    # A pass needs whole rows, so axes that split the columns are put to splitting the rows.
    every = sum(columns, rows)
    if every and len(array) % _count(mesh, every):
        return mesh, rows or None
    return mesh, every


def _names(entry: Any) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def _count(mesh: Any, axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _placed(arrays: T, mesh: Any, axes: tuple[str, ...] = ()) -> T:
    """Split the rows over `axes`, in the arrays' types. Automatic axes take care of themselves."""
    if not mesh.explicit_axes:
        return arrays
    explicit = tuple(axis for axis in axes if axis in mesh.explicit_axes)
    return jax.reshard(arrays, jax.NamedSharding(mesh, jax.P(explicit) if explicit else jax.P()))


def gathered(array: Any) -> Any:
    """Labels or weights, whole on each device, since explicit axes refuse to sort them."""
    return (
        _placed(array, jax.typeof(array).sharding.mesh) if isinstance(array, jax.Array) else array
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ShardedRows(DeviceRows):
    """Rows split over the `axes` of a mesh, or if `axes` is None, in any way over its devices."""

    mesh: Any = dataclasses.field(default=None, metadata={"static": True})
    axes: tuple[str, ...] | None = dataclasses.field(default=None, metadata={"static": True})

    def _on_shards(self, work: Callable[..., T], args: Any, *, per_row: bool) -> T:
        """Run `work(local_rows, axes, *args)` on each device."""

        def local(data: Block, stages: Any, args: Any) -> T:
            rows = DeviceRows(data, self.width, self.soft, stages)
            return work(rows, self.axes or (_RUNS,), *args)

        if self.axes is None:
            runs = in_tiles(self.data, -(-self.size // _count(self.mesh, self.mesh.auto_axes)))
            each = jax.vmap(local, (0, None, None), 0 if per_row else None, _RUNS)
            result = each(runs, self.stages, args)
            return (
                jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), result) if per_row else result
            )
        split, whole = jax.P(self.axes), jax.P()
        return jax.shard_map(
            local,
            mesh=self.mesh,
            in_specs=(split, whole, whole),
            out_specs=split if per_row else whole,
            check_vma=False,
        )(_placed(self.data, self.mesh, self.axes), *_placed((self.stages, args), self.mesh))

    def reduce(
        self,
        function: Callable[..., T],
        merge: Callable[[T, T], T],
        *args: Any,
        least: int = 0,
    ) -> T:
        def work(rows: DeviceRows, axes: tuple[str, ...], function: Any, *args: Any) -> T:
            part = rows.reduce(function, merge, *args, least=least)
            return lax.psum(part, axes) if merge is add else _merge_across(part, merge, axes)

        return self._on_shards(work, (as_pytree(function), *args), per_row=False)

    def map(self, function: Callable[..., T], *args: Any) -> T:
        def work(rows: DeviceRows, _: tuple[str, ...], *call: Any) -> Any:
            return rows.map(*call)

        values = self._on_shards(work, (as_pytree(function), *args), per_row=True)
        return jax.tree.map(lambda a: a[: self.size], values)

    def whole(self) -> Block:
        """The rows gathered on every device: for wide data, smaller than its scatter."""
        return DeviceRows(_placed(self.data, self.mesh), self.width, self.soft, self.stages).whole()

    def take(self, index: Int[Array, " picked"], live: Bool[Array, " picked"]) -> Self:
        """Each device gets every picked position, live only for the rows that it holds."""

        def work(rows: DeviceRows, axes: tuple[str, ...], index: Array, live: Array) -> Block:
            local = index - lax.axis_index(axes) * rows.size
            return rows.take(local, live & (local >= 0) & (local < rows.size)).data

        return dataclasses.replace(self, data=self._on_shards(work, (index, live), per_row=True))


def _merge_across(part: T, merge: Callable[[T, T], T], axes: tuple[str, ...]) -> T:
    """Give every device all the parts, each in its own slot of a sum, and merge them in order."""
    mine = jnp.arange(lax.axis_size(axes)) == lax.axis_index(axes)
    slots = jax.tree.map(lambda a: jnp.where(mine.reshape(-1, *(1,) * a.ndim), a, 0), part)
    parts = lax.psum(slots, axes)
    zeros = jax.tree.map(lambda a: jnp.zeros_like(a[0]), parts)
    return lax.scan(lambda total, part: (merge(total, part), None), zeros, parts)[0]


def on_mesh(function: Callable[[DeviceRows, Any], T], rows: DeviceRows, args: Any) -> T:
    """Call a jitted `function`, in the way that the mesh of the rows needs, if they have one."""
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(rows.data))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*varying((rows, args), (rows, args)))
    with jax.sharding.use_abstract_mesh(mesh):
        if isinstance(rows, ShardedRows):
            return function(rows, args)
        # A `vmap` over fits may be what is sharded, which explicit axes can't follow through a fit.
        leaves, structure = jax.tree.flatten((rows, args))
        outputs = []

        def flat(*leaves: Array) -> list[Array]:
            leaves_out, output = jax.tree.flatten(function(*structure.unflatten(leaves)))
            outputs.append(output)
            return leaves_out

        results = jax.sharding.auto_axes(flat, axes=mesh.explicit_axes, out_sharding=jax.P())(
            *leaves
        )
        return outputs[0].unflatten(results)
