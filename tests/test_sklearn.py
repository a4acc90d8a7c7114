"""The estimators, beside the core and beside scikit-learn's own."""

import inspect
import pickle
import warnings

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from data import blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import discriminant_analysis, exceptions, linear_model, naive_bayes, svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectFromModel
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import linjax as lj
from linjax import sklearn as ours

X, y = blobs(50, 4, 3, shift=1.5)
N = len(y)

CLOSED_FORMS = [
    ours.LeastSquaresClassifier(),
    ours.FisherDiscriminant(),
    ours.LinearDiscriminantAnalysis(),
    ours.QuadraticDiscriminantAnalysis(),
    ours.GaussianNaiveBayes(),
    ours.BernoulliNaiveBayes(binarize=0.7),
]
ESTIMATORS = [
    *CLOSED_FORMS,
    ours.LogisticRegression(l2=1e-2),
    ours.Perceptron(),
    ours.OneVsRest(ours.LeastSquaresClassifier()),
    ours.OneVsOne(ours.LeastSquaresClassifier()),
]
UNCOMPILED = [e for e in ESTIMATORS if not isinstance(e, ours.Perceptron)]

# The classes overlap, so the perceptron never stops by itself.
pytestmark = pytest.mark.filterwarnings("ignore:.*ran out of steps:linjax.ConvergenceWarning")


def each(estimators):
    return pytest.mark.parametrize("estimator", estimators, ids=lambda e: type(e).__name__)


def scores(estimator, x=X):
    return getattr(estimator, "predict_proba", estimator.decision_function)(x)


# Agreement with scikit-learn, by the conversions that the manual gives


@pytest.mark.parametrize(
    ("estimator", "peer"),
    [
        (
            ours.LogisticRegression(l2=1 / (0.5 * N)),
            linear_model.LogisticRegression(C=0.5, tol=1e-10, solver="newton-cg"),
        ),
        (
            ours.LinearDiscriminantAnalysis(),
            discriminant_analysis.LinearDiscriminantAnalysis(),
        ),
        (
            ours.FisherDiscriminant(),
            discriminant_analysis.LinearDiscriminantAnalysis(),
        ),
        (
            ours.QuadraticDiscriminantAnalysis(),
            discriminant_analysis.QuadraticDiscriminantAnalysis(),
        ),
        (
            ours.GaussianNaiveBayes(l2=0.1 * X.var(0).max()),
            naive_bayes.GaussianNB(var_smoothing=0.1),
        ),
        (
            ours.LogisticRegression(l1=0.7 / (0.1 * N), l2=0.3 / (0.1 * N)),
            linear_model.LogisticRegression(
                C=0.1, l1_ratio=0.7, solver="saga", tol=1e-12, max_iter=10**5, random_state=0
            ),
        ),
        (
            ours.BernoulliNaiveBayes(smoothing=2, binarize=0.7),
            naive_bayes.BernoulliNB(alpha=2, binarize=0.7),
        ),
    ],
    ids=lambda e: type(e).__name__,
)
def test_probabilities_equal_scikit_learns(estimator, peer):
    assert_allclose(scores(clone(estimator).fit(X, y)), peer.fit(X, y).predict_proba(X), atol=1e-7)


def test_multinomial_naive_bayes_equals_scikit_learns_whole_or_in_sparse_batches():
    counts, estimator = np.round(3 * np.abs(X)), ours.MultinomialNaiveBayes(smoothing=0.5)
    expected = naive_bayes.MultinomialNB(alpha=0.5).fit(counts, y).predict_proba(counts)
    assert_allclose(scores(clone(estimator).fit(counts, y), counts), expected, atol=1e-12)
    streamed = in_batches(estimator, sparse.csr_array(counts), y, 13)
    assert_allclose(scores(streamed, counts), expected, atol=1e-12)


def test_least_squares_with_l1_and_no_bias_is_the_lasso_with_alpha_half_of_l1():
    estimator = ours.LeastSquaresClassifier(l1=0.4, use_bias=False).fit(X, y == 0)
    peer = linear_model.Lasso(0.2, fit_intercept=False, tol=1e-14).fit(X, np.where(y, -1, 1))
    assert_allclose(estimator.coef_[0], peer.coef_, atol=1e-7)
    assert not hasattr(estimator, "partial_fit")


def test_least_squares_is_ridge_with_alpha_half_of_l2_n():
    estimator = ours.LeastSquaresClassifier(l2=2 * 30 / N).fit(X, y)
    peer = linear_model.RidgeClassifier(alpha=30).fit(X, y)
    assert_allclose(2 * estimator.coef_, peer.coef_, atol=1e-12)
    assert_allclose(2 * estimator.intercept_ - 1, peer.intercept_, atol=1e-12)


@pytest.mark.parametrize("name", sorted({*ours.__all__} - {"ConvergenceWarning", "from_sklearn"}))
def test_every_keyword_of_a_model_is_a_parameter_of_its_estimator(name):
    model, estimator = getattr(lj, name), getattr(ours, name)
    taken = set(inspect.signature(estimator).parameters)
    options = {
        p.name for p in inspect.signature(model).parameters.values() if p.kind == p.KEYWORD_ONLY
    }
    keywords = {"l2", "l1"} if "loss_keywords" in taken else set()
    if not {"estimator", "loss_keywords"} & taken:
        keywords = set(model._keywords)
    assert (options | keywords) - {"key", "offset"} <= taken


# Inputs


@pytest.mark.parametrize(
    "names",
    [
        np.array(["$a", "b", "c"]),
        np.array(["a", "b", "c"], object),
        np.array([-7, 0, 12]),
        np.array([-128, 0, 127], np.int8),
        np.array([1, 10**12, 10**15]),
        np.array([1.0, 2.0, 5.0]),
    ],
    ids=str,
)
def test_any_labels_come_back_as_they_were_given(names):
    estimator = ours.FisherDiscriminant().fit(X, names[y])
    assert_array_equal(estimator.classes_, names, strict=True)
    assert_array_equal(estimator.predict(X), names[ours.FisherDiscriminant().fit(X, y).predict(X)])


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (np.where(y == 2, np.nan, y), "NaN"),
        (np.array(["a", "b", None], object)[y], "None"),
        (pd.Series(["a", "b", None], dtype="string")[y], "None"),
        (y / 2, "continuous"),
        (0 * y, "1 class"),
        (y[1:], "shape"),
    ],
)
def test_bad_labels_are_refused_by_name(labels, cause):
    with pytest.raises(ValueError, match=cause):
        ours.FisherDiscriminant().fit(X, labels)


def test_a_frame_gives_its_column_names():
    frame = pd.DataFrame(X, columns=list("abcd"))
    estimator = ours.FisherDiscriminant().set_output(transform="pandas")
    estimator.fit(frame, pd.Series(y).astype("category"))
    assert list(estimator.feature_names_in_) == list("abcd")
    assert list(estimator.transform(frame)) == ["fisherdiscriminant0", "fisherdiscriminant1"]
    assert estimator.model_.feature_names == tuple("abcd")
    with pytest.raises(ValueError, match=r"same order.*\nX has \['b', 'a', 'd', 'c'\]"):
        estimator.predict(frame[list("badc")])


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])
def test_dates_are_refused_by_the_name_of_their_column(make):
    frame = make({"a": X[:, 0], "when": np.arange(N).astype("datetime64[ms]")})
    with pytest.raises(TypeError, match=r"column 'when'.*dates"):
        ours.FisherDiscriminant().fit(frame, y)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function", "transform"])
def test_a_bad_value_is_refused_with_its_place(method, bad):
    x = X.copy()
    x[7, 2] = bad
    with pytest.raises(ValueError, match=r"row 7.* column 2"):
        getattr(ours.FisherDiscriminant().fit(X, y), method)(x)


def test_a_failed_fit_leaves_no_stale_model():
    estimator = ours.FisherDiscriminant().fit(X, y)
    with pytest.raises(ValueError, match="row 0, column 0"):
        estimator.fit(X * np.nan, y)
    with pytest.raises(NotFittedError):
        estimator.predict(X)


@pytest.mark.parametrize(
    ("class_weight", "repeats"), [({0: 3}, [3, 1, 1]), ("balanced", [5, 1, 1])], ids=str
)
def test_class_weights_are_repeated_rows(class_weight, repeats):
    x, labels = X[40:], y[40:]
    rows = np.repeat(np.arange(len(x)), np.array(repeats)[labels])
    weighted = ours.LeastSquaresClassifier(class_weight=class_weight).fit(x, labels)
    assert_allclose(weighted.coef_, ours.LeastSquaresClassifier().fit(x[rows], labels[rows]).coef_)


def test_balance_counts_the_sample_weights():
    weight = np.array([0.0, 1.0, 7.0])[y]
    model = ours.FisherDiscriminant(class_weight="balanced").fit(X, y, weight).model_
    assert_allclose(np.exp(model.log_priors), [0, 0.5, 0.5])


@pytest.mark.parametrize("class_weight", [{"0": 2}, {0: -1}, "even"], ids=str)
def test_bad_class_weights_are_refused(class_weight):
    with pytest.raises(ValueError, match="class_weight"):
        ours.FisherDiscriminant(class_weight=class_weight).fit(X, y)


@each(ESTIMATORS)
def test_sparse_input_gives_the_dense_fit(estimator):
    x = np.where(X > 0, X, 0)
    fitted = clone(estimator).fit(sparse.csc_array(x), y)
    assert_allclose(
        scores(fitted, sparse.coo_matrix(x)), scores(clone(estimator).fit(x, y), x), atol=1e-9
    )


@each(
    [
        ours.LeastSquaresClassifier(l2=0.01),
        ours.FisherDiscriminant(l2=0.01),
        ours.LogisticRegression(l2=0.01),
    ]
)
def test_wide_sparse_input_gives_the_dense_fit_and_names_a_bad_value(estimator):
    rng = np.random.default_rng(0)
    x, labels = rng.random((30, 200)) * (rng.random((30, 200)) < 0.2), np.arange(30) % 3
    x[:, 5] *= 1e4
    expected, holed = scores(clone(estimator).fit(x[1:], labels[1:]), x), x.copy()
    holed[0, 7] = np.nan
    fitted = clone(estimator).fit(sparse.csr_array(holed), labels, np.arange(30) > 0)
    assert_allclose(scores(fitted, x), expected, atol=1e-7)
    with pytest.raises(ValueError, match="row 0, column 7"):
        clone(estimator).fit(sparse.csr_array(holed), labels)


# Precision


def test_float64_is_kept_without_changing_the_global_setting():
    plain = ours.FisherDiscriminant().fit(X, y)
    shifted = pickle.loads(pickle.dumps(ours.FisherDiscriminant().fit(X + 1e8, y)))
    assert not jax.config.jax_enable_x64
    assert shifted.coef_.dtype == shifted.model_.components.dtype == np.float64
    assert_allclose(shifted.predict_proba(X + 1e8), plain.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize(
    ("given", "used"), [("float32", "float32"), ("uint8", "float32"), ("int64", "float64")]
)
def test_the_precision_is_the_least_that_holds_the_input(given, used):
    x = (10 * X + 100).astype(given)
    assert ours.LeastSquaresClassifier().fit(x, y).decision_function(x).dtype == used


@each([ours.FisherDiscriminant(), ours.GaussianNaiveBayes()])
def test_the_module_works_under_jit_in_the_ambient_precision(estimator):
    fitted = clone(estimator).fit(X, y)
    assert_array_equal(jax.jit(lambda x: fitted.model_.predict(x))(X), fitted.predict(X))


# partial_fit


def in_batches(estimator, x, labels, size):
    estimator = clone(estimator)
    for start in range(0, x.shape[0], size):
        estimator.partial_fit(x[start : start + size], labels[start : start + size], [0, 1, 2])
    return estimator


@each(CLOSED_FORMS)
def test_batches_sorted_by_class_give_the_whole_fit(estimator):
    assert_allclose(
        scores(in_batches(estimator, X, y, 13)), scores(clone(estimator).fit(X, y)), atol=1e-10
    )


@each(CLOSED_FORMS)
def test_partial_fit_goes_on_from_fit(estimator):
    resumed = pickle.loads(pickle.dumps(clone(estimator).fit(X[::2], y[::2])))
    resumed.partial_fit(sparse.csr_array(X[1::2]), y[1::2])
    assert_allclose(scores(resumed), scores(clone(estimator).fit(X, y)), atol=1e-10)


@each(CLOSED_FORMS[:4])
@pytest.mark.parametrize(
    ("last", "atol"),
    [
        (X[:, 0], 1e-9),
        (1e3 * X[:, 0] - X[:, 1] + 50, 1e-9),
        (0 * y + 3.0, 1e-9),
        (X[:, 0] + 1e-3 * X[:, 3], 1e-7),
    ],
    ids=["repeated", "combined", "constant", "nearly repeated"],
)
def test_partial_fit_takes_collinear_columns(estimator, last, atol):
    x = np.column_stack([X[:, :3], last])
    streamed, whole = in_batches(estimator, x, y, 40), clone(estimator).fit(x, y)
    assert_allclose(scores(streamed, x), scores(whole, x), atol=atol)


def test_partial_fit_takes_fewer_rows_than_columns():
    rows = [0, 50, 100]
    streamed = in_batches(ours.LeastSquaresClassifier(), X[rows], y[rows], 1)
    shortest = np.linalg.pinv(X[rows] - X[rows].mean(0), rcond=1e-10) @ (np.eye(3) - 1 / 3)
    assert_allclose(streamed.coef_, shortest.T, atol=1e-10)


def test_predictions_wait_for_a_second_class():
    estimator = ours.FisherDiscriminant().partial_fit(X[:50], y[:50], [0, 1, 2])
    with pytest.raises(NotFittedError, match="two classes"):
        estimator.predict(X)


@pytest.mark.parametrize(
    ("batch", "cause"),
    [((X * np.nan, y), "row 0, column 0"), ((X, y + 1), r"\[3\]"), ((X, y, [0, 1]), "before")],
)
def test_a_refused_batch_changes_nothing(batch, cause):
    estimator = in_batches(ours.FisherDiscriminant(), X[::2], y[::2], N)
    with pytest.raises(ValueError, match=cause):
        estimator.partial_fit(*batch)
    estimator.partial_fit(X[1::2], y[1::2])
    assert_allclose(scores(estimator), scores(ours.FisherDiscriminant().fit(X, y)), atol=1e-10)


def test_partial_fit_says_what_it_cannot_do():
    assert not hasattr(ours.FisherDiscriminant(shrinkage="auto"), "partial_fit")
    with pytest.raises(ValueError, match="classes must be passed"):
        ours.FisherDiscriminant().partial_fit(X, y)
    with pytest.raises(ValueError, match="balanced"):
        ours.FisherDiscriminant(class_weight="balanced").partial_fit(X, y, [0, 1, 2])
    with pytest.raises(ValueError, match="more columns than rows"):
        ours.LeastSquaresClassifier().fit(X[::50], y[::50]).partial_fit(X, y)


# With the rest of scikit-learn


@each(ESTIMATORS)
def test_works_in_a_calibrated_pipeline(estimator):
    pipeline = make_pipeline(StandardScaler(), CalibratedClassifierCV(estimator, cv=3)).fit(X, y)
    assert_allclose(pipeline.predict_proba(X).sum(1), 1)
    assert pipeline.score(X, y) > 0.65


def test_a_parallel_search_equals_a_serial_one():
    pipeline = make_pipeline(StandardScaler(), ESTIMATORS[0])
    grid = {"leastsquaresclassifier": UNCOMPILED}
    serial, parallel = (
        GridSearchCV(pipeline, grid, cv=2, n_jobs=jobs, error_score="raise").fit(X, y)
        for jobs in (1, 2)
    )
    assert_array_equal(*(search.cv_results_["mean_test_score"] for search in (serial, parallel)))


@each(UNCOMPILED)
def test_an_estimator_compiles_nothing(estimator, caplog):
    with jax.log_compiles():
        scores(clone(estimator).fit(X[3:, :3], y[3:]), X[5:, :3])
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text


def test_select_from_model_keeps_each_feature_that_the_lasso_keeps():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((500, 30))
    labels = x[:, :10] @ np.linspace(0.3, 3, 10) + rng.logistic(size=500) > 0
    selector = SelectFromModel(ours.LogisticRegression(l1=0.01)).fit(x, labels)
    assert_array_equal(selector.get_support(), selector.estimator_.coef_[0] != 0)
    assert 10 <= selector.get_support().sum() < 30


@pytest.mark.parametrize("category", [lj.ConvergenceWarning, exceptions.ConvergenceWarning])
def test_either_librarys_filter_silences_the_warning(category):
    with pytest.warns(category, match="separable.*'a'") as caught:
        ours.LogisticRegression().fit(pd.DataFrame(X, columns=list("abcd")), X[:, 0] > 0)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="ignore", category=category):
        ours.LogisticRegression().fit(X, X[:, 0] > 0)


# from_sklearn


@pytest.mark.parametrize("classes", [2, 3])
@each(
    [
        linear_model.LogisticRegression(),
        linear_model.LogisticRegression(fit_intercept=False),
        linear_model.SGDClassifier(loss="log_loss", random_state=0),
        linear_model.RidgeClassifier(),
        linear_model.Perceptron(),
        discriminant_analysis.LinearDiscriminantAnalysis(),
        svm.LinearSVC(),
    ]
)
def test_a_converted_classifier_predicts_as_before(estimator, classes, x64):
    peer = clone(estimator).fit(X, np.array(list("abc"))[y % classes])
    model = ours.from_sklearn(peer)
    assert_array_equal(peer.classes_[model.predict(X)], peer.predict(X))
    assert hasattr(model, "predict_proba") == hasattr(peer, "predict_proba")
    if hasattr(peer, "predict_proba"):
        assert_allclose(model.predict_proba(X), peer.predict_proba(X), atol=1e-12)
    else:
        assert_allclose(np.squeeze(model(X)[:, classes == 2 :]), peer.decision_function(X))


@each([ours.QuadraticDiscriminantAnalysis(), linear_model.LogisticRegression()])
def test_a_frozen_estimator_converts_as_the_one_that_it_wraps(estimator):
    frame = pd.DataFrame(X, columns=list("abcd"))
    fitted = clone(estimator).fit(frame, y)
    model = ours.from_sklearn(FrozenEstimator(fitted))
    assert_allclose(model.predict_proba(frame[list("dcba")]), scores(fitted, frame), atol=1e-6)


@pytest.mark.parametrize(
    ("peer", "labels", "error", "cause"),
    [
        (svm.SVC(kernel="linear"), y, ValueError, "pairs"),
        (linear_model.RidgeClassifier(), np.eye(3)[y], ValueError, "one class"),
        (linear_model.Ridge(), y, TypeError, "not a linear classifier"),
        (DecisionTreeClassifier(), y, TypeError, "not a linear classifier"),
    ],
)
def test_what_would_convert_wrongly_is_refused(peer, labels, error, cause):
    with pytest.raises(error, match=cause):
        ours.from_sklearn(peer.fit(X, labels))


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_fishers_targets_give_the_regression_on_those_targets(method):
    rare, estimator = y == 0, ours.LeastSquaresClassifier(targets="fisher")
    getattr(estimator, method)(X, rare, **{"classes": [False, True]} if method != "fit" else {})
    peer = linear_model.LinearRegression().fit(X, np.where(rare, 3, -1.5))
    assert_allclose(estimator.coef_[0], peer.coef_, atol=1e-10)
