"""scikit-learn's inputs in the form that the core takes, with no copy of the features."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.utils.validation import check_array, column_or_1d

from .._data.design import entrywise, is_sparse
from .._data.inputs import as_array, as_design, require_shape
from ._frames import check_columns, distinct, is_missing, library_of


def binarized(x: Any, threshold: float) -> Any:
    """Whether each feature is above a threshold. What is not finite stays, to be reported."""

    def above(entries: np.ndarray) -> np.ndarray:
        finite, result = np.isfinite(entries), entries > threshold
        return result if finite.all() else np.where(finite, result, entries)

    return entrywise(above, x.dense() if is_sparse(x) and threshold < 0 else x)


def read_features(estimator: Any, X: Any, *, reset: bool) -> Any:
    """Record or check the columns' number and names. The core's own pass finds bad values."""
    plain = type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind in "biuf"
    ready = (plain or (library_of(X) and not hasattr(X, "sparse"))) and 0 not in X.shape
    options: dict[str, Any] = {"accept_sparse": "csr", "ensure_all_finite": False}
    x = X if ready else check_array(X, input_name="X", **options)
    check_columns(estimator, X, reset=reset)
    return as_design(x)


def stored(x: Any) -> np.ndarray:
    """The entries that the features take room for."""
    return x.entries if is_sparse(x) else x


def needs_float64(dtype: np.dtype) -> bool:
    """Whether float32 can't hold every value of `dtype`."""
    return dtype.itemsize > (2 if dtype.kind in "iu" else 4)


def read_target(y: Any) -> np.ndarray:
    """`y` as one column."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    return y if type(y) is np.ndarray and y.ndim == 1 else column_or_1d(y, warn=True)


def read_labels(y: Any) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each row's position among them."""
    classes, codes = distinct(read_target(y))
    if classes.dtype == object:
        try:
            order = np.argsort(classes)
        except TypeError as error:
            kinds = sorted({type(label).__name__ for label in classes})
            raise ValueError(
                f"y mixes {kinds}, but labels must be of one kind, with no None."
            ) from error
        classes, codes = classes[order], np.argsort(order)[codes]
    for label in classes.tolist():
        if is_missing(label) or label in (np.inf, -np.inf):
            raise ValueError(
                "Input y contains NaN, infinity or None. Drop the rows without labels."
            )
        if isinstance(label, float) and not label.is_integer():
            raise ValueError(f"Unknown label type: continuous. y holds {label}, which is no class.")
    return classes, codes


def positions(y: Any, classes: np.ndarray) -> np.ndarray:
    """Each label's position in `classes`."""
    found, codes = read_labels(y)
    position = {label: k for k, label in enumerate(classes.tolist())}
    if unknown := [label for label in found.tolist() if label not in position]:
        raise ValueError(f"y holds {unknown}, but the classes are {list(position)}.")
    return np.array([position[label] for label in found.tolist()], np.intp)[codes]


def read_weights(sample_weight: Any, size: int) -> np.ndarray | None:
    """A weight for each of `size` rows."""
    if sample_weight is None:
        return None
    weight = np.asarray(as_array("sample_weight", sample_weight))
    weight = np.full(size, weight) if weight.ndim == 0 else weight
    require_shape("sample_weight", weight, (size,), f"({size},): one for each row")
    return weight


def row_weights(
    sample_weight: Any, class_weight: Any, classes: np.ndarray, codes: np.ndarray
) -> np.ndarray | None:
    """Each row's own weight times its class's."""
    weight = read_weights(sample_weight, len(codes))
    if class_weight is None:
        return weight
    if class_weight == "balanced":
        # A bad weight is left out of the totals, so that the error names its own row.
        valid = None if weight is None else np.where((weight > 0) & (weight < np.inf), weight, 0)
        totals = np.bincount(codes, valid, len(classes))
        present = totals > 0
        factors = np.ones(len(classes))
        factors[present] = totals.sum() / (present.sum() * totals[present])
    else:
        factors = _stated_factors(class_weight, classes.tolist())
    return factors[codes] if weight is None else factors[codes] * weight


def _stated_factors(class_weight: Any, classes: list[Any]) -> np.ndarray:
    if not isinstance(class_weight, Mapping):
        raise ValueError(f'class_weight must be a dict, "balanced" or None, not {class_weight!r}.')
    # A fold may lack a class, so an unknown label is a mistake only if a class is left without.
    unknown = [label for label in class_weight if label not in classes]
    if unknown and not all(label in class_weight for label in classes):
        raise ValueError(f"class_weight names {unknown}, but the classes are {classes}.")
    factors = np.array([class_weight.get(label, 1) for label in classes], float)
    if not ((factors >= 0) & (factors < np.inf)).all():
        raise ValueError(f"class_weight must be finite and at least 0, not {class_weight}.")
    return factors
