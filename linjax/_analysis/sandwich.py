"""The middle of the sandwich: how much the rows' gradients, or their clusters', vary."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int

from .._backend import segment_sum
from .._data.design import gram
from .._data.host import HostRows
from .._data.inputs import is_missing
from .._data.rows import Block
from .frame import Frame
from .information import Matrix, centred, gradients, in_blocks_for, parameter_count
from .objective import Objective

# The rows' gradients are held this many entries at a time, while they are added up by cluster.
_HELD_ENTRIES = 2**24


def read_clusters(clusters: Any, size: int | None) -> Int[np.ndarray, " rows"]:
    """Number the clusters, whose labels may be of any kind."""
    labels = np.asarray(clusters)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.shape != (size,):
        raise ValueError(
            f"clusters has shape {labels.shape}, but must be ({size},): a label for each row of X."
        )
    if labels.dtype == object:
        numbers = {label: k for k, label in enumerate(dict.fromkeys(labels.tolist()))}
        found, codes = list(numbers), np.array([numbers[label] for label in labels.tolist()])
    else:
        found, codes = np.unique(labels, return_inverse=True)
    for k, label in enumerate(found):
        if is_missing(label):
            raise ValueError(f"The cluster of row {np.argmax(codes == k)} is missing.")
    return codes


def _gradients(block: Block, objective: Objective, frame: Frame) -> Float[Any, "rows parameters"]:
    family, (x, scores) = objective.family, centred(objective, frame, block)
    slopes = family.derivatives(scores, block).slope
    return gradients(slopes, frame.centred_terms(x), family.extras).T


def row_products(rows: HostRows, objective: Objective, frame: Frame, counts: bool) -> Matrix:
    """The sum of `w^2 g g'`, or for `counts` of `w g g'`, where `g` is a row's gradient."""
    return in_blocks_for(rows, parameter_count(objective)).sum(
        lambda block: gram(
            _gradients(block, objective, frame), block.weight ** (1 if counts else 2)
        )
    )


def cluster_products(
    rows: HostRows, objective: Objective, frame: Frame, codes: Int[np.ndarray, " rows"]
) -> tuple[Matrix, int]:
    """The sum of `g g'`, for a cluster's weighted gradient `g`; and how many have any weight."""
    size, count = parameter_count(objective), codes.max() + 1

    def of_block(block: Block) -> np.ndarray:
        return (
            np.column_stack([_gradients(block, objective, frame), np.ones(len(block.x))])
            * (block.weight[:, None])
        )

    parts = 1 if rows.size is None else -(-rows.size * size // _HELD_ENTRIES)
    totals = np.zeros((count, size + 1))
    for index in np.array_split(np.arange(len(codes)), parts):
        some = rows if parts == 1 else rows.pick(index)
        totals += segment_sum(in_blocks_for(some, size).map(of_block), codes[index], count)
    if (live := int((totals[:, -1] > 0).sum())) < 2:
        raise ValueError("Errors robust to clusters need at least two clusters.")
    return gram(totals[:, :-1]), live
