"""Arithmetic whose value and gradient stay finite."""

from typing import Any

from .._backend import stop_gradient, xp


def positive_or_one(x: Any) -> Any:
    """Replace zeros by ones, so that a division, root or logarithm keeps a finite gradient."""
    return xp.where(x == 0, 1, x)


def root(x: Any) -> Any:
    """The square root, with derivative 0 at 0."""
    return xp.where(x == 0, 0, xp.sqrt(positive_or_one(x)))


def log_softmax(scores: Any, axis: int = -1) -> Any:
    """`scores - log(sum(exp(scores)))`, which can't overflow."""
    shifted = scores - stop_gradient(scores.max(axis, keepdims=True))
    return shifted - xp.log(xp.exp(shifted).sum(axis, keepdims=True))


def softmax(scores: Any, axis: int = -1) -> Any:
    """`exp(scores) / sum(exp(scores))`, which can't overflow."""
    powers = xp.exp(scores - stop_gradient(scores.max(axis, keepdims=True)))
    return powers / powers.sum(axis, keepdims=True)


def log_sigmoid(x: Any) -> Any:
    """`-log(1 + exp(-x))`, which can't overflow."""
    negative = xp.where(x < 0, x, 0)  # NumPy's `logaddexp` is not vectorised.
    return negative - xp.log1p(xp.exp(xp.where(x < 0, x, -x)))


def log_ratio(top: Any, bottom: Any, difference: Any) -> Any:
    """`log(top / bottom)`, which keeps its digits near 0 by the `difference`, `top - bottom`."""
    share = difference / bottom
    return xp.where(share > -0.5, xp.log1p(xp.maximum(share, -0.75)), xp.log(top / bottom))
