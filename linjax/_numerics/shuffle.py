"""A pseudo-random order that is computed a position at a time, with no sort and no table.

The number of items may be traced, so padding and deleted rows have no effect on the order.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Int, UInt32

from .._backend.context import varying

_ROUNDS = 16


def scramble(x: UInt32[ArrayLike, "*shape"]) -> UInt32[Array, "*shape"]:
    """A hash: each bit of `x` changes about half the bits of the result."""
    x = jnp.asarray(x)
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def shuffled(
    positions: Int[Array, " picked"], count: Int[ArrayLike, ""], seed: UInt32[ArrayLike, ""]
) -> Int[Array, " picked"]:
    """The items at `positions`, in the permutation of `0..count-1` that `seed` chooses.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway: each round pairs the items by a
    reflection, and tosses a coin for each pair.
    """
    size = jnp.maximum(count, 1).astype(np.uint32)

    def swap(i: Array, item: Array) -> Array:
        salt = scramble(scramble(seed) + i.astype(np.uint32))
        pivot = salt % size
        partner = jnp.where(pivot >= item, pivot - item, pivot + size - item)
        heads = scramble(jnp.maximum(item, partner) ^ salt) >> 31 == 1
        return jnp.where(heads, partner, item)

    start = varying(positions.astype(np.uint32), (count, seed))
    return lax.fori_loop(0, _ROUNDS, swap, start).astype(np.int32)
