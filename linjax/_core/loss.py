"""The built-in losses as objects: a formula for the solver, and a function for users."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, ArrayLike, Float

from .._backend import dispatched, float_dtype, xp
from .._convex.family import Derivatives
from .._data.inputs import as_array, require_shape
from .._data.schema import NON_NEGATIVE, AbstractDomain, Classes

Formula = Callable[..., Derivatives]


@dataclasses.dataclass(frozen=True, repr=False)
class Loss:
    """A function `loss(scores, y)` that gives each row's loss, with `loss.gradient(scores, y)`.

    Attributes:
        name: Its name in `linjax.losses`, or that of the function that makes it.
        formula: Takes the linear functions' values with the rows last, `y` and the `parameters`.
        constant: Of `y` and the `parameters`: the part of the loss that `formula` leaves out.
        response: The values that a real `y` may take. None for a loss of classes.
    """

    name: str
    formula: Formula
    response: AbstractDomain | None = None
    constant: Callable[..., Any] | None = None
    parameters: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        vars(self).update(__name__=self.name, __doc__=self.formula.__doc__)
        vars(self).update(__module__="linjax.losses")

    def __call__(self, scores: ArrayLike, y: ArrayLike) -> Float[Array, "*batch"]:
        """Each row's loss. It is NaN where `y` is out of range."""
        return _evaluate(self, as_array("scores", scores), as_array("y", y))[0]

    def gradient(self, scores: ArrayLike, y: ArrayLike) -> Float[Array, "..."]:
        """The gradient of each row's loss in its scores, by the formula and not by autodiff."""
        return _evaluate(self, as_array("scores", scores), as_array("y", y))[1]

    def derivatives(self, scores: Float[Array, "outputs rows"], y: Array) -> Derivatives:
        """The formula, as the solver calls it."""
        return self.formula(scores, y, *self.parameters)

    def saturated(self, y: Array) -> Any:
        """The part of the loss that no score changes."""
        return 0.0 if self.constant is None else self.constant(y, *self.parameters)

    def __repr__(self) -> str:
        return f"losses.{self.name}" + "".join(f"({value!r})" for value in self.parameters)

    def __reduce__(self) -> Any:
        return (named(self.name), self.parameters) if self.parameters else self.name


jax.tree_util.register_dataclass(Loss, ["parameters"], ["name", "formula", "response", "constant"])


def named(name: str) -> Any:
    """What `linjax.losses` has by this name."""
    losses = importlib.import_module("linjax.losses")
    if name not in losses.__all__:
        raise LookupError(f"linjax has no loss {name!r}")
    return getattr(losses, name)


def of_classes(formula: Formula) -> Loss:
    """Make a loss of `(..., K)` scores from its formula, in which two classes share a function."""
    return Loss(formula.__name__, formula)


def of_response(domain: AbstractDomain, constant: Any = None) -> Callable[[Formula], Loss]:
    """Make a loss of one predictor and a response in `domain`, from its formula."""
    return lambda formula: Loss(formula.__name__, formula, domain, constant)


@dispatched
def _evaluate(loss: Loss, scores: Array, y: Array) -> tuple[Array, Array]:
    scores = scores if scores.dtype.kind == "f" else scores.astype(float_dtype())
    y = y.astype(scores.dtype)
    if loss.response is None:
        return _of_classes(loss, scores, y)
    require_shape("y", y, scores.shape, f"{scores.shape}, as the predictor is")
    value, slope, _ = loss.derivatives(scores.reshape(1, -1), y.ravel())
    valid = xp.where(loss.response.contains(y), 1, xp.nan)
    return (value.reshape(y.shape) + loss.saturated(y)) * valid, slope.reshape(y.shape) * valid


def _of_classes(loss: Loss, scores: Array, y: Array) -> tuple[Array, Array]:
    if not scores.ndim or scores.shape[-1] < 2:
        raise ValueError(f"scores has shape {scores.shape}, but needs a last axis of 2+ classes.")
    lead, count = scores.shape[:-1], scores.shape[-1]
    if y.shape != scores.shape:
        require_shape("y", y, lead, f"{lead} labels or {scores.shape} soft labels")
    y, each = y.reshape(-1, *y.shape[len(lead) :]), scores.reshape(-1, count).T
    allowed = Classes(count, NON_NEGATIVE).contains(y)
    valid = xp.where(allowed if y.ndim == 1 else allowed.all(1), 1, xp.nan)
    value, slope, _ = loss.derivatives(each[1:] - each[:1] if count == 2 else each, y)
    slope = xp.concatenate([-slope, slope]) if count == 2 else slope
    return (value * valid).reshape(lead), (slope * valid).T.reshape(scores.shape)
