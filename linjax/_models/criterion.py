"""The two-class linear discriminant of any criterion of the scores' class means and variances."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float

from .._backend import compiled, epsilon, linalg, loop, rounded, scan, stop_gradient, xp
from .._core.model import AbstractLinearClassifier, Options, replace
from .._core.solution import Solution, Status, conclude, first_of, sums_status
from .._data.design import project
from .._data.inputs import owned
from .._data.rows import AbstractRows, Block
from .._data.schema import Classes, Schema
from .._numerics.discriminant import within_blend
from .._numerics.guarded import positive_or_one
from .._numerics.moments import class_sums
from .._numerics.whitening import Whitening, whiten
from . import linear

Criterion = Callable[[Array, Array, Array, Array], Any]
_MAX_STEPS = 100
# Each further Newton step from a root gives it one more order of derivatives.
_DERIVATIVE_ORDERS = 2


class _Projection(NamedTuple):
    """Along some direction: its squared length, and each class's mean and variance."""

    square: Float[Array, ""]
    means: Float[Array, " 2"]
    variances: Float[Array, " 2"]

    def line(self, log_odds: Array, unknowns: Float[Array, " 3"]) -> tuple[Array, Array]:
        """The direction's factor, and the bias. The unknowns are the share `s`, the logarithm of
        the weight's length, and the threshold's distance from Bayes'."""
        norm, length = xp.sqrt(self.square), xp.exp(unknowns[1])
        means = self.means / norm
        return length / norm, length * (
            unknowns[2] + log_odds / (means[1] - means[0]) - means.mean()
        )

    def moments(self, log_odds: Array, unknowns: Float[Array, " 3"]) -> tuple[Array, Array]:
        """Each class's mean and variance of the scores."""
        factor, bias = self.line(log_odds, unknowns)
        return factor * self.means + bias, factor**2 * self.variances


class _Classes(NamedTuple):
    """The two classes, in coordinates where their pooled, regularised covariance is `I`."""

    log_odds: Float[Array, ""]
    means: Float[Array, "2 features"]
    covariances: Float[Array, "2 features features"]

    def along(self, s: Array) -> tuple[Array, _Projection, _Projection]:
        """`w = (s S_1 + (1 - s) S_2)^-1 gap`, the projection on it, and that one's slope in `s`."""
        second, first = self.covariances
        inverse = linalg.inverse(s * first + (1 - s) * second)
        w = inverse @ (self.means[1] - self.means[0])
        spread = self.covariances @ w
        slope = inverse @ (spread[0] - spread[1])
        slopes = _Projection(2 * w @ slope, self.means @ slope, 2 * spread @ slope)
        return w, _Projection(w @ w, self.means @ w, spread @ w), slopes


class CriterionDiscriminant(AbstractLinearClassifier):
    """The model that `discriminant_analysis` fits. Its loss is `-criterion(m1, v1, m2, v2)`.

    Attributes:
        weight: `(s S_1 + (1 - s) S_2)^-1 (mean_1 - mean_2)`, up to a positive factor.
        bias: The threshold.
        share: `s`.
    """

    weight: Float[Array, "1 features"]
    bias: Float[Array, " 1"]
    share: Float[Array, ""]
    criterion: Criterion = eqx.field(static=True)

    num_classes: ClassVar[int] = 2
    _keywords: ClassVar[Mapping[str, Any]] = {"l2": 0.0}

    def __init__(self, in_features: int, criterion: Criterion) -> None:
        self.weight, self.bias = linear.initial(in_features, 1, None)
        self.share, self.criterion = owned("share", 0.5), criterion

    @property
    def _schema(self) -> Schema:
        return Schema(self.weight.shape[-1], Classes(2))

    def _loss(self, rows: AbstractRows, *, l2: Any) -> Float[Array, ""]:
        scores = rows.then(Partial(_scored, self.weight, self.bias), width=1)
        sums = class_sums(scores, 2, "diagonal")
        variances = sums.rescaled(xp.ones_like(sums.unit))[:, 0] / sums.counts
        variances += (l2 * self.weight * self.weight).sum()
        return -evaluate(self.criterion, sums.means[:, 0], variances)[0]

    def _solve(self, rows: AbstractRows, options: Options, *, l2: Any) -> Solution[Self]:
        sums = class_sums(rows, 2)
        center, whitening = sums.centred()[0], whiten(rows, sums, within_blend(l2, None), "density")
        whitened = class_sums(rows.then(Partial(_whitened, center, whitening)), 2, "per_class")
        scatter = whitened.rescaled(xp.ones_like(whitened.unit))
        # What the pooled scatter lacks of the identity is the regularisation, which both get.
        ridge = xp.eye(scatter.shape[-1]) - scatter.sum(0) / sums.total_weight
        covariances = scatter / positive_or_one(sums.counts)[:, None, None] + ridge
        classes = _Classes(xp.log(sums.counts[1] / sums.counts[0]), whitened.means, covariances)

        unknowns, steps, converged = _stationary_point(self.criterion, classes, options)
        direction, projection, _ = classes.along(unknowns[0])
        factor, bias = projection.line(classes.log_odds, unknowns)
        weight = rounded(whitening.weights(factor * direction[None]))
        status = first_of(
            (~xp.isfinite(unknowns).all(), Status.diverged), (~converged, Status.max_steps)
        )
        return conclude(
            replace(self, weight=weight, bias=bias - weight @ center, share=unknowns[0]),
            -evaluate(self.criterion, *projection.moments(classes.log_odds, unknowns))[0],
            sums_status(sums, otherwise=status),
            steps,
        )


def _scored(weight: Array, bias: Array, block: Block) -> Block:
    return block._replace(x=project(weight, block.x).T + bias)


def _whitened(center: Array, whitening: Whitening, block: Block) -> Block:
    return block._replace(x=whitening.vectors(block.x - center))


@compiled
def evaluate(criterion: Criterion, means: Array, variances: Array) -> tuple[Array, Any]:
    """The criterion, and its slopes in the classes' means and in their variances."""

    def value(means: Array, variances: Array) -> Array:
        return criterion(means[1], variances[1], means[0], variances[0])

    return jax.value_and_grad(value, (0, 1))(means, variances)


@compiled
def _imbalance(
    criterion: Criterion, log_odds: Array, at: _Projection, slope: _Projection, unknowns: Array
) -> tuple[Float[Array, "3 3"], Float[Array, " 3"]]:
    """Three numbers that are 0 at a stationary point, after their Jacobian in the unknowns.

    They are the change that `s` asks for, and the relative slopes in the length and the threshold.
    """

    def of(moved: Array) -> tuple[Array, Array]:
        projection = jax.tree.map(lambda a, b: a + (moved[0] - unknowns[0]) * b, at, slope)
        means, variances = projection.moments(log_odds, moved)
        by_mean, by_variance = evaluate(criterion, means, variances)[1]
        by_length = by_mean @ means + 2 * by_variance @ variances
        by_shift = by_mean.sum() * jnp.exp(moved[1])
        size = jnp.abs(by_mean) @ jnp.hypot(means, jnp.sqrt(variances))
        size = stop_gradient(size + jnp.abs(by_variance) @ variances)
        share = by_variance[1] / by_variance.sum()
        imbalance = jnp.stack([share - moved[0], by_length / size, by_shift / size])
        return imbalance, imbalance

    return jax.jacfwd(of, has_aux=True)(unknowns)


def _stationary_point(
    criterion: Criterion, classes: _Classes, options: Options
) -> tuple[Array, Array, Array]:
    """Newton's method on the imbalance, leaving alone what the criterion doesn't fix."""
    limit = _MAX_STEPS if options.max_steps is None else options.max_steps
    tol = epsilon() ** 0.5 if options.tol is None else options.tol

    def imbalance(classes: _Classes, x: Array) -> tuple[Array, Array]:
        return _imbalance(criterion, classes.log_odds, *classes.along(x[0])[1:], x)

    def newton(state: tuple) -> tuple:
        x, steps, _, _ = state
        jacobian, value = imbalance(stop_gradient(classes), x)
        u, singular, vh = linalg.svd(jacobian)
        inverse = vh.T * xp.where(singular <= epsilon() ** 0.5 * singular[0], 0, 1 / singular) @ u.T
        step = inverse @ value
        return x - step / xp.maximum(2 * xp.abs(step).max(), 1), steps + 1, value, inverse

    def more(state: tuple) -> Array:
        return (state[1] < limit) & (xp.abs(state[2]).max() > tol)

    start = xp.array([0.5, 0, 0], classes.means.dtype)
    x, steps, value, inverse = loop(
        more, newton, (start, xp.int32(0), start + xp.inf, xp.diag(start))
    )
    converged = xp.abs(value).max() <= tol

    def refined(x: Array, _: Any) -> tuple[Array, None]:
        return x - converged * (inverse @ imbalance(classes, x)[1]), None

    return scan(refined, x, xp.arange(_DERIVATIVE_ORDERS))[0], steps, converged
