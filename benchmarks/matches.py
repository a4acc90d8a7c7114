"""For each model, the same fit by linjax and by every peer that offers it."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable

import glum
import numpy as np
import statsmodels.api as sm
from sklearn import base, discriminant_analysis, linear_model, multiclass, naive_bayes

import linjax as lj

from . import objectives
from .harness import Contender

# scikit-learn-intelex is built for x86 only.
INTELEX = importlib.util.find_spec("sklearnex") and importlib.import_module(
    "sklearnex.linear_model"
)
TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6, 1e-8)


@dataclasses.dataclass
class Match:
    """A linjax model with its keywords, the peers that make the same fit, and the data."""

    model: Callable
    keywords: dict
    objective: Callable
    peers: list[Contender]
    X: np.ndarray
    y: np.ndarray

    def contenders(self):
        def fit():
            return lj.solve(self.model(), self.X, self.y, **self.keywords).model

        return [Contender("linjax", [fit], self.objective), *self.peers]


def direct(name, make, X, y, objective, counts=True):
    return Contender(name, [lambda: make().fit(X, y)], objective, counts)


def iterative(name, make, X, y, objective):
    return Contender(name, [lambda tol=tol: make(tol).fit(X, y) for tol in TOLERANCES], objective)


def sized(model, X, y):
    return functools.partial(model, X.shape[1], int(y.max()) + 1)


def _logistic_makers(strength, classes, features, *, l1=False):
    """Each applicable solver, as a function of its tolerance."""

    def maker(module, solver):
        options = {"C": 1 / strength, "solver": solver, "l1_ratio": float(l1), "max_iter": 5000}
        return lambda tol: module.LogisticRegression(tol=tol, **options)

    solvers = ["saga"] if l1 else ["lbfgs", "newton-cholesky", "newton-cg", "sag", "saga"]
    if classes * features > 4000 and not l1:  # Its Hessian alone would take minutes.
        solvers.remove("newton-cholesky")
    if classes == 2:
        solvers.insert(0 if l1 else 3, "liblinear")
    makers = {"intelex lbfgs": maker(INTELEX, "lbfgs")} if INTELEX and not l1 else {}
    return makers | {f"scikit-learn {solver}": maker(linear_model, solver) for solver in solvers}


def _glum(family, alpha, l1_ratio=0, **options):
    return lambda tol: glum.GeneralizedLinearRegressor(
        family=family, alpha=alpha, l1_ratio=l1_ratio, gradient_tol=tol, **options
    )


def logistic(X, y, l1=0.0):
    """With `l2 = 1/n`, which is scikit-learn's default; or with `l1` alone."""
    classes, l2 = y.max() + 1, 0.0 if l1 else 1 / len(X)
    objective = objectives.mean_loss(objectives.cross_entropy, X, y, l2, l1)
    makers = _logistic_makers((l1 or l2) * len(X), classes, X.shape[1], l1=bool(l1))
    if classes == 2:
        makers["glum"] = _glum("binomial", l1 or l2, float(bool(l1)))
    peers = [iterative(name, make, X, y, objective) for name, make in makers.items()]
    return Match(sized(lj.LogisticRegression, X, y), {"l2": l2, "l1": l1}, objective, peers, X, y)


def least_squares(X, y, *, against_intelex=False):
    """With RidgeClassifier's default `alpha=1`, which is `l2 = 2/n`."""
    l2, many = 2 / len(X), y.max() > 1
    objective = objectives.mean_loss(objectives.squared_error, X, y, l2)
    signed = objectives.mean_loss(objectives.signed_squared_error, X, y, l2 / 4 if many else l2)
    peers = [direct("RidgeClassifier", linear_model.RidgeClassifier, X, y, signed)]
    for solver in ("lsqr", "sparse_cg"):
        make = functools.partial(linear_model.RidgeClassifier, solver=solver)
        peers.append(
            iterative(f"RidgeClassifier {solver}", lambda t, m=make: m(tol=t), X, y, signed)
        )
    if INTELEX:

        def ridge():
            targets = np.eye(y.max() + 1, dtype=X.dtype)[y] if many else (2 * y - 1).astype(X.dtype)
            return INTELEX.Ridge().fit(X, targets)

        peers.append(Contender("intelex Ridge", [ridge], objective, against_intelex))
    return Match(sized(lj.LeastSquaresClassifier, X, y), {"l2": l2}, objective, peers, X, y)


def _discriminant(model, X, y, solvers):
    objective, make = objectives.log_loss(X, y), discriminant_analysis.LinearDiscriminantAnalysis
    solvers = ["svd"] if len(X) < 2 * X.shape[1] else solvers
    peers = [
        direct(f"scikit-learn {s}", functools.partial(make, s), X, y, objective) for s in solvers
    ]
    return Match(sized(model, X, y), {}, objective, peers, X, y)


def fisher(X, y):
    """Against the solvers that give the axes, which lsqr doesn't."""
    return _discriminant(lj.FisherDiscriminant, X, y, ["eigen", "svd"])


def lda(X, y):
    return _discriminant(lj.LinearDiscriminantAnalysis, X, y, ["lsqr", "eigen", "svd"])


def _closed_form(model, peers, X, y):
    objective = objectives.log_loss(X, y)
    peers = [
        direct(f"scikit-learn {name}".strip(), make, X, y, objective)
        for name, make in peers.items()
    ]
    return Match(sized(model, X, y), {}, objective, peers, X, y)


def qda(X, y):
    make = discriminant_analysis.QuadraticDiscriminantAnalysis
    peers = {solver: functools.partial(make, solver=solver) for solver in ("eigen", "svd")}
    return _closed_form(lj.QuadraticDiscriminantAnalysis, peers, X, y)


def gaussian_nb(X, y):
    return _closed_form(lj.GaussianNaiveBayes, {"": naive_bayes.GaussianNB}, X, y)


def bernoulli_nb(X, y):
    binary = (X.mean(0) < X).astype(X.dtype)
    peers = {"": functools.partial(naive_bayes.BernoulliNB, binarize=None)}
    return _closed_form(lj.BernoulliNaiveBayes, peers, binary, y)


def perceptron(X, y):
    objective = objectives.error_rate(X, y)
    make = functools.partial(linear_model.Perceptron, max_iter=5, tol=None)
    peers = [direct("scikit-learn", make, X, y, objective)]
    if y.max() > 1:
        peers.append(direct("scikit-learn n_jobs=-1", lambda: make(n_jobs=-1), X, y, objective))
    return Match(sized(lj.Perceptron, X, y), {"max_steps": 5}, objective, peers, X, y)


class _Probit:
    def __init__(self, method, tol):
        self.options = {"method": method, "tol" if method == "newton" else "pgtol": tol}

    def fit(self, X, y):
        model = sm.Probit(y, sm.add_constant(X), check_rank=False)
        self.result = model.fit(disp=0, skip_hessian=True, **self.options)
        self.intercept_, self.coef_ = self.result.params[0], self.result.params[1:]
        return self

    def predict(self, X):
        return self.result.predict(sm.add_constant(X))


def glm(X, y, family):
    """Unpenalised. A binary response is whether the class is the last; others are drawn afresh."""
    rng = np.random.default_rng(0)
    predictor = (
        (X - X.mean(0)) @ (rng.standard_normal(X.shape[1]) / X.std(0) / X.shape[1] ** 0.5) / 2
    )
    y = {
        "gaussian": (predictor + rng.standard_normal(len(X))).astype(X.dtype),
        "poisson": rng.poisson(np.exp(predictor.clip(-3, 3))).astype(X.dtype),
    }.get(family, (y == y.max()).astype(int))
    objective, peers = objectives.mean_loss(objectives.GLM_LOSSES[family], X, y), []
    if family == "gaussian":
        modules = {"intelex": INTELEX, "scikit-learn": linear_model}
        peers = [
            direct(name, m.LinearRegression, X, y, objective) for name, m in modules.items() if m
        ]
        makers = {"glum": _glum("normal", 0)}
    elif family == "logit":
        makers = _logistic_makers(1e-30, 2, X.shape[1]) | {"glum": _glum("binomial", 0)}
    elif family == "probit":
        makers = {f"statsmodels {m}": functools.partial(_Probit, m) for m in ("lbfgs", "newton")}
    else:
        makers = {
            f"scikit-learn {s}": lambda tol, s=s: linear_model.PoissonRegressor(
                alpha=0, solver=s, tol=tol, max_iter=1000
            )
            for s in ("lbfgs", "newton-cholesky")
        } | {"glum": _glum("poisson", 0)}
    peers += [iterative(name, make, X, y, objective) for name, make in makers.items()]
    return Match(lambda: lj.GLM(X.shape[1], family=family), {}, objective, peers, X, y)


class _Member(base.ClassifierMixin, base.BaseEstimator):
    """A peer that sets `C` from its own rows, so that every member has the same `l2`."""

    def __init__(self, make, tol):
        self.make, self.tol = make, tol

    def fit(self, X, y):
        self.peer_ = self.make(self.tol)
        self.peer_.C /= len(X)
        self.peer_.fit(X, y)
        self.classes_ = self.peer_.classes_
        self.coef_, self.intercept_ = self.peer_.coef_, self.peer_.intercept_
        return self

    def decision_function(self, X):
        return self.peer_.decision_function(X)

    def predict(self, X):
        return self.peer_.predict(X)


def _scheme(ours, theirs, X, y, l2, objective):
    peers = [
        iterative(name, lambda tol, make=make: theirs(_Member(make, tol)), X, y, objective)
        for name, make in _logistic_makers(l2, 2, X.shape[1]).items()
    ]
    classes = int(y.max()) + 1
    return Match(
        lambda: ours(lj.LogisticRegression(X.shape[1], 2), classes),
        {"l2": l2},
        objective,
        peers,
        X,
        y,
    )


def one_vs_rest(X, y):
    l2 = 1 / len(X)
    objective = objectives.mean_loss(objectives.rest_cross_entropy, X, y, l2)
    return _scheme(lj.OneVsRest, multiclass.OneVsRestClassifier, X, y, l2, objective)


def one_vs_one(X, y):
    l2 = 1 / len(X)
    objective = objectives.pair_cross_entropy(X, y, l2)
    return _scheme(lj.OneVsOne, multiclass.OneVsOneClassifier, X, y, l2, objective)


MODELS = {
    "Least squares": functools.partial(least_squares, against_intelex=True),
    "Fisher": fisher,
    "Logistic": logistic,
    "Perceptron": perceptron,
    "LDA": lda,
    "QDA": qda,
    "Gaussian NB": gaussian_nb,
    "Bernoulli NB": bernoulli_nb,
    **{f"GLM {family}": functools.partial(glm, family=family) for family in objectives.GLM_LOSSES},
    "One-vs-rest": one_vs_rest,
    "One-vs-one": one_vs_one,
}
