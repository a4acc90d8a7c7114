"""Correspondence analysis, and the identities that its coordinates satisfy."""

import tracemalloc

import equinox as eqx
import jax
import numpy as np
import optax
import pandas as pd
import prince
import pytest
import scipy.linalg
import scipy.sparse
from data import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chi2_contingency
from tables import analysis, assert_same_axes, margins, slope_checker

import linjax as lj
from linjax._numerics import tables

TABLE = np.random.default_rng(0).integers(1, 30, (5, 4)).astype(float)
DISCONNECTED = np.array([[4, 1, 0, 0], [1, 3, 0, 0], [2, 2, 0, 0], [0, 0, 5, 0], [0, 0, 0, 2.0]])


def start(table, count=3):
    return lj.CorrespondenceAnalysis(*np.shape(table), num_components=count)


def fit(table, count=3, **keywords):
    return jax.device_get(lj.solve(start(table, count), table, **keywords).model)


@st.composite
def random_tables(draw):
    """Dense, sparse and disconnected tables, some with empty rows and columns."""
    cells = st.integers(0, 50) if draw(st.booleans()) else st.sampled_from([0, 0, 0, 1, 7])
    table = draw(arrays(np.int64, (5, 4), elements=cells, fill=st.nothing()))
    if draw(st.booleans()):
        table[:3, 2:] = table[3:, :2] = 0
    table[0, 0] += 1
    return table


def on_random_tables(test):
    seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
    return pytest.mark.usefixtures("x64")(seeded(given(random_tables())(test)))


def solved_without_empties(table):
    """The whole table's fit, at the rows and columns that have counts."""
    model, rows, columns = fit(table), table.any(1), table.any(0)
    joint, p, r = margins(table[rows][:, columns])
    products = model.row_scores * model.eigenvalues @ model.row_scores.T
    return model, np.ix_(rows, rows), joint, p, r, products[np.ix_(rows, rows)]


@on_random_tables
def test_scores_rebuild_the_products_of_conditional_probabilities(table):
    _, _, joint, p, r, products = solved_without_empties(table)
    conditional = joint / p[:, None]
    assert_allclose(1 + products, conditional / r @ conditional.T, atol=1e-9)


@on_random_tables
def test_weighted_products_of_scores_are_those_of_the_deviations(table):
    _, kept, joint, p, r, products = solved_without_empties(table)
    q = np.asarray(lj.deviations(table))
    assert_allclose(
        q[table.any(1)][:, table.any(0)], (joint / r - p[:, None]) / p[:, None], atol=1e-9
    )
    assert_allclose((q * margins(table)[2] @ q.T)[kept], products, atol=1e-9)
    gamma = np.asarray(lj.cross_coefficients(table))[kept]
    assert_allclose(gamma / np.outer(p, p) - 1, products, atol=1e-9)


@on_random_tables
def test_distances_are_squared_chi_square_distances_of_the_profiles(table):
    model, kept, joint, p, r, _ = solved_without_empties(table)
    profiles = joint / p[:, None]
    expected = ((profiles[:, None] - profiles) ** 2 / r).sum(-1)
    assert_allclose(np.asarray(model.row_distances())[kept], expected, atol=1e-9)
    assert np.all(np.asarray(fit(table, 2).row_distances())[kept] <= expected + 1e-9)


@pytest.mark.parametrize("table", [TABLE, DISCONNECTED], ids=["dense", "disconnected"])
def test_scores_are_orthonormal_eigenvectors_without_the_constant_one(table):
    model, (joint, p, r) = fit(table), margins(table)
    x = model.row_scores
    assert_allclose((joint / r @ joint.T) / p[:, None] @ x, x * model.eigenvalues, atol=5e-6)
    assert_allclose(x.T * p @ x, np.eye(3), atol=5e-6)
    assert_allclose(p @ x, 0, atol=5e-6)


def test_column_scores_follow_from_the_row_scores():
    model, (joint, _, r) = fit(TABLE), margins(TABLE)
    y = model.column_scores
    assert_allclose(y, joint.T @ model.row_scores / r[:, None] / model.eigenvalues**0.5, atol=2e-5)
    assert_allclose(y.T * r @ y, np.eye(3), atol=5e-6)
    assert_allclose(model.column_coordinates(), y * model.eigenvalues**0.5, atol=5e-6)


def test_eigenvalues_sum_to_chi_square_over_the_total():
    model, expected = fit(TABLE), chi2_contingency(TABLE).statistic / TABLE.sum()
    assert_allclose([model.eigenvalues.sum(), model.total_inertia], expected, rtol=5e-6)


def test_a_worked_table_gives_its_eigenvalues_and_distances():
    model = fit([[20, 5, 5], [5, 20, 5], [2, 8, 30]], 2)
    assert_allclose(model.eigenvalues, [0.390022, 0.220318], atol=1e-6)
    distances = np.asarray(model.row_distances())[np.triu_indices(3, 1)]
    assert_allclose(distances, [1.683502, 2.262498, 1.561039], atol=2e-6)


def test_fishers_eye_and_hair_colours_give_the_published_scores():
    model = fit(reference("caith").select_dtypes("number"))  # More columns than rows.
    assert_allclose(model.eigenvalues[0] ** 0.5, 0.4463684, atol=1e-6)
    rows = [0.89679252, 0.98731818, -0.07530627, -1.57434710]
    columns = [1.21871379, 0.52257500, 0.09414671, -1.31888486, -2.45176017]
    assert_same_axes(np.r_[model.row_scores, model.column_scores][:, 0], rows + columns, 5e-6)


def test_greenacres_smokers_give_the_published_inertias():
    model = fit(reference("smoke").select_dtypes("number"))
    assert_allclose(model.eigenvalues, [0.074759, 0.010017, 0.000414], atol=1e-6)
    rows = [-0.240539, 0.947105, -1.391973, 0.851989, -0.735456]
    assert_same_axes(model.row_scores[:, 0], rows, 5e-6)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("seed", range(3))
def test_prince_agrees_on_fitted_and_supplementary_points(seed):
    counts = np.random.default_rng(seed).integers(1, 30, (7, 6))
    table, rows, columns = (
        pd.DataFrame(a) for a in (counts[:5, :4], counts[5:, :4], counts[:5, 4:])
    )
    model, peer = fit(table, 2), prince.CA(2, engine="scipy").fit(table)
    assert_allclose(model.eigenvalues, peer.eigenvalues_)
    assert_allclose(model.row_contributions, peer.row_contributions_)
    assert_allclose(model.column_contributions, peer.column_contributions_)
    assert_same_axes(
        np.r_[model.row_coordinates(), model.row_coordinates(rows)],
        np.r_[peer.row_coordinates(table), peer.row_coordinates(rows)],
        1e-9,
    )
    assert_same_axes(
        np.r_[model.column_coordinates(), model.column_coordinates(columns.T)],
        np.r_[peer.column_coordinates(table), peer.column_coordinates(columns)],
        1e-9,
    )
    assert_allclose(model.row_squared_cosines(), peer.row_cosine_similarities(table))
    assert_allclose(model.column_squared_cosines(), peer.column_cosine_similarities(table))
    assert_allclose(model.row_squared_cosines(table), model.row_squared_cosines())
    assert_allclose(model.column_squared_cosines(table.T), model.column_squared_cosines())


def test_an_empty_row_and_column_change_nothing_and_sit_at_the_origin():
    model = fit([[10, 2, 3, 0], [2, 9, 4, 0], [3, 3, 12, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
    assert_allclose(model.eigenvalues, [0.2704, 0.1744, 0], atol=5e-5)
    assert not model.row_coordinates()[3].any()
    assert not model.column_coordinates()[3].any()
    placed = np.asarray(model.row_coordinates([[10, 2, 3, 99], [0, 0, 0, 0]]))
    assert_allclose(placed, model.row_coordinates()[[0, 3]], atol=1e-6)


def test_an_independent_table_has_no_axes():
    model = fit(np.outer([1, 2, 3, 5, 7], [3, 1, 4, 9]))
    assert not model.eigenvalues.any()
    assert not model.row_scores.any()


def test_a_weight_repeats_its_row_and_zero_deletes_it():
    weight = np.array([2, 1, 0, 3, 1])
    model = fit(np.where(weight[:, None] == 0, np.nan, TABLE), sample_weight=weight)
    eigenvalues, _, columns = analysis(np.repeat(TABLE, weight, 0), 3)
    assert_allclose(model.eigenvalues, eigenvalues, rtol=1e-5)
    assert_same_axes(model.column_scores, columns, 2e-5)


@pytest.mark.parametrize("bad", [-1, np.nan])
@pytest.mark.parametrize(
    "use", [fit, lj.cross_coefficients, lj.deviations, lambda t: fit(TABLE).row_coordinates(t)]
)
def test_a_bad_count_is_named_by_its_cell(use, bad):
    table = TABLE.copy()
    table[3, 1] = bad
    with pytest.raises(ValueError, match="row 3, column 1"):
        use(table)


def test_misshapen_input_is_refused_with_the_fix():
    with pytest.raises(ValueError, match="at most 3 axes"):
        start(TABLE, 4)
    with pytest.raises(ValueError, match=r"must be \(5, 4\)"):
        lj.solve(start(TABLE), TABLE[:4])
    with pytest.raises(ValueError, match=r"table\.T"):
        fit(TABLE).column_coordinates(TABLE)
    with pytest.raises(TypeError, match="one array"):
        lj.solve(start(TABLE), [(TABLE,)])
    with pytest.raises(ValueError, match="too little to fit"):
        fit(0 * TABLE)


def test_the_loss_and_its_gradient_are_the_analytic_ones(both_precisions):
    model, (joint, p, r) = start(TABLE), margins(TABLE)
    f = np.asarray(model.rows.coordinates, float)
    c, g = joint / r @ joint.T - np.outer(p, p), f.T * p @ f
    gradient = jax.jit(jax.value_and_grad(lambda model: model.loss(TABLE)))
    loss, grads = gradient(model)
    tolerance = 10 * both_precisions
    assert_allclose(loss, -2 * np.trace(f.T @ c @ f) + (g**2).sum(), atol=tolerance)
    assert_allclose(grads.rows.coordinates, 4 * (p[:, None] * f @ g - c @ f), atol=tolerance / 10)
    for stationary in (0 * f, fit(TABLE).rows.coordinates):
        at = eqx.tree_at(lambda m: m.rows.coordinates, model, stationary)
        assert_allclose(gradient(at)[1].rows.coordinates, 0, atol=tolerance)


@pytest.mark.usefixtures("x64")
def test_train_finds_the_axes_that_solve_does():
    trained = lj.train(start(TABLE, 2), TABLE, optimizer=optax.sgd(2.0), steps=3000)
    exact = lj.solve(start(TABLE, 2), TABLE)
    assert trained.converged
    assert_allclose(trained.loss, exact.loss)
    assert_allclose(trained.model.row_scores, exact.model.row_scores, atol=1e-6)
    assert_allclose(trained.model.column_scores, exact.model.column_scores, atol=1e-6)


def test_a_bad_table_in_a_batch_of_fits_fails_alone():
    tables = np.stack([TABLE, -TABLE, DISCONNECTED])
    fits = jax.jit(jax.vmap(lambda table: lj.solve(start(TABLE), table)))(tables)
    assert_array_equal(fits.converged, [True, False, True])
    assert np.isnan(fits.model.eigenvalues[1]).all()
    for i in (0, 2):
        assert_allclose(fits.model.eigenvalues[i], analysis(tables[i], 3)[0], atol=1e-6)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("transposed", [False, True], ids=["tall", "wide"])
def test_derivatives_through_solve_are_right_at_tied_eigenvalues(transposed):
    tied = np.vstack([1 + 6 * np.eye(4), np.ones(4)])  # All three eigenvalues are equal.
    left, right = np.arange(5.0) ** 2, np.arange(4.0) ** 2
    if transposed:
        left, right = right, left

    def spread(table):
        table = table.T if transposed else table
        model = lj.solve(start(table), table).model
        columns = ((right @ model.column_coordinates()) ** 2).sum()
        return left @ model.row_distances() @ left + columns + model.eigenvalues.sum()

    check = slope_checker(spread)
    for table in (TABLE, tied, DISCONNECTED):
        check(table)


def sparse_tables():
    rng = np.random.default_rng(0)
    blocks = scipy.linalg.block_diag(*(rng.poisson(1, (20, 12)) for _ in range(4)))
    return {
        "small": (TABLE, 3),
        "wide": (TABLE.T, 2),
        "empty cells": (rng.poisson(0.02, (200, 150)), 4),
        "nearly independent": (rng.poisson(1e6, (30, 20)), 3),
        "low rank": (rng.random((40, 3)) @ rng.random((3, 30)), 6),
        "disconnected": (blocks, 5),
        "diagonal": (np.eye(8), 7),
    }


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", sparse_tables())
def test_a_sparse_table_gives_the_dense_answers(name):
    table, count = sparse_tables()[name]

    def measures(table):
        solution = lj.solve(start(table, count), table)
        model = jax.device_get(solution.model)
        return [
            model.row_scores @ model.column_coordinates().T,  # Tied axes leave this the same.
            model.row_coordinates(table) @ model.row_scores.T,
            model.column_squared_cosines(table.T).sum(1),
            *(model.eigenvalues, model.rows.inertias, model.columns.inertias),
            *(solution.loss, model.loss(table), start(table, count).loss(table)),
        ]

    for sparse, dense in zip(measures(scipy.sparse.coo_array(table)), measures(table), strict=True):
        assert_allclose(sparse, dense, rtol=1e-8, atol=1e-9)


def test_a_large_dense_table_iterates_to_the_same_axes(monkeypatch):
    table = np.random.default_rng(0).poisson(1.0, (60, 40)).astype(np.float32)
    monkeypatch.setattr(tables, "_LARGEST_FACTORISED", 10)
    eigenvalues, rows, _ = analysis(table, 3)
    assert_allclose(fit(table).eigenvalues, eigenvalues, rtol=1e-5)
    assert_same_axes(fit(table).row_scores, rows, 1e-4)
    with pytest.warns(lj.ConvergenceWarning, match="ran out of steps"):
        fit(table, max_steps=2)


def test_memory_follows_the_entries_of_a_sparse_table():
    """Two groups of rows that mostly keep to their own columns. Dense, it would take 13 GB."""
    rng, size = np.random.default_rng(0), 40_000
    row = np.arange(size).repeat(20)
    own = (row % 2) ^ (rng.random(len(row)) < 0.05)
    table = scipy.sparse.coo_array(
        (np.ones(len(row)), (row, 2 * rng.integers(0, size // 2, len(row)) + own))
    )
    tracemalloc.start()
    model = fit(table, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e8
    assert abs(np.corrcoef(model.row_scores[:, 0], np.arange(size) % 2)[0, 1]) > 0.98


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("form", ["tall", "wide", "sparse"])
def test_the_derivative_in_each_weight_holds_at_a_weight_of_zero(form):
    table = np.random.default_rng(0).poisson(2.0, (5, 8) if form == "wide" else (14, 10)) * 1.0
    weight, probe = np.arange(len(table)) / 4, np.arange(table.shape[1]) ** 2

    def spread(weight, table):
        model = lj.solve(start(table, 2), table, sample_weight=weight).model
        return ((probe @ model.column_coordinates()) ** 2).sum() + model.eigenvalues.sum()

    given = BCOO.fromdense(table) if form == "sparse" else table
    value, slopes = jax.jit(jax.value_and_grad(spread))(weight, given)
    steps = [
        [float(spread(weight + h * one, table)) for h in (0, 1e-5, 2e-5)]
        for one in np.eye(len(table))
    ]
    assert_allclose(value, steps[0][0], rtol=1e-10)
    assert_allclose(slopes, np.dot(steps, [-3, 4, -1]) / 2e-5, rtol=1e-5)
