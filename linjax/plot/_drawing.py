"""What the pictures share: axes, colours, and names that stay plain text."""

from collections.abc import Iterable
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
GUIDE: dict[str, Any] = {"color": "0.6", "linewidth": 0.8, "zorder": 1}

# A longer legend would hide the picture.
_LONGEST_LEGEND = 20


def axes_or_new(ax: Axes | None) -> Axes:
    """The given axes, or those of a new figure."""
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def colours(count: int) -> list[Any]:
    """The style's own colours if it has enough, else evenly spaced hues."""
    cycle = mpl.rcParams["axes.prop_cycle"].by_key().get("color", [])
    if count <= len(cycle):
        return cycle[:count]
    return list(mpl.colormaps["turbo"](np.linspace(0.05, 0.95, count)))


def read_names(argument: str, names: Iterable[Any] | None, count: int, stem: str) -> list[str]:
    """A name for each of `count` things: the given ones as text, or numbered ones."""
    texts = [f"{stem} {i}" for i in range(count)] if names is None else list(map(str, names))
    if len(texts) != count:
        raise ValueError(f"{argument} has {len(texts)} names, but {count} are needed.")
    return texts


def add_legend(ax: Axes) -> None:
    """List what has a label. matplotlib would drop `_name`, and read `$5 to $9` as a formula."""
    handles = [
        artist
        for artist in (*ax.collections, *ax.lines, *ax.patches)
        if artist.get_label() and not str(artist.get_label()).startswith(("_child", "_nolegend"))
    ]
    if 0 < len(handles) <= _LONGEST_LEGEND:
        legend = ax.legend(handles, [""] * len(handles), fontsize="small")
        for text, handle in zip(legend.get_texts(), handles, strict=True):
            text.set(text=handle.get_label(), **PLAIN)
