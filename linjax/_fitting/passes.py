"""A progress bar for a fit that Python drives: the rows read so far, in each pass over them."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .._core.batches import Batches
from .._numerics.host import HostRows
from .._numerics.rows import AbstractRows
from .._numerics.tiles import Tiles

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class _WatchedRows(HostRows):
    bar: Any = None
    passes: Iterator[int] = dataclasses.field(default_factory=lambda: itertools.count(1))

    def _each_chunk(self, function: Callable[[Tiles], T]) -> Iterator[T]:
        self.bar.set_description(f"solve, pass {next(self.passes)}", refresh=False)
        self.bar.reset(self.batches.size if isinstance(self.batches, Batches) else self.size)
        for result, rows in super()._each_chunk(lambda tiles: (function(tiles), tiles.live)):
            self.bar.update(rows.stop - rows.start)
            yield result


@contextlib.contextmanager
def watched(rows: AbstractRows, progress: bool) -> Iterator[AbstractRows]:
    """`rows` with a bar, if one is wanted. A fit that is one compiled program has none to show."""
    if not (progress and isinstance(rows, HostRows)):
        yield rows
        return
    from tqdm.auto import tqdm  # Slow to import, and seldom wanted.

    with tqdm(desc="solve", unit=" rows", unit_scale=True) as bar:
        yield _WatchedRows(**vars(rows), bar=bar)
