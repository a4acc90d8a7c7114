"""The second pass: measure the rows again in whitened coordinates, where rounding does no harm."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from . import cholesky
from .cholesky import diagonal
from .covariance import Covariance, Matrices, Matrix
from .lapack import singly
from .moments import Sums, class_grams, combine, gram, own, project
from .rows import COARSE_ROWS, AbstractRows, Block
from .tracing import compiled, root

_MAX_PASSES = 4


class Refinement(NamedTuple):
    """A whitening factor so far, and whether another pass would improve it."""

    factor: Matrices
    passes: Array
    more: Bool[Array, ""]


def refine(
    rows: AbstractRows, sums: Sums, scale: Array, covariance: Covariance, state: Refinement
) -> Matrices:
    """Measure the rows in whitened coordinates and whiten what is left, until little is."""

    def once_more(state: Refinement) -> Refinement:
        frame = (sums.anchor, sums.residual, scale)
        if len(state.factor) == 1:
            measured = rows.sum(_measure, frame, covariance.mix, state.factor)
        else:
            common = _common_factor(covariance)
            parts = rows.sum(_measure_classes, frame, common, state.factor, least=COARSE_ROWS)
            measured = _mixed(*parts, covariance.mix, common, state.factor)
        return _correct(state, covariance, measured)

    return rows.loop(lambda state: state.more, once_more, state).factor


def polish(
    rows: AbstractRows,
    sums: Sums,
    scale: Array,
    covariance: Covariance,
    factor: Matrices,
    right: Float[Array, "count features"],
) -> Matrices:
    """Correct one group's factor along the `right` sides only, in a pass of thin products.

    The errors that are left reach the solutions for those sides only when squared.
    """
    basis, probes = _probes(factor, right)
    frame = (sums.anchor, sums.residual, scale)
    measured = rows.sum(_measure_along, frame, covariance.mix, probes)
    return _correct_along(factor, covariance, basis, probes, measured)


@compiled
def _probes(factor: Matrices, right: Array) -> tuple[Array, Array]:
    """An orthonormal basis of the whitened `right` sides, and the weights that project on it."""
    basis = singly(jnp.linalg.qr)(factor[0] @ right.T)[0].T
    return basis, basis @ factor[0]


def _measure_along(block: Block, frame: tuple, mix: Array, probes: Array) -> Array:
    residuals, y = _residuals(block, *frame)
    return combine(project(probes, residuals) * mix[0][y], residuals)


@compiled
def _correct_along(
    factor: Matrices, covariance: Covariance, basis: Array, probes: Array, measured: Array
) -> Matrices:
    measured += (probes @ covariance.means.T) @ covariance.means
    error = (measured + probes @ (covariance.ridge[0] + covariance.null)) @ factor[0].T - basis
    # The least symmetric change to the identity that has this product with the basis. It is one
    # product, since XLA's kernel for a large matrix plus its transpose can overflow the stack.
    error -= (error @ basis.T) @ basis / 2
    change = jnp.concatenate([basis, error]).T @ jnp.concatenate([error, basis])
    return cholesky.inverse_factor(jnp.eye(len(change), dtype=change.dtype) + change) @ factor


def begin(covariance: Covariance) -> tuple[Covariance, Refinement]:
    """The arguments of `refine`, with the factor that one pass gives."""
    matrices = covariance.matrices()
    factor = cholesky.safe_inverse_factor(matrices)
    return covariance, Refinement(factor, jnp.int32(0), _is_rough(factor, matrices, 3))


def _is_rough(factor: Matrices, matrices: Matrices, mean: float) -> Bool[Array, ""]:
    """Whether variances are inflated past `mean`, or far past it for one column among many."""
    each = cholesky.row_inflations(factor, diagonal(matrices))
    return (each.mean(1).max() > mean) | (each.max() > 50)


def _residuals(block: Block, anchor: Array, residual: Array, scale: Array) -> tuple[Array, Array]:
    """The rows less their class means, standardised and weighted; and their classes."""
    y = block.y if len(anchor) > 1 else jnp.zeros(len(block.x), jnp.int32)
    centred = ((block.x - own(anchor, y)) - own(residual, y)) * (1 / scale)
    return jnp.where((block.weight == 0)[:, None], 0, centred) * root(block.weight)[:, None], y


def _measure(block: Block, frame: tuple, mix: Array, factor: Matrices) -> Matrices:
    residuals, y = _residuals(block, *frame)
    return gram((residuals * root(mix[0])[y][:, None]) @ factor[0].T)[None]


@compiled
def _common_factor(covariance: Covariance) -> Matrix:
    return cholesky.safe_inverse_factor(covariance.matrices().mean(0))


def _measure_classes(
    block: Block, frame: tuple, common: Matrix, factor: Matrices
) -> tuple[Matrices, Matrix]:
    """Each class's scatter in its own coordinates, and their sum in `common` ones."""
    residuals, y = _residuals(block, *frame)
    return class_grams(residuals, y, len(factor), factor), gram(residuals @ common.T)


@compiled
def _mixed(
    each: Matrices, pooled: Matrix, mix: Array, common: Matrix, factor: Matrices
) -> Matrices:
    """The groups' scatters, at a cost for each row that doesn't grow with their number."""
    shared = diagonal(jnp.roll(mix, 1, 1))[:, None, None]
    stacked = factor.reshape(-1, len(common))
    change = singly(lax.linalg.triangular_solve, lower=True)(common, stacked).reshape(factor.shape)
    return (diagonal(mix)[:, None, None] - shared) * each + shared * (change @ pooled @ change.mT)


@compiled
def _correct(state: Refinement, covariance: Covariance, measured: Matrices) -> Refinement:
    factor = state.factor
    # A projector is its own root. Taken whole, its rounding errors would swamp small variances.
    means = jnp.concatenate([covariance.means, covariance.null]) @ factor.mT
    left = measured + means.mT @ means + factor @ covariance.ridge @ factor.mT
    correction = cholesky.safe_inverse_factor(left)
    more = _is_rough(correction, left, 10)
    return Refinement(
        correction @ factor, state.passes + 1, more & (state.passes + 1 < _MAX_PASSES)
    )
