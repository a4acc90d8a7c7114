"""The axes along which class means lie furthest apart, for the spread within the classes."""

from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float

from .._backend import (
    epsilon,
    rounded,
    stop_gradient,
    xp,
)
from .._data.rows import AbstractRows
from . import wide
from .cholesky import diagonal, diagonal_matrix, inverse_factor
from .covariance import Blend, standard_units, variance_floor
from .eigen import gram_eigh
from .guarded import positive_or_one, root
from .moments import Sums, class_sums
from .penalty import for_each_feature
from .rank import unresolved_constants
from .whitening import Whitening, whiten

Directions = Float[Array, "directions features"]


class Axes(NamedTuple):
    """Discriminant axes, with unit within-class covariance, in order of their Fisher ratios."""

    components: Directions
    centroids: Float[Array, "classes directions"]
    eigenvalues: Float[Array, " directions"]
    center: Float[Array, " features"]
    sums: Sums
    """Without scatter: only what tells priors and faults."""
    inaccurate: Bool[Array, ""]
    unresolved: Bool[Array, " features"]


def within_blend(l2: Any, shrinkage: Any) -> Blend:
    """The regularised within-class covariance that Fisher's discriminant and LDA share."""
    return Blend(variance_floor(), l2, 0.0 if shrinkage is None else shrinkage)


def from_sums(sums: Sums, rows: AbstractRows | None, count: int, l2: Any, shrinkage: Any) -> Axes:
    """The leading `count` generalised eigenvectors of the between and within covariances."""
    return _axes(sums, whiten(rows, sums, within_blend(l2, shrinkage), "solution"), count)


def _axes(sums: Sums, whitening: Whitening, count: int) -> Axes:
    center, means = sums.centred()
    whitened = whitening.vectors(means)
    weighted = whitened * root(sums.priors)[:, None]
    tall = len(weighted) > weighted.shape[1]
    values, vectors = gram_eigh(weighted if tall else weighted.T)
    values, vectors = values[:count], vectors[:, :count]
    # Past the rank of the means an axis would be rounding noise, and is left at zero.
    real = (xp.arange(count) < (sums.counts > 0).sum() - 1) & (
        values > (4 * epsilon()) ** 2 * values[0]
    )
    if tall:
        axes = xp.where(real[:, None], vectors.T, 0)
    else:
        inverse = xp.where(real, xp.where(real, values, 1) ** -0.5, 0)
        axes = (vectors * inverse).T @ weighted
        axes = inverse_factor(axes @ axes.T + diagonal_matrix(1.0 * ~real)) @ axes
    centroids = whitened @ axes.T
    flip = signs(centroids)
    return Axes(
        whitening.weights(axes * flip[:, None]),
        centroids * flip,
        xp.where(real, values, 0),
        center,
        sums._replace(scatter=None),
        whitening.inaccurate,
        whitening.unresolved,
    )


def signs(centroids: Float[Array, "classes directions"]) -> Float[Array, " directions"]:
    """On each axis, the last class that is clearly off centre goes on the positive side."""
    backwards = stop_gradient(centroids[::-1])
    clear = xp.abs(backwards) > 1e-3 * xp.abs(backwards).max(0)
    first = clear & (xp.cumsum(clear, 0) == 1)
    return xp.where((backwards * first).sum(0) < 0, -1, 1).astype(centroids.dtype)


def projected(
    rows: AbstractRows, directions: Directions, num_classes: int, l2: Any, shrinkage: Any
) -> tuple[AbstractRows, Sums, Float[Array, "directions directions"], Sums]:
    """The rows along `directions`, their sums, the regularisation there, and the features' sums."""
    features = class_sums(rows, num_classes, "diagonal")
    scale, ridge = ridge_diagonal(features, l2, shrinkage)
    along = wide.in_span(rows, rounded(features.centred()[0]), directions)
    ridge = (directions * scale * ridge) @ (directions * scale).T
    return along, class_sums(along, num_classes), ridge, features


def ridge_diagonal(features: Sums, l2: Any, shrinkage: Any) -> tuple[Array, Array]:
    """The diagonal that regularisation adds to the covariance, as `scale^2 * ridge`."""
    l2 = for_each_feature("l2", l2, len(features.unit))
    scale = positive_or_one(xp.maximum(features.spread(), xp.sqrt(stop_gradient(l2))))
    ridge = (l2 * (1 / scale)) * (1 / scale)
    if shrinkage is not None:
        ridge += shrinkage * features.rescaled(1 / scale).sum(0) / features.total_weight
    return scale, ridge


def within_span(
    rows: AbstractRows,
    directions: Directions,
    num_classes: int,
    count: int,
    l2: Any,
    shrinkage: Any,
) -> Axes:
    """The best `count` axes among the combinations of `directions`."""
    along, sums, ridge, features = projected(rows, directions, num_classes, l2, shrinkage)
    axes = _axes(sums, whiten(along, sums, span_blend(sums, ridge, shrinkage), "solution"), count)
    return axes._replace(
        components=axes.components @ directions,
        center=features.centred()[0],
        sums=features._replace(scatter=None),
        unresolved=unresolved_constants(features, *standard_units(features, l2)),
    )


def span_blend(sums: Sums, ridge: Any, shrinkage: Any) -> Blend:
    """`within_blend` in other coordinates, where all that regularisation adds is `ridge`."""
    share = 1.0 if shrinkage is None else 1 - shrinkage
    return Blend(
        variance_floor(), ridge, 0.0, xp.full((1, len(sums.counts)), share / sums.total_weight)
    )


def uniform_ridge_scale(features: Sums, l2: Any, shrinkage: Any) -> tuple[Array, Array, Array]:
    """Units in which regularisation adds `I`; whether there is any; and the columns it misses.

    Shrinkage adds nothing to a column that is constant within the classes, so that gets a floor.
    """
    scale, ridge = ridge_diagonal(features, l2, shrinkage)
    regularised = (ridge > 0).any()
    floor = positive_or_one(xp.abs(stop_gradient(features.centred()[1])).max(0)) * epsilon() ** 0.5
    scale = xp.where(regularised, xp.where(ridge > 0, scale * root(ridge), floor), 1)
    return scale, regularised, regularised & (ridge == 0)


def wide_span(rows: AbstractRows, num_classes: int, l2: Any, shrinkage: Any) -> Directions:
    """Directions that span the axes, from few rows: a ridge regression on the class indicators."""
    block, features = rows.whole(), class_sums(rows, num_classes, "diagonal")
    scale, regularised, _ = uniform_ridge_scale(features, l2, shrinkage)
    priors = features.priors
    centred, labels = wide.centred(block, regularised), xp.arange(num_classes)[:, None]
    # The centred indicators sum to zero, so one of them adds nothing but its rounding errors.
    targets = ((block.y == labels) - priors[:, None]) * centred.roots * (labels != priors.argmax())
    if shrinkage is None and xp.ndim(l2) == 0:
        return wide.ridge(centred, targets, xp.asarray(l2))
    # Shrink the rows toward their class means, and rescale the columns to make the ridge uniform.
    means, roots, kept, scale = (
        xp.asarray(a, block.x.dtype)
        for a in (
            features.centred()[1],
            centred.roots,
            1 if shrinkage is None else root(1 - shrinkage),
            scale,
        )
    )
    between = means[block.y] * roots[:, None]
    design = (between + kept * (centred.design - between)) / scale
    rescaled = wide.Centred(design, centred.center / scale, centred.roots)
    return wide.ridge(rescaled, targets, 1.0 * regularised) / scale


def within_root(within: Array, means: Array) -> Array:
    """An `R` with `R within R' = I`. `means' means` is the covariance between the classes."""
    within = within + variance_floor() * means.T @ means
    # An axis of zeros counts for nothing, and rounding must not make the matrix indefinite.
    return inverse_factor(
        within + diagonal_matrix(positive_or_one(4 * epsilon() * diagonal(within)))
    )
