"""Two processes of two devices each, joined on loopback, where each holds only its own rows."""

import jax
import numpy as np
import pytest
from everywhere import CASES, X, Y, assert_as_in_memory, largest_exchange, processes

import linjax as lj


@pytest.fixture(scope="module")
def in_both():
    with processes(2, devices=2) as call:
        yield call


def spread(arrays, *, explicit):
    """Global arrays, to which this process gives its half of the rows."""
    mesh = jax.make_mesh((4,), ("rows",)) if explicit else jax.sharding.Mesh(jax.devices(), "rows")
    sharding = jax.NamedSharding(mesh, jax.P("rows"))
    halves = jax.tree.map(lambda a: np.split(a, 2)[jax.process_index()], arrays)
    return jax.tree.map(lambda a: jax.make_array_from_process_local_data(sharding, a), halves)


def fit_under_jit(name, explicit):
    case = CASES[name]
    model, data = case.build(), spread(case.data, explicit=explicit)

    def fit(*data):
        solution = case.fit(*data, model=model)
        return case.answer(solution.model), solution.loss, solution.converged

    compiled = jax.jit(fit).lower(*data).compile()
    return *jax.device_get(compiled(*data)), largest_exchange(compiled)


@pytest.mark.parametrize(
    ("name", "explicit"), [(name, bool(i % 2)) for i, name in enumerate(CASES)]
)
def test_each_process_gets_the_fit_in_memory_and_no_rows_travel(in_both, name, explicit):
    # A correspondence analysis has two coordinates for each row among its parameters.
    most = 2 * len(X) if name == "correspondence" else 1000
    for answer, loss, converged, exchanged in in_both(fit_under_jit, name, explicit):
        assert converged
        assert_as_in_memory(name, answer, loss)
        assert 0 < exchanged <= most


def errors_with_bad_rows():
    model, x, y, messages = lj.GaussianNaiveBayes(4, 3), X.copy(), Y.copy(), []
    if jax.process_index() == 1:
        x[30_000, 1], y[20_000] = np.nan, 7
    (good_x, good_y), (x, y) = spread(((X, Y), (x, y)), explicit=True)
    fitted = lj.solve(model, good_x, good_y).model
    for call in (
        lambda: lj.solve(model, x, good_y),
        lambda: lj.solve(model, good_x, y),
        lambda: fitted.predict(x),
    ):
        with pytest.raises(ValueError, match="row") as error:
            call()
        messages.append(str(error.value))
    own = np.split(X, 2)[jax.process_index()][: 100 + jax.process_index()]
    return messages, len(fitted.predict(own))


def test_a_bad_row_in_one_process_fails_both_and_both_carry_on(in_both):
    results = in_both(errors_with_bad_rows)
    for (features, labels, scores), _ in results:
        assert "X[30000, 1] (row 30000, column 1) is NaN" in features
        assert "y[20000] (row 20000) is 7" in labels
        assert "row 30000 are NaN: its column 1" in scores
    assert [predicted for _, predicted in results] == [100, 101]
