"""Sums over the rows of each class in a block, and look-ups by class."""

from typing import Any

from jaxtyping import Array, Float, Int

from .._backend import (
    add_at,
    grouped_sum,
    is_host,
    segment_sum,
    xp,
)
from .._data.design import Design, combine, gram, is_sparse, project, scale_rows
from .._data.rows import Block

# Past this many classes, adding each row to its class beats a product with class indicators.
_MANY_CLASSES = 64
# Up to this many classes, a product with indicators looks up a table more quickly than XLA gathers.
_FEW_CLASSES = 16


def labels(block: Block, num_classes: int) -> Int[Array, " rows"]:
    """The block's labels, which for one class are all 0."""
    return block.y if num_classes > 1 else xp.zeros(block.x.shape[0], int)


def targets(y: Array, num_classes: int, dtype: Any) -> Float[Array, "classes rows"]:
    """Labels as a row for each class: one-hot, or soft as they were given."""
    if y.ndim == 2:
        return y.T
    return (y == xp.arange(num_classes, dtype=y.dtype)[:, None]).astype(dtype)


def own(table: Float[Array, "classes ..."], y: Int[Array, " rows"]) -> Array:
    """Each row's entry of a table of classes."""
    if len(table) == 1:
        return xp.broadcast_to(table, (len(y), *table.shape[1:]))
    if len(table) <= _FEW_CLASSES and not is_host():
        return (y[:, None] == xp.arange(len(table))).astype(table.dtype) @ table
    return xp.take(table, y, 0, mode="clip")


def centred_on(means: Float[Array, "classes features"], x: Array, y: Int[Array, " rows"]) -> Array:
    """Each row less its class's entry of `means`, as a new array."""
    if len(means) == 1:
        return x - means.astype(x.dtype)
    z = own(-means.astype(x.dtype), y)
    z += x
    return z


def class_totals(x: Design, y: Int[Array, " rows"], weight: Array, classes: int) -> Array:
    """The weighted sum of each class's rows."""
    if is_sparse(x):
        return add_at((classes, x.shape[1]), x.cells(y), scale_rows(x, weight).entries)
    if classes > _MANY_CLASSES:
        return segment_sum(scale_rows(x, weight), y, classes)
    return combine((y == xp.arange(classes)[:, None]) * weight, x)


def class_counts(y: Int[Array, " rows"], weight: Array, classes: int) -> Float[Array, " classes"]:
    """Each class's total weight."""
    if is_host() or classes > _MANY_CLASSES:
        return segment_sum(weight, y, classes)
    return ((y == xp.arange(classes)[:, None]) * weight).sum(1)  # Unlike a scatter, a tree of sums.


def class_grams(
    z: Array, y: Int[Array, " rows"], weight: Array, classes: int, factors: Any = None
) -> Float[Array, "classes features features"]:
    """Each class's weighted Gram matrix, of its rows times its entry of `factors` if given."""

    def of_class(k: Any, rows: Array, weights: Array) -> Array:
        return gram(rows if factors is None else project(factors[k], rows).T, weights)

    return grouped_sum(of_class, y, classes, z, weight)
