"""One fit of each model, to be repeated on streams, meshes and processes, and the processes."""

import contextlib
import functools
import math
import multiprocessing
import os
import re
import socket
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from data import blobs

import linjax as lj

# Sorted by class, so that most batches and shards lack a class; and several blocks a device.
X, Y = blobs(12_000, 4, 3, shift=1.0)
X = np.float32(X + np.outer(Y, [0, 0, 0, 0.8]))  # Or two discriminant axes would be tied.
WEIGHT = np.random.default_rng(1).integers(0, 3, len(X)).astype(np.float32)
CODES = np.digitize(X, [0.0, 1.0])
LEVELS = (3, 3, 3, 3)
TABLE = np.random.default_rng(2).poisson(3 + 5 * np.eye(3, 4)[Y] ** 2 * (1 + Y[:, None]))

CLOSED_FORM, ITERATIVE = 5e-6, 5e-5


class Case(NamedTuple):
    build: Any
    keywords: dict
    tolerance: float = CLOSED_FORM
    method: str = "predict_proba"
    x: np.ndarray = X
    y: np.ndarray | None = Y

    @property
    def data(self):
        return self.x, self.y, WEIGHT

    def fit(self, *data, model=None):
        """The solution from batches, or from `X, y, weight`."""
        weight = {"sample_weight": data[2]} if len(data) == 3 else {}
        return lj.solve(model or self.build(), *data[:2], **weight, **self.keywords)

    def answer(self, model, x=None):
        return getattr(model, self.method)(self.x[::200] if x is None else x)


def _smoothed(scores, y, share):
    return -((jax.nn.one_hot(y, 3) + share) * jax.nn.log_softmax(scores)).sum(1)


def _polynomial():
    return lj.BasisExpansion(lj.Polynomial(4, 2), lj.LeastSquaresClassifier(14, 3))


CASES = {
    "least squares": Case(lambda: lj.LeastSquaresClassifier(4, 3), {"l2": 0.1}, method="__call__"),
    "Fisher": Case(lambda: lj.FisherDiscriminant(4, 3), {}),
    "logistic": Case(lambda: lj.LogisticRegression(4, 3), {"l2": 0.01}, ITERATIVE),
    "LDA": Case(lambda: lj.LinearDiscriminantAnalysis(4, 3), {"shrinkage": "auto"}),
    "QDA": Case(lambda: lj.QuadraticDiscriminantAnalysis(4, 3), {}),
    "Gaussian naive Bayes": Case(lambda: lj.GaussianNaiveBayes(4, 3), {}),
    "Bernoulli naive Bayes": Case(lambda: lj.BernoulliNaiveBayes(4, 3), {}, x=X > 0.5),
    "GLM": Case(lambda: lj.GLM(4, family="poisson"), {"l1": 0.01}, ITERATIVE, "predict"),
    "own loss": Case(
        lambda: lj.LinearClassifier(4, 3, row_loss=_smoothed),
        {"l2": 0.01, "share": 0.1},
        ITERATIVE,
        "__call__",
    ),
    "ordinal": Case(lambda: lj.OrdinalRegression(4, 3), {"l2": 0.01}, ITERATIVE),
    "multilabel": Case(
        lambda: lj.Multilabel(lj.LogisticRegression(4, 2), 2),
        {"l2": 0.01},
        ITERATIVE,
        y=np.stack([Y > 0, Y < 2], 1),
    ),
    "one-vs-rest": Case(lambda: lj.OneVsRest(lj.GaussianNaiveBayes(4, 2), 3), {}),
    "one-vs-one": Case(lambda: lj.OneVsOne(lj.GaussianNaiveBayes(4, 2), 3), {}),
    "basis": Case(_polynomial, {}, method="__call__"),
    "nonlinear": Case(
        lambda: lj.NonlinearDiscriminant(lj.GaussianNaiveBayes(4, 3)), {}, method="transform"
    ),
    "quantification II": Case(lambda: lj.QuantificationII(LEVELS, 3), {}, x=CODES),
    "quantification III": Case(
        lambda: lj.QuantificationIII(LEVELS, num_components=1),
        {},
        CLOSED_FORM,
        "transform",
        CODES,
        None,
    ),
    "correspondence": Case(
        lambda: lj.CorrespondenceAnalysis(*TABLE.shape, num_components=2),
        {},
        method="row_coordinates",
        x=TABLE,
        y=None,
    ),
}


@functools.cache
def in_memory(name):
    """The answer and the loss of the fit to NumPy arrays."""
    case = CASES[name]
    solution = case.fit(*case.data)
    return np.asarray(case.answer(solution.model)), float(solution.loss)


def assert_as_in_memory(name, answer, loss):
    expected, tolerance = in_memory(name), CASES[name].tolerance
    np.testing.assert_allclose(answer, expected[0], rtol=0, atol=tolerance)
    np.testing.assert_allclose(loss, expected[1], rtol=tolerance)


def largest_exchange(compiled):
    """The most entries in any array that a compiled program sends between devices."""
    collective = r"= (.*?) (?:all-\w+|all-to-all|collective-\w+|reduce-scatter)(?:-start)?\("
    results = " ".join(re.findall(collective, compiled.as_text()))
    shapes = re.findall(r"\[([\d,]+)\]", results)
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


def _start(devices, address, count, number, cache):
    # These programs run once, so optimising them would only take time.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0" + (
        " --xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""
    )
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    warnings.simplefilter("error")
    if count == 1:
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    if count > 1:
        jax.distributed.initialize(
            address,
            count,
            number,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )


@contextlib.contextmanager
def processes(count, *, devices):
    """Start joined JAX processes, and give a function that makes one call in all of them."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    spawn, before = multiprocessing.get_context("spawn"), set(multiprocessing.active_children())
    cache = jax.config.jax_compilation_cache_dir
    pools = [
        ProcessPoolExecutor(1, spawn, _start, (devices, address, count, number, cache))
        for number in range(count)
    ]

    def call(function, *args):
        futures = [pool.submit(function, *args) for pool in pools]
        return [future.result(timeout=300) for future in futures]

    try:
        yield call
    finally:
        for child in set(multiprocessing.active_children()) - before:
            child.kill()
        for pool in pools:
            pool.shutdown()
