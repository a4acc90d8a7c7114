"""Leave-one-out scores, from one fit and an update for each row."""

import dataclasses
from typing import Any

from jaxtyping import Array, Float

from .._backend import attach, known, loop, scan, stop_gradient, xp
from .._convex.problem import predictor, scores_of
from .._core.keywords import in_range
from .._core.model import Options, replace
from .._core.running import report, run
from .._core.solution import Solution
from .._data.design import finite_rows, gram, zeroed
from .._data.names import aligned
from .._data.rows import AbstractRows, Block
from .._fitting.solve import fit, with_keywords_checked
from .._models.convex import AbstractConvexModel
from .._models.lda import LinearDiscriminantAnalysis
from .._models.least_squares import LeastSquaresClassifier
from . import rank_one
from .frame import Frame, frame_of, moments
from .information import (
    Matrix,
    centred,
    flat,
    in_blocks_for,
    information,
    row_hessians,
    score_covariances,
    unflat,
)
from .leverage import narrowed
from .objective import (
    Objective,
    extras_of,
    head_of,
    head_rows,
    objective_of,
    point_of,
    require_smooth,
    shown_scores,
)
from .rank_one import Updated, Weights, divisor

Scores = Float[Array, "rows classes"]


def leave_one_out(
    model: Any, X: Any, y: Any, *, sample_weight: Any = None, **keywords: Any
) -> Scores:
    """Each row's scores, offsets included, under the model that `solve` fits to the other rows.

    For least squares, the held-out residual is exactly `residual / (1 - leverage)`, and LDA has a
    like formula. For a smooth convex loss, the other rows' fit is approximated by one Newton step
    from the fit to all. The few rows that are almost alone in some direction are refitted.

    Args:
        model: Least squares, LDA, logistic regression, a `GLM` or another model of a smooth convex
            loss; or a `BasisExpansion` of one. It gives the sizes.
        X: The features.
        y: The labels.
        sample_weight: How many times each row counts. A row is left out with all its weight.
        **keywords: Those of each fit, such as `l2` and `offset`. The scores are differentiable.

    Example:
        ```python
        scores = lj.leave_one_out(lj.LogisticRegression(4, 3), X, y, l2=1e-2)
        accuracy = (scores.argmax(1) == y).mean()
        ```
    """
    head = head_of(model)
    if not isinstance(
        head, (LeastSquaresClassifier, LinearDiscriminantAnalysis, AbstractConvexModel)
    ):
        raise TypeError(
            "leave_one_out takes least squares, LDA and the models of a smooth convex loss, not a "
            f"{type(head).__name__}. Use cross_validate for other models."
        )
    rows, checked = model._read(aligned(X, model.feature_names), y, sample_weight, keywords)
    if rows.size is None:
        raise TypeError("leave_one_out needs X and y as arrays, not as batches.")
    require_smooth("leave_one_out", checked, "Use cross_validate.")
    if checked.get("shrinkage") is not None:
        raise ValueError("leave_one_out has no update for shrinkage. Use l2, or cross_validate.")
    scores, solution = run(_leave_one_out, rows, model, checked, sample_weight is not None)
    report(solution, model._schema, rows)
    return scores


def _leave_one_out(
    given: AbstractRows, model: Any, keywords: dict, uneven: bool
) -> tuple[Scores, Solution]:
    rows, head, l2 = head_rows(model, given).retained(), head_of(model), keywords["l2"]
    total, live = rows.sum(lambda b: (b.weight.sum(), (b.weight > 0).sum(dtype=b.weight.dtype)))
    weights = Weights(total, stop_gradient(total / live), uneven)
    # Under one penalty for all features, the fits lie in the span of the rows.
    few, use_bias = rows.is_wide and xp.ndim(l2) == 0, getattr(head, "use_bias", True)
    if isinstance(head, LeastSquaresClassifier) and few and use_bias:
        update = rank_one.wide_least_squares
    else:
        update = rank_one.discriminants if _is_lda(head) else rank_one.least_squares
        if few:
            rows = narrowed(rows, use_bias)
            head = _resized(head, rows.width)
    if isinstance(head, AbstractConvexModel):
        (scores, unsure), solution = _newton_steps(rows, head, keywords, weights)
        head = stop_gradient(solution.model)
    else:
        (scores, unsure), solution = update(rows, head, l2, weights)
    scores = _with_refits(rows, head, keywords, scores, unsure)
    if uneven:
        scores = _with_deleted(given, model, keywords, scores, live < len(scores))
    return scores * xp.where(in_range(keywords), 1, xp.nan), with_keywords_checked(
        solution, keywords
    )


def _is_lda(head: Any) -> bool:
    return isinstance(head, LinearDiscriminantAnalysis)


def _resized(head: Any, width: int) -> Any:
    if _is_lda(head):
        return LinearDiscriminantAnalysis(width, head.num_classes)
    return replace(head, weight=xp.zeros((*head.weight.shape[:-1], width)))


# One Newton step


def _newton_steps(
    rows: AbstractRows, head: Any, keywords: dict, weights: Weights
) -> tuple[Updated, Solution]:
    keywords = keywords | {"l2": weights.penalty(keywords["l2"])}
    solution = fit(rows, head, Options(), keywords)
    objective = objective_of(solution.model, rows, keywords)
    family, point, l2, use_bias = objective
    start = frame_of(*moments(*stop_gradient((rows, l2)), use_bias, "preconditioner"), use_bias)
    frame, _, inverse = information(rows, objective, start.model)
    covariance = gram(inverse.root)
    # The step that the coefficients take as the penalty loses the weight of one row.
    slopes = xp.pad((l2 * point[:, :-1]) @ frame.matrix.T, ((0, 0), (0, 1)))
    slopes = flat(slopes, family.extras) * weights.total / (weights.total - weights.mean)
    relief = unflat(covariance @ slopes, point.shape[1], family.extras)
    rows = in_blocks_for(rows, max(len(covariance), len(point) ** 2))
    scores, unsure = rows.map(_newton_step, objective, frame, covariance, relief, weights.mean)
    return (shown_scores(solution.model, scores.T).T, unsure), solution


def _newton_step(
    block: Block, objective: Objective, frame: Frame, covariance: Matrix, relief: Array, mean: Array
) -> Updated:
    """`s + (I - w V C)^-1 w V g`, for a row's scores `s`, their covariance `V` under the inverse
    Hessian, and its weight `w`, slope `g` and curvature `C`.
    """
    family, (x, scores) = objective.family, centred(objective, frame, block)
    z, found, weight = frame.centred_terms(x), family.derivatives(scores, block), block.weight
    spread = score_covariances(covariance, z, family.extras) * weight
    step = xp.einsum("kjn,jn->kn", spread, found.slope)
    step += (weight - mean) * predictor(relief, z[:-1].T, family.extras)
    leverage = xp.einsum("kjn,jln->kln", spread, row_hessians(family, found))
    step, unsure = _solved(xp.eye(len(step), dtype=step.dtype)[..., None] - leverage, step)
    return (scores + step).T, unsure


def _solved(matrices: Float[Array, "size size rows"], right: Float[Array, "size rows"]) -> Updated:
    """Solve each row's system by Gauss and Jordan's elimination, and flag a small pivot."""

    def eliminate(work: Array, k: Any) -> tuple[Array, Array]:
        pivot, small = divisor(work[k, k])
        line = work[k] / pivot
        is_line = (xp.arange(len(work)) == k)[:, None, None]
        return xp.where(is_line, line, work - work[:, k, None] * line).astype(work.dtype), small

    work = xp.concatenate([matrices, right[:, None]], 1)
    work, small = scan(eliminate, work, xp.arange(len(work)))
    return work[:, -1], small.any(0)


# Refits


def _with_refits(
    rows: AbstractRows, model: Any, keywords: dict, scores: Scores, unsure: Array
) -> Scores:
    """Replace the `unsure` rows' scores by those of a fit to the other rows."""
    rows, model, keywords = stop_gradient((rows, model, keywords))

    def refit_one(state: Updated) -> Updated:
        row = xp.arange(len(scores)) == state[1].argmax()
        fitted = fit(rows.subset(~row), model, Options(), keywords).model
        refitted = rows.subset(row).sum(_sum_of_scores, fitted)
        return xp.where(row[:, None], refitted, state[0]), state[1] & ~row

    start = stop_gradient(scores), unsure
    return attach(loop(lambda state: state[1].any(), refit_one, start)[0], lambda: scores)


def _scores(block: Block, head: Any) -> Scores:
    if not isinstance(head, AbstractConvexModel):
        return head._scores(block.x)
    return shown_scores(head, scores_of(point_of(head), block, extras_of(head))).T


def _sum_of_scores(block: Block, head: Any) -> Float[Array, " classes"]:
    return zeroed(block.weight == 0, _scores(block, head)).sum(0)


def _with_deleted(
    rows: Any, model: Any, keywords: dict, scores: Scores, any_deleted: Array
) -> Scores:
    """A row of weight 0 is in no fit, and gets the scores of the fit to all the others."""
    if known(~any_deleted):
        return scores
    raw = dataclasses.replace(rows, stages=())
    deleted, finite = raw.map(lambda block: (block.weight == 0, finite_rows(block.x)))
    head = head_of(fit(rows, model, Options(), keywords).model)
    fitted = head_rows(model, raw.then(_features_alone)).map(_scores, head)
    return xp.where(deleted[:, None], xp.where(finite[:, None], fitted, xp.nan), scores)


def _features_alone(block: Block) -> Block:
    return Block(zeroed(~finite_rows(block.x), block.x), offset=block.offset)
