"""The one interface through which every algorithm reaches the data.

An algorithm makes passes over blocks of rows, and never asks where they are. `HostRows` slices
NumPy arrays or batches, `TracedRows` loops over a JAX array inside one program, and `ShardedRows`
does so on each device's own rows.
"""

import abc
import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Bool

from .._backend import xp
from .design import columns

T = TypeVar("T")

STATIC = {"static": True}

# A core makes this many multiplications in about a hundredth of a second.
_QUICK_PRODUCT = 2**29
# To factorise the Gram matrix of so few features costs no more than an iteration's products.
_NARROW = 512
# The number of rows that cost estimates assume for batches, whose size is unknown.
ASSUMED_ROWS = 2**20


class Block(NamedTuple):
    """Some rows. A row of weight 0 is padding or deleted; a NaN weight marks a bad row.

    Each field has the rows on its first axis. `y` is None without labels, `offset` without
    offsets, and `weight`, before the first stage, without sample weights.
    """

    x: Any
    y: Any = None
    weight: Any = None
    offset: Any = None


Stage = Callable[[Block], Block]


def add(a: T, b: T) -> T:
    """Add two pytrees."""
    return jax.tree.map(operator.add, a, b)


def as_pytree(function: Callable[..., T]) -> Callable[..., T]:
    """Wrap a plain function so that it can be an argument of a jitted one."""
    return Partial(function) if jax.tree_util.all_leaves([function]) else function


def run_stages(stages: tuple[Stage, ...], block: Block) -> Block:
    """Pass a block through each stage in turn. Rows that then have no weight get weight 1."""
    for stage in stages:
        block = stage(block)
    if block.weight is None:
        return block._replace(weight=xp.ones(block.x.shape[0], block.x.dtype))
    return block


def spread_over(size: int, count: int) -> np.ndarray:
    """A position in each of `count` equal runs of rows, jittered in case the rows are periodic."""
    edges = np.linspace(0, size, min(count, size) + 1).astype(int)
    golden = np.arange(len(edges) - 1) * (5**0.5 - 1) / 2 % 1
    return edges[:-1] + (golden * np.diff(edges)).astype(int)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AbstractRows(abc.ABC):
    """A data set, and the stages that each of its blocks goes through before it is used.

    Attributes:
        width: The number of features, after the stages.
        soft: Whether `y` has a column for each class.
        sparse: Whether a block's features are sparse, after the stages.
        densify: Whether sparse features are made dense, before the stages.
        names: Of the columns, before the stages, if they came from a data frame.
    """

    stages: tuple[Stage, ...] = ()
    width: int = dataclasses.field(metadata=STATIC)
    soft: bool = dataclasses.field(default=False, metadata=STATIC)
    sparse: bool = dataclasses.field(default=False, metadata=STATIC)
    densify: bool = dataclasses.field(default=False, metadata=STATIC)
    names: tuple[str, ...] | None = dataclasses.field(default=None, metadata=STATIC)

    @property
    @abc.abstractmethod
    def size(self) -> int | None:
        """The number of rows, deleted ones included; None for batches."""

    @property
    @abc.abstractmethod
    def epsilon(self) -> float:
        """The machine epsilon of the blocks."""

    @property
    def is_wide(self) -> bool:
        """Whether there are fewer rows than features, all in one place."""
        return self.size is not None and self.size < self.width

    @property
    def is_too_sparse(self) -> bool:
        """Whether the rows are sparse, and products of their dense form would be slow."""
        size = self.size or ASSUMED_ROWS
        slow = size * self.width * min(size, self.width) > _QUICK_PRODUCT
        return self.sparse and self.width > _NARROW and slow

    def then(self, stage: Stage, *, width: int | None = None, soft: bool | None = None) -> Self:
        """These rows with one more stage. Its arrays must travel in a `Partial` or a module.

        Give the `width` if the stage makes new features, which are dense, and `soft` if it changes.
        """
        return dataclasses.replace(
            self,
            stages=(*self.stages, as_pytree(stage)),
            width=self.width if width is None else width,
            soft=self.soft if soft is None else soft,
            sparse=self.sparse and width is None,
        )

    @abc.abstractmethod
    def reduce(self, function: Callable[..., T], merge: Callable[[T, T], T], *args: Any) -> T:
        """Merge `function(block, *args)` over all blocks. Zeros must be `merge`'s identity."""

    def sum(self, function: Callable[..., T], *args: Any) -> T:
        """Add `function(block, *args)` over all blocks."""
        return self.reduce(function, add, *args)

    def sum_picked(
        self, pick: Callable[..., Any], picking: tuple, function: Callable[..., T], args: tuple
    ) -> T:
        """Add `function(pick(block, *picking), *args)`, a sum over a few picked rows.

        The picks of several blocks may be joined first, which pays if the results are large.
        """
        return self.sum(lambda block, a, b: function(pick(block, *a), *b), picking, args)

    def sum_by_column(self, function: Callable[..., T], *args: Any) -> T:
        """`sum`, for a table over the columns, which may be larger than a sparse block itself."""
        at_once = self.sparse and self.size is not None
        return function(self.whole(), *args) if at_once else self.sum(function, *args)

    @abc.abstractmethod
    def map(self, function: Callable[..., T], *args: Any) -> T:
        """Concatenate `function(block, *args)`, which gives a value for each row."""

    @abc.abstractmethod
    def whole(self) -> Block:
        """All the rows as one block."""

    @abc.abstractmethod
    def like(self, block: Block) -> "AbstractRows":
        """The rows of a block that has been through the stages, on this back end."""

    @abc.abstractmethod
    def subset(self, keep: Bool[ArrayLike, " rows"]) -> Self:
        """The rows where `keep` is true, without a copy of the data."""

    @abc.abstractmethod
    def sample(self, count: int) -> "AbstractRows":
        """About `count` of the rows, from all through the data, and the same ones each time."""

    def columns(self, index: Array) -> "AbstractRows":
        """Some distinct columns of these rows. Rows that are retained give a copy."""
        chosen = self.then(Partial(_with_columns, index), width=len(index))
        return dataclasses.replace(chosen, sparse=self.sparse)

    def retained(self) -> Self:
        """These rows, made ready for many passes at the cost of at most one copy."""
        return self

    def densified(self) -> Self:
        """These rows in dense blocks."""
        return dataclasses.replace(self, sparse=False, densify=True) if self.sparse else self

    def in_double(self) -> Self:
        """These rows in float64 blocks, on a back end that has them."""
        return self


def mirrored(block: Block) -> Block:
    """The rows and their negatives, whose covariance is the rows' moments about zero."""
    twice = (None if a is None else xp.concatenate([a, a]) for a in block[1:])
    return Block(xp.concatenate([block.x, -block.x]), *twice)


def _with_columns(index: Array, block: Block) -> Block:
    return block._replace(x=columns(block.x, index))


def total_weight(rows: AbstractRows) -> Array:
    """The sum of the rows' weights."""
    return rows.sum(lambda block: block.weight.sum())
