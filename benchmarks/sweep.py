"""Every model, on every shape, through every way in, as a ratio to the fastest peer.

A model's fits share a process, and so its compiled programs. The peers race on float32 data, and
the winners are timed again on float64.
"""

import dataclasses
import functools
import statistics

import jax
import numpy as np
from sklearn.datasets import load_iris

import linjax as lj
from linjax import sklearn as estimators

from . import datasets, matches
from .datasets import synthetic
from .harness import apart, clock, measure, print_table, seconds, start_jax, warm_time

SHAPES = {
    "tiny": lambda: load_iris(return_X_y=True),
    "tall": lambda: synthetic(50_000, 16, 3),
    "rare class": lambda: synthetic(50_000, 16, 3, rare=True),
    "correlated": lambda: synthetic(50_000, 16, 3, correlated=True),
    "many classes": lambda: synthetic(10_000, 16, 20),
    "squarish": lambda: synthetic(1200, 300, 3),
    "wide": datasets.nci60,
}
# Beside an eager fit and prediction on NumPy arrays, which every shape gets.
OTHER_WAYS = {
    "tiny": ("JAX arrays", "estimator", "vmap"),
    "tall": ("JAX arrays", "batches", "estimator", "jit"),
}
COLUMNS = (
    *("fit", "fit 64", "predict", "predict 64"),
    *("JAX arrays", "batches", "estimator", "jit", "vmap"),
)
VMAPPED = 16
BUDGET = 0.05
"""The seconds spent on repeating a call."""
PATIENCE = {"linjax": 60.0, "peer": 3.0}


@dataclasses.dataclass
class Cell:
    """linjax's time for one call, and the fastest peer's once it is known."""

    warm: float
    first: float
    objective: float | None = None
    peer: float | None = None
    bound: bool = False
    """Whether the peers were stopped, so that `peer` is only a lower bound."""

    @property
    def ratio(self):
        return self.peer and self.peer / self.warm

    def __str__(self):
        if not self.ratio:
            return "no peer"
        digits = 2 if self.ratio < 1 else 1 if self.ratio < 10 else 0
        text = f"{'>' * self.bound}{self.ratio:.{digits}f}"
        return f"**{text}**" if self.ratio < 1 else text


def shapes_for(model):
    """A GLM has one response and no penalty here, so it has no optimum on wide data."""
    if not model.startswith("GLM"):
        return list(SHAPES)
    binary = model.endswith(("logit", "probit"))
    return ["tiny", "tall", *["rare class"] * binary, "correlated", "squarish"]


@functools.cache
def data(shape, dtype):
    X, y = SHAPES[shape]()
    return X.astype(dtype), y


def estimator_for(model, keywords):
    kind = getattr(estimators, type(model).__name__, None)
    if isinstance(model, lj.OneVsRest | lj.OneVsOne):
        return kind(estimators.LogisticRegression(**keywords))
    return kind and kind(**keywords)


def way_in(way, match):
    """The call that fits `match` in that way, or None if there is none."""
    X, y = match.X, match.y

    def solve(*data):
        return lj.solve(match.model(), *data, **match.keywords)

    if way == "estimator":
        estimator = estimator_for(match.model(), match.keywords)
        return estimator and (lambda: estimator.fit(X, y).model_)
    if way == "batches":
        batches = list(zip(np.array_split(X, 5), np.array_split(y, 5), strict=True))
        return functools.partial(solve, batches)
    if way == "vmap":
        solve, X, y = jax.vmap(solve), np.stack([X] * VMAPPED), np.stack([y] * VMAPPED)
    fit = solve if way == "JAX arrays" else jax.jit(solve)
    return functools.partial(fit, *jax.device_put((X, y)))


def time_linjax(model, suffix, group, heartbeat):
    """The cells of `group`, a match for each shape. A refusal's cell is text."""
    jax.config.update("jax_enable_x64", bool(suffix))
    start_jax()
    cells = {}

    def record(shape, column, call):
        heartbeat()
        try:
            first, result = clock(call)
            if isinstance(result, lj.Solution):
                result.check()
        except (ValueError, TypeError) as error:
            cells[shape, column], result, said = "refused", None, f"refused: {error}"
        else:
            heartbeat()
            warm = warm_time(call, BUDGET)
            cells[shape, column] = Cell(warm, first)
            said = f"{seconds(warm)}, first {seconds(first)}"
        print(f"  {model}, {shape}, {column}: {said}", flush=True)
        return result

    for shape, match in group.items():
        fitted = record(shape, "fit" + suffix, match.contenders()[0].attempts[0])
        if fitted is None:
            continue
        record(shape, "predict" + suffix, functools.partial(fitted.predict, match.X))
        heartbeat(done=True)
        cells[shape, "fit" + suffix].objective = float(match.objective(fitted))
        for way in () if suffix else OTHER_WAYS.get(shape, ()):
            if call := way_in(way, match):
                record(shape, way, call)
    return cells


def time_peer(peer, X, goal, heartbeat):
    """A peer's seconds to fit and to predict; no seconds if it fails or stops short."""
    fits = []

    def objective(fit):
        fits.append(fit)
        return peer.objective(fit)

    try:
        timing = measure(dataclasses.replace(peer, objective=objective), goal, BUDGET, heartbeat)
    except (ValueError, np.linalg.LinAlgError):
        return {}
    times = {"predict": warm_time(lambda: fits[-1].predict(X), BUDGET)}
    return times | {"fit": timing.warm} if timing.reached else times


def race(peers, X, goal):
    """The best (seconds, peer's name) to fit and to predict. A stopped peer has no name."""
    best, patience = {}, PATIENCE["peer"]
    for peer in peers:
        times = apart(functools.partial(time_peer, peer, X, goal), patience)
        if times is None:
            best.setdefault("fit", (patience, ""))
        for task, time in (times or {}).items():
            best[task] = min(best.get(task, (np.inf, "")), (time, peer.name))
        if "fit" in best:  # The constant allows for a peer's own first call.
            patience = min(patience, 1.5 * best["fit"][0] + 0.25)
    return best


def sweep_model(model, shapes):
    """A row of cells for each shape."""
    rows, winners = {shape: {} for shape in shapes}, {}
    for suffix, dtype in (("", np.float32), (" 64", np.float64)):
        group = {shape: matches.MODELS[model](*data(shape, dtype)) for shape in shapes}
        cells = apart(functools.partial(time_linjax, model, suffix, group), PATIENCE["linjax"])
        stopped = {(shape, "fit" + suffix): f"over {PATIENCE['linjax']:.0f} s" for shape in group}
        for (shape, column), cell in (stopped if cells is None else cells).items():
            rows[shape][column] = cell
        for shape, match in group.items():
            row = {c: cell for (s, c), cell in (cells or {}).items() if s == shape}
            if isinstance(row.get("fit" + suffix), Cell):
                winners[shape] = compare(row, suffix, match, winners.get(shape))
                ratios = ", ".join(f"{column} {cell}" for column, cell in row.items())
                print(f"{model}, {shape}: {ratios}", flush=True)
    return rows


def compare(row, suffix, match, names):
    """Give a row's cells their peers' times, among `names` if any, and name the winners."""
    peers = [peer for peer in match.peers if not names or peer.name in names]
    best = race(peers, match.X, row["fit" + suffix].objective)
    for column, cell in row.items():
        task = "predict" if column.startswith("predict") else "fit"
        if isinstance(cell, Cell) and task in best:
            time, name = best[task]
            cell.peer, cell.bound = time * (VMAPPED if column == "vmap" else 1), not name
    said = (f"{task} {seconds(time)} ({name or 'stopped'})" for task, (time, name) in best.items())
    print(f"  peers: {', '.join(said) or 'none fits it'}", flush=True)
    return {name for _, name in best.values() if name} if "fit" in best else None


def worst_ratio(row):
    """A cell that was stopped comes before any other."""
    if any(str(cell).startswith("over") for cell in row.values()):
        return 0
    return min((c.ratio for c in row.values() if isinstance(c, Cell) and c.ratio), default=np.inf)


def print_report(rows):
    ordered = sorted(rows.items(), key=lambda item: worst_ratio(item[1]))
    lines = [(*key, *(row.get(column, "") for column in COLUMNS)) for key, row in ordered]
    print_table(("Model", "Shape", *COLUMNS), lines)
    cells = {(*key, column): cell for key, row in rows.items() for column, cell in row.items()}
    timed = {key: cell for key, cell in cells.items() if isinstance(cell, Cell)}
    if ratios := [cell.ratio for cell in timed.values() if cell.ratio]:
        stopped = sum(str(cell).startswith("over") for cell in cells.values())
        print(
            f"\nThe geometric mean of {len(ratios)} ratios is "
            f"{statistics.geometric_mean(ratios):.1f}. Slower than the fastest peer: "
            f"{sum(ratio < 1 for ratio in ratios)} cells. Stopped, and left out: {stopped}."
        )
    for traced, kind in enumerate(("eager", "jitted")):
        added = {
            key: cell.first - cell.warm
            for key, cell in timed.items()
            if (key[-1] in ("jit", "vmap")) == traced
        }
        if added:
            key = max(added, key=added.get)
            print(f"The worst {kind} first call adds {added[key]:.1f} s ({', '.join(key)}).")


def run(only=""):
    """Sweep the rows whose "model, shape" holds `only`."""
    present = []
    for shape in SHAPES:
        try:
            X, y = data(shape, np.float32)
        except FileNotFoundError as error:
            print(f"{shape}: skipped, as {error.filename} is absent")
        else:
            present.append(shape)
            print(f"{shape}: {len(X):,} x {X.shape[1]:,}, {y.max() + 1} classes")
    rows = {}
    for model in matches.MODELS:
        shapes = [
            shape
            for shape in shapes_for(model)
            if shape in present and only.lower() in f"{model}, {shape}".lower()
        ]
        rows |= {(model, shape): row for shape, row in sweep_model(model, shapes).items()}
    print_report(rows)
