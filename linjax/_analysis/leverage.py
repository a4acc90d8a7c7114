"""The hat matrix of least squares, and its diagonal."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float

from .._backend import compiled, tracing
from .._core.running import report, run
from .._core.solution import Solution, conclude, sums_status
from .._data.inputs import as_array, read_rows, require_shape
from .._data.limits import require_room
from .._data.rows import AbstractRows, Block
from .._data.schema import Schema
from .._numerics import wide
from .._numerics.classes import own
from .._numerics.covariance import Blend
from .._numerics.moments import Sums, class_sums
from .._numerics.whitening import Whitening, whiten


class Frame(NamedTuple):
    """Coordinates with a covariance of `I`, and an origin for each class."""

    anchor: Float[Array, "classes features"]
    residual: Float[Array, "classes features"]
    scale: Float[Array, " features"]
    matrix: Float[Array, "features features"]
    total: Float[Array, ""]

    def vectors(self, differences: Float[Array, "count features"]) -> Array:
        """Differences of rows, in these coordinates."""
        return (differences / self.scale) @ self.matrix

    def coordinates(self, block: Block) -> Float[Array, "rows features"]:
        """The rows, each from its own origin."""
        y = block.y if len(self.anchor) > 1 else jnp.zeros(len(block.x), jnp.int32)
        return self.vectors((block.x - own(self.anchor, y)) - own(self.residual, y))

    def leverage(self, z: Float[Array, "rows features"]) -> Float[Array, " rows"]:
        """The leverage of rows with the coordinates `z`."""
        return (1 + (z * z).sum(1)) / self.total


def whitened_frame(rows: AbstractRows, sums: Sums, blend: Blend) -> Solution[Frame]:
    """The coordinates that whiten `blend`; NaN if the data is bad."""
    return _frame(sums._replace(scatter=None), whiten(rows, sums, blend, "density"))


@compiled
def _frame(sums: Sums, whitening: Whitening) -> Solution[Frame]:
    matrix = (whitening.factor[0] @ whitening.keep).T
    frame = Frame(sums.anchor, sums.residual, whitening.scale, matrix, sums.total_weight)
    return conclude(frame, jnp.zeros(()), sums_status(sums))


def narrowed(rows: AbstractRows) -> AbstractRows:
    """Fewer rows than features, rotated into their own span, which changes no fitted value."""
    return wide.in_own_span(rows)[0] if rows.is_wide else rows


def _each_row(rows: AbstractRows, function: Partial) -> tuple[Array, Solution[Frame]]:
    rows = narrowed(rows)
    frame = whitened_frame(rows, class_sums(rows, 1), Blend(0.0))
    return rows.map(function, frame.model), frame


def as_matrix(X: Any) -> Any:
    """Features for a function that has no model to give their number."""
    x = as_array("X", X)
    require_shape("X", x, (None, None), "(rows, features)")
    return x


def _measure(function: Any, x: Any) -> Array:
    schema = Schema(x.shape[1], None)
    rows = read_rows(schema, x, None)
    values, frame = run(_each_row, rows, Partial(function))
    report(frame, schema, rows)
    return values


@tracing
def _leverage(block: Block, frame: Frame) -> Float[Array, " rows"]:
    return jnp.minimum(frame.leverage(frame.coordinates(block)), 1)


@tracing
def _hat_root(block: Block, frame: Frame) -> Float[Array, "rows columns"]:
    z = jnp.pad(frame.coordinates(block), ((0, 0), (1, 0)), constant_values=1)
    return z / jnp.sqrt(frame.total)


def leverage(X: Any) -> Float[Array, " rows"]:
    """The diagonal of `hat_matrix(X)`, with no rows x rows array.

    A row's leverage is how much its own target moves its fitted value: from `1/n` to 1.

    Example:
        ```python
        most_influential = lj.leverage(X).argmax()
        ```
    """
    return jax.device_put(_measure(_leverage, as_matrix(X)))


def hat_matrix(X: Any) -> Float[Array, "rows rows"]:
    """`H = A (A'A)^+ A'`, where `A` is `X` beside a column of ones.

    `H @ t` is the least-squares fit to the targets `t`. `H` is symmetric and idempotent, and its
    trace is the rank of `A`: `features + 1` unless columns are collinear.

    Raises:
        ValueError: On more than 20,000 rows.

    Example:
        ```python
        fitted = lj.hat_matrix(X) @ np.eye(3)[y]
        ```
    """
    x = as_matrix(X)
    require_room("The hat matrix", (len(x), len(x)), "Use leverage for its diagonal.")
    root = _measure(_hat_root, x)
    return jax.device_put(tracing(lambda: root @ root.T)())
