"""Run the benchmarks: `python -m benchmarks [suite ...] [--only text]`."""

import argparse
import importlib.metadata
import os
import platform

from . import classifiers, layers, quantification, scale, sweep
from .harness import run_jobs

SUITES = {
    "core": lambda only: run_jobs(classifiers.CORE, only),
    "others": lambda only: run_jobs(classifiers.OTHERS + quantification.JOBS, only),
    "layers": lambda only: run_jobs(layers.JOBS, only),
    "scale": scale.run,
    "sweep": sweep.run,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument(
    "suites", nargs="*", help=f"any of {', '.join(SUITES)}; all but sweep by default"
)
parser.add_argument("--only", default="", help="run only the jobs whose name holds this text")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"no suite is called {unknown.pop()}")

versions = (
    f"{name} {importlib.metadata.version(name)}" for name in ("jax", "scikit-learn", "glum")
)
machine = f"{os.cpu_count()} cores, {platform.machine()}"
print(machine, f"Python {platform.python_version()}", *versions, sep=", ")
for suite in arguments.suites or list(SUITES)[:-1]:
    SUITES[suite](arguments.only)
