"""The geometry of a linear decision boundary."""

import equinox as eqx
from jaxtyping import Array, ArrayLike, Float

from .._backend import dispatched, xp
from .._data.inputs import as_array, owned, require_shape


class Hyperplane(eqx.Module):
    """The points where `weight @ x + bias` is 0, or equally, where `normal @ x == offset`.

    Example:
        ```python
        line = lj.Hyperplane([-4.0, 1.0], 3.0)
        nearest_to_origin = line.project([0.0, 0.0])
        ```
    """

    weight: Float[Array, " features"]
    bias: Float[Array, ""]

    def __init__(self, weight: ArrayLike, bias: ArrayLike) -> None:
        self.weight, self.bias = owned("weight", weight), owned("bias", bias)
        require_shape("weight", self.weight, (None,), "(features,)")
        require_shape("bias", self.bias, (), "one number")

    @property
    def _length(self) -> Float[Array, ""]:
        largest = xp.abs(self.weight).max()  # The squares of extreme weights would overflow.
        return largest * xp.linalg.norm(self.weight / largest)

    @property
    @dispatched
    def normal(self) -> Float[Array, " features"]:
        """The unit vector toward the positive side."""
        return self.weight / self._length

    @property
    @dispatched
    def offset(self) -> Float[Array, ""]:
        """How far the hyperplane is from the origin, along `normal`."""
        return -self.bias / self._length

    def _points(self, x: ArrayLike) -> Float[Array, "*batch features"]:
        points = as_array("x", x)
        require_shape("x", points, (..., len(self.weight)), f"(..., {len(self.weight)})")
        return points

    def signed_distance(self, x: Float[ArrayLike, "*batch features"]) -> Float[Array, "*batch"]:
        """The distance of each point, positive on the side that `normal` points to."""
        return _distance(self, self._points(x))

    def project(self, x: Float[ArrayLike, "*batch features"]) -> Float[Array, "*batch features"]:
        """The nearest point of the hyperplane to each point."""
        return _projection(self, self._points(x))


@dispatched
def _distance(plane: Hyperplane, x: Array) -> Array:
    return x @ plane.normal - plane.offset


@dispatched
def _projection(plane: Hyperplane, x: Array) -> Array:
    return x - _distance(plane, x)[..., None] * plane.normal
