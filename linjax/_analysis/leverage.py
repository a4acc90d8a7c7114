"""The hat matrix of least squares, and its diagonal."""

from typing import Any

from jaxtyping import Array, Float

from .._backend import xp
from .._core.running import report, run
from .._core.solution import Solution
from .._data.inputs import as_design, read_rows, require_shape
from .._data.limits import require_room
from .._data.rows import AbstractRows, Block
from .._data.schema import Schema
from .._numerics import wide
from .frame import Frame, frame_of, moments


def leverage(X: Any) -> Float[Array, " rows"]:
    """The diagonal of `hat_matrix(X)`, with no rows x rows array.

    A row's leverage is how much its own target moves its fitted value: from `1/n` to 1.

    Example:
        ```python
        most_influential = lj.leverage(X).argmax()
        ```
    """
    return _measure(as_matrix(X), whole=False)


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
    return _measure(x, whole=True)


def as_matrix(X: Any) -> Any:
    """Features for a function that has no model to give their number."""
    x = as_design(X)
    require_shape("X", x, (None, None), "(rows, features)")
    return x


def narrowed(rows: AbstractRows, use_bias: bool = True) -> AbstractRows:
    """Fewer rows than features, rotated into their own span, which changes no fitted value."""
    if not rows.is_wide:
        return rows
    rows = rows.densified()
    block = rows.whole()
    if not use_bias:  # The span of the differences then has to reach the origin.
        block = Block(
            xp.pad(block.x, ((0, 1), (0, 0))), weight=xp.pad(block.weight, (0, 1), "maximum")
        )
    centred = wide.centred(block)
    narrow = wide.in_span(rows, centred.center * use_bias, wide.row_basis(centred))
    return narrow.retained()


def _measure(x: Any, *, whole: bool) -> Array:
    schema = Schema(x.shape[1], None)
    rows = read_rows(schema, x, None)
    values, frame = run(_hat, rows, whole)
    report(frame, schema, rows)
    return values


def _hat(rows: AbstractRows, whole: bool) -> tuple[Array, Solution[Frame]]:
    """The products of the rows' whitened terms, over the number of rows."""
    rows, size = narrowed(rows), rows.size
    found = frame_of(*moments(rows, 0.0, True, "density"))
    if whole:
        root = rows.map(lambda block, frame: frame.terms(block.x).T, found.model)
        return root @ (root.T / size), found
    squares = rows.map(lambda block, frame: (frame.terms(block.x) ** 2).sum(0), found.model)
    return xp.minimum(squares / size, 1), found
