"""Factorisations. A failure gives NaN, never an exception. None of them has a derivative."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap

from .context import is_host
from .threads import single_threaded_blas

# Up to this size, a stack of matrices is factorised more quickly without LAPACK.
_SMALL = 28
# From this size, a factorisation outlasts the spinning of other threads.
_LARGE = 2048


def _singly(function: Callable[..., Any], *matrices: Any, on_cpu: Any = sequential_vmap) -> Any:
    """`function` of matrices, which on a CPU `vmap` applies to one member at a time.

    JAX spreads a stack over the thread pool and blocks one of its threads to wait. As many such
    calls at once as there are threads hang for ever.
    """
    return lax.platform_dependent(*matrices, cpu=on_cpu(function), default=function)


def _by_numpy_name(name: str, *matrices: Any, **options: Any) -> Any:
    if not is_host():
        return _singly(lambda *a: getattr(jnp.linalg, name)(*a, **options), *matrices)
    function = functools.partial(getattr(np.linalg, name), **options)
    try:
        return function(*matrices)
    except np.linalg.LinAlgError:
        regular = (np.eye(*matrices[0].shape), *matrices[1:])
        return jax.tree.map(lambda a: a * np.nan, function(*regular))


def eigh(matrix: Any) -> tuple[Any, Any]:
    """The eigenvalues of a symmetric matrix, smallest first, and the eigenvectors as columns."""
    return _by_numpy_name("eigh", matrix)


def leading_eigenvectors(matrix: Any, count: int) -> Any:
    """Those of the `count` largest eigenvalues, largest first. The host finds no others."""
    size = len(matrix)
    if is_host() and np.isfinite(matrix).all():
        vectors = scipy.linalg.eigh(matrix, subset_by_index=(size - count, size - 1))[1]
        if vectors.shape[1] == count:  # LAPACK may find too few of a large tie.
            return vectors[:, ::-1]
    return eigh(matrix)[1][:, : -count - 1 : -1]


def svd(matrix: Any) -> tuple[Any, Any, Any]:
    """The thin singular value decomposition `u diag(s) vh`."""
    return _by_numpy_name("svd", matrix, full_matrices=False)


def qr(matrix: Any, mode: str = "reduced") -> Any:
    """Householder's QR decomposition, in one of NumPy's modes."""
    return _by_numpy_name("qr", matrix, mode=mode)


def inverse(matrix: Any) -> Any:
    """The inverse of a square matrix."""
    return _by_numpy_name("inv", matrix)


def solve(matrix: Any, right: Any) -> Any:
    """The `x` with `matrix @ x = right`."""
    return _by_numpy_name("solve", matrix, right)


def solve_triangular(matrix: Any, right: Any, *, lower: bool) -> Any:
    """The `x` with `matrix @ x = right`, for a triangular matrix and a vector or matrix."""
    columns = right.reshape(len(right), -1)
    if is_host():
        trsm: Any = scipy.linalg.get_blas_funcs("trsm", (matrix, columns))
        with _scipy_threads(matrix):
            return trsm(1, matrix, columns, lower=lower).reshape(right.shape)
    solver = functools.partial(lax.linalg.triangular_solve, left_side=True, lower=lower)
    return _singly(solver, matrix, columns).reshape(right.shape)


def inverse_cholesky(matrix: Any) -> Any:
    """The lower-triangular `U` with `U matrix U' = I`, for a symmetric matrix or a stack."""
    if matrix.ndim > 2:
        if len(matrix) == 1:
            return inverse_cholesky(matrix[0])[None]
        if is_host():
            return np.stack([inverse_cholesky(one) for one in matrix])
        return jax.vmap(inverse_cholesky)(matrix)
    if not is_host():
        small = len(matrix) <= _SMALL
        return _singly(_by_lapack, matrix, on_cpu=_eliminating if small else sequential_vmap)
    potrf, trtri = scipy.linalg.get_lapack_funcs(("potrf", "trtri"), (matrix,))
    with _scipy_threads(matrix):
        upper, failed = potrf(matrix.T)  # LAPACK reads by columns, so this is not rearranged.
        if failed or not np.isfinite(upper.trace()):
            return np.full_like(matrix, np.nan)
        return trtri(upper, overwrite_c=True)[0].T


def _scipy_threads(matrix: np.ndarray) -> contextlib.AbstractContextManager[None]:
    """SciPy has a BLAS of its own, whose threads would contend with NumPy's as those spin."""
    return single_threaded_blas() if len(matrix) < _LARGE else contextlib.nullcontext()


def _by_lapack(matrix: jax.Array) -> jax.Array:
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


def _eliminating(function: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    batchable = custom_vmap(function)
    batchable.def_vmap(_by_elimination)
    return batchable


def _by_elimination(size: int, batched: Any, stack: jax.Array) -> tuple[jax.Array, bool]:
    """Gauss's elimination on all the matrices at once, with the stack as the contiguous axis."""
    index = jnp.arange(stack.shape[-1])[:, None]

    def eliminate(k: jax.Array, work: jax.Array) -> jax.Array:
        """Columns up to `k` hold the row operations so far, and the others what is left to do."""
        column = lax.dynamic_index_in_dim(work, k, 1, False, allow_negative_indices=False)
        row = lax.dynamic_index_in_dim(work, k, 0, False, allow_negative_indices=False)
        pivot = lax.dynamic_index_in_dim(row, k, allow_negative_indices=False)
        row = jnp.where(index < k, row, jnp.where(index == k, 1, column))
        multiples = jnp.where(index > k, column / pivot, 0)
        return jnp.where((index == k) & (index[:, None] > k), 0, work) - multiples[:, None] * row

    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        work = lax.fori_loop(0, len(index), eliminate, jnp.moveaxis(stack, 0, -1))
        work = jnp.moveaxis(work, -1, 0)
        scales = lax.rsqrt(jnp.diagonal(work, 0, 1, 2))[..., None]
        factor = jnp.where(index > index.T, work, index == index.T) * scales
        return jnp.where(jnp.isfinite(scales).all(1, keepdims=True), factor, jnp.nan), True
