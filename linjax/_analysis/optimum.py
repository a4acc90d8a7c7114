"""Check that a fit is the maximum of its likelihood, and find that maximum in float64.

A float32 parameter can be further from it than a standard error is, when the counts are large.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from .._backend import epsilon
from .._convex.family import AbstractFamily, Point
from .._convex.problem import predictor, transposed
from .._core.model import Options
from .._core.running import report
from .._core.solution import Status, code, is_failure
from .._data.rows import AbstractRows, Block
from .._fitting.solve import fit
from .._models.linear import as_point
from . import likelihood
from .frame import Frame
from .information import Inverse, Totals, centred, flat, information, parameters, unflat
from .objective import Objective, at_point, head_of, point_of, with_head

# A fit is at the optimum if Newton's step gains under this much log-likelihood, held between these
# shares of the loss, beside what the rounding of its parameters costs.
_LEAST_GAIN, _SHARES = 1e-4, (5e-8, 5e-7)
# On separable rows, a step that gains nothing still moves some score by about 1.
_FAR = 0.1
# After a step that moves a score by more than this, the Hessian is measured again.
_STALE = 1e-4
# A Hessian whose inverse has a relative error past this may be singular.
_SINGULAR = 1e-4


class Fit(NamedTuple):
    """Weighted sums over the rows of the loss, its least value and Pearson's squared residual;
    and the number of rows that have any weight.
    """

    loss: float
    least: float
    pearson: float
    live: float


class Optimum(NamedTuple):
    """The point that Newton's method reaches from a fit, and what was measured there.

    Attributes:
        near: Whether the fit was at that point, up to its rounding.
        steady: Whether the steps and the Hessian rule out separable outcomes.
    """

    point: Point
    frame: Frame
    totals: Totals
    inverse: Inverse
    fit: Fit
    near: bool
    steady: bool


def optimum(
    rows: AbstractRows, objective: Objective, frame: Frame, curved: AbstractFamily
) -> Optimum:
    """Take Newton's step from the objective's point, and a second if that changes the Hessian.

    The Hessian is that of the family `curved`, whose loss is the objective's.
    """
    first, moved = _step(rows, objective, frame, curved)
    if not (first.near and moved > _STALE) or objective.family.quadratic:
        return first
    second = _step(rows, objective._replace(point=first.point), first.frame, curved)[0]
    return second if second.near else first._replace(steady=False)


def _step(
    rows: AbstractRows, objective: Objective, frame: Frame, curved: AbstractFamily
) -> tuple[Optimum, float]:
    """The result of one step, and the most that it moves a row's score."""
    family, point = objective.family, objective.point
    frame, totals, inverse = information(rows, objective._replace(family=curved), frame)
    terms, extras, exact = point.shape[1], family.extras, rows.in_double()

    def newton(gradient: Point) -> tuple[Point, Any]:
        """The step in the frame, and the loss that it gains."""
        half = inverse.root @ flat(gradient, extras)
        return unflat(-half @ inverse.root, terms, extras), half @ half / 2

    # The rows' own precision serves for the Hessian, and to tell how far the step goes.
    rough = parameters(frame._replace(center=0 * frame.center), newton(totals.gradient)[0], extras)
    sums, gradient, moved = exact.reduce(_at_point, _merge, objective, frame, rough)
    ones = np.where(np.arange(len(point)) < len(point) - extras, frame.one, 1)
    step, gain = newton(as_point(gradient[:, :-1] @ frame.matrix.T, gradient[:, -1] * ones))
    fitted = Fit(*sums)
    loss = max(fitted.loss - gain, 0)
    fitted = fitted._replace(loss=loss, pearson=2 * loss if family.quadratic else fitted.pearson)

    excess = gain - abs(totals.loss) * np.clip(_LEAST_GAIN / totals.weight, *_SHARES)
    near = excess <= 0 or excess <= exact.sum(_cost_of_rounding, objective, frame)
    steady = family.quadratic or (moved < _FAR and inverse.inflation * rows.epsilon < _SINGULAR)
    point = point + parameters(frame, step, extras)
    return Optimum(point, frame, totals, inverse, fitted, bool(near), bool(steady)), moved


def _cost_of_rounding(block: Block, objective: Objective, frame: Frame) -> float:
    """The most loss that a few roundings of each parameter could add."""
    family, scores = objective.family, centred(objective, frame, block)[1]
    errors = 4 * epsilon() * predictor(abs(objective.point), abs(block.x), family.extras)
    curvatures = family.diagonal(family.derivatives(scores, block).curvature)
    return (np.abs(curvatures) * errors**2).sum(0) @ block.weight / 2


def _at_point(block: Block, objective: Objective, frame: Frame, change: Point) -> tuple:
    """The sums of `Fit`, the gradient for centred features, and how far `change` moves a score."""
    family, (x, scores), weight = objective.family, centred(objective, frame, block), block.weight
    loss, slope, _ = family.derivatives(scores, block)
    pearson = likelihood.pearson(family, scores, block) if likelihood.is_dispersed(family) else 0
    each = loss, likelihood.least_losses(family, block), pearson
    sums = np.array([*((part * weight).sum() for part in each), (weight > 0).sum()])
    moved = np.abs(predictor(change, x, family.extras)).max()
    return sums, transposed(slope * weight, x, family.extras), moved


def _merge(a: tuple, b: tuple) -> tuple:
    return a[0] + b[0], a[1] + b[1], np.maximum(a[2], b[2])


def require_optimum(found: Optimum, rows: AbstractRows, model: Any, keywords: dict) -> None:
    """Raise unless `found` is the optimum that the model was at."""
    if found.near and found.steady:
        return
    # Only a fit can tell whether there is an optimum at all.
    head = head_of(model)
    solution = fit(rows, with_head(model, at_point(head, 0 * point_of(head))), Options(), keywords)
    if is_failure(solution.status):
        report(solution, model._schema, rows)
    if code(solution.status) == code(Status.separable):
        named = dataclasses.replace(solution, model=model._named(rows.names or model.feature_names))
        raise ValueError(
            "The outcomes are separable, wholly or in part, so the likelihood has no maximum and "
            "there are no standard errors. Drop or merge the features that separate them."
            + named._name_columns(())
        )
    if not found.near:
        raise ValueError(
            "The model is not the unpenalised optimum for these rows, so standard errors don't "
            "apply. Fit it with solve and no penalty, and give summary the same rows, weights and "
            "offset."
        )
