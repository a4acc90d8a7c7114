"""Whiten a covariance that is made of moments, at the accuracy that its conditioning needs.

One pass over the data loses about `eps * condition^2`. When that matters, the rows are measured
again in the whitened coordinates, which leaves `eps * condition`. When the covariance is close to
singular, the directions without spread are found and removed first.
"""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from . import cholesky
from .cholesky import diagonal, diagonal_matrix, inflation
from .moments import Sums, gram, own, power_of_two
from .nullspace import null_projector, shortest
from .rows import AbstractRows, Block
from .tracing import compiled, epsilon, is_eager, positive_or_one, root

Matrix = Float[Array, "features features"]
Matrices = Float[Array, "groups features features"]
Need = Literal["solution", "density", "preconditioner"]

_MAX_PASSES = 3


def variance_floor() -> float:
    """The share of the total variance that stands in for a within-class variance of zero.

    A column that is constant in each class then separates them, with finite weights.
    """
    return (128 * epsilon()) ** 2


class Blend(NamedTuple):
    """Which covariances to whiten. With `W` a mix of the classes' scatters, each one is

    `(1 - shrinkage) W + shrinkage diag(W) + between * (covariance of the class means) + l2`.
    """

    between: ArrayLike
    l2: Any = 0.0
    """A multiple of the identity, or a matrix."""
    shrinkage: ArrayLike = 0.0
    """One value, or one for each group."""
    mix: Float[Array, "groups classes"] | None = None
    """Each group's multiple of each class's scatter. By default `W` is the pooled covariance."""


class Whitening(NamedTuple):
    """For each covariance `C`, the map `U = factor @ keep / scale` with `U'U` its pseudo-inverse.

    `factor` is lower-triangular, and whitens `C + null`, all in units of `scale`. `null` is the
    orthogonal projector on the directions in which the data has no spread; `keep` removes them.
    """

    scale: Float[Array, " features"]
    factor: Matrices
    null: Matrix
    keep: Matrix
    inaccurate: Bool[Array, ""]
    """Whether the rows were needed for a second pass, and there were none."""

    def vectors(self, vectors: Float[Array, "count features"]) -> Float[Array, "count features"]:
        """Differences of rows, in the first covariance's whitened coordinates."""
        return (vectors / self.scale) @ self.keep.T @ self.factor[0].T

    def weights(self, weights: Float[Array, "count features"]) -> Float[Array, "count features"]:
        """Weights on those coordinates, as weights on the features."""
        return (weights @ self.factor[0] @ self.keep) / self.scale


class _Covariance(NamedTuple):
    """A blend in standardised units, in the parts that a second pass treats differently."""

    scatter: Matrices
    mix: Float[Array, "groups classes"]
    means: Float[Array, "classes features"]
    ridge: Matrices

    def matrices(self) -> Matrices:
        return self.scatter + gram(self.means) + self.ridge


class _Attempt(NamedTuple):
    """What one pass gives, and what more is needed."""

    whitening: Whitening
    noise: Float[Array, " features"]
    near_singular: Bool[Array, ""]


def whiten(rows: AbstractRows | None, sums: Sums, blend: Blend, need: Need) -> Whitening:
    """Whiten the `blend` of `sums`, which are those of `rows`.

    `need` says what must be accurate: the `"solution"` for the class means or targets, a whole
    Gaussian `"density"`, or only the rank, for a `"preconditioner"`.
    """
    if is_eager():
        return _whiten(rows, sums, blend, need)
    whitening = _whiten(*lax.stop_gradient((rows, sums, blend)), need)
    matrices = _covariance(sums, blend, whitening.scale, whitening.null).matrices()
    return whitening._replace(factor=cholesky.with_derivative(whitening.factor, matrices))


def _whiten(rows: AbstractRows | None, sums: Sums, blend: Blend, need: Need) -> Whitening:
    whitening, noise, near_singular = _first_attempt(sums, blend, need=need)
    if rows is None:
        return whitening

    def without_null_space() -> Whitening:
        total = _total_covariance(sums, blend, whitening)
        factor = _refine(rows, sums, whitening.scale, *_with_noise(total, noise))
        return _remove_null_space(whitening, total, noise, factor)

    def refined() -> Whitening:
        full_rank = rows.when(near_singular, without_null_space, whitening)
        factor = _refine(rows, sums, whitening.scale, *_restart(sums, blend, full_rank))
        return full_rank._replace(factor=factor, inaccurate=np.False_)

    return rows.when(whitening.inaccurate, refined, whitening)


def standard_units(sums: Sums, l2: Any) -> tuple[Array, Array, Array]:
    """Each feature's scale, its rounding noise as a variance in that unit, and if it is constant."""
    center, means = lax.stop_gradient(sums.centred())
    priors, l2 = lax.stop_gradient((sums.priors, jnp.asarray(l2)))
    spread = jnp.maximum(sums.spread(), (jnp.abs(means) * jnp.sqrt(priors)[:, None]).max(0))
    scale = jnp.maximum(spread, jnp.sqrt(diagonal(l2) if l2.ndim else l2))
    rounding = 4 * epsilon() * jnp.maximum(jnp.abs(center), spread)
    constant = scale <= rounding
    scale = jnp.where(constant, positive_or_one(jnp.abs(center)), scale)
    scale = power_of_two(scale * 2**0.5)  # Dividing by it is exact, and it has no derivative.
    return scale, (rounding / scale) ** 2, constant


def _covariance(sums: Sums, blend: Blend, scale: Array, null: Matrix) -> _Covariance:
    inverse = 1 / scale
    scatter = sums.rescaled(inverse)
    if blend.mix is None:
        mix = jnp.full((1, len(sums.counts)), 1 / sums.total_weight)
        within = scatter.sum(0, keepdims=True) / sums.total_weight
    else:
        mix, within = blend.mix, jnp.tensordot(blend.mix[:, : len(scatter)], scatter, 1)
    shrinkage, l2 = jnp.reshape(blend.shrinkage, (-1, 1)), jnp.asarray(blend.l2)
    l2 = l2 if l2.ndim else diagonal_matrix(jnp.full_like(scale, l2))
    ridge = (l2 * inverse) * inverse[:, None] + null + diagonal_matrix(shrinkage * diagonal(within))
    means = sums.centred()[1] * inverse * root(blend.between * sums.priors)[:, None]
    return _Covariance((1 - shrinkage[..., None]) * within, (1 - shrinkage) * mix, means, ridge)


@compiled
def _first_attempt(sums: Sums, blend: Blend, *, need: Need) -> _Attempt:
    scale, noise, constant = standard_units(sums, blend.l2)
    null = diagonal_matrix(constant.astype(scale.dtype))
    matrices = _covariance(sums, blend, scale, null).matrices()
    factor, variances = cholesky.inverse_factor(matrices), diagonal(matrices)
    # Written so that a failed factorisation, which is NaN, counts as near singular.
    near_singular = ~(inflation(factor, noise + epsilon() * variances).max() < 0.01)
    accurate = ~near_singular & _one_pass_suffices(sums, scale, matrices, factor, need)
    bad_data = ~jnp.isfinite(variances.sum())  # Reported by the model; more passes won't help.
    keep = jnp.eye(len(scale), dtype=scale.dtype) - null
    return _Attempt(
        Whitening(scale, factor, null, keep, ~(accurate | bad_data)), noise, near_singular
    )


def _one_pass_suffices(
    sums: Sums, scale: Array, matrices: Matrices, factor: Matrices, need: Need
) -> Bool[Array, ""]:
    """Estimate how far rounding errors of relative size `eps` in the matrices move a score."""
    if need == "preconditioner":
        return jnp.array(True)
    variances = diagonal(matrices)
    mean_inflation = inflation(factor, variances).max() / len(scale)
    if need == "density":
        return mean_inflation < 100
    if sums.targets is None:
        right = sums.centred()[1] * root(sums.priors)[:, None]
    else:
        right = sums.targets.products / sums.total_weight
    whitened = (right / scale) @ factor[0].T
    solution = whitened @ factor[0]
    # Scores much larger than 1 saturate, and are then as good as their relative error.
    length = jnp.sqrt((solution**2 * variances[0]).sum() / (1 + (whitened**2).sum() / 16))
    return (mean_inflation < 10) | (
        length * jnp.sqrt(len(scale) / len(right))
        < _ONE_PASS_LENGTH
        * jnp.sqrt(jnp.sqrt((matrices[0] ** 2 / variances[0] / variances[0][:, None]).sum()))
    )


_ONE_PASS_LENGTH = 8.0


class _Refinement(NamedTuple):
    factor: Matrices
    passes: Array
    more: Bool[Array, ""]


def _refine(
    rows: AbstractRows, sums: Sums, scale: Array, covariance: _Covariance, state: _Refinement
) -> Matrices:
    """Measure the rows in whitened coordinates and whiten what is left, until little is."""

    def once_more(state: _Refinement) -> _Refinement:
        measured = rows.sum(
            _measure, sums.anchor, sums.residual, scale, covariance.mix, state.factor
        )
        return _correct(state, covariance, measured)

    return rows.loop(lambda state: state.more, once_more, state).factor


def _begin(covariance: _Covariance) -> tuple[_Covariance, _Refinement]:
    matrices = covariance.matrices()
    factor = cholesky.safe_inverse_factor(matrices)
    more = inflation(factor, diagonal(matrices)).max() > 10 * matrices.shape[-1]
    return covariance, _Refinement(factor, jnp.int32(0), more)


@compiled
def _restart(sums: Sums, blend: Blend, whitening: Whitening) -> tuple[_Covariance, _Refinement]:
    return _begin(_covariance(sums, blend, whitening.scale, whitening.null))


@compiled
def _total_covariance(sums: Sums, blend: Blend, whitening: Whitening) -> _Covariance:
    total = Blend(1.0, blend.l2, jnp.min(jnp.asarray(blend.shrinkage)))
    return _covariance(sums, total, whitening.scale, whitening.null)


@compiled
def _with_noise(covariance: _Covariance, noise: Array) -> tuple[_Covariance, _Refinement]:
    return _begin(covariance._replace(ridge=covariance.ridge + diagonal_matrix(noise)))


@compiled
def _remove_null_space(
    whitening: Whitening, total: _Covariance, noise: Array, factor: Matrices
) -> Whitening:
    null = null_projector(factor[0], total.ridge[0], noise)
    keep = whitening.keep @ shortest(null, whitening.scale)
    return whitening._replace(null=whitening.null + null, keep=keep)


def _measure(
    block: Block, anchor: Array, residual: Array, scale: Array, mix: Array, factor: Matrices
) -> Matrices:
    y = block.y if len(anchor) > 1 else jnp.zeros(len(block.x), jnp.int32)
    centred = ((block.x - own(anchor, y)) - own(residual, y)) * (1 / scale)
    centred = jnp.where((block.weight == 0)[:, None], 0, centred)

    def one_group(mix: Array, factor: Matrix) -> Matrix:
        return gram((centred * root(block.weight * mix[y])[:, None]) @ factor.T)

    return lax.map(lambda group: one_group(*group), (mix, factor))


@compiled
def _correct(state: _Refinement, covariance: _Covariance, measured: Matrices) -> _Refinement:
    factor = state.factor
    means = covariance.means @ factor.mT
    left = measured + means.mT @ means + factor @ covariance.ridge @ factor.mT
    correction = cholesky.safe_inverse_factor(left)
    more = inflation(correction, diagonal(left)).max() > 10 * left.shape[-1]
    return _Refinement(
        correction @ factor, state.passes + 1, more & (state.passes + 1 < _MAX_PASSES)
    )
