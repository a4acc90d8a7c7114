"""Results as short tables, for a terminal and for a notebook. Users' names stay text in both."""

import html
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer

# A long table shows this many lines at each end.
_ENDS = 4


class Table(NamedTuple):
    """A caption over lines of cells, the first of which is the header.

    A line of one cell is a heading. The first column is aligned left, and the others right.
    """

    caption: str
    lines: Sequence[Sequence[str]] = ()

    def text(self) -> str:
        lines = [list(map(visible, line)) for line in self.lines]
        columns = zip(*(line for line in lines if len(line) > 1), strict=True)
        first, *widths = [max(map(len, column)) for column in columns] or [0]
        rows = ([name.ljust(first), *map(str.rjust, rest, widths)] for name, *rest in lines)
        return "\n".join([visible(self.caption), *("  ".join(row).rstrip() for row in rows)])

    def html(self) -> str:
        caption = html.escape(visible(self.caption))
        # The classes keep a notebook from reading the dollar signs in names as mathematics.
        plain = 'class="tex2jax_ignore mathjax_ignore"'
        if not self.lines:
            return f"<p {plain}>{caption}</p>"
        header, *lines = ([html.escape(visible(cell)) for cell in line] for line in self.lines)

        def row(name: str, numbers: list[str]) -> str:
            span = "" if numbers else f' colspan="{len(header)}"'
            cells = "".join(f"<td>{number}</td>" for number in numbers)
            return f'<tr><th style="text-align: left"{span}>{name}</th>{cells}</tr>'

        return (
            f"<table {plain}><caption>{caption}</caption>"
            f"<thead><tr>{''.join(f'<th>{cell}</th>' for cell in header)}</tr></thead>"
            f"<tbody>{''.join(row(name, numbers) for name, *numbers in lines)}</tbody></table>"
        )


def visible(text: str) -> str:
    """Text with its control characters spelt out, so that they can't break a table."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def abridged(
    count: int, line: Callable[[int], list[str]], keep: Iterable[int] = ()
) -> list[Sequence[str]]:
    """`line(i)` for the ends of `range(count)` and for `keep`, with `...` in each gap."""
    ends = range(count) if count <= 3 * _ENDS else (*range(_ENDS), *range(count - _ENDS, count))
    lines, last = [], -1
    for i in sorted({*ends, *map(int, keep)}):
        lines += [["..."]] * (i > last + 1) + [line(i)]
        last = i
    return lines


class Displayed:
    """For a result that is a pytree: list this first among its bases, and define `_table`.

    While its leaves have no values, as under `jit`, it prints as any other module does.
    """

    def _table(self) -> Table:
        raise NotImplementedError

    def _has_values(self) -> bool:
        leaves = [leaf for leaf in jax.tree.leaves(self) if hasattr(leaf, "shape")]
        return bool(leaves) and all(map(_has_value, leaves))

    def __repr__(self) -> str:
        return self._table().text() if self._has_values() else eqx.tree_pformat(self)

    def _repr_html_(self) -> str | None:
        return self._table().html() if self._has_values() else None

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython would list a dataclass's fields."""
        printer.text(repr(self))


def _has_value(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and not isinstance(leaf, Tracer)
