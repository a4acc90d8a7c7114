"""Well-posed problems that fool simpler solvers, and the options of logistic regression."""

import equinox as eqx
import jax
import numpy as np
import oracles
import pytest
import routes
import scipy.sparse
import statsmodels.api as sm
from data import blobs
from scipy.special import expit, log_ndtr, softmax
from sklearn import linear_model

import linjax as lj

# Two-class fits of this shape, with weights and `l2`, share one traced program.
ROWS, WIDTH = 3000, 9
BINARY, ONES = lj.LogisticRegression(WIDTH, 2), np.ones(ROWS, np.float32)


def noise(seed=0):
    """Normal columns, labels that follow the first two, and the generator."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((ROWS, WIDTH), dtype=np.float32)
    return X, (rng.random(ROWS) < expit(2 * X[:, 0] - X[:, 1])).astype(int), rng


def peer(X, y, l2=0.0, weight=None, **options):
    total = len(X) if weight is None else weight.sum()
    options = {"C": 1 / (l2 * total) if l2 else np.inf, "solver": "newton-cg"} | options
    return linear_model.LogisticRegression(tol=1e-12, **options).fit(np.float64(X), y, weight)


@routes.every_route
@pytest.mark.parametrize("l2", [0.0, 1e-4])
@pytest.mark.parametrize("value", [999999, 9999999, 1e12, 1e20])
def test_an_outlier_on_its_own_side_changes_nothing(solve, value, l2):
    X, y, _ = noise()
    row = y.argmax()
    expected = peer(np.delete(X, row, 0), np.delete(y, row), l2 * ROWS / (ROWS - 1)).coef_
    X[row, 0] = value
    solution = solve(BINARY, X, y, sample_weight=ONES, l2=l2)
    assert solution.converged
    np.testing.assert_allclose(solution.model.weight, expected, atol=1e-5)


@routes.every_route
def test_a_start_beyond_an_outlier_is_not_taken_for_the_optimum(solve):
    X, y, _ = noise()
    row = y.argmax()
    expected = peer(np.delete(X, row, 0), np.delete(y, row), 1e-4 * ROWS / (ROWS - 1)).coef_
    X[row, 0] = 1e9
    start = lj.solve(BINARY, X, y, l2=1e-4).model
    start = eqx.tree_at(lambda model: model.weight, start, start.weight.at[0, 0].set(2.0))
    model = solve(start, X, y, sample_weight=ONES, l2=1e-4).model
    np.testing.assert_allclose(model.weight, expected, atol=1e-5)


@pytest.mark.parametrize("value", [1e7, 1e20])
def test_a_whitening_that_an_outlier_spoilt_is_not_trusted(value):
    X, y = blobs(15_000, 40, 2, shift=1.0)
    X, start = np.float32(X), lj.LogisticRegression(40, 2)
    expected = lj.solve(start, X[:-1], y[:-1], l2=1e-4).model
    X[-1, 1] = value
    start = eqx.tree_at(lambda model: model.weight, expected, expected.weight.at[0, 1].set(0.9))
    for model in (start, lj.LogisticRegression(40, 2)):
        fitted = lj.solve(model, X, y, l2=1e-4).model
        np.testing.assert_allclose(fitted.weight, expected.weight, atol=2e-5)


@routes.every_route
def test_an_outlier_on_the_wrong_side_holds_its_weight_at_zero(solve):
    X, y, _ = noise()
    row = y.argmin()
    expected = peer(np.delete(X, row, 0)[:, 1:], np.delete(y, row)).coef_
    X[row, 0] = 9999999
    model = solve(BINARY, X, y, sample_weight=ONES, l2=0.0).model
    np.testing.assert_allclose(model.weight, np.c_[0, expected], atol=2e-5)


@pytest.mark.parametrize("label", range(3))
@pytest.mark.parametrize("rows", [100, 4000])
def test_an_outlier_that_ties_classes_leaves_the_others_free(rows, label):
    """Class 0 wants the greatest weight on column 0, but may have no more than the outlier's."""
    X, y = blobs(rows, 20, 3, shift=1.0)
    X, row = np.float32(X), label * rows
    X[row, 0] = 999999
    solution = lj.solve(lj.LogisticRegression(20, 3), X, y, l2=1e-3)
    weight, rest = np.float64(solution.model.weight), np.arange(len(X)) != row
    residual = softmax(X @ weight.T + np.float64(solution.model.bias), 1) - np.eye(3)[y]
    gradient = residual[rest].T @ X[rest] / len(X) + 1e-3 * weight
    tied = np.abs(weight[:, 0] - weight[label, 0]) < 1e-4
    assert solution.converged
    assert tied.tolist() == [True, label == 1, label == 2]
    np.testing.assert_allclose(gradient[:, 1:], 0, atol=2e-6)
    np.testing.assert_allclose([gradient[tied, 0].sum(), *gradient[~tied, 0]], 0, atol=2e-6)


@routes.every_route
@pytest.mark.parametrize("seed", range(6))
def test_two_factors_in_full_with_balanced_weights_get_the_shortest_weights(solve, seed):
    X, _, rng = noise(seed)
    X[:, 2:] = np.c_[np.eye(3)[rng.integers(3, size=ROWS)], np.eye(4)[rng.integers(4, size=ROWS)]]
    y = (rng.random(ROWS) < expit(X[:, 0] + X[:, 2] - X[:, 8] - 1)).astype(int)
    weight = np.float32(ROWS / 2 / np.bincount(y)[y])
    solution = solve(BINARY, X, y, sample_weight=weight, l2=0.0)
    expected = peer(X, y, 1e-8, weight).coef_
    assert solution.converged
    np.testing.assert_allclose(solution.model.weight, expected, atol=1e-4)


def test_a_duration_between_timestamps_is_fitted_or_its_columns_are_named():
    X, _, rng = noise()
    start, duration = 1.7e9 + rng.uniform(0, 2.6e6, ROWS), rng.exponential(300, ROWS)
    y = (rng.random(ROWS) < expit((duration - 300) / 100)).astype(int)
    X = np.c_[X[:, 0], start, start + duration]
    with pytest.raises(ValueError, match="columns concerned: 1, 2"):
        lj.solve(lj.LogisticRegression(3, 2), X, y)
    with jax.enable_x64(True):
        actual = lj.solve(lj.LogisticRegression(3, 2), X, y).model.predict_proba(X)
    plain = np.c_[X[:, 0], (start - 1.7e9) / 1e6, duration / 100]
    np.testing.assert_allclose(actual, peer(plain, y).predict_proba(plain), atol=1e-7)


@routes.every_route
def test_one_sentinel_in_three_columns_is_named(solve):
    X, y, rng = noise()
    X[rng.random(ROWS) < 0.05, :3] = -9999999
    with pytest.raises(ValueError, match="columns concerned: 0, 1, 2"):
        solve(BINARY, X, y, sample_weight=ONES, l2=0.0)


@pytest.mark.parametrize("l2", [0.0, 1e-4])
def test_times_that_float32_rounds_to_a_few_values_are_named(l2):
    X, y, _ = noise()
    X[:, 0] = 1.7e9 + 100 * X[:, 0].astype(float)
    with pytest.raises(ValueError, match="columns concerned: 0"):
        routes.jit(BINARY, X, y, sample_weight=ONES, l2=l2)


@routes.every_route
def test_a_separation_names_its_columns(solve):
    X, y, _ = noise()
    X[:, 4] = (y == 1) & (np.arange(ROWS) < 20)
    with pytest.warns(lj.ConvergenceWarning, match=r"separable.*columns concerned: 4\.$"):
        solve(BINARY, X, y, sample_weight=ONES, l2=0.0)


@routes.every_route
def test_a_separated_reference_level_names_the_other_levels(solve):
    X, y, rng = noise()
    X[:, 6:] = np.eye(3)[rng.integers(3, size=ROWS)]
    X[np.flatnonzero(y)[:10], 6:] = 0
    with pytest.warns(lj.ConvergenceWarning, match=r"separable.*columns concerned: 6, 7, 8\.$"):
        solve(BINARY, X, y, sample_weight=ONES, l2=0.0)


def test_a_step_that_would_leap_over_a_separation_is_shortened():
    X, _, _ = noise()
    y = (np.arange(ROWS) < 8).astype(int)
    X[:, 0] = np.arange(ROWS) < 3
    with pytest.warns(lj.ConvergenceWarning, match=r"columns concerned: 0\.$"):
        lj.solve(BINARY, X, y, offset=np.full(ROWS, -3.0))


@pytest.mark.parametrize("value", [0.0, 7.0])
def test_l1_gives_a_constant_column_no_weight(value):
    X, y, _ = noise()
    expected = lj.solve(lj.LogisticRegression(WIDTH - 1, 2), X[:, :-1], y, l1=0.01).model
    X[:, -1] = value
    solution = lj.solve(BINARY, X, y, l1=0.01)
    assert solution.converged
    np.testing.assert_allclose(solution.model.weight, np.c_[expected.weight, 0], atol=1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_a_wide_poisson_lasso_meets_the_optimality_conditions(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((200, 1000), dtype=np.float32)
    y = rng.poisson(np.exp(X[:, 0] + X[:, 1] / 2 - X[:, 4] / 2))
    solution = lj.solve(lj.GLM(1000, family="poisson"), X, y, l1=0.2)
    weight = np.float64(solution.model.weight[0])
    slope = (np.exp(X @ weight + np.float64(solution.model.bias)) - y) @ X / 200
    assert solution.converged
    assert np.abs(slope).max() < 0.2 + 1e-4
    np.testing.assert_allclose(slope[weight != 0], -0.2 * np.sign(weight[weight != 0]), atol=1e-4)


@pytest.mark.parametrize("count", [1e6, 1e12])
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_counts_beside_a_single_one(count, sign):
    x, y = np.repeat([0, 1], 30)[::sign, None], np.r_[np.full(30, count), np.zeros(29), 1]
    solution = lj.solve(lj.GLM(1, family="poisson"), np.float32(x), np.float32(y))
    assert solution.converged
    assert solution.model.weight[0, 0] == pytest.approx(-sign * np.log(30 * count), abs=1e-4)


def test_a_probit_row_far_on_the_wrong_side_keeps_its_slope():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(100_000, dtype=np.float32)
    y = (x + rng.standard_normal(len(x)) > 0).astype(int)
    x[y.argmin()] = 300
    model = lj.solve(lj.GLM(1, family="probit"), x[:, None], y).model
    design = (2 * y - 1)[:, None] * oracles.with_ones(x.astype(float))
    z = design @ np.r_[model.weight[0], model.bias].astype(float)
    ratio = np.exp(-z * z / 2 - log_ndtr(z)) / np.sqrt(2 * np.pi)
    step = np.linalg.solve((design.T * ratio * (ratio + z)) @ design, ratio @ design)
    np.testing.assert_allclose(step, 0, atol=1e-6)


def test_a_deleted_row_does_not_overflow_beside_a_large_offset():
    X, _, rng = noise()
    y, weight = rng.poisson(np.exp(-X[:, 0])), 1.0 * (np.arange(ROWS) > 0)
    model, shifted = lj.GLM(WIDTH, family="poisson"), X + np.float32(1000)
    solution = lj.solve(model, shifted, y, sample_weight=weight)
    expected = lj.solve(model, X[1:], y[1:])
    np.testing.assert_allclose(solution.model.weight, expected.model.weight, atol=1e-4)
    loss = solution.model.loss(shifted, y, sample_weight=weight)
    assert loss == pytest.approx(float(expected.loss), rel=1e-3)


def test_the_derivative_in_l1_at_zero_is_the_one_sided_one(x64):
    X, y = blobs(40, 4, 3, shift=1.0)

    def held_out(l1):
        return lj.solve(lj.LogisticRegression(4, 3), X, y, l1=l1).model.loss(X[::7], y[::7])

    expected = (held_out(2e-6) - held_out(1e-6)) / 1e-6
    assert jax.jit(jax.grad(held_out))(0.0) == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("width", [5, 600])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_without_a_bias_a_constant_column_counts(classes, width, form):
    X, y = blobs(50, width, classes, shift=1.0)
    X[:, -1], X[:, 0] = 1, X[:, 0] + 5
    start = lj.LogisticRegression(width, classes, use_bias=False)
    model = lj.solve(start, form(X), y, l2=0.01).model
    np.testing.assert_allclose(model.weight, peer(X, y, 0.01, fit_intercept=False).coef_, atol=2e-5)
    assert not model.bias.any()


@pytest.mark.parametrize("classes", [2, 3])
def test_a_penalty_for_each_feature_is_a_change_of_its_unit(classes):
    X, y = blobs(50, 4, classes, shift=1.0)
    start, l2 = lj.LogisticRegression(4, classes), np.array([0, 0.01, 1, 100])
    unit = np.sqrt(np.maximum(l2, 1e-10))
    expected = peer(X / unit, y, 1.0, solver="newton-cholesky").coef_ / unit
    np.testing.assert_allclose(lj.solve(start, X, y, l2=l2).model.weight, expected, atol=5e-6)
    with pytest.raises(ValueError, match="one for each of the 4 features"):
        lj.solve(start, X, y, l2=l2[:3])


def test_two_classes_take_one_offset_or_one_each():
    X, y, rng = noise()
    offset = rng.standard_normal((ROWS, 2))
    difference = offset[:, 1] - offset[:, 0]
    fit = sm.GLM(y, sm.add_constant(np.float64(X)), sm.families.Binomial(), offset=difference).fit()
    for given in (offset, difference):
        model = lj.solve(BINARY, X, y, offset=given).model
        np.testing.assert_allclose(np.r_[model.bias, model.weight[0]], fit.params, atol=5e-6)
        np.testing.assert_allclose(model.predict_proba(X, offset=given)[:, 1], fit.mu, atol=5e-6)
        np.testing.assert_array_equal(model.predict(X, offset=given), fit.mu > 0.5)


def test_offsets_that_are_linear_in_the_features_are_taken_from_the_weights():
    X, y = blobs(50, 4, 3, shift=1.0)
    start, known = lj.LogisticRegression(4, 3), np.outer([1, 0, -1], [1.0, 2, 0, -1])
    plain, offset = lj.solve(start, X, y).model, X @ known.T
    model = lj.solve(start, X, y, offset=offset).model
    np.testing.assert_allclose(model.weight + known, plain.weight, atol=5e-6)
    actual = model.predict_log_proba(X, offset=offset)
    np.testing.assert_allclose(actual, plain.predict_log_proba(X), atol=2e-5)
    for call in (lambda **k: lj.solve(start, X, y, **k), lambda **k: model.predict(X, **k)):
        with pytest.raises(ValueError, match="each row and class"):
            call(offset=offset[:, 0])


@pytest.mark.parametrize("width", [200, 800])
def test_few_rows_in_uneven_units_get_the_shortest_weights(width):
    rng = np.random.default_rng(0)
    X = np.float32(rng.standard_normal((70, width)) * rng.lognormal(0, 2.5, width))
    y = rng.standard_normal((60, 1))
    model = lj.solve(lj.GLM(width, family="gaussian"), X[:60], y[:, 0]).model
    weight, bias = oracles.ridge(np.float64(X[:60]), y)
    np.testing.assert_allclose(model(X), X @ weight.T + bias, atol=2e-4)


def test_a_loss_that_overflows_is_not_blamed_on_a_learning_rate():
    X, y, _ = noise()
    with pytest.raises(ValueError, match="NaN or infinite") as error:
        lj.solve(lj.GLM(WIDTH, family="poisson"), X, y, offset=np.full(ROWS, 1e4))
    assert "learning rate" not in str(error.value)


@pytest.mark.parametrize("seed", range(4))
def test_a_hard_margin_in_uneven_units_is_reached(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.standard_normal((35, 70)) * 2.0 ** rng.integers(-12, 13, 70), np.arange(35) % 2
    start = lj.LinearClassifier(70, 2, row_loss=lj.losses.squared_hinge)
    solution = lj.solve(start, X, y, l2=1e-3)
    assert solution.converged
    assert ((2 * y - 1) * solution.model(X)[:, 1]).min() == pytest.approx(1, abs=1e-4)
