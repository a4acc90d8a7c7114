"""Tell a minimum from a loss that has none, because some outcomes can be predicted perfectly.

Near a minimum, Newton's step moves every score by little. A row that is predicted ever better
gains next to nothing, yet moves by about 1 at each step. So does an outlier, until the other rows
outweigh it. Such rows are called escaping. The loss has no minimum if the step can be followed for
ever without raising any row's loss.
"""

import math

from jaxtyping import Array, Bool, Float

from .._backend import known, xp
from .._data.design import Design, combine, entrywise, is_sparse
from .._data.rows import AbstractRows, Block
from .._numerics.guarded import positive_or_one
from .family import AbstractFamily, Derivatives, Point, Scores
from .problem import Problem, predictor

# Over a move this long, the curvature changes by about as large a share.
_SHORT_MOVE = 0.01
# An escaping row moves by at least this, and loses at least this share of its slope.
_LONG_MOVE, _LOST_SLOPE = 0.05, 0.25
# Next to a move of about 1, less than this is taken for the error of the step.
_NO_MOVE = 2e-4
# A term that moves its typical score by this much is far from settled.
_STRIDE = 0.5
# After a move this long, a row's slope has the sign that it keeps for ever.
_FOREVER = 60.0


def moves(
    problem: Problem, expanded: AbstractRows, step: Point, rounding: Array
) -> tuple[Bool[Array, ""], Bool[Array, ""]]:
    """Whether `step` moves any row too far for the quadratic model, and whether any is escaping.

    `rounding` is the error of a score. A row with no curvature doesn't count.
    """
    far, escaping = expanded.sum(_count_moves, problem.family, step, 10 * rounding)
    return far > 0, escaping > 0


def _count_moves(block: Block, family: AbstractFamily, step: Point, error: Array) -> Array:
    change, error = predictor(step, block.x, family.extras), xp.asarray(error, block.x.dtype)
    kinked = family.saturation == math.inf or family.may_be_flat
    if not kinked and known(2 * xp.abs(change).max() <= _SHORT_MOVE):
        return xp.zeros(2)
    move, curvature = _moves(block, family, change)
    far = (move > _SHORT_MOVE + error).any()
    if kinked:  # At a kink, no move is short.
        beyond = _derivatives(block, family, 2 * change).curvature
        far |= ((xp.abs(family.diagonal(beyond)) < curvature / 2) & (block.weight > 0)).any()
    if known(~far):
        return xp.zeros(2)
    escaping = _escapes(block, family, change) & (move > _LONG_MOVE + error)
    return xp.stack([far, escaping.any()]).astype(move.dtype)


def _moves(block: Block, family: AbstractFamily, change: Scores) -> tuple[Scores, Scores]:
    """How far each score moves as the loss sees it, and its curvature."""
    hessians = block.y.derivatives.curvature
    bend, curvature = family.times(hessians, change), xp.abs(family.diagonal(hessians))
    counts = (curvature > xp.finfo(change.dtype).tiny) & (block.weight > 0)
    if known(counts.all()):
        return xp.abs(bend) / curvature, curvature
    return xp.abs(bend) * counts / (curvature + ~counts), curvature


def _escapes(block: Block, family: AbstractFamily, change: Scores) -> Bool[Array, "outputs rows"]:
    _, slope, hessians = block.y.derivatives
    return -xp.sign(slope) * family.times(hessians, change) > _LOST_SLOPE * xp.abs(slope)


def _derivatives(block: Block, family: AbstractFamily, change: Scores) -> Derivatives:
    return family.derivatives(block.y.scores + change, block._replace(y=block.y.labels))


def separating_terms(
    problem: Problem,
    expanded: AbstractRows,
    step: Point,
    flat: Bool[Array, ""],
    perfect: Bool[Array, ""],
) -> Bool[Array, " terms"]:
    """The terms along which `step` shows that the loss falls for ever; or none.

    No row's loss may rise, by a tolerance that follows how far the step moves a typical row (for an
    outlier's step, very little). If rows escape at several speeds, the step may raise the loss of
    some that are far ahead. So once the loss is `flat` to rounding error, it is enough that a
    weight still takes long steps, or that the fit is `perfect`.
    """
    typical = typical_sizes(expanded.sum(lambda block: logarithms(block.x, block.weight)))
    strides = xp.abs(step).max(0) * typical * ~problem.penalised
    error = _NO_MOVE * xp.minimum(strides[:-1].sum(), 1)
    direction = xp.where(xp.append(strides[:-1] > error / 10, True), step, 0)
    rising, balance = expanded.sum(_count_rising, problem.family, direction, error)
    endless = ((rising == 0) | flat & (strides[:-1].max() > _STRIDE * ~perfect)) & (balance > 0)
    return endless & (strides > _SHORT_MOVE * xp.minimum(strides.max(), 1))


def logarithms(x: Design, weight: Float[Array, " rows"]) -> Float[Array, "2 features"]:
    """Of each column's changes from row to row, the sum of their logarithms, and their number.

    A sparse column's entries stand for its changes.
    """
    live = weight > 0
    if not is_sparse(x):
        x, live = x[1:] - x[:-1], live[1:] & live[:-1]
    sizes = entrywise(xp.abs, x)
    parts = entrywise(lambda size: xp.log(size + (size == 0)), sizes), entrywise(xp.sign, sizes)
    return xp.concatenate([combine(live[None], part) for part in parts])


def typical_sizes(sums: Float[Array, "2 features"]) -> Float[Array, " terms"]:
    """From `logarithms`, each term's typical change: a geometric mean, robust to outliers."""
    return xp.append(xp.exp(sums[0] / positive_or_one(sums[1])), 1)


def _count_rising(
    block: Block, family: AbstractFamily, direction: Point, error: Array
) -> tuple[Array, Array]:
    """Whether any row's loss rises in the end; and the escaping rows' gain less the others'."""
    change = predictor(direction, block.x, family.extras)
    length = xp.abs(change).max(0)
    slope = _derivatives(block, family, change / positive_or_one(length) * _FOREVER).slope
    rise = (slope / positive_or_one(xp.abs(slope).max(0)) * change).sum(0)
    rising = (block.weight > 0) & (length > error) & ~(rise <= error)  # So is a slope's overflow.
    move, curvature = _moves(block, family, change)
    escaping = _escapes(block, family, change) & (move > _LONG_MOVE)
    gain = curvature * block.weight * move**2
    return rising.any().astype(gain.dtype), xp.where(escaping, gain, -gain).sum()
