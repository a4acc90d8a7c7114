"""What lets one piece of code run both from Python and inside a user's transformation."""

import functools
import math
from collections.abc import Callable
from typing import Any, Generic, Literal, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

P = ParamSpec("P")
T = TypeVar("T")


def is_eager() -> bool:
    """Whether we are outside every JAX transformation, so that arrays have values."""
    return type(jax.extend.core.find_top_trace(())).__name__ == "EvalTrace"


def float_dtype() -> np.dtype:
    """The dtype of all computation: float32, or float64 when JAX's x64 setting is on."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def epsilon() -> float:
    """The machine epsilon of `float_dtype`."""
    return float(np.finfo(float_dtype()).eps)


def on_device(*arrays: Any) -> list[jax.Array]:
    """Starting values as JAX arrays of floats, with nothing compiled."""
    return jax.device_put([np.asarray(array, float_dtype()) for array in arrays])


def precise(function: Callable[P, T]) -> Callable[P, T]:
    """Trace `function` with full-precision products, which accelerators don't give by default.

    JAX traces a custom derivative rule after its caller has returned, so rules need this too.
    """

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


Effort = Literal["least", "some", "full"]

# Arrays up to this size take less time to compute than to dispatch, however poor the code.
_TINY = 2**12


@functools.cache
def jitted(function: Callable[..., T], static: tuple[str, ...], effort: Effort) -> Callable[..., T]:
    """`function` compiled with some `effort`. Only a call from Python can have less than full."""
    options: dict[str, Any] = {"xla_backend_optimization_level": int(effort == "some")}
    if jax.__version_info__ < (0, 11):  # These have a code generator that is 3 times as quick.
        options |= {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 2}
    chosen = None if effort == "full" else options
    return jax.jit(precise(function), static_argnames=static, compiler_options=chosen)


def compiled(function: Callable[P, T]) -> Callable[P, T]:
    """Make one step of a fit a single dispatch when eager, and a single trace otherwise.

    Arguments are pytrees of parameter-sized arrays; keyword arguments are static.
    """

    @functools.wraps(function)
    def step(*args: P.args, **kwargs: P.kwargs) -> T:
        effort = _effort(args, kwargs) if is_eager() else "full"
        return jitted(function, tuple(kwargs), effort)(*args, **kwargs)

    return step


def _effort(args: Any, static: dict[str, Any]) -> Effort:
    """A static number may be the size of a result."""
    if not all(isinstance(value, str) or value in range(64) for value in static.values()):
        return "some"
    for leaf in jax.tree.leaves(args):
        if math.prod(getattr(leaf, "shape", ())) > _TINY:
            return "some"
    return "least"


@jax.custom_jvp
def attach(value: T, formula: T) -> T:
    """Return `value`, with the derivatives of `formula`: the same quantity found another way."""
    return value


@attach.defjvp
def _attach_jvp(primals: tuple[T, T], tangents: tuple[T, T]) -> tuple[T, T]:
    return attach(*primals), tangents[1]


def is_perturbed(tangents: Any) -> bool:
    """Whether any of the tangents given to a rule with `symbolic_zeros` is not zero."""
    return any(not isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents))


def jvp_of_perturbed(function: Callable[[Any], T], primal: Any, tangent: Any) -> tuple[T, T]:
    """`jax.jvp` that skips symbolic zeros, which for the data would be as large as the data."""
    leaves, structure = jax.tree.flatten(primal)
    moving = {i: leaf for i, leaf in enumerate(jax.tree.leaves(tangent)) if is_perturbed(leaf)}

    def of_moving(moved: dict[int, Any]) -> T:
        return function(structure.unflatten(moved.get(i, leaf) for i, leaf in enumerate(leaves)))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))


def select(condition: jax.Array, on_true: T, on_false: T) -> T:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), on_true, on_false)


def positive_or_one(x: jax.Array) -> jax.Array:
    """Replace zeros by ones, so that a division, root or logarithm keeps a finite gradient."""
    return jnp.where(x == 0, 1, x)


def root(x: jax.Array) -> jax.Array:
    """The square root of a weight, with derivative 0 at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(positive_or_one(x)))


def _is_dynamic(leaf: Any) -> bool:
    """A zero tangent keeps its array's place, or the other tangents would pair with wrong ones."""
    return eqx.is_array(leaf) or isinstance(leaf, SymbolicZero)


@jax.tree_util.register_pytree_node_class
class Boxed(Generic[T]):
    """A pytree whose leaves are only the arrays of `value`; the rest is static.

    Users' modules hold functions and flags as leaves, which `jax.jit` and `jax.lax` loops refuse.
    """

    def __init__(self, value: T) -> None:
        self.value = value

    def tree_flatten(self) -> tuple[list[Any], Any]:
        leaves, structure = jax.tree.flatten(self.value)
        dynamic = [leaf if _is_dynamic(leaf) else None for leaf in leaves]
        static = tuple(None if _is_dynamic(leaf) else leaf for leaf in leaves)
        return dynamic, (structure, static)

    @classmethod
    def tree_unflatten(cls, aux: Any, dynamic: list[Any]) -> "Boxed[Any]":
        structure, static = aux
        leaves = [d if s is None else s for d, s in zip(dynamic, static, strict=True)]
        return cls(jax.tree.unflatten(structure, leaves))
