"""What `train` minimises: a built-in model's loss on rows, or a module's own `loss` on arrays."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.experimental.sparse import BCOO
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._backend import xp
from .._core.model import AbstractModel
from .._data.design import is_sparse
from .._data.inputs import as_array, as_design, read_rows, require_shape
from .._data.names import Names
from .._data.rows import AbstractRows, Block
from .._data.schema import Schema
from .._data.sharded import ShardedRows
from .._data.traced import TracedRows

ANY_ROWS = Schema(None, None, sparse=True)


class Objective(NamedTuple):
    """A model's loss as a function of its trained leaves.

    Attributes:
        key: For a module's own loss, if that takes one.
    """

    frozen: PyTree
    keywords: dict[str, Any]
    key: PRNGKeyArray | None = None

    def loss(self, parameters: PyTree, rows: Any, step: Any = 0) -> Float[Array, ""]:
        model = eqx.combine(parameters, self.frozen)
        if not has_own_loss(model):
            return model._loss(rows, **self.keywords)
        x, y, weight, offset = rows.data
        if is_sparse(x):
            x = BCOO((x.entries, jnp.stack([x.row, x.column], 1)), shape=x.shape)
        key = None if self.key is None else jax.random.fold_in(self.key, step)
        extras = {"sample_weight": weight, "offset": offset, "key": key}
        extras = {name: value for name, value in extras.items() if value is not None}
        loss = model.loss(x, *(() if y is None else (y,)), **self.keywords, **extras)
        if not (eqx.is_inexact_array(loss) and loss.shape == ()):
            raise TypeError(
                f"{type(model).__name__}.loss must give one float, such as the mean over the rows, "
                f"not {jax.tree.map(jnp.shape, loss)} for shape."
            )
        return loss

    def slope(self, parameters: PyTree, rows: Any) -> tuple[Float[Array, ""], PyTree]:
        """The loss and its gradient."""
        return jax.value_and_grad(self.loss)(parameters, rows)

    def curvature(self, parameters: PyTree, direction: PyTree, rows: Any) -> PyTree:
        """The Hessian times `direction`."""
        direction = jax.tree.map(lambda d, p: d.astype(p.dtype), direction, parameters)
        return jax.jvp(lambda p: self.slope(p, rows)[1], (parameters,), (direction,))[1]


def has_own_loss(model: Any) -> bool:
    """Whether `model.loss` is not linjax's."""
    return not isinstance(model, AbstractModel) or type(model).loss is not AbstractModel.loss


def takes_key(model: Any) -> bool:
    """Whether `model.loss` names a `key`, as for dropout."""
    return has_own_loss(model) and "key" in inspect.signature(model.loss).parameters


def read_own(X: Any, y: Any, weight: Any, offset: Any, names: Names | None) -> AbstractRows:
    """The rows for a module's own loss: arrays of any shape, with the rows on their first axis."""
    rows = read_rows(ANY_ROWS, X, y, weight, offset, fitting=False, names=names, read=_block)
    if isinstance(rows, ShardedRows):  # The loss sees whole batches, which XLA is left to shard.
        rows = TracedRows(rows.data, width=rows.width, names=rows.names)
    return dataclasses.replace(rows, stages=()).then(_weights_alone)


def _block(_: Schema, X: Any, y: Any = None, weight: Any = None, offset: Any = None) -> Block:
    x = as_design(X)
    require_shape("X", x, (None, ...), "(rows, ...)")
    size = len(x)

    def read(name: str, value: Any, *rest: Any) -> Any:
        if value is None:
            return None
        array = as_array(name, value)
        require_shape(name, array, (size, *rest), f"({size}{', ...' * len(rest)}), as X has rows")
        return array

    return Block(x, read("y", y, ...), read("sample_weight", weight), read("offset", offset, ...))


def _weights_alone(block: Block) -> Block:
    """What features and labels may be is for the module to say, so only the weights are checked."""
    return ANY_ROWS(Block(xp.zeros((len(block.x), 1), block.x.dtype), weight=block.weight))
