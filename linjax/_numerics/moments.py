"""The moments engine: one pass gives mergeable class counts, means and scatter.

Each block is centred on one of its own rows for each class and scaled by powers of two, and blocks
merge by Chan's formula. So sorted classes, large offsets and extreme units all keep their digits.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from .limits import require_room
from .rows import COARSE_ROWS, AbstractRows, Block
from .tracing import positive_or_one, root

Scatter = Literal["pooled", "per_class", "diagonal"]

# Past this many classes, adding each row to its class beats a product with class indicators.
_MANY_CLASSES = 64
# Past this many features, the rounding errors of the means add up to enough to be worth removing.
_MANY_FEATURES = 24


class Targets(NamedTuple):
    """Means of some targets, and their centred sums of products with themselves and features."""

    mean: Float[Array, " targets"]
    squares: Float[Array, " targets"]
    products: Float[Array, "targets features"]


class Sums(NamedTuple):
    """The sufficient statistics of some rows.

    A class's mean is `anchor + residual`, where the anchor is a point among its rows. `scatter` is
    about the class means, in multiples of `unit`, which is 0 for a column of zeros.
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
            return self.means[0], jnp.zeros_like(self.residual)
        origin = self.anchor[jnp.argmax(self.counts)]
        present = (self.counts != 0)[:, None]
        relative = jnp.where(present, (self.anchor - origin) + self.residual, 0)
        shift = self.priors @ relative
        return origin + shift, jnp.where(present, relative - shift, 0)

    def rescaled(self, inverse_scale: Float[Array, " features"]) -> Float[Array, "..."]:
        """The scatter of the features times `inverse_scale`."""
        ratio = positive_or_one(self.unit) * inverse_scale
        # One factor at a time: their product may overflow where the scatter is 0.
        return (self.scatter * ratio) * (ratio if self.scatter.ndim == 2 else ratio[:, None])

    def spread(self) -> Float[Array, " features"]:
        """Each feature's pooled standard deviation within classes, without derivatives."""
        squares = self.scatter if self.scatter.ndim == 2 else jnp.diagonal(self.scatter, 0, 1, 2)
        spread = positive_or_one(self.unit) * jnp.sqrt(squares.sum(0) / self.total_weight)
        return lax.stop_gradient(spread)


def class_sums(rows: AbstractRows, num_classes: int, scatter: Scatter = "pooled") -> Sums:
    """The sums of rows with integer labels. One class stands for no labels at all."""
    _require_room(rows.width, num_classes, scatter)
    least = COARSE_ROWS * (scatter == "per_class")
    return rows.reduce(_ClassSums(num_classes, scatter), merge, least=least)


def target_sums(rows: AbstractRows, targets: Partial, scatter: Scatter = "pooled") -> Sums:
    """The sums of all rows as one class, with those of `targets(block)`: (targets, rows)."""
    _require_room(rows.width, 1, scatter)
    return rows.reduce(_target_sums, merge, _ClassSums(1, scatter), targets)


def _require_room(width: int, num_classes: int, scatter: Scatter) -> None:
    if scatter != "diagonal":
        shape = (num_classes, width, width) if scatter == "per_class" else (width, width)
        alternative = "Use LogisticRegression or GaussianNaiveBayes, which need no such matrix."
        require_room("The scatter of the features", shape, alternative)


def gram(z: Float[Array, "rows features"]) -> Float[Array, "features features"]:
    """`z' z`. For many features, by panels, so that most of one triangle is never computed."""
    width = z.shape[1]
    if width < 256:
        return z.T @ z
    half = width // 2 // 16 * 16
    left, right = z[:, :half], z[:, half:]
    corner = left.T @ right
    return jnp.block([[gram(left), corner], [corner.T, gram(right)]])


def combine(
    coefficients: Float[Array, "sums rows"], z: Float[Array, "rows features"]
) -> Float[Array, "sums features"]:
    """`coefficients @ z`. XLA's CPU kernel for a single sum walks `z` by columns: avoid it."""
    if len(coefficients) == 1:
        return (coefficients.T * z).sum(0, keepdims=True)
    return coefficients @ z


def project(
    weight: Float[Array, "outputs features"], z: Float[Array, "rows features"]
) -> Float[Array, "outputs rows"]:
    """`weight @ z.T`, which for a single output XLA would compute from a transposed copy."""
    if len(weight) == 1:
        return (z @ weight[0])[None]
    return (z @ weight.T).T if z.shape[0] == 1 else weight @ z.T  # One row is likely under `vmap`.


def power_of_two(x: Array) -> Array:
    """The largest power of two up to `x`, or 0: `x` with its mantissa cleared."""
    mantissa = jnp.finfo(x.dtype).nmant
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), jnp.dtype(f"int{8 * x.itemsize}"))
    return lax.bitcast_convert_type(bits >> mantissa << mantissa, x.dtype)


def _class_means(
    x: Float[Array, "rows features"], y: Int[Array, " rows"], weight: Array, num_classes: int
) -> tuple[Array, Array, Array, Array, Array]:
    """Counts, anchors (a heaviest row of each class), residuals, units, and `x` less anchors."""
    position, heaviness = jnp.arange(len(x), dtype=x.dtype), lax.stop_gradient(weight)
    many = num_classes > _MANY_CLASSES
    member = jnp.where(y == jnp.arange(num_classes)[:, None], weight, 0)
    if many:
        counts = jax.ops.segment_sum(weight, y, num_classes)
        heaviest = heaviness == jax.ops.segment_max(heaviness, y, num_classes)[y]
        index = jax.ops.segment_max(jnp.where(heaviest, position, 0), y, num_classes).clip(0)
    else:
        counts = member.sum(1)
        index = jnp.where(member == member.max(1, keepdims=True), position, 0).max(1)
    # XLA turns a gather of one row into a slice that it repeats inside every loop: take one more.
    index = jnp.append(lax.stop_gradient(index), 0).astype(jnp.int32)
    anchor = lax.stop_gradient(x.at[index].get(mode="promise_in_bounds"))[:-1]
    shifted = jnp.where((weight == 0)[:, None], 0, x - own(anchor, y))
    # A unit need only be right to a few powers of ten. An irregular combination of the rows shows
    # their size for the price of one more row in a product; their maximum would take a pass.
    probe = np.random.default_rng(0).uniform(0.5, 1, (1, len(x))).astype(x.dtype) / len(x)
    if many:
        totals = _class_totals(shifted, y, weight, num_classes)
        size = combine(jnp.asarray(probe), shifted)[0]
    else:
        products = jnp.concatenate([member, probe]) @ shifted
        totals, size = products[:-1], products[-1]
    unit = power_of_two(jnp.maximum(jnp.abs(size), jnp.abs(anchor).max(0)))
    return counts, anchor, totals / positive_or_one(counts)[:, None], unit, shifted


def own(table: Float[Array, "classes ..."], y: Int[Array, " rows"]) -> Array:
    """Each row's entry of a table of classes."""
    if len(table) == 1:
        return jnp.broadcast_to(table, (len(y), *table.shape[1:]))
    if len(table) <= 16:  # Exact, and unlike a gather of short rows it is vectorised.
        return jax.nn.one_hot(y, len(table), dtype=table.dtype) @ table
    return table.at[y].get(mode="promise_in_bounds", wrap_negative_indices=False)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _ClassSums:
    num_classes: int
    scatter: Scatter

    def __call__(self, block: Block) -> Sums:
        return self.with_rows(block)[0]

    def with_rows(self, block: Block) -> tuple[Sums, Float[Array, "rows features"]]:
        """The block's sums, and its rows centred, scaled and times the roots of their weights."""
        x, weight, classes = block.x, block.weight, self.num_classes
        y = block.y if classes > 1 else jnp.zeros(len(x), jnp.int32)
        counts, anchor, residual, unit, shifted = _class_means(x, y, weight, classes)
        z = (shifted - own(residual, y)) * (1 / positive_or_one(unit)) * root(weight)[:, None]
        if self.scatter == "pooled":
            scatter = gram(z)[None]
        elif self.scatter == "per_class":
            scatter = class_grams(z, y, classes)
        else:
            scatter = _class_totals(z * z, y, np.ones((), z.dtype), classes)
        sums = Sums(counts, anchor, residual, unit, scatter)
        if self.scatter != "diagonal" and classes > 1 and x.shape[1] > _MANY_FEATURES:
            sums = _recentred(sums, _class_totals(z, y, root(weight), classes))
        return sums, z


def _class_totals(z: Array, y: Int[Array, " rows"], weight: Any, classes: int) -> Array:
    if classes > _MANY_CLASSES:
        return jax.ops.segment_sum(z * jnp.reshape(weight, (-1, 1)), y, classes)
    return jnp.where(y == jnp.arange(classes)[:, None], weight, 0) @ z


def _recentred(sums: Sums, left: Float[Array, "classes features"]) -> Sums:
    """Anchor the means at themselves, and add what rounding `left` in the centred rows' totals."""
    anchor, residual = lax.stop_gradient((sums.anchor, sums.residual))
    mean = anchor + residual
    # Knuth's two-sum: the exact error of that addition.
    lost = (anchor - (mean - (mean - anchor))) + (residual - (mean - anchor))
    lost += lax.stop_gradient(left / positive_or_one(sums.counts)[:, None] * sums.unit)
    return sums._replace(anchor=mean, residual=(sums.residual - residual) + lost)


def class_grams(
    z: Float[Array, "rows features"], y: Int[Array, " rows"], classes: int, factors: Any = None
) -> Float[Array, "classes features features"]:
    """Each class's `gram`, of its rows times its entry of `factors` if there are any.

    The rows are sorted into short runs of one class each, so that each row enters one product.
    """
    size = len(z)
    run = min(max(size // (4 * classes), 1), 256)
    counts = jnp.bincount(y, length=classes)
    runs = -(-counts // run)
    owner = jnp.repeat(jnp.arange(classes), runs, total_repeat_length=size // run + classes)
    rank = (jnp.arange(len(owner)) - (runs.cumsum() - runs)[owner])[:, None] * run + jnp.arange(run)
    order = jnp.sort(y * size + jnp.arange(size)) % size
    index = order.at[(counts.cumsum() - counts)[owner, None] + rank].get(mode="clip")
    grouped = jnp.where((rank < counts[owner, None])[..., None], z[index], 0)

    def add_run(totals: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
        k, rows = item
        rows = rows if factors is None else rows @ factors[k].T
        return lax.dynamic_update_index_in_dim(totals, totals[k] + gram(rows), k, 0), None

    zeros = jnp.zeros_like(z, shape=(classes, z.shape[1], z.shape[1]))
    return lax.scan(add_run, zeros, (owner, grouped))[0]


def _target_sums(block: Block, measure: _ClassSums, targets: Partial) -> Sums:
    sums, z = measure.with_rows(block)
    t = targets(block)
    mean = (t * block.weight).sum(1) / positive_or_one(sums.counts)
    centred = (t - mean[:, None]) * root(block.weight)
    products = combine(centred, z) * positive_or_one(sums.unit)
    return sums._replace(targets=Targets(mean, (centred * centred).sum(1), products))


def merge(a: Sums, b: Sums) -> Sums:
    """The sums of two sets of rows together."""
    counts = a.counts + b.counts
    share_a, share_b = (s.counts / positive_or_one(counts) for s in (a, b))
    anchor = jnp.where((a.counts >= b.counts)[:, None], a.anchor, b.anchor)
    from_a, from_b = ((s.anchor - anchor) + s.residual for s in (a, b))
    residual = share_a[:, None] * from_a + share_b[:, None] * from_b
    harmonic = a.counts * share_b
    gap = jnp.where((harmonic == 0)[:, None], 0, from_b - from_a)
    unit = jnp.maximum(a.unit, b.unit)
    inverse = 1 / positive_or_one(unit)
    z = gap * inverse * root(harmonic)[:, None]
    if a.scatter.ndim == 2:
        between = z * z
    elif len(a.scatter) == len(counts):
        between = z[:, :, None] * z[:, None, :]
    else:
        between = gram(z)
    scatter = a.rescaled(inverse) + b.rescaled(inverse) + between
    targets = None
    if a.targets is not None and b.targets is not None:
        step = b.targets.mean - a.targets.mean
        targets = Targets(
            share_a * a.targets.mean + share_b * b.targets.mean,
            a.targets.squares + b.targets.squares + harmonic * step * step,
            a.targets.products + b.targets.products + harmonic * step[:, None] * gap,
        )
    return Sums(counts, anchor, residual, unit, scatter, targets)
