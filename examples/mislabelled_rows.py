"""Find mislabelled rows by the gradient of a validation loss with respect to their weights.

A row whose weight raises the loss on trusted rows is suspect. One fit and its gradient rank every
row, where leaving each one out would take a fit apiece.
"""

import jax
import numpy as np
from sklearn.datasets import load_digits

import linjax as lj

rng = np.random.default_rng(0)
X, y = load_digits(return_X_y=True)
train, trusted, test = np.split(rng.permutation(len(X)), [800, 1300])
X = X / 16

wrong = rng.permutation(len(train)) < 160
labels = np.where(wrong, (y[train] + rng.integers(1, 10, len(train))) % 10, y[train])


def fit(weight):
    model = lj.LogisticRegression(64, 10)
    return lj.solve(model, X[train], labels, sample_weight=weight, l2=1e-3).model


everything = np.ones(len(train))
harm = jax.grad(lambda weight: fit(weight).loss(X[trusted], y[trusted]))(everything)

print(f"{wrong.sum()} of {len(train)} training labels are wrong.")
print("Rows dropped              Wrong labels among them  Test accuracy")
for name, dropped in {
    "none": [],
    "160 at random": rng.permutation(len(train))[:160],
    "160 of largest gradient": np.argsort(harm)[-160:],
    "the 160 wrong ones": np.flatnonzero(wrong),
}.items():
    model = fit(~np.isin(np.arange(len(train)), dropped))
    print(f"{name:25} {wrong[dropped].sum():<24} {np.mean(model.predict(X[test]) == y[test]):.1%}")
