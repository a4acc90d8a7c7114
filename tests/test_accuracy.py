"""Default float32 fits against float64 on the same data, at the documented error bounds."""

import json

import numpy as np
import oracles
import pytest
from data import blobs, mixing, reference, reference_path
from routes import both_back_ends

import linjax as lj

X, Y = blobs(1000, 4, 3)
SHUFFLE = np.random.default_rng(0).permutation(len(X))
DUMMIES = np.eye(3)[np.arange(len(X)) % 3]

# Each case: the features, and the error allowed on top of the base error.
CASES = {
    "sorted by class": (X, 0),
    "scaled by 1e-20 to 1e20": (X * [1e-20, 1e-7, 1e7, 1e20], 0),
    "duplicate column": (np.c_[X[:, :3], X[:, 0]], 0),
    "constant column": (np.c_[X[:, :3], np.full(len(X), 0.1)], 0),
    "full dummy coding": (np.c_[X[:, 0] * 1e4, DUMMIES], 0),
    **{f"condition {c:g}": (X @ mixing(4, c), 1e-7 * c) for c in (10, 30, 100, 1e3, 1e4, 1e5)},
    **{f"offset {r:g}": (X + r, 1e-6 * r) for r in (1e2, 1e4, 1e5)},
}


def least_squares(X, y, classes, solve=lj.solve):
    model = solve(lj.LeastSquaresClassifier(X.shape[1], classes), X, y).model
    expected = oracles.least_squares_scores(X, y, classes)
    return np.abs(model(X)[:, -expected.shape[1] :] - expected).max()


def fisher(X, y, classes, solve=lj.solve):
    model = solve(lj.FisherDiscriminant(X.shape[1], classes), X, y).model
    return np.abs(
        model.predict_proba(X) - oracles.lda_probabilities(oracles.white(X), y, classes)
    ).max()


def logistic(X, y, classes, solve=lj.solve):
    solution = solve(lj.LogisticRegression(X.shape[1], classes), X, y)
    assert solution.converged
    return np.abs(
        solution.model.predict_proba(X) - oracles.logistic_probabilities(X, y, classes)
    ).max()


@both_back_ends
@pytest.mark.parametrize("error", [least_squares, fisher, logistic])
@pytest.mark.parametrize("case", CASES)
def test_hard_columns(case, error, solve):
    features, extra = CASES[case]
    assert error(features.astype(np.float32), Y, 3, solve) < 5e-6 + extra


@both_back_ends
@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("condition", [1, 1e3])
def test_quasi_newton(classes, condition, solve):
    features, y = blobs(40_000 // classes, 60, classes, shift=1.0)
    features = (features @ mixing(60, condition)).astype(np.float32)
    assert logistic(features, y, classes, solve) < 5e-5 + 1e-7 * condition


@pytest.mark.parametrize(
    ("error", "bound"), [(least_squares, 5e-6), (fisher, 5e-6), (logistic, 5e-5)]
)
def test_one_positive_in_ten_thousand(error, bound):
    features = np.random.default_rng(0).standard_normal((200_000, 4), dtype=np.float32)
    y = (np.arange(len(features)) % 10_000 == 0).astype(int)
    features[:, 0] += 2 * y
    assert error(features, y, 2) < bound


@pytest.mark.parametrize(
    ("model", "bound"),
    [
        (lj.LeastSquaresClassifier, 5e-6),
        (lj.FisherDiscriminant, 5e-6),
        (lj.LogisticRegression, 5e-5),
    ],
)
def test_twenty_million_rows(model, bound):
    """The rows are copies of a few, so the fit is theirs; copies also line rounding errors up."""
    few, y = (X[SHUFFLE] + 3).astype(np.float32), Y[SHUFFLE]
    fitted = lj.solve(model(4, 3), np.tile(few, (6667, 1)), np.tile(y.astype(np.int8), 6667)).model
    if model is lj.LeastSquaresClassifier:
        actual, expected = fitted(few), oracles.least_squares_scores(few, y, 3)
    elif model is lj.FisherDiscriminant:
        actual, expected = (
            fitted.predict_proba(few),
            oracles.lda_probabilities(oracles.white(few), y, 3),
        )
    else:
        actual, expected = fitted.predict_proba(few), oracles.logistic_probabilities(few, y, 3)
    assert np.abs(actual - expected).max() < bound


@both_back_ends
@pytest.mark.parametrize("duplicate", [False, True])
def test_a_column_that_marks_one_class_leaves_the_others_as_they_were(duplicate, solve):
    features = np.c_[X[:, :2], X[:, 0 if duplicate else 2], Y == 2].astype(np.float32)
    model = solve(lj.FisherDiscriminant(4, 3), features, Y).model
    expected = oracles.lda_probabilities(features.astype(float), Y, 3, l2=1e-9)
    assert np.abs(model.predict_proba(features) - expected).max() < 1e-3


@pytest.mark.parametrize(("name", "digits"), [("longley", 13), ("filip", 7)])
def test_nist_certified_coefficients(name, digits, x64):
    table = reference(name)
    certified = json.loads(reference_path("nist_certified.json").read_text())[name]
    y = table.pop("y")
    features = table.to_numpy() ** np.arange(1, certified["degree"] + 1)
    model = lj.solve(lj.GLM(features.shape[1], family="gaussian"), features, y).model
    np.testing.assert_allclose(
        np.r_[model.bias, model.weight[0]], certified["coef"], rtol=10.0**-digits
    )
