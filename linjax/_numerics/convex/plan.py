"""Choose, from the sizes alone, how much of the Hessian is worth measuring."""

import dataclasses
from typing import Literal

import jax

# The most parameters that share one Hessian, and the most entries in the blocks of all classes.
_MAX_COUPLED = 512
_MAX_BLOCK_ENTRIES = 2**24
# Past this many features nothing of size d x d is formed.
_MAX_WHITENED = 4096
# Costs are in floating-point operations. These take about as long as the dispatch of one step.
_FREE_FLOPS = 2e7


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """The form of the Hessian that preconditions the steps."""

    kind: Literal["coupled", "blocks", "diagonal"] = dataclasses.field(metadata={"static": True})
    """One matrix for all parameters, one for each output, or only a diagonal."""
    whiten: bool = dataclasses.field(metadata={"static": True})
    stride: int = dataclasses.field(default=1, metadata={"static": True})
    """One row in this many is drawn for it."""
    cost: float | None = None
    """How many steps a better Hessian is worth, or None if it is worth about two."""
    scouting: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether to give up where a better Hessian is called for."""

    @property
    def exact(self) -> bool:
        """Whether every step is Newton's."""
        return self.kind == "coupled" and self.stride == 1 and self.cost is None

    @property
    def lazy(self) -> bool:
        """Whether to begin with no Hessian, trusting the whitening until the steps are slow."""
        return self.cost is not None and self.whiten

    def pool_stride(self, outputs: int) -> int:
        """The stride of a draw that holds about 40% as many rows as those of all the outputs."""
        return max(self.stride // (1 << max(outputs.bit_length() - 2, 0)), 1)


def _one_pass(size: int, width: int, outputs: int) -> float:
    """A pass moves memory and takes exponentials, so it counts for more than its products."""
    return size * ((40 + 8 * outputs) * (width + 1) + 300 * outputs)


def choose(size: int, width: int, outputs: int, *, quadratic: bool, sparse: bool) -> Plan:
    """The plan for `size` rows. `sparse` weights, under `l1`, must keep their coordinates."""
    block = width + 1
    whiten = not sparse and width <= _MAX_WHITENED
    if outputs * block**2 > _MAX_BLOCK_ENTRIES or (quadratic and whiten) or size < width // 4:
        return Plan("diagonal", whiten)
    one_pass = _one_pass(size, width, outputs)
    coupled = outputs == 1 or outputs * block <= _MAX_COUPLED
    count, side = (1, outputs * block) if coupled else (outputs, block)
    each_row = (2 * side**2 + 2 * block**2) * (1 if coupled else 0.55 * outputs) + 60 * block
    stride = 1
    while stride < 64 and size // (4 * stride) >= (4 if coupled else 3) * side:
        if size // stride * each_row <= max(one_pass / 2, _FREE_FLOPS):
            break
        stride *= 4
    kind, sample = "coupled" if coupled else "blocks", size // stride * each_row
    if sample < 4 * max(one_pass, _FREE_FLOPS):
        return Plan(kind, whiten, stride)
    step = one_pass + 100 * count * side**2 + 3 * _FREE_FLOPS
    return Plan(kind, whiten, stride, (sample + 3 * count * side**3) / step)


def scouting(size: int, width: int, outputs: int) -> Plan | None:
    """A plan with no matrix at all, if whitening would cost more than a whole easy descent."""
    rank = min(size, width)
    whitening = 1.3 * size * rank**2 + 5 * rank**3 + 15 * rank**2 * width * (size < width)
    cost = whitening / (_one_pass(size + 100, width, outputs) + 3 * _FREE_FLOPS)
    if cost < 14 or width > _MAX_WHITENED <= size:
        return None
    return Plan("diagonal", whiten=False, cost=2 * cost, scouting=True)
