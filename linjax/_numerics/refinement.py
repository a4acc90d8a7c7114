"""The second pass: measure the rows again in whitened coordinates, where rounding does no harm."""

from typing import Any, NamedTuple

from jaxtyping import Array, Float, Int

from .._backend import epsilon, linalg, loop, when, xp
from .._data.design import combine, gram, project
from .._data.rows import AbstractRows, Block
from .cholesky import diagonal, row_inflations, safe_inverse_factor
from .classes import centred_on, class_grams, class_totals, labels, own
from .covariance import Covariance, Matrices
from .guarded import positive_or_one
from .moments import Sums

# Each pass divides the condition number by about `1 / sqrt(eps)`, so few are ever needed.
_MAX_PASSES = 4
# A factor is final when the variance inflation factors that it met are below these.
_MEAN_INFLATION, _MOST_INFLATION = 3, 50


class Residuals(NamedTuple):
    """Rows, to be read less their class means and in units of `scale`."""

    rows: AbstractRows
    sums: Sums
    scale: Float[Array, " features"]

    def sum(self, function: Any) -> Any:
        """Add `function(residuals, labels, weights)` over the blocks."""

        def of_block(block: Block, *frame: Array) -> Any:
            anchor, residual, inverse = frame
            y = labels(block, len(anchor))
            z = centred_on(residual, centred_on(anchor, block.x, y), y)
            z *= inverse.astype(z.dtype)
            return function(z, y, block.weight)

        return self.rows.densified().sum(
            of_block, self.sums.anchor, self.sums.residual, 1 / self.scale
        )


def refine(
    residuals: Residuals, covariance: Covariance, order: Int[Array, " features"]
) -> Matrices:
    """Whiten each covariance, measure it again on the whitened rows, and repeat until near `I`.

    The factors are lower-triangular when the features are taken in the given `order`.
    """
    precision = residuals.rows.epsilon

    def whiten_rest(state: tuple) -> tuple:
        factor, left, passes, _ = state
        correction = safe_inverse_factor(left, precision)
        factor = correction @ factor
        inflations = row_inflations(correction, diagonal(left)) * (precision / epsilon())
        rough = (inflations.mean(1).max() > _MEAN_INFLATION) | (inflations.max() > _MOST_INFLATION)
        more = rough & (passes < _MAX_PASSES)
        return (
            factor,
            when(more, lambda: _whitened(residuals, covariance, factor), left),
            passes + 1,
            more,
        )

    matrices = covariance.matrices()[:, order][:, :, order]
    permutation = xp.broadcast_to(xp.eye(len(order), dtype=matrices.dtype)[order], matrices.shape)
    return loop(lambda state: state[3], whiten_rest, (permutation, matrices, 0, True))[0]


def _whitened(residuals: Residuals, covariance: Covariance, factor: Matrices) -> Matrices:
    """`U C U'` for each covariance, with the scatters in it measured on the whitened rows."""
    mix = covariance.mix
    if len(factor) == 1:

        def moments(z: Array, y: Array, weight: Array) -> tuple[Array, Array]:
            white = project(factor[0], z).T
            return gram(white, weight * own(mix[0], y)), class_totals(
                white, y, weight, mix.shape[1]
            )

        # The errors of the means would pass for spread in a direction that has none.
        scatter, totals = residuals.sum(moments)
        scatter = scatter - gram(totals, mix[0] / positive_or_one(residuals.sums.counts))
    else:
        # The part that all the classes share is measured once, in coordinates that suit them all.
        common = safe_inverse_factor(covariance.matrices().mean(0), residuals.rows.epsilon)
        each, pooled = residuals.sum(
            lambda z, y, w: (class_grams(z, y, w, len(mix), factor), gram(project(common, z).T, w))
        )
        stacked = factor.reshape(-1, len(common)).T
        change = linalg.solve_triangular(common.T, stacked, lower=False).T.reshape(factor.shape)
        shared = diagonal(xp.roll(mix, 1, 1))[:, None, None]
        scatter = (diagonal(mix)[:, None, None] - shared) * each
        scatter += shared * (change @ pooled @ change.mT)
    # A projector is its own root. Taken whole, its rounding errors would swamp small variances.
    roots = xp.concatenate([covariance.means, covariance.null]) @ factor.mT
    return scatter + roots.mT @ roots + factor @ covariance.ridge @ factor.mT


def refine_along(
    residuals: Residuals, covariance: Covariance, factor: Matrices, right: Float[Array, "count d"]
) -> Matrices:
    """Correct one covariance's factor along the `right` sides only, in a pass of thin products.

    The errors that are left reach the solutions for those sides only when squared.
    """
    basis = linalg.qr(factor[0] @ right.T)[0].T
    probes, mix = basis @ factor[0], covariance.mix[0]
    product = residuals.sum(lambda z, y, w: combine(project(probes, z) * (w * own(mix, y)), z))
    product += (probes @ covariance.means.T) @ covariance.means
    error = (product + probes @ (covariance.ridge[0] + covariance.null)) @ factor[0].T - basis
    # The least symmetric change to the identity that has this product with the basis.
    error -= (error @ basis.T) @ basis / 2
    change = xp.concatenate([basis, error]).T @ xp.concatenate([error, basis])
    return linalg.inverse_cholesky(xp.eye(len(change)) + change) @ factor
