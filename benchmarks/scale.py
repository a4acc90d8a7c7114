"""Data larger than memory, a thousand classes, growth with the rows, and the cost of importing."""

import compileall
import functools
import itertools
import statistics
import subprocess
import sys
import time
import types
from unittest import mock

import jax
import numpy as np
from sklearn import linear_model

import linjax as lj
from linjax._data.host import HostRows

from . import matches
from .datasets import clusters, synthetic
from .harness import (
    Contender,
    Job,
    Timing,
    apart,
    clock,
    measure,
    peak_mb,
    print_table,
    run_jobs,
    seconds,
    start_jax,
    warm_time,
)

STREAM_BYTES, MEMORY_BYTES = 10e9, 1e9
BATCH_ROWS, FEATURES, DISTINCT_BATCHES = 50_000, 100, 4
PROBE = (50_000, 768, 1000)
PROBE_PATIENCE = 60.0
GROWTH_ROWS = (50_000, 500_000)


# A stream of 10 GB


def batches(size):
    """`size` bytes of features as a list that repeats a few batches, so that none need be made."""
    X, y = synthetic(DISTINCT_BATCHES * BATCH_ROWS, FEATURES, 2)
    distinct = zip(np.split(X, DISTINCT_BATCHES), np.split(y, DISTINCT_BATCHES), strict=True)
    return list(distinct) * round(size / X.nbytes)


def full_passes(fit, rows):
    """The seconds that `fit` takes, and those of each pass that it makes over all the rows."""
    each_chunk, passes = HostRows._each_chunk, []

    def timed(self, function):
        start, seen = time.perf_counter(), 0
        for result, live in each_chunk(self, lambda tiles: (function(tiles), tiles.live)):
            seen += live.stop - live.start
            yield result
        if seen == rows:
            passes.append(time.perf_counter() - start)

    with mock.patch.object(HostRows, "_each_chunk", timed):
        return clock(fit)[0], passes


def stream_row(kind, streamed, heartbeat):
    """One fit's cells, and its rate in a pass. A smaller fit compiles its programs first."""
    size = STREAM_BYTES if streamed else MEMORY_BYTES
    model, parts = kind(FEATURES, 2), batches(size)
    data = (parts,) if streamed else tuple(map(np.concatenate, zip(*parts, strict=True)))
    lj.solve(model, *((parts[: 2 * DISTINCT_BATCHES],) if streamed else data))
    total, passes = full_passes(lambda: lj.solve(model, *data), len(parts) * BATCH_ROWS)
    rate = size / statistics.mean(passes) / 1e9
    source = f"{size / 1e9:g} GB {'streamed' if streamed else 'in memory'}"
    cells = (source, seconds(total), len(passes), f"{peak_mb():.0f} MB", f"{rate:.2f} GB/s")
    return (kind.__name__, *cells), rate


def stream():
    def rows():
        for kind in (lj.FisherDiscriminant, lj.LogisticRegression):
            cells, in_memory = apart(functools.partial(stream_row, kind, False))
            yield *cells, ""
            cells, rate = apart(functools.partial(stream_row, kind, True))
            yield *cells, f"{rate / in_memory:.0%}"

    header = ("Model", "Data", "Fit", "Passes", "Peak", "Rate in a pass", "Share of in memory")
    print_table(header, rows())


# A linear probe with a thousand classes


def probe_data():
    return clusters(*PROBE, spread=0.1)


def fisher_probe():
    """Against the eigen solver alone, which is the faster on tall data."""
    return matches.fisher(*probe_data()).contenders()[:2]


def torch_lbfgs(X, y, l2):
    """Full-batch L-BFGS on the GPU, with PyTorch's default tolerances."""
    import torch

    X, y = torch.as_tensor(X, device="cuda"), torch.as_tensor(y, device="cuda")
    layer = torch.nn.Linear(X.shape[1], int(y.max()) + 1, device="cuda")
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=1000, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(layer(X), y) + l2 / 2 * layer.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return types.SimpleNamespace(**{k: v.cpu().numpy() for k, v in layer.state_dict().items()})


def softmax_probe():
    """Each peer runs with its defaults. linjax takes as many steps as match the fastest."""
    X, y = probe_data()
    match = matches.logistic(X, y)
    modules = {"intelex": matches.INTELEX, "scikit-learn": linear_model}
    peers = [
        matches.direct(name, module.LogisticRegression, X, y, match.objective)
        for name, module in modules.items()
        if module
    ]
    if apart(lambda heartbeat: jax.default_backend()) == "gpu":
        fit = functools.partial(torch_lbfgs, X, y, match.keywords["l2"])
        peers.insert(0, Contender("PyTorch L-BFGS", [fit], match.objective, compiles=True))

    times, patience = {}, PROBE_PATIENCE
    for peer in peers:
        timing = apart(functools.partial(measure, peer, np.inf, 1.0), patience)
        times[peer.name] = timing or patience
        patience = min(patience, timing.first) if timing else patience
    finished = [timing for timing in times.values() if isinstance(timing, Timing)]
    fastest = min(finished, key=lambda timing: timing.warm, default=None)

    def fit_in(steps):
        return lj.solve(match.model(), X, y, max_steps=steps, **match.keywords).model

    limits = (1, 2, 3, 4, 5, 6, 8, 12, None) if fastest else (None,)
    attempts = [functools.partial(fit_in, steps) for steps in limits]
    ours = Contender("linjax", attempts, match.objective, compiles=True)
    mine = apart(functools.partial(measure, ours, fastest and fastest.objective, 1.0))

    def row(name, timing):
        if not isinstance(timing, Timing):
            return name, f"over {seconds(timing)}", "", "", f"over {timing / mine.warm:.1f}x"
        objective = f"{timing.objective:.6g}" + ("" if timing.reached else ", short")
        ratio = f"{timing.warm / mine.warm:.1f}x"
        return name, seconds(timing.warm), objective, f"{timing.peak_mb:.0f} MB", ratio

    header = (f"Softmax, {probe_shape()}", "Fit", "Objective", "Peak", "Over linjax (target 3x)")
    print_table(header, itertools.starmap(row, ({"linjax": mine} | times).items()))


def probe_shape():
    return " x ".join(f"{length:,}" for length in PROBE)


def probe():
    run_jobs([Job(f"Fisher, {probe_shape()}", 4, fisher_probe, PROBE_PATIENCE)])
    softmax_probe()


# Ten times the rows


def fits_without_peers():
    """The models that `matches` lacks, each as a function from the data to a fit."""
    levels, basis = (4,) * 20, lj.Polynomial(20, 2)

    def fit(model, X, y=None):
        return lambda: lj.solve(model, X, y)

    def codes(X):
        return np.digitize(X, [-1, 0, 1]).astype(np.int32)

    return {
        "Basis expansion": lambda X, y: fit(
            lj.BasisExpansion(basis, lj.LeastSquaresClassifier(basis.out_features, 3)), X, y
        ),
        "Nonlinear discriminant": lambda X, y: fit(
            lj.NonlinearDiscriminant(lj.GaussianNaiveBayes(20, 3)), X, y
        ),
        "Quantification II": lambda X, y: fit(lj.QuantificationII(levels, 3), codes(X), y),
        "Quantification III": lambda X, y: fit(
            lj.QuantificationIII(levels, num_components=2), codes(X)
        ),
        "Correspondence analysis": lambda X, y: fit(
            lj.CorrespondenceAnalysis(*X.shape, num_components=2), np.ceil(np.exp(X))
        ),
    }


def growth():
    data = [synthetic(rows, 20, 3) for rows in GROWTH_ROWS]
    fits = {
        name: lambda X, y, match=match: match(X, y).contenders()[0].attempts[0]
        for name, match in matches.MODELS.items()
    }

    def rows():
        for name, make in (fits | fits_without_peers()).items():
            calls = [make(X, y) for X, y in data]
            jax.block_until_ready([call() for call in calls])
            small, large = (warm_time(call, 0.2) for call in calls)
            yield name, seconds(small), seconds(large), f"{large / small:.1f}"

    def work(heartbeat):
        start_jax()
        sizes = (f"{rows:,} x 20" for rows in GROWTH_ROWS)
        print_table(("Model", *sizes, "Growth (target 11 at most)"), rows())

    apart(work)


# Importing

IMPORT = """
import time
import chex, equinox, jax, jaxtyping, numpy, optax
start = time.perf_counter()
import linjax
print(time.perf_counter() - start)
"""


def importing():
    compileall.compile_dir(lj.__path__[0], quiet=1)  # As an installer does.
    times = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(3)]
    added = seconds(statistics.median(times))
    print(f"\nimport linjax adds {added} to importing its dependencies (target 0.2 s).", flush=True)


def run(only=""):
    """Run the parts whose name holds `only`."""
    for part in (stream, probe, growth, importing):
        if only.lower() in part.__name__:
            part()
