"""The elastic-net penalty."""

from typing import Any

from jaxtyping import Array, Float

from .._backend import xp


def penalty(weight: Array, l2: Any, l1: Any = None) -> Float[Array, ""]:
    """`l2/2 |weight|^2 + l1 |weight|_1`, whose subgradient at a zero weight is 0."""
    value = ((l2 / 2 * weight) * weight).sum()  # In this order, l2 = 0 can't meet an overflow.
    return value if l1 is None else value + l1 * (xp.sign(weight) * weight).sum()
