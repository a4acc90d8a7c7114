"""Fits with `l1` meet the optimality conditions, which are written out here for each loss."""

import jax
import numpy as np
import pytest
import routes
import scipy.sparse
from scipy.special import expit, softmax
from sklearn.linear_model import ElasticNet

import linjax as lj

# A model, its responses to a predictor, and the slope of its loss in its scores.
KINDS = {
    "logistic": (
        lambda d: lj.LogisticRegression(d, 2),
        lambda a, rng: (rng.random(len(a)) < expit(a)).astype(int),
        lambda a, y: expit(a) - y[:, None],
    ),
    "softmax": (
        lambda d: lj.LogisticRegression(d, 3),
        lambda a, rng: np.digitize(a + rng.logistic(size=len(a)), [-1, 1]),
        lambda a, y: softmax(a, 1) - np.eye(3)[y],
    ),
    "poisson": (
        lambda d: lj.GLM(d, family="poisson"),
        lambda a, rng: rng.poisson(np.exp(a)),
        lambda a, y: np.exp(a) - y[:, None],
    ),
    "least squares": (
        lambda d: lj.LeastSquaresClassifier(d, 3),
        lambda a, rng: np.digitize(a + rng.logistic(size=len(a)), [-1, 1]),
        lambda a, y: 2 * (a - np.eye(3)[y]),
    ),
}
SHAPES = {"tall": (400, 12), "wide": (100, 1500), "sparse": (500, 2000), "correlated": (400, 40)}


def draw(kind, design, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal(SHAPES.get(design, design))
    if design == "sparse":
        X = np.abs(X) * (rng.random(X.shape) < np.linspace(1, 20, X.shape[1]) ** -2)
    y = KINDS[kind][1](X[:, 0] + X[:, 1] / 2 - X[:, 4] / 2, rng)
    if design == "correlated":
        X = X / 10 + rng.standard_normal((len(X), 1)) + 3
    return KINDS[kind][0](X.shape[1]), np.float32(X), y


def violation(kind, model, X, y, l1, l2=0.0):
    """The largest entry of the shortest subgradient."""
    X, weight = np.float64(X), np.float64(model.weight)
    slope = KINDS[kind][2](X @ weight.T + np.float64(model.bias), y)
    gradient = slope.T @ (X - X.mean(0)) / len(X) + l2 * weight
    left = np.where(weight == 0, np.abs(gradient) - l1, np.abs(gradient + l1 * np.sign(weight)))
    return max(left.max(), np.abs(slope.mean(0)).max())


@pytest.mark.parametrize("design", SHAPES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("l2", [0.0, 0.01])
def test_the_optimality_conditions_hold(kind, design, l2):
    model, X, y = draw(kind, design)
    l1 = 0.05 if design == "wide" else 0.003
    given = scipy.sparse.csr_array(X) if design == "sparse" else X
    solution = lj.solve(model, given, y, l1=l1, l2=l2)
    assert solution.converged
    assert violation(kind, solution.model, X, y, l1, l2) < 2e-5


# `test_path` has the traced fit of tall rows.
@pytest.mark.parametrize(
    ("solve", "design"), [(routes.jit, "wide"), (routes.batches, "tall"), (routes.batches, "wide")]
)
def test_other_routes_give_the_same_weights(solve, design):
    model, X, y = draw("logistic", design)
    expected = lj.solve(model, X, y, l1=0.03).model.weight
    weight = solve(model, X, y, l1=0.03).model.weight
    np.testing.assert_allclose(weight, expected, atol=5e-5)
    np.testing.assert_array_equal(weight == 0, expected == 0)


def test_the_elastic_net_is_scikit_learns(x64):
    _, X, y = draw("poisson", "wide")
    X, y = np.float64(X), np.float64(y)
    model = lj.solve(lj.GLM(1500, family="gaussian"), X, y, l1=0.1, l2=0.1).model
    peer = ElasticNet(0.2, l1_ratio=0.5, tol=1e-13, max_iter=10_000).fit(X, y)
    np.testing.assert_allclose(model.weight[0], peer.coef_, atol=1e-9)


def test_a_penalty_of_zero_leaves_its_feature_in_the_working_set():
    model, X, y = draw("logistic", "wide")
    l1 = np.where(np.arange(1500) >= 1497, 0, np.linspace(0.05, 0.2, 1500))
    fitted = lj.solve(model, X, y, l1=l1).model
    assert fitted.weight[0, -3:].all()
    assert violation("logistic", fitted, X, y, l1) < 1e-5


def test_a_free_feature_that_separates_is_named():
    model, X, y = draw("logistic", "wide")
    X[:, 700] = y
    with pytest.warns(lj.ConvergenceWarning, match="separable.*700"):
        lj.solve(model, X, y, l1=0.1 * (np.arange(1500) != 700))


@pytest.mark.parametrize("design", ["tall", "wide"])
def test_constant_columns_get_no_weight_from_any_start(design):
    _, X, y = draw("logistic", design)
    X[:, 2], X[:, 3] = 0, 7
    model = lj.LogisticRegression(X.shape[1], 2, key=jax.random.key(0))
    solution = lj.solve(model, X, y, l1=0.01)
    assert solution.converged
    assert not solution.model.weight[0, 2:4].any()
    assert violation("logistic", solution.model, X, y, 0.01) < 1e-5


@pytest.mark.parametrize("seed", range(8))
def test_wide_poisson_regression(seed):
    model, X, y = draw("poisson", (200, 1000), seed)
    solution = lj.solve(model, X, y, l1=0.2)
    assert solution.converged
    assert violation("poisson", solution.model, X, y, 0.2) < 2e-5


def test_a_sentinel_shared_by_columns_does_not_hide_them():
    model, X, y = draw("logistic", "tall")
    X[::20, :3] = -9999999
    with pytest.raises(ValueError, match="columns concerned: 0, 1"):
        lj.solve(model, X, y, l1=0.01)
    with jax.enable_x64(True):
        solution = lj.solve(lj.LogisticRegression(12, 2), np.float64(X), y, l1=0.01)
    assert np.asarray(solution.model.weight)[0, 0] > 0.3


def test_the_derivative_in_l1_at_zero_is_one_sided(x64):
    model, X, y = draw("softmax", "tall")

    def held_out(l1):
        return lj.solve(model, X[:300], y[:300], l1=l1).model.loss(X[300:], y[300:])

    expected = (held_out(1e-8) - held_out(0.0)) / 1e-8
    np.testing.assert_allclose(jax.jit(jax.grad(held_out))(0.0), expected, rtol=1e-4)
