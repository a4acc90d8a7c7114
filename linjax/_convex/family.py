"""What the minimiser needs to know about a loss: its value, slope and curvature in the scores."""

import abc
import math
from typing import Any, ClassVar, NamedTuple

from jaxtyping import Array, Float

from .._backend import xp
from .._data.rows import Block

Scores = Float[Array, "outputs rows"]
Point = Float[Array, "outputs terms"]
"""For each output, a weight for each feature and then the bias."""


class Derivatives(NamedTuple):
    """Each row's loss, and its first and second derivatives in the row's scores. Not weighted."""

    loss: Float[Array, " rows"]
    slope: Scores
    curvature: Any
    """In the form that the family's `times` and `diagonal` read."""


class Start(NamedTuple):
    """The best model without features, and a guess at the optimum.

    Attributes:
        shares: Each class's share of the weight, or a single 1 if there are no classes.
        bias: The best constant scores, or a single 0 for all outputs.
        loss: Their mean loss, or None to have it measured.
        guess: Parameters for centred and whitened features.
        present: Which outputs can be fitted. The others keep `bias`, and weights of 0.
        curvature: Roughly, each output's mean curvature.
    """

    shares: Float[Array, " classes"]
    bias: Float[Array, " outputs"]
    loss: Float[Array, ""] | None = None
    guess: Point | None = None
    present: Any = True
    curvature: Any = 1.0


class AbstractFamily(abc.ABC):
    """A loss of each row's scores. It is a pytree, and a fit is differentiable in its leaves.

    The scores include any offset. The defaults suit outputs that don't interact, whose curvature
    is one number for each score. Results should keep the dtype of the scores.
    """

    quadratic: ClassVar[bool] = False
    """Whether the loss is half the squared distance of the scores from some targets."""

    shift_invariant: ClassVar[bool] = False
    """Whether adding one number to all of a row's scores leaves its loss unchanged."""

    saturation: ClassVar[float] = math.inf
    """The size of a score at which the curvature may have fallen to a hundred-thousandth."""

    convex: ClassVar[bool] = True
    """Whether no row's curvature is negative. A preconditioner takes only its size."""

    may_be_flat: ClassVar[bool] = False
    """Whether rows may have a slope but no curvature. Such a family must be able to be `damped`."""

    extras: ClassVar[int] = 0
    """How many of the last outputs have no weights, so that their biases are plain parameters."""

    @abc.abstractmethod
    def derivatives(self, scores: Scores, block: Block) -> Derivatives:
        """The loss with its slope and curvature. Derivatives of fits differentiate the slope."""

    def __call__(self, scores: Scores, block: Block) -> Float[Array, " rows"]:
        """Each row's loss."""
        return self.derivatives(scores, block).loss

    def damped(self, damping: Float[Array, ""]) -> "AbstractFamily":
        """The family with more curvature. At 1, a row's own Newton step would end its loss."""
        return self

    def saturated(self, y: Array) -> Any:
        """What `model.loss` adds to each row's loss. No parameter changes it."""
        return 0.0

    def times(self, curvature: Any, change: Scores) -> Scores:
        """Each row's Hessian times a change of its scores."""
        return curvature * change

    def diagonal(self, curvature: Any) -> Scores:
        """The diagonal of each row's Hessian."""
        return curvature

    def coupling(self, curvature: Any) -> Scores:
        """If `shift_invariant`, a `p` for each row whose `-p p'` gives the other entries."""
        diagonal = xp.maximum(self.diagonal(curvature), 0)
        return diagonal / xp.sqrt(diagonal.sum(0) + xp.finfo(diagonal.dtype).tiny)

    def targets(self, block: Block) -> Float[Array, "targets rows"]:
        """What `start` needs the moments of."""
        return xp.ones_like(block.weight)[None]

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        """Where to begin, from the targets' moments and their covariance with whitened features."""
        return Start(xp.ones(1), xp.zeros(1))
