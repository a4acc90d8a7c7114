"""One cheap pass that judges the data, for the fits that take no moments."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.schema import Classes, Schema
from .._core.solution import Status, data_status
from .._numerics.rows import AbstractRows, Block
from .._numerics.tracing import compiled
from .linear import indicators


class Tally(NamedTuple):
    """The total weight, each class's, and a sum that is 0 unless a feature is not finite."""

    weight: Float[Array, ""]
    counts: Float[Array, " classes"]
    spoilt: Float[Array, ""]

    @compiled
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
        counts = jnp.abs(indicators(block, schema.labels.count)) @ block.weight
    return Tally(weight, counts, (block.x * 0).sum())
