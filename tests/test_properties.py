"""What must hold of a fit on any data. Every data set has one width, so nothing recompiles."""

import dataclasses
import warnings

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from models import CASES, ROWS, THREE
from numpy.testing import assert_allclose

import linjax as lj

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=12, phases=[Phase.generate]
)
seeds = st.integers(0, 2**32 - 1)
orders = st.permutations(range(ROWS)).map(np.array)

# The perceptron's rule depends on the order of the rows, and on the units of the columns.
OPTIMISED = {name: case for name, case in CASES.items() if name != "perceptron"}
# Ordered classes can't be renamed.
CLASSIFIERS = [
    n for n, c in OPTIMISED.items() if hasattr(c.model, "num_classes") and n != "ordinal"
]
CONTINUOUS = [name for name, case in OPTIMISED.items() if case.data[0] is THREE[0]]


def per_column(values):
    return st.lists(values, min_size=4, max_size=4).map(np.array)


def fit(name, X, y, weight=None, **keywords):
    weight = np.ones(len(X)) if weight is None else weight
    return lj.solve(CASES[name].build(len(X)), X, y, sample_weight=weight, **keywords)


def outputs(name, solution, X=None):
    """A fit's outputs on `X`. Axes have no inherent sign, so inner products stand for them."""
    case = CASES[name] if X is None else dataclasses.replace(CASES[name], data=(X, None))
    values = case.outputs(solution.model)
    return values @ values.T / values.shape[1] if name == "nonlinear" else values


def rows_of(name, index):
    return tuple(a if a is None else a[index] for a in CASES[name].data)


def assert_same_fit(name, got, wanted):
    assert_allclose(got.loss, wanted.loss, rtol=1e-4, atol=1e-6)
    assert_allclose(outputs(name, got), outputs(name, wanted), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", OPTIMISED)
@seeded
@given(order=orders)
def test_the_order_of_the_rows_changes_nothing(name, order):
    assert_same_fit(name, fit(name, *rows_of(name, order)), fit(name, *CASES[name].data))


@pytest.mark.parametrize("name", CLASSIFIERS)
@seeded
@given(names=st.permutations(range(3)).map(np.array))
def test_renaming_the_classes_renames_the_scores(name, names):
    X, y = CASES[name].data
    renamed, original = fit(name, X, names[y]), fit(name, X, y)
    assert_allclose(renamed.loss, original.loss, rtol=1e-4)
    scores = [CASES[name].outputs(solution.model) for solution in (renamed, original)]
    assert_allclose(scores[0][:, names], scores[1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CONTINUOUS)
@seeded
@given(
    exponents=per_column(st.floats(-4, 4)),
    signs=per_column(st.sampled_from([-1, 1])),
    shifts=per_column(st.floats(-5, 5)),
)
def test_the_units_and_origin_of_the_columns_change_nothing(name, exponents, signs, shifts):
    X, y = CASES[name].data
    moved = ((X + shifts) * signs * 10**exponents).astype(np.float32)
    got, wanted = outputs(name, fit(name, moved, y), moved), outputs(name, fit(name, X, y))
    assert_allclose(got, wanted, rtol=2e-4, atol=2e-4)


# A table's model has a size for each number of rows, and so would be compiled for each.
@pytest.mark.parametrize("name", [name for name in OPTIMISED if name != "correspondence"])
@seeded
@given(seed=seeds)
def test_weights_equal_repeated_rows(name, seed):
    counts, case = np.random.default_rng(seed).integers(0, 4, ROWS), CASES[name]
    weighted = fit(name, *case.data, counts, **case.keywords)
    repeated = fit(name, *rows_of(name, np.repeat(np.arange(ROWS), counts)), **case.keywords)
    assert_same_fit(name, weighted, repeated)


@pytest.mark.parametrize("scatter", ["pooled", "per_class", "diagonal"])
@seeded
@given(order=orders, cuts=st.sets(st.integers(1, ROWS - 1), max_size=6), seed=seeds)
def test_moments_merge_in_any_order_and_grouping(scatter, order, cuts, seed):
    (X, y), rng = THREE, np.random.default_rng(seed)
    parts = [lj.Moments.of(X[i], y[i], 3, scatter=scatter) for i in np.split(order, sorted(cuts))]
    while len(parts) > 1:
        parts.append(parts.pop(rng.integers(len(parts))) + parts.pop(rng.integers(len(parts))))
    classes = [X[y == k].astype(float) for k in range(3)]
    each = np.stack([len(rows) * np.cov(rows.T, bias=True) for rows in classes])
    within = {"pooled": each.sum(0), "per_class": each, "diagonal": np.diagonal(each, 0, 1, 2)}
    assert_allclose(parts[0].counts, np.bincount(y))
    assert_allclose(parts[0].means, [rows.mean(0) for rows in classes], atol=1e-6)
    assert_allclose(parts[0].within, within[scatter], atol=2e-6 * each.max())


AWKWARD = {
    "constant column": lambda X, y: X * [0, 1, 1, 1] + 3,
    "repeated column": lambda X, y: X[:, [0, 1, 2, 2]],
    "label as a column": lambda X, y: np.column_stack([X[:, :3], y]),
    "outlier": lambda X, y: X * np.where(np.arange(len(X)) == 0, 100, 1)[:, None],
    "ties": lambda X, y: np.round(X / 2),
    "mixed units": lambda X, y: X * [1e-3, 1, 1e3, 1],
}


@st.composite
def awkward_data(draw):
    rng, rows = np.random.default_rng(draw(seeds)), draw(st.integers(6, ROWS))
    y = rng.permutation(np.arange(rows) % draw(st.sampled_from([3, 2])))
    X = rng.standard_normal((rows, 4)) + draw(st.sampled_from([1, 0, 10])) * np.eye(3, 4)[y]
    for change in draw(st.lists(st.sampled_from(list(AWKWARD)), unique=True, max_size=3)):
        X = AWKWARD[change](X, y)
    return X.astype(np.float32), y


def stationarity(name, model, X, y, l2):
    """The largest entry of the loss's gradient, by the textbook, for columns of unit size."""
    X = np.column_stack([X.astype(float), np.ones(len(X))])
    weight = np.asarray(model.weight, float).reshape(-1, 4)
    scores = X @ np.column_stack([weight, np.ravel(model.bias)]).T
    if name == "poisson":
        residuals = np.exp(scores) - y[:, None]
    elif name == "softmax":
        odds = np.exp(scores - scores.max(1, keepdims=True))
        residuals = odds / odds.sum(1, keepdims=True) - np.eye(3)[y]
    else:
        residuals = 2 * (scores - np.eye(3)[y])
    gradient = residuals.T @ X / len(X) + l2 * np.pad(weight, [(0, 0), (0, 1)])
    return np.abs(gradient / np.sqrt((X**2).mean(0) + l2 + 1e-30)).max()


@pytest.mark.parametrize("name", [*CONTINUOUS, "perceptron"])
@settings(seeded, max_examples=30)
@given(data=awkward_data(), l2=st.sampled_from([0.0, 1e-2]))
def test_a_fit_is_finite_and_optimal_or_says_why_not(name, data, l2):
    X, y = data
    y = np.c_[y == 0, y == 1] if name == "multilabel" else y
    keywords = {"max_steps": 5} if name == "perceptron" else {"l2": l2}
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", lj.ConvergenceWarning)
        solution = fit(name, X, y, **keywords)
    assert np.isfinite(solution.loss)
    assert np.isfinite(outputs(name, solution, X)).all()
    reasons = [] if solution.converged else [lj.Status[solution.status]]
    assert [str(warning.message).split(" The columns")[0] for warning in said] == reasons
    if solution.converged and name in ("least_squares", "softmax", "poisson"):
        assert stationarity(name, solution.model, X, y, l2) < 1e-4
