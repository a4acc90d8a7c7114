"""Rosenblatt's perceptron: correct each mistake as it comes."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .. import losses
from .._backend import custom_jvp, float_dtype, loop, select, tracing, when, xp
from .._core.model import AbstractLinearClassifier, Options, replace
from .._core.solution import Solution, Status, conclude, first_of, is_failure
from .._data.rows import AbstractRows, Block
from .._data.schema import Classes, Schema
from .._data.sharded import ShardedRows
from .._numerics.sequence import at, epoch, plus_at
from . import linear
from .tally import tally

# By default there are enough epochs to visit this many rows, within these bounds.
_VISITS, _FEWEST_EPOCHS, _MOST_EPOCHS = 2_000_000, 10, 1000
# An accelerator scores this many rows in the time that it takes to score one.
_ROWS_AHEAD = 256

Scores = Float[Array, "outputs rows"]


class Perceptron(AbstractLinearClassifier):
    """A linear classifier that learns only from its mistakes.

    A row's margin is its own class's score less the best other, and a margin of 0 or less is a
    mistake. The loss is the mean of `-margin` over the rows, counting only mistakes. Zero weights
    minimise it, so `solve` follows the classical rule instead: on a mistake, add the row to its own
    class's weights and subtract it from its rival's. That is `optax.sgd(1.0)` on one row a step.

    `solve` stops at the first epoch with no mistake, or after `max_steps` epochs: by default 1,000,
    falling to 10 for 200,000 rows or more. It has no derivative, and doesn't take sharded rows.

    Args:
        in_features: The number of features.
        num_classes: The number of classes.
        shuffle: Whether to visit the rows in a fixed pseudo-random order, or as they are given.
        average: Whether, if every epoch has mistakes, to give the mean of the weights over all
            visits, which is far steadier than the last of them.
        key: For a random starting point; without it the parameters are zero.

    Example:
        ```python
        is_setosa = y == 0
        model = lj.solve(lj.Perceptron(4, 2), X, is_setosa).model
        ```
    """

    weight: Float[Array, "outputs features"]
    bias: Float[Array, " outputs"]
    num_classes: int = eqx.field(static=True)
    shuffle: bool = eqx.field(static=True)
    average: bool = eqx.field(static=True)

    _keywords: ClassVar[Mapping[str, Any]] = {}

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        shuffle: bool = True,
        average: bool = True,
        key: PRNGKeyArray | None = None,
    ) -> None:
        self.weight, self.bias = linear.initial(in_features, linear.num_outputs(num_classes), key)
        self.num_classes = int(num_classes)
        self.shuffle, self.average = bool(shuffle), bool(average)

    @property
    def _schema(self) -> Schema:
        return Schema(self.weight.shape[-1], Classes(self.num_classes), sparse=True)

    def _loss(self, rows: AbstractRows, *, mistakes: bool = False) -> Float[Array, ""]:
        """The criterion; or with `mistakes`, the share of the rows that are mistakes."""
        row_loss = _is_mistake if mistakes else _criterion
        return linear.mean_loss(rows, row_loss, self.weight, self.bias)

    def _solve(self, rows: AbstractRows, options: Options) -> Solution[Self]:
        if isinstance(rows, ShardedRows):
            raise ValueError(
                "The perceptron's rule takes one row after another, so it can't be solved on rows "
                "sharded over devices. Use train, with optax.sgd and a batch_size."
            )
        rows, start = _without_derivative((rows, _Linear(self.weight, self.bias)))
        found = tally(rows.then(_without_features, width=1), self._schema)
        usual = xp.clip(xp.ceil(_VISITS / found.weight), _FEWEST_EPOCHS, _MOST_EPOCHS)
        limit = usual if options.max_steps is None else options.max_steps
        limit = xp.where(is_failure(found.status()), 0, limit)
        through = epoch(rows, _through_block, shuffle=self.shuffle)

        def more(run: tuple[_Learner, Array]) -> Array:
            learner, epochs = run
            return learner.erred & (epochs < limit) & xp.isfinite(learner.now.weight).all()

        def next_epoch(run: tuple[_Learner, Array]) -> tuple[_Learner, Array]:
            return through(run[0]._replace(erred=xp.asarray(False))), run[1] + 1

        start = _Linear(*(xp.asarray(leaf, float_dtype()) for leaf in start))
        learner = _Learner(start, start, xp.zeros((), float_dtype()), xp.asarray(True))
        learner, epochs = loop(more, next_epoch, (learner, xp.int32(0)))
        weight, bias = select(learner.erred & self.average, learner.mean, learner.now)
        model = replace(self, weight=weight, bias=bias)
        loss = model._loss(rows)
        found = when(~xp.isfinite(loss), lambda: tally(rows, self._schema), found)
        status = first_of(
            (is_failure(found.status()), found.status()),
            (~(xp.isfinite(loss) & xp.isfinite(weight).all()), Status.diverged),
            (learner.erred, Status.max_steps),
        )
        return conclude(model, loss, status, epochs)


def _criterion(scores: Scores, block: Block) -> Float[Array, " rows"]:
    return losses.perceptron_criterion.derivatives(scores, block.y).loss


def _without_features(block: Block) -> Block:
    """The features need no pass of their own to be checked: a bad one spoils the loss."""
    return block._replace(x=xp.zeros((len(block.weight), 1), block.weight.dtype))


def _is_mistake(scores: Scores, block: Block) -> Float[Array, " rows"]:
    return (losses.margin(scores, block.y) <= 0).astype(scores.dtype)


# The classical rule


class _Linear(NamedTuple):
    weight: Float[Array, "outputs features"]
    bias: Float[Array, " outputs"]


class _Learner(NamedTuple):
    """The parameters, their mean over the visits so far, and whether this epoch had a mistake."""

    now: _Linear
    mean: _Linear
    visits: Float[Array, ""]
    erred: Bool[Array, ""]


class _Place(NamedTuple):
    """The state within a block. `lag` sums each update times the visits that came before it."""

    row: Int[Array, ""]
    now: _Linear
    lag: _Linear
    visits: Float[Array, ""]
    erred: Bool[Array, ""]


def _correct_mistakes(place: _Place, block: Block, count: Array, *, ahead: int) -> _Place:
    """Score `ahead` rows, correct the first mistake among them, and go on from the next row."""

    def corrected(linear: _Linear, row: Array, rival: Array, size: Array) -> _Linear:
        weight, bias = linear
        label = at(block.y, row)
        signs = [(0, 2 * label - 1)] if len(bias) == 1 else [(label, 1), (rival, -1)]
        for k, sign in signs:
            weight = block.x.added(weight, k, sign * size, row)
            bias = plus_at(bias, (k,), sign * size)
        return _Linear(weight, bias)

    def step(place: _Place) -> _Place:
        now, steps = place.now, jnp.arange(ahead, dtype=np.int32)
        rows = place.row + steps
        y, weight = (jax.vmap(functools.partial(at, a))(rows) for a in (block.y, block.weight))
        weight = jnp.where(rows < count, weight, 0)
        scores = (jax.vmap(functools.partial(block.x.product, now.weight))(rows) + now.bias).T
        wrong = ~(losses.margin(scores, y) > 0) & (weight != 0)
        first = jnp.where(wrong, steps, ahead - 1).min()
        row, size, rival = place.row + first, at(weight, first), at(losses.rival(scores, y), first)
        visits = place.visits + jnp.where(steps < first, weight, 0).sum()

        def update(_: Array, pair: tuple[_Linear, _Linear]) -> tuple[_Linear, _Linear]:
            now, lag = pair
            return corrected(now, row, rival, size), corrected(lag, row, rival, size * visits)

        # A loop of one turn or none changes the weights in place, where a branch would copy them.
        now, lag = lax.fori_loop(0, wrong.any().astype(int), update, (now, place.lag))
        return _Place(row + 1, now, lag, visits + size, place.erred | wrong.any())

    return loop(lambda place: place.row < count, step, place)


@sequential_vmap
def _in_one_kernel(place: _Place, block: Block, count: Array) -> Any:
    """On a CPU, XLA would start a kernel for each operation on each row: five times as slow."""
    result = jax.jit(functools.partial(_correct_mistakes, ahead=1))(place, block, count)
    return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")


@jax.jit
@tracing
def _through_block(learner: _Learner, block: Block, count: Array) -> _Learner:
    lag, visits = jax.tree.map(jnp.zeros_like, (learner.now, learner.visits))
    _, now, lag, visits, erred = lax.platform_dependent(
        _Place(jnp.int32(0), learner.now, lag, visits, learner.erred),
        block,
        count,
        cpu=_in_one_kernel,
        default=functools.partial(_correct_mistakes, ahead=_ROWS_AHEAD),
    )
    total = learner.visits + visits

    def averaged(mean: Array, now: Array, lag: Array) -> Array:
        return mean + (visits * (now - mean) - lag) / jnp.where(total == 0, 1, total)

    return _Learner(now, jax.tree.map(averaged, learner.mean, now, lag), total, erred)


@custom_jvp
def _without_derivative(inputs: Any) -> Any:
    return inputs


@_without_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "The perceptron's fit has no derivative: it jumps whenever a row becomes a mistake. "
        "Differentiate a LogisticRegression or LeastSquaresClassifier fit instead, or put "
        "jax.lax.stop_gradient on this fit's inputs."
    )
