"""Columns of text or categories as codes, and results as labelled frames, in pandas or polars."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.utils.validation import check_array, validate_data

from .._data.inputs import is_missing
from .._data.names import column_names, listed

# Whole numbers below this size are counted and not sorted: a sort takes as long as a closed form.
_COUNTABLE = 2**16
# A few fractions may be doses or grades. More are a column of measurements, given by mistake.
_MOST_FRACTIONS = 100


def library_of(X: Any) -> str | None:
    """`"pandas"` or `"polars"`, if `X` is a frame of theirs."""
    if not hasattr(X, "columns"):
        return None
    return "pandas" if hasattr(X, "iloc") else "polars" if hasattr(X, "get_columns") else None


def read_columns(estimator: Any, X: Any, *, reset: bool) -> list[Any]:
    """The columns of `X` as they are. Their number and names are recorded, or checked."""
    library = library_of(X)
    if library is None:
        dtype: Any = object if isinstance(X, list | tuple) else None  # Or NaN would become text.
        columns = list(check_array(X, dtype=dtype, ensure_all_finite=False).T)
    elif 0 in X.shape:
        raise ValueError(f"X has shape {X.shape}, but needs at least one row and one column.")
    else:
        columns = [column for _, column in X.items()] if library == "pandas" else X.get_columns()
    check_columns(estimator, X, reset=reset)
    return columns


def check_columns(estimator: Any, X: Any, *, reset: bool) -> None:
    """Record or check the columns' number and names, as scikit-learn does, but naming them."""
    unnamed = type(X) is np.ndarray and "feature_names_in_" not in vars(estimator)
    if unnamed and (reset or X.shape[1] == estimator.n_features_in_):
        # scikit-learn's first search for a frame's names takes longer than a small fit.
        estimator.n_features_in_ = X.shape[1]
        return
    try:
        validate_data(estimator, X, reset=reset, skip_check_array=True)  # pyright: ignore[reportArgumentType]
    except ValueError as error:
        if "same order" not in str(error):
            raise
        found, expected = listed(column_names(X)), listed(estimator.feature_names_in_)
        raise ValueError(f"{error}X has {found}, and the fit had {expected}.") from None


def distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, and each one's position among them. All but objects come sorted."""
    if values.dtype == object:
        objects = values.tolist()
        position = {value: k for k, value in enumerate(dict.fromkeys(objects))}
        codes = np.fromiter(map(position.__getitem__, objects), np.intp, len(objects))
        return np.fromiter(position, object, len(position)), codes
    if values.dtype.kind in "biuf" and len(values):
        low, high = values.min().item(), values.max().item()
        if -_COUNTABLE < low <= high < _COUNTABLE:
            whole = values.astype(np.intp, copy=False)
            if values.dtype.kind != "f" or (whole == values).all():
                shifted = whole - int(low) if low else whole
                present = np.bincount(shifted) > 0
                found = (np.flatnonzero(present) + int(low)).astype(values.dtype)
                return found, shifted if present.all() else (present.cumsum() - 1)[shifted]
    return np.unique(values, return_inverse=True)


def _answers(column: Any) -> tuple[list[Any], np.ndarray]:
    """A column's distinct values, with None for each missing one, and each row's among them."""
    if hasattr(column, "factorize"):  # pandas
        codes, found = column.factorize(use_na_sentinel=False)
        values = found.tolist()
    elif hasattr(column, "replace_strict"):  # polars
        found = column.unique()
        values, codes = found.to_list(), column.replace_strict(found, range(len(found))).to_numpy()
    else:
        found, codes = distinct(column)
        values = found.tolist()
    return [None if is_missing(value) else value for value in values], codes


def find_categories(column: Any, name: str) -> tuple[list[Any], np.ndarray]:
    """A column's categories, and its codes.

    They keep the order that the column declares, or else are sorted. Missing answers come last,
    as None.
    """
    values, codes = _answers(column)
    given = set(values) - {None}
    declared: Any = getattr(column.dtype, "categories", None)
    if hasattr(declared, "to_list"):
        categories = [value for value in declared.to_list() if value in given]
    elif len(given) > _MOST_FRACTIONS and any(isinstance(v, float) and v % 1 for v in given):
        raise ValueError(
            f"X's column {name!r} has {len(given):,} values, with fractions, so it is a "
            "measurement. Cut it into bins, or give it a text or categorical dtype."
        )
    else:
        categories = sorted(given, key=lambda value: (_kind(value), value))
    categories += [None] * (None in values)
    return categories, _positions(values, categories)[codes]


def declared_order(column: Any) -> list[Any] | None:
    """The categories of an ordered pandas categorical, or of a polars `Enum`."""
    dtype = getattr(column, "dtype", None)
    ordered = getattr(dtype, "ordered", type(dtype).__name__ == "Enum")
    return column.dtype.categories.to_list() if ordered else None


def _kind(value: Any) -> str:
    """Values of one kind can be compared."""
    return "" if isinstance(value, int | float | np.number) else type(value).__name__


def encode(column: Any, categories: Sequence[Any]) -> np.ndarray:
    """Each row's position in `categories`, or -1 if it is not among them."""
    values, codes = _answers(column)
    return _positions(values, categories)[codes]


def _positions(values: list[Any], categories: Sequence[Any]) -> np.ndarray:
    position = {category: k for k, category in enumerate(categories)}
    return np.array([position.get(value, -1) for value in values], np.int32)


def category_name(category: Any) -> str:
    """A category as text. A column of whole numbers with gaps holds them as floats."""
    whole = isinstance(category, float) and category.is_integer()
    return "missing" if category is None else str(int(category) if whole else category)


def labelled(library: str | None, values: Any, labels: Mapping[str, Sequence[Any]]) -> Any:
    """A row for each label and a column for each axis: a frame, or with no library an array.

    The labels are the index in pandas, and the first columns in polars.
    """
    values = np.asarray(values)
    if library is None:
        return values
    axes = {f"axis {s + 1}": column for s, column in enumerate(values.T)}
    make = importlib.import_module(library).DataFrame
    if library == "polars":
        return make({**labels, **axes}, strict=False)
    return make({**labels, **axes}).set_index(list(labels))
