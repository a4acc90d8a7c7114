"""What tests need to know of a likelihood, beyond the loss that a fit minimises."""

import math
from typing import Any

import jax
from jaxtyping import Array, Float

from .. import losses
from .._backend import special, stop_gradient, xp
from .._convex.family import AbstractFamily, Derivatives, Scores
from .._convex.minimise import Task, minimise
from .._convex.problem import scores_of
from .._data.rows import AbstractRows, Block
from .._models.families import (
    AbstractBinomial,
    AbstractLogLink,
    ComplementaryLogLog,
    CumulativeLogit,
    Gamma,
    Gaussian,
    Softmax,
    Tweedie,
    family,
)
from .._models.glm import GLM
from .._models.logistic import LogisticRegression
from .._models.ordinal import OrdinalRegression
from .._numerics.guarded import positive_or_one

# The Tweedie density's series is summed over this many terms to each side of its largest. They are
# at least a third of its standard deviation apart, and if not adjacent, at most two thirds.
_TERMS = 24
# Slopes that cancel to this share of their sizes leave the loss within about its square.
_BALANCED = 1e-8


def name_of(head: Any) -> tuple[str, float | None]:
    """The name of a model's likelihood, and its parameter. `TypeError` if it has none."""
    if isinstance(head, OrdinalRegression):
        return "ordinal", None
    if isinstance(head, GLM) and head._family:
        return head._family.loss.name, next(iter(head._family.loss.parameters), None)
    if isinstance(head, LogisticRegression) or getattr(head, "row_loss", 0) is losses.cross_entropy:
        return "logit" if len(head.weight) == 1 else "softmax", None
    raise TypeError(
        "summary needs a likelihood: a fitted LogisticRegression, OrdinalRegression or GLM of a "
        f"built-in family, not this {type(head).__name__}. From a Solution, pass its model. For "
        "another smooth loss, use posterior."
    )


def is_dispersed(family: AbstractFamily) -> bool:
    """Whether the variance of a response has a factor that the fit leaves unknown."""
    return isinstance(family, Gaussian | Gamma | Tweedie)


@family
class Expected(AbstractFamily):
    """A GLM's family with Fisher's information: the curvature where the response is its mean."""

    observed: Any

    def derivatives(self, scores: Scores, block: Block) -> Derivatives:
        at_mean = block._replace(y=self.observed.mean(scores[0]))
        curvature = self.observed.derivatives(scores, at_mean).curvature
        return self.observed.derivatives(scores, block)._replace(curvature=curvature)


def for_errors(family: AbstractFamily) -> AbstractFamily:
    """The family whose curvature gives the usual standard errors, which are statsmodels'."""
    return Expected(family) if isinstance(family, AbstractLogLink | ComplementaryLogLog) else family


def pearson(family: AbstractFamily, scores: Scores, block: Block) -> Float[Array, " rows"]:
    """Each row's squared residual, over its variance at a dispersion of 1."""
    _, slope, curvature = Expected(family).derivatives(scores, block)
    return (slope * slope / positive_or_one(curvature))[0]


def least_losses(family: AbstractFamily, block: Block) -> Any:
    """Each row's loss under a parameter of its own. Shares and soft labels have an entropy."""
    if not isinstance(family, AbstractBinomial | Softmax | CumulativeLogit):
        return 0.0
    shares = family.targets(block)
    return -special.xlogy(shares, shares / positive_or_one(shares.sum(0))).sum(0)


def without_features(rows: AbstractRows) -> AbstractRows:
    """The labels, weights and offsets alone."""
    return rows.then(lambda block: block._replace(x=xp.zeros((block.x.shape[0], 0))), width=0)


def null_loss(labels: AbstractRows, family: AbstractFamily, total: float) -> Any:
    """The least sum of losses with a bias alone, for rows of this `total` weight."""
    means = labels.sum(lambda block: family.targets(block) @ block.weight) / total
    point = family.start(means, means, None).bias[:, None]

    def at_start(block: Block) -> tuple[Array, Array, Array]:
        loss, slope, _ = family.derivatives(scores_of(point, block, family.extras), block)
        return loss @ block.weight, slope @ block.weight, xp.abs(slope).sum(0) @ block.weight

    loss, gradient, size = labels.sum(at_start)
    if xp.abs(gradient).max() <= _BALANCED * size:  # The start is exact unless there are offsets.
        return loss
    with jax.enable_x64(True):
        return total * minimise(labels, Task(family, point, 0.0)).loss


def log_likelihood(rows: AbstractRows, family: AbstractFamily, loss: Any, dispersion: Any) -> Any:
    """The log-likelihood of a fit that has this sum of losses."""
    return -loss / dispersion - rows.sum(_constants, family, xp.asarray(dispersion))


def _constants(block: Block, family: AbstractFamily, dispersion: Array) -> Float[Array, ""]:
    return (_constant(family, block.y, dispersion) * block.weight).sum()


def _constant(family: Any, y: Array, dispersion: Array) -> Any:
    """The negative log-likelihood of a response that is at its mean."""
    if not is_dispersed(family):
        return family.saturated(y)
    power, some = getattr(family, "power", 0), y + (y == 0)
    if power == 1:  # A quasi-likelihood: Poisson's, over the dispersion.
        return losses.poisson.saturated(y) / dispersion
    if power == 2:
        return xp.log(some * dispersion) + losses.poisson.saturated(1 / dispersion)
    if 1 < power < 2:
        return xp.where(y == 0, 0, _compound_poisson(some, power, dispersion))
    # The saddlepoint approximation, which is exact for the Gaussian and the inverse Gaussian.
    return xp.log(2 * math.pi * dispersion * some**power) / 2


def _compound_poisson(y: Array, power: float, dispersion: Array) -> Array:
    """`-log` of the density at its mean `y` of a sum of `j` gamma variables, for a Poisson `j`."""
    shape, mean = (2 - power) / (power - 1), y ** (2 - power) / ((2 - power) * dispersion)
    stride = stop_gradient(xp.maximum(xp.floor(xp.sqrt(mean / (1 + shape)) / 1.5), 1))
    j = stop_gradient(xp.round(mean)) + stride * xp.arange(-_TERMS, _TERMS + 1)[:, None]
    count = xp.maximum(j, 1)

    def log_poisson(k: Array, rate: Array) -> Array:
        found = losses.poisson.derivatives(xp.broadcast_to(xp.log(rate), k.shape)[None], k)
        return -found.loss - losses.poisson.saturated(k)

    # A gamma density of shape `k` at `y` is `k / y` times a Poisson probability of `k`.
    terms = log_poisson(count, mean) + log_poisson(shape * count, shape * mean)
    terms = xp.where(j < 1, -xp.inf, terms + xp.log(shape * count * stride / y))
    return -special.logsumexp(terms, 0)
