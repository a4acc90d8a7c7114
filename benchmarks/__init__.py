"""Time linjax beside its peers. `python -m benchmarks --help` lists the parts."""

import os

# The first two hold BLAS to an older kernel, and the last would hide compiling. The libraries read
# them when they are imported.
for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "JAX_COMPILATION_CACHE_DIR"):
    os.environ.pop(name, None)
