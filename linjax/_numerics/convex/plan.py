"""Choose, from the sizes alone, how much of the Hessian is worth measuring."""

import dataclasses
from typing import Literal

import jax

# The most parameters that share one Hessian, and the most entries in the blocks of all classes.
_MAX_COUPLED = 512
_MAX_BLOCK_ENTRIES = 2**24
# Past this many features nothing of size d x d is formed.
_MAX_WHITENED = 4096
# Products that take about as long as the dispatch of one step.
_FREE_FLOPS = 2e7


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Plan:
    """The form of the Hessian that preconditions the steps."""

    kind: Literal["coupled", "blocks", "diagonal"]
    """One matrix for all parameters, one for each output, or only a diagonal."""
    whiten: bool
    stride: int = 1
    """One row in this many is drawn for it."""
    cost: int = 0
    """About how many passes it is worth."""

    @property
    def exact(self) -> bool:
        """Whether every step is Newton's."""
        return self.kind == "coupled" and self.stride == 1 and self.cost <= 2


def choose(size: int, width: int, outputs: int, *, quadratic: bool, sparse: bool) -> Plan:
    """The plan for `size` rows. `sparse` weights, under `l1`, must keep their coordinates."""
    block = width + 1
    whiten = not sparse and width <= _MAX_WHITENED
    if outputs * block**2 > _MAX_BLOCK_ENTRIES or (quadratic and whiten) or size < width // 4:
        return Plan("diagonal", whiten)
    # A pass moves memory and takes exponentials, so it counts for more than its products.
    one_pass = size * (40 * block + 8 * outputs * block + 300 * outputs)
    coupled = outputs == 1 or outputs * block <= _MAX_COUPLED
    if coupled:
        each_row, enough = (
            2 * (outputs * block) ** 2 + 2 * block**2 + 60 * block,
            4 * outputs * block,
        )
    else:
        each_row, enough = 4 * outputs * block**2, 3 * block
    stride = 1
    while stride < 64 and size // (4 * stride) >= enough:
        if size // stride * each_row <= max(one_pass / 2, _FREE_FLOPS):
            break
        stride *= 4
    cost = size // stride * each_row / max(one_pass, _FREE_FLOPS)
    return Plan("coupled" if coupled else "blocks", whiten, stride, 2 if cost < 4 else 8)
