"""`summary`: standard errors and tests for the coefficients of a maximum-likelihood fit."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._backend import epsilon, is_eager
from .._core.model import Options, replace
from .._core.running import explain, run
from .._core.solution import Status, code, is_failure
from .._data.limits import require_room
from .._data.rows import AbstractRows, Block
from .._fitting.solve import fit
from .._models.expansion import BasisExpansion
from .._models.glm import GLM
from .._models.logistic import LogisticRegression
from .._models.tally import tally
from .._numerics.unported import AbstractFamily, Linear, scores_of
from . import information, student
from .information import Coordinates, Information, Matrix
from .table import RATIOS, Summary

# Past this condition number a Hessian is measured again, in coordinates that it whitens itself.
_CONDITION = 100.0


def summary(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    robust: bool = False,
    feature_names: Iterable[Any] | None = None,
    **keywords: Any,
) -> Summary:
    """The coefficients of an unpenalised fit, with standard errors, tests and intervals.

    Their covariance is `H^-1`, where `H` is the Hessian of the negative log-likelihood. In the
    Gaussian family it is multiplied by the variance `RSS / (N - rank)`.

    Args:
        model: A fitted `LogisticRegression` or `GLM`, or a `BasisExpansion` of one.
        X: The features that it was fitted to, or the batches.
        y: The labels.
        sample_weight: How many times each row counts.
        robust: Use the sandwich `H^-1 (sum of w^2 g g') H^-1`, with `g` a row's gradient. It holds
            for weights `w` that are not counts, and where the family's variance is wrong.
        feature_names: One for each weight. By default, a data frame's columns or `x0, x1, ...`.
        **keywords: A GLM's `offset`.

    Raises:
        ValueError: Unless the model is the unpenalised optimum for these rows, or if the outcomes
            are separable, so that there is none.

    Example:
        ```python
        model = lj.solve(lj.LogisticRegression(4, 2), X, y == 1).model
        print(lj.summary(model, X, y == 1))
        ```
    """
    head, rows, keywords, counts = _read(model, X, y, sample_weight, keywords)
    columns = getattr(X, "columns", None) if head is model else None
    names = _names(columns if feature_names is None else feature_names, rows.width)
    at = information.in_float64(Linear(head.weight, head.bias))
    present = _present(counts, len(at.bias))
    frame, identified = information.coordinates_of(rows)
    found = _curvature(rows, head._family, at, frame, counts, robust=robust)
    _require_optimum(rows, head, keywords, at, found, counts.sum())

    family = getattr(head, "family", "logit" if len(at.bias) == 1 else "softmax")
    loss = max(found.sums.loss - found.decrement / 2, 0)
    total, parameters = float(counts.sum()), len(found.inverse)
    aic, variance, freedom = 2 * (loss + found.sums.constant + parameters), 1.0, math.inf
    if family == "gaussian":
        aic = total * (math.log(4 * math.pi * loss / total) + 1) if loss else -math.inf
        aic += 2 * (parameters + 1)
        if not robust:
            freedom = _residual_freedom(total, parameters)
            variance = 2 * loss / freedom

    known = identified & present[:, None]
    coef = np.where(known, _against_first(np.column_stack([at.bias, at.weight])), np.nan)
    stderr = np.where(known, np.sqrt(variance * _variances(found)), np.nan)
    if family != "softmax":
        coef, stderr = coef[0], stderr[0]
    margin = student.critical(0.05, freedom) * stderr
    with np.errstate(all="ignore"):  # An exact fit has no error, and a ratio may overflow.
        z, ratio = coef / stderr, np.exp(coef) if family in RATIOS else np.full_like(coef, np.nan)
        p_value = student.two_sided(z, freedom)
    return Summary(
        names=names,
        coef=coef,
        stderr=stderr,
        z=z,
        p_value=p_value,
        interval=np.stack([coef - margin, coef + margin], -1),
        odds_ratio=ratio,
        deviance=float(2 * max(loss - found.sums.floor, 0)),
        aic=float(aic),
        family=family,
        robust=bool(robust),
        total_weight=total,
        freedom=freedom,
    )


def _read(
    model: Any, X: Any, y: Any, sample_weight: Any, keywords: dict[str, Any]
) -> tuple[Any, AbstractRows, dict[str, Any], Float[np.ndarray, " classes"]]:
    """The linear model, the rows as it sees them, its keywords, and each class's weight."""
    head = model.head if isinstance(model, BasisExpansion) else model
    if not isinstance(head, LogisticRegression | GLM):
        raise TypeError(
            "summary needs a fitted LogisticRegression or GLM, or a BasisExpansion of one, not "
            f"{type(head).__name__}. From a Solution, pass its model."
        )
    if not is_eager():
        raise TypeError("summary makes a table in Python, so it can't be used under jit or grad.")
    rows, keywords = model._read(X, y, sample_weight, keywords)
    if keywords["l2"] or keywords["l1"]:
        raise ValueError(
            "Standard errors hold only at the unpenalised optimum. Fit with no l2 or l1, and give "
            "summary neither."
        )
    size = head.weight.size + head.bias.size
    require_room("The Hessian", (size, size), "Use fewer features or classes.")
    expanded = rows if head is model else model._expanded(rows)
    counted = run(tally, expanded, head._schema)
    if is_failure(status := counted.status()):
        explain(model._schema, rows)
        raise ValueError(Status[status])
    if not (np.isfinite(head.weight).all() and np.isfinite(head.bias).all()):
        raise ValueError("The model's parameters are not finite: its fit failed.")
    return head, expanded, keywords, np.asarray(counted.counts, float)


def _names(given: Iterable[Any] | None, width: int) -> tuple[str, ...]:
    if given is None:
        return ("bias", *(f"x{column}" for column in range(width)))
    names = [given] if isinstance(given, str) else [str(name) for name in given]
    if len(names) != width:
        raise ValueError(f"feature_names has {len(names)} names, but the model {width} features.")
    return ("bias", *names)


def _present(counts: np.ndarray, outputs: int) -> Bool[np.ndarray, " contrasts"]:
    """Which of the classes that are set against the reference have rows."""
    if outputs > 1 and counts[0] == 0:
        raise ValueError("Class 0 is the reference, but has no rows. Renumber the classes.")
    return counts[1:] > 0 if outputs > 1 else np.ones(1, bool)


def _against_first(per_output: Float[np.ndarray, "outputs ..."]) -> np.ndarray:
    return per_output if len(per_output) == 1 else per_output[1:] - per_output[0]


def _residual_freedom(total: float, parameters: int) -> float:
    if total < parameters + 1:
        raise ValueError(
            f"The rows count for {total:g}, which leaves none to estimate the variance from after "
            f"{parameters} coefficients. If the weights are not counts, pass robust=True."
        )
    return total - parameters


class _Curvature(NamedTuple):
    """The information, and the inverse of its Hessian among the `free` parameters."""

    frame: Coordinates
    sums: Information
    free: Bool[np.ndarray, "outputs coordinates"]
    inverse: Matrix
    condition: float

    @property
    def step(self) -> Float[np.ndarray, "outputs coordinates"]:
        """Newton's step."""
        step = np.zeros(self.free.shape)
        step[self.free] = -self.inverse @ self.sums.gradient[self.free]
        return step

    @property
    def decrement(self) -> float:
        """Twice the loss that the step would gain."""
        return -float((self.step * self.sums.gradient).sum())

    def among_free(self, matrix: Matrix) -> Matrix:
        return matrix[np.ix_(self.free.ravel(), self.free.ravel())]


def _curvature(
    rows: AbstractRows,
    family: AbstractFamily,
    at: Linear,
    frame: Coordinates,
    counts: np.ndarray,
    *,
    robust: bool,
) -> _Curvature:
    # A softmax sees only differences. Holding the largest class still conditions them best.
    outputs, size = len(at.bias), len(frame.matrix) + 1
    moving = (counts > 0) & (np.arange(len(counts)) != counts.argmax()) if outputs > 1 else [True]
    free = np.repeat(np.reshape(moving, (-1, 1)), size, 1)

    def measured(frame: Coordinates) -> _Curvature:
        sums = information.measure(rows, family, at, frame, outer=robust)
        found = _Curvature(frame, sums, free, np.zeros((free.sum(),) * 2), math.inf)
        hessian = found.among_free(sums.hessian)
        # One scale for each output, so that a rare class is not taken for a flat direction.
        scales = np.repeat(np.sqrt(np.diag(hessian).reshape(-1, size).mean(1)), size)
        if not (np.isfinite(hessian).all() and np.isfinite(sums.loss) and scales.all()):
            return found
        values, axes = np.linalg.eigh(hessian / scales / scales[:, None])
        values, axes = np.maximum(values, epsilon() ** 2), axes / scales[:, None]
        return found._replace(inverse=(axes / values) @ axes.T, condition=values[-1] / values[0])

    found = measured(frame)
    if _CONDITION < found.condition < math.inf:
        blocks = found.sums.hessian.reshape(outputs, size, outputs, size)
        return measured(frame.rewhitened(np.einsum("kikj->ij", blocks)))
    return found


def _variances(found: _Curvature) -> Float[np.ndarray, "contrasts terms"]:
    """The diagonal of the coefficients' covariance."""
    outputs, size = found.free.shape
    response = np.zeros((outputs, size, len(found.inverse)))
    response[found.free] = found.inverse
    response = found.frame.coefficients() @ _against_first(response)
    middle = found.among_free(found.sums.hessian if found.sums.outer is None else found.sums.outer)
    return np.maximum(((response @ middle) * response).sum(-1), 0)


def _require_optimum(
    rows: AbstractRows,
    model: Any,
    keywords: dict[str, Any],
    at: Linear,
    found: _Curvature,
    total: float,
) -> None:
    """Raise unless Newton's step would gain next to nothing, and would move no row's score far."""
    frame, family = found.frame, model._family
    # The parameters' own rounding moves the scores by this much.
    rounding = 4 * epsilon() * (abs(at.bias) + abs(at.weight) @ (abs(frame.center) + frame.scale))
    stiffness = np.diag(found.sums.hessian).reshape(found.free.shape).max(1)
    allowed = found.sums.loss * np.clip(2e-4 / total, 1e-7, 1e-6) + stiffness @ rounding**2
    optimal = math.isfinite(found.condition) and found.decrement <= allowed
    if family.quadratic:
        separable = False
    elif optimal:
        flat = found.condition * epsilon() > 0.01
        separable = flat or _runs_away(rows, family, found, 0.1 + float(rounding.max()))
    else:  # Only a fit can tell whether there is an optimum elsewhere.
        fresh = replace(model, weight=0 * np.asarray(model.weight), bias=0 * np.asarray(model.bias))
        separable = code(run(fit, rows, fresh, Options(), keywords).status) == code(
            Status.separable
        )
    if separable:
        raise ValueError(
            "The outcomes are separable, wholly or in part, so the likelihood has no maximum and "
            "there are no standard errors. Drop or merge the features that separate them."
        )
    if not optimal:
        raise ValueError(
            "The model is not the unpenalised optimum for these rows, so standard errors don't "
            "apply. Fit it with solve and no penalty, and give summary the same rows, weights and "
            "offset."
        )


def _runs_away(rows: AbstractRows, family: AbstractFamily, found: _Curvature, far: float) -> bool:
    """Whether a step that gains nothing still moves a score `far`, as it does on separable rows."""
    step: Any = found.step / far
    frame = found.frame
    change = Linear(step[:, :-1] @ frame.matrix / frame.scale, step[:, -1])
    return information.total(rows, _moved, family, change, frame) > 0


def _moved(block: Block, family: AbstractFamily, change: Linear, frame: Coordinates) -> Array:
    return (jnp.abs(scores_of(block, jnp.asarray(frame.center), change)[1]) > 1).sum()
