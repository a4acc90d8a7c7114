"""Users' losses: their minima against SciPy's, their keywords, and what is said when they fail."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.sparse
from data import blobs
from numpy.testing import assert_allclose
from routes import batches
from sklearn.datasets import load_diabetes
from sklearn.svm import SVC

import linjax as lj

X, Y = blobs(60, 4, 3, shift=1.2)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def smoothed(scores, y, smoothing=0.1):
    targets = optax.smooth_labels(jax.nn.one_hot(y, scores.shape[1]), smoothing)
    return optax.softmax_cross_entropy(scores, targets)


def focal(scores, y, *, gamma):
    loss = cross_entropy(scores, y)
    return (-jnp.expm1(-loss)) ** gamma * loss


def bounded(scores, y):
    """Not convex: the probability of a mistake."""
    return -jnp.expm1(-cross_entropy(scores, y))


def classifier(row_loss, classes=3, **options):
    return lj.LinearClassifier(4, classes, row_loss=row_loss, **options)


def scores_by_scipy(row_loss, l2, start):
    @jax.jit
    @jax.value_and_grad
    def objective(flat):
        weight, bias = flat[:12].reshape(3, 4), flat[12:]
        return row_loss(X @ weight.T + bias, Y).mean() + l2 / 2 * (weight**2).sum()

    with jax.enable_x64(True):
        flat = scipy.optimize.minimize(objective, start, jac=True, method="BFGS", tol=1e-10).x
    return X @ flat[:12].reshape(3, 4).T + flat[12:] - flat[12:].mean()


@pytest.mark.parametrize(
    ("row_loss", "keywords"),
    [
        (smoothed, {"smoothing": -0.01}),
        (focal, {"gamma": 1.5}),
        (optax.losses.multiclass_sparsemax_loss, {}),
        (bounded, {}),
    ],
)
def test_a_function_gets_the_minimum_that_scipy_finds(row_loss, keywords):
    fit = lj.solve(classifier(row_loss), X, Y, l2=0.02, **keywords)
    start = np.append(fit.model.weight, fit.model.bias).astype(float) * (row_loss is bounded) * 0.9
    expected = scores_by_scipy(functools.partial(row_loss, **keywords), 0.02, start)
    assert_allclose(fit.model(X), expected, atol=3e-5)
    assert_allclose(fit.model.loss(X, Y, l2=0.02, **keywords), fit.loss, rtol=1e-6)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    ("keywords", "use_bias"),
    [
        ({}, True),
        ({"l1": 0.02}, True),
        ({"l2": np.array([0, 0.1, 1, 10])}, False),
        ({"offset": X[::-1, :3]}, True),
        ({"sample_weight": (Y != 2) * 2.0, "l2": 0.01}, True),
    ],
)
def test_a_users_cross_entropy_is_logistic_regression(classes, keywords, use_bias):
    keywords = {k: v[:, :classes] if k == "offset" else v for k, v in keywords.items()}
    expected = lj.solve(
        lj.LogisticRegression(4, classes, use_bias=use_bias), X, Y % classes, **keywords
    )
    for x in X, scipy.sparse.csr_array(X):
        fit = lj.solve(
            classifier(cross_entropy, classes, use_bias=use_bias), x, Y % classes, **keywords
        )
        assert_allclose(
            scipy.special.softmax(fit.model(X), 1), expected.model.predict_proba(X), atol=2e-5
        )
        assert_allclose(fit.loss, expected.loss, rtol=1e-6)


def test_a_class_with_no_rows_keeps_the_share_that_smoothing_gives_it():
    fit = lj.solve(classifier(smoothed), X, Y % 2, l2=0.02, smoothing=0.3)
    expected = lj.solve(lj.LogisticRegression(4, 3), X, 0.7 * np.eye(3)[Y % 2] + 0.1, l2=0.02)
    assert_allclose(fit.model(X), expected.model(X), atol=2e-5)


def test_soft_labels_reach_the_function_and_separation_is_reported():
    soft = 0.7 * np.eye(3)[Y] + 0.1
    fit = lj.solve(classifier(optax.softmax_cross_entropy), X, soft)
    assert_allclose(
        fit.model(X), lj.solve(lj.LogisticRegression(4, 3), X, soft).model(X), atol=2e-5
    )
    with pytest.warns(lj.ConvergenceWarning, match="separable"):
        lj.solve(classifier(cross_entropy), X + 20 * (Y == 0)[:, None], Y)


@pytest.mark.parametrize("delta", [100.0, 1.0, 0.05])
def test_hubers_loss_is_minimised_though_most_rows_have_no_curvature(delta):
    x, y = load_diabetes(return_X_y=True)
    design, weight = np.c_[x, np.ones(len(x))], 1
    for _ in range(1000):  # Iteratively reweighted least squares.
        residual = abs(
            design @ np.linalg.solve(design.T * weight @ design, design.T * weight @ y) - y
        )
        weight = delta / np.maximum(residual, delta)
    expected = np.where(residual < delta, residual**2 / 2, delta * (residual - delta / 2)).mean()
    fit = lj.solve(lj.GLM(10, family=optax.huber_loss), x, y, delta=delta)
    assert_allclose(fit.loss, expected, rtol=1e-6)
    assert_allclose(fit.model.predict(x), np.ravel(fit.model(x)))


def test_the_plain_hinge_gets_near_its_minimum_and_a_status_that_points_to_train():
    signs = 2 * (Y % 2) - 1
    peer = SVC(kernel="linear", C=10 / len(X), tol=1e-8).fit(X, signs)
    least = np.maximum(1 - signs * peer.decision_function(X), 0).mean() + (peer.coef_**2).sum() / 20
    model = classifier(lambda s, y: optax.hinge_loss(s[:, 1], 2 * y - 1), 2)
    with pytest.warns(lj.ConvergenceWarning, match="kinks.*train"):
        assert_allclose(lj.solve(model, X, Y % 2, l2=0.1).loss, least, rtol=1e-2)


def test_a_deleted_row_may_be_one_where_the_loss_is_not_finite():
    y, weight = np.exp(X[:, 0] + X[::-1, 1]), np.arange(len(X)) % 3
    own = lj.GLM(4, family=lambda a, y: y * jnp.exp(-a) + a - jnp.log(y))
    fits = [
        lj.solve(model, X, y, sample_weight=weight) for model in (own, lj.GLM(4, family="gamma"))
    ]
    assert_allclose(fits[0].model(X), fits[1].model(X), atol=1e-5)
    gradient = jax.jit(jax.grad(lambda model: model.loss(X, y, sample_weight=weight)))(
        fits[0].model
    )
    assert_allclose(gradient.weight, 0, atol=1e-5)


def test_a_function_compiles_one_program_and_a_built_in_loss_none(caplog):
    def own(scores, y, **keywords):
        return keywords["costs"][y] * cross_entropy(scores, y) ** keywords["power"]

    def programs(*fits):
        caplog.clear()
        with jax.log_compiles():
            for fit in fits:
                fit()
        return caplog.text.count("Finished XLA compilation")

    model, keywords = classifier(own), {"costs": [1.0, 2.0, 3.0], "power": 1.0}
    assert (
        programs(
            lambda: lj.solve(model, X, Y, **keywords),
            lambda: batches(model, X[5:], Y[5:], costs=np.ones(3), power=1.5),
            lambda: model.loss(X[:7], Y[:7], **keywords),
            lambda: lj.cross_validate(model, X, Y, grid={"l2": [0.1, 1]}, **keywords),
            lambda: lj.cross_validate(model, X, Y, grid={"power": [1, 2]}, costs=np.ones(3)),
        )
        == 1
    )
    assert (
        programs(
            lambda: lj.solve(classifier(lj.losses.squared_hinge), X, Y),
            lambda: lj.solve(lj.GLM(4, family=lj.losses.tweedie(1.3)), X, Y).model.predict(X),
            lambda: lj.solve(lj.OrdinalRegression(4, 3), X, Y).model.predict(X),
            lambda: lj.solve(
                lj.Multilabel(lj.LogisticRegression(4, 2), 4), X, X[::-1] < X, l2=1
            ).model.predict(X),
            lambda: lj.losses.cross_entropy(X, Y),
        )
        == 0
    )


def test_a_fit_is_differentiable_in_keywords_and_in_what_the_function_closes_over(x64):
    def outcome(smoothing, scale, row_loss=None):
        def own(scores, y, smoothing):
            return smoothed(scale * scores, y, smoothing)

        model = lj.solve(classifier(own), X, Y, l2=0.02, smoothing=smoothing).model
        return jnp.sin(model.weight).sum() + jnp.sin(model.bias).sum()

    def expected(smoothing, scale):
        soft = (1 - smoothing) * np.eye(3)[Y] + smoothing / 3
        model = lj.solve(lj.LogisticRegression(4, 3), X, soft, l2=0.02 / scale**2).model
        return np.sin(np.append(model.weight, model.bias) / scale).sum()

    at = np.array([0.2, 1.3])
    slopes = [(expected(*at + step) - expected(*at - step)) / 2e-5 for step in 1e-5 * np.eye(2)]
    assert_allclose(jax.jit(jax.grad(outcome, (0, 1)))(*at), slopes, rtol=1e-6)


def test_train_passes_keywords_on():
    exact = lj.solve(classifier(smoothed), X, Y, l2=0.02, smoothing=0.3)
    trained = lj.train(
        classifier(smoothed), X, Y, optimizer=optax.adam(0.05), steps=600, l2=0.02, smoothing=0.3
    )
    assert_allclose(trained.loss, exact.loss, rtol=1e-5)


@pytest.mark.parametrize(
    ("row_loss", "error", "message"),
    [
        (lambda s, y: cross_entropy(s, y).mean(), ValueError, r"for each row.*shape \(\)"),
        (lambda s, y: s**2, ValueError, "Sum over the classes"),
        (lambda s, y: s.argmax(1) != y, ValueError, "must give a float"),
        (optax.softmax_cross_entropy, Exception, "one-hot"),
        (lambda s, y: np.exp(s).sum(1), TypeError, "must be JAX code"),
        (lambda s, y: jnp.sqrt(0 * s[:, 0]), ValueError, "loss or its gradient is NaN"),
        (focal, TypeError, "gamma"),
        (lambda s, y: jnp.log(s[:, 0] - 1), ValueError, "loss or its gradient is NaN"),
    ],
)
def test_a_wrong_loss_is_refused_with_the_cause(row_loss, error, message):
    with pytest.raises(error, match=message):
        lj.solve(classifier(row_loss), X, Y)


def test_a_wrong_keyword_or_function_is_refused():
    with pytest.raises(TypeError, match=r"no keyword 'gama'\. Its keywords: l2, l1, offset, gamma"):
        lj.solve(classifier(focal), X, Y, gama=2.0)
    with pytest.raises(TypeError, match="row_loss must be a function"):
        classifier("hinge")


def test_loading_a_users_function_needs_like(tmp_path):
    model = lj.solve(classifier(cross_entropy), X, Y).model
    lj.save(tmp_path / "model.npz", model)
    with pytest.raises(ValueError, match="like="):
        lj.load(tmp_path / "model.npz")
    loaded = lj.load(tmp_path / "model.npz", like=classifier(cross_entropy))
    assert loaded.loss(X, Y) == model.loss(X, Y)
