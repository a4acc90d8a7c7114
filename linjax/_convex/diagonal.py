"""The diagonal preconditioner, which needs no matrix of features by features."""

import dataclasses
from typing import ClassVar

import jax
from jaxtyping import Array, Float

from .._backend import xp
from .._data.design import Design, combine, is_sparse, squared
from .._data.rows import STATIC, AbstractRows, Block
from .._numerics.guarded import positive_or_one
from .family import AbstractFamily, Point
from .problem import Problem, transposed, weighted


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Diagonal:
    """The Hessian's diagonal, for features that each output centres on its own weighted means.

    The rows are weighted by their curvature. Centring parts the bias from the weights, and is
    done on the parameters, so sparse rows stay sparse.

    Attributes:
        scale: Each feature's rough size, in units of which its square can't overflow.
        uniform: Whether all weights share one curvature. That keeps the steps in the span of the
            rows, and so gives the shortest of several optima.
        curvature: Each output's mean curvature, which is the diagonal entry of its bias.
        size: Each feature's root mean square, with the rows weighted by their curvature.
    """

    scale: Float[Array, " features"]
    uniform: Array
    center: Float[Array, "outputs features"]
    inverse: Float[Array, "outputs features"]
    curvature: Float[Array, " outputs"]
    size: Float[Array, " features"]
    patience: int = dataclasses.field(metadata=STATIC)
    """The most products that one system may take."""

    cost: ClassVar[float] = 0.0
    exact: ClassVar[bool] = False
    sees_correlations: ClassVar[bool] = False

    @classmethod
    def empty(cls, outputs: int, scale: Array, uniform: Array, patience: int) -> "Diagonal":
        """One that has yet to be measured."""
        zeros = xp.zeros((outputs, len(scale)))
        return cls(scale, uniform, zeros, zeros, xp.ones(outputs), scale, patience)

    def measured(self, problem: Problem, expanded: AbstractRows) -> "Diagonal":
        """The preconditioner at the point where the rows were expanded."""
        scale = xp.ones_like(self.scale) if expanded.sparse else self.scale
        sums, squares = expanded.sum(_moments, problem.family, scale)
        total = positive_or_one(sums[:, -1:])
        center, squares = sums[:, :-1] / total, squares / total
        variance = xp.maximum(squares - (center / scale) ** 2, 16 * expanded.epsilon * squares)
        curvature = total / problem.total_weight
        # In this order nothing overflows that the result doesn't.
        root = xp.sqrt(curvature * variance + problem.l2[:-1] / scale / scale) * scale
        root = xp.where(self.uniform, xp.sqrt((root**2).mean(1, keepdims=True)), root)
        return dataclasses.replace(
            self,
            center=center * problem.movable[-1],
            inverse=(root > 0) / positive_or_one(root),
            curvature=curvature[:, 0],
            size=xp.sqrt(curvature[:, 0] @ squares / curvature.sum()) * scale,
        )

    def solve(self, right: Point) -> Point:
        """The product of the inverse with `right`."""
        weight = (right[:, :-1] - self.center * right[:, -1:]) * self.inverse * self.inverse
        bias = right[:, -1] / self.curvature - (self.center * weight).sum(1)
        return xp.concatenate([weight, bias[:, None]], 1)

    @property
    def amplification(self) -> Float[Array, ""]:
        """How much of the gradient's rounding error, squared, reaches the decrement."""
        return xp.asarray(float(len(self.scale)))


def _moments(block: Block, family: AbstractFamily, scale: Array) -> tuple[Point, Array]:
    curvature = weighted(xp.abs(family.diagonal(block.y.derivatives.curvature)), block.weight)
    return transposed(curvature, block.x, family.extras), combine(
        curvature, _squares(block.x, scale)
    )


def _squares(x: Design, scale: Array) -> Design:
    return squared(x if is_sparse(x) else x * xp.asarray(1 / scale, x.dtype))
