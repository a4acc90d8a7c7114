"""What a model accepts as data, stated once for compiled passes and for error messages."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.rows import Block, zeroed
from .._numerics.tracing import float_dtype


def _is_whole(values: Any) -> Any:
    return values == values.__array_namespace__().floor(values)  # `round` doesn't vectorise.


class AbstractDomain(abc.ABC):
    """A set of allowed values. Hashable, since it is part of a model's static structure."""

    @abc.abstractmethod
    def contains(self, values: Any) -> Any:
        """Which entries are allowed, for NumPy and JAX arrays alike. NaN never is."""

    @property
    @abc.abstractmethod
    def rule(self) -> str:
        """What values must be, and how to get there: it follows "must be" in an error."""


@dataclasses.dataclass(frozen=True)
class Interval(AbstractDomain):
    """Finite numbers from `low` to `high`."""

    low: float = -np.inf
    high: float = np.inf

    def contains(self, values: Any) -> Any:
        return (abs(values) < np.inf) & (values >= self.low) & (values <= self.high)

    @property
    def rule(self) -> str:
        if self.high < np.inf:
            return f"in [{self.low:g}, {self.high:g}]"
        return f"finite and at least {self.low:g}" if self.low > -np.inf else "finite"


REALS, NON_NEGATIVE, UNIT_INTERVAL = Interval(), Interval(0), Interval(0, 1)


@dataclasses.dataclass(frozen=True)
class Codes(AbstractDomain):
    """Category codes: column `j` holds whole numbers below `levels[j]`."""

    levels: tuple[int, ...]

    def contains(self, values: Any) -> Any:
        below = values < np.array(self.levels, values.dtype)
        return (values >= 0) & below & _is_whole(values)

    @property
    def rule(self) -> str:
        return f"codes from 0 to one less than their column's entry in levels={self.levels}"


@dataclasses.dataclass(frozen=True)
class Classes(AbstractDomain):
    """Labels `0..count-1`, and if `soft`, also a column of targets for each class."""

    count: int
    soft: AbstractDomain | None = None
    """The values that soft labels may take, if the model takes any."""

    def contains(self, values: Any) -> Any:
        if values.ndim == 2 and self.soft is not None:
            return self.soft.contains(values)
        return (values >= 0) & (values < self.count) & _is_whole(values)

    @property
    def rule(self) -> str:
        return (
            f"whole numbers from 0 to {self.count - 1}. Encode them with "
            "`classes, y = np.unique(y, return_inverse=True)`, or check num_classes"
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Schema:
    """A model's data. As a stage, it turns a raw block into one that algorithms can trust.

    Rows of weight 0 become zeros, whatever they held. A bad label, weight or offset makes the
    row's weight NaN, and a bad feature becomes NaN, so that the first sum over the rows shows it.
    """

    width: int | None
    """The number of features, or None for rows of any shape."""
    labels: AbstractDomain | None
    features: AbstractDomain = REALS

    def __call__(self, block: Block) -> Block:
        dtype, weight = float_dtype(), block.weight.astype(float_dtype())
        deleted, valid = weight == 0, NON_NEGATIVE.contains(weight)

        def kept(array: jax.Array) -> jax.Array:
            return zeroed(deleted, array.astype(dtype))

        x, y, offset = jax.tree.map(kept, (block.x, block.y, block.offset))
        if self.features != REALS:
            x = jnp.where(self.features.contains(x), x, jnp.nan)
        if self.labels is not None and y is not None:
            allowed = self.labels.contains(y)
            valid &= allowed if y.ndim == 1 else allowed.all(1)
            if isinstance(self.labels, Classes) and y.ndim == 1:
                y = jnp.where(allowed, y, 0).astype(jnp.int32)
        if offset is not None:
            valid &= jnp.isfinite(offset)
        return Block(x, y, jnp.where(deleted, 0, weight * jnp.where(valid, 1, jnp.nan)), offset)
