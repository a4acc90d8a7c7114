"""`cross_validate` against brute-force refits."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from data import blobs, mixing
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, linear_model, metrics, model_selection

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
    by_accuracy = hasattr(model, "priors")  # Fisher's discriminant and the generative models.
    assert_array_equal(result.score, result.accuracy if by_accuracy else -np.asarray(result.loss))
    best = np.lexsort(
        (np.asarray(result.loss).mean(1), -np.asarray(result.score).mean(1).round(6))
    )[0]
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
        (lj.LeastSquaresClassifier(4, 3), {"l1": [0.0, 0.1]}, {}),
        (lj.FisherDiscriminant(4, 3), {"shrinkage": [0.0, 0.5]}, {}),
        (lj.OneVsOne(lj.LeastSquaresClassifier(4, 2), 3), L2, {}),
        (lj.GaussianNaiveBayes(4, 3), {}, {}),
    ],
    ids=["squares", "logistic", "fisher-auto", "lasso", "fisher", "one-vs-one", "no-grid"],
)
def test_equals_refits(model, grid, fixed):
    assert_equals_refits(model, X, y, grid, **fixed)


def test_several_keywords_form_their_product():
    grid = {"pooling": [0, 0.5], "l2": [0.3, 0.1]}
    result = assert_equals_refits(lj.QuadraticDiscriminantAnalysis(4, 3), X, y, grid)
    assert_array_equal([*result.grid.values()], [[0, 0, 0.5, 0.5], [0.3, 0.1, 0.3, 0.1]])


def test_near_classes_are_told_apart_beside_one_that_a_column_separates():
    telling = np.c_[X[:, 1:], y == 0].astype(np.float32)
    result = lj.cross_validate(lj.FisherDiscriminant(4, 3), telling, y, folds=FOLDS)
    fitted = lj.solve(lj.FisherDiscriminant(4, 3), telling[FOLDS > 0], y[FOLDS > 0]).model
    assert_allclose(result.accuracy[0, 0], np.mean((fitted.predict(telling) == y)[FOLDS == 0]))


def test_fishers_targets_equal_refits():
    assert_equals_refits(lj.LeastSquaresClassifier(4, 2, targets="fisher"), X, 1 * (y == 1), L2)


def test_wide_folds_of_unequal_sizes_equal_refits():
    X, y = blobs(30, 300, 3)
    model = lj.LinearDiscriminantAnalysis(300, 3)
    assert_equals_refits(model, X, y, {"l2": [0.5, 2]}, folds=np.minimum(np.arange(90) % 4, 2))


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


def test_folds_of_several_blocks_equal_refits():
    X, y = blobs(9000, 4, 3)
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


def test_rows_of_a_class_that_training_lacks_do_not_choose():
    X, y = blobs(10, 4, 2, shift=3)
    y[[0, 1, 12]] = 2, 3, 4
    model, grid, folds = lj.LogisticRegression(4, 5), np.logspace(-4, 0, 9), np.arange(20) % 5
    result = lj.cross_validate(model, X, y, grid={"l2": grid}, folds=folds)
    losses = np.zeros((9, 5))
    for point, fold in np.ndindex(9, 5):
        held, scored = folds == fold, (folds == fold) & (y < 2)
        peer = linear_model.LogisticRegression(C=1 / (16 * grid[point]), solver="newton-cholesky")
        chances = peer.set_params(tol=1e-10).fit(X[~held], y[~held]).predict_proba(X[scored])
        losses[point, fold] = -np.log(chances[np.arange(len(chances)), y[scored]]).mean()
    assert_allclose(result.loss, losses, rtol=2e-3, atol=1e-5)
    assert result.best == {"l2": grid[losses.mean(1).argmin()]}
    assert np.asarray(result.accuracy)[:, :3].max() == 0.75


def test_a_fold_of_an_unseen_class_alone_has_no_say():
    labels, folds = np.where(np.arange(90) < 4, 2, y == 1), np.where(np.arange(90) < 4, 3, FOLDS)
    result = lj.cross_validate(SQUARES, X, labels, grid={"l2": [99, 0.01, 9]}, folds=folds)
    assert_array_equal(np.isnan(result.loss).all(0), [False, False, False, True])
    assert result.best == {"l2": 0.01}


def test_a_generative_classifier_is_chosen_by_its_predictions():
    X, y = datasets.load_digits(return_X_y=True)
    model = lj.QuadraticDiscriminantAnalysis(64, 10)
    result = lj.cross_validate(model, X, y, grid={"l2": np.logspace(-3, 2, 6)})
    assert result.best == {"l2": 1.0}
    assert np.asarray(result.accuracy)[3].mean() > 0.989
    assert np.asarray(result.loss).mean(1).argmin() == 1
    assert "3 (best)" in repr(result)


@pytest.mark.parametrize(
    "splitter",
    [
        model_selection.GroupKFold(3),
        model_selection.TimeSeriesSplit(3),
        model_selection.GroupShuffleSplit(1, test_size=0.3, random_state=0),
    ],
    ids=["groups", "times", "one-split"],
)
def test_scikit_learns_splitters_and_auc_agree_with_its_own_search(splitter):
    order, groups = np.random.default_rng(0).permutation(90), np.arange(90) // 10
    frame, labels = pd.DataFrame(X[order], columns=list("abcd")), y[order] == 1
    groups = None if isinstance(splitter, model_selection.TimeSeriesSplit) else groups

    def auc(model, X, y, weight):
        assert model.feature_names == tuple("abcd")
        return metrics.roc_auc_score(y, model(X)[:, 1], sample_weight=weight)

    model, splits = lj.LeastSquaresClassifier(4, 2), splitter.split(frame, labels, groups)
    result = lj.cross_validate(model, frame, labels, grid=L2, folds=splits, score=auc)
    for fold, (train, test) in enumerate(splitter.split(frame, labels, groups)):
        for point, l2 in enumerate(L2["l2"]):
            peer = linear_model.RidgeClassifier(l2 * len(train) / 2)
            peer.fit(frame.iloc[train], labels[train])
            expected = metrics.get_scorer("roc_auc")(peer, frame.iloc[test], labels[test])
            assert_allclose(np.asarray(result.score)[point, fold], expected, rtol=1e-6)
    means = np.asarray(result.score).mean(1)
    assert means[L2["l2"].index(result.best["l2"])] == pytest.approx(means.max())


def test_a_split_may_repeat_rows_and_be_a_mask():
    train = np.random.default_rng(0).integers(0, 90, 90)
    test = ~np.isin(np.arange(90), train)
    result = lj.cross_validate(SQUARES, X, y, folds=[(train, test)], sample_weight=WEIGHT)
    fitted = lj.solve(SQUARES, X[train], y[train], sample_weight=WEIGHT[train]).model
    assert_allclose(result.loss, fitted.loss(X[test], y[test], sample_weight=WEIGHT[test]), 1e-5)


def test_a_score_chooses_and_ignores_folds_where_it_is_undefined():
    def smallness(model, X, y, weight):
        return np.nan if len(y) == 45 else -np.abs(model.weight).sum()

    folds = np.tile([0, 0, 0, 1, 1, 2], 15)
    assert lj.cross_validate(SQUARES, X, y, grid=L2, folds=folds, score=smallness).best == {"l2": 1}


SPARSE = np.where(np.abs(X) > 0.7, np.abs(X), 0)


@pytest.mark.parametrize(
    ("model", "grid"),
    [
        (SQUARES, L2),
        (LOGISTIC, {"l1": [0.1, 0.01]}),
        (lj.MultinomialNaiveBayes(4, 3), {"smoothing": [1, 9]}),
        (lj.OneVsOne(lj.LogisticRegression(4, 2), 3), {"l2": [1, 0.01]}),
    ],
    ids=["squares", "logistic", "counts", "one-vs-one"],
)
def test_sparse_rows_give_the_dense_answers(model, grid):
    expected = lj.cross_validate(model, SPARSE, y, grid=grid)
    result = lj.cross_validate(model, scipy.sparse.coo_matrix(SPARSE), y, grid=grid)
    assert_allclose([result.loss, result.accuracy], [expected.loss, expected.accuracy], rtol=2e-5)
    assert result.best == expected.best


def test_traced_sparse_rows_splits_and_a_score_equal_the_eager_ones():
    def likelihood(model, X, y, weight):
        return jnp.take_along_axis(model.predict_log_proba(X), y[:, None], 1)[:, 0] @ weight

    def tables(X, y):
        model, grid = lj.MultinomialNaiveBayes(4, 3), {"smoothing": [1, 9]}
        result = lj.cross_validate(model, X, y, grid=grid, folds=splits, score=likelihood)
        return result.loss, result.accuracy, result.score

    # The first split has no training row of class 2, and repeats some of class 0.
    splits = [(np.r_[0:10, 0:50], np.r_[50:70]), (np.r_[0:90:2], np.r_[1:90:2])]
    expected = tables(SPARSE, y)
    assert np.abs(expected).max() < 100
    assert_allclose(jax.jit(tables)(BCOO.fromdense(SPARSE), y), expected, rtol=1e-5)


def test_a_classifiers_offsets_count_in_its_accuracy():
    result = lj.cross_validate(LOGISTIC, X, y, l2=1.0, offset=20 * np.eye(3)[y])
    assert_array_equal(result.accuracy, 1)


def test_separable_folds_warn():
    with pytest.warns(lj.ConvergenceWarning, match="separable"):
        lj.cross_validate(LOGISTIC, X + 20 * np.eye(3, 4)[y], y, grid=L2, folds=3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"folds": 1}, ValueError, "at least 2"),
        ({"folds": 91}, ValueError, "91 folds"),
        ({"folds": FOLDS[:5]}, ValueError, "shape"),
        ({"folds": model_selection.KFold()}, TypeError, "splitter.split"),
        ({"folds": [([0, 50], [90])]}, ValueError, r"test indices of folds\[0\].* 0 to 89"),
        ({"folds": [([], [1])]}, ValueError, "train indices .* no row"),
        ({"folds": [([0, 50], [1], [2])]}, TypeError, "pair of indices"),
        ({"score": "auc"}, TypeError, "function of"),
        ({"score": lambda model, X, y, weight: y}, TypeError, "one number"),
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
