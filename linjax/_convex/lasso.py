"""Newton's step under an `l1` penalty: the minimum of the quadratic model plus that penalty.

The search for it multiplies by the Hessian many times. So a small Hessian is measured as a
matrix, which serves for as long as the steps shrink quickly. A large one is applied by passes.
"""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any, ClassVar

import jax
from jaxtyping import Array, Bool, Float

from .._backend import scan, when, xp
from .._data.design import gram
from .._data.rows import ASSUMED_ROWS, STATIC, AbstractRows, Block
from .._numerics.guarded import positive_or_one
from . import orthant, separation
from .diagonal import Diagonal
from .family import AbstractFamily, Point
from .hessian import pass_cost
from .problem import Problem, weighted

if TYPE_CHECKING:
    from .newton import Limits, State

# A Hessian is a matrix if that costs at most this many passes, with this many factorisations.
_MOST_PASSES, _FACTORISATIONS = 64, 16
# A matrix is measured again at once if a step's decrement is over this share of the one before.
_SLOW = 0.1
# A slope's rounding error matters from this share of its penalty.
_SLOPE_ERROR_SHARE = 0.01
# One weight alone may change a typical score by this much in a step, if the loss saturates.
_LONGEST_MOVE = 2.0
# Far from the optimum, a model is minimised until this share of its gain is left.
_FORCING = 0.05


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Hessian:
    """What is kept of the Hessian between steps.

    Attributes:
        blocks: The rows' Hessian in the diagonal's centred and scaled features: a matrix for each
            output, or one for all if they interact. None if products are passes.
        typical: Each term's typical change from row to row, or 0 if that wasn't measured.
        cost: Of measuring the blocks, in passes.
        spent: The steps that newer blocks would have saved.
    """

    diagonal: Diagonal
    blocks: Float[Array, "blocks side side"] | None
    spent: Float[Array, ""]
    typical: Float[Array, " terms"]
    cost: float = dataclasses.field(metadata=STATIC)

    usable: ClassVar[bool] = False

    @classmethod
    def empty(cls, rows: AbstractRows, family: AbstractFamily, diagonal: Diagonal) -> "Hessian":
        """One that has yet to be measured."""
        size, outputs, terms = rows.size or ASSUMED_ROWS, len(diagonal.curvature), rows.width + 1
        apart = outputs == 1 or type(family).times is AbstractFamily.times
        count, side = (outputs, terms) if apart else (1, outputs * terms)
        # A wide one is singular, and then each factorisation may remove only one variable.
        each = side**2 * (size + (side if rows.is_wide else _FACTORISATIONS) * side)
        cost = count * each / pass_cost(size, terms, outputs)
        by_passes = rows.sparse or cost > _MOST_PASSES
        blocks = None if by_passes else xp.zeros((count, side, side))
        return cls(diagonal, blocks, xp.zeros(()) + xp.inf, xp.zeros(terms), cost)

    size = property(lambda self: self.diagonal.size)
    curvature = property(lambda self: self.diagonal.curvature)
    amplification = property(lambda self: self.diagonal.amplification)

    def solve(self, right: Point) -> Point:
        """The product of the diagonal's inverse with `right`."""
        return self.diagonal.solve(right)

    def refreshed(self, problem: Problem, expanded: AbstractRows, wanted: Array) -> "Hessian":
        """The Hessian where the rows were expanded, unless the old blocks will do."""
        stale = wanted & (self.spent >= self.cost)
        if self.blocks is not None:
            return when(stale, lambda: self._measured(problem, expanded), self)
        typical = self.typical
        if problem.family.saturation < math.inf:
            typical = when(stale, lambda: separation.typical_sizes(expanded.sum(_logs)), typical)
        diagonal = self.diagonal.measured(problem, expanded)
        return Hessian(diagonal, None, xp.zeros(()), typical, self.cost)

    def _measured(self, problem: Problem, expanded: AbstractRows) -> "Hessian":
        assert self.blocks is not None
        diagonal = self.diagonal.measured(problem, expanded)
        shares = diagonal.curvature * _fitted(problem)[:, :-1].any(1)
        center = shares @ diagonal.center / positive_or_one(shares.sum())
        diagonal = dataclasses.replace(diagonal, center=center + xp.zeros_like(diagonal.center))
        measure = functools.partial(_blocks, len(self.blocks) == len(shares))
        blocks = expanded.sum(measure, problem.family, center, diagonal.scale)
        unit = _units(problem, diagonal) * xp.append(diagonal.scale, 1)
        unit = unit.reshape(len(blocks), -1, 1)
        blocks = blocks / problem.total_weight * unit * unit.mT
        return Hessian(diagonal, blocks, xp.zeros(()), self.typical, self.cost)


def _logs(block: Block) -> Array:
    return separation.logarithms(block.x, block.weight)


def _blocks(
    apart: bool, block: Block, family: AbstractFamily, center: Array, scale: Array
) -> Float[Array, "blocks side side"]:
    """The Hessian of a block of rows, in the precision of the parameters."""
    curvature = block.y.derivatives.curvature
    z = xp.concatenate([block.x, xp.ones_like(block.weight)[:, None]], 1, dtype=center.dtype)
    z -= xp.append(center, 0)
    z *= xp.append(1 / scale, 1)
    diagonal = weighted(xp.abs(family.diagonal(curvature)), block.weight)
    if apart:
        return scan(lambda _, weight: (None, gram(z, weight)), None, diagonal)[1]

    def band(_: None, output: Array) -> tuple[None, Array]:
        column = family.times(curvature, output[:, None] + xp.zeros_like(diagonal))
        scaled = weighted(column, block.weight).T[:, :, None] * z[:, None]
        return None, z.T @ scaled.reshape(len(z), -1)

    bands = scan(band, None, xp.eye(len(diagonal), dtype=diagonal.dtype))[1]
    whole = bands.reshape(1, -1, bands.shape[-1])
    return (whole + whole.mT) / 2


def _fitted(problem: Problem) -> Bool[Array, "outputs terms"]:
    outputs, terms = len(problem.present), len(problem.movable)
    weighted = (xp.arange(outputs) < outputs - problem.family.extras)[:, None]
    return problem.present[:, None] & problem.movable & (weighted | (xp.arange(terms) == terms - 1))


def _units(problem: Problem, diagonal: Diagonal) -> Point:
    """The change of each parameter that has a curvature of 1; 0 if it is not fitted."""
    inverse = xp.concatenate([diagonal.inverse, diagonal.curvature[:, None] ** -0.5], 1)
    return positive_or_one(inverse) * _fitted(problem)


def newton_step(
    expanded: AbstractRows, problem: Problem, limits: "Limits", state: "State", wanted: Array
) -> tuple[Point, Hessian, Array]:
    """The step, the Hessian to keep, and whether the step's decrement can be trusted."""
    hessian, loss = state.preconditioner, xp.abs(state.loss)
    assert isinstance(hessian, Hessian)
    assert problem.l1 is not None
    unit, center = _units(problem, hessian.diagonal), hessian.diagonal.center
    center = xp.concatenate([center, xp.zeros_like(center[:, :1])], 1) * unit
    bias = xp.arange(unit.shape[1]) == unit.shape[1] - 1

    # The variables are the parameters of centred features, in their units.
    def parameters(variables: Point) -> Point:
        return variables * unit - xp.vecdot(center, variables)[:, None] * bias

    def slopes(gradient: Point) -> Point:
        return gradient * unit - center * gradient[:, -1:]

    point, gradient, l1 = (
        state.point / positive_or_one(unit),
        slopes(state.gradient),
        problem.l1 * unit,
    )
    # A rare feature whose rows are saturated has almost no curvature, and would leap. Add some.
    alone = xp.abs(orthant.steepest_descent(point, gradient, l1))
    damping = xp.maximum(alone * unit * hessian.typical / _LONGEST_MOVE - 1, 0)
    blocks, damped = hessian.blocks, damping.any()
    if blocks is not None:  # The damping exceeds the rounding errors of the blocks and gradients.
        side, precision = blocks.shape[1], xp.finfo(blocks.dtype).eps
        ridge = problem.l2 * unit * unit + 4 * (expanded.epsilon + side**0.5 * precision)
        blocks = blocks + ridge.reshape(len(blocks), side, 1) * xp.eye(side)

    def times(variables: Point) -> Point:
        if blocks is None:
            product = problem.free(problem.hessian_times(expanded, parameters(variables)))
            return slopes(product) + damping * variables
        return (blocks @ variables.reshape(len(blocks), -1, 1)).reshape(unit.shape)

    def solved(size: Array, longest: Array, gain: Array) -> Array:
        # The model's own error, as a share of its gain, is no less than these.
        error = xp.maximum(gain / loss + damped, (gain / state.decrement) ** 2)
        useful = gain * xp.fmin(_FORCING, error) * (not problem.family.quadratic)
        target = xp.maximum(useful, xp.minimum(limits.tol * loss, _FORCING * gain))
        return (size * longest <= target) | (size <= state.noise / 100)

    model = orthant.Quadratic(point, gradient, l1, times, blocks, expanded.epsilon)
    variables, reached = orthant.minimum(model, solved, wanted & (state.steps < limits.max_steps))
    zeroed = (point + variables == 0) & (problem.l1 > 0)
    step = problem.free(xp.where(zeroed, -state.point, parameters(variables)))
    if blocks is None:
        return step, hessian, reached

    # With old blocks, each decrement is about the same share of the one before.
    decrement = -xp.vdot(state.gradient, step) - penalty_change(problem, state.point, step)
    rate = xp.where(state.steps > 0, xp.fmin(decrement / state.decrement, 1), 1)
    trusted = (hessian.spent == 0) | (
        decrement * rate <= _FORCING * limits.tol * loss + state.noise
    )
    slow = (state.steps > 0) & (rate > _SLOW) & (decrement > state.noise)
    spent = xp.where(slow, xp.inf, hessian.spent + xp.where(state.steps > 1, 1, 1 / _MOST_PASSES))
    return step, dataclasses.replace(hessian, spent=spent), reached & trusted


def has_imprecise_slopes(problem: Problem, state: "State", epsilon: float) -> Any:
    """Whether the rounding error of some slope rivals the penalty that it is compared with."""
    if problem.l1 is None:
        return False
    hessian, l1 = state.preconditioner, problem.l1[:-1]
    error = epsilon * hessian.size * xp.sqrt(xp.abs(state.loss) * hessian.curvature.max())
    return ((l1 > 0) & (l1 * _SLOPE_ERROR_SHARE < error)).any()


def penalty_change(problem: Problem, point: Point, step: Point) -> Array:
    """The change of the `l1` penalty over `step`, without cancellation."""
    if problem.l1 is None:
        return xp.zeros((), point.dtype)
    sign = xp.sign(point + step)
    return (problem.l1 * (sign * step + (sign * point - xp.abs(point)))).sum()
