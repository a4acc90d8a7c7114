"""A progress bar for a fit on the host: the rows read so far, in each pass over them."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from .._data.host import HostRows, Loader
from .._data.rows import AbstractRows, Block


@dataclasses.dataclass(frozen=True)
class _WatchedRows(HostRows):
    bar: Any = None
    passes: Iterator[int] = dataclasses.field(default_factory=lambda: itertools.count(1))

    def _rounds(self) -> Iterator[list[Loader]]:
        self.bar.set_description(f"solve, pass {next(self.passes)}", refresh=False)
        self.bar.reset(self.known_size)
        for loaders in super()._rounds():
            yield [functools.partial(self._counted, load) for load in loaders]

    def _counted(self, load: Loader) -> Block:
        block = load()
        with self.bar.get_lock():
            self.bar.update(len(block.x))
        return block


@contextlib.contextmanager
def with_progress_bar(rows: AbstractRows, progress: bool) -> Iterator[AbstractRows]:
    """`rows` with a bar, if one is wanted. A fit that is one compiled program has none to show."""
    if not (progress and isinstance(rows, HostRows)):
        yield rows
        return
    from tqdm.auto import tqdm  # Slow to import, and seldom wanted.

    with tqdm(desc="solve", unit=" rows", unit_scale=True) as bar:
        yield _WatchedRows(**vars(rows), bar=bar)
