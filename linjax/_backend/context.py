"""Which back end is at work, and the array namespaces that follow it. The default is JAX."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

import jax
import jax.core
import jax.extend.core
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special

P = ParamSpec("P")
T = TypeVar("T")

_HOST = ContextVar("linjax_host", default=False)
_VARYING = ContextVar("linjax_varying", default=frozenset[str]())

with jax.core.eval_context():
    _NO_TRACE = jax.extend.core.get_opaque_trace_state()


class _Namespace:
    def __init__(self, on_host: ModuleType, traced: ModuleType) -> None:
        self._modules = traced, on_host

    def __getattr__(self, name: str) -> Any:
        return getattr(self._modules[_HOST.get()], name)


xp: Any = _Namespace(np, jnp)
special: Any = _Namespace(scipy.special, jax.scipy.special)


def is_eager() -> bool:
    """Whether we are outside every JAX transformation, so that arrays have values."""
    return jax.extend.core.get_opaque_trace_state() == _NO_TRACE


def is_host() -> bool:
    """Whether `xp` is NumPy."""
    return _HOST.get()


def known(flag: Any) -> bool:
    """Whether `flag` is known to be true, so that work can be saved. A trace knows nothing."""
    return _HOST.get() and bool(flag)


@contextlib.contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Compute with NumPy and SciPy. As in JAX, NaN and infinity are values and raise no warning."""
    with _setting(_HOST, True), np.errstate(all="ignore"):
        yield


def on_jax() -> contextlib.AbstractContextManager[None]:
    """Compute with JAX: for a user's own code, called from the host."""
    return _setting(_HOST, False)


def tracing(function: Callable[P, T]) -> Callable[P, T]:
    """`function` on JAX, with NumPy's promotion rules and with products in full precision.

    Accelerators round the factors of a product by default.
    """

    @functools.wraps(function)
    def traced(*args: P.args, **kwargs: P.kwargs) -> T:
        with (
            on_jax(),
            _setting(_VARYING, _VARYING.get() | _varying_axes(args)),
            jax.default_matmul_precision("highest"),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            return function(*args, **kwargs)

    return traced


def _varying_axes(tree: Any) -> frozenset[str]:
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))


def varying(tree: T) -> T:
    """Type `tree` as differing between devices wherever the traced call's arguments do.

    Inside a user's `shard_map`, a loop's state must have that type from its start.
    """
    if not (axes := _VARYING.get()):
        return tree
    return jax.tree.map(
        lambda a: jax.lax.pcast(a, tuple(axes - _varying_axes(a)), to="varying"), tree
    )


def float_dtype() -> np.dtype:
    """The dtype of parameters and results: float32, or float64 when JAX's x64 setting is on."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def epsilon() -> float:
    """The machine epsilon of `float_dtype`."""
    return float(np.finfo(float_dtype()).eps)


def rounded(parameter: Any) -> Any:
    """`parameter` as a model will hold it, so that a bias can make up for a weight's rounding."""
    return parameter.astype(float_dtype()).astype(parameter.dtype)
