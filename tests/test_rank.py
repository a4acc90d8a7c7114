"""Dependent columns: the shortest solution by every route, or an error that names the columns."""

import jax
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from routes import batches, both_back_ends, eager, every_route, jit

import linjax as lj

LEAST_SQUARES, FISHER, LDA = (
    lj.LeastSquaresClassifier,
    lj.FisherDiscriminant,
    lj.LinearDiscriminantAnalysis,
)
ROWS, WIDTH = 3000, 4


def shortest(X, y):
    X = np.float64(X)
    return np.linalg.lstsq(X - X.mean(0), 2.0 * y - 1, rcond=1e-11)[0]


def graded(rows, width, seed):
    """Whole numbers in units from 1e-3 to 1e3, so that float32 holds their sums exactly."""
    rng = np.random.default_rng(seed)
    return np.round(8 * rng.standard_normal((2, rows, width))) * 2.0 ** np.round(
        rng.normal(0, 3.6, width).clip(-9, 9)
    )


@every_route
@pytest.mark.parametrize("seed", range(3))
def test_few_rows_in_graded_units_give_the_shortest_weights(solve, seed):
    (X, new), y = graded(60, 400, seed), np.arange(60) % 2
    model = solve(LEAST_SQUARES(400, 2), np.float32(X), y).model
    expected = (new - X.mean(0)) @ shortest(X, y)
    assert_allclose(model(new)[:, 1], expected, atol=2e-3)


@pytest.mark.parametrize("kind", [FISHER, LDA])
@pytest.mark.parametrize("solve", [eager, batches], ids=["host", "batches"])
def test_discriminants_of_few_rows_label_as_the_shortest_weights_do(kind, solve):
    (X, new), y = graded(60, 400, 0), np.arange(60) % 2
    model = solve(kind(400, 2), np.float32(X), y).model
    assert (model.predict(new) == ((new - X.mean(0)) @ shortest(X, y) > 0)).all()


@every_route
@pytest.mark.parametrize(
    "units", [(1, 1, 1), (2**9, 2**-3, 1), (2**-8, 2**-8, 2**12), (1, 2**10, 2**-9)]
)
def test_a_total_column_gets_its_share_of_the_weight(solve, units):
    rng = np.random.default_rng(0)
    z = np.round(8 * rng.standard_normal((ROWS, 3)))
    y = (z.sum(1) + 8 * rng.standard_normal(ROWS) > 0).astype(int)
    X = np.c_[z * units, (z * units)[:, :2].sum(1)]
    expected = shortest(X, y)
    weight = solve(LEAST_SQUARES(WIDTH, 2), np.float32(X), y).model.weight[0]
    assert_allclose(weight, expected, rtol=2e-3, atol=1e-5 * np.abs(expected).max())


def timestamps():
    """Start and end times over a month, and a label that follows the duration."""
    rng = np.random.default_rng(0)
    start, duration = 1.7e9 + rng.uniform(0, 2.6e6, ROWS), rng.exponential(300, ROWS)
    y = (duration + rng.normal(0, 150, ROWS) > 300).astype(int)
    return np.c_[rng.standard_normal((ROWS, 2)), start, start + duration], y


@pytest.mark.parametrize("solve", [eager, batches], ids=["host", "batches"])
def test_the_difference_of_two_float64_times_is_kept(solve):
    X, y = timestamps()
    plain = np.c_[X[:, :2], (X[:, 2] - 1.7e9) / 1e6, (X[:, 3] - X[:, 2]) / 300]
    scores = solve(LEAST_SQUARES(WIDTH, 2), X, y).model(X)[:, 1:]
    assert_allclose(scores, oracles.least_squares_scores(plain, y, 2), atol=2e-3)
    probabilities = solve(FISHER(WIDTH, 2), X, y).model.predict_proba(X)
    assert_allclose(probabilities, oracles.lda_probabilities(plain, y, 2), atol=2e-3)


@pytest.mark.parametrize("kind", [LDA, lj.QuadraticDiscriminantAnalysis])
def test_means_that_float32_cannot_hold_name_both_times(kind):
    with pytest.raises(ValueError, match=r"too small.*columns concerned: 2, 3\."):
        lj.solve(kind(WIDTH, 2), *timestamps())


@every_route
def test_float32_times_name_both_columns(solve):
    X, y = timestamps()
    with pytest.raises(ValueError, match=r"too small.*columns concerned: 2, 3\."):
        solve(LEAST_SQUARES(WIDTH, 2), np.float32(X), y)


@every_route
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 0), (np.float64, 0), (np.float32, 900)])
def test_sentinels_in_several_columns_name_them(solve, dtype, offset):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((ROWS, WIDTH))
    y = (X @ [1, -1, 1, 1] > 0).astype(int)
    X += offset
    X[::20, :3] = -9999999
    with pytest.raises(ValueError, match=r"sentinel.*columns concerned: 0, 1, 2\."):
        solve(LEAST_SQUARES(WIDTH, 2), X.astype(dtype), y)


@pytest.mark.parametrize(
    ("kind", "solve"),
    [(LEAST_SQUARES, jit), (LEAST_SQUARES, eager), (lj.GaussianNaiveBayes, eager)],
)
def test_ten_minutes_of_float32_times_are_not_a_constant(kind, solve):
    X, y = timestamps()
    X[:, 2:] = np.c_[X[:, 0] ** 2, 1.7e9 + np.linspace(0, 600, ROWS)]
    with pytest.raises(ValueError, match=r"columns concerned: 3\."):
        solve(kind(WIDTH, 2), jax.numpy.asarray(X), y)


@both_back_ends
@pytest.mark.parametrize("offset", [0, 1000])
def test_a_total_that_was_rounded_is_dependent_in_either_precision(solve, offset):
    X, y = timestamps()
    parts = np.float32(np.c_[X[:, :2], (X[:, 3] - X[:, 2]) / 300] + offset)
    X = np.c_[parts, parts.sum(1)]
    for rows in (X, np.float64(X)):
        scores = solve(LEAST_SQUARES(WIDTH, 2), rows, y).model(rows)[:, 1:]
        assert_allclose(
            scores, oracles.least_squares_scores(parts, y, 2), atol=5e-6 + 1e-6 * offset
        )
