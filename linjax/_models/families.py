"""The built-in losses as the minimiser takes them: each with a start, and what is known of it."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Array, Float

from .. import losses
from .._backend import epsilon, linalg, special, xp
from .._convex.family import AbstractFamily, Derivatives, Point, Scores, Start
from .._core.loss import Loss
from .._data.rows import Block
from .._numerics.guarded import positive_or_one
from .linear import indicators, num_outputs

# The bias of a class with no rows: its probability underflows, and its loss stays finite.
ABSENT = -100.0
# A guess takes the variance between classes for this share of what it is, lest they separate.
_HELD_BACK = 0.75
# A probit's or a cloglog's weights are about this share of a logit's.
_OF_LOGIT = 0.6


def family(cls: type) -> type:
    """Make a class a hashable pytree with no leaves."""
    return jax.tree_util.register_static(dataclasses.dataclass(frozen=True)(cls))


def _entropy(shares: Array) -> Float[Array, ""]:
    return -special.xlogy(shares, shares / shares.sum()).sum()


def _discriminant_guess(shares: Array, covariance: Array) -> Float[Array, "classes terms"]:
    """LDA's scores, from the covariance of the class indicators with whitened features."""
    inverse_root = positive_or_one(shares)[:, None] ** -0.5
    scaled = covariance * inverse_root
    factor = linalg.inverse_cholesky(xp.eye(len(shares)) - _HELD_BACK * scaled @ scaled.T)
    weight = factor.T @ (factor @ scaled) * inverse_root
    bias = xp.log(positive_or_one(shares)) - (weight * scaled * inverse_root).sum(1) / 2
    return xp.concatenate([weight, bias[:, None]], 1)


# One linear predictor


class AbstractGLMFamily(AbstractFamily):
    """A family of one output, the linear predictor."""

    @property
    @abc.abstractmethod
    def loss(self) -> Loss:
        """The formula."""

    @abc.abstractmethod
    def mean(self, predictor: Array) -> Array:
        """The inverse of the link."""

    def derivatives(self, scores: Scores, block: Block) -> Derivatives:
        return self.loss.derivatives(scores, block.y)

    def saturated(self, y: Array) -> Any:
        """The negative log-likelihood less the loss, which no parameter changes."""
        return self.loss.saturated(y)


class AbstractBinomial(AbstractGLMFamily):
    """A family of two outcomes. The labels are shares of success, or counts of both outcomes."""

    def outcomes(self, block: Block) -> tuple[Array, Array]:
        """Each row's failures and successes."""
        return losses.outcomes(block.y, block.x.dtype)

    def targets(self, block: Block) -> Float[Array, "2 rows"]:
        return xp.stack(self.outcomes(block))


@family
class Logit(AbstractBinomial):
    """Logistic regression of two classes."""

    loss: ClassVar[Any] = losses.logit
    saturation: ClassVar[float] = 12.0

    def mean(self, predictor: Array) -> Array:
        return special.expit(predictor)

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        guess = None if covariance is None else _discriminant_guess(mean, covariance)
        guess = None if guess is None else guess[1:] - guess[:1]
        bias = xp.log(mean[1:] / mean[:1])
        return Start(mean, bias, _entropy(mean), guess, True, mean.prod() / mean.sum())


@family
class Probit(AbstractBinomial):
    """The link of a normal latent variable."""

    loss: ClassVar[Any] = losses.probit
    saturation: ClassVar[float] = 5.0

    def mean(self, predictor: Array) -> Array:
        return special.ndtr(predictor)

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        guess = Logit().start(mean, variance, covariance).guess
        guess = None if guess is None else _OF_LOGIT * guess
        return Start(mean, special.ndtri(mean[1:] / mean.sum()), _entropy(mean), guess)


@family
class ComplementaryLogLog(AbstractBinomial):
    """The link of proportional hazards."""

    loss: ClassVar[Any] = losses.cloglog
    saturation: ClassVar[float] = 3.0

    def mean(self, predictor: Array) -> Array:
        return -xp.expm1(-xp.exp(predictor))

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        logit, hazard = Logit().start(mean, variance, covariance), xp.log1p(mean[1:] / mean[:1])
        bias, guess = xp.log(hazard), logit.guess
        if guess is not None:
            guess = _OF_LOGIT * guess + _as_bias(bias - _OF_LOGIT * logit.bias, guess)
        curvature = hazard**2 * mean[0] / mean[1] * mean.sum()
        return logit._replace(bias=bias, guess=guess, curvature=curvature)


def _as_bias(bias: Array, like: Point) -> Point:
    return xp.concatenate([xp.zeros_like(like[:, 1:]), bias[:, None]], 1)


@family
class Gaussian(AbstractGLMFamily):
    """Least squares."""

    loss: ClassVar[Any] = losses.gaussian
    quadratic: ClassVar[bool] = True

    def mean(self, predictor: Array) -> Array:
        return predictor

    def targets(self, block: Block) -> Float[Array, "1 rows"]:
        return (block.y if block.offset is None else block.y - block.offset)[None]

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        guess = None if covariance is None else xp.concatenate([covariance, mean[:, None]], 1)
        return Start(xp.ones(1), mean, variance[0] / 2, guess)


@family
class Poisson(AbstractGLMFamily):
    """Counts whose variance is their mean."""

    loss: ClassVar[Any] = losses.poisson
    saturation: ClassVar[float] = 12.0

    def mean(self, predictor: Array) -> Array:
        return xp.exp(predictor)

    def targets(self, block: Block) -> Float[Array, "3 rows"]:
        y, offset = block.y, xp.zeros_like(block.y) if block.offset is None else block.offset
        return xp.stack([y, xp.exp(offset), y * (xp.log(y + (y == 0)) - offset)])

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        count, exposure, best = mean
        bias = xp.log(xp.where(count > 0, count, epsilon()) / exposure)
        loss, guess = xp.maximum(best - count * bias, epsilon()), None
        if covariance is not None:  # Exact for normal features: counts tilt their distribution.
            exposed = covariance[1] / exposure
            weight = covariance[0] / positive_or_one(count) - exposed
            guess = xp.append(weight, bias - weight @ (weight / 2 + exposed))[None]
        return Start(xp.ones(1), bias[None], loss, guess, curvature=count)


class AbstractLogLink(AbstractGLMFamily):
    """A family with Poisson's mean and another variance. It starts where Poisson's would."""

    saturation: ClassVar[float] = Poisson.saturation

    @abc.abstractmethod
    def variance(self, mean: Array) -> Array:
        """The response's variance, if the dispersion is 1."""

    def mean(self, predictor: Array) -> Array:
        return xp.exp(predictor)

    def targets(self, block: Block) -> Float[Array, "3 rows"]:
        return Poisson().targets(block)

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        start = Poisson().start(mean, variance, covariance)
        return start._replace(
            loss=None, curvature=xp.nan_to_num(mean[0] ** 2 / self.variance(mean[0]))
        )


@family
class Gamma(AbstractLogLink):
    """Positive responses whose spread is in proportion to their mean."""

    loss: ClassVar[Any] = losses.gamma
    power: ClassVar[float] = 2.0

    def variance(self, mean: Array) -> Array:
        return mean**2


@family
class Tweedie(AbstractLogLink):
    """Responses whose variance is in proportion to a power of their mean."""

    power: float

    @property
    def loss(self) -> Loss:
        return losses.tweedie(self.power)

    @property
    def convex(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.power <= 2

    def variance(self, mean: Array) -> Array:
        return mean**self.power


@family
class NegativeBinomial(AbstractLogLink):
    """Counts that vary more than Poisson's."""

    dispersion: float

    @property
    def loss(self) -> Loss:
        return losses.negative_binomial(self.dispersion)

    def variance(self, mean: Array) -> Array:
        return mean + self.dispersion * mean**2


# A score for each class


@family
class Softmax(AbstractFamily):
    """Logistic regression of more than two classes. Its curvature is `diag(p) - p p'`."""

    num_classes: int
    shift_invariant: ClassVar[bool] = True
    saturation: ClassVar[float] = 12.0

    def derivatives(self, scores: Scores, block: Block) -> Derivatives:
        return losses.cross_entropy.derivatives(scores, block.y)

    def times(self, curvature: losses.Probabilities, change: Scores) -> Scores:
        p, _, mass = curvature
        product = p * (change - xp.einsum("kn,kn->n", p, change))
        return _scaled(product - p * product.sum(0), mass)  # Its sum is rounding error.

    def diagonal(self, curvature: losses.Probabilities) -> Scores:
        p, excess, mass = curvature
        return _scaled(p * (1 - p + p * excess), mass)

    def coupling(self, curvature: losses.Probabilities) -> Scores:
        p, _, mass = curvature
        return p if mass is None else p * xp.sqrt(mass)

    def targets(self, block: Block) -> Float[Array, "classes rows"]:
        return indicators(block, self.num_classes)

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        guess = None if covariance is None else _discriminant_guess(mean, covariance)
        bias = xp.where(mean > 0, xp.log(positive_or_one(mean)), ABSENT)
        return Start(mean, bias, _entropy(mean), guess, mean > 0, mean * (1 - mean / mean.sum()))


def _scaled(values: Array, mass: Array | None) -> Array:
    return values if mass is None else values * mass


def logistic(num_classes: int) -> AbstractFamily:
    """The family of the cross-entropy."""
    return Logit() if num_classes == 2 else Softmax(num_classes)


@family
class Margins(AbstractFamily):
    """A loss with a term for each class, which asks for a score of 1 there and less elsewhere."""

    loss: Loss
    num_classes: int

    def derivatives(self, scores: Scores, block: Block) -> Derivatives:
        return self.loss.derivatives(scores, block.y)

    def targets(self, block: Block) -> Float[Array, "classes rows"]:
        return indicators(block, self.num_classes)

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        """Least squares, on the targets at which the slopes at zero aim."""
        zeros = xp.zeros((num_outputs(self.num_classes), self.num_classes))
        codes = -self.loss.derivatives(zeros, xp.arange(self.num_classes)).slope / 2 / mean.sum()
        present = (mean > 0)[-len(zeros) :] | (self.loss == losses.squared_error)
        bias = xp.where(present, codes @ mean, ABSENT)
        guess = (
            None if covariance is None else xp.concatenate([codes @ covariance, bias[:, None]], 1)
        )
        return Start(mean, bias, None, guess, present, 2.0)


@family
class CumulativeLogit(AbstractFamily):
    """Ordered classes. The outputs are the first threshold's logit, and the gaps to the others."""

    num_classes: int
    saturation: ClassVar[float] = 12.0

    @property
    def extras(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.num_classes - 2

    def _to_logits(self, dtype: Any) -> Float[Array, "thresholds outputs"]:
        """Each threshold's logit is the first's, less the gaps below it."""
        matrix = -np.tri(self.num_classes - 1, dtype=dtype)
        matrix[:, 0] = 1
        return xp.asarray(matrix)

    def derivatives(self, scores: Scores, block: Block) -> Derivatives:
        matrix = self._to_logits(scores.dtype)
        logits, gaps = losses.cumulative_logit(matrix @ scores, scores[1:, :1], block.y)
        slope = matrix.T @ logits.slope + _below_first(gaps.slope)
        curvature = logits.curvature, _below_first(gaps.curvature)
        return Derivatives(logits.loss.sum(0) + gaps.loss.sum(0), slope, curvature)

    def times(self, curvature: tuple[Scores, Scores], change: Scores) -> Scores:
        matrix = self._to_logits(change.dtype)
        return matrix.T @ (curvature[0] * (matrix @ change)) + curvature[1] * change

    def diagonal(self, curvature: tuple[Scores, Scores]) -> Scores:
        return self._to_logits(curvature[0].dtype).T ** 2 @ curvature[0] + curvature[1]

    def targets(self, block: Block) -> Float[Array, "classes rows"]:
        return indicators(block, self.num_classes)

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        """The cumulative shares. A class with no rows gets no gap, or at an end a distant one."""
        below, above = xp.cumsum(mean)[:-1], xp.cumsum(mean[::-1])[-2::-1]
        thresholds = xp.clip(xp.log(below) - xp.log(above), ABSENT, -ABSENT)
        bias = xp.concatenate([-thresholds[:1], xp.diff(thresholds)])
        present = xp.append(True, (mean[1:-1] > 0) & (below[:-1] > 0) & (above[1:] > 0))
        return Start(mean, bias, _entropy(mean), None, present, mean.sum() / 3)


def _below_first(values: Scores) -> Scores:
    return xp.pad(values, ((1, 0), (0, 0)))
