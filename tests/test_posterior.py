"""The Laplace approximation, against exact posteriors, numerical integration and dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.api as sm
from data import blobs, mixing
from numpy.testing import assert_allclose
from scipy import linalg, special, stats

import linjax as lj

X, Y = blobs(40, 4, 3, shift=1.5)
DESIGN, BINARY = sm.add_constant(X), Y == 1
LOGISTIC, SOFTMAX = lj.LogisticRegression(4, 2), lj.LogisticRegression(4, 3)


def laplace(model, x, y, dispersion=None, factored=None, **keywords):
    fitted = lj.solve(model, x, y, **keywords).model
    return lj.posterior(fitted, x, y, dispersion=dispersion, factored=factored, **keywords)


def softmax_hessians(design, theta):
    """Each row's Hessian in its scores."""
    p = special.softmax(design @ theta.T, 1)
    return p[:, :, None] * (np.eye(len(theta)) - p[:, None])


def evidence(model, hessian, l2, rank):
    """Laplace's formula for a softmax of `X`, whose biases have a flat prior."""
    values = np.linalg.eigvalsh(hessian)[-rank:]
    prior = model.weight.size / 2 * np.log(len(X) * l2 / (2 * np.pi))
    volume = np.log(2 * np.pi / values).sum() / 2
    return -len(X) * float(model.loss(X, Y, l2=l2)) + prior + volume


@pytest.mark.parametrize("noise", [None, 2.5])
def test_the_gaussian_case_is_exact(noise):
    l2, variance = np.array([0.1, 1, 0.01, 3]), noise or 1
    found = laplace(lj.GLM(4, family="gaussian", use_bias=False), X, Y, noise, l2=l2)
    precision = (X.T @ X + np.diag(120 * l2)) / variance
    assert_allclose(found.covariance, np.linalg.inv(precision), rtol=1e-5)
    assert_allclose(found.mean, np.linalg.solve(precision, X.T @ Y / variance), rtol=1e-5)
    marginal = variance * (np.eye(120) + X / (120 * l2) @ X.T)
    assert_allclose(found.log_evidence, stats.multivariate_normal(cov=marginal).logpdf(Y), 1e-6)
    assert_allclose(found.variance(X)[:, 0], (X @ np.linalg.inv(precision) * X).sum(1), 1e-5)


def test_an_estimated_dispersion_gives_the_covariance_of_least_squares():
    found, peer = laplace(lj.GLM(4, family="gaussian"), X, Y, "auto"), sm.OLS(Y, DESIGN).fit()
    assert_allclose(found.covariance, peer.cov_params(), rtol=1e-5)
    assert_allclose(found.dispersion, peer.scale, rtol=1e-6)


@pytest.mark.parametrize("family", ["logit", "probit", "poisson"])
def test_agrees_with_numerical_integration_in_two_dimensions(family):
    rng = np.random.default_rng(0)
    x, offset = rng.standard_normal((2, 400))
    y = x + offset / 2 > rng.logistic(size=400)
    found = laplace(lj.GLM(1, family=family), x[:, None], y, l2=0.01, offset=offset / 2)
    axes = np.asarray(found.mean) + np.linspace(-7, 7, 57)[:, None] * np.asarray(found.stderr)
    grid = np.stack(np.meshgrid(*axes.T), -1).reshape(-1, 2)
    scores = grid[:, :1] + grid[:, 1:] * x + offset / 2
    link = special.ndtr if family == "probit" else special.expit
    each = (
        y * scores - np.exp(scores) if family == "poisson" else np.log(link((2 * y - 1) * scores))
    )
    joint = each.sum(1) + stats.norm.logpdf(grid[:, 1], scale=0.5)
    cell, shares = np.diff(axes, axis=0)[0].prod(), special.softmax(joint)
    assert_allclose(found.log_evidence, special.logsumexp(joint) + np.log(cell), atol=0.01)
    assert_allclose(found.covariance, np.cov(grid.T, aweights=shares, bias=True), 0.02, 5e-5)
    if family != "poisson":
        new = np.array([-3, 0, 1, 5.0])
        expected = shares @ link(grid[:, :1] + grid[:, 1:] * new + 1)
        assert_allclose(
            found.predict_proba(new[:, None], offset=0 * new + 1)[:, 1], expected, 0, 3e-3
        )


def test_two_class_probabilities_are_the_gaussian_mean_near_and_far():
    found = laplace(LOGISTIC, X, BINARY, l2=0.01)
    new = X[:6] * np.array([[0], [1], [10], [100], [1e3], [1e5]])
    design, quantiles = sm.add_constant(new), special.ndtri((np.arange(10**5) + 0.5) / 10**5)
    deviation = np.sqrt((design @ np.asarray(found.covariance) * design).sum(1))
    scores = design @ np.asarray(found.mean) + deviation * quantiles[:, None]
    assert_allclose(found.predict_proba(new)[:, 1], special.expit(scores).mean(0), atol=3e-4)


@pytest.mark.parametrize("l2", [0.0, 1e-4, 0.05])
def test_a_softmax_has_the_pseudo_inverse_of_its_hessian(l2):
    found = laplace(SOFTMAX, X, Y, l2=l2)
    rows = softmax_hessians(DESIGN, np.asarray(found.mean, float).reshape(3, 5))
    hessian = np.einsum("nkl,ni,nj->kilj", rows, DESIGN, DESIGN).reshape(15, 15)
    hessian += np.diag(np.tile([0, 1, 1, 1, 1], 3) * 120 * l2)
    assert_allclose(found.covariance, linalg.pinvh(hessian, atol=1e-9), rtol=1e-5, atol=1e-7)
    if l2:
        assert_allclose(found.log_evidence, evidence(found.model, hessian, l2, 14), rtol=1e-6)


def test_the_factored_form_is_the_kronecker_product_that_the_manual_states():
    found = laplace(SOFTMAX, X, Y, factored=True, l2=0.05)
    rows = softmax_hessians(DESIGN, np.asarray(found.mean, float).reshape(3, 5))
    traces = np.trace(rows, axis1=1, axis2=2)
    hessian = np.kron(rows.sum(0), DESIGN.T * traces @ DESIGN) / traces.sum()
    hessian += np.diag(np.tile([0, 6, 6, 6, 6], 3))
    covariance = linalg.pinvh(hessian, atol=1e-9)
    assert_allclose(found.covariance, covariance, rtol=1e-5, atol=1e-7)
    assert_allclose(found.stderr, np.sqrt(np.diag(covariance)), rtol=1e-5)
    assert_allclose(found.log_evidence, evidence(found.model, hessian, 0.05, 14), rtol=1e-6)


@pytest.mark.parametrize("factored", [False, True])
def test_samples_have_the_covariance_the_variances_and_the_probabilities(factored):
    found = laplace(SOFTMAX, X, Y, factored=factored, l2=0.01)
    models = found.sample(jax.random.key(0), 20_000)
    drawn = np.concatenate([np.asarray(models.bias)[..., None], models.weight], -1)
    assert_allclose(drawn.mean(0).ravel(), found.mean, atol=0.02)
    assert_allclose(np.cov(drawn.reshape(-1, 15).T), found.covariance, atol=0.015)
    new = 2 * X[::4]
    scores = drawn @ sm.add_constant(new).T
    assert_allclose(found.variance(new), (scores - scores.mean(1)[:, None]).var(0).T, rtol=0.05)
    expected = special.softmax(scores, 1).mean(0).T
    error = np.abs(found.predict_proba(new) - expected)
    assert error.max() < 0.03
    assert error.mean() < np.abs(found.model.predict_proba(new) - expected).mean() / 2


def test_many_classes_are_factored_by_default():
    x, y = blobs(3, 60, 400)
    found = lj.posterior(lj.LogisticRegression(60, 400), x, y, l2=0.1)
    assert repr(found).startswith("Kronecker-factored posterior of LogisticRegression: 24,400")
    assert_allclose(found.predict_proba(x[:2]), 1 / 400, rtol=1e-5)
    with pytest.raises(ValueError, match="Use stderr"):
        _ = found.covariance


@pytest.mark.parametrize("factored", [False, True])
def test_what_the_rows_cannot_see_leaves_the_evidence_and_the_predictions(factored):
    plain = laplace(SOFTMAX, X, Y, factored=factored, l2=0.05)
    wider = np.c_[X, 0 * Y + 7]
    for found, x in (
        (laplace(lj.LogisticRegression(4, 4), X, Y, factored=factored, l2=0.05), X),
        (laplace(lj.LogisticRegression(5, 3), wider, Y, factored=factored, l2=0.05), wider),
        (
            laplace(lj.LogisticRegression(5, 3), wider, Y, None, factored, l2=[0.05] * 4 + [0]),
            wider,
        ),
    ):
        assert_allclose(found.log_evidence, plain.log_evidence, rtol=1e-6)
        assert_allclose(found.predict_proba(x)[:, :3], plain.predict_proba(X), atol=1e-5)


def test_weights_batches_and_bases_give_the_posterior_of_their_rows():
    counts = np.arange(120) % 3
    expected = laplace(SOFTMAX, X.repeat(counts, 0), Y.repeat(counts), l2=0.05)
    model, spoilt = expected.model, np.where(counts[:, None] == 0, np.nan, X)
    batches = [(X[i : i + 50], Y[i : i + 50], counts[i : i + 50]) for i in range(0, 120, 50)]
    for found in (
        lj.posterior(model, spoilt, Y, sample_weight=counts, l2=0.05),
        lj.posterior(model, batches, l2=0.05),
        lj.posterior(
            lj.BasisExpansion(lj.Polynomial(4, 1), model), X, Y, sample_weight=counts, l2=0.05
        ),
    ):
        assert_allclose(found.log_evidence, expected.log_evidence, rtol=1e-6)
        assert_allclose(found.predict_proba(X), expected.predict_proba(X), atol=1e-6)


def test_hard_columns_keep_their_digits_in_a_compiled_batch():
    def whole(model, x):
        found = lj.posterior(model, x, BINARY)
        drawn = found.sample(jax.random.key(0), 2).weight
        return found, found.variance(x)[1:, 0], found.predict_proba(x), drawn

    # The first row is so surely negative that it has no curvature.
    rows, sentinel = (np.vstack([[0, value, 0, 0], X[1:]]) for value in (-50, -1e7))
    hard = [rows * [1e-15, 1e-4, 1e4, 1e15], rows + 1e3, rows @ mixing(4, 1e3), sentinel]
    models = [*(lj.solve(LOGISTIC, x, BINARY).model for x in hard), LOGISTIC]
    data = np.stack([*hard, np.where(X > 3, np.nan, X)])
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *models)
    found, *results = jax.jit(jax.vmap(whole))(stack, data)
    variances, probabilities, drawn = map(np.asarray, results)

    peer = sm.Logit(BINARY[1:], DESIGN[1:]).fit(disp=0)
    expected = (DESIGN[1:] @ peer.cov_params() * DESIGN[1:]).sum(1)
    for variance, error in zip(variances, (1e-5, 1e-3, 1e-3, 1e-5), strict=False):
        assert_allclose(variance, expected, rtol=error)
    assert np.isnan(variances[-1]).all()
    eager = whole(models[0], hard[0])
    assert_allclose(probabilities[0], eager[2], atol=1e-5)
    assert_allclose(drawn[0], eager[3], rtol=1e-4)
    assert repr(found).startswith("5 posteriors")


def test_the_evidence_is_differentiable_in_the_model_and_the_penalty(x64):
    l2 = np.array([0.01, 0.1, 0.03, 1])
    fitted = lj.solve(SOFTMAX, X, Y, l2=l2).model

    def log_evidence(t):
        model = jax.tree.map(lambda leaf: t * leaf, fitted)
        forms = (lj.posterior(model, X, Y, l2=l2**t, factored=flag) for flag in (False, True))
        return jnp.stack([form.log_evidence for form in forms])

    expected = (log_evidence(1 + 1e-5) - log_evidence(1 - 1e-5)) / 2e-5
    assert_allclose(jax.jit(jax.jacrev(log_evidence))(1.0), expected, rtol=1e-6)


@pytest.mark.parametrize("factored", [False, True])
def test_a_loss_of_ones_own_has_the_posterior_of_the_built_in_one(factored):
    model = lj.LinearClassifier(4, 3, row_loss=optax.softmax_cross_entropy_with_integer_labels)
    found, expected = (laplace(m, X, Y, None, factored, l2=0.05) for m in (model, SOFTMAX))
    assert_allclose(found.covariance, expected.covariance, atol=1e-5)
    assert_allclose(found.log_evidence, expected.log_evidence, rtol=1e-5)
    assert_allclose(found.predict_proba(X), expected.predict_proba(X), atol=1e-5)


def test_squared_losses_have_the_hessian_of_their_active_rows():
    ridge = np.diag([0, 6, 6, 6, 6])
    found = laplace(lj.LeastSquaresClassifier(4, 3), X, Y, l2=0.05)
    expected = np.kron(np.eye(3), np.linalg.inv(2 * DESIGN.T @ DESIGN + ridge))
    assert_allclose(found.covariance, expected, atol=1e-8)
    found = laplace(lj.LinearClassifier(4, 2, row_loss=lj.losses.squared_hinge), X, BINARY, l2=0.05)
    active = DESIGN[(2 * BINARY - 1) * (DESIGN @ np.asarray(found.mean)) < 1]
    assert_allclose(found.covariance, np.linalg.inv(2 * active.T @ active + ridge), atol=1e-8)


def test_a_gamma_posterior_estimates_its_dispersion():
    y = np.exp(X[:, 0] / 3) * np.random.default_rng(0).gamma(5, size=120)
    found = laplace(lj.GLM(4, family="gamma"), X, y)
    peer = sm.GLM(y, DESIGN, sm.families.Gamma(sm.families.links.Log())).fit(method="newton")
    assert_allclose(found.covariance, peer.cov_params(), rtol=1e-5, atol=1e-9)
    volume = np.linalg.slogdet(2 * np.pi * peer.cov_params())[1] / 2
    assert_allclose(found.log_evidence, peer.llf + volume, rtol=1e-6)


def test_an_ordinal_posterior_has_the_covariance_of_summary_and_the_mean_of_its_samples():
    y = np.digitize(X[:, 0] + np.random.default_rng(0).logistic(size=120), [-1, 0.5, 2])
    found = laplace(lj.OrdinalRegression(4, 4), X, y)
    assert_allclose(found.covariance, lj.summary(found.model, X, y).covariance, atol=1e-6)
    models = jax.tree.map(np.asarray, found.sample(jax.random.key(0), 20_000))
    below = special.expit(models.thresholds[..., None] - models.weight @ (3 * X[:5].T)).mean(0)
    assert_allclose(np.cumsum(found.predict_proba(3 * X[:5]), 1)[:, :-1], below.T, atol=3e-3)


def test_it_prints_briefly_and_reads_frames_by_name():
    frame = pd.DataFrame(X, columns=["<b>", "b", "c", "d"])
    found = laplace(SOFTMAX, frame, Y, l2=0.05)
    assert len(repr(found).splitlines()) == 11
    assert f"{found.log_evidence:.6g}" in repr(found)
    assert "0: &lt;b&gt;" in found._repr_html_()
    assert_allclose(found.predict_proba(frame.iloc[:, ::-1]), found.predict_proba(X), atol=1e-6)


def test_what_has_no_laplace_approximation_is_refused():
    with pytest.raises(TypeError, match="Perceptron"):
        lj.posterior(lj.Perceptron(4, 3), X, Y)
    with pytest.raises(ValueError, match="smooth"):
        lj.posterior(SOFTMAX, X, Y, l1=0.1)
    with pytest.raises(ValueError, match="row 0"):
        lj.posterior(SOFTMAX, X * np.nan, Y)
    with pytest.raises(ValueError, match="positive number"):
        lj.posterior(SOFTMAX, X, Y, dispersion=0)
    with pytest.raises(ValueError, match="not positive definite"):
        lj.posterior(jax.tree.map(lambda a: np.nan * np.asarray(a), SOFTMAX), X, Y)
    with pytest.raises(TypeError, match="no probabilities"):
        laplace(lj.GLM(4, family="poisson"), X, Y).predict_proba(X)
