"""The quantities of a table of counts that correspondence analysis decomposes."""

from typing import Any

from jaxtyping import Array, ArrayLike, Float

from .._backend import dispatched, is_eager, xp
from .._core.running import raise_data_error
from .._data.inputs import as_array, readable, require_shape, rows_of
from .._data.limits import require_room
from .._data.rows import Block
from .._data.schema import NON_NEGATIVE, Schema
from .._numerics.guarded import positive_or_one


def cross_coefficients(table: Float[ArrayLike, "rows columns"]) -> Float[Array, "rows rows"]:
    """`Gamma = J R^-1 J'`, where `J` is the table over its total and `R` holds its column sums.

    `Gamma[i, j]` is the chance that two cases drawn from one column are in rows `i` and `j`.

    Example:
        ```python
        gamma = lj.cross_coefficients([[20, 5, 5], [5, 20, 5], [2, 8, 30]])
        ```
    """
    counts = _read(table)
    alternative = "CorrespondenceAnalysis gives their leading axes without them."
    require_room("The cross coefficients", (len(counts), len(counts)), alternative)
    return _cross_coefficients(counts)


def deviations(table: Float[ArrayLike, "rows columns"]) -> Float[Array, "rows columns"]:
    """`q[i, k] = (P(row i | column k) - P(row i)) / P(row i)`; 0 in an empty row or column.

    Example:
        ```python
        q = lj.deviations([[20, 5, 5], [5, 20, 5], [2, 8, 30]])
        ```
    """
    return _deviations(_read(table))


def _read(table: Any) -> Any:
    counts = as_array("table", table)
    require_shape("table", counts, (None, None), "(rows, columns)")
    if not counts.size:
        raise ValueError(f"table has shape {counts.shape}, but must not be empty.")
    if is_eager():
        raise_data_error(Schema(counts.shape[1], None, NON_NEGATIVE), rows_of(Block(counts)))
        if not readable(counts).any():
            raise ValueError("Every count in the table is zero.")
    return counts


def _joint(counts: Array) -> Array:
    counts = xp.asarray(counts, float)
    return counts / counts.sum() * xp.where(NON_NEGATIVE.contains(counts).all(), 1, xp.nan)


@dispatched
def _cross_coefficients(counts: Array) -> Array:
    joint = _joint(counts)
    return (joint / positive_or_one(joint.sum(0))) @ joint.T


@dispatched
def _deviations(counts: Array) -> Array:
    joint = _joint(counts)
    p, r = joint.sum(1, keepdims=True), joint.sum(0)
    return xp.where((p == 0) | (r == 0), 0, joint / positive_or_one(r) / positive_or_one(p) - 1)
