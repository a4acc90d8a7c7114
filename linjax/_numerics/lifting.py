"""From a whitening of the span of a few rows to one of all the features."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .cholesky import diagonal
from .covariance import Matrix
from .lapack import singly

Rows = Float[Array, "rank features"]


def lifted(whitener: Rows, basis: Rows, scale: Array) -> tuple[Matrix, Matrix, Matrix]:
    """The `factor`, `null` and `keep` of a whitening, from a `whitener` of the span of `basis`.

    `basis` is orthonormal in the original units, but for its last rows, which may be zero.
    """
    span = singly(jnp.linalg.qr)((basis / scale).T)[0].T * basis.any(1)[:, None]
    null = jnp.eye(len(scale), dtype=scale.dtype) - span.T @ span
    within = ((whitener * scale) @ span.T) @ span
    # These rows and `null` are a root of the precision. With the longest first, QR keeps the digits
    # of all.
    within = within[jnp.argsort(-jnp.abs(within).max(1))]
    if 8 * len(span) < len(scale):
        upper = _by_blocks(within[:, ::-1], span[:, ::-1])
    else:
        root = jnp.concatenate([within, null])
        upper = singly(lambda a: jnp.linalg.qr(a, mode="r"))(root[:, ::-1])
    factor = upper[::-1, ::-1]
    return factor * jnp.sign(diagonal(factor))[:, None], null, (basis / scale).T @ (basis * scale)


def _by_blocks(within: Rows, span: Rows) -> Matrix:
    """The triangle of the QR of `within` over `I - span' span`, at O(rank d^2).

    The null space has a basis in the form of a staircase, whose steps can be cleared one by one.
    """
    rank, width = span.shape
    within, span = (jnp.pad(a, ((0, 0), (0, -width % rank))) for a in (within, span))
    starts, columns = jnp.arange(0, width, rank), jnp.arange(span.shape[1])

    def units(start: Array) -> Rows:
        return (columns == start + jnp.arange(rank)[:, None]).astype(span.dtype)

    def cleared(rows: Array, panel: Array) -> tuple[Rows, Array]:
        """The rows, turned so that only the first `rank` have any part in `panel`."""
        turned = singly(jnp.linalg.qr, mode="complete")(panel)[0].T @ rows
        return turned[:rank], turned[rank:]

    def climb(spanning: Rows, start: Array) -> tuple[Rows, Rows]:
        rows = jnp.concatenate([units(start), spanning])
        return cleared(rows, rows @ span.T)

    def descend(left: Array, step: tuple[Array, Rows]) -> tuple[Array, Rows]:
        rows = jnp.concatenate([left, step[1]])
        done, left = cleared(rows, lax.dynamic_slice_in_dim(rows, step[0], rank, 1))
        return left, done

    spanning, stairs = lax.scan(climb, units(starts[-1]), starts[:-1], reverse=True)
    left = jnp.concatenate([within, spanning - (spanning @ span.T) @ span])
    left, upper = lax.scan(descend, left, (starts[:-1], stairs))
    last = descend(left, (starts[-1], jnp.zeros_like(span)))[1]
    return jnp.triu(jnp.concatenate([upper.reshape(-1, len(columns)), last])[:width, :width])
