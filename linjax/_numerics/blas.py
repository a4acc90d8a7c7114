"""Keep LAPACK's thread pool out of the way of the passes.

After a factorisation, however small, its threads spin for tens of milliseconds on the cores that
the next pass needs. That costs a fit on two cores a third of its time.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator

import threadpoolctl

_HELD = threading.Lock()


@functools.cache
def _libraries(lapack_is_loaded: bool) -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """Limit BLAS to one thread, and restore it after. Of overlapping fits, the first does so."""
    if not _HELD.acquire(blocking=False):
        yield
        return
    before = []
    try:
        libraries = _libraries("scipy.linalg" in sys.modules).lib_controllers
        before = [(library, library.get_num_threads()) for library in libraries]
        for library in libraries:
            library.set_num_threads(1)
        yield
    finally:
        for library, count in before:
            library.set_num_threads(count)
        _HELD.release()
