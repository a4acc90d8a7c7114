"""The moments of groups of classes, from those of the classes."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from .moments import Sums
from .tracing import compiled, positive_or_one, root


@compiled
def regrouped(sums: Sums, groups: Bool[Array, "groups classes"], *, pooled: bool) -> Sums:
    """Each group as one class. `sums` must have a scatter, or its diagonal, for each class."""
    weights = groups * sums.counts
    counts, anchor = weights.sum(1), sums.anchor[weights.argmax(1)]
    means = jnp.where(weights[..., None] == 0, 0, (sums.anchor - anchor[:, None]) + sums.residual)
    residual = ((weights / positive_or_one(counts)[:, None])[..., None] * means).sum(1)
    z = (means - residual[:, None]) / positive_or_one(sums.unit) * root(weights)[..., None]
    between = (z * z).sum(1) if sums.scatter.ndim == 2 else z.mT @ z
    scatter = jnp.tensordot(groups.astype(z.dtype), sums.scatter, 1) + between
    scatter = scatter.sum(0, keepdims=True) if pooled else scatter
    return Sums(counts, anchor, residual, sums.unit, scatter)
