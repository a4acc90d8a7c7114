"""Fits from batches, memory maps and merged moments equal the fit to one array in memory."""

import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from everywhere import CASES, WEIGHT, X, Y, assert_as_in_memory, in_memory

import linjax as lj

LEAST_SQUARES = CASES["least squares"]


def batches_of(*arrays, cuts=(0, 0, 3000, 3001, 3001, 20_000, None)):
    """Batches of uneven sizes, empty ones and a single row among them."""
    return [
        tuple(a if a is None else a[start:stop] for a in arrays)
        for start, stop in itertools.pairwise(cuts)
    ]


def assert_fits(name, *data):
    solution = CASES[name].fit(*data)
    assert solution.converged
    assert_as_in_memory(name, CASES[name].answer(solution.model), solution.loss)


@pytest.mark.parametrize("name", [name for name in CASES if name != "correspondence"])
def test_batches_give_the_fit_in_memory(name):
    assert_fits(name, batches_of(*CASES[name].data))


class Tensor:
    """Like PyTorch's: not an array, but NumPy can read it."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __array__(self, dtype=None, copy=None):
        return self.array


class Loader:
    """Yields lists of tensors, in a new order each time, through one buffer that it overwrites."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        buffer = np.empty((9000, 4), np.float32)
        for rows in np.random.default_rng(self.passes).permutation(len(X)).reshape(4, -1):
            buffer[:] = X[rows]
            yield [Tensor(buffer), Tensor(Y[rows]), Tensor(WEIGHT[rows])]


@pytest.mark.parametrize("name", ["Fisher", "logistic"])
def test_a_loader_may_shuffle_and_reuse_its_buffer(name):
    assert_fits(name, Loader())


def test_a_closed_form_opens_its_loader_once():
    loader = Loader()
    LEAST_SQUARES.fit(loader)
    assert loader.passes == 1


def test_batches_may_be_indexed_and_hold_jax_arrays():
    class Indexed:
        def __getitem__(self, i):
            return jax.device_put(batches_of(X, Y, WEIGHT)[i])

    assert_fits("least squares", Indexed())


def test_a_model_without_labels_takes_bare_arrays():
    case = CASES["quantification III"]
    repeated = np.repeat(case.x, WEIGHT.astype(int), 0)
    assert_fits("quantification III", np.array_split(repeated, 3))


def test_the_loss_of_batches_is_the_loss_of_their_rows():
    model = LEAST_SQUARES.fit(X, Y, WEIGHT).model
    errors = ((X @ np.float64(model.weight).T + model.bias - np.eye(3)[Y]) ** 2).sum(1)
    expected = np.average(np.float64(errors), weights=WEIGHT)
    np.testing.assert_allclose(model.loss(batches_of(X, Y, WEIGHT)), expected, rtol=5e-6)


def test_merged_moments_give_the_fit_in_memory():
    parts = batches_of(X, Y, WEIGHT, cuts=(0, 5000, 20_000, None))
    assert_fits("Fisher", sum(lj.Moments.of(x, y, 3, sample_weight=w) for x, y, w in parts))


def test_a_one_shot_iterator_is_refused():
    with pytest.raises(TypeError, match=r"one-shot iterator.*second pass"):
        LEAST_SQUARES.fit(batch for batch in batches_of(X, Y))


class Disguised:
    """A one-shot iterator that looks as if it could start afresh."""

    def __init__(self):
        self.batches = iter(batches_of(X, Y, WEIGHT, cuts=(0, 5000, 20_000, None)))

    def __iter__(self):
        return (batch for batch in self.batches)


def test_a_disguised_iterator_loses_no_batch_and_fails_on_a_second_pass():
    assert_fits("least squares", Disguised())
    with pytest.raises(ValueError, match="36,000 rows on one pass and 0 on another"):
        CASES["logistic"].fit(Disguised())


@pytest.mark.parametrize("name", ["least squares", "logistic"])
def test_a_bad_row_is_reported_with_its_batch(name):
    x, y = X.copy(), Y.copy()
    x[20_007, 2] = np.nan
    with pytest.raises(ValueError, match=r"Batch 5: X\[7, 2\] \(row 7, column 2\) is NaN"):
        CASES[name].fit(batches_of(x, y, np.ones_like(WEIGHT)))
    y[5] = 3
    with pytest.raises(ValueError, match=r"Batch 1: y\[5\] \(row 5\) is 3"):
        CASES[name].fit(batches_of(x, y, np.ones_like(WEIGHT)))


FIRST = X[:3000], Y[:3000], WEIGHT[:3000]


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([FIRST, (X[:9, :3], Y[:9])], ValueError, r"Batch 1: X has shape \(9, 3\)"),
        ([FIRST, (X[:9], Y[:8])], ValueError, r"Batch 1: y has shape \(8,\)"),
        ([FIRST, (X[:9], np.eye(3)[Y[:9]])], ValueError, "Batch 1 has .* soft labels"),
        ([FIRST, (X[:9],)], TypeError, "Batch 1: This model needs y"),
        ([{"image": X, "label": Y}], TypeError, r"must be a tuple \(X, y\).* not this dict"),
        ([(X[:0], Y[:0])], ValueError, "no rows"),
        ([FIRST, FIRST], ValueError, "Only one class"),
    ],
)
def test_malformed_batches_are_refused(batches, error, message):
    with pytest.raises(error, match=message):
        LEAST_SQUARES.fit(batches)


def test_batches_are_refused_under_jit_and_beside_weights():
    model, batches = LEAST_SQUARES.build(), batches_of(X, Y)
    with pytest.raises(TypeError, match="can't be used under jit"):
        jax.jit(lambda l2: lj.solve(model, batches, l2=l2))(0.1)
    with pytest.raises(TypeError, match="put weights and offsets in each"):
        lj.solve(model, batches, sample_weight=WEIGHT)


def test_a_column_is_judged_resolvable_over_all_the_batches():
    x = X.astype(np.float64)
    x[:, 3] = 1e9 + 10.0 * np.arange(len(x))
    early = batches_of(x, Y, WEIGHT, cuts=(0, 3, 20_000, None))
    np.testing.assert_allclose(
        LEAST_SQUARES.fit(early).loss, LEAST_SQUARES.fit(x, Y, WEIGHT).loss, rtol=1e-4
    )
    x[:, 3] = 1e12 + Y
    with pytest.raises(ValueError, match="column 3 varies by 2 around 1e"):
        LEAST_SQUARES.fit(batches_of(x, Y, WEIGHT, cuts=(0, 12_000, 24_000, None)))


def test_progress_shows_each_pass_and_changes_nothing(capsys):
    case = CASES["logistic"]
    solution = lj.solve(case.build(), batches_of(*case.data), progress=True, **case.keywords)
    assert_as_in_memory("logistic", case.answer(solution.model), solution.loss)
    shown = capsys.readouterr().err
    assert "pass 2" in shown
    assert "36.0k/36.0k" in shown


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, jnp.bfloat16])
def test_a_memory_map_is_fitted_and_scored_without_a_copy(tmp_path, dtype):
    copies, small = 100, np.clip(np.round(8 * X + 40), 0, 255).astype(np.float32)
    mapped = np.memmap(tmp_path / "x", dtype, "w+", shape=(copies * len(X), 4))
    mapped.reshape(copies, -1, 4)[:] = small.astype(dtype)
    mapped = np.memmap(tmp_path / "x", dtype, "r", shape=mapped.shape)
    y, weight = np.tile(Y, copies), np.tile(WEIGHT, copies)
    LEAST_SQUARES.fit(mapped[: len(X)], Y, WEIGHT)  # Compiling allocates too.
    tracemalloc.start()
    model = LEAST_SQUARES.fit(mapped, y, weight).model
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < mapped.size * 4 / 4
    expected = LEAST_SQUARES.fit(small, Y, WEIGHT).model(small)
    np.testing.assert_allclose(model(mapped)[-len(X) :], expected, atol=5e-6)


def test_predictions_in_blocks_equal_the_formula():
    case = CASES["logistic"]
    model = case.fit(*case.data).model
    scores = X @ np.float64(model.weight).T + np.float64(model.bias)
    expected = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-6)
    np.testing.assert_allclose(in_memory("logistic")[0], expected[::200], atol=1e-6)
    clear = np.ptp(np.sort(scores)[:, 1:], axis=1) > 1e-5
    np.testing.assert_array_equal(np.asarray(model.predict(X))[clear], scores.argmax(1)[clear])


def test_many_small_batches_of_changing_dtypes_give_the_fit_in_memory():
    batches = batches_of(X, Y, WEIGHT, cuts=range(0, 36_001, 250))
    batches[70] = tuple(np.float64(array) for array in batches[70])
    assert_fits("least squares", batches)
    assert_fits("least squares", 2 * batches)
