"""Settings and fixtures for the whole suite."""

import gc
import itertools
import os
from pathlib import Path

import jax
import pytest
import threadpoolctl

from linjax._numerics import chunks

# Compiling is most of the suite's time: optimise little, and share programs between processes.
QUICKLY = "--xla_backend_optimization_level=1"
if jax.__version_info__ < (0, 11):
    QUICKLY += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", QUICKLY)
# Test processes share the cores, and a BLAS thread that waits for one spins.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
threadpoolctl.threadpool_limits(1)
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".cache" / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
FINISHED = itertools.count()


def pytest_runtest_teardown():
    """Each compiled program holds memory mappings, and Linux allows a process about 65,000."""
    maps = Path("/proc/self/maps")
    if next(FINISHED) % 10 == 0 and maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def spoilt_padding(monkeypatch):
    """Uninitialised memory is mostly zeros, which would hide a pass that reads it. Make it NaN."""
    empty = chunks.aligned_empty

    def spoilt(shape, dtype):
        array = empty(shape, dtype)
        array.view("uint8").fill(255)
        return array

    monkeypatch.setattr(chunks, "aligned_empty", spoilt)


@pytest.fixture
def unoptimised():
    """For large traced programs on few rows, which take far longer to optimise than to run."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def x64():
    """Run the test in float64."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[False, True], ids=["float32", "float64"])
def both_precisions(request):
    """Run the test in float32 and in float64, and give the machine epsilon."""
    with jax.enable_x64(request.param):
        yield 2.0**-52 if request.param else 2.0**-23
