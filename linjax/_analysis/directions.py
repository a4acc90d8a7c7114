"""Directions that separate two classes: the difference of means, and that of any criterion."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from .._backend import call_on_host, is_eager, xp
from .._core.geometry import Hyperplane
from .._core.running import report, run
from .._core.solution import Solution, conclude, sums_status
from .._data.inputs import read_rows
from .._data.rows import AbstractRows
from .._data.schema import Classes, Schema
from .._fitting.solve import solve
from .._models.criterion import Criterion, CriterionDiscriminant, evaluate
from .._numerics.moments import class_sums
from .leverage import as_matrix


def mean_difference(X: Any, y: Any, *, sample_weight: Any = None) -> Float[Array, " features"]:
    """The unit vector from the mean of class 0 to the mean of class 1.

    It moves the projected means furthest apart, but ignores the spread of the classes, so they may
    overlap along it far more than along Fisher's direction.

    Example:
        ```python
        direction = lj.mean_difference(X, y == 2)
        ```
    """
    x = as_matrix(X)
    schema = Schema(x.shape[1], Classes(2), sparse=True)
    rows = read_rows(schema, x, y, sample_weight)
    direction = report(run(_unit_gap, rows), schema, rows).model
    if is_eager() and np.isnan(np.asarray(direction)).any():
        raise ValueError("The two classes have the same mean, so it gives no direction.")
    return direction


def _unit_gap(rows: AbstractRows) -> Solution[Array]:
    sums = class_sums(rows, 2, "diagonal")
    means = sums.centred()[1]
    return conclude(Hyperplane(means[1] - means[0], 0.0).normal, xp.zeros(()), sums_status(sums))


def discriminant_analysis(
    criterion: Criterion, X: Any, y: Any, *, sample_weight: Any = None, **keywords: Any
) -> Solution[CriterionDiscriminant]:
    """The linear function `f` of two classes at which `criterion(m1, v1, m2, v2)` is stationary.

    `m1` and `v1` are the mean and variance of `f(x)` in the positive class, label 1; `m2` and `v2`
    are those of label 0. Whatever the criterion `h`, the weight is a multiple of

    `(s S_1 + (1 - s) S_2)^-1 (mean_1 - mean_2)`, where `s = h_v1 / (h_v1 + h_v2)`.

    `s` comes from autodiff, and in general depends on the weight, so it is found as a fixed point.
    Where `h` leaves the length free, `f` has unit variance within the classes. Where it leaves the
    threshold free, that is Bayes' for two Gaussians of this variance.

    Args:
        criterion: A JAX function of four numbers, to be maximised or minimised.
        X: The features.
        y: Labels 0 and 1.
        sample_weight: How many times each row counts.
        **keywords: `l2`, which adds `l2 I` to both covariances; `solve`'s `max_steps` and `tol`.

    Returns:
        A solution whose `loss` is `-h`, and whose model is a linear classifier with `s` as `share`.

    Example:
        ```python
        def criterion(m1, v1, m2, v2):
            return (m1 - m2) / (jnp.sqrt(v1) + jnp.sqrt(v2))

        model = lj.discriminant_analysis(criterion, X, y == 2).model
        labels = model.predict(X)
        ```
    """
    if not callable(criterion):
        raise TypeError(f"criterion must be a function h(m1, v1, m2, v2), not {criterion!r:.80}.")
    x = as_matrix(X)
    if is_eager():
        _require_variances(criterion)
    model = CriterionDiscriminant(x.shape[1], criterion)
    return solve(model, x, y, sample_weight=sample_weight, **keywords)


def _require_variances(criterion: Criterion) -> None:
    """Refuse a function that isn't one number, or that has no `s` at some ordinary moments."""
    slopes = call_on_host(evaluate, criterion, np.array([-0.4, 0.7]), np.array([0.9, 1.1]))[1][1]
    if np.asarray(slopes).sum() == 0:
        raise ValueError(
            "The criterion must depend on the variances: s = h_v1 / (h_v1 + h_v2) is undefined. "
            "For the means alone, use mean_difference."
        )
