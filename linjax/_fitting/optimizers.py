"""Optax optimisers as keys of the compilation cache.

Each call of `optax.adam(1e-2)` makes new closures, which `jax.jit` would take for a new optimiser.
"""

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import optax

# Deeper than any chain of transformations, and an end to closures that refer to each other.
_DEPTH = 16


class Optimizer:
    """An optimiser that equals another if Optax built both in the same way from equal values."""

    def __init__(self, optimizer: Any) -> None:
        if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
            raise TypeError(
                f"optimizer must be an Optax optimiser, such as optax.adam(1e-2), not "
                f"{optimizer!r:.80}."
            )
        extended = optax.with_extra_args_support(optimizer)
        self.init: optax.TransformInitFn = extended.init
        self.update: Callable[..., Any] = extended.update
        self._original = optimizer  # The recipe may hold the identities of its parts.
        self._recipe = _recipe(optimizer, _DEPTH)

    def __hash__(self) -> int:
        return hash(self._recipe)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Optimizer) and self._recipe == other._recipe


def _recipe(value: Any, depth: int) -> Hashable:
    """What `value` was made from. A user's function may read globals, so it equals only itself."""
    if isinstance(value, bool | int | float | str | None):
        return type(value), value
    if depth and isinstance(value, tuple | list):
        return type(value), *(_recipe(item, depth - 1) for item in value)
    if depth and isinstance(value, dict):
        return _recipe(list(value.items()), depth)
    if depth and isinstance(value, functools.partial):
        return _recipe((value.func, value.args, value.keywords), depth)
    if depth and isinstance(value, types.FunctionType) and _from_optax(value):
        cells = [_contents(cell) for cell in value.__closure__ or ()]
        return value.__code__, _recipe((value.__defaults__, value.__kwdefaults__, *cells), depth)
    return id(value)


def _from_optax(function: types.FunctionType) -> bool:
    return function.__globals__.get("__name__", "").startswith("optax.")


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # A variable that its branch never set.
        return None
