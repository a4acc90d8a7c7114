"""The one contract, and the failure table, for every model.

Every fit here has sample weights and the same optimiser, so that a model's tests share programs.
"""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from models import CASES, ROWS
from numpy.testing import assert_allclose, assert_array_equal

import linjax as lj

STEPS = 1500
ADAM = optax.adam(optax.cosine_decay_schedule(0.05, STEPS), b2=0.99)
ONES = np.ones(ROWS, np.float32)
QUICKLY = {"xla_backend_optimization_level": 0}


def each(holds=lambda case: True):
    chosen = {name: case for name, case in CASES.items() if holds(case)}
    marks = pytest.mark.filterwarnings("ignore::linjax.ConvergenceWarning")
    return pytest.mark.parametrize(
        "case",
        [pytest.param(c, id=n, marks=() if has_minimum(c) else marks) for n, c in chosen.items()],
    )


def has_minimum(case):
    """Zero weights minimise the perceptron's loss, so it is held to its classical rule instead."""
    return not isinstance(case.model, lj.Perceptron)


def classifies(case):
    return hasattr(case.model, "num_classes")


def solved(case, X, y, weight=ONES, **keywords):
    keywords = {"max_steps": 50} | case.keywords | keywords
    return lj.solve(case.build(len(X)), X, y, sample_weight=weight, **keywords)


def trained(case, X, y, weight=ONES, **keywords):
    # One of the perceptron's first gradients cancels, and Adam would step along its rounding error.
    optimizer, steps = (ADAM, STEPS) if has_minimum(case) else (optax.sgd(1.0), 5)
    keywords = {"optimizer": optimizer, "steps": steps} | case.keywords | keywords
    return lj.train(case.build(len(X)), X, y, sample_weight=weight, **keywords)


either_way = pytest.mark.parametrize("fit", [solved, trained])


def assert_same_fit(case, got, wanted, fit=solved):
    assert_allclose(got.loss, wanted.loss, rtol=1e-5, atol=1e-6)
    tolerance = 5e-5 if fit is solved else 1e-3
    assert_allclose(case.outputs(got.model), case.outputs(wanted.model), atol=tolerance)


def rows_of(case, index):
    return tuple(a if a is None else a[index] for a in case.data)


def spoilt(array, index, value):
    array = np.array(array, np.float32)
    array[index] = value
    return array


def test_every_public_model_is_held_to_the_contract():
    public = (getattr(lj, name) for name in lj.__all__)
    models = {kind for kind in public if inspect.isclass(kind) and hasattr(kind, "_solve")}
    assert models == {type(case.model) for case in CASES.values()}


# One loss


@each(has_minimum)
def test_solve_and_train_reach_the_same_minimum(case):
    exact, descended = solved(case, *case.data), trained(case, *case.data)
    assert exact.converged
    assert descended.converged
    assert_same_fit(case, descended, exact, trained)


@each()
@either_way
def test_a_solution_reports_its_models_loss(case, fit):
    solution = fit(case, *case.data)
    loss = solution.model.loss(*case.data, sample_weight=ONES, **case.keywords)
    assert_allclose(solution.loss, loss, rtol=1e-5, atol=1e-6)
    assert jax.tree.structure(solution.model) == jax.tree.structure(case.model)


@each(has_minimum)
def test_training_starts_from_the_model_and_warns_if_it_ends_short(case):
    with pytest.warns(lj.ConvergenceWarning, match="Raise steps"):
        solution = trained(case, *case.data, steps=2)
    start = case.model.loss(*case.data, sample_weight=ONES, **case.keywords)
    assert_allclose(solution.history[0], start, rtol=1e-5, atol=1e-6)
    assert not solution.converged
    assert np.isfinite(case.outputs(solution.model)).all()


# Weights are counts


@each()
@either_way
def test_integer_weights_equal_repeated_rows(case, fit):
    counts = np.resize([1, 0, 3, 0, 1], ROWS)
    repeated = rows_of(case, np.repeat(np.arange(ROWS), counts))
    assert_same_fit(case, fit(case, *case.data, counts), fit(case, *repeated), fit)


@each()
@either_way
def test_weight_zero_deletes_a_row_whatever_it_holds(case, fit):
    (X, y), gone = case.data, [0, 7, ROWS - 1]
    X = spoilt(X, gone, [[np.nan], [np.inf], [-1e30]])
    y = y if y is None else spoilt(y.T, (..., gone), [-1, np.nan, 99]).T
    kept = np.delete(np.arange(ROWS), gone)
    without = fit(case, *rows_of(case, kept), ONES[kept])
    assert_same_fit(case, fit(case, X, y, spoilt(ONES, gone, 0)), without, fit)


# Inputs


@each()
def test_frames_lists_and_label_columns_give_the_same_fit(case):
    X, y = case.data
    labels = y if y is None else y.astype(float).reshape(ROWS, -1).tolist()
    assert_same_fit(case, solved(case, pd.DataFrame(X), labels), solved(case, X, y))


@each(lambda case: classifies(case) and has_minimum(case))
def test_a_class_with_no_rows_is_never_predicted(case):
    X, y = case.data
    model = solved(case, X, y, y != 1).model
    assert np.isfinite(case.outputs(model)).all()
    if hasattr(model, "predict_proba"):
        assert model.predict_proba(X)[:, 1].max() < 1e-3
    assert 1 not in np.asarray(model.predict(X[y != 1]))


# Failure, where values are concrete


@each()
@either_way
def test_a_wrong_shape_or_keyword_is_refused(case, fit):
    X, y = case.data
    with pytest.raises(ValueError, match=r"X has shape \(90, 3\)"):
        fit(case, X[:, :3], y)
    with pytest.raises(ValueError, match="sample_weight has shape"):
        fit(case, X, y, ONES[1:])
    with pytest.raises(TypeError, match="no keyword 'alpha'"):
        fit(case, X, y, alpha=1.0)
    for name in case.keywords:
        with pytest.raises(ValueError, match=f"{name} must be"):
            fit(case, X, y, **{name: -1.0})


@each()
@either_way
def test_a_bad_value_is_named_with_its_place(case, fit):
    X, y = case.data
    for value, name in [(np.nan, "NaN"), (np.inf, "infinite")]:
        with pytest.raises(ValueError, match=rf"row 5, column 2\) is {name}"):
            fit(case, spoilt(X, (5, 2), value), y)
    with pytest.raises(ValueError, match=r"sample_weight\[8\]"):
        fit(case, X, y, spoilt(ONES, 8, -1))
    if y is not None:
        with pytest.raises(ValueError, match=r"y\[3\b"):
            fit(case, X, spoilt(y, 3, -1))


@each()
@either_way
def test_too_little_data_is_refused_with_the_cause(case, fit):
    X, y = case.data
    with pytest.raises(ValueError, match="weights are zero"):
        fit(case, X, y, 0 * ONES)
    if classifies(case):
        with pytest.raises(ValueError, match="Only one class"):
            fit(case, X, np.ones_like(y))


@each(classifies)
def test_the_loss_is_nan_on_a_label_out_of_range(case):
    X, y = case.data
    for label in (-1, 3, 0.5):
        loss = case.model.loss(X, spoilt(y, 4, label), sample_weight=ONES, **case.keywords)
        assert np.isnan(loss)


@each(has_rows := lambda case: not isinstance(case.model, lj.CorrespondenceAnalysis))
def test_the_loss_takes_any_leading_axes(case):
    model, (X, y) = solved(case, *case.data).model, case.data
    labels = y if y is None else y.reshape(2, -1, *y.shape[1:])
    sequences = model.loss(X.reshape(2, -1, 4), labels, sample_weight=ONES.reshape(2, -1))
    assert_array_equal(sequences, model.loss(X, y))
    assert_array_equal(model.loss(X[0], y if y is None else y[0]), model.loss(*rows_of(case, [0])))


@each(has_rows)
def test_the_loss_of_masked_rows_is_finite_and_ignores_them(case):
    model, (X, y) = solved(case, *case.data).model, case.data
    loss = model.loss(X, y, sample_weight=0 * ONES, **case.keywords)
    assert np.isfinite(loss)
    assert loss == model.loss(X * np.nan, y, sample_weight=0 * ONES, **case.keywords)


# Transformations


@each()
def test_under_jit_and_vmap_one_failed_fit_leaves_the_other_alone(case):
    X, y = case.data

    @jax.jit(compiler_options=QUICKLY)
    @jax.vmap
    def both_fits(X):
        descended = trained(case, X, y)
        return solved(case, X, y), descended.model, descended.loss

    exact, model, loss = both_fits(np.stack([X, spoilt(X, (5, 2), np.nan)]))
    for fit, batch in [(solved, exact), (trained, lj.Solution(model, loss, None, None))]:
        good, failed = (jax.tree.map(lambda a, i=i: np.asarray(a)[i], batch) for i in range(2))
        assert_same_fit(case, good, fit(case, X, y), fit)
        assert np.isnan(failed.loss)
        leaves = jax.tree.leaves(eqx.filter(failed.model, eqx.is_inexact_array))
        assert all(np.isnan(leaf).all() for leaf in leaves)
    with pytest.raises(ValueError, match=r"Fit 1 .*NaN"):
        exact.check()


@each(lambda case: callable(case.model))
def test_a_model_is_a_layer_of_a_larger_one(case):
    X, model = case.data[0], solved(case, *case.data).model
    network = eqx.nn.Sequential([eqx.nn.Lambda(jnp.negative), model])

    @eqx.filter_jit
    @eqx.filter_grad(has_aux=True)
    def gradient(network):
        scores = jax.vmap(lambda x: network(x, key=jax.random.key(0)))(-X)
        return jnp.sin(scores).sum(), scores

    grads, row_by_row = gradient(network)
    assert_allclose(row_by_row, model(X), rtol=1e-5, atol=1e-5)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))


# Predictions


@each(classifies)
def test_predict_is_the_argmax_and_ties_go_to_the_larger_label(case):
    X = case.data[0]
    for model in (solved(case, *case.data).model, case.model):
        scores = np.asarray(model(X.reshape(2, -1, 4)))
        assert scores.shape == (2, ROWS // 2, 3)
        assert_array_equal(model.predict(X), 2 - scores.reshape(ROWS, 3)[:, ::-1].argmax(1))


@each(classifies)
def test_predict_raises_on_nan_scores_or_gives_minus_one_when_traced(case):
    model, X = solved(case, *case.data).model, spoilt(case.data[0], (5, 2), np.nan)
    with pytest.raises(ValueError, match="row 5"):
        model.predict(X)
    assert_array_equal(np.flatnonzero(np.asarray(jax.jit(lambda X: model.predict(X))(X)) < 0), [5])


@each(lambda case: classifies(case) and hasattr(case.model, "predict_proba"))
def test_probabilities_sum_to_one_and_agree_with_their_logarithms(case):
    model, X = solved(case, *case.data).model, case.data[0]
    probabilities = np.asarray(model.predict_proba(X))
    assert_allclose(probabilities.sum(1), 1, atol=1e-6)
    assert_allclose(np.exp(model.predict_log_proba(X)), probabilities, atol=1e-6)


@pytest.mark.parametrize("name", ["least_squares", "perceptron", "one_vs_one", "expansion"])
def test_other_models_do_not_pretend_to_have_probabilities(name):
    assert not hasattr(CASES[name].model, "predict_proba")


@each(lambda case: classifies(case) and hasattr(case.model, "boundary"))
def test_linear_scores_are_weight_times_x_plus_bias(case):
    model, X = solved(case, *case.data).model, case.data[0]
    weight, bias = np.asarray(model.weight), np.asarray(model.bias)
    assert (weight.shape, bias.shape) == ((3, 4), (3,))
    assert_allclose(model(X), X @ weight.T + bias, rtol=1e-5, atol=1e-5)
