"""Time first calls, each in a new process, and find the fastest peer that gets the same answer.

The parent imports the libraries and makes the data. It fits nothing and never starts JAX, so each
fork of it is a program that has yet to make its first call.
"""

import ctypes
import dataclasses
import functools
import gc
import math
import multiprocessing
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg  # noqa: F401  Its BLAS must be loaded to be found.
import threadpoolctl

# Two fits are equally accurate if their objectives differ by less than this share.
SAME_ANSWER = 1e-5
TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6, 1e-8)
# A call that takes more seconds than this is steady enough to be timed once.
LONG = 1.5
# The seconds that a peer's call can lose in a fork that has not settled.
UNSETTLED = 0.02
# A trial that is this many times as long as another may yet be of the faster peer.
NOISE = 1.2
MADV_POPULATE_WRITE = 23  # Linux's number for it.
BLAS = threadpoolctl.ThreadpoolController().select(user_api="blas")


@dataclasses.dataclass(frozen=True)
class Contender:
    """One way to do a job: `fit(X, y)`, or `fit(X, y, tol)` if it has `tolerances` to try."""

    name: str
    fit: Callable
    tolerances: Sequence[float] = ()
    predict: Callable = lambda fitted, X: fitted.predict(X)
    prepare: Callable = lambda X, y: (X, y)
    """Puts the data in the form that this contender likes, before the clock starts."""
    dtypes: Sequence[str] = ("float32", "float64")


@dataclasses.dataclass(frozen=True)
class Job:
    X: Any
    y: Any
    ours: Contender
    peers: Sequence[Contender]
    """The likeliest to be fastest comes first, so that the others can be stopped early."""
    objective: Callable | None = None
    """Of a fit; lower is better. None where every contender evaluates one formula."""
    estimator: Contender | None = None
    """The same fit through `linjax.sklearn`."""


class Timing(NamedTuple):
    first: float
    prediction: float
    warm: float
    objective: float
    added_mb: float


class Failure(Exception):
    """A contender raised an error, or its process died."""


def log(text):
    print(text, file=sys.stderr, flush=True)


def clock(call, *args):
    start = time.perf_counter()
    result = jax.block_until_ready(call(*args))
    return time.perf_counter() - start, result


def peak_mb():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def warm_time(call, *args):
    """The median of the calls that fit in a fifth of a second."""
    times = [clock(call, *args)[0]]
    while sum(times) < 0.2 and len(times) < 25:
        times.append(clock(call, *args)[0])
    return statistics.median(times)


@functools.cache
def library_pages():
    """The address and size of each writable region in use. Call it before any data is made."""
    maps = Path("/proc/self/smaps")
    pattern = r"^(\w+)-(\w+) rw-p .*?^Rss: +(\d+) kB"
    found = re.findall(pattern, maps.read_text(), re.M | re.S) if maps.exists() else []
    regions = [(int(a, 16), int(b, 16) - int(a, 16), int(kb) * 1024) for a, b, kb in found]
    return [(start, size) for start, size, resident in regions if resident > size / 2]


def settle():
    """Put a fork in the state of a new program that has made its imports.

    Without this, a fork copies each of its parent's pages as it first writes to it, and starts
    BLAS's threads, which spin for a tenth of a second. Either can double a short call.
    """
    with BLAS.limit(limits=1):
        madvise = ctypes.CDLL(None).madvise
        for start, size in library_pages():
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), MADV_POPULATE_WRITE)
    busy = True
    while busy:
        before = time.process_time()
        time.sleep(0.01)
        busy = time.process_time() - before > 0.001


def in_new_process(steps, limit=None):
    """The last of three values that the generator `steps` yields in a forked process.

    It is None if more than `limit` seconds pass between the first two.
    """
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child():
        try:
            for value in steps:
                sender.send(value)
        except Exception as error:
            sender.send(Failure(f"{type(error).__name__}: {error}".splitlines()[0][:200]))

    gc.freeze()  # Or a collection in the child would copy the parent's whole heap.
    process = context.Process(target=child)
    process.start()
    gc.unfreeze()
    sender.close()
    try:
        for wait in (None, limit, None):
            if not receiver.poll(wait):
                return None
            if isinstance(value := receiver.recv(), Failure):
                raise value
        return value
    except EOFError:
        raise Failure("its process died") from None
    finally:
        process.kill()
        process.join()


@dataclasses.dataclass(frozen=True)
class Race:
    """A job, and how it is timed."""

    job: Job
    predicts: bool = False
    """Whether a first prediction of the same rows is timed after the fit."""
    warm: bool = False
    """Whether later calls are timed too. They then decide which peer is the fastest."""
    runs: int = 3
    """A time is the best of this many settled processes. With 0, the peers have only trials."""

    def once(self, contender, X, *tol, limit=None, objective=None, trial=False):
        """One process's timing. A `trial` is cheaper to start, and up to `UNSETTLED` too slow."""

        def steps():
            if not trial:
                settle()
            data = contender.prepare(X, self.job.y)
            before = peak_mb()
            yield "ready"
            first, fitted = clock(contender.fit, *data, *tol)
            added = peak_mb() - before
            yield "fitted"
            prediction = clock(contender.predict, fitted, data[0])[0] if self.predicts else 0.0
            warm = warm_time(contender.fit, *data, *tol) if self.warm else math.nan
            yield Timing(first, prediction, warm, objective(fitted) if objective else 0.0, added)

        return in_new_process(steps(), limit)

    def best(self, timing, runs, *call):
        """The least times of `timing` and of more runs of the same call."""
        more = [self.once(*call) for _ in range(runs) if timing.first < LONG]
        return Timing(*np.min([timing, *more], 0))._replace(objective=timing.objective)

    def linjax(self, contender):
        timing = self.once(contender, self.job.X, objective=self.job.objective)
        timing = self.best(timing, self.runs - 1, contender, self.job.X)
        _log_run(contender.name, timing)
        return timing

    def trials(self, goal):
        """Yield the timing, name and call of each peer's loosest fit whose objective is `goal`.

        A peer is stopped once it can't be the fastest.
        """
        limit, own, options = None, self.job.X.dtype, {"objective": self.job.objective}
        for dtype in ["float32", "float64"] if own == np.float32 else ["float64"]:
            X = self.job.X.astype(dtype, copy=False) if own.kind == "f" else self.job.X
            for peer in (p for p in self.job.peers if dtype in p.dtypes):
                for tol in [(tol,) for tol in peer.tolerances] or [()]:
                    try:
                        timing = self.once(peer, X, *tol, limit=limit, trial=True, **options)
                    except Failure as failure:
                        timing = failure
                    _log_run(", ".join(map(str, [peer.name, dtype, *tol])), timing or "stopped")
                    if not isinstance(timing, Timing):
                        break
                    if timing.objective <= goal + SAME_ANSWER * abs(goal):
                        yield timing, f"{peer.name}, {dtype}", (peer, X, *tol)
                        # A slower start may yet be the faster when warm.
                        allowed = timing.first * (2 if self.warm else NOISE) + UNSETTLED
                        limit = min(limit or allowed, allowed)
                        break

    def peers(self, ours):
        """The timing and name of each peer that is as accurate as `ours`, the fastest first."""
        trials = sorted(self.trials(ours.objective), key=lambda run: self.seconds(run[0]))
        if not trials:
            raise Failure("no peer reaches linjax's objective")
        lowest = min(timing.objective for timing, _, _ in trials)
        if ours.objective > lowest + SAME_ANSWER * abs(lowest):
            raise Failure(f"linjax stops at {ours.objective:.7g}, and a peer at {lowest:.7g}")
        close = self.seconds(trials[0][0]) * NOISE + UNSETTLED
        finalists = sum(self.seconds(timing) <= close for timing, _, _ in trials[:2])
        timed = [
            (self.best(timing, self.runs if place < finalists else 0, *call), name)
            for place, (timing, name, call) in enumerate(trials)
        ]
        return sorted(timed, key=lambda run: self.seconds(run[0]))

    def seconds(self, timing):
        return timing.warm if self.warm else timing.first + timing.prediction


def _log_run(name, timing):
    if isinstance(timing, Timing):
        times = f"fit {duration(timing.first):>9}  prediction {duration(timing.prediction):>9}"
        timing = f"{times}  objective {timing.objective:.8g}"
    log(f"  {name:56} {timing}")


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def ratio(value):
    return f"{value:.0f}x" if value >= 9.95 else f"{value:.{1 if value >= 1 else 2}f}x"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print_row(*["---"] * len(cells))
