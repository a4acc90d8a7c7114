"""One interface to Optax's optimisers, which differ in their arguments and in their final iterate.

It is also a key of the compilation cache. Each call of `optax.adam(1e-2)` makes new closures,
which `jax.jit` would take for a new optimiser.
"""

import copy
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
        self._given = optimizer  # Kept alive, since the recipe may hold the `id`s of its parts.
        self._optimizer = _with_label_functions(optimizer, _DEPTH)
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
        if _states(state, contrib.DifferentiallyPrivateAggregateState):
            raise TypeError(_PER_EXAMPLE)
        return iterate, state

    def step(
        self, loss: Callable[[PyTree], Array], iterate: PyTree, state: optax.OptState
    ) -> tuple[PyTree, optax.OptState, Array]:
        """The next iterate and state, and the loss before the step."""
        value, gradient = jax.value_and_grad(loss)(moving(iterate))
        # A line search and SAM each refuse a keyword that they don't know.
        extras = {"value": value, "grad": gradient, "value_fn": loss}
        if _states(state, contrib.HutchinsonState):
            extras["obj_fn"] = loss
        if _states(state, contrib.SAMState):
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
        for part in _states(state, contrib.ScheduleFreeState):

            def averaged(leaf: Array, z: Any, part: Any = part) -> Any:
                if isinstance(z, optax.MaskedNode):  # The leaf belongs to another optimiser.
                    return leaf
                return contrib.schedule_free_eval_params(part._replace(z=z), leaf)

            parameters = jax.tree.map(averaged, parameters, part.z)
        for part in _states(state, contrib.SAMState):
            if part.cache is not None:  # Between two updates, the iterate is an adversarial point.
                parameters = optax.tree.where(part.steps_since_sync == 0, parameters, part.cache)
        return parameters

    def _made_from(self, value: Any, depth: int) -> Hashable:
        """A key from the code and values in `value`. A user's function equals only itself.

        Such a function may read globals, which its code and closure don't show.
        """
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
            cells = map(_contents, value.__closure__ or ())
            parts = (value.__defaults__, value.__kwdefaults__, *cells)
            return value.__code__, self._made_from(parts, depth)
        return id(value)


def moving(iterate: PyTree) -> PyTree:
    """The parameters at which an iterate's gradient is taken."""
    return iterate.fast if isinstance(iterate, optax.LookaheadParams) else iterate


def _states(state: optax.OptState, kind: type) -> list[Any]:
    """The states of type `kind`, wherever a chain or a wrapper holds them."""
    leaves = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def _shapes(tree: PyTree) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]


def _from_optax(function: types.FunctionType) -> bool:
    return function.__globals__.get("__name__", "").startswith("optax.")


def _contents(cell: types.CellType) -> Any:
    """The value of a closure's variable, or None if it was never set."""
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _with_label_functions(value: Any, depth: int, name: str = "") -> Any:
    """An optimiser, or a part of one, in which each model of labels is a function that returns it.

    `optax.partition` calls its `param_labels` if it can, and a model with labels for leaves can be
    called. Whatever holds such a model is copied; anything else is returned as it is.
    """
    if name == "param_labels" and isinstance(value, eqx.Module):
        labels = jax.tree.leaves(value)
        if labels and all(isinstance(label, str | int) for label in labels):
            return lambda _: value
    parts = _named_parts(value) if depth else []
    new = [_with_label_functions(part, depth - 1, str(key)) for key, part in parts]
    if all(a is b for a, (_, b) in zip(new, parts, strict=True)):
        return value
    return _rebuilt(value, new)


def _named_parts(value: Any) -> list[tuple[Any, Any]]:
    """What a container, a method or one of Optax's closures holds, with each part's name."""
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, functools.partial):
        return list(enumerate((value.func, value.args, value.keywords)))
    if isinstance(value, types.MethodType):
        return list(enumerate((value.__func__, value.__self__)))
    if isinstance(value, optax.MultiSteps):
        return list(vars(value).items())
    if isinstance(value, types.FunctionType) and _from_optax(value):
        cells = map(_contents, value.__closure__ or ())
        return list(zip(value.__code__.co_freevars, cells, strict=True))
    return []


def _rebuilt(value: Any, parts: list[Any]) -> Any:
    """A copy of `value` with `parts` in place of its `_named_parts`."""
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(parts)
    if isinstance(value, dict):
        return dict(zip(value, parts, strict=True))
    if isinstance(value, functools.partial):
        return functools.partial(parts[0], *parts[1], **parts[2])
    if isinstance(value, types.MethodType):
        return types.MethodType(*parts)
    if isinstance(value, optax.MultiSteps):
        twin = copy.copy(value)
        vars(twin).update(zip(vars(value), parts, strict=True))
        return twin
    cells = tuple(map(types.CellType, parts))
    twin = types.FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
    twin.__kwdefaults__ = value.__kwdefaults__
    return twin
