"""Each fit's objective, computed in float64 by the same NumPy code for linjax and its peers."""

import numpy as np
from scipy import special, stats


def parameters(fit):
    """The weight and bias of a linjax model or a peer's estimator."""
    if hasattr(fit, "members"):
        fit = fit.members
    if hasattr(fit, "estimators_"):
        weight, bias = zip(*map(parameters, fit.estimators_), strict=True)
    elif hasattr(fit, "weight"):
        weight, bias = fit.weight, fit.bias
    else:
        weight, bias = fit.coef_, fit.intercept_
    bias = np.asarray(bias, float).ravel()
    return np.asarray(weight, float).reshape(len(bias), -1), bias


def mean_loss(row_loss, X, y, l2=0.0, l1=0.0):
    """The objective of a linear model, as a function of the fit."""

    def objective(fit):
        weight, bias = parameters(fit)
        parts = (slice(start, start + 10_000) for start in range(0, len(X), 10_000))
        total = sum(row_loss(X[part] @ weight.T + bias, y[part]).sum() for part in parts)
        return total / len(X) + l2 / 2 * (weight**2).sum() + l1 * np.abs(weight).sum()

    return objective


def cross_entropy(scores, y):
    if scores.shape[1] == 1:
        return np.logaddexp(0, (1 - 2 * y) * scores[:, 0])
    return special.logsumexp(scores, axis=1) - scores[np.arange(len(y)), y]


def rest_cross_entropy(scores, y):
    return np.logaddexp(0, np.where(y[:, None] == np.arange(scores.shape[1]), -scores, scores))


def pair_cross_entropy(X, y, l2):
    """The summed objectives of one-vs-one members, whose pairs are in lexical order."""

    def objective(fit):
        total = 0.0
        pairs = zip(*np.triu_indices(y.max() + 1, 1), strict=True)
        for (i, j), weight, bias in zip(pairs, *parameters(fit), strict=True):
            rows = (y == i) | (y == j)
            scores = (X[rows] @ weight + bias)[:, None]
            total += cross_entropy(scores, y[rows] == j).mean() + l2 / 2 * weight @ weight
        return total

    return objective


def squared_error(scores, y):
    """Against one-hot targets, or +1 and -1 for one output."""
    targets = 2.0 * y[:, None] - 1 if scores.shape[1] == 1 else np.eye(scores.shape[1])[y]
    return (targets - scores) ** 2


def signed_squared_error(scores, y):
    """The same for RidgeClassifier, which codes many classes as +1 and -1 too."""
    return squared_error(scores if scores.shape[1] == 1 else (scores + 1) / 2, y)


GLM_LOSSES = {
    "gaussian": lambda scores, y: (y - scores[:, 0]) ** 2 / 2,
    "logit": cross_entropy,
    "probit": lambda scores, y: -stats.norm.logcdf((2 * y - 1) * scores[:, 0]),
    "poisson": lambda scores, y: special.kl_div(y, np.exp(scores[:, 0])),
}


def log_loss(X, y):
    """For closed forms with no common loss: the cross-entropy on the first 5,000 rows."""
    X, y = X[:5000], y[:5000]
    return lambda fit: -np.asarray(fit.predict_log_proba(X), float)[np.arange(len(y)), y].mean()


def error_rate(X, y):
    return lambda fit: (np.asarray(fit.predict(X[:50_000])) != y[:50_000]).mean()
