"""Rosenblatt's perceptron: correct each mistake as it comes."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._backend import compiled, float_dtype, is_eager, loop, select, when
from .._core.model import AbstractLinearClassifier, Options, replace
from .._core.solution import Solution, Status, conclude, first_of, is_failure
from .._data.rows import AbstractRows, Block
from .._data.schema import Classes, Schema
from .._data.sharded import ShardedRows
from .._numerics.guarded import positive_or_one
from .._numerics.sequence import folding, products, row_by_row
from . import linear
from .tally import Tally, tally

# By default there are enough epochs to visit this many rows, within these bounds.
_VISITS, _FEWEST_EPOCHS, _MOST_EPOCHS = 2_000_000, 10, 1000
_NARROW = 128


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
        self.num_classes, self.shuffle, self.average = (
            int(num_classes),
            bool(shuffle),
            bool(average),
        )

    @property
    def _schema(self) -> Schema:
        return Schema(self.weight.shape[-1], Classes(self.num_classes))

    def _loss(self, rows: AbstractRows) -> Float[Array, ""]:
        return linear.mean_loss(rows, _criterion, self.weight, self.bias)

    def _solve(self, rows: AbstractRows, options: Options) -> Solution[Self]:
        if isinstance(rows, ShardedRows):
            raise ValueError(
                "The perceptron's rule takes one row after another, so it can't be solved on rows "
                "sharded over devices. Use train, with optax.sgd and a batch_size."
            )
        start = self
        if not is_eager():
            rows, start = _without_derivative((rows, self))
        found = tally(rows.then(_without_features), self._schema)
        epoch = folding(rows, _through, shuffle=self.shuffle)
        run = loop(
            lambda run: run.more,
            lambda run: run.after(epoch(run.learner)),
            _begin(start, found, options.max_steps),
        )
        model = start._learnt(run.learner)
        loss = model._loss(rows)
        found = when(_is_spoilt(loss), lambda: tally(rows, self._schema), found)
        return _concluded(model, loss, found, run)

    @compiled
    def _learnt(self, learner: "_Learner") -> Self:
        weight, bias = select(learner.erred & self.average, learner.mean, learner.now)
        return replace(self, weight=weight, bias=bias)


def _rival(scores: Float[Array, "classes *rows"], y: Int[Array, "*rows"]) -> Int[Array, "*rows"]:
    """The best wrong class. As in `predict`, a tie goes to the larger label."""
    labels = lax.broadcasted_iota(np.int32, scores.shape, 0)
    wrong = jnp.where(labels == y, -jnp.inf, scores)
    return len(scores) - 1 - wrong[::-1].argmax(0).astype(np.int32)


def _criterion(scores: Float[Array, "outputs rows"], block: Block) -> Float[Array, " rows"]:
    if len(scores) == 1:
        margin = (2 * block.y - 1) * scores[0]
    else:
        labels = jnp.arange(len(scores))[:, None]
        own, rival = labels == block.y, labels == _rival(scores, block.y)
        margin = (jnp.where(own, scores, 0) - jnp.where(rival, scores, 0)).sum(0)
    # Unlike `relu` and `maximum`, this has slope -1 at a margin of 0, where every row starts.
    # The product makes an infinite margin NaN.
    return jnp.where(margin > 0, 0 * margin, -margin)


# The classical rule


class _Linear(NamedTuple):
    weight: Float[Array, "outputs features"]
    bias: Float[Array, " outputs"]

    def scores(self, x: Float[Array, " features"]) -> Float[Array, " outputs"]:
        return products(self.weight, x) + self.bias

    def plus(self, k: Any, size: Array, x: Float[Array, " features"]) -> "_Linear":
        """Add `size` times a row, with its constant 1, to output `k`."""

        def add(array: Array, change: Array) -> Array:
            old = lax.dynamic_index_in_dim(array, k, allow_negative_indices=False)
            return lax.dynamic_update_index_in_dim(
                array, old + change, k, 0, allow_negative_indices=False
            )

        return _Linear(add(self.weight, size * x), add(self.bias, size))


class _Learner(NamedTuple):
    """The parameters, their mean over the visits so far, and whether this epoch had a mistake."""

    now: _Linear
    mean: _Linear
    visits: Float[Array, ""]
    erred: Bool[Array, ""]


class _Block(NamedTuple):
    """Within a block, `lag` sums each update times the visits that came before it."""

    now: _Linear
    lag: _Linear
    visits: Float[Array, ""]
    erred: Bool[Array, ""]


def _correct(state: _Block, row: Block) -> _Block:
    now, lag, scores = state.now, state.lag, state.now.scores(row.x)
    if len(scores) == 1:
        sign = (2 * row.y - 1).astype(scores.dtype)
        margin, changes = sign * scores[0], [(0, sign)]
    else:
        rival = _rival(scores, row.y)
        margin, changes = scores[row.y] - scores[rival], [(row.y, 1), (rival, -1)]
    size = jnp.where(margin > 0, 0, row.weight)

    def update(pair: tuple[_Linear, _Linear]) -> tuple[_Linear, _Linear]:
        now, lag = pair
        for k, sign in changes:
            now = now.plus(k, sign * size, row.x)
            lag = lag.plus(k, sign * size * state.visits, row.x)
        return now, lag

    if len(row.x) <= _NARROW:  # Adding zeros is then quicker than a branch.
        now, lag = update((now, lag))
    else:
        now, lag = lax.fori_loop(0, (size != 0).astype(int), lambda _, s: update(s), (now, lag))
    return _Block(now, lag, state.visits + row.weight, state.erred | (size != 0))


def _through(learner: _Learner, block: Block) -> _Learner:
    lag, visits = jax.tree.map(jnp.zeros_like, (learner.now, learner.visits))
    now, lag, visits, erred = row_by_row(
        _correct, _Block(learner.now, lag, visits, learner.erred), block
    )
    total = learner.visits + visits

    def averaged(mean: Array, now: Array, lag: Array) -> Array:
        return mean + (visits * (now - mean) - lag) / positive_or_one(total)

    return _Learner(now, jax.tree.map(averaged, learner.mean, now, lag), total, erred)


class _Run(NamedTuple):
    learner: _Learner
    epochs: Int[Array, ""]
    limit: Int[Array, ""]
    more: Bool[Array, ""]

    @compiled
    def after(self, learner: _Learner) -> "_Run":
        """The run after one more epoch."""
        more = (
            learner.erred & (self.epochs + 1 < self.limit) & jnp.isfinite(learner.now.weight).all()
        )
        learner = learner._replace(erred=learner.erred & ~more)
        return _Run(learner, self.epochs + 1, self.limit, more)


@compiled
def _begin(model: Perceptron, found: Tally, limit: Any) -> _Run:
    if limit is None:
        limit = jnp.clip(jnp.ceil(_VISITS / found.weight), _FEWEST_EPOCHS, _MOST_EPOCHS)
    start = _Linear(model.weight.astype(float_dtype()), model.bias.astype(float_dtype()))
    learner = _Learner(start, start, jnp.zeros((), float_dtype()), jnp.array(False))
    return _Run(learner, jnp.int32(0), jnp.int32(limit), ~is_failure(found.status()))


def _without_features(block: Block) -> Block:
    """The features need no pass of their own to be checked: a bad one spoils the loss."""
    return block._replace(x=block.x[:, :0])


@compiled
def _is_spoilt(loss: Array) -> Bool[Array, ""]:
    return ~jnp.isfinite(loss)


@compiled
def _concluded(model: Any, loss: Array, found: Tally, run: _Run) -> Solution[Any]:
    finite = jnp.isfinite(loss) & jnp.isfinite(model.weight).all()
    status = first_of(
        (is_failure(found.status()), found.status()),
        (~finite, Status.diverged),
        (run.learner.erred, Status.max_steps),
    )
    return conclude(model, loss, status, run.epochs)


@jax.custom_jvp
def _without_derivative(inputs: Any) -> Any:
    return inputs


@_without_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "The perceptron's fit has no derivative: it jumps whenever a row becomes a mistake. "
        "Differentiate a LogisticRegression or LeastSquaresClassifier fit instead, or put "
        "jax.lax.stop_gradient on this fit's inputs."
    )
