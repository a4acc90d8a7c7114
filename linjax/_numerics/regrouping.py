"""Moments from other moments: of groups of classes, and of combinations of features."""

from jaxtyping import Array, Bool, Float

from .._backend import epsilon, known, rounded, xp
from .._data.design import gram
from .guarded import positive_or_one, root
from .moments import Sums

# How many roundings of a result the cancellation in a combination's scatter may cost.
_TOLERATED_ROUNDINGS = 64


def regrouped(sums: Sums, groups: Bool[Array, "groups classes"], *, pooled: bool) -> Sums:
    """Each group as one class.

    `sums` must have a scatter, or its diagonal, for each class; or if the groups hold every class
    and the result is `pooled`, a pooled one.
    """
    weights = groups * sums.counts
    counts, anchor = weights.sum(1), sums.anchor[weights.argmax(1)]
    means = xp.where(weights[..., None] == 0, 0, (sums.anchor - anchor[:, None]) + sums.residual)
    residual = ((weights / positive_or_one(counts)[:, None])[..., None] * means).sum(1)
    z = (means - residual[:, None]) / positive_or_one(sums.unit) * root(weights)[..., None]
    between = (z * z).sum(1) if sums.scatter.ndim == 2 else z.mT @ z
    within = sums.scatter
    if len(within) > 1:
        within = xp.tensordot(groups.astype(z.dtype), within, 1)
    scatter = (within.sum(0) + between.sum(0))[None] if pooled else within + between
    return Sums(counts, anchor, residual, sums.unit, scatter)


def sums_along(
    sums: Sums, directions: Float[Array, "directions features"], precision: float
) -> Sums | None:
    """The pooled sums of `directions @ x`, or None unless they are known to keep their digits."""
    scaled = directions * sums.unit
    scatter = scaled @ sums.scatter @ scaled.T
    errors = precision * scaled**2 @ sums.scatter[0].diagonal()
    if not known((errors <= _TOLERATED_ROUNDINGS * epsilon() * scatter[0].diagonal()).all()):
        return None
    anchor, residual = sums.anchor @ directions.T, sums.residual @ directions.T
    return Sums(sums.counts, anchor, residual, xp.ones(len(directions)), scatter)


def as_one_class(sums: Sums) -> Sums:
    """The sums of all the rows as one class, from sums with whole scatters.

    Unlike `regrouped`, it anchors at the rounded grand mean, on which a second pass can centre.
    """
    center, means = sums.centred()
    scatter = sums.scatter.sum(0) + gram(means / positive_or_one(sums.unit), sums.counts)
    anchor = rounded(center)
    spoilt = 0 * sums.residual.sum(0)  # NaN if a feature was bad.
    residual = center - anchor + spoilt
    return Sums(sums.counts.sum()[None], anchor[None], residual[None], sums.unit, scatter[None])
