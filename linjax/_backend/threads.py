"""The host's threads. NumPy, SciPy and JAX release the interpreter's lock while they compute."""

import contextlib
import contextvars
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
import scipy.linalg  # noqa: F401  SciPy has its own BLAS, which must be loaded to be found.
import threadpoolctl

T = TypeVar("T")

# More threads than this would mostly wait for the interpreter's lock, or for memory.
WORKERS = min(os.cpu_count() or 1, 8)

# glibc hands freed memory back to the system, to be faulted in again for the next block, until it
# has once freed a larger array. That made a pass three times as slow. This one is never touched.
np.empty(31 * 2**20, np.uint8)

_BLAS = threadpoolctl.ThreadpoolController().select(user_api="blas")
_BLAS_IS_LIMITED = threading.Lock()
_IN_WORKER = contextvars.ContextVar("linjax_in_worker", default=False)


@contextlib.contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Hold BLAS to one thread, and restore it after. Of overlapping fits, the first does so.

    After any product, its threads spin for tens of milliseconds on the cores that a pass needs.
    """
    with contextlib.ExitStack() as stack:
        if _BLAS_IS_LIMITED.acquire(blocking=False):
            stack.callback(_BLAS_IS_LIMITED.release)
            stack.enter_context(_BLAS.limit(limits=1))
        yield


def in_threads(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """`function` of each item, shared among the workers. Within one, further maps take turns.

    The threads last for one call, so a fork or the end of the main thread leaves no broken pool.
    """
    count = 1 if _IN_WORKER.get() else min(len(items), WORKERS)
    if count <= 1:
        return list(map(function, items))
    results: list[Any] = [None] * len(items)
    waiting, errors = iter(range(len(items))), []
    x64, device = jax.enable_x64.value, jax.default_device.value  # These don't follow a thread.

    def work() -> None:
        _IN_WORKER.set(True)
        try:
            with jax.enable_x64(x64), jax.default_device(device):
                while not errors and (i := next(waiting, None)) is not None:
                    results[i] = function(items[i])
        except BaseException as error:
            errors.append(error)

    threads = []
    with single_threaded_blas():
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts none while it shuts down.
            for _ in range(count - 1):
                thread = threading.Thread(target=contextvars.copy_context().run, args=(work,))
                thread.start()
                threads.append(thread)
        contextvars.copy_context().run(work)
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]
    return results
