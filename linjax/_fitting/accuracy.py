"""How well each of a stack of models predicts the labels of some rows, in one pass."""

from typing import Any

from jaxtyping import Array, Float

from .._backend import xp
from .._core.model import class_scores, last_argmax
from .._data.design import project
from .._data.rows import AbstractRows, Block
from .._data.schema import UNIT_INTERVAL, Classes, LabelMatrix
from .._data.stacks import length, mapped, runs
from .._models.ensemble import has_weight_leaves


def accuracies(rows: AbstractRows, predictors: Any, labels: Any) -> Float[Array, " models"]:
    """The share of the rows' weight that each predicts rightly. NaN if `labels` are not classes."""
    width = length(predictors) * getattr(labels, "count", 1)

    def of_block(block: Block, predictors: Any) -> tuple[Array, Array]:
        parts = (_right(run, predictors, labels) @ run.weight for run in runs(block, width))
        return sum(parts), block.weight.sum()

    right, total = rows.sum(of_block, predictors)
    return right / total


def _right(block: Block, predictors: Any, labels: Any) -> Float[Array, "models rows"]:
    x, y, _, offset = block
    if isinstance(labels, Classes):
        scores = _contrasts(block, predictors)
        predicted = last_argmax(scores.reshape(len(scores), -1).T).reshape(scores.shape[1:])
        return predicted == (y if y.ndim == 1 else y.argmax(1)).astype(predicted.dtype)
    if isinstance(labels, LabelMatrix):  # The share of a row's labels.
        return mapped(lambda model: ((model._scores(x) >= 0) == y).mean(1), predictors)
    if labels == UNIT_INTERVAL:
        return xp.where(mapped(lambda model: model._mean(x, offset), predictors) >= 0.5, y, 1 - y)
    return xp.full((length(predictors), len(y)), xp.nan)


def _contrasts(block: Block, predictors: Any) -> Float[Array, "classes models rows"]:
    if has_weight_leaves(predictors):  # One product serves them all.
        weight, bias = predictors.weight.swapaxes(0, 1), predictors.bias.T
        products = project(weight.reshape(bias.size, -1), block.x).reshape(*bias.shape, -1)
        scores = class_scores(products + bias[..., None])
    else:
        scores = mapped(lambda one: one._contrasts(block.x).T, predictors).swapaxes(0, 1)
    if block.offset is None:
        return scores
    return scores + class_scores(block.offset.reshape(len(block.y), -1).T)[:, None]
