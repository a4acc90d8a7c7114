"""The perceptron: its criterion, the classical rule, and the order in which rows are visited."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
import scipy.sparse
from data import blobs
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model

import linjax as lj

pytestmark = pytest.mark.filterwarnings("ignore::linjax.ConvergenceWarning")

AND = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0, 0, 0, 1])
two_and_three = pytest.mark.parametrize("classes", [2, 3])


def whole_numbers(classes, rows=60, features=4, shift=1.0):
    """Overlapping classes on a grid, where float32 sums are exact and margins are often 0."""
    X, y = blobs(rows // classes, features, classes, shift=shift)
    order = np.random.default_rng(0).permutation(len(y))
    return np.round(2 * X[order]), y[order]


def textbook(features, classes, average=False):
    return lj.Perceptron(features, classes, shuffle=False, average=average)


def parameters(model):
    return np.column_stack([model.bias, model.weight])


def with_parameters(model, W):
    W = jax.device_put(np.asarray(W, float))
    return eqx.tree_at(lambda m: (m.bias, m.weight), model, (W[:, 0], W[:, 1:]))


def correction(W, x, label):
    """What the classical rule adds to `W`, bias first, on seeing one row."""
    phi, change = np.append(1, x), np.zeros_like(W)
    if len(W) == 1:
        target = 2 * label - 1
        change[0] = target * phi * (target * (W[0] @ phi) <= 0)
        return change
    scores = W @ phi
    rival = max((k for k in range(len(W)) if k != label), key=lambda k: (scores[k], k))
    if scores[label] <= scores[rival]:
        change[label], change[rival] = phi, -phi
    return change


def classical(X, y, classes, epochs):
    """The parameters after each visit, from zero."""
    W, path = np.zeros((classes if classes > 2 else 1, X.shape[1] + 1)), []
    for row in np.tile(np.arange(len(X)), epochs):
        W = W + correction(W, X[row], y[row])
        path.append(W)
    return np.array(path)


def count_updates(path):
    return np.diff(path, axis=0, prepend=0).any((1, 2)).sum()


def sgd(model, X, y, **settings):
    return lj.train(model, X, y, optimizer=optax.sgd(1.0), batch_size=1, **settings)


# The criterion


@two_and_three
def test_the_gradient_is_minus_the_mean_correction(classes, both_precisions):
    (X, y), start = whole_numbers(classes), lj.Perceptron(4, classes)
    value_and_grad = jax.jit(jax.value_and_grad(lambda model: model.loss(X, y)))
    for W in (parameters(start), np.random.default_rng(0).normal(size=parameters(start).shape)):
        loss, gradient = value_and_grad(with_parameters(start, W))
        mean = np.mean([correction(W * np.float64(1), *row) for row in zip(X, y, strict=True)], 0)
        assert_allclose(parameters(gradient), -mean, atol=16 * both_precisions)
        assert_allclose(loss, -(W * mean).sum(), rtol=16 * both_precisions)


def test_an_update_raises_its_own_margin_but_can_raise_the_criterion():
    # The bias is left at 0, so that the rows are (1, 0) and (-3, 1) alone.
    X, y = np.array([[1.0, 0.0], [-3.0, 1.0]]), np.array([1, 1])
    model = with_parameters(lj.Perceptron(2, 2), [[0, -0.1, 0]])
    step = jax.jit(jax.grad(lambda model: model.loss(X[:1], y[:1])))(model).weight
    updated = eqx.tree_at(lambda m: m.weight, model, model.weight - step)
    assert_allclose(updated(X)[0, 1] - model(X)[0, 1], X[0] @ X[0], rtol=1e-6)
    assert_allclose([2 * m.loss(X, y) for m in (model, updated)], [0.1, 2.7], rtol=1e-6)


# The rule


def test_the_and_gate_ends_at_the_textbook_weights_after_18_updates():
    solution = lj.solve(textbook(2, 2), *AND)
    assert solution.converged
    assert_array_equal(parameters(solution.model), [[-4, 3, 2]])
    assert count_updates(classical(*AND, 2, int(solution.steps))) == 18
    assert not lj.solve(textbook(2, 2), *AND, max_steps=int(solution.steps) - 1).converged


@two_and_three
def test_sgd_on_one_row_a_step_is_the_rule_update_for_update(classes):
    (X, y), state = whole_numbers(classes), None
    for W in classical(X, y, classes, 2):
        solution = sgd(lj.Perceptron(4, classes), X, y, steps=1, state=state)
        assert_array_equal(parameters(solution.model), W)
        state = solution.state


@pytest.mark.parametrize(
    ("classes", "rows", "features"), [(2, 60, 4), (3, 60, 4), (3, 4500, 4), (2, 40, 5000)]
)
def test_solve_gives_the_last_or_the_mean_of_the_rules_weights(classes, rows, features):
    X, y = whole_numbers(classes, rows, features)
    X[-1], y[-1] = X[0], (y[0] + 1) % classes
    path = classical(X, y, classes, 3)
    last, mean = (lj.solve(textbook(features, classes, a), X, y, max_steps=3) for a in (0, 1))
    assert_array_equal(parameters(last.model), path[-1])
    assert_allclose(parameters(mean.model), path.mean(0), atol=1e-4)
    assert last.steps == 3


def test_two_classes_agree_with_scikit_learn():
    X, y = whole_numbers(2)
    peer = linear_model.Perceptron(shuffle=False, tol=None, max_iter=7).fit(X, y)
    model = lj.solve(textbook(4, 2), X, y, max_steps=7).model
    assert_array_equal(parameters(model), np.column_stack([peer.intercept_, peer.coef_]))


def test_separable_data_takes_no_more_updates_than_the_margin_bound():
    X, y = whole_numbers(2, shift=0.0)
    normal = np.array([1.0, 2, -2, 4, 0])
    phi = np.column_stack([np.ones(len(X)), X])
    y = (phi @ normal > 0).astype(int)
    gamma, radius = np.abs(phi @ normal).min() / 5, np.linalg.norm(phi, axis=1).max()
    solution = lj.solve(textbook(4, 2, average=True), X, y)
    path = classical(X, y, 2, int(solution.steps))
    assert solution.converged
    assert_array_equal(parameters(solution.model), path[-1])
    assert_array_equal(solution.model.predict(X), y)
    assert count_updates(path) <= (radius / gamma) ** 2


def test_the_result_depends_on_the_start_and_the_order():
    X, y = whole_numbers(2, shift=6.0)
    elsewhere = with_parameters(textbook(4, 2), [[3, 1, 0, 2, -1]])
    fits = [lj.solve(m, X, y) for m in (textbook(4, 2), elsewhere, lj.Perceptron(4, 2))]
    assert all(fit.converged for fit in fits)
    assert len({parameters(fit.model).tobytes() for fit in fits}) == 3


def test_zero_loss_is_not_convergence():
    X, y = AND[0], np.array([0, 1, 1, 0])  # On XOR each epoch ends at zero, where it began.
    with pytest.warns(lj.ConvergenceWarning):
        exact = lj.solve(textbook(2, 2), X, y, max_steps=4)
    with pytest.warns(lj.ConvergenceWarning):
        descended = sgd(textbook(2, 2), X, y, steps=8)
    assert exact.loss == descended.loss == 0
    assert sgd(textbook(2, 2), *AND, steps=40).converged


def test_the_defaults_classify_well_on_rows_sorted_by_class():
    X, y = blobs(1500, 4, 3, shift=1.5)
    best = (X[:, :3].argmax(1) == y).mean()
    solution = lj.solve(lj.Perceptron(4, 3), X, y, max_steps=5)
    assert (np.asarray(solution.model.predict(X)) == y).mean() > best - 0.01


# Order, weights and runners


@pytest.mark.parametrize("shuffle", [False, True])
def test_integer_weights_are_repeated_rows_exactly(shuffle):
    (X, y), model = whole_numbers(3), lj.Perceptron(4, 3, shuffle=shuffle, average=False)
    counts = np.random.default_rng(0).integers(4, size=len(y))
    weighted = lj.solve(model, X, y, sample_weight=counts, max_steps=3)
    repeated = lj.solve(model, X.repeat(counts, 0), y.repeat(counts), max_steps=3)
    assert_array_equal(parameters(weighted.model), parameters(repeated.model))


@pytest.mark.parametrize("weight", [2.0**-20, 2.0**100])
def test_extreme_weights_give_a_good_fit_in_bounded_time(weight):
    X, y = whole_numbers(3, shift=5.0)
    solution = lj.solve(lj.Perceptron(4, 3), X, y, sample_weight=np.full(len(y), weight))
    assert solution.converged
    assert_array_equal(solution.model.predict(X), y)


@pytest.mark.parametrize("weighted", [False, True])
def test_traced_and_eager_fits_are_the_same(weighted):
    X, y = whole_numbers(3, 4500)
    weight = np.random.default_rng(0).choice([0, 0.5, 1, 3], len(y)) if weighted else None

    def fit(X, weight):
        return lj.solve(lj.Perceptron(4, 3), X, y, sample_weight=weight, max_steps=3).model

    assert_allclose(parameters(jax.jit(fit)(X, weight)), parameters(fit(X, weight)), atol=1e-4)


def test_batches_continue_one_another():
    X, y = whole_numbers(3)
    batches = [(X[a:b], y[a:b]) for a, b in [(0, 1), (1, 1), (1, 25), (25, 60)]]
    model = lj.solve(textbook(4, 3, average=True), batches, max_steps=3).model
    assert_allclose(parameters(model), classical(X, y, 3, 3).mean(0), atol=1e-4)


def test_sparse_rows_give_the_dense_fit_by_every_route():
    classes = 3
    X, y = whole_numbers(classes)
    X, weight = np.where(np.abs(X) > 2, X, 0), np.resize([1, 0, 3, 0.5], len(y))

    def fit(X):
        return lj.solve(lj.Perceptron(4, classes), X, y, sample_weight=weight, max_steps=3).model

    for model in (fit(scipy.sparse.csc_array(X)), jax.jit(fit)(BCOO.fromdense(X))):
        assert_allclose(parameters(model), parameters(fit(X)), atol=1e-5)
    batches = [(scipy.sparse.csr_array(X[a : a + 30]), y[a : a + 30]) for a in (0, 30)]
    model = lj.solve(textbook(4, classes), batches, max_steps=3).model
    assert_array_equal(parameters(model), classical(X, y, classes, 3)[-1])


def test_sparse_rows_are_never_made_dense():
    size = 200_000  # As an array, 160 GB.
    X, y = 2 * scipy.sparse.eye_array(size), np.arange(size) % 2
    solution = lj.solve(textbook(size, 2), X, y)
    assert solution.converged
    assert_array_equal(solution.model.predict(X), y)


def test_scoring_many_rows_at_once_as_an_accelerator_does_is_the_same_rule(monkeypatch):
    def as_elsewhere(*args, cpu, default):
        return default(*args)

    monkeypatch.setattr(jax.lax, "platform_dependent", as_elsewhere)
    X, y = whole_numbers(3, 600, 7, shift=4.0)  # No other test has compiled this width.
    model = lj.solve(textbook(7, 3, average=True), X, y, max_steps=2).model
    assert_allclose(parameters(model), classical(X, y, 3, 2).mean(0), atol=1e-4)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_rule_lowers_for_accelerators_without_the_cpus_kernel(platform):
    X, y = whole_numbers(3)
    fit = jax.jit(lambda X: lj.solve(lj.Perceptron(4, 3), X, y).model.weight)
    program = jax.export.export(fit, platforms=[platform])(X).mlir_module()
    assert "tensor<256x3xf32>" in program
    assert "xla_cpu" not in program


def test_one_program_serves_every_number_of_rows(caplog):
    with jax.log_compiles():
        for rows in (60, 900, 9000):
            lj.solve(lj.Perceptron(9, 3), *whole_numbers(3, rows, 9), max_steps=2)
    assert caplog.text.count("Compiling") == 1


def test_differentiating_a_fit_says_that_it_has_no_derivative():
    X, y = whole_numbers(2)
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(lambda X: lj.solve(lj.Perceptron(4, 2), X, y).loss)(X)
