"""Jobs that are more than one fit: searches, paths and inference."""

import dataclasses
import importlib.util
import itertools
import sys
from functools import partial

import glum
import numpy as np
import scipy.linalg
import scipy.optimize
import skglm
import statsmodels.api as sm
from scipy import sparse, special
from sklearn import discriminant_analysis, feature_selection, linear_model, model_selection

import linjax as lj

from . import models, objectives
from .harness import TOLERANCES, Contender, Job
from .models import last_class, with_ones

FOLDS = 5


def search(X, y, name, points=20):
    """Cross-validation along a grid, and the fit at its best point."""
    folds, grid = np.arange(len(y)) % FOLDS, np.logspace(-5, 0, points)
    split, rows = model_selection.PredefinedSplit(folds), len(y) * (FOLDS - 1) / FOLDS
    keyword = "shrinkage" if name == "FisherDiscriminant" else "l2"

    def ours(X, y):
        model = getattr(lj, name)(X.shape[1], int(y.max()) + 1)
        return lj.cross_validate(model, X, y, grid={keyword: grid}, folds=folds)

    if name == "LogisticRegression":
        make = partial(linear_model.LogisticRegressionCV, cv=split, scoring="neg_log_loss")
        make = partial(make, Cs=np.sort(1 / (grid * rows)), use_legacy_attributes=False)
        solvers = ["lbfgs", "newton-cg" if X.shape[1] > 500 else "newton-cholesky"]
        peers = [models.direct(f"LogisticRegressionCV {s}", make, solver=s) for s in solvers]
    else:
        estimator, values = linear_model.RidgeClassifier(), {"alpha": grid * rows / 2}
        if keyword == "shrinkage":
            estimator = discriminant_analysis.LinearDiscriminantAnalysis(solver="eigen")
            values = {"shrinkage": grid}
        make = partial(model_selection.GridSearchCV, estimator, values, cv=split)
        peers = [models.direct("GridSearchCV", make)]
    return Job(X, y, Contender("linjax", ours), peers)


def elimination(X, y):
    """scikit-learn's `RFE`, down to half the features, around each library's logistic fit."""

    def around(name, estimator):
        return models.direct(name, feature_selection.RFE, estimator=estimator)

    solvers = models.logistic_solvers(X, y.max() + 1).items()
    peers = [around(name, make()) for name, make in solvers]
    return Job(X, y, around("linjax", lj.sklearn.LogisticRegression(l2=1 / len(y))), peers)


# The lasso


def by_skglm(X, y, penalties):
    """A fit at each penalty, from the last. Numba compiles here, outside skglm's time."""

    def fit(X, y, tol):
        model, fits = skglm.SparseLogisticRegression(tol=tol, max_iter=100, warm_start=True), []
        for model.alpha in penalties:
            fits.append(objectives.parameters(model.fit(X, y)))
        return fits

    def by_columns(X, y):
        return X.tocsc() if sparse.issparse(X) else np.asfortranarray(X), y

    fit(*by_columns(X[:50].astype(float), np.arange(50) % 2), 1e-4)
    return Contender("skglm", fit, TOLERANCES, prepare=by_columns, dtypes=["float64"])


def lasso(X, y, C):
    job = models.lasso(X, y, C)
    return dataclasses.replace(job, peers=[*job.peers, by_skglm(X, y, [1 / (C * len(y))])])


def lasso_path(X, y, peers=("glum",), points=100):
    """Two classes, down to a hundredth of the first penalty. The objective is the path's mean."""
    y = last_class(y)
    penalties = models.strongest_l1(X, y) * np.logspace(0, -2, points)

    def ours(X, y):
        return lj.path(lj.LogisticRegression(X.shape[1], 2), X, y, l1=penalties).model

    def by_glum(X, y, tol):
        make = partial(glum.GeneralizedLinearRegressor, family="binomial", l1_ratio=1)
        fit = make(alpha=penalties.tolist(), alpha_search=True, gradient_tol=tol).fit(X, y)
        return fit.coef_path_, fit.intercept_path_

    def by_adelie(X, y, tol):
        options = {"early_exit": False, "progress_bar": False, "tol": tol, "irls_tol": tol}
        adelie = sys.modules["adelie"]
        family = adelie.glm.binomial(y.astype(X.dtype))
        fit = adelie.grpnet(X, family, lmda_path=penalties.astype(X.dtype), **options)
        return fit.betas.toarray(), fit.intercepts

    def by_liblinear(X, y, tol):
        make = models.logistic_solvers(X, 2, l1=True)["liblinear"]
        return [make(C=1 / (l1 * len(y)), tol=tol).fit(X, y) for l1 in penalties]

    def objective(fit):
        weight, bias = objectives.parameters(fit)
        losses = objectives.binary_cross_entropy(X @ weight.T + bias, y[:, None])
        return losses.mean() + penalties @ np.abs(weight).sum(1) / points

    def with_adelie(X, y):
        importlib.import_module("adelie")  # In the parent, this makes forks hang in OpenMP.
        return np.asfortranarray(X), y

    makers = {
        "glum": lambda: Contender("glum", by_glum, TOLERANCES),
        "liblinear": lambda: Contender("liblinear", by_liblinear, TOLERANCES),
        "skglm": lambda: by_skglm(X, y, penalties),
        "adelie": lambda: Contender("adelie", by_adelie, TOLERANCES[2:], prepare=with_adelie),
    }
    if "adelie" in peers and not importlib.util.find_spec("adelie"):
        raise FileNotFoundError("adelie is not installed")
    return Job(X, y, Contender("linjax", ours), [makers[name]() for name in peers], objective)


# Inference


def summaries(X, y, models_compared=1):
    """Nested logistic fits with their standard errors, each tested against the one before."""
    widths = [X.shape[1] * (i + 1) // models_compared for i in range(models_compared)]

    def ours(X, y):
        fits = [lj.solve(lj.LogisticRegression(d, 2), X[:, :d], y).model for d in widths]
        tables = [lj.summary(fit, X[:, :d], y) for fit, d in zip(fits, widths, strict=True)]
        return [t.stderr for t in tables], list(map(lj.likelihood_ratio, tables, tables[1:]))

    def theirs(X, y):
        fits = [sm.Logit(y, with_ones(X[:, :d]), check_rank=False).fit(disp=0) for d in widths]
        tests = [
            special.chdtrc(len(b.params) - len(a.params), 2 * (b.llf - a.llf))
            for a, b in itertools.pairwise(fits)
        ]
        return [(fit.bse, fit.pvalues, fit.llf) for fit in fits], tests

    return Job(X, last_class(y), Contender("linjax", ours), [Contender("statsmodels", theirs)])


def posterior(X, y):
    """A two-class fit and its Laplace covariance."""
    l2 = 1 / len(y)

    def ours(X, y):
        model = lj.solve(lj.LogisticRegression(X.shape[1], 2), X, y, l2=l2).model
        return lj.posterior(model, X, y, l2=l2).covariance

    def theirs(X, y, make):
        rooted = with_ones(X) * np.sqrt(make().fit(X, y).predict_proba(X).prod(1))[:, None]
        return np.linalg.inv(rooted.T @ rooted + np.diag(np.arange(X.shape[1] + 1) < X.shape[1]))

    solvers = models.logistic_solvers(X, 2).items()
    peers = [Contender(f"{name} and NumPy", partial(theirs, make=make)) for name, make in solvers]
    return Job(X, last_class(y), Contender("linjax", ours), peers)


def leave_one_out(X, y):
    """Of least squares."""

    def ours(X, y):
        model = lj.LeastSquaresClassifier(X.shape[1], int(y.max()) + 1)
        return lj.leave_one_out(model, X, y, l2=2 / len(y))

    make = partial(linear_model.RidgeClassifierCV, alphas=[1.0], store_cv_results=True)
    return Job(X, y, Contender("linjax", ours), [models.direct("RidgeClassifierCV", make)])


def logistic_leave_one_out(X, y):
    """Beside refits by linjax, whose fits of this size are the fastest."""
    l2 = 1 / len(y)

    def ours(X, y):
        return lj.leave_one_out(lj.LogisticRegression(X.shape[1], 2), X, y, l2=l2)

    def refits(X, y):
        fit = lj.sklearn.LogisticRegression(l2=l2).fit
        others = (np.arange(len(y)) != i for i in range(len(y)))
        return [fit(X[rows], y[rows]).decision_function(X[~rows]) for rows in others]

    peer = Contender("linjax, refitted for each row", refits, dtypes=["float32"])
    return Job(X, y, Contender("linjax", ours), [peer])


# Functions that no other library has, beside their formulas in NumPy, which check nothing


def _by_hand(X, y, ours, theirs):
    return Job(X, y, Contender("linjax", ours), [Contender("NumPy by hand", theirs)])


def _basis(X):
    return scipy.linalg.qr(with_ones(X), mode="economic", overwrite_a=True)[0]


def leverage(X, y):
    return _by_hand(X, y, lambda X, y: lj.leverage(X), lambda X, y: (_basis(X) ** 2).sum(1))


def hat_matrix(X, y):
    return _by_hand(X, y, lambda X, y: lj.hat_matrix(X), lambda X, y: (Q := _basis(X)) @ Q.T)


def mean_difference(X, y):
    def theirs(X, y):
        gap = X[y == 1].mean(0) - X[y == 0].mean(0)
        return gap / np.linalg.norm(gap)

    return _by_hand(X, last_class(y), lj.mean_difference, theirs)


def cross_coefficients(X, y):
    def theirs(table, y):
        return (table / table.sum(0)) @ table.T / table.sum()

    return _by_hand(models.counts(X), y, lambda table, y: lj.cross_coefficients(table), theirs)


def deviations(X, y):
    def theirs(table, y):
        return table / table.sum(0) / (table.sum(1, keepdims=True) / table.sum()) - 1

    return _by_hand(models.counts(X), y, lambda table, y: lj.deviations(table), theirs)


def criterion(X, y):
    """`discriminant_analysis`, beside SciPy's BFGS on the classes' moments."""

    def separation(m1, v1, m2, v2):
        return -((m1 - m2) ** 2) / (v1**0.5 + v2**0.5) ** 2

    def theirs(X, y):
        (m1, s1), (m2, s2) = ((X[y == k].mean(0), np.cov(X[y == k].T)) for k in (1, 0))
        return scipy.optimize.minimize(
            lambda w: separation(w @ m1, w @ s1 @ w, w @ m2, w @ s2 @ w), m1 - m2
        ).x

    return _by_hand(X, last_class(y), partial(lj.discriminant_analysis, separation), theirs)
