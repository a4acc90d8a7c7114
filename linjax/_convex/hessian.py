"""Measure the Hessian of the summed loss, on all the rows or on a sample.

Rows are drawn in proportion to their curvature times their leverage, so that a rare class, a rare
level and an outlier are all in the sample.
"""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from .._backend import scan, xp
from .._data.design import combine, dense, gram, take
from .._data.rows import AbstractRows, Block
from .._numerics.guarded import positive_or_one
from .family import AbstractFamily
from .problem import predictor, weighted
from .separation import logarithms

# The most parameters in one Hessian, and the most entries in the Hessians of all the outputs.
_MOST_COUPLED, _MOST_ENTRIES = 512, 2**23
# The rows in a sample, for each parameter. Its eigenvalues are then within a factor of 3, or
# within 15%, of the Hessian's.
_FEWEST_DRAWS, _MOST_DRAWS = 5, 200
# An exact Hessian that costs at most this many passes is measured at every step.
_CHEAP = 2
# The rows of each block that show the columns' typical sizes.
_TYPICAL_ROWS = 64
# Copying and scaling an entry of a drawn row is worth this many multiplications.
_COPYING = 24
# Square products are this many times quicker than the thin ones of a pass.
_SQUARE_PRODUCTS = 3
# The random projections that estimate a row's leverage.
_PROJECTIONS = 4
# An outlier's leverage is cut off here, before it overflows.
_GREATEST_LEVERAGE = 1e30
# Below this many outputs a pass is bound by memory; its overhead is worth so many multiplications.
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
        one_pass, each_row = (
            pass_cost(size, terms, outputs),
            count * (terms * (terms + _COPYING) + side**2 / 2),
        )
        affordable = _CHEAP * one_pass / each_row
        drawn = min(max(affordable, _FEWEST_DRAWS * side), _MOST_DRAWS * side)
        drawn = size if size <= max(affordable, drawn) else drawn
        cost = (drawn * each_row + count * side**3) / one_pass
        whole = outputs == 1 and family.convex and not (family.extras or family.quadratic)
        if drawn == size and cost <= _CHEAP:
            return cls(kind, 1, 0, whole)
        return cls(kind, drawn / size, 2 + cost / _SQUARE_PRODUCTS, direct=False)


class Measured(NamedTuple):
    """Sums over the rows.

    Attributes:
        hessian: A stack of matrices. One that the outputs share is the sum of theirs.
        squares: Each feature's square, times the curvature.
        logarithms: For `typical_sizes`, if there are several outputs.
        totals: If they share a Hessian, each one's sum of the rows times their curvature.
    """

    hessian: Float[Array, "matrices side side"]
    curvature: Float[Array, " outputs"]
    squares: Float[Array, " features"]
    logarithms: Any
    totals: Any


class _Sample(NamedTuple):
    """Drawn rows, with a sample for each matrix; and some totals, with a row for each block.

    Attributes:
        mass: The curvature that each draw stands for.
        shares, coupling: Of a coupled Hessian: the family's `diagonal` and `coupling`, for mass 1.
    """

    x: Float[Array, "draws samples features"]
    mass: Float[Array, "draws samples"]
    shares: Any
    coupling: Any
    curvature: Float[Array, "blocks outputs"]
    logarithms: Any
    totals: Any


def measure(
    expanded: AbstractRows, family: AbstractFamily, layout: Layout, matrix: Array, scale: Array
) -> Measured:
    """The Hessian in the coordinates `matrix @ (x, 1)`, and the squares in units of `scale`."""
    sketch = None if layout.share == 1 else _projections(len(matrix)) @ matrix
    pick = functools.partial(_sample, layout)
    if sketch is None:
        return expanded.sum(
            lambda b, f, *frame: _sums(pick(b, f, None), *frame), family, matrix, scale
        )
    return expanded.sum_picked(pick, (family, sketch), _sums, (matrix, scale))


@functools.cache
def _projections(terms: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((_PROJECTIONS, terms), np.float32)


def _sample(layout: Layout, block: Block, family: AbstractFamily, sketch: Any) -> _Sample:
    x, hessians = block.x, block.y.derivatives.curvature
    every = weighted(xp.abs(family.diagonal(hessians)), block.weight)
    each = every[: len(every) - family.extras]
    curvature = each if layout.kind == "blocks" or len(each) == 1 else each.sum(0, keepdims=True)
    if sketch is None:
        index, drawn, mass = slice(None), dense(x)[:, None], curvature
    else:
        leverage = xp.minimum(xp.square(predictor(sketch, x)).sum(0), _GREATEST_LEVERAGE)
        index, mass = _draw(curvature, leverage, layout.share)
        drawn, index = take(x, index.T), index[0]
    shares = coupling = typical = None
    if layout.kind == "coupled":
        total = positive_or_one(curvature[0, index])
        root = xp.sqrt(block.weight[index]) / xp.sqrt(total)
        shares, coupling = (
            (each[:, index] / total).T,
            (family.coupling(hessians)[:, index] * root).T,
        )
    if len(each) > 1:
        typical = logarithms(x[:_TYPICAL_ROWS], block.weight[:_TYPICAL_ROWS])[None]
    totals = combine(each, x)[None] if layout.kind == "shared" and len(each) > 1 else None
    return _Sample(drawn, mass.T, shares, coupling, every.sum(1)[None], typical, totals)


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


def _sums(sample: _Sample, matrix: Array, scale: Array) -> Measured:
    matrix, inverse_scale = (xp.asarray(a, sample.x.dtype) for a in (matrix, 1 / scale))

    def of_sample(_: None, k: Any) -> tuple[None, tuple[Array, Array]]:
        x, root = sample.x[:, k % sample.x.shape[1]], xp.sqrt(sample.mass[:, k, None])
        z = x @ matrix[:, :-1].T
        z += matrix[:, -1]
        z *= root
        scaled = x * root  # First, so that a row with no curvature can't overflow.
        scaled *= inverse_scale
        scaled *= scaled
        hessian = (
            gram(z) if sample.coupling is None else _coupled(z, sample.shares, sample.coupling)
        )
        return None, (hessian, combine(xp.ones((1, len(x))), scaled)[0])

    if sample.mass.shape[1] == 1:
        hessian, squares = (part[None] for part in of_sample(None, 0)[1])
    else:
        hessian, squares = scan(of_sample, None, xp.arange(sample.mass.shape[1]))[1]
    typical, totals = (a if a is None else a.sum(0) for a in (sample.logarithms, sample.totals))
    return Measured(hessian, sample.curvature.sum(0), squares.sum(0), typical, totals)


def _coupled(z: Array, diagonal: Array, coupling: Array) -> Float[Array, "side side"]:
    """The sum of `kron(H, z z')`, where a row's `H` is `-coupling coupling'` off its `diagonal`."""
    count, terms = diagonal.shape[1], z.shape[1]

    def outer(factors: Array) -> Array:
        return (factors.T[:, None] * z.T).reshape(count * terms, -1)

    # The outputs' own blocks are measured apart: as p - p^2 they would cancel where p is near 1.
    across, within = gram(outer(coupling).T), outer(diagonal) @ z
    same = xp.eye(count, dtype=bool)[:, None, :, None]
    shape = count, terms, -1, terms
    return xp.where(same, within.reshape(shape), -across.reshape(shape)).reshape(across.shape)
