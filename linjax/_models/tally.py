"""One cheap pass that checks the data, for fits that compute no moments."""

from typing import NamedTuple

from jaxtyping import Array, Float

from .._backend import xp
from .._core.solution import Status, data_status
from .._data.design import finite_rows
from .._data.rows import AbstractRows, Block
from .._data.schema import Classes, Schema
from .linear import indicators


class Tally(NamedTuple):
    """The total weight, each class's, and the number of rows with a feature that is not finite."""

    weight: Float[Array, ""]
    counts: Float[Array, " classes"]
    spoilt: Float[Array, ""]

    def status(self) -> Status:
        """Whether the rows can be fitted."""
        return data_status(self.counts, self.spoilt == 0)


def tally(rows: AbstractRows, schema: Schema) -> Tally:
    """The tally of rows that have been through `schema`."""
    return rows.sum(_of_block, schema)


def _of_block(block: Block, schema: Schema) -> Tally:
    weight = block.weight.sum()
    counts = weight[None]
    if isinstance(schema.labels, Classes):
        counts = xp.abs(indicators(block, schema.labels.count)) @ block.weight
    return Tally(weight, counts, (~finite_rows(block.x)).sum().astype(weight.dtype))
