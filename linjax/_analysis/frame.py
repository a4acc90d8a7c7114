"""Coordinates in which the features are white, so that matrices of them keep their digits."""

from typing import Any, NamedTuple

from jaxtyping import Array, Float

from .._backend import xp
from .._core.solution import Solution, conclude, sums_status, whitening_status
from .._data.design import project
from .._data.rows import AbstractRows, mirrored
from .._numerics.cholesky import diagonal, diagonal_matrix
from .._numerics.covariance import Blend
from .._numerics.moments import Sums, class_sums
from .._numerics.whitening import Need, Whitening, whiten


class Frame(NamedTuple):
    """The terms `(matrix @ (x - center), one)` of a row `x`.

    Attributes:
        one: 1; or 0 for a model without a bias, whose `center` is 0 too.
        null: Its columns span the directions in which no row has a term.
        rank: The number of other directions.
        log_det: Of `matrix`, among those.
    """

    center: Float[Array, " features"]
    matrix: Float[Array, "features features"]
    one: Float[Array, ""]
    null: Float[Array, "terms terms"]
    rank: Float[Array, ""]
    log_det: Float[Array, ""]

    def terms(self, x: Float[Array, "rows features"]) -> Float[Array, "terms rows"]:
        """The rows, in these coordinates."""
        return self.centred_terms(x - xp.asarray(self.center, x.dtype))

    def centred_terms(self, x: Float[Array, "rows features"]) -> Float[Array, "terms rows"]:
        """The same, of rows from which `center` has been taken."""
        return xp.concatenate([project(self.matrix, x), xp.full((1, len(x)), self.one, x.dtype)])

    def parameters(self, on_terms: Float[Array, "*lead terms"]) -> Float[Array, "*lead terms"]:
        """The weights, and then the bias, that give the scores of these coefficients."""
        weight = on_terms[..., :-1] @ self.matrix
        bias = self.one * on_terms[..., -1] - weight @ self.center
        return xp.concatenate([weight, bias[..., None]], -1)

    def penalty(self, l2: Any) -> Float[Array, "terms terms"]:
        """The Hessian of `l2/2 |weight|^2` in the coefficients of the terms."""
        return xp.pad((self.matrix * l2) @ self.matrix.T, (0, 1))


def moments(rows: AbstractRows, l2: Any, use_bias: bool, need: Need) -> tuple[Sums, Whitening]:
    """The rows' sums, and the whitening of their covariance plus `l2`: about 0 if no bias."""
    rows = rows.densified() if use_bias else rows.densified().then(mirrored)
    sums = class_sums(rows, 1)
    return sums, whiten(rows, sums, Blend(0.0, l2), need)


def frame_of(sums: Sums, whitening: Whitening, use_bias: bool = True) -> Solution[Frame]:
    """The frame that `whitening` gives; NaN if the data is bad."""
    factor, scale, one = whitening.factor[0], whitening.scale, xp.asarray(1.0 * use_bias)
    corner = diagonal_matrix(xp.pad((1 - one)[None], (len(scale), 0)))
    frame = Frame(
        one * sums.centred()[0],
        factor @ whitening.keep / scale,
        one,
        xp.pad(factor @ whitening.null, (0, 1)) + corner,
        xp.round(len(scale) + one - xp.trace(whitening.null)),
        (xp.log(diagonal(factor)) - (1 - diagonal(whitening.null)) * xp.log(scale)).sum(),
    )
    status = whitening_status(whitening.inaccurate, whitening.unresolved)
    status = sums_status(sums, otherwise=status)
    return conclude(frame, xp.zeros(()), status, columns=whitening.unresolved)
