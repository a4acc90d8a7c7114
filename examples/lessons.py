"""The classic lessons of linear classification, on one sheet: writes lessons.png.

Each lesson is a pair of pictures, titled with the share of the rows that the model gets right.
"""

import equinox as eqx
import jax
import matplotlib.pyplot as plt
import numpy as np

import linjax as lj
from linjax import plot


def clouds(centers, shapes, rows=60):
    """A Gaussian class at each center: unit noise times its shape, or times one for all."""
    y = np.repeat(np.arange(len(centers)), rows)
    shapes = np.broadcast_to(shapes, (len(centers), 2, 2))
    noise = np.random.default_rng(0).normal(size=(len(y), 2))
    return np.array(centers)[y] + np.einsum("ni,nij->nj", noise, shapes[y]), y


def show(ax, title, model, X, y):
    """Draw a model's regions, and report its accuracy."""
    accuracy = np.mean(np.asarray(model.predict(X)) == y)
    plot.decision_regions(model, X, y, ax=ax)
    ax.get_legend().remove()
    ax.set(title=f"{title}: {accuracy:.0%}", xticks=[], yticks=[])
    print(f"  {title}: {accuracy:.0%} of the rows right")


def fit_and_show(ax, title, model, X, y, **keywords):
    show(ax, title, lj.solve(model, X, y, **keywords).model, X, y)


def draw(ax, line, style):
    """Add a `Hyperplane` to a picture, within the limits that it has."""
    normal = np.asarray(line.normal)
    point = float(line.offset) * normal
    ax.set_autoscale_on(False)
    ax.axline(point, point + normal[::-1] * [1, -1], color="0.2", linewidth=1, linestyle=style)


def least_squares(left, right):
    """Least squares is pulled by outliers, and masks a middle class"""
    X, y = clouds([[-1, 1], [1, -1]], [[0.8, 0.8], [-0.3, 0.3]])
    X[-15:] = X[-15:] / 2 + [9, -4]
    fit_and_show(left, "Outliers", lj.LeastSquaresClassifier(2, 2), X, y)
    logistic = lj.solve(lj.LogisticRegression(2, 2), X, y, l2=1e-3).model
    draw(left, logistic.boundary(), "--")
    X, y = clouds([[-3, -3], [0, 0], [3, 3]], [[0.9, -0.9], [0.4, 0.4]])
    fit_and_show(right, "Masking", lj.LeastSquaresClassifier(2, 3), X, y)
    logistic = lj.solve(lj.LogisticRegression(2, 3), X, y, l2=1e-3).model
    draw(right, logistic.boundary(0, 1), "--")
    draw(right, logistic.boundary(1, 2), "--")
    left.legend(left.lines, ["logistic regression"], loc="lower left")


def spread(left, right):
    """The best direction allows for the spread"""
    X, y = clouds([[-1, 0], [1, 0]], [[1.2, 1.0], [-0.2, 0.25]])
    direction = np.asarray(lj.mean_difference(X, y))[None]
    by_means = eqx.tree_at(
        lambda model: (model.weight, model.bias),
        lj.LeastSquaresClassifier(2, 2),
        (direction, -direction @ X.mean(0)),
    )
    show(left, "Difference of means", by_means, X, y)
    fit_and_show(right, "Fisher", lj.FisherDiscriminant(2, 2), X, y)


@jax.jit
def perceptron_update(model, x, label):
    """The classical rule: a gradient step of length 1 on one misclassified row."""
    gradient = jax.grad(lambda model: model.loss(x[None], label[None]))(model)
    return jax.tree.map(lambda parameter, slope: parameter - slope, model, gradient)


def perceptron(left, right):
    """Each mistake (ringed) turns the perceptron's boundary"""
    X, y = clouds([[0.1, 0.9], [0.9, 0.1]], [[0.8, 0.5], [-0.12, 0.2]], rows=15)
    models, mistakes = [lj.Perceptron(2, 2)], []
    while (wrong := np.flatnonzero(np.asarray(models[-1](X))[:, 1] * (2 * y - 1) <= 0)).size:
        mistakes.append(wrong[0])
        models.append(perceptron_update(models[-1], X[wrong[0]], y[wrong[0]]))
    show(left, "After 2 updates", models[2], X, y)
    show(right, f"After {len(mistakes)} updates", models[-1], X, y)
    left.scatter(*X[mistakes[:2]].T, s=150, facecolors="none", edgecolors="black")
    right.scatter(*X[mistakes].T, s=150, facecolors="none", edgecolors="black")
    for model in models[1:-1]:
        draw(right, model.boundary(), ":")


def undecided(left, right):
    """Two-class votes leave regions undecided (hatched)"""
    thirds = 2 * np.pi * np.arange(3) / 3
    turns = np.array([[np.cos(thirds), np.sin(thirds)], [-np.sin(thirds), np.cos(thirds)]])
    turns = turns.transpose(2, 0, 1)
    X, y = clouds([0, 2] @ turns, [[0.75, 0.6], [-0.12, 0.15]] @ turns)
    member = lj.FisherDiscriminant(2, 2)
    fit_and_show(left, "One against the rest", lj.OneVsRest(member, 3), X, y)
    fit_and_show(right, "One against one", lj.OneVsOne(member, 3), X, y)


def covariances(left, right):
    """Unequal covariances bend the boundary"""
    X, y = clouds([[0, 0], [2.2, 0]], [[[1.6, 0], [0, 1.6]], [[0.7, 0], [0, 0.45]]])
    fit_and_show(left, "Linear discriminant", lj.LinearDiscriminantAnalysis(2, 2), X, y)
    fit_and_show(right, "Quadratic discriminant", lj.QuadraticDiscriminantAnalysis(2, 2), X, y)


def bases(left, right):
    """A line in the space of basis functions is a curve here"""
    rng = np.random.default_rng(0)
    y, turn = np.arange(200) % 2, rng.uniform(0.6, 2.6 * np.pi, 200)
    angle = turn + np.pi * y
    X = turn[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1) + rng.normal(0, 0.35, (200, 2))
    expanded = lj.BasisExpansion(lj.RBF(X[:60], 2.0), lj.LeastSquaresClassifier(60, 2))
    fit_and_show(left, "Raw features", lj.LeastSquaresClassifier(2, 2), X, y)
    fit_and_show(right, "Radial basis functions", expanded, X, y, l2=1e-3)


def main():
    sheet = plt.figure(figsize=(13, 10), layout="constrained")
    lessons = [least_squares, spread, perceptron, undecided, covariances, bases]
    for lesson, panel in zip(
        lessons, sheet.subfigures(3, 2, wspace=0.04, hspace=0.04).flat, strict=True
    ):
        print(lesson.__doc__)
        panel.suptitle(lesson.__doc__, fontweight="bold")
        lesson(*panel.subplots(1, 2))
    sheet.savefig("lessons.png", dpi=110)


if __name__ == "__main__":
    main()
