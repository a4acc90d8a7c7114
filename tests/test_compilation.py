"""Costs that users must not pay: compiling, a heavy import, and work that can't fit."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from models import CASES, ROWS

import linjax as lj
import linjax.sklearn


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


def use(case, rows):
    """Build, fit and apply a model on `rows` rows drawn afresh."""
    index = np.random.default_rng(rows).integers(ROWS, size=rows)
    X, y = (a if a is None else a[index] for a in case.data)
    solution = lj.solve(case.build(rows), X, y, max_steps=50, **case.keywords)
    model = solution.model
    model.loss(X, y, **case.keywords), solution.converged, repr(solution)
    for name in ("predict", "predict_proba", "transform", "row_coordinates"):
        getattr(model, name, np.asarray)(X)
    for name in ("weight", "bias", "priors", "covariance"):
        getattr(model, name, None)
    if y is not None:
        lj.cross_validate(
            case.build(rows), X, y, grid={k: [v, v / 2] for k, v in case.keywords.items()}
        )


def test_a_compilation_is_noticed(compilations):
    assert len(compilations(lambda: jax.jit(lambda x: x + 1)(np.ones(3)))) == 1


COMPILED = [name for name in ("perceptron", "own_loss") if name in CASES]


@pytest.mark.parametrize("name", [name for name in CASES if name not in COMPILED])
def test_host_data_compiles_nothing(name, compilations):
    for rows in (83, 9001):
        assert compilations(lambda rows=rows: use(CASES[name], rows)) == []


@pytest.mark.filterwarnings("ignore::linjax.ConvergenceWarning")
@pytest.mark.parametrize("name", COMPILED)
def test_a_loop_or_a_users_function_compiles_once(name, compilations):
    use(CASES[name], ROWS)
    assert compilations(lambda: use(CASES[name], ROWS + 1)) == []


def test_summaries_and_estimators_compile_nothing(compilations):
    X, y = CASES["softmax"].data

    def work():
        model = lj.solve(lj.LogisticRegression(4, 3), X, y).model
        str(lj.summary(model, X, y)), lj.leave_one_out(model, X, y), lj.posterior(model, X, y)
        for kind in (linjax.sklearn.LogisticRegression, linjax.sklearn.FisherDiscriminant):
            estimator = kind().fit(X, y)
            estimator.predict_proba(X), estimator.score(X, y), estimator.coef_, estimator.model_

    assert compilations(work) == []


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
    lambda: lj.LinearDiscriminantAnalysis(50_000, 2).covariance,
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
    ("50,000 x 50,000", "predicts and samples"),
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
