"""Costs that users must not pay: compiling again, a heavy import, and work that can't fit."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from models import CASES, ROWS

import linjax as lj


def python(script):
    """The lines that a script prints in a new interpreter."""
    command, root = [sys.executable, "-c", script], Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture
def compilations(caplog):
    """A function that makes a call, and lists what JAX compiled for it."""

    def during(call):
        caplog.clear()
        with jax.log_compiles():
            call()
        return [line[:100] for line in caplog.messages if line.startswith("Compiling")]

    return during


def use(case, rows, strength=1.0):
    """Fit and apply a model on `rows` rows drawn afresh, with its penalties times `strength`."""
    index = np.random.default_rng(rows).integers(ROWS, size=rows)
    X, y = (a if a is None else a[index] for a in case.data)
    keywords = {name: value * strength for name, value in case.keywords.items()}
    model = lj.solve(case.model, X, y, sample_weight=np.ones(rows), max_steps=50, **keywords).model
    return model.predict(X) if hasattr(model, "predict") else model.transform(X)


def test_a_compilation_is_noticed(compilations):
    assert len(compilations(lambda: jax.jit(lambda x: x + 1)(np.ones(3)))) == 1


# A correspondence analysis has parameters for each row, so a new row count is a new model.
@pytest.mark.filterwarnings("ignore::linjax.ConvergenceWarning")
@pytest.mark.parametrize("name", [name for name in CASES if name != "correspondence"])
def test_new_rows_and_penalties_compile_nothing(name, compilations):
    use(CASES[name], ROWS)
    for rows, strength in ((ROWS + 1, 0.5), (70, 2.0), (256, 1.0)):
        assert compilations(lambda r=rows, s=strength: use(CASES[name], r, s)) == []


@pytest.mark.parametrize("name", ["fisher", "softmax"])
def test_a_few_buckets_serve_every_row_count(name, compilations):
    for rows in (ROWS, 2000, 20_000, 150_000, 300_000):
        use(CASES[name], rows)
    for rows in (257, 1111, 2049, 9999, 32_769, 77_777, 200_001, 500_001):
        assert compilations(lambda rows=rows: use(CASES[name], rows)) == [], rows


IMPORT = """
import os
import sys

import chex, equinox, jax, optax
from jax._src import xla_bridge

settings, environment = dict(jax.config.values), dict(os.environ)
import linjax

print("extras:", *{"sklearn", "matplotlib", "pandas"} & set(sys.modules))
print("settings:", *(name for name, value in settings.items() if jax.config.values[name] != value))
print("environment:", *os.environ.items() - environment.items())
print("backends:", *["started"] * xla_bridge.backends_are_initialized())
"""


def test_importing_loads_no_extra_changes_no_setting_and_starts_no_backend():
    assert python(IMPORT) == ["extras:", "settings:", "environment:", "backends:"]


OVERSIZE = """
import resource

import jax
import numpy as np

import linjax as lj

jax.jit(jax.numpy.linalg.cholesky)(np.eye(2)).block_until_ready()
with open("/proc/self/statm") as sizes:
    cap = int(sizes.read().split()[0]) * resource.getpagesize() + 2**31
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))

for work in (
    lambda: lj.LinearDiscriminantAnalysis(50_000, 2),
    lambda: lj.QuadraticDiscriminantAnalysis(5000, 100),
    lambda: lj.Moments.of(np.zeros((4, 50_000), np.float32), [0, 1, 0, 1], 2),
    lambda: lj.hat_matrix(np.zeros((100_000, 4), np.float32)),
    lambda: lj.Polynomial(784, 3),
    lambda: lj.OneVsOne(lj.LogisticRegression(100, 2), 10_000),
):
    try:
        work()
    except ValueError as error:
        print(error)
"""
REFUSALS = [
    ("50,000 x 50,000", "FisherDiscriminant"),
    ("100 x 5,000 x 5,000", "GaussianNaiveBayes"),
    ("50,000 x 50,000", "LogisticRegression"),
    ("100,000 x 100,000", "leverage"),
    ("GB", "RandomFourier"),
    ("49,995,000 members", "one model"),
]


@pytest.mark.skipif(sys.platform != "linux", reason="The cap on memory is Linux's.")
def test_oversize_work_is_refused_within_two_gigabytes_with_its_size_and_an_alternative():
    for message, (size, alternative) in zip(python(OVERSIZE), REFUSALS, strict=True):
        assert size in message
        assert alternative in message


@pytest.mark.parametrize(
    "model",
    [
        lj.LeastSquaresClassifier(50, 3),
        lj.QuadraticDiscriminantAnalysis(30, 3),
        lj.FisherDiscriminant(30, 3),
        lj.LogisticRegression(50, 3),
    ],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="LAPACK is the CPU's")
def test_lapack_gets_no_stack_since_two_at_once_can_hang(model):
    def loss(X):
        return lj.solve(model, X, np.arange(40) % 3, l2=0.1).loss

    X = np.zeros((7, 40, model._schema.width), np.float32)
    text = jax.jit(jax.vmap(jax.grad(loss))).lower(X).as_text()
    assert set(re.findall(r"@lapack_.*? : \(tensor<\d+x\d+x(\w)", text)) == {"f"}


def test_a_second_pass_is_compiled_as_a_branch_under_vmap():
    def fit(X):
        return lj.solve(lj.LeastSquaresClassifier(50, 3), X, np.arange(9) % 3, l2=0.1).model

    text = jax.jit(jax.vmap(fit)).lower(np.zeros((7, 9, 50), np.float32)).compile().as_text()
    assert " conditional(" in text[text.index("ENTRY") :]
