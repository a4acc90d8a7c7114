"""Factorisations of one matrix at a time.

On a CPU, JAX spreads a stack of matrices over the thread pool and blocks one of its threads to
wait. As many such calls at once as there are threads hang for ever, and under `vmap` every call is
a stack. So every factorisation in linjax goes through `singly`.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float

from .tracing import precise

T = TypeVar("T")
Square = Float[Array, "*groups size size"]


def singly(function: Callable[..., T], **options: Any) -> Callable[..., T]:
    """`function` of matrices, which `vmap` applies in turn. It has no derivative."""

    def call(*matrices: Array) -> T:
        return function(*matrices, **options)

    return sequential_vmap(call) if jax.default_backend() == "cpu" else call


def over_groups(function: Callable[[Array], Array], matrices: Square) -> Square:
    """Apply a function of one matrix to each of a stack."""
    if matrices.ndim == 2:
        return function(matrices)
    each = functools.partial(over_groups, function)
    return each(matrices[0])[None] if len(matrices) == 1 else jax.vmap(each)(matrices)


def invert_lower(matrix: Float[Array, "size size"]) -> Float[Array, "size size"]:
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return lax.linalg.triangular_solve(matrix, identity, left_side=True, lower=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def inverse(matrix: Square, lower: bool = False) -> Square:
    """The inverse of each matrix, which may be `lower`-triangular."""
    return over_groups(singly(invert_lower if lower else jnp.linalg.inv), matrix)


@inverse.defjvp
@precise
def _inverse_jvp(lower: bool, primals: tuple[Square], tangents: tuple[Square]) -> tuple:
    result = inverse(primals[0], lower)
    return result, -result @ tangents[0] @ result
