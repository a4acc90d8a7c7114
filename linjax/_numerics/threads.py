"""The threads on which eager work runs. JAX's programs release the interpreter's lock."""

import collections
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

T = TypeVar("T")

WORKERS = min(os.cpu_count() or 1, 8)
_POOL = ThreadPoolExecutor(WORKERS, thread_name_prefix="linjax")
_THREAD = threading.local()


def in_threads(function: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
    """Map in order, with few results waiting. Within an item, further maps stay on its thread."""
    if len(items) <= 1 or getattr(_THREAD, "busy", False):
        yield from map(function, items)
        return
    x64, device = jax.enable_x64.value, jax.default_device.value

    def task(item: Any) -> T:
        _THREAD.busy = True
        try:
            with jax.enable_x64(x64), jax.default_device(device):  # These don't follow a thread.
                return jax.block_until_ready(function(item))
        finally:
            _THREAD.busy = False

    if len(items) <= WORKERS:  # Waking a thread takes about as long as a small item.
        others = [_POOL.submit(task, item) for item in items[1:]]
        yield from [task(items[0]), *(other.result() for other in others)]
        return
    pending: collections.deque[Any] = collections.deque()
    for item in items:
        pending.append(_POOL.submit(task, item))
        if len(pending) > 2 * WORKERS:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
