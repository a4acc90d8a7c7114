"""Derivatives through `solve` equal finite differences, in float64.

Each problem moves along one random line in the space of all its continuous arguments at once, and
all parameters and a held-out loss are compared. The differences come from eager fits.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import blobs
from jax.flatten_util import ravel_pytree

import linjax as lj

pytestmark = pytest.mark.usefixtures("x64")


def dataset(kind, classes):
    """Features, labels, and a map that keeps a change of the features within their kind."""
    if kind == "wide":
        return *blobs(4, 30, classes), np.eye(30)
    X, y = blobs(40, 4, classes, shift=1.0)
    if kind == "duplicate":
        copy = np.eye(4)[:, [0, 1, 2, 0]]
        return X @ copy, y, copy
    if kind == "absent":
        y = np.where(y == 1, 0, y)
    if kind == "soft":
        y = 0.7 * np.eye(classes)[y] + 0.3 / classes
    if kind == "one row":
        X, y = X[::40], y[::40]
    if kind == "tied":  # The same noise, in all directions, around the corners of a simplex.
        noise = np.tile(np.r_[np.eye(4), -np.eye(4)], (5 * classes, 1))
        X = noise + np.eye(classes, 4)[y]
    return X, y, np.eye(4)


def line(model, kind, **keywords):
    """The fit as a function of the distance along the line."""
    classes = getattr(model, "num_classes", 2)
    X, y, within_kind = dataset(kind, classes)
    rng = np.random.default_rng(0)
    new, labels = (
        rng.standard_normal((6, X.shape[1])) @ within_kind,
        np.arange(6) % 2 * (classes - 1),
    )
    origin = {"X": X, "sample_weight": np.ones(len(X)), **keywords}
    if kind == "soft":
        origin["y"] = y
    if isinstance(model, lj.GLM):
        origin["offset"] = X[:, 0] ** 2 / 9
    direction = {name: rng.standard_normal(np.shape(value)) for name, value in origin.items()}
    direction["X"] = direction["X"] @ within_kind

    def fit(t):
        arguments = {"y": y} | {name: origin[name] + t * direction[name] for name in origin}
        solution = lj.solve(model, **arguments)
        fitted = solution.model
        held_out = (
            fitted.predict_log_proba(new)[np.arange(6), labels].mean()
            if hasattr(fitted, "predict_proba")
            else fitted.loss(new, labels)
        )
        # Tied axes have no derivative of their own; the scores that they give do.
        parameters = (fitted.weight, fitted.bias) if kind == "tied" else fitted
        return ravel_pytree((parameters, solution.loss, held_out))[0]

    return fit


def slope(function, t=0.0, step=1e-6):
    return (function(t + step) - function(t - step)) / (2 * step)


LEAST_SQUARES, FISHER, LOGISTIC = (
    lj.LeastSquaresClassifier,
    lj.FisherDiscriminant,
    lj.LogisticRegression,
)
PENALTY, SHRUNK = {"l2": 0.1}, {"l2": 0.1, "shrinkage": 0.3}
PROBLEMS = [
    *((LEAST_SQUARES, 3, kind, PENALTY) for kind in ("soft", "absent", "wide", "one row")),
    *((FISHER, 3, kind, SHRUNK) for kind in ("absent", "wide", "tied")),
    (FISHER, 3, "one row", PENALTY),
    *((LOGISTIC, 3, kind, PENALTY) for kind in ("soft", "absent", "wide", "one row")),
    *((model, 3, "duplicate", {}) for model in (LEAST_SQUARES, FISHER, LOGISTIC)),
    (LEAST_SQUARES, 3, "wide", {}),
    (LOGISTIC, 3, "plain", {"l1": 0.04, "l2": 0.01}),
    (LOGISTIC, 2, "plain", {"l1": 0.04}),
]


def name(value):
    return "+".join(value) if isinstance(value, dict) else getattr(value, "__name__", None)


@pytest.mark.parametrize(("model", "classes", "kind", "keywords"), PROBLEMS, ids=name)
def test_reverse_mode(model, classes, kind, keywords):
    fit = line(model(30 if kind == "wide" else 4, classes), kind, **keywords)
    np.testing.assert_allclose(jax.jit(jax.jacrev(fit))(0.0), slope(fit), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("family", ["gaussian", "probit", "poisson"])
def test_glms_with_their_offsets(family):
    fit = line(lj.GLM(4, family=family), "plain", l2=0.1)
    np.testing.assert_allclose(jax.jit(jax.jacrev(fit))(0.0), slope(fit), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "kind", "keywords"),
    [
        (LEAST_SQUARES, "plain", PENALTY),
        (LEAST_SQUARES, "wide", PENALTY),
        (FISHER, "tied", SHRUNK),
        (LOGISTIC, "plain", PENALTY),
    ],
    ids=name,
)
def test_forward_mode_and_second_derivatives_under_vmap(model, kind, keywords):
    fit = line(model(30 if kind == "wide" else 4, 3), kind, **keywords)

    def derivatives(t):
        return jax.jacfwd(fit)(t), jax.jacfwd(jax.jacrev(fit))(t)

    points = np.array([0.0, 0.01])
    for t, first, second in zip(points, *jax.jit(jax.vmap(derivatives))(points), strict=True):
        np.testing.assert_allclose(first, slope(fit, t), rtol=1e-5, atol=1e-6)
        bend = (fit(t + 2e-5) - 2 * fit(t) + fit(t - 2e-5)) / 4e-10
        np.testing.assert_allclose(second, bend, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("model", [FISHER, LOGISTIC])
def test_a_fit_over_many_blocks(model):
    X, y = blobs(3000, 60, 3, shift=1.0)
    direction = np.random.default_rng(0).standard_normal(X.shape)

    def fit(t, X=X, direction=direction):
        return lj.solve(model(60, 3), X + t * direction, y, l2=0.01 + t).model.weight[0, :2].sum()

    assert jax.jit(jax.grad(fit))(0.0, X, direction) == pytest.approx(
        float(slope(fit, step=1e-5)), rel=1e-5
    )


def test_the_derivative_of_a_large_softmax_forms_no_hessian_of_all_parameters():
    X, y = blobs(100, 99, 12)
    gradient = jax.grad(lambda l2: lj.solve(LOGISTIC(99, 12), X, y, l2=l2).model.loss(X, y))
    program = jax.jit(gradient).lower(0.1).as_text()
    assert "12x100x100x" in program
    assert "1200x1200x" not in program
    assert "12x100x12x100x" not in program


@pytest.mark.parametrize("model", [LEAST_SQUARES, FISHER, LOGISTIC])
def test_few_rows_with_absent_and_single_row_classes_have_finite_gradients(model):
    X = np.random.default_rng(0).standard_normal((16, 32))
    y = np.array([0] * 6 + [2] * 5 + [3] * 3 + [7, 9])

    def losses(X):
        solution = lj.solve(model(32, 10), X, y, l2=0.1)
        return solution.loss + model(32, 10).loss(X, y, l2=0.1) + jnp.tanh(solution.model(X)).sum()

    value, gradient = jax.jit(jax.value_and_grad(losses))(X)
    assert np.isfinite(value)
    assert np.isfinite(gradient).all()
    assert np.abs(gradient).max() > 0


@pytest.mark.parametrize(
    ("model", "kind"),
    [(LEAST_SQUARES, "plain"), (FISHER, "wide"), (lj.QuadraticDiscriminantAnalysis, "plain")],
)
def test_the_derivative_at_a_weight_of_zero_is_the_one_sided_one(model, kind):
    X, y, _ = dataset(kind, 3)
    X[1] = np.nan

    def score(t):
        weight = jnp.ones(len(X)).at[:2].set(jnp.array([t, 0]))
        fitted = lj.solve(model(X.shape[1], 3), X, y, sample_weight=weight, l2=0.1).model
        return fitted(X[2:4]).std()

    value, found = jax.jit(jax.value_and_grad(score))(0.0)
    np.testing.assert_allclose(value, score(0.0), rtol=1e-10)
    np.testing.assert_allclose(found, slope(score, 1e-7, 1e-7), rtol=1e-4)
