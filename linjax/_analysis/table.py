"""`Summary`: the table of a fit's coefficients, for a terminal and for a notebook."""

import dataclasses
import html
import math

import numpy as np
from jaxtyping import Float

Coefficients = Float[np.ndarray, "*classes terms"]

# What the exponential of a coefficient is, in the families where it is something.
RATIOS = {"logit": "odds ratio", "softmax": "odds ratio", "poisson": "rate ratio"}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """A fit's coefficients, bias first, and their uncertainty, in NumPy arrays. Print it.

    For more than two classes the arrays have a row for each of classes 1 to `K - 1`, against
    class 0. A coefficient that the data don't identify is NaN throughout.

    Attributes:
        names: `"bias"`, then the features' names.
        coef: The coefficients.
        stderr: Their standard errors.
        z: `coef / stderr`.
        p_value: The two-sided probability of so large a `z`, if the coefficient were 0.
        interval: The 95% confidence intervals, with the two ends on a last axis.
        odds_ratio: `exp(coef)`, a rate ratio in the Poisson family. NaN for Gaussian and probit.
        deviance: Twice the log-likelihood that a parameter for each row would gain. In the Gaussian
            family, the residual sum of squares.
        aic: `2 parameters - 2 log-likelihood`. The Gaussian's variance counts as a parameter.
        family: `"softmax"`, or a `GLM` family.
        robust: Whether the standard errors are the sandwich's.
        total_weight: The number of rows, each counted by its weight.
        freedom: The degrees of freedom of Student's t, which `z` follows where a variance was
            estimated. Otherwise it is infinite, and `z` is normal.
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

    def _caption(self) -> str:
        errors = ", robust standard errors" if self.robust else ""
        return (
            f"{self.family.capitalize()} model, {self.total_weight:,.10g} rows{errors}: "
            f"deviance {self.deviance:.6g}, AIC {self.aic:.6g}"
        )

    def _cells(self) -> list[list[str]]:
        """The header, then the lines. A line of one cell is a heading."""
        columns = {
            "coef": (self.coef, ".5g"),
            "stderr": (self.stderr, ".4g"),
            "z" if math.isinf(self.freedom) else "t": (self.z, ".2f"),
            "p value": (self.p_value, ".3g"),
            "2.5%": (self.interval[..., 0], ".4g"),
            "97.5%": (self.interval[..., 1], ".4g"),
        }
        if self.family in RATIOS:
            columns[RATIOS[self.family]] = (self.odds_ratio, ".4g")
        lines = [["", *columns]]
        for index in np.ndindex(self.coef.shape):
            if len(index) == 2 and index[1] == 0:
                lines.append([f"class {index[0] + 1} against class 0"])
            numbers = [format(values[index], style) for values, style in columns.values()]
            if np.isnan(self.coef[index]):
                numbers = ["not identified"] + [""] * (len(numbers) - 1)
            lines.append([_visible(self.names[index[-1]]), *numbers])
        return lines

    def __repr__(self) -> str:
        lines = self._cells()
        columns = zip(*(line for line in lines if len(line) > 1), strict=True)
        first, *widths = (max(map(len, column)) for column in columns)
        text = (
            "  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in lines
        )
        return "\n".join([self._caption(), *map(str.rstrip, text)])

    def _repr_html_(self) -> str:
        header, *lines = ([html.escape(cell) for cell in line] for line in self._cells())

        def row(name: str, numbers: list[str]) -> str:
            span = "" if numbers else f' colspan="{len(header)}"'
            cells = "".join(f"<td>{number}</td>" for number in numbers)
            return f'<tr><th style="text-align: left"{span}>{name}</th>{cells}</tr>'

        # The classes keep a notebook from reading the dollar signs in names as mathematics.
        return (
            f'<table class="tex2jax_ignore mathjax_ignore"><caption>{self._caption()}</caption>'
            f"<thead><tr>{''.join(f'<th>{cell}</th>' for cell in header)}</tr></thead>"
            f"<tbody>{''.join(row(name, numbers) for name, *numbers in lines)}</tbody></table>"
        )


def _visible(name: str) -> str:
    """A name with its control characters spelt out, so that they can't break the table."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in name)
