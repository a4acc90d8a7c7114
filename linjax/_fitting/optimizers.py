"""One interface to Optax's optimisers, which differ in what they take and in where they end.

It is also a key of the compilation cache. Each call of `optax.adam(1e-2)` makes new closures,
which `jax.jit` would take for a new optimiser.
"""

import functools
import inspect
import types
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import optax
from jaxtyping import Array, PyTree
from optax import contrib

# Deeper than any chain of transformations, and an end to closures that refer to each other.
_DEPTH = 24

_PER_EXAMPLE = (
    "This optimiser takes a gradient for each row, and train gives one for each batch. Nor would "
    "train's loss, history and status be private. Write the loop yourself: model.loss takes a "
    "single row, so jax.vmap(jax.grad(...)) gives the gradients that it needs."
)


class Optimizer:
    """An optimiser that equals another if Optax built both in the same way from equal values.

    Its iterate is the parameters, or for `optax.lookahead` a fast and a slow copy of them.
    """

    def __init__(self, optimizer: Any) -> None:
        if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
            raise TypeError(
                f"optimizer must be an Optax optimiser, such as optax.adam(1e-2), not "
                f"{optimizer!r:.80}."
            )
        self._optimizer = optimizer  # The recipe may hold the identities of its parts.
        self._makers: set[str] = set()
        self._recipe = self._made_from(optimizer, _DEPTH)

    def __hash__(self) -> int:
        return hash(self._recipe)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Optimizer) and self._recipe == other._recipe

    def init(self, parameters: PyTree) -> tuple[PyTree, optax.OptState]:
        """The first iterate, and the first state."""
        iterate = parameters
        if "lookahead" in self._makers:
            iterate = optax.LookaheadParams.init_synced(parameters)
        state = self._optimizer.init(iterate)
        if _parts(state, contrib.DifferentiallyPrivateAggregateState):
            raise TypeError(_PER_EXAMPLE)
        return iterate, state

    def step(
        self, loss: Callable[[PyTree], Array], iterate: PyTree, state: optax.OptState
    ) -> tuple[PyTree, optax.OptState, Array]:
        """The next iterate and state, and the loss before the step."""
        value, gradient = jax.value_and_grad(loss)(moving(iterate))
        # A line search and SAM each refuse a keyword that they don't know.
        extras = {"value": value, "grad": gradient, "value_fn": loss}
        if _parts(state, contrib.HutchinsonState):
            extras["obj_fn"] = loss
        if _parts(state, contrib.SAMState):
            extras = {"grad_fn": lambda parameters, _: jax.grad(loss)(parameters)}
        takes = inspect.signature(self._optimizer.update).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in takes.values()):
            extras = {name: extra for name, extra in extras.items() if name in takes}
        updates, state = self._optimizer.update(gradient, state, iterate, **extras)
        if _shapes(updates) != _shapes(iterate):
            raise TypeError(_PER_EXAMPLE)
        return optax.apply_updates(iterate, updates), state, value

    def result(self, iterate: PyTree, state: optax.OptState) -> PyTree:
        """The parameters to predict with, which some optimisers keep apart from their iterate."""
        parameters = iterate.slow if isinstance(iterate, optax.LookaheadParams) else iterate
        for part in _parts(state, contrib.ScheduleFreeState):

            def averaged(leaf: Array, z: Any, part: Any = part) -> Any:
                if isinstance(z, optax.MaskedNode):  # The leaf belongs to another optimiser.
                    return leaf
                return contrib.schedule_free_eval_params(part._replace(z=z), leaf)

            parameters = jax.tree.map(averaged, parameters, part.z)
        for part in _parts(state, contrib.SAMState):
            if part.cache is not None:  # Between two updates, the iterate is an adversarial point.
                parameters = optax.tree.where(part.steps_since_sync == 0, parameters, part.cache)
        return parameters

    def _made_from(self, value: Any, depth: int) -> Hashable:
        """What `value` was made from. A user's function may read globals: it equals only itself."""
        if isinstance(value, bool | int | float | str | None):
            return type(value), value
        if not depth:
            return id(value)
        if isinstance(value, tuple | list):
            return type(value), *(self._made_from(item, depth - 1) for item in value)
        if isinstance(value, dict):
            return self._made_from(list(value.items()), depth)
        if isinstance(value, functools.partial):
            return self._made_from((value.func, value.args, value.keywords), depth)
        if isinstance(value, types.MethodType):
            return self._made_from((value.__func__, value.__self__), depth)
        if isinstance(value, optax.MultiSteps):
            return type(value), self._made_from(vars(value), depth)
        if isinstance(value, types.FunctionType) and _from_optax(value):
            self._makers.add(value.__qualname__.partition(".")[0])
            cells = map(_contents, value.__code__.co_freevars, value.__closure__ or ())
            parts = (value.__defaults__, value.__kwdefaults__, *cells)
            return value.__code__, self._made_from(parts, depth)
        return id(value)


def moving(iterate: PyTree) -> PyTree:
    """The parameters at which an iterate's gradient is taken."""
    return iterate.fast if isinstance(iterate, optax.LookaheadParams) else iterate


def _parts(state: optax.OptState, kind: type) -> list[Any]:
    """The states of one kind, wherever a chain or a wrapper holds them."""
    leaves = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def _shapes(tree: PyTree) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]


def _from_optax(function: types.FunctionType) -> bool:
    return function.__globals__.get("__name__", "").startswith("optax.")


def _contents(name: str, cell: types.CellType) -> Any:
    """A variable of one of Optax's closures.

    `optax.partition` calls its labels if it can, and a model with labels for leaves can be called.
    So such a model is replaced by a function that gives it.
    """
    try:
        value = cell.cell_contents
    except ValueError:  # Its branch never set it.
        return None
    labels = jax.tree.leaves(value) if isinstance(value, eqx.Module) else []
    if name == "param_labels" and labels and all(isinstance(a, str | int) for a in labels):
        cell.cell_contents = lambda _: value
    return cell.cell_contents
