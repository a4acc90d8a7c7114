"""A pseudo-random order that is computed a position at a time, with no sort and no table.

The number of items may be traced, so deleted rows have no effect on the order.
"""

from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike, Int, UInt32

from .._backend import scan, xp

# Each round moves half the items. Another number would change the order of a resumed training.
_ROUNDS = 16


def scramble(x: Any) -> UInt32[Array, "*shape"]:
    """A hash of 32 bits: each bit of `x` changes about half the bits of the result."""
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
    size = xp.maximum(count, 1).astype(np.uint32)

    def swap(item: Array, salt: Array) -> tuple[Array, None]:
        gap = salt % size - item
        partner = xp.minimum(gap, gap + size)  # `gap` modulo `size`: a negative one has wrapped.
        heads = scramble(xp.maximum(item, partner) ^ salt) >> 31
        return item + heads * (partner - item), None

    salts = scramble(scramble(xp.asarray(seed)) + xp.arange(_ROUNDS, dtype=np.uint32))
    return scan(swap, positions.astype(np.uint32), salts)[0].astype(np.int32)
