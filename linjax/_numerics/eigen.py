"""Eigenproblems whose derivatives stay finite at ties."""

import functools

import jax
from jaxtyping import Array, Float

from .._backend import custom_jvp, epsilon, linalg, xp

Spectrum = tuple[Float[Array, " size"], Float[Array, "size size"]]

# Eigenvalues that differ by at most this many roundings are taken to be equal.
_TIE_ROUNDINGS = 64


def _tangent(spectrum: Spectrum, change: Float[Array, "size size"]) -> Spectrum:
    """The change of a spectrum when its matrix changes by `change`, given in its eigenvectors.

    Tied vectors are not rotated into each other: any basis of their span is as good as another.
    """
    values, vectors = spectrum
    gap = values - values[:, None]
    size = xp.abs(values) + xp.abs(values)[:, None]
    tied = xp.abs(gap) <= _TIE_ROUNDINGS * epsilon() * (size + epsilon() * xp.abs(values).max())
    return xp.diagonal(change), vectors @ (xp.where(tied, 0, 1 / xp.where(tied, 1, gap)) * change)


@custom_jvp
def eigh(matrix: Float[Array, "size size"]) -> Spectrum:
    """Eigenvalues, largest first, and eigenvectors as columns, of a symmetric matrix."""
    values, vectors = linalg.eigh(matrix)
    return values[::-1], vectors[:, ::-1]


@eigh.defjvp
def _eigh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Spectrum, Spectrum]:
    spectrum = eigh(*primals)
    change = spectrum[1].T @ tangents[0] @ spectrum[1]
    return spectrum, _tangent(spectrum, (change + change.T) / 2)


@custom_jvp
def gram_eigh(tall: Float[Array, "rows size"]) -> Spectrum:
    """`eigh(tall' tall)`, without the product, which would lose the small eigenvalues."""
    _, singular, vectors = linalg.svd(tall)
    return singular**2, vectors.T


@gram_eigh.defjvp
def _gram_eigh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Spectrum, Spectrum]:
    spectrum = gram_eigh(*primals)
    change = (primals[0] @ spectrum[1]).T @ (tangents[0] @ spectrum[1])
    return spectrum, _tangent(spectrum, change + change.T)


@custom_jvp
def weighted_gram_eigh(tall: Float[Array, "rows size"], weight: Float[Array, " rows"]) -> Spectrum:
    """`eigh(tall' diag(weight) tall)`, like `gram_eigh`, with a derivative at a weight of 0."""
    return gram_eigh(tall * xp.sqrt(weight)[:, None])


@weighted_gram_eigh.defjvp
def _weighted_gram_eigh_jvp(primals: tuple, tangents: tuple) -> tuple[Spectrum, Spectrum]:
    spectrum = weighted_gram_eigh(*primals)
    turned, moved = primals[0] @ spectrum[1], tangents[0] @ spectrum[1]
    change = turned.T @ (moved * primals[1][:, None] + turned * tangents[1][:, None] / 2)
    return spectrum, _tangent(spectrum, change + change.T)


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def leading_eigenvectors(count: int, matrix: Float[Array, "size size"]) -> Array:
    """The first `count` eigenvectors of `eigh(matrix)`."""
    return linalg.leading_eigenvectors(matrix, count)


@leading_eigenvectors.defjvp
def _leading_eigenvectors_jvp(count: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return jax.jvp(lambda matrix: eigh(matrix)[1][:, :count], primals, tangents)
