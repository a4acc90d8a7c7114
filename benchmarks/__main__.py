"""Time linjax beside its peers. Markdown goes to stdout, and every single run to stderr."""

import argparse
import importlib.metadata
import os
import platform
import time
import warnings

from . import headline, sweep
from .harness import library_pages, log

PARTS = headline.PARTS | {"sweep": sweep.eagerly, "sweep-jit": sweep.under_jit}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
parser.add_argument("--only", default="", help="run the jobs whose name this expression matches")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"no part is called {unknown.pop()}")

warnings.simplefilter("ignore")  # Peers warn at the loose tolerances that they are tried with.
packages = ("jax", "numpy", "scikit-learn", "glum", "statsmodels")
versions = (f"{name} {importlib.metadata.version(name)}" for name in packages)
machine = f"{os.cpu_count()} cores, {platform.machine()}"
print(machine, f"Python {platform.python_version()}", *versions, sep=", ")
library_pages()
for part in arguments.parts or PARTS:
    start = time.perf_counter()
    print(f"\n<!-- {part} -->", flush=True)
    PARTS[part](arguments.only)
    log(f"\nThe part {part} took {time.perf_counter() - start:.0f} s.")
