"""What a model accepts as data, stated once for passes and for error messages."""

import abc
import dataclasses
from typing import Any

import jax
import numpy as np

from .._backend import is_differentiated, known, xp
from .design import Design, entrywise, finite_rows, zeroed
from .rows import Block


def _is_whole(values: Any) -> Any:
    if values.dtype.kind != "f":
        return True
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

    def marked(self, x: Design) -> Design:
        """`x` with NaN for each value that is not allowed. Passes find infinities by themselves."""
        return x if self == REALS else entrywise(self._marked, x)

    def _marked(self, values: Any) -> Any:
        return xp.where(self.contains(values), values, xp.nan)


@dataclasses.dataclass(frozen=True)
class Interval(AbstractDomain):
    """Finite numbers from `low` to `high`."""

    low: float = -np.inf
    high: float = np.inf

    def contains(self, values: Any) -> Any:
        above = values >= self.low if self.low > -np.inf else values > -np.inf
        return above & (values <= self.high if self.high < np.inf else values < np.inf)

    def _marked(self, values: Any) -> Any:
        ends = xp.stack([values.min(initial=self.low), values.max(initial=self.low)])
        return values if known(self.contains(ends).all()) else super()._marked(values)

    @property
    def rule(self) -> str:
        if self.high < np.inf:
            return f"in [{self.low:g}, {self.high:g}]"
        return f"finite and at least {self.low:g}" if self.low > -np.inf else "finite"


REALS, NON_NEGATIVE, UNIT_INTERVAL = Interval(), Interval(0), Interval(0, 1)


@dataclasses.dataclass(frozen=True)
class Positive(AbstractDomain):
    """Finite numbers above 0."""

    def contains(self, values: Any) -> Any:
        return (values > 0) & (values < np.inf)

    @property
    def rule(self) -> str:
        return "finite and above 0"


POSITIVE = Positive()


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


@dataclasses.dataclass(frozen=True)
class LabelMatrix(AbstractDomain):
    """A column of 0 and 1 for each of `count` independent labels."""

    count: int

    def contains(self, values: Any) -> Any:
        return (values == 0) | (values == 1)

    @property
    def rule(self) -> str:
        return "0 or 1"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Schema:
    """A model's data. As a stage, it turns a raw block into one that algorithms can trust.

    Rows of weight 0 become zeros, whatever they held. A bad label, weight or offset makes the
    row's weight NaN, and a bad feature becomes NaN, so that the first sum over the rows shows it.

    Attributes:
        width: The number of features, or None for rows of any shape.
        sparse: Whether the model reads sparse blocks. Other models get them dense.
    """

    width: int | None
    labels: AbstractDomain | None
    features: AbstractDomain = REALS
    sparse: bool = False

    def __call__(self, block: Block) -> Block:
        x, y, weight, offset = block._replace(x=self.features.marked(block.x))
        valid = xp.ones(x.shape[0], bool) if offset is None else finite_rows(offset)
        if self.labels is not None and y is not None:
            classes = isinstance(self.labels, Classes) and y.ndim == 1
            y = y if classes and y.dtype.kind == "i" and y.itemsize >= 4 else y.astype(x.dtype)
            allowed = self.labels.contains(y)
            valid &= allowed if y.ndim == 1 else allowed.all(1)
            y = xp.asarray(zeroed(~allowed, y), int) if classes else y
        if weight is None:
            return Block(x, y, _spoilt(xp.ones(x.shape[0], x.dtype), valid), offset)
        deleted = weight == 0
        if not known(~deleted.any()):
            # The derivative in a weight of 0 depends on its row, if that is a valid one.
            erased = deleted & ~(is_differentiated(weight) & valid & finite_rows(x))
            x, y, offset = (a if a is None else zeroed(erased, a) for a in (x, y, offset))
            weight = zeroed(erased, weight)
        return Block(x, y, _spoilt(weight, deleted | valid & NON_NEGATIVE.contains(weight)), offset)


def _spoilt(weight: Any, valid: Any) -> Any:
    """`weight` with NaN where not `valid`. Multiplying makes its gradient NaN too."""
    return (
        weight if known(valid.all()) else weight * xp.where(valid, 1, xp.nan).astype(weight.dtype)
    )
