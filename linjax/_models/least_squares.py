"""Classification by least squares on coded targets."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from .. import losses
from .._backend import rounded, xp
from .._convex.family import AbstractFamily, Derivatives, Scores, Start
from .._convex.minimise import Task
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
from .._numerics.regrouping import sums_along
from .._numerics.whitening import Whitening, whiten
from . import linear


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SquaredError(AbstractFamily):
    """Half the squared distance of the scores from the targets that code the row's class.

    Attributes:
        priors: For Fisher's targets, the two classes' shares.
    """

    num_classes: int = dataclasses.field(metadata={"static": True})
    priors: Float[Array, " 2"] | None = None

    quadratic: ClassVar[bool] = True

    def coded(self, t: Float[Array, "classes ..."]) -> Float[Array, "outputs ..."]:
        """The targets of class indicators `t`: a linear map."""
        if self.priors is None:
            return linear.outputs(t)
        sizes = positive_or_one(self.priors).astype(t.dtype)
        return t[1:] / sizes[1] - t[:1] / sizes[0]

    def derivatives(self, scores: Scores, block: Block) -> Derivatives:
        y = block.y
        if self.priors is not None:
            y = linear.indicators(block, 2).T / positive_or_one(self.priors).astype(scores.dtype)
        return Derivatives(*(part / 2 for part in losses.squared_error.derivatives(scores, y)))

    def targets(self, block: Block) -> Float[Array, "targets rows"]:
        """The coded targets, then the indicators' sizes, which show the classes that have rows."""
        t = linear.indicators(block, self.num_classes)
        return xp.concatenate([self.coded(t), xp.abs(t)])

    def start(self, mean: Array, variance: Array, covariance: Array | None) -> Start:
        coded, sizes = slice(-self.num_classes), slice(-self.num_classes, None)
        guess = None if covariance is None else xp.column_stack([covariance[coded], mean[coded]])
        return Start(mean[sizes], mean[coded], variance[coded].sum() / 2, guess)


class LeastSquaresClassifier(AbstractLinearClassifier, AbstractClosedForm):
    """A linear regression on targets that code the classes.

    The loss is `mean |t - (weight @ x + bias)|^2 + l2/2 |weight|^2 + l1 |weight|_1`. The scores
    are not probabilities: they sum to 1 for one-hot targets, but leave [0, 1].

    Args:
        in_features: The number of features.
        num_classes: The number of classes.
        targets: `"standard"` is +1 and -1 for two classes, and one-hot for more. `"fisher"`, for
            two classes, is `N/N_1` and `-N/N_0`, which gives Fisher's direction.
        use_bias: Whether to fit a bias. Without one, `bias` stays 0.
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
    use_bias: bool = eqx.field(static=True, default=True)

    _keywords: ClassVar[Mapping[str, Any]] = {"l2": 0.0, "l1": None}
    _scatter: ClassVar[Scatter] = "pooled"

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        targets: Literal["standard", "fisher"] = "standard",
        use_bias: bool = True,
        key: PRNGKeyArray | None = None,
    ) -> None:
        self.weight, self.bias = linear.initial(in_features, linear.num_outputs(num_classes), key)
        self.num_classes, self.use_bias = int(num_classes), bool(use_bias)
        self.targets = require_choice("targets", targets, ("standard", "fisher"))
        if targets == "fisher" and num_classes != 2:
            raise ValueError('targets="fisher" needs two classes. Use FisherDiscriminant for more.')

    @property
    def _schema(self) -> Schema:
        return Schema(self.weight.shape[-1], Classes(self.num_classes, soft=REALS), sparse=True)

    def _resolve(self, rows: AbstractRows, keywords: dict[str, Any]) -> dict[str, Any]:
        if self.targets == "standard":
            return keywords
        return keywords | {
            "priors": linear.class_weights(rows, 2) / positive_or_one(total_weight(rows))
        }

    def _loss(self, rows: AbstractRows, *, l2: Any, l1: Any, priors: Any = None) -> Array:
        family = SquaredError(self.num_classes, priors)
        errors = linear.mean_loss(rows, family, self.weight, linear.used_bias(self))
        return 2 * errors + penalty(self.weight, l2, l1)

    def _loss_from_sums(self, sums: Sums, precision: float) -> Float[Array, ""] | None:
        if (along := sums_along(sums, self.weight, precision)) is None:
            return None
        family = SquaredError(self.num_classes, sums.priors if self.targets == "fisher" else None)
        errors = family.coded(xp.eye(self.num_classes)).T - along.means - self.bias
        return (sums.counts @ (errors**2).sum(1) + along.scatter[0].trace()) / sums.total_weight

    def _uses_sums(self, rows: AbstractRows | None, keywords: Mapping[str, Any]) -> bool:
        plain = self.use_bias and keywords["l1"] is None
        return plain and (rows is None or not rows.is_too_sparse)

    def _solve(
        self, rows: AbstractRows, options: Options, *, l2: Any, l1: Any, priors: Any = None
    ) -> Solution[Self]:
        family = SquaredError(self.num_classes, priors)
        if not self._uses_sums(rows, {"l1": l1}) or (rows.is_wide and xp.ndim(l2)):
            return self._by_iteration(rows, options, family, l2, l1)
        if rows.is_wide:
            return self._by_kernel(rows.densified().whole(), family, l2)
        sums = (
            target_sums(rows, family.targets) if rows.soft else class_sums(rows, self.num_classes)
        )
        return self._from_sums(sums, rows, l2=l2)

    def _from_sums(
        self, sums: Sums, rows: AbstractRows | None, *, l2: Any, l1: None = None, priors: Any = None
    ) -> Solution[Self]:
        # The squared error has no factor 1/2, so half of l2 joins the covariance.
        return self._regress(sums, whiten(rows, sums, Blend(1.0, l2 / 2), "solution"))

    def _regress(self, sums: Sums, whitening: Whitening) -> Solution[Self]:
        """`weight = cov(t, x) cov(x)^-1`, and the fit passes through the means."""
        center, means = sums.centred()
        counts, priors, outputs = sums.counts, sums.priors, len(self.bias)
        if sums.targets is None:
            coded = SquaredError(
                self.num_classes, priors if self.targets == "fisher" else None
            ).coded
            codes = coded(xp.eye(self.num_classes, dtype=means.dtype))
            mean, covariance = codes @ priors, coded(priors[:, None] * means)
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

    def _by_iteration(
        self, rows: AbstractRows, options: Options, family: SquaredError, l2: Any, l1: Any
    ) -> Solution[Self]:
        """By the convex minimiser. `family` is half the squared error, so halve the penalties."""
        l2, l1 = l2 / 2, None if l1 is None else l1 / 2
        half = linear.solve_convex(
            rows,
            options,
            Task(family, linear.as_point(self.weight, self.bias), l2, l1, use_bias=self.use_bias),
            lambda point: replace(self, weight=point[:, :-1], bias=point[:, -1]),
            lambda model: linear.mean_loss(rows, family, model.weight, model.bias, l2, l1),
        )
        return replace(half, loss=2 * half.loss)

    def _by_kernel(self, block: Block, family: SquaredError, l2: Any) -> Solution[Self]:
        """The same regression by its dual, for fewer rows than features."""
        rows, indicators = wide.centred(block, l2 > 0), linear.indicators(block, self.num_classes)
        coded = family.coded(indicators)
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
