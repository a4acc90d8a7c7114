"""Passes over a table of counts, dense or sparse, a block of its rows at a time.

A row's profile is its counts over their total. With `p` and `r` the table's margins over its total,
the departures are `D = (profiles - r) / sqrt(r)`, and the eigenvectors of the scatter
`D' diag(p) D` are the axes of correspondence analysis. Products with `D` never form it.
"""

from typing import Any, NamedTuple

from jax.tree_util import Partial
from jaxtyping import Array, Float

from .._backend import epsilon, stop_gradient, xp
from .._data.design import Design, combine, gram, is_sparse, project, scale_rows
from .._data.rows import AbstractRows, Block
from .guarded import positive_or_one, root
from .lobpcg import differentiable, lobpcg
from .profiles import ROUNDINGS, Masses, inverse_root, leading, principal

Span = Float[Array, "axes columns"]

# Past this many rows and columns, iterating is quicker than factorising the scatter.
_LARGEST_FACTORISED = 2048


def profiles(counts: Design, r: Masses) -> tuple[Design, Float[Array, " rows"]]:
    """The rows' profiles and totals. Counts in a column of no mass are left out."""
    totals = project((r != 0)[None], counts)[0]
    return scale_rows(counts, 1 / positive_or_one(totals)), totals


def _departures(x: Array, r: Masses) -> Float[Array, "rows columns"]:
    return (x - r.astype(x.dtype)) * inverse_root(r).astype(x.dtype)


def along(x: Design, r: Masses, span: Span) -> Float[Array, "axes rows"]:
    """`span D'`, for the profiles `x`."""
    return project(span * inverse_root(r), x) - (span @ root(r))[:, None]


def transposed(x: Design, r: Masses, coefficients: Float[Array, "axes rows"]) -> Span:
    """`coefficients D`."""
    return combine(coefficients, x) * inverse_root(r) - coefficients.sum(1)[:, None] * root(r)


def _squares(x: Design, r: Masses) -> tuple[Design, Masses]:
    """The squares of the entries of `D`, as a matrix like `x` plus a row."""
    if not is_sparse(x):
        return _departures(x, r) ** 2, xp.zeros_like(r)
    mass = x.by_column(r)
    return x.with_entries(x.entries * (x.entries / positive_or_one(mass) - 2) * (mass != 0)), r


def squared_distances(x: Design, r: Masses) -> Float[Array, " rows"]:
    """The squared chi-square distance of each profile from `r`."""
    squares, common = _squares(x, r)
    return xp.maximum(project(xp.ones((1, len(r))), squares)[0] + common.sum(), 0)


class Table(NamedTuple):
    """A table as `rows` of profiles, whose weights are `p`; and `r`."""

    rows: AbstractRows
    r: Masses
    total: Float[Array, ""]
    weight: Float[Array, ""]
    """The total of the sample weights."""

    @classmethod
    def of(cls, counts: AbstractRows) -> "Table":
        """From rows of counts, in one pass."""
        totals, weight = counts.sum(lambda b: (combine(b.weight[None], b.x)[0], b.weight.sum()))
        total = totals.sum()
        r = totals / positive_or_one(total)
        return cls(counts.then(Partial(_as_profiles, r, total)), r, total, weight)

    def times(self, span: Span) -> Span:
        """`span` times the scatter."""
        return self.rows.sum(_times, self.r, span)

    def column_inertias(self) -> Float[Array, " columns"]:
        """The diagonal of the scatter."""
        return xp.maximum(self.rows.sum(_column_inertias, self.r), 0)

    def project(self, span: Span) -> tuple[Float[Array, "rows axes"], Masses, Array]:
        """Each row's departure along `span`, its mass, and its inertia."""
        return self.rows.map(_project, self.r, span)

    def products(self, f: Float[Array, "rows axes"]) -> tuple[Span, Float[Array, "axes axes"]]:
        """`F' P D` and `F' P F`. The rows' offsets must be their positions in the table."""
        return self.rows.sum(_products, self.r, f)

    def leading_span(self, count: int, max_steps: Any) -> tuple[Span, Any, Any]:
        """The scatter's leading eigenvectors, the steps they took, and whether they converged."""
        rows, r = self.rows, self.r
        if rows.sparse or min(rows.size or rows.width, rows.width) > _LARGEST_FACTORISED:
            kept = stop_gradient(self._replace(rows=rows.retained()))
            span, steps, converged = lobpcg(kept.times, rows.width, count, rows.epsilon, max_steps)
        elif rows.is_wide:
            (x, _, p, _), mass = stop_gradient((rows.whole(), r))
            z = _departures(x, mass) * root(p)[:, None]
            span, steps, converged = (
                principal(z.T @ leading(z @ z.T, p, count), count).left.T,
                0,
                True,
            )
        else:
            scatter = rows.sum(lambda block, r: gram(_departures(block.x, r), block.weight), r)
            return leading(scatter, r, count).T, 0, True
        return differentiable(self.times, span, (ROUNDINGS * epsilon()) ** 2), steps, converged


def _as_profiles(r: Masses, total: Array, block: Block) -> Block:
    x, totals = profiles(block.x, r)
    return block._replace(x=x, weight=block.weight * totals / positive_or_one(total))


def _times(block: Block, r: Masses, span: Span) -> Span:
    return transposed(block.x, r, along(block.x, r, span) * block.weight)


def _column_inertias(block: Block, r: Masses) -> Float[Array, " columns"]:
    squares, common = _squares(block.x, r)
    return combine(block.weight[None], squares)[0] + common * block.weight.sum()


def _project(block: Block, r: Masses, span: Span) -> tuple[Array, Array, Array]:
    p = block.weight
    return along(block.x, r, span).T, p, p * squared_distances(block.x, r)


def _products(block: Block, r: Masses, coordinates: Array) -> tuple[Span, Array]:
    f = coordinates[block.offset.astype(xp.int32)]
    weighted = f.T * block.weight
    return transposed(block.x, r, weighted), weighted @ f
