"""Rows on four devices. JAX fixes its devices at the start, so the fits run in a second process."""

import jax
import numpy as np
import optax
import pytest
from everywhere import CASES, WEIGHT, X, Y, assert_as_in_memory, largest_exchange, processes
from jax import P
from jax.sharding import AxisType

import linjax as lj

LEAST_SQUARES, LOGISTIC = CASES["least squares"], CASES["logistic"]
KINDS = ["automatic", "explicit"]


@pytest.fixture(scope="module")
def on_devices():
    with processes(1, devices=4) as call:
        yield lambda *args: call(*args)[0]


def mesh_of(kind, shape=(4,)):
    types = (AxisType.Explicit if kind == "explicit" else AxisType.Auto,) * len(shape)
    return jax.make_mesh(shape, ("model", "data")[-len(shape) :], axis_types=types)


def put(arrays, mesh, *spec):
    return jax.device_put(arrays, jax.NamedSharding(mesh, P(*spec)))


def compiled_call(function, *args):
    compiled = jax.jit(function).lower(*args).compile()
    return jax.device_get(compiled(*args)), largest_exchange(compiled)


def gather():
    mesh = mesh_of("explicit")
    return compiled_call(
        lambda x: jax.reshard(x, jax.NamedSharding(mesh, P())), put(X, mesh, "data")
    )


def test_a_gather_of_the_rows_would_be_seen(on_devices):
    assert on_devices(gather)[1] == X.size


def eager_fit(kind, shape, spec):
    case, x = CASES["Fisher"], put(X, mesh_of(kind, shape), *spec)
    solution = case.fit(x, Y, WEIGHT)
    sharded = solution.model.predict_proba(x)
    held = len(sharded.addressable_data(0))
    return (
        np.asarray(sharded),
        np.asarray(solution.model.predict_proba(X)),
        held,
        solution.loss.item(),
    )


@pytest.mark.parametrize(
    "layout", [("automatic", (4,), ("data",)), ("explicit", (2, 2), ("data", "model"))]
)
def test_an_eager_fit_with_numpy_labels_predicts_on_sharded_and_numpy_rows(on_devices, layout):
    sharded, from_numpy, held, loss = on_devices(eager_fit, *layout)
    assert_as_in_memory("Fisher", sharded[::200], loss)
    np.testing.assert_allclose(from_numpy, sharded, atol=1e-6)
    assert held == len(X) // 4


def fit_of_first_rows(shape, count):
    def scores(x, y):
        return lj.solve(LEAST_SQUARES.build(), x[:count], y[:count], l2=0.1).model(X[::200])

    return compiled_call(scores, *put((X, Y), mesh_of("automatic", shape), "data"))


@pytest.mark.parametrize(("shape", "count"), [((2, 2), len(X)), ((4,), len(X) - 1)])
def test_a_hidden_layout_moves_no_rows_on_a_second_axis_or_an_odd_count(on_devices, shape, count):
    scores, exchanged = on_devices(fit_of_first_rows, shape, count)
    expected = LEAST_SQUARES.fit(X[:count], Y[:count], np.ones(count)).model(X[::200])
    np.testing.assert_allclose(scores, expected, atol=5e-6)
    assert exchanged < 1000


def held_out_gradients(name, kind):
    model = CASES[name].build()

    def held_out(x, l2):
        return lj.solve(model, x, Y, l2=l2).model.loss(X[::200], Y[::200])

    x = X if kind is None else put(X, mesh_of(kind), "data")
    return compiled_call(jax.vmap(jax.grad(held_out, (0, 1)), (None, 0)), x, np.float32([0.1, 1]))


@pytest.mark.parametrize(
    ("name", "kind"), [("least squares", "automatic"), ("logistic", "explicit")]
)
def test_batched_gradients_equal_those_on_one_device_and_move_no_rows(on_devices, name, kind):
    gradients, exchanged = on_devices(held_out_gradients, name, kind)
    for found, expected in zip(
        gradients, on_devices(held_out_gradients, name, None)[0], strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
    assert exchanged < 1000


def fits_of_quarters(how):
    """Four fits, each of one device's rows."""
    mesh, model = mesh_of("explicit"), LEAST_SQUARES.build()
    x, y = put((X.reshape(-1, 4, 4).swapaxes(0, 1), Y.reshape(-1, 4).T), mesh, "data")

    def loss(x, y):
        return lj.solve(model, x, y, l2=0.1).loss

    if how == "vmap":
        return compiled_call(jax.vmap(loss), x, y)
    own = jax.shard_map(lambda x, y: loss(x[0], y[0])[None], mesh=mesh, out_specs=P("data"))
    return compiled_call(own, x, y)


@pytest.mark.parametrize("how", ["vmap", "shard_map"])
def test_each_device_can_make_a_fit_of_its_own(on_devices, how):
    losses, exchanged = on_devices(fits_of_quarters, how)
    expected = [LEAST_SQUARES.fit(X[i::4], Y[i::4], np.ones(9000)).loss for i in range(4)]
    np.testing.assert_allclose(losses, expected, rtol=5e-6)
    # Under `vmap` the fits' 4 x 4 matrices are gathered, to be factorised one at a time.
    assert exchanged <= (4 * 4 * 4 if how == "vmap" else 1)


def trace_in_shard_map():
    mesh, model, key = mesh_of("explicit"), LOGISTIC.build(), jax.random.key(0)

    def fits(x, y, l1):
        minibatches = {"optimizer": optax.adam(0.1), "steps": 3, "batch_size": 8, "key": key}
        return (
            jax.grad(lambda l1: lj.solve(model, x, y, l1=l1).model.loss(x, y))(l1)
            + lj.solve(lj.QuadraticDiscriminantAnalysis(4, 3), x, y).loss
            + lj.solve(lj.Perceptron(4, 3), x, y).loss
            + lj.train(model, x, y, **minibatches).loss
        )[None]

    mapped = jax.shard_map(fits, mesh=mesh, out_specs=P("data"))
    return jax.eval_shape(mapped, *put((X, Y), mesh, "data"), put(0.1, mesh)).shape


def test_every_kind_of_loop_traces_inside_a_shard_map(on_devices):
    assert on_devices(trace_in_shard_map) == (4,)


def trained(kind):
    model, options = LOGISTIC.build(), {"steps": 20, "batch_size": 64, "key": jax.random.key(0)}

    def weight(x, y):
        return lj.train(model, x, y, optimizer=optax.sgd(0.1), **options).model.weight

    return compiled_call(weight, *((X, Y) if kind is None else put((X, Y), mesh_of(kind), "data")))


def test_minibatch_training_takes_the_steps_of_one_device_and_moves_no_rows(on_devices):
    expected = on_devices(trained, None)[0]
    for kind in KINDS:
        weight, exchanged = on_devices(trained, kind)
        np.testing.assert_allclose(weight, expected, atol=1e-6)
        assert exchanged < 1000


def wide_weights(kind):
    x, y = X[:80].reshape(8, 40), np.arange(8) % 2
    x = put(x, mesh_of(kind), "data")
    return np.asarray(lj.solve(lj.LeastSquaresClassifier(40, 2), x, y).model.weight)


def test_fewer_rows_than_features_give_the_shortest_weights(on_devices):
    x, targets = np.float64(X[:80].reshape(8, 40)), np.arange(8) % 2 * 2 - 1
    expected = np.linalg.pinv(x - x.mean(0), 1e-10) @ targets
    np.testing.assert_allclose(on_devices(wide_weights, "explicit")[0], expected, atol=5e-6)


def validated(kind):
    data = (X, Y) if kind is None else put((X, Y), mesh_of(kind), "data")

    def losses(x, y):
        return lj.cross_validate(LEAST_SQUARES.build(), x, y, grid={"l2": [0.1, 1.0]}).loss

    return np.asarray(losses(*data) if kind is None else jax.jit(losses)(*data))


def test_cross_validation_deals_the_same_folds(on_devices):
    np.testing.assert_allclose(on_devices(validated, "explicit"), validated(None), rtol=5e-6)


def perceptron():
    lj.solve(lj.Perceptron(4, 3), put(X, mesh_of("automatic"), "data"), Y)


def test_the_perceptron_points_to_train(on_devices):
    with pytest.raises(ValueError, match=r"one row after another.*Use train"):
        on_devices(perceptron)
