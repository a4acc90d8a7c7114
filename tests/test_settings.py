"""Fits under JAX's strict settings, beside other threads, and lowered for other platforms."""

import re
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
import threadpoolctl
from data import blobs
from jax import export
from models import CASES

import linjax as lj

X, Y = blobs(10_000, 4, 3, shift=1.0)
X = np.float32(X)


def fitted(case, X):
    model = lj.solve(case.model, X, case.data[1], max_steps=50, **case.keywords).model
    return model(X) if callable(model) else model.transform(X)


@pytest.mark.filterwarnings("ignore::linjax.ConvergenceWarning")
@pytest.mark.parametrize("name", [name for name in CASES if name != "correspondence"])
def test_strict_settings_change_nothing(name):
    case = CASES[name]
    expected = fitted(case, case.data[0])
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.debug_nans():
        np.testing.assert_array_equal(fitted(case, case.data[0]), expected)
        traced = jax.eval_shape(lambda X: fitted(case, X), case.data[0])
    assert (traced.shape, traced.dtype) == (expected.shape, expected.dtype)


@pytest.mark.parametrize("kind", [lj.FisherDiscriminant, lj.LogisticRegression])
def test_a_derivative_under_strict_settings_meets_no_nan(kind):
    def loss(l2):
        return lj.solve(kind(4, 3), X[::300], Y[::300], l2=l2).model.loss(X[1::300], Y[1::300])

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.debug_nans():
        slope = jax.grad(loss)(0.5)
    np.testing.assert_allclose(slope, (loss(0.51) - loss(0.49)) / 0.02, rtol=5e-3)


def test_worker_threads_keep_the_callers_precision(x64):
    model = lj.solve(lj.GaussianNaiveBayes(4, 3), X, Y).model
    np.testing.assert_allclose(model.means[1], np.float64(X[Y == 1]).mean(0), rtol=1e-11)


OUTLIVING = """
import threading, time
import numpy as np
import linjax as lj

def fit():
    threading.main_thread().join()
    X = np.random.default_rng(0).standard_normal((50_000, 4))
    print(lj.solve(lj.FisherDiscriminant(4, 2), X, X[:, 0] > 0).converged)

threading.Thread(target=fit).start()
"""


def test_a_fit_in_a_thread_that_outlives_the_main_one():
    done = subprocess.run([sys.executable, "-c", OUTLIVING], capture_output=True, text=True)
    assert done.stdout.strip() == "True", done.stderr


def test_blas_is_left_as_it_was_and_another_thread_can_limit_it():
    def threads():
        return {
            p["num_threads"] for p in threadpoolctl.threadpool_info() if p["user_api"] == "blas"
        }

    def limit():
        with threadpoolctl.threadpool_limits(2):
            seen.append(threads())

    before, seen = threads(), []
    lj.solve(lj.FisherDiscriminant(4, 3), X, Y)
    other = threading.Thread(target=limit)
    other.start()
    other.join()
    assert (seen, threads()) == ([{2}], before)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (lj.LeastSquaresClassifier(40, 3), (9, 40)),
        (lj.FisherDiscriminant(40, 3), (9, 40)),
        (lj.LinearDiscriminantAnalysis(300, 3), (9, 300)),
        (lj.LogisticRegression(40, 3), (9, 40)),
        (lj.QuadraticDiscriminantAnalysis(4, 2000), (2_000_000, 4)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_fit_exports_for_every_platform_with_full_precision_products(model, shape):
    def fit(X, y):
        return jax.tree.leaves(lj.solve(model, X, y, l2=0.1).model)

    data = jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct(shape[:1], np.int32)
    program = export.export(jax.jit(fit), platforms=["cpu", "cuda", "tpu"])(*data).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", program)
    assert products
    assert all("HIGHEST" in product for product in products)


def test_more_than_a_thousand_classes_have_their_own_scatters():
    y = np.arange(len(X)) % 1500
    within = jax.jit(lambda X: lj.Moments.of(X, y, 1500, scatter="per_class").within)(X)
    np.testing.assert_allclose(within[-1], 20 * np.cov(X[y == 1499].T, ddof=0), atol=1e-4)
