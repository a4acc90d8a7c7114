import jax
import numpy as np
import oracles
import pytest
from data import blobs, vowel_errors
from sklearn.linear_model import RidgeClassifier

import linjax as lj


def fit(X, y, classes=3, **keywords):
    return lj.solve(lj.LeastSquaresClassifier(np.shape(X)[1], classes), X, y, **keywords).model


def test_the_vowel_table():
    assert vowel_errors(lj.LeastSquaresClassifier(10, 11)) == (252, 308)


def test_l2_is_twice_alpha_over_n():
    X, y = blobs(30, 4, 2)
    peer, model = RidgeClassifier(alpha=7).fit(X, y), fit(X, y, 2, l2=2 * 7 / 60)
    np.testing.assert_allclose(model(X)[:, 1], peer.decision_function(X), atol=2e-6)


def test_one_hot_outputs_sum_to_one_but_leave_the_unit_interval():
    X, y = blobs(30, 4, 3)
    scores = fit(X, y)(3 * X)
    np.testing.assert_allclose(scores.sum(1), 1, atol=5e-6)
    assert scores.min() < 0 < 1 < scores.max()


def test_points_that_are_too_correct_move_the_boundary():
    x, y = np.array([[-2.0], [-1], [1], [2], [20], [21], [22]]), np.array([0, 0, 1, 1, 1, 1, 1])
    assert fit(x[:4], y[:4], 2).boundary(1, 0).offset == pytest.approx(0, abs=1e-6)
    assert fit(x, y, 2).boundary(1, 0).offset == pytest.approx(1.163, abs=5e-4)


def test_three_classes_in_a_row_mask_the_middle_one():
    noise, y = blobs(50, 4, 3, shift=0)
    X = noise * [1, 0, 0, 0] + 10 * y[:, None] * [1, 0, 0, 0]
    assert (fit(X, y).predict(X) == 1).mean() < 0.05
    assert (lj.solve(lj.FisherDiscriminant(4, 3), X, y).model.predict(X) == y).all()


def test_fisher_targets_give_fishers_direction_through_the_mean():
    X, y = (a[:45] for a in blobs(30, 4, 2))
    solution = lj.solve(lj.LeastSquaresClassifier(4, 2, targets="fisher"), X, y)
    means, within, _ = oracles.scatters(X, y, 2)
    direction = np.linalg.solve(within, means[1] - means[0])
    plane = solution.model.boundary(1, 0)
    np.testing.assert_allclose(plane.normal, direction / np.linalg.norm(direction), atol=2e-6)
    assert plane.signed_distance(X.mean(0)) == pytest.approx(0, abs=2e-6)
    assert solution.loss == pytest.approx(float(solution.model.loss(X, y)), rel=1e-5)


@pytest.mark.parametrize("shape", [(30, 4), (4, 30)], ids=["tall", "wide"])
@pytest.mark.parametrize("l2", [0.0, 0.2])
def test_soft_labels_are_regression_targets(shape, l2):
    X, y = blobs(*shape, 3)
    T = np.random.default_rng(0).dirichlet(np.ones(3), len(y))
    solution = lj.solve(lj.LeastSquaresClassifier(shape[1], 3), X, T, l2=l2)
    weight, bias = oracles.ridge(X, T, l2)
    np.testing.assert_allclose(
        np.c_[solution.model.weight, solution.model.bias], np.c_[weight, bias], atol=2e-6
    )
    assert solution.loss == pytest.approx(float(solution.model.loss(X, T, l2=l2)), abs=1e-6)


@pytest.mark.parametrize("scales", [(1, 1, 1), (1e4, 1e-3, 1)])
def test_collinear_columns_get_the_shortest_weights(scales):
    X, y = blobs(30, 3, 3)
    X = (X * scales).astype(np.float32)
    alone = oracles.ridge(X.astype(float), np.eye(3)[y])[0]
    limit = np.c_[alone[:, 0] / 5, alone[:, 1:], 2 * alone[:, 0] / 5]
    X = np.c_[X, 2 * X[:, 0]]
    np.testing.assert_allclose(fit(X, y).weight * X.std(0), limit * X.std(0), atol=2e-6)


def test_a_tiny_penalty_on_large_duplicate_columns_does_no_harm():
    X, y = blobs(300, 3, 3)
    X = (np.c_[X, X[:, 0]] * 1e5).astype(np.float32)
    for l2 in np.logspace(-6, 6, 13):
        weight, bias = oracles.ridge(X.astype(float), np.eye(3)[y], l2)
        np.testing.assert_allclose(fit(X, y, l2=l2)(X), X @ weight.T + bias, atol=1e-5)


@pytest.mark.parametrize("l2", [0.0, 0.1])
@pytest.mark.parametrize("kind", ["plain", "repeated row", "unscaled"])
def test_more_columns_than_rows(kind, l2):
    X, y = blobs(4, 30, 3)
    X = {"plain": X, "repeated row": np.r_[X[:-1], X[:1]], "unscaled": X * np.r_[1e5, np.ones(29)]}[
        kind
    ]
    X = X.astype(np.float32).astype(float)
    weight, bias = oracles.ridge(X, np.eye(3)[y], l2)
    new = X + np.random.default_rng(1).standard_normal(X.shape)
    np.testing.assert_allclose(fit(X, y, l2=l2)(new), new @ weight.T + bias, atol=1e-5)


@pytest.mark.parametrize(
    "model", [lj.LeastSquaresClassifier, lj.FisherDiscriminant, lj.LogisticRegression]
)
def test_wide_fits_and_their_gradients_hold_no_square_of_the_features(model):
    X, y = blobs(4, 1001, 3)
    gradient = jax.grad(lambda X: lj.solve(model(1001, 3), X, y, l2=0.1).model(X).std())
    program = jax.jit(gradient).lower(X).as_text()
    assert "12x1001x" in program
    assert not any(f"{a}x{b}x" in program for a in (1001, 1002) for b in (1001, 1002))


def test_wide_data_too_large_to_copy_is_refused_at_once():
    X = np.broadcast_to(np.float16(1), (30_000, 40_000))
    with pytest.raises(ValueError, match=r"30,000 x 40,000 entries .* LogisticRegression"):
        fit(X, np.arange(30_000) % 2, 2, l2=1.0)
