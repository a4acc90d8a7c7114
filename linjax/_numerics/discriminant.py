"""The axes along which class means lie furthest apart, for the spread within the classes."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from . import wide
from .cholesky import diagonal_matrix, inverse_factor
from .covariance import Blend, variance_floor
from .eigen import gram_eigh
from .moments import Sums, class_sums
from .rows import AbstractRows, Block
from .tracing import compiled, epsilon, positive_or_one, root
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


def within_blend(l2: Any, shrinkage: Any) -> Blend:
    """The regularised within-class covariance that Fisher's discriminant and LDA share."""
    return Blend(variance_floor(), l2, 0.0 if shrinkage is None else shrinkage)


def from_sums(sums: Sums, rows: AbstractRows | None, count: int, l2: Any, shrinkage: Any) -> Axes:
    """The leading `count` generalised eigenvectors of the between and within covariances."""
    return _axes(sums, whiten(rows, sums, within_blend(l2, shrinkage), "solution"), count=count)


@compiled
def _axes(sums: Sums, whitening: Whitening, *, count: int) -> Axes:
    center, means = sums.centred()
    whitened = whitening.vectors(means)
    weighted = whitened * root(sums.priors)[:, None]
    tall = len(weighted) > weighted.shape[1]
    values, vectors = gram_eigh(weighted if tall else weighted.T)
    values, vectors = values[:count], vectors[:, :count]
    # Past the rank of the means an axis would be rounding noise, and is left at zero.
    real = (jnp.arange(count) < (sums.counts > 0).sum() - 1) & (
        values > (4 * epsilon()) ** 2 * values[0]
    )
    if tall:
        axes = jnp.where(real[:, None], vectors.T, 0)
    else:
        inverse = jnp.where(real, lax.rsqrt(jnp.where(real, values, 1)), 0)
        axes = (vectors * inverse).T @ weighted
        axes = inverse_factor(axes @ axes.T + diagonal_matrix(1.0 * ~real)) @ axes
    centroids = whitened @ axes.T
    flip = signs(centroids)
    return Axes(
        whitening.weights(axes * flip[:, None]),
        centroids * flip,
        jnp.where(real, values, 0),
        center,
        sums._replace(scatter=None),
        whitening.inaccurate,
    )


def signs(centroids: Float[Array, "classes directions"]) -> Float[Array, " directions"]:
    """On each axis, the last class that is clearly off centre goes on the positive side."""
    backwards = lax.stop_gradient(centroids[::-1])
    clear = jnp.abs(backwards) > 1e-3 * jnp.abs(backwards).max(0)
    first = clear & (jnp.cumsum(clear, 0) == 1)
    return jnp.where((backwards * first).sum(0) < 0, -1, 1).astype(centroids.dtype)


def projected(
    rows: AbstractRows, directions: Directions, num_classes: int, l2: Any, shrinkage: Any
) -> tuple[AbstractRows, Sums, Float[Array, "directions directions"], Sums]:
    """The rows along `directions`, their sums, the regularisation there, and the features' sums."""
    features = class_sums(rows, num_classes, "diagonal")
    center, ridge = _projection(features, directions, l2, shrinkage)
    along = rows.then(Partial(_project, directions, center), width=len(directions))
    return along, class_sums(along, num_classes), ridge, features


def _project(directions: Directions, center: Array, block: Block) -> Block:
    return block._replace(
        x=jnp.where((block.weight == 0)[:, None], 0, block.x - center) @ directions.T
    )


def _ridge_roots(features: Sums, l2: Any, shrinkage: Any) -> tuple[Array, Array]:
    """The diagonal that regularisation adds to the covariance, as `scale^2 * ridge`."""
    scale = positive_or_one(jnp.maximum(features.spread(), jnp.sqrt(lax.stop_gradient(l2))))
    ridge = (l2 * (1 / scale)) * (1 / scale)
    if shrinkage is not None:
        ridge += shrinkage * features.rescaled(1 / scale).sum(0) / features.total_weight
    return scale, ridge


@compiled
def _projection(
    features: Sums, directions: Directions, l2: Any, shrinkage: Any
) -> tuple[Array, Array]:
    scale, ridge = _ridge_roots(features, l2, shrinkage)
    return features.centred()[0], (directions * scale * ridge) @ (directions * scale).T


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
    whitening = whiten(along, sums, _projected_blend(sums, ridge, shrinkage), "solution")
    return _lifted(_axes(sums, whitening, count=count), directions, features)


@compiled
def _projected_blend(sums: Sums, ridge: Array, shrinkage: Any) -> Blend:
    share = 1.0 if shrinkage is None else 1 - shrinkage
    mix = jnp.full((1, len(sums.counts)), share / sums.total_weight)
    return Blend(variance_floor(), ridge, 0.0, mix)


@compiled
def _lifted(axes: Axes, directions: Directions, features: Sums) -> Axes:
    return axes._replace(
        components=axes.components @ directions,
        center=features.centred()[0],
        sums=features._replace(scatter=None),
    )


def wide_span(rows: AbstractRows, num_classes: int, l2: Any, shrinkage: Any) -> Directions:
    """Directions that span the axes, from few rows: a ridge regression on the class indicators."""
    features = class_sums(rows, num_classes, "diagonal")
    centred, targets, ridge, scale = _indicator_regression(rows.whole(), features, l2, shrinkage)
    return _unscaled(wide.ridge(rows, centred, targets, ridge), scale)


@compiled
def _indicator_regression(
    block: Block, features: Sums, l2: Any, shrinkage: Any
) -> tuple[wide.Centred, Array, Array, Array]:
    centred, priors = wide.centred(block), features.priors
    labels = jnp.arange(len(priors))[:, None]
    # The centred indicators sum to zero, so one of them adds nothing but its rounding errors.
    targets = ((block.y == labels) - priors[:, None]) * centred.roots * (labels != priors.argmax())
    if shrinkage is None:
        return centred, targets, jnp.asarray(l2), jnp.ones_like(centred.center)
    # Shrink the rows toward their class means, and rescale the columns to make the ridge uniform.
    means = features.centred()[1]
    between = means[block.y] * centred.roots[:, None]
    design = between + root(1 - shrinkage) * (centred.design - between)
    scale, ridge = _ridge_roots(features, l2, shrinkage)
    regularised = (l2 > 0) | (shrinkage > 0)
    floor = positive_or_one(jnp.abs(lax.stop_gradient(means)).max(0)) * epsilon() ** 0.5
    scale = jnp.where(regularised, jnp.where(ridge > 0, scale * root(ridge), floor), 1)
    rescaled = wide.Centred(design / scale, centred.center / scale, centred.roots)
    return rescaled, targets, regularised.astype(scale.dtype), scale


@compiled
def _unscaled(directions: Directions, scale: Array) -> Directions:
    return directions / scale
