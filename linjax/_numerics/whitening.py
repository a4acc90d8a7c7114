"""Whiten a covariance that is made of moments, at the accuracy that its conditioning needs.

One pass over the data loses about `eps * condition^2`. When that matters, the rows are measured
again in the whitened coordinates, which leaves `eps * condition`: along a few directions only, if
that is enough. When the covariance is close to singular, the directions without spread are found
and removed first.
"""

import functools
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from . import cholesky, wide
from .cholesky import diagonal, diagonal_matrix, inflation
from .covariance import Blend, Covariance, Matrices, Matrix, blended, standard_units
from .lifting import lifted
from .moments import Sums, class_sums
from .nullspace import NOISE_SHARE, null_projector, shortest
from .refinement import Refinement, begin, polish, refine
from .rows import AbstractRows
from .tracing import compiled, epsilon, is_eager, root

Need = Literal["solution", "density", "preconditioner"]

# Without the rows the choice is this error or no fit at all, so a larger one is accepted.
_MOMENTS_SLACK = 30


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


class _Attempt(NamedTuple):
    """What one pass gives, and what more is needed."""

    whitening: Whitening
    noise: Float[Array, " features"]
    may_be_singular: Bool[Array, ""]
    nearly: Bool[Array, ""]
    """Whether it is inaccurate by so little that the square of its error would not matter."""


def whiten(rows: AbstractRows | None, sums: Sums, blend: Blend, need: Need) -> Whitening:
    """Whiten the `blend` of `sums`, which are those of `rows`.

    `need` says what must be accurate: the `"solution"` for the class means or targets, a whole
    Gaussian `"density"`, or only the rank, for a `"preconditioner"`.
    """
    if is_eager():
        return _whiten(rows, sums, blend, need)
    whitening = _whiten(*lax.stop_gradient((rows, sums, blend)), need)
    matrices = blended(sums, blend, whitening.scale, whitening.null).matrices()
    return whitening._replace(factor=cholesky.with_derivative(whitening.factor, matrices))


def _whiten(
    rows: AbstractRows | None, sums: Sums, blend: Blend, need: Need, *, lift: bool = True
) -> Whitening:
    def in_row_space() -> Whitening:
        assert rows is not None
        narrow, basis = wide.in_own_span(rows)
        inner = _whiten(narrow, class_sums(narrow, len(sums.counts)), blend, need, lift=False)
        return _from_row_space(sums, inner, basis)

    # Of few rows the span is known, and is far quicker and surer to find than the null space.
    lift &= rows is not None and rows.is_wide and blend.mix is None and len(sums.counts) > 1
    if lift and is_eager() and _is_plain(blend):
        return in_row_space()
    whitening, noise, may_be_singular, nearly = _first_attempt(
        sums, blend, need=need, slack=1 if rows is not None else _MOMENTS_SLACK
    )
    if rows is None:
        return whitening

    def without_null_space() -> Whitening:
        total = _total_covariance(sums, blend, whitening)
        factor = refine(rows, sums, whitening.scale, *_with_noise(total, noise))
        removed = functools.partial(_remove_null_space, whitening, total, noise, factor)
        return rows.when(_is_noisy(factor, noise), removed, whitening)

    def polished() -> Whitening:
        covariance, right = _system(sums, blend, whitening)
        factor = polish(rows, sums, whitening.scale, covariance, whitening.factor, right)
        return whitening._replace(factor=factor, inaccurate=np.False_)

    def refined() -> Whitening:
        full_rank = rows.when(may_be_singular, without_null_space, whitening)
        factor = refine(rows, sums, whitening.scale, *_restart(sums, blend, full_rank))
        return full_rank._replace(factor=factor, inaccurate=np.False_)

    if lift:
        whitening = rows.when(_is_plain(blend), in_row_space, whitening)
    count = len(sums.counts if sums.targets is None else sums.targets.mean)
    if need == "solution" and not rows.is_wide and rows.width >= max(4 * count, 32):
        whitening = rows.when(nearly, polished, whitening)
    return rows.when(whitening.inaccurate, refined, whitening)


@compiled
def _is_plain(blend: Blend) -> Bool[Array, ""]:
    return jnp.all(blend.l2 == 0) & jnp.all(blend.shrinkage == 0)


@compiled
def _from_row_space(sums: Sums, inner: Whitening, basis: Array) -> Whitening:
    scale = standard_units(sums, 0.0)[0]
    whitener = (inner.factor[0] @ inner.keep / inner.scale) @ basis
    factor, null, keep = lifted(whitener, basis, scale)
    return Whitening(scale, factor[None], null, keep, jnp.array(False))


@compiled
def _first_attempt(sums: Sums, blend: Blend, *, need: Need, slack: int) -> _Attempt:
    scale, noise, constant = standard_units(sums, blend.l2)
    null = diagonal_matrix(constant.astype(scale.dtype))
    matrices = blended(sums, blend, scale, null).matrices()
    factor, variances = cholesky.inverse_factor(matrices), diagonal(matrices)
    noise += len(scale) * epsilon() ** 2 * variances.mean(0)  # That of a sum over the columns.
    error = epsilon() * inflation(factor, variances).max()
    worst = epsilon() * cholesky.row_inflations(factor, variances).max()
    # Written so that a failed factorisation, which is NaN, is not regular.
    regular = (worst + inflation(factor, noise).max() < 0.01) & (error < 0.3)
    excess = _excess_error(sums, scale, matrices, factor, need)
    bad_data = ~jnp.isfinite(variances.sum())  # Reported by the model; more passes won't help.
    inaccurate = ~((regular & (excess < slack)) | bad_data)
    # A ridge that is far above the noise leaves no direction to remove.
    held = jnp.ndim(blend.l2) == 0 and (noise < 100 * epsilon() * blend.l2 / scale / scale).all()
    keep = jnp.eye(len(scale), dtype=scale.dtype) - null
    return _Attempt(
        Whitening(scale, factor, null, keep, inaccurate),
        noise,
        ~(regular | held),
        inaccurate & regular & (excess * error < 1),
    )


def _right_sides(sums: Sums, scale: Array) -> Float[Array, "count features"]:
    """What a solution applies the inverse covariance to."""
    if sums.targets is None:
        return sums.centred()[1] * root(sums.priors)[:, None] / scale
    return sums.targets.products / sums.total_weight / scale


def _excess_error(
    sums: Sums, scale: Array, matrices: Matrices, factor: Matrices, need: Need
) -> Float[Array, ""]:
    """How far one pass's rounding errors move a score, over how far a second pass would leave it.

    An error `E` of relative size `eps` in a matrix `C` moves the score of `x` by `x' C^-1 E w`.
    """
    if need == "preconditioner":
        return jnp.zeros(())
    variances = diagonal(matrices)
    inflations = (factor**2).sum(1) * variances
    spare = (epsilon() / np.finfo(np.float32).eps) ** 0.5  # float64 has digits to spare.
    if need == "density":
        return inflations.mean(1).max() / 10 * spare
    whitened = _right_sides(sums, scale) @ factor[0].T
    # Scores much larger than 1 saturate, and are then as good as their relative error.
    weights = ((whitened @ factor[0]) ** 2 * variances[0]).sum() / (1 + (whitened**2).sum() / 16)
    largest = jnp.sqrt((matrices[0] ** 2 / variances[0] / variances[0][:, None]).sum())
    error = jnp.sqrt(weights * inflations.sum()) * largest / len(scale)
    condition = jnp.sqrt(largest * inflations.max())
    # A second pass leaves about `eps * (40 + condition)`. Among few features the error can be three
    # times its estimate; among many it averages out.
    return error / (40 + condition) * spare * min(3.3, 50 / len(scale) ** 0.5)


@compiled
def _system(sums: Sums, blend: Blend, whitening: Whitening) -> tuple[Covariance, Array]:
    scale = whitening.scale
    return blended(sums, blend, scale, whitening.null), _right_sides(sums, scale)


@compiled
def _is_noisy(factor: Matrices, noise: Array) -> Bool[Array, ""]:
    return ~(inflation(factor[0], noise) < NOISE_SHARE * epsilon())


@compiled
def _restart(sums: Sums, blend: Blend, whitening: Whitening) -> tuple[Covariance, Refinement]:
    return begin(blended(sums, blend, whitening.scale, whitening.null))


@compiled
def _total_covariance(sums: Sums, blend: Blend, whitening: Whitening) -> Covariance:
    total = Blend(1.0, blend.l2, jnp.min(jnp.asarray(blend.shrinkage)))
    return blended(sums, total, whitening.scale, whitening.null)


@compiled
def _with_noise(covariance: Covariance, noise: Array) -> tuple[Covariance, Refinement]:
    return begin(covariance._replace(ridge=covariance.ridge + diagonal_matrix(noise)))


@compiled
def _remove_null_space(
    whitening: Whitening, total: Covariance, noise: Array, factor: Matrices
) -> Whitening:
    null = null_projector(factor[0], total.ridge[0] + total.null, noise)
    keep = whitening.keep @ shortest(null, whitening.scale)
    return whitening._replace(null=whitening.null + null, keep=keep)
