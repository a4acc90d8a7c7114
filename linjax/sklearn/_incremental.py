"""Closed forms keep their moments, so that `partial_fit` can add rows to them."""

import abc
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
from ._data import positions, read_labels, row_weights, stored

# How many roundings the eigenvalues of a scatter may be off by.
_ROUNDINGS = 32


def _one_pass_suffices(estimator: Any) -> bool:
    if getattr(estimator, "shrinkage", None) == "auto":
        raise AttributeError('shrinkage="auto" needs all the rows at once. Give it a number.')
    if np.any(getattr(estimator, "l1", 0)) or not getattr(estimator, "use_bias", True):
        raise AttributeError("With l1, or with no bias, the fit needs all the rows at once.")
    return True


class AbstractIncremental(AbstractClassifier):
    """An estimator whose model is a formula of sums over the rows, to which more can be added."""

    _moments: Any = None

    @abc.abstractmethod
    def _added(self, model: Any, rows: AbstractRows, keywords: Any) -> tuple[Any, Solution]:
        """The moments of the rows so far and of `rows`, and the fit to them."""

    def _forget(self) -> None:
        super()._forget()
        self._moments = None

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
        x = self._features(X, reset=not hasattr(self, "classes_"))
        classes = self._all_classes(classes)
        codes = positions(y, classes)
        weight = row_weights(sample_weight, self.class_weight, classes, codes)
        with self._core(x64=True):
            model = self._unfitted(x.shape[1], len(classes))
            rows, keywords = model._read(x, codes, weight, self._keywords())
            moments, solution = self._added(model, rows, keywords)
            if code(solution.status) != code(Status.too_few_classes):
                self._keep(report(solution, model._schema, rows))
        self._moments, self._x64, self.classes_ = moments, True, classes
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


class AbstractCounting(AbstractIncremental):
    """An estimator whose model is a formula of each class's totals of the features."""

    @abc.abstractmethod
    def _tallies(self, rows: AbstractRows, model: Any) -> tuple[np.ndarray, ...]:
        """The totals of `rows` and of the rows so far, as the model's `_estimate` takes them."""

    def _added(self, model: Any, rows: AbstractRows, keywords: Any) -> tuple[Any, Solution]:
        tallies = run(self._tallies, rows, model)
        return tuple(tallies), model._estimate(tallies, keywords["smoothing"])

    def _solve(self, model: Any, x: Any, codes: np.ndarray, weight: Any) -> Solution:
        rows, keywords = model._read(x, codes, weight, self._keywords())
        self._moments, solution = self._added(model, rows, keywords)
        return report(solution, model._schema, rows)


class AbstractClosedForm(AbstractIncremental):
    """An estimator whose model is a formula of class counts, means and scatter."""

    _rounding: float
    """The relative error of the moments."""

    def _solve(self, model: Any, x: Any, codes: np.ndarray, weight: Any) -> Solution:
        rows, keywords = model._read(x, codes, weight, self._keywords())
        outgrown = model._scatter != "diagonal" and x.shape[1] ** 2 > stored(x).size
        if outgrown or not model._uses_sums(rows, keywords):
            return super()._solve(model, x, codes, weight)
        sums, solution = run(_sums_and_solution, rows, model, keywords)
        self._moments, self._rounding = Moments(sums, model._scatter), rows.epsilon
        return report(solution, model._schema, rows)

    def _added(self, model: Any, rows: AbstractRows, keywords: Any) -> tuple[Any, Solution]:
        sums = run(class_sums, rows, model.num_classes, model._scatter)
        if self._moments is None:
            self._rounding = rows.epsilon
        else:
            sums = merge(sums, to_numpy(self._moments._sums))
        moments = Moments(sums, model._scatter)
        solution = model._from_sums(sums, None, **model._resolve(rows, keywords))
        if code(solution.status) == code(Status.ill_conditioned):
            solution = super()._solve(model, *_equivalent_rows(moments, self._rounding))
        return moments, solution


def _sums_and_solution(rows: AbstractRows, model: Any, keywords: Any) -> tuple[Sums, Solution]:
    sums = class_sums(rows, model.num_classes, model._scatter)
    return sums, model._from_sums(sums, rows, **model._resolve(rows, keywords))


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
