"""Fisher's discriminant: the projection that best separates the class means."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._backend import (
    as_result,
    dispatched,
    epsilon,
    float_dtype,
    known,
    rounded,
    xp,
)
from .._convex.minimise import Task, minimise
from .._core.keywords import AUTO
from .._core.model import (
    AbstractClosedForm,
    AbstractLinearClassifier,
    Options,
    replace,
    require_choice,
    require_components,
    require_count,
)
from .._core.running import per_row, report, run
from .._core.solution import (
    Solution,
    Status,
    conclude,
    first_of,
    sums_status,
    whitening_status,
    worst,
)
from .._data.design import project_centred
from .._data.rows import AbstractRows
from .._data.schema import Classes, Schema
from .._numerics import discriminant
from .._numerics.eigen import gram_eigh
from .._numerics.guarded import root
from .._numerics.moments import Scatter, Sums, class_sums
from .._numerics.regrouping import sums_along
from .._numerics.shrinkage import ledoit_wolf
from .least_squares import SquaredError
from .linear import num_outputs, outputs
from .priors import ABSENT, AbstractPriorClassifier, log_priors, nearness


class FisherDiscriminant(AbstractLinearClassifier, AbstractPriorClassifier, AbstractClosedForm):
    """The axes `W` that maximise the spread between classes for the spread within them.

    With `A = W S_W W'` and `B = W S_B W'`, the loss is `-tr(A^-1 B)`. `shrinkage` moves the
    within-class covariance `S_W` toward its diagonal, and `l2` adds `l2 I` to it. A row goes to the
    nearest class centroid in the axes, allowing for priors; with all the axes, that is LDA.

    Args:
        in_features: The number of features.
        num_classes: The number of classes.
        num_components: How many axes to keep: by default all `min(num_classes - 1, in_features)`.
        threshold: `"bayes"` allows for the priors, `"midpoint"` cuts half-way between centroids,
            and `"grand_mean"` puts every boundary through the mean of the data.
        criterion: `"trace"`, or `"determinant"` for the loss `logdet A - logdet(A + B)`. They have
            the same solution, but the second doesn't let one axis outgrow the rest in training.
        key: For a random starting point; without it the start is a fixed one.

    Attributes:
        components: The axes, as rows. Axes past the rank of the class means are zero.
        eigenvalues: Each axis's ratio of between-class to within-class variance.
        center: The mean of the data.
        centroids: The class means, transformed.

    Example:
        ```python
        model = lj.solve(lj.FisherDiscriminant(4, 3), X, y).model
        coordinates = model.transform(X)
        ```
    """

    components: Float[Array, "components features"]
    eigenvalues: Float[Array, " components"]
    center: Float[Array, " features"]
    centroids: Float[Array, "classes components"]
    log_priors: Float[Array, " classes"]
    num_classes: int = eqx.field(static=True)
    threshold: Literal["bayes", "midpoint", "grand_mean"] = eqx.field(static=True)
    criterion: Literal["trace", "determinant"] = eqx.field(static=True)

    _keywords: ClassVar[Mapping[str, Any]] = {"l2": 0.0, "shrinkage": None}
    _scatter: ClassVar[Scatter] = "pooled"

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        num_components: int | None = None,
        threshold: Literal["bayes", "midpoint", "grand_mean"] = "bayes",
        criterion: Literal["trace", "determinant"] = "trace",
        key: PRNGKeyArray | None = None,
    ) -> None:
        width = require_count("in_features", in_features, 1)
        self.num_classes = classes = require_count("num_classes", num_classes, 2)
        self.threshold = require_choice("threshold", threshold, ("bayes", "midpoint", "grand_mean"))
        self.criterion = require_choice("criterion", criterion, ("trace", "determinant"))
        most = min(classes - 1, width)
        given = most if num_components is None else num_components
        count = require_components(given, most, f"{classes} classes in {width} features")
        # The loss has no gradient at zero, so the fixed starting axes are a generic matrix.
        axes = np.random.default_rng(0).standard_normal((count, width)) / width**0.5
        zeros = (np.zeros(shape) for shape in (count, width, (classes, count)))
        start = as_result((axes, *zeros, np.full(classes, -np.log(classes))))
        self.components, self.eigenvalues, self.center, self.centroids, self.log_priors = start
        if key is not None:
            self.components = jax.random.normal(key, (count, width), float_dtype()) / width**0.5

    @property
    def _schema(self) -> Schema:
        return Schema(self.components.shape[-1], Classes(self.num_classes), sparse=True)

    # Scores

    def _transform(self, x: Float[Array, "rows features"]) -> Float[Array, "rows components"]:
        return project_centred(self.components, x, self.center).T

    def transform(
        self, X: Float[ArrayLike, "*batch features"]
    ) -> Float[Array, "*batch components"]:
        """Coordinates on the axes: centred, with unit covariance within the classes.

        On each axis, the last class that is off centre lies on the positive side.
        """
        return per_row(FisherDiscriminant._transform, self, X)

    @property
    def _offsets(self) -> Float[Array, " classes"]:
        """What the threshold rule adds to `-|z - centroid|^2 / 2`."""
        if self.threshold == "bayes":
            return self.log_priors
        offsets = 0 if self.threshold == "midpoint" else (self.centroids**2).sum(-1) / 2
        return xp.where(self.log_priors > ABSENT / 2, offsets, ABSENT).astype(self.centroids.dtype)

    @property
    @dispatched
    def weight(self) -> Float[Array, "outputs features"]:
        """The weights of the linear scores."""
        return outputs(self.centroids) @ self.components

    @property
    @dispatched
    def bias(self) -> Float[Array, " outputs"]:
        """The biases of the linear scores."""
        at_center = self._offsets - (self.centroids**2).sum(-1) / 2
        return outputs(at_center) - self.weight @ self.center

    def _contrasts(self, x: Float[Array, "rows features"]) -> Float[Array, "rows classes"]:
        return nearness(self._transform(x), self.centroids) + self._offsets

    # The loss

    def _resolve(self, rows: AbstractRows, keywords: dict[str, Any]) -> dict[str, Any]:
        if keywords["shrinkage"] is not AUTO:
            return keywords
        return keywords | {"shrinkage": ledoit_wolf(rows, self.num_classes)}

    def _loss(self, rows: AbstractRows, *, l2: Any, shrinkage: Any) -> Float[Array, ""]:
        _, sums, ridge, _ = discriminant.projected(
            rows, self.components, self.num_classes, l2, shrinkage
        )
        return self._negative_ratio(sums, ridge, shrinkage)

    def _loss_from_sums(self, sums: Sums, precision: float) -> Float[Array, ""] | None:
        along = sums_along(sums, self.components, precision)
        return None if along is None else self._negative_ratio(along, xp.zeros(()), None)

    def _negative_ratio(self, sums: Sums, ridge: Array, shrinkage: Any) -> Float[Array, ""]:
        means = sums.centred()[1] * root(sums.priors)[:, None]
        within = sums.rescaled(xp.ones_like(sums.unit))[0] / sums.total_weight
        within = within if shrinkage is None else (1 - shrinkage) * within
        whitened = means @ discriminant.within_root(within + ridge, means).T
        if self.criterion == "trace":
            return -(whitened**2).sum()
        return -xp.log1p(gram_eigh(whitened)[0]).sum()

    def _trainable(self) -> Any:
        return replace(jax.tree.map(lambda _: False, self), components=True)

    # The exact solution

    def _uses_sums(self, rows: AbstractRows | None, keywords: Mapping[str, Any]) -> bool:
        plain = keywords["shrinkage"] is None and known(~xp.any(keywords["l2"] > 0))
        return rows is None or plain or not rows.is_too_sparse

    def _solve(self, rows: AbstractRows, options: Options, **keywords: Any) -> Solution[Self]:
        if not self._uses_sums(rows, keywords):
            return self._by_regression(rows, options, **keywords)
        if rows.is_wide and self.num_classes < rows.width:
            span = discriminant.wide_span(rows.densified(), self.num_classes, **keywords)
            return self._within_span(rows, span, **keywords)
        return self._from_sums(class_sums(rows, self.num_classes), rows, **keywords)

    def _from_sums(self, sums: Sums, rows: AbstractRows | None, **keywords: Any) -> Solution[Self]:
        return self._from_axes(discriminant.from_sums(sums, rows, len(self.components), **keywords))

    def _by_regression(
        self, rows: AbstractRows, options: Options, *, l2: Any, shrinkage: Any
    ) -> Solution[Self]:
        """The axes lie in the span of a ridge regression on the classes, which needs no matrix."""
        classes = self.num_classes
        scale, ridge = discriminant.ridge_diagonal(
            class_sums(rows, classes, "diagonal"), l2, shrinkage
        )
        kept = 1 if shrinkage is None else xp.maximum(1 - shrinkage, epsilon())
        start = xp.zeros((num_outputs(classes), rows.width + 1))
        task = Task(
            SquaredError(classes),
            start,
            scale * ridge * scale / kept,
            None,
            options.max_steps,
            options.tol,
        )
        minimum = minimise(rows, task)
        solution = self._within_span(
            rows, minimum.point[: classes - 1, :-1], l2=l2, shrinkage=shrinkage
        )
        status = worst(solution.status, first_of((~minimum.converged, Status.max_steps)))
        return replace(solution, status=status, steps=xp.asarray(minimum.steps, xp.int32))

    def _within_span(self, rows: AbstractRows, span: Array, **keywords: Any) -> Solution[Self]:
        count = len(self.components)
        return self._from_axes(
            discriminant.within_span(rows, span, self.num_classes, count, **keywords)
        )

    def _from_axes(self, axes: discriminant.Axes) -> Solution[Self]:
        center = rounded(axes.center)  # The centroids make up for what that loses.
        model = replace(
            self,
            components=axes.components,
            eigenvalues=axes.eigenvalues,
            center=center,
            centroids=axes.centroids + axes.components @ (axes.center - center),
            log_priors=log_priors(axes.sums.counts),
        )
        ratios = axes.eigenvalues if self.criterion == "trace" else xp.log1p(axes.eigenvalues)
        status = sums_status(
            axes.sums, otherwise=whitening_status(axes.inaccurate, axes.unresolved)
        )
        return conclude(model, -ratios.sum(), status, columns=axes.unresolved)

    def _finish(self, rows: AbstractRows, **keywords: Any) -> Self:
        return self._within_span(rows, self.components, **keywords).model

    def calibrate(
        self, X: Any, y: Any = None, *, sample_weight: Any = None, **keywords: Any
    ) -> Self:
        """Keep the span of the axes, which is all that the loss fixes, and set everything else.

        Call it after training the axes in your own loop, with the keywords of the loss.
        """
        rows, checked = self._read(X, y, sample_weight, keywords)
        return report(run(_calibrate, rows, self, checked), self._schema, rows).model


def _calibrate(rows: AbstractRows, model: FisherDiscriminant, keywords: dict[str, Any]) -> Solution:
    return model._within_span(rows, model.components, **model._resolve(rows, keywords))
