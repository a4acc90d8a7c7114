"""Saving and loading."""

import json
import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data import blobs
from numpy.testing import assert_allclose, assert_array_equal

import linjax as lj
from linjax._core.model import AbstractModel
from linjax._models.bases import AbstractBasis

X, y = blobs(20, 4, 3)
KEY = jax.random.key(0)
SAVED = sorted((Path(__file__).parent / "saved").glob("v*/*.npz"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


@pytest.fixture
def model(path):
    """A fitted model, saved at `path`."""
    model = lj.solve(lj.FisherDiscriminant(4, 3), X, y).model
    lj.save(path, model)
    return model


def assert_same(loaded, model):
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    for a, b in zip(*map(jax.tree.leaves, (loaded, model)), strict=True):
        assert_array_equal(a, b, strict=True)


def rewrite(path, edit):
    """Change a file's header or arrays, leaving a sound archive."""
    with np.load(path) as file:
        arrays = dict(file)
    header = json.loads(arrays.pop("__header__").item())
    edit(header, arrays)
    np.savez(path, __header__=json.dumps(header).encode(), **arrays)


@pytest.mark.parametrize("saved", SAVED, ids=lambda p: f"{p.parent.name}-{p.stem}")
def test_a_file_of_an_earlier_release_predicts_as_it_did(saved, path):
    record, model = json.loads(saved.with_suffix(".json").read_text()), lj.load(saved)
    result = getattr(model, record["method"])(np.array(record["X"]))
    assert_allclose(result, record["result"], rtol=1e-5, atol=1e-5)
    columns = tuple(f"x{j}" for j in range(len(record["X"][0])))
    assert model.feature_names == (None if saved.parent.name == "v1" else columns)
    lj.save(path, model)
    assert_same(lj.load(path), model)


def test_every_model_and_basis_has_a_saved_file():
    public = {
        name
        for name, value in vars(lj).items()
        if isinstance(value, type) and issubclass(value, AbstractModel | AbstractBasis)
    }
    newest = [saved for saved in SAVED if saved.parent.name == "v2"]
    assert public == {
        name for saved in newest for name in saved.stem.split("-") if not name.islower()
    }


def test_numpy_alone_reads_the_named_arrays(model, path):
    with np.load(path, allow_pickle=False) as file:
        assert json.loads(file["__header__"].item())["version"] == 2
        assert_array_equal(file["model.components"], model.components)


def test_a_loaded_model_is_a_module_like_any_other(model, path):
    loaded = lj.load(str(path))
    assert eqx.tree_equal(loaded, model)
    assert_same(lj.solve(loaded, X, y).model, model)


def test_a_batch_of_nested_wrappers_comes_back_whole(path):
    def make(key):
        members = lj.OneVsOne(lj.LogisticRegression(14, 2, key=key), 3)
        return lj.BasisExpansion(lj.Polynomial(4, 2), members)

    models = jax.jit(jax.vmap(make))(jax.random.split(KEY))
    lj.save(path, models)
    assert_same(lj.load(path), models)


def test_float64_opens_whole_with_x64_off(path):
    with jax.enable_x64(True):
        model = lj.solve(lj.FisherDiscriminant(4, 3), X, y).model
        expected = np.asarray(model.predict_proba(X))
        lj.save(path, model)
    loaded = lj.load(path)
    assert_same(loaded, model)
    assert_allclose(loaded.predict_proba(X), expected, atol=1e-5)
    with jax.enable_x64(True):
        assert_array_equal(loaded.predict_proba(X), expected)


def test_a_float64_fit_of_timestamps_keeps_its_labels_with_x64_off(path):
    seconds = 1.7e9 + 100 * X
    with jax.enable_x64(True):
        model = lj.solve(lj.LeastSquaresClassifier(4, 3), seconds, y).model
        expected = np.asarray(model.predict(seconds))
        lj.save(path, model)
    assert (expected == y).mean() > 0.6
    assert_array_equal(lj.load(path).predict(seconds), expected)


def test_a_wide_discriminant_keeps_its_subspace(path):
    x = np.random.default_rng(0).standard_normal((60, 300))
    model = lj.solve(lj.LinearDiscriminantAnalysis(300, 3), x, y, l2=0.1).model
    lj.save(path, model)
    assert_same(lj.load(path), model)


def test_a_pickle_names_the_public_class(model):
    assert b"linjax._" not in pickle.dumps(model)


class Encoder(eqx.Module):
    layers: list
    gain: float
    key: jax.Array

    def __init__(self, seed, width=4):
        self.key, self.gain = jax.random.key(seed), 1.5 + seed
        linear = eqx.nn.Linear(4, width, dtype=jnp.bfloat16, key=self.key)
        self.layers = [linear, jax.nn.relu, lj.LogisticRegression(width, 3, key=self.key)]


def test_a_users_module_takes_its_code_from_like_and_its_numbers_from_the_file(path):
    lj.save(path, Encoder(0))
    assert eqx.tree_equal(lj.load(path, like=Encoder(1)), Encoder(0))
    with pytest.raises(ValueError, match=r"Encoder.*like="):
        lj.load(path)
    with pytest.raises(ValueError, match=r"layers\[0\].weight it has shape \(4, 4\)"):
        lj.load(path, like=Encoder(1, width=5))
    with pytest.raises(ValueError, match="like has a Linear"):
        lj.load(path, like=Encoder(1).layers[0])


@pytest.mark.parametrize("basis", [jnp.tanh, eqx.nn.Lambda(jnp.tanh)], ids=["function", "module"])
def test_a_users_basis_needs_like(basis, path):
    model = lj.BasisExpansion(basis, lj.LogisticRegression(4, 3, key=KEY))
    lj.save(path, model)
    like = lj.BasisExpansion(basis, lj.LogisticRegression(4, 3))
    assert eqx.tree_equal(lj.load(path, like=like), model)
    with pytest.raises(ValueError, match=r"model\.basis.*like="):
        lj.load(path)


def test_a_users_loss_needs_like(path):
    def make(key=None):
        return lj.LinearClassifier(4, 3, row_loss=optax.softmax_cross_entropy, key=key)

    lj.save(path, make(KEY))
    assert_same(lj.load(path, like=make()), make(KEY))
    with pytest.raises(ValueError, match=r"model\.row_loss.*like="):
        lj.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(model, path, monkeypatch):
    def full_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        lj.save(path, lj.LogisticRegression(4, 3))
    assert list(path.parent.iterdir()) == [path]
    assert_same(lj.load(path), model)


def test_save_uses_the_exact_name_and_keeps_permissions(model, tmp_path):
    target = tmp_path / "weights"
    target.touch(0o600)
    mode = target.stat().st_mode
    lj.save(target, model)
    assert target.stat().st_mode == mode
    assert_same(lj.load(target), model)


def test_save_points_from_a_solution_to_its_model(path):
    with pytest.raises(TypeError, match="`model`"):
        lj.save(path, lj.solve(lj.FisherDiscriminant(4, 3), X, y))


def test_a_file_cut_short_is_damaged(model, path):
    whole = path.read_bytes()
    for length in range(0, len(whole), 37):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="damaged"):
            lj.load(path)


def test_a_changed_byte_is_refused_or_harmless(path):
    model = lj.LogisticRegression(4, 3, key=KEY)
    lj.save(path, model)
    whole, messages = path.read_bytes(), []
    for place in range(4, len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x49]) + whole[place + 1 :])
        try:
            loaded = lj.load(path)
        except ValueError as error:
            messages.append(str(error).removeprefix(str(path)))
        else:
            assert_same(loaded, model)
    assert all("damaged" in message for message in messages)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda header, arrays: header.update(version=3), "newer linjax.*version 3"),
        (lambda header, arrays: header.update(format="other"), "foreign"),
        (lambda header, arrays: header["model"].update({"class": "Path"}), "holds a Path"),
        (lambda header, arrays: header["model"]["fields"].update(extra=1), "is damaged"),
        (lambda header, arrays: arrays.pop("model.center"), "is damaged"),
        (lambda header, arrays: arrays.update({"model.center": np.zeros(5, "f4")}), "is damaged"),
        (lambda header, arrays: arrays.update({"model.center": np.array([{}])}), "allow_pickle"),
    ],
    ids=["newer", "other format", "unlisted class", "field", "no array", "shape", "pickle"],
)
def test_an_altered_file_is_refused_by_name(edit, cause, model, path):
    rewrite(path, edit)
    with pytest.raises(ValueError, match=cause):
        lj.load(path)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: np.savez(path, weight=X),
        lambda path: path.write_text("a,b\n1,2\n"),
        lambda path: path.write_bytes(pickle.dumps(X)),
    ],
    ids=["npz", "text", "pickle"],
)
def test_another_programs_file_is_foreign(write, path):
    write(path)
    with pytest.raises(ValueError, match="is not a linjax model"):
        lj.load(path)


def test_an_absent_file_is_not_called_damaged(path):
    with pytest.raises(FileNotFoundError):
        lj.load(path)
