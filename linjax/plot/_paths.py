"""The picture of a path of fits."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from .._core.solution import Solution
from .._fitting.path import linear_part
from ._drawing import GUIDE, add_legend, axes_or_new, colours, name_axes, read_names, scale_x

# The counts of nonzero weights that fit above the axes.
_COUNTS = 8


def path(
    solution: Solution,
    *,
    output: int | None = None,
    top: int = 10,
    feature_names: Iterable[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each weight along a path's keyword, and above them how many are not zero.

    Args:
        solution: What `linjax.path` returned.
        output: The class, or the member of an ensemble, whose weights are drawn. By default, all.
        top: How many weights are named and coloured: those that are largest along the path.
        feature_names: By default, the columns of the data frame that was fitted.
        ax: Where to draw.

    Example:
        ```python
        from linjax import plot

        plot.path(lj.path(lj.LogisticRegression(4, 2), X, y == 2, l1="auto"))
        ```
    """
    if getattr(solution, "grid", None) is None or solution.loss.ndim != 1:
        raise ValueError("This is not one path of fits: give plot.path what linjax.path returned.")
    if (linear := linear_part(solution.model)) is None:
        raise TypeError(f"{type(solution.model).__name__} has no weights to draw.")
    ((keyword, values),) = solution.grid.items()  # pyright: ignore[reportOptionalMemberAccess]
    title = keyword if values.ndim == 1 else f"{keyword}, mean over the features"
    values = np.asarray(values, float).reshape(len(values), -1).mean(1)
    order, width = np.argsort(values), linear.weight.shape[-1]
    weights = np.asarray(linear.weight).reshape(len(values), -1, width)
    if output is not None:
        if output not in range(weights.shape[1]):
            raise ValueError(f"output must be from 0 to {weights.shape[1] - 1}, not {output!r}.")
        weights = weights[:, [output]]
    if feature_names is None and not hasattr(solution.model, "head"):
        feature_names = solution.model.feature_names
    names = read_names("feature_names", feature_names, width, "Feature")
    outputs, features = np.nonzero(weights.any(0))
    values, curves = values[order], weights[:, outputs, features][order].T
    # Each fit has an equal say, so that the weakest penalty's large weights don't decide.
    shares = np.abs(curves) / np.abs(curves).max(0, initial=np.finfo(np.float32).tiny)
    named, others = np.split(np.argsort(-shares.sum(1), kind="stable"), [max(top, 0)])

    ax = axes_or_new(ax)
    points = np.stack(np.broadcast_arrays(values, curves[others]), -1)
    ax.add_collection(LineCollection(list(points), colors="0.75", linewidths=0.6, zorder=0))
    for i, colour in zip(named, colours(len(named)), strict=True):
        suffix = f" (output {outputs[i]})" * (weights.shape[1] > 1)
        ax.plot(values, curves[i], color=colour, label=names[features[i]] + suffix)
    ax.axhline(0, **GUIDE)
    scale_x(ax, values)
    name_axes(ax, [title, "Weight"])
    if (counts := np.count_nonzero(curves, 0)).min() < weights[0].size:
        at = np.unique(np.linspace(0, len(values) - 1, _COUNTS).round().astype(int))
        above = ax.secondary_xaxis("top")
        above.set_xticks(values[at], [f"{count:,}" for count in counts[at]])
        above.minorticks_off()
        above.set_xlabel("Nonzero weights")
    add_legend(ax, beside=True)
    return ax
