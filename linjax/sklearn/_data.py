"""scikit-learn's inputs in the form that the core takes, with no copy of the features."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.preprocessing import LabelEncoder
from sklearn.utils.validation import column_or_1d, validate_data

from .._data.inputs import as_array, require_shape
from .._numerics.unported import LazyArray
from ._sparse import SparseRows


class Binarized(LazyArray):
    """Whether each feature is above a threshold. What is not finite stays, to be reported."""

    def __init__(self, features: np.ndarray | LazyArray, threshold: float) -> None:
        self.features, self.threshold = features, threshold
        self.shape, self.dtype = features.shape, np.result_type(features.dtype, np.float32)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        block = self.features[rows]
        return np.where(np.isfinite(block), block > self.threshold, block)


def read_features(estimator: Any, X: Any, *, reset: bool) -> np.ndarray | LazyArray:
    """Record or check the columns' number and names. The core's own pass finds bad values."""
    ready = type(X) is np.ndarray and X.ndim == 2 and X.size > 0 and X.dtype.kind in "biuf"
    x: Any = validate_data(
        estimator,
        X,  # pyright: ignore[reportArgumentType]
        reset=reset,
        skip_check_array=ready,
        accept_sparse="csr",
        ensure_all_finite=False,
    )
    return SparseRows(x) if sparse.issparse(x) else as_array("X", x)


def needs_float64(dtype: np.dtype) -> bool:
    """Whether float32 can't hold every value of `dtype`."""
    return dtype.itemsize > (2 if dtype.kind in "iu" else 4)


def read_labels(y: Any) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each row's position among them."""
    if y is None:
        raise ValueError("A classifier requires y to be passed, but the target y is None.")
    labels = y if type(y) is np.ndarray and y.ndim == 1 else column_or_1d(y, warn=True)
    if (counted := _by_counting(labels)) is not None:
        return counted
    encoder = LabelEncoder()
    try:
        codes = np.asarray(encoder.fit_transform(labels))
    except TypeError as error:
        kinds = sorted({type(label).__name__ for label in labels})
        raise ValueError(
            f"y mixes {kinds}, but labels must be of one kind, with no None."
        ) from error
    classes = np.asarray(encoder.classes_)
    for label in classes.tolist():
        if label is None or label != label or label in (np.inf, -np.inf):
            raise ValueError(
                "Input y contains NaN, infinity or None. Drop the rows without labels."
            )
        if isinstance(label, float) and not label.is_integer():
            raise ValueError(f"Unknown label type: continuous. y holds {label}, which is no class.")
    return classes, codes


def _by_counting(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Encode small whole numbers without a sort, which would take as long as a closed form."""
    if labels.dtype.kind not in "biuf" or not len(labels):
        return None
    low, high = labels.min().item(), labels.max().item()
    if not -(2**16) < low <= high < 2**16:
        return None
    whole = labels.astype(np.intp, copy=False)
    if labels.dtype.kind == "f" and (whole != labels).any():
        return None
    shifted = whole - int(low) if low else whole
    present = np.bincount(shifted) > 0
    classes = (np.flatnonzero(present) + int(low)).astype(labels.dtype)
    return classes, shifted if present.all() else (present.cumsum() - 1)[shifted]


def read_weights(
    sample_weight: Any, class_weight: Any, classes: np.ndarray, codes: np.ndarray
) -> np.ndarray | None:
    """Each row's own weight times its class's."""
    weight = None
    if sample_weight is not None:
        weight = np.asarray(as_array("sample_weight", sample_weight))
        weight = np.full(len(codes), weight) if weight.ndim == 0 else weight
        require_shape("sample_weight", weight, codes.shape, f"{codes.shape}: one for each row")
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
