"""Student's t distribution, which is the normal for infinite degrees of freedom."""

import math
import statistics

import numpy as np
from jaxtyping import Float

# The trapezoid rule on a logarithmic grid integrates these densities to rounding error.
_STEPS = np.exp(np.arange(-40, 80, 0.125))


def two_sided(t: Float[np.ndarray, "*shape"], freedom: float) -> Float[np.ndarray, "*shape"]:
    """`P(|T| > |t|)`, with its relative accuracy kept far into the tail."""
    if math.isinf(freedom):
        return np.vectorize(math.erfc, otypes=[float])(np.abs(t) / math.sqrt(2))

    def beyond(start: np.ndarray) -> np.ndarray:
        squares = (start[..., None] + _STEPS) ** 2
        return np.exp(-(freedom + 1) / 2 * np.log1p(squares / freedom)) @ _STEPS

    return beyond(np.abs(t)) / beyond(np.zeros(()))


def critical(share: float, freedom: float) -> float:
    """The `t` for which `two_sided` is `share`."""
    low, high = statistics.NormalDist().inv_cdf(1 - share / 2), 1e30
    for _ in range(0 if math.isinf(freedom) else 60):
        middle = math.sqrt(low * high)
        low, high = (
            (middle, high) if two_sided(np.array(middle), freedom) > share else (low, middle)
        )
    return low
