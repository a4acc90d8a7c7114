"""Settings and fixtures for the whole suite."""

from pathlib import Path

import jax
import pytest

# Compiling is most of the suite's time, and many tests compile the same programs.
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
