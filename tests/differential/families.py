"""Each convex model's loss in float64: `design`, `derivatives`, `margins` and `predictions`."""

import numpy as np
from scipy import special


class Scalar:
    """A loss of one score. `formula(a, y)` gives its value, slope and curvature."""

    def __init__(self, formula, mean, signs=np.zeros_like):
        self.formula, self.mean, self.signs = formula, mean, signs

    def design(self, X, y):
        return np.c_[X, np.ones(len(X))][:, None], 1

    def start(self, design, y):
        return np.r_[np.zeros(design.shape[2] - 1), np.log(y.mean()) if self.mean is np.exp else 0]

    def derivatives(self, scores, y):
        loss, slope, curvature = self.formula(scores[:, 0], y)
        return loss, slope[:, None], curvature[:, None, None]

    def margins(self, design, y):
        signs = self.signs(y)
        return (design[:, 0] * signs[:, None])[signs != 0], design[signs == 0, 0]

    def predictions(self, X, w, scores):
        return scores if self.mean is np.exp else self.mean(scores)


def _signs(y):
    return 2.0 * y - 1


def _logit(a, y):
    t = _signs(y)
    return np.logaddexp(0, -t * a), -t * special.expit(-t * a), special.expit(a) * special.expit(-a)


def _probit(a, y):
    z = _signs(y) * a
    ratio = (2 / np.pi) ** 0.5 / special.erfcx(-z / 2**0.5)
    return -special.log_ndtr(z), -_signs(y) * ratio, np.clip(ratio * (ratio + z), 0, 1)


def _hinge(a, y):
    short = np.maximum(1 - _signs(y) * a, 0)
    return short**2, -2 * _signs(y) * short, 2.0 * (short > 0)


def _tweedie(power):
    def formula(a, y):
        first, second = y * np.exp(np.where(y == 0, 0, (1 - power) * a)), np.exp((2 - power) * a)
        loss = second / (2 - power) if power != 2 else a
        loss = loss - (first / (1 - power) if power != 1 else y * a)
        return loss, second - first, (2 - power) * second - (1 - power) * first

    return Scalar(formula, np.exp, lambda y: -1.0 * (y == 0))


def _identity(scores):
    return scores


GAUSSIAN = Scalar(lambda a, y: ((a - y) ** 2 / 2, a - y, np.ones_like(a)), _identity)
SQUARES = Scalar(lambda a, y: ((a - _signs(y)) ** 2, 2 * (a - _signs(y)), 2 + 0 * a), _identity)
LOGIT, PROBIT = Scalar(_logit, special.expit, _signs), Scalar(_probit, special.ndtr, _signs)
HINGE = Scalar(_hinge, _identity)
POISSON, TWEEDIE, GAMMA = _tweedie(1), _tweedie(1.5), _tweedie(2)


class Softmax:
    def design(self, X, y):
        identity = np.eye(y.max() + 1)
        weights = np.einsum("kl,nj->nklj", identity, X).reshape(len(X), len(identity), -1)
        return np.c_[weights, np.broadcast_to(identity, (len(X), *identity.shape))], len(identity)

    def start(self, design, y):
        return np.zeros(design.shape[2])

    def derivatives(self, scores, y):
        p, identity = special.softmax(scores, 1), np.eye(scores.shape[1])
        others = p @ (1 - identity)
        hessian = p[:, :, None] * np.where(identity, others[:, :, None], -p[:, None])
        loss = -special.log_softmax(scores, 1)[np.arange(len(y)), y]
        return loss, np.where(identity[y], -others, p), hessian

    def margins(self, design, y):
        margins = design[np.arange(len(y)), y][:, None] - design
        return margins[np.arange(design.shape[1]) != y[:, None]], design[:0, 0]

    def predictions(self, X, w, scores):
        return special.softmax(scores, 1)


class Ordinal:
    """The scores are the thresholds above and below the row's class, less its predictor."""

    def design(self, X, y):
        thresholds = np.eye(y.max() + 2)[:, 1:-1]
        return np.stack([np.c_[-X, thresholds[y + 1]], np.c_[-X, thresholds[y]]], 1), 1

    def start(self, design, y):
        return np.r_[np.zeros(design.shape[2] - y.max()), np.arange(y.max())]

    def derivatives(self, scores, y):
        a = np.where(y == y.max(), np.inf, scores[:, 0])
        b = np.where(y == 0, -np.inf, scores[:, 1])
        inner = 1 / np.expm1(a - b)
        loss = np.logaddexp(0, -a) + np.logaddexp(0, b) - np.log(-np.expm1(b - a))
        slope = np.c_[-special.expit(-a) - inner, special.expit(b) + inner]
        own = special.expit(np.c_[a, b]) * special.expit(-np.c_[a, b])
        shared = (inner * (1 + inner))[:, None, None] * np.array([[1, -1], [-1, 1]])
        return loss, slope, own[:, :, None] * np.eye(2) + shared

    def margins(self, design, y):
        return np.r_[design[y < y.max(), 0], -design[y > 0, 1]], design[:0, 0]

    def predictions(self, X, w, scores):
        below = special.expit(w[X.shape[1] :] - (X @ w[: X.shape[1]])[:, None])
        return np.diff(below, prepend=0, append=1)
