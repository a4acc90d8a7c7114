"""The curvature of a log-likelihood, and which coefficients the data identify.

The passes work in whitened coordinates, where the Hessian is near the identity whatever the
columns' units and correlations, so float32 keeps its digits. What is left has the size of the
parameters, and NumPy does it in float64.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from jaxtyping import Array, Bool, Float

from .._backend import epsilon, float_dtype
from .._core.running import run
from .._data.design import combine, gram
from .._data.rows import AbstractRows, Block
from .._models.families import Gaussian, Poisson
from .._numerics.covariance import Blend
from .._numerics.guarded import positive_or_one
from .._numerics.moments import Sums, class_sums
from .._numerics.unported import AbstractFamily, Frame, Linear, Plan, curvature, scores_of
from .._numerics.whitening import Whitening, whiten

Matrix = Float[np.ndarray, "parameters parameters"]


class Coordinates(NamedTuple):
    """`(matrix @ ((x - center) / scale), 1)`: a coordinate for each dimension of the data."""

    center: Float[np.ndarray, " features"]
    scale: Float[np.ndarray, " features"]
    matrix: Float[np.ndarray, "rank features"]

    def coefficients(self) -> Float[np.ndarray, "terms coordinates"]:
        """The map from parameters in these coordinates to the bias and the weights."""
        weights = np.pad((self.matrix / self.scale).T, ((0, 0), (0, 1)))
        return np.vstack([np.eye(weights.shape[1])[-1] - self.center @ weights, weights])

    def rewhitened(self, moments: Float[np.ndarray, "coordinates coordinates"]) -> "Coordinates":
        """The coordinates in which some other second moments of these are the identity."""
        moments = moments / moments[-1, -1]
        mean = moments[:-1, -1]
        values, axes = np.linalg.eigh(moments[:-1, :-1] - np.outer(mean, mean))
        values = np.maximum(values, epsilon() * values.max(initial=epsilon()))
        center = self.center + self.scale * np.linalg.lstsq(self.matrix, mean)[0]
        return _representable(center, self.scale, (axes / np.sqrt(values)).T @ self.matrix)


def _representable(*parts: np.ndarray) -> Coordinates:
    """Rounded as the passes will see them."""
    return Coordinates(*(part.astype(float_dtype()).astype(float) for part in parts))


def in_float64(tree: Any) -> Any:
    """A pytree's arrays, as NumPy's."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), tree)


def _whitened(rows: AbstractRows) -> tuple[Sums, Whitening]:
    sums = class_sums(rows, 1)
    return sums, whiten(rows, sums, Blend(1.0), "preconditioner")


def coordinates_of(rows: AbstractRows) -> tuple[Coordinates, Bool[np.ndarray, " terms"]]:
    """Coordinates in which the features are white, and which of bias and weights they identify."""
    sums, whitening = in_float64(run(_whitened, rows))
    center, scale, null, factor = (
        sums.means[0],
        whitening.scale,
        whitening.null,
        whitening.factor[0],
    )
    matrix = factor @ whitening.keep
    if null.any():
        values, axes = np.linalg.eigh(factor @ null @ factor.T)
        matrix = axes[:, values < 0.5].T @ matrix
    elif (factor**2).sum() < 2.5 * len(factor):  # Near enough to white: the passes save a product.
        matrix = np.eye(len(factor))
    # A coefficient is identified if no null direction moves it by more than the direction's error.
    offsets, moved = center / scale, np.linalg.norm(null, axis=0)
    rounding = 4 * epsilon() * np.linalg.norm(np.maximum(np.abs(offsets), 1) * moved)
    error = np.maximum(epsilon() ** 0.6, rounding * np.linalg.norm(matrix, axis=0))
    tied = moved > np.minimum(error, 0.01)
    bias_moved = np.linalg.norm(null @ (offsets * tied))
    bias_tied = bias_moved > (error * tied) @ np.maximum(np.abs(offsets), 1)
    return _representable(center, scale, matrix), ~np.append(bias_tied, tied)


class Information(NamedTuple):
    """Weighted sums over the rows. The parameters are each output's, in the given coordinates."""

    loss: float
    floor: float
    """The part of the loss that a model with a parameter for each row would have too."""
    constant: float
    """The negative log-likelihood less the loss."""
    gradient: Float[np.ndarray, "outputs coordinates"]
    hessian: Matrix
    outer: Matrix | None
    """The outer products of the rows' weighted gradients."""


def measure(
    rows: AbstractRows, family: AbstractFamily, at: Linear, frame: Coordinates, *, outer: bool
) -> Information:
    """The information about the scores `at.weight @ x + at.bias`."""
    at = Linear(at.weight, at.bias + at.weight @ frame.center)
    return total(rows, _with_outer if outer else _information, family, at, frame)


def total(
    rows: AbstractRows,
    function: Callable[..., Any],
    family: AbstractFamily,
    at: Linear,
    frame: Coordinates,
) -> Any:
    """The sum of `function(block, family, at, frame)`, from float64 and to float64."""
    if np.array_equal(frame.matrix, np.eye(len(frame.scale))):
        frame = frame._replace(matrix=None)
    given = jax.tree.map(lambda leaf: leaf.astype(float_dtype()), (at, frame))
    return in_float64(run(_sum, rows, function, family, *given))


def _sum(rows: AbstractRows, function: Callable[..., Any], *args: Any) -> Any:
    return rows.sum(function, *args)


def _slopes(block: Block, family: AbstractFamily, at: Linear, frame: Frame) -> tuple[Array, ...]:
    """The scores, the weighted slopes of the loss in them, and the rows' coordinates."""
    centred, scores = scores_of(block, frame.center, at)
    z = jnp.pad(frame.vectors(centred), ((0, 0), (0, 1)), constant_values=1)
    return scores, family.slope(scores, block) * block.weight, z


def _frame(coordinates: Coordinates) -> Frame:
    return Frame(*coordinates, None, None)  # pyright: ignore[reportArgumentType, reportCallIssue]


def _information(block: Block, family: Any, at: Linear, coordinates: Coordinates) -> Information:
    frame = _frame(coordinates)
    scores, slopes, z = _slopes(block, family, at, frame)
    floor = constant = jnp.zeros_like(block.weight)
    if isinstance(family, Gaussian | Poisson):
        constant = family.saturated(block.y)
    else:  # Proportions and soft labels have an entropy.
        shares = family.targets(block)
        floor = -xlogy(shares, shares / positive_or_one(shares.sum(0))).sum(0)
    terms = jnp.stack([family(scores, block), floor, constant])
    loss, floor, constant = (terms * block.weight).sum(1)  # A product would add them in one run.
    hessian = curvature.measure(block, family, Plan("coupled", whiten=True), frame, at)[0]
    parts: Any = (loss, floor, constant, combine(slopes, z), hessian, None)
    return Information(*parts)


def _with_outer(
    block: Block, family: AbstractFamily, at: Linear, coordinates: Coordinates
) -> Information:
    _, slopes, z = _slopes(block, family, at, _frame(coordinates))
    outer = gram((slopes.T[:, :, None] * z[:, None, :]).reshape(len(z), -1))
    return _information(block, family, at, coordinates)._replace(outer=outer)
