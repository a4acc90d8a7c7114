"""Autodiff of each loss equals its analytic gradient and Hessian."""

import equinox as eqx
import jax
import numpy as np
import pytest
from data import blobs
from models import CASES
from oracles import scatters, softmax_hessian, targets, with_ones
from scipy import special, stats

import linjax as lj

L2 = 0.3
classes_ = pytest.mark.parametrize("classes", [2, 3])


def starts(model):
    """The default starting point, and random parameters."""
    rng = np.random.default_rng(1)
    return model, jax.tree.map(lambda a: rng.standard_normal(a.shape).astype(a.dtype), model)


def joined(model):
    return np.c_[model.weight, model.bias].astype(float)


def assert_close(actual, expected, eps):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=100 * eps * np.abs(expected).max())


def derivatives(model, X, y, **keywords):
    """The gradient and Hessian with respect to the weights with the bias as their last column."""

    def loss(parameters):
        moved = eqx.tree_at(
            lambda m: (m.weight, m.bias), model, (parameters[:, :-1], parameters[:, -1])
        )
        return moved.loss(X, y, l2=L2, **keywords)

    compiled = jax.jit(lambda p: (jax.grad(loss)(p), jax.hessian(loss)(p)))
    return lambda model: compiled(joined(model))


def penalty(parameters):
    """The gradient and Hessian of l2/2 |weight|^2."""
    mask = (
        L2 * np.ones_like(parameters) * (np.arange(parameters.shape[1]) < parameters.shape[1] - 1)
    )
    return mask * parameters, np.diag(mask.ravel()).reshape(*mask.shape, *mask.shape)


@classes_
def test_least_squares(classes, both_precisions):
    X, y = blobs(20, 4, classes)
    design, models = with_ones(X), starts(lj.LeastSquaresClassifier(4, classes))
    autodiff = derivatives(models[0], X, y)
    for model in models:
        W = joined(model)
        gradient = 2 * (W @ design.T - targets(y, classes).T) @ design / len(X)
        hessian = np.einsum("kl,ij->kilj", np.eye(len(W)), 2 * design.T @ design / len(X))
        for actual, data, extra in zip(
            autodiff(model), (gradient, hessian), penalty(W), strict=True
        ):
            assert_close(actual, data + extra, both_precisions)


@classes_
@pytest.mark.parametrize("soft", [False, True], ids=["hard", "soft"])
def test_cross_entropy(classes, soft, both_precisions):
    X, y = blobs(20, 4, classes)
    T = 0.7 * np.eye(classes)[y] + 0.3 / classes if soft else np.eye(classes)[y]
    design, models = with_ones(X), starts(lj.LogisticRegression(4, classes))
    autodiff = derivatives(models[0], X, T if soft else y)
    for model in models:
        W = joined(model)
        P = special.softmax(design @ (W if classes > 2 else np.r_[0 * W, W]).T, 1)
        free = slice(classes - len(W), None)
        expected = ((P - T).T @ design / len(X))[free], softmax_hessian(design, P)[free, :, free]
        for actual, data, extra in zip(autodiff(model), expected, penalty(W), strict=True):
            assert_close(actual, data + extra, both_precisions)


def probit(a, y):
    sign = 2 * y - 1
    ratio = np.exp(stats.norm.logpdf(a) - stats.norm.logcdf(sign * a))
    return -sign * ratio, ratio * (ratio + sign * a)


SLOPES = {
    "gaussian": lambda a, y: (a - y, np.ones_like(a)),
    "logit": lambda a, y: (special.expit(a) - y, special.expit(a) * special.expit(-a)),
    "probit": probit,
    "poisson": lambda a, y: (np.exp(a) - y, np.exp(a)),
}


@pytest.mark.parametrize("family", SLOPES)
def test_glm(family, both_precisions):
    X, y = blobs(20, 4, 2)
    X, y = X / 2, 3 * y if family in ("gaussian", "poisson") else y
    design, offset = with_ones(X), np.linspace(-1, 1, len(X))
    models = starts(lj.GLM(4, family=family))
    autodiff = derivatives(models[0], X, y, offset=offset)
    for model in models:
        W = joined(model)
        slope, curvature = SLOPES[family](design @ W[0] + offset, y)
        expected = slope @ design / len(X), ((design.T * curvature) @ design / len(X))[:, None]
        for actual, data, extra in zip(autodiff(model), expected, penalty(W), strict=True):
            assert_close(actual, data + extra, both_precisions)


@classes_
def test_fisher_ratio(classes, both_precisions):
    X, y = blobs(20, 4, classes)
    _, within, between = scatters(X, y, classes)
    autodiff = jax.jit(jax.value_and_grad(lambda model: model.loss(X, y)))
    for model in starts(lj.FisherDiscriminant(4, classes)):
        W = np.asarray(model.components, float).T
        inverse, B = np.linalg.inv(W.T @ within @ W), W.T @ between @ W
        gradient = 2 * (between @ W - within @ W @ inverse @ B) @ inverse
        loss, grads = autodiff(model)
        assert_close(loss, -np.trace(inverse @ B), both_precisions)
        assert_close(grads.components, -gradient.T, both_precisions)
        np.testing.assert_allclose(W.T @ gradient, 0, atol=1e-12)  # The scale is free.


@pytest.mark.parametrize("name", ["fisher", "qda"])
def test_a_minibatch_of_masked_rows_has_a_finite_loss_and_gradient(name):
    case = CASES[name]
    X, y = case.data

    def loss(model):
        return model.loss(X * np.nan, y, sample_weight=np.zeros(len(X)), **case.keywords)

    value, gradient = eqx.filter_jit(eqx.filter_value_and_grad(loss))(case.model)
    np.testing.assert_allclose(value, loss(case.model), rtol=1e-5, equal_nan=False)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


@pytest.mark.parametrize(
    ("kind", "options"),
    [(lj.LogisticRegression, {}), (lj.LeastSquaresClassifier, {"targets": "fisher"})],
)
def test_the_loss_of_masked_rows_is_the_penalty_alone(kind, options):
    (X, y), model = blobs(5, 4, 2), kind(4, 2, key=jax.random.key(0), **options)
    loss = jax.value_and_grad(lambda m: m.loss(X, y, sample_weight=np.zeros(10), l2=L2))
    value, gradient = jax.jit(loss)(model)
    np.testing.assert_allclose(value, L2 / 2 * (np.asarray(model.weight) ** 2).sum(), rtol=1e-6)
    np.testing.assert_allclose(joined(gradient), penalty(joined(model))[0], rtol=1e-6)


def test_l1_adds_the_sign_of_each_weight():
    X, y = blobs(20, 4, 3)
    model = lj.LogisticRegression(4, 3, key=jax.random.key(0))
    gradient = jax.jit(jax.grad(lambda model, l1: model.loss(X, y, l1=l1)))
    difference = gradient(model, 0.5).weight - gradient(model, 0.0).weight
    np.testing.assert_allclose(difference, 0.5 * np.sign(model.weight), atol=1e-6)
