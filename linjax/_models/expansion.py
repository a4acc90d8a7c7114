"""Any model, fitted to nonlinear features of the rows."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from .._backend import Boxed, float_dtype, select
from .._core.model import AbstractClassifier, AbstractModel, Options, replace
from .._core.running import per_row
from .._core.solution import Solution
from .._data.inputs import as_array, rows_of
from .._data.limits import require_room
from .._data.rows import AbstractRows, Block
from .._data.schema import Schema
from .._data.traced import TracedRows
from .bases import AbstractBasis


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
        block = Block(x, offset=offset)
        rows = rows_of(block) if len(x) else TracedRows(block, 1)
        return self._expanded(rows).map(_of_head, Boxed((self.head, method)))

    def _scores(self, x: Float[Array, "rows ..."]) -> Float[Array, "rows classes"]:
        return self._through("_scores", x)

    def _contrasts(self, x: Float[Array, "rows ..."]) -> Float[Array, "rows classes"]:
        return self._through("_contrasts", x)

    def _mean(self, x: Float[Array, "rows ..."], offset: Array | None = None) -> Array:
        return self._through("_mean", x, offset)

    def _forwarded(self, method: str) -> Callable[[ArrayLike], Array]:
        """The head's public `method` as a function of raw rows; `AttributeError` if it has none."""
        getattr(self.head, method)
        return lambda X: on_rows(self, lambda x: per_row(_caller(method), self, x), X)

    def __call__(self, x: ArrayLike, *, key: PRNGKeyArray | None = None) -> Array:
        """The head's scores. `key` is unused, so that the model fits in `eqx.nn.Sequential`."""
        return self._forwarded("__call__")(x)

    def predict(self, X: ArrayLike, *, offset: ArrayLike | None = None) -> Array:
        """The head's prediction: a class, or a GLM's mean, which takes `offset`."""
        if "offset" in self._keywords:
            mean = functools.partial(per_row, BasisExpansion._mean, self)
            return on_rows(self, mean, X, **({} if offset is None else {"offset": offset}))
        if offset is not None:
            raise TypeError(f"Only a GLM takes an offset, not {type(self.head).__name__}.")
        return on_rows(self, super().predict, X)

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
        return rows.then(Partial(_expand, Boxed(self.basis), schema), width=schema.width)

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
    x = block.x
    if isinstance(basis.value, AbstractBasis):
        features = basis.value._expand(x)
    else:
        features = _row_by_row(basis, x, block.weight != 0)
    if head.width is not None:
        features = lax.collapse(features, 1)
        _require_match(features.shape[1], head.width)
    # A basis may hide a bad value, as exp(-inf) does.
    valid = jnp.where(jnp.isfinite(lax.collapse(x, 1)).all(1), 1, jnp.nan)
    return head(block._replace(x=features * _down_rows(valid, features)))


def _row_by_row(basis: Boxed[Any], x: Array, live: Bool[Array, " rows"]) -> Array:
    """A deleted row is zeros, where a user's basis may have no derivative: lend it a live row."""
    if len(x):
        x = jnp.where(_down_rows(live, x), x, lax.stop_gradient(x[live.argmax()]))
    function = select(live.any(), basis, lax.stop_gradient(basis)).value
    return jax.vmap(lambda row: jnp.atleast_1d(function(row)))(x).astype(x.dtype)


def _down_rows(values: Array, like: Array) -> Array:
    return jnp.expand_dims(values, tuple(range(1, like.ndim)))


def _of_head(block: Block, call: Boxed[tuple[Any, str]]) -> Array:
    head, method = call.value
    return getattr(head, method)(block.x, *(() if block.offset is None else (block.offset,)))


@functools.cache
def _caller(method: str) -> Callable[[BasisExpansion, Array], Array]:
    """One function for each method, since it is a key of the compilation cache."""
    return lambda model, x: model._through(method, x)


def on_rows(model: AbstractModel, function: Callable[..., Array], X: Any, **each: Any) -> Array:
    """`function` of the rows of `X`, which may have any leading axes, and of a value for `each`.

    Only a user's basis knows the shape of its rows, so it is tried on them: the first axis alone
    as the rows, then more axes, then all of `X` as one row.
    """
    x = as_array("X", X)
    if isinstance(model, BasisExpansion) and model._schema.width is None and len(x.shape) > 1:
        for axes in (*range(1, len(x.shape)), 0):
            if _takes(model, x.shape[axes:]):
                each = {name: as_array(name, value).reshape(-1) for name, value in each.items()}
                values = function(x if axes == 1 else x.reshape(-1, *x.shape[axes:]), **each)
                return values.reshape(x.shape[:axes] + values.shape[1:])
    return function(x, **each)


@jax.jit
def _trial(model: Boxed[BasisExpansion], x: Array) -> Array:
    return model.value._through("__call__", x)


def _takes(model: BasisExpansion, shape: tuple[int, ...]) -> bool:
    with contextlib.suppress(TypeError, ValueError, IndexError):
        _trial.eval_shape(Boxed(model), jax.ShapeDtypeStruct((1, *shape), float_dtype()))
        return True
    return False
