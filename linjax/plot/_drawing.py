"""What the pictures share: axes, colours, and names that stay plain text."""

from collections.abc import Iterable
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.colors import to_rgba_array

PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
GUIDE: dict[str, Any] = {"color": "0.6", "linewidth": 0.8, "zorder": 1}

# A legend of more entries would hide the data, so it goes beside the axes.
_MOST_INSIDE = 5
# What a figure of the default size has room for, beside the axes.
_LEGEND_ROWS, _LEGEND_COLUMNS = 20, 2
# Darker colours all look black, and lighter ones fade into the page.
_LIGHTNESS = 0.3, 0.85

# The Oklab colour space, in which distance follows perceived difference.
_RGB_TO_CONES = np.array([[0.412, 0.536, 0.051], [0.212, 0.681, 0.107], [0.088, 0.282, 0.630]])
_CONES_TO_LAB = np.array([[0.210, 0.794, -0.004], [1.978, -2.429, 0.451], [0.026, 0.783, -0.809]])


def axes_or_new(ax: Axes | None, least: Any = (0, 0)) -> Axes:
    """The given axes, or those of a new figure, whose size in inches is at least `least`."""
    if ax is not None:
        return ax
    size = np.maximum(mpl.rcParams["figure.figsize"], least)
    return plt.subplots(figsize=size, layout="constrained")[1]


def colours(count: int) -> list[Any]:
    """The style's own colours, and then each time the colour that is least like those before."""
    chosen = mpl.rcParams["axes.prop_cycle"].by_key().get("color", ["k"])[:count]
    cube = np.indices((8, 8, 8)).reshape(3, -1).T / 7
    lightness = _oklab(cube)[:, 0]
    candidates = cube[(_LIGHTNESS[0] < lightness) & (lightness < _LIGHTNESS[1])]
    places = _oklab(candidates)
    nearest = np.full(len(candidates), np.inf)
    for k in range(count):
        if k == len(chosen):
            chosen.append(tuple(candidates[nearest.argmax()]))
        distances = np.linalg.norm(places - _oklab(to_rgba_array([chosen[k]])[:, :3]), axis=1)
        nearest = np.minimum(nearest, distances)
    return chosen


def _oklab(rgb: np.ndarray) -> np.ndarray:
    linear = rgb**2.2  # The gamma of sRGB.
    return np.cbrt(linear @ _RGB_TO_CONES.T) @ _CONES_TO_LAB.T


def read_names(argument: str, names: Iterable[Any] | None, count: int, stem: str) -> list[str]:
    """A name for each of `count` things: the given ones as text, or numbered ones."""
    texts = [f"{stem} {i}" for i in range(count)] if names is None else list(map(str, names))
    if len(texts) != count:
        raise ValueError(f"{argument} has {len(texts)} names, but {count} are needed.")
    return texts


def name_axes(ax: Axes, titles: list[str]) -> None:
    """Title the horizontal axis, and then the vertical one."""
    for set_title, title in zip((ax.set_xlabel, ax.set_ylabel), titles, strict=False):
        set_title(title, **PLAIN)


def scale_x(ax: Axes, values: np.ndarray) -> None:
    """Make the horizontal axis logarithmic if the values span decades, with a place for 0."""
    positive = values[values > 0]
    if len(positive) and positive.max() >= 50 * positive.min():
        if values.min() > 0:
            ax.set_xscale("log")
        else:
            ax.set_xscale("symlog", linthresh=positive.min())
            ax.set_xlim(-positive.min() / 5, 1.5 * positive.max())


def add_legend(ax: Axes, *, beside: bool = False) -> None:
    """List what has a label. matplotlib would drop `_name`, and read `$5 to $9` as a formula."""
    handles = [
        artist
        for artist in (*ax.collections, *ax.lines, *ax.patches)
        if artist.get_label() and not str(artist.get_label()).startswith(("_child", "_nolegend"))
    ]
    if not 0 < len(handles) <= _LEGEND_ROWS * _LEGEND_COLUMNS:
        return
    style: dict[str, Any] = {"fontsize": "small", "ncols": -(-len(handles) // _LEGEND_ROWS)}
    # Only a layout engine makes room beside the axes.
    if (beside or len(handles) > _MOST_INSIDE) and ax.figure.figure.get_layout_engine():
        style |= {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
    legend = ax.legend(handles, [""] * len(handles), **style)
    for text, key, handle in zip(legend.get_texts(), legend.legend_handles, handles, strict=True):
        text.set(text=handle.get_label(), **PLAIN)
        if isinstance(key, PathCollection):  # The points of many rows are too small for a key.
            key.set_sizes([mpl.rcParams["lines.markersize"] ** 2])
