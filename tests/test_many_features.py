"""Among hundreds of features the fits take short cuts. None of them may cost accuracy."""

import jax
import numpy as np
import oracles
import pytest
from data import blobs, mixing
from scipy.special import expit

import linjax as lj

ROWS, WIDTH = 1600, 600
NOISE = np.random.default_rng(0).standard_normal((ROWS, WIDTH))
Y = (np.random.default_rng(1).random(ROWS) < expit(NOISE[:, 0] + NOISE[:, 1])).astype(int)
MODEL, L2 = lj.LogisticRegression(WIDTH, 2), 1e-3

# Each case: the features, and their condition number.
CASES = {
    "uncorrelated": (NOISE, 1),
    "unscaled": (NOISE * np.logspace(-3, 1, WIDTH) + 3, 100),
    "correlated": (NOISE @ mixing(WIDTH, 100) * 10, 100),
    "signal in a small difference": (
        np.c_[NOISE[:, 2] + 0.01 * NOISE[:, 0], NOISE[:, 1:]],
        100,
    ),
    "duplicate and constant": (np.c_[NOISE[:, :-2], NOISE[:, 0], np.full(ROWS, 7.0)], 1),
    "fewer rows": (NOISE[:400], 1),
}


def newton(X, y, l2):
    """The penalised two-class fit, with the bias last, and the objective's Hessian there."""
    design = oracles.with_ones(X.astype(float))
    weight, ridge = np.zeros(design.shape[1]), np.r_[np.full(X.shape[1], l2), 0]
    for _ in range(14):
        p = expit(design @ weight)
        hessian = (design.T * p * (1 - p)) @ design / len(X) + np.diag(ridge)
        step = np.linalg.solve(hessian, (p - y) @ design / len(X) + ridge * weight)
        weight -= step
    assert np.abs(step).max() < 1e-9
    return weight, hessian


@pytest.mark.parametrize("case", CASES)
def test_logistic_regression_reaches_newtons_optimum(case):
    X, condition = CASES[case]
    X, y = X.astype(np.float32), Y[: len(X)]
    solution = lj.solve(MODEL, X, y, l2=L2)
    expected = expit(oracles.with_ones(X) @ newton(X, y, L2)[0])
    assert solution.converged
    assert np.abs(solution.model.predict_proba(X)[:, 1] - expected).max() < 5e-5 + 1e-7 * condition


def test_an_easy_and_a_hard_fit_share_a_batch_and_have_derivatives():
    def first_weight(l2, X):
        return lj.solve(MODEL, X, Y, l2=l2).model.weight[0, 0]

    tables = np.float32([CASES[name][0] for name in ("uncorrelated", "correlated")])
    both = jax.jit(jax.vmap(jax.value_and_grad(first_weight), (None, 0)))
    for X, value, slope in zip(tables, *both(L2, tables), strict=True):
        weight, hessian = newton(X, Y, L2)
        np.testing.assert_allclose(value, weight[0], rtol=1e-3)
        expected = -np.linalg.solve(hessian, np.r_[weight[:-1], 0])[0]
        np.testing.assert_allclose(slope, expected, rtol=1e-3)


def test_a_bad_value_is_named():
    X = NOISE.astype(np.float32)
    X[5, 7] = np.nan
    with pytest.raises(ValueError, match=r"X\[5, 7\]"):
        lj.solve(MODEL, X, Y, l2=L2)


@pytest.mark.parametrize("separated", [False, True])
def test_a_rare_dummy_is_fitted_or_reported(separated, recwarn):
    X = NOISE[:, :200].astype(np.float32)
    X[:, -1] = 0
    X[np.flatnonzero(Y)[:5], -1] = 1
    X[np.flatnonzero(1 - Y)[0], -1] = not separated
    solution = lj.solve(lj.LogisticRegression(200, 2), X, Y)
    assert solution.status == (lj.Status.separable if separated else lj.Status.converged)
    assert len(recwarn) == separated
    if not separated:
        expected = oracles.logistic_probabilities(X, Y, 2)
        assert np.abs(solution.model.predict_proba(X) - expected).max() < 5e-5


@pytest.mark.parametrize("condition", [30, 100, 300, 1e3, 1e4])
@pytest.mark.parametrize("width", [40, 300])
def test_closed_forms_on_correlated_columns(width, condition):
    X, y = blobs(700, width, 3, shift=1.0)
    X, bound = (X @ mixing(width, condition)).astype(np.float32), 5e-6 + 1e-7 * condition
    model = lj.solve(lj.LeastSquaresClassifier(width, 3), X, y).model
    assert np.abs(model(X) - oracles.least_squares_scores(X, y, 3)).max() < bound
    expected = oracles.lda_probabilities(oracles.white(X), y, 3)
    for kind in (lj.FisherDiscriminant, lj.LinearDiscriminantAnalysis):
        model = lj.solve(kind(width, 3), X, y).model
        assert np.abs(model.predict_proba(X) - expected).max() < bound


def test_a_jitted_closed_form_on_correlated_columns():
    X, y = blobs(700, 300, 3, shift=1.0)
    X = (X @ mixing(300, 100)).astype(np.float32)
    model = jax.jit(lambda X: lj.solve(lj.LeastSquaresClassifier(300, 3), X, y).model)(X)
    assert np.abs(model(X) - oracles.least_squares_scores(X, y, 3)).max() < 5e-6 + 1e-7 * 100


def test_a_jitted_layer_on_many_rows_has_the_values_and_gradients_of_its_formula():
    X = np.tile(NOISE, (4, 1))[:6001].astype(np.float32)
    model = lj.LogisticRegression(WIDTH, 3, key=jax.random.key(0))
    scores = X @ np.float64(model.weight).T
    grads, by_x = jax.jit(jax.grad(lambda m, X: (m(X) ** 2).sum() / 2, (0, 1)))(model, X)
    np.testing.assert_allclose(grads.weight / len(X), scores.T @ X / len(X), atol=1e-5)
    np.testing.assert_allclose(by_x, scores @ model.weight, atol=1e-5)
    X[-1, 3] = np.inf
    predict = jax.jit(lambda X: model.predict(X))
    np.testing.assert_array_equal(predict(X), [*scores[:-1].argmax(1), -1])
    np.testing.assert_array_equal(predict(X[-9:]), [*scores[-9:-1].argmax(1), -1])


@pytest.mark.parametrize("condition", [30, 300, 1e4])
@pytest.mark.parametrize("l2", [0, 1e-6])
def test_least_squares_on_few_correlated_rows(condition, l2):
    X = (NOISE[:250, :300] @ mixing(300, condition)).astype(np.float32)
    y = Y[:200]
    model = lj.solve(lj.LeastSquaresClassifier(300, 2), X[:200], y, l2=l2).model
    weight, bias = oracles.ridge(X[:200].astype(float), oracles.targets(y, 2), l2)
    # The fit interpolates, so the scores of new rows can be far larger than the targets.
    expected = X @ weight.T + bias
    error = np.abs(model(X)[:, 1:] - expected).max() / expected[200:].std()
    assert error < 5e-6 + 1e-7 * condition


@pytest.mark.parametrize("noise", [1.0, 1e-3])
@pytest.mark.parametrize("l2", [0, 0.1])
def test_a_gaussian_glm_is_the_ridge_regression(noise, l2):
    X = NOISE[:, :40].astype(np.float32)
    y = (1000 * (X[:, :3].sum(1) + noise * NOISE[:, -1])).astype(np.float32)
    solution = lj.solve(lj.GLM(40, family="gaussian"), X, y, l2=l2)
    weight, bias = oracles.ridge(X.astype(float), y[:, None].astype(float), 2 * l2)
    loss = ((X @ weight[0] + bias - y) ** 2).mean() + l2 * (weight**2).sum() + np.log(2 * np.pi)
    np.testing.assert_allclose(solution.model.weight, weight, atol=2e-3)
    np.testing.assert_allclose(solution.loss, loss / 2, rtol=1e-4)


@pytest.mark.parametrize(("count", "seed"), [*((200, seed) for seed in range(8)), (WIDTH, 0)])
def test_full_dummy_coding_of_many_levels_fits_each_levels_shares(count, seed):
    rng = np.random.default_rng(seed)
    levels = rng.permutation(np.r_[:count, rng.integers(count, size=ROWS - count)])
    y = rng.integers(3, size=ROWS)
    X = np.eye(count, dtype=np.float32)[levels]
    model = lj.solve(lj.LeastSquaresClassifier(count, 3), X, y).model
    shares = X.T @ np.eye(3)[y] / X.sum(0)[:, None]
    np.testing.assert_allclose(model.weight.T, shares - shares.mean(0), atol=1e-4)


def test_a_start_that_saturates_every_row_is_not_taken_for_the_optimum():
    X, y, l2 = NOISE.astype(np.float32), (np.arange(ROWS) < 2).astype(int), 1e-5
    model = lj.solve(MODEL, X, y, l2=l2).model
    weight = np.float64(model.weight[0])
    residual = expit(X @ weight + np.float64(model.bias)) - y
    assert np.abs(residual @ X / ROWS + l2 * weight).max() < 1e-3 * l2 * np.abs(weight).max()


@pytest.mark.parametrize("original", [0, 3])
def test_few_rows_with_a_duplicate_get_the_shortest_weights(original):
    X, y = NOISE[:60, :200].astype(np.float32), np.arange(60) % 3
    X[7] = X[original]
    model = lj.solve(lj.LeastSquaresClassifier(200, 3), X, y).model
    expected = oracles.ridge(X.astype(float), np.eye(3)[y])[0]
    np.testing.assert_allclose(model.weight, expected, atol=1e-6)


@pytest.mark.parametrize(("family", "mean"), [("logit", expit), ("poisson", np.exp)])
def test_a_glm_of_few_rows_with_offsets_is_at_its_optimum(family, mean):
    X, y, offset = NOISE[:40, :100], Y[:40] * 1.0, NOISE[:40, -1]
    model = lj.solve(lj.GLM(100, family=family), X, y, l2=0.01, offset=offset).model
    weight = np.float64(model.weight[0])
    residual = mean(X @ weight + np.float64(model.bias) + offset) - y
    np.testing.assert_allclose(residual @ X / 40, -0.01 * weight, atol=1e-5)
