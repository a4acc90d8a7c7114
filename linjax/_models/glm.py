"""Generalised linear models: a response whose mean is a function of a linear predictor."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import equinox as eqx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._backend import xp
from .._core.model import AbstractModel, Options, replace, require_choice
from .._core.running import per_row
from .._core.solution import Solution
from .._data.design import project
from .._data.rows import AbstractRows, Block
from .._data.schema import NON_NEGATIVE, REALS, UNIT_INTERVAL, Schema
from .._numerics.guarded import positive_or_one
from . import linear
from .families import AbstractGLMFamily, Gaussian, Logit, Poisson, Probit

_FAMILIES = {
    "gaussian": (Gaussian(), REALS),
    "logit": (Logit(), UNIT_INTERVAL),
    "probit": (Probit(), UNIT_INTERVAL),
    "poisson": (Poisson(), NON_NEGATIVE),
}


class GLM(AbstractModel):
    """A generalised linear model, with the linear predictor `weight @ x + bias + offset`.

    The loss is the mean negative log-likelihood plus `l2/2 |weight|^2 + l1 |weight|_1`. `offset`,
    a keyword of the loss, is a known term for each row, such as the logarithm of its exposure.

    Args:
        in_features: The number of features.
        family: `"gaussian"` (the identity link, unit variance), `"logit"` or `"probit"` (responses
            in [0, 1]; weigh a proportion by its trials), or `"poisson"` (the log link).
        use_bias: Whether there is a bias. Without one it stays at zero.
        key: For a random starting point; without it the parameters are zero.

    Example:
        ```python
        model = lj.solve(lj.GLM(3, family="gaussian"), X[:, :3], X[:, 3]).model
        expected = model.predict(X[:, :3])
        ```
    """

    weight: Float[Array, "1 features"]
    bias: Float[Array, " 1"]
    family: Literal["gaussian", "logit", "probit", "poisson"] = eqx.field(static=True)
    use_bias: bool = eqx.field(static=True, default=True)

    _keywords: ClassVar[Mapping[str, Any]] = {"l2": 0.0, "l1": None, "offset": None}

    def __init__(
        self,
        in_features: int,
        *,
        family: Literal["gaussian", "logit", "probit", "poisson"],
        use_bias: bool = True,
        key: PRNGKeyArray | None = None,
    ) -> None:
        self.family = require_choice("family", family, tuple(_FAMILIES))
        self.weight, self.bias = linear.initial(in_features, 1, key)
        self.use_bias = bool(use_bias)

    @property
    def _family(self) -> AbstractGLMFamily:
        return _FAMILIES[self.family][0]

    @property
    def _schema(self) -> Schema:
        return Schema(self.weight.shape[-1], _FAMILIES[self.family][1], sparse=True)

    def _scores(self, x: Float[Array, "rows features"]) -> Float[Array, "rows 1"]:
        return project(self.weight, x).T + linear.used_bias(self)

    def __call__(
        self, x: Float[ArrayLike, "*batch features"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch 1"]:
        """The linear predictor, without an offset. `key` is unused."""
        return per_row(GLM._scores, self, x)

    def _mean(
        self, x: Float[Array, "rows features"], offset: Array | None = None
    ) -> Float[Array, " rows"]:
        return self._family.mean(self._scores(x)[:, 0] + (0 if offset is None else offset))

    def predict(
        self, X: Float[ArrayLike, "*batch features"], *, offset: ArrayLike | None = None
    ) -> Float[Array, "*batch"]:
        """The mean response."""
        return per_row(GLM._mean, self, X, offset=offset)

    def _loss(self, rows: AbstractRows, *, l2: Any, l1: Any) -> Float[Array, ""]:
        loss = linear.mean_loss(rows, self._family, self.weight, linear.used_bias(self), l2, l1)
        return loss + self._constant(rows)

    def _constant(self, rows: AbstractRows) -> Any:
        """The terms of the mean negative log-likelihood that no parameter changes."""
        if isinstance(constant := self._family.saturated(xp.zeros(1)), float):
            return constant
        total, count = rows.sum(_saturated, self._family)
        return total / positive_or_one(count)

    def _solve(self, rows: AbstractRows, options: Options, *, l2: Any, l1: Any) -> Solution[Self]:
        solution = linear.solve_convex(self, self._family, rows, options, l2, l1)
        return replace(solution, loss=solution.loss + self._constant(rows))


def _saturated(block: Block, family: AbstractGLMFamily) -> tuple[Array, Array]:
    return (family.saturated(block.y) * block.weight).sum(), block.weight.sum()
