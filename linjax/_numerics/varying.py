"""Inside a user's `shard_map`, a loop's state must be typed as differing between devices."""

from typing import Any, TypeVar

import jax

T = TypeVar("T")


def varying(tree: T, like: Any) -> T:
    """Mark the arrays of `tree` as varying along each mesh axis where one of `like` does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    axes = frozenset().union(*map(_axes, jax.tree.leaves(like)))
    return jax.tree.map(lambda a: jax.lax.pcast(a, tuple(axes - _axes(a)), to="varying"), tree)


def _axes(array: Any) -> frozenset[str]:
    return jax.typeof(array).manual_axis_type.varying
