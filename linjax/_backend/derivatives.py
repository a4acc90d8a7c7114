"""Control of derivatives. The host takes none, so there these are plain calls."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from .calls import Boxed
from .context import is_host, tracing

T = TypeVar("T")


def stop_gradient(tree: T) -> T:
    """`tree`, as a constant."""
    return tree if is_host() else jax.lax.stop_gradient(Boxed(tree)).value


class custom_jvp(Generic[T]):
    """`jax.custom_jvp`, for a function of either back end."""

    def __init__(self, function: Callable[..., T], nondiff_argnums: tuple[int, ...] = ()) -> None:
        self._function = function
        self._traced = jax.custom_jvp(tracing(function), nondiff_argnums)

    def defjvp(self, rule: Callable[..., Any], symbolic_zeros: bool = False) -> None:
        """Set the rule. JAX traces it after its caller has returned, so it needs `tracing` too."""
        self._traced.defjvp(tracing(rule), symbolic_zeros)

    def __call__(self, *args: Any) -> T:
        return (self._function if is_host() else self._traced)(*args)


def attach(value: T, formula: Callable[[], T]) -> T:
    """`value`, with the derivatives of `formula()`: the same quantity, found another way."""
    return value if is_host() else _attach(value, formula())


@jax.custom_jvp
def _attach(value: T, formula: T) -> T:
    return value


@_attach.defjvp
def _attach_jvp(primals: tuple[T, T], tangents: tuple[T, T]) -> tuple[T, T]:
    return _attach(*primals), tangents[1]


def is_differentiated(array: Any) -> Any:
    """Whether a derivative with respect to `array` is being taken."""
    return False if is_host() else _one_under_jvp(array) > 0


@jax.custom_jvp
def _one_under_jvp(array: jax.Array) -> jax.Array:
    return jnp.zeros((), array.dtype)


def _one_under_jvp_rule(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    zero = jnp.zeros((), primals[0].dtype)
    return zero + 1 if is_perturbed(tangents) else _one_under_jvp(*primals), zero


_one_under_jvp.defjvp(_one_under_jvp_rule, symbolic_zeros=True)


def is_perturbed(tangents: Any) -> bool:
    """Whether any of the tangents given to a rule with `symbolic_zeros` is not zero."""
    return any(not isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents))


def jvp_of_perturbed(function: Callable[[Any], T], primal: Any, tangent: Any) -> tuple[T, T]:
    """`jax.jvp` that skips symbolic zeros, which for the data would be as large as the data."""
    leaves, structure = jax.tree.flatten(primal)
    moving = {i: leaf for i, leaf in enumerate(jax.tree.leaves(tangent)) if is_perturbed(leaf)}

    def of_moving(moved: dict[int, Any]) -> T:
        return function(structure.unflatten(moved.get(i, leaf) for i, leaf in enumerate(leaves)))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))
