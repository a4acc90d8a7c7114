"""The Hessian, or as much of it as the plan asks for, in a frame's coordinates."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from linjax._numerics.unported import COARSE_ROWS

from ..._backend import epsilon
from ..._data.design import gram
from ..._data.rows import AbstractRows, Block
from ..cholesky import diagonal, diagonal_matrix, inverse_factor
from ..guarded import positive_or_one
from .plan import Plan
from .problem import AbstractFamily, Frame, Linear, Point, Problem, scores_of

Hessian = Float[Array, "..."]
"""A stack of diagonal blocks, (blocks, size, size); or a diagonal in the shape of a point."""

# The share of a sampled Hessian that is replaced by its average shape, in case rows were missed.
_PRUDENCE = 0.005


def sampled(
    rows: AbstractRows, family: AbstractFamily, plan: Plan, frame: Frame, at: Linear
) -> Hessian | None:
    """The Hessian of the summed loss, if the plan has one that needs the rows."""
    if plan.kind == "diagonal":
        return None
    # A block should give enough draws to be worth a matrix of its own.
    least = COARSE_ROWS if rows.width <= 128 else min(512 * plan.stride, 4 * COARSE_ROWS)
    return rows.sum(measure, family, plan, frame, at, least=least)


def measure(block: Block, family: AbstractFamily, plan: Plan, frame: Frame, at: Linear) -> Hessian:
    """One block's part of the Hessian of the summed loss."""
    centred, scores = scores_of(block, frame.center, at)
    variance, coupling = family.curvature(scores, block)
    variance = jnp.maximum(variance, 0) * block.weight
    # A row far from the centre counts for more, and may be all that some direction has.
    reach = centred.shape[1] / 2 + ((centred * (1 / frame.scale)) ** 2).sum(1)

    def drawn(importance: Array, stride: int) -> tuple[Array, Array | slice, Array]:
        """Rows in the frame with a column of ones, their places, and how many each stands for."""
        index, multiple = _draw(importance * reach, stride)
        z = frame.vectors(_take(centred, index))
        return jnp.concatenate([z, jnp.ones_like(z[:, :1])], 1), index, multiple

    if len(scores) == 1:
        z, index, multiple = drawn(variance[0], plan.stride)
        return gram(z * jnp.sqrt(variance[0, index] * multiple)[:, None])[None]
    if plan.kind == "blocks" or coupling is None:
        # The frame's product is the dearest part, so the outputs draw their rows from one pool.
        shares = variance / positive_or_one(variance @ reach)[:, None]
        z, index, multiple = drawn(shares.sum(0), plan.pool_stride(len(scores)))

        def one_output(weight: Array) -> Array:
            stride = plan.stride // plan.pool_stride(len(scores))
            own, again = _draw(weight * reach[index], stride)
            return gram(_take(z, own) * jnp.sqrt(weight[own] * again)[:, None])

        return lax.map(one_output, variance[:, index] * multiple)
    z, index, multiple = drawn(variance.sum(0), plan.stride)
    outputs, size = len(scores), z.shape[1]

    def spread(factors: Array) -> Array:
        return (factors[:, None, :] * z.T).reshape(-1, len(z))

    # The diagonal blocks are measured apart: as p - p^2 they would cancel where p is near 1.
    across = spread(coupling[:, index] * jnp.sqrt(block.weight[index] * multiple))
    across = across @ across.T
    within = (spread(variance[:, index] * multiple) @ z).reshape(outputs, size, 1, size)
    same = jnp.eye(outputs, dtype=bool)[:, None, :, None]
    return jnp.where(same, within, -across.reshape(outputs, size, outputs, size)).reshape(
        1, *across.shape
    )


def _take(rows: Array, index: Array | slice) -> Array:
    return rows if isinstance(index, slice) else rows.at[index].get(mode="promise_in_bounds")


def _draw(importance: Float[Array, " rows"], stride: int) -> tuple[Array | slice, Array]:
    """Draw one row in `stride` systematically, in proportion to `importance`."""
    if stride == 1:
        return slice(None), jnp.ones_like(importance)
    count = max(len(importance) // stride, 2)
    cumulative = jnp.cumsum(importance)
    step = cumulative[-1] / count
    index = jnp.searchsorted(cumulative, (jnp.arange(count) + 0.5) * step).clip(
        0, len(importance) - 1
    )
    return index, jnp.where(importance[index] > 0, step / positive_or_one(importance[index]), 0)


def _with_bias(part: Array, corner: float) -> Array:
    """A matrix or a diagonal over the weights, extended to the bias."""
    if part.ndim == 1:
        return jnp.append(part, corner)
    last = jnp.arange(len(part) + 1) == len(part)
    return jnp.where(last & last[:, None], corner, jnp.pad(part, (0, 1)))


def assemble(
    problem: Problem, plan: Plan, measured: Hessian | None, mean: Array, damping: Array
) -> Hessian:
    """The objective's Hessian from the rows' sum, each output's `mean` curvature, and a damping."""
    covariance = _with_bias(problem.frame.covariance, 1)
    stiffness = _with_bias(problem.frame.stiffness, 0)
    absent = ~problem.present
    if measured is None:
        if covariance.ndim == 2:
            covariance, stiffness = diagonal(covariance), diagonal(stiffness)
        return (mean + damping + absent)[:, None] * covariance + stiffness
    average = (_PRUDENCE * mean if plan.stride > 1 else 0) + damping + absent
    blocks = average[:, None, None] * covariance + stiffness
    if len(measured) < len(mean):
        outputs, size = blocks.shape[:2]
        blocks = blocks[:, :, None, :] * jnp.eye(outputs, dtype=mean.dtype)[:, None, :, None]
        # Fill the directions that a softmax can't see, which the steps are kept out of.
        unseen = jnp.ones(size) if problem.l1 is None else jnp.arange(size) == size - 1
        pairs = (
            jnp.outer(problem.present, problem.present)
            * jnp.where(absent, jnp.inf, mean).min()
            / outputs
        )
        blocks += pairs[:, None, :, None] * diagonal_matrix(unseen.astype(mean.dtype))[:, None, :]
        blocks = blocks.reshape(measured.shape)
    return measured / problem.total_weight + blocks


def restricted(hessian: Hessian, active: Bool[Array, "outputs coordinates"]) -> Hessian:
    """The Hessian among the `active` coordinates, and the identity among the others."""
    if hessian.ndim == 2:
        return hessian
    active = active.reshape(hessian.shape[:2])
    both = active[:, :, None] & active[:, None, :]
    return jnp.where(both, hessian, jnp.eye(hessian.shape[-1], dtype=hessian.dtype))


def inverse_root(hessian: Hessian) -> Hessian:
    """A `U` with `U'U` the inverse, for `solve`. A block that rounding has spoilt is a diagonal."""
    variances = hessian if hessian.ndim == 2 else diagonal(hessian)
    tiny = epsilon() ** 2 * variances.max() + jnp.finfo(hessian.dtype).tiny
    if hessian.ndim == 2:
        return lax.rsqrt(variances + tiny)
    raised = hessian + diagonal_matrix(4 * hessian.shape[-1] ** 0.5 * epsilon() * variances + tiny)
    factor = inverse_factor(raised)
    return jnp.where(
        jnp.isnan(factor[:, -1:, -1:]), diagonal_matrix(lax.rsqrt(variances + tiny)), factor
    )


def times(
    hessian: Hessian,
    points: Float[Array, "*count outputs coordinates"],
    *,
    transposed: bool = False,
) -> Array:
    """The product with a point, or with each of a stack of points."""
    if hessian.ndim == 2:
        return hessian * points
    vectors = points.reshape(-1, *hessian.shape[:2])
    product = jnp.einsum("gji,cgj->cgi" if transposed else "gij,cgj->cgi", hessian, vectors)
    return product.reshape(points.shape)


def solve(root: Hessian, points: Point, *, is_diagonal: Any = False) -> Point:
    """The product of the inverse Hessian, given by its `inverse_root`."""

    def by_blocks() -> Point:
        return times(root, times(root, points), transposed=True)

    if is_diagonal is False or root.ndim == 2:
        return by_blocks()
    shape = points.shape[-2:]
    return lax.cond(is_diagonal, lambda: points * diagonal(root).reshape(shape) ** 2, by_blocks)
