"""Pictures of a plane: the features' own, or one that a model has found."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from .._models.correspondence import CorrespondenceAnalysis
from .._models.multiple_correspondence import QuantificationIII
from ._drawing import GUIDE, PLAIN, add_legend, axes_or_new, colours, read_names

_MARKERS = "os^Dv<>"
_HATCHED: dict[str, Any] = {"edgecolor": "0.45", "linewidth": 0}


def decision_regions(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    class_names: Iterable[Any] | None = None,
    resolution: int = 400,
    ax: Axes | None = None,
) -> Axes:
    """Colour the plane by the predicted class, and hatch it where the model is `undecided`.

    Args:
        model: A fitted classifier of two features: a module, or one of `linjax.sklearn`.
        X: The rows to show, `(rows, 2)`. They set the limits, and a frame's columns name the axes.
        y: Their labels.
        class_names: A name for each class.
        resolution: The grid points along each axis.
        ax: Where to draw.

    Example:
        ```python
        from linjax import plot

        model = lj.solve(lj.FisherDiscriminant(2, 3), X[:, :2], y).model
        plot.decision_regions(model, X[:, :2], y)
        ```
    """
    points = np.asarray(X, float)
    if points.ndim != 2 or points.shape[1] != 2:
        raise ValueError(
            f"X has shape {points.shape}, but regions are drawn for (rows, 2). Fit the model on "
            "two columns, or use projection."
        )
    module, codes, names = _read_classes(model, y, class_names, len(points))
    shown = points[np.isfinite(points).all(1)]
    low, high = shown.min(0), shown.max(0)
    margin = np.where(high > low, 0.08 * (high - low), 1)
    mesh = np.meshgrid(*np.linspace(low - margin, high + margin, resolution).T)
    grid = np.stack(mesh, -1).reshape(-1, 2)
    # An estimator has its own precision, and may transform the features.
    apply = getattr(model, "_apply", lambda method, x: np.asarray(getattr(model, method)(x)))
    regions = apply("predict", grid)
    if hasattr(module, "undecided"):
        regions = np.where(apply("undecided", grid), -1, regions)

    ax, palette = axes_or_new(ax), colours(len(names))
    for k in np.unique(regions):
        inside = (regions == k).reshape(resolution, resolution).astype(float)
        if k < 0:
            ax.contourf(*mesh, inside, [0.5, 1.5], colors="none", hatches=["////"]).set(**_HATCHED)
            ax.add_patch(
                Rectangle(low, 0, 0, fill=False, hatch="////", label="undecided", **_HATCHED)
            )
        else:
            ax.contourf(*mesh, inside, [0.5, 1.5], colors=[to_rgba(palette[k], 0.18)])
        if not inside.all():
            ax.contour(*mesh, inside, [0.5], colors="0.35", linewidths=0.7)
    _scatter(ax, points, codes, names)
    if hasattr(X, "columns"):
        _name_axes(ax, list(map(str, X.columns)))
    add_legend(ax)
    return ax


def projection(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    components: Sequence[int] | None = None,
    class_names: Iterable[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Show rows on a model's axes: points on two of them, or histograms on one.

    Args:
        model: A fitted model with `transform` and `eigenvalues`, such as `FisherDiscriminant`.
        X: The rows.
        y: Their labels.
        components: The one or two axes to show, counted from 0. By default the leading ones.
        class_names: A name for each class.
        ax: Where to draw.

    Example:
        ```python
        from linjax import plot

        model = lj.solve(lj.FisherDiscriminant(4, 3), X, y).model
        plot.projection(model, X, y, class_names=["setosa", "versicolor", "virginica"])
        ```
    """
    if not hasattr(model, "transform"):
        raise TypeError(
            f"{type(model).__name__} has no axes to project on. Use FisherDiscriminant, or wrap a "
            "classifier that gives probabilities in NonlinearDiscriminant."
        )
    coordinates = np.asarray(model.transform(X))
    module, codes, names = _read_classes(model, y, class_names, len(coordinates))
    eigenvalues = np.asarray(module.eigenvalues)
    shown = _read_components(components, len(eigenvalues))
    points, ax = coordinates[:, shown], axes_or_new(ax)
    titles = [f"Axis {s + 1} (eigenvalue {eigenvalues[s]:.3g})" for s in shown]
    if len(shown) == 2:
        _scatter(ax, points, codes, names)
    else:
        _histograms(ax, points[:, 0], codes, names)
    _name_axes(ax, [*titles, "Rows"])
    add_legend(ax)
    return ax


def correspondence_map(
    model: CorrespondenceAnalysis | QuantificationIII,
    *,
    row_names: Iterable[Any] | None = None,
    column_names: Iterable[Any] | None = None,
    components: Sequence[int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a table's rows and columns together, both in principal coordinates.

    The distance between two rows, or two columns, is the part of their chi-square distance that
    lies in the axes shown. A row and a column share only a direction.

    Args:
        model: A fitted `CorrespondenceAnalysis`; or a `QuantificationIII`, which keeps only its
            columns: the categories of all the items, in order.
        row_names: A name for each row, such as a frame's `index`.
        column_names: A name for each column.
        components: The one or two axes to show, counted from 0. By default the leading ones.
        ax: Where to draw.

    Example:
        ```python
        from linjax import plot

        table = np.array([[20, 5, 5], [5, 20, 5], [2, 8, 30]])
        model = lj.solve(lj.CorrespondenceAnalysis(3, 3, num_components=2), table).model
        plot.correspondence_map(model, row_names="abc", column_names="xyz")
        ```
    """
    if isinstance(model, CorrespondenceAnalysis):
        sides = [("row", model.rows, row_names), ("column", model.columns, column_names)]
    elif isinstance(model, QuantificationIII) and row_names is None:
        sides = [("column", model.categories, column_names)]
    else:
        raise TypeError(
            "A map needs a CorrespondenceAnalysis, or a QuantificationIII and no row_names. For "
            "rows of data, use projection."
        )
    eigenvalues = np.asarray(model.eigenvalues)
    shown = _read_components(components, len(eigenvalues))
    ax = axes_or_new(ax)
    padding = ((0, 0), (0, 2 - len(shown)))
    places = [np.pad(np.asarray(side.coordinates)[:, shown], padding) for _, side, _ in sides]
    everything = np.concatenate(places)
    for (side, _, given), points, colour, marker in zip(
        sides, places, colours(2), "o^", strict=False
    ):
        names = read_names(f"{side}_names", given, len(points), side)
        ax.scatter(*points.T, color=colour, marker=marker, label=f"{side}s", zorder=3)
        for name, point in zip(names, points, strict=True):
            # A name goes on the side away from the nearest point; if level, a row's goes above.
            away = point - everything
            rise = away[np.argpartition((away**2).sum(1), 1)[:2], 1].sum()
            _name_point(ax, name, point, colour, above=rise > 0 if rise else side == "row")
    ax.axhline(0, **GUIDE)
    ax.axvline(0, **GUIDE)
    room = 0.1 * np.ptp(everything, axis=0).max()  # For the outermost names.
    ax.update_datalim([everything.min(0) - room, everything.max(0) + room])
    ax.autoscale_view()
    ax.set_aspect("equal", adjustable="datalim")
    shares = eigenvalues / (float(model.total_inertia) or 1)
    _name_axes(ax, [f"Axis {s + 1} ({shares[s]:.1%} of the inertia)" for s in shown])
    if len(sides) > 1:
        add_legend(ax)
    return ax


def _read_components(components: Sequence[int] | None, count: int) -> list[int]:
    shown = list(range(min(count, 2)) if components is None else components)
    if len(shown) not in (1, 2) or not all(0 <= s < count for s in shown):
        raise ValueError(f"components must be one or two axes from 0 to {count - 1}, not {shown}.")
    return shown


def _read_classes(
    model: Any, y: Any, class_names: Iterable[Any] | None, rows: int
) -> tuple[Any, np.ndarray | None, list[str]]:
    """The Equinox module, each row's class as an index, and the name of each class."""
    module, classes = getattr(model, "model_", model), getattr(model, "classes_", None)
    labels = None if y is None else np.asarray(y).ravel()
    if classes is None and hasattr(module, "num_classes"):
        classes = np.arange(module.num_classes)
    else:  # An estimator's own labels, or any grouping of the rows of a model without classes.
        classes = np.unique([] if labels is None else labels) if classes is None else classes
        class_names = classes if class_names is None else class_names
    names = read_names("class_names", class_names, len(classes), "class")
    if labels is None:
        return module, None, names
    if len(labels) != rows or not np.isin(labels, classes).all():
        raise ValueError(f"y must hold one of the labels {classes} for each of the {rows} rows.")
    return module, np.searchsorted(classes, labels), names


def _scatter(ax: Axes, points: np.ndarray, codes: np.ndarray | None, names: list[str]) -> None:
    size = np.clip(6000 / len(points), 4, 22)
    style: dict[str, Any] = {"s": size, "edgecolors": "white", "linewidths": size / 60, "zorder": 3}
    if codes is None:
        ax.scatter(*points.T, color="0.3", **style)
        return
    for k, (name, colour) in enumerate(zip(names, colours(len(names)), strict=True)):
        marker = _MARKERS[k % len(_MARKERS)]
        ax.scatter(*points[codes == k].T, color=colour, marker=marker, label=name, **style)


def _histograms(ax: Axes, values: np.ndarray, codes: np.ndarray | None, names: list[str]) -> None:
    count = int(np.clip(2 * len(values) ** 0.5, 10, 60))
    ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    edges = np.histogram_bin_edges(values[np.isfinite(values)], count)
    if codes is None:
        ax.stairs(np.histogram(values, edges)[0], edges, fill=True, color="0.5")
        return
    for k, (name, colour) in enumerate(zip(names, colours(len(names)), strict=True)):
        counts = np.histogram(values[codes == k], edges)[0]
        ax.stairs(counts, edges, fill=True, color=colour, alpha=0.6, label=name)


def _name_point(ax: Axes, name: str, point: Any, colour: Any, *, above: bool) -> None:
    offset, edge = ((0, 5), "bottom") if above else ((0, -5), "top")
    style = PLAIN | {"ha": "center", "va": edge, "color": colour, "fontsize": "small"}
    ax.annotate(name, point, offset, textcoords="offset points", **style)


def _name_axes(ax: Axes, titles: list[str]) -> None:
    for set_title, title in zip((ax.set_xlabel, ax.set_ylabel), titles, strict=False):
        set_title(title, **PLAIN)
