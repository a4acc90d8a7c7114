"""The two-class linear discriminant of any criterion of the scores' class means and variances."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float

from .._backend import as_result, compiled, epsilon
from .._core.model import AbstractLinearClassifier, Options, replace
from .._core.solution import Solution, Status, conclude, first_of, sums_status
from .._data.rows import AbstractRows, Block
from .._data.schema import Classes, Schema
from .._numerics import unported as lapack
from .._numerics.discriminant import within_blend
from .._numerics.guarded import positive_or_one
from .._numerics.moments import Sums, class_sums
from .._numerics.whitening import Whitening, whiten
from . import linear

Criterion = Callable[[Array, Array, Array, Array], Any]
_MAX_STEPS = 100


class _Classes(NamedTuple):
    """The two classes, in coordinates where their pooled, regularised covariance is `I`."""

    priors: Float[Array, " 2"]
    means: Float[Array, "2 features"]
    covariances: Float[Array, "2 features features"]

    def line(self, unknowns: Float[Array, " 3"]) -> tuple[Array, Array]:
        """The weight and bias for a share `s`, a log length, and a shift from Bayes' threshold."""
        share, log_length, shift = unknowns
        gap = self.means[1] - self.means[0]
        mixed = share * self.covariances[1] + (1 - share) * self.covariances[0]
        direction = lapack.inverse(mixed) @ gap
        direction /= jnp.linalg.norm(direction)
        log_odds = jnp.log(self.priors[1] / self.priors[0])
        bias = shift + log_odds / (direction @ gap) - direction @ self.means.mean(0)
        return direction * jnp.exp(log_length), bias * jnp.exp(log_length)

    def moments(self, unknowns: Float[Array, " 3"]) -> tuple[Array, Array]:
        """Each class's mean and variance of the scores."""
        weight, bias = self.line(unknowns)
        return self.means @ weight + bias, self.covariances @ weight @ weight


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
        self.share, self.criterion = as_result([np.array(0.5)])[0], criterion

    @property
    def _schema(self) -> Schema:
        return Schema(self.weight.shape[-1], Classes(2))

    def _value(self, means: Float[Array, " 2"], variances: Float[Array, " 2"]) -> Float[Array, ""]:
        return self.criterion(means[1], variances[1], means[0], variances[0])

    def _loss(self, rows: AbstractRows, *, l2: Any) -> Float[Array, ""]:
        scores = rows.then(Partial(_mapped, self.weight, self.bias), width=1)
        return self._negative_value(class_sums(scores, 2, "diagonal"), l2)

    @compiled
    def _negative_value(self, sums: Sums, l2: Any) -> Float[Array, ""]:
        variances = sums.rescaled(jnp.ones_like(sums.unit))[:, 0] / sums.counts
        return -self._value(sums.means[:, 0], variances + (l2 * self.weight * self.weight).sum())

    def _solve(self, rows: AbstractRows, options: Options, *, l2: Any) -> Solution[Self]:
        sums = class_sums(rows, 2)
        whitening = whiten(rows, sums, within_blend(l2, None), "density")
        whitened = rows.then(Partial(_whitened, _center(sums), whitening))
        return self._fixed_point(sums, whitening, class_sums(whitened, 2, "per_class"), options)

    def _imbalance(self, classes: _Classes, unknowns: Float[Array, " 3"]) -> Float[Array, " 3"]:
        """Zero at a stationary point: the change that `s` asks for, and two relative slopes."""
        means, variances = classes.moments(unknowns)
        by_mean, by_variance = jax.grad(self._value, (0, 1))(means, variances)
        by_length = by_mean @ means + 2 * by_variance @ variances
        by_shift = by_mean.sum() * jnp.exp(unknowns[1])
        size = jnp.abs(by_mean) @ jnp.hypot(means, jnp.sqrt(variances))
        size = lax.stop_gradient(size + jnp.abs(by_variance) @ variances)
        share = by_variance[1] / by_variance.sum()
        return jnp.stack([share - unknowns[0], by_length / size, by_shift / size])

    @compiled
    def _fixed_point(
        self, sums: Sums, whitening: Whitening, whitened: Sums, options: Options
    ) -> Solution[Self]:
        scatter = whitened.rescaled(jnp.ones_like(whitened.unit))
        # What the pooled scatter lacks of the identity is the regularisation, which both get.
        ridge = jnp.eye(scatter.shape[-1]) - scatter.sum(0) / sums.total_weight
        covariances = scatter / positive_or_one(sums.counts)[:, None, None] + ridge
        classes = _Classes(sums.priors, whitened.means, covariances)
        start = jnp.array([0.5, 0, 0], scatter.dtype)
        unknowns, steps, converged = _root(self._imbalance, classes, start, options)
        weight, bias = classes.line(unknowns)
        weight = whitening.weights(weight[None])
        bias = bias - weight @ sums.centred()[0]
        status = first_of(
            (~jnp.isfinite(unknowns).all(), Status.diverged), (~converged, Status.max_steps)
        )
        return conclude(
            replace(self, weight=weight, bias=bias, share=unknowns[0]),
            -self._value(*classes.moments(unknowns)),
            sums_status(sums, otherwise=status),
            steps,
        )


def _mapped(weight: Array, bias: Array, block: Block) -> Block:
    return block._replace(x=block.x @ weight.T + bias)


@compiled
def _center(sums: Sums) -> Float[Array, " features"]:
    return sums.centred()[0]


def _whitened(center: Array, whitening: Whitening, block: Block) -> Block:
    return block._replace(x=whitening.vectors(block.x - center))


def _root(
    function: Callable[[Any, Array], Array], data: Any, start: Array, options: Options
) -> tuple[Array, Array, Array]:
    """Newton's method for `function(data, x) = 0`, leaving alone what `function` doesn't fix."""
    limit = _MAX_STEPS if options.max_steps is None else options.max_steps
    tol = epsilon() ** 0.5 if options.tol is None else options.tol
    fixed = lax.stop_gradient(data)

    def newton(state: tuple) -> tuple:
        x, steps, _, _ = state
        jacobian, value = jax.jacfwd(lambda x: (function(fixed, x),) * 2, has_aux=True)(x)
        inverse = lapack.singly(jnp.linalg.pinv, rtol=epsilon() ** 0.5)(jacobian)
        step = inverse @ value
        return x - step / jnp.maximum(2 * jnp.abs(step).max(), 1), steps + 1, value, inverse

    def more(state: tuple) -> Array:
        return (state[1] < limit) & (jnp.abs(state[2]).max() > tol)

    x, steps, value, inverse = lax.while_loop(
        more, newton, (start, jnp.int32(0), jnp.full_like(start, jnp.inf), jnp.diag(start))
    )
    converged = jnp.abs(value).max() <= tol
    # Each further step from the root gives it one more order of derivatives with respect to `data`.
    x = lax.fori_loop(0, 2, lambda _, x: x - converged * (inverse @ function(data, x)), x)
    return x, steps, converged
