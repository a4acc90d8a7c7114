"""Tell a minimum from a loss that has none, because some outcomes can be predicted perfectly.

Near a minimum, Newton's step moves every score by little. A row that is predicted ever better
gains next to nothing, yet moves by about 1 at each step. So does an outlier, until the other rows
outweigh it. The loss has no minimum if the step can be followed for ever and harms no row.
"""

from jaxtyping import Array, Bool, Float

from .._backend import known, xp
from .._data.design import Design, combine, entrywise
from .._data.rows import AbstractRows, Block
from .._numerics.guarded import positive_or_one
from .family import AbstractFamily, Point, Scores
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
    change = predictor(step, block.x, family.extras)
    if known(2 * xp.abs(change).max() <= _SHORT_MOVE):
        return xp.zeros(2, change.dtype)
    move, escaping, _ = _moves(block, family, change)
    counts = xp.stack([move > _SHORT_MOVE + error, escaping & (move > _LONG_MOVE + error)])
    return counts.any((1, 2)).astype(move.dtype)


def _moves(block: Block, family: AbstractFamily, change: Scores) -> tuple[Scores, Array, Scores]:
    """How far each score moves as the loss sees it, whether it escapes, and its curvature."""
    _, slope, hessians = block.y.derivatives
    bend, curvature = family.times(hessians, change), xp.abs(family.diagonal(hessians))
    counts = (curvature > xp.finfo(slope.dtype).tiny) & (block.weight > 0)
    move = xp.abs(bend) * counts / (curvature + ~counts)
    return move, -xp.sign(slope) * bend > _LOST_SLOPE * xp.abs(slope), curvature


def separating_terms(
    problem: Problem, expanded: AbstractRows, step: Point, flat: Bool[Array, ""]
) -> Bool[Array, " terms"]:
    """The terms along which `step` shows that the loss falls for ever; or none.

    Among rows that escape at several speeds, a step may harm some that are far ahead. Once the loss
    is `flat` to rounding error, it is enough that some term still takes whole strides.
    """
    typical = typical_sizes(expanded.sum(lambda block: logarithms(block.x, block.weight)))
    strides = xp.abs(step) * typical * ~problem.penalised
    direction = xp.where(strides > _NO_MOVE, step, 0)
    harmed, balance = expanded.sum(_count_harm, problem.family, direction)
    endless = ((harmed == 0) | flat & (strides.max() > _STRIDE)) & (balance > 0)
    return endless & (strides > _SHORT_MOVE * strides.max()).any(0)


def logarithms(x: Design, weight: Float[Array, " rows"]) -> Float[Array, "2 features"]:
    """Of each column's entries that aren't 0, the sum of their logarithms, and their number."""
    sizes, live = entrywise(xp.abs, x), (weight > 0)[None]
    parts = entrywise(lambda size: xp.log(size + (size == 0)), sizes), entrywise(xp.sign, sizes)
    return xp.concatenate([combine(live, part) for part in parts])


def typical_sizes(sums: Float[Array, "2 features"]) -> Float[Array, " terms"]:
    """From `logarithms`, each term's geometric mean, which an outlier hardly moves."""
    return xp.append(xp.exp(sums[0] / positive_or_one(sums[1])), 1)


def _count_harm(block: Block, family: AbstractFamily, direction: Point) -> tuple[Array, Array]:
    """Whether any row's loss rises in the end; and the escaping rows' gain less the others'."""
    change = predictor(direction, block.x, family.extras)
    # An outlier's direction moves the other rows by little, but with nothing cancelled.
    terms = predictor(xp.abs(direction), entrywise(xp.abs, block.x), family.extras).max(0)
    length = xp.abs(change).max(0)
    distant = block.y.scores + change / positive_or_one(length) * _FOREVER
    slope = family.derivatives(distant, block._replace(y=block.y.labels)).slope
    rise = (slope / positive_or_one(xp.abs(slope).max(0)) * change).sum(0)
    error, live = _NO_MOVE * xp.minimum(terms, 1), block.weight > 0
    harmed = live & (length > error) & ~(rise <= error)  # A slope that overflows is harm.
    move, escaping, curvature = _moves(block, family, change)
    gain = curvature * block.weight * move**2
    return harmed.any().astype(gain.dtype), xp.where(
        escaping & (move > _LONG_MOVE), gain, -gain
    ).sum()
