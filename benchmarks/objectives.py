"""Each fit's objective, computed in float64 by the same NumPy code for linjax and its peers."""

import numpy as np
from scipy import special
from sklearn.linear_model import RidgeClassifier

TWEEDIE_POWER, DISPERSION = 1.5, 0.5


def parameters(fit):
    """The weight and bias of a linjax model, a peer's estimator, or a list of either's members."""
    fit = getattr(fit, "model_", fit)
    fit = list(fit.estimators_) if hasattr(fit, "estimators_") else getattr(fit, "members", fit)
    if isinstance(fit, list):
        weight, bias = zip(*map(parameters, fit), strict=True)
    elif isinstance(fit, tuple):
        weight, bias = fit
    elif hasattr(fit, "weight"):
        weight, bias = fit.weight, fit.bias
    elif isinstance(fit, RidgeClassifier) and len(fit.classes_) > 2:  # Its targets are +1 and -1.
        weight, bias = fit.coef_ / 2, (fit.intercept_ + 1) / 2
    else:
        weight, bias = fit.coef_, fit.intercept_
    bias = np.asarray(bias, float).ravel()
    return np.asarray(weight, float).reshape(len(bias), -1), bias


def mean_loss(row_loss, X, y, l2=0.0, l1=0.0):
    """The objective of a linear model, as a function of the fit."""

    def objective(fit):
        weight, bias = parameters(fit)
        parts = (slice(start, start + 10_000) for start in range(0, len(y), 10_000))
        total = sum(row_loss(X[part] @ weight.T + bias, y[part]).sum() for part in parts)
        return total / len(y) + l2 / 2 * (weight**2).sum() + l1 * np.abs(weight).sum()

    return objective


def targets(y, outputs):
    """One-hot rows, or the labels as a column for a single output."""
    return y[:, None] == (np.arange(outputs) if outputs > 1 else 1)


def margins(scores, y):
    """The scores, negated where the label is not the output's class."""
    return np.where(y if y.ndim > 1 else targets(y, scores.shape[1]), scores, -scores)


def binary_cross_entropy(scores, y):
    return np.logaddexp(0, -margins(scores, y))


def cross_entropy(scores, y):
    if scores.shape[1] == 1:
        return binary_cross_entropy(scores, y)
    return special.logsumexp(scores, axis=1) - scores[np.arange(len(y)), y]


def squared_hinge(scores, y):
    return np.maximum(0, 1 - margins(scores, y)) ** 2


def squared_error(scores, y):
    """Against one-hot targets, or +1 and -1 for one output."""
    wanted = targets(y, scores.shape[1])
    return (scores - (wanted if scores.shape[1] > 1 else 2.0 * wanted - 1)) ** 2


def pair_cross_entropy(X, y, l2):
    """The summed objectives of one-vs-one members, whose pairs are in lexical order."""

    def objective(fit):
        total = 0.0
        pairs = zip(*np.triu_indices(y.max() + 1, 1), strict=True)
        for (i, j), *member in zip(pairs, *parameters(fit), strict=True):
            rows = (y == i) | (y == j)
            total += mean_loss(binary_cross_entropy, X[rows], y[rows] == j, l2)(tuple(member))
        return total

    return objective


def ordinal_cross_entropy(X, y):
    def objective(fit):
        fit = getattr(fit, "model_", fit)
        edges = np.concatenate([[-np.inf], fit.thresholds, [np.inf]])
        scores = X @ np.asarray(fit.weight, float).ravel()
        below, above = special.expit([edges[y] - scores, edges[y + 1] - scores])
        return -np.log(above - below).mean()

    return objective


def _tweedie(s, y, p=TWEEDIE_POWER):
    linear = np.exp((2 - p) * s) / (2 - p) - y * np.exp((1 - p) * s) / (1 - p)
    return linear + y ** (2 - p) / ((1 - p) * (2 - p))


def _negative_binomial(s, y, size=1 / DISPERSION):
    return special.rel_entr(y, np.exp(s)) - special.rel_entr(y + size, np.exp(s) + size)


# Half the unit deviance of each family, at the linear predictor `s`.
DEVIANCES = {
    "gaussian": lambda s, y: (y - s) ** 2 / 2,
    "logit": lambda s, y: np.logaddexp(0, (1 - 2 * y) * s),
    "probit": lambda s, y: -special.log_ndtr((2 * y - 1) * s),
    "cloglog": lambda s, y: np.where(y, -np.log(-np.expm1(-np.exp(s))), np.exp(s)),
    "poisson": lambda s, y: special.kl_div(y, np.exp(s)),
    "gamma": lambda s, y: s - np.log(y) + y * np.exp(-s) - 1,
    "tweedie": _tweedie,
    "negative binomial": _negative_binomial,
}
