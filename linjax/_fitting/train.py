"""`train`: minimise a model's loss with an Optax optimiser."""

import dataclasses
import warnings
from typing import Any, NamedTuple, TypeGuard, TypeVar, cast

import equinox as eqx
import jax
import numpy as np
import optax
from jax.core import Tracer
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray, PyTree

from .._backend import as_result, attach, float_dtype, known, on_host, stop_gradient, when, xp
from .._core.keywords import in_range
from .._core.model import AbstractModel, replace, require_count
from .._core.running import raise_data_error, report, run
from .._core.solution import (
    ConvergenceWarning,
    Solution,
    Status,
    code,
    conclude,
    first_of,
    is_failure,
)
from .._data.host import HostRows
from .._data.limits import require_room
from .._data.rows import AbstractRows
from .._data.schema import Schema
from .._models.correspondence import CorrespondenceAnalysis
from .._numerics.gaussian import Precision
from .._numerics.subspace import SubspacePrecision
from .descent import TrainState, descend
from .feeds import feed_of
from .moments import Moments
from .objective import ANY_ROWS, Objective, has_own_loss, read_own, takes_key
from .optimality import trained_status
from .optimizers import Optimizer
from .progress import new_bar

Model = TypeVar("Model", bound=eqx.Module)


class _Plan(NamedTuple):
    """The settings of a call.

    Attributes:
        trained: A flag for each leaf of the model.
        whole: Whether those are the leaves that the model trains by default.
    """

    optimizer: Optimizer
    steps: int
    batch_size: int | None
    key: PRNGKeyArray | None
    trained: PyTree
    whole: bool
    bar: Any


def train(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    optimizer: optax.GradientTransformation,
    steps: int,
    batch_size: int | None = None,
    key: PRNGKeyArray | None = None,
    sample_weight: Any = None,
    trainable: Any = None,
    progress: bool = False,
    state: TrainState | None = None,
    **keywords: Any,
) -> Solution[Model]:
    """Lower `model.loss(X, y, **keywords)` by `steps` steps of an Optax optimiser.

    A pure function with a compiled loop: it can be jitted, batched, given sharded rows, and
    differentiated through its steps. The solution's `history` is the loss before each step, on that
    step's rows, and its `loss` is the final one, on all the rows.

    Args:
        model: The starting point: one of linjax's models, or any Equinox module with a method
            `loss(X, y, ...)` that gives one number.
        X: The features, `(rows, features)`; or a re-iterable of batches `(X, y)` or
            `(X, y, sample_weight)`, of which each step takes one.
        y: The labels.
        optimizer: An Optax optimiser. It may have a line search, but not per-example gradients.
        steps: How many updates to make.
        batch_size: The rows in each step; by default, all of them.
        key: Shuffles the rows anew for each epoch. Without it, minibatches come in order. If a
            module's own `loss` takes a `key`, it gets a new one at each step.
        sample_weight: How many times each row counts. Weight 0 deletes a row.
        trainable: Which leaves to change, as a filter for `eqx.partition`: a function of a leaf,
            or a copy of the model with booleans for leaves.
        progress: Whether to show a progress bar.
        state: The `state` of an earlier solution, to go on from where it stopped.
        **keywords: Those of the loss, such as `l2`.

    Raises:
        ValueError: On bad data or divergence. Under a transformation that hides the values, the
            parameters are NaN instead, and `Solution.check` raises.

    Warns:
        ConvergenceWarning: If the steps end short of an optimum. The model is still usable.

    Example:
        ```python
        model = lj.LogisticRegression(4, 3)
        solution = lj.train(model, X, y, optimizer=optax.lbfgs(), steps=200, l2=1e-2)
        ```
    """
    _require_trainable(model, X, batch_size, key)
    if has_own_loss(model):
        checked = dict(keywords)
        offset = checked.pop("offset") if np.ndim(checked.get("offset", 0)) else None
        rows, schema = (
            read_own(X, y, sample_weight, offset, getattr(model, "feature_names", None)),
            ANY_ROWS,
        )
    else:
        assert isinstance(model, AbstractModel)
        (rows, checked), schema = model._read(X, y, sample_weight, keywords), model._schema
    if rows.size is None and not (batch_size is None and (key is None or takes_key(model))):
        raise TypeError(
            "Each of the batches is one step, as it comes: leave out batch_size and key, and size "
            "and shuffle the batches in the loader."
        )
    if trainable is None:
        model = cast(Model, _with_full_covariance(model))
    usual = _flags(model, model._trainable() if isinstance(model, AbstractModel) else True)
    trained = usual if trainable is None else _flags(model, trainable)
    plan = _Plan(
        Optimizer(optimizer),
        require_count("steps", steps, 0),
        None if batch_size is None else require_count("batch_size", batch_size, 1),
        key,
        trained,
        jax.tree.leaves(trained) == jax.tree.leaves(usual),
        new_bar() if progress else None,
    )
    if isinstance(rows, HostRows):  # `run` would turn the state and the model into float64.
        with on_host():
            solution = _train(rows, model, schema, plan, state, checked)
    else:
        solution = run(_train, rows, model, schema, plan, state, checked)
    solution = _report(as_result(solution), schema, rows, state)
    # A subclass may inherit parameters that are set after training, as Fisher's thresholds are.
    if _overrides_loss(model) and type(model)._finish is not AbstractModel._finish:
        shared = {name: value for name, value in keywords.items() if name in model._keywords}
        rows, checked = model._read(X, y, sample_weight, shared)
        solution = dataclasses.replace(solution, model=run(_finish, rows, solution.model, checked))
    return solution


def _require_trainable(model: Any, X: Any, batch_size: Any, key: Any) -> None:
    if not isinstance(model, eqx.Module) or not callable(getattr(model, "loss", None)):
        raise TypeError(
            "The first argument must be a model, such as LogisticRegression(4, 3), or an Equinox "
            f"module with a method loss(X, y), not {model!r:.80}."
        )
    if not has_own_loss(model):
        for part in filter(_overrides_loss, jax.tree.leaves(model, is_leaf=_overrides_loss)):
            raise TypeError(
                f"{type(model).__name__} would not use the loss of its {type(part).__name__}. "
                "Override the loss of the outer model instead."
            )
    if isinstance(X, Moments):
        raise TypeError("train needs rows or batches. Moments are for solve.")
    if batch_size is not None and isinstance(model, CorrespondenceAnalysis):
        raise TypeError(
            "A part of a table has other margins than the whole, so CorrespondenceAnalysis can't "
            "train on minibatches. Leave out batch_size."
        )
    if key is not None and not eqx.is_array(key):
        raise TypeError(f"key must be a JAX key, such as jax.random.key(0), not {key!r:.80}.")


def _overrides_loss(part: Any) -> TypeGuard[AbstractModel]:
    return isinstance(part, AbstractModel) and has_own_loss(part)


def _with_full_covariance(model: Any) -> Any:
    """A new LDA of many features holds only a diagonal covariance, but all of it is to train."""

    def is_diagonal(part: Any) -> bool:
        return isinstance(part, SubspacePrecision) and part.basis.shape[:-1] == (1,)

    def full(part: Any) -> Any:
        if not is_diagonal(part):
            return part
        width = len(part.raw_scales)
        require_room("The covariance", (width, width), "Use solve, or GaussianNaiveBayes.")
        return replace(Precision.identity(width), raw_scales=part.raw_scales)

    return jax.tree.map(full, model, is_leaf=is_diagonal)


def _flags(model: Any, trainable: Any) -> PyTree:
    """A filter as one flag for each leaf. Only arrays of floats can be trained."""
    try:
        chosen = eqx.filter(model, trainable)
    except ValueError as error:
        raise ValueError(
            "trainable must be a function of a leaf, or a copy of the model with booleans for "
            f"leaves. {error}"
        ) from None
    flags = jax.tree.map(lambda _, leaf: eqx.is_inexact_array(leaf), model, chosen)
    if not any(jax.tree.leaves(flags)):
        raise ValueError("trainable leaves no parameter of the model to train.")
    return flags


def _train(
    rows: AbstractRows,
    model: Any,
    schema: Schema,
    plan: _Plan,
    state: TrainState | None,
    given: dict[str, Any],
) -> Solution[Any]:
    own = has_own_loss(model)
    feed, found = feed_of(rows, schema, plan.batch_size, plan.key, own=own)
    data = found.status()
    if known(is_failure(data)):
        raise_data_error(schema, rows)  # At once, and not after all the steps.
        raise ValueError(Status[data])

    parameters, frozen = eqx.partition(model, plan.trained)
    parameters = jax.tree.map(lambda a: xp.asarray(a, None if own else float_dtype()), parameters)
    keywords = given if own else run(_resolve, rows, model, given)
    objective = Objective(frozen, keywords, plan.key if takes_key(model) else None)
    end = descend(parameters, state, feed, objective, plan.optimizer, plan.steps, plan.bar)

    model = eqx.combine(end.parameters, frozen)
    if own:
        formula = Partial(Objective.loss, objective, end.parameters)
        loss = attach(xp.asarray(end.slope[0]), lambda: feed.mean(formula))
    else:
        model, loss = run(_finish_with_loss, rows, model, keywords)
    leaves = jax.tree.leaves(end.parameters if own else eqx.filter(model, eqx.is_inexact_array))
    finite = xp.isfinite(loss) & xp.stack([xp.isfinite(leaf).all() for leaf in leaves]).all()
    status = first_of(
        (~in_range({} if own else given), Status.bad_keyword),
        (is_failure(data), data),
        (~finite, Status.diverged),
    )
    solution = conclude(model, loss, status, end.state.step)

    # The verdict has no derivative, and the model doesn't wait for it: unused, it isn't compiled.
    evidence = stop_gradient((rows, feed, objective, end, model, loss))
    status = when(~is_failure(status), lambda: trained_status(*evidence, whole=plan.whole), status)
    return dataclasses.replace(solution, status=status, history=end.history, state=end.state)


def _resolve(rows: AbstractRows, model: AbstractModel, given: dict[str, Any]) -> dict[str, Any]:
    return model._resolve(rows, given)


def _finish(rows: AbstractRows, model: Any, given: dict[str, Any]) -> Any:
    return model._finish(rows, **model._resolve(rows, given))


def _finish_with_loss(
    rows: AbstractRows, model: Any, keywords: dict[str, Any]
) -> tuple[Any, Array]:
    model = model._finish(rows, **keywords)
    return model, model._loss(rows, **keywords)


def _report(
    solution: Solution[Any], schema: Schema, rows: AbstractRows, resumed: TrainState | None
) -> Solution[Any]:
    """As for `solve`, but the place and the fix are in terms of steps."""
    status = code(solution.status)
    status = None if isinstance(status, Tracer) else int(status)
    if status == code(Status.diverged):
        raise_data_error(schema, rows)
        finite = np.append(np.isfinite(np.asarray(jax.lax.stop_gradient(solution.history))), False)
        step = (0 if resumed is None else int(resumed.step)) + int(finite.argmin())
        raise ValueError(
            f"At step {step} training diverged: the loss or the parameters stopped being finite. "
            "Lower the learning rate, or scale the features."
        )
    if status != code(Status.max_steps):
        return report(solution, schema, rows)
    exact = "" if schema is ANY_ROWS else " Or add a penalty such as l2, or use solve."
    warnings.warn(
        f"Training ended short of an optimum after {int(solution.steps)} steps. Raise steps, or "
        f"tune or decay the learning rate.{exact}",
        ConvergenceWarning,
        stacklevel=3,
    )
    if not isinstance(solution.model, AbstractModel):
        return solution
    return dataclasses.replace(solution, model=solution.model._named(rows.names))
