"""How well each of a stack of models predicts the labels of some rows, in one pass."""

from typing import Any, NamedTuple

from jaxtyping import Array, Float

from .._backend import known, xp
from .._core.model import AbstractLinearClassifier, class_scores, last_argmax
from .._data.design import project
from .._data.rows import AbstractRows, Block
from .._data.schema import UNIT_INTERVAL, Classes, LabelMatrix
from .._data.stacks import item, length, mapped, predictor_for, runs
from .._models.ensemble import has_weight_leaves

# A linear score is off by a rounding of its bias, which up to this size `predict` may be too.
_MODERATE_BIAS = 64


class _Hyperplanes(NamedTuple):
    weight: Float[Array, "models outputs features"]
    bias: Float[Array, "models outputs"]


def accuracies(rows: AbstractRows, models: Any) -> Float[Array, " models"]:
    """The share of the rows' weight that each predicts rightly. NaN if there are no classes."""
    labels = item(models, 0)._schema.labels
    width = length(models) * getattr(labels, "count", 1)

    def of_block(block: Block, predictors: Any) -> tuple[Any, Array]:
        parts = (_right(run, predictors, labels) @ run.weight for run in runs(block, width))
        return sum(parts), block.weight.sum()

    right, total = rows.sum(of_block, _predictors(rows, models))
    return right / total


def _predictors(rows: AbstractRows, models: Any) -> Any:
    """Hyperplanes, which one product scores together, unless the models' own scores are finer."""
    if isinstance(models, AbstractLinearClassifier):
        planes = mapped(lambda model: _Hyperplanes(model.weight, model.bias), models)
        if has_weight_leaves(models) or known(xp.abs(planes.bias).max() < _MODERATE_BIAS):
            return predictor_for(rows, planes)
    return mapped(lambda model: predictor_for(rows, model), models)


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
    if isinstance(predictors, _Hyperplanes):
        weight, bias = predictors.weight.swapaxes(0, 1), predictors.bias.T
        products = project(weight.reshape(bias.size, -1), block.x).reshape(*bias.shape, -1)
        scores = class_scores(products + bias[..., None])
    else:
        scores = mapped(lambda one: one._contrasts(block.x).T, predictors).swapaxes(0, 1)
    if block.offset is None:
        return scores
    return scores + class_scores(block.offset.reshape(len(block.y), -1).T)[:, None]
