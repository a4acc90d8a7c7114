"""The names of a data frame's columns, which a model keeps so that it never misreads a frame."""

import dataclasses
from typing import Any

Names = tuple[str, ...]

_SHOWN = 8


@dataclasses.dataclass(frozen=True, eq=False)
class ColumnNames:
    """A model's column names, as a static field.

    JAX compares static fields whenever it pairs two pytrees, as in `jax.tree.map` or an Optax
    update. An unfitted model must pair with a fitted one, so having no names matches any.
    """

    names: Names | None = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ColumnNames):
            return NotImplemented
        return self.names is None or other.names is None or self.names == other.names

    def __hash__(self) -> int:
        return 0


def column_names(X: Any) -> Names | None:
    """The names of a pandas, polars or Arrow table's columns, if they are all text."""
    if hasattr(type(X), "column_names"):
        return tuple(X.column_names)
    names = X.columns if hasattr(X, "dtypes") and hasattr(type(X), "columns") else ()
    return tuple(map(str, names)) if len(names) and all(isinstance(n, str) for n in names) else None


def names_to_read(X: Any, names: Names | None, fitting: bool) -> Names | None:
    """The order in which to read `X`, for a model that has `names`. A fit may bring new ones."""
    found = column_names(X)
    return found if names is None or (fitting and not _are_reordered(found, names)) else names


def aligned(X: Any, names: Names | None) -> Any:
    """`X` with its columns in the order of `names`. Without names on both sides, order counts."""
    found = None if names is None else column_names(X)
    if names is None or found is None or found == names:
        return X
    if not _are_reordered(found, names):
        missing, extra = set(names).difference(found), set(found).difference(names)
        faults = [
            f"{fault} {listed(sorted(columns))}"
            for fault, columns in (("lacks", missing), ("also has", extra))
            if columns
        ]
        raise ValueError(
            f"X {' and '.join(faults or ['repeats a name'])}, but must have the columns "
            f"{listed(names)}. Select or rename them, or pass an array to go by position."
        )
    return X[list(names)] if hasattr(X, "iloc") else X.select(list(names))


def _are_reordered(found: Names | None, names: Names | None) -> bool:
    """Whether both are the same distinct names, in some order."""
    return bool(found and names and len(found) == len(names) == len({*found} & {*names}))


def listed(names: Any) -> str:
    """The first few names, for a message."""
    shown = [repr(str(name)) for name in names[:_SHOWN]] + ["..."] * (len(names) > _SHOWN)
    return f"[{', '.join(shown)}]"
