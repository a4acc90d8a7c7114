"""The rank decision: which directions have no spread beyond rounding, and how to leave them out.

The columns are taken from the largest unit to the smallest, and each is regressed on those before
it. If what is left is rounding noise, the column depends on them. In that order the rounding errors
of a dependency fall only on columns in larger units, where they don't change the shortest solution.
"""

from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float

from .._backend import epsilon, known, linalg, scan, stop_gradient, when, xp
from .._data.design import project
from .._data.rows import AbstractRows, Block
from .cholesky import diagonal, diagonal_matrix, row_inflations, safe_inverse_factor
from .covariance import ROUNDINGS, Blend, Matrix, blended
from .guarded import positive_or_one, root
from .moments import Sums
from .refinement import Residuals, refine
from .regrouping import as_one_class

# In machine epsilons: the share of a direction's variance up to which noise is harmless.
_HARMLESS_SHARE = 1000
# Rounding a value to a float leaves an error whose standard deviation is under this many epsilons.
_ONE_ROUNDING = 0.5
# Noise reaches this F statistic against the labels with a probability of about 1e-12.
_SIGNIFICANT = 50
# From this share of a direction's variance, the rounding of its weights shows in the scores.
_VISIBLE_SHARE = 0.05
# A part of a combination of columns that is under this share of the whole is negligible.
_NEGLIGIBLE = 0.01
# How many rows show whether a dependency holds for ordinary rows, and not only for extreme ones.
_SAMPLE_ROWS = 256


class NullSpace(NamedTuple):
    """The directions without spread, in standardised units.

    Attributes:
        null: The orthogonal projector on them.
        keep: Removes the part of a row that the minimum-norm solution ignores.
        unresolved: The columns in a difference that matters, but that rounding hides.
    """

    null: Matrix
    keep: Matrix
    unresolved: Bool[Array, " features"]


def right_sides(sums: Sums, scale: Array) -> Float[Array, "count features"]:
    """The covariances of the features with standardised targets, or with class indicators."""
    if sums.targets is None:
        return sums.centred()[1] * root(sums.priors)[:, None] / scale
    spread = positive_or_one(xp.sqrt(sums.targets.squares * sums.total_weight))
    return sums.targets.products / spread[:, None] / scale


def _is_significant(covariances: Array, variances: Array, size: Any) -> Bool[Array, " columns"]:
    return size * (covariances**2).mean(0) > _SIGNIFICANT * variances


def unresolved_constants(sums: Sums, scale: Array, constant: Array) -> Bool[Array, " features"]:
    """The columns that count as `constant`, though they vary by whole units or with the labels."""
    if known(~constant.any()):
        return constant
    sums = stop_gradient(sums)
    center, means = sums.centred()
    variances = (sums.spread() / scale) ** 2 + sums.priors @ (means / scale) ** 2
    predictive = _is_significant(right_sides(sums, scale), variances, sums.total_weight)
    predictive &= variances > (_ONE_ROUNDING * epsilon() * center / scale) ** 2
    return constant & (predictive | (xp.sqrt(variances) * scale >= 1))


def rounding_noise(residuals: Residuals, variances: Array) -> tuple[Array, Array, Array]:
    """Three variances of rounding error, for each feature.

    They are: all the noise in its values and in sums over the columns; the part of that which is
    not due to its mean; and the error of rounding its mean once to `float_dtype`.
    """
    rows, sums, scale = residuals
    center = sums.centred()[0] / scale
    own = (ROUNDINGS**2 + len(scale)) * epsilon() ** 2 * variances
    offset = (ROUNDINGS * (epsilon() if rows is None else rows.epsilon) * center) ** 2
    return own + offset, own, (_ONE_ROUNDING * epsilon() * center) ** 2


def null_space(residuals: Residuals, ridge: Matrix, constants: NullSpace) -> NullSpace:
    """Add to the null space of the `constants` that of the total covariance.

    A direction in which the ridge is far larger than the noise is harmless, and stays.
    """
    rows, sums, scale = residuals
    varying = 1 - diagonal(constants.null)
    # The rows are measured as one class: the errors of the class means would pass for spread.
    merged = as_one_class(sums)
    total = blended(merged, Blend(0.0), scale, constants.null)
    variances = diagonal(total.scatter[0] + ridge)
    noise, own, one_rounding = (part * varying for part in rounding_noise(residuals, variances))
    noisy = total._replace(ridge=(ridge + diagonal_matrix(noise))[None])
    directions = refine(residuals._replace(sums=merged), noisy, xp.argsort(-scale, stable=True))[0]

    # Each direction has variance 1, of which the noise, the ridge and the rows have a share.
    noise_share = row_inflations(directions, noise)
    ridge_share = ((directions @ (ridge + constants.null)) * directions).sum(1)
    spread = 1 - noise_share - ridge_share
    size = sums.total_weight if rows.size is None else rows.size
    predictive = _is_significant(right_sides(sums, scale) @ directions.T, spread, size)
    rounded = row_inflations(directions, one_rounding)
    # Wider floats may hold values that were once rounded to `float_dtype`.
    is_null = noise_share > spread + _HARMLESS_SHARE * epsilon()
    is_null = is_null | ((1 - noise_share < rounded) & ~predictive)
    hidden = (
        is_null & predictive & (spread > rounded + ROUNDINGS**2 * row_inflations(directions, own))
    )
    visible = noise_share > _VISIBLE_SHARE

    def found() -> NullSpace:
        parts = xp.abs(directions * varying)
        involved = parts > _NEGLIGIBLE * parts.max(1, keepdims=True)
        extreme = visible & _only_in_extremes(rows, directions / scale, involved)
        null, keep = _projectors(xp.where(is_null[:, None], directions * varying, 0), scale)
        unresolved = (involved & (hidden | extreme)[:, None]).any(0)
        return NullSpace(
            constants.null + null, constants.keep @ keep, constants.unresolved | unresolved
        )

    return when((is_null | visible).any(), found, constants)


def _only_in_extremes(
    rows: AbstractRows, weights: Matrix, involved: Array
) -> Bool[Array, " count"]:
    """Which combinations of columns don't cancel in ordinary rows, as with shared sentinels."""

    def votes(block: Block) -> Array:
        x, before = block.x, xp.roll(block.x, 1, 0)
        live = (block.weight > 0) & xp.roll(block.weight > 0, 1)
        left = xp.minimum(*(xp.abs(project(w, x - before)) for w in (weights, weights * involved)))
        rounding = ROUNDINGS * epsilon() * (xp.abs(x) + xp.abs(before))
        fails = left > project(xp.abs(weights), _NEGLIGIBLE * xp.abs(x - before) + rounding)
        return ((4.0 * fails - 1) * live).sum(1)  # Positive if over a quarter of the pairs fail.

    return rows.densified().sample(_SAMPLE_ROWS).sum(votes) > 0


def _projectors(vectors: Matrix, scale: Array) -> tuple[Matrix, Matrix]:
    """`null` and `keep`, from rows that are either null vectors or zero."""
    present = vectors.any(1)
    order = xp.argsort(~present, stable=True)
    basis = linalg.qr(vectors[order].T)[0] * present[order]

    def orthonormal(rows: Matrix) -> Matrix:
        """Unlike a reflection, a combination of rows keeps the digits of small entries."""
        rows = rows / positive_or_one(xp.abs(rows).max(1, keepdims=True))
        return (
            safe_inverse_factor(rows @ rows.T + diagonal_matrix(1.0 * ~present), epsilon()) @ rows
        )

    # The shortest weights are orthogonal to the null vectors in the original units.
    original = scan(lambda rows, _: (orthonormal(rows), None), vectors / scale, xp.arange(2))[0]
    return basis @ basis.T, xp.eye(len(scale)) - (original / scale).T @ (original * scale)
