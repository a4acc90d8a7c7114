"""Classification by least squares on coded targets."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import equinox as eqx
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from .._backend import (
    rounded,
    xp,
)
from .._core.model import (
    AbstractClosedForm,
    AbstractLinearClassifier,
    Options,
    replace,
    require_choice,
)
from .._core.solution import (
    Solution,
    conclude,
    data_status,
    sums_status,
    whitening_status,
)
from .._data.design import project
from .._data.rows import AbstractRows, Block, total_weight
from .._data.schema import REALS, Classes, Schema
from .._numerics import wide
from .._numerics.covariance import Blend
from .._numerics.guarded import positive_or_one
from .._numerics.moments import Scatter, Sums, class_sums, target_sums
from .._numerics.penalty import penalty
from .._numerics.whitening import Whitening, whiten
from . import linear


class LeastSquaresClassifier(AbstractLinearClassifier, AbstractClosedForm):
    """A linear regression on targets that code the classes.

    The loss is `mean |t - (weight @ x + bias)|^2 + l2/2 |weight|^2`. The scores are not
    probabilities: they sum to 1 for one-hot targets, but leave [0, 1].

    Args:
        in_features: The number of features.
        num_classes: The number of classes.
        targets: `"standard"` is +1 and -1 for two classes, and one-hot for more. `"fisher"`, for
            two classes, is `N/N_1` and `-N/N_0`, which gives Fisher's direction.
        key: For a random starting point; without it the parameters are zero.

    Example:
        ```python
        model = lj.solve(lj.LeastSquaresClassifier(4, 3), X, y, l2=1e-3).model
        ```
    """

    weight: Float[Array, "outputs features"]
    bias: Float[Array, " outputs"]
    num_classes: int = eqx.field(static=True)
    targets: Literal["standard", "fisher"] = eqx.field(static=True)

    _keywords: ClassVar[Mapping[str, Any]] = {"l2": 0.0}
    _scatter: ClassVar[Scatter] = "pooled"

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        targets: Literal["standard", "fisher"] = "standard",
        key: PRNGKeyArray | None = None,
    ) -> None:
        self.weight, self.bias = linear.initial(in_features, linear.num_outputs(num_classes), key)
        self.num_classes = int(num_classes)
        self.targets = require_choice("targets", targets, ("standard", "fisher"))
        if targets == "fisher" and num_classes != 2:
            raise ValueError('targets="fisher" needs two classes. Use FisherDiscriminant for more.')

    @property
    def _schema(self) -> Schema:
        return Schema(self.weight.shape[-1], Classes(self.num_classes, soft=REALS))

    def _coded(self, t: Float[Array, "classes ..."], priors: Any) -> Float[Array, "outputs ..."]:
        """The targets of class indicators `t`: a linear map."""
        if self.num_classes > 2:
            return t
        if self.targets == "fisher":
            return t[1:] / positive_or_one(priors[1]) - t[:1] / positive_or_one(priors[0])
        return t[1:] - t[:1]

    def _indicators(self, block: Block) -> Float[Array, "classes rows"]:
        return linear.indicators(block, self.num_classes)

    def _squared_error(self, priors: Any, scores: Array, block: Block) -> Float[Array, " rows"]:
        return ((self._coded(self._indicators(block), priors) - scores) ** 2).sum(0)

    def _resolve(self, rows: AbstractRows, keywords: dict[str, Any]) -> dict[str, Any]:
        if self.targets == "standard":
            return keywords
        return keywords | {
            "priors": linear.class_weights(rows, 2) / positive_or_one(total_weight(rows))
        }

    def _loss(self, rows: AbstractRows, *, l2: Any, priors: Any = None) -> Float[Array, ""]:
        squared_error = Partial(LeastSquaresClassifier._squared_error, self, priors)
        return linear.mean_loss(rows, squared_error, self.weight, self.bias, l2)

    def _solve(
        self, rows: AbstractRows, options: Options, *, l2: Any, priors: Any = None
    ) -> Solution[Self]:
        if rows.is_wide:
            return self._by_kernel(rows.whole(), priors, l2)
        if rows.soft:
            sums = target_sums(rows, lambda block: self._soft_targets(priors, block))
        else:
            sums = class_sums(rows, self.num_classes)
        return self._from_sums(sums, rows, l2=l2)

    def _soft_targets(self, priors: Any, block: Block) -> Float[Array, "targets rows"]:
        """The coded targets, then the indicators' sizes, which show the classes that have rows."""
        t = self._indicators(block)
        return xp.concatenate([self._coded(t, priors), xp.abs(t)])

    def _from_sums(
        self, sums: Sums, rows: AbstractRows | None, *, l2: Any, priors: Any = None
    ) -> Solution[Self]:
        # The squared error has no factor 1/2, so half of l2 joins the covariance.
        return self._regress(sums, whiten(rows, sums, Blend(1.0, l2 / 2), "solution"))

    def _regress(self, sums: Sums, whitening: Whitening) -> Solution[Self]:
        """`weight = cov(t, x) cov(x)^-1`, and the fit passes through the means."""
        center, means = sums.centred()
        counts, priors, outputs = sums.counts, sums.priors, len(self.bias)
        if sums.targets is None:
            codes = self._coded(xp.eye(self.num_classes, dtype=means.dtype), priors)
            mean, covariance = codes @ priors, self._coded(priors[:, None] * means, priors)
            variance = ((codes - mean[:, None]) ** 2 * priors).sum()
        else:
            mean, squares, products = (part[:outputs] for part in sums.targets)
            covariance, variance = products / sums.total_weight, squares.sum() / sums.total_weight
            counts = sums.targets.mean[outputs:] * sums.total_weight
        explained = whitening.vectors(covariance)
        weight = rounded(whitening.weights(explained))
        status = whitening_status(whitening.inaccurate, whitening.unresolved)
        return conclude(
            replace(self, weight=weight, bias=mean - weight @ center),
            xp.maximum(variance - (explained**2).sum(), 0),
            sums_status(sums, counts, otherwise=status),
            columns=whitening.unresolved,
        )

    def _by_kernel(self, block: Block, priors: Any, l2: Any) -> Solution[Self]:
        """The same regression, in the space of a few rows."""
        rows, indicators = wide.centred(block, l2 > 0), self._indicators(block)
        coded = self._coded(indicators, priors)
        mean = coded @ rows.roots**2
        targets = (coded - mean[:, None]) * rows.roots
        weight = rounded(wide.ridge(rows, targets, l2 / 2))
        finite = xp.isfinite(rows.center).all() | ~block.weight.any()
        return conclude(
            replace(self, weight=weight, bias=mean - weight @ rows.center),
            ((targets - project(weight, rows.design)) ** 2).sum() + penalty(weight, l2),
            data_status(xp.abs(indicators) @ block.weight, finite),
            columns=xp.zeros(weight.shape[1], bool),
        )
