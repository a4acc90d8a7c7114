"""The ways in which rows reach a fit. Each is called as `solve` is, and raises as it does."""

import equinox as eqx
import numpy as np
import pytest

import linjax as lj

eager = lj.solve
_jitted = eqx.filter_jit(lj.solve)


def jit(model, X, y, **keywords):
    """Numbers are passed as arrays, so that fits of one shape share a program."""
    traced = {k: np.asarray(v) if isinstance(v, float) else v for k, v in keywords.items()}
    return _jitted(model, X, y, **traced).check()


def batches(model, X, y, sample_weight=None, **keywords):
    arrays = (X, y) if sample_weight is None else (X, y, sample_weight)
    return lj.solve(
        model, list(zip(*(np.array_split(a, 3) for a in arrays), strict=True)), **keywords
    )


both_back_ends = pytest.mark.parametrize("solve", [eager, jit], ids=["host", "jit"])
every_route = pytest.mark.parametrize(
    "solve", [eager, jit, batches], ids=["host", "jit", "batches"]
)
