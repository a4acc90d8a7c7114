"""The two back ends, NumPy and JAX. The numerics are written once, against the names here."""

from . import linalg
from .calls import (
    Boxed,
    as_result,
    call_on_host,
    call_traced,
    compiled,
    compiled_by_rows,
    dispatched,
    is_on_host,
    to_numpy,
)
from .context import (
    epsilon,
    float_dtype,
    is_eager,
    is_host,
    known,
    on_host,
    on_jax,
    rounded,
    special,
    tracing,
    xp,
)
from .control import loop, scan, select, when
from .derivatives import attach, custom_jvp, is_differentiated, stop_gradient
from .indexing import add_at, grouped_sum, segment_max, segment_sum
from .threads import WORKERS, in_threads, single_threaded_blas

__all__ = [
    "WORKERS",
    "Boxed",
    "add_at",
    "as_result",
    "attach",
    "call_on_host",
    "call_traced",
    "compiled",
    "compiled_by_rows",
    "custom_jvp",
    "dispatched",
    "epsilon",
    "float_dtype",
    "grouped_sum",
    "in_threads",
    "is_differentiated",
    "is_eager",
    "is_host",
    "is_on_host",
    "known",
    "linalg",
    "loop",
    "on_host",
    "on_jax",
    "rounded",
    "scan",
    "segment_max",
    "segment_sum",
    "select",
    "single_threaded_blas",
    "special",
    "stop_gradient",
    "to_numpy",
    "tracing",
    "when",
    "xp",
]
