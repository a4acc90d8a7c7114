"""`train`: its steps, batches, verdicts, resumption and transformations."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import ROWS, THREE
from numpy.testing import assert_allclose, assert_array_equal

import linjax as lj
from linjax._numerics.shuffle import shuffled

pytestmark = [
    pytest.mark.filterwarnings("ignore::linjax.ConvergenceWarning"),
]

X, y = THREE
MODEL = lj.LeastSquaresClassifier(4, 3)
SGD, ADAM = optax.sgd(0.1), optax.adam(0.05)
KEY = jax.random.key(0)
WEIGHT = np.resize(np.float32([1, 0, 3, 0.5, 8, 1, 0]), ROWS)
PHI, TARGETS = np.column_stack([np.ones(ROWS), X]), np.eye(3)[y]


def train(model=MODEL, X=X, y=y, *, optimizer=SGD, steps=20, **settings):
    return lj.train(model, X, y, optimizer=optimizer, steps=steps, **settings)


def parameters(model):
    return np.column_stack([model.bias, model.weight])


def by_hand(batches, weight=None, per_epoch=1):
    """Descent on squared error, where a batch counts for its weight over an average batch's."""
    weight = np.ones(ROWS) if weight is None else weight
    W, history = np.zeros((3, 5)), []
    for rows in batches:
        error = PHI[rows] @ W.T - TARGETS[rows]
        history.append(np.average((error**2).sum(1), weights=weight[rows]))
        W = W - 0.1 * 2 * (error.T * weight[rows]) @ PHI[rows] * per_epoch / weight.sum()
    return W, history


def assert_follows(solution, W, history):
    assert_allclose(parameters(solution.model), W, atol=2e-6)
    assert_allclose(solution.history, history, rtol=1e-5)
    assert solution.steps == len(history)


# Steps and batches


@pytest.mark.parametrize("steps", [0, 20, 5000])
def test_full_batch_steps_are_gradient_descent(steps):
    assert_follows(train(steps=steps), *by_hand([slice(None)] * steps))


def test_minibatches_come_in_order_and_skip_deleted_rows():
    kept = np.flatnonzero(WEIGHT)
    epoch = [kept[start : start + 20] for start in range(0, len(kept), 20)]
    junk = np.where(WEIGHT[:, None] == 0, np.nan, X)
    solution = train(X=junk, steps=3 * len(epoch), batch_size=20, sample_weight=WEIGHT)
    assert_follows(solution, *by_hand(epoch * 3, WEIGHT, len(epoch)))


def test_a_shuffle_takes_no_notice_of_deleted_rows():
    kept, settings = WEIGHT != 0, {"batch_size": 20, "key": KEY}
    deleted = train(X=X[kept], y=y[kept], sample_weight=WEIGHT[kept], **settings)
    assert_follows(
        train(sample_weight=WEIGHT, **settings), parameters(deleted.model), deleted.history
    )


def summing():
    """An optimiser that stays where it is, and adds up the gradients in its state."""
    return optax.chain(optax.trace(1.0), optax.set_to_zero())


@pytest.mark.parametrize("batch_size", [1, 20])
def test_an_epochs_weighted_gradients_average_to_the_full_gradient(batch_size):
    steps = -(-np.count_nonzero(WEIGHT) // batch_size)
    settings = {"batch_size": batch_size, "key": KEY, "sample_weight": WEIGHT}
    total = train(optimizer=summing(), steps=steps, **settings).state.optimizer_state[0].trace
    full = -2 * (TARGETS.T * WEIGHT) @ PHI / WEIGHT.sum()
    assert_allclose(parameters(total) / steps, full, atol=1e-6)


def test_a_key_visits_every_row_in_a_new_order_each_epoch():
    model = lj.solve(MODEL, X, y).model
    losses = ((PHI @ parameters(model).T - TARGETS) ** 2).sum(1)

    def epochs(key):
        history = train(model, optimizer=summing(), steps=2 * ROWS, batch_size=1, key=key).history
        return np.abs(np.asarray(history)[:, None] - losses).argmin(1).reshape(2, ROWS)

    orders = np.concatenate([epochs(KEY), epochs(jax.random.PRNGKey(1))])
    assert_array_equal(np.sort(orders), np.tile(np.arange(ROWS), (4, 1)))
    assert np.abs(np.corrcoef([np.arange(ROWS), *orders]) - np.eye(5)).max() < 0.35


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_shuffle_is_an_even_handed_permutation(count):
    seeds = np.arange(4000, dtype=np.uint32)
    orders = np.asarray(jax.vmap(lambda seed: shuffled(jnp.arange(count), count, seed))(seeds))
    assert (np.sort(orders) == np.arange(count)).all()
    assert_allclose(np.eye(count)[orders].mean(0), 1 / count, atol=0.03)


def test_each_of_uneven_batches_is_one_step():
    epoch = [slice(0, 3), slice(3, 60), slice(60, 90)]
    batches = [(X[rows], y[rows], WEIGHT[rows]) for rows in epoch]
    batches[1:1] = [(X[:0], y[:0]), (X[:2] * np.nan, y[:2], np.zeros(2))]
    solution = train(X=batches, y=None, steps=9)
    assert_follows(solution, *by_hand(epoch * 3, WEIGHT, 3))
    assert_allclose(solution.loss, solution.model.loss(X, y, sample_weight=WEIGHT), rtol=1e-6)


def test_a_memory_map_gives_the_minibatches_of_an_array(tmp_path):
    np.save(tmp_path / "X.npy", X)
    settings = {"batch_size": 20, "key": KEY, "sample_weight": WEIGHT}
    wanted = train(**settings)
    mapped = train(X=np.load(tmp_path / "X.npy", mmap_mode="r"), **settings)
    assert_follows(mapped, parameters(wanted.model), wanted.history)


def test_keywords_that_depend_on_the_data_are_resolved_on_all_of_it():
    model, labels = lj.LeastSquaresClassifier(4, 2, targets="fisher"), y == 0
    history = train(model, y=labels, optimizer=summing(), steps=ROWS, batch_size=1).history
    assert_allclose(history, np.where(labels, 3.0, -1.5) ** 2, rtol=1e-6)


def test_only_trainable_leaves_change():
    mask = eqx.tree_at(lambda m: m.weight, jax.tree.map(lambda _: True, MODEL), False)
    for trainable in (mask, lambda leaf: leaf.ndim == 1):
        solution = train(steps=200, trainable=trainable)
        assert_array_equal(solution.model.weight, 0)
        assert_allclose(solution.model.bias, TARGETS.mean(0), atol=1e-6)
        assert solution.converged
    assert not train(steps=25, trainable=mask).converged


def test_a_users_network_trains_as_a_basis():
    network = eqx.nn.MLP(4, 4, 8, 1, activation=jnp.tanh, key=KEY)
    solution = train(lj.BasisExpansion(network, MODEL, train_basis=True), optimizer=ADAM, steps=300)
    assert solution.loss < lj.solve(MODEL, X, y).loss / 2


# Verdicts


def test_lbfgs_reaches_the_optimum_and_tells_it_from_separation():
    model, labels = lj.LogisticRegression(4, 2), y == 1
    solution = train(model, X, labels, optimizer=optax.lbfgs(), steps=100, l2=0.01)
    assert solution.converged
    exact = lj.solve(model, X, labels, l2=0.01).model
    assert_allclose(parameters(solution.model), parameters(exact), atol=1e-3)
    with pytest.warns(lj.ConvergenceWarning, match="penalty such as l2"):
        separated = train(model, X, X[:, 0] > 0, optimizer=optax.lbfgs(), steps=100)
    assert not separated.converged
    assert_array_equal(separated.model.predict(X), X[:, 0] > 0)


@pytest.mark.parametrize("trainable", [None, lambda leaf: leaf.ndim == 2])
def test_a_tiny_gradient_along_a_column_in_small_units_is_not_convergence(trainable):
    assert train(steps=500, trainable=trainable).converged
    with pytest.warns(lj.ConvergenceWarning, match="short of an optimum after 500 steps"):
        solution = train(X=X * np.float32([1e-4, 1, 1, 1]), steps=500, trainable=trainable)
    assert not solution.converged


def test_divergence_is_an_error_that_names_the_step():
    with pytest.raises(ValueError, match=r"At step \d\b.*diverged.*learning rate"):
        train(X=X * 1e3)


def test_a_bad_row_is_reported_with_its_batch():
    with pytest.raises(ValueError, match=r"Batch 1: y\[0\]"):
        train(X=[(X, y), (X[:3], [7, 0, 1])], y=None)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"optimizer": optax.adam}, TypeError, "must be an Optax optimiser"),
        ({"steps": -1}, ValueError, "steps must be at least 0"),
        ({"steps": 1e3}, TypeError, "steps must be a Python integer"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"batch_size": 5, "key": 0}, TypeError, "must be a JAX key"),
        ({"trainable": False}, ValueError, "no parameter"),
        ({"trainable": (True, False)}, ValueError, "trainable must be"),
        ({"state": MODEL}, ValueError, "state must be"),
        ({"X": iter([(X, y)]), "y": None}, TypeError, "one-shot"),
        ({"X": [(X, y)], "y": None, "batch_size": 5}, TypeError, "leave out batch_size"),
        ({"X": lj.Moments.of(X, y, 3), "y": None}, TypeError, "Moments"),
    ],
)
def test_bad_settings_are_refused_with_the_cause(settings, error, message):
    with pytest.raises(error, match=message):
        train(**settings)


# Resuming


@pytest.mark.parametrize(
    "settings",
    [
        {"model": lj.FisherDiscriminant(4, 3), "batch_size": 20, "key": KEY},
        {"X": [(X[:57], y[:57]), (X[57:], y[57:]), (X[:40], y[:40])], "y": None},
    ],
    ids=["minibatches", "batches"],
)
def test_a_stored_state_resumes_to_the_same_bits(settings, tmp_path):
    whole, first = (train(optimizer=ADAM, steps=steps, **settings) for steps in (20, 7))
    eqx.tree_serialise_leaves(tmp_path / "state.eqx", first.state)
    like = train(optimizer=ADAM, steps=0, **settings).state
    state = eqx.tree_deserialise_leaves(tmp_path / "state.eqx", like)
    rest = train(optimizer=ADAM, steps=13, state=state, **settings | {"model": first.model})
    assert eqx.tree_equal((rest.model, rest.state), (whole.model, whole.state))
    assert_array_equal(np.concatenate([first.history, rest.history]), whole.history)
    with pytest.raises(ValueError, match="kind of optimiser"):
        train(optimizer=SGD, state=state, **settings)


# Compilation and transformations


def test_an_equal_optimiser_and_new_steps_and_penalties_compile_nothing(caplog):
    def optimizer(rate):
        return optax.chain(optax.clip(1.0), optax.adamw(optax.cosine_decay_schedule(rate, 50)))

    first = train(optimizer=optimizer(0.01), l2=0.1)
    with jax.log_compiles():
        train(X=2 * X, optimizer=optimizer(0.01), steps=31, l2=0.2)
    assert "Compiling" not in caplog.text
    assert train(optimizer=optimizer(0.02), l2=0.1).loss < first.loss


def test_training_and_resuming_compile_one_program(caplog):
    settings = {
        "optimizer": optax.adam(0.0123),
        "sample_weight": WEIGHT,
        "batch_size": 16,
        "key": KEY,
    }
    with jax.log_compiles():
        first = train(steps=5000, **settings)
        train(first.model, state=first.state, **settings)
    assert caplog.text.count("Compiling") == 1


def test_a_users_schedule_is_never_mistaken_for_an_earlier_one():
    scope = {}
    for rate in (0.0, 0.1):
        scope["rate"] = rate
        solution = train(optimizer=optax.sgd(eval("lambda step: rate", scope)))
    assert_follows(solution, *by_hand([slice(None)] * 20))


def test_under_vmap_each_failure_has_its_own_status():
    def fit(rate, l2, label):
        labels = jnp.asarray(y).at[0].set(label)
        return train(y=labels, optimizer=optax.sgd(rate), steps=300, l2=l2)

    rate, l2 = np.array([[0.1, 1e-3, 10, 0.1, 0.1], [0, 0, 0, -0.01, 0]])
    solutions = jax.jit(jax.vmap(fit))(rate, l2, np.array([y[0]] * 4 + [3]))
    names = ["converged", "max_steps", "diverged", "bad_keyword", "bad_labels"]
    for i, name in enumerate(names):
        one = jax.tree.map(lambda a, i=i: np.asarray(a)[i], solutions)
        assert one.status == getattr(lj.Status, name)
        assert np.isnan(one.model.weight).all() == (i >= 2)
    assert_allclose(solutions.history[0], by_hand([slice(None)] * 300)[1], rtol=1e-5)


def test_traced_minibatches_are_the_eager_ones():
    def fit(weight, key):
        solution = train(batch_size=20, key=key, sample_weight=weight)
        return solution.model, solution.history

    model, history = jax.jit(fit)(WEIGHT, KEY)
    assert_follows(train(batch_size=20, key=KEY, sample_weight=WEIGHT), parameters(model), history)


@pytest.mark.usefixtures("x64")
def test_the_unrolled_derivative_matches_finite_differences():
    def held_out(point):
        X, weight, rate, l2 = point
        settings = {"sample_weight": weight, "l2": l2, "batch_size": 20, "key": KEY}
        return train(X=X, optimizer=optax.sgd(rate, 0.5), **settings).model.loss(PHI[:, 1:], y)

    point = (X.astype(float), WEIGHT + 1.0, 0.05, 0.1)
    value_and_grad, rng = jax.jit(jax.value_and_grad(held_out)), np.random.default_rng(0)
    for i, gradient in enumerate(value_and_grad(point)[1]):
        step = 1e-6 * rng.standard_normal(gradient.shape)
        up, down = (
            value_and_grad((*point[:i], point[i] + sign * step, *point[i + 1 :]))[0]
            for sign in (1, -1)
        )
        assert_allclose(np.sum(np.asarray(gradient) * step), (up - down) / 2, rtol=1e-5)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_bar_appears_on_request(transform, capsys):
    model = transform(lambda: train(steps=250, progress=True).model)()
    jax.effects_barrier()
    assert "250/250" in capsys.readouterr().err
    assert_allclose(parameters(model), parameters(train(steps=250).model), atol=1e-6)
    assert capsys.readouterr().err == ""
