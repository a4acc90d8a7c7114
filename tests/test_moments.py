import jax
import numpy as np
import oracles
import pytest
from data import blobs, mixing

import linjax as lj


@pytest.mark.parametrize("scatter", ["pooled", "per_class", "diagonal"])
@pytest.mark.parametrize("classes", [3, 70])
def test_moments_are_the_textbook_sums(scatter, classes):
    X, y = blobs(100, 4, classes)
    X = (X + 1000).astype(np.float32).astype(float)
    means, within, between = oracles.scatters(X, y, classes)
    each = np.stack([100 * np.cov(X[y == k].T, bias=True) for k in range(classes)])
    total = len(X) * np.cov(X.T, bias=True)
    expected = {
        "pooled": (within, between, total),
        "per_class": (each, between, total),
        "diagonal": (np.diagonal(each, 0, 1, 2), np.diag(between), np.diag(total)),
    }[scatter]
    moments = lj.Moments.of(X, y, classes, scatter=scatter)
    np.testing.assert_array_equal(moments.counts, 100)
    np.testing.assert_allclose(moments.means, means, rtol=2e-7)
    for actual, sums in zip(
        (moments.within, moments.between, moments.total), expected, strict=True
    ):
        np.testing.assert_allclose(actual, sums, atol=2e-6 * sums.max())


def test_many_blocks_give_the_same_sums_eagerly_and_traced():
    X, y = blobs(30_001, 4, 3)
    weight = np.random.default_rng(0).integers(0, 3, len(y))
    within = oracles.scatters(X.repeat(weight, 0), y.repeat(weight), 3)[1]

    def measure(X, y, weight):
        return lj.Moments.of(X, y, 3, sample_weight=weight).within

    for run in (measure, jax.jit(measure)):
        np.testing.assert_allclose(
            run(X.astype(np.float32), y, weight), within, atol=1e-6 * within.max()
        )


@pytest.mark.parametrize("model", [lj.LeastSquaresClassifier, lj.FisherDiscriminant])
def test_merged_moments_give_the_fit_of_all_the_rows(model):
    X, y = blobs(30, 4, 3)
    moments = sum(lj.Moments.of(X[y == k], y[y == k], 3) for k in range(3))
    merged, whole = lj.solve(model(4, 3), moments, l2=0.1), lj.solve(model(4, 3), X, y, l2=0.1)
    np.testing.assert_allclose(merged.model(X), whole.model(X), atol=1e-5)


def test_moments_refuse_what_one_pass_cannot_give():
    X, y = blobs(30, 4, 3)
    model, moments = lj.FisherDiscriminant(4, 3), lj.Moments.of(X, y, 3)
    with pytest.raises(ValueError, match="condition number"):
        lj.solve(model, lj.Moments.of(X @ mixing(4, 1e4), y, 3))
    with pytest.raises(ValueError, match="second pass"):
        lj.solve(model, moments, shrinkage="auto")
    with pytest.raises(TypeError, match="not a formula of moments"):
        lj.solve(lj.LogisticRegression(4, 3), moments)
    with pytest.raises(ValueError, match='scatter="pooled"'):
        lj.solve(model, lj.Moments.of(X, y, 3, scatter="diagonal"))
    with pytest.raises(ValueError, match="merge only if alike"):
        moments + lj.Moments.of(X, y, 3, scatter="diagonal")


def test_float64_moments_take_a_condition_number_that_float32_refuses(x64):
    X, y = blobs(30, 4, 3)
    X = X @ mixing(4, 1e4)
    model = lj.solve(lj.LeastSquaresClassifier(4, 3), lj.Moments.of(X, y, 3)).model
    np.testing.assert_allclose(model(X), oracles.least_squares_scores(X, y, 3), atol=1e-7)
