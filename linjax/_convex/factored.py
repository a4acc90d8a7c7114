"""The preconditioner that is a factorised Hessian, of all the rows or of a sample.

The Hessian is measured in a frame: coordinates in which the one measured before it is the
identity. So it is always well-conditioned, whatever the columns' units and correlations, and a
row that has lost its curvature, as an outlier does, leaves no trace in it.
"""

import dataclasses
import functools
from typing import ClassVar, Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from .._backend import known, linalg, xp
from .._data.design import gram
from .._data.rows import STATIC, AbstractRows, Block
from .._numerics.guarded import positive_or_one
from .family import AbstractFamily, Point
from .problem import Problem, predictor, weighted
from .separation import logarithms, typical_sizes

# The most parameters in one Hessian, and the most entries in the Hessians of all the outputs.
_MOST_COUPLED, _MOST_ENTRIES = 512, 2**24
# The rows in a sample, for each parameter. Its eigenvalues are then within a factor of 3, or
# within 15%, of the Hessian's.
_FEWEST_DRAWS, _MOST_DRAWS = 5, 200
# A sample may miss a direction, so this share of the Hessian before it is added.
_PADDING = 0.01
# An exact Hessian that costs at most this many passes is measured at every step.
_CHEAP = 3
# A column's typical size is the geometric mean over so many rows of each block. Nearly all of
# the curvature that this size would give may be lost.
_TYPICAL_ROWS, _LOW = 64, 0.01
# The random projections that estimate a row's leverage.
_PROJECTIONS = 4
# Products of fewer outputs than this wait for memory, and fewer multiplications for the caller.
_MEMORY_BOUND, _OVERHEAD = 8, 5e6


def pass_cost(size: int, terms: int, outputs: int) -> float:
    """The multiplications that one pass over dense rows is worth."""
    return 2 * size * terms * max(outputs, _MEMORY_BOUND) + _OVERHEAD


@dataclasses.dataclass(frozen=True)
class Layout:
    """How much of the Hessian is measured.

    Attributes:
        kind: One matrix for all parameters, one for each output, or one that the outputs share.
        share: Of the rows that are drawn.
        cost: Of measuring and factorising it, in passes; or 0 if it is worth that at every step.
        direct: Whether it is the Hessian itself, so that it needs no iteration. One that couples
            the outputs does: an outlier can hold two classes together, which no frame undoes.
    """

    kind: Literal["coupled", "blocks", "shared"]
    share: float
    cost: float
    direct: bool

    @classmethod
    def of(cls, family: AbstractFamily, size: int, terms: int, outputs: int) -> "Layout":
        """The fullest Hessian that fits, from as many rows as keep it cheap."""
        outputs -= family.extras
        if outputs == 1 or family.quadratic or outputs * terms**2 > _MOST_ENTRIES:
            kind, count, side = "shared", 1, terms
        elif family.shift_invariant and outputs * terms <= _MOST_COUPLED:
            kind, count, side = "coupled", 1, outputs * terms
        else:
            kind, count, side = "blocks", outputs, terms
        one_pass, each_row = pass_cost(size, terms, outputs), count * (terms**2 + side**2 / 2)
        affordable = (_CHEAP - 1) * one_pass / each_row
        drawn = min(max(affordable, _FEWEST_DRAWS * side), _MOST_DRAWS * side)
        drawn = size if size <= max(affordable, drawn) else drawn
        cost = 1 + (drawn < size) + (drawn * each_row + count * side**3) / one_pass
        whole = drawn == size and outputs == 1 and not (family.extras or family.quadratic)
        if drawn == size and cost <= _CHEAP:
            return cls(kind, 1, 0, whole)
        return cls(kind, drawn / size, cost, direct=False)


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
    """

    matrix: Float[Array, "terms terms"]
    root: Float[Array, "..."]
    frame: Frame
    scale: Float[Array, " features"]
    curvature: Float[Array, " outputs"]
    size: Float[Array, " features"]
    least: Point
    layout: Layout = dataclasses.field(metadata=STATIC)

    sees_correlations: ClassVar[bool] = True

    @classmethod
    def guessed(
        cls, problem: Problem, frame: Frame, scale: Array, curvature: Array, layout: Layout
    ) -> "Factored":
        """The preconditioner if every row had the mean `curvature`, for a `frame` that whitens them.

        It is `usable` where a ridge can vouch for the result. Otherwise it only has the shapes.
        """
        count, terms = len(curvature) - problem.family.extras, len(frame.matrix)
        if layout.kind == "shared" or known((problem.l2[:-1] > 0).all()):
            ridge = xp.square(frame.matrix * xp.sqrt(problem.l2)).sum(1)
            root = _shared_root(curvature[:count] / frame.curvature, ridge)
        else:
            side = terms if layout.kind == "blocks" else count * terms
            root = xp.zeros((count * terms // side, side, side))
        return cls(
            frame.matrix,
            root,
            frame,
            scale,
            curvature,
            scale,
            xp.zeros((len(curvature), terms)),
            layout,
        )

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
        white = right[:count] @ self.matrix.T
        if self.root.ndim == 2:
            white = white * self.root**2
        else:
            half = self.root @ xp.asarray(white, self.root.dtype).reshape(len(self.root), -1, 1)
            white = (half.mT @ self.root).reshape(white.shape)
        if count == len(right):
            return white @ self.matrix
        return xp.concatenate([white @ self.matrix, right[count:] / self.curvature[count:, None]])

    def measured(self, problem: Problem, expanded: AbstractRows) -> "Factored":
        """The preconditioner at the point where the rows were expanded."""
        frame, layout, epsilon = self.frame, self.layout, expanded.epsilon
        dtype = xp.float32 if epsilon > 1e-10 else xp.float64
        sketch = _projections(len(frame.matrix)) @ frame.matrix
        measure = functools.partial(_measure, layout)
        sums = expanded.sum(measure, problem.family, frame.matrix, sketch, self.scale)
        hessian, curvature, squares = (part / problem.total_weight for part in sums[:3])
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
        null = None if frame.null is None else update @ frame.null
        new = Frame(update @ frame.matrix, null, mean)
        if layout.kind == "shared":
            matrix, root = new.matrix, _shared_root(own / mean, ((new.matrix * ridge) ** 2).sum(1))
        else:
            blocks = common + xp.where(present, padding * own, 1)[:, None, None] * identity
            if layout.kind == "coupled":
                blocks = _coupled(
                    blocks, xp.where(present, own, xp.inf).min() / mean, present, pooled
                )
            matrix, root = frame.matrix, _inverse_root(xp.asarray(hessian + blocks, dtype), epsilon)
        curvature, least = positive_or_one(curvature), self.least
        if count > 1:
            least = _LOW * curvature[:, None] * typical_sizes(sums[3]) ** 2
        return Factored(matrix, root, new, self.scale, curvature, size, least, layout)


@functools.cache
def _projections(terms: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((_PROJECTIONS, terms), np.float32)


def _inverse_root(matrices: Array, epsilon: float) -> Array:
    """The inverse Cholesky factors, with the diagonals raised by more than rounding can lower."""
    side = matrices.shape[-1]
    return linalg.inverse_cholesky(matrices * (1 + 4 * side * epsilon * xp.eye(side)))


def _pooled(hessian: Array, terms: int) -> Float[Array, "terms terms"]:
    """The sum of the outputs' own blocks."""
    if hessian.shape[-1] == terms:
        return hessian.sum(0)
    return xp.einsum("kikj->ij", hessian.reshape(-1, terms, hessian.shape[-1] // terms, terms))


def _shared_root(ratio: Float[Array, " outputs"], penalty: Float[Array, " terms"]) -> Point:
    """Each output's Hessian is `ratio` times the mean, but for the part that is the `penalty`."""
    return positive_or_one(ratio[:, None] * xp.maximum(1 - penalty, 0) + penalty) ** -0.5


def _coupled(blocks: Array, least: Array, present: Array, pooled: Array) -> Array:
    """The `blocks` as one matrix, with curvature added along the shifts that the loss can't see."""
    count, terms = blocks.shape[:2]
    shifts = (present[:, None] & present)[:, None, :, None] * (least / count * pooled)[:, None]
    whole = xp.eye(count)[:, None, :, None] * blocks[:, :, None] + shifts
    return whole.reshape(1, count * terms, count * terms)


def _measure(
    layout: Layout, block: Block, family: AbstractFamily, matrix: Array, sketch: Array, scale: Array
) -> tuple:
    """A block's Hessian in the frame, its curvature, that times each square, and `logarithms`."""
    x, hessians = block.x, block.y.derivatives.curvature
    every = weighted(xp.abs(family.diagonal(hessians)), block.weight)
    each = every[: len(every) - family.extras]
    curvature = each if layout.kind == "blocks" or len(each) == 1 else each.sum(0, keepdims=True)
    index, drawn, mass = slice(None), x[None], curvature
    if layout.share < 1:
        leverage = xp.square(predictor(sketch, x)).sum(0)
        index, mass = _draw(curvature, leverage, layout.share)
        drawn, index = xp.take(x, index, 0, mode="clip"), index[0]
    squares = mass[:, None] @ xp.square(drawn * xp.asarray(1 / scale, x.dtype))
    first = x[:_TYPICAL_ROWS], block.weight[:_TYPICAL_ROWS]
    others = every.sum(1), squares.sum((0, 1)), logarithms(*first) if len(each) > 1 else None
    matrix = xp.asarray(matrix, x.dtype)
    z = drawn @ matrix[:, :-1].T + matrix[:, -1]
    if layout.kind != "coupled":
        z = z * xp.sqrt(mass)[..., None]
        return z.mT @ z, *others
    z, count, terms = z[0], len(each), len(matrix)

    def outer(factors: Array) -> Array:
        return (factors[:, None] * z.T).reshape(count * terms, -1)

    # The outputs' own blocks are measured apart: as p - p^2 they would cancel where p is near 1.
    total = positive_or_one(curvature[0, index])
    root = xp.sqrt(block.weight[index] * mass[0]) / xp.sqrt(total)
    across = gram(outer(family.coupling(hessians)[:, index] * root).T)
    within = (outer(each[:, index] / total * mass[0]) @ z).reshape(count, terms, 1, terms)
    same = xp.eye(count, dtype=bool)[:, None, :, None]
    whole = xp.where(same, within, -across.reshape(count, terms, count, terms))
    return whole.reshape(1, *across.shape), *others


def _draw(
    curvature: Float[Array, "samples rows"], leverage: Float[Array, " rows"], share: float
) -> tuple[Array, Array]:
    """Systematic samples in proportion to `curvature * leverage`, and each draw's curvature."""
    samples, size = curvature.shape
    count, first = int(size * share) + 1, xp.arange(samples)[:, None]
    cumulative = xp.cumsum(curvature * leverage, 1)
    total = cumulative[:, -1:]
    # With the samples laid end to end, one search serves them all.
    marks = first + (xp.arange(count) + 0.5) / count
    index = xp.searchsorted((cumulative / positive_or_one(total) + first).ravel(), marks)
    index = xp.clip(index - first * size, 0, size - 1)
    return index, total / count / positive_or_one(leverage[index])
