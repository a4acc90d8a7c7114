"""Names beside points, placed so that none covers another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.transforms import IdentityTransform

from ._drawing import PLAIN

# Lengths are in points. A name is tried in 16 directions, at each of these gaps from its point.
_GAPS = np.array([4, 9, 15, 22, 30, 40, 52, 66, 82, 100])
_ANGLES = np.arange(16) * np.pi / 8
_MARKER_RADIUS = 3
# More than a page has room for.
_MOST_NAMES = 300


class Labels(Artist):
    """Gives each name the nearest free place, with a line to its point if that is not adjacent.

    The places depend on the size of the axes, so they are found again at each drawing. Names go
    in the given order, and one that finds no room is hidden until the view is enlarged.
    """

    zorder = 2  # Before the names themselves are drawn.

    def __init__(
        self, ax: Axes, points: np.ndarray, names: Sequence[str], colours: Sequence[Any]
    ) -> None:
        super().__init__()
        self.ax, self.points = ax, points
        style = PLAIN | {"ha": "center", "va": "center", "fontsize": "small", "in_layout": False}
        self.texts = [
            ax.annotate(name, point, (0, 0), textcoords="offset points", color=colour, **style)
            for name, point, colour in zip(names[:_MOST_NAMES], points, colours, strict=False)
        ]
        self.lines = LineCollection([], linewidths=0.5, transform=IdentityTransform())
        self.lines.set_figure(ax.figure)
        ax.add_artist(self).set_in_layout(False)

    def draw(self, renderer: Any) -> None:
        unit = renderer.points_to_pixels(1)
        points, frame = self.ax.transData.transform(self.points) / unit, self.ax.bbox.extents / unit
        taken = np.hstack([points - _MARKER_RADIUS, points + _MARKER_RADIUS])
        if (legend := self.ax.get_legend()) is not None:
            taken = np.vstack([taken, legend.get_window_extent(renderer).extents / unit])
        lines, colours = [], []
        for text, point in zip(self.texts, points, strict=False):
            text.set_visible(True)
            size = np.asarray(text.get_window_extent(renderer).size) / unit
            in_view = (frame[:2] <= point).all() and (point <= frame[2:]).all()
            box = _free_box(point, size, taken, frame, points) if in_view else None
            if box is None:
                text.set_visible(False)
                continue
            text.xyann = tuple((box[:2] + box[2:]) / 2 - point)
            taken = np.vstack([taken, box])
            if _distances(box[None], point[None]).item() > _GAPS[:2].mean():
                lines.append(np.stack([point, np.clip(point, box[:2], box[2:])]) * unit)
                colours.append(text.get_color())
        self.lines.set(segments=lines, color=colours)
        self.lines.draw(renderer)


def _free_box(
    point: np.ndarray, size: np.ndarray, taken: np.ndarray, frame: np.ndarray, points: np.ndarray
) -> np.ndarray | None:
    """The best box of `size` near `point`, in `frame` and clear of those `taken`, if there is one.

    Boxes are rows of left, bottom, right and top.
    """
    directions = np.column_stack([np.sin(_ANGLES), np.cos(_ANGLES)])
    half = size / 2 + 1  # A point of margin.
    steps = (_GAPS[:, None, None] + half) * directions / np.abs(directions).max(1, keepdims=True)
    centres = point + steps.reshape(-1, 2)
    boxes = np.hstack([centres - half, centres + half])
    boxes = boxes[((boxes[:, :2] >= frame[:2]) & (boxes[:, 2:] <= frame[2:])).all(1)]
    overlaps = (boxes[:, None, :2] < taken[:, 2:]) & (boxes[:, None, 2:] > taken[:, :2])
    boxes = boxes[~np.any(overlaps.all(2), axis=1)]
    if not len(boxes):
        return None
    own, nearest = _distances(boxes, point[None])[:, 0], _distances(boxes, points)
    # A name that is as close to another point as to its own may be misread.
    rivals = (nearest < np.minimum(own, _GAPS[1])[:, None] + _MARKER_RADIUS).sum(1)
    return boxes[(own + _GAPS[0] * rivals).round(3).argmin()]


def _distances(boxes: np.ndarray, points: np.ndarray) -> np.ndarray:
    """From each box to each point."""
    return np.linalg.norm(np.clip(points, boxes[:, None, :2], boxes[:, None, 2:]) - points, axis=2)
