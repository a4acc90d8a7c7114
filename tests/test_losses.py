"""The built-in losses against autodiff and SciPy, and their models against other libraries."""

import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from routes import batches, eager
from scipy import special, stats
from sklearn.linear_model import LogisticRegression, TweedieRegressor
from sklearn.metrics import mean_tweedie_deviance
from sklearn.multioutput import MultiOutputClassifier
from sklearn.svm import LinearSVC
from statsmodels.miscmodels.ordinal_model import OrderedModel

import linjax as lj
from linjax import losses

ROWS = 400
rng = np.random.default_rng(0)
X = rng.normal(size=(ROWS, 4))
F = X @ [0.8, -0.5, 0.3, 0]
ORDERED = np.digitize(F + rng.logistic(size=ROWS), [-1, 0.2, 1.5])
LABELS = (X[:, :3] + rng.logistic(size=(ROWS, 3)) > [0, 1, -1]).astype(int)
AMOUNTS = rng.gamma(2, np.exp(F / 2))
COUNTS = rng.negative_binomial(2, 2 / (2 + np.exp(F))).astype(float)
CLAIMS = AMOUNTS * (COUNTS > 0)
EVENTS = LABELS[:, 0].astype(float)
WEIGHT = rng.integers(0, 3, ROWS)


def sparse(model, X, y, **keywords):
    return lj.solve(model, scipy.sparse.csr_array(X), y, **keywords)


host_routes = pytest.mark.parametrize("solve", [eager, batches, sparse])

# The formulas

OF_RESPONSE = [
    (losses.gaussian, F, lambda m, y: -stats.norm.logpdf(y, np.log(m))),
    (losses.logit, EVENTS, lambda m, y: -stats.bernoulli.logpmf(y, m / (1 + m))),
    (losses.probit, EVENTS, lambda m, y: -special.log_ndtr((2 * y - 1) * np.log(m))),
    (losses.cloglog, EVENTS, lambda m, y: (1 - y) * m - y * np.log(-np.expm1(-m))),
    (losses.poisson, COUNTS, lambda m, y: -stats.poisson.logpmf(y, m)),
    (losses.gamma, AMOUNTS, lambda m, y: -stats.gamma.logpdf(y, 1, scale=m)),
    (
        losses.negative_binomial(0.4),
        COUNTS,
        lambda m, y: -stats.nbinom.logpmf(y, 2.5, 2.5 / (2.5 + m)),
    ),
] + [
    (
        losses.tweedie(p),
        y,
        lambda m, y, p=p: [mean_tweedie_deviance(*r, power=p) / 2 for r in np.c_[y, m][..., None]],
    )
    for p, y in [(1, COUNTS), (1.4, CLAIMS), (2, AMOUNTS), (3, AMOUNTS)]
]


@pytest.mark.parametrize(
    ("loss", "y", "expected"), OF_RESPONSE, ids=[repr(c[0]) for c in OF_RESPONSE]
)
def test_a_response_loss_is_its_formula_and_its_derivatives_are_autodiffs(loss, y, expected, x64):
    a, y = np.linspace(-6, 3, 37), y[:37]
    assert_allclose(loss(a, y), expected(np.exp(a), y), rtol=1e-9, atol=1e-12)
    slope = jax.grad(lambda a: loss(a, y).sum())
    first, second = jax.jit(lambda a: jax.jvp(slope, (a,), (np.ones(37),)))(a)
    assert_allclose(loss.gradient(a, y), first, rtol=1e-9, atol=1e-12)
    with lj._backend.on_host():
        assert_allclose(loss.derivatives(a[None], y).curvature[0], second, rtol=1e-7, atol=1e-12)
    assert np.isnan(loss(a[:1], [-np.inf]))


def _signs(s, y):
    return (2 * np.eye(s.shape[1])[y] - 1)[:, s.shape[1] == 2 :]


def _functions(s):
    return np.diff(s) if s.shape[1] == 2 else s


OF_CLASSES = {
    losses.cross_entropy: lambda s, y: special.logsumexp(s, 1) - s[np.arange(len(y)), y],
    losses.squared_hinge: lambda s, y: (np.maximum(1 - _signs(s, y) * _functions(s), 0) ** 2).sum(
        1
    ),
    losses.squared_error: lambda s, y: (
        (_functions(s) - (_signs(s, y) if s.shape[1] == 2 else np.eye(4)[y])) ** 2
    ).sum(1),
    losses.perceptron_criterion: lambda s, y: s.max(1) - s[np.arange(len(y)), y],
}


@pytest.mark.parametrize("loss", OF_CLASSES, ids=repr)
@pytest.mark.parametrize("classes", [2, 4])
def test_a_class_loss_is_its_formula_and_its_gradient_is_autodiffs(loss, classes):
    scores, y = 2 * X[:30, :classes], ORDERED[:30] % classes
    scores[:4] = 0  # Where every fit starts.
    assert_allclose(loss(scores, y), OF_CLASSES[loss](scores, y), rtol=1e-6, atol=1e-6)
    by_autodiff = jax.jit(jax.grad(lambda s: loss(s, y).sum()))(scores)
    assert_allclose(loss.gradient(scores, y), by_autodiff, atol=2e-6)
    assert_allclose(np.ravel(loss(scores.reshape(5, 6, -1), y.reshape(5, 6))), loss(scores, y))
    assert loss(scores[5], y[5]).shape == ()
    assert np.isnan(loss(scores[:2], [-1, classes])).all()
    if loss is not losses.perceptron_criterion:
        assert_allclose(loss(scores, np.eye(classes)[y]), loss(scores, y), rtol=1e-6)
    with pytest.raises(ValueError, match="y has shape"):
        loss(scores, y[1:])


def test_fishers_ratio_is_the_discriminants_loss_and_its_gradient_is_autodiffs():
    model = lj.solve(lj.FisherDiscriminant(4, 4, num_components=2), X, ORDERED).model
    assert_allclose(
        losses.fisher_ratio(model.transform(X), ORDERED, 4), -model.loss(X, ORDERED), rtol=1e-5
    )
    within = sum((k == ORDERED).mean() * np.cov(X[k == ORDERED].T, bias=True) for k in range(4))
    expected = np.trace(np.linalg.solve(within, np.cov(X.T, bias=True))) - 4
    ratio, by_autodiff = jax.jit(jax.value_and_grad(lambda z: losses.fisher_ratio(z, ORDERED, 4)))(
        X
    )
    assert_allclose(ratio, expected, rtol=1e-5)
    assert_allclose(losses.fisher_ratio.gradient(X, ORDERED, 4), by_autodiff, atol=1e-7)


def test_losses_keep_their_digits_in_float32_for_large_counts_and_in_the_tails():
    y, a = np.float32([1e7, 1e7, 1e7, 0]), np.float32([16, 17, 0, -200])
    expected = -stats.nbinom.logpmf(y.astype(float), 2, 2 / (2 + np.exp(a.astype(float))))
    assert_allclose(jax.jit(losses.negative_binomial(0.5))(a, y), expected, rtol=1e-5, atol=1e-6)
    assert_allclose(losses.cloglog([-1000.0, 1000, -1000], [1, 1, 0]), [1000, 0, 0])
    assert_allclose(losses.tweedie(1.5)([-1000.0], [0]), 0, atol=1e-30)


# Generalised linear models

LOG = sm.families.links.Log()
FAMILIES = {
    "gamma": ("gamma", AMOUNTS, sm.families.Gamma(LOG)),
    "cloglog": ("cloglog", EVENTS, sm.families.Binomial(sm.families.links.CLogLog())),
    "tweedie": (losses.tweedie(1.5), CLAIMS, sm.families.Tweedie(LOG, 1.5)),
    "inverse gaussian": (losses.tweedie(3), AMOUNTS, sm.families.InverseGaussian(LOG)),
    "negative binomial": (
        losses.negative_binomial(0.5),
        COUNTS,
        sm.families.NegativeBinomial(alpha=0.5),
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_agrees_with_statsmodels(name, tmp_path):
    (family, y, theirs), offset = FAMILIES[name], X[:, 0] ** 2 / 10
    peer = sm.GLM(y, sm.add_constant(X), theirs, offset=offset, freq_weights=WEIGHT).fit(tol=1e-13)
    fit = lj.solve(lj.GLM(4, family=family), X, y, offset=offset, sample_weight=WEIGHT)
    assert_allclose(np.r_[fit.model.bias, fit.model.weight[0]], peer.params, atol=2e-6)
    assert_allclose(fit.model.predict(X, offset=offset), peer.fittedvalues, rtol=2e-5)
    loss = getattr(losses, family) if isinstance(family, str) else family
    assert_allclose(
        fit.loss, np.average(loss(fit.model(X)[:, 0] + offset, y), weights=WEIGHT), rtol=1e-5
    )
    lj.save(tmp_path / "model.npz", fit.model)
    for copy in lj.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(fit.model)):
        assert eqx.tree_equal(copy, fit.model)


@host_routes
@pytest.mark.parametrize("scale", [1e-6, 1, 1e9])
def test_a_penalised_tweedie_agrees_with_scikit_learn_at_any_scale(solve, scale):
    peer = TweedieRegressor(power=1.5, alpha=0.1, solver="newton-cholesky", tol=1e-10).fit(
        X, CLAIMS
    )
    model = solve(
        lj.GLM(4, family=losses.tweedie(1.5)), X, scale * CLAIMS, l2=0.1 * scale**0.5
    ).model
    assert_allclose(model.predict(X), scale * peer.predict(X), rtol=1e-5)


def test_a_wrong_family_or_response_is_refused_with_the_cause():
    with pytest.raises(ValueError, match=r"y\[\d+\].* is 0, .*above 0"):
        lj.solve(lj.GLM(4, family="gamma"), X, CLAIMS)
    with pytest.raises(ValueError, match="power must be finite and at least 1"):
        losses.tweedie(0.5)
    with pytest.raises(ValueError, match="dispersion must be finite and above 0"):
        losses.negative_binomial(0)
    for family in ("tweedie", losses.negative_binomial):
        with pytest.raises(ValueError, match="needs its parameter"):
            lj.GLM(4, family=family)
    with pytest.raises(TypeError, match="LinearClassifier"):
        lj.GLM(4, family=losses.squared_hinge)
    with pytest.raises(TypeError, match="GLM"):
        lj.LinearClassifier(4, 2, row_loss=losses.poisson)


@pytest.mark.parametrize("model", [lj.GLM(4, family="cloglog"), lj.OrdinalRegression(4, 3)])
def test_separable_outcomes_are_reported(model):
    y = np.digitize(F, [0, 1][: getattr(model, "num_classes", 2) - 1])
    with pytest.warns(lj.ConvergenceWarning, match="separable"):
        fitted = lj.solve(model, X, y).model
    assert_array_equal(np.round(fitted.predict(X)), y)


# The squared hinge, and the other built-in losses of classes


@host_routes
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("use_bias", [True, False])
def test_the_squared_hinge_agrees_with_linear_svc(solve, classes, use_bias):
    y = ORDERED % classes  # LinearSVC penalises its bias, but not if its column is large.
    options = {"fit_intercept": use_bias, "intercept_scaling": 300, "dual": False, "tol": 1e-12}
    peer = LinearSVC(C=1 / (0.01 * ROWS), **options).fit(X, y)
    model = lj.LinearClassifier(4, classes, row_loss=losses.squared_hinge, use_bias=use_bias)
    model = solve(model, X, y, l2=0.01).model
    assert_allclose(model.weight, peer.coef_, atol=2e-5)
    assert_allclose(model.bias, peer.intercept_, atol=2e-5)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(
    ("loss", "kind"),
    [
        (losses.cross_entropy, lj.LogisticRegression),
        (losses.squared_error, lj.LeastSquaresClassifier),
    ],
)
def test_a_models_loss_gives_that_model(loss, kind, classes, tmp_path):
    models = lj.LinearClassifier(4, classes, row_loss=loss), kind(4, classes)
    ours, theirs = (lj.solve(model, X, ORDERED % classes, l2=0.1) for model in models)
    assert_allclose(ours.model(X), theirs.model(X), atol=2e-6)
    assert_allclose(ours.loss, theirs.loss, rtol=1e-6)
    lj.save(tmp_path / "model.npz", ours.model)
    assert lj.load(tmp_path / "model.npz").row_loss is loss
    assert pickle.loads(pickle.dumps(ours.model)).row_loss is loss


# Ordinal regression


@host_routes
def test_ordinal_regression_agrees_with_statsmodels(solve):
    rows = np.repeat(np.arange(ROWS), WEIGHT)
    peer = OrderedModel(ORDERED[rows], X[rows], distr="logit").fit(method="newton", disp=False)
    fit = solve(lj.OrdinalRegression(4, 4), X, ORDERED, sample_weight=WEIGHT)
    assert_allclose(fit.model.weight[0], peer.params[:4], atol=1e-5)
    assert_allclose(
        fit.model.thresholds, peer.model.transform_threshold_params(peer.params)[1:-1], atol=1e-5
    )
    assert_allclose(fit.model.predict_proba(X), peer.predict(X), atol=1e-5)
    assert_allclose(fit.loss, -peer.llf / len(rows), rtol=1e-6)


@pytest.mark.parametrize("codes", [[0, 1, 3, 5], [2, 3, 4, 5], [0, 1, 2, 3], [1, 2, 4, 5]])
def test_ordered_classes_with_no_rows_change_nothing(codes):
    expected = lj.solve(lj.OrdinalRegression(4, 4), X, ORDERED).model.predict_proba(X)
    model = lj.solve(lj.OrdinalRegression(4, 6), X, np.take(codes, ORDERED)).model
    assert_allclose(np.asarray(model.predict_proba(X))[:, codes], expected, atol=1e-5)
    assert np.isfinite(model(X)).all()
    assert lj.solve(model, X, np.arange(ROWS) % 6).converged


def test_ordinal_regression_takes_two_or_many_classes_soft_labels_and_l1():
    two, logistic = (
        lj.solve(kind(4, 2), X, EVENTS, l1=0.02).model
        for kind in (lj.OrdinalRegression, lj.LogisticRegression)
    )
    assert_allclose(two.predict_proba(X), logistic.predict_proba(X), atol=1e-6)
    ranks = stats.rankdata(F + AMOUNTS).astype(int) * 60 // (ROWS + 1)
    many = lj.solve(lj.OrdinalRegression(4, 60), X + 100, ranks, l2=0.01).model
    soft = lj.solve(lj.OrdinalRegression(4, 60), X, np.eye(60)[ranks], l2=0.01).model
    assert_allclose(many.predict_proba(X + 100), soft.predict_proba(X), atol=1e-4)
    lasso = lj.solve(lj.OrdinalRegression(4, 4), X, ORDERED, l1=0.03).model
    gradient = jax.jit(jax.grad(lambda model: model.loss(X, ORDERED)))(lasso)
    assert_allclose(gradient.weight[0, :3], -0.03 * np.sign(lasso.weight[0, :3]), atol=1e-5)
    assert_allclose(gradient.thresholds, 0, atol=1e-5)
    assert lasso.weight[0, 3] == 0


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (lj.OrdinalRegression(4, 4), ORDERED),
        (lj.Multilabel(lj.LogisticRegression(4, 2), 3), LABELS),
    ],
)
def test_a_fit_has_the_derivatives_of_finite_differences(model, y, x64):
    def outcome(t):
        fit = lj.solve(model, X + t * X[::-1], y, l2=0.05 + t, sample_weight=1 + t * WEIGHT)
        return fit.loss + sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(fit.model))

    assert_allclose(
        jax.jit(jax.grad(outcome))(0.0), (outcome(1e-5) - outcome(-1e-5)) / 2e-5, rtol=1e-6
    )


# Several labels


@host_routes
def test_multilabel_agrees_with_scikit_learn(solve):
    peer = LogisticRegression(C=1 / (0.01 * ROWS), solver="newton-cholesky", tol=1e-12)
    peer = MultiOutputClassifier(peer).fit(X, LABELS)
    model = solve(lj.Multilabel(lj.LogisticRegression(4, 2), 3), X, LABELS, l2=0.01).model
    assert_allclose(model.predict_proba(X), np.array(peer.predict_proba(X))[..., 1].T, atol=1e-6)
    assert_array_equal(model.predict(X), peer.predict(X))
    with pytest.raises(ValueError, match="row 1 are NaN"):
        model.predict(X[:2] * [[1], [np.nan]])


MEMBERS = {
    "lasso": (lj.LogisticRegression(4, 2, use_bias=False), {"l1": 0.02}),
    "hinge": (lj.LinearClassifier(4, 2, row_loss=losses.squared_hinge), {"l2": 0.1}),
    "own": (
        lj.LinearClassifier(4, 2, row_loss=lambda s, y, c: jnp.cosh(s[:, 1] - c * y)),
        {"c": 2.0},
    ),
    "lda": (lj.LinearDiscriminantAnalysis(4, 2), {"shrinkage": "auto"}),
    "basis": (lj.BasisExpansion(lj.Polynomial(4, 2), lj.LeastSquaresClassifier(14, 2)), {}),
}


@pytest.mark.parametrize("name", MEMBERS)
def test_each_label_gets_its_own_fit_and_a_constant_label_is_always_predicted(name):
    (member, keywords), y = MEMBERS[name], np.c_[np.zeros(ROWS), LABELS, np.ones(ROWS)]
    fit = lj.solve(lj.Multilabel(member, 5), X, y, **keywords)
    alone = [lj.solve(member, X, column, **keywords) for column in LABELS.T]
    assert_allclose(
        np.asarray(fit.model(X))[:, 1:4],
        np.hstack([np.diff(one.model(X)) for one in alone]),
        atol=2e-5,
    )
    assert_allclose(
        [fit.loss, fit.model.loss(X, y, **keywords)],
        sum(float(one.loss) for one in alone),
        rtol=1e-5,
    )
    assert_array_equal(np.asarray(fit.model.predict(X))[:, [0, 4]], y[:, [0, 4]])
    assert hasattr(fit.model, "predict_proba") == hasattr(member, "predict_proba")
    with pytest.raises(ValueError, match="too little to fit"):
        lj.solve(lj.Multilabel(member, 2), X, y[:, [0, 4]], **keywords)


def test_the_labels_share_each_pass():
    class Counted(list):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    one, many = Counted([(X, LABELS[:, :1])]), Counted([(X, np.tile(LABELS, 10))])
    for data in one, many:
        lj.solve(lj.Multilabel(lj.LogisticRegression(4, 2), data[0][1].shape[1]), data, l2=0.01)
    assert many.passes < 3 * one.passes


def test_multilabel_is_cross_validated_by_its_loss_and_the_share_of_right_labels():
    folds = [(np.arange(300), np.arange(300, ROWS))]
    model = lj.Multilabel(lj.LogisticRegression(4, 2), 3)
    result = lj.cross_validate(model, X, LABELS, grid={"l2": [0.01]}, folds=folds)
    fitted = lj.solve(model, X[:300], LABELS[:300], l2=0.01).model
    assert_allclose(np.ravel(result.accuracy), np.mean(fitted.predict(X[300:]) == LABELS[300:]))
    assert_allclose(np.ravel(result.loss), fitted.loss(X[300:], LABELS[300:]), rtol=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        lj.LogisticRegression(4, 3),
        lj.LogisticRegression(4, 2),
        lj.LeastSquaresClassifier(4, 3),
        lj.OneVsRest(lj.LogisticRegression(4, 2), 3),
        lj.LinearDiscriminantAnalysis(4, 3),
    ],
)
def test_several_labels_in_a_row_are_refused_by_a_classifier(model):
    y = LABELS[:, : model.num_classes]
    train = functools.partial(lj.train, optimizer=optax.sgd(0.1), steps=1)
    for fit in eager, batches, train, functools.partial(lj.cross_validate, grid={"l2": [1]}):
        with pytest.raises(ValueError, match="Multilabel"):
            fit(model, X, y)
    with pytest.raises(ValueError, match="Multilabel"):
        lj.solve(model, X, np.tile(LABELS, 2))


def test_several_labels_give_a_status_under_jit():
    fit = jax.jit(lambda y: lj.solve(lj.LeastSquaresClassifier(4, 3), X, y))
    with pytest.raises(ValueError, match="Multilabel"):
        fit(LABELS).check()
    assert fit(2 * LABELS).converged


@pytest.mark.parametrize("solve", [eager, batches])
def test_counts_of_failures_and_successes_are_labels_though_some_rows_are_all_ones(solve):
    counts = LABELS[:, :2].copy()
    counts[-1] = 2, 3
    some = counts.sum(1) > 0
    peer = sm.GLM(counts[some, ::-1], sm.add_constant(X[some]), sm.families.Binomial()).fit()
    model = solve(lj.LogisticRegression(4, 2), X, counts).model
    assert_allclose(np.r_[model.bias, model.weight[0]], peer.params, atol=1e-5)
    assert np.isfinite(model.loss(X[:-1], counts[:-1]))
    with pytest.raises(ValueError, match="Multilabel"):
        solve(model, X, counts, sample_weight=np.arange(ROWS) < ROWS - 1)
