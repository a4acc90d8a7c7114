"""Tell several labels for each row from soft labels and counts, which have the same shape.

A matrix holds several labels if all its entries are 0 or 1, and some row has more than one 1.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from .._backend import is_eager, is_on_host
from .rows import Block

ADVICE = "For several independent labels in a row, use Multilabel(binary_model, num_labels)"


def _signs(y: Any, weight: Any) -> Any:
    """Whether some row has several ones, and whether some entry is neither 0 nor 1."""
    ones, live = y == 1, True if weight is None else weight != 0
    return ((ones.sum(1) > 1) & live).any(), (((y != 0) & ~ones).any(1) & live).any()


class SeveralLabels:
    """Watches the soft labels of the blocks of one data set."""

    def __init__(self) -> None:
        self.several = self.other = np.False_

    def add(self, block: Block) -> None:
        """Take in more rows."""
        if block.y is None or block.y.ndim != 2:
            return
        arrays = block.y, block.weight
        if is_eager() and all(map(is_on_host, arrays)):
            arrays = jax.tree.map(np.asarray, arrays)
        on_jax = any(isinstance(array, jax.Array) for array in arrays)
        several, other = (jax.jit(_signs) if on_jax else _signs)(*arrays)
        self.several, self.other = several | self.several, other | self.other

    def require(self) -> None:
        """Raise `ValueError` if the rows have several labels, and that is known."""
        found = self.several & ~self.other
        if not isinstance(found, Tracer) and found:
            raise ValueError(
                "y is a matrix of 0 and 1 with several ones in a row, but a classifier gives each "
                f"row one class. {ADVICE}. If they are counts, divide each row by its sum, and "
                "give the sums as sample_weight."
            )


def with_one_label(block: Block) -> Block:
    """The block, unless its rows have several labels: an error, or in a trace, labels of NaN."""
    watch = SeveralLabels()
    watch.add(block)
    watch.require()
    if not isinstance(found := watch.several & ~watch.other, Tracer):
        return block
    return block._replace(y=jnp.where(found, jnp.nan, block.y))
