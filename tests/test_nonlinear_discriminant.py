"""The discriminant space of a classifier's probabilities."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from data import blobs
from numpy.testing import assert_allclose, assert_array_equal
from tables import analysis, assert_same_axes, slope_checker

import linjax as lj

X, Y = (part[15:] for part in blobs(30, 4, 3))
NETWORK = eqx.nn.MLP(4, 3, 8, 1, key=jax.random.key(0))


def fit(classifier, y=Y, **keywords):
    return lj.solve(lj.NonlinearDiscriminant(classifier), X, y, **keywords).model


def assert_space_of(model, probabilities):
    eigenvalues, rows, columns = analysis(probabilities, 2)
    assert_allclose(model.eigenvalues, eigenvalues, atol=1e-6)
    assert_same_axes(model.class_scores, columns, 1e-5)
    assert_same_axes(model.transform(X), rows * eigenvalues**0.5, 1e-5)


def test_the_space_is_that_of_the_probabilities_and_not_of_the_label_counts():
    model = fit(lj.FisherDiscriminant(4, 3), l2=3.0)
    probabilities = np.asarray(model.classifier.predict_proba(X))
    assert np.abs(probabilities.mean(0) - np.bincount(Y) / len(Y)).max() > 0.01
    assert_space_of(model, probabilities)
    assert_array_equal(model.predict_proba(X), probabilities)
    assert model.loss(X, Y, l2=3.0) == model.classifier.loss(X, Y, l2=3.0)


@pytest.mark.parametrize("classes", [2, 3])
def test_least_squares_outputs_give_back_linear_discriminant_analysis(classes):
    y = Y % classes
    model = fit(lj.LeastSquaresClassifier(4, classes), y)
    fisher = lj.solve(lj.FisherDiscriminant(4, classes), X, y).model
    values = np.asarray(model.eigenvalues)
    assert_allclose(values / (1 - values), fisher.eigenvalues, rtol=1e-5)
    assert_allclose(
        model.transform(X) / np.sqrt(values * (1 - values)), fisher.transform(X), atol=2e-5
    )
    assert not hasattr(model, "predict_proba")


def test_a_class_with_no_rows_sits_at_the_origin_and_adds_no_axis():
    model = fit(lj.FisherDiscriminant(4, 3), Y % 2)
    assert model.eigenvalues[0] > 0
    assert model.eigenvalues[1] == 0
    assert not np.asarray(model.class_scores)[2].any()


@pytest.mark.filterwarnings("ignore::linjax.ConvergenceWarning")
def test_a_users_network_is_trained_on_the_cross_entropy_and_then_mapped():
    solution = lj.train(lj.NonlinearDiscriminant(NETWORK), X, Y, optimizer=optax.sgd(0.3), steps=50)
    probabilities = np.asarray(jax.nn.softmax(jax.vmap(solution.model.classifier)(X)))
    assert_allclose(solution.loss, -np.log(probabilities[np.arange(len(Y)), Y]).mean(), rtol=1e-5)
    assert solution.loss < solution.history[0] / 2
    assert_space_of(solution.model, probabilities)
    for data in (X, [(X[:40], Y[:40]), (X[40:], Y[40:])]):
        assert_space_of(
            lj.NonlinearDiscriminant(solution.model.classifier).calibrate(data), probabilities
        )


def test_what_gives_no_logits_or_probabilities_is_refused():
    with pytest.raises(TypeError, match="Perceptron gives no class probabilities"):
        lj.NonlinearDiscriminant(lj.Perceptron(4, 3))
    with pytest.raises(TypeError, match="pass num_classes"):
        lj.NonlinearDiscriminant(lambda x: x[:3])
    with pytest.raises(ValueError, match="must give logits"):
        lj.NonlinearDiscriminant(lambda x: jax.nn.softmax(x[:3]), num_classes=3).calibrate(X)


@pytest.mark.usefixtures("x64")
def test_derivatives_through_solve_are_right_at_tied_eigenvalues():
    x = blobs(5, 3, 1)[0]
    symmetric, y = np.vstack([np.roll(x, k, 1) for k in range(3)]), np.repeat(np.arange(3), 5)

    def spread(x):
        model = lj.solve(
            lj.NonlinearDiscriminant(lj.LeastSquaresClassifier(3, 3)), x, y, l2=0.1
        ).model
        return (model.transform(np.arange(3.0)) ** 2).sum() + model.eigenvalues.sum()

    slope_checker(spread)(symmetric)


def test_calibration_takes_batches_of_bare_features():
    model = fit(lj.FisherDiscriminant(4, 3))
    assert_space_of(
        model.calibrate([X[:40], X[40:]]), np.asarray(model.classifier.predict_proba(X))
    )
