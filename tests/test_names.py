"""A model that was fitted to a frame reads later frames by the names of their columns."""

import pickle

import equinox as eqx
import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from data import blobs
from numpy.testing import assert_allclose, assert_array_equal

import linjax as lj

X, y = blobs(30, 4, 3, shift=1.5)
NAMES = ("a", "b", "c", "d")
FRAME = pd.DataFrame(X, columns=NAMES)
SHUFFLED = FRAME[list("cadb")]
UNFITTED = lj.LogisticRegression(4, 3)


@pytest.fixture(scope="module")
def model():
    return lj.solve(UNFITTED, FRAME, y, l2=0.1).model


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    "unfitted",
    [
        lj.FisherDiscriminant(4, 3),
        lj.QuadraticDiscriminantAnalysis(4, 3),
        lj.GaussianNaiveBayes(4, 3),
        lj.OneVsRest(lj.LeastSquaresClassifier(4, 2), 3),
        lj.OneVsOne(lj.LeastSquaresClassifier(4, 2), 3),
        lj.BasisExpansion(lj.Polynomial(4, 2), lj.LeastSquaresClassifier(14, 3)),
        lj.NonlinearDiscriminant(lj.GaussianNaiveBayes(4, 3)),
        lj.GLM(4, family="poisson"),
    ],
    ids=lambda model: type(model).__name__,
)
def test_reordered_columns_are_aligned(unfitted, make):
    frame, shuffled = (make(table.to_dict("list")) for table in (FRAME, SHUFFLED))
    fitted = lj.solve(unfitted, frame, y).model
    assert fitted.feature_names == NAMES
    assert_allclose(fitted.loss(shuffled, y), fitted.loss(X, y), rtol=1e-6)
    methods = ("__call__", "predict", "predict_proba", "transform")
    for call in (getattr(fitted, name) for name in methods if hasattr(fitted, name)):
        assert_allclose(call(shuffled), call(X), rtol=1e-5, atol=1e-6)


def test_tables_and_codes_are_read_by_name_too():
    counts = (2 * FRAME).abs().round().clip(upper=2)
    shuffled = counts[list("cadb")]
    analysis = lj.solve(lj.CorrespondenceAnalysis(len(X), 4, num_components=2), counts).model
    assert_allclose(analysis.row_coordinates(shuffled), analysis.row_coordinates(), atol=1e-5)
    assert_allclose(analysis.loss(shuffled), analysis.loss(counts))
    items = lj.solve(lj.QuantificationII((3,) * 4, 3), counts, y).model
    assert_array_equal(items.transform(shuffled), items.transform(counts))
    assert items.calibrate(shuffled, y).feature_names == NAMES


def test_the_analyses_of_a_fit_read_by_name(model):
    plain = lj.solve(lj.LogisticRegression(4, 2), FRAME, y == 1).model
    found, expected = (lj.summary(plain, frame, y == 1) for frame in (SHUFFLED, FRAME))
    assert found.names == ("bias", *NAMES)
    assert_allclose(found.stderr, expected.stderr, rtol=1e-6)
    posterior = lj.posterior(model, SHUFFLED, y, l2=0.1)
    assert_allclose(posterior.predict_proba(SHUFFLED), posterior.predict_proba(X), atol=1e-6)


def test_other_columns_are_refused_by_name(model):
    with pytest.raises(ValueError, match=r"lacks \['b'\] and also has \['z'\]"):
        model.predict(FRAME.rename(columns={"b": "z"}))
    with pytest.raises(ValueError, match=r"also has \['label'\]"):
        model.loss(FRAME.assign(label=y), y)


def test_batches_are_aligned_with_the_first(model):
    batches = [(FRAME[::2], y[::2]), (SHUFFLED[1::2], y[1::2])]
    streamed = lj.solve(UNFITTED, batches, l2=0.1).model
    assert streamed.feature_names == NAMES
    assert_allclose(streamed.weight, model.weight, atol=1e-5)
    assert_allclose(model.loss(batches[::-1]), model.loss(X, y), rtol=1e-6)
    with pytest.raises(ValueError, match=r"Batch 1: X lacks \['a'\]"):
        lj.solve(UNFITTED, [(FRAME, y), (FRAME.rename(columns={"a": "z"}), y)], l2=0.1)


def test_moments_of_frames_add_by_name_or_not_at_all():
    first = lj.Moments.of(FRAME, y, num_classes=3)
    assert lj.solve(lj.FisherDiscriminant(4, 3), first + first).model.feature_names == NAMES
    with pytest.raises(ValueError, match=r"\['c', 'a', 'd', 'b'\]"):
        first + lj.Moments.of(SHUFFLED, y, num_classes=3)


def test_each_way_to_fit_keeps_the_names():
    result = lj.cross_validate(UNFITTED, FRAME, y, grid={"l2": [0.1, 1.0]})
    assert result.solution.model.feature_names == NAMES
    assert lj.path(UNFITTED, FRAME, y, l2=[0.1, 1.0]).model.feature_names == NAMES
    with pytest.warns(lj.ConvergenceWarning):
        trained = lj.train(UNFITTED, FRAME, y, optimizer=optax.sgd(0.1), steps=2)
    assert trained.model.feature_names == NAMES


def test_a_refit_takes_the_names_of_its_own_data(model):
    assert_allclose(lj.solve(model, SHUFFLED, y, l2=0.1).model(SHUFFLED), model(X), atol=1e-4)
    renamed = lj.solve(model, FRAME.add_prefix("x"), y, l2=0.1).model
    assert renamed.feature_names == ("xa", "xb", "xc", "xd")
    assert lj.solve(model, X, y, l2=0.1).model.feature_names is None
    assert lj.solve(UNFITTED, pd.DataFrame(X), y, l2=0.1).model.feature_names is None


def test_a_named_model_is_an_ordinary_pytree(model):
    moved = jax.tree.map(lambda a, b: a - b, model, UNFITTED)
    assert moved.feature_names == NAMES
    both = jax.tree.map(lambda *leaves: np.stack(leaves), UNFITTED, model)
    assert_array_equal(jax.jit(jax.vmap(lambda m: m.predict(X)))(both)[1], model.predict(X))

    optimizer = optax.adam(0.1)

    @jax.jit
    def step(model, state):
        updates, state = optimizer.update(jax.grad(lambda m: m.loss(X, y))(model), state)
        return eqx.apply_updates(model, updates)

    assert step(model, optimizer.init(UNFITTED)).feature_names == NAMES
    other = lj.solve(UNFITTED, SHUFFLED, y, l2=0.1).model
    assert step(other, optimizer.init(UNFITTED)).feature_names == tuple("cadb")


def test_names_survive_saving_and_pickling(model, tmp_path):
    lj.save(tmp_path / "model.npz", model)
    for copy in (lj.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(copy.predict(SHUFFLED), model.predict(X))


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_column_of_dates_is_refused_by_name(make):
    frame = make({"a": X[:, 0], "when": np.arange(len(X)).astype("datetime64[ms]")})
    with pytest.raises(TypeError, match="column 'when'"):
        lj.solve(lj.FisherDiscriminant(2, 3), frame, y)
