"""The losses of logistic regression and the GLMs, each beside its slope and its curvature."""

import abc
import dataclasses
import math
from typing import ClassVar, NamedTuple

import jax
from jaxtyping import Array, Float

from .._backend import attach, epsilon, linalg, special, stop_gradient, xp
from .._convex.family import AbstractFamily, Derivatives, Scores, Start
from .._data.rows import Block
from .._numerics.guarded import positive_or_one
from .linear import indicators

Losses = Float[Array, " rows"]

# The bias of a class with no rows: its probability underflows, and its loss stays finite.
_ABSENT = -100.0
# A guess takes the variance between classes for this share of what it is, lest they separate.
_HELD_BACK = 0.75
# From here on, a series gives the probit's curvature with more digits than its formula.
_PROBIT_TAIL = 20.0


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


class AbstractGLMFamily(AbstractFamily):
    """A family of one output, the linear predictor."""

    @abc.abstractmethod
    def mean(self, predictor: Array) -> Array:
        """The inverse of the link."""

    def saturated(self, y: Array) -> Losses | float:
        """The negative log-likelihood less the loss, which no parameter changes."""
        return 0.0


class AbstractBinomial(AbstractGLMFamily):
    """A family of two outcomes. The labels are shares of success, or counts of both outcomes."""

    def outcomes(self, block: Block) -> tuple[Array, Array]:
        """Each row's failures and successes."""
        y = xp.asarray(block.y, block.x.dtype)
        return (y[:, 0], y[:, 1]) if y.ndim == 2 else (1 - y, y)

    def targets(self, block: Block) -> Float[Array, "2 rows"]:
        return xp.stack(self.outcomes(block))


@family
class Logit(AbstractBinomial):
    """`-t log p - (1 - t) log(1 - p)` for `p = sigmoid(a)`: slope `p - t`, curvature `p (1 - p)`."""

    saturation: ClassVar[float] = 12.0

    def derivatives(self, scores: Scores, block: Block) -> Derivatives:
        (failure, success), a = self.outcomes(block), scores[0]
        # The softmax of (0, a). Neither `p` nor `1 - p` comes from a difference.
        top = stop_gradient(xp.maximum(a, 0))
        down, up = xp.exp(-top), xp.exp(a - top)
        total = down + up
        q, p = down / total, up / total
        log_total = attach(xp.log1p(down * up), lambda: xp.log(total))
        loss = failure * (log_total + top) + success * (log_total + (top - a))
        curvature = p * q * (failure + success) if block.y.ndim == 2 else p * q
        return Derivatives(loss, (failure * p - success * q)[None], curvature[None])

    def mean(self, predictor: Array) -> Array:
        return special.expit(predictor)

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        guess = None if covariance is None else _discriminant_guess(mean, covariance)
        guess = None if guess is None else guess[1:] - guess[:1]
        return Start(
            mean, xp.log(mean[1:] / mean[:1]), _entropy(mean), guess, True, mean.prod() / mean.sum()
        )


@family
class Probit(AbstractBinomial):
    """The same for `p = Phi(a)`. With `r = phi(a) / Phi(a)`, a success has slope `-r`, and
    curvature `r (r + a)`.
    """

    saturation: ClassVar[float] = 5.0

    def derivatives(self, scores: Scores, block: Block) -> Derivatives:
        (failure, success), positive = self.outcomes(block), scores[0] > 0
        likely, unlikely = (
            xp.where(positive, success, failure),
            xp.where(positive, failure, success),
        )
        sign = 2 * positive.astype(scores.dtype) - 1
        z = sign * scores[0]
        # The scaled complementary error function keeps the tail's digits.
        scaled, bell = special.erfcx(z * 0.5**0.5) / 2, xp.exp(-z * z / 2)
        near = bell / (1 - scaled * bell) / math.sqrt(2 * math.pi)
        far = 1 / scaled / math.sqrt(2 * math.pi)
        u = 1 / xp.maximum(z, _PROBIT_TAIL) ** 2
        series = 1 - u * (1 - u * (6 - u * (50 - 518 * u)))
        bend = xp.where(z > _PROBIT_TAIL, series, far * (far - z))
        return Derivatives(
            unlikely * (z * z / 2 - xp.log(scaled)) - likely * xp.log1p(-scaled * bell),
            (sign * (unlikely * far - likely * near))[None],
            (unlikely * bend + likely * near * (near + z))[None],
        )

    def mean(self, predictor: Array) -> Array:
        return special.ndtr(predictor)

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        guess = Logit().start(mean, variance, covariance).guess
        guess = None if guess is None else 0.6 * guess  # A probit's scores are about so much less.
        return Start(mean, special.ndtri(mean[1:] / mean.sum()), _entropy(mean), guess)


@family
class Gaussian(AbstractGLMFamily):
    """`(a - y)^2 / 2`: slope `a - y`, curvature 1."""

    quadratic: ClassVar[bool] = True

    def derivatives(self, scores: Scores, block: Block) -> Derivatives:
        residual = scores - block.y
        return Derivatives(residual[0] ** 2 / 2, residual, xp.ones_like(scores))

    def saturated(self, y: Array) -> float:
        return math.log(2 * math.pi) / 2

    def mean(self, predictor: Array) -> Array:
        return predictor

    def targets(self, block: Block) -> Float[Array, "1 rows"]:
        return (block.y if block.offset is None else block.y - block.offset)[None]

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        guess = None if covariance is None else xp.concatenate([covariance, mean[:, None]], 1)
        return Start(xp.ones(1), mean, variance[0] / 2, guess)


@family
class Poisson(AbstractGLMFamily):
    """Half the deviance, `m - y - y log(m / y)` for `m = exp(a)`: slope `m - y`, curvature `m`."""

    saturation: ClassVar[float] = 12.0

    def derivatives(self, scores: Scores, block: Block) -> Derivatives:
        y, a, mean = block.y, scores[0], xp.exp(scores)
        excess = a - xp.log(y + (y == 0))  # In the log of mean over count, no large terms cancel.
        loss = xp.where(y == 0, mean[0] - y * a, y * (xp.expm1(excess) - excess))
        return Derivatives(loss, mean - y, mean)

    def saturated(self, y: Array) -> Losses:
        large = xp.maximum(y, 1000)  # Stirling's series, where the exact terms would cancel.
        series = xp.log(2 * math.pi * large) / 2 + 1 / (12 * large)
        return xp.where(y < 1000, y - y * xp.log(y + (y == 0)) + special.gammaln(y + 1), series)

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


class _Probabilities(NamedTuple):
    p: Scores
    excess: Losses
    """`sum(p) - 1`, which is rounding error. It restores the digits of `1 - p` where `p` is near 1."""
    mass: Losses | None
    """The sum of a row's soft labels."""


@family
class Softmax(AbstractFamily):
    """`-t' log p` for `p = softmax(a)`: slope `p - t`, curvature `diag(p) - p p'`."""

    num_classes: int
    shift_invariant: ClassVar[bool] = True
    saturation: ClassVar[float] = 12.0

    def derivatives(self, scores: Scores, block: Block) -> Derivatives:
        t, shifted = self.targets(block), scores - stop_gradient(scores.max(0))
        each = xp.exp(shifted)
        inverse = 1 / each.sum(0)
        p, mass = each * inverse, t.sum(0) if block.y.ndim == 2 else None
        slope = _scaled(p, mass) - t
        excess = stop_gradient(slope.sum(0))
        loss = excess - _scaled(xp.log(inverse), mass) - xp.einsum("kn,kn->n", t, shifted)
        relative = excess if mass is None else excess / positive_or_one(mass)
        return Derivatives(loss, slope - p * excess, _Probabilities(p, relative, mass))

    def times(self, curvature: _Probabilities, change: Scores) -> Scores:
        p, _, mass = curvature
        product = p * (change - xp.einsum("kn,kn->n", p, change))
        return _scaled(product - p * product.sum(0), mass)  # Its sum is rounding error.

    def diagonal(self, curvature: _Probabilities) -> Scores:
        p, excess, mass = curvature
        return _scaled(p * (1 - p + p * excess), mass)

    def coupling(self, curvature: _Probabilities) -> Scores:
        p, _, mass = curvature
        return p if mass is None else p * xp.sqrt(mass)

    def targets(self, block: Block) -> Float[Array, "classes rows"]:
        return indicators(block, self.num_classes)

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        guess = None if covariance is None else _discriminant_guess(mean, covariance)
        bias = xp.where(mean > 0, xp.log(positive_or_one(mean)), _ABSENT)
        return Start(mean, bias, _entropy(mean), guess, mean > 0, mean * (1 - mean / mean.sum()))


def _scaled(values: Array, mass: Losses | None) -> Array:
    return values if mass is None else values * mass
