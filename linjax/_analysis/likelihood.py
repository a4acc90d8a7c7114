"""What tests need to know of a likelihood, beyond the loss that a fit minimises."""

import math
from typing import Any

import jax
from jaxtyping import Array, Float

from .._backend import special, xp
from .._convex.family import AbstractFamily, Point, Scores
from .._convex.minimise import minimise
from .._convex.preparation import Task
from .._data.rows import AbstractRows, Block, total_weight
from .._models.families import AbstractBinomial, Gaussian, Softmax
from .._models.glm import GLM
from .._models.logistic import LogisticRegression
from .._numerics.guarded import positive_or_one


def is_dispersed(family: AbstractFamily) -> bool:
    """Whether the variance of a response has a factor that the fit leaves unknown."""
    return isinstance(family, Gaussian)


def constant_term(rows: AbstractRows, family: Any) -> Any:
    """The negative log-likelihood at a dispersion of 1, less the sum of the losses."""
    if not hasattr(family, "saturated"):
        return 0.0
    return rows.sum(lambda block, family: (family.saturated(block.y) * block.weight).sum(), family)


def least_losses(family: AbstractFamily, block: Block) -> Any:
    """Each row's loss under a parameter of its own. Shares and soft labels have an entropy."""
    if not isinstance(family, AbstractBinomial | Softmax):
        return xp.zeros_like(block.weight)
    shares = family.targets(block)
    return -special.xlogy(shares, shares / positive_or_one(shares.sum(0))).sum(0)


def expected_curvature(family: Any, scores: Scores, block: Block) -> Scores:
    """Fisher's information in a GLM's predictor: the curvature where the response is its mean."""
    return family.derivatives(scores, block._replace(y=family.mean(scores[0]))).curvature


def pearson(family: Any, scores: Scores, block: Block) -> Float[Array, " rows"]:
    """Each row's squared residual over its variance at a dispersion of 1."""
    slope = family.derivatives(scores, block).slope
    return (slope * slope / positive_or_one(expected_curvature(family, scores, block)))[0]


def name_of(head: Any) -> str:
    """The name of a model's likelihood. `TypeError` if it has none."""
    if isinstance(head, LogisticRegression):
        return "logit" if head.num_classes == 2 else "softmax"
    if isinstance(head, GLM):
        return head.family
    raise TypeError(
        "summary needs a fitted LogisticRegression, OrdinalRegression or GLM, or a BasisExpansion "
        f"of one, not {type(head).__name__}. From a Solution, pass its model."
    )


def with_expected(family: AbstractFamily) -> AbstractFamily:
    """The family whose curvature gives the standard errors."""
    return family


def of_labels(
    rows: AbstractRows, family: Any, point: Point, loss: float, dispersion: float
) -> tuple[float, float]:
    """The least sum of losses with no features, and the log-likelihood of a fit with this `loss`."""
    rows = rows.in_double().then(_without_features, width=1).retained()
    with jax.enable_x64(True):
        null = minimise(rows, Task(family, xp.zeros((len(point), 2)), 0.0))
    total = total_weight(rows)
    if isinstance(family, Gaussian):  # At the variance that maximises it.
        return null.loss * total, -total / 2 * (xp.log(4 * math.pi * loss / total) + 1)
    return null.loss * total, -loss - constant_term(rows, family)


def _without_features(block: Block) -> Block:
    return block._replace(x=xp.zeros((block.x.shape[0], 1)))
