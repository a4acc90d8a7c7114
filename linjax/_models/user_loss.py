"""A user's loss as a family. JAX differentiates it, in the one program that a fit compiles."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._backend import Boxed, compiled_by_rows, epsilon, float_dtype, is_host, known, on_host, xp
from .._convex.family import AbstractFamily, Derivatives, Scores, Start
from .._core.keywords import ANY_NAME, OWN
from .._data.rows import STATIC, AbstractRows, Block
from .._data.sharded import ShardedRows
from .._numerics.guarded import positive_or_one
from .convex import KEYWORDS
from .families import ABSENT, Gaussian, logistic

# The rows in each call of the program. Fewer would not repay a call, and more make small fits wait.
_LENGTH = 2**12
# The rows of made-up numbers that a loss is probed with. A prime meets no period in the data.
_PROBES = 61
# Stands for a keyword whose value is hidden by a trace, when a loss is probed.
_TYPICAL = 0.3
# Damping divides by a row's loss, plus this share of the mean loss.
_NEAR_ZERO = 1e-3
# An estimated curvature is at least this share of the slope, which in a tail it about equals.
_LEAST_BEND = 0.25


def require_function(name: str, function: Any) -> Any:
    """A user's loss, as given to a constructor."""
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"{name} must be a function of scores and labels, not {function!r:.80}.")
    try:
        hash(function)
    except TypeError:
        raise TypeError(
            f"{name} is a fixed part of the model, so it must be hashable and hold no arrays. "
            "Make it a plain function, and pass its arrays or modules as keywords of solve."
        ) from None
    return function


def keywords_of(function: Any) -> Mapping[str, Any]:
    """The model's keywords, and those that `function` takes after its scores and labels."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        parameters = []
    named = [p.name for p in parameters[2:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    named += [ANY_NAME for p in parameters if p.kind is p.VAR_KEYWORD]
    return {**KEYWORDS, **{name: OWN for name in named if name not in KEYWORDS}}


class _Curvature(NamedTuple):
    """An estimate of the diagonal, and the rows from which the exact products are found."""

    diagonal: Scores
    damping: Scores
    scores: Scores
    y: Array
    weight: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UserLoss(AbstractFamily):
    """`function(scores, y, **keywords)`, in Optax's convention.

    Attributes:
        enclosed: The traced arrays that the function closes over, made explicit.
        num_classes: None if the scores are one predictor of a real response.
    """

    keywords: Boxed[dict[str, Any]]
    enclosed: list[Array]
    function: Callable[..., Array] = dataclasses.field(metadata=STATIC)
    num_classes: int | None = dataclasses.field(metadata=STATIC)
    soft: bool = dataclasses.field(metadata=STATIC)
    damping: Any = None
    converted: Any = dataclasses.field(default=None, metadata=STATIC)
    """If there are `enclosed` arrays, `_row_loss` with them as further arguments."""
    shift_invariant: bool = dataclasses.field(default=False, metadata=STATIC)  # pyright: ignore[reportIncompatibleVariableOverride]

    saturation: ClassVar[float] = 12.0
    convex: ClassVar[bool] = False
    may_be_flat: ClassVar[bool] = True

    @classmethod
    def of(
        cls, function: Any, num_classes: int | None, rows: AbstractRows, given: Mapping[str, Any]
    ) -> "UserLoss":
        """The family of `function` for these rows, with its own keywords among those `given`."""
        own = {k: getattr(v, "value", v) for k, v in given.items() if k not in KEYWORDS}
        family = cls(Boxed(own), [], function, num_classes, rows.soft)
        if not is_host():
            scores, y = family._probes()
            row_loss = functools.partial(_row_loss, function, num_classes)
            converted, enclosed = jax.closure_convert(row_loss, scores[:, 0], y[0], Boxed(own))
            if enclosed and isinstance(rows, ShardedRows):
                raise TypeError(
                    "The loss closes over a traced value, which can't follow the rows to their "
                    "devices. Make it an argument of the loss, and pass it to solve as a keyword."
                )
            if enclosed:
                family = dataclasses.replace(family, enclosed=enclosed, converted=converted)
        return dataclasses.replace(family, shift_invariant=family._ignores_shifts())

    @property
    def _outputs(self) -> int:
        return 1 if self.num_classes in (None, 2) else self.num_classes

    def _labels(self, codes: np.ndarray) -> Any:
        """Class codes in the form that the rows' labels have."""
        if self.soft:
            return np.eye(self.num_classes or 1, dtype=float_dtype())[codes]
        return codes.astype(float_dtype() if self.num_classes is None else np.int32)

    def _probes(self) -> tuple[Any, Any]:
        """Made-up scores and labels."""
        codes = np.arange(_PROBES) % (self.num_classes or 2)
        return _random(self._outputs).astype(float_dtype()), self._labels(codes)

    def _ignores_shifts(self) -> bool:
        """Whether the slopes of made-up rows sum to zero, as the cross-entropy's do."""
        if self._outputs == 1:
            return False
        scores, y = self._probes()
        family = self
        if not is_host():
            family = jax.tree.map(lambda a: np.full(a.shape, _TYPICAL).astype(a.dtype), self)
        with jax.extend.core.take_current_trace(), on_host():  # The answer is needed now.
            slope = np.asarray(family._expand(scores, y, xp.ones_like(scores[0]), scores)[1])
        return bool(np.abs(slope.sum(0)).sum() < 16 * epsilon() * np.abs(slope).sum())

    def _expand(self, scores: Scores, y: Array, weight: Array, change: Scores) -> list[Array]:
        """Each row's loss, its slope, and its Hessian times `change`."""
        rows = scores, _narrowed(y).T, weight != 0, change
        family = dataclasses.replace(self, damping=None, shift_invariant=False)  # One program.
        results = compiled_by_rows(_expansion, rows, family, length=_LENGTH, axis=-1)
        return [xp.asarray(result, scores.dtype) for result in results]

    def derivatives(self, scores: Scores, block: Block) -> Derivatives:
        # For random signs `v`, `(H v) / v` is the diagonal on average, at the cost of one product.
        probe = xp.asarray(_random(len(scores)), scores.dtype)
        probe = xp.tile(probe, (1, -(-scores.shape[1] // _PROBES)))[:, : scores.shape[1]]
        loss, slope, product = self._expand(scores, block.y, block.weight, probe)
        diagonal, added = product / probe, xp.zeros_like(loss)
        if len(scores) > 1:  # An estimate near 0 by chance would make any move look long.
            diagonal = xp.maximum(xp.abs(diagonal), _LEAST_BEND * xp.abs(slope))
        if self.damping is not None and not known(self.damping == 0):
            size = xp.abs(loss) + _NEAR_ZERO * xp.abs(loss).mean()
            rate = xp.abs(slope).sum(0) / positive_or_one(size) * self.damping.astype(loss.dtype)
            added = xp.abs(slope) * rate
        curvature = _Curvature(diagonal + added, added, scores, block.y, block.weight)
        # No step can be taken from a point without a slope, though one can without a curvature.
        return Derivatives(loss + 0 * slope.sum(0), slope, curvature)

    def damped(self, damping: Any) -> "UserLoss":
        return dataclasses.replace(self, damping=damping)

    def __call__(self, scores: Scores, block: Block) -> Float[Array, " rows"]:
        if is_host():
            return self._expand(scores, block.y, block.weight, scores)[0]
        _require_shape(self, block.y)
        return jax.vmap(self._live_loss, -1)(scores, _narrowed(block.y).T, block.weight != 0)

    def _live_loss(self, scores: Array, y: Array, live: Array) -> Float[Array, ""]:
        """One row's loss. A deleted row is all zeros, where the loss need not be finite."""
        scores, keywords, enclosed = jax.tree.map(
            lambda a: jnp.where(live, a, jax.lax.stop_gradient(a)),
            (scores, self.keywords, self.enclosed),
        )
        row_loss = self.converted or functools.partial(_row_loss, self.function, self.num_classes)
        loss = row_loss(scores, y, keywords, *enclosed).astype(scores.dtype)
        return jnp.where(live | jnp.isfinite(loss), loss, 0)

    def times(self, curvature: _Curvature, change: Scores) -> Scores:
        if self._outputs == 1:
            return curvature.diagonal * change
        return self._expand(*curvature[2:], change)[2] + curvature.damping * change

    def diagonal(self, curvature: _Curvature) -> Scores:
        return curvature.diagonal

    @property
    def _guide(self) -> AbstractFamily:
        """The built-in family whose start is tried first."""
        return Gaussian() if self.num_classes is None else logistic(self.num_classes)

    def targets(self, block: Block) -> Float[Array, "targets rows"]:
        return self._guide.targets(block)

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        start = self._guide.start(mean, variance, covariance)
        if self._outputs == 1:
            return start._replace(bias=xp.zeros(1), loss=None)
        # A class with no rows is left out, unless the loss then pulls its score back up.
        scores = xp.tile(xp.asarray(start.bias[:, None], float_dtype()), (1, len(mean)))
        slope = self._expand(scores, self._labels(np.arange(len(mean))), mean, scores)[1]
        present = start.present | (xp.abs(slope) @ mean > epsilon())
        return start._replace(bias=xp.where(present, 0.0, ABSENT), loss=None, present=present)


def _narrowed(y: Array) -> Array:
    """Labels in one dtype, so that one program serves them all."""
    return xp.asarray(y, np.int32 if y.dtype.kind == "i" else float_dtype())


@functools.cache
def _random(outputs: int) -> np.ndarray:
    """Numbers of either sign, from 1 to 2 in size. Were the sizes equal, they could cancel."""
    uniform = np.random.default_rng(0).uniform(-1, 1, (outputs, _PROBES))
    return uniform + np.sign(uniform)


def _row_loss(
    function: Any, num_classes: int | None, outputs: Array, y: Array, own: Boxed
) -> Array:
    scores = jnp.pad(outputs, (1, 0)) if num_classes == 2 else outputs
    loss = function(scores if num_classes is None else scores[None], y[None], **own.value)
    return jnp.sum(loss)


def _require_shape(family: UserLoss, y: Array) -> None:
    """Try the function on several rows, for a single one would hide a wrong broadcast."""
    count = (family.num_classes or 1) + 3
    shape = (count,) if family.num_classes is None else (count, family.num_classes)
    scores, y = jnp.zeros(shape, float_dtype()), jnp.zeros((count, *y.shape[1:]), y.dtype)
    given = f"Given scores of shape {shape} and y of shape {y.shape}, the loss"
    try:
        loss = jax.eval_shape(
            lambda s, y: family.function(s, y, **family.keywords.value), scores, y
        )
    except Exception as error:
        error.add_note(
            f"{given} raised this. It must be JAX code. For one-hot labels, pass them as y."
        )
        raise
    if getattr(loss, "shape", None) != (count,) or not jnp.issubdtype(loss.dtype, jnp.floating):
        raise ValueError(
            f"{given} must give a float for each row, of shape ({count},), but it gave "
            f"{jax.tree.map(lambda a: f'{a.dtype} of shape {a.shape}', loss)}. Sum over the "
            "classes, but take no mean over the rows."
        )


def _expansion(rows: tuple[Array, ...], family: UserLoss) -> tuple[Array, Array, Array]:
    def of_row(scores: Array, y: Array, live: Array, change: Array) -> tuple[Array, Array, Array]:
        both = jax.value_and_grad(lambda scores: family._live_loss(scores, y, live))
        (loss, slope), (_, product) = jax.jvp(both, (scores,), (change,))
        slope = jnp.where(live | jnp.isfinite(slope), slope, 0)
        return loss, slope, jnp.where(jnp.isfinite(product), product, 0)

    _require_shape(family, rows[1].T)
    return jax.vmap(of_row, -1, -1)(*rows)
