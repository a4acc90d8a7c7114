"""Closed forms keep their moments, so that `partial_fit` can add rows to them."""

from typing import Any, Self

import numpy as np
from sklearn.utils.metaestimators import available_if

from .._backend import to_numpy
from .._core.running import report, run
from .._core.solution import Solution, Status, code
from .._data.rows import AbstractRows
from .._fitting.moments import Moments
from .._numerics.moments import Sums, class_sums, merge
from ._base import AbstractClassifier
from ._data import read_features, read_labels, row_weights, stored

# How many roundings the eigenvalues of a scatter may be off by.
_ROUNDINGS = 32


def _one_pass_suffices(estimator: Any) -> bool:
    if getattr(estimator, "shrinkage", None) == "auto":
        raise AttributeError('shrinkage="auto" needs all the rows at once. Give it a number.')
    return True


class AbstractClosedForm(AbstractClassifier):
    """An estimator whose model is a formula of class counts, means and scatter."""

    _moments: Moments | None = None
    _rounding: float
    """The relative error of the moments."""

    def _forget(self) -> None:
        super()._forget()
        self._moments = None

    def _solve(self, model: Any, x: Any, codes: np.ndarray, weight: Any) -> Solution:
        if model._scatter != "diagonal" and x.shape[1] ** 2 > stored(x).size:
            return super()._solve(model, x, codes, weight)  # The moments would outgrow the data.
        rows, keywords = model._read(x, codes, weight, self._keywords())
        sums, solution = run(_sums_and_solution, rows, model, keywords)
        report(solution, model._schema, rows)
        self._moments, self._rounding = Moments(sums, model._scatter), rows.epsilon
        return solution

    @available_if(_one_pass_suffices)
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add rows, and give the model that `fit` would give on all the rows so far.

        It works in float64. A batch may be of any size and lack classes; predictions start once
        two classes have rows. A batch that is refused changes nothing.

        Args:
            X: An array, a data frame or a SciPy sparse matrix.
            y: The labels.
            classes: Every label that will come. The first call needs it.
            sample_weight: How many times each row counts.
        """
        if self.class_weight == "balanced":
            raise ValueError('class_weight="balanced" needs all the rows at once. Give it a dict.')
        first = not hasattr(self, "classes_")
        x = self._prepared(read_features(self, X, reset=first))
        classes = self._all_classes(classes)
        codes = _positions(y, classes)
        weight = row_weights(sample_weight, self.class_weight, classes, codes)
        with self._core(x64=True):
            model = self._unfitted(x.shape[1], len(classes))
            rows, keywords = model._read(x, codes, weight, self._keywords())
            sums = run(class_sums, rows, len(classes), model._scatter)
            if self._moments is not None:
                sums = merge(sums, to_numpy(self._moments._sums))
            moments = Moments(sums, model._scatter)
            rounding = rows.epsilon if first else self._rounding
            solution = model._from_sums(sums, None, **model._resolve(rows, keywords))
            if code(solution.status) == code(Status.ill_conditioned):
                solution = super()._solve(model, *_equivalent_rows(moments, rounding))
            if code(solution.status) != code(Status.too_few_classes):
                self._keep(report(solution, model._schema, rows))
        self._moments, self._rounding, self._x64 = moments, rounding, True
        self.classes_ = classes
        return self

    def _all_classes(self, classes: Any) -> np.ndarray:
        if not hasattr(self, "classes_"):
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
            return read_labels(classes)[0]
        if self._moments is None:
            raise ValueError(
                "fit keeps no moments where they would outgrow the data, as with more columns than "
                "rows, so partial_fit can't add to it. Use partial_fit from the first batch on, or "
                "fit all the rows."
            )
        if classes is not None and not np.array_equal(read_labels(classes)[0], self.classes_):
            raise ValueError(f"classes is {classes}, but it was {self.classes_} before.")
        return self.classes_


def _sums_and_solution(rows: AbstractRows, model: Any, keywords: Any) -> tuple[Sums, Solution]:
    sums = class_sums(rows, model.num_classes, model._scatter)
    return sums, model._from_sums(sums, rows, **model._resolve(rows, keywords))


def _positions(y: Any, classes: np.ndarray) -> np.ndarray:
    """Each label's position in `classes`."""
    found, codes = read_labels(y)
    position = {label: k for k, label in enumerate(classes.tolist())}
    if unknown := [label for label in found.tolist() if label not in position]:
        raise ValueError(f"y holds {unknown}, but the classes are {list(position)}.")
    return np.array([position[label] for label in found.tolist()], np.intp)[codes]


def _equivalent_rows(moments: Moments, rounding: float) -> tuple[np.ndarray, ...]:
    """A few weighted rows that have these moments: features, labels and weights.

    Collinear columns need a second pass, and the real rows are gone. These stand in for them,
    with no spread at all in the directions where the moments show only their own rounding.
    """
    counts, means, within, total = (
        np.asarray(part) for part in (moments.counts, moments.means, moments.within, moments.total)
    )
    center, scale = counts @ means / counts.sum(), np.sqrt(np.diag(total))
    inverse = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0)
    basis = _principal(total * inverse * inverse[:, None], rounding)[1]
    to_basis, back = inverse[:, None] * basis, basis.T * scale
    # A pooled scatter may as well all lie in one class.
    scatters = dict(enumerate(within)) if within.ndim == 3 else {int(counts.argmax()): within}
    parts = []
    for k in np.flatnonzero(counts).tolist():
        steps = np.zeros((1, len(back)))
        if k in scatters:
            values, vectors = _principal(to_basis.T @ scatters[k] @ to_basis, rounding)
            axes = (vectors * np.sqrt(values * (2 * len(values) + 1) / (2 * counts[k]))).T
            steps = np.concatenate([steps, axes, -axes])
        x = center + ((means[k] - center) @ to_basis + steps) @ back
        parts.append((x, np.full(len(x), k), np.full(len(x), counts[k] / len(x))))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _principal(products: np.ndarray, rounding: float) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues that stand clear of relative `rounding`, and their vectors as columns."""
    values, vectors = np.linalg.eigh(products)
    clear = values > _ROUNDINGS * rounding * values.max(initial=0)
    return values[clear], vectors[:, clear]
