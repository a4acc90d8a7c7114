"""Any model, fitted to nonlinear features of the rows."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._backend import (
    Boxed,
    as_result,
    compiled_by_rows,
    float_dtype,
    is_differentiated,
    known,
    on_jax,
    select,
    stop_gradient,
    tracing,
    xp,
)
from .._core.model import AbstractClassifier, AbstractModel, Options, replace
from .._core.running import per_row
from .._core.solution import Solution
from .._data.design import finite_rows
from .._data.inputs import as_array, as_design, readable, rows_of
from .._data.limits import require_room
from .._data.rows import AbstractRows, Block
from .._data.schema import Classes, Schema
from .bases import AbstractBasis

# On the host a user's basis is compiled for this many rows, which so serves any number of them.
_COMPILED_ROWS = 1024


class BasisExpansion(AbstractClassifier):
    """A model of `basis(x)` in place of `x`. Its loss and keywords are the head's.

    The basis is applied to one block of rows at a time, so the expanded matrix never exists whole.
    `solve` fits the head, and is differentiable in the basis's parameters. The model has
    `predict_proba`, `predict_log_proba`, `transform` and `undecided` when its head does.

    Args:
        basis: `Polynomial`, `RBF`, `RandomFourier`, `OneHot`, or any module or function that maps
            one row, of any shape, to its features.
        head: A classifier or a `GLM`, with as many features as the basis gives.
        train_basis: Whether `train` changes the basis's parameters as well as the head's.

    Example:
        ```python
        basis = lj.Polynomial(4, 2)
        model = lj.BasisExpansion(basis, lj.FisherDiscriminant(basis.out_features, 3))
        labels = lj.solve(model, X, y, l2=1e-3).model.predict(X)
        ```
    """

    basis: Any
    head: Any
    train_basis: bool = eqx.field(static=True)

    def __init__(
        self, basis: Callable[..., Any], head: AbstractModel, *, train_basis: bool = False
    ) -> None:
        if not callable(basis) or isinstance(basis, type):
            raise TypeError(f"basis must be a module or a function of one row, not {basis!r:.80}.")
        if not isinstance(head, AbstractModel) or head._schema.labels is None:
            raise TypeError(f"head must be a classifier or a GLM, not {head!r:.80}.")
        if isinstance(basis, AbstractBasis):
            _require_match(basis.out_features, head._schema.width)
        self.basis, self.head, self.train_basis = basis, head, bool(train_basis)

    @property
    def num_classes(self) -> int:
        """The head's number of classes."""
        return self.head.num_classes

    @property
    def _schema(self) -> Schema:
        rows = self.basis._schema if isinstance(self.basis, AbstractBasis) else Schema(None, None)
        return dataclasses.replace(rows, labels=self.head._schema.labels)

    @property
    def _keywords(self) -> Mapping[str, Any]:
        return self.head._keywords

    # Scores

    def _through(self, method: str, x: Array, offset: Array | None = None) -> Array:
        """The head's `method` of the features of `x`, which are made a block at a time."""
        head = self.head._predictor() if method in ("_scores", "_contrasts") else self.head
        rows = self._expanded(rows_of(Block(x, offset=offset)))
        return rows.map(_of_head, head, method)

    def _scores(self, x: Float[Array, "rows ..."]) -> Float[Array, "rows classes"]:
        return self._through("_scores", x)

    def _contrasts(self, x: Float[Array, "rows ..."]) -> Float[Array, "rows classes"]:
        return self._through("_contrasts", x)

    def _mean(self, x: Float[Array, "rows ..."], offset: Array | None = None) -> Array:
        return self._through("_mean", x, offset)

    def _forwarded(self, method: str) -> Callable[..., Array]:
        """The head's public `method` as a function of raw rows; `AttributeError` if it has none."""
        getattr(self.head, method)
        return functools.partial(on_rows, self, functools.partial(per_row, _caller(method), self))

    def __call__(self, x: ArrayLike, *, key: PRNGKeyArray | None = None) -> Array:
        """The head's scores. `key` is unused, so that the model fits in `eqx.nn.Sequential`."""
        return self._forwarded("__call__")(x)

    def predict(self, X: ArrayLike, *, offset: ArrayLike | None = None) -> Array:
        """The head's prediction: a class, or a GLM's mean, which takes `offset`."""
        if offset is not None and "offset" not in self._keywords:
            raise TypeError(f"{type(self.head).__name__} takes no offset.")
        if offset is None and isinstance(self._schema.labels, Classes):
            return on_rows(self, super().predict, X)
        return self._forwarded("predict")(X, offset=offset)

    @property
    def predict_proba(self) -> Callable[[ArrayLike], Float[Array, "*batch classes"]]:
        """`predict_proba(X)`, each class's probability, if the head has it."""
        return self._forwarded("predict_proba")

    @property
    def predict_log_proba(self) -> Callable[[ArrayLike], Float[Array, "*batch classes"]]:
        """`predict_log_proba(X)`, if the head has it."""
        return self._forwarded("predict_log_proba")

    @property
    def transform(self) -> Callable[[ArrayLike], Float[Array, "*batch components"]]:
        """`transform(X)`, the coordinates on the head's axes, if it has any."""
        return self._forwarded("transform")

    @property
    def eigenvalues(self) -> Float[Array, " components"]:
        """The eigenvalues of the head's axes, if it has any."""
        return self.head.eigenvalues

    @property
    def undecided(self) -> Callable[[ArrayLike], Array]:
        """`undecided(X)`, if the head has it."""
        return self._forwarded("undecided")

    # The loss and the exact solution are the head's, on the expanded rows.

    def _expanded(self, rows: AbstractRows) -> AbstractRows:
        schema = self.head._schema
        basis = self.basis
        if not isinstance(basis, AbstractBasis):
            with on_jax():  # Its arrays go to the device once, and not for each block.
                basis = as_result(basis)
        stage = Partial(_expand, Boxed(basis), schema)
        return rows.then(stage, width=schema.width)

    def _resolve(self, rows: AbstractRows, keywords: dict[str, Any]) -> dict[str, Any]:
        return self.head._resolve(self._expanded(rows), keywords)

    def _loss(self, rows: AbstractRows, **keywords: Any) -> Float[Array, ""]:
        return self.head._loss(self._expanded(rows), **keywords)

    def _solve(self, rows: AbstractRows, options: Options, **keywords: Any) -> Solution[Self]:
        rows = self._expanded(rows)
        if rows.size is not None and rows.is_wide:  # The head then works on all the rows at once.
            alternative = "Use a smaller basis, or train with a batch_size."
            require_room("The expanded rows", (rows.size, rows.width), alternative)
        solution = self.head._solve(rows, options, **keywords)
        return dataclasses.replace(solution, model=replace(self, head=solution.model))

    def _finish(self, rows: AbstractRows, **keywords: Any) -> Self:
        return replace(self, head=self.head._finish(self._expanded(rows), **keywords))

    def _trainable(self) -> Any:
        flags = jax.tree.map(lambda leaf: self.train_basis and eqx.is_inexact_array(leaf), self)
        return replace(flags, head=self.head._trainable())


def _require_match(given: int, wanted: int | None) -> None:
    if wanted is not None and given != wanted:
        raise ValueError(
            f"The basis gives {given} features, but the head takes {wanted}. Build the head with "
            f"in_features={given}."
        )


def _expand(basis: Boxed[Any], head: Schema, block: Block) -> Block:
    """The stage that makes a block of raw rows into one that the head can trust."""
    x, function = block.x, basis.value
    if isinstance(function, AbstractBasis):
        features = function._expand(x)
    else:
        features = _row_by_row(function, x, block.weight)
    if head.width is not None:
        features = features.reshape(len(x), math.prod(features.shape[1:]))
        _require_match(features.shape[1], head.width)
    finite = finite_rows(x)  # A basis may hide a bad value, as exp(-inf) does.
    if not known(finite.all()):
        features = features * _down_rows(xp.where(finite, 1, xp.nan).astype(x.dtype), features)
    return head(block._replace(x=features))


def _row_by_row(basis: Any, x: Array, weight: Array | None) -> Array:
    """A user's basis of each row."""
    if not len(x):
        return _row_by_row(basis, xp.zeros((1, *x.shape[1:]), x.dtype), None)[:0]
    # A deleted row is zeros, where the basis may have no derivative: a live row stands in for it.
    if weight is not None and not known((weight != 0).all()):
        live = (weight != 0) | is_differentiated(weight)
        x = xp.where(_down_rows(live, x), x, stop_gradient(x[live.argmax()]))
        basis = select(live.any(), Boxed(basis), stop_gradient(Boxed(basis))).value
    return xp.asarray(compiled_by_rows(_of_each_row, x, basis, length=_COMPILED_ROWS), x.dtype)


def _of_each_row(x: Array, basis: Any) -> Array:
    return jax.vmap(lambda row: jnp.atleast_1d(basis(row)))(x).astype(x.dtype)


def _down_rows(values: Array, like: Array) -> Array:
    return values.reshape(-1, *(1,) * (like.ndim - 1))


def _of_head(block: Block, head: Any, method: str) -> Array:
    return getattr(head, method)(
        block.x, **({} if block.offset is None else {"offset": block.offset})
    )


@functools.cache
def _caller(method: str) -> Callable[..., Array]:
    """One function for each method, since it is a key of the compilation cache."""
    return lambda model, *data: model._through(method, *data)


def on_rows(model: AbstractModel, function: Callable[..., Array], X: Any, **each: Any) -> Array:
    """`function` of the rows of `X`, which may have any leading axes, and of a value for `each`.

    Only a user's basis knows the shape of its rows, so it is tried on them: the first axis alone
    as the rows, then more axes, then all of `X` as one row.
    """
    if not isinstance(model, BasisExpansion) or model._schema.width is not None:
        return function(X, **each)
    shape = as_design(X).shape
    tried = (*range(1, len(shape)), 0) if len(shape) > 1 else ()
    axes = next((axes for axes in tried if _takes(model, shape[axes:])), 1)
    if axes == 1:
        return function(X, **each)

    def flat(name: str, value: Any) -> Any:
        array = readable(as_array(name, value))
        return array.reshape(-1, *array.shape[axes:])

    each = {name: flat(name, value) for name, value in each.items() if value is not None}
    values = readable(function(flat("X", X), **each))
    return as_result(values.reshape(shape[:axes] + values.shape[1:]))


@jax.jit
@tracing
def _trial(model: Boxed[BasisExpansion], x: Array) -> Array:
    return model.value._through("__call__", x)


def _takes(model: BasisExpansion, shape: tuple[int, ...]) -> bool:
    with contextlib.suppress(TypeError, ValueError, IndexError):
        _trial.eval_shape(Boxed(model), jax.ShapeDtypeStruct((1, *shape), float_dtype()))
        return True
    return False
