"""The abstract models. A concrete one adds parameters, `_scores`, `_loss` and `_solve`."""

import abc
import types
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._numerics.moments import Scatter, Sums, project
from .._numerics.rows import AbstractRows
from .._numerics.tracing import is_eager
from .faults import row_of
from .geometry import Hyperplane
from .inputs import as_array, read_rows
from .keywords import in_range, read_keywords
from .running import per_row, run
from .schema import Schema
from .solution import Solution


class Options(NamedTuple):
    """How hard an iterative solver tries. None is the solver's own default."""

    max_steps: Any = None
    tol: Any = None
    sums: Sums | None = None
    """For logistic regression: the rows' pooled class sums, if they are already known."""


class AbstractModel(eqx.Module):
    """Parameters, a loss, and its exact minimiser.

    The private methods take rows that have been through `_schema`, and keywords that have been
    through `read_keywords`. They never raise on data, and run under both runners: outside passes
    and `compiled` steps they do no arithmetic, or each operation would be compiled on its own.
    """

    _schema: eqx.AbstractVar[Schema]
    _keywords: eqx.AbstractVar[Mapping[str, Any]]
    """The keywords of the loss, and their defaults."""

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            """A public method is a pytree, as Equinox's are, at a fraction of their cost."""
            value = object.__getattribute__(self, name)
            if name[0] == "_" or type(value) is not types.MethodType or value.__self__ is not self:
                return value
            method = jax.tree_util.Partial(value.__func__, self)
            method.__name__, method.__doc__, method.__self__ = name, value.__doc__, self
            return method

    @abc.abstractmethod
    def _loss(self, rows: AbstractRows, **keywords: Any) -> Float[Array, ""]: ...

    @abc.abstractmethod
    def _solve(self, rows: AbstractRows, options: Options, **keywords: Any) -> Solution[Self]: ...

    def _resolve(self, rows: AbstractRows, keywords: dict[str, Any]) -> dict[str, Any]:
        """Settle the keywords that depend on all the data, for `_loss`, `_solve` and `_finish`."""
        return keywords

    def _finish(self, rows: AbstractRows, **keywords: Any) -> Self:
        """After training, set the parameters that the loss leaves free."""
        return self

    def _trainable(self) -> Any:
        """Which leaves `train` changes by default, as a filter for `eqx.partition`."""
        return eqx.is_inexact_array

    def _read(
        self, X: Any, y: Any, sample_weight: Any, keywords: Mapping[str, Any], fitting: bool = True
    ) -> tuple[AbstractRows, dict[str, Any]]:
        """Check a user's data and keywords."""
        checked = read_keywords(type(self).__name__, self._keywords, keywords)
        offset = keywords.get("offset")
        return read_rows(self._schema, X, y, sample_weight, offset, fitting=fitting), checked

    def loss(
        self, X: Any, y: Any = None, *, sample_weight: Any = None, **keywords: Any
    ) -> Float[Array, ""]:
        """The function that `solve` and `train` minimise. NaN if a label is out of range."""
        rows, checked = self._read(X, y, sample_weight, keywords, fitting=False)
        return jnp.asarray(run(_loss, rows, self, checked))


def _loss(rows: AbstractRows, model: AbstractModel, keywords: dict[str, Any]) -> Array:
    loss = model._loss(rows, **model._resolve(rows, keywords))
    return loss if is_eager() else loss * jnp.where(in_range(keywords), 1, jnp.nan)


class AbstractClosedForm(AbstractModel):
    """A model that is a formula of moments, so that it can be solved from them alone."""

    _scatter: eqx.AbstractClassVar[Scatter]
    """The least that the moments must hold."""

    @abc.abstractmethod
    def _from_sums(self, sums: Sums, rows: AbstractRows | None, **keywords: Any) -> Solution[Self]:
        """The fit to `sums`. `rows` are theirs, for a second pass if they are ill-conditioned."""


class AbstractClassifier(AbstractModel):
    """A model that gives each class a score, and predicts the highest."""

    num_classes: eqx.AbstractVar[int]

    @abc.abstractmethod
    def _scores(self, x: Float[Array, "rows features"]) -> Float[Array, "rows classes"]: ...

    def _contrasts(self, x: Float[Array, "rows features"]) -> Float[Array, "rows classes"]:
        """The scores up to a constant for each row, where dropping one gains accuracy."""
        return self._scores(x)

    def _predictor(self) -> Any:
        """The model's `_schema`, `_scores` and `_contrasts`, after any work that needs no rows."""
        return self

    def __call__(
        self, x: Float[ArrayLike, "*batch features"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch classes"]:
        """The scores. `key` is unused, so that the model fits in `eqx.nn.Sequential`."""
        return per_row(_scores, self._predictor(), x)

    def predict(self, X: Float[ArrayLike, "*batch features"]) -> Int[Array, "*batch"]:
        """The class of highest score, with ties going to the larger label.

        On NaN scores it raises when called eagerly, and gives -1 when traced.
        """
        labels = per_row(_predict, self._predictor(), X, on_device=False)
        if not isinstance(labels, Tracer) and labels.size and labels.min() < 0:
            _refuse_nan_scores(self, X, labels)
        return jax.device_put(labels) if isinstance(labels, np.ndarray) else labels


def last_argmax(scores: Float[Array, "rows classes"]) -> Int[Array, " rows"]:
    """The last position of each row's maximum, or -1 if the row has a NaN."""
    scores, labels = scores.T, jnp.arange(scores.shape[1], dtype=scores.dtype)[:, None]
    best = jnp.where(scores == scores.max(0), labels, -1).max(0)
    return jnp.where(jnp.isnan(scores).any(0), -1, best).astype(jnp.int32)


def _scores(model: AbstractClassifier, x: Array) -> Array:
    return model._scores(x)


def _predict(model: AbstractClassifier, x: Array) -> Array:
    return last_argmax(model._contrasts(x))


def _refuse_nan_scores(model: AbstractClassifier, X: Any, labels: Any) -> None:
    row = int(labels.ravel().argmin())
    x = as_array("X", X)
    values = row_of(x if labels.ndim == 1 else x.reshape(labels.size, -1), row)
    bad = np.flatnonzero(~np.isfinite(values.astype(np.float64)))
    cause = "the model's parameters are not finite, or the scores overflow"
    if len(bad):
        cause = f"its column {bad[0]} is {values.flat[bad[0]]}, but X must be finite"
    raise ValueError(f"The scores of row {row} are NaN: {cause}.")


class AbstractProbabilisticClassifier(AbstractClassifier):
    """A classifier whose scores are log probabilities, up to a constant for each row."""

    def predict_log_proba(
        self, X: Float[ArrayLike, "*batch features"]
    ) -> Float[Array, "*batch classes"]:
        """The logarithm of each class's probability."""
        return per_row(_log_probabilities, self._predictor(), X)

    def predict_proba(
        self, X: Float[ArrayLike, "*batch features"]
    ) -> Float[Array, "*batch classes"]:
        """Each class's probability."""
        return per_row(_probabilities, self._predictor(), X)


def _log_probabilities(model: AbstractClassifier, x: Array) -> Array:
    return jax.nn.log_softmax(model._contrasts(x))


def _probabilities(model: AbstractClassifier, x: Array) -> Array:
    return jax.nn.softmax(model._contrasts(x))


class AbstractLinearClassifier(AbstractClassifier):
    """Scores `weight @ x + bias`. Two classes share one function `f`, with scores `[0, f(x)]`."""

    weight: eqx.AbstractVar[Float[Array, "outputs features"]]
    bias: eqx.AbstractVar[Float[Array, " outputs"]]

    def _scores(self, x: Float[Array, "rows features"]) -> Float[Array, "rows classes"]:
        return linear_scores(self.weight, self.bias, x)

    def boundary(self, i: int = 1, j: int = 0) -> Hyperplane:
        """The hyperplane where classes `i` and `j` score the same; `i`'s side is positive."""
        if i == j or not (0 <= i < self.num_classes and 0 <= j < self.num_classes):
            raise ValueError(
                f"A boundary needs two different classes from 0 to {self.num_classes - 1}, not "
                f"{i} and {j}."
            )
        weight, bias = class_scores(self.weight), class_scores(self.bias)
        return Hyperplane(weight[i] - weight[j], bias[i] - bias[j])


def linear_scores(
    weight: Float[Array, "outputs features"], bias: Array, x: Float[Array, "rows features"]
) -> Float[Array, "rows classes"]:
    """The classes' scores. They are made with the rows on the last axis, which vectorises."""
    return class_scores(project(weight, x) + bias[:, None]).T


def class_scores(outputs: Float[Array, "outputs ..."]) -> Float[Array, "classes ..."]:
    """Put the zero score of class 0 beside a single output."""
    return jnp.concatenate([jnp.zeros_like(outputs), outputs]) if len(outputs) == 1 else outputs


def replace(model: Any, **leaves: Any) -> Any:
    """A copy of `model` with the named fields replaced."""
    return eqx.tree_at(
        lambda m: [getattr(m, name) for name in leaves], model, list(leaves.values())
    )


def require_count(name: str, value: Any, least: int) -> int:
    """A size given to a constructor, as a Python integer."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or isinstance(value, Tracer):
        raise TypeError(f"{name} must be a Python integer, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def require_components(given: Any, most: int, owner: str) -> int:
    """`num_components` as given to a constructor, where `owner` has at most `most` axes."""
    count = require_count("num_components", given, 1)
    if count > most:
        raise ValueError(f"num_components is {count}, but {owner} can have at most {most} axes.")
    return count


def require_choice(name: str, value: Any, choices: tuple[str, ...]) -> Any:
    """An option given to a constructor."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value
