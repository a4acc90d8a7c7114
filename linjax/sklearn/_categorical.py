"""Estimators of categories: they take frames of answers as they are, and label their results."""

from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.utils import Tags

import linjax as lj

from .._core.model import replace
from .._data.faults import refuse_bad_values
from .._data.inputs import as_array
from .._data.rows import Block
from .._data.schema import Schema
from ._base import AbstractClassifier, AbstractEstimator, AxesMixin, ClassWeight
from ._data import read_features, read_weights
from ._frames import category_name, encode, find_categories, labelled, library_of, read_columns

# As many axes as a map shows.
_DEFAULT_COMPONENTS = 2


def _labelled(name: str, kind: str, meaning: str) -> Any:
    """A property that gives the model's array `name`, with the labels of its `kind` of rows."""

    def get(self: Any) -> Any:
        values = self._parameter(name)
        return labelled(self._library, values, self._labels(kind))

    return property(get, doc=meaning)


def _column_names(estimator: Any) -> list[str]:
    numbered = [f"x{j}" for j in range(estimator.n_features_in_)]
    return list(getattr(estimator, "feature_names_in_", numbered))


class AbstractQuantification(AxesMixin, AbstractEstimator):
    """Each column of `X` is an item, and each of its distinct values a category.

    A missing answer is a category too. One that the fit didn't see scores 0, its item's mean.

    Attributes:
        categories_: Each item's categories, with None last if answers were missing.
        item_names_: The names of the items.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        tags.input_tags.categorical = tags.input_tags.string = tags.input_tags.allow_nan = True
        return tags

    def _features(self, X: Any, *, reset: bool) -> np.ndarray:
        columns = read_columns(self, X, reset=reset)
        if not reset:
            return np.column_stack(list(map(encode, columns, self.categories_)))
        self._library, self.item_names_ = library_of(X), _column_names(self)
        categories, codes = zip(*map(find_categories, columns, self.item_names_), strict=True)
        self.categories_ = list(categories)
        return np.column_stack(codes)

    @property
    def _levels(self) -> tuple[int, ...]:
        return tuple(map(len, self.categories_))

    def _labels(self, kind: str) -> dict[str, Any]:
        if kind == "item":
            return {"item": self.item_names_}
        names = [category_name(category) for item in self.categories_ for category in item]
        return {"item": np.repeat(self.item_names_, self._levels).tolist(), "category": names}

    def _summed_scores(self, codes: np.ndarray) -> np.ndarray:
        """The sum of the scores of each row's categories. A code of -1 adds nothing."""
        items = np.split(self._parameter("category_scores"), np.cumsum(self._levels)[:-1])
        padded = (np.pad(scores, ((0, 1), (0, 0))) for scores in items)
        return np.asarray(sum(map(np.ndarray.__getitem__, padded, codes.T)))

    @property
    def column_names_(self) -> list[str]:
        """Each category's name on a map."""
        return list(map("{}: {}".format, *self._labels("category").values()))

    category_scores_ = _labelled("category_scores", "category", "Each category's score.")
    item_ranges_ = _labelled("item_ranges", "item", "How far each item alone can move a row.")


class QuantificationII(AbstractQuantification, AbstractClassifier):
    """`linjax.QuantificationII` as a classifier and a transformer of categorical columns.

    With `interactions`, `category_scores_` has a row for each response pattern.

    Example:
        ```python
        import pandas as pd

        from linjax.sklearn import QuantificationII

        answers = pd.DataFrame(np.where(X > X.mean(0), "large", "small"), columns=list("abcd"))
        importance = QuantificationII().fit(answers, y).item_ranges_
        ```
    """

    _model, _options = lj.QuantificationII, ("interactions",)

    def __init__(self, *, interactions: bool = False, class_weight: ClassWeight = None) -> None:
        self.interactions, self.class_weight = interactions, class_weight

    def _unfitted(self, in_features: int, num_classes: int) -> Any:
        return super()._unfitted(self._levels, num_classes)

    def _labels(self, kind: str) -> dict[str, Any]:
        if kind == "item" or not self._fitted().interactions:
            return super()._labels(kind)
        patterns = np.indices(self._levels).reshape(len(self._levels), -1)
        names = ([category_name(category) for category in item] for item in self.categories_)
        return dict(zip(self.item_names_, map(np.take, names, patterns), strict=True))

    def _apply(self, method: str, x: np.ndarray) -> np.ndarray:
        """The model classifies its coordinates as Fisher's discriminant does."""
        model = self._fitted()
        if model.interactions:
            pattern = np.ravel_multi_index(tuple(x.T), self._levels, mode="clip")
            coordinates = model.category_scores[pattern] * (x >= 0).all(1, keepdims=True)
        else:
            coordinates = self._summed_scores(x)
        count = coordinates.shape[1]
        with self._core():
            fisher = replace(
                lj.FisherDiscriminant(count, model.num_classes),
                components=np.eye(count),
                centroids=model.centroids,
                log_priors=model.log_priors,
            )
            return np.asarray(getattr(fisher, method)(coordinates))


class QuantificationIII(AbstractQuantification):
    """`linjax.QuantificationIII`, or multiple correspondence analysis, as a transformer.

    Args:
        num_components: How many axes to keep. By default two, if there are that many.

    Example:
        ```python
        import pandas as pd

        from linjax.sklearn import QuantificationIII

        answers = pd.DataFrame(np.where(X > X.mean(0), "large", "small"), columns=list("abcd"))
        coordinates = QuantificationIII().fit(answers).category_coordinates_
        ```
    """

    _model = lj.QuantificationIII

    def __init__(self, *, num_components: int | None = None) -> None:
        self.num_components = num_components

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the axes. `y` is ignored, and `sample_weight` is how many times each row counts."""
        self._forget()
        codes = self._features(X, reset=True)
        most = sum(self._levels) - len(self._levels)
        if not most:
            raise ValueError(f"The {len(codes)} sample(s) all give the same answers.")
        return self._fit((self._levels, most), codes, None, read_weights(sample_weight, len(codes)))

    def _unfitted(self, levels: tuple[int, ...], most: int) -> Any:
        return self._model(levels, num_components=_components(self.num_components, most))

    def _apply(self, method: str, x: np.ndarray) -> np.ndarray:
        return self._summed_scores(x) / x.shape[1]

    @property
    def total_inertia_(self) -> float:
        """The sum of all the eigenvalues, kept or not."""
        return float(self._parameter("total_inertia"))

    category_coordinates_ = _labelled("category_coordinates", "category", "Principal coordinates.")
    category_contributions_ = _labelled("categories.contributions", "category", "Shares of axes.")
    correlation_ratios_ = _labelled("correlation_ratios", "item", "Each item's tie to each axis.")


def _components(given: int | None, most: int) -> int:
    return min(_DEFAULT_COMPONENTS, most) if given is None else given


class CorrespondenceAnalysis(AxesMixin, AbstractEstimator):
    """`linjax.CorrespondenceAnalysis` as a transformer.

    `X` is a table of counts, whose rows are named by a pandas index or by its one text column.
    Or it is two columns of categories, at least one of them not numeric, with a row for each case.
    `transform` places each row of a table by its profile, and each case at its row of the table.

    Args:
        num_components: How many axes to keep. By default two, if there are that many.

    Attributes:
        row_names_: The names of the table's rows.
        column_names_: The names of its columns.

    Example:
        ```python
        import pandas as pd

        from linjax.sklearn import CorrespondenceAnalysis

        cases = pd.DataFrame({"species": y.astype(str), "length": pd.qcut(X[:, 0], 4)})
        coordinates = CorrespondenceAnalysis().fit(cases).row_coordinates_
        ```
    """

    _model = lj.CorrespondenceAnalysis

    def __init__(self, *, num_components: int | None = None) -> None:
        self.num_components = num_components

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the axes. `y` is ignored, and `sample_weight` is how many times each row counts."""
        self._forget()
        self._library, self._text = library_of(X), _text_columns(X)
        self._row_categories = None
        # One text column names the rows of a table, if there are two more to hold its counts.
        if not self._text or (len(self._text) == 1 and np.shape(X)[1] > 2):
            table = self._features(X, reset=True)
            self.row_names_, self.column_names_ = self._table_names(X, table.shape)
            weight = read_weights(sample_weight, table.shape[0])
        else:
            table, weight = self._tabulated(X, sample_weight), None
        if min(table.shape) < 2:
            raise ValueError(
                f"The table has {table.shape[0]} sample(s) and {table.shape[1]} feature(s), but "
                "needs at least two rows and two columns."
            )
        return self._fit(table.shape, table, None, weight)

    def _unfitted(self, rows: int, columns: int) -> Any:
        count = _components(self.num_components, min(rows, columns) - 1)
        return self._model(rows, columns, num_components=count)

    def _names(self) -> Any:
        return self.column_names_ if self._text else super()._names()

    def _features(self, X: Any, *, reset: bool) -> Any:
        if not self._text:
            return read_features(self, X, reset=reset)
        columns = read_columns(self, X, reset=reset)
        if self._row_categories is not None:
            return encode(columns[0], self._row_categories)
        del columns[self._text[0]]
        return np.column_stack([as_array("X", column) for column in columns])

    def _table_names(self, X: Any, shape: tuple[int, int]) -> tuple[list[str], list[str]]:
        rows = X.index if self._library == "pandas" else [f"row {i}" for i in range(shape[0])]
        columns = list(X.columns) if self._library else _column_names(self)
        if self._text:
            rows = read_columns(self, X, reset=False)[self._text[0]]
            del columns[self._text[0]]
        return list(map(category_name, rows)), list(map(str, columns))

    def _tabulated(self, X: Any, sample_weight: Any) -> Any:
        """The weight of the cases in each pair of categories."""
        columns, names = read_columns(self, X, reset=True), _column_names(self)
        if len(columns) > 2:
            raise ValueError(
                f"X has {len(columns)} columns, of which {[names[j] for j in self._text]} hold "
                "text or categories, but cases need exactly two columns. Pass counts as "
                "sample_weight, and for more items use QuantificationIII."
            )
        (rows, i), (columns, j) = map(find_categories, columns, names)
        weight = read_weights(sample_weight, len(i))
        refuse_bad_values(Schema(1, None), Block(i[:, None], None, weight))
        self._row_categories = rows
        self.row_names_, self.column_names_ = ([*map(category_name, c)] for c in (rows, columns))
        return sparse.csr_array((np.ones(len(i)) if weight is None else 1.0 * weight, (i, j)))

    def _apply(self, method: str, x: Any) -> np.ndarray:
        if self._row_categories is None:
            return super()._apply("row_coordinates", x)
        return np.pad(self._parameter("rows.coordinates"), ((0, 1), (0, 0)))[x]

    def _labels(self, kind: str) -> dict[str, Any]:
        return {kind: self.row_names_ if kind == "row" else self.column_names_}

    @property
    def total_inertia_(self) -> float:
        """Chi-square over the table's total: the sum of all the eigenvalues, kept or not."""
        return float(self._parameter("total_inertia"))

    row_coordinates_ = _labelled("rows.coordinates", "row", "Principal coordinates.")
    row_contributions_ = _labelled("rows.contributions", "row", "Shares of each axis.")
    column_coordinates_ = _labelled("columns.coordinates", "column", "Principal coordinates.")
    column_contributions_ = _labelled("columns.contributions", "column", "Shares of each axis.")


def _text_columns(X: Any) -> list[int]:
    """The positions of the columns that hold text or categories."""
    if library_of(X) == "polars":
        return [j for j, dtype in enumerate(X.dtypes) if not dtype.is_numeric()]
    if library_of(X) == "pandas":
        return [j for j, dtype in enumerate(X.dtypes) if dtype.kind not in "biuf"]
    array = np.asarray(X, object if isinstance(X, list | tuple) else None)
    if array.ndim != 2 or array.dtype.kind not in "OU":
        return []
    return [j for j, column in enumerate(array.T) if any(isinstance(v, str) for v in column)]
