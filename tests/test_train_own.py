"""`train` on a module's own loss, with Optax's less usual optimisers, and on sparse rows."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose, assert_array_equal
from optax import contrib
from test_train import (
    ADAM,
    KEY,
    MODEL,
    PHI,
    ROWS,
    SGD,
    TARGETS,
    WEIGHT,
    X,
    assert_follows,
    by_hand,
    parameters,
    train,
    y,
)

import linjax as lj

pytestmark = pytest.mark.filterwarnings("ignore::linjax.ConvergenceWarning")

EPOCH = [slice(start, start + 20) for start in range(0, ROWS, 20)]


class Squares(eqx.Module):
    """Least squares with no linjax in it."""

    weight: jax.Array = eqx.field(default_factory=lambda: jnp.zeros((3, 4)))
    bias: jax.Array = eqx.field(default_factory=lambda: jnp.zeros(3))

    def loss(self, X, y, sample_weight=None, l2=0.0):
        errors = ((X @ self.weight.T + self.bias - jax.nn.one_hot(y, 3)) ** 2).sum(1)
        return jnp.average(errors, weights=sample_weight) + l2 / 2 * (self.weight**2).sum()


# A module's own loss


def test_a_module_reaches_the_minimum_of_its_loss_with_its_keywords():
    solution = train(Squares(), steps=400, l2=0.3)
    ridge = np.diag([0, 1, 1, 1, 1]) * 0.3 / 2 * ROWS
    expected = np.linalg.solve(PHI.T @ PHI + ridge, PHI.T @ TARGETS).T
    assert_allclose(parameters(solution.model), expected, atol=1e-5)
    assert solution.converged
    assert not train(Squares(), steps=20, l2=0.3).converged


@pytest.mark.parametrize("route", ["array", "jit", "batches", "sparse"])
def test_a_modules_short_last_batch_has_no_padding(route):
    def fit(X):
        return train(Squares(), X, steps=15, batch_size=20)

    solution = {
        "array": lambda: fit(X),
        "jit": lambda: jax.jit(fit)(X),
        "batches": lambda: train(Squares(), [(X[rows], y[rows]) for rows in EPOCH], None, steps=15),
        "sparse": lambda: fit(scipy.sparse.csr_array(X)),
    }[route]()
    W, history = by_hand(EPOCH * 3, per_epoch=5)
    assert_follows(solution, W, history)
    assert_allclose(solution.loss, ((PHI @ W.T - TARGETS) ** 2).sum(1).mean(), rtol=1e-5)


def test_a_module_takes_weights_shuffles_freezes_and_resumes_as_a_built_in_model_does(capsys):
    settings = {"batch_size": 20, "key": KEY, "sample_weight": WEIGHT, "optimizer": ADAM}
    settings["trainable"] = lambda leaf: leaf.ndim == 2
    wanted, first = train(**settings), train(Squares(), steps=7, **settings)
    rest = train(first.model, steps=13, state=first.state, progress=True, **settings)
    assert_allclose(parameters(rest.model), parameters(wanted.model), atol=1e-5)
    assert_allclose(rest.loss, wanted.loss, rtol=1e-5)
    assert_array_equal(rest.model.bias, 0)
    assert "13/13" in capsys.readouterr().err


class Tagger(eqx.Module):
    """Whole numbers in sequences, dropout, and a built-in head."""

    embedding: eqx.nn.Embedding
    dropout: eqx.nn.Dropout
    head: lj.LogisticRegression

    def loss(self, tokens, tags, *, key):
        return self.head.loss(self.dropout(self.embedding.weight[tokens], key=key), tags)


def test_a_network_gets_integer_sequences_as_they_are_and_a_new_key_at_each_step():
    tokens = np.random.default_rng(0).integers(6, size=(30, 7))
    embedding = eqx.nn.Embedding(6, 8, key=KEY)
    model = Tagger(embedding, eqx.nn.Dropout(0.2), lj.LogisticRegression(8, 3, key=KEY))
    fit = train(model, tokens, tokens % 3, optimizer=ADAM, steps=60, key=KEY).model
    assert_array_equal(fit.head.predict(fit.embedding.weight), np.arange(6) % 3)
    still = train(model, tokens, tokens % 3, optimizer=optax.set_to_zero(), steps=5, key=KEY)
    assert len(set(still.history.tolist())) == 5


def test_a_modules_final_loss_can_be_differentiated():
    def final(l2):
        return train(Squares(), steps=400, l2=l2).loss

    weight = train(Squares(), steps=400, l2=0.3).model.weight
    assert_allclose(jax.grad(final)(0.3), (weight**2).sum() / 2, rtol=1e-4)


class Anchored(lj.LeastSquaresClassifier):
    def loss(self, X, y, *, pull, **keywords):
        return super().loss(X, y, **keywords) + pull * ((self.weight - 1) ** 2).sum()


class Twice(lj.FisherDiscriminant):
    def loss(self, X, y, **keywords):
        return 2 * super().loss(X, y, **keywords)


def test_an_overridden_loss_is_the_one_minimised():
    solution = train(Anchored(4, 3), steps=400, pull=2.0)
    pull = np.diag([0, 1, 1, 1, 1]) * 2.0 * ROWS
    expected = np.linalg.solve(PHI.T @ PHI + pull, PHI.T @ TARGETS + pull @ np.ones((5, 3))).T
    assert_allclose(parameters(solution.model), expected, atol=1e-5)
    assert solution.converged
    with pytest.raises(TypeError, match="would not use the loss of its Anchored"):
        train(lj.BasisExpansion(lj.Polynomial(4, 1), Anchored(4, 3)))


def test_a_subclass_of_fishers_discriminant_still_gets_its_thresholds():
    got = train(Twice(4, 3), optimizer=optax.sgd(0.05), l2=0.1).model
    axes = eqx.tree_at(lambda m: m.components, lj.FisherDiscriminant(4, 3), got.components)
    wanted = axes.calibrate(X, y, l2=0.1)
    assert_allclose(got.predict_proba(X), wanted.predict_proba(X), atol=1e-5)


class EachRow(Squares):
    def loss(self, X, y):
        return (X @ self.weight.T).sum(1)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"model": eqx.nn.Identity()}, TypeError, "module with a method loss"),
        ({"model": EachRow()}, TypeError, r"must give one float.*\(90,\)"),
        ({"y": y[:5]}, ValueError, r"y has shape \(5,\)"),
        ({"sample_weight": -WEIGHT}, ValueError, r"sample_weight\[0\]"),
        ({"X": np.where(np.isin(X, X[3, 1]), np.nan, X)}, ValueError, r"X\[3, 1\]"),
    ],
)
def test_a_bad_module_or_its_bad_data_is_named(settings, error, message):
    with pytest.raises(error, match=message):
        train(**{"model": Squares()} | settings)


# Optimisers


def loss_of(pair):
    return ((X @ pair[0].T + pair[1] - TARGETS) ** 2).sum(1).mean()


def in_a_plain_loop(optimizer, extras=lambda value: {}, start=lambda p: p, fast=lambda p: p):
    """The iterate and state after 7 steps of Optax's own recipe, on a weight and a bias."""

    def step(carry, _):
        value, gradient = jax.value_and_grad(loss_of)(fast(carry[0]))
        updates, state = optimizer.update(gradient, carry[1], carry[0], **extras(value))
        return (optax.apply_updates(carry[0], updates), state), None

    first = start((MODEL.weight, MODEL.bias))
    return jax.jit(lambda: jax.lax.scan(step, (first, optimizer.init(first)), length=7)[0])()


def assert_ends_at(optimizer, pair):
    model = train(optimizer=optimizer, steps=7).model
    assert_allclose(parameters(model), np.column_stack(pair[::-1]), atol=1e-5)


def test_a_schedule_free_optimiser_ends_at_its_average():
    optimizer = contrib.schedule_free_sgd(0.1)
    iterate, state = in_a_plain_loop(optimizer)
    assert_ends_at(optimizer, contrib.schedule_free_eval_params(state, iterate))


def test_lookahead_ends_at_its_slow_parameters():
    optimizer, synced = optax.lookahead(SGD, 3, 0.5), optax.LookaheadParams.init_synced
    assert_ends_at(
        optimizer, in_a_plain_loop(optimizer, start=synced, fast=lambda p: p.fast)[0].slow
    )


def test_sharpness_aware_minimisation_never_ends_at_its_adversarial_point():
    adversary = optax.sgd(0.02)
    iterate, state = in_a_plain_loop(contrib.sam(SGD, adversary))
    assert not np.allclose(iterate[0], state.cache[0])
    assert_ends_at(contrib.sam(SGD, adversary), state.cache)


@pytest.mark.parametrize(
    ("optimizer", "extras"),
    [
        (optax.MultiSteps(optax.polyak_sgd(0.5), 2), lambda value: {"value": value}),
        (contrib.sophia(0.02), lambda value: {"obj_fn": loss_of}),
    ],
    ids=["MultiSteps", "sophia"],
)
def test_an_optimiser_gets_the_keywords_that_it_needs(optimizer, extras):
    assert_ends_at(optimizer, in_a_plain_loop(optimizer, extras)[0])


def test_a_partition_takes_a_model_of_labels_and_averages_only_its_schedule_free_part():
    parts = {"weight": contrib.schedule_free_sgd(0.1), "bias": SGD}
    (weight, bias), state = in_a_plain_loop(optax.partition(parts, ("weight", "bias")))
    inner = state.inner_states["weight"].inner_state
    weight = contrib.schedule_free_eval_params(inner._replace(z=inner.z[0]), weight)
    labels = eqx.tree_at(lambda m: (m.weight, m.bias), MODEL, ("weight", "bias"))
    optimizer = optax.partition(parts, labels)
    held = [cell.cell_contents for cell in optimizer.init.__closure__]
    assert_ends_at(optimizer, (weight, bias))
    after = [cell.cell_contents for cell in optimizer.init.__closure__]
    assert list(map(id, after)) == list(map(id, held))


@pytest.mark.parametrize("momentum", [None, 0.9])
def test_an_optimiser_of_per_example_gradients_is_refused(momentum):
    with pytest.raises(TypeError, match="a gradient for each row"):
        train(optimizer=contrib.dpsgd(0.1, 1.0, 1.0, 0, momentum))


# Sparse rows

THIN = np.where(np.abs(X) > 1, X, 0)


def test_sparse_rows_train_as_dense_ones_do():
    def fit(X):
        solution = train(X=X, sample_weight=WEIGHT, l2=0.1, batch_size=20, key=KEY)
        return solution.model, solution.history, solution.loss

    wanted = fit(THIN)
    for model, history, loss in (
        fit(scipy.sparse.coo_matrix(THIN)),
        jax.jit(fit)(BCOO.fromdense(THIN)),
    ):
        assert_allclose(parameters(model), parameters(wanted[0]), atol=2e-6)
        assert_allclose(np.append(history, loss), np.append(*wanted[1:]), rtol=1e-5)


def test_sparse_batches_are_steps():
    batches = [(scipy.sparse.csr_array(X[rows]), y[rows]) for rows in EPOCH]
    assert_follows(train(X=batches, y=None, steps=15), *by_hand(EPOCH * 3, per_epoch=5))


@pytest.mark.parametrize("batch_size", [None, 50_000])
def test_sparse_rows_are_never_made_dense(batch_size):
    size = 200_000  # As an array, 160 GB.
    identity, labels = scipy.sparse.eye_array(size), np.arange(size) % 2
    model = lj.LogisticRegression(size, 2)
    fit = train(model, identity, labels, optimizer=ADAM, steps=4, batch_size=batch_size).model
    assert_array_equal(np.sign(fit.weight[0]), 2 * labels - 1)
