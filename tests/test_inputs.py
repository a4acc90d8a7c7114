"""Every ordinary form of the data gives the same fit, and bad data an error with the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from data import blobs

import linjax as lj

# Small whole numbers, which every dtype holds exactly. The last column is 0 or 1.
X, Y = blobs(30, 4, 3)
X = np.column_stack([np.round(8 * X[:, :3] + 40), X[:, 3] > 0]).astype(np.float32)
FRAME = pd.DataFrame(X, columns=["age", "dose", "score", "smoker"])
MODEL = lj.LeastSquaresClassifier(4, 3)
MODELS = [MODEL, lj.FisherDiscriminant(4, 3), lj.LogisticRegression(4, 3), lj.Perceptron(4, 3)]


def least_squares(x, y, scored=X):
    design, new = (np.column_stack([a, np.ones(len(a))]) for a in (x, scored))
    return new @ np.linalg.lstsq(design, np.eye(3)[y])[0]


def with_value(array, index, value, dtype=np.float64):
    array = array.astype(dtype)
    array[index] = value
    return array


FEATURES = {
    "list": X.tolist(),
    "list of arrays": list(X),
    "frame": FRAME,
    "mixed frame": FRAME.astype({"age": int, "dose": np.uint8, "smoker": bool}),
    "nullable frame": FRAME.astype({"age": "Int64", "dose": "Float32", "smoker": "boolean"}),
    "categories of numbers": FRAME.astype({"smoker": "category"}),
    "objects": X.astype(object),
    "uint8": X.astype(np.uint8),
    "int64": X.astype(np.int64),
    "float16": X.astype(np.float16),
    "bfloat16": X.astype(jnp.bfloat16),
    "big-endian": X.astype(">f4"),
    "Fortran order": np.asfortranarray(X),
    "strided": np.repeat(X, 2, 1)[:, ::2],
    "JAX": jnp.asarray(X),
}
LABELS = {
    "column": Y[:, None],
    "list": Y.tolist(),
    "whole floats": Y.astype(float),
    "uint8": Y.astype(np.uint8),
    "series": pd.Series(Y, index=np.arange(90)[::-1]),
    "nullable series": pd.Series(Y, dtype="Int64"),
    "categorical series": pd.Series(Y, dtype="category"),
    "frame": pd.DataFrame({"label": Y}),
    "one-hot booleans": pd.get_dummies(Y),
}


@pytest.mark.parametrize("form", FEATURES)
def test_any_form_of_the_features_gives_the_same_scores(form):
    model = lj.solve(MODEL, FEATURES[form], Y).model
    np.testing.assert_allclose(model(FEATURES[form]), least_squares(X, Y), atol=5e-6)


@pytest.mark.parametrize("form", LABELS)
def test_any_form_of_the_labels_gives_the_same_scores(form):
    model = lj.solve(MODEL, X, LABELS[form]).model
    np.testing.assert_allclose(model(X), least_squares(X, Y), atol=5e-6)


@pytest.mark.parametrize("form", ["list", "nullable frame", "bfloat16", "big-endian"])
def test_host_data_is_read_under_jit_too(form):
    model = lj.solve(MODEL, X, Y).model
    expected = ((least_squares(X, Y) - np.eye(3)[Y]) ** 2).sum(1).mean()
    loss = jax.jit(lambda model: model.loss(FEATURES[form], LABELS["column"]))(model)
    np.testing.assert_allclose(loss, expected, rtol=5e-6)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
@pytest.mark.parametrize(
    ("x", "y", "weight", "message"),
    [
        (X, Y + 1, None, r"y\[60\].*labels 1, 2, 3, .* from 0 to 2.*np\.unique"),
        (X, np.where(Y > 0, 1, -1), None, r"labels -1, 1, .*np\.unique"),
        (X, Y / 2, None, r"labels 0, 0\.5, 1, .*whole numbers"),
        (X, with_value(Y, 4, 2**32, np.int64), None, r"y\[4\] \(row 4\) is 4\.29"),
        (X, with_value(Y, 4, np.nan), None, r"y\[4\] \(row 4\) is NaN.*sample_weight 0"),
        (with_value(X, (7, 2), np.inf), Y, None, r"\(row 7, column 2\) is infinite"),
        (with_value(X, (7, 2), 1e300), Y, None, r"is 1e\+300.*finite in float32"),
        (X, Y, with_value(np.ones(90), 3, -1), r"sample_weight\[3\] \(row 3\) is -1"),
        (X[:0], Y[:0], None, "X has no rows"),
        ([], [], None, "X has no rows"),
        (X[30:60], Y[30:60], None, r"Only one class has rows \(class 1\)"),
        (X, Y, Y == 2, r"Only one class has rows \(class 2\)"),
        (X, Y, np.zeros(90), "All sample weights are zero"),
    ],
)
def test_bad_values_are_named_with_the_fix(model, x, y, weight, message):
    with pytest.raises(ValueError, match=message):
        lj.solve(model, x, y, sample_weight=np.ones(len(y)) if weight is None else weight)


NAMES = np.array(["cat", "dog", "eel"])[Y]


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (X, NAMES, ValueError, r"labels 'cat', 'dog', 'eel', .*np\.unique"),
        (X, pd.Series(NAMES, dtype="category"), ValueError, "labels 'cat', 'dog', 'eel'"),
        (X, pd.Series([None, *NAMES[1:]], dtype="string"), ValueError, "labels 'cat', 'dog'"),
        (X, Y.astype(str).astype(object), ValueError, "labels '0', '1', '2'"),
        (FRAME.assign(dose=NAMES), Y, TypeError, "X's column 'dose' must hold .*text"),
        (FRAME.assign(age=pd.Timestamp(2020, 1, 1)), Y, TypeError, "column 'age'.*datetime"),
        (with_value(X, (50, 1), "1.5", object), Y, TypeError, "holds text"),
        (X.astype(complex), Y, TypeError, "real numbers"),
        (scipy.sparse.csr_array(X.astype(complex)), Y, TypeError, "real numbers"),
        ([[1, 2, 3, 4], [1, 2]], [0, 1], ValueError, "rows of one length"),
        (X[:, 0], Y, ValueError, r"X\[:, None\]"),
        (X.T, Y, ValueError, r"shape \(4, 90\), but must be \(rows, 4\)"),
        (X, Y[1:], ValueError, r"y has shape \(89,\), but must be \(90,\)"),
        (X, np.eye(3)[Y], ValueError, r"y\.argmax\(1\)"),
        (X, None, TypeError, "needs y"),
    ],
)
def test_data_of_the_wrong_kind_or_shape_is_refused(x, y, error, message):
    with pytest.raises(error, match=message):
        lj.solve(lj.FisherDiscriminant(4, 3), x, y)


HOLED = with_value(X, (5, 3), np.nan)


@pytest.mark.parametrize(
    "x",
    [
        pd.DataFrame(HOLED).astype({0: "Int64", 3: "boolean"}),
        pd.DataFrame(HOLED).astype("Int64"),
        with_value(X, (5, 3), None, object),
        np.ma.MaskedArray(X, np.isnan(HOLED)),
    ],
    ids=["boolean", "Int64", "None", "masked"],
)
def test_a_missing_value_is_named_unless_its_row_has_weight_zero(x):
    with pytest.raises(ValueError, match=r"\(row 5, column 3\) is NaN"):
        lj.solve(MODEL, x, Y)
    kept = np.arange(90) != 5
    model = lj.solve(MODEL, x, Y, sample_weight=kept).model
    np.testing.assert_allclose(model(X), least_squares(X[kept], Y[kept]), atol=5e-6)


@pytest.mark.parametrize(
    "x",
    [
        X + np.array([0, 1e12, 0, 0]),
        X.astype(np.int64) + np.array([0, 10**18, 0, 0]),
        X.astype(np.int32) + np.int32([0, 2 * 10**9, 0, 0]),
        X * np.array([1, 1e-42, 1, 1]),
        FRAME.assign(dose=X[:, 1].astype(int) + 10**12, smoker=X[:, 3] > 0),
    ],
    ids=["float64", "int64", "int32", "tiny", "frame"],
)
def test_a_column_that_float32_cannot_resolve_is_named(x):
    with pytest.raises(ValueError, match=r"column 1 varies by .*float32 can't resolve.*float64"):
        lj.solve(MODEL, x, Y)


def test_such_a_column_is_found_when_one_row_in_many_differs():
    x, y = np.tile(X, (100, 1)).astype(np.float64), np.tile(Y, 100)
    x[:, 1] = with_value(np.full(9000, 1e12), 4321, 1e12 + 1)
    with pytest.raises(ValueError, match="column 1 varies by 1 "):
        lj.solve(MODEL, x, y)


@pytest.mark.parametrize("form", [np.float64, np.float32, jnp.asarray])
def test_a_rare_step_on_a_large_offset_is_refused_in_any_form(form):
    rare = np.arange(10_000) < 10
    with pytest.raises(ValueError, match="column 0 varies by 10 "):
        lj.solve(lj.FisherDiscriminant(1, 2), form(1e6 + 10.0 * rare[:, None]), rare)


def test_a_column_that_is_constant_in_each_batch_is_resolved_across_them():
    batches = [(with_value(X, np.s_[:, 1], year), Y) for year in (2013, 2014)]
    assert lj.solve(MODEL, batches).converged


def test_a_response_that_float32_cannot_resolve_is_named():
    with pytest.raises(ValueError, match=r"^y varies by .* around 1\.7e\+09"):
        lj.solve(lj.GLM(4, family="gaussian"), X, 1.7e9 + 3 * X[:, 0].astype(float))


def test_a_deleted_row_does_not_hide_such_a_column():
    x = with_value(X + np.array([0, 1e12, 0, 0]), 0, 0)
    with pytest.raises(ValueError, match="column 1 varies"):
        lj.solve(MODEL, x, Y, sample_weight=np.arange(90) > 0)


def test_a_large_constant_column_is_no_fault():
    x = with_value(X, np.s_[:, 1], 1e12 * (1 + 2.0**-52 * (Y == 1)))
    expected = least_squares(np.delete(X, 1, 1), Y, np.delete(X, 1, 1))
    np.testing.assert_allclose(lj.solve(MODEL, x, Y).model(x), expected, atol=5e-6)


@pytest.mark.usefixtures("x64")
def test_float64_resolves_what_float32_cannot_and_has_its_own_limit():
    x = X + np.array([0, 1e9, 0, 0])
    np.testing.assert_allclose(lj.solve(MODEL, x, Y).model(x), least_squares(X, Y), atol=1e-7)
    with pytest.raises(
        ValueError, match=r"float64 can't resolve\. Subtract its mean and rescale it\.$"
    ):
        lj.solve(MODEL, X.astype(np.int64) + np.array([0, 10**18, 0, 0]), Y)


def test_a_loss_is_not_refused_for_rows_that_happen_to_be_close():
    x = X[:2] + np.array([0, 1e12, 0, 0])
    assert MODEL.loss(x, Y[:2]) == 1


def test_an_unresolvable_int64_column_is_found_without_extended_precision(monkeypatch):
    monkeypatch.setattr(np, "longdouble", np.float64)
    with pytest.raises(ValueError, match="column 4 varies by 2 "):
        lj.solve(lj.FisherDiscriminant(5, 3), np.c_[np.int64(10 * X), 2**62 + Y], Y)


@pytest.mark.parametrize("max_steps", [np.int64(-1), np.array(0), jax.numpy.array(-1), 2.5])
def test_max_steps_is_checked_whatever_its_type(max_steps):
    with pytest.raises((TypeError, ValueError), match="max_steps must be"):
        lj.solve(lj.LogisticRegression(4, 3), X, Y, max_steps=max_steps)


def test_solve_refuses_a_subclass_with_its_own_loss():
    class Doubled(lj.LogisticRegression):
        def loss(self, X, y, **keywords):
            return 2 * super().loss(X, y, **keywords)

    with pytest.raises(TypeError, match="row_loss"):
        lj.solve(Doubled(4, 3), X, Y)


@pytest.mark.parametrize("rows", [1, 50_000])
@pytest.mark.parametrize("call", [lambda f: f, jax.jit], ids=["host", "jit"])
def test_every_score_of_a_row_with_nan_is_nan(rows, call):
    model, x = lj.LogisticRegression(4, 2), np.zeros((rows, 4), np.float32)
    x[-1, 1] = np.nan
    assert np.flatnonzero(np.isnan(call(lambda x: model(x))(x))).tolist() == [
        2 * rows - 2,
        2 * rows - 1,
    ]
