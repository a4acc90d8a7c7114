"""Time contenders, each in a process of its own, and print them side by side.

A fresh process gives a true first call and peak memory, and lets a slow peer be stopped. The parent
only makes the data: it never starts JAX, which can't be forked once it runs.
"""

import dataclasses
import itertools
import multiprocessing
import resource
import sys
import time
import warnings
from collections.abc import Callable, Sequence

import jax
import numpy as np

# An iterative peer has the same answer once its objective is within this share of linjax's.
SAME_ANSWER = 1e-5


@dataclasses.dataclass
class Contender:
    """One way to do a job. `attempts` are the same fit at ever tighter tolerances."""

    name: str
    attempts: Sequence[Callable]
    objective: Callable = lambda result: float("nan")
    counts: bool = True
    """False for a contender that is shown, but is not the one that the target is set against."""
    compiles: bool = False
    """True for a peer whose first call, however long, says nothing of its warm time."""


@dataclasses.dataclass
class Job:
    """`build()` gives linjax's contender, then the peers, the likeliest to be fastest first."""

    name: str
    target: float | None
    build: Callable[[], Sequence[Contender]]
    patience: float = 30.0
    """The seconds that a peer gets, until another has set a time to beat."""
    goal: float | None = None
    """The objective that a peer must reach, if it is not linjax's own."""


@dataclasses.dataclass
class Timing:
    warm: float
    first: float
    objective: float
    added_mb: float
    peak_mb: float
    reached: bool


def peak_mb():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def clock(call):
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def warm_time(call, budget=1.0):
    """The median of 3 to 50 calls, as many as fit the budget; one call if that is long."""
    times = [clock(call)[0]]
    while times[0] < 2 * budget and len(times) < 50 and (len(times) < 3 or sum(times) < budget):
        times.append(clock(call)[0])
    return float(np.median(times))


def start_jax():
    """Pay what any JAX program pays once, so that a first call shows linjax's own cost."""
    jax.jit(jax.numpy.linalg.cholesky)(np.eye(2, dtype=np.float32)).block_until_ready()


def measure(contender, goal=None, budget=1.0, heartbeat=lambda done=False: None):
    """Time the first attempt that reaches the objective `goal`, or else the last."""
    before = peak_mb()
    for attempt in contender.attempts:
        heartbeat()
        first, result = clock(attempt)
        peak = peak_mb()
        heartbeat()
        objective = float(contender.objective(result))
        exact = goal is None or len(contender.attempts) == 1
        reached = exact or objective <= goal + SAME_ANSWER * abs(goal)
        if reached:
            break
    heartbeat(done=True)
    repeat = reached and (goal is None or contender.compiles or first < max(3 * budget, 1))
    warm = warm_time(attempt, budget) if repeat else first
    return Timing(warm, first, objective, peak - before, peak, reached)


def apart(work, patience=None):
    """`work(heartbeat)` in a child process; None if `patience` runs out between heartbeats."""
    context = multiprocessing.get_context("fork")
    receive, send = context.Pipe(duplex=False)

    def child():
        warnings.simplefilter("ignore")
        send.send(("result", work(lambda done=False: send.send(("beat", done)))))

    process = context.Process(target=child)
    process.start()
    send.close()
    wait = None
    try:
        while receive.poll(wait):
            kind, value = receive.recv()
            if kind == "result":
                return value
            wait = None if value else patience
        return None
    finally:
        process.kill()
        process.join()


def measure_linjax(contender):
    def work(heartbeat):
        start_jax()
        return measure(contender, None, 1.0, heartbeat)

    return apart(work)


def measure_peers(peers, goal, patience, budget=1.0):
    """Yield each peer with its timing, or with the seconds after which it was stopped."""
    for peer in peers:
        timing = apart(lambda beat, peer=peer: measure(peer, goal, budget, beat), patience)
        yield peer, timing or patience
        if timing and timing.reached and peer.counts:
            patience = min(patience, 1.2 * timing.first + 0.3)


def seconds(value):
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.3g} ms"


def run_job(job):
    """Print a job's contenders, and return its row of the closing table."""
    print(f"\n{job.name}", flush=True)
    try:
        ours, *peers = job.build()
    except FileNotFoundError as error:
        print(f"  skipped: {error.filename} is absent")
        return job.name, "no data", *[""] * 5
    mine = measure_linjax(ours)
    _print_line(ours.name, mine, f"adds {mine.added_mb:.0f} MB, peak {mine.peak_mb:.0f} MB")
    best, stopped = None, None
    for peer, timing in measure_peers(peers, job.goal or mine.objective, job.patience):
        if not isinstance(timing, Timing):
            print(f"  {peer.name:34} stopped after {seconds(timing)}", flush=True)
            stopped = stopped or timing
            continue
        _print_line(peer.name, timing, "" if timing.reached else "stops short")
        if timing.reached and peer.counts and (best is None or timing.warm < best[1]):
            best = (peer.name, timing.warm)
    if best is not None:
        peer, ratio = (
            f"{seconds(best[1])} ({best[0]})",
            f"{best[1] / mine.warm:.2g}x"
            if best[1] < 10 * mine.warm
            else f"{best[1] / mine.warm:.0f}x",
        )
    elif stopped:
        peer, ratio = f"none within {seconds(stopped)}", f"over {stopped / mine.warm:.0f}x"
    else:
        peer, ratio = "none reaches it" if peers else "", ""
    target = f"{job.target:.2g}x" if job.target else ""
    first = f"{max(mine.first - mine.warm, 0):.1f} s"
    return job.name, seconds(mine.warm), peer, ratio, target, first, f"{mine.added_mb:.0f} MB"


def _print_line(name, timing, note):
    times = f"warm {seconds(timing.warm):>9}  first {seconds(timing.first):>9}"
    print(f"  {name:34} {times}  objective {timing.objective:<12.8g} {note}", flush=True)


def print_table(header, rows):
    """Print a Markdown table, as the benchmarks page holds it."""
    print()
    for row in itertools.chain((header, ["---"] * len(header)), rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def run_jobs(jobs, only=""):
    header = ("Job", "linjax", "Fastest peer", "Ratio", "Target", "First call adds", "Memory added")
    print_table(header, [run_job(job) for job in jobs if only.lower() in job.name.lower()])
