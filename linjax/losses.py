"""The losses, each beside its gradient and its curvature. The models' fits run these formulas.

Call one as in Optax: `loss(scores, y)` gives a loss for each row, and `loss.gradient(scores, y)`
its gradient in the scores. A loss of classes takes `(..., K)` scores, with `(...)` labels or
`(..., K)` soft labels `t`; of two scores it sees only `f = s_1 - s_0`. A loss of a response takes
a linear predictor `a` of the shape of `y`. In the source, the rows are on the last axis.

Example:
    ```python
    scores = lj.solve(lj.LogisticRegression(4, 3), X, y, l2=1e-3).model(X)
    by_autodiff = jax.grad(lambda s: lj.losses.cross_entropy(s, y).sum())(scores)
    assert np.allclose(lj.losses.cross_entropy.gradient(scores, y), by_autodiff, atol=1e-6)
    ```
"""

import math
from typing import Any, NamedTuple

from jaxtyping import Array, ArrayLike, Float

from ._backend import attach, dispatched, special, stop_gradient, xp
from ._convex.family import Derivatives, Scores
from ._core.keywords import read_parameter
from ._core.loss import Loss, of_classes, of_response
from ._data.inputs import as_array, require_shape
from ._data.schema import NON_NEGATIVE, POSITIVE, REALS, UNIT_INTERVAL, Classes
from ._numerics.classes import targets
from ._numerics.discriminant import within_root
from ._numerics.guarded import log_ratio, positive_or_one

__all__ = [
    "cloglog",
    "cross_entropy",
    "fisher_ratio",
    "gamma",
    "gaussian",
    "logit",
    "negative_binomial",
    "perceptron_criterion",
    "poisson",
    "probit",
    "squared_error",
    "squared_hinge",
    "tweedie",
]

# Past these values, a series has more digits than the formula, whose terms cancel.
_PROBIT_TAIL, _SMALL_HAZARD, _STIRLING = 20.0, 0.03, 100
# The largest exponent of a hazard. Sums of its exponential still fit in float32.
_LARGEST_EXPONENT = 60.0
# Tied thresholds count as this far apart, so that the class between them has a finite loss.
_LEAST_GAP = 1e-15


# Losses of classes


def _sides(scores: Scores, y: Array) -> tuple[Scores, Scores]:
    """For each linear function, a row's share in its class, and in the other classes."""
    t = targets(y, max(len(scores), 2), scores.dtype)
    return (t[1:], t[:1]) if len(scores) == 1 else (t, (1 if y.ndim == 1 else t.sum(0)) - t)


@of_classes
def squared_error(scores: Scores, y: Array) -> Derivatives:
    """`|s - t|^2`, with gradient `2 (s - t)`. For two classes `(f - t)^2`, with `t` +1 or -1."""
    t = targets(y, max(len(scores), 2), scores.dtype)
    residual = scores - (t[1:] - t[:1] if len(scores) == 1 else t)
    return Derivatives((residual**2).sum(0), 2 * residual, xp.full_like(scores, 2))


@of_classes
def squared_hinge(scores: Scores, y: Array) -> Derivatives:
    """The sum of `max(0, 1 - t s)^2`, with `t` +1 for the row's class and -1 for the others.

    Its gradient is `-2 t max(0, 1 - t s)`. For two classes it is `max(0, 1 - t f)^2`.
    """
    inside, outside = _sides(scores, y)
    short, over = xp.maximum(1 - scores, 0), xp.maximum(1 + scores, 0)
    up, down = inside * short, outside * over
    curvature = inside * (short > 0) + outside * (over > 0)
    return Derivatives((up * short + down * over).sum(0), 2 * (down - up), 2 * curvature)


class Probabilities(NamedTuple):
    """The curvature of the cross-entropy, `mass (diag(p) - p p')`."""

    p: Scores
    excess: Float[Array, " rows"]
    """`sum(p) - 1`, which is rounding error. It restores the digits of `1 - p` near `p = 1`."""
    mass: Any
    """The sum of a row's soft labels, or None for plain labels."""


@of_classes
def cross_entropy(scores: Scores, y: Array) -> Derivatives:
    """`-t' log p` for `p = softmax(s)`, with gradient `p - t`."""
    if len(scores) == 1:
        return logit.derivatives(scores, y)
    t, shifted = targets(y, len(scores), scores.dtype), scores - stop_gradient(scores.max(0))
    each = xp.exp(shifted)
    inverse = 1 / each.sum(0)
    p, mass = each * inverse, 1 if y.ndim == 1 else t.sum(0)
    slope = (p if y.ndim == 1 else p * mass) - t
    excess = stop_gradient(slope.sum(0))
    loss = excess - xp.log(inverse) * mass - xp.einsum("kn,kn->n", t, shifted)
    shares = (excess, None) if y.ndim == 1 else (excess / positive_or_one(mass), mass)
    return Derivatives(loss, slope - p * excess, Probabilities(p, *shares))


def rival(scores: Scores, y: Array) -> Array:
    """The best wrong class. As in `predict`, a tie goes to the larger label."""
    wrong = xp.where(xp.arange(len(scores))[:, None] == y, -xp.inf, scores)
    return len(scores) - 1 - wrong[::-1].argmax(0)


def margin(scores: Scores, y: Array) -> Float[Array, " rows"]:
    """Each row's own score, less its rival's."""
    if len(scores) == 1:
        return (2 * y - 1).astype(scores.dtype) * scores[0]
    own, other = (xp.take_along_axis(scores, k[None], 0)[0] for k in (y, rival(scores, y)))
    return own - other


@of_classes
def perceptron_criterion(scores: Scores, y: Array) -> Derivatives:
    """`max(0, s_r - s_y)` for the best wrong class `r`, with gradient `e_r - e_y` on a mistake.

    A margin of 0, where every row starts, is a mistake. `relu` has no such slope there.
    """
    if y.ndim == 2:
        raise ValueError("perceptron_criterion takes no soft labels: use y.argmax(-1).")
    count = max(len(scores), 2)
    y = xp.clip(y, 0, count - 1).astype(xp.int32)
    ahead, other = margin(scores, y), 1 - y if len(scores) == 1 else rival(scores, y)
    slope = (targets(other, count, scores.dtype) - targets(y, count, scores.dtype)) * (ahead <= 0)
    loss = xp.where(ahead > 0, 0 * ahead, -ahead)  # The product makes an infinite margin NaN.
    return Derivatives(loss, slope[-len(scores) :], xp.zeros_like(scores))


def fisher_ratio(z: ArrayLike, y: ArrayLike, num_classes: int) -> Float[Array, ""]:
    """`J = tr(A^-1 B)`, for the covariances `A` within and `B` between the classes of rows `z`.

    It is one number for all the rows, and larger is better: `FisherDiscriminant`'s loss is `-J`.
    With `m` the mean of the `n` rows and `m_y` that of a row's class,
    `fisher_ratio.gradient(z, y, num_classes)` is `2/n A^-1 (m_y - m - B A^-1 (z - m_y))`.
    """
    return _fisher(as_array("z", z), as_array("y", y), num_classes)[0]


@dispatched
def _fisher(z: Array, y: Array, count: int) -> tuple[Array, Array]:
    require_shape("y", y, (None,), "(rows,)")
    rows = z[:, None] if z.ndim == 1 else z
    require_shape("z", rows, (len(y), None), f"({len(y)}, axes): one row for each label")
    rows = (rows - rows.mean(0)) * xp.where(Classes(count).contains(y).all(), 1, xp.nan)
    t = targets(y, count, rows.dtype)
    between = t.T @ (t @ rows / positive_or_one(t.sum(1, keepdims=True))) / len(y) ** 0.5
    within = rows / len(y) ** 0.5 - between
    root = within_root(within.T @ within, between)
    between, within = between @ root.T, within @ root.T
    gradient = 2 * (between - within @ (between.T @ between)) @ root / len(y) ** 0.5
    return (between**2).sum(), gradient.reshape(z.shape)


fisher_ratio.gradient = lambda z, y, num_classes: _fisher(  # pyright: ignore[reportFunctionMemberAccess]
    as_array("z", z), as_array("y", y), num_classes
)[1]


# Losses of two outcomes. `y` is the share of successes, or the counts of failures and successes.


def outcomes(y: Array, dtype: Any) -> tuple[Array, Array]:
    """Each row's failures and successes."""
    y = xp.asarray(y, dtype)
    return (y[:, 0], y[:, 1]) if y.ndim == 2 else (1 - y, y)


def _logit(a: Array, failure: Array, success: Array) -> Derivatives:
    # The softmax of (0, a). Neither `p` nor `1 - p` comes from a difference.
    top = stop_gradient(xp.maximum(a, 0))
    down, up = xp.exp(-top), xp.exp(a - top)
    total = down + up
    q, p = down / total, up / total
    log_total = attach(xp.log1p(down * up), lambda: xp.log(total))
    loss = failure * (log_total + top) + success * (log_total + (top - a))
    return Derivatives(loss, failure * p - success * q, p * q * (failure + success))


@of_response(UNIT_INTERVAL)
def logit(a: Scores, y: Array) -> Derivatives:
    """`-y log p - (1 - y) log(1 - p)` for `p = sigmoid(a)`, with gradient `p - y`."""
    loss, slope, curvature = _logit(a, *outcomes(y, a.dtype))
    return Derivatives(loss[0], slope, curvature)


@of_response(UNIT_INTERVAL)
def probit(a: Scores, y: Array) -> Derivatives:
    """The same for `p = Phi(a)`. A success has gradient `-phi(a) / Phi(a)`."""
    (failure, success), positive = outcomes(y, a.dtype), a[0] > 0
    likely, unlikely = xp.where(positive, success, failure), xp.where(positive, failure, success)
    sign = 2 * positive.astype(a.dtype) - 1
    z = sign * a[0]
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


@of_response(UNIT_INTERVAL)
def cloglog(a: Scores, y: Array) -> Derivatives:
    """The same for `p = 1 - exp(-h)` and `h = exp(a)`, with gradient `h (1 - y / p)`."""
    (failure, success), hazard = outcomes(y, a.dtype), xp.exp(xp.minimum(a, _LARGEST_EXPONENT))
    small = hazard < _SMALL_HAZARD
    s, h = hazard * small, xp.where(small, 1, hazard)
    q, p = xp.exp(-h), -xp.expm1(-h)
    log_p = xp.where(h < 1, xp.log(p), xp.log1p(-q))
    log_p = xp.where(small, a - s / 2 + s * s * (1 / 24 - s * s / 2880), log_p)
    series = s / 2 + s * s * (1 / 12 - s * s / 720)
    r = xp.where(small, 1 - s + series, h * q / p)  # The slope of `log p`.
    bend = r * xp.where(small, series, r + h - 1)
    failing = failure * hazard
    loss = failing - success * log_p
    return Derivatives(loss[0], failing - success * r, failing + success * bend)


def share_between(gaps: Array) -> Array:
    """`P(y = k) / (P(y <= k) P(y >= k)) = 1 - exp(-gap)`, for a class between two thresholds."""
    return -xp.expm1(-xp.where(gaps < 0, xp.nan, xp.maximum(gaps, _LEAST_GAP)))


def cumulative_logit(a: Scores, gaps: Scores, y: Array) -> tuple[Derivatives, Derivatives]:
    """`-log(P(y <= k) - P(y <= k - 1))` at `k = y`, for `P(y <= k) = sigmoid(-a_k)`.

    That is the logit loss of being above threshold `y - 1`, plus that of not being above threshold
    `y`, plus `-log(1 - exp(-g))` for the gap `g` between the two. It gives the logit losses'
    derivatives in `a`, and the last term's in the `gaps`.
    """
    t = targets(y, len(a) + 1, a.dtype)
    within, share = t[1:-1], share_between(gaps)
    odds = xp.exp(-gaps) / share
    of_gaps = Derivatives(-within * xp.log(share), -within * odds, within * (odds * (1 + odds)))
    return _logit(a, t[:-1], t[1:]), of_gaps


# Losses of a real response. The solver gets half the deviance, which is 0 where the mean `m` is
# `y`, and the constant that makes it the negative log-likelihood comes apart.


@of_response(REALS, lambda y: math.log(2 * math.pi) / 2)
def gaussian(a: Scores, y: Array) -> Derivatives:
    """`(a - y)^2 / 2 + log(2 pi) / 2`, with gradient `a - y`."""
    residual = a - y
    return Derivatives(residual[0] ** 2 / 2, residual, xp.ones_like(a))


def _stirling(y: Array) -> Array:
    """`log y! - (y log y - y)`."""
    large = xp.maximum(y, _STIRLING)
    series = xp.log(2 * math.pi * large) / 2 + (1 - large**-2.0 / 30) / (12 * large)
    return xp.where(y < _STIRLING, y - y * xp.log(y + (y == 0)) + special.gammaln(y + 1), series)


@of_response(NON_NEGATIVE, _stirling)
def poisson(a: Scores, y: Array) -> Derivatives:
    """`m - y a + log y!` for `m = exp(a)`, with gradient `m - y`."""
    mean, excess = xp.exp(a), a[0] - xp.log(y + (y == 0))  # In `log(m / y)`, no large terms cancel.
    loss = xp.where(y == 0, mean[0] - y * a[0], y * (xp.expm1(excess) - excess))
    return Derivatives(loss, mean - y, mean)


@of_response(POSITIVE, lambda y: 1 + xp.log(y + (y == 0)))
def gamma(a: Scores, y: Array) -> Derivatives:
    """`y / m + a` for `m = exp(a)`, with gradient `1 - y / m`. The dispersion is taken as 1."""
    shortfall = xp.log(y + (y == 0)) - a
    surplus = xp.expm1(shortfall)
    return Derivatives((surplus - shortfall)[0], -surplus, xp.exp(shortfall))


def _box_cox(logarithm: Array, power: Any) -> Array:
    """`(x^power - 1) / power`, which at `power = 0` is `log x`."""
    limit = logarithm + power * logarithm**2 / 2
    return xp.where(power == 0, limit, xp.expm1(power * logarithm) / (power + (power == 0)))


def _tweedie(a: Scores, y: Array, p: Any) -> Derivatives:
    log_y = xp.log(y + (y == 0))
    excess, rising, falling = a[0] - log_y, xp.exp((2 - p) * a), y * xp.exp((1 - p) * a * (y != 0))
    loss = xp.exp((2 - p) * log_y) * (_box_cox(excess, 2 - p) - _box_cox(excess * (y != 0), 1 - p))
    loss = xp.where(y == 0, rising[0] / (2 - p + (p == 2)), loss)
    return Derivatives(loss, rising - falling, (2 - p) * rising + (p - 1) * falling)


def tweedie(power: Any) -> Loss:
    """Half the deviance of a response whose variance goes as `m^p`, for `m = exp(a)`.

    That is `m^(2-p) / (2-p) - y m^(1-p) / (1-p) + y^(2-p) / ((1-p) (2-p))`, with gradient
    `m^(1-p) (m - y)`. The likelihood itself has no closed form.

    Args:
        power: `p`, at least 1. That is Poisson's, 2 the gamma's and 3 the inverse Gaussian's.
            Below 2 the response may be 0, as total insurance claims are; else it is positive.
    """
    power = read_parameter("power", power, lambda p: p >= 1, "at least 1")
    domain = POSITIVE if isinstance(power, float) and power >= 2 else NON_NEGATIVE
    return Loss("tweedie", _tweedie, domain, None, (power,))


def _negative_binomial(a: Scores, y: Array, c: Any) -> Derivatives:
    mean = xp.exp(a)
    m, some, spread = xp.where(y == 0, 1, mean), y + (y == 0), 1 + c * mean
    loss = y * log_ratio(some * (1 + c * m), m * (1 + c * y), y - m)
    loss += log_ratio(spread, 1 + c * y, c * (mean - y)) / c
    return Derivatives(loss[0], (mean - y) / spread, mean / spread * (1 + c * y) / spread)


def _negative_binomial_constant(y: Array, c: Any) -> Array:
    size = xp.ones_like(y) / c
    return xp.log1p(c * y) + _stirling(y) + (_stirling(size) - _stirling(y + size))


def negative_binomial(dispersion: Any) -> Loss:
    """The negative log-likelihood of counts with mean `m = exp(a)` and variance `m + c m^2`.

    That is `(y + 1/c) log(1 + c m) - y log(c m) - log C(y + 1/c - 1, y)`, with gradient
    `(m - y) / (1 + c m)`.

    Args:
        dispersion: `c`, above 0. Toward 0 the counts become Poisson's.
    """
    c = read_parameter("dispersion", dispersion, lambda c: c > 0, "above 0")
    formulas = _negative_binomial, NON_NEGATIVE, _negative_binomial_constant
    return Loss("negative_binomial", *formulas, (c,))
