"""One trial: a fit is within the documented error of the oracle's, or says truthfully why not.

`python -m differential.trial FIRST LAST`, from `tests/`, runs those seeds and counts the outcomes.
"""

import collections
import functools
import sys
import warnings

import numpy as np
import routes

import linjax as lj

from . import families, solvers
from .problems import SHAPES, draw

EPS = 2.0**-23
# Past this allowed error a problem is beyond float32, and a fit may say so.
BEYOND = 5e-3


def glm(family):
    return lambda width, _: lj.GLM(width, family=family)


def binary(problem):
    return problem.labels % 2


def amounts(problem):
    return np.exp(problem.predictor) * problem.rng.gamma(3, size=len(problem.X))


def counts(problem):
    return problem.rng.poisson(np.exp(problem.predictor))


CONVEX = {
    "least squares": (lambda d, _: lj.LeastSquaresClassifier(d, 2), families.SQUARES, binary),
    "logistic": (lambda d, _: lj.LogisticRegression(d, 2), families.LOGIT, binary),
    "softmax": (lj.LogisticRegression, families.Softmax(), lambda p: p.labels),
    "gaussian": (glm("gaussian"), families.GAUSSIAN, lambda p: p.labels - 0.5),
    "probit": (glm("probit"), families.PROBIT, binary),
    "poisson": (glm("poisson"), families.POISSON, counts),
    "gamma": (glm("gamma"), families.GAMMA, amounts),
    "Tweedie": (glm(lj.losses.tweedie(1.5)), families.TWEEDIE, counts),
    "squared hinge": (
        lambda d, _: lj.LinearClassifier(d, 2, row_loss=lj.losses.squared_hinge),
        families.HINGE,
        binary,
    ),
    "ordinal": (lj.OrdinalRegression, families.Ordinal(), lambda p: p.labels),
}
GAUSSIAN = {
    "Fisher": (lj.FisherDiscriminant, "lda", ["l2", "shrinkage"]),
    "LDA": (lj.LinearDiscriminantAnalysis, "lda", ["l2", "shrinkage"]),
    "QDA": (lj.QuadraticDiscriminantAnalysis, "qda", ["l2", "shrinkage", "pooling"]),
    "Gaussian Bayes": (lj.GaussianNaiveBayes, "naive", ["l2"]),
}
COUNTING = {"Bernoulli": lj.BernoulliNaiveBayes, "multinomial": lj.MultinomialNaiveBayes}
MODELS = [*CONVEX, *GAUSSIAN, *COUNTING]


def trial(seed, route, name=None, shape=None):
    """What came of it: "right", "separable" or "beyond float32". Anything else is an assertion."""
    problem, name = draw(seed, shape), name or MODELS[seed % len(MODELS)]
    rng, X, live = problem.rng, problem.X, problem.weight > 0
    y, keywords = problem.labels, {}

    def maybe(keyword, value):
        if rng.random() < 0.5:
            keywords[keyword] = float(np.float32(value))

    if name in CONVEX:
        name = "logistic" if (name, problem.classes) == ("softmax", 2) else name
        build, family, response = CONVEX[name]
        y = (
            np.float32(response(problem))
            if name in ("gamma", "Tweedie", "poisson")
            else response(problem)
        )
        maybe("l2", 10 ** rng.uniform(-5, 0))
        if name == "squared hinge":  # Without a ridge its minimiser need not be unique.
            keywords.setdefault("l2", 2.0**-10)
        if seed % 5 == 0:
            keywords["l1"] = float(np.float32(10 ** rng.uniform(-3, -1)))
        oracle = functools.partial(convex_answer, family)
    elif name in GAUSSIAN:
        build, kind, penalties = GAUSSIAN[name]
        for keyword in penalties:
            maybe(keyword, 10 ** rng.uniform(-4 if keyword == "l2" else -2, 0))
        oracle = lambda X, y, share, _, **k: solvers.gaussian(X, y, share, kind=kind, **k)  # noqa: E731
    else:
        build, bernoulli = COUNTING[name], name == "Bernoulli"
        X = np.where(live[:, None], np.digitize(X, np.quantile(X[live], [0.6, 0.8, 0.9])), X)
        X = np.minimum(X, 1) if bernoulli else X
        keywords["smoothing"] = 10 ** rng.uniform(-2, 1)

        def oracle(X, y, share, _, smoothing):
            smoothing /= problem.weight.sum(dtype=float)
            return solvers.counting(X, y, share, bernoulli=bernoulli, smoothing=smoothing)

    if route is routes.jit:  # The rows are narrowed on the way in; and 0 shares a program with l2.
        X, keywords = np.float32(X), ({} if name in COUNTING else {"l2": 0.0}) | keywords
    about = f"seed {seed}, {name}, {route.__name__}, {X.shape}, {keywords}, {problem.traits}"
    model = complaint = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            start = build(X.shape[1], problem.classes)
            model = route(start, X, y, sample_weight=problem.weight, **keywords).model
            complaint = str(caught[0].message) if caught else None
        except ValueError as error:
            complaint = str(error)

    X, y, share = X[live], y[live], np.float64(problem.weight[live])
    share /= share.sum()
    with np.errstate(all="ignore"):
        answer = oracle(np.float64(X), y, share, model, **keywords)
    if answer is None:
        assert "separable" in str(complaint), f"missed a separation ({complaint}): {about}"
        return "separable"
    spread = np.sqrt(share @ solvers.centred(np.float64(X), share) ** 2)
    offset = (np.abs(share @ X) / np.where(spread > 0, spread, np.inf)).max()
    # The manual's bounds, which grow with a row's distance, and the rounding of the row's terms.
    allowed = np.maximum(5e-5, 5e-6 * answer.distance) + 1e-7 * answer.condition * answer.distance
    allowed = allowed + 1e-6 * offset + 8 * EPS * np.asarray(answer.terms)
    if complaint is not None:
        honest = "too small" in complaint or "can't resolve" in complaint
        assert honest and np.max(allowed) > BEYOND, f"false alarm ({complaint[:40]}): {about}"  # noqa: PT018
        return "beyond float32"
    error = np.abs(predictions(name, model, X) - answer.predictions).max(1) / allowed
    assert error.max() <= 1, f"off by {error.max():.2g} times the bound: {about}"
    return "right"


def predictions(name, model, X):
    if name in ("probit", "cloglog"):
        return np.asarray(model.predict(X))[:, None]
    if name in ("least squares", "squared hinge") or isinstance(model, lj.GLM):
        return np.asarray(model(X))[:, -1:]
    return np.asarray(model.predict_proba(X))[:, name == "logistic" :]


def convex_answer(family, X, y, share, model, l2=0.0, l1=0.0):
    """The optimum, or None if there is none. With `l1`, the fit's signs are checked, not found."""
    y, Z = y if y.dtype.kind == "i" else np.float64(y), X - np.median(X, 0)
    design, outputs = family.design(Z, y)
    if not l2 and not l1:
        free, fixed = family.margins(design, y)
        if len(free) and solvers.is_separable(free, fixed):
            return None
    weights = np.arange(design.shape[2]) < outputs * X.shape[1]
    signs = np.zeros(len(weights))
    if l1 and model is not None:
        signs[weights] = np.sign(model.weight).ravel()
    active = ~weights | (signs != 0) | (l1 == 0)

    def derivatives(scores):
        return family.derivatives(scores, y)

    w = family.start(design, y).astype(float)
    arguments = (l2 * weights)[active], l1 * signs[active], w[active]
    w[active], root = solvers.newton(design[..., active], derivatives, share, *arguments)
    scores = design @ w
    if l1 and model is not None:
        _, first, second = derivatives(scores)
        gradient = np.einsum("n,ns,nsp->p", share, first, design)
        curvature = np.einsum("n,nsp,nst,ntp->p", share, design, second, design) + l2
        gain = np.where(active, l1 * (np.abs(w) - signs * w) * weights, 0)
        gain += np.where(
            active, 0, np.maximum(np.abs(gradient) - l1, 0) ** 2 / (curvature + 1e-300)
        )
        scores = scores if gain.sum() < 1e-6 else np.nan * scores
    values = family.predictions(Z, w, scores)
    weight = w[weights].reshape(outputs, -1).T
    if not l2 and not l1:  # Of the weights that give these scores, a fit has the shortest.
        shortest = np.linalg.lstsq(Z - Z.mean(0), (Z - Z.mean(0)) @ weight)[0]
        weight = np.maximum(np.abs(weight), np.abs(shortest))
    terms = (np.abs(X) @ np.abs(weight)).max(1)
    saturated = values.max(1) > 1 - 1e-9 if family.predictions(Z, w, 0 * scores).any() else False
    distance = np.sqrt(((design[..., active] @ solvers.inverse_root(root)) ** 2).mean((1, 2)))
    distance = np.where(saturated, 1, np.maximum(distance / np.median(distance), 1))
    return solvers.Answer(values, solvers.condition(root), np.where(saturated, 0, terms), distance)


def route_of(seed):
    """A tenth of the trials are traced."""
    turn = seed // len(MODELS) % 10
    if turn == 0:
        return {"route": routes.jit, "shape": SHAPES[seed // len(MODELS) // 10 % len(SHAPES)]}
    return {"route": routes.batches if turn <= 3 else routes.eager}


if __name__ == "__main__":
    outcomes = collections.Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            outcomes[trial(seed, **route_of(seed))] += 1
        except AssertionError as fault:
            outcomes["fault"] += 1
            print(fault, flush=True)
    print(dict(outcomes))
