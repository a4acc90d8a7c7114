"""The Ledoit-Wolf choice of how far to shrink a covariance toward its own diagonal."""

from jaxtyping import Array, Float

from .._backend import xp
from .._data.design import zeroed
from .._data.rows import AbstractRows, Block
from .classes import own
from .guarded import positive_or_one, root
from .moments import Sums, class_sums


def ledoit_wolf(rows: AbstractRows, num_classes: int, *, per_class: bool = False) -> Array:
    """The shrinkage of the pooled within-class covariance, or one for each class's.

    With `z` the standardised rows and `R` their correlations, it is the sampling variance of `R`,
    `(mean |z|^4 - |R|^2) / N`, over the squared distance of `R` from the identity.
    """
    rows = rows.densified()
    scatter = "diagonal" if rows.is_wide else "per_class" if per_class else "pooled"
    sums = class_sums(rows, num_classes, scatter)
    inverse, counts = _standardisation(sums, per_class=per_class)
    fourth = rows.sum(_fourth_powers, sums._replace(scatter=None), inverse)
    if rows.is_wide:
        squares = _kernel_squares(rows.whole(), sums, inverse, counts)
    else:
        squares = _matrix_squares(sums, inverse, counts)
    return _intensity(fourth, squares, inverse, counts, per_class=per_class)


def _standardisation(sums: Sums, *, per_class: bool) -> tuple[Array, Array]:
    """Each group's inverse standard deviations, in multiples of the unit, and its weight."""
    counts = sums.counts if per_class else sums.total_weight[None]
    squares = sums.squares if per_class else sums.squares.sum(0, keepdims=True)
    return root(counts[:, None] * (squares != 0) / positive_or_one(squares)), counts


def _standardised(block: Block, sums: Sums, inverse: Array) -> tuple[Array, Array]:
    """The standardised rows, and the weight of each in each group."""
    x, y = block.x, block.y
    anchor, residual, inverse = (
        a.astype(x.dtype)
        for a in (sums.anchor, sums.residual, inverse / positive_or_one(sums.unit))
    )
    member = (y == xp.arange(len(inverse))[:, None]) | (len(inverse) == 1)
    z = ((x - own(anchor, y)) - own(residual, y)) * own(inverse, y)
    return zeroed(block.weight == 0, z), member * block.weight


def _fourth_powers(block: Block, sums: Sums, inverse: Array) -> Float[Array, " groups"]:
    z, weight = _standardised(block, sums, inverse)
    return weight @ (z * z).sum(1) ** 2


def _matrix_squares(sums: Sums, inverse: Array, counts: Array) -> Float[Array, " groups"]:
    correlations = sums.scatter * inverse[:, None, :] * inverse[:, :, None]
    return ((correlations / positive_or_one(counts)[:, None, None]) ** 2).sum((1, 2))


def _kernel_squares(block: Block, sums: Sums, inverse: Array, counts: Array) -> Array:
    z, weight = _standardised(block, sums, inverse)
    share = weight / positive_or_one(counts)[:, None]
    return ((share @ (z @ z.T) ** 2) * share).sum(1)


def _intensity(
    fourth: Array, squares: Array, inverse: Array, counts: Array, *, per_class: bool
) -> Array:
    counts = positive_or_one(counts)
    variance, distance = (fourth / counts - squares) / counts, squares - (inverse != 0).sum(1)
    full = variance >= distance
    intensity = xp.where(full, 1, xp.maximum(variance, 0) / xp.where(full, 1, distance))
    return intensity if per_class else intensity[0]
