"""One-vs-rest and one-vs-one, and the geometry of many classes."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from data import blobs
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn import linear_model, multiclass

import linjax as lj
from linjax._data import stacks
from linjax._models import ensemble

X, y = blobs(30, 4, 3, shift=1.5)
LOGISTIC, SQUARES = lj.LogisticRegression(4, 2), lj.LeastSquaresClassifier(4, 2)
BAYES = lj.GaussianNaiveBayes(4, 2)
SCHEMES = pytest.mark.parametrize("scheme", [lj.OneVsRest, lj.OneVsOne])


def reading_margins(model):
    """The model with members whose margins are the first features."""
    weight = np.eye(len(model.members.weight), 4, dtype=np.float32)[:, None]
    return eqx.tree_at(lambda m: m.members.weight, model, weight)


def problems(scheme):
    """Each member's rows and labels."""
    if scheme is lj.OneVsRest:
        return [(X, y == k) for k in range(3)]
    pairs = itertools.combinations(range(3), 2)
    return [(X[np.isin(y, pair)], y[np.isin(y, pair)] == pair[1]) for pair in pairs]


def test_reference_class_takes_what_no_function_claims():
    model = reading_margins(lj.OneVsRest(LOGISTIC, 3, reference_class=True))
    points = [[1, -1, 0, 0], [-1, 1, 0, 0], [-1, -1, 0, 0], [2, 1, 0, 0]]
    assert_array_equal(model.predict(points), [0, 1, 2, 0])
    assert_array_equal(model.undecided(points), [False, False, False, True])
    assert_allclose(model.predict_proba(points)[3], softmax([2, 1, 0]), atol=1e-6)


def test_one_function_a_class_takes_the_argmax():
    model = reading_margins(lj.OneVsRest(LOGISTIC, 3))
    points = [[1, -1, -1, 0], [-3, -1, -2, 0], [300, 200, 0, 0], [0, 0, 0, 0]]
    assert_array_equal(model.predict(points), [0, 1, 0, 2])
    assert_array_equal(model.predict_proba(points)[:3].argmax(1), [0, 1, 0])
    assert_array_equal(model.undecided(points), [False, True, True, True])


def test_very_negative_scores_keep_their_probabilities():
    model, point = reading_margins(lj.OneVsRest(LOGISTIC, 3)), [[-1000, -1001, -1002, 0]]
    assert_allclose(model.predict_proba(point), [[0.665, 0.245, 0.090]], atol=5e-4)
    assert np.isfinite(model.predict_log_proba(point)).all()


def test_cyclic_votes_are_undecided():
    model = reading_margins(lj.OneVsOne(LOGISTIC, 3))
    points = [[1, -3, 1, 0], [1, 1, -1, 0], [0, 0, 0, 0]]
    assert_array_equal(np.round(model(points)), [[1, 1, 1], [0, 2, 1], [0, 1, 2]])
    assert_array_equal(model.undecided(points), [True, False, False])
    assert_array_equal(model.predict(points), [0, 1, 2])


def test_consistent_pairwise_odds_give_back_their_distribution():
    model, scores = reading_margins(lj.OneVsOne(LOGISTIC, 3)), X[:, :3]
    margins = np.pad(scores[:, [1, 2, 2]] - scores[:, [0, 0, 1]], ((0, 0), (0, 1)))
    assert_allclose(model.predict_proba(margins), softmax(scores, 1), atol=1e-6)
    assert_array_equal(model.predict_proba(X).argmax(1), model(X).argmax(1))


def test_maximum_discriminant_has_linear_boundaries_and_convex_regions():
    model = lj.solve(lj.LeastSquaresClassifier(4, 3), X, y).model
    scores = model(model.boundary(2, 0).project(X))
    assert_allclose(scores[:, 2], scores[:, 0], atol=1e-5)
    labels, others = np.asarray(model.predict(X)), np.roll(np.arange(90), 1)
    same = labels == labels[others]
    assert_array_equal(model.predict(0.3 * X + 0.7 * X[others])[same], labels[same])


@SCHEMES
@pytest.mark.parametrize(
    ("member", "keywords"),
    [
        (LOGISTIC, {"l2": 0.01}),
        (SQUARES, {"l2": 0.1}),
        (lj.LeastSquaresClassifier(4, 2, targets="fisher"), {}),
        (lj.FisherDiscriminant(4, 2), {"shrinkage": "auto"}),
        (lj.GaussianNaiveBayes(4, 2), {}),
    ],
    ids=["logistic", "squares", "fisher-targets", "fisher-auto", "naive-bayes"],
)
def test_members_are_separate_fits_and_their_losses_add(scheme, member, keywords):
    solution = lj.solve(scheme(member, 3), X, y, **keywords)
    separate = [lj.solve(member, *problem, **keywords) for problem in problems(scheme)]
    for index, alone in enumerate(separate):
        fitted = stacks.item(jax.device_get(solution.model.members), index)
        assert_allclose(fitted(X), alone.model(X), atol=1e-4)
    total = sum(float(alone.loss) for alone in separate)
    assert_allclose([solution.loss, solution.model.loss(X, y, **keywords)], total, rtol=1e-5)
    assert hasattr(solution.model, "predict_proba") == hasattr(member, "predict_proba")


@pytest.mark.parametrize("sizes", [(10, 20, 30, 0), (40, 100, 250, 0)], ids=["wide", "some-wide"])
def test_members_with_fewer_rows_than_features_are_separate_fits(sizes, monkeypatch):
    monkeypatch.setattr(ensemble, "_MAX_SHARED", 0)
    y = np.repeat(np.arange(4), sizes)
    X = np.random.default_rng(0).standard_normal((len(y), 300)) + np.eye(4, 300)[y]
    member = lj.LinearDiscriminantAnalysis(300, 2)
    model = lj.solve(lj.OneVsOne(member, 4), X, y, l2=1.0).model
    alone = lj.solve(member, X[y < 2], y[y < 2], l2=1.0).model
    assert_allclose(stacks.item(model.members, 0)(X), alone(X), atol=1e-4)
    assert set(np.asarray(model.predict(X))) == {0, 1, 2}


@SCHEMES
@pytest.mark.parametrize(
    "member",
    [LOGISTIC, SQUARES, lj.FisherDiscriminant(4, 2), lj.GaussianNaiveBayes(4, 2)],
    ids=["logistic", "squares", "fisher", "naive-bayes"],
)
def test_sparse_rows_give_the_dense_answers(scheme, member):
    dense = np.where(np.abs(X) > 0.7, X, 0)
    expected = lj.solve(scheme(member, 3), dense, y, l2=0.1).model(dense)
    for sparse in (scipy.sparse.csc_matrix(dense), BCOO.fromdense(dense)):
        model = lj.solve(scheme(member, 3), sparse, y, l2=0.1).model
        assert_allclose(model(sparse), expected, atol=2e-5)


def test_many_pairs_are_scored_a_run_of_rows_at_a_time(monkeypatch):
    model = lj.solve(lj.OneVsOne(LOGISTIC, 3), X, y, l2=0.1).model
    expected = model.predict_proba(X), model.undecided(X)
    monkeypatch.setattr(stacks, "_RUN_ENTRIES", 64)
    assert_allclose(model.predict_proba(X), expected[0], atol=1e-6)
    assert_array_equal(model.undecided(X), expected[1])


def test_agrees_with_scikit_learn():
    def peer(scheme, rows):
        return scheme(linear_model.LogisticRegression(C=1 / (0.01 * rows), tol=1e-10)).fit(X, y)

    rest, pairs = (lj.solve(s(LOGISTIC, 3), X, y, l2=0.01).model for s in SCHEMES.args[1])
    expected = peer(multiclass.OneVsRestClassifier, 90).predict_proba(X)
    assert_allclose(rest.predict_proba(X), expected, atol=2e-5)
    expected = peer(multiclass.OneVsOneClassifier, 60).decision_function(X)
    assert_allclose(pairs(X), expected, atol=2e-5)


@SCHEMES
def test_weights_soft_labels_and_batches_give_the_same_fit(scheme):
    model, counts = scheme(SQUARES, 3), np.arange(90) % 3
    expected = lj.solve(model, X.repeat(counts, 0), y.repeat(counts)).model.members.weight
    spoilt, labels = np.where(counts[:, None] == 0, np.nan, X), np.where(counts == 0, 7, y)
    for solution in (
        lj.solve(model, spoilt, labels, sample_weight=counts),
        lj.solve(model, X, np.eye(3)[y], sample_weight=counts),
        lj.solve(model, [(X[at], y[at], counts[at]) for at in (np.s_[:20], np.s_[20:])]),
    ):
        assert_allclose(solution.model.members.weight, expected, atol=1e-5)


@SCHEMES
def test_an_absent_class_changes_nothing_and_is_never_predicted(scheme):
    labels = np.array([0, 2, 3])[y]
    solution = lj.solve(scheme(LOGISTIC, 4), X, labels, l2=0.01)
    expected = lj.solve(scheme(LOGISTIC, 3), X, y, l2=0.01)
    probabilities = np.insert(np.asarray(expected.model.predict_proba(X)), 1, 0, axis=1)
    assert_allclose(solution.model.predict_proba(X), probabilities, atol=1e-6)
    assert_array_equal(solution.model.undecided(X), expected.model.undecided(X))
    assert_allclose([solution.loss, solution.model.loss(X, labels, l2=0.01)], expected.loss, 1e-5)


@pytest.mark.parametrize(
    ("model", "entries"),
    [(lj.OneVsRest(BAYES, 4), 2**24), (lj.OneVsOne(SQUARES, 4), 800)],
    ids=["one-batch", "several"],
)
def test_traced_fit_and_gradient_with_an_absent_class(model, entries, x64, monkeypatch):
    monkeypatch.setattr(stacks, "_BATCH_ENTRIES", entries)

    def spread(shift):
        return (lj.solve(model, X + shift * X[::-1], y, l2=0.1).model(X)[:, :3] ** 2).sum()

    value, slope = jax.jit(jax.value_and_grad(spread))(0.0)
    assert_allclose(value, spread(0.0), rtol=1e-10)
    assert_allclose(slope, (spread(1e-6) - spread(-1e-6)) / 2e-6, rtol=1e-6)


def test_one_failed_fit_leaves_the_others_alone():
    labels = jnp.stack([y, np.where(np.arange(90) == 5, 3, y), 0 * y])
    solutions = jax.jit(jax.vmap(lambda y: lj.solve(lj.OneVsOne(BAYES, 3), X, y)))(labels)
    assert_array_equal(solutions.converged, [True, False, False])
    assert_array_equal(np.isnan(solutions.model.members.means).all((1, 2, 3)), [False, True, True])


@SCHEMES
def test_bad_data_is_named(scheme):
    model = scheme(LOGISTIC, 3)
    with pytest.raises(ValueError, match="row 5"):
        lj.solve(model, X, np.where(np.arange(90) == 5, 3, y), l2=0.01)
    with pytest.raises(ValueError, match="row 70, column 0"):
        lj.solve(model, np.where(np.arange(90)[:, None] == 70, np.nan, X), y, l2=0.01)
    with pytest.raises(ValueError, match="one class"):
        lj.solve(model, X, 0 * y, l2=0.01)
    with pytest.warns(lj.ConvergenceWarning, match="separable"):
        lj.solve(model, X + 20 * np.eye(3, 4)[y], y)


@SCHEMES
@pytest.mark.parametrize("classes", [2, 3])
def test_several_ones_in_a_row_point_to_multilabel(scheme, classes):
    model, labels = scheme(LOGISTIC, classes), X[:, :classes] > 0
    for data in ((X, labels), ([(X[:9], labels[:9]), (X[9:], labels[9:])],)):
        with pytest.raises(ValueError, match="Multilabel"):
            lj.solve(model, *data, l2=0.1)
    assert lj.solve(model, X, labels + np.eye(classes)[y % classes], l2=0.1).converged  # Counts.


def test_unsuitable_members_and_too_many_are_refused():
    with pytest.raises(ValueError, match="two classes"):
        lj.OneVsRest(lj.LogisticRegression(4, 3), 3)
    with pytest.raises(TypeError, match="classifier"):
        lj.OneVsRest(lj.GLM(4, family="logit"), 3)
    with pytest.raises(ValueError, match=r"499,500 members.*OneVsRest"):
        lj.OneVsOne(LOGISTIC, 1000)
