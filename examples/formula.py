"""From a formula to a table: does an insurance plan change a person's visits to a doctor?"""

from formulaic import model_matrix
from statsmodels.datasets import randhie

import linjax as lj

people = randhie.load_pandas().data
people["health"] = people.hlthg + 2 * people.hlthf + 3 * people.hlthp  # 0 is excellent, 3 poor.
family = lj.losses.negative_binomial(1.3)


def fitted(formula):
    y, X = model_matrix(formula, people)
    X = X.drop(columns="Intercept")  # The model has a bias of its own.
    return lj.summary(lj.solve(lj.GLM(X.shape[1], family=family), X, y).model, X, y)


health = "mdvis ~ disea + physlm + C(health)"
table = fitted(f"{health} + lncoins * idp")
print(table)

test = lj.likelihood_ratio(fitted(health), table)
print(f"\nThe plan adds {test.statistic:.1f} on {test.freedom} parameters: p = {test.p_value:.1e}")
print(table.to_frame().sort_values("p_value").head(3)[["coef", "lower", "upper"]])
