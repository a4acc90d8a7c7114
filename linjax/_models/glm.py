"""Generalised linear models: a response whose mean is a function of a linear predictor."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._convex.family import AbstractFamily
from .._core.loss import Loss, named
from .._core.model import require_choice
from .._core.running import per_row
from .._data.design import project
from .._data.rows import AbstractRows
from .._data.schema import REALS, Schema
from . import families, linear
from .convex import KEYWORDS, AbstractConvexModel
from .user_loss import UserLoss, keywords_of, require_function

_NAMED = {
    "gaussian": families.Gaussian,
    "logit": families.Logit,
    "probit": families.Probit,
    "cloglog": families.ComplementaryLogLog,
    "poisson": families.Poisson,
    "gamma": families.Gamma,
}
_WITH_PARAMETERS = {"tweedie": families.Tweedie, "negative_binomial": families.NegativeBinomial}


class GLM(AbstractConvexModel):
    """A generalised linear model, with the linear predictor `weight @ x + bias + offset`.

    The loss is the mean of the family's, as `lj.losses` gives it, plus
    `l2/2 |weight|^2 + l1 |weight|_1`. `offset`, a keyword of the loss, is a known term for each
    row, such as the logarithm of its exposure.

    Args:
        in_features: The number of features.
        family: `"gaussian"` (the identity link, unit variance); `"logit"`, `"probit"` or
            `"cloglog"` (responses in [0, 1]; weigh a proportion by its trials); or with the log
            link `"poisson"`, `"gamma"`, `lj.losses.tweedie(power)` or
            `lj.losses.negative_binomial(dispersion)`. Or a JAX function
            `f(predictor, y, **keywords)` that gives a loss for each row: its keywords come from
            `solve`, and `predict` then gives the predictor.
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
    family: str | Callable[..., Array] = eqx.field(static=True)
    use_bias: bool = eqx.field(static=True, default=True)

    def __init__(
        self,
        in_features: int,
        *,
        family: str | Callable[..., Array],
        use_bias: bool = True,
        key: PRNGKeyArray | None = None,
    ) -> None:
        self.family = _read_family(family)
        self.weight, self.bias = linear.initial(in_features, 1, key)
        self.use_bias = bool(use_bias)

    @property
    def _family(self) -> Any:
        """The built-in family, or None for a user's function."""
        if isinstance(self.family, Loss):
            return _WITH_PARAMETERS[self.family.name](*self.family.parameters)
        return _NAMED[self.family]() if isinstance(self.family, str) else None

    def _family_for(self, rows: AbstractRows, keywords: Mapping[str, Any]) -> AbstractFamily:
        return self._family or UserLoss.of(self.family, None, rows, keywords)

    @property
    def _schema(self) -> Schema:
        response = self._family.loss.response if self._family else REALS
        return Schema(self.weight.shape[-1], response, sparse=True)

    @property
    def _keywords(self) -> Mapping[str, Any]:
        return KEYWORDS if self._family else keywords_of(self.family)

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
        predictor = self._scores(x)[:, 0] + (0 if offset is None else offset)
        return self._family.mean(predictor) if self._family else predictor

    def predict(
        self, X: Float[ArrayLike, "*batch features"], *, offset: ArrayLike | None = None
    ) -> Float[Array, "*batch"]:
        """The mean response."""
        return per_row(GLM._mean, self, X, offset=offset)


def _read_family(family: Any) -> Any:
    """A built-in family's name, a built-in loss that has a parameter, or a user's function."""
    for name in _WITH_PARAMETERS:
        if family == name or family is named(name):
            raise ValueError(f"{name} needs its parameter: use family=lj.losses.{name}(1.5).")
    if not callable(family):
        return require_choice("family", family, tuple(_NAMED))
    if not isinstance(family, Loss):
        return require_function("family", family)
    if family.response is None:
        raise TypeError(f"{family} is a loss of classes. Give it to LinearClassifier(row_loss=).")
    if any(isinstance(value, Tracer) for value in family.parameters):
        raise TypeError(
            "A family is a fixed part of the model. To trace its parameter, make that a keyword: "
            f"family=lambda a, y, value: lj.losses.{family.name}(value)(a, y)."
        )
    return family if family.parameters else family.name
