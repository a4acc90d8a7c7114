"""The pointwise losses of logistic regression and the GLMs, as functions of one row's scores."""

import abc
import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaln, log_ndtr, ndtri, xlogy
from jaxtyping import Array, Float

from .._backend import attach, epsilon
from .._data.rows import Block
from .._numerics.cholesky import inverse_factor
from .._numerics.convex.problem import AbstractFamily, Scores, Start
from .._numerics.guarded import positive_or_one
from .linear import indicators

Losses = Float[Array, " rows"]


def family(cls: type) -> type:
    """Make a class a hashable pytree with no leaves."""
    return jax.tree_util.register_static(dataclasses.dataclass(frozen=True)(cls))


@jax.custom_jvp
def sigmoids(a: Array) -> tuple[Array, Array]:
    """`sigmoid(-a)` and `sigmoid(a)`, each without cancellation, from one exponential."""
    small = jnp.exp(-jnp.abs(a))
    large = 1 / (1 + small)
    return jnp.where(a > 0, small * large, large), jnp.where(a > 0, large, small * large)


@sigmoids.defjvp
def _sigmoids_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    q, p = sigmoids(*primals)
    return (q, p), (-(p * q) * tangents[0], (p * q) * tangents[0])


@jax.custom_jvp
def softplus_pair(a: Array) -> tuple[Array, Array]:
    """`softplus(a)` and `softplus(-a)`. Autodiff of this stable form would be wrong at 0."""
    tail = jnp.log1p(jnp.exp(-jnp.abs(a)))
    return jnp.maximum(a, 0) + tail, jnp.maximum(-a, 0) + tail


@softplus_pair.defjvp
def _softplus_pair_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    q, p = sigmoids(*primals)
    return softplus_pair(*primals), (p * tangents[0], -q * tangents[0])


@jax.custom_jvp
def log_ndtr_pair(a: Array) -> tuple[Array, Array]:
    """The logarithms of the normal distribution function at `-a` and `a`, from its smaller tail."""
    small = log_ndtr(-jnp.abs(a))
    large = jnp.log1p(-jnp.exp(small))
    return jnp.where(a > 0, small, large), jnp.where(a > 0, large, small)


@log_ndtr_pair.defjvp
def _log_ndtr_pair_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    below, above = log_ndtr_pair(*primals)
    density = -(primals[0] ** 2 + jnp.log(2 * jnp.pi)) / 2
    slopes = -jnp.exp(density - below), jnp.exp(density - above)
    return (below, above), tuple(slope * tangents[0] for slope in slopes)


def _entropy(shares: Array) -> Float[Array, ""]:
    return -xlogy(shares, shares / shares.sum()).sum()


def _discriminant_guess(priors: Array, covariance: Array) -> Float[Array, "classes coordinates"]:
    """LDA's scores for whitened features, held back where the classes nearly separate."""
    inverse_root = lax.rsqrt(positive_or_one(priors))[:, None]
    weighted = covariance * inverse_root
    factor = inverse_factor(jnp.eye(len(priors), dtype=priors.dtype) - 0.95 * weighted @ weighted.T)
    weight = (factor.T @ (factor @ weighted)) * inverse_root
    bias = jnp.log(positive_or_one(priors)) - (weight * weighted * inverse_root).sum(1) / 2
    return jnp.nan_to_num(jnp.concatenate([weight, bias[:, None]], 1), posinf=0, neginf=0)


class AbstractGLMFamily(AbstractFamily):
    """A family of one output, to which the row's offset is added."""

    def predictor(self, scores: Scores, block: Block) -> Losses:
        """The linear predictor."""
        return scores[0] if block.offset is None else scores[0] + block.offset

    @abc.abstractmethod
    def mean(self, predictor: Array) -> Array:
        """The inverse of the link."""

    def saturated(self, y: Array) -> Losses:
        """The negative log-likelihood less the loss, which no parameter changes."""
        return jnp.zeros_like(y)


def _outcomes(block: Block) -> tuple[Array, Array]:
    """Each row's share of failure and of success."""
    if block.y.ndim == 2:
        return block.y[:, 0], block.y[:, 1]
    y = block.y.astype(block.x.dtype)
    return 1 - y, y


@family
class Logit(AbstractGLMFamily):
    """The cross-entropy of two classes, with `sigmoid(a)` the probability of the second."""

    damping: ClassVar[float] = 0.1

    def __call__(self, scores: Scores, block: Block) -> Losses:
        (failure, success), (up, down) = (
            _outcomes(block),
            softplus_pair(self.predictor(scores, block)),
        )
        return failure * up + success * down

    def mean(self, predictor: Array) -> Array:
        return jax.nn.sigmoid(predictor)

    def targets(self, block: Block) -> Float[Array, "targets rows"]:
        return jnp.stack(_outcomes(block))

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        guess = (
            None if covariance is None else jnp.diff(_discriminant_guess(mean, covariance), axis=0)
        )
        return Start(mean, jnp.diff(jnp.log(mean)), _entropy(mean), guess)


@family
class Probit(AbstractGLMFamily):
    """The same, with the normal distribution function for the sigmoid."""

    damping: ClassVar[float] = 0.1

    def __call__(self, scores: Scores, block: Block) -> Losses:
        (failure, success), a = _outcomes(block), self.predictor(scores, block)
        below, above = log_ndtr_pair(a)
        return -failure * below - success * above

    def mean(self, predictor: Array) -> Array:
        return jax.scipy.special.ndtr(predictor)

    def targets(self, block: Block) -> Float[Array, "targets rows"]:
        return jnp.stack(_outcomes(block))

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        guess = Logit().start(mean, variance, covariance).guess
        # A probit's scores are about 0.6 times a logit's.
        return Start(mean, ndtri(mean[1:]), _entropy(mean), None if guess is None else 0.6 * guess)


@family
class Gaussian(AbstractGLMFamily):
    """A normal response of unit variance around the predictor."""

    quadratic: ClassVar[bool] = True

    def __call__(self, scores: Scores, block: Block) -> Losses:
        return (block.y - self.predictor(scores, block)) ** 2 / 2

    def saturated(self, y: Array) -> Losses:
        return jnp.full_like(y, jnp.log(2 * jnp.pi) / 2)

    def mean(self, predictor: Array) -> Array:
        return predictor

    def targets(self, block: Block) -> Float[Array, "targets rows"]:
        return (block.y if block.offset is None else block.y - block.offset)[None]

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        guess = None if covariance is None else jnp.concatenate([covariance, mean[:, None]], 1)
        return Start(jnp.ones_like(mean), mean, variance[0] / 2, guess)


@family
class Poisson(AbstractGLMFamily):
    """Counts whose mean is the exponential of the predictor. The loss is half the deviance."""

    def __call__(self, scores: Scores, block: Block) -> Losses:
        y, a = block.y, self.predictor(scores, block)
        # In the log of mean over count, large counts don't cancel.
        excess = a - jnp.log(positive_or_one(y))
        near = y * (jnp.expm1(excess) - excess)
        return jnp.where(y == 0, jnp.exp(excess) - y * a, near)

    def saturated(self, y: Array) -> Losses:
        large = jnp.maximum(y, 1000)  # Stirling's series, where the exact terms would cancel.
        series = jnp.log(2 * jnp.pi * large) / 2 + 1 / (12 * large) - 1 / (360 * large**3)
        return jnp.where(y < 1000, y - y * jnp.log(positive_or_one(y)) + gammaln(y + 1), series)

    def mean(self, predictor: Array) -> Array:
        return jnp.exp(predictor)

    def targets(self, block: Block) -> Float[Array, "targets rows"]:
        y, offset = block.y, jnp.zeros_like(block.y) if block.offset is None else block.offset
        return jnp.stack([y, jnp.exp(offset), xlogy(y, y) - y * offset])

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        count, exposure, best = mean
        bias = jnp.log(jnp.where(count > 0, count, epsilon()) / exposure)
        loss, guess = jnp.maximum(best - count * bias, epsilon()), None
        if covariance is not None:  # Exact for normal features: counts tilt their distribution.
            weight = covariance[0] / positive_or_one(count) - covariance[1] / exposure
            guess = jnp.append(
                weight, bias - weight @ weight / 2 - weight @ covariance[1] / exposure
            )[None]
        return Start(jnp.ones_like(bias)[None], bias[None], loss, guess)


def _over_classes(terms: Scores) -> Losses:
    """A sum as a product, for terms whose plain sum XLA wouldn't vectorise."""
    return jnp.ones_like(terms[:, 0]) @ terms


def _exponentials(scores: Scores) -> tuple[Scores, Scores, Losses, Scores]:
    """Scores less their maximum, their exponentials, their sum less 1, and their sum less each.

    Sums that leave out the largest term keep their digits when one class is nearly certain.
    """
    shifted = scores - lax.stop_gradient(scores.max(0))
    each, top = jnp.exp(shifted), shifted == 0
    rest = jnp.where(top, 0, each).sum(0) + (_over_classes(top.astype(each.dtype)) - 1)
    rest = attach(rest, each.sum(0) - 1)
    return shifted, each, rest, rest + attach(jnp.where(top, 0, 1 - each), 1 - each)


@family
class Softmax(AbstractFamily):
    """The cross-entropy of many classes."""

    num_classes: int
    damping: ClassVar[float] = 0.1

    def __call__(self, scores: Scores, block: Block) -> Losses:
        shifted, _, rest, _ = _exponentials(scores)
        t = self.targets(block)
        return _mass(t, block) * jnp.log1p(rest) - _over_classes(t * shifted)

    def slope(self, scores: Scores, block: Block) -> Scores:
        (_, each, rest, others), t = _exponentials(scores), self.targets(block)
        if block.y.ndim == 1:
            return jnp.where(t == 1, -others, each) * (1 / (1 + rest))
        return ((_mass(t, block) - t) * each - t * others) * (1 / (1 + rest))

    def curvature(self, scores: Scores, block: Block) -> tuple[Scores, Scores]:
        _, each, rest, others = _exponentials(scores)
        scale = jnp.sqrt(_mass(self.targets(block), block)) / (1 + rest)
        return (each * scale) * (others * scale), each * scale

    def targets(self, block: Block) -> Float[Array, "classes rows"]:
        return indicators(block, self.num_classes)

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        guess = None if covariance is None else _discriminant_guess(mean, covariance)
        return Start(mean, jnp.log(positive_or_one(mean)), _entropy(mean), guess)


def _mass(t: Scores, block: Block) -> Losses | float:
    """Soft labels need not sum to 1."""
    return t.sum(0) if block.y.ndim == 2 else 1.0
