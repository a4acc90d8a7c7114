"""Pictures of a plane: the features' own, or one that a model has found."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from .._data.names import aligned
from .._data.names import column_names as names_of
from .._models.correspondence import CorrespondenceAnalysis
from .._models.multiple_correspondence import QuantificationIII
from .._models.quantification import QuantificationII
from ._drawing import GUIDE, add_legend, axes_or_new, colours, name_axes, read_names
from ._labels import Labels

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
    X = aligned(X, getattr(getattr(model, "model_", model), "feature_names", None))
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
    def apply(method: str, x: np.ndarray) -> np.ndarray:
        if model is module:
            return np.asarray(getattr(model, method)(x))
        return model._apply(method, model._prepared(x))

    regions = apply("predict", grid)
    if regions.ndim != 1 or regions.dtype.kind != "i":
        raise TypeError(f"{type(model).__name__} doesn't predict one class, so it has no regions.")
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
    name_axes(ax, list(names_of(X) or ()))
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
    name_axes(ax, [*titles, "Rows"])
    add_legend(ax)
    return ax


def correspondence_map(
    model: Any,
    *,
    row_names: Iterable[Any] | None = None,
    column_names: Iterable[Any] | None = None,
    item_names: Iterable[Any] | None = None,
    components: Sequence[int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a table's rows and columns together, both in principal coordinates.

    The distance between two rows, or two columns, is the part of their chi-square distance that
    lies in the axes shown. A row and a column share only a direction. Names never overlap: if
    room runs out, it goes to the points that contribute most to the axes.

    Args:
        model: A fitted `CorrespondenceAnalysis`; or a `QuantificationIII` or `QuantificationII`,
            which have only columns: the categories of all the items, in order. An estimator brings
            its own names.
        row_names: A name for each row, such as a frame's `index`.
        column_names: A name for each column.
        item_names: A name for each item, whose categories share a colour.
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
    module = getattr(model, "model_", model)
    coordinates, masses, sizes, notes = _map_of(module)
    if isinstance(module, CorrespondenceAnalysis):
        groups, names = ["rows", "columns"], _own_names(model, "row", row_names, sizes[0])
        column_names = module.feature_names if column_names is None else column_names
        names += _own_names(model, "column", column_names, sizes[1])
    elif row_names is None:
        item_names = module.feature_names if item_names is None else item_names
        groups = _own_names(model, "item", item_names, len(sizes))
        names = _own_names(model, "column", column_names, sum(sizes))
    else:
        raise TypeError("A map of items has no rows to name. For rows of data, use projection.")
    shown = _read_components(components, len(notes))
    points = np.pad(coordinates[:, shown], ((0, 0), (0, 2 - len(shown))))

    # The figure's area grows with the number of names, up to a width of 16 inches.
    ax = axes_or_new(ax, np.minimum(1.4 * len(points) ** 0.5, 16) * np.array([1, 0.75]))
    group, palette = np.repeat(np.arange(len(sizes)), sizes), colours(len(sizes))
    _scatter(ax, points, group, groups)
    ax.axhline(0, **GUIDE)
    ax.axvline(0, **GUIDE)
    room = 0.1 * np.ptp(points, axis=0).max()  # For the outermost names.
    ax.update_datalim([points.min(0) - room, points.max(0) + room])
    ax.autoscale_view()
    ax.set_aspect("equal", adjustable="datalim")
    name_axes(ax, [f"Axis {s + 1} ({notes[s]})" for s in shown])
    add_legend(ax, beside=True)
    order = np.argsort(-masses * (points**2).sum(1), kind="stable")
    Labels(ax, points[order], [names[i] for i in order], [palette[k] for k in group[order]])
    return ax


def _map_of(module: Any) -> tuple[np.ndarray, np.ndarray, Sequence[int], list[str]]:
    """The points' coordinates and masses, the size of each group, and a note on each axis."""
    if isinstance(module, QuantificationII) and not module.interactions:
        notes = [f"eigenvalue {value:.3g}" for value in np.asarray(module.eigenvalues)]
        scores, shares = np.asarray(module.category_scores), np.asarray(module.category_shares)
        return scores, shares, module.levels, notes
    if isinstance(module, CorrespondenceAnalysis):
        sides = module.rows, module.columns
        sizes = [len(side.masses) for side in sides]
    elif isinstance(module, QuantificationIII):
        sides, sizes = (module.categories,), module.levels
    else:
        raise TypeError(
            "A map needs a fitted CorrespondenceAnalysis, QuantificationIII, or QuantificationII "
            "without interactions. For rows of data, use projection."
        )
    shares = np.asarray(module.eigenvalues) / (float(module.total_inertia) or 1)
    coordinates = np.concatenate([side.coordinates for side in sides])
    masses = np.concatenate([side.masses for side in sides])
    return coordinates, masses, sizes, [f"{share:.1%} of the inertia" for share in shares]


def _own_names(model: Any, kind: str, given: Iterable[Any] | None, count: int) -> list[str]:
    """The names that were given, or else those that an estimator found in its frame."""
    names = getattr(model, f"{kind}_names_", None) if given is None else given
    return read_names(f"{kind}_names", names, count, kind)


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
    size = np.clip(12_000 / len(points), 4, 30)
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
