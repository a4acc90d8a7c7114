"""TEMPORARY: names that only unported modules import. Whoever removes the last use deletes it."""

from typing import Any

from .._backend.linalg import _singly
from .._data.host import Picked
from .cholesky import inverse as _inverse
from .cholesky import inverse_lower

COARSE_ROWS = 4096
chunks = Chunk = Tiles = jitted = bucket = tile_rows = None
LazyArray = Picked


def singly(function: Any, **options: Any) -> Any:
    return lambda *matrices: _singly(lambda *a: function(*a, **options), *matrices)


def inverse(matrix: Any, lower: bool = False) -> Any:
    return inverse_lower(matrix) if lower else _inverse(matrix)


Loan = RecallingRows = AbstractFamily = Linear = Frame = Plan = curvature = scores_of = Any
