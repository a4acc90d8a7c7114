"""Exact held-out scores of least squares and LDA, by a rank-one update for each row."""

from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float

from .._backend import epsilon, stop_gradient, xp
from .._core.model import class_scores
from .._core.solution import Solution, conclude, worst
from .._data.design import project
from .._data.rows import AbstractRows, Block
from .._models.least_squares import LeastSquaresClassifier, SquaredError
from .._models.linear import class_weights, indicators, outputs
from .._models.priors import ABSENT
from .._models.tally import tally
from .._numerics import wide
from .._numerics.classes import centred_on, own
from .._numerics.discriminant import within_blend
from .._numerics.eigen import eigh, gram_eigh
from .._numerics.gaussian import class_means
from .._numerics.guarded import positive_or_one, root
from .._numerics.moments import class_sums
from .._numerics.whitening import whiten
from .frame import Frame, frame_of, moments

Updated = tuple[Float[Array, "rows classes"], Bool[Array, " rows"]]
"""The scores, and the rows for which the update has lost its digits."""

# A difference of under this many epsilons of its terms is rounding error.
_CANCELLED = 64


class Weights(NamedTuple):
    """The rows' total weight, and the mean weight of those that have any.

    The loss is a mean, so without a row the penalty weighs less against the others. It is set for
    the loss of a row of the `mean` weight, and corrected if the weights may be `uneven`.
    """

    total: Float[Array, ""]
    mean: Float[Array, ""]
    uneven: bool

    def penalty(self, l2: Any) -> Any:
        """`l2` of a fit to the other rows, as that of a mean over all of them."""
        return l2 * (1 - self.mean / self.total)

    def stretch(self, shares: Float[Array, " axes"], weight: Array) -> Float[Array, "axes rows"]:
        """How each row's own penalty scales the inverse of a matrix, in axes where that matrix is
        diagonal and the `penalty` has these `shares` of it.
        """
        return 1 / (1 + shares[:, None] * ((self.mean - weight) / (self.total - self.mean)))


def divisor(remainder: Array) -> tuple[Array, Array]:
    """`1 - leverage`, NaN if cancellation has left nothing of it; and where it has left little."""
    poison = xp.where(remainder > _CANCELLED * epsilon(), 1, xp.nan)
    return remainder * poison, remainder < 4 * epsilon() ** 0.25


def _with_shares(frame: Frame, l2: Any, weights: Weights) -> tuple[Frame, Float[Array, " axes"]]:
    """The frame turned to make the penalty diagonal, and that diagonal, if the rows need it."""
    if not weights.uneven:
        return frame, xp.zeros(len(frame.matrix))
    shares, axes = eigh(frame.penalty(l2)[:-1, :-1])
    return frame._replace(matrix=axes.T @ frame.matrix), shares


# Least squares


def least_squares(
    rows: AbstractRows, model: LeastSquaresClassifier, l2: Any, weights: Weights
) -> tuple[Updated, Solution]:
    """The held-out residual is `residual / (1 - leverage)`."""
    ridge, use_bias = weights.penalty(l2) / 2, model.use_bias
    found = frame_of(*moments(rows, ridge, use_bias, "density"), use_bias)
    frame, shares = _with_shares(found.model, ridge, weights)
    checked = _class_weights(rows, model, found)

    def products(block: Block, frame: Frame) -> Float[Array, "classes terms"]:
        return (indicators(block, model.num_classes) * block.weight) @ frame.terms(block.x).T

    means = rows.sum(products, frame) / weights.total
    arguments = model, checked.model, weights, frame, xp.pad(shares, (0, 1)), means
    return rows.map(_primal_update, *arguments), checked


def _class_weights(rows: AbstractRows, model: Any, before: Solution | None = None) -> Solution:
    """Each class's weight; NaN if the data is bad."""
    status = tally(rows, model._schema).status()
    status = status if before is None else worst(status, before.status)
    columns = None if before is None else before._columns
    return conclude(class_weights(rows, model.num_classes), xp.zeros(()), status, columns=columns)


def _primal_update(
    block: Block, model: Any, counts: Array, weights: Weights, frame: Frame, *parts: Array
) -> Updated:
    (shares, means), t, z = parts, indicators(block, model.num_classes), frame.terms(block.x)
    solved = z * weights.stretch(shares, block.weight) if weights.uneven else z
    remainder, unsure = divisor(1 - (z * solved).sum(0) * block.weight / weights.total)
    residuals = (t - project(means, solved.T)) / remainder
    return _coded(model, block, residuals, counts, weights), unsure


def _coded(model: Any, block: Block, residuals: Array, counts: Array, weights: Weights) -> Array:
    """The scores, from the held-out residuals of the class indicators."""
    t = indicators(block, model.num_classes)
    priors = (counts[:, None] - t * block.weight) / (weights.total - block.weight)
    family = SquaredError(model.num_classes, priors if model.targets == "fisher" else None)
    return class_scores(family.coded(t - residuals)).T * (1 + 0 * counts.sum())


def wide_least_squares(
    rows: AbstractRows, model: LeastSquaresClassifier, l2: Any, weights: Weights
) -> tuple[Updated, Solution]:
    """With `G` the inverse of the kernel, the held-out residual is `(G t)_i / G_ii`."""
    block, checked, ridge = rows.whole(), _class_weights(rows, model), weights.penalty(l2) / 2
    design, center, roots = wide.centred(block)
    # With these columns beside the rows, the kernel has the ridge in it.
    centring = xp.diag(xp.sign(roots)) - xp.outer(roots, roots)
    design = xp.concatenate([design, xp.asarray(root(ridge) * centring, design.dtype)], 1)
    augmented = wide.Centred(design, xp.pad(center, (0, len(design))), roots)
    half = wide.ridge(augmented, centring, xp.zeros(()))  # `G = half half'`
    # With no penalty, the kernel has no inverse for a row that the others span.
    spanned = (roots > 0) & (1 - roots**2 - (half * design).sum(1) > epsilon() ** 0.5)
    size = stop_gradient(xp.abs(half).max())
    half = solved = half / size
    if weights.uneven:
        values, axes = gram_eigh(half.T)
        half = axes * root(values)
        solved = half * weights.stretch(values * size * ridge * size, block.weight).T
    residuals = (indicators(block, model.num_classes) * roots) @ half @ solved.T
    residuals /= positive_or_one((half * solved).sum(1) * roots) * xp.where(spanned, xp.nan, 1)
    return (_coded(model, block, residuals, checked.model, weights), spanned), checked


# Linear discriminant analysis


def discriminants(
    rows: AbstractRows, model: Any, l2: Any, weights: Weights
) -> tuple[Updated, Solution]:
    """Without a row, its class mean moves away from it, and the scatter loses a rank-one term."""
    sums, ridge = class_sums(rows, model.num_classes), weights.penalty(l2)
    found = frame_of(sums, whiten(rows, sums, within_blend(ridge, None), "density"))
    frame, shares = _with_shares(found.model, ridge, weights)
    means = class_means(sums)
    centroids = frame.matrix @ (means - means.mean(0)).T
    arguments = weights, frame.matrix, shares, means, centroids, sums.counts
    return rows.map(_discriminant_update, *arguments), found


def _discriminant_update(block: Block, weights: Weights, *parts: Array) -> Updated:
    matrix, shares, means, centroids, counts = parts
    z = project(matrix, centred_on(means, block.x, block.y))
    weight, count, mean = block.weight, own(counts, block.y), own(centroids.T, block.y).T
    alone = (weight > 0) & (count - weight <= _CANCELLED * epsilon() * count)
    ratio = xp.where(alone, 0, weight / positive_or_one(xp.where(alone, 1, count - weight)))
    # The scores are measured from the average of the class means, which moves too.
    step, classes = -ratio * z, (counts > 0).sum()
    shift = xp.where(alone, -mean / (classes - 1), step / classes)
    x, moved = mean + z - shift, mean + step - shift
    stretch = weights.stretch(shares, weight) if weights.uneven else xp.ones((len(z), 1))

    def dot(a: Array, b: Array) -> Float[Array, " rows"]:
        return (a * stretch * b).sum(0)

    def with_centroids(a: Array) -> Float[Array, "classes rows"]:
        return centroids.T @ (stretch * a) - dot(shift, a)

    lost, along = ratio * count / weights.total, dot(x, z)
    remainder, unsure = divisor(1 - lost * dot(z, z))

    def score(with_x: Array, with_z: Array, with_itself: Array) -> Array:
        """`m'Q x - m'Q m / 2` by Sherman and Morrison, from the inner products of a mean `m`."""
        update = lost / remainder * with_z * (along - with_z / 2)
        return (with_x - with_itself / 2 + update) * (1 - weight / weights.total)

    lengths = (centroids**2).T @ stretch - 2 * with_centroids(shift) - dot(shift, shift)
    member = block.y == xp.arange(len(counts))[:, None]
    scores = xp.where(
        member,
        score(dot(moved, x), dot(moved, z), dot(moved, moved)),
        score(with_centroids(x), with_centroids(z), lengths),
    )
    left = xp.where(member & alone, 0, counts[:, None] - member * weight)
    scores += xp.where(left == 0, ABSENT, xp.log(positive_or_one(left) / left.sum(0)))
    # The mean of the rest of a class is lost in that of a row that far outweighs them.
    outweighs = (count != weight) & divisor(1 - weight / positive_or_one(count))[1]
    return class_scores(outputs(scores)).T, unsure | outweighs
