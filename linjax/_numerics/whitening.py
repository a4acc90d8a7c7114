"""Whiten a covariance that is made of moments, at the accuracy that its conditioning needs.

One pass over the data loses about `eps * condition^2`. When that matters, the rows are measured
again in the whitened coordinates, which leaves `eps * condition`. When the covariance is close to
singular, the directions without spread are found and removed first.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from .._backend import attach, epsilon, known, linalg, stop_gradient, when, xp
from .._data.rows import AbstractRows
from .cholesky import diagonal, diagonal_matrix, inflation, row_inflations, with_derivative
from .covariance import Blend, Matrices, Matrix, blended, standard_units
from .moments import Sums
from .rank import NullSpace, null_space, right_sides, rounding_noise, unresolved_constants
from .refinement import Residuals, refine, refine_along

Need = Literal["solution", "density", "preconditioner"]

# Without the rows the choice is this error or no fit at all, so a larger one is accepted.
_MOMENTS_SLACK = 30
# A thin second pass is enough if the square of the error is under this share of what is allowed.
_SQUARED_SLACK = 0.1
# The rank is sure while rounding is under these shares: of any one variance, and of them all.
_SURE_OF_ONE, _SURE_OF_ALL = 0.01, 0.3
# A ridge leaves no direction to remove if the noise is under this many epsilons of it.
_HELD_BY_RIDGE = 100


class Whitening(NamedTuple):
    """For each covariance `C`, the map `U = factor @ keep / scale` with `U'U` its pseudo-inverse.

    Attributes:
        factor: Lower-triangular. It whitens `C + null`, all in units of `scale`.
        null: The orthogonal projector on the directions in which the data has no spread.
        keep: Removes those directions, as the limit of `l2` going to 0 would.
        inaccurate: Whether the rows were needed for a second pass, and there were none.
        unresolved: The columns in a difference that matters, but that rounding hides.
    """

    scale: Float[Array, " features"]
    factor: Matrices
    null: Matrix
    keep: Matrix
    inaccurate: Bool[Array, ""]
    unresolved: Bool[Array, " features"]

    def vectors(self, vectors: Float[Array, "count features"]) -> Float[Array, "count features"]:
        """Differences of rows, in the first covariance's whitened coordinates."""
        return (vectors / self.scale) @ self.keep.T @ self.factor[0].T

    def weights(self, weights: Float[Array, "count features"]) -> Float[Array, "count features"]:
        """Weights on those coordinates, as weights on the features."""
        return (weights @ self.factor[0] @ self.keep) / self.scale


def whiten(rows: AbstractRows | None, sums: Sums, blend: Blend, need: Need) -> Whitening:
    """Whiten the `blend` of `sums`, which are those of `rows`.

    `need` says what must be accurate: the `"solution"` for the class means or targets, a whole
    Gaussian `"density"`, or only the rank, for a `"preconditioner"`.
    """
    if not sums.unit.size:  # A model may have no features.
        none = xp.zeros((0, 0))
        return Whitening(sums.unit, none[None], none, none, xp.zeros((), bool), xp.zeros(0, bool))
    found = _whiten(*stop_gradient((rows, sums, blend)), need)

    def differentiable() -> Matrices:
        return with_derivative(
            found.factor, blended(sums, blend, found.scale, found.null).matrices()
        )

    return found._replace(factor=attach(found.factor, differentiable))


def _whiten(rows: Any, sums: Sums, blend: Blend, need: Need) -> Whitening:
    scale, constant = standard_units(sums, blend.l2)
    residuals, precision = Residuals(rows, sums, scale), epsilon() if rows is None else rows.epsilon
    space = NullSpace(
        diagonal_matrix(1.0 * constant),
        diagonal_matrix(1.0 * ~constant),
        unresolved_constants(sums, scale, constant),
    )
    covariance = blended(sums, blend, scale, space.null)
    matrices = covariance.matrices()
    factor, variances = linalg.inverse_cholesky(matrices), diagonal(matrices)

    # Each test is written so that a failed factorisation, which is NaN, doesn't pass it.
    noise, _, one_rounding = rounding_noise(residuals, variances.mean(0))
    noise = (noise + one_rounding) * ~constant
    errors = precision * row_inflations(factor, variances)
    error = errors.sum(1).max()
    regular = (errors.max() + inflation(factor, noise).max() < _SURE_OF_ONE) & (
        error < _SURE_OF_ALL
    )
    excess = _excess_error(sums, scale, matrices, factor, need, precision)
    accurate = regular & (excess < (_MOMENTS_SLACK if rows is None else 1))
    accurate |= ~xp.isfinite(variances.sum())  # Bad data is the model's to report.

    def in_full() -> tuple[Matrices, NullSpace]:
        held = (
            xp.ndim(blend.l2) < 2
            and (noise < _HELD_BY_RIDGE * epsilon() * blend.l2 / scale / scale).all()
        )
        found = when(
            ~(regular | held), lambda: null_space(residuals, covariance.ridge.min(0), space), space
        )
        return refine(residuals, covariance._replace(null=found.null), xp.arange(len(scale))), found

    if rows is not None:
        if need == "solution" and known(~accurate & regular & (excess * error < _SQUARED_SLACK)):
            factor = refine_along(residuals, covariance, factor, right_sides(sums, scale))
        else:
            factor, space = when(~accurate, in_full, (factor, space))
        accurate = xp.ones((), bool)
    return Whitening(scale, factor, space.null, space.keep, ~accurate, space.unresolved)


def _excess_error(
    sums: Sums, scale: Array, matrices: Matrices, factor: Matrices, need: Need, precision: float
) -> Float[Array, ""]:
    """The estimated rounding error of a score after one pass, divided by that after two.

    An error `E` of relative size `eps` in a matrix `C` moves the score of `x` by `x' C^-1 E w`.
    The numbers in this estimate are fitted to the errors that the accuracy tests measure.
    """
    if need == "preconditioner":
        return xp.zeros(())
    variances = diagonal(matrices)
    inflations = (factor**2).sum(1) * variances
    # Results in float64 have digits to spare.
    spare = precision / (epsilon() * float(np.finfo(np.float32).eps)) ** 0.5
    if need == "density":
        return inflations.mean(1).max() / 10 * spare
    whitened = right_sides(sums, scale) @ factor[0].T
    # Scores much larger than 1 saturate, and are then as good as their relative error.
    weights = ((whitened @ factor[0]) ** 2 * variances[0]).sum() / (1 + (whitened**2).sum() / 16)
    largest = xp.sqrt((matrices[0] ** 2 / variances[0] / variances[0][:, None]).sum())
    error = xp.sqrt(weights * inflations.sum()) * largest / len(scale)
    condition = xp.sqrt(largest * inflations.max())
    # A second pass leaves about `eps * (40 + condition)`. Among few features the error can be three
    # times its estimate; among many it averages out.
    return error / (40 + condition) * spare * min(3.3, 50 / len(scale) ** 0.5)
