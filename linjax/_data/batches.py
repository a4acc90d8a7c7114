"""Data that arrives a batch at a time, and is read again for each pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .._backend import on_jax
from .design import is_sparse
from .rows import Block

_REITERABLE = "Pass a list, a loader, or an object whose __iter__ starts afresh"


def is_batches(X: Any, y: Any) -> bool:
    """Whether `X` yields batches, as opposed to being an array or a nested list."""
    if y is not None or hasattr(X, "shape") or hasattr(X, "__array__"):
        return False
    if isinstance(X, list | tuple):
        first: Any = X[0] if X else None
        features: Any = first[0] if isinstance(first, list | tuple) and first else first
        return isinstance(first, dict) or len(np.shape(features)) >= 2
    return isinstance(X, Iterable) or hasattr(X, "__getitem__")


class Batches:
    """A user's batches as blocks, each checked by `read` as it comes.

    A look at the first batch costs no pass: the next pass goes on from it. In the first pass each
    of the `watchers` is given every block by `add`, and may then refuse the data in `require`.
    """

    def __init__(self, source: Any, read: Callable[..., Block], watchers: Sequence[Any]) -> None:
        if isinstance(source, Iterator):
            raise TypeError(
                "The batches are a one-shot iterator, but a fit may need a second pass. "
                f"{_REITERABLE}; or in one pass, add up Moments.of(X, y, ...) of each batch."
            )
        self.source, self.read, self.watchers = source, read, watchers
        self.size: int | None = None
        """The number of rows, once a pass has been completed."""
        self._begun: tuple[Block, Iterator[Block]] | None = None

    def __iter__(self) -> Iterator[Block]:
        if self._begun is None:
            blocks = self._one_pass()
            self._begun = next(blocks), blocks
        yield self._begun[0]
        rest, self._begun = self._begun[1], None
        yield from rest

    def _one_pass(self) -> Iterator[Block]:
        size, form, watchers = 0, None, self.watchers if self.size is None else ()
        for number, batch in enumerate(_as_user(self.source)):
            try:
                block = self._block(batch)
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"Batch {number}: {error}") from None
            if len(block.x) and _form(block) != (form := form or _form(block)):
                raise ValueError(f"Batch {number} has {_form(block)}, but the first has {form}.")
            for watcher in watchers:
                watcher.add(block)
            size += len(block.x)
            yield block
        if self.size not in (None, size):
            raise ValueError(
                f"The batches had {self.size:,} rows on one pass and {size:,} on another, but each "
                f"pass must see the same rows. {_REITERABLE}."
            )
        if not size:
            raise ValueError(f"The batches have no rows, or were used up. {_REITERABLE}.")
        for watcher in watchers:
            watcher.require()
        self.size = size

    def _block(self, batch: Any) -> Block:
        parts = (batch,) if hasattr(batch, "shape") else batch
        if not isinstance(parts, list | tuple) or not 1 <= len(parts) <= len(Block._fields):
            raise TypeError(
                f"A batch must be a tuple (X, y) or (X, y, sample_weight), not this "
                f"{type(batch).__name__}."
            )
        return self.read(*Block(*parts))


def _form(block: Block) -> str:
    soft = block.y is not None and block.y.ndim == 2
    kind = "sparse rows" if is_sparse(block.x) else "rows"
    return f"{kind} of shape {block.x.shape[1:]}" + (" with soft labels" if soft else "")


def _as_user(source: Any) -> Iterator[Any]:
    """A user's batches, made as they would be outside a fit: a loader may itself call a model."""
    with on_jax():
        batches = iter(source)
    while True:
        with on_jax():
            batch = next(batches, batches)
        if batch is batches:
            return
        yield batch
