"""Naive Bayes: features that are independent within each class."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._backend import (
    as_result,
    dispatched,
    epsilon,
    float_dtype,
    known,
    scan,
    special,
    stop_gradient,
    xp,
)
from .._core.model import AbstractLinearClassifier, Options, linear_scores, replace
from .._core.solution import Solution, conclude, data_status, sums_status, whitening_status
from .._data.design import is_sparse, project
from .._data.rows import AbstractRows, Block, total_weight
from .._data.schema import UNIT_INTERVAL, Classes, Schema
from .._numerics import gaussian
from .._numerics.classes import class_counts, class_totals
from .._numerics.covariance import standard_units, variance_floor
from .._numerics.guarded import log_sigmoid, log_softmax, positive_or_one
from .._numerics.moments import Scatter, Sums, class_sums
from .._numerics.rank import unresolved_constants
from . import generative
from .generative import AbstractGenerativeClassifier
from .linear import outputs
from .priors import log_priors

# The logarithm of a count of 0. It is finite, so that a row that no class allows still has scores.
_LOG_NEVER = math.log(1e-30)
# Expanding a square loses a digit at most if the mean is within this many standard deviations.
_NEAR_CLASSES = 3


class GaussianNaiveBayes(AbstractGenerativeClassifier):
    """Gaussian classes with a diagonal covariance each.

    The loss is the mean of `-log p(x, y) + l2/2 sum_j 1/v_yj`. Its minimiser has the class means,
    and variances `v_kj` that are those of the classes plus `l2`.

    Args:
        in_features: The number of features.
        num_classes: The number of classes.
        key: For random starting means; without it they are zero.

    Attributes:
        log_priors: The logarithms of the priors, up to a constant.
        means: The class means.
        raw_scales: `s - 1/s` for the inverse standard deviations `s`, so any value is valid.
        constant: The columns that were constant in fitting, which the model ignores.

    Example:
        ```python
        model = lj.solve(lj.GaussianNaiveBayes(4, 3), X, y).model
        ```
    """

    log_priors: Float[Array, " classes"]
    means: Float[Array, "classes features"]
    raw_scales: Float[Array, "classes features"]
    constant: Bool[Array, " features"]

    _keywords: ClassVar[Mapping[str, Any]] = {"l2": 0.0}
    _scatter: ClassVar[Scatter] = "diagonal"

    def __init__(
        self, in_features: int, num_classes: int, *, key: PRNGKeyArray | None = None
    ) -> None:
        self.means, self.log_priors = generative.initial(in_features, num_classes, key)
        self.raw_scales, self.constant = as_result(
            (np.zeros(self.means.shape), np.zeros(in_features, bool))
        )

    @property
    def _schema(self) -> Schema:
        return Schema(self.means.shape[-1], Classes(self.num_classes), sparse=True)

    @property
    def _scales(self) -> Float[Array, "classes features"]:
        return xp.where(self.constant[..., None, :], 1, gaussian.positive(self.raw_scales))

    @property
    def _deviations(self) -> Float[Array, "classes features"]:
        return ~self.constant[..., None, :] / self._scales

    @property
    @dispatched
    def covariance(self) -> Float[Array, "classes features"]:
        """The diagonal of each class's covariance, with its regularisation."""
        return self._deviations**2

    def _scores(self, x: Float[Array, "rows features"]) -> Float[Array, "rows classes"]:
        def distance(_: None, gaussian_class: tuple[Array, Array]) -> tuple[None, Array]:
            return None, _excess_distance(x, *gaussian_class)

        distances = scan(distance, None, (self.means, self._scales * ~self.constant))[1]
        return self._peaks - distances.T / 2

    @property
    def _peaks(self) -> Float[Array, " classes"]:
        return self.log_priors + gaussian.relative_log_normaliser(self._scales)

    def _contrasts(self, x: Float[Array, "rows features"]) -> Float[Array, "rows classes"]:
        scales, center = self._scales * ~self.constant, self.means.mean(0)
        unit = positive_or_one(scales.max(0))
        means = (self.means - center) * unit
        if is_sparse(x) or not known(xp.abs(means).max() <= _NEAR_CLASSES):
            return self._scores(x)
        # Two products serve every class, with the squares expanded and their common part left out.
        z, precisions = x - center, (scales / unit) ** 2
        z *= unit
        scores = project(precisions * means, z)
        z *= z
        scores -= project((precisions - precisions.mean(0)) / 2, z)
        return scores.T + (self._peaks - (precisions * means * means).sum(1) / 2)

    def _draw(self, key: PRNGKeyArray, y: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        noise = jax.random.normal(key, (len(y), self.means.shape[1]), self.means.dtype)
        return self.means[y] + noise * self._deviations[y]

    def _loss(self, rows: AbstractRows, *, l2: Any) -> Float[Array, ""]:
        sums = class_sums(rows, self.num_classes, "diagonal")
        scale = standard_units(sums, l2)[0]
        gaps = xp.where(sums.counts[:, None] == 0, 0, (sums.anchor - self.means) + sums.residual)
        standard = self._scales * scale
        squares = (_variances(sums, scale, l2) * standard) * standard + (gaps * self._scales) ** 2
        return self._likelihood(sums.priors, xp.where(self.constant, 1, squares).sum(1))

    def _likelihood(self, shares: Float[Array, " classes"], traces: Any) -> Float[Array, ""]:
        densities = traces / 2 - gaussian.log_normaliser(self._scales, self.constant.sum())
        return self._label_loss(shares) + (shares * densities).sum()

    def _solve(self, rows: AbstractRows, options: Options, *, l2: Any) -> Solution[Self]:
        return self._from_sums(class_sums(rows, self.num_classes, "diagonal"), rows, l2=l2)

    def _from_sums(self, sums: Sums, rows: AbstractRows | None, *, l2: Any) -> Solution[Self]:
        scale, constant = standard_units(sums, l2)
        variances = _variances(sums, scale, l2) + (sums.lost_in_rounding() / scale) ** 2
        scales = xp.where(constant, 1, variances) ** -0.5 / scale
        model = replace(
            self,
            log_priors=log_priors(sums.counts),
            means=gaussian.class_means(sums),
            raw_scales=xp.where(constant, 0, gaussian.unconstrained(scales)),
            constant=constant,
        )
        unresolved = unresolved_constants(sums, scale, constant)
        status = sums_status(sums, otherwise=whitening_status(False, unresolved))
        return conclude(
            model, model._likelihood(sums.priors, len(scale)), status, columns=unresolved
        )


def _excess_distance(x: Any, mean: Array, scales: Array) -> Float[Array, " rows"]:
    """Each row's `|(x - mean) scales|^2`, less the number of features."""
    if not is_sparse(x):
        z = x - mean
        z *= scales
        return gaussian.excess(z, 1)
    # The zeros' terms are all of them less the stored entries'. A tiny variance makes a term huge,
    # so each is split: a multiple of the total's last digit, which cancels exactly, and the rest.
    terms, is_set = (mean * scales) ** 2, x.entries != 0
    total = stop_gradient(terms.sum())
    coarse = (stop_gradient(terms) + total) - total
    parts = xp.stack([coarse, terms - coarse])
    zeros = parts.sum(1, keepdims=True) - project(parts, x.with_entries(1.0 * is_set))
    stored = x.with_entries(is_set * ((x.entries - x.by_column(mean)) * x.by_column(scales)) ** 2)
    return zeros.sum(0) + project(xp.ones((1, len(mean))), stored)[0] - len(mean)


def _variances(sums: Sums, scale: Array, l2: Any) -> Float[Array, "classes features"]:
    """In units of `scale`, and no less than the floor. A class with no rows takes the total's."""
    inverse = 1 / scale
    within = sums.rescaled(inverse) / positive_or_one(sums.counts)[:, None]
    total = sums.priors @ (within + (sums.centred()[1] * inverse) ** 2)
    variances = xp.where(sums.counts[:, None] == 0, total, within) + (l2 * inverse) * inverse
    return xp.maximum(variances, variance_floor() * total)


class Tallies(NamedTuple):
    """Each class's total weight, and the weight of its rows that have each feature on and off."""

    counts: Float[Array, " classes"]
    on: Float[Array, "classes features"]
    off: Float[Array, "classes features"] | None
    """None for sparse rows, where it is whatever `on` leaves."""

    def smoothed(self, smoothing: Any) -> tuple[Array, Array]:
        """`on` and `off`, each with `smoothing` added."""
        if self.off is not None:
            return self.on + smoothing, self.off + smoothing
        off = (self.counts[:, None] + smoothing) - self.on
        return self.on + smoothing, off if known(off.min() >= 0) else xp.maximum(off, 0)


class _BernoulliScores(NamedTuple):
    """What Bernoulli naive Bayes predicts with."""

    logits: Float[Array, "classes features"]
    log_off: Float[Array, "classes features"]
    log_priors: Float[Array, " classes"]

    def _scores(self, x: Float[Array, "rows features"]) -> Float[Array, "rows classes"]:
        bias = outputs(self.log_off).sum(1) + outputs(self.log_priors)
        return linear_scores(outputs(self.logits), bias, x)

    def _contrasts(self, x: Float[Array, "rows features"]) -> Float[Array, "rows classes"]:
        if is_sparse(x):
            return self._scores(x)
        # Measured from the likeliest class, the terms are small and none cancels another.
        logs = xp.stack([log_sigmoid(self.logits), self.log_off])
        on, off = logs - stop_gradient(logs.max(1, keepdims=True))
        return (project(on, x) + project(off, 1 - x)).T + self.log_priors


class BernoulliNaiveBayes(AbstractLinearClassifier, AbstractGenerativeClassifier):
    """Independent binary features, each on with probability `m_kj`. The scores are linear.

    The loss is the mean of `-log p(x, y)`, with `smoothing` imagined ones and zeros added to each
    class and feature. Its minimiser has `m_kj = (ones_kj + smoothing) / (N_k + 2 smoothing)`.
    `smoothing` is 1 by default. A value between 0 and 1 counts as partly on; others are errors.

    Args:
        in_features: The number of features.
        num_classes: The number of classes.
        key: For random starting logits; without it they are zero.

    Attributes:
        log_priors: The logarithms of the priors, up to a constant.
        logits: The log odds of `means`.

    Example:
        ```python
        large = X > np.median(X, 0)
        model = lj.solve(lj.BernoulliNaiveBayes(4, 3), large, y, smoothing=0.5).model
        ```
    """

    log_priors: Float[Array, " classes"]
    logits: Float[Array, "classes features"]

    _keywords: ClassVar[Mapping[str, Any]] = {"smoothing": 1.0}
    _scatter: ClassVar[Scatter] = "diagonal"

    def __init__(
        self, in_features: int, num_classes: int, *, key: PRNGKeyArray | None = None
    ) -> None:
        self.logits, self.log_priors = generative.initial(in_features, num_classes, key)

    @property
    def _schema(self) -> Schema:
        return Schema(self.logits.shape[-1], Classes(self.num_classes), UNIT_INTERVAL, sparse=True)

    @property
    @dispatched
    def means(self) -> Float[Array, "classes features"]:
        """The probability that each feature is on, in each class."""
        return special.expit(self.logits)

    @property
    @dispatched
    def weight(self) -> Float[Array, "outputs features"]:
        """`logit(m_kj)`."""
        return outputs(self.logits)

    @property
    @dispatched
    def bias(self) -> Float[Array, " outputs"]:
        """`sum_j log(1 - m_kj) + log P(k)`."""
        all_off = outputs(log_sigmoid(-self.logits)).sum(1)
        return all_off + outputs(log_softmax(self.log_priors))

    def _predictor(self) -> "_BernoulliScores":
        return _BernoulliScores(
            self.logits, log_sigmoid(-self.logits), log_softmax(self.log_priors)
        )

    def _draw(self, key: PRNGKeyArray, y: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        return jax.random.bernoulli(key, self.means[y]).astype(self.logits.dtype)

    def _resolve(self, rows: AbstractRows, keywords: dict[str, Any]) -> dict[str, Any]:
        """The imagined counts are spread over all the rows, however few a minibatch has."""
        return keywords | {"total": total_weight(rows)}

    def _loss(self, rows: AbstractRows, *, smoothing: Any, total: Any) -> Float[Array, ""]:
        tallies, total = rows.sum(block_tallies, self.num_classes), positive_or_one(total)
        size = positive_or_one(tallies.counts.sum())
        shares, on, off = (part / size for part in (tallies.counts, *tallies.smoothed(0)))
        ones = (on + smoothing / total) * log_sigmoid(self.logits)
        zeros = (off + smoothing / total) * log_sigmoid(-self.logits)
        return self._label_loss(shares) - (ones + zeros).sum()

    def _solve(
        self, rows: AbstractRows, options: Options, *, smoothing: Any, total: Any
    ) -> Solution[Self]:
        return self._estimate(rows.sum_by_column(block_tallies, self.num_classes), smoothing)

    def _from_sums(
        self, sums: Sums, rows: AbstractRows | None, *, smoothing: Any, total: Any = None
    ) -> Solution[Self]:
        return self._estimate(tallies_from_sums(sums), smoothing)

    def _estimate(self, tallies: Tallies, smoothing: Any) -> Solution[Self]:
        counts, (ones, zeros) = tallies.counts, tallies.smoothed(smoothing)
        logits, log_off = (log_share(a, counts[:, None] + 2 * smoothing) for a in (ones, zeros))
        likelihood = xp.einsum("kj,kj", ones, logits) + xp.einsum("kj,kj", zeros, log_off)
        logits -= log_off
        model = replace(self, log_priors=log_priors(counts), logits=logits)
        loss = model._label_loss(counts / counts.sum()) - likelihood / counts.sum()
        return conclude(model, loss, data_status(counts, xp.isfinite(likelihood)))


def log_share(parts: Array, whole: Array) -> Array:
    """`log(parts / whole)`, finite for a part of 0."""
    shares = parts.astype(float_dtype())  # A vocabulary makes these large, so one copy must do.
    shares /= positive_or_one(whole).astype(shares.dtype)
    if known(shares.min() > 0):
        return xp.log(shares, out=shares)
    return xp.where(shares == 0, _LOG_NEVER, xp.log(positive_or_one(shares)))


def block_tallies(block: Block, classes: int) -> Tallies:
    """A block's tallies. If it is dense, `off` is summed too, so a rare value keeps its digits."""
    x, y, weight, _ = block
    counts, on = class_counts(y, weight, classes), class_totals(x, y, weight, classes)
    if is_sparse(x):
        return Tallies(counts, on, None)
    return Tallies(counts, on, class_totals(1 - x, y, weight, classes))


def tallies_from_sums(sums: Sums) -> Tallies:
    """The tallies of moments; NaN where they show that some value was outside [0, 1]."""
    counts = sums.counts[:, None]
    on, off = sums.means, (1 - sums.anchor) - sums.residual
    variances = sums.rescaled(xp.ones_like(sums.unit)) / positive_or_one(counts)
    possible = (variances <= on * off + epsilon() ** 0.5) | (counts == 0)
    counts = counts * xp.where(possible, 1, xp.nan)
    return Tallies(sums.counts, *(counts * xp.where(p < 0, 0, p) for p in (on, off)))
