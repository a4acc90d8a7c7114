"""`train`: minimise a model's loss with any Optax optimiser."""

import warnings
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, PRNGKeyArray, PyTree

from .._backend import Boxed, compiled, is_eager
from .._core.keywords import in_range
from .._core.model import require_count
from .._core.running import explain, report, run
from .._core.solution import (
    ConvergenceWarning,
    Solution,
    Status,
    code,
    conclude,
    first_of,
    is_failure,
    worst,
)
from .._data.rows import AbstractRows
from .._models.correspondence import CorrespondenceAnalysis
from .descent import Objective, TrainState, descend, start
from .feeds import feed_of
from .moments import Moments
from .optimality import judge
from .optimizers import Optimizer
from .progress import new_bar
from .solve import Model, require_model


class _Plan(NamedTuple):
    optimizer: Optimizer
    steps: int
    batch_size: int | None
    key: PRNGKeyArray | None
    trained: PyTree
    """A flag for each leaf of the model."""
    whole: bool
    """Whether those are the leaves that the model trains by default."""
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
        model: The starting point.
        X: The features, `(rows, features)`; or a re-iterable of batches `(X, y)` or
            `(X, y, sample_weight)`, of which each step takes one.
        y: The labels.
        optimizer: Any Optax optimiser, those with a line search included.
        steps: How many updates to make.
        batch_size: The rows in each step; by default, all of them.
        key: Shuffles the rows anew for each epoch. Without it, minibatches come in order.
        sample_weight: How many times each row counts. Weight 0 deletes a row.
        trainable: Which leaves to change, as a filter for `eqx.partition`: a function of a leaf,
            or a copy of the model with booleans for leaves.
        progress: Whether to show a progress bar.
        state: The `state` of an earlier solution, to go on from where it stopped.
        **keywords: The model's penalties, such as `l2`.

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
    require_model(model)
    if isinstance(X, Moments):
        raise TypeError("train needs rows or batches. Moments are for solve.")
    rows, checked = model._read(X, y, sample_weight, keywords)
    if rows.size is None and not (batch_size is None and key is None):
        raise TypeError(
            "Each of the batches is one step, as it comes: leave out batch_size and key, and size "
            "and shuffle the batches in the loader."
        )
    if batch_size is not None and isinstance(model, CorrespondenceAnalysis):
        raise TypeError(
            "A part of a table has other margins than the whole, so CorrespondenceAnalysis can't "
            "train on minibatches. Leave out batch_size."
        )
    usual = _flags(model, model._trainable())
    trained = usual if trainable is None else _flags(model, trainable)
    plan = _Plan(
        Optimizer(optimizer),
        require_count("steps", steps, 0),
        None if batch_size is None else require_count("batch_size", batch_size, 1),
        _read_key(key),
        trained,
        jax.tree.leaves(trained) == jax.tree.leaves(usual),
        new_bar() if progress else None,
    )
    return _report(run(_train, rows, model, plan, state, checked), rows, state)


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


def _read_key(key: Any) -> Any:
    if key is not None and not eqx.is_array(key):
        raise TypeError(f"key must be a JAX key, such as jax.random.key(0), not {key!r:.80}.")
    return key


@compiled
def _seed(key: PRNGKeyArray) -> Array:
    return jax.random.bits(key, (), np.uint32)


def _train(
    rows: AbstractRows, model: Model, plan: _Plan, state: TrainState | None, given: dict[str, Any]
) -> Solution[Model]:
    seed = None if plan.key is None else _seed(plan.key)
    feed, data = feed_of(rows, model._schema, plan.batch_size, seed)
    if is_eager() and int(code(data)) != code(Status.converged):
        explain(model._schema, rows)  # At once, and not after all the steps.
        raise ValueError(Status[data])
    keywords = model._resolve(rows, given)
    parameters, frozen = eqx.partition(model, plan.trained)
    state = _resumed(state, start(parameters, plan.optimizer))

    objective = Objective(frozen, keywords)
    state, history = descend(state, feed, objective, plan.optimizer, plan.steps, plan.bar)
    model = eqx.combine(state.parameters, frozen)._finish(rows, **keywords)
    loss = model._loss(rows, **keywords)
    result = _concluded(Boxed(model), loss, data, given, state.step)

    # The verdict has no derivative, and the model doesn't wait for it: unused, it isn't compiled.
    parameters, frozen = eqx.partition(result.model.value, plan.trained)
    evidence = (rows, feed, Objective(frozen, keywords), parameters, result.loss)
    if not is_eager():
        evidence = lax.stop_gradient(Boxed(evidence)).value
    status = _worst(result.status, judge(*evidence, whole=plan.whole))
    return Solution(result.model.value, result.loss, result.steps, status, history, state)


_worst = compiled(worst)


def _resumed(state: TrainState | None, fresh: TrainState) -> TrainState:
    if state is None:
        return fresh

    def form(tree: Any) -> Any:
        return jax.tree.structure(tree), [(a.shape, a.dtype) for a in jax.tree.leaves(tree)]

    if not isinstance(state, TrainState) or form(state) != form(fresh):
        raise ValueError(
            "state must be the `state` of a solution that train gave for the same model, "
            "trainable leaves, kind of optimiser and precision."
        )
    return state


@compiled
def _concluded(
    model: Boxed[Any], loss: Array, data: Status, keywords: dict[str, Any], steps: Array
) -> Solution[Boxed[Any]]:
    leaves = jax.tree.leaves(eqx.filter(model.value, eqx.is_inexact_array))
    finite = jnp.isfinite(loss + sum((leaf * 0).sum() for leaf in leaves))
    status = first_of(
        (~in_range(keywords), Status.bad_keyword),
        (is_failure(data), data),
        (~finite, Status.diverged),
    )
    return conclude(model, loss, status, steps)


def _report(
    solution: Solution[Model], rows: AbstractRows, resumed: TrainState | None
) -> Solution[Model]:
    """As for `solve`, but the place and the fix are in terms of steps."""
    status = code(solution.status)
    if isinstance(status, Tracer):
        return solution
    if int(status) == code(Status.max_steps):
        warnings.warn(
            f"Training ended short of an optimum after {int(solution.steps)} steps. Raise steps, "
            "tune or decay the learning rate, add a penalty such as l2, or use solve.",
            ConvergenceWarning,
            stacklevel=3,
        )
        return solution
    if int(status) == code(Status.diverged):
        finite = np.append(np.isfinite(np.asarray(lax.stop_gradient(solution.history))), False)
        step = (0 if resumed is None else int(resumed.step)) + int(finite.argmin())
        raise ValueError(f"At step {step}: {Status[solution.status]}")
    return report(solution, solution.model._schema, rows)
