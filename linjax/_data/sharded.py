"""Sharded rows: each device passes over its own rows, and only the results travel.

Where the layout of the rows is known, a pass is a `shard_map`. Under `jit`, automatic axes hide
it: a pass is then a `vmap` over as many runs of rows as there are devices, which XLA's partitioner
leaves where they lie. It would gather the rows for a plain loop over blocks.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Bool, Int

from .._backend import Boxed, call_traced
from .design import is_sparse
from .rows import STATIC, Block, add
from .traced import TracedRows, masked, stacked

T = TypeVar("T")

_RUNS = "linjax_runs"


def traced_rows(data: Block, **form: Any) -> TracedRows:
    """The rows of `data`, of the given `form`: sharded if they may be on several devices."""
    arrays = [] if is_sparse(data.x) else jax.tree.leaves(data)
    layouts = [layout for layout in map(_layout, arrays) if layout is not None]
    for mesh, axes in layouts:
        if axes:
            return ShardedRows(_placed(data, mesh, axes), mesh, axes, **form)
    for mesh, axes in layouts:
        # So few rows are smaller than the sums that their runs would exchange.
        if axes is None and len(data.x) > _count(mesh, mesh.auto_axes) * form["width"]:
            return ShardedRows(data, mesh, None, **form)
    return TracedRows(data, **form)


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


def replicated(array: Any) -> Any:
    """`array` whole on each device, if its mesh has explicit axes; otherwise `array` itself.

    JAX refuses to sort or index along such an axis. This is for labels and weights, not features.
    """
    if not isinstance(array, jax.Array):
        return array
    return _placed(array, jax.typeof(array).sharding.mesh)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ShardedRows(TracedRows):
    """Rows split over the `axes` of a mesh, or if `axes` is None, in any way over its devices."""

    mesh: Any = dataclasses.field(default=None, metadata=STATIC)
    axes: tuple[str, ...] | None = dataclasses.field(default=None, metadata=STATIC)

    @property
    def _current_mesh(self) -> Any:
        """The mesh, with the kinds of axes that it has in this trace."""
        current = jax.sharding.get_abstract_mesh()
        return self.mesh if current.empty else current

    def _unsharded(self, data: Block, stages: Any) -> TracedRows:
        return TracedRows(data, stages=stages, width=self.width, soft=self.soft)

    def _on_shards(self, work: Callable[..., T], args: Any, *, per_row: bool) -> T:
        """Run `work(local_rows, axes, *args)` on each device."""

        def local(data: Block, common: Boxed[Any]) -> T:
            stages, args = common.value
            return work(self._unsharded(data, stages), self.axes or (_RUNS,), *args)

        common = Boxed((self.stages, args))
        if self.axes is None:
            length = -(-self.size // _count(self.mesh, self.mesh.auto_axes))
            runs = masked(*stacked(self.data, length, "constant"))
            result = jax.vmap(local, (0, None), 0 if per_row else None, _RUNS)(runs, common)
            return (
                jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), result) if per_row else result
            )
        split, whole, mesh = jax.P(self.axes), jax.P(), self._current_mesh
        return jax.shard_map(
            local,
            mesh=mesh,
            in_specs=(split, whole),
            out_specs=split if per_row else whole,
            check_vma=False,
        )(_placed(self.data, mesh, self.axes), _placed(common, mesh))

    def reduce(self, function: Callable[..., T], merge: Callable[[T, T], T], *args: Any) -> T:
        def work(rows: TracedRows, axes: tuple[str, ...], *args: Any) -> T:
            part = rows.reduce(function, merge, *args)
            return lax.psum(part, axes) if merge is add else _merge_across(part, merge, axes)

        return self._on_shards(work, args, per_row=False)

    def map(self, function: Callable[..., T], *args: Any) -> T:
        if self.axes is None:  # One plain expression, which XLA shards with what surrounds it.
            return function(self._block(self.data), *args)
        return self._on_shards(lambda rows, _, *args: rows.map(function, *args), args, per_row=True)

    def whole(self) -> Block:
        """The rows gathered on every device: for wide data, smaller than its scatter."""
        return self._block(_placed(self.data, self._current_mesh))

    def take(self, index: Int[Array, " picked"], live: Bool[Array, " picked"]) -> Self:
        """Each device gets every picked position, live only for the rows that it holds."""

        def work(rows: TracedRows, axes: tuple[str, ...], index: Array, live: Array) -> Block:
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


def call_on_mesh(function: Callable[..., T], rows: TracedRows, *args: Any) -> T:
    """`function(rows, *args)` as one program, whose results are whole on every device.

    Much of a fit can't be traced on explicit axes, so within it they are automatic.
    """
    return call_traced(_on_automatic_axes, function, rows, *args)


def map_on_mesh(function: Callable[..., T], rows: TracedRows, *args: Any) -> T:
    """Like `call_on_mesh`, for a function that only maps the rows: its results stay with them."""
    if not isinstance(rows, ShardedRows) or not rows.mesh.explicit_axes:
        return call_on_mesh(function, rows, *args)
    with jax.sharding.use_abstract_mesh(jax.typeof(rows.data.x).sharding.mesh):
        return call_traced(function, rows, *args)


def _on_automatic_axes(function: Callable[..., T], *args: Any) -> T:
    leaves, structure = jax.tree.flatten(Boxed(args))
    meshes = (jax.typeof(array).sharding.mesh for array in leaves)
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    structures = []

    def flat(*leaves: Array) -> list[Array]:
        results, structure_out = jax.tree.flatten(
            Boxed(function(*structure.unflatten(leaves).value))
        )
        structures.append(structure_out)
        return results

    with jax.sharding.use_abstract_mesh(mesh):
        results = jax.sharding.auto_axes(flat, axes=mesh.explicit_axes, out_sharding=jax.P())(
            *leaves
        )
    return structures[0].unflatten(results).value
