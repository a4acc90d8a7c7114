"""Settings and fixtures for the whole suite."""

import os
from pathlib import Path

import jax
import pytest
import threadpoolctl

# Test processes share the cores, and a BLAS thread that waits for one spins.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
threadpoolctl.threadpool_limits(1)
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".cache" / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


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
