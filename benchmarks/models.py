"""For each model, a function from the data to a job: the same fit by linjax and by its peers.

The penalty is scikit-learn's default wherever a peer has one.
"""

import dataclasses
import importlib.util
import types
from functools import partial

import glum
import jax
import numpy as np
import pandas as pd
import prince
import statsmodels.api as sm
from scipy import sparse
from sklearn import base, discriminant_analysis, linear_model, naive_bayes, svm
from sklearn.kernel_approximation import RBFSampler
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, PolynomialFeatures
from statsmodels.miscmodels.ordinal_model import OrderedModel

import linjax as lj
import linjax.sklearn

from . import objectives
from .harness import TOLERANCES, Contender, Job
from .objectives import DISPERSION, TWEEDIE_POWER, mean_loss

# scikit-learn-intelex is built for x86 only.
INTELEX = importlib.util.find_spec("sklearnex") and importlib.import_module(
    "sklearnex.linear_model"
)
# Past this many parameters, a solver that factorises the Hessian is never the fastest.
HESSIAN_LIMIT = 2000


def direct(name, make, **options):
    return Contender(name, lambda X, y: make(**options).fit(X, y))


def iterative(name, make, **options):
    return Contender(name, lambda X, y, tol: make(tol=tol, **options).fit(X, y), TOLERANCES)


def solving(make, **keywords):
    """linjax's contender. Making the model is part of the call."""
    return Contender("linjax", lambda X, y: lj.solve(make(), X, y, **keywords).model)


def classifier(name, X, y, peers, objective=None, *, options=None, **keywords):
    """The job of the linjax classifier `name`, whose constructor takes `options`."""
    make = partial(getattr(lj, name), X.shape[1], int(y.max()) + 1, **options or {})
    estimator = direct("linjax.sklearn", getattr(lj.sklearn, name), **options or {}, **keywords)
    return Job(X, y, solving(make, **keywords), peers, objective, estimator)


def last_class(y):
    return (y == y.max()).astype(int)


# Convex models


def by_glum(family, alpha, **options):
    def fit(X, y, tol):
        make = partial(glum.GeneralizedLinearRegressor, family=family, alpha=alpha, **options)
        return make(gradient_tol=tol).fit(X, y)

    return Contender("glum", fit, TOLERANCES)


def logistic_solvers(X, classes, *, l1=False):
    """scikit-learn's, but for the slow `sag` and `saga`, and Intel's. Each takes `C` and `tol`."""
    solvers = ["lbfgs", "newton-cg"]
    if X.shape[1] * classes <= HESSIAN_LIMIT:
        solvers.insert(0, "newton-cholesky")
    else:
        solvers.reverse()
    make = partial(linear_model.LogisticRegression, max_iter=5000, l1_ratio=float(l1))
    makers = {} if l1 else {f"scikit-learn {s}": partial(make, solver=s) for s in solvers}
    if INTELEX and not l1 and not sparse.issparse(X):
        makers["intelex lbfgs"] = partial(INTELEX.LogisticRegression, max_iter=5000)
    if classes == 2:  # liblinear penalises the bias, unless its column is large.
        makers["liblinear"] = partial(make, solver="liblinear", intercept_scaling=100 if l1 else 10)
    return makers


def logistic(X, y, C=1):
    l2, classes = 1 / (C * len(y)), y.max() + 1
    peers = [iterative(name, make, C=C) for name, make in logistic_solvers(X, classes).items()]
    if classes == 2 and X.shape[1] <= HESSIAN_LIMIT:
        peers.append(by_glum("binomial", l2))
    objective = mean_loss(objectives.cross_entropy, X, y, l2)
    return classifier("LogisticRegression", X, y, peers, objective, l2=l2)


def strongest_l1(X, y):
    """The least `l1` that zeroes every weight of a logistic fit."""
    return float(np.abs((y - y.mean()) @ X).max() / len(y))


def lasso(X, y, C=None):
    """Two classes, by default at a twentieth of the penalty that zeroes every weight."""
    y = last_class(y)
    l1 = 1 / (C * len(y)) if C else strongest_l1(X, y) / 20
    solvers = logistic_solvers(X, 2, l1=True).items()
    peers = [iterative(name, make, C=1 / (l1 * len(y))) for name, make in solvers]
    if X.shape[1] <= HESSIAN_LIMIT:
        peers.insert(0, by_glum("binomial", l1, l1_ratio=1))
    objective = mean_loss(objectives.cross_entropy, X, y, l1=l1)
    return classifier("LogisticRegression", X, y, peers, objective, l1=l1)


def least_squares(X, y):
    l2, outputs = 2 / len(y), y.max() + 1 if y.max() > 1 else 1
    peers = [
        iterative(f"RidgeClassifier {solver}", linear_model.RidgeClassifier, solver=solver)
        for solver in ("lsqr", "sparse_cg")
    ]
    if not sparse.issparse(X):
        peers.insert(0, direct("RidgeClassifier", linear_model.RidgeClassifier))
    if INTELEX and not sparse.issparse(X) and X.shape[1] < len(y):

        def coded(X, y):
            wanted = objectives.targets(y, outputs).astype(X.dtype)
            return X, wanted if outputs > 1 else 2 * wanted - 1

        peers.insert(1, dataclasses.replace(direct("intelex Ridge", INTELEX.Ridge), prepare=coded))
    objective = mean_loss(objectives.squared_error, X, y, l2)
    return classifier("LeastSquaresClassifier", X, y, peers, objective, l2=l2)


def squared_hinge(X, y):
    make = partial(svm.LinearSVC, intercept_scaling=10, max_iter=10_000)
    peers = [iterative("LinearSVC primal", make, dual=False)]
    if X.shape[1] > len(y):
        peers += [
            dataclasses.replace(
                iterative("LinearSVC dual", make, dual=True, intercept_scaling=scaling),
                tolerances=(1e-1, 1e-2, 1e-3),
            )
            for scaling in (1, 10)
        ]
    objective = mean_loss(objectives.squared_hinge, X, y, 1 / len(y))
    options = {"row_loss": lj.losses.squared_hinge}
    return classifier("LinearClassifier", X, y, peers, objective, options=options, l2=1 / len(y))


def by_statsmodels(make, method):
    """`make(X, y)` is a model whose parameters are the weights, then the bias or thresholds."""

    def fit(X, y, tol):
        model, width = make(X, y), X.shape[1]
        stop = {"newton": {"tol": tol}, "lbfgs": {"pgtol": tol, "factr": 10}}[method]
        result = model.fit(method=method, maxiter=1000, disp=0, skip_hessian=True, **stop)
        weight, rest = np.split(result.params, [width])
        if isinstance(model, OrderedModel):
            edges = model.transform_threshold_params(result.params)[1:-1]
            return types.SimpleNamespace(weight=weight, thresholds=edges, predict=result.predict)
        return types.SimpleNamespace(
            weight=weight, bias=rest, predict=lambda X: result.predict(with_ones(X))
        )

    return Contender(f"statsmodels {method}", fit, TOLERANCES, dtypes=["float64"])


def with_ones(X):
    return sm.add_constant(X, prepend=False, has_constant="add")


def response(X, family):
    """Draws from a family, around a linear predictor of standard deviation one half."""
    rng = np.random.default_rng(0)
    predictor = X @ rng.standard_normal(X.shape[1], X.dtype)
    predictor = ((predictor - predictor.mean()) / predictor.std() / 2).clip(-3, 3)
    mean, noise = np.exp(predictor), rng.gamma(2, 0.5, len(predictor))
    return {
        "gaussian": predictor + rng.standard_normal(len(mean)),
        "poisson": rng.poisson(mean),
        "gamma": mean * noise,
        "tweedie": rng.poisson(mean) * noise,
        "negative binomial": rng.poisson(mean * noise),
    }.get(family, rng.random(len(mean)) < mean / (1 + mean)).astype(X.dtype)


def glm(X, y, family):
    """The probit is unpenalised, as its only peer is."""
    y, l2 = response(X, family), 0.0 if family == "probit" else 1 / len(y)
    narrow, ours = X.shape[1] <= HESSIAN_LIMIT, family
    if family == "tweedie":
        ours = lj.losses.tweedie(TWEEDIE_POWER)
    elif family == "negative binomial":
        ours = lj.losses.negative_binomial(DISPERSION)

    peers = []
    if family == "gaussian":
        peers = [iterative("Ridge lsqr", linear_model.Ridge, solver="lsqr")]
        if not sparse.issparse(X):
            peers.insert(0, direct("Ridge", linear_model.Ridge))
            peers += [direct("intelex Ridge", INTELEX.Ridge)] if INTELEX and narrow else []
    elif family == "logit":
        peers = [iterative(name, make) for name, make in logistic_solvers(X, 2).items()]
    elif family == "probit":
        probit = lambda X, y: sm.Probit(y, with_ones(X), check_rank=False)  # noqa: E731
        peers = [by_statsmodels(probit, method) for method in ("newton", "lbfgs")]
    elif power := {"poisson": 1, "tweedie": TWEEDIE_POWER, "gamma": 2}.get(family):
        make = partial(linear_model.TweedieRegressor, power=power)
        make = {1: linear_model.PoissonRegressor, 2: linear_model.GammaRegressor}.get(power, make)
        peers = [
            iterative(f"scikit-learn {solver}", make, solver=solver, alpha=l2, max_iter=5000)
            for solver in ["newton-cholesky"] * narrow + ["lbfgs"]
        ]
    in_glum = {
        "logit": {"family": "binomial"},
        "cloglog": {"family": "binomial", "link": "cloglog"},
        "tweedie": {"family": glum.TweedieDistribution(TWEEDIE_POWER)},
        "negative binomial": {"family": glum.NegativeBinomialDistribution(DISPERSION)},
    }.get(family, {"family": family})
    if narrow and family != "probit":
        peers.append(by_glum(alpha=l2, **in_glum))

    deviance = objectives.DEVIANCES[family]
    objective = mean_loss(lambda scores, y: deviance(scores[:, 0], y), X, y.astype(float), l2)
    estimator = direct("linjax.sklearn", lj.sklearn.GLM, family=ours, l2=l2)
    ours = solving(partial(lj.GLM, X.shape[1], family=ours), l2=l2)
    return Job(X, y, ours, peers, objective, estimator)


def ordinal(X, y):
    """Unpenalised, with the quartiles of a noisy linear function as its classes."""
    latent = response(X, "gaussian")
    y = np.digitize(latent, np.quantile(latent, [0.25, 0.5, 0.75]))
    make = lambda X, y: OrderedModel(y, X, distr="logit", hasconst=False)  # noqa: E731
    peers, objective = [by_statsmodels(make, "lbfgs")], objectives.ordinal_cross_entropy(X, y)
    return classifier("OrdinalRegression", X, y, peers, objective)


class Member(base.ClassifierMixin, base.BaseEstimator):
    """A logistic fit that sets `C` from its own rows, so that every pair has the same `l2`."""

    def __init__(self, make, tol, l2):
        self.make, self.tol, self.l2 = make, tol, l2

    def fit(self, X, y):
        self.model_ = self.make(tol=self.tol, C=1 / (self.l2 * len(y))).fit(X, y)
        self.classes_ = self.model_.classes_
        return self

    def decision_function(self, X):
        return self.model_.decision_function(X)

    def predict(self, X):
        return self.model_.predict(X)


def scheme(X, y, name):
    """Logistic members, under the scheme `name`. Multilabel's labels are the indicators of `y`."""
    l2, count = 1 / len(y), int(y.max()) + 1
    theirs, objective = OneVsOneClassifier, objectives.pair_cross_entropy(X, y, l2)
    if name != "OneVsOne":
        y = objectives.targets(y, count).astype(int) if name == "Multilabel" else y
        theirs = MultiOutputClassifier if name == "Multilabel" else OneVsRestClassifier
        objective = mean_loss(objectives.binary_cross_entropy, X, y, l2)
    peers = [
        iterative(solver, lambda tol, make=make: theirs(Member(make, tol, l2)))
        for solver, make in logistic_solvers(X, 2).items()
    ]
    ours = solving(lambda: getattr(lj, name)(lj.LogisticRegression(X.shape[1], 2), count), l2=l2)
    member = lj.sklearn.LogisticRegression(l2=l2)
    estimator = direct("linjax.sklearn", getattr(lj.sklearn, name), estimator=member)
    return Job(X, y, ours, peers, objective, estimator)


# Closed forms, and the perceptron


def discriminant(X, y, name):
    """Fisher's discriminant is set against the solvers that give its axes, which lsqr doesn't."""
    solvers = ["lsqr"] * (name != "FisherDiscriminant") + ["eigen", "svd"]
    make = discriminant_analysis.LinearDiscriminantAnalysis
    peers = [
        direct(f"scikit-learn {solver}", make, solver=solver)
        for solver in (solvers if X.shape[1] < len(y) else ["svd"])
    ]
    return classifier(name, X, y, peers)


fisher = partial(discriminant, name="FisherDiscriminant")
lda = partial(discriminant, name="LinearDiscriminantAnalysis")


def qda(X, y):
    make = discriminant_analysis.QuadraticDiscriminantAnalysis
    peers = [direct(f"scikit-learn {s}", make, solver=s) for s in ("eigen", "svd")]
    return classifier("QuadraticDiscriminantAnalysis", X, y, peers)


def gaussian_bayes(X, y):
    return classifier("GaussianNaiveBayes", X, y, [direct("scikit-learn", naive_bayes.GaussianNB)])


def bernoulli_bayes(X, y):
    peer = direct("scikit-learn", naive_bayes.BernoulliNB, binarize=None)
    return classifier("BernoulliNaiveBayes", (X > 0).astype(X.dtype), y, [peer])


def multinomial_bayes(X, y):
    peer = direct("scikit-learn", naive_bayes.MultinomialNB)
    return classifier("MultinomialNaiveBayes", abs(X), y, [peer])


def perceptron(X, y):
    """Five epochs."""
    make = partial(linear_model.Perceptron, max_iter=5, tol=None)
    peers = [direct("scikit-learn", make), direct("scikit-learn n_jobs=-1", make, n_jobs=-1)]
    return classifier("Perceptron", X, y, peers, max_steps=5)


# Bases and categories


def codes(X):
    """Each column as an item of four levels."""
    return (X[..., None] > np.quantile(X, [0.2, 0.5, 0.8], axis=0).T).sum(-1)


def expansion(X, y, basis):
    """Least squares on a basis of the first 12 columns."""
    X, classes = np.ascontiguousarray(X[:, :12]), int(y.max()) + 1
    X, width = codes(X) if basis == "OneHot" else X, X.shape[1]
    ours, theirs = {
        "Polynomial": (lambda: lj.Polynomial(width, 2), PolynomialFeatures(include_bias=False)),
        "RBF": (
            lambda: lj.RBF(X[:100], 4.0),
            FunctionTransformer(lambda rows: rbf_kernel(rows, X[:100].astype(rows.dtype), 1 / 32)),
        ),
        "RandomFourier": (
            lambda: lj.RandomFourier(width, 100, width=4.0, key=jax.random.key(0)),
            RBFSampler(gamma=1 / 32, n_components=100),
        ),
        "OneHot": (lambda: lj.OneHot((4,) * width), OneHotEncoder(sparse_output=False)),
    }[basis]

    def make():
        basis = ours()
        return lj.BasisExpansion(basis, lj.LeastSquaresClassifier(basis.out_features, classes))

    peer = direct("scikit-learn", lambda: make_pipeline(theirs, linear_model.RidgeClassifier()))
    return Job(X, y, solving(make, l2=2 / len(y)), [peer])


def transforming(contender, method="transform"):
    return dataclasses.replace(contender, predict=lambda fit, X: getattr(fit, method)(X))


def nonlinear_discriminant(X, y):
    """Fisher's axes of naive Bayes' probabilities, less the last, which the others determine."""

    def theirs(X, y):
        bayes = naive_bayes.GaussianNB().fit(X, y)
        axes = discriminant_analysis.LinearDiscriminantAnalysis()
        axes.fit(bayes.predict_proba(X)[:, :-1], y)
        return lambda X: axes.transform(bayes.predict_proba(X)[:, :-1])

    bayes = partial(lj.GaussianNaiveBayes, X.shape[1], int(y.max()) + 1)
    ours = transforming(solving(lambda: lj.NonlinearDiscriminant(bayes())))
    return Job(X, y, ours, [transforming(Contender("scikit-learn", theirs), "__call__")])


def quantification_ii(X, y):
    def pipeline(solver):
        encoder = OneHotEncoder(drop="first", sparse_output=False, dtype=np.float32)
        return make_pipeline(encoder, discriminant_analysis.LinearDiscriminantAnalysis(solver))

    peers = [direct(f"scikit-learn {s}", pipeline, solver=s) for s in ("eigen", "svd")]
    ours = solving(partial(lj.QuantificationII, (4,) * X.shape[1], int(y.max()) + 1))
    return Job(
        codes(X), y, ours, peers, None, direct("linjax.sklearn", lj.sklearn.QuantificationII)
    )


def _two_axes(X, name, sizes, method, theirs, as_frame):
    ours = transforming(solving(partial(getattr(lj, name), *sizes, num_components=2)), method)
    estimator = transforming(direct("linjax.sklearn", getattr(lj.sklearn, name), num_components=2))
    peer = transforming(direct("prince", theirs, n_components=2), "row_coordinates")
    peer = dataclasses.replace(peer, prepare=lambda X, y: (as_frame(X), y))
    return Job(X, None, ours, [peer], None, estimator)


def quantification_iii(X, y):
    def as_frame(X):
        return pd.DataFrame(X).astype("category")

    levels = [(4,) * X.shape[1]]
    return _two_axes(codes(X), "QuantificationIII", levels, "transform", prince.MCA, as_frame)


def counts(X):
    """A table that is the larger where `X` is, sparse if `X` is."""
    return X.sign() if sparse.issparse(X) else np.ceil(np.exp(X / X.std()))


def correspondence(X, y):
    def as_frame(X):
        return pd.DataFrame(X[:, X.sum(0) > 0].toarray() if sparse.issparse(X) else X)

    name = "CorrespondenceAnalysis"
    return _two_axes(counts(X), name, X.shape, "row_coordinates", prince.CA, as_frame)
