"""Class priors, and the scores of classes that share one spherical Gaussian."""

from typing import Self

import equinox as eqx
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float

from .._backend import (
    dispatched,
    xp,
)
from .._core.model import AbstractProbabilisticClassifier, replace
from .._data.inputs import as_array, require_shape
from .._data.schema import NON_NEGATIVE
from .._numerics.guarded import positive_or_one, softmax

# The log prior of a class with no rows: finite, and below any other score.
ABSENT = -1e30

# Up to this many classes, distances to the centroids cost about as much as linear scores.
FEW_CLASSES = 64


def log_priors(counts: Float[Array, " classes"]) -> Float[Array, " classes"]:
    """The logarithm of each class's share."""
    return xp.where(counts == 0, ABSENT, xp.log(positive_or_one(counts) / counts.sum()))


class AbstractPriorClassifier(AbstractProbabilisticClassifier):
    """A classifier whose scores hold each class's log prior as a term of its own."""

    log_priors: eqx.AbstractVar[Float[Array, " classes"]]
    """Up to a constant, so that any values are valid."""

    @property
    @dispatched
    def priors(self) -> Float[Array, " classes"]:
        """Each class's prior probability."""
        return softmax(self.log_priors)

    def with_priors(self, priors: Float[ArrayLike, " classes"]) -> Self:
        """The same model with other priors, which are normalised to sum to 1.

        A class that had no rows stays absent: nothing is known of its features.
        """
        shape, given = self.log_priors.shape, as_array("priors", priors)
        require_shape("priors", given, shape, f"{shape}: one for each class")
        if not isinstance(given, Tracer):
            values = np.asarray(given, float)
            if not NON_NEGATIVE.contains(values).all() or not values.any():
                raise ValueError(f"priors must be {NON_NEGATIVE.rule}, and not all 0: {values}.")
        return self._with_priors(given)

    @dispatched
    def _with_priors(self, given: Array) -> Self:
        # A prior of 0 is kept apart from absence, so that the class can be given another later.
        new = xp.maximum(log_priors(xp.asarray(given, float)), ABSENT / 4)
        return replace(self, log_priors=xp.where(self.log_priors > ABSENT / 2, new, ABSENT))


def nearness(
    z: Float[Array, "rows axes"], centroids: Float[Array, "classes axes"]
) -> Float[Array, "rows classes"]:
    """`-|z - centroid|^2 / 2`, up to a constant for each row.

    Linear scores lose the difference between two near classes to a third that is far away, and
    plain distances lose it for a far row. So measure both from the row's nearest centroid.
    """
    # With the rows on the last axis, the sums over classes are vectorised.
    linear = centroids @ z.T - (centroids**2).sum(1, keepdims=True) / 2
    if not 2 < len(centroids) <= FEW_CLASSES:
        return linear.T
    # A product picks it out, since indexing fails on rows that an explicit mesh shards.
    labels = xp.arange(len(centroids), dtype=z.dtype)[:, None]
    nearest = (xp.where(linear == linear.max(0), labels, 0).max(0) == labels).astype(z.dtype)
    along = centroids @ (z.T - centroids.T @ nearest)
    apart = ((centroids[:, None] - centroids) ** 2).sum(-1)
    return (along - (along * nearest).sum(0) - apart @ nearest / 2).T
