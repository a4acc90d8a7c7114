"""A path is the fits that `solve` gives, whatever they share."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from test_lasso import draw, violation

import linjax as lj
from linjax import plot

_, X, y = draw("softmax", "tall")
VALUES = [0.01, 0.3, 0.0, 0.03, 0.1, 0.003]


def fit_at(fits, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], fits.model)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (lj.LogisticRegression(12, 3), "l2"),
        (lj.LogisticRegression(12, 3, use_bias=False), "l1"),
        (lj.LeastSquaresClassifier(12, 3), "l1"),
        (lj.LeastSquaresClassifier(12, 3), "l2"),
        (lj.GLM(12, family="gaussian"), "l2"),
        (lj.OrdinalRegression(12, 3), "l1"),
        (lj.LinearDiscriminantAnalysis(12, 3), "shrinkage"),
        (lj.QuadraticDiscriminantAnalysis(12, 3), "pooling"),
        (lj.OneVsRest(lj.LogisticRegression(12, 2), 3), "l1"),
    ],
    ids=lambda part: part if isinstance(part, str) else type(part).__name__,
)
def test_each_fit_is_that_of_solve_in_the_given_order(model, name):
    weight = np.arange(len(X)) % 3
    fits = lj.path(model, X, y, sample_weight=weight, **{name: VALUES})
    np.testing.assert_allclose(fits.grid[name], VALUES)
    for i, value in enumerate(VALUES):
        expected = lj.solve(model, X, y, sample_weight=weight, **{name: value})
        np.testing.assert_allclose(fits.loss[i], expected.loss, rtol=1e-5)
        np.testing.assert_allclose(fit_at(fits, i)(X), expected.model(X), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "design", "end"),
    [("logistic", "wide", 1e-2), ("poisson", "tall", 1e-4), ("least squares", "correlated", 1e-4)],
)
def test_auto_starts_at_the_least_penalty_that_zeroes_every_weight(kind, design, end):
    model, X, y = draw(kind, design)
    fits = lj.path(model, X, y, l1="auto")
    values, empty = np.asarray(fits.grid["l1"]), fit_at(fits, 0)
    assert not empty.weight.any()
    least = violation(kind, empty, X, y, 0.0)
    np.testing.assert_allclose(values, least * np.geomspace(1, end, 100), rtol=1e-4)
    assert max(violation(kind, fit_at(fits, i), X, y, values[i]) for i in range(100)) < 2e-5


def test_auto_looks_inside_ensembles_and_heeds_offsets():
    pairs = lj.path(lj.OneVsOne(lj.LeastSquaresClassifier(12, 2), 3), X, y, l1="auto")
    offset = lj.path(lj.LogisticRegression(12, 2), X, y == 0, l1="auto", offset=X[:, 0])
    for weight in pairs.model.members.weight, offset.model.weight:
        assert not weight[0].any()
        assert weight[1].any()


def test_sparse_rows_with_a_penalty_for_each_feature():
    model, X, y = draw("softmax", "sparse")
    l1, l2 = np.outer([0.02, 0.01, 0.005, 0.002], np.arange(2000) % 3 + 1), np.full(2000, 1e-3)
    fits = lj.path(model, scipy.sparse.csc_array(X), y, l1=l1, l2=l2)
    assert max(violation("softmax", fit_at(fits, i), X, y, l1[i], l2) for i in range(4)) < 1e-5


def test_moments_and_batches():
    model, values = lj.LinearDiscriminantAnalysis(12, 3), [0.1, 1.0]
    expected = lj.path(model, X, y, l2=values).loss
    for data in lj.Moments.of(X, y, 3), [(X[:150], y[:150]), (X[150:], y[150:])]:
        np.testing.assert_allclose(lj.path(model, data, l2=values).loss, expected, rtol=1e-5)


def test_auto_under_jit():
    model = lj.LogisticRegression(12, 2)
    expected = lj.path(model, X, y == 0, l1="auto")
    fits = jax.jit(lambda X: lj.path(model, X, y == 0, l1="auto"))(X).check()
    np.testing.assert_allclose(fits.grid["l1"], expected.grid["l1"], rtol=1e-5)
    np.testing.assert_allclose(fits.model.weight, expected.model.weight, atol=5e-5)


def test_the_derivative_of_each_loss_in_its_penalty_is_half_the_squared_weights():
    def total(values):
        fits = lj.path(lj.LogisticRegression(12, 2), X, y == 0, l2=values)
        return fits.loss.sum(), fits.model.weight

    slopes, weight = jax.jit(jax.grad(total, has_aux=True))(np.float32([0.01, 1, 0.1]))
    np.testing.assert_allclose(slopes, np.square(weight).sum((1, 2)) / 2, rtol=1e-4)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"l2": 0.1}, TypeError, "none is"),
        ({"l2": [1, 2], "l1": [1, 2]}, TypeError, "l2 and l1"),
        ({"l2": [1, -2]}, ValueError, "at least 0"),
        ({"l2": []}, ValueError, "sequence of numbers"),
        ({"l1": "all"}, ValueError, '"auto"'),
        ({"l1": np.ones((2, 5))}, ValueError, "12 features"),
        ({"shrinkage": [0.1]}, TypeError, "no keyword 'shrinkage'"),
    ],
)
def test_bad_keywords_are_refused(keywords, error, message):
    with pytest.raises(error, match=message):
        lj.path(lj.LogisticRegression(12, 3), X, y, **keywords)


def test_faults_are_reported_as_solve_does():
    model = lj.LogisticRegression(12, 2)
    with pytest.raises(ValueError, match="column 3"):
        lj.path(model, np.where(X[5, 3] == X, np.nan, X), y == 0, l1="auto")
    with pytest.warns(lj.ConvergenceWarning, match="Fit 1 .*separable"):
        lj.path(model, X, X[:, 0] > 0, l2=[1, 0, 0.1])


def test_the_table_and_the_picture():
    frame = pd.DataFrame(X, columns=[f"${i}_" for i in range(12)])
    fits = lj.path(lj.LogisticRegression(12, 2), frame, y == 0, l1=[0.01, 1, 0.03])
    assert repr(fits).splitlines()[3].split()[:3] == ["1", "1", "converged"]
    plt.switch_backend("agg")
    ax = plot.path(fits, top=2)
    ax.figure.canvas.draw()
    assert ax.get_legend().get_texts()[0].get_text() == "$0_"
    np.testing.assert_allclose(
        ax.lines[0].get_ydata(), np.asarray(fits.model.weight)[[0, 2, 1], 0, 0]
    )
    assert len(ax.collections[0].get_segments()) == np.any(fits.model.weight, 0).sum() - 2
    with pytest.raises(ValueError, match="what linjax"):
        plot.path(lj.solve(lj.LogisticRegression(12, 3), X, y))
    plt.close("all")
