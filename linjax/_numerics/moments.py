"""The moments engine: one pass gives mergeable class counts, means and scatter.

Each block is centred on its class means, by the corrected two-pass algorithm, and blocks merge by
Chan's formula. So sorted classes, large offsets and extreme units all keep their digits.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jaxtyping import Array, Float

from .._backend import (
    add_at,
    is_host,
    known,
    rounded,
    segment_max,
    stop_gradient,
    xp,
)
from .._data.design import combine, gram, is_sparse
from .._data.limits import require_room
from .._data.rows import AbstractRows, Block
from .cholesky import diagonal
from .classes import centred_on, class_counts, class_grams, class_totals, labels, own
from .guarded import positive_or_one

Scatter = Literal["pooled", "per_class", "diagonal"]

# How many roundings the mean of a block's rows may be off by.
_SUM_ROUNDINGS = 1024
# A column of this size, or of its inverse, has sums of squares that are far from overflow.
_MODERATE = 2.0**30
# A mean within this many standard deviations of 0 costs sums of squares less than a digit.
_NEAR_ZERO = 2
# Up to this share of stored entries, a sparse Gram matrix is quicker than BLAS's dense one.
_SPARSE_SHARE = 1 / 16
# In a block of `_MANY_ROWS` or more, `_FEW_ROWS` estimate the spread, to see if centring is needed.
_FEW_ROWS, _MANY_ROWS = 32, 1024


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
        """As a divisor: 1 if every row is deleted, so that the means over no rows are 0."""
        return positive_or_one(self.counts.sum())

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

    @property
    def squares(self) -> Float[Array, "groups features"]:
        """The diagonals of the scatter."""
        return self.scatter if self.scatter.ndim == 2 else diagonal(self.scatter)

    def spread(self) -> Float[Array, " features"]:
        """Each feature's pooled standard deviation within classes, without derivatives."""
        spread = positive_or_one(self.unit) * xp.sqrt(self.squares.sum(0) / self.total_weight)
        return stop_gradient(spread)

    def lost_in_rounding(self) -> Float[Array, "classes features"]:
        """Each class's mean less the mean as a model holds it, without derivatives."""
        return stop_gradient((self.anchor - rounded(self.means)) + self.residual)

    def stored(self) -> "Sums":
        """The same sums, with anchors that lose nothing when they are given to a user."""
        anchor = rounded(self.anchor)
        return self._replace(anchor=anchor, residual=self.residual + (self.anchor - anchor))


def class_sums(rows: AbstractRows, num_classes: int, scatter: Scatter = "pooled") -> Sums:
    """The sums of rows with integer labels. One class stands for no labels at all."""
    _require_room(rows.width, num_classes, scatter)
    if rows.sparse and scatter == "diagonal":
        return rows.reduce(lambda block: _sparse_sums(block, num_classes), merge)
    return _sums(rows, num_classes, scatter, lambda block: None)


def target_sums(
    rows: AbstractRows, targets: Callable[[Block], Array], scatter: Scatter = "pooled"
) -> Sums:
    """The sums of all rows as one class, with those of `targets(block)`: (targets, rows)."""
    _require_room(rows.width, 1, scatter)
    return _sums(rows, 1, scatter, targets)


def _sums(rows: AbstractRows, classes: int, scatter: Scatter, targets: Callable) -> Sums:
    """From the stored entries if they are few and need no centring, and else from dense blocks."""

    def of_block(block: Block) -> Sums:
        return _block_sums(block, classes, scatter, targets(block))

    if rows.sparse and scatter == "pooled" and is_host():
        entries, size = rows.sum(lambda block: (len(block.x.entries), len(block.x)))
        if entries < _SPARSE_SHARE * size * rows.width:
            sums = rows.reduce(of_block, merge)
            if _are_exact(sums, scatter):
                return sums
    return rows.densified().reduce(of_block, merge)


def _require_room(width: int, num_classes: int, scatter: Scatter) -> None:
    if scatter != "diagonal":
        shape = (num_classes, width, width) if scatter == "per_class" else (width, width)
        alternative = "Use LogisticRegression or GaussianNaiveBayes, which need no such matrix."
        require_room("The scatter of the features", shape, alternative)


def power_of_two(x: Array) -> Array:
    """The largest power of two up to `x`, or 0: `x` with its mantissa cleared."""
    mantissa = xp.finfo(x.dtype).nmant
    return (stop_gradient(x).view(f"int{8 * x.itemsize}") >> mantissa << mantissa).view(x.dtype)


def _block_sums(block: Block, classes: int, scatter: Scatter, targets: Any = None) -> Sums:
    x, y, weight = block.x, labels(block, classes), block.weight
    counts = class_counts(y, weight, classes)
    shares = (weight / own(positive_or_one(counts), y)).astype(x.dtype)
    means = class_totals(x, y, shares, classes)

    def about(anchor: Array, z: Array, shift: Array, unit: Array) -> Sums:
        """The sums, from rows `z` that are less `anchor`, in `unit`s, with class means `shift`."""
        squares = _scatter(z, y, weight, counts, shift, scatter)
        sums = Sums(counts, anchor, shift * positive_or_one(unit), unit, squares)
        return (
            sums if targets is None else sums._replace(targets=_targets(targets, z, weight, sums))
        )

    def about_zero() -> Sums:
        sums = about(0 * means, x, xp.asarray(means, float), xp.ones(x.shape[1]))
        return sums._replace(unit=1.0 * (sums.squares.any(0) | means.any(0)))

    if is_sparse(x):
        return about_zero()
    # Columns of moderate size whose means are near 0 need no centred copy. A few rows suggest that.
    few = slice(None, None, len(x) // _FEW_ROWS + 1)
    many = known(len(x) >= _MANY_ROWS)
    if many and _are_near_zero(means, ((x[few] - means[y[few]]) ** 2).mean(0)):
        sums = about_zero()
        if _are_exact(sums, scatter):
            return sums

    anchor = _anchors(*stop_gradient((x, y, weight, means)))
    z = centred_on(anchor, x, y)
    unit = _units(stop_gradient(z), anchor)
    if not known(((unit == 0) | (unit == 1)).all()):
        z *= 1 / positive_or_one(unit)
    return about(anchor, z, class_totals(z, y, shares, classes), unit)


def _are_exact(sums: Sums, scatter: Scatter) -> bool:
    """Whether sums that were taken about 0 have kept their digits."""
    sizes = sums.total_weight if scatter == "pooled" else positive_or_one(sums.counts)[:, None]
    return _are_near_zero(sums.means / 2, sums.squares / sizes)


def _are_near_zero(means: Array, variances: Array) -> bool:
    moderate = (variances < _MODERATE**2) & (variances > _MODERATE**-2)
    near = xp.abs(means) <= _NEAR_ZERO * xp.sqrt(variances)
    return known((near & (moderate | (variances == 0))).all())


def _scatter(
    z: Array, y: Array, weight: Array, counts: Array, means: Array, kind: Scatter
) -> Array:
    """The scatter of rows about their class means, which are small."""
    if kind == "pooled":
        return (gram(z, weight) - gram(xp.asarray(means, float), counts))[None]
    totals = counts[:, None] * means
    if kind == "per_class":
        return class_grams(z, y, weight, len(counts)) - totals[:, :, None] * means[:, None, :]
    squares = class_totals(z * z, y, weight, len(counts)) - totals * means
    return xp.where(squares < 0, 0, squares)


def _targets(targets: Float[Array, "targets rows"], z: Array, weight: Array, sums: Sums) -> Targets:
    mean = (targets * weight).sum(1) / positive_or_one(sums.counts)
    centred = targets - mean.astype(z.dtype)[:, None]
    weighted = centred * weight
    products = combine(weighted, z) * positive_or_one(sums.unit)
    products = products - weighted.sum(1)[:, None] * sums.residual
    return Targets(mean, (weighted * centred).sum(1), products)


def _anchors(x: Array, y: Array, weight: Array, means: Array) -> Float[Array, "classes features"]:
    """The class means, up to rounding; and exactly, in a column that is constant in the class.

    Where a mean is within its own rounding error of one of the class's rows, the row stands in.
    """
    position = xp.where(weight > 0, xp.arange(len(x)), 0).astype(x.dtype)
    row = x[xp.maximum(segment_max(position, y, len(means)), 0).astype(int)]
    rounding = _SUM_ROUNDINGS * xp.finfo(x.dtype).eps * xp.abs(means)
    return xp.where(xp.abs(row - means) <= rounding, row, means)


def _units(z: Array, anchor: Array) -> Float[Array, " features"]:
    """A power of two near each column's size, or 1 if the size is moderate, or 0 if it is 0.

    An irregular combination of the rows shows their size in one product; a maximum is far slower.
    """
    irregular = xp.sqrt(xp.arange(1, len(z) + 1, dtype=z.dtype)) / len(z) ** 1.5
    size = xp.maximum(xp.abs(combine(irregular[None], z)[0]), xp.abs(anchor).max(0))
    return xp.where((size < _MODERATE) & (size > 1 / _MODERATE), 1, power_of_two(size))


def _sparse_sums(block: Block, classes: int) -> Sums:
    """Diagonal sums, from the stored entries and from the weight of the zeros that are not."""
    x, y, weight = block.x, labels(block, classes), block.weight
    counts = class_counts(y, weight, classes)[:, None]
    cells, stored = x.cells(y), x.by_row(weight) * (x.entries != 0)
    largest = segment_max(xp.abs(stop_gradient(x.entries)), cells[1], x.shape[1])
    unit = power_of_two(xp.maximum(largest, 0))
    z = x.entries / x.by_column(positive_or_one(unit))

    def total(values: Any) -> Float[Array, "classes features"]:
        return add_at((classes, x.shape[1]), cells, stored * values)

    means = total(z) / positive_or_one(counts)
    zeros = counts - total(xp.ones_like(z))
    squares = total((z - means[cells]) ** 2) + xp.where(zeros < 0, 0, zeros) * means * means
    anchor = stop_gradient(means)
    return Sums(counts[:, 0], anchor * unit, (means - anchor) * unit, unit, squares)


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
