"""Exact leave-one-out scores, from one fit and a rank-one update for each row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._backend import attach, compiled, epsilon, is_eager, loop, tracing
from .._core.model import AbstractClassifier, Options, class_scores
from .._core.running import report, run
from .._core.solution import Solution, conclude
from .._data.rows import AbstractRows, Block
from .._fitting.solve import fit
from .._models.lda import LinearDiscriminantAnalysis
from .._models.least_squares import LeastSquaresClassifier
from .._models.linear import class_weights, outputs
from .._models.priors import log_priors
from .._models.tally import Tally, tally
from .._numerics import wide
from .._numerics.covariance import Blend
from .._numerics.discriminant import within_blend
from .._numerics.gaussian import class_means
from .._numerics.guarded import positive_or_one, root
from .._numerics.moments import Sums, class_sums
from .leverage import Frame, narrowed, whitened_frame

Scores = Float[Array, "rows classes"]
Updated = tuple[Scores, Bool[Array, " rows"]]
"""The scores, and the rows for which the update has lost its digits."""


def leave_one_out(model: AbstractClassifier, X: Any, y: Any, *, l2: Any = 0.0) -> Scores:
    """Each row's scores under the model that `solve` fits to all the other rows.

    For least squares, the held-out residual is `residual / (1 - leverage)`. LDA has a like formula.
    So it costs about two fits. The few rows that are almost alone in some direction are refitted.

    Args:
        model: A `LeastSquaresClassifier` or a `LinearDiscriminantAnalysis`. It gives the sizes.
        X: The features.
        y: The labels.
        l2: The penalty of each fit. The scores are differentiable in it.

    Example:
        ```python
        scores = lj.leave_one_out(lj.LinearDiscriminantAnalysis(4, 3), X, y)
        accuracy = (scores.argmax(1) == y).mean()
        ```
    """
    if not isinstance(model, LeastSquaresClassifier | LinearDiscriminantAnalysis):
        raise TypeError(
            "leave_one_out takes a LeastSquaresClassifier or a LinearDiscriminantAnalysis, not a "
            f"{type(model).__name__}. Use cross_validate for other models."
        )
    rows, keywords = model._read(X, y, None, {"l2": l2})
    if rows.size is None:
        raise TypeError("leave_one_out needs X and y as arrays, not as batches.")
    scores, solution = run(_leave_one_out, rows, model, keywords)
    report(solution, model._schema, rows)
    return jax.device_put(scores)


def _leave_one_out(rows: AbstractRows, model: Any, keywords: dict) -> tuple[Scores, Solution]:
    assert rows.size is not None
    # The loss is a mean, so with one row fewer the penalty weighs less against the rows.
    l2 = keywords["l2"] * ((rows.size - 1) / rows.size)
    if isinstance(model, LinearDiscriminantAnalysis):
        rows = narrowed(rows)
        model = LinearDiscriminantAnalysis(rows.width, model.num_classes)
        (scores, unsure), solution = _discriminants(rows, model.num_classes, l2)
    else:
        (scores, unsure), solution = _least_squares(rows, model, l2)
    return _with_refits(rows, model, keywords, scores, unsure), solution


def _divisor(remainder: Array) -> tuple[Array, Array]:
    """`1 - leverage`, NaN if cancellation has left nothing of it; and where it has left little."""
    poison = jnp.where(remainder > 64 * epsilon(), 1, jnp.nan)
    return remainder * poison, remainder < 4 * epsilon() ** 0.25


# Least squares


def _least_squares(
    rows: AbstractRows, model: LeastSquaresClassifier, l2: Any
) -> tuple[Updated, Solution]:
    solution = _checked(class_weights(rows, model.num_classes), tally(rows, model._schema))
    counts = solution.model
    if rows.is_wide:
        block = rows.whole()
        centred, centring, ridge = _augmented(block, l2)
        inverse = wide.ridge(rows, centred, centring, ridge)
        padded = _dual_update(block, model, counts, centred.design, inverse)
        scores, unsure = jax.device_get(padded) if is_eager() else padded
        return (scores[: rows.size], unsure[: rows.size]), solution
    frame = whitened_frame(rows, class_sums(rows, 1), Blend(0.0, l2 / 2)).model
    products = rows.sum(_products, model, frame)
    return rows.map(_primal_update, model, counts, frame, products), solution


@compiled
def _checked(totals: Array, data: Tally) -> Solution[Array]:
    return conclude(totals, jnp.zeros(()), data.status())


def _products(block: Block, model: LeastSquaresClassifier, frame: Frame) -> Array:
    return (model._indicators(block) * block.weight) @ frame.coordinates(block)


def _coded(
    model: LeastSquaresClassifier, t: Array, residuals: Array, counts: Array, total: Any
) -> Scores:
    """The scores, from the held-out residuals of the class indicators `t`."""
    priors = (counts[:, None] - t) / (total - 1)
    return class_scores(model._coded(t - residuals, priors)).T


@tracing
def _primal_update(
    block: Block, model: LeastSquaresClassifier, counts: Array, frame: Frame, products: Array
) -> Updated:
    t, z = model._indicators(block), frame.coordinates(block)
    fitted = (counts[:, None] + products @ z.T) / frame.total
    remainder, unsure = _divisor(1 - frame.leverage(z))
    return _coded(model, t, (t - fitted) / remainder, counts, frame.total), unsure


@compiled
def _augmented(block: Block, l2: Any) -> tuple[wide.Centred, Array, Array]:
    """A design whose kernel is that of the rows plus `l2 / 2`, and the targets that invert it."""
    rows = wide.centred(block)
    centring = jnp.diag(jnp.sign(rows.roots)) - jnp.outer(rows.roots, rows.roots)
    design = jnp.concatenate([rows.design, root(l2 / 2) * centring], 1)
    center = jnp.pad(rows.center, (0, len(design)))
    return wide.Centred(design, center, rows.roots), centring, jnp.zeros((), design.dtype)


@compiled
def _dual_update(
    block: Block, model: LeastSquaresClassifier, counts: Array, design: Array, inverse: Array
) -> Updated:
    """With `G` the inverse of the kernel, the held-out residual is `(G t)_i / G_ii`."""
    t, total = model._indicators(block), block.weight.sum()
    # With no penalty, the kernel has no inverse for a row that the others span.
    spanned = (block.weight > 0) & (1 - 1 / total - (inverse * design).sum(1) > epsilon() ** 0.5)
    inverse /= lax.stop_gradient(jnp.abs(inverse).max())
    residuals = (t @ inverse) @ inverse.T / positive_or_one((inverse * inverse).sum(1))
    poison = jnp.where(spanned | jnp.isnan(counts.sum()), jnp.nan, 1)
    return _coded(model, t, residuals * poison, counts, total), spanned


# Linear discriminant analysis


def _discriminants(rows: AbstractRows, num_classes: int, l2: Any) -> tuple[Updated, Solution]:
    sums = class_sums(rows, num_classes)
    frame = whitened_frame(rows, sums, within_blend(l2, None))
    return rows.map(_discriminant_update, frame.model, *_centroids(sums, frame.model)), frame


@compiled
def _centroids(sums: Sums, frame: Frame) -> tuple[Array, Array]:
    means = class_means(sums)
    return frame.vectors(means - means.mean(0)), sums.counts


@tracing
def _discriminant_update(block: Block, frame: Frame, centroids: Array, counts: Array) -> Updated:
    """Without a row, its class mean moves away from it, and the scatter loses a rank-one term."""
    z, own, others = frame.coordinates(block), centroids[block.y], counts[block.y, None] - 1
    classes = (counts > 0).sum()
    step = -z / positive_or_one(others)
    # The scores are measured from the average of the class means, which moves too.
    shift = jnp.where(others == 0, -own / (classes - 1), step / classes)
    x = own + z - shift
    lost = (others + 1) / positive_or_one(others) / frame.total
    remainder, unsure = _divisor(1 - lost * (z * z).sum(1, keepdims=True))

    def dot(a: Array, b: Array) -> Float[Array, "rows 1"]:
        return (a * b).sum(1, keepdims=True)

    def score(with_x: Array, with_z: Array, with_itself: Array) -> Array:
        """`m'Q x - m'Q m / 2` by Sherman and Morrison, from the inner products of a mean `m`."""
        update = lost / remainder * with_z * (dot(x, z) - with_z / 2)
        return (with_x - with_itself / 2 + update) * (frame.total - 1) / frame.total

    moved = own + step - shift
    own_score = score(dot(moved, x), dot(moved, z), dot(moved, moved))
    other_scores = score(
        x @ centroids.T - dot(x, shift),
        z @ centroids.T - dot(z, shift),
        (centroids**2).sum(1) - 2 * shift @ centroids.T + dot(shift, shift),
    )
    member = block.y[:, None] == jnp.arange(len(counts))
    scores = jnp.where(member, own_score, other_scores) + jax.vmap(log_priors)(counts - member)
    return class_scores(outputs(scores.T)).T, unsure[:, 0]


# Refits


def _with_refits(
    rows: AbstractRows, model: Any, keywords: dict, scores: Scores, unsure: Array
) -> Scores:
    """Replace the `unsure` rows' scores by those of a fit to the other rows."""
    if is_eager():
        scores = np.array(scores)  # pyright: ignore[reportAssignmentType]
        for row in np.flatnonzero(unsure):
            scores[row] = _refit(rows, model, keywords, np.arange(len(scores)) == row)
        return scores
    fixed = lax.stop_gradient((rows, model, keywords))

    def refit_one(state: Updated) -> Updated:
        row = jnp.arange(len(scores)) == state[1].argmax()
        return jnp.where(row[:, None], _refit(*fixed, row), state[0]), state[1] & ~row

    start = lax.stop_gradient(scores), unsure
    return attach(loop(lambda state: state[1].any(), refit_one, start)[0], scores)


def _refit(rows: AbstractRows, model: Any, keywords: dict, row: Any) -> Float[Array, " classes"]:
    fitted = fit(rows.subset(~row), model, Options(), keywords).model
    return rows.subset(row).sum(_total_scores, fitted)


def _total_scores(block: Block, model: AbstractClassifier) -> Float[Array, " classes"]:
    return jnp.where(block.weight[:, None] == 0, 0, model._scores(block.x)).sum(0)
