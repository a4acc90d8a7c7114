"""The keywords of losses and fits: which values each takes, and the form that models get."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool

from .._backend import (
    Boxed,
    float_dtype,
    xp,
)
from .._data.schema import NON_NEGATIVE, UNIT_INTERVAL

_DOMAINS = {
    "l2": NON_NEGATIVE,
    "l1": NON_NEGATIVE,
    "smoothing": NON_NEGATIVE,
    "shrinkage": UNIT_INTERVAL,
    "pooling": UNIT_INTERVAL,
}
PENALTIES = frozenset(_DOMAINS)
_FOR_EACH_FEATURE = ("l2", "l1")


@jax.tree_util.register_static
class Auto:
    """`shrinkage="auto"`, as a pytree with no leaves."""


AUTO = Auto()

OWN = object()
"""As a default: the keyword is a user's loss's own, and is passed on only if it is given."""
ANY_NAME = "**"
"""Among the defaults: the user's loss takes any keyword."""


def read_keywords(owner: str, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict:
    """Check `given`, and fill in `defaults`. Numbers become arrays, so none causes a retrace.

    A keyword whose default is None costs something to support, and stays None when it is 0.
    `offset` is data, and travels with the rows.
    """
    if ANY_NAME in defaults:
        defaults = {**dict.fromkeys(given, OWN), **defaults}
    for name in given.keys() - defaults.keys():
        takes = ", ".join(defaults) or "none"
        raise TypeError(f"{owner} has no keyword {name!r}. Its keywords: {takes}.")
    return {
        name: _own(given[name]) if default is OWN else _read(name, given.get(name), default)
        for name, default in defaults.items()
        if name != "offset" and (default is not OWN or name in given)
    }


def _own(value: Any) -> Boxed[Any]:
    """Floats and lists become arrays. Integers, flags and text are fixed when it is compiled."""
    if isinstance(value, list) or (hasattr(value, "__array__") and not hasattr(value, "device")):
        traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value))
        return Boxed((jnp if traced else np).asarray(value))
    return Boxed(
        jax.tree.map(lambda a: np.asarray(a, float_dtype()) if isinstance(a, float) else a, value)
    )


def read_parameter(name: str, value: Any, allowed: Callable[[float], bool], rule: str) -> Any:
    """A built-in loss's parameter as a float, unless it is traced."""
    if isinstance(value, Tracer):
        return value
    if np.shape(value) or np.asarray(value).dtype.kind not in "iuf":
        raise TypeError(f"{name} must be one number, not {value!r:.80}.")
    if not (np.isfinite(value) and allowed(float(value))):
        raise ValueError(f"{name} must be finite and {rule}, not {value}.")
    return float(value)


def _read(name: str, value: Any, default: Any) -> Any:
    value = default if value is None else value
    if value is None:
        return None
    if isinstance(value, str):
        if (name, value) != ("shrinkage", "auto"):
            also = ' or "auto"' if name == "shrinkage" else ""
            raise ValueError(f"{name} must be a number{also}, not {value!r}.")
        return AUTO
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value)):
        numbers = jnp.asarray(value, float_dtype())
    else:
        numbers = np.asarray(value, float_dtype())
    if numbers.ndim > (name in _FOR_EACH_FEATURE):
        also = ", or one for each feature" * (name in _FOR_EACH_FEATURE)
        raise ValueError(
            f"{name} must be one number{also}, not an array of shape {numbers.shape}. To try "
            "several, use path, or cross_validate's grid."
        )
    if isinstance(numbers, Tracer):
        return numbers
    if not (allowed := _DOMAINS[name].contains(numbers)).all():
        raise ValueError(f"{name} must be {_DOMAINS[name].rule}, not {numbers[~allowed][0]:g}.")
    return None if default is None and not numbers.any() else numbers


def in_range(keywords: Mapping[str, Any]) -> Bool[Array, ""]:
    """Whether the keywords are allowed, for those that were traced when they were read."""
    allowed = xp.array(True)
    for name, value in keywords.items():
        if name in _DOMAINS and value is not None and not isinstance(value, Auto | Boxed):
            allowed &= _DOMAINS[name].contains(value).all()
    return allowed
