"""Sparse features give the answers of the dense array, by every route."""

import jax
import numpy as np
import pytest
import scipy.sparse as sp
from jax.experimental.sparse import BCOO
from sklearn import naive_bayes

import linjax as lj

RNG = np.random.default_rng(0)


def documents(rows, width, density):
    """Values in [0, 1], in which the first columns tell three classes apart."""
    y = np.arange(rows) % 3
    chance = np.full((rows, width), density)
    chance[np.arange(rows), y] = 0.7
    return np.float32((RNG.random((rows, width)) < chance) * RNG.random((rows, width))), y


SMALL, LARGE = documents(300, 12, 0.2), documents(1500, 900, 0.02)
MODELS = {
    lj.LeastSquaresClassifier: {"l2": 0.01},
    lj.FisherDiscriminant: {"l2": 0.01},
    lj.LinearDiscriminantAnalysis: {"l2": 0.01},
    lj.LogisticRegression: {"l2": 0.01},
    lj.GaussianNaiveBayes: {"l2": 0.01},
    lj.BernoulliNaiveBayes: {},
    lj.MultinomialNaiveBayes: {},
}


def answers(kind, X, y, fitted_to=None, **keywords):
    solution = lj.solve(kind(X.shape[1], 3), fitted_to or X, y, **MODELS[kind] | keywords)
    model = solution.model
    return getattr(model, "predict_proba", model)(X), solution.loss


def assert_same(found, expected):
    np.testing.assert_allclose(found[0], expected[0], atol=5e-5)
    np.testing.assert_allclose(found[1], expected[1], rtol=1e-5)


@pytest.mark.parametrize("data", [SMALL, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("kind", MODELS)
def test_scipy_rows_with_weights_and_in_batches(kind, data):
    (X, y), weight = data, RNG.integers(3, size=len(data[1]))
    expected, rows = answers(kind, X, y, sample_weight=weight), sp.csr_array(X)
    assert_same(answers(kind, rows, y, sample_weight=weight), expected)
    batches = [(rows[i::2], y[i::2], weight[i::2]) for i in range(2)]
    assert_same(answers(kind, rows, None, batches), expected)


def untidy(X):
    """Each entry as two halves, in no order, with 64-bit indices."""
    row, column = (np.tile(index, 2) for index in np.nonzero(X))
    order = RNG.permutation(len(row))
    row, column = row[order], column[order]
    return X[row, column] / 2, (row.astype(np.int64), column.astype(np.int64))


@pytest.mark.parametrize("form", ["coo", "csr", "csc", "lil", "dok", "bsr", "matrix", "bcoo"])
def test_any_format_with_duplicate_entries(form):
    X, y = SMALL
    entries, index = untidy(X)
    rows = sp.coo_array((entries, index), X.shape)
    if form == "bcoo":
        rows = BCOO((entries, np.column_stack(index).astype(np.int32)), shape=X.shape)
    else:
        rows = sp.coo_matrix(rows) if form == "matrix" else rows.asformat(form)
    assert_same(answers(lj.GaussianNaiveBayes, rows, y), answers(lj.GaussianNaiveBayes, X, y))


def test_a_matrix_with_unsorted_duplicates_is_left_as_it_was():
    rows = sp.csr_array(([1.0, 2, 3, 4], [1, 0, 1, 0], [0, 3, 4]), (2, 2))
    model = lj.solve(lj.MultinomialNaiveBayes(2, 2), rows, [0, 1], smoothing=0).model
    np.testing.assert_allclose(model.probabilities, [[1 / 3, 2 / 3], [1, 0]], atol=1e-7)
    assert rows.indices.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        (lj.FisherDiscriminant, LARGE),
        (lj.GaussianNaiveBayes, SMALL),
        (lj.MultinomialNaiveBayes, SMALL),
    ],
)
def test_bcoo_under_jit_has_the_derivatives_of_finite_differences(kind, data, x64):
    (X, y), name = data, "smoothing" if kind is lj.MultinomialNaiveBayes else "l2"
    entries, index = untidy(X)
    rows = BCOO((entries, np.column_stack(index)), shape=X.shape)

    def chance(rows, strength, first):
        weight = (np.arange(len(y)) < 9) * first + 1
        return answers(kind, rows, y, sample_weight=weight, **{name: strength})[0][:3, 0].sum()

    value, slopes = jax.jit(jax.value_and_grad(chance, (1, 2)))(rows, 0.5, 1.0)
    np.testing.assert_allclose(value, chance(X, 0.5, 1.0), rtol=1e-7)
    for slope, (a, b) in zip(slopes, 1e-4 * np.eye(2), strict=True):
        change = chance(X, 0.5 + a, 1 + b) - chance(X, 0.5 - a, 1 - b)
        np.testing.assert_allclose(slope, change / 2e-4, rtol=1e-5)


def test_shrinkage_and_a_penalty_for_each_feature_need_no_matrix_either():
    X, y = LARGE
    keywords = {"l2": RNG.uniform(0.01, 0.1, X.shape[1]), "shrinkage": 0.3}
    expected = answers(lj.FisherDiscriminant, X, y, **keywords)
    assert_same(answers(lj.FisherDiscriminant, sp.csr_array(X), y, **keywords), expected)


def test_a_column_that_is_constant_in_one_class_keeps_the_other_scores_exact():
    X, y = SMALL
    X = np.c_[X, np.where(y == 0, 1, X[:, 5])]
    model = lj.solve(lj.GaussianNaiveBayes(13, 3), sp.csr_array(X), y).model
    expected = lj.solve(lj.GaussianNaiveBayes(13, 3), X, y).model.predict_proba(X)
    np.testing.assert_allclose(jax.jit(model.predict_proba)(BCOO.fromdense(X)), expected, atol=5e-5)


def test_multinomial_naive_bayes_is_scikit_learns():
    X, y = np.round(9 * LARGE[0]), LARGE[1]
    model = lj.solve(lj.MultinomialNaiveBayes(900, 3), X, y, smoothing=0.3).model
    peer = naive_bayes.MultinomialNB(alpha=0.3).fit(np.float64(X), y)
    np.testing.assert_allclose(model.weight, peer.feature_log_prob_, atol=2e-6)
    np.testing.assert_allclose(model.predict_proba(X), peer.predict_proba(X), atol=5e-5)


@pytest.mark.parametrize("kind", [k for k in MODELS if k is not lj.LinearDiscriminantAnalysis])
def test_a_matrix_whose_dense_form_would_take_40_gigabytes(kind):
    size, y = 100_000, np.arange(100_000) % 3
    columns = np.c_[y, RNG.integers(3, size, size)].ravel()
    rows = sp.csr_array((np.ones(2 * size), columns, 2 * np.arange(size + 1)), (size, size))
    model = lj.solve(kind(size, 3), rows, y, **MODELS[kind]).model
    assert (model.predict(rows) == y).all()


@pytest.mark.parametrize("kind", [lj.FisherDiscriminant, lj.LinearDiscriminantAnalysis])
@pytest.mark.parametrize("rows", [25_000, 60_000])
def test_what_needs_a_matrix_past_the_limit_is_refused(kind, rows):
    with pytest.raises(ValueError, match="past the limit"):
        lj.solve(kind(50_000, 3), sp.eye_array(rows, 50_000), np.arange(rows) % 3)


def test_a_bad_entry_is_named():
    X = SMALL[0].copy()
    X[7, 2] = -1
    with pytest.raises(ValueError, match=r"row 7, column 2\) is -1"):
        lj.solve(lj.MultinomialNaiveBayes(12, 3), sp.csr_array(X), SMALL[1])
