"""Fits in batches, along grids and under derivatives."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import discriminant_analysis, linear_model, model_selection

import linjax as lj
from linjax import sklearn as estimators

from . import matches, objectives
from .datasets import synthetic
from .harness import Contender, Job


def many_fits():
    X, y = map(
        np.stack, zip(*(synthetic(200, 10, 2, seed=seed) for seed in range(1000)), strict=True)
    )
    batched = jax.jit(
        jax.vmap(lambda X, y: lj.solve(lj.LogisticRegression(10, 2), X, y, l2=1 / 200).model)
    )

    def objective(fits):
        if not isinstance(fits, list):
            fits = [jax.tree.map(lambda a, i=i: np.asarray(a)[i], fits) for i in range(len(X))]
        losses = (
            objectives.mean_loss(objectives.cross_entropy, *data, 1 / 200)
            for data in zip(X, y, strict=True)
        )
        return np.mean([loss(fit) for loss, fit in zip(losses, fits, strict=True)])

    def loop(solver, tol):
        make = functools.partial(linear_model.LogisticRegression, solver=solver, tol=tol)
        return [make().fit(*data) for data in zip(X, y, strict=True)]

    peers = (
        Contender(
            f"scikit-learn {solver}",
            [functools.partial(loop, solver, tol) for tol in (1e-3, 1e-5)],
            objective,
        )
        for solver in ("lbfgs", "newton-cholesky", "liblinear")
    )
    return [Contender("linjax", [lambda: batched(X, y)], objective), *peers]


def _search_data():
    X, y = synthetic(50_000, 50, 5)
    folds = np.arange(len(X)) % 5
    return X, y, folds, model_selection.PredefinedSplit(folds), np.logspace(-6, 0, 20)


def logistic_search():
    """The objective is the held-out loss, averaged over the whole grid."""
    X, y, folds, split, grid = _search_data()

    def ours():
        return lj.cross_validate(lj.LogisticRegression(50, 5), X, y, grid={"l2": grid}, folds=folds)

    def theirs(solver):
        return linear_model.LogisticRegressionCV(
            Cs=np.sort(1 / (grid * 40_000)),
            cv=split,
            solver=solver,
            scoring="neg_log_loss",
            use_legacy_attributes=False,
        ).fit(X, y)

    peers = (
        Contender(
            f"LogisticRegressionCV {s}",
            [functools.partial(theirs, s)],
            lambda fit: -np.mean(fit.scores_),
        )
        for s in ("lbfgs", "newton-cholesky")
    )
    return [Contender("linjax", [ours], lambda result: np.mean(result.loss)), *peers]


def closed_form_search(model):
    """The objective is the best held-out accuracy."""
    X, y, folds, split, grid = _search_data()
    if model is lj.LeastSquaresClassifier:
        keywords, peer, peer_grid = (
            {"l2": grid},
            linear_model.RidgeClassifier(),
            {"alpha": grid * 20_000},
        )
    else:
        keywords = peer_grid = {"shrinkage": grid}
        peer = discriminant_analysis.LinearDiscriminantAnalysis(solver="eigen")

    def ours():
        return lj.cross_validate(model(50, 5), X, y, grid=keywords, folds=folds)

    def theirs():
        return model_selection.GridSearchCV(peer, peer_grid, cv=split).fit(X, y)

    return [
        Contender("linjax", [ours], lambda result: np.mean(result.accuracy, 1).max()),
        Contender("GridSearchCV", [theirs], lambda fit: fit.best_score_),
    ]


def through_a_fit(model):
    """The gradient of a held-out loss with respect to the penalty and every feature."""
    X, y = synthetic(22_000, 50, 5)

    def held_out(X, l2):
        fitted = lj.solve(model(50, 5), X[:20_000], y[:20_000], l2=l2).model
        return fitted.loss(X[20_000:], y[20_000:])

    both, alone = jax.jit(jax.value_and_grad(held_out, (0, 1))), jax.jit(held_out)
    return [
        Contender("value and gradient", [lambda: both(X, 1e-3)], lambda result: result[0]),
        Contender("the fit alone", [lambda: alone(X, 1e-3)], float, compiles=True),
    ]


def episodes():
    rng = np.random.default_rng(0)
    support, query = rng.standard_normal((2, 64, 25, 1600), dtype=np.float32)
    y, l2 = np.arange(25) % 5, 0.1

    def by_linjax(X, query):
        return lj.solve(lj.LeastSquaresClassifier(1600, 5), X, y, l2=l2).model(query)

    def by_hand(X, query):
        center, targets = X.mean(0), jnp.eye(5)[y] - 0.2
        kernel = (X - center) @ (X - center).T + 25 * l2 / 2 * jnp.eye(25)
        dual = jax.scipy.linalg.solve(kernel, targets, assume_a="pos")
        return (query - center) @ ((X - center).T @ dual) + 0.2

    def contender(name, head):
        def loss(support, query):
            return ((jax.vmap(head)(support, query) - jnp.eye(5)[y]) ** 2).mean()

        both = jax.jit(jax.value_and_grad(loss, (0, 1)))
        data = functools.cache(lambda: jax.device_put((support, query)))
        return Contender(name, [lambda: both(*data())], lambda result: result[0], compiles=True)

    return [contender("linjax", by_linjax), contender("by hand in JAX", by_hand)]


def estimator(match, name):
    """The scikit-learn estimator against the core."""
    match = match(*synthetic(100_000, 100, 10))
    make = functools.partial(getattr(estimators, name), **match.keywords)
    ours = Contender("estimator", [lambda: make().fit(match.X, match.y).model_], match.objective)
    return [ours, dataclasses.replace(match.contenders()[0], compiles=True)]


JOBS = [
    Job("1,000 logistic fits of 200 x 10", 25, many_fits),
    Job("5 folds x 20 penalties, logistic", 5, logistic_search),
    Job(
        "5 folds x 20 penalties, least squares",
        50,
        lambda: closed_form_search(lj.LeastSquaresClassifier),
    ),
    Job("5 folds x 20 shrinkages, Fisher", 50, lambda: closed_form_search(lj.FisherDiscriminant)),
    Job("Gradient through a fit, logistic", 1 / 3, lambda: through_a_fit(lj.LogisticRegression)),
    Job(
        "Gradient through a fit, least squares",
        1 / 3,
        lambda: through_a_fit(lj.LeastSquaresClassifier),
    ),
    Job("Gradient through a fit, Fisher", 1 / 3, lambda: through_a_fit(lj.FisherDiscriminant)),
    Job("64 episodes of 25 x 1,600, with gradient", 1 / 1.5, episodes),
    Job("Estimator, logistic", 0.8, lambda: estimator(matches.logistic, "LogisticRegression")),
    Job("Estimator, Fisher", 0.8, lambda: estimator(matches.fisher, "FisherDiscriminant")),
]
