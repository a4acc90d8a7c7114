"""The Hessian of many outputs, approximated by the Kronecker product of two small matrices.

With `C` a row's Hessian in its scores and `z` its terms, the sum of `C (x) z z'` is taken to be
`G (x) A / trace(G)`, where `G` is the sum of `C` and `A` the sum of `trace(C) z z'`. That is exact
if the rows' `C` are multiples of one matrix. The penalty is added exactly.
"""

from typing import NamedTuple

from jaxtyping import Array, Float

from .._backend import scan, xp
from .._convex.family import AbstractFamily, Derivatives
from .._convex.problem import weighted
from .._data.design import gram
from .._data.rows import AbstractRows
from .._models.user_loss import UserLoss
from .._numerics.cholesky import diagonal, diagonal_matrix, inverse_factor
from .._numerics.eigen import eigh
from .frame import Frame
from .information import Terms, Totals, contrasts, in_blocks_for, measured
from .objective import Objective


class Kronecker(NamedTuple):
    """A covariance of the coefficients `outputs @ E @ terms`, where `E` has independent entries."""

    outputs: Float[Array, "outputs outputs"]
    terms: Float[Array, "terms terms"]
    variances: Float[Array, "outputs terms"]
    log_det: Float[Array, ""]
    """Of the Hessian, as in `Inverse`."""


def kronecker(
    rows: AbstractRows, objective: Objective, frame: Frame
) -> tuple[Frame, Totals, Kronecker]:
    """The inverse of the approximate Hessian, with the frame that it is in."""
    outputs, terms = objective.point.shape
    frame, totals = measured(in_blocks_for(rows, outputs), objective, frame, _factors, outputs)

    # `G`, with a mean eigenvalue of 1, and with -1 in the directions that the rows can't tell.
    projector, mean = contrasts(objective.family, totals), totals.curvatures.mean()
    matrix = projector @ totals.hessian @ projector / mean
    sizes, by_output = eigh(matrix + projector - xp.eye(outputs))
    live = sizes > -1 / 2

    # In axes that whiten the sum of `A` and the penalty, each of the two is diagonal.
    penalty = totals.weight * frame.penalty(objective.l2)
    factor = inverse_factor(totals.moments / outputs + penalty + mean * gram(frame.null.T))
    shares, by_term = eigh(factor @ penalty @ factor.T)

    sizes = xp.where(live, xp.maximum(sizes, xp.finfo(sizes.dtype).eps), 1)
    shares = xp.where(shares < 0, 0, shares)
    precisions = sizes[:, None] * (1 - shares) + shares
    log_det = xp.log(precisions).sum() - (terms - frame.rank) * (live @ xp.log(sizes * mean))
    log_det -= 2 * live.sum() * (xp.log(diagonal(factor)).sum() + frame.log_det)
    form = Kronecker(by_output, by_term.T @ factor, live[:, None] / precisions, log_det)
    return frame, totals, form


def _factors(
    family: AbstractFamily, found: Derivatives, weight: Array, z: Terms
) -> tuple[Array, Array, Array]:
    """The `Measure` of a block's `A` and `G`."""
    if isinstance(family, UserLoss):  # Only its products are exact.
        units = xp.eye(len(found.slope), dtype=z.dtype)

        def column(_: None, unit: Array) -> tuple[None, tuple[Array, Array]]:
            change = xp.broadcast_to(unit[:, None], found.slope.shape)
            product = weighted(family.times(found.curvature, change), weight)
            return None, (unit @ product, product.sum(1))

        diagonals, by_output = scan(column, None, units)[1]
    else:
        diagonals = weighted(family.diagonal(found.curvature), weight)
        by_output = diagonal_matrix(diagonals.sum(1))
        if family.shift_invariant:
            coupled = gram(family.coupling(found.curvature).T, weight)
            by_output = xp.where(xp.eye(len(coupled), dtype=bool), by_output, -coupled)
    return diagonals, gram(z.T, xp.maximum(diagonals.sum(0), 0)), by_output
