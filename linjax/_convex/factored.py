"""The preconditioner that is a factorised Hessian, of all the rows or of a sample.

The Hessian is measured in a frame: coordinates in which the one measured before it is the
identity. So it is always well-conditioned, whatever the columns' units and correlations, and a
row that has lost its curvature, as an outlier does, leaves no trace in it.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
from jaxtyping import Array, Bool, Float

from .._backend import known, linalg, scan, xp
from .._data.design import gram
from .._data.rows import STATIC, AbstractRows
from .._numerics.guarded import positive_or_one
from .family import Point
from .hessian import Layout, measure
from .problem import Problem
from .separation import typical_sizes

# A sample may miss a direction, so this share of the Hessian before it is added.
_PADDING = 0.002
# A parameter's curvature is rarely under this share of what its feature's typical size would give.
_LOW = 0.01


class Frame(NamedTuple):
    """The coordinates `matrix @ (x, 1)`.

    Attributes:
        null: Its columns span the coordinates that no row has. None if there are none.
        curvature: The rows' mean curvature in the Hessian that is the identity here.
    """

    matrix: Float[Array, "terms terms"]
    null: Float[Array, "terms terms"] | None
    curvature: Float[Array, ""]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factored:
    """The inverse Hessian `matrix' root' root matrix`.

    Attributes:
        root: A stack of triangular matrices; or, if the outputs share a Hessian, a diagonal.
        frame: For the next measurement.
        scale: Each feature's rough size, in units of which its square can't overflow.
        curvature: Each output's mean curvature.
        size: Each feature's root mean square, with the rows weighted by their curvature.
        least: A low estimate of each parameter's curvature, which no outlier can raise.
        settled: Whether it was near enough to the one before, whose padding would otherwise show.
        centers: Of outputs that share a Hessian: where each has its curvature, less where all do.
    """

    matrix: Float[Array, "terms terms"]
    root: Float[Array, "..."]
    frame: Frame
    scale: Float[Array, " features"]
    curvature: Float[Array, " outputs"]
    size: Float[Array, " features"]
    least: Point
    settled: Bool[Array, ""]
    centers: Float[Array, "outputs features"] | None
    layout: Layout = dataclasses.field(metadata=STATIC)

    sees_correlations: ClassVar[bool] = True

    @classmethod
    def guessed(
        cls, problem: Problem, frame: Frame, scale: Array, curvature: Array, layout: Layout
    ) -> "Factored":
        """The preconditioner if all rows had the mean `curvature`, given a whitening `frame`.

        A trace can't change its form later, so there one for several outputs only has the shapes.
        """
        count, terms = len(curvature) - problem.family.extras, len(frame.matrix)
        if layout.kind == "shared" or known(True):
            ridge = xp.square(frame.matrix * xp.sqrt(problem.l2)).sum(1)
            root = _shared_root(curvature[:count] / frame.curvature, ridge)
        else:
            side = terms if layout.kind == "blocks" else count * terms
            root = xp.zeros((count * terms // side, side, side))
        least, settled = xp.zeros((len(curvature), terms)), xp.ones((), bool)
        centers = xp.zeros((count, terms - 1)) if layout.kind == "shared" and count > 1 else None
        parts = scale, curvature, scale, least, settled, centers
        return cls(frame.matrix, root, frame, *parts, layout)

    @property
    def usable(self) -> bool:
        """Whether it can serve before it has been measured."""
        return self.root.ndim == 2

    @property
    def direct(self) -> bool:
        return self.layout.direct

    @property
    def cost(self) -> float:
        return self.layout.cost

    @property
    def amplification(self) -> Float[Array, ""]:
        """How much of the gradient's rounding error, squared, reaches the decrement."""
        return ((self.frame.matrix[:, :-1] * self.size) ** 2).sum() * self.frame.curvature

    def solve(self, right: Point) -> Point:
        """The product of the inverse with `right`."""
        count = self.root.shape[0] * self.root.shape[1] // len(self.matrix)
        own = right[:count]
        if self.centers is not None:
            own = own - xp.pad(self.centers, ((0, 0), (0, 1))) * own[:, -1:]
        white = own @ self.matrix.T
        if self.root.ndim == 2:
            white = white * self.root**2
        else:
            half = self.root @ xp.asarray(white, self.root.dtype).reshape(len(self.root), -1, 1)
            white = (half.mT @ self.root).reshape(white.shape)
        own = white @ self.matrix
        if self.centers is not None:
            bias = own[:, -1] - (self.centers * own[:, :-1]).sum(1)
            own = xp.concatenate([own[:, :-1], bias[:, None]], 1)
        if count == len(right):
            return own
        return xp.concatenate([own, right[count:] / self.curvature[count:, None]])

    def measured(self, problem: Problem, expanded: AbstractRows) -> "Factored":
        """The preconditioner at the point where the rows were expanded."""
        frame, layout, epsilon = self.frame, self.layout, expanded.epsilon
        dtype = xp.float32 if epsilon > 1e-10 else xp.float64
        sums = measure(expanded, problem.family, layout, frame.matrix, self.scale)
        hessian, curvature, squares = (part * (1 / problem.total_weight) for part in sums[:3])
        curvature = xp.where(problem.present, positive_or_one(curvature), 0)
        count = len(curvature) - problem.family.extras
        present, own = problem.present[:count], curvature[:count]
        mean = own.sum() / present.sum()
        size = xp.sqrt(squares / own.sum()) * self.scale
        # What every output has beside its rows: the penalty, and at least the rounding error.
        floor = xp.where(size > 0, epsilon * size, epsilon**0.5 * self.scale) * xp.sqrt(mean)
        ridge = xp.hypot(xp.sqrt(problem.l2), xp.append(floor, 0))
        common = gram((frame.matrix * ridge).T) + (0 if frame.null is None else gram(frame.null.T))
        padding = (_PADDING if layout.share < 1 else epsilon) / frame.curvature
        identity = xp.eye(len(common))
        pooled = _pooled(hessian, len(common)) / present.sum() + common + padding * mean * identity
        update = _inverse_root(pooled, epsilon)
        settled = xp.square(update).sum(1).max() * _PADDING * mean < frame.curvature / 4
        null = None if frame.null is None else update @ frame.null
        new = Frame(update @ frame.matrix, null, mean)
        if layout.kind == "shared":
            matrix, root = new.matrix, _shared_root(own / mean, ((new.matrix * ridge) ** 2).sum(1))
        else:
            matrix, pads = frame.matrix, xp.where(present, padding * own, 1)

            def factorised(_: None, part: tuple[Array, Any]) -> tuple[None, Array]:
                block = part[0] + common + part[1] * identity
                return None, _inverse_root(xp.asarray(block, dtype), epsilon)

            if layout.kind == "blocks":
                root = scan(factorised, None, (hessian, pads))[1]
            else:
                shifts = xp.where(present, own, xp.inf).min() / mean * pooled
                hessian += _coupled(common + pads[:, None, None] * identity, present, shifts)
                root = _inverse_root(xp.asarray(hessian, dtype), epsilon)
        centers = None
        if sums.totals is not None:
            means = sums.totals / positive_or_one(sums.curvature[:count, None])
            centers = means - own @ means / own.sum()
        curvature, least = positive_or_one(curvature), self.least
        if count > 1:
            least = _LOW * curvature[:, None] * typical_sizes(sums.logarithms) ** 2
        scale = xp.where(size > 0, size, self.scale)
        return Factored(matrix, root, new, scale, curvature, size, least, settled, centers, layout)


def _inverse_root(matrices: Array, epsilon: float) -> Array:
    """The inverse Cholesky factors, with the diagonals raised by more than rounding can lower."""
    side = matrices.shape[-1]
    return linalg.inverse_cholesky(
        matrices * (1 + 4 * side * epsilon * xp.eye(side, dtype=matrices.dtype))
    )


def _pooled(hessian: Array, terms: int) -> Float[Array, "terms terms"]:
    """The sum of the outputs' own blocks."""
    if hessian.shape[-1] == terms:
        return hessian.sum(0)
    return xp.einsum("kikj->ij", hessian.reshape(-1, terms, hessian.shape[-1] // terms, terms))


def _shared_root(ratio: Float[Array, " outputs"], penalty: Float[Array, " terms"]) -> Point:
    """Each output's Hessian is `ratio` times the mean, but for the part that is the `penalty`."""
    return positive_or_one(ratio[:, None] * xp.maximum(1 - penalty, 0) + penalty) ** -0.5


def _coupled(blocks: Array, present: Array, shift: Array) -> Array:
    """The `blocks` as one matrix, with curvature `shift` where the loss sees no change."""
    count, terms = blocks.shape[:2]
    shifts = (present[:, None] & present)[:, None, :, None] * (shift / count)[:, None]
    whole = xp.eye(count)[:, None, :, None] * blocks[:, :, None] + shifts
    return whole.reshape(1, count * terms, count * terms)
