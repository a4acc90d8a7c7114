"""The result of a fit. Failure is data here, so that it survives `jit` and `vmap`."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from inspect import currentframe
from itertools import takewhile
from traceback import walk_stack
from typing import Any, Generic, Self, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._backend import (
    dispatched,
    known,
    select,
    xp,
)
from .._display import Displayed, Table, abridged
from .._numerics.moments import Sums

Model = TypeVar("Model")

_SHOWN_COLUMNS = 10


class ConvergenceWarning(UserWarning):
    """A fit gave a usable model that is not at an optimum."""


_CALLER: ContextVar[tuple[type[Warning], Any]] = ContextVar(
    "linjax_caller", default=(ConvergenceWarning, None)
)


@contextlib.contextmanager
def reporting(category: type[ConvergenceWarning], names: Any) -> Iterator[None]:
    """For an estimator: this thread's fits warn with `category`, and call columns by `names`."""
    token = _CALLER.set((category, names))
    try:
        yield
    finally:
        _CALLER.reset(token)


def _warn(message: str) -> None:
    """Warn at the user's own line, since Python shows a warning only once for each line."""
    packages = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe()))
    depth = len(list(takewhile(lambda name: name.startswith(("linjax.", "equinox.")), packages)))
    warnings.warn(message, _CALLER.get()[0], stacklevel=depth + 1)


class Status(eqx.Enumeration):
    """How a fit ended. `Status[status]` is its message.

    After `max_steps` and `separable` the model is finite and usable. After the others below them,
    its parameters and their derivatives are NaN.
    """

    converged = "The optimality condition holds."
    max_steps = (
        "The fit ran out of steps before it reached an optimum. Raise max_steps (for train, "
        "steps), or add a penalty such as l2. A perceptron stops only on classes that a hyperplane "
        "separates. A loss with kinks, such as the plain hinge, can stall solve: use train."
    )
    separable = (
        "The outcomes are separable, wholly or in part, so the likelihood has no maximum and some "
        "weights would grow without end. Add a penalty such as l2=1e-4."
    )
    bad_features = (
        "X holds a NaN, an infinity or a value that the model doesn't accept. Drop or impute it, "
        "or give its row sample_weight 0."
    )
    bad_labels = (
        "A label is out of range, or a sample weight or offset is negative or not finite. Mend it, "
        "or give its row sample_weight 0. A matrix of 0 and 1 with several ones in a row needs "
        "Multilabel."
    )
    bad_keyword = "A keyword is out of range: penalties are finite and >= 0, shares are in [0, 1]."
    too_few_classes = (
        "There is too little to fit: a fit needs rows of positive weight, and a classifier needs "
        "them in at least two classes."
    )
    diverged = (
        "The fit diverged: its loss or parameters stopped being finite. Scale the features, or "
        "have train take smaller steps."
    )
    ill_conditioned = (
        "The columns are collinear, or their condition number is too high for moments from one "
        "pass. Give solve the rows themselves, add l2, or turn on float64."
    )
    unresolved = (
        "The fit depends on differences, within a column or between columns, that are too small "
        "beside the values for the floats to hold. Subtract any large offset, replace sentinel "
        "values, or turn on float64 with jax.config.update('jax_enable_x64', True)."
    )
    bad_loss = (
        "The loss or its gradient is NaN or infinite where the fit starts. A loss of your own must "
        "be finite at scores of zero: check its keywords, and any logarithm, root or division. "
        "Otherwise scale the responses or the offsets."
    )

    __names__ = tuple(name for name in tuple(locals()) if not name.startswith("_"))


def code(status: Status) -> Any:
    """The integer behind a status. Later statuses are worse."""
    return jax.tree.leaves(status)[0]


def status_counts(status: Status) -> str:
    """How a batch of fits ended, such as `148 converged, 2 max_steps`."""
    counts = Counter(np.sort(code(status), None).tolist())
    return ", ".join(f"{count:,} {Status.__names__[k]}" for k, count in counts.items())


def is_failure(status: Status) -> Bool[Array, "..."]:
    """Whether the fit gave no model."""
    return code(status) > code(Status.separable)


def worst(*statuses: Status) -> Status:
    """The gravest of several statuses, each of which may be a batch."""
    return jax.tree.map(lambda *codes: xp.stack([xp.max(c) for c in codes]).max(), *statuses)


def first_of(*cases: tuple[ArrayLike, Status], otherwise: Status = Status.converged) -> Status:
    """The status of the first case that holds."""
    status = otherwise
    for holds, result in reversed(cases):
        status = select(holds, result, status)
    return status


def data_status(
    counts: Array, finite: ArrayLike, *, otherwise: Status = Status.converged
) -> Status:
    """Judge data by its total weight in each class, and by whether its features are finite."""
    return first_of(
        (~xp.isfinite(counts.sum()), Status.bad_labels),
        (xp.logical_not(finite), Status.bad_features),
        ((counts > 0).sum() < min(len(counts), 2), Status.too_few_classes),
        otherwise=otherwise,
    )


def sums_status(
    sums: Sums, counts: Array | None = None, *, otherwise: Status = Status.converged
) -> Status:
    """Judge data by its moments, into which a NaN or an infinity anywhere finds its way."""
    finite = xp.isfinite(sums.residual).all()
    return data_status(sums.counts if counts is None else counts, finite, otherwise=otherwise)


def whitening_status(inaccurate: ArrayLike, unresolved: Bool[Array, " features"]) -> Status:
    """Judge a fit by what the whitening of its covariance found."""
    return first_of((inaccurate, Status.ill_conditioned), (unresolved.any(), Status.unresolved))


@dispatched
def _is_converged(status: Status) -> Bool[Array, "..."]:
    return code(status) == code(Status.converged)


class Solution(Displayed, eqx.Module, Generic[Model]):
    """A fitted model, and how the fit went.

    Attributes:
        model: The fitted model.
        loss: `model.loss` on the training data, with the fit's keywords.
        steps: The iterations or epochs taken; 0 for a closed form.
        status: A `Status`.
        history: From `train`, the loss at each step.
        state: From `train`, what `train(..., state=)` needs to go on.
        grid: From `path`, the keyword that varies, and its value at each fit.
    """

    model: Model
    loss: Float[Array, ""]
    steps: Int[Array, ""]
    status: Status
    history: Float[Array, " steps"] | None = None
    state: Any = None
    _columns: Bool[Array, " features"] | None = None
    """The columns that the status is about, if it is about some."""
    grid: dict[str, Float[Array, "points ..."]] | None = None

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the optimality condition holds."""
        return _is_converged(self.status)

    def check(self) -> Self:
        """Raise or warn as an eager fit would have, and return the solution.

        Call it on what `jax.jit` or `jax.vmap` returns. Of a batch it names the first at fault.
        """
        codes = np.asarray(code(self.status))
        failed = codes > code(Status.separable)
        at_fault = np.argwhere(failed if failed.any() else codes != code(Status.converged))
        if len(at_fault):
            index = tuple(at_fault[0].tolist())
            message = Status[jax.tree.map(lambda _: np.asarray(codes[index]), self.status)]
            if codes[index] in (code(Status.separable), code(Status.unresolved)):
                message += self._name_columns(index)
            if index:
                place = index[0] if len(index) == 1 else index
                message = f"Fit {place} ({len(at_fault)} of {codes.size} at fault): {message}"
            if failed.any():
                raise ValueError(message)
            _warn(message)
        return self

    def _table(self) -> Table:
        """A line for each fit. Where some weights are zero, as along a path, it counts the rest."""
        loss, steps, codes = map(np.asarray, (self.loss, self.steps, code(self.status)))
        weight = np.asarray(getattr(self.model, "__dict__", {}).get("weight", 1.0))
        sparse = weight.shape[: loss.ndim] == loss.shape and not weight.all()
        grid = {k: np.asarray(v) for k, v in (self.grid or {}).items() if v.shape == loss.shape}

        def line(number: int) -> list[str]:
            at = np.unravel_index(number, loss.shape)
            values = [f"{column[at]:.3g}" for column in grid.values()]
            cells = [
                ", ".join(map(str, at)),
                *values,
                Status.__names__[codes[at]],
                f"{steps[at]:,}",
            ]
            nonzero = [f"{np.count_nonzero(weight[at]):,}"] if sparse else []
            return [*cells, f"{loss[at]:.6g}", *nonzero]

        header = ["fit", *grid, "status", "steps", "loss", *["nonzero weights"] * sparse]
        name = type(self.model).__name__
        if not loss.ndim:
            return Table(f"Solution of {name}", [header[1:], line(0)[1:]])
        caption = f"{loss.size:,} solutions of {name}: {status_counts(self.status)}"
        return Table(caption, [header, *abridged(loss.size, line, np.flatnonzero(codes)[:1])])

    def _name_columns(self, index: tuple[int, ...]) -> str:
        mask = np.zeros(0, bool) if self._columns is None else np.asarray(self._columns)[index]
        names = getattr(self.model, "feature_names", None) or _CALLER.get()[1]
        names = range(len(mask)) if names is None or len(names) != len(mask) else names
        found = np.flatnonzero(mask)
        shown = [repr(names[j]) for j in found[:_SHOWN_COLUMNS]]
        more = f" and {len(found) - len(shown)} more" * (len(found) > len(shown))
        return f" The columns concerned: {', '.join(shown)}{more}." if shown else ""


def conclude(
    model: Model, loss: Array, status: Status, steps: ArrayLike = 0, columns: Array | None = None
) -> Solution[Model]:
    """A fit's solution, all NaN if it failed. A product, unlike `where`, spoils gradients too."""
    failed = is_failure(status)
    if not known(~failed):
        poison = xp.where(failed, xp.nan, 1)
        model, loss = jax.tree.map(
            lambda a: a * poison.astype(a.dtype) if eqx.is_inexact_array(a) else a, (model, loss)
        )
    return Solution(model, xp.asarray(loss), xp.asarray(steps, xp.int32), status, _columns=columns)
