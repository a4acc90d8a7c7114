"""The elastic-net penalty."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from .._backend import xp


def for_each_feature(name: str, strength: Any, width: int) -> Float[Array, " features"]:
    """A penalty's strength, given as one number or as one for each feature."""
    if np.shape(strength) not in ((), (width,)):
        raise ValueError(
            f"{name} must be one number, or one for each of the {width} features, not an array of "
            f"shape {np.shape(strength)}. To try several, use path, or cross_validate's grid."
        )
    return xp.broadcast_to(strength, (width,))


def penalty(weight: Array, l2: Any, l1: Any = None) -> Float[Array, ""]:
    """The sum of `l2/2 weight^2 + l1 |weight|`, whose subgradient at a zero weight is 0."""
    # In this order, l2 = 0 can't meet an overflow.
    value = (for_each_feature("l2", l2, weight.shape[-1]) * weight * weight).sum() / 2
    if l1 is None:
        return value
    return value + xp.vdot(for_each_feature("l1", l1, weight.shape[-1]) * xp.sign(weight), weight)
