"""Entering a back end, and the conversions of arguments and results on the way."""

import functools
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from .context import float_dtype, is_eager, is_host, on_host, tracing, varying

P = ParamSpec("P")
T = TypeVar("T")

# To copy a larger argument into float64 can take as long as the call itself.
_WIDENED_ENTRIES = 2**20


@jax.tree_util.register_pytree_node_class
class Boxed(Generic[T]):
    """A pytree whose leaves are only the arrays of `value`; the rest is static.

    Users' modules hold functions and flags as leaves, which `jax.jit` and `jax.lax` loops refuse.
    """

    def __init__(self, value: T) -> None:
        self.value = value

    def tree_flatten(self) -> tuple[list[Any], Any]:
        leaves, structure = jax.tree.flatten(self.value)
        dynamic = [leaf if _is_dynamic(leaf) else None for leaf in leaves]
        static = tuple(None if _is_dynamic(leaf) else leaf for leaf in leaves)
        return dynamic, (structure, static)

    @classmethod
    def tree_unflatten(cls, aux: Any, dynamic: list[Any]) -> "Boxed[Any]":
        structure, static = aux
        leaves = [d if s is None else s for d, s in zip(dynamic, static, strict=True)]
        return cls(jax.tree.unflatten(structure, leaves))


def _is_dynamic(leaf: Any) -> bool:
    """A zero tangent keeps its array's place, or the other tangents would pair with wrong ones."""
    return eqx.is_array(leaf) or isinstance(leaf, SymbolicZero)


def is_on_host(array: Any) -> bool:
    """Whether NumPy can read an array that has values in place."""
    if not isinstance(array, jax.Array):
        return True
    devices = array.sharding.device_set
    return len(devices) == 1 and next(iter(devices)).platform == "cpu"


def to_numpy(tree: T, dtype: Any = np.float64, most: float = np.inf) -> T:
    """`tree` with NumPy arrays, with `dtype` for the floats of at `most` so many entries."""

    def converted(leaf: Any) -> Any:
        if not eqx.is_array(leaf) or not isinstance(leaf.dtype, np.dtype):  # Or it is a key.
            return leaf
        array = np.asarray(leaf)
        changes = array.dtype.char in "fd" and array.size <= most
        return array.astype(dtype, copy=False) if changes else array

    return jax.tree.map(converted, tree)


def as_result(tree: Any) -> Any:
    """`tree` as users get it: JAX arrays, with floats of `float_dtype`. Nothing is compiled.

    The arrays may share memory with those given. On the host they stay as they are.
    """
    if is_host():
        return tree
    leaves, structure = jax.tree.flatten(tree)
    moving = {i: a for i, a in enumerate(leaves) if isinstance(a, np.ndarray | np.generic)}
    with np.errstate(over="ignore"):
        moved = jax.device_put(to_numpy(moving, float_dtype()))
    return structure.unflatten(moved.get(i, leaf) for i, leaf in enumerate(leaves))


def call_on_host(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)` on NumPy, with all but its largest arguments in float64."""
    with on_host():
        result = function(*to_numpy(args, most=_WIDENED_ENTRIES))
    return as_result(result)


@functools.partial(jax.jit, static_argnums=0)
@tracing
def _program(function: Callable[..., T], call: Boxed[Any]) -> Boxed[T]:
    args, keywords = varying(call).value
    return Boxed(function(*args, **keywords))


def call_traced(function: Callable[..., T], *args: Any, **keywords: Any) -> T:
    """`function(*args)` as one JAX program. It is cached by all that is not an array."""
    return _program(function, Boxed((args, keywords))).value


def _apply(function: Callable[..., T], args: tuple, keywords: dict[str, Any]) -> T:
    return function(*args, **keywords)


def dispatched(function: Callable[P, T]) -> Callable[P, T]:
    """Run a public function of parameter-sized arrays on the host if they have values."""

    @functools.wraps(function)
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        if is_eager():
            return call_on_host(_apply, function, args, keywords)
        return call_traced(function, *args, **keywords)

    return call


def compiled(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` as a JAX program on either back end. The host gets NumPy arrays back."""

    @functools.wraps(function)
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        result = call_traced(function, *args, **keywords)
        return to_numpy(result, float_dtype()) if is_host() else result

    return call


def compiled_by_rows(
    function: Callable[..., T], rows: Any, *args: Any, length: int = 2048, axis: int = 0
) -> T:
    """`function(rows, *args)`, for JAX code that treats each row alone, such as a user's.

    The arrays of `rows` and of the result have the rows on `axis`. The host passes `length` rows at
    a time, repeating the last if need be, so that one program serves any number.
    """
    if not is_host():
        return function(rows, *args)
    size = jax.tree.leaves(rows)[0].shape[axis]

    def run_of(array: np.ndarray, start: int, stop: int) -> np.ndarray:
        return array.swapaxes(0, axis)[start:stop].swapaxes(0, axis)

    def piece(array: np.ndarray, start: int) -> np.ndarray:
        run, last = run_of(array, start, start + length), run_of(array, size - 1, size)
        lacking = start + length - size
        return np.concatenate([run, last.repeat(lacking, axis)], axis) if lacking > 0 else run

    # JAX works on each piece while the next is being passed.
    parts = [
        call_traced(function, jax.tree.map(functools.partial(piece, start=start), rows), *args)
        for start in range(0, size, length)
    ]
    parts = to_numpy(parts, float_dtype())
    return jax.tree.map(lambda *arrays: run_of(np.concatenate(arrays, axis), 0, size), *parts)
