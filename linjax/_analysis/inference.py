"""`summary`: standard errors and tests for the coefficients of a maximum-likelihood fit."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any, Literal

import jax
import numpy as np
import scipy.special
from jaxtyping import Bool

from .._backend import epsilon, is_eager, on_host
from .._core.running import report, run
from .._data.names import aligned
from .._data.rows import AbstractRows
from .._data.schema import Classes
from .._data.sharded import replicated
from .._models.families import CumulativeLogit, Softmax
from .._models.linear import class_weights
from .._numerics.moments import Sums
from .._numerics.whitening import Whitening
from . import likelihood, sandwich
from .frame import frame_of, moments
from .information import parameters, unflat
from .objective import (
    head_of,
    head_rows,
    objective_of,
    shown_terms,
    term_names,
)
from .optimum import optimum, require_optimum
from .table import RATIOS, Summary


def summary(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    robust: bool | Literal["counts"] = False,
    clusters: Any = None,
    level: float = 0.95,
    feature_names: Iterable[Any] | None = None,
    **keywords: Any,
) -> Summary:
    """The coefficients of an unpenalised fit, with standard errors, tests and intervals.

    Their covariance is `H^-1`, where `H` is the Hessian of the negative log-likelihood. In the
    Gaussian, gamma and Tweedie families it is multiplied by Pearson's estimate of the dispersion.

    Args:
        model: A fitted `LogisticRegression`, `OrdinalRegression` or `GLM`; a `BasisExpansion` of
            one; or one's estimator from `linjax.sklearn`.
        X: The features that it was fitted to, or the batches.
        y: The labels.
        sample_weight: How many times each row counts.
        robust: Use the sandwich `H^-1 (sum of w^2 g g') H^-1`, with `g` a row's gradient. It holds
            for weights `w` that are not counts, and where the family's variance is wrong. For
            weights that count repeated rows, `"counts"` has `w` in place of `w^2`.
        clusters: A label for each row. The errors then allow for dependence within a cluster.
        level: The probability that an interval covers its coefficient.
        feature_names: One for each weight. By default, a data frame's columns or `x0, x1, ...`.
        **keywords: The fit's `offset`.

    Raises:
        ValueError: Unless the model is the unpenalised optimum for these rows, or if the outcomes
            are separable, so that there is none.

    Example:
        ```python
        model = lj.solve(lj.LogisticRegression(4, 2), X, y == 1).model
        print(lj.summary(model, X, y == 1))
        ```
    """
    if not is_eager():
        raise TypeError("summary makes a table in Python, so it can't be traced. Use posterior.")
    if robust not in (False, True, "counts"):
        raise ValueError(f'robust must be True, False or "counts", not {robust!r}.')
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
    classes, precision = None, contextlib.nullcontext()
    if hasattr(model, "_as_fitted"):
        estimator, model = model, model._fitted()
        likelihood.name_of(head_of(model))
        X, y, sample_weight = estimator._as_fitted(X, y, sample_weight)
        keywords |= {k: v for k, v in estimator._keywords().items() if k in model._keywords}
        classes, precision = getattr(estimator, "_model_classes", None), estimator._core()
    head = head_of(model)
    family, parameter = likelihood.name_of(head)
    if classes is None and isinstance(labels := head._schema.labels, Classes):
        classes = np.arange(labels.count)
    classes = None if classes is None else tuple(classes.tolist())
    X, y, sample_weight = map(_to_host, (aligned(X, model.feature_names), y, sample_weight))
    keywords = {name: _to_host(value) for name, value in keywords.items()}
    with precision, on_host():
        rows, checked = model._read(X, y, sample_weight, keywords)
        if np.any(checked["l2"]) or checked.get("l1") is not None:
            raise ValueError(
                "Standard errors hold only at the unpenalised optimum. Fit with no l2 or l1, and "
                "give summary neither; or use posterior."
            )
        if feature_names is None and head is model:
            feature_names = _names_of(X, rows.names or model.feature_names)
        names = term_names(head, _read_names(feature_names, head.weight.shape[-1]), classes)
        coef, covariance, facts = run(_estimate, rows, model, checked, robust, clusters)

    freedom = facts.pop("freedom")
    stderr = np.sqrt(np.abs(np.diag(covariance))).reshape(coef.shape)
    margin = -scipy.special.stdtrit(freedom, (1 - level) / 2) * stderr
    with np.errstate(all="ignore"):  # An exact fit has no error, and a ratio may overflow.
        z, ratio = coef / stderr, np.exp(coef) if family in RATIOS else np.full_like(coef, np.nan)
    return Summary(
        names=names,
        coef=coef,
        stderr=stderr,
        z=z,
        p_value=2 * scipy.special.stdtr(freedom, -np.abs(z)),
        interval=np.stack([coef - margin, coef + margin], -1),
        odds_ratio=ratio,
        aic=2 * (facts["parameters"] - facts["log_likelihood"]),
        family=family,
        robust=bool(robust) or clusters is not None,
        freedom=freedom,
        covariance=covariance,
        level=float(level),
        classes=classes,
        _parameter=parameter,
        _intercepts=len(names) - head.weight.shape[-1],
        **facts,
    )


def _to_host(value: Any) -> Any:
    """The table needs float64, which only the host is sure to have."""
    return np.asarray(replicated(value)) if isinstance(value, jax.Array) else value


def _names_of(X: Any, read: tuple[str, ...] | None) -> Iterable[Any] | None:
    """A pandas frame's columns may have numbers for names, which a model doesn't keep."""
    return X.columns if read is None and hasattr(X, "iloc") else read


def _read_names(given: Iterable[Any] | None, width: int) -> list[str] | None:
    if given is None:
        return None
    names = [given] if isinstance(given, str) else [str(name) for name in given]
    if len(names) != width:
        raise ValueError(f"feature_names has {len(names)} names, but the model {width} features.")
    return names


def _estimate(
    given: Any, model: Any, keywords: dict, robust: Any, clusters: Any
) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """The coefficients, their covariance, and the numbers that describe the whole fit."""
    head, rows = head_of(model), head_rows(model, given)
    objective, plain = objective_of(head, rows, keywords), not robust and clusters is None
    family, use_bias = objective.family, objective.use_bias
    sums, whitening = moments(rows, 0.0, use_bias, "preconditioner")
    frame = report(frame_of(sums, whitening, use_bias), model._schema, given).model
    codes = None if clusters is None else sandwich.read_clusters(clusters, given.known_size)
    if not np.isfinite(objective.point).all():
        raise ValueError("The model's parameters are not finite: its fit failed.")
    labels = likelihood.without_features(given.in_double()).retained()
    _require_classes(labels, family)
    found = optimum(rows, objective, frame, likelihood.for_errors(family) if plain else family)
    require_optimum(found, given, model, keywords)

    present, total = found.totals.counts > 0, float(found.totals.weight)
    functions = present.sum() - family.shift_invariant - family.extras
    rank = int(functions * frame.rank + family.extras)
    # Weights that are not counts have no scale, so then the rows themselves are counted.
    size = total if plain or robust == "counts" else found.fit.live
    dispersed = likelihood.is_dispersed(family)
    dispersion = found.fit.pearson / total * size / _spare_rows(size, rank) if dispersed else 1.0

    def shown(points: Any) -> Any:
        against_first = points[..., 1:, :] - points[..., :1, :]
        return shown_terms(head, against_first if family.shift_invariant else points)

    root, objective, count = found.inverse.root, objective._replace(point=found.point), None
    response = unflat(root, found.point.shape[1], family.extras)
    response = shown(parameters(found.frame, response, family.extras)).reshape(len(root), -1)
    if plain:
        covariance = response.T @ response * dispersion
    else:
        exact: Any = rows.in_double()
        if codes is None:
            middle = sandwich.row_products(exact, objective, found.frame, robust == "counts")
        else:
            middle, count = sandwich.cluster_products(exact, objective, found.frame, codes)
            middle *= count / (count - 1) * (size - 1) / _spare_rows(size, rank)
        response = root.T @ response
        covariance = response.T @ middle @ response
    coef = shown(np.where(_identified(sums, whitening) & present[:, None], found.point, np.nan))
    covariance = np.asarray(covariance + covariance.T) / 2 + 0 * np.outer(coef, coef)

    loss, least = found.fit.loss, found.fit.least
    null_loss = likelihood.null_loss(labels, family, total)
    # The Gaussian likelihood is taken at the variance that maximises it.
    scale = 2 * loss / total if family.quadratic else dispersion
    log_likelihood = likelihood.log_likelihood(labels, family, loss, scale) if scale else math.inf
    facts = {
        "deviance": float(2 * max(loss - least, 0)),
        "null_deviance": float(2 * max(null_loss - least, 0)),
        "log_likelihood": float(log_likelihood),
        "dispersion": float(dispersion),
        "parameters": rank + dispersed,
        "total_weight": total,
        "freedom": total - rank if plain and family.quadratic else math.inf,
        "clusters": count,
    }
    return coef if family.shift_invariant else coef[0], covariance, facts


def _require_classes(labels: AbstractRows, family: Any) -> None:
    """Raise if a class has no rows, and the coefficients are measured from it."""
    if isinstance(family, Softmax | CumulativeLogit):
        absent = np.flatnonzero(class_weights(labels, family.num_classes) == 0)
        if len(absent) and isinstance(family, CumulativeLogit):
            raise ValueError(
                f"Class {absent[0]} has no rows to place a threshold. Renumber the classes."
            )
        if 0 in absent:
            raise ValueError("Class 0 is the reference, but has no rows. Renumber the classes.")


def _spare_rows(total: float, rank: int) -> float:
    if total < rank + 1:
        raise ValueError(
            f"The rows count for {total:g}, which leaves none to estimate the variance from after "
            f"{rank} coefficients. If the weights are not counts, pass robust=True."
        )
    return total - rank


def _identified(sums: Sums, whitening: Whitening) -> Bool[np.ndarray, " terms"]:
    """The terms that no null direction moves by more than the direction's own error."""
    null, offsets = whitening.null, sums.means[0] / whitening.scale
    moved, sizes = np.linalg.norm(null, axis=0), np.maximum(np.abs(offsets), 1)
    rounding = 4 * epsilon() * np.linalg.norm(sizes * moved)
    inflation = np.linalg.norm(whitening.factor[0] @ whitening.keep, axis=0)
    error = np.maximum(epsilon() ** 0.6, rounding * inflation)
    tied = moved > np.minimum(error, 0.01)
    return ~np.append(tied, np.linalg.norm(null @ (offsets * tied)) > (error * tied) @ sizes)
