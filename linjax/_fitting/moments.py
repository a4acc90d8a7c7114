"""Moments as users see them: the mergeable summary from which the closed forms are solved."""

from typing import Any, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from .._backend import (
    dispatched,
    is_eager,
    xp,
)
from .._core.model import require_choice, require_count
from .._core.running import raise_data_error, run
from .._data.inputs import as_design, read_rows, require_shape
from .._data.names import Names, column_names, listed
from .._data.rows import AbstractRows
from .._data.schema import Classes, Schema
from .._numerics import moments
from .._numerics.cholesky import diagonal
from .._numerics.moments import Scatter, Sums


@dispatched
def _merge(a: Sums, b: Sums) -> Sums:
    return moments.merge(a, b).stored()


def _measure(rows: AbstractRows, num_classes: int, scatter: Scatter) -> Sums:
    return moments.class_sums(rows, num_classes, scatter).stored()


class Moments(eqx.Module):
    """Class counts, means and scatter, from one pass. `a + b` is the moments of both data sets.

    Example:
        ```python
        moments = lj.Moments.of(X[:75], y[:75], 3) + lj.Moments.of(X[75:], y[75:], 3)
        model = lj.solve(lj.FisherDiscriminant(4, 3), moments).model
        ```
    """

    _sums: Sums
    scatter: Scatter = eqx.field(static=True)
    _names: Names | None = eqx.field(static=True, repr=False, default=None)

    @classmethod
    def of(
        cls,
        X: Any,
        y: Any,
        num_classes: int,
        *,
        sample_weight: Any = None,
        scatter: Scatter = "pooled",
    ) -> Self:
        """The moments of some rows, which need not cover every class.

        `scatter` is `"pooled"` (least squares, Fisher, LDA), `"per_class"` (every model) or
        `"diagonal"` (naive Bayes).
        """
        require_choice("scatter", scatter, ("pooled", "per_class", "diagonal"))
        classes, x = require_count("num_classes", num_classes, 2), as_design(X)
        require_shape("X", x, (None, None), "(rows, features)")
        schema = Schema(x.shape[1], Classes(classes))
        rows = read_rows(schema, x, y, sample_weight)
        sums = run(_measure, rows, classes, scatter)
        if is_eager() and not (np.isfinite(sums.counts).all() and np.isfinite(sums.residual).all()):
            raise_data_error(schema, rows)
        return cls(sums, scatter, column_names(X))

    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        if (self.scatter, self._sums.anchor.shape) != (other.scatter, other._sums.anchor.shape):
            raise ValueError(
                f"Moments merge only if alike, but one is {self.scatter} with (classes, features) "
                f"{self._sums.anchor.shape} and the other {other.scatter} with "
                f"{other._sums.anchor.shape}."
            )
        if self._names and other._names and self._names != other._names:
            raise ValueError(
                f"Moments merge only if alike, but one has the columns {listed(self._names)} "
                f"and the other {listed(other._names)}. Select them in one order."
            )
        return Moments(_merge(self._sums, other._sums), self.scatter, self._names or other._names)

    def __radd__(self, other: Any) -> "Moments":
        """Let the built-in `sum`, which starts at 0, merge moments."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    @property
    def counts(self) -> Float[Array, " classes"]:
        """Each class's total weight."""
        return self._sums.counts

    @property
    @dispatched
    def means(self) -> Float[Array, "classes features"]:
        """Each class's mean; zero for a class with no rows."""
        return xp.where(self.counts[:, None] == 0, 0, self._sums.means)

    @property
    @dispatched
    def within(self) -> Float[Array, "..."]:
        """The scatter about the class means: `(d, d)`, `(K, d, d)`, or `(K, d)` diagonals."""
        scatter = self._sums.rescaled(xp.ones_like(self._sums.unit))
        return scatter[0] if self.scatter == "pooled" else scatter

    @property
    @dispatched
    def between(self) -> Float[Array, "..."]:
        """The scatter of the class means, each counted for its rows: `(d, d)`, or the diagonal."""
        means = self._sums.centred()[1]
        weighted = means * self.counts[:, None]
        return (weighted * means).sum(0) if self.scatter == "diagonal" else weighted.T @ means

    @property
    @dispatched
    def total(self) -> Float[Array, "..."]:
        """The scatter about the grand mean: `(d, d)`, or the diagonal."""
        return self.between + (self.within if self.scatter == "pooled" else self.within.sum(0))

    def _as(self, scatter: Scatter) -> Sums:
        """The sums with a kind of scatter: their own, or any if they have one for each class."""
        if scatter == self.scatter:
            return self._sums
        each = self._sums.scatter
        pooled = scatter == "pooled"
        return self._sums._replace(scatter=each.sum(0, keepdims=True) if pooled else diagonal(each))
