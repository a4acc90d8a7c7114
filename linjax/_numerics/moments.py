"""The moments engine: one pass gives mergeable class counts, means and scatter.

Each block is centred on its class means, by the corrected two-pass algorithm, and blocks merge by
Chan's formula. So sorted classes, large offsets and extreme units all keep their digits.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jaxtyping import Array, Float, Int

from .._backend import (
    add_at,
    grouped_sum,
    is_host,
    known,
    rounded,
    segment_max,
    segment_sum,
    stop_gradient,
    xp,
)
from .._data.design import Design, combine, gram, is_sparse, project, scale_rows
from .._data.limits import require_room
from .._data.rows import AbstractRows, Block
from .guarded import positive_or_one

Scatter = Literal["pooled", "per_class", "diagonal"]

# Past this many classes, adding each row to its class beats a product with class indicators.
_MANY_CLASSES = 64
# Up to this many classes, a product with indicators looks up a table more quickly than XLA gathers.
_FEW_CLASSES = 16
# How many roundings the mean of a block's rows may be off by.
_SUM_ROUNDINGS = 1024
# A column of this size, or of its inverse, has sums of squares that are far from overflow.
_MODERATE = 2.0**30


class Targets(NamedTuple):
    """Means of some targets, and their centred sums of products with themselves and features."""

    mean: Float[Array, " targets"]
    squares: Float[Array, " targets"]
    products: Float[Array, "targets features"]


class Sums(NamedTuple):
    """The sufficient statistics of some rows.

    A class's mean is `anchor + residual`, where the residual is the anchor's error. `scatter` is
    about the class means, in multiples of `unit`: a power of two, or 0 for a column of zeros.
    It is (1, d, d) when pooled, (K, d, d) for each class, and (K, d) when diagonal.
    """

    counts: Float[Array, " classes"]
    anchor: Float[Array, "classes features"]
    residual: Float[Array, "classes features"]
    unit: Float[Array, " features"]
    scatter: Float[Array, "..."]
    targets: Targets | None = None

    @property
    def total_weight(self) -> Float[Array, ""]:
        return self.counts.sum()

    @property
    def priors(self) -> Float[Array, " classes"]:
        return self.counts / self.total_weight

    @property
    def means(self) -> Float[Array, "classes features"]:
        return self.anchor + self.residual

    def centred(self) -> tuple[Float[Array, " features"], Float[Array, "classes features"]]:
        """The grand mean, and each class's mean less it (0 for a class with no rows)."""
        if len(self.counts) == 1:
            return self.means[0], xp.zeros_like(self.residual)
        origin = self.anchor[xp.argmax(self.counts)]
        present = (self.counts != 0)[:, None]
        relative = xp.where(present, (self.anchor - origin) + self.residual, 0)
        shift = self.priors @ relative
        return origin + shift, xp.where(present, relative - shift, 0)

    def rescaled(self, inverse_scale: Float[Array, " features"]) -> Float[Array, "..."]:
        """The scatter of the features times `inverse_scale`."""
        ratio = positive_or_one(self.unit) * inverse_scale
        if known(((ratio == 1) | (self.unit == 0)).all()):
            return self.scatter
        # One factor at a time: their product may overflow where the scatter is 0.
        return (self.scatter * ratio) * (ratio if self.scatter.ndim == 2 else ratio[:, None])

    def spread(self) -> Float[Array, " features"]:
        """Each feature's pooled standard deviation within classes, without derivatives."""
        squares = self.scatter if self.scatter.ndim == 2 else xp.diagonal(self.scatter, 0, 1, 2)
        spread = positive_or_one(self.unit) * xp.sqrt(squares.sum(0) / self.total_weight)
        return stop_gradient(spread)

    def stored(self) -> "Sums":
        """The same sums, with anchors that lose nothing when they are given to a user."""
        anchor = rounded(self.anchor)
        return self._replace(anchor=anchor, residual=self.residual + (self.anchor - anchor))


def class_sums(rows: AbstractRows, num_classes: int, scatter: Scatter = "pooled") -> Sums:
    """The sums of rows with integer labels. One class stands for no labels at all."""
    _require_room(rows.width, num_classes, scatter)
    if rows.sparse and scatter == "diagonal":
        return rows.reduce(lambda block: _sparse_sums(block, num_classes), merge)
    return rows.densified().reduce(lambda block: _block_sums(block, num_classes, scatter), merge)


def target_sums(
    rows: AbstractRows, targets: Callable[[Block], Array], scatter: Scatter = "pooled"
) -> Sums:
    """The sums of all rows as one class, with those of `targets(block)`: (targets, rows)."""
    _require_room(rows.width, 1, scatter)
    return rows.densified().reduce(lambda b: _block_sums(b, 1, scatter, targets(b)), merge)


def _require_room(width: int, num_classes: int, scatter: Scatter) -> None:
    if scatter != "diagonal":
        shape = (num_classes, width, width) if scatter == "per_class" else (width, width)
        alternative = "Use LogisticRegression or GaussianNaiveBayes, which need no such matrix."
        require_room("The scatter of the features", shape, alternative)


def power_of_two(x: Array) -> Array:
    """The largest power of two up to `x`, or 0: `x` with its mantissa cleared."""
    mantissa = xp.finfo(x.dtype).nmant
    return (stop_gradient(x).view(f"int{8 * x.itemsize}") >> mantissa << mantissa).view(x.dtype)


def labels(block: Block, num_classes: int) -> Int[Array, " rows"]:
    """The block's labels, which for one class are all 0."""
    return block.y if num_classes > 1 else xp.zeros(block.x.shape[0], int)


def own(table: Float[Array, "classes ..."], y: Int[Array, " rows"]) -> Array:
    """Each row's entry of a table of classes."""
    if len(table) == 1:
        return xp.broadcast_to(table, (len(y), *table.shape[1:]))
    if len(table) <= _FEW_CLASSES and not is_host():
        return (y[:, None] == xp.arange(len(table))).astype(table.dtype) @ table
    return xp.take(table, y, 0, mode="clip")


def class_totals(x: Design, y: Int[Array, " rows"], weight: Array, classes: int) -> Array:
    """The weighted sum of each class's rows."""
    if is_sparse(x):
        return add_at(
            (classes, x.shape[1]), (x.by_row(y), _column_of(x)), scale_rows(x, weight).entries
        )
    if classes > _MANY_CLASSES:
        return segment_sum(scale_rows(x, weight), y, classes)
    return combine((y == xp.arange(classes)[:, None]) * weight, x)


def _column_of(x: Design) -> Int[Array, " entries"]:
    return x.by_column(xp.arange(x.shape[1]))


def class_counts(y: Int[Array, " rows"], weight: Array, classes: int) -> Float[Array, " classes"]:
    """Each class's total weight."""
    if is_host() or classes > _MANY_CLASSES:
        return segment_sum(weight, y, classes)
    return ((y == xp.arange(classes)[:, None]) * weight).sum(1)  # Unlike a scatter, a tree of sums.


def _block_sums(block: Block, classes: int, scatter: Scatter, targets: Any = None) -> Sums:
    x, y, weight = block.x, labels(block, classes), block.weight
    counts = class_counts(y, weight, classes)
    divisor = positive_or_one(counts)[:, None]
    anchor = _anchors(*stop_gradient((x, y, weight, counts)))
    z = x - own(anchor, y)
    unit = _units(stop_gradient(z), anchor)
    if not known(((unit == 0) | (unit == 1)).all()):
        z = z * (1 / positive_or_one(unit))
    shift = class_totals(z, y, weight, classes) / divisor
    if scatter == "diagonal":
        squares = class_totals(z * z, y, weight, classes) - counts[:, None] * shift * shift
        squares = xp.where(squares < 0, 0, squares)
    elif scatter == "pooled":
        squares = (gram(z, weight) - gram(shift, counts))[None]
    else:
        squares = class_grams(z, y, weight, classes)
        squares = squares - counts[:, None, None] * shift[:, :, None] * shift[:, None, :]
    sums = Sums(counts, anchor, shift * positive_or_one(unit), unit, squares)
    if targets is None:
        return sums
    mean = (targets * weight).sum(1, keepdims=True) / divisor
    centred = targets - mean.astype(x.dtype)
    weighted = centred * weight
    products = (combine(weighted, z) - weighted.sum(1)[:, None] * shift) * positive_or_one(unit)
    return sums._replace(targets=Targets(mean[:, 0], (weighted * centred).sum(1), products))


def _anchors(x: Array, y: Array, weight: Array, counts: Array) -> Float[Array, "classes features"]:
    """The class means, up to rounding; and exactly, in a column that is constant in the class.

    Where a mean is within its own rounding error of one of the class's rows, the row stands in.
    """
    classes = len(counts)
    shares = (weight / own(positive_or_one(counts), y)).astype(x.dtype)
    means = class_totals(x, y, shares, classes)
    position = xp.where(weight > 0, xp.arange(len(x)), 0).astype(x.dtype)
    row = x[xp.maximum(segment_max(position, y, classes), 0).astype(int)]
    rounding = _SUM_ROUNDINGS * xp.finfo(x.dtype).eps * xp.abs(means)
    return xp.where(xp.abs(row - means) <= rounding, row, means)


def _units(z: Array, anchor: Array) -> Float[Array, " features"]:
    """A power of two near each column's size, or 1 if the size is moderate, or 0 if it is 0.

    An irregular combination of the rows shows their size in one product; a maximum is far slower.
    """
    irregular = (2 + xp.sin(xp.arange(len(z), dtype=z.dtype) ** 2)) / (3 * len(z))
    size = xp.maximum(xp.abs(combine(irregular[None], z)[0]), xp.abs(anchor).max(0))
    return xp.where((size < _MODERATE) & (size > 1 / _MODERATE), 1, power_of_two(size))


def _sparse_sums(block: Block, classes: int) -> Sums:
    """Diagonal sums, from the stored entries and from the weight of the zeros that are not."""
    x, y, weight = block.x, labels(block, classes), block.weight
    counts = class_counts(y, weight, classes)[:, None]
    cells, stored = (x.by_row(y), _column_of(x)), x.by_row(weight)
    unit = power_of_two(
        xp.maximum(segment_max(xp.abs(stop_gradient(x.entries)), cells[1], x.shape[1]), 0)
    )
    z = x.entries / x.by_column(positive_or_one(unit))

    def total(values: Any) -> Float[Array, "classes features"]:
        return add_at((classes, x.shape[1]), cells, stored * values)

    means = total(z) / positive_or_one(counts)
    zeros = counts - total(xp.ones_like(z))
    squares = total((z - means[cells]) ** 2) + xp.where(zeros < 0, 0, zeros) * means * means
    anchor = stop_gradient(means)
    return Sums(counts[:, 0], anchor * unit, (means - anchor) * unit, unit, squares)


def class_grams(
    z: Array, y: Int[Array, " rows"], weight: Array, classes: int, factors: Any = None
) -> Float[Array, "classes features features"]:
    """Each class's weighted Gram matrix, of its rows times its entry of `factors` if given."""

    def of_class(k: Any, rows: Array, weights: Array) -> Array:
        return gram(rows if factors is None else project(factors[k], rows).T, weights)

    return grouped_sum(of_class, y, classes, z, weight)


def merge(a: Sums, b: Sums) -> Sums:
    """The sums of two sets of rows together."""
    counts = a.counts + b.counts
    share_a, share_b = (s.counts / positive_or_one(counts) for s in (a, b))
    anchor = xp.where((a.counts >= b.counts)[:, None], a.anchor, b.anchor)
    from_a, from_b = ((s.anchor - anchor) + s.residual for s in (a, b))
    residual = share_a[:, None] * from_a + share_b[:, None] * from_b
    harmonic = a.counts * share_b
    gap = from_b - from_a
    unit = xp.maximum(a.unit, b.unit)
    inverse = 1 / positive_or_one(unit)
    z = gap * inverse
    weighted = z * harmonic[:, None]
    if a.scatter.ndim == 2:
        scatter = weighted * z
    elif len(a.scatter) == len(counts):
        scatter = weighted[:, :, None] * z[:, None, :]
    else:
        scatter = (weighted.T @ z)[None]
    scatter += a.rescaled(inverse)
    scatter += b.rescaled(inverse)
    targets = None
    if a.targets is not None and b.targets is not None:
        step = b.targets.mean - a.targets.mean
        targets = Targets(
            share_a * a.targets.mean + share_b * b.targets.mean,
            a.targets.squares + b.targets.squares + harmonic * step * step,
            a.targets.products + b.targets.products + harmonic * step[:, None] * gap,
        )
    return Sums(counts, anchor, residual, unit, scatter, targets)
