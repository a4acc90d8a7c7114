"""The keywords of losses and fits: which values each takes, and the form that models get."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool

from .._backend import (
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


def read_keywords(owner: str, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict:
    """Check `given`, and fill in `defaults`. Numbers become arrays, so none causes a retrace.

    A keyword whose default is None costs something to support, and stays None when it is 0.
    `offset` is data, and travels with the rows.
    """
    for name in given.keys() - defaults.keys():
        takes = ", ".join(defaults) or "none"
        raise TypeError(f"{owner} has no keyword {name!r}. Its keywords: {takes}.")
    return {
        name: _read(name, given.get(name), default)
        for name, default in defaults.items()
        if name != "offset"
    }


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
            "several, use jax.vmap or cross_validate."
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
        if value is not None and value is not AUTO:
            allowed &= _DOMAINS[name].contains(value).all()
    return allowed
