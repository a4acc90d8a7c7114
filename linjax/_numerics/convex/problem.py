"""The problem, the coordinates that it is solved in, and the pass that evaluates it."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._data.design import combine, project
from ..._data.rows import Block

Scores = Float[Array, "outputs rows"]
Point = Float[Array, "outputs coordinates"]
"""Weights in a frame's coordinates, with the bias at the centre of the data as the last column."""


class Start(NamedTuple):
    """The best model without features, and a guess at the optimum in whitened coordinates."""

    counts: Float[Array, " classes"]
    """The weight of each class, or one total if there are no classes."""
    bias: Float[Array, " outputs"]
    loss: Float[Array, ""]
    guess: Point | None = None


class AbstractFamily(abc.ABC):
    """A convex, non-negative loss of one row's scores. Hashable, and a pytree with no leaves.

    With several outputs it is the softmax's: unchanged when a constant is added to all of them.
    """

    quadratic: ClassVar[bool] = False
    """Whether the curvature is constant. Otherwise it can vanish, and with it the minimum."""

    damping: ClassVar[float] = 0.0
    """The multiple of the gradient's length that steadies Newton's steps far from the optimum."""

    @abc.abstractmethod
    def __call__(self, scores: Scores, block: Block) -> Float[Array, " rows"]: ...

    @abc.abstractmethod
    def targets(self, block: Block) -> Float[Array, "targets rows"]:
        """What `start` needs the moments of."""

    @abc.abstractmethod
    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        """Where to begin, given the targets' moments and covariance with whitened features."""

    def slope(self, scores: Scores, block: Block) -> Scores:
        """Each row's gradient with respect to its scores."""
        return jax.grad(lambda scores: self(scores, block).sum())(scores)

    def curvature(self, scores: Scores, block: Block) -> tuple[Scores, Scores | None]:
        """The diagonal of each row's Hessian, and a `p` whose `-p p'` gives the other entries."""
        return jax.jvp(lambda s: self.slope(s, block), (scores,), (jnp.ones_like(scores),))[1], None


class Linear(NamedTuple):
    """The scores `weight @ (x - center) + bias`, or a gradient with respect to the two."""

    weight: Float[Array, "outputs features"]
    bias: Float[Array, " outputs"]


class Frame(NamedTuple):
    """The coordinates `matrix @ ((x - center) / scale)`, in which the features are near white.

    `covariance` and `stiffness` are the Hessians there of a unit-curvature loss and of the `l2`
    penalty. They are vectors if only their diagonals are used. `matrix` is None for the identity.
    """

    center: Float[Array, " features"]
    scale: Float[Array, " features"]
    matrix: Float[Array, "features features"] | None
    covariance: Float[Array, "..."]
    stiffness: Float[Array, "..."]

    def weights(self, point: Point) -> Linear:
        """A point as weights on the features."""
        weight = point[:, :-1] if self.matrix is None else point[:, :-1] @ self.matrix
        return Linear(weight / self.scale, point[:, -1])

    def vectors(self, vectors: Float[Array, "count features"]) -> Float[Array, "count features"]:
        """Centred rows, or gradients with respect to weights, in these coordinates."""
        vectors = vectors * (1 / self.scale)
        return vectors if self.matrix is None else vectors @ self.matrix.T

    def gradient(self, gradient: Linear) -> Point:
        """The transpose of `weights`."""
        return jnp.concatenate([self.vectors(gradient.weight), gradient.bias[:, None]], 1)


class Problem(NamedTuple):
    """What stays fixed during a fit."""

    frame: Frame
    total_weight: Float[Array, ""]
    present: Bool[Array, " outputs"]
    l2: Float[Array, ""]
    l1: Any
    """None for a smooth problem."""

    def free(self, direction: Point) -> Point:
        """Leave absent classes alone, and don't move along what a softmax can't see."""
        if len(direction) == 1:
            return direction
        present = self.present[:, None]
        mean = jnp.where(present, direction, 0).sum(0) / present.sum()
        if self.l1 is not None:  # The penalty does see a shift of the weights.
            mean = jnp.where(jnp.arange(len(mean)) == len(mean) - 1, mean, 0)
        return jnp.where(present, direction - mean, 0)

    @property
    def thresholds(self) -> Float[Array, " coordinates"]:
        """The `l1` penalty on each coordinate."""
        return jnp.append(self.l1 / self.frame.scale, 0)


class Evaluation(NamedTuple):
    """Weighted sums over rows of the loss, its gradient, and its curvature in each output."""

    loss: Float[Array, ""]
    gradient: Linear
    curvature: Float[Array, " outputs"]


def scores_of(block: Block, center: Array, at: Linear) -> tuple[Array, Scores]:
    """The centred rows and their scores, both zero for a row of weight 0."""
    centred = jnp.where((block.weight == 0)[:, None], 0, block.x - center)
    return centred, jnp.where(block.weight == 0, 0, project(at.weight, centred) + at.bias[:, None])


def evaluate(block: Block, family: AbstractFamily, center: Array, at: Linear) -> Evaluation:
    """One block's part of the loss and its derivatives."""
    centred, scores = scores_of(block, center, at)
    slope = family.slope(scores, block) * block.weight
    return Evaluation(
        (family(scores, block) * block.weight).sum(),
        Linear(combine(slope, centred), slope.sum(1)),
        (family.curvature(scores, block)[0] * block.weight).sum(1),
    )
