"""`Summary`, the table of a fit's coefficients; and the test that compares two of them."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Float

from .._display import Table

Coefficients = Float[np.ndarray, "*classes terms"]

# What the exponential of a coefficient is, in the families where it is something.
RATIOS = {
    **dict.fromkeys(("logit", "softmax", "ordinal"), "odds ratio"),
    **dict.fromkeys(("poisson", "negative_binomial"), "rate ratio"),
    **dict.fromkeys(("gamma", "tweedie"), "mean ratio"),
    "cloglog": "hazard ratio",
}
# A deviance has a rounding error of less than this share.
_ROUNDING = 1e-9


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """A fit's coefficients, bias first, and their uncertainty, in NumPy arrays. Print it.

    For more than two classes the arrays have a row for each of classes 1 to `K - 1`, against
    class 0. A coefficient that the data don't identify is NaN throughout.

    Attributes:
        names: `"bias"` if there is one, or the thresholds; then the features' names.
        coef: The coefficients.
        stderr: Their standard errors.
        z: `coef / stderr`.
        p_value: The two-sided probability of so large a `z`, if the coefficient were 0.
        interval: The confidence intervals, with the two ends on a last axis.
        odds_ratio: `exp(coef)`; or the ratio of means or hazards. NaN for Gaussian and probit.
        deviance: Twice the log-likelihood that a parameter for each row would gain, at a dispersion
            of 1. In the Gaussian family, the residual sum of squares.
        aic: `2 parameters - 2 log_likelihood`.
        family: `"softmax"`, `"ordinal"`, or a `GLM` family.
        robust: Whether the standard errors are the sandwich's.
        total_weight: The number of rows, each counted by its weight.
        freedom: The degrees of freedom of Student's t, which `z` follows in the Gaussian family.
            Otherwise it is infinite, and `z` is normal.
        covariance: Of `coef.ravel()`.
        log_likelihood: At the fit.
        null_deviance: The deviance of a fit of the bias alone, with the same offsets.
        dispersion: Pearson's estimate, in a family that has one; else 1.
        parameters: How many the data identify. An estimated dispersion counts.
        level: The probability that an interval covers its coefficient.
        clusters: How many clusters the errors allow for, or None.
        classes: The labels of a classifier's classes.
    """

    names: tuple[str, ...]
    coef: Coefficients
    stderr: Coefficients
    z: Coefficients
    p_value: Coefficients
    interval: Float[np.ndarray, "*classes terms 2"]
    odds_ratio: Coefficients
    deviance: float
    aic: float
    family: str
    robust: bool
    total_weight: float
    freedom: float
    covariance: Float[np.ndarray, "coefficients coefficients"] | None = None
    log_likelihood: float = math.nan
    null_deviance: float = math.nan
    dispersion: float = 1.0
    parameters: int = 0
    level: float = 0.95
    clusters: int | None = None
    classes: tuple[Any, ...] | None = None
    _parameter: float | None = None
    """The family's own, such as the Tweedie power."""
    _intercepts: int = 1
    """How many of the `names` come before those of the features."""

    def to_frame(self) -> Any:
        """The table as a pandas frame, indexed by name; past two classes, by class and name."""
        import pandas

        index = pandas.Index(self.names, name="term")
        if self.coef.ndim == 2:
            index = pandas.MultiIndex.from_product(
                [self._labels[1:], index], names=["class", "term"]
            )
        columns = {"coef": self.coef, "stderr": self.stderr, "z": self.z, "p_value": self.p_value}
        columns |= {"lower": self.interval[..., 0], "upper": self.interval[..., 1]}
        if self.family in RATIOS:
            columns["odds_ratio"] = self.odds_ratio
        return pandas.DataFrame({name: a.ravel() for name, a in columns.items()}, index)

    @property
    def _labels(self) -> tuple[Any, ...]:
        return self.classes or tuple(range(len(np.atleast_2d(self.coef)) + 1))

    def _caption(self) -> str:
        name = self.family.capitalize().replace("_", " ")
        name += "" if self._parameter is None else f" ({self._parameter:g})"
        parts = [f"{name} model", f"{self.total_weight:,.10g} rows"]
        if self.family == "logit" and self._labels != (0, 1):
            parts[0] += f" of {self._labels[1]} against {self._labels[0]}"
        if self.clusters is not None:
            parts.append(f"errors robust to {self.clusters:,} clusters")
        elif self.robust:
            parts.append("robust standard errors")
        dispersion = f", dispersion {self.dispersion:.4g}" * (self.dispersion != 1)
        return f"{', '.join(parts)}: deviance {self.deviance:.6g}, AIC {self.aic:.6g}{dispersion}"

    def _table(self) -> Table:
        columns = {
            "coef": (self.coef, ".5g"),
            "stderr": (self.stderr, ".4g"),
            "z" if math.isinf(self.freedom) else "t": (self.z, ".2f"),
            "p value": (self.p_value, ".3g"),
            f"{50 - 50 * self.level:.6g}%": (self.interval[..., 0], ".4g"),
            f"{50 + 50 * self.level:.10g}%": (self.interval[..., 1], ".4g"),
        }
        if self.family in RATIOS:
            columns[RATIOS[self.family]] = (self.odds_ratio, ".4g")
        lines = [["", *columns]]
        for index in np.ndindex(self.coef.shape):
            if len(index) == 2 and index[1] == 0:
                lines.append(
                    [f"class {self._labels[index[0] + 1]} against class {self._labels[0]}"]
                )
            numbers = [format(values[index], style) for values, style in columns.values()]
            if np.isnan(self.coef[index]):
                numbers = ["not identified"] + [""] * (len(numbers) - 1)
            lines.append([self.names[index[-1]], *numbers])
        return Table(self._caption(), lines)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


class LikelihoodRatio(NamedTuple):
    """The test of a model against a larger one.

    Attributes:
        statistic: Twice the log-likelihood that the larger model gains.
        freedom: How many more parameters it has.
        p_value: The chi-squared probability of so large a statistic, if the smaller model is true.
    """

    statistic: float
    freedom: int
    p_value: float


def likelihood_ratio(smaller: Summary, larger: Summary) -> LikelihoodRatio:
    """Test a fit against one that contains it: the same rows and family, with more features.

    In the gamma and Tweedie families, the statistic is the fall in deviance over the larger
    model's dispersion.

    Raises:
        ValueError: If the summaries show that the models are not nested, or have robust errors.

    Example:
        ```python
        def fitted(x):
            model = lj.solve(lj.LogisticRegression(x.shape[1], 2), x, y == 1).model
            return lj.summary(model, x, y == 1)

        p_value = lj.likelihood_ratio(fitted(X[:, :2]), fitted(X)).p_value
        ```
    """
    if not (isinstance(smaller, Summary) and isinstance(larger, Summary)):
        raise TypeError("likelihood_ratio compares two results of summary.")
    if smaller.robust or larger.robust:
        raise ValueError(
            "The likelihood ratio is chi-squared only if the rows are independent and follow the "
            "family, which robust errors doubt. Use their z tests, or summaries without them."
        )
    if len({(table.family, table._parameter, table._labels) for table in (smaller, larger)}) > 1:
        raise ValueError("The models must be of one family, with the same classes.")
    if not math.isclose(smaller.total_weight, larger.total_weight, rel_tol=_ROUNDING):
        raise ValueError(
            f"The models must be fitted to the same rows, but have {smaller.total_weight:,.10g} "
            f"and {larger.total_weight:,.10g}. Drop the rows with missing values from both."
        )
    freedom, fall = larger.parameters - smaller.parameters, smaller.deviance - larger.deviance
    if freedom < 1 or fall < -_ROUNDING * larger.null_deviance:
        raise ValueError(
            f"The second model must contain the first, but it has {larger.parameters} parameters "
            f"and deviance {larger.deviance:.6g}, against {smaller.parameters} and "
            f"{smaller.deviance:.6g}."
        )
    if larger.family == "gaussian":
        statistic = max(2 * (larger.log_likelihood - smaller.log_likelihood), 0.0)
    else:
        statistic = max(fall, 0.0) / larger.dispersion
    return LikelihoodRatio(statistic, freedom, float(scipy.special.chdtrc(freedom, statistic)))
