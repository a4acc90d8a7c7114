import equinox as eqx
import jax
import numpy as np
import oracles
import pandas as pd
import pytest
from data import blobs, reference, vowel_errors
from scipy import linalg, stats
from sklearn.covariance import ledoit_wolf_shrinkage

import linjax as lj


def fit(X, y, classes=3, options=None, **keywords):
    model = lj.FisherDiscriminant(np.shape(X)[1], classes, **(options or {}))
    return lj.solve(model, X, y, **keywords).model


def test_the_vowel_table():
    assert vowel_errors(lj.FisherDiscriminant(10, 11)) == (167, 257)


def test_the_iris_axes_of_mass():
    table = reference("iris")
    y = pd.factorize(table.pop("Species"))[0]
    model = fit(table, y)
    published = np.array(
        [
            [0.8293776, 1.5344731, -2.2012117, -2.8104603],
            [0.02410215, 2.16452123, -0.93192121, 2.83918785],
        ]
    )
    axes = model.components * np.sign(model.components[:, 1:2]) * (147 / 150) ** 0.5
    np.testing.assert_allclose(axes, published, atol=2e-5)
    np.testing.assert_allclose(
        model.eigenvalues / model.eigenvalues.sum(), [0.9912126, 0.0087874], atol=1e-6
    )


def test_two_classes_give_the_inverse_scatter_times_the_mean_difference():
    X, y = (a[:50] for a in blobs(30, 4, 2))
    means, within, between = oracles.scatters(X, y, 2)
    delta, model = means[1] - means[0], fit(X, y, 2)
    np.testing.assert_allclose(model.weight[0], np.linalg.solve(within / 50, delta), rtol=1e-5)
    np.testing.assert_allclose(between, 30 * 20 / 50 * np.outer(delta, delta))
    ratio = delta @ np.linalg.solve(within, delta)
    assert model.loss(X, y) == pytest.approx(-30 * 20 / 50 * ratio, rel=1e-5)
    assert model.transform(X)[y == 1].mean() > 0


@pytest.mark.parametrize(("features", "classes"), [(4, 3), (4, 7)])
def test_the_axes_are_the_leading_generalised_eigenvectors(features, classes):
    X, y = blobs(30, features, classes)
    _, within, between = oracles.scatters(X, y, classes)
    model = fit(X, y, classes)
    count = min(classes - 1, features)
    assert np.linalg.matrix_rank(between) == count
    np.testing.assert_allclose(
        model.eigenvalues, linalg.eigvalsh(between, within)[::-1][:count], rtol=1e-5
    )
    Z = np.asarray(model.transform(X), float)
    centroids, within, between = oracles.scatters(Z, y, classes)
    np.testing.assert_allclose(Z.mean(0), 0, atol=2e-6)
    np.testing.assert_allclose(within / len(X), np.eye(count), atol=5e-6)
    np.testing.assert_allclose(between / len(X), np.diag(model.eigenvalues), atol=5e-6)
    assert (centroids[-1] > 0).all()


def test_collapsed_axes_gain_nothing():
    """A ratio of traces would score two copies of the best axis above the true pair."""
    X, y = blobs(30, 4, 3)
    model = fit(X, y)
    near_copy = model.components[0] + np.array([[0], [0.05]]) * model.components[1]
    collapsed = eqx.tree_at(lambda m: m.components, model, near_copy.astype(np.float32))
    assert collapsed.loss(X, y) == pytest.approx(float(model.loss(X, y)), rel=1e-3)


@pytest.mark.parametrize(
    ("threshold", "error"), [("grand_mean", 0.382), ("midpoint", 0.159), ("bayes", 0.070)]
)
def test_the_threshold_is_a_choice(threshold, error):
    """Unit normals at +1 and -1, with priors 0.9 and 0.1."""
    x, y, weight = np.array([[0.0], [2], [-2], [0]]), [1, 1, 0, 0], [9, 9, 1, 1]
    cut = float(fit(x, y, 2, {"threshold": threshold}, sample_weight=weight).boundary(1, 0).offset)
    assert 0.9 * stats.norm.cdf(cut - 1) + 0.1 * stats.norm.sf(cut + 1) == pytest.approx(
        error, abs=5e-4
    )


def test_priors_move_only_the_biases():
    X, y = blobs(30, 4, 3)
    model = fit(X, y)
    moved = model.with_priors([6, 3, 1])
    np.testing.assert_array_equal(moved.weight, model.weight)
    np.testing.assert_allclose(
        moved.bias - model.bias, np.log(np.array([0.6, 0.3, 0.1]) * 3), atol=2e-6
    )


def test_fewer_components_predict_in_the_kept_axes():
    X, y = blobs(30, 4, 3)
    model = fit(X, y, options={"num_components": 1})
    leading = np.asarray(fit(X, y).transform(X), float)[:, :1]
    np.testing.assert_allclose(
        model.predict_proba(X), oracles.lda_probabilities(leading, y, 3), atol=5e-6
    )
    np.testing.assert_allclose(model(X), X @ model.weight.T + model.bias, atol=5e-6)


def test_the_determinant_criterion_has_the_same_solution():
    X, y = blobs(30, 4, 3)
    solution = lj.solve(lj.FisherDiscriminant(4, 3, criterion="determinant"), X, y)
    _, A, B = oracles.scatters(X @ np.asarray(solution.model.components).T, y, 3)
    expected = np.linalg.slogdet(A)[1] - np.linalg.slogdet(A + B)[1]
    np.testing.assert_allclose([solution.loss, solution.model.loss(X, y)], expected, rtol=1e-5)
    np.testing.assert_allclose(solution.model.components, fit(X, y).components)


@pytest.mark.parametrize("shape", [(30, 4), (4, 30)], ids=["tall", "wide"])
@pytest.mark.parametrize(("l2", "shrinkage"), [(0.5, 0.0), (0.0, 0.4), (0.5, 0.4), (0.0, "auto")])
def test_regularisation(shape, l2, shrinkage):
    X, y = blobs(*shape, 3)
    X = X + X[:, :1]
    solution = lj.solve(lj.FisherDiscriminant(shape[1], 3), X, y, l2=l2, shrinkage=shrinkage)
    assert solution.loss == pytest.approx(
        float(solution.model.loss(X, y, l2=l2, shrinkage=shrinkage)), rel=1e-5
    )
    if shrinkage == "auto":
        residuals = X - oracles.scatters(X, y, 3)[0][y]
        shrinkage = ledoit_wolf_shrinkage(residuals / residuals.std(0))
    new = X.mean(0) + np.random.default_rng(1).standard_normal(X.shape) / 4
    expected = oracles.lda_probabilities(X, y, 3, l2, shrinkage, at=new)
    np.testing.assert_allclose(solution.model.predict_proba(new), expected, atol=1e-5)


def test_calibrate_recovers_the_fit_from_any_basis_of_its_axes():
    X, y = blobs(30, 4, 3)
    model = fit(X, y, shrinkage=0.2)
    mixed = np.array([[3, -1], [0.5, 2]], np.float32) @ model.components
    calibrated = eqx.tree_at(lambda m: m.components, lj.FisherDiscriminant(4, 3), mixed).calibrate(
        X, y, shrinkage=0.2
    )
    for actual, expected in zip(*map(jax.tree.leaves, (calibrated, model)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=5e-6)


@pytest.mark.parametrize("shrinkage", [0.0, 0.3])
def test_few_rows_give_a_finite_fit(shrinkage):
    X, y = blobs(4, 30, 3)
    model = fit(X, y, shrinkage=shrinkage)
    assert (model.eigenvalues > 0).all()
    assert (model.predict(X) == y).all()
    assert np.isfinite(model.predict_log_proba(X)).all()


def test_distant_classes_leave_near_ones_apart():
    X, y = blobs(300, 4, 3)
    X = (X + 1000 * (y == 2)[:, None]).astype(np.float32)
    expected = oracles.lda_probabilities(X.astype(float), y, 3)
    np.testing.assert_allclose(fit(X, y).predict_proba(X), expected, atol=1e-3)


def test_one_row_a_class_is_the_nearest_mean():
    new = np.random.default_rng(0).standard_normal((50, 3))
    np.testing.assert_array_equal(fit(np.eye(3), [0, 1, 2], l2=0.1).predict(new), new.argmax(1))


def test_too_many_components_are_refused():
    with pytest.raises(ValueError, match="at most 2"):
        lj.FisherDiscriminant(4, 3, num_components=3)
