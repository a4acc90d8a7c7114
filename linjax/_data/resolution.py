"""Refuse a column that varies, but by so little for its size that a fit would see a constant."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._backend import float_dtype
from .rows import Block
from .schema import Classes, Schema

_SAMPLE_ROWS = 64
_PIECE_ENTRIES = 1 << 22
# In machine epsilons of a column's size: the least standard deviation that a fit can use, and the
# least range of values that must first be rounded to `float_dtype`.
_LEAST_DEVIATION, _LEAST_RANGE = 5, 64


class Resolution:
    """Watches the features, and a real response, of the host blocks of one data set."""

    def __init__(self, schema: Schema) -> None:
        self.features = _Columns("X's column {}")
        self.response = None if isinstance(schema.labels, Classes) else _Columns("y")

    def add(self, block: Block) -> None:
        """Take in more rows."""
        weight = block.weight if isinstance(block.weight, np.ndarray) else None
        self.features.add(block.x, weight)
        if self.response is not None and isinstance(block.y, np.ndarray):
            self.response.add(block.y[:, None], weight)

    def require(self) -> None:
        """Raise `ValueError` for the first column that is not resolved."""
        self.features.require()
        if self.response is not None:
            self.response.require()


class _Columns:
    """The spread of each column. Only `candidates`, which a sample finds narrow, are read whole."""

    def __init__(self, name: str) -> None:
        self.name, self.narrows = name, False
        self.candidates: Any = True
        self.anchor: Any = None
        self.sums: Any = 0
        self.extremes: Any = 0
        """Of the rows less `anchor`: their count, sum and sum of squares; and `-min` and `max`."""

    def add(self, x: Any, weight: np.ndarray | None) -> None:
        if (
            not isinstance(x, np.ndarray)
            or x.ndim != 2
            or x.itemsize < 4
            or self.candidates is False
        ):
            return
        limits = np.finfo(float_dtype())
        self.narrows |= x.itemsize >= limits.dtype.itemsize * (1 if x.dtype.kind in "iu" else 2)
        with np.errstate(all="ignore"):  # The fit reports values that are not finite.
            for sample in _live(x, weight, [slice(None, None, len(x) // _SAMPLE_ROWS + 1)]):
                low, high = sample.min(0).astype(float), sample.max(0).astype(float)
                size = np.maximum(-low, high)
                # Two rows this far apart give spread enough, whatever the other rows are.
                least = max(_LEAST_RANGE, 8 * len(x) ** 0.5) * limits.eps * size
                least = least + limits.tiny / limits.eps
                self.candidates &= (size != 0) & (high - low < least)
            if np.any(self.candidates):
                self._read(x, weight)
            else:
                self.candidates = False

    def _read(self, x: np.ndarray, weight: np.ndarray | None) -> None:
        columns = np.flatnonzero(np.broadcast_to(self.candidates, x.shape[1]))
        step = max(_PIECE_ENTRIES // x.shape[1], 1)
        for piece in _live(x, weight, [slice(i, i + step) for i in range(0, len(x), step)]):
            self.anchor = piece[0].copy() if self.anchor is None else self.anchor
            anchor, values = self.anchor[columns, None], piece.T[columns]
            part = np.zeros((5, x.shape[1]))
            part[0] = len(piece)
            if (values != anchor).any():
                d = _difference(values, anchor)
                part[1:, columns] = d.sum(1), (d * d).sum(1), -d.min(1), d.max(1)
            self.sums, self.extremes = self.sums + part[:3], np.maximum(self.extremes, part[3:])

    def require(self) -> None:
        if self.anchor is None:
            return
        limits = np.finfo(float_dtype())
        with np.errstate(all="ignore"):
            count, total, squares = self.sums
            span, size = self.extremes.sum(0), np.abs(self.anchor.astype(float))
            lost = (
                np.sqrt(squares / count - (total / count) ** 2)
                < _LEAST_DEVIATION * limits.eps * size
            )
            lost |= (
                span < self.narrows * (_LEAST_RANGE * limits.eps * size) + limits.tiny / limits.eps
            )
        # Less than this is the input's own rounding, in a column that is meant to be constant.
        own = np.minimum(4 * np.finfo(float).eps * size, 0.5)
        varies = span > (own if self.narrows else 8 * limits.eps * size)
        for column in np.flatnonzero(self.candidates & varies & lost):
            wider = ", or turn on float64 with jax.config.update('jax_enable_x64', True)"
            raise ValueError(
                f"{self.name.format(column)} varies by {span[column]:.3g} around "
                f"{size[column]:.3g}, which {limits.dtype} can't resolve. Subtract its mean and "
                f"rescale it{wider if limits.dtype == np.float32 else ''}."
            )


def _difference(values: np.ndarray, anchor: np.ndarray) -> np.ndarray:
    """`values - anchor` as floats. Integers are split at bit 16, so that none is rounded first."""
    if values.dtype.kind == "f" or anchor.dtype.kind == "f":
        return values.astype(float) - anchor
    (high, low), (anchor_high, anchor_low) = (
        np.array(np.divmod(a, 2**16), float) for a in (values, anchor)
    )
    return (high - anchor_high) * 2**16 + (low - anchor_low)


def _live(x: np.ndarray, weight: np.ndarray | None, slices: list[slice]) -> Iterator[np.ndarray]:
    """The rows that count in each slice that has any."""
    for rows in slices:
        if len(piece := x[rows] if weight is None else x[rows][weight[rows] != 0]):
            yield piece
