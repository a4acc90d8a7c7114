"""Find the directions in which the data has no spread, and remove them as `l2 -> 0` would."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .cholesky import diagonal_matrix
from .lapack import singly
from .tracing import epsilon

Matrix = Float[Array, "features features"]

# In machine epsilons: the share of a direction's variance up to which noise is harmless.
NOISE_SHARE = 1000


def null_projector(factor: Matrix, ridge: Matrix, noise: Float[Array, " features"]) -> Matrix:
    """The orthogonal projector on the directions whose spread is less than rounding `noise`.

    `factor` whitens the covariance plus `ridge` plus `noise`. A direction that the ridge holds far
    more firmly than the noise shakes it is harmless, and stays.
    """
    size = len(factor)
    excess = factor @ (ridge + 2 * diagonal_matrix(noise)) @ factor.T - jnp.eye(size)
    values, vectors = singly(jnp.linalg.eigh)(excess)
    null = (values > NOISE_SHARE * epsilon())[::-1]
    basis = singly(jnp.linalg.qr)(jnp.where(null, factor.T @ vectors[:, ::-1], 0))[0]
    basis = jnp.where(null, basis, 0)
    return basis @ basis.T


def shortest(null: Matrix, scale: Float[Array, " features"]) -> Matrix:
    """The matrix `R` for which `w R` predicts as `w` does, and is shortest in the original units.

    `w` acts on features divided by `scale`, and `null` projects on the directions that it is free
    to move in. Columns in small units would magnify the projector's rounding errors, so each group
    of dependent columns is isolated, and compared with its own smallest unit.
    """
    identity = jnp.eye(len(null), dtype=null.dtype)
    linked = jnp.abs(null) > epsilon() ** 0.6
    clean = jnp.where(linked, null, 0)
    smallest = jnp.where(linked | (identity > 0), scale, jnp.inf).min(1)
    cost = jnp.maximum((smallest / scale) ** 2, epsilon() ** 0.7)
    system = (clean * cost) @ clean + (identity - clean) @ (identity - clean)
    # The last product keeps the change within the null space, whatever rounding did before it.
    return identity - singly(jnp.linalg.solve)(system, clean * cost).T @ null
