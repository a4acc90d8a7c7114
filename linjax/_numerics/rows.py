"""The one interface through which every algorithm reaches the data.

An algorithm is written as passes (`rows.sum`, `rows.reduce`), steps that need no data
(`tracing.compiled`) and loops over the two (`rows.loop`). A runner decides what that means:
`HostRows` drives it from Python over NumPy arrays or batches, `DeviceRows` traces it into one
program, and `ShardedRows` does so on each device's own rows.

A function given to a pass must be defined at module level, or be a `jax.tree_util.Partial` or a
module: it is a key of the compilation cache, and its arrays travel as arguments.
"""

import abc
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Bool

T = TypeVar("T")

COARSE_ROWS = 4096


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


def zeroed(deleted: Bool[Array, " rows"], array: Array) -> Array:
    """`array` with zeros in its `deleted` rows, whatever they held."""
    return jnp.where(deleted.reshape(-1, *(1,) * (array.ndim - 1)), 0, array)


def as_pytree(function: Callable[..., T]) -> Callable[..., T]:
    """Wrap a plain function so that it can be an argument of a jitted one."""
    return Partial(function) if jax.tree_util.all_leaves([function]) else function


def run_stages(stages: tuple[Stage, ...], block: Block) -> Block:
    """Pass a block through each stage in turn."""
    for stage in stages:
        block = stage(block)
    return block


def tile_rows(width: int) -> int:
    """How many rows to work on at once: a cache-sized tile on a CPU, far more elsewhere."""
    if jax.default_backend() != "cpu":
        return max(2**24 >> width.bit_length(), 2048)
    return 2048 if width <= 8 else 512 if width <= 256 else 1024


def bucket(size: int) -> int:
    """Round a row count up to one of four sizes an octave, so that near counts share a program."""
    step = max(1 << max(size.bit_length() - 3, 0), 16)
    return -(-size // step) * step


class AbstractRows(abc.ABC):
    """A data set, and the stages that each of its blocks goes through before it is used."""

    width: int
    """The number of features, after the stages."""

    soft: bool
    """Whether `y` has a column for each class."""

    @property
    @abc.abstractmethod
    def size(self) -> int | None:
        """The number of rows, deleted ones included; None for batches."""

    @property
    @abc.abstractmethod
    def is_wide(self) -> bool:
        """Whether there are fewer rows than features, all in one place."""

    @abc.abstractmethod
    def then(self, stage: Stage, *, width: int | None = None, soft: bool | None = None) -> Self:
        """These rows with one more stage, and the `width` and `soft` that it leaves, if new."""

    @abc.abstractmethod
    def reduce(
        self,
        function: Callable[..., T],
        merge: Callable[[T, T], T],
        *args: Any,
        least: int = 0,
    ) -> T:
        """Merge `function(block, *args)` over all blocks. Zeros must be `merge`'s identity.

        Work with a high cost for each block can ask for blocks of at `least` so many rows.
        """

    @abc.abstractmethod
    def map(self, function: Callable[..., T], *args: Any) -> T:
        """Concatenate `function(block, *args)`, which gives a value for each row."""

    @abc.abstractmethod
    def whole(self) -> Block:
        """All the rows as one block, perhaps with padding."""

    @abc.abstractmethod
    def like(self, block: Block) -> "AbstractRows":
        """The rows of a block that has been through the stages, under this kind of runner."""

    @abc.abstractmethod
    def subset(self, keep: Bool[ArrayLike, " rows"]) -> "AbstractRows":
        """The rows where `keep` is true, without a copy of the data."""

    @abc.abstractmethod
    def loop(self, more: Callable[[T], Bool[Array, ""]], body: Callable[[T], T], state: T) -> T:
        """Apply `body` while `more(state)`, which should only read a flag of the state."""

    def sum(self, function: Callable[..., T], *args: Any, least: int = 0) -> T:
        """Add `function(block, *args)` over all blocks."""
        return self.reduce(function, add, *args, least=least)

    def fused(self, function: Callable[..., T], *args: Any) -> T:
        """`function(rows, *args)`, as one program if the rows are so few that dispatch dominates.

        It may use only `sum`, `loop` and `when`.
        """
        return function(self, *args)

    def retained(self) -> Self:
        """These rows, made ready for many passes at the cost of at most one copy."""
        return self

    @abc.abstractmethod
    def when(self, needed: Bool[Array, ""], work: Callable[[], T], otherwise: T) -> T:
        """`work()` if `needed`. Unlike `lax.cond`, free under `vmap` when no member needs it."""


def total_weight(rows: AbstractRows) -> Array:
    """The sum of the rows' weights."""
    return rows.sum(_weight)


def _weight(block: Block) -> Array:
    return block.weight.sum()
