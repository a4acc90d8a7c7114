"""Fixed nonlinear features, which let a linear model draw curved boundaries."""

import abc
import functools
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._backend import float_dtype, stop_gradient, xp
from .._core.model import require_count
from .._core.running import per_row
from .._data.design import project
from .._data.inputs import as_array, owned, require_shape
from .._data.limits import require_room
from .._data.schema import REALS, Codes, Schema
from .._numerics import categories

_BLOCK_ROWS = 1024
_MAX_DEGREE = 64

# Among so few features, rows may be many widths apart, and a product loses the distances of near
# ones. It is then taken with digits to spare, or if the back end has none, by plain differences.
_FEW_FEATURES = 16


class AbstractBasis(eqx.Module):
    """A map from `in_features` columns to `out_features`."""

    in_features: eqx.AbstractVar[int]
    out_features: eqx.AbstractVar[int]

    @property
    def _schema(self) -> Schema:
        return Schema(
            self.in_features, None, Codes(self.levels) if isinstance(self, OneHot) else REALS
        )

    @abc.abstractmethod
    def _expand(self, x: Float[Array, "rows features"]) -> Float[Array, "rows expanded"]: ...

    def __call__(
        self, x: Float[ArrayLike, "*batch features"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch expanded"]:
        """The features of each row. `key` is unused."""
        return per_row(type(self)._expand, self, x)


def _require_width(width: int, alternative: str) -> None:
    require_room("One block of expanded rows", (_BLOCK_ROWS, width), alternative)


class Polynomial(AbstractBasis):
    """Every product of 1 to `degree` features: `x0, x1, x0^2, x0 x1, x1^2, ...`.

    There is no constant term, since every head has its own bias.

    Args:
        in_features: The number of features.
        degree: The highest total degree, up to 64.

    Example:
        ```python
        basis = lj.Polynomial(4, 2)
        model = lj.BasisExpansion(basis, lj.FisherDiscriminant(basis.out_features, 3))
        ```
    """

    in_features: int = eqx.field(static=True)
    degree: int = eqx.field(static=True)

    def __init__(self, in_features: int, degree: int) -> None:
        self.in_features = require_count("in_features", in_features, 1)
        self.degree = require_count("degree", degree, 1)
        alternative = "Lower the degree, or use RandomFourier, whose size is yours to choose."
        if self.degree > _MAX_DEGREE:
            raise ValueError(f"degree is {degree}, past the limit of {_MAX_DEGREE}. {alternative}")
        _require_width(self.out_features, alternative)

    @property
    def out_features(self) -> int:
        """The number of products."""
        return math.comb(self.in_features + self.degree, self.degree) - 1

    def _expand(self, x: Float[Array, "rows features"]) -> Float[Array, "rows expanded"]:
        terms, lowest = [x.T], np.arange(self.in_features)
        for _ in range(self.degree - 1):
            # Each feature multiplies the terms of the degree below that hold no earlier feature.
            lowest, rest = np.nonzero(np.arange(self.in_features)[:, None] <= lowest)
            terms.append(terms[0][lowest] * terms[-1][rest])
        return xp.concatenate(terms).T


class RBF(AbstractBasis):
    """A Gaussian bump around each centre `c`: `exp(-|x - c|^2 / (2 width^2))`.

    Args:
        centers: The centres, as rows.
        width: One positive number, or one for each centre.

    Example:
        ```python
        basis = lj.RBF(X[::10], width=1.0)
        model = lj.BasisExpansion(basis, lj.FisherDiscriminant(basis.out_features, 3))
        ```
    """

    centers: Float[Array, "expanded features"]
    width: Float[Array, " *expanded"]

    def __init__(self, centers: ArrayLike, width: ArrayLike) -> None:
        points = as_array("centers", centers)
        require_shape("centers", points, (None, None), "(centres, features)")
        if not points.size:
            raise ValueError(f"centers has shape {points.shape}, but must not be empty.")
        _require_width(len(points), "Take a sample of the rows, or k-means, as the centres.")
        if not isinstance(points, Tracer) and not np.isfinite(np.asarray(points)).all():
            row, column = np.argwhere(~np.isfinite(np.asarray(points)))[0]
            raise ValueError(f"centers[{row}, {column}] is {points[row, column]}, not finite.")
        self.centers = owned("centers", points)
        self.width = _read_width(width, len(points), "centre")

    @property
    def in_features(self) -> int:
        """The number of features."""
        return self.centers.shape[-1]

    @property
    def out_features(self) -> int:
        """The number of centres."""
        return self.centers.shape[-2]

    def _expand(self, x: Float[Array, "rows features"]) -> Float[Array, "rows expanded"]:
        dtype = xp.result_type(float) if self.in_features <= _FEW_FEATURES else x.dtype
        z, centers, width = (xp.asarray(array, dtype) for array in (x, self.centers, self.width))
        if self.in_features <= _FEW_FEATURES and dtype == float_dtype():
            gaps = ((a[:, None] - c) / width for a, c in zip(z.T, centers.T, strict=True))
            return xp.exp(functools.reduce(xp.add, map(xp.square, gaps)) / -2)
        # -|z - c|^2 / 2 is the product of (z, |z|^2 / 2, 1) and (c, -1, -|c|^2 / 2).
        origin, unit = stop_gradient((centers.mean(0), xp.abs(width).max()))
        z, c = (z - origin) / unit, (centers - origin) / unit
        z = xp.column_stack([z, xp.einsum("ij,ij->i", z, z) / 2, xp.ones(len(z), dtype)])
        c = xp.column_stack([c, -xp.ones(len(c), dtype), xp.einsum("ij,ij->i", c, c) / -2])
        return xp.exp(xp.asarray(z @ (c.T * (unit / width) ** 2), x.dtype))


class RandomFourier(AbstractBasis):
    """Random waves `sqrt(2 / size) cos(frequencies @ (x / width) + phases)`.

    The inner product of two rows' features estimates `exp(-|x - x'|^2 / (2 width^2))`.

    Args:
        in_features: The number of features.
        size: The number of waves.
        width: The kernel's width: one positive number, or one for each feature.
        key: Draws the frequencies and phases.

    Example:
        ```python
        basis = lj.RandomFourier(4, 64, width=2.0, key=jax.random.key(0))
        model = lj.BasisExpansion(basis, lj.LeastSquaresClassifier(64, 3))
        ```
    """

    frequencies: Float[Array, "expanded features"]
    phases: Float[Array, " expanded"]
    width: Float[Array, " *features"]

    def __init__(self, in_features: int, size: int, *, width: ArrayLike, key: PRNGKeyArray) -> None:
        shape = (require_count("size", size, 1), require_count("in_features", in_features, 1))
        _require_width(size, "Lower size.")
        require_room("The frequencies", shape, "Lower size, or reduce the features first.")
        self.width = _read_width(width, in_features, "feature")
        first, second = jax.random.split(key)
        self.frequencies = jax.random.normal(first, shape, float_dtype())
        self.phases = jax.random.uniform(second, shape[:1], float_dtype(), 0, 2 * np.pi)

    @property
    def in_features(self) -> int:
        """The number of features."""
        return self.frequencies.shape[-1]

    @property
    def out_features(self) -> int:
        """The number of waves."""
        return self.frequencies.shape[-2]

    def _expand(self, x: Float[Array, "rows features"]) -> Float[Array, "rows expanded"]:
        angles = project(self.frequencies / self.width, x).T + xp.asarray(self.phases, x.dtype)
        return (2 / self.out_features) ** 0.5 * xp.cos(angles)


def _read_width(width: Any, count: int, each: str) -> Array:
    values = as_array("width", width)
    if values.ndim:
        require_shape("width", values, (count,), f"one number, or ({count},): one for each {each}")
    if (
        not isinstance(values, Tracer)
        and not 0 < np.asarray(values).min() <= np.asarray(values).max() < np.inf
    ):
        raise ValueError(f"width must be positive and finite, not {values}.")
    return owned("width", values)


class OneHot(AbstractBasis):
    """A column of zeros and ones for each category of each item, item by item.

    Args:
        levels: The number of categories of each column. Column `j` holds codes below `levels[j]`.

    Example:
        ```python
        basis = lj.OneHot((3, 2))
        dummies = basis([[2, 0], [0, 1]])
        ```
    """

    levels: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, levels: Sequence[int]) -> None:
        self.levels = read_levels(levels)
        _require_width(self.out_features, "Merge the rare categories.")

    @property
    def in_features(self) -> int:
        """The number of items."""
        return len(self.levels)

    @property
    def out_features(self) -> int:
        """The number of categories."""
        return sum(self.levels)

    def _expand(self, x: Float[Array, "rows items"]) -> Float[Array, "rows categories"]:
        return categories.dummies(x, self.levels)


def read_levels(levels: Any) -> tuple[int, ...]:
    """The number of categories of each item, as given to a constructor."""
    if np.ndim(levels) != 1 or not len(levels):
        raise ValueError(
            f"levels must list the number of categories of each column, as (3, 2), not {levels!r}."
        )
    return tuple(require_count(f"levels[{j}]", count, 1) for j, count in enumerate(levels))
