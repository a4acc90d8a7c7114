"""Three spirals, which no line separates, come apart in the nonlinear discriminant space.

Writes spirals.png.
"""

import matplotlib.pyplot as plt
import numpy as np

import linjax as lj
from linjax import plot


def spirals(rows, seed):
    rng = np.random.default_rng(seed)
    y, radius = np.arange(rows) % 3, rng.uniform(0.1, 1, rows)
    angle = 2 * np.pi * (radius + y / 3)
    arms = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    return arms + rng.normal(0, 0.045, (rows, 2)), y


(X, y), (X_new, y_new) = spirals(900, seed=0), spirals(600, seed=1)

linear = lj.solve(lj.FisherDiscriminant(2, 3), X, y).model

basis = lj.RBF(X[:60], width=0.25)
classifier = lj.BasisExpansion(basis, lj.LogisticRegression(basis.out_features, 3))
nonlinear = lj.solve(lj.NonlinearDiscriminant(classifier), X, y, l2=1e-3).model

figure, axes = plt.subplots(1, 2, figsize=(11, 5), layout="constrained")
for ax, name, model in zip(axes, ["Linear", "Nonlinear"], [linear, nonlinear], strict=True):
    title = f"{name} discriminant: {np.mean(model.predict(X_new) == y_new):.0%} of new rows right"
    print(title)
    plot.projection(model, X_new, y_new, ax=ax).set_title(title)
figure.savefig("spirals.png", dpi=120)
