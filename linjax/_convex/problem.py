"""The objective, and the passes over the rows that give its gradient and its Hessian's products."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from .._backend import is_differentiated, known, xp
from .._data.design import Design, combine, project
from .._data.rows import AbstractRows, Block
from .._numerics.penalty import penalty
from .family import AbstractFamily, Derivatives, Point, Scores


def predictor(point: Point, x: Design, extras: int = 0) -> Scores:
    """`weight @ x + bias`, in the dtype of `x`. The last `extras` outputs are a bias alone."""
    products = project(point[: len(point) - extras, :-1], x)
    if extras:
        products = xp.pad(products, ((0, extras), (0, 0)))
    products += xp.asarray(point[:, -1:], x.dtype)
    return products


def transposed(coefficients: Scores, x: Design, extras: int = 0) -> Point:
    """The transpose of `predictor`: each output's weighted sum of the rows `(x, 1)`."""
    sums = combine(coefficients[: len(coefficients) - extras], x)
    if extras:
        sums = xp.pad(sums, ((0, extras), (0, 0)))
    return xp.concatenate([sums, coefficients.sum(1, keepdims=True)], 1)


def scores_of(point: Point, block: Block, extras: int = 0) -> Scores:
    """The predictor plus the block's offsets."""
    return _with_offsets(predictor(point, block.x, extras), block, extras)


def _with_offsets(scores: Scores, block: Block, extras: int = 0) -> Scores:
    if block.offset is not None:
        offset = block.offset.reshape(len(block.offset), -1).T
        offset = offset[1:] - offset[:1] if len(offset) > len(scores) else offset  # Two classes.
        scores = scores + (xp.pad(offset, ((0, extras), (0, 0))) if extras else offset)
    if known(block.weight.all()):
        return scores
    # A deleted row may overflow, and 0 times infinity is NaN.
    deleted = (block.weight == 0) & xp.logical_not(is_differentiated(block.weight))
    return xp.where(deleted & (xp.arange(len(scores)) < len(scores) - extras)[:, None], 0, scores)


def weighted(values: Array, weight: Float[Array, " rows"]) -> Array:
    """`values` times the weight of their rows, which are on the last axis."""
    return values if known((weight == 1).all()) else values * weight


class Expansion(NamedTuple):
    """What the rows of `Problem.at` hold in place of their labels."""

    labels: Any
    scores: Scores
    derivatives: Derivatives


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """Minimise `mean family(weight @ x + bias + offset) + l2/2 weight^2 + l1 |weight|`.

    Attributes:
        l2, l1: A penalty for each term, which is 0 for the bias. `l1` is None if there is none.
        present, movable: The outputs and the terms that are fitted.
    """

    family: AbstractFamily
    total_weight: Float[Array, ""]
    l2: Float[Array, " terms"]
    l1: Float[Array, " terms"] | None
    present: Bool[Array, " outputs"]
    movable: Bool[Array, " terms"]

    @property
    def penalised(self) -> Bool[Array, " terms"]:
        """The terms that can't grow without end."""
        return (self.l2 > 0) if self.l1 is None else (self.l2 > 0) | (self.l1 > 0)

    def fitted(self, direction: Point) -> Point:
        """`direction`, with zeros for the parameters that aren't fitted."""
        if known(self.present.all() & self.movable.all()):
            return direction
        return xp.where(self.present[:, None] & self.movable, direction, 0)

    def free(self, direction: Point) -> Point:
        """The part of `direction` that is fitted, and that changes the objective."""
        direction = self.fitted(direction)
        if not self.family.shift_invariant:
            return direction
        shift = xp.einsum("kj->j", direction) / self.present.sum().astype(direction.dtype)
        shift = shift if self.l1 is None else xp.where(self.l1 == 0, shift, 0)
        return direction - (shift if known(self.present.all()) else self.present[:, None] * shift)

    def at(self, rows: AbstractRows, point: Point) -> AbstractRows:
        """The rows with their `Expansion` at `point`, which the passes below read."""
        return rows.then(Partial(_expanded, self.family, point)).retained()

    def evaluate(self, expanded: AbstractRows, point: Point) -> tuple[Array, Point]:
        """The objective, and the gradient of all of it but the `l1` penalty."""
        return self.averaged(*expanded.sum(loss_and_gradient, self.family), point)

    def averaged(self, loss: Array, gradient: Point, point: Point) -> tuple[Array, Point]:
        """The same, from the rows' summed `loss` and `gradient`."""
        objective = loss / self.total_weight + penalty(point, self.l2, self.l1)
        return objective, gradient / self.total_weight + self.l2 * point

    def hessian_times(self, expanded: AbstractRows, direction: Point) -> Point:
        """The product of the Hessian with `direction`."""
        product = expanded.sum(_hessian_times, self.family, direction)
        product *= 1 / self.total_weight
        product += self.l2 * direction
        return product


def _expanded(family: AbstractFamily, point: Point, block: Block) -> Block:
    if not family.quadratic:
        scores = scores_of(point, block, family.extras)
        return block._replace(y=Expansion(block.y, scores, family.derivatives(scores, block)))
    # The bias meets the labels first, so that a large mean costs the residuals no digits.
    products = project(point[:, :-1], block.x)
    constant = _with_offsets(xp.zeros_like(products) + point[:, -1:].astype(products.dtype), block)
    _, slope, curvature = family.derivatives(constant, block)
    slope = slope + products
    derivatives = Derivatives(xp.einsum("kn,kn->n", slope, slope) / 2, slope, curvature)
    return block._replace(y=Expansion(block.y, constant + products, derivatives))


def loss_and_gradient(block: Block, family: AbstractFamily) -> tuple[Array, Point]:
    """The weighted sums over an expanded block."""
    loss, slope, _ = block.y.derivatives
    gradient = transposed(weighted(slope, block.weight), block.x, family.extras)
    return weighted(loss, block.weight).sum(), gradient


def _hessian_times(block: Block, family: AbstractFamily, direction: Point) -> Point:
    change = predictor(direction, block.x, family.extras)
    product = family.times(block.y.derivatives.curvature, change)
    return transposed(weighted(product, block.weight), block.x, family.extras)
