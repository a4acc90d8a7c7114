"""Pictures of how a fit went, and of what it found."""

from collections.abc import Iterable
from typing import Any, Literal

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import MaxNLocator, NullLocator

from .._analysis.table import RATIOS, Summary
from .._core.model import require_choice
from .._core.solution import Solution
from .._fitting.cross_validation import CrossValidation
from ._drawing import GUIDE, PLAIN, add_legend, axes_or_new, colours, read_names, scale_x


def training_curve(
    solution: Solution,
    *,
    optimum: float | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the loss at each step of `train`. Call it again on the same axes to compare runs.

    Args:
        solution: What `train` returned. A batch of fits gives a curve for each.
        optimum: The loss that `solve` reaches. With it, the curve is the excess over that, on a
            logarithmic scale.
        label: The curve's name in the legend.
        ax: Where to draw.

    Example:
        ```python
        from linjax import plot

        model = lj.LogisticRegression(4, 3)
        plot.training_curve(lj.train(model, X, y, optimizer=optax.lbfgs(), steps=200, l2=1e-2))
        ```
    """
    if solution.history is None:
        raise ValueError("This solution has no history: train records one, and solve doesn't.")
    history = np.asarray(solution.history, float)
    curves = history.reshape(-1, history.shape[-1]) - (0 if optimum is None else float(optimum))
    ax = axes_or_new(ax)
    (first,) = ax.plot(curves[0], label=label)
    ax.plot(curves[1:].T, color=first.get_color())
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.set(xlabel="Step", ylabel="Loss" if optimum is None else "Loss above the optimum")
    if optimum is not None and (curves > 0).any():
        ax.set_yscale("log", nonpositive="mask")
    add_legend(ax)
    return ax


def cross_validation_curve(
    result: CrossValidation,
    *,
    keyword: str | None = None,
    metric: Literal["loss", "accuracy"] = "loss",
    ax: Axes | None = None,
) -> Axes:
    """Draw the held-out mean and its standard error along a keyword, and mark the best value.

    Args:
        result: What `cross_validate` returned.
        keyword: Which keyword goes along the axis: by default the grid's first. Each combination
            of the others gets a curve.
        metric: `"loss"` or `"accuracy"`.
        ax: Where to draw.

    Example:
        ```python
        from linjax import plot

        grid = {"l2": np.logspace(-4, 1, 11)}
        plot.cross_validation_curve(lj.cross_validate(lj.FisherDiscriminant(4, 3), X, y, grid=grid))
        ```
    """
    if not result.grid:
        raise ValueError("There is no curve to draw: give cross_validate a grid.")
    grid = {name: np.asarray(values, float) for name, values in result.grid.items()}
    keyword = next(iter(grid)) if keyword is None else keyword
    values = grid.pop(require_choice("keyword", keyword, tuple(grid)))
    scores = np.asarray(getattr(result, require_choice("metric", metric, ("loss", "accuracy"))))
    mean, error = scores.mean(1), scores.std(1, ddof=1) / scores.shape[1] ** 0.5
    curves: dict[str, list[int]] = {}
    for i in np.argsort(values, kind="stable"):
        curves.setdefault(", ".join(f"{k} = {v[i]:g}" for k, v in grid.items()), []).append(i)

    ax = axes_or_new(ax)
    for label, at in curves.items():
        (line,) = ax.plot(values[at], mean[at], marker="o", markersize=4, label=label or None)
        low, high = (mean - error)[at], (mean + error)[at]
        ax.fill_between(values[at], low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    best = float(result.best[keyword])
    ax.axvline(best, linestyle="--", label=f"best: {keyword} = {best:.3g}", **GUIDE)
    scale_x(ax, values)
    ax.set(xlabel=keyword, ylabel=f"Held-out {metric}")
    add_legend(ax)
    return ax


def odds_ratios(
    summary: Summary, *, class_names: Iterable[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw each feature's odds ratio and its confidence interval, on a logarithmic scale.

    Args:
        summary: What `summary` returned. The bias is left out; a Poisson fit gives rate ratios.
        class_names: For more than two classes, a name for each, the reference class included.
        ax: Where to draw.

    Example:
        ```python
        from linjax import plot

        model = lj.solve(lj.LogisticRegression(4, 2), X, y == 1).model
        plot.odds_ratios(lj.summary(model, X, y == 1))
        ```
    """
    if summary.family not in RATIOS:
        raise ValueError(f"The coefficients of the {summary.family} family are not log ratios.")
    first, ratio = summary._intercepts, RATIOS[summary.family].capitalize()
    names, title = summary.names[first:], f"{ratio} ({100 * summary.level:.6g}% interval)"
    ratios = np.atleast_2d(np.asarray(summary.odds_ratio, float))[:, first:]
    intervals = np.exp(np.asarray(summary.interval, float).reshape(len(ratios), -1, 2)[:, first:])
    class_names = summary.classes if class_names is None and len(ratios) > 1 else class_names
    classes = read_names("class_names", class_names, len(ratios) + 1, "class")
    # Inches: the names' width, and a line of text or a bar for each class, whichever is taller.
    width, line = 4.5 + 0.08 * max(map(len, names), default=0), max(0.2, 0.1 * len(ratios))
    ax, places = axes_or_new(ax, (width, min(1 + line * len(names), 100))), np.arange(len(names))
    for k, colour in enumerate(colours(len(ratios))):
        at = places + 0.6 * (k - (len(ratios) - 1) / 2) / len(ratios)
        label = f"{classes[k + 1]} against {classes[0]}" if len(ratios) > 1 else None
        ax.hlines(at, intervals[k, :, 0], intervals[k, :, 1], color=colour)
        ax.scatter(ratios[k], at, s=20, color=colour, label=label, zorder=3)
    for place in places[np.isnan(ratios).all(0)]:
        ax.text(1, place, " not identified", va="center", color="0.4", fontsize="small")
    ax.axvline(1, **GUIDE)
    ax.set(xscale="log", xlabel=title, ylim=(len(names) - 0.5, -0.5))
    ax.set_xticks(_ratio_ticks(*ax.get_xlim()))
    ax.xaxis.set(major_formatter="{x:g}", minor_locator=NullLocator())
    ax.set_yticks(places, names, **PLAIN)
    ax.grid(axis="y", color="0.92")
    ax.set_axisbelow(True)
    room = 0.85 * 72 * ax.bbox.height / ax.figure.dpi / max(len(names), 1)  # In points, a name.
    if room < FontProperties(size=mpl.rcParams["ytick.labelsize"]).get_size():
        ax.tick_params(axis="y", labelsize=room)
    add_legend(ax, beside=True)
    return ax


def _ratio_ticks(low: float, high: float) -> np.ndarray:
    """Round ratios from `low` to `high`, one of which is 1."""
    if high < 10 * low:
        ticks = 1 + np.asarray(MaxNLocator(6, steps=[1, 2, 5]).tick_values(low - 1, high - 1))
    elif high < 1000 * low:
        ticks = np.outer(10.0 ** np.arange(-3, 3), [1, 2, 5]).ravel()
    else:
        powers = MaxNLocator(7, integer=True).tick_values(*np.log10([low, high]))
        ticks = 10.0 ** np.clip(powers, -300, 300)
    return ticks[(low <= ticks) & (ticks <= high)]
