"""Synthetic data, and the reference data sets that published results are checked on."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import linjax as lj

REFERENCE = Path(os.environ.get("LINJAX_DATA", Path(__file__).parents[2] / "shared" / "data"))


def reference_path(name):
    """A reference file. Without it the test is skipped, or fails if the data is required."""
    path = REFERENCE / name
    if not path.exists():
        absent = pytest.fail if os.environ.get("LINJAX_REQUIRE_DATA") else pytest.skip
        absent(f"The reference data set {name} is absent; set LINJAX_DATA to its folder.")
    return path


def reference(name):
    """A reference table."""
    return pd.read_csv(reference_path(f"{name}.csv"))


def blobs(rows, features, classes, *, seed=0, shift=2.0):
    """`rows` of each class: unit normal noise, with class k shifted along axis k."""
    y = np.repeat(np.arange(classes), rows)
    noise = np.random.default_rng(seed).standard_normal((len(y), features))
    return noise + shift * np.eye(classes, features)[y], y


def mixing(features, condition, *, seed=0):
    """A random square matrix with the given condition number."""
    rng = np.random.default_rng(seed)
    left, right = np.linalg.qr(rng.standard_normal((2, features, features)))[0]
    return left * np.logspace(0, -np.log10(condition), features) @ right


def vowel_errors(model):
    """The training and test errors, as counts, of a model fitted to the vowel data."""
    tables = reference("vowel_train"), reference("vowel_test")
    train, test = ((table.drop(columns="y"), table["y"].to_numpy() - 1) for table in tables)
    fitted = lj.solve(model, *train).model
    return tuple(int((fitted.predict(X) != y).sum()) for X, y in (train, test))
