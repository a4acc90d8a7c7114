"""LDA of fewer rows than features, which holds their span and no matrix of the features."""

import jax
import numpy as np
import pytest
from data import blobs
from numpy.testing import assert_allclose
from routes import batches, eager, jit
from scipy.special import softmax

import linjax as lj

WIDTH = 300
X, Y = blobs(8, WIDTH, 3)
X = np.float32(X * np.random.default_rng(0).uniform(0.5, 2, WIDTH))
NEW = np.float32(blobs(5, WIDTH, 3)[0][::-1] / 4)
MODEL = lj.LinearDiscriminantAnalysis(WIDTH, 3)


def covariance(l2=0.0, shrinkage=0.0):
    residuals = X - np.stack([np.float64(X[k == Y]).mean(0) for k in range(3)])[Y]
    within = residuals.T @ residuals / len(X)
    return (1 - shrinkage) * within + np.diag(shrinkage * np.diag(within) + l2)


@pytest.mark.parametrize("solve", [eager, jit], ids=["host", "jit"])
def test_probabilities_are_those_of_the_whole_covariance(solve):
    model = solve(MODEL, X, Y, l2=2.0).model
    assert max(leaf.size for leaf in jax.tree.leaves(model)) == X.size
    means = np.stack([np.float64(X[k == Y]).mean(0) for k in range(3)])
    weight = np.linalg.solve(covariance(2.0), means.T)
    scores = NEW @ weight - (means.T * weight).sum(0) / 2
    assert_allclose(model.predict_proba(NEW), softmax(scores, 1), atol=5e-6)


@pytest.mark.parametrize(
    "keywords", [{"l2": 0.5}, {"shrinkage": 0.4}, {"l2": 0.1, "shrinkage": 1.0}, {}]
)
def test_the_covariance_and_the_loss_are_those_of_batches(keywords):
    solution, whole = lj.solve(MODEL, X, Y, **keywords), batches(MODEL, X, Y, **keywords)
    assert_allclose(solution.model.covariance, covariance(**keywords), atol=2e-5)
    assert_allclose(solution.loss, whole.loss, rtol=1e-4)
    assert_allclose(solution.model.loss(X, Y, **keywords), solution.loss, rtol=1e-4)
    assert_allclose(solution.model.predict_proba(NEW), whole.model.predict_proba(NEW), atol=5e-5)


def test_a_constant_column_and_a_repeated_row_change_nothing():
    weight = np.r_[2, np.ones(len(X) - 1)]
    expected = lj.solve(MODEL, X, Y, sample_weight=weight, shrinkage=0.3).model.predict_proba(NEW)
    rows, labels = np.pad(np.r_[X, X[:1]], ((0, 0), (0, 1))), np.r_[Y, Y[:1]]
    solution = lj.solve(lj.LinearDiscriminantAnalysis(WIDTH + 1, 3), rows, labels, shrinkage=0.3)
    assert_allclose(solution.model.predict_proba(np.c_[NEW, NEW[:, 0]]), expected, atol=5e-6)
    assert_allclose(solution.model.loss(rows, labels, shrinkage=0.3), solution.loss, rtol=1e-5)


def test_samples_have_the_covariance():
    model = lj.solve(MODEL, X, Y, l2=0.5).model
    rows, labels = model.sample(jax.random.key(0), 4000)
    residuals = np.asarray(rows) - np.asarray(model.means)[labels]
    assert_allclose(residuals.var(0), np.diag(covariance(0.5)), rtol=0.12)


def test_the_derivative_follows_the_span(x64):
    change = np.random.default_rng(1).standard_normal(X.shape)

    def chance(t):
        solution = lj.solve(MODEL, X + t * change, Y, l2=2 + t)
        return solution.model.predict_log_proba(NEW)[0, 0] + solution.loss

    assert_allclose(
        jax.jit(jax.grad(chance))(0.0), (chance(1e-6) - chance(-1e-6)) / 2e-6, rtol=1e-5
    )


def test_fifty_thousand_features_need_no_covariance_until_it_is_asked_for():
    rows, labels = blobs(5, 50_000, 2)
    model = lj.solve(lj.LinearDiscriminantAnalysis(50_000, 2), rows, labels).model
    assert (model.predict(rows) == labels).all()
    with pytest.raises(ValueError, match="50,000 x 50,000"):
        _ = model.covariance
