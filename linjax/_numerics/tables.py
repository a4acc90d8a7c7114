"""Passes over a table of counts, a block of its rows at a time.

With `J` the table over its total, and `p` and `r` its margins, the standardised residuals are
`Z = (J - p r') / sqrt(p r')`. Their singular vectors are the axes of correspondence analysis.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._backend import compiled
from .._data.design import gram
from .._data.limits import require_room
from .._data.rows import AbstractRows, Block
from .guarded import root
from .profiles import inverse_root, leading, principal

Span = Float[Array, "columns axes"]

_SMALL_TABLE = 1 << 24


def for_several_passes(rows: AbstractRows) -> AbstractRows:
    """Convert the counts to floats once, and not in each pass, if the copy is small."""
    return rows.retained() if (rows.size or 0) * rows.width <= _SMALL_TABLE else rows


class Margin(NamedTuple):
    """The weighted total of each column, and the total of the sample weights."""

    totals: Float[Array, " columns"]
    weight: Float[Array, ""]

    @property
    def masses(self) -> Float[Array, " columns"]:
        """`r`: each column's share of the table."""
        return self.totals / self.totals.sum()


def margin(block: Block) -> Margin:
    """A block's part of the margin."""
    return Margin((block.x * block.weight[:, None]).sum(0), block.weight.sum())


def residuals(
    block: Block, margin: Margin
) -> tuple[Float[Array, "rows columns"], Float[Array, " rows"]]:
    """A block's rows of `Z` and of `p`. Empty rows and columns are zero."""
    joint = block.x * (block.weight / margin.totals.sum())[:, None]
    p, r = joint.sum(1), margin.masses
    return (joint - p[:, None] * r) * inverse_root(p)[:, None] * inverse_root(r), p


def leading_span(rows: AbstractRows, margin: Margin, count: int) -> tuple[Span, Array]:
    """Orthonormal leading right singular vectors of `Z`, and each column's sum of squares."""
    side = min(rows.size or rows.width, rows.width) if rows.is_wide else rows.width
    require_room("The table's cross coefficients", (side, side), "Use train, which needs none.")
    if rows.is_wide:
        return _from_rows(rows.whole(), margin, count=count)
    return _from_columns(rows.sum(_scatter, margin), margin, count=count)


def _scatter(block: Block, margin: Margin) -> Float[Array, "columns columns"]:
    return gram(residuals(block, margin)[0])


@compiled
def _from_columns(scatter: Array, margin: Margin, *, count: int) -> tuple[Span, Array]:
    return leading(scatter, margin.masses, count), jnp.diagonal(scatter)


@compiled
def _from_rows(block: Block, margin: Margin, *, count: int) -> tuple[Span, Array]:
    z, p = residuals(block, margin)
    return principal(z.T @ leading(z @ z.T, p, count), count).left, (z * z).sum(0)


class Products(NamedTuple):
    """For row coordinates `F`: `Z' P^1/2 F`, `F'PF`, and each column's sum of squares in `Z`."""

    cross: Span
    gram: Float[Array, "axes axes"]
    inertias: Float[Array, " columns"]


def products(block: Block, margin: Margin, coordinates: Float[Array, "rows axes"]) -> Products:
    """A block's part of the products. Its offsets are its rows' positions in the table."""
    z, p = residuals(block, margin)
    f = coordinates[block.offset.astype(jnp.int32)] * root(p)[:, None]
    return Products(z.T @ f, f.T @ f, (z * z).sum(0))


@compiled
def span_of(products: Products) -> tuple[Span, Array]:
    """Like `leading_span`, but for the axes that some row coordinates point to."""
    return principal(products.cross, len(products.gram)).left, products.inertias


class Projection(NamedTuple):
    """For each row: `Z` along a span, `p`, and the sum of squares in `Z`."""

    along: Float[Array, "rows axes"]
    masses: Float[Array, " rows"]
    inertias: Float[Array, " rows"]


def project(rows: AbstractRows, margin: Margin, span: Span) -> Projection:
    """Project every row. The result is as large as the parameters, so each device gets it all."""
    return jax.tree.map(_replicated, rows.map(_project, margin, span))


def _project(block: Block, margin: Margin, span: Span) -> Projection:
    z, p = residuals(block, margin)
    return Projection(z @ span, p, (z * z).sum(1))


def _replicated(array: Array) -> Array:
    mesh = jax.typeof(array).sharding.mesh
    return jax.reshard(array, jax.NamedSharding(mesh, jax.P())) if mesh.explicit_axes else array
