"""Correspondence analysis: one map of the rows and the columns of a table of counts."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._backend import as_result, dispatched, epsilon, float_dtype, scan, xp
from .._core.keywords import read_keywords
from .._core.model import AbstractModel, Options, replace, require_components, require_count
from .._core.running import per_row
from .._core.solution import Solution, Status, conclude, data_status, first_of
from .._data.design import Design
from .._data.inputs import as_design, is_batches, read_rows, require_shape
from .._data.limits import require_room
from .._data.names import aligned
from .._data.rows import AbstractRows
from .._data.schema import NON_NEGATIVE, Schema
from .._numerics import tables
from .._numerics.guarded import positive_or_one, root
from .._numerics.lobpcg import MAX_STEPS
from .._numerics.profiles import inverse_root, low_rank_loss, principal, signs
from .._numerics.tables import Span, Table

# Rows carry their positions as floats, and float32 counts exactly up to here.
_MAX_ROWS = 2**24


class Points(eqx.Module):
    """The rows of a table, or its columns, as points on the axes.

    Attributes:
        coordinates: Principal coordinates, whose variance on each axis is its eigenvalue.
        scores: Standard coordinates, whose variance is 1.
        masses: Each point's share of the table's total.
        inertias: Each point's mass times its squared chi-square distance from the origin.
    """

    coordinates: Float[Array, "points components"]
    scores: Float[Array, "points components"]
    masses: Float[Array, " points"]
    inertias: Float[Array, " points"]

    @classmethod
    def start(cls, size: int, count: int, key: PRNGKeyArray | None = None) -> Self:
        """A starting point. The low-rank loss has no gradient at zero, so it is a generic one."""
        start = (generic((size, count), key), np.zeros((size, count)), np.full(size, 1 / size))
        return cls(*as_result([*start, np.zeros(size)]))

    @property
    def _schema(self) -> Schema:
        """Of a point of the other kind, which has a count for each of these."""
        return Schema(self.masses.shape[-1], None, NON_NEGATIVE, sparse=True)

    @property
    @dispatched
    def contributions(self) -> Float[Array, "points components"]:
        """Each point's share of each axis's eigenvalue."""
        return self.masses[:, None] * self.scores**2

    @property
    @dispatched
    def squared_cosines(self) -> Float[Array, "points components"]:
        """Each axis's share of each point's inertia."""
        return (self.masses / positive_or_one(self.inertias))[:, None] * self.coordinates**2

    def _place(self, counts: Design) -> Float[Array, "others components"]:
        """The mean of these points' scores, by each other point's counts."""
        x, totals = tables.profiles(counts, self.masses)
        placed = tables.along(x, self.masses, self.scores.T * root(self.masses))
        return xp.where(totals == 0, 0, placed).T

    def _fit_of(self, counts: Design) -> Float[Array, "others components"]:
        distances = tables.squared_distances(tables.profiles(counts, self.masses)[0], self.masses)
        return self._place(counts) ** 2 / positive_or_one(distances)[:, None]


def generic(shape: tuple[int, int], key: PRNGKeyArray | None) -> Any:
    """Small random numbers: from `key`, or always the same ones."""
    if key is None:
        return np.random.default_rng(0).standard_normal(shape) / 4
    return jax.random.normal(key, shape, float_dtype()) / 4


class CorrespondenceAnalysis(AbstractModel):
    """Coordinates whose distances are the chi-square distances between the profiles of a table.

    `X` is the table of counts, dense or sparse, and there is no `y`. With `J` the table over its
    total, `P` and `R` the diagonal matrices of its margins `p` and `r`, and `C = J R^-1 J' - p p'`,
    the loss of the row coordinates `F` is `-2 tr(F'CF) + |F'PF|^2`. Empty rows and columns sit at
    the origin, and axes past the rank of the table are zero.

    Args:
        num_rows: The table's number of rows.
        num_columns: Its number of columns.
        num_components: How many axes to keep: at most one less than the smaller of the two.
        key: For a random starting point; without it the start is a fixed one.

    Attributes:
        rows: The rows as `Points`. `rows.coordinates` is `F`, the one leaf that is trained.
        columns: The columns as `Points`.
        eigenvalues: Each axis's inertia, the squared correlation of its row and column scores.

    Example:
        ```python
        table = np.array([[20, 5, 5], [5, 20, 5], [2, 8, 30]])
        model = lj.solve(lj.CorrespondenceAnalysis(3, 3, num_components=2), table).model
        rows, columns = model.row_coordinates(), model.column_coordinates()
        newcomer = model.row_coordinates([1, 1, 8])
        ```
    """

    rows: Points
    columns: Points
    eigenvalues: Float[Array, " components"]

    _keywords: ClassVar[Mapping[str, Any]] = {}

    def __init__(
        self,
        num_rows: int,
        num_columns: int,
        *,
        num_components: int,
        key: PRNGKeyArray | None = None,
    ) -> None:
        shape = require_count("num_rows", num_rows, 2), require_count("num_columns", num_columns, 2)
        if num_rows > _MAX_ROWS:
            raise ValueError(f"num_rows is past the limit of {_MAX_ROWS:,}. Merge similar rows.")
        count = require_components(num_components, min(shape) - 1, f"a table of shape {shape}")
        self.rows, self.columns = Points.start(shape[0], count, key), Points.start(shape[1], count)
        (self.eigenvalues,) = as_result([np.zeros(count)])

    @property
    def _schema(self) -> Schema:
        return self.columns._schema

    def _read(
        self, X: Any, y: Any, sample_weight: Any, keywords: Mapping[str, Any], fitting: bool = True
    ) -> tuple[AbstractRows, dict[str, Any]]:
        """Each row has parameters of its own, so it takes its position along as an offset."""
        if is_batches(X, y):
            raise TypeError(
                "CorrespondenceAnalysis has coordinates for each row, so it takes the table as one "
                "array, which may be sparse or memory-mapped, and not as batches."
            )
        checked = read_keywords(type(self).__name__, self._keywords, keywords)
        shape, names = (self.rows.masses.shape[-1], self._schema.width), self.feature_names
        table = X if hasattr(X, "shape") else as_design(X)
        if table.shape[:1] != shape[:1] or names is None:  # Named columns are found by name.
            require_shape("X", table, shape, f"{shape}: the model's num_rows and num_columns")
        position = np.arange(shape[0])
        rows = read_rows(
            self._schema, table, y, sample_weight, position, fitting=fitting, names=names
        )
        return rows, checked

    # The map

    @property
    @dispatched
    def total_inertia(self) -> Float[Array, ""]:
        """Chi-square over the table's total: the sum of all the eigenvalues, kept or not."""
        return self.columns.inertias.sum(-1)

    @property
    def row_masses(self) -> Float[Array, " rows"]:
        """Each row's share of the total."""
        return self.rows.masses

    @property
    def column_masses(self) -> Float[Array, " columns"]:
        """Each column's share of the total."""
        return self.columns.masses

    @property
    def row_scores(self) -> Float[Array, "rows components"]:
        """The rows' standard coordinates."""
        return self.rows.scores

    @property
    def column_scores(self) -> Float[Array, "columns components"]:
        """The columns' standard coordinates. The last one off centre is on the positive side."""
        return self.columns.scores

    @property
    def row_contributions(self) -> Float[Array, "rows components"]:
        """Each row's share of each axis's eigenvalue."""
        return self.rows.contributions

    @property
    def column_contributions(self) -> Float[Array, "columns components"]:
        """Each column's share of each axis's eigenvalue."""
        return self.columns.contributions

    def row_coordinates(self, rows: ArrayLike | None = None) -> Float[Array, "*rows components"]:
        """Principal coordinates of the fitted rows, or of `rows`: `(..., num_columns)` counts."""
        return self.rows.coordinates if rows is None else self._of_rows(Points._place, rows)

    def column_coordinates(
        self, columns: ArrayLike | None = None
    ) -> Float[Array, "*columns components"]:
        """The same for the fitted columns, or `columns`: `(..., num_rows)` counts, as `table.T`."""
        if columns is None:
            return self.columns.coordinates
        return self._of_columns(Points._place, columns)

    def row_squared_cosines(
        self, rows: ArrayLike | None = None
    ) -> Float[Array, "*rows components"]:
        """The share of each row's squared distance from the origin that lies along each axis."""
        return self.rows.squared_cosines if rows is None else self._of_rows(Points._fit_of, rows)

    def column_squared_cosines(
        self, columns: ArrayLike | None = None
    ) -> Float[Array, "*columns components"]:
        """The same for the fitted columns, or `columns`: `(..., num_rows)` counts, as `table.T`."""
        if columns is None:
            return self.columns.squared_cosines
        return self._of_columns(Points._fit_of, columns)

    def _of_rows(self, method: Callable[..., Array], rows: Any) -> Array:
        return per_row(method, self.columns, aligned(rows, self.feature_names))

    def _of_columns(self, method: Callable[..., Array], columns: Any) -> Array:
        counts, size = as_design(columns), self.rows._schema.width
        meaning = f"(..., {size}), with each column's counts along the last axis, as in table.T"
        require_shape("columns", counts, (..., size), meaning)
        return per_row(method, self.rows, counts)

    def row_distances(self) -> Float[Array, "rows rows"]:
        """The squared distances between rows. With all the axes, their chi-square distances."""
        size = len(self.rows.masses)
        require_room("The distances", (size, size), "Take those you need from row_coordinates().")
        return _squared_distances(self.rows.coordinates)

    # The loss

    def _loss(self, rows: AbstractRows) -> Float[Array, ""]:
        cross, gram = Table.of(rows).products(self.rows.coordinates)
        return low_rank_loss((cross**2).sum(), gram)

    def _trainable(self) -> Any:
        frozen = jax.tree.map(lambda _: False, self)
        return replace(frozen, rows=replace(frozen.rows, coordinates=True))

    # The exact solution

    def _solve(self, rows: AbstractRows, options: Options) -> Solution[Self]:
        table, limit = Table.of(rows), MAX_STEPS if options.max_steps is None else options.max_steps
        return self._on_axes(table, *table.leading_span(len(self.eigenvalues), limit))

    def _finish(self, rows: AbstractRows) -> Self:
        """The loss fixes `F` only up to a rotation."""
        table = Table.of(rows)
        cross = table.products(self.rows.coordinates)[0]
        return self._on_axes(table, principal(cross.T, len(cross)).left.T, 0, True).model

    def _on_axes(self, table: Table, span: Span, steps: Any, converged: Any) -> Solution[Self]:
        """The principal axes of the rows within an orthonormal `span`."""
        along, p, row_inertias = table.project(span)
        inertias = table.column_inertias()
        noise = epsilon() * xp.sqrt(1 + inertias.sum())
        eigenvalues, left, stretch, right = principal(along, len(span), noise, p)
        columns = span.T @ right * inverse_root(table.r)[:, None]
        rows, sign = xp.where(p[:, None] == 0, 0, left), signs(columns)
        model = replace(
            self,
            rows=Points(rows @ stretch * sign, rows * sign, p, row_inertias),
            columns=Points(columns @ stretch.T * sign, columns * sign, table.r, inertias),
            eigenvalues=eigenvalues,
        )
        status = data_status(
            table.weight[None] * (table.total != 0),
            xp.isfinite(table.total),
            otherwise=first_of((converged, Status.converged), otherwise=Status.max_steps),
        )
        return conclude(model, -(eigenvalues**2).sum(), status, steps)


@dispatched
def _squared_distances(points: Float[Array, "points axes"]) -> Float[Array, "points points"]:
    return scan(lambda _, point: (None, ((points - point) ** 2).sum(1)), None, points)[1]
