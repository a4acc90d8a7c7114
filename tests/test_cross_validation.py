"""`cross_validate` against brute-force refits."""

import jax
import numpy as np
import pytest
from data import blobs, mixing
from numpy.testing import assert_allclose, assert_array_equal

import linjax as lj
from linjax._data.inputs import read_block
from linjax._fitting.folds import read_folds

X, y = blobs(30, 4, 3, shift=1.5)
WEIGHT, FOLDS = 1.0 + np.arange(90) % 4, np.arange(90) % 3
SQUARES, LOGISTIC = lj.LeastSquaresClassifier(4, 3), lj.LogisticRegression(4, 3)
L2 = {"l2": [0.0, 1.0, 0.05]}


def assert_equals_refits(model, X, y, grid, tolerance=2e-5, weight=WEIGHT, folds=FOLDS, **fixed):
    result = lj.cross_validate(model, X, y, grid=grid, folds=folds, sample_weight=weight, **fixed)
    zero = dict.fromkeys(grid, 0)
    for (point, fold), loss in np.ndenumerate(result.loss):
        keywords, held = {name: result.grid[name][point] for name in grid}, folds == fold
        rest = (X[~held], y[~held])
        fitted = lj.solve(model, *rest, sample_weight=weight[~held], **keywords, **fixed).model
        expected = fitted.loss(X[held], y[held], sample_weight=weight[held], **zero)
        assert_allclose(loss, expected, rtol=tolerance)
        right = np.average(fitted.predict(X[held]) == y[held], weights=weight[held])
        assert_allclose(np.asarray(result.accuracy)[point, fold], right, atol=1e-6 + 1 / len(y) / 3)
    best = np.mean(np.asarray(result.loss), 1).argmin()
    assert result.best == {name: pytest.approx(result.grid[name][best]) for name in grid}
    refit = lj.solve(model, X, y, sample_weight=weight, **result.best, **fixed)
    assert_allclose(result.solution.loss, refit.loss, rtol=tolerance)
    return result


@pytest.mark.parametrize(
    ("model", "grid", "fixed"),
    [
        (SQUARES, L2, {}),
        (LOGISTIC, L2, {}),
        (lj.FisherDiscriminant(4, 3), L2, {"shrinkage": "auto"}),
        (lj.OneVsOne(lj.LeastSquaresClassifier(4, 2), 3), L2, {}),
        (lj.GaussianNaiveBayes(4, 3), {}, {}),
    ],
    ids=["squares", "logistic", "fisher-auto", "one-vs-one", "no-grid"],
)
def test_equals_refits(model, grid, fixed):
    assert_equals_refits(model, X, y, grid, **fixed)


def test_several_keywords_form_their_product():
    grid = {"pooling": [0, 0.5], "l2": [0.3, 0.1]}
    result = assert_equals_refits(lj.QuadraticDiscriminantAnalysis(4, 3), X, y, grid)
    assert_array_equal([*result.grid.values()], [[0, 0, 0.5, 0.5], [0.3, 0.1, 0.3, 0.1]])


def test_a_basis_expansion_equals_refits():
    assert_equals_refits(lj.BasisExpansion(lj.Polynomial(1, 4), SQUARES), X[:, :1], y, L2, 1e-4)


def test_ill_conditioned_and_collinear_folds_get_their_second_pass():
    assert_equals_refits(SQUARES, X @ mixing(4, 1e4), y, L2, 1e-3)
    assert_equals_refits(SQUARES, X[:, [0, 1, 2, 2]], y, L2)


def test_a_glm_keeps_each_rows_offset():
    model, offset = lj.GLM(4, family="poisson"), X[::-1, 0] / 3
    result = lj.cross_validate(model, X, y, folds=FOLDS, offset=offset, l2=0.1)
    held = FOLDS == 1
    fitted = lj.solve(model, X[~held], y[~held], offset=offset[~held], l2=0.1).model
    assert_allclose(result.loss[0, 1], fitted.loss(X[held], y[held], offset=offset[held]), 1e-5)
    assert np.isnan(result.accuracy).all()


def test_fits_that_borrow_a_sampled_hessian_equal_refits():
    X, y = blobs(12_000, 4, 3)
    assert_equals_refits(LOGISTIC, X, y, L2, weight=np.ones(len(y)), folds=np.arange(len(y)) % 3)


def test_a_traced_path_of_iterative_fits_equals_the_eager_one():
    def losses(l2):
        return lj.cross_validate(LOGISTIC, X, y, grid={"l2": l2}, folds=FOLDS).loss

    l2 = np.array([0.1, 1.0, 0.05])
    assert_allclose(jax.jit(losses)(l2), losses(l2), rtol=1e-5)


def test_traced_losses_and_their_gradient():
    def losses(l2, y):
        return lj.cross_validate(SQUARES, X, y, grid={"l2": l2}, folds=3, sample_weight=WEIGHT).loss

    l2, step = np.array([0.1, 1.0, 0.05]), 0.01
    slope, table = jax.jit(jax.grad(lambda *a: ((t := losses(*a)).sum(), t), has_aux=True))(l2, y)
    assert_allclose(table, losses(l2, y), rtol=1e-5)
    change = np.sum(losses(l2 * (1 + step), y) - losses(l2 * (1 - step), y), 1)
    assert_allclose(slope, change / (2 * step * l2), rtol=5e-3, atol=1e-3)


def test_counted_folds_are_stratified_on_sorted_classes():
    labels, weight = np.repeat([0, 1, 2], [71, 14, 5]), np.arange(90) != 3
    block = read_block(SQUARES._schema, X, labels, weight)
    plain, shuffled = (read_folds(5, block, key).of_row for key in (None, jax.random.key(0)))
    for folds in (plain, shuffled):
        table = np.array([np.bincount(labels[folds == fold], minlength=3) for fold in range(5)])
        assert_array_equal(table.sum(0), [70, 14, 5])
        assert np.ptp(table, axis=0).max() <= 1
    assert (plain != shuffled).any()


def test_rows_of_weight_zero_are_deleted():
    live = np.arange(90) % 30 != 1
    spoilt, labels = np.where(live[:, None], X, np.nan), np.where(live, y, -1)
    result = lj.cross_validate(SQUARES, spoilt, labels, grid=L2, folds=3, sample_weight=live)
    expected = lj.cross_validate(SQUARES, X[live], y[live], grid=L2, folds=3)
    assert_allclose(result.loss, expected.loss, rtol=1e-5)


def test_a_class_of_one_row_does_not_hide_the_best_point():
    labels = np.where(np.arange(90) == 0, 2, y == 1)
    result = lj.cross_validate(lj.GaussianNaiveBayes(4, 3), X, labels, grid={"l2": [9, 0.5, 99]})
    assert result.best == {"l2": 0.5}


def test_separable_folds_warn():
    with pytest.warns(lj.ConvergenceWarning, match="separable"):
        lj.cross_validate(LOGISTIC, X + 20 * np.eye(3, 4)[y], y, grid=L2, folds=3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"folds": 1}, ValueError, "at least 2"),
        ({"folds": 91}, ValueError, "91 folds"),
        ({"folds": FOLDS[:5]}, ValueError, "shape"),
        ({"y": 1 * (FOLDS == 0)}, ValueError, "Without fold 0"),
        ({"X": np.where(np.arange(90)[:, None] == 7, np.nan, X)}, ValueError, "row 7"),
        ({"y": y + 1}, ValueError, "labels"),
        ({"grid": {"l2": [1, -1]}}, ValueError, "l2 must be"),
        ({"grid": {"l2": []}}, ValueError, "list of numbers"),
        ({"grid": {"C": [1]}}, TypeError, "no keyword 'C'"),
        ({"l2": 1.0}, TypeError, "also given"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        lj.cross_validate(SQUARES, **{"X": X, "y": y, "grid": L2, "folds": FOLDS} | arguments)


def test_accuracy_decides_where_fishers_axes_span_all_the_features():
    grid = {"l2": [0.01, 1000.0]}
    result = lj.cross_validate(lj.FisherDiscriminant(2, 3), X[:, :2] * [1, 10], y, grid=grid)
    assert result.accuracy[0].mean() > result.accuracy[1].mean()
    assert result.best == {"l2": 0.01}


def test_a_fitted_perceptron_does_not_remember_the_held_out_rows():
    noise, labels = np.random.default_rng(0).standard_normal((60, 200)), np.arange(60) % 2
    fresh = lj.Perceptron(200, 2)
    fitted = lj.solve(fresh, noise, labels).model
    expected = lj.cross_validate(fresh, noise, labels).accuracy
    assert_array_equal(lj.cross_validate(fitted, noise, labels).accuracy, expected)
