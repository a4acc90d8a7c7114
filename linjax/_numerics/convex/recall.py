"""Host rows that spare a run of similar fits their two dearest passes."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import numpy as np

from ..._data.host import HostRows
from ..._data.rows import as_pytree
from .. import moments
from . import curvature
from .curvature import Hessian
from .problem import Frame

T = TypeVar("T")

_MAX_KEPT = 2**19


@dataclasses.dataclass
class Loan:
    """A sampled Hessian that one fit leaves for another of nearly the same rows and optimum."""

    hessian: Any = None
    """For a total weight of 1."""
    frame: Any = None


@dataclasses.dataclass(frozen=True)
class RecallingRows(HostRows):
    """Rows that measure their moments once, and may borrow a fit's first Hessian.

    Such a Hessian only preconditions the steps, and is as near the truth as another sample would
    be. A fit that then moves far measures its own, as it would have anyway.
    """

    origin: Any = None
    """The batches and stages for which the memory holds."""
    sums: dict[Any, moments.Sums] = dataclasses.field(default_factory=dict)
    loan: Loan = dataclasses.field(default_factory=Loan)
    unspent: list[Loan] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, rows: HostRows) -> Self:
        """The same rows, with nothing remembered."""
        fields = {field.name: getattr(rows, field.name) for field in dataclasses.fields(HostRows)}
        return cls(**fields, origin=(rows.batches, rows.stages))

    def sharing(self, loan: Loan) -> Self:
        """These rows for one fit, which takes its first Hessian from `loan` and leaves its last."""
        return dataclasses.replace(self, loan=loan, unspent=[loan] * (loan.hessian is not None))

    def reduce(
        self,
        function: Callable[..., T],
        merge: Callable[[T, T], T],
        *args: Any,
        least: int = 0,
    ) -> T:
        def measured() -> Any:
            return HostRows.reduce(self, function, merge, *args, least=least)

        if self.batches is not self.origin[0] or self.stages is not self.origin[1]:
            return measured()
        if function is curvature.measure and self.sums:
            return self._hessian(measured, next(a for a in args if isinstance(a, Frame)))
        arrays, key = jax.tree.flatten((as_pytree(function), args))
        if merge is not moments.merge or arrays:
            return measured()
        if key not in self.sums:
            self.sums[key] = measured()
        return self.sums[key]  # pyright: ignore[reportReturnType]

    def _hessian(self, measured: Callable[[], Hessian], frame: Frame) -> Any:
        total, loan = np.asarray(next(iter(self.sums.values())).counts).sum(), self.loan
        frame = jax.device_get(frame)
        if self.unspent and (change := _change(self.unspent.pop().frame, frame)) is not None:
            blocks, size, _ = loan.hessian.shape
            change = change.astype(loan.hessian.dtype)
            right = (loan.hessian.reshape(-1, len(change)) @ change.T).reshape(
                -1, len(change), size
            )
            return total * (change @ right).reshape(blocks, size, size)
        hessian = measured()
        if hessian.size <= _MAX_KEPT and np.isfinite(hessian).all():
            loan.hessian, loan.frame = np.asarray(hessian) / total, frame
        return hessian


def _change(old: Frame, new: Frame) -> np.ndarray | None:
    """The map from one frame's coordinates to another's, if they measure the data much alike."""
    if old.matrix is None or new.matrix is None:
        return None
    source, target = (np.asarray(f.matrix, float) * (old.scale / f.scale) for f in (old, new))
    change = np.eye(len(source) + 1)
    change[:-1, :-1] = target @ np.linalg.pinv(source)
    change[:-1, -1] = target @ ((old.center - new.center) / old.scale)
    stretches = np.linalg.svd(change, compute_uv=False)
    return change if stretches[0] < 1.25 and stretches[-1] > 0.8 else None
