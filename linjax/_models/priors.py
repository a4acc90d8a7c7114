"""Class priors, and the scores of classes that share one spherical Gaussian."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.inputs import as_array, require_shape
from .._core.schema import NON_NEGATIVE
from .._numerics.tracing import float_dtype, positive_or_one

# The log prior of a class with no rows: finite, and below any other score.
ABSENT = -1e30

# Up to this many classes, distances to the centroids cost about as much as linear scores.
FEW_CLASSES = 64


def log_priors(counts: Float[Array, " classes"]) -> Float[Array, " classes"]:
    """The logarithm of each class's share."""
    return jnp.where(counts == 0, ABSENT, jnp.log(positive_or_one(counts) / counts.sum()))


def replaced_log_priors(current: Float[Array, " classes"], priors: Any) -> Float[Array, " classes"]:
    """A user's priors, normalised. A class that had no rows stays absent: it has no density."""
    priors = as_array("priors", priors)
    require_shape("priors", priors, current.shape, f"{current.shape}: one for each class")
    if not isinstance(priors, jax.core.Tracer):
        values = np.asarray(priors, float)
        if not NON_NEGATIVE.contains(values).all() or not values.any():
            raise ValueError(f"priors must be {NON_NEGATIVE.rule}, and not all 0: got {values}.")
    new = log_priors(jnp.asarray(priors, float_dtype()))
    return jnp.where(current > ABSENT / 2, new, ABSENT)


def nearness(
    z: Float[Array, "rows axes"], centroids: Float[Array, "classes axes"]
) -> Float[Array, "rows classes"]:
    """`-|z - centroid|^2 / 2`, up to a constant for each row.

    Linear scores lose the difference between two near classes to a third that is far away, and
    plain distances lose it for a far row. So measure both from the row's nearest centroid.
    """
    linear = z @ centroids.T - (centroids**2).sum(1) / 2
    if not 2 < len(centroids) <= FEW_CLASSES:
        return linear
    # A product picks it out, since indexing fails on rows that an explicit mesh shards.
    nearest = (linear.argmax(1)[:, None] == jnp.arange(len(centroids))).astype(z.dtype)
    along = (z - nearest @ centroids) @ centroids.T
    apart = ((centroids[:, None] - centroids) ** 2).sum(-1)
    return along - (along * nearest).sum(1, keepdims=True) - nearest @ apart / 2
