"""LDA, QDA and naive Bayes: closed forms, gradients, priors, sampling and published figures."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from data import blobs, mixing, reference
from numpy.linalg import cholesky
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn import covariance, naive_bayes

import linjax as lj
from linjax._core.running import run

LDA, QDA = lj.LinearDiscriminantAnalysis, lj.QuadraticDiscriminantAnalysis
GAUSSIAN, BERNOULLI = lj.GaussianNaiveBayes, lj.BernoulliNaiveBayes
GAUSSIANS, FAMILIES = [LDA, QDA, GAUSSIAN], [LDA, QDA, GAUSSIAN, BERNOULLI]
KEYWORDS = {
    LDA: {"l2": 0.1, "shrinkage": 0.3},
    QDA: {"l2": 0.1, "shrinkage": 0.3, "pooling": 0.4},
    GAUSSIAN: {"l2": 0.1},
    BERNOULLI: {"smoothing": 0.5},
}

X, Y = (part[10:] for part in blobs(30, 4, 3))
X = X @ mixing(4, 3) * (1 + Y[:, None] / 4)
BITS = (np.median(X, 0) < X).astype(float)
COUNTS = np.bincount(Y)


def features(family):
    return BITS if family is BERNOULLI else X


def fit(family, x=None, y=Y, classes=3, **keywords):
    x = features(family) if x is None else x
    return lj.solve(family(x.shape[1], classes), x, y, **keywords).model


def averages(x, y):
    return np.array([x[y == k].mean(0) for k in np.unique(y)])


def covariances(family, x, y, means, l2=0.0, shrinkage=0.0, pooling=0.0):
    """Each class's regularised covariance about `means`."""
    pooling, shrinkage = (1 if family is LDA else pooling), (1 if family is GAUSSIAN else shrinkage)
    r, identity = x - means[y], np.eye(x.shape[1])
    own = np.array([r[y == k].T @ r[y == k] / (y == k).sum() for k in np.unique(y)])
    mixed = (1 - pooling) * own + pooling * r.T @ r / len(r)
    shrinkage = np.reshape(shrinkage, (-1, 1, 1))
    return (1 - shrinkage) * mixed + shrinkage * mixed * identity + l2 * identity


def full(model):
    """The model's covariances as a matrix for each class."""
    matrices = np.asarray(model.covariance, float)
    if isinstance(model, GAUSSIAN):
        return matrices[:, None] * np.eye(matrices.shape[1])
    return np.broadcast_to(matrices, (model.num_classes, *matrices.shape[-2:]))


def log_joint(family, x, y, at=None, **keywords):
    """`log p(x | k) + log P(k)` of the closed form, in float64."""
    means, at = averages(x, y), x if at is None else at
    logs = []
    for mean, matrix in zip(means, covariances(family, x, y, means, **keywords), strict=True):
        density = stats.multivariate_normal(mean, stats.Covariance.from_cholesky(cholesky(matrix)))
        logs.append(density.logpdf(at))
    return np.transpose(logs) + np.log(np.bincount(y) / len(y))


def posterior(family, x, y, at=None, **keywords):
    return special.softmax(log_joint(family, x, y, at, **keywords), 1)


# Closed forms


@pytest.mark.parametrize("family", GAUSSIANS)
@pytest.mark.parametrize("regularised", [False, True])
def test_the_fit_is_class_shares_means_and_covariances(family, regularised):
    keywords = KEYWORDS[family] if regularised else {}
    solution = lj.solve(family(4, 3), X, Y, **keywords)
    model, means = solution.model, averages(X, Y)
    assert_allclose(model.priors, COUNTS / len(Y), atol=1e-6)
    assert_allclose(model.means, means, atol=1e-6)
    assert_allclose(full(model), covariances(family, X, Y, means, **keywords), atol=2e-6)
    assert_allclose(model.predict_proba(X), posterior(family, X, Y, **keywords), atol=5e-6)
    assert_allclose(special.softmax(model(X), 1), model.predict_proba(X), atol=5e-6)
    assert_allclose(solution.loss, model.loss(X, Y, **keywords), rtol=2e-6)


@pytest.mark.parametrize("family", GAUSSIANS)
def test_the_loss_is_the_negative_log_likelihood(family):
    expected = -log_joint(family, X, Y)[np.arange(len(Y)), Y].mean()
    assert_allclose(fit(family).loss(X, Y), expected, rtol=2e-6)


def test_lda_has_the_textbook_weights_up_to_one_shared_function():
    model, means = fit(LDA), averages(X, Y)
    weight = means @ np.linalg.inv(covariances(LDA, X, Y, means)[0])
    bias = np.log(COUNTS / len(Y)) - (weight * means).sum(1) / 2
    assert_allclose(np.diff(model.weight, axis=0), np.diff(weight, axis=0), atol=1e-5)
    assert_allclose(np.diff(model.bias), np.diff(bias), atol=1e-5)


@pytest.mark.parametrize("family", [LDA, BERNOULLI])
@pytest.mark.parametrize("classes", [2, 3])
def test_shared_covariances_and_binary_features_give_linear_scores(family, classes):
    x = features(family)
    model = fit(family, x, Y % classes, classes)
    scores = x @ np.asarray(model.weight).T + np.asarray(model.bias)
    scores = np.c_[0 * scores, scores] if classes == 2 else scores
    assert_allclose(model(x), scores, atol=1e-5)
    assert_allclose(model.predict_proba(x), special.softmax(scores, 1), atol=5e-6)


def test_a_covariance_for_each_class_keeps_the_quadratic_terms():
    model, step = fit(QDA), np.array([1.0, -1, 0.5, 0])
    scores = np.asarray(model(np.array([-step, 0 * step, step])))
    assert_allclose([1, -2, 1] @ scores, -np.linalg.inv(full(model)) @ step @ step, rtol=1e-5)


def test_bernoulli_means_are_smoothed_shares_and_its_weights_their_logits():
    model = fit(BERNOULLI)
    means = (np.eye(3)[Y].T @ BITS + 1) / (COUNTS[:, None] + 2)
    assert_allclose(model.means, means, atol=1e-6)
    assert_allclose(model.weight, special.logit(means), atol=1e-6)
    assert_allclose(model.bias, np.log(1 - means).sum(1) + np.log(COUNTS / len(Y)), atol=2e-6)
    peer = naive_bayes.BernoulliNB().fit(BITS, Y)
    assert_allclose(model.predict_proba(BITS), peer.predict_proba(BITS), atol=1e-6)


@pytest.mark.parametrize("family", [LDA, QDA])
def test_automatic_shrinkage_is_ledoit_and_wolfs(family):
    means = averages(X, Y)
    groups = [X - means[Y]] if family is LDA else [X[k == Y] - means[k] for k in range(3)]
    shrinkage = [covariance.ledoit_wolf_shrinkage(r / r.std(0)) for r in groups]
    solution = lj.solve(family(4, 3), X, Y, shrinkage="auto")
    expected = covariances(family, X, Y, means, shrinkage=shrinkage)
    assert_allclose(full(solution.model), expected, atol=2e-6)
    assert_allclose(solution.loss, solution.model.loss(X, Y, shrinkage="auto"), rtol=2e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_merged_moments_give_the_same_fit(family):
    x, keywords = features(family), KEYWORDS[family]
    moments = sum(lj.Moments.of(x[i::2], Y[i::2], 3, scatter="per_class") for i in range(2))
    model = lj.solve(family(4, 3), moments, **keywords).model
    assert_allclose(model.predict_proba(x), fit(family, **keywords).predict_proba(x), atol=5e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_priors_move_only_the_biases(family):
    x, model = features(family), fit(family)
    moved = model.with_priors([6, 3, 1])
    assert_allclose(moved.priors, [0.6, 0.3, 0.1], atol=1e-6)
    shift = np.log([0.6, 0.3, 0.1]) - np.log(COUNTS / len(Y))
    assert_allclose(np.asarray(moved(x)) - model(x), np.tile(shift, (len(x), 1)), atol=2e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_have_the_models_moments(family):
    model = fit(family)
    x, y = jax.device_get(model.sample(jax.random.key(0), 60_000))
    assert_allclose(np.bincount(y) / len(y), model.priors, atol=0.01)
    assert_allclose(averages(x, y), model.means, atol=0.04)
    if family is BERNOULLI:
        assert set(np.unique(x)) == {0, 1}
    else:
        assert_allclose(covariances(QDA, x, y, averages(x, y)), full(model), atol=0.06)


# Gradients


def random_model(family, classes=3):
    rng = np.random.default_rng(0)

    def noise(leaf):
        return rng.normal(0, 0.5, leaf.shape).astype(leaf.dtype)

    def where(model):
        if family is BERNOULLI:
            return model.log_priors, model.logits
        spread = model if family is GAUSSIAN else model.precision
        shear = () if family is GAUSSIAN else (spread.shear,)
        return model.log_priors, model.means, spread.raw_scales, *shear

    return eqx.tree_at(where, family(4, classes), replace_fn=noise)


@eqx.filter_jit
@eqx.filter_grad
def gradient(model, x, y, keywords):
    return model.loss(x, y, **keywords)


def gradient_at(model, x, y, **keywords):
    return gradient(model, x, y, {name: np.array(value) for name, value in keywords.items()})


def assert_gaussian_gradient(model, keywords, tolerance):
    """The gradient in the covariance, `(Q - Q C Q) / 2`, by the chain rule in the parameters."""
    family, shares = type(model), COUNTS / len(Y)
    grads = gradient_at(model, X, Y, **keywords)
    spread, spread_grads = (m if family is GAUSSIAN else m.precision for m in (model, grads))
    raw, means = np.asarray(spread.raw_scales, float), np.asarray(model.means, float)
    s = np.broadcast_to((raw + np.sqrt(raw**2 + 4)) / 2, (3, 4))
    shear = np.eye(4) + (0 if family is GAUSSIAN else np.tril(np.asarray(spread.shear, float), -1))
    factor = shear * s[:, None]
    q = factor.mT @ factor
    sigma = np.linalg.inv(q)
    by_sigma = (
        shares[:, None, None] / 2 * (q - q @ covariances(family, X, Y, means, **keywords) @ q)
    )
    by_factor = -2 * factor @ sigma @ by_sigma @ sigma
    shrinkage, pooling = keywords.get("shrinkage", 0), keywords.get("pooling", 0)
    shrunk = (1 - shrinkage) * q + shrinkage * q * np.eye(4)
    pull = (1 - pooling) * shrunk + pooling * np.tensordot(shares, shrunk, 1)

    def check(actual, expected):
        expected = expected.sum(0) if expected.ndim > actual.ndim else expected
        assert_allclose(actual, expected, atol=tolerance * max(np.abs(expected).max(), 1))

    check(grads.log_priors, special.softmax(np.asarray(model.log_priors, float)) - shares)
    check(grads.means, np.einsum("k,kij,kj->ki", shares, pull, means - averages(X, Y)))
    check(spread_grads.raw_scales, (by_factor * shear).sum(1) * s**2 / (1 + s**2))
    if family is not GAUSSIAN:
        check(spread_grads.shear, np.tril(by_factor * s[:, None], -1))


@pytest.mark.parametrize("family", GAUSSIANS)
def test_gaussian_gradients_are_the_analytic_ones(both_precisions, family):
    for model in (family(4, 3), random_model(family), fit(family, **KEYWORDS[family])):
        for keywords in (KEYWORDS[family], dict.fromkeys(KEYWORDS[family], 0.0)):
            assert_gaussian_gradient(model, keywords, 50 * both_precisions)


def test_the_gradient_in_a_cholesky_factor_of_the_covariance_is_the_textbook_one(x64):
    start = random_model(LDA)
    lower, means = cholesky(start.covariance), np.asarray(start.means)

    def loss(lower):
        factor = jnp.linalg.inv(jnp.tril(lower))
        s = jnp.diag(factor)
        leaves = s - 1 / s, factor / s
        return eqx.tree_at(
            lambda m: (m.precision.raw_scales, m.precision.shear), start, leaves
        ).loss(X, Y)

    q = np.linalg.inv(lower @ lower.T)
    by_sigma = (q - q @ covariances(LDA, X, Y, means)[0] @ q) / 2
    assert_allclose(jax.jit(jax.grad(loss))(lower), np.tril(2 * by_sigma @ lower), atol=1e-11)


@pytest.mark.parametrize("classes", [2, 3])
def test_bernoulli_gradients_are_the_analytic_ones(both_precisions, classes):
    y = Y % classes
    counts, ones = np.bincount(y), np.eye(classes)[y].T @ BITS
    for model in (BERNOULLI(4, classes), random_model(BERNOULLI, classes)):
        grads = gradient_at(model, BITS, y, smoothing=0.5)
        means = special.expit(np.asarray(model.logits, float))
        by_logits = ((counts[:, None] + 1) * means - (ones + 0.5)) / len(y)
        by_priors = special.softmax(np.asarray(model.log_priors, float)) - counts / len(y)
        assert_allclose(grads.logits, by_logits, atol=4 * both_precisions)
        assert_allclose(grads.log_priors, by_priors, atol=4 * both_precisions)


@pytest.mark.parametrize("family", [LDA, QDA])
def test_the_fit_is_stationary_on_collinear_columns(family):
    x = np.c_[X[:, :2], 2 * X[:, 0], np.full(len(X), 3.0)]
    keywords = dict.fromkeys(KEYWORDS[family], 0.0)
    solution = lj.solve(family(4, 3), x, Y)
    for leaf in jax.tree.leaves(gradient_at(solution.model, x, Y, **keywords)):
        assert_allclose(leaf, 0, atol=1e-5)
    assert_allclose(solution.loss, solution.model.loss(x, Y), rtol=2e-6)
    assert_allclose(full(solution.model), covariances(family, x, Y, averages(x, Y)), atol=5e-6)


@pytest.mark.parametrize("family", [QDA, BERNOULLI])
def test_minibatch_losses_average_to_the_whole_loss(family):
    """Pooling and smoothing depend on all the rows, so training resolves them before it batches."""
    x, model, given = features(family), random_model(family), KEYWORDS[family]
    keywords = run(lambda rows, k: model._resolve(rows, k), *model._read(x, Y, None, given))
    batches = [model._read(x[i::40], Y[i::40], None, given)[0] for i in range(40)]
    losses = [run(lambda rows, m, k: m._loss(rows, **k), rows, model, keywords) for rows in batches]
    assert_allclose(np.mean(losses), model.loss(x, Y, **given), rtol=2e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_derivatives_through_solve_match_finite_differences(x64, family):
    rng = np.random.default_rng(0)
    x = 0.1 + 0.8 * BITS if family is BERNOULLI else X
    change, weight = rng.normal(0, 0.1, x.shape), rng.uniform(0.5, 2, len(x))
    regularised = np.array([0, 0, *KEYWORDS[family].values()])

    def held_out(t, x, y, change, amount):
        keywords = dict(zip(KEYWORDS[family], amount * t[2:], strict=True))
        weights = weight + t[1] * np.cos(weight * 9)
        model = fit(family, x + t[0] * change, y, sample_weight=weights, **keywords)
        probabilities = jnp.sin(model.predict_proba(x[::3] * 0.9)).sum()
        return probabilities + model.loss(x[::3], y[::3]) + jnp.sin(model.means).sum()

    both = jax.jit(jax.value_and_grad(held_out))
    repeat = [0, 1, 2, 0]
    for case in (
        (x, Y, change, 1.0),
        (x, Y % 2, change, 1.0),
        (x[:, repeat], Y, change[:, repeat], 0.0),
    ):
        steps = 1e-6 * np.eye(len(regularised))
        ends = np.array([[both(regularised + s, *case)[0] for s in (h, -h)] for h in steps])
        assert_allclose(both(regularised, *case)[1], ends @ [1, -1] / 2e-6, rtol=1e-6, atol=1e-7)


# Accuracy and hard inputs


def rounded(x):
    return x.astype(np.float32).astype(float)


@pytest.mark.parametrize("family", GAUSSIANS)
@pytest.mark.parametrize("units", [[1e-4, 1e4, 1, 1], [1e-20, 1e-7, 1e7, 1e20], 1e-20, 1e20])
def test_units_do_not_matter(family, units):
    solution = lj.solve(family(4, 3), X * units, Y)
    assert_allclose(solution.model.predict_proba(X * units), posterior(family, X, Y), atol=5e-6)
    assert_allclose(solution.loss, solution.model.loss(X * units, Y), rtol=2e-6)


@pytest.mark.parametrize("family", GAUSSIANS)
@pytest.mark.parametrize("offset", [1e2, 1e4, 1e5])
def test_an_offset_costs_only_its_rounding(family, offset):
    x = rounded(X + offset)
    assert_allclose(fit(family, x).predict_proba(x), posterior(family, x, Y), atol=1e-6 * offset)


@pytest.mark.parametrize(("family", "keywords"), [(LDA, {}), (QDA, {}), (QDA, {"pooling": 0.5})])
@pytest.mark.parametrize("condition", [1e2, 1e3, 1e5])
def test_error_grows_with_the_condition_number_and_not_its_square(family, keywords, condition):
    x, y = blobs(30, 4, 3)
    x = rounded(x @ mixing(4, condition))
    probabilities = fit(family, x, y, **keywords).predict_proba(x)
    assert_allclose(
        probabilities, posterior(family, x, y, **keywords), atol=5e-6 + 1e-7 * condition
    )


@pytest.mark.parametrize("family", [LDA, QDA])
def test_repeated_constant_and_dummy_columns_change_nothing(family):
    dummy = np.arange(len(X)) % 2
    needed = np.c_[X[:, :2], dummy]
    for extra in (X[:, 0], np.full(len(X), 0.1), np.zeros(len(X)), 1 - dummy):
        x = np.c_[needed, extra]
        assert_allclose(fit(family, x).predict_proba(x), posterior(family, needed, Y), atol=5e-6)


@pytest.mark.parametrize("family", GAUSSIANS)
def test_a_constant_column_is_ignored_in_new_rows_and_kept_in_samples(family):
    model = fit(family, np.c_[X[:, :3], np.full(len(X), 0.1)])
    moved = X * [1, 1, 1, 1e6]
    assert_allclose(model.predict_proba(moved), posterior(family, X[:, :3], Y), atol=5e-6)
    assert_allclose(model.sample(jax.random.key(0), 60_000)[0][:, 3], 0.1)


@pytest.mark.parametrize("family", [LDA, QDA])
def test_collinear_columns_give_the_limit_of_a_small_penalty_on_new_rows(family):
    x = np.c_[X[:, :3], 4 * X[:, 0]]
    expected = posterior(family, x, Y, at=X, l2=1e-6)
    assert_allclose(fit(family, x).predict_proba(X), expected, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_column_equal_to_the_label_separates(family):
    y = Y % 2
    x = np.c_[features(family)[:, :3], y]
    keywords = {"smoothing": 0} if family is BERNOULLI else {}
    solution = lj.solve(family(4, 2), x, y, **keywords)
    assert_allclose(solution.model.predict_proba(x), np.eye(2)[y], atol=1e-12)
    assert np.isfinite(solution.model.predict_log_proba(x)).all()
    assert_allclose(solution.loss, solution.model.loss(x, y, **keywords), rtol=1e-5)


@pytest.mark.parametrize("family", GAUSSIANS)
def test_a_column_that_marks_one_class_leaves_the_others_their_odds(family):
    x = np.c_[X[:, :3], Y == 2]
    odds = special.softmax(log_joint(family, X[:, :3], Y)[:, :2], 1)
    expected = np.where((Y == 2)[:, None], [0, 0, 1], np.c_[odds, np.zeros(len(Y))])
    assert_allclose(fit(family, x).predict_proba(x), expected, atol=1e-3)


@pytest.mark.parametrize("family", [QDA, GAUSSIAN])
def test_a_column_that_is_constant_in_one_class_leaves_the_others_predicted(family):
    x = np.c_[X[:, :3], np.where(Y == 0, 0.3, X[:, 3])]
    solution = lj.solve(family(4, 3), x, Y)
    probabilities, others = np.asarray(solution.model.predict_proba(x)), Y > 0
    assert (probabilities[~others, 0] > 0.99).all()
    expected = posterior(family, x[others], Y[others] - 1)
    assert_allclose(probabilities[others, 1:], expected, atol=5e-6)
    assert_allclose(solution.loss, solution.model.loss(x, Y), rtol=1e-5)


@pytest.mark.parametrize("family", GAUSSIANS)
def test_more_columns_than_rows_fit(family):
    x, y = blobs(4, 30, 4)
    for keywords in ({}, KEYWORDS[family]):
        solution = lj.solve(family(30, 4), x, y, **keywords)
        assert_array_equal(solution.model.predict(x), y)
        assert_allclose(solution.loss, solution.model.loss(x, y, **keywords), rtol=1e-3)
    assert_allclose(
        solution.model.predict_proba(-x), posterior(family, x, y, -x, **keywords), atol=2e-5
    )


@pytest.mark.parametrize("family", GAUSSIANS)
def test_one_row_a_class_with_a_penalty_is_nearest_mean(family):
    model = fit(family, np.eye(3, 4), np.arange(3), l2=0.5)
    distances = ((X[:, None] - np.eye(3, 4)) ** 2).sum(2)
    assert_allclose(model.predict_proba(X), special.softmax(-distances, 1), atol=5e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_absent_class_gets_no_probability_and_spoils_no_gradient(family):
    x, y, keywords = features(family), 2 * (Y % 2), KEYWORDS[family]
    model = fit(family, x, y, **keywords)
    expected = fit(family, x, y // 2, 2, **keywords).predict_proba(x)
    assert_allclose(model.predict_proba(x), np.insert(np.asarray(expected), 1, 0, 1), atol=5e-6)
    for leaf in jax.tree.leaves(gradient_at(model, x, y, **keywords)):
        assert_allclose(leaf, 0, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_are_repeats_and_weight_zero_deletes(family):
    x, weight, keywords = (
        features(family),
        np.where(Y == 1, 5, np.arange(len(Y)) % 2),
        KEYWORDS[family],
    )
    spoiled = np.where(weight[:, None] == 0, np.nan, x)
    weighted = lj.solve(family(4, 3), spoiled, Y, sample_weight=weight, **keywords)
    repeated = lj.solve(family(4, 3), x.repeat(weight, 0), Y.repeat(weight), **keywords)
    assert_allclose(weighted.model.predict_proba(x), repeated.model.predict_proba(x), atol=5e-6)
    loss = weighted.model.loss(spoiled, Y, sample_weight=weight, **keywords)
    assert_allclose(loss, repeated.loss, rtol=2e-6)


def test_qda_whitens_ill_conditioned_classes_over_many_uneven_sorted_blocks():
    x, y = (part[11_980:] for part in blobs(12_000, 4, 3))
    x = rounded(x @ mixing(4, 300))
    factor = np.asarray(fit(QDA, x, y).precision.factor, float)
    whitened = factor @ covariances(QDA, x, y, averages(x, y)) @ factor.mT
    assert_allclose(whitened, np.tile(np.eye(4), (3, 1, 1)), atol=5e-6 + 1e-7 * 300)


def test_bernoulli_refuses_values_outside_the_unit_interval():
    x = BITS * [1, 1, 2, 1]
    with pytest.raises(ValueError, match=r"column 2.*\[0, 1\]"):
        fit(BERNOULLI, x)
    with pytest.raises(ValueError, match=r"column 2.*\[0, 1\]"):
        fit(BERNOULLI).predict(x)
    with pytest.raises(ValueError, match="doesn't accept"):
        lj.solve(BERNOULLI(4, 3), lj.Moments.of(x, Y, 3, scatter="diagonal"))


def test_a_covariance_that_cannot_fit_is_refused_at_once():
    with pytest.raises(ValueError, match=r"50,000 x 50,000.*GaussianNaiveBayes"):
        QDA(50_000, 3)


@pytest.mark.parametrize("family", [QDA, lj.GaussianNaiveBayes])
def test_a_class_constant_that_float32_rounds_still_belongs_to_its_class(family):
    x = np.c_[X[:, :3], np.where(Y == 0, 0, X[:, 3]) + 10_000.1]
    model = lj.solve(family(4, 3), x, Y).model
    assert (model.predict(x[Y == 0]) == 0).mean() > 0.95


# Published figures


@pytest.mark.parametrize(("family", "errors"), [(LDA, [167, 257]), (QDA, [6, 244])])
def test_vowel_errors_are_the_published_ones(family, errors):
    tables = reference("vowel_train"), reference("vowel_test")
    sets = [(table.drop(columns="y"), table.y.to_numpy() - 1) for table in tables]
    model = fit(family, *sets[0], 11)
    assert [(np.asarray(model.predict(x)) != y).sum() for x, y in sets] == errors


def test_default_confusion_matrix_is_the_published_one():
    table = reference("default")
    x, y = np.c_[table.balance, table.student == "Yes"], table.default == "Yes"
    predicted = np.asarray(fit(LDA, x, y, 2).predict(x))
    assert_array_equal(pd.crosstab(predicted, y), [[9644, 252], [23, 81]])


def test_titanic_probabilities_are_the_published_ones():
    table = reference("titanic")
    x = np.c_[
        table.Sex == "Male", table.Age == "Adult", table.Class == "1st", table.Class == "Crew"
    ]
    model = fit(BERNOULLI, x, table.Survived == "Yes", 2, sample_weight=table.Freq, smoothing=0)
    assert_allclose(model.priors[1], 0.323035, atol=1e-6)
    assert_allclose(model.means[:, 0], [0.91543624, 0.51617440], atol=1e-6)


def test_a_class_can_come_back_from_a_prior_of_zero():
    without = lj.solve(LDA(4, 3), X, Y).model.with_priors([1, 1, 0])
    assert not without.predict_proba(X)[:, 2].any()
    assert_allclose(without.with_priors([1, 1, 1]).priors, 1 / 3, rtol=1e-6)


@pytest.mark.parametrize("method", ["__call__", "predict", "predict_proba", "predict_log_proba"])
def test_bernoulli_names_a_value_out_of_range_in_any_prediction(method):
    with pytest.raises(ValueError, match=r"column 2\) is 7, but .* must be in \[0, 1\]"):
        getattr(BERNOULLI(4, 3), method)([[0, 1, 7, 0]])


def test_weight_decay_leaves_the_null_directions_alone():
    twice = np.c_[X, X[:, 0]]
    fitted = lj.solve(LDA(5, 3), twice, Y).model
    with pytest.warns(lj.ConvergenceWarning):
        trained = lj.train(fitted, twice, Y, optimizer=optax.adamw(0.1, weight_decay=1), steps=3)
    assert_array_equal(trained.model.precision.support.null, fitted.precision.support.null)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("width", [30, 210])
def test_lda_on_few_rows_in_uneven_units_predicts_as_fisher_does(traced, width):
    (rows, y), units = blobs(5, width, 4), np.logspace(-2, 2, width)
    rows, new = rows * units, np.random.default_rng(1).standard_normal((50, width)) * units
    means = np.array([rows[y == k].mean(0) for k in range(4)])
    within = (rows - means[y]).T @ (rows - means[y]) / len(y)

    def fit(rows):
        return lj.solve(LDA(width, 4), rows, y).model

    model = (jax.jit(fit) if traced else fit)(rows)
    assert_array_equal(model.predict(rows), y)
    assert_allclose((model.covariance - within) / np.outer(units, units), 0, atol=2e-5)
    fisher = lj.solve(lj.FisherDiscriminant(width, 4), rows, y).model
    assert_array_equal(model.predict(new), fisher.predict(new))
