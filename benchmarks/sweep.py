"""Every model and function on many shapes, summed up by a geometric mean and the slow cells."""

import dataclasses
import re
from collections import defaultdict
from functools import cache, partial
from statistics import geometric_mean

import jax
import numpy as np

from . import datasets, functions, models, traced
from .harness import Failure, Race, log, print_header, print_row, ratio

SHAPES = {
    "tiny": partial(datasets.synthetic, 120, 5, 3),
    "small": partial(datasets.synthetic, 2000, 21, 2, dtype=np.float64),
    "tall": partial(datasets.synthetic, 70_000, 13, 3, rare=True),
    "correlated": partial(datasets.synthetic, 15_000, 42, 4, correlated=True),
    "many classes": partial(datasets.synthetic, 6000, 24, 17),
    "squarish": partial(datasets.synthetic, 1500, 280, 3),
    "wide": partial(datasets.synthetic, 90, 3500, 4),
    "sparse": partial(datasets.documents, 12_000, 20_000, 4, length=30),
    "sparse and tall": partial(datasets.documents, 40_000, 300, 2, length=8),
}
ALL = list(SHAPES)
DENSE = ALL[:-2]
NARROW = ["tiny", "small", "tall", "correlated"]
FEW = ["tiny", "correlated"]


def glm(family, *shapes):
    return {f"GLM {family}": (partial(models.glm, family=family), shapes)}


# Models that share their code with another have fewer shapes, and different ones.
MODELS = {
    "Least squares": (models.least_squares, ALL),
    "Logistic": (models.logistic, ALL),
    "Lasso": (models.lasso, [*FEW, "tall", "squarish", "wide", "sparse"]),
    "Squared hinge": (models.squared_hinge, ["small", "tall", "many classes", "wide", "sparse"]),
    "Perceptron": (models.perceptron, ["tiny", "tall", "many classes", "wide", "sparse"]),
    "Fisher": (models.fisher, DENSE),
    "LDA": (models.lda, ["tiny", "tall", "many classes", "squarish", "wide"]),
    "QDA": (models.qda, [*NARROW, "many classes"]),
    "Gaussian naive Bayes": (models.gaussian_bayes, ["tiny", "tall", "many classes", "wide"]),
    "Bernoulli naive Bayes": (models.bernoulli_bayes, ["small", "tall", "wide", "sparse"]),
    "Multinomial naive Bayes": (models.multinomial_bayes, ["tiny", "squarish", *ALL[-2:]]),
    **glm("gaussian", "tiny", "correlated", "squarish", "sparse and tall"),
    **glm("logit", "small", "tall", "squarish"),
    **glm("probit", "tiny", "tall", "correlated"),
    **glm("cloglog", "small", "correlated"),
    **glm("poisson", "tiny", "tall", "squarish", "sparse and tall"),
    **glm("gamma", "small", "correlated"),
    **glm("tweedie", "tall", "sparse and tall"),
    **glm("negative binomial", "tiny", "correlated"),
    "Ordinal": (models.ordinal, ["tiny", "small", "many classes"]),
    "One-vs-rest": (partial(models.scheme, name="OneVsRest"), [*FEW, "many classes", "sparse"]),
    "One-vs-one": (partial(models.scheme, name="OneVsOne"), ["tiny", "tall", "many classes"]),
    "Multilabel": (partial(models.scheme, name="Multilabel"), ["tall", "squarish", "sparse"]),
    **{
        f"{basis} basis": (partial(models.expansion, basis=basis), ["small", "tall"])
        for basis in ("Polynomial", "RBF", "RandomFourier", "OneHot")
    },
    "Nonlinear discriminant": (models.nonlinear_discriminant, FEW),
    "Quantification II": (models.quantification_ii, ["small", "tall"]),
    "Quantification III": (models.quantification_iii, ["tiny", "tall"]),
    "Correspondence analysis": (models.correspondence, ["tiny", "squarish", "sparse and tall"]),
}
search = partial(functions.search, points=5)
FUNCTIONS = {
    "Your own loss": (traced.own_loss, FEW),
    "`train`": (traced.training, FEW),
    "`cross_validate`, logistic": (partial(search, name="LogisticRegression"), [*FEW, "sparse"]),
    "`cross_validate`, least squares": (partial(search, name="LeastSquaresClassifier"), FEW),
    "`cross_validate`, Fisher": (partial(search, name="FisherDiscriminant"), FEW),
    "`path`": (partial(functions.lasso_path, peers=["glum", "liblinear"], points=20), FEW),
    "`summary`": (functions.summaries, ["small", "tall"]),
    "`likelihood_ratio`": (partial(functions.summaries, models_compared=2), FEW),
    "`posterior`": (functions.posterior, ["small", "tall", "squarish"]),
    "`leave_one_out`": (functions.leave_one_out, ["tiny", "tall", "squarish", "wide"]),
    "`leverage`": (functions.leverage, ["small", "tall"]),
    "`hat_matrix`": (functions.hat_matrix, ["small"]),
    "`mean_difference`": (functions.mean_difference, ["tall"]),
    "`discriminant_analysis`": (functions.criterion, ["correlated"]),
    "`cross_coefficients`": (functions.cross_coefficients, ["squarish"]),
    "`deviations`": (functions.deviations, ["correlated"]),
}
# Compiling takes seconds, so under `jit` each model has one shape, and a few have a sparse one too.
JITTED = {name: (make, ["correlated"]) for name, (make, _) in MODELS.items()} | {
    "Ordinal": (models.ordinal, ["small"]),
    "Least squares": (models.least_squares, ["correlated", "sparse"]),
    "Logistic": (models.logistic, ["correlated", "sparse"]),
    "Multinomial naive Bayes": (models.multinomial_bayes, ["correlated", "sparse"]),
}


@cache
def load(shape):
    return SHAPES[shape]()


def with_jax_started(contender):
    """Starting JAX's back end takes longer than the whole of a small fit, and would hide it."""

    def prepare(X, y):
        jax.device_put(np.zeros(1))
        return X, y

    return dataclasses.replace(contender, prepare=prepare)


def first_calls(job, is_model):
    """Yield each route's name, with the fastest peer's time over linjax's."""
    race = Race(job, predicts=is_model, runs=1)
    ours = race.linjax(with_jax_started(job.ours))
    peers = [timing for timing, _ in race.peers(ours)]
    yield "fit" if is_model else "function", min(t.first for t in peers) / ours.first
    if is_model:
        yield "prediction", min(t.prediction for t in peers) / ours.prediction
    if job.estimator:
        yield "estimator", race.seconds(peers[0]) / race.seconds(race.linjax(job.estimator))


def sweep(jobs, only, time):
    """Print the summary of the cells that `time(name, job)` yields on each shape."""
    routes, slow, failed = defaultdict(list), defaultdict(list), []
    for name, (make, shapes) in jobs.items():
        for shape in (s for s in shapes if re.search(only, f"{name}, {s}", re.IGNORECASE)):
            log(f"\n{name}, {shape}")
            try:
                for route, value in time(name, make(*load(shape))):
                    log(f"  = {name}, {shape}, {route}: {ratio(value)}")
                    routes[route].append(value)
                    if value < 1:
                        slow[name].append((value, f"{shape} {route} {ratio(value)}"))
            except Failure as failure:
                log(f"  = {name}, {shape}: {failure}")
                failed.append(f"{name}, {shape} ({failure})")
    if len(routes) > 1:
        routes["**all**"] = [value for values in routes.values() for value in values]
    print_header("Route", "Cells", "Geometric mean", "Under 1x", "Lowest")
    for route, values in routes.items():
        under = sum(value < 1 for value in values)
        print_row(route, len(values), ratio(geometric_mean(values)), under, ratio(min(values)))
    if slow:
        print()
        print_header("Job", "Cells where a peer is faster")
        for name, cells in sorted(slow.items(), key=lambda item: min(item[1])):
            print_row(name, ", ".join(text for _, text in sorted(cells)))
    if failed:
        print(f"\nNot timed: {'; '.join(failed)}.")


def eagerly(only):
    sweep(MODELS | FUNCTIONS, only, lambda name, job: first_calls(job, name in MODELS))


def under_jit(only):
    compiling = {}

    def warm_calls(name, job):
        race = Race(traced.under_jit(job), warm=True, runs=0)
        ours = race.linjax(race.job.ours)
        compiling[ours.first] = name
        yield "warm fit", race.peers(ours)[0][0].warm / ours.warm

    sweep(JITTED, only, warm_calls)
    if compiling:
        middle, longest = np.median(list(compiling)), max(compiling)
        print(f"\nThe median first call takes {middle:.1f} s.", end=" ")
        print(f"The longest takes {longest:.1f} s ({compiling[longest]}).")
