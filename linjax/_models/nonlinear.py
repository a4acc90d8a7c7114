"""Nonlinear discriminant analysis: the space in which a classifier's probabilities differ most."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, cast

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._backend import Boxed, as_result, epsilon, select, xp
from .._core.model import (
    AbstractClassifier,
    AbstractModel,
    AbstractProbabilisticClassifier,
    Options,
    replace,
    require_components,
    require_count,
)
from .._core.running import per_row, report, run
from .._core.solution import Solution, conclude, data_status, is_failure, sums_status, worst
from .._data.host import HostRows
from .._data.inputs import is_batches, read_rows
from .._data.rows import AbstractRows, Block
from .._data.schema import UNIT_INTERVAL, Classes, Schema
from .._numerics.guarded import log_softmax, positive_or_one, softmax
from .._numerics.moments import Sums, class_sums
from .._numerics.profiles import quantify
from . import linear
from .expansion import BasisExpansion, on_rows
from .least_squares import LeastSquaresClassifier

_OUTPUT_SIZES = ("num_classes", "out_size", "out_features")
_SAMPLE_ROWS = 64


class NonlinearDiscriminant(AbstractClassifier):
    """A classifier, and coordinates in which the classes that it tells apart lie apart.

    With `Q` the probabilities of the rows, `C` their covariance and `P` the diagonal matrix of
    their means, the class scores `U` solve `C U = P U diag(eigenvalues)` with `U'PU = I`, and a
    row's coordinates are `U' Q(x)`. The loss, keywords and predictions are the classifier's.

    Args:
        classifier: A model with `predict_proba`; or least squares, whose outputs stand in for
            probabilities; or your own network from one row to its logits. `train` trains a network
            on the cross-entropy, and `solve` keeps it as it is.
        num_components: How many axes to keep: by default one less than the classes.
        num_classes: How many logits a network gives, if it has no `out_size` or `out_features`.

    Attributes:
        class_scores: `U`, where a row that is certainly of each class lies.
        eigenvalues: The variance of the coordinates on each axis: from 0 to 1, for certainty.

    Example:
        ```python
        basis = lj.Polynomial(4, 2)
        classifier = lj.BasisExpansion(basis, lj.FisherDiscriminant(basis.out_features, 3))
        coordinates = lj.solve(lj.NonlinearDiscriminant(classifier), X, y).model.transform(X)
        ```
    """

    classifier: Any
    class_scores: Float[Array, "classes components"]
    eigenvalues: Float[Array, " components"]
    num_classes: int = eqx.field(static=True)

    def __init__(
        self,
        classifier: Callable[..., Any],
        *,
        num_components: int | None = None,
        num_classes: int | None = None,
    ) -> None:
        self.classifier = classifier
        self.num_classes = classes = _count_classes(classifier, num_classes)
        count = classes - 1 if num_components is None else num_components
        count = require_components(count, classes - 1, f"{classes} classes")
        zeros: Any = np.zeros((classes, count)), np.zeros(count)
        self.class_scores, self.eigenvalues = as_result(zeros)

    @property
    def _model(self) -> Any:
        """The classifier as a model: a user's network is a basis whose features are the scores."""
        model = self.classifier
        if not isinstance(model, AbstractModel):
            model = BasisExpansion(model, _Logits(self.num_classes), train_basis=True)
        return model if self.feature_names is None else model._named(self.feature_names)

    def _unwrapped(self, model: Any) -> Any:
        if isinstance(self.classifier, AbstractModel):
            return model._named(self.classifier.feature_names)
        return model.basis

    @property
    def _schema(self) -> Schema:
        return self._model._schema

    @property
    def _keywords(self) -> Mapping[str, Any]:
        return self._model._keywords

    def _read(
        self, X: Any, y: Any, sample_weight: Any, keywords: Mapping[str, Any], fitting: bool = True
    ) -> tuple[AbstractRows, dict[str, Any]]:
        rows, checked = super()._read(X, y, sample_weight, keywords, fitting)
        self._require_logits(rows)
        return rows, checked

    def _require_logits(self, rows: AbstractRows) -> None:
        """Refuse a network that ends in a softmax, which would be applied twice."""
        if isinstance(self.classifier, AbstractModel) or not isinstance(rows, HostRows):
            return
        first = next(block.x[:_SAMPLE_ROWS] for block in rows.batches if len(block.x))
        outputs = np.asarray(self(first))
        if (outputs >= 0).all() and np.allclose(outputs.sum(1), 1, 0, 1e-6) and np.ptp(outputs):
            raise ValueError(
                "The network gives probabilities, but must give logits. Leave out its softmax, or "
                "end it with jax.nn.log_softmax."
            )

    # Scores

    def _scores(self, x: Float[Array, "rows ..."]) -> Float[Array, "rows classes"]:
        return self._model._scores(x)

    def _contrasts(self, x: Float[Array, "rows ..."]) -> Float[Array, "rows classes"]:
        return self._model._contrasts(x)

    def __call__(self, x: ArrayLike, *, key: PRNGKeyArray | None = None) -> Array:
        """The classifier's scores."""
        return self._model(x)

    def predict(self, X: ArrayLike) -> Array:
        """The classifier's prediction."""
        return self._model.predict(X)

    @property
    def predict_proba(self) -> Callable[[ArrayLike], Float[Array, "*batch classes"]]:
        """`predict_proba(X)`, each class's probability, if the classifier has it."""
        return self._model.predict_proba

    @property
    def predict_log_proba(self) -> Callable[[ArrayLike], Float[Array, "*batch classes"]]:
        """`predict_log_proba(X)`, if the classifier has it."""
        return self._model.predict_log_proba

    def _transform(self, x: Float[Array, "rows ..."]) -> Float[Array, "rows components"]:
        return _posteriors(self._model, x) @ self.class_scores

    def transform(self, X: ArrayLike) -> Float[Array, "*batch components"]:
        """Coordinates on the axes: the mean of the class scores, weighted by probability."""
        method = NonlinearDiscriminant._transform
        return on_rows(self._model, lambda x: per_row(method, self, x), X)

    # The loss

    def _resolve(self, rows: AbstractRows, keywords: dict[str, Any]) -> dict[str, Any]:
        return self._model._resolve(rows, keywords)

    def _loss(self, rows: AbstractRows, **keywords: Any) -> Float[Array, ""]:
        return self._model._loss(rows, **keywords)

    def _trainable(self) -> Any:
        frozen = jax.tree.map(lambda _: False, self)
        if isinstance(self.classifier, AbstractModel):
            return replace(frozen, classifier=self.classifier._trainable())
        return replace(frozen, classifier=self._unwrapped(self._model._trainable()))

    # The exact solution

    def _solve(self, rows: AbstractRows, options: Options, **keywords: Any) -> Solution[Self]:
        fit = self._model._solve(rows, options, **keywords)
        space = _calibrate(rows, replace(self, classifier=self._unwrapped(fit.model)))
        status = select(is_failure(fit.status), fit.status, worst(fit.status, space.status))
        return dataclasses.replace(fit, model=space.model, status=status)

    def _finish(self, rows: AbstractRows, **keywords: Any) -> Self:
        classifier = self._unwrapped(self._model._finish(rows, **keywords))
        return _calibrate(rows, replace(self, classifier=classifier)).model

    def calibrate(self, X: Any, y: Any = None, *, sample_weight: Any = None) -> Self:
        """Keep the classifier as it is, and find its space on the rows `X`. Labels are optional."""
        schema = self._schema
        if y is None and not _labelled_batches(X):
            schema = dataclasses.replace(schema, labels=None)
        rows = read_rows(schema, X, y, sample_weight, names=self._model.feature_names)
        self._require_logits(rows)
        return report(run(_calibrate, rows, self), schema, rows).model


def _labelled_batches(X: Any) -> bool:
    first = next(iter(X), ()) if is_batches(X, None) else ()
    return isinstance(first, list | tuple) and len(first) > 1 and first[1] is not None


def _posteriors(model: Any, x: Array) -> Float[Array, "rows classes"]:
    if hasattr(model, "predict_proba"):
        return softmax(model._contrasts(x))
    outputs = model._scores(x)  # Of least squares, on targets that are one-hot, or -1 and +1.
    return (
        outputs if outputs.shape[1] > 2 else (1 + outputs[:, 1:] * xp.array([-1, 1], x.dtype)) / 2
    )


def _as_posteriors(model: Boxed[Any], block: Block) -> Block:
    return Block(_posteriors(model.value, block.x), None, block.weight)


def _calibrate(rows: AbstractRows, model: NonlinearDiscriminant) -> Solution:
    stage = Partial(_as_posteriors, Boxed(model._model))
    sums = class_sums(rows.then(stage, width=model.num_classes, soft=False), 1)
    space = _space(sums, count=len(model.eigenvalues))
    return dataclasses.replace(space, model=replace(model, **space.model))


def _space(sums: Sums, *, count: int) -> Solution[dict[str, Array]]:
    means = sums.means[0]
    masses = xp.where(means > epsilon() ** 2, means, 0)  # Less is a class that had no rows.
    covariance = sums.rescaled(xp.ones_like(sums.unit))[0] / sums.total_weight
    eigenvalues, scores, _ = quantify(covariance, masses, count, epsilon() ** 2)
    leaves = {"class_scores": scores, "eigenvalues": eigenvalues}
    return conclude(leaves, -(eigenvalues**2).sum(), sums_status(sums))


def _count_classes(classifier: Any, given: int | None) -> int:
    if isinstance(classifier, AbstractModel):
        head = classifier
        while isinstance(head, BasisExpansion):
            head = head.head
        least_squares = isinstance(head, LeastSquaresClassifier) and head.targets == "standard"
        if not (least_squares or hasattr(classifier, "predict_proba")):
            raise TypeError(
                f"{type(head).__name__} gives no class probabilities. Use a classifier that has "
                "predict_proba, such as LogisticRegression."
            )
        found = cast(AbstractClassifier, classifier).num_classes
        if given not in (None, found):
            raise ValueError(f"num_classes is {given}, but the classifier has {found} classes.")
        return found
    if not callable(classifier) or isinstance(classifier, type):
        raise TypeError(f"classifier must be a model or a network, not {classifier!r:.80}.")
    last = classifier.layers[-1] if isinstance(classifier, eqx.nn.Sequential) else classifier
    for count in (given, *(getattr(last, name, None) for name in _OUTPUT_SIZES)):
        if count is not None:
            return require_count("The number of logits", count, 2)
    raise TypeError("The network doesn't say how many logits it gives: pass num_classes.")


class _Logits(AbstractProbabilisticClassifier):
    """A head with no parameters, whose features are the scores. The loss is the cross-entropy."""

    num_classes: int = eqx.field(static=True)

    _keywords: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, num_classes: int) -> None:
        self.num_classes = num_classes

    @property
    def _schema(self) -> Schema:
        return Schema(self.num_classes, Classes(self.num_classes, soft=UNIT_INTERVAL))

    def _scores(self, x: Float[Array, "rows classes"]) -> Float[Array, "rows classes"]:
        return x

    def _totals(self, block: Block) -> tuple[Array, Array]:
        weighted = linear.indicators(block, self.num_classes) * block.weight
        return -(weighted * log_softmax(block.x).T).sum(), block.weight.sum()

    def _loss(self, rows: AbstractRows) -> Float[Array, ""]:
        total, weight = rows.sum(self._totals)
        return total / positive_or_one(weight)

    def _solve(self, rows: AbstractRows, options: Options) -> Solution[Self]:
        total, weight = rows.sum(self._totals)
        return conclude(self, total / weight, data_status(weight[None], xp.isfinite(total)))
