"""The abstract models. A concrete one adds parameters, `_scores`, `_loss` and `_solve`."""

import abc
import dataclasses
import types
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._backend import (
    dispatched,
    xp,
)
from .._data.batches import is_batches
from .._data.design import project
from .._data.faults import row_of
from .._data.inputs import as_design, as_rows, read_rows, readable
from .._data.names import ColumnNames, Names, aligned
from .._data.rows import AbstractRows
from .._data.schema import Schema
from .._numerics.guarded import log_softmax, softmax
from .._numerics.moments import Scatter, Sums
from .geometry import Hyperplane
from .keywords import in_range, read_keywords
from .running import per_row, run
from .solution import Solution


class Options(NamedTuple):
    """How hard an iterative solver tries. None is the solver's own default."""

    max_steps: Any = None
    tol: Any = None
    minimise: Any = None
    """What a convex model calls in place of the minimiser, as along a path."""


class AbstractModel(eqx.Module):
    """Parameters, a loss, and its exact minimiser.

    The private methods take rows that have been through `_schema`, and keywords that have been
    through `read_keywords`. They never raise on data, and run on both back ends.
    """

    _schema: eqx.AbstractVar[Schema]
    _keywords: eqx.AbstractVar[Mapping[str, Any]]
    """The keywords of the loss, and their defaults."""
    _names: ColumnNames = eqx.field(
        static=True, init=False, repr=False, default=None, converter=ColumnNames
    )

    @property
    def feature_names(self) -> Names | None:
        """The columns of the data frame that the model was fitted to, by which it reads others."""
        return self._names.names

    def _named(self, names: Iterable[str] | None) -> Self:
        return replace(self, _names=ColumnNames(None if names is None else tuple(names)))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_names": self.feature_names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Fields that are newer than a pickle or a saved file take their defaults."""
        fields = dataclasses.fields(self)
        defaults = {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}
        vars(self).update(defaults | state, _names=ColumnNames(state.get("_names")))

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
        data = X, y, sample_weight, keywords.get("offset")
        return read_rows(self._schema, *data, fitting=fitting, names=self.feature_names), checked

    def loss(
        self, X: Any, y: Any = None, *, sample_weight: Any = None, **keywords: Any
    ) -> Float[Array, ""]:
        """The function that `solve` and `train` minimise. NaN if a label is out of range.

        Like the scores, it takes features with any leading axes, or a single row.
        """
        if self._schema.width is not None and not is_batches(X, y):
            X, y, sample_weight, offset = as_rows(X, y, sample_weight, keywords.get("offset"))
            keywords |= {} if offset is None else {"offset": offset}
        rows, checked = self._read(X, y, sample_weight, keywords, fitting=False)
        return run(_loss, rows, self, checked)


def _loss(rows: AbstractRows, model: AbstractModel, keywords: dict[str, Any]) -> Array:
    loss = model._loss(rows, **model._resolve(rows, keywords))
    return loss * xp.where(in_range(keywords), 1, xp.nan)


class AbstractClosedForm(AbstractModel):
    """A model that is a formula of moments, so that it can be solved from them alone."""

    _scatter: eqx.AbstractClassVar[Scatter]
    """The least that the moments must hold."""

    def _uses_sums(self, rows: AbstractRows | None, keywords: Mapping[str, Any]) -> bool:
        """Whether the fit with these keywords, to these rows if any, is a formula of moments."""
        return True

    def _loss_from_sums(self, sums: Sums, precision: float) -> Float[Array, ""] | None:
        """The loss with no penalty, if sums of that `precision` are known to give it accurately."""
        return None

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
        """The model's `_scores` and `_contrasts`, after any work that needs no rows."""
        return self

    def __call__(
        self, x: Float[ArrayLike, "*batch features"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch classes"]:
        """The scores. `key` is unused, so that the model fits in `eqx.nn.Sequential`."""
        return per_row(_scores, self, x)

    def predict(
        self, X: Float[ArrayLike, "*batch features"], *, offset: ArrayLike | None = None
    ) -> Int[Array, "*batch"]:
        """The class of highest score, with ties going to the larger label.

        An `offset` is added to the scores: one for each class, or of two classes for the second.
        On NaN scores it raises when called eagerly, and gives -1 when traced.
        """
        return checked_labels(self, X, per_row(_predict, self, X, offset=offset))


def last_argmax(scores: Float[Array, "rows classes"]) -> Int[Array, " rows"]:
    """The last position of each row's maximum, or -1 if the row has a NaN."""
    scores, labels = scores.T, xp.arange(1, scores.shape[1] + 1, dtype=scores.dtype)[:, None]
    best = ((scores == scores.max(0)) * labels).max(0) - 1
    return xp.where(xp.isnan(scores).any(0), -1, best).astype(xp.int32)


def _scores(model: AbstractClassifier, x: Array) -> Array:
    return model._scores(x)


def _contrasts(model: AbstractClassifier, x: Array, offset: Array | None) -> Array:
    scores = model._contrasts(x)
    if offset is None:
        return scores
    if offset.ndim == 1 and scores.shape[1] == 2:
        return scores + class_scores(offset[None]).T
    if offset.shape != scores.shape:
        raise ValueError(
            f"offset must have one value for each row and class, of {scores.shape[1]}."
        )
    return scores + offset


def _predict(model: AbstractClassifier, x: Array, offset: Array | None = None) -> Array:
    return last_argmax(_contrasts(model, x, offset))


def checked_labels(model: AbstractModel, X: Any, labels: Array, axes: tuple = ()) -> Array:
    """The labels predicted for `X`; an error if one is known to be -1. `axes` are within a row."""
    if isinstance(labels, Tracer) or not labels.size or readable(labels).min() >= 0:
        return labels
    least, x = readable(labels).min(axes), as_design(aligned(X, model.feature_names))
    row = int(least.ravel().argmin())
    values = row_of(x if least.ndim == 1 else x.reshape(least.size, -1), row)
    bad = np.flatnonzero(~np.isfinite(values.astype(np.float64)))
    cause = "the model's parameters are not finite, or the scores overflow"
    if len(bad):
        cause = f"its column {bad[0]} is {values.flat[bad[0]]}, but X must be finite"
    raise ValueError(f"The scores of row {row} are NaN: {cause}.")


class AbstractProbabilisticClassifier(AbstractClassifier):
    """A classifier whose scores are log probabilities, up to a constant for each row."""

    def predict_log_proba(
        self, X: Float[ArrayLike, "*batch features"], *, offset: ArrayLike | None = None
    ) -> Float[Array, "*batch classes"]:
        """The logarithm of each class's probability, with any `offset` added to the scores."""
        return per_row(_log_probabilities, self, X, offset=offset)

    def predict_proba(
        self, X: Float[ArrayLike, "*batch features"], *, offset: ArrayLike | None = None
    ) -> Float[Array, "*batch classes"]:
        """Each class's probability, with any `offset` added to the scores."""
        return per_row(_probabilities, self, X, offset=offset)


def _log_probabilities(model: AbstractClassifier, x: Array, offset: Array | None = None) -> Array:
    return log_softmax(_contrasts(model, x, offset))


def _probabilities(model: AbstractClassifier, x: Array, offset: Array | None = None) -> Array:
    return softmax(_contrasts(model, x, offset))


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
        return Hyperplane(*_difference(self, i, j))


@dispatched
def _difference(model: AbstractLinearClassifier, i: int, j: int) -> tuple[Array, Array]:
    weight, bias = class_scores(model.weight), class_scores(model.bias)
    return weight[i] - weight[j], bias[i] - bias[j]


class LinearPredictor(NamedTuple):
    """The weight and bias of a model that derives them, found once for all the blocks."""

    weight: Float[Array, "outputs features"]
    bias: Float[Array, " outputs"]

    def _scores(self, x: Float[Array, "rows features"]) -> Float[Array, "rows classes"]:
        return linear_scores(self.weight, self.bias, x)

    _contrasts = _scores


def linear_scores(
    weight: Float[Array, "outputs features"], bias: Array, x: Float[Array, "rows features"]
) -> Float[Array, "rows classes"]:
    """The classes' scores. They are made with the rows on the last axis, which vectorises."""
    return class_scores(project(weight, x) + bias[:, None]).T


def class_scores(outputs: Float[Array, "outputs ..."]) -> Float[Array, "classes ..."]:
    """Put the zero score of class 0 beside a single output."""
    return xp.concatenate([xp.zeros_like(outputs), outputs]) if len(outputs) == 1 else outputs


def replace(model: Any, **leaves: Any) -> Any:
    """A copy of `model` with the named fields replaced."""
    copy = object.__new__(type(model))  # `eqx.tree_at` takes as long as a small fit.
    vars(copy).update(vars(model), **leaves)
    return copy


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
