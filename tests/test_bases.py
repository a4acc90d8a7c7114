"""Bases, and models fitted on their features."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data import blobs
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import PolynomialFeatures

import linjax as lj

KEY = jax.random.key(0)
X, Y = blobs(30, 2, 2)
QUADRATIC = lj.Polynomial(2, 2)
EXPANDED = PolynomialFeatures(2, include_bias=False).fit_transform(X)


def test_polynomial_gives_every_monomial_in_scikit_learns_order():
    x, basis = blobs(5, 3, 2)[0], lj.Polynomial(3, 4)
    expected = PolynomialFeatures(4, include_bias=False).fit_transform(x)
    assert basis.out_features == expected.shape[1]
    assert_allclose(basis(x), expected, rtol=1e-6)


@pytest.mark.parametrize("features", [2, 20])
def test_rbf_is_the_gaussian_kernel_even_far_from_the_origin(features):
    x = (blobs(10, features, 2)[0] + 1e3).astype(np.float32).astype(np.float64)
    expected = rbf_kernel(x - 1e3, x[:5] - 1e3, gamma=1 / (2 * 3.0**2))
    assert_allclose(lj.RBF(x[:5], 3.0)(x), expected, atol=2e-6)


def test_random_fourier_products_estimate_the_gaussian_kernel():
    size = 4096
    features = np.asarray(lj.RandomFourier(2, size, width=1.5, key=KEY)(X))
    expected = rbf_kernel(X, gamma=1 / (2 * 1.5**2))
    assert_allclose(features @ features.T, expected, atol=5 / size**0.5)


def test_one_hot_codes_item_by_item_and_names_a_code_out_of_range():
    basis = lj.OneHot((3, 2))
    assert_array_equal(basis([[2, 0], [0, 1]]), [[0, 0, 1, 1, 0], [1, 0, 0, 0, 1]])
    for bad in (2, -1, 0.5):
        with pytest.raises(ValueError, match=r"X\[1, 1\].*levels=\(3, 2\)"):
            basis([[2, 0], [0, bad]])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lj.Polynomial(784, 5), "past the limit.*RandomFourier"),
        (lambda: lj.Polynomial(10**6, 10**6), "past the limit"),
        (lambda: lj.RandomFourier(2, 10**9, width=1.0, key=KEY), "past the limit"),
        (lambda: lj.OneHot((10**9,)), "past the limit"),
        (lambda: lj.OneHot(3), "levels must list"),
        (lambda: lj.RBF(X, 0.0), "width must be positive"),
        (lambda: lj.RBF([[0.0, np.nan]], 1.0), r"centers\[0, 1\]"),
        (lambda: lj.BasisExpansion(QUADRATIC, lj.LogisticRegression(2, 2)), "in_features=5"),
    ],
)
def test_oversize_and_malformed_bases_are_refused_at_once(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_fit_equals_the_heads_on_the_expanded_matrix():
    head, weight = lj.FisherDiscriminant(5, 2), np.arange(len(X)) % 3
    plain = lj.solve(head, EXPANDED, Y, sample_weight=weight, l2=0.01)
    spoiled = np.where(weight[:, None] == 0, np.nan, X)
    fit = lj.solve(lj.BasisExpansion(QUADRATIC, head), spoiled, Y, sample_weight=weight, l2=0.01)
    assert_allclose(fit.model.predict_proba(X), plain.model.predict_proba(EXPANDED), atol=5e-6)
    assert_allclose(fit.loss, plain.loss, rtol=1e-5)


def test_a_glm_head_takes_offsets_in_fitting_and_predicting():
    offset = np.linspace(0, 1, len(X))
    counts = np.random.default_rng(0).poisson(np.exp(offset + X[:, 0] * X[:, 1] / 4))
    model = lj.BasisExpansion(QUADRATIC, lj.GLM(5, family="poisson"))
    fitted = lj.solve(model, X, counts, offset=offset).model
    mean = np.exp(
        EXPANDED @ np.asarray(fitted.head.weight[0]) + float(fitted.head.bias[0]) + offset
    )
    assert_allclose(fitted.predict(X, offset=offset), mean, rtol=1e-5)
    assert_allclose(EXPANDED.T @ mean, EXPANDED.T @ counts, rtol=1e-4)


def test_a_model_owns_its_arrays():
    buffer = np.ones(16 * 41, np.float32)
    shared = buffer[-buffer.ctypes.data % 64 // 4 :][:640].reshape(40, 16)  # As JAX would share.
    models = [
        lj.RBF(shared, shared.ravel()[:40]),
        lj.RandomFourier(16, 4, width=shared[0], key=KEY).width,
        lj.Hyperplane(shared[0], shared[1, 0, ...]),
    ]
    jax.block_until_ready(models)
    shared *= 2
    assert all((np.asarray(leaf) == 1).all() for leaf in jax.tree.leaves(models))


def test_only_a_users_basis_is_compiled_and_only_once(caplog):
    bases = [QUADRATIC, lj.RandomFourier(2, 5, width=1.0, key=KEY), lj.OneHot((2, 3))]
    with jax.log_compiles():
        for basis in (*bases, lj.RBF(X[:5], 1.0), lambda x: jnp.sin(X[:5] @ x)):
            x = X > 0 if isinstance(basis, lj.OneHot) else X
            for rows in (slice(None), slice(7, None)):
                model = lj.BasisExpansion(basis, lj.LogisticRegression(5, 2))
                model = lj.solve(model, x[rows], Y[rows], l2=0.1).model
                model.predict(x), model.predict_proba(x[0]), model.loss(x, Y), model(x[None])
        plane = model.head.boundary()
        plane.project(EXPANDED), plane.offset, lj.mean_difference(X, Y)
    assert caplog.text.count("Compiling") == 1


def test_it_has_probabilities_only_if_its_head_does():
    assert hasattr(lj.BasisExpansion(QUADRATIC, lj.LogisticRegression(5, 2)), "predict_proba")
    for head in (lj.LeastSquaresClassifier(5, 2), lj.GLM(5, family="poisson")):
        assert not hasattr(lj.BasisExpansion(QUADRATIC, head), "predict_proba")


def test_an_infinity_that_the_basis_would_hide_is_named():
    model, x = lj.BasisExpansion(lj.RBF(X[:5], 1.0), lj.FisherDiscriminant(5, 2)), X.copy()
    x[7, 1] = np.inf
    with pytest.raises(ValueError, match=r"X\[7, 1\]"):
        lj.solve(model, x, Y)


def test_a_users_basis_takes_rows_of_any_shape_with_any_leading_axes():
    images = np.random.default_rng(0).standard_normal((60, 5, 3)) + Y[:, None, None]
    model = lj.BasisExpansion(lambda image: image @ jnp.ones(3), lj.FisherDiscriminant(5, 2))
    model = lj.solve(model, images, Y).model
    expected = lj.solve(lj.FisherDiscriminant(5, 2), images.sum(2), Y).model(images.sum(2))
    assert_allclose(model(images), expected, atol=1e-4)
    assert model(images[:0]).shape == (0, 2)
    assert_array_equal(model(images[3]), model(images)[3])
    assert_array_equal(model(images.reshape(2, 30, 5, 3)), model(images).reshape(2, 30, 2))


def test_the_expanded_matrix_never_exists_whole():
    rows, basis = 200_000, lj.Polynomial(20, 2)
    model = lj.BasisExpansion(basis, lj.LeastSquaresClassifier(basis.out_features, 2))
    x, y = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((rows, 20), (rows,)))
    program = jax.jit(lambda x, y: (model.loss(x, y), model(x))).lower(x, y).compile()
    assert program.memory_analysis().temp_size_in_bytes < rows * basis.out_features * 4 / 4


class Direction(eqx.Module):
    """A basis with parameters, and with no derivative at a row of zeros."""

    matrix: jax.Array

    def __call__(self, x):
        return jnp.tanh(self.matrix @ x / jnp.linalg.norm(x))


@pytest.mark.usefixtures("x64")
def test_the_derivative_through_solve_reaches_the_basis_past_deleted_rows():
    weight = np.arange(len(X)) % 3
    matrix, change = np.random.default_rng(0).standard_normal((2, 3, 2))

    @jax.jit
    @jax.value_and_grad
    def held_out(matrix):
        model = lj.BasisExpansion(Direction(matrix), lj.LeastSquaresClassifier(3, 2))
        return lj.solve(model, X, Y, sample_weight=weight, l2=0.01).model.loss(X[::3], Y[::3])

    slope = (held_out(matrix + 1e-5 * change)[0] - held_out(matrix - 1e-5 * change)[0]) / 2e-5
    assert_allclose(np.vdot(held_out(matrix)[1], change), slope, rtol=1e-6)


@pytest.mark.usefixtures("x64")
def test_the_derivative_in_a_weight_of_zero_is_that_of_its_own_row():
    model, weight = (
        lj.BasisExpansion(jnp.sin, lj.LogisticRegression(2, 2, key=KEY)),
        np.arange(60) % 3,
    )
    slope = jax.jit(jax.grad(lambda weight: model.loss(X, Y, sample_weight=weight)))
    assert_allclose(slope(1.0 * weight), slope(weight + 1e-12), atol=1e-10)


@pytest.mark.filterwarnings("ignore::linjax.ConvergenceWarning")
@pytest.mark.parametrize("train_basis", [False, True])
def test_train_moves_the_basis_only_on_request(train_basis):
    network = eqx.nn.MLP(2, 3, 4, 1, key=KEY)
    model = lj.BasisExpansion(network, lj.LeastSquaresClassifier(3, 2), train_basis=train_basis)
    solution = lj.train(model, X, Y, optimizer=optax.sgd(0.1), steps=20)
    assert solution.loss < solution.history[0]
    assert eqx.tree_equal(solution.model.basis, network) != train_basis
