"""Products of a design matrix `x`, which is a block's features, dense or sparse.

They are computed in the dtype of `x`: promoting it would cost a copy.
"""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Bool, Float

from .._backend import is_host, known, stop_gradient, xp
from .sparse import AbstractSparse

Design = Any

# XLA has no kernel for half of a symmetric product. From this width, panels repay their copies.
_PANEL_WIDTH = 256
# Terms that add up to no more than this round no worse than a score does.
_SMALL_SCORE = 8
# Times this, the sum of a row's finite entries can't overflow.
_HEADROOM = 2.0**-32


def is_sparse(x: Design) -> bool:
    """Whether only some entries of `x` are stored."""
    return isinstance(x, AbstractSparse)


def dense(x: Design) -> Array:
    """`x` as an array."""
    return x.dense() if is_sparse(x) else x


def entrywise(function: Callable[[Any], Any], x: Design) -> Design:
    """`function` of each entry. It must take 0 to 0."""
    return x.with_entries(function(x.entries)) if is_sparse(x) else function(x)


def squared(x: Design) -> Design:
    """The square of each entry."""
    return entrywise(xp.square, x)


def columns(x: Design, index: Any) -> Design:
    """Some distinct columns."""
    return x.columns(index) if is_sparse(x) else xp.take(x, index, 1)


def take(x: Design, index: Any) -> Array:
    """The rows at an `index` of any shape, as an array."""
    if is_sparse(x) and is_host():
        return x[index.ravel()].dense().reshape(*index.shape, -1)
    return xp.take(dense(x), index, 0, mode="clip")


def scale_rows(x: Design, factors: Float[Array, " rows"]) -> Design:
    """`diag(factors) x`."""
    if known((factors == 1).all()):
        return x
    factors = factors.astype(x.dtype)
    return x.with_entries(x.entries * x.by_row(factors)) if is_sparse(x) else x * factors[:, None]


def zeroed(deleted: Bool[Array, " rows"], x: Design) -> Design:
    """`x`, of any shape, with zeros in its `deleted` rows, whatever they held."""
    if known(~deleted.any()):
        return x
    if is_sparse(x):
        return x.with_entries(xp.where(x.by_row(deleted), 0, x.entries))
    return xp.where(deleted.reshape(-1, *(1,) * (x.ndim - 1)), xp.zeros((), x.dtype), x)


def project(weight: Float[Array, "outputs features"], x: Design) -> Float[Array, "outputs rows"]:
    """`weight @ x.T`. With the rows on the last axis, sums over the outputs are vectorised."""
    weight = xp.asarray(weight, x.dtype)
    if is_sparse(x):
        return _transposed(x.matmul(weight.T))
    if len(weight) == 1:  # XLA would transpose `x` for a single output.
        return (x @ weight[0])[None]
    # BLAS is quicker at this order for a few outputs, and one row is likely to be under `vmap`.
    few = 2 * len(weight) < x.shape[1] if is_host() else x.shape[0] == 1
    return _transposed(x @ weight.T) if few else weight @ x.T


def _transposed(matrix: Array) -> Array:
    return xp.ascontiguousarray(matrix.T) if is_host() else matrix.T


def project_centred(weight: Array, x: Design, center: Float[Array, " features"]) -> Array:
    """`weight @ (x - center).T`. The centring is left implicit where that loses no digits."""
    if is_sparse(x) or known((xp.abs(weight) @ xp.abs(center)).max(initial=0) <= _SMALL_SCORE):
        return project(weight, x) - (weight @ center).astype(x.dtype)[:, None]
    return project(weight, x - center.astype(x.dtype))


def combine(coefficients: Float[Array, "sums rows"], x: Design) -> Float[Array, "sums features"]:
    """`coefficients @ x`: weighted sums of the rows."""
    coefficients = xp.asarray(coefficients, x.dtype)
    if is_sparse(x):
        return x.rmatmul(coefficients.T).T
    if len(coefficients) == 1 and not is_host():  # XLA's kernel for one sum walks `x` by columns.
        return (coefficients.T * x).sum(0, keepdims=True)
    # NumPy's `@` keeps the interpreter's lock if the result is small.
    return xp.dot(coefficients, x)


def gram(x: Design, weight: Float[Array, " rows"] | None = None) -> Float[Array, "width width"]:
    """`x' diag(weight) x`, for weights that are not negative."""
    if is_host() and not is_sparse(x):  # BLAS computes half of a matrix times its own transpose.
        x = x if weight is None else scale_rows(x, xp.sqrt(weight))
        return x.T @ x
    weighted = x if weight is None else scale_rows(x, weight)
    return weighted.cross(x) if is_sparse(x) else _symmetric_product(weighted, x)


def _symmetric_product(a: Array, b: Array) -> Array:
    """`a' b`, known to be symmetric, with most of one triangle never computed."""
    if a.shape[1] < _PANEL_WIDTH:
        return a.T @ b
    left, right = slice(a.shape[1] // 2), slice(a.shape[1] // 2, None)
    first, last = (_symmetric_product(a[:, half], b[:, half]) for half in (left, right))
    corner = a[:, left].T @ b[:, right]
    return xp.block([[first, corner], [corner.T, last]])


def finite_rows(x: Design) -> Bool[Array, " rows"]:
    """Which rows, of any shape, hold no NaN or infinity."""
    x = stop_gradient(x)
    if is_sparse(x) and known(xp.isfinite(x.entries.sum())):
        return xp.ones(len(x), bool)
    if x.ndim != 2:
        return xp.isfinite(x).all(tuple(range(1, x.ndim)))
    return xp.isfinite(project(xp.full((1, x.shape[1]), _HEADROOM), x)[0])
