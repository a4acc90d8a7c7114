"""The probabilities of classes whose scores are Gaussian."""

import math
from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Float

from .. import losses
from .._backend import scan, special, stop_gradient, xp
from .._convex.family import Scores
from .._core.loss import Loss
from .._models.families import AbstractBinomial
from .._models.glm import GLM
from .._models.ordinal import OrdinalRegression
from .._numerics.guarded import positive_or_one, root, softmax

# The trapezoid rule takes this many steps to each side, each of this many standard deviations.
_STEPS, _STEP = 48, 0.125
# `sigmoid(a)` is close to `Phi(a sqrt(pi / 8))`, whose mean under a Gaussian has a formula.
_PROBIT = math.pi / 8


def require_probabilities(head: Any) -> None:
    """Raise `TypeError` unless the model's scores stand for the probabilities of classes."""
    if isinstance(head, GLM):
        fits = isinstance(head._family, AbstractBinomial)
    else:  # A user's own loss is taken to be one of the softmax.
        loss = getattr(head, "row_loss", losses.squared_error)
        fits = (
            hasattr(head, "predict_proba")
            or loss is losses.cross_entropy
            or not isinstance(loss, Loss)
        )
    if not fits:
        raise TypeError("This model gives no probabilities of classes. Use variance or sample.")


def probabilities(head: Any, scores: Scores, spread: Array) -> Float[Array, "classes rows"]:
    """The mean probabilities. `spread` is each row's covariance matrix, or else its diagonal."""
    if len(scores) == 1 or isinstance(head, OrdinalRegression):
        # Each threshold's logit is the first output less some of the others.
        signs = xp.where(xp.arange(len(scores)) == 0, 1, -xp.tri(len(scores))).astype(scores.dtype)
        variances = xp.einsum("ak,aj,kjn->an", signs, signs, spread)
        link = head._family.mean if isinstance(head, GLM) else special.expit
        above = xp.pad(_mean_of(link, signs @ scores, variances), ((0, 1), (0, 0)))
        shares = xp.maximum(-xp.diff(above, axis=0, prepend=1), 0)
        return shares / shares.sum(0)
    if spread.ndim == 2:  # Independent scores, each set against a typical leading one.
        leading = (softmax(scores, 0) * spread).sum(0)
        return softmax(_moderated(scores - scores.max(0), spread + leading), 0)
    # `1 / p_k` is the sum of `exp(s_j - s_k)`, and each pair is moderated as two classes would be.
    variances = xp.diagonal(spread).T
    gaps = _moderated(scores - scores[:, None], variances + variances[:, None] - 2 * spread)
    top = stop_gradient(gaps.max(1))
    return softmax(-top - xp.log(xp.exp(gaps - top[:, None]).sum(1)), 0)


def _moderated(gap: Array, variance: Array) -> Array:
    """The log odds of the mean of `sigmoid(gap)`, by MacKay's approximation."""
    return gap / xp.sqrt(1 + _PROBIT * xp.maximum(variance, 0))


def _mean_of(function: Callable[[Array], Array], mean: Array, variance: Array) -> Array:
    """The mean of a function of a Gaussian, by the trapezoid rule.

    One node is at 0, where the function may be a step on the scale of a wide Gaussian.
    """
    deviation = root(xp.maximum(variance, 0))
    first = stop_gradient(xp.nan_to_num(-mean / positive_or_one(deviation) % _STEP))

    def add(totals: tuple[Array, Array], step: Array) -> tuple[tuple[Array, Array], None]:
        t = first + step
        density = xp.exp(-t * t / 2)
        return (totals[0] + density * function(mean + deviation * t), totals[1] + density), None

    steps = xp.arange(-_STEPS, _STEPS, dtype=mean.dtype) * _STEP
    (total, mass), _ = scan(add, (xp.zeros_like(function(mean)), xp.zeros_like(mean)), steps)
    return total / mass
