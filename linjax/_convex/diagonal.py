"""The diagonal preconditioner, which needs no matrix of features by features."""

import dataclasses
from typing import ClassVar

import jax
from jaxtyping import Array, Float

from .._backend import known, xp
from .._data.design import combine, is_sparse, squared
from .._data.rows import STATIC, AbstractRows, Block
from .._numerics.covariance import ROUNDINGS
from .._numerics.guarded import positive_or_one
from .family import AbstractFamily, Point
from .problem import Problem, transposed, weighted

# In passes. Squaring dense rows is dear, and their diagonal changes little from step to step.
_SPARSE_COST, _DENSE_COST = 2.0, 16.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Diagonal:
    """The Hessian's diagonal, for features that each output centres on its own weighted means.

    The rows are weighted by their curvature. Centring parts the bias from the weights, and is
    done on the parameters, so sparse rows stay sparse.

    Attributes:
        scale: Each feature's rough size, in units of which its square can't overflow. Sparse
            rows have 1.
        uniform: Whether all weights share one curvature. That keeps the steps in the span of the
            rows, and so gives the shortest of several optima.
        inverse: The inverse root of the diagonal, or 0 for a weight that nothing depends on.
        curvature: Each output's mean curvature, which is the diagonal entry of its bias.
        size: Each feature's root mean square, with the rows weighted by their curvature.
    """

    scale: Float[Array, " features"]
    uniform: Array
    center: Float[Array, "outputs features"]
    inverse: Float[Array, "outputs features"]
    curvature: Float[Array, " outputs"]
    size: Float[Array, " features"]
    cost: float = dataclasses.field(metadata=STATIC)

    usable: ClassVar[bool] = False
    least: ClassVar[float] = 0.0
    direct: ClassVar[bool] = False
    sees_correlations: ClassVar[bool] = False

    @classmethod
    def empty(cls, outputs: int, scale: Array, uniform: Array, sparse: bool) -> "Diagonal":
        """One that has yet to be measured."""
        zeros, cost = xp.zeros((outputs, len(scale))), _SPARSE_COST if sparse else _DENSE_COST
        return cls(scale, uniform, zeros, zeros, xp.ones(outputs), scale, cost)

    def measured(self, problem: Problem, expanded: AbstractRows) -> "Diagonal":
        """The preconditioner at the point where the rows were expanded."""
        scale = self.scale
        sums, squares = expanded.sum(_moments, problem.family, scale)
        total = positive_or_one(sums[:, -1:])
        center, squares = sums[:, :-1] / total, squares / total
        variance = squares - xp.square(center / scale)
        # Where that difference is rounding error, the column is as good as constant.
        variance += squares * (variance < ROUNDINGS**2 * expanded.epsilon * squares)
        curvature = total / problem.total_weight
        # In this order nothing overflows that the result doesn't.
        root = xp.sqrt(curvature * variance + problem.l2[:-1] / scale / scale) * scale
        if not known(~self.uniform):
            root = xp.where(self.uniform, xp.sqrt((root**2).mean(1, keepdims=True)), root)
        return dataclasses.replace(
            self,
            center=center * problem.movable[-1],
            inverse=(root > 0) / (root + (root == 0)),
            curvature=curvature[:, 0],
            size=xp.sqrt(curvature[:, 0] @ squares / curvature.sum()) * scale,
        )

    def solve(self, right: Point) -> Point:
        """The product of the inverse with `right`."""
        weight = self.center * -right[:, -1:]
        weight += right[:, :-1]
        weight *= self.inverse
        weight *= self.inverse
        bias = right[:, -1] / self.curvature - xp.einsum("kj,kj->k", self.center, weight)
        return xp.concatenate([weight, bias[:, None]], 1)

    @property
    def amplification(self) -> float:
        """How much of the gradient's rounding error, squared, reaches the decrement."""
        return len(self.scale)


def _moments(block: Block, family: AbstractFamily, scale: Array) -> tuple[Point, Array]:
    x, curvature = block.x, xp.abs(family.diagonal(block.y.derivatives.curvature))
    curvature = weighted(curvature, block.weight)
    scaled = x if is_sparse(x) or known((scale == 1).all()) else x * xp.asarray(1 / scale, x.dtype)
    return transposed(curvature, x, family.extras), combine(curvature, squared(scaled))
