"""Plain float64 solvers that share no code with linjax. They take rows of positive weight."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

FLOOR = (128 * 2.0**-23) ** 2


class Answer(NamedTuple):
    """Predictions for the rows; the condition number met; and each row's sum of absolute terms.

    A weight's error is multiplied by a row's `distance` from the others, in standard deviations.
    """

    predictions: np.ndarray
    condition: float = 1.0
    terms: np.ndarray | float = 0.0
    distance: np.ndarray | float = 1.0


def condition(root):
    """Of a matrix with its columns scaled alike, leaving out the directions that are null."""
    lengths = np.linalg.norm(root, axis=0)
    values = np.linalg.svd(root / np.where(lengths == 0, 1, lengths), compute_uv=False)
    return values[0] / values[values > 1e-11 * values[0]][-1] if values[0] else 1.0


def centred(X, share):
    X = X - X[0]
    return X - share @ X


def inverse_root(root):
    """`U` with `U' root' root U = I`, which spans the directions that are not null."""
    lengths = np.linalg.norm(root, axis=0)
    lengths[lengths == 0] = 1
    _, values, vectors = np.linalg.svd(root / lengths, full_matrices=False)
    kept = values > 1e-11 * values[0]
    return (vectors[kept] / values[kept, None] / lengths).T


def gaussian(X, y, share, *, kind, l2=0.0, shrinkage=0.0, pooling=0.0):
    """LDA, QDA or naive Bayes, by their definitions."""
    size = np.abs(share @ X)
    X, priors, identity = centred(X, share), np.bincount(y, share), np.eye(X.shape[1])
    means = np.stack([share[y == k] @ X[y == k] / prior for k, prior in enumerate(priors)])
    residuals, total = X - means[y], X * share[:, None] ** 0.5
    span = inverse_root(
        np.r_[total, l2**0.5 * identity, shrinkage * identity * np.linalg.norm(total, axis=0)]
    )
    scores, worst = [], 1.0
    for k, prior in enumerate(priors):
        own = share * (y == k) / prior
        mix = share if kind == "lda" else (1 - pooling) * own + (pooling + FLOOR) * share
        within = residuals * mix[:, None] ** 0.5
        if kind == "naive":
            variances = np.maximum(own @ residuals**2 + l2, FLOOR * share @ X**2)
            varying = variances > 0
            whitener = identity[:, varying] / variances[varying] ** 0.5
            volume = -np.log(variances[varying]).sum() / 2
        else:
            ridge = np.diag(np.sqrt(shrinkage * (within**2).sum(0) + l2))
            root = np.r_[
                (1 - shrinkage) ** 0.5 * within, ridge, means * (FLOOR * priors[:, None]) ** 0.5
            ]
            _, values, vectors = np.linalg.svd(root @ span, full_matrices=False)
            whitener, volume = span @ vectors.T / values, -np.log(values).sum()
            worst = max(worst, condition(root))
        z = (X - means[k]) @ whitener
        terms = np.abs(z).sum(1) ** 2 + np.abs(z @ whitener.T) @ size / 8
        scores.append((np.log(prior) + volume - (z**2).sum(1) / 2, terms))
    scores, terms = np.transpose(scores, (1, 2, 0))
    probabilities = special.softmax(scores, 1)
    return Answer(probabilities, worst, (probabilities * terms).sum(1))


def counting(X, y, share, *, bernoulli, smoothing):
    """Bernoulli or multinomial naive Bayes, where `smoothing` is a share of the total weight."""
    X = np.stack([X, 1 - X], 1) if bernoulli else X[:, :, None]
    counts = (
        np.stack([np.tensordot(share[y == k], X[y == k], 1) for k in range(y.max() + 1)])
        + smoothing
    )
    logs = np.log(counts / counts.sum(1, keepdims=True))
    scores = np.einsum("nab,kab->nk", X, logs) + np.log(np.bincount(y, share))
    return Answer(special.softmax(scores, 1), terms=np.abs(scores).max(1))


def newton(design, derivatives, share, l2, slope, start):
    """Minimise `share @ loss(design @ w) + l2/2 w^2 + slope @ w`, with steps halved as needed.

    `design` is (rows, scores, parameters). It gives the minimiser and a root of the Hessian.
    """

    def objective(w):
        return share @ derivatives(design @ w)[0] + l2 @ w**2 / 2 + slope @ w

    w = start
    for _ in range(100):
        _, first, second = derivatives(design @ w)
        values, vectors = np.linalg.eigh(second * share[:, None, None])
        root = (vectors * np.sqrt(values.clip(0))[:, None]).mT @ design
        root = np.r_[root.reshape(-1, len(w)), np.diag(np.sqrt(l2))]
        gradient = np.einsum("n,ns,nsp->p", share, first, design) + l2 * w + slope
        inverse, before = inverse_root(root), objective(w)
        step = -inverse @ (gradient @ inverse)
        lengths = (
            t
            for t in 0.5 ** np.arange(60)
            if objective(w + t * step) <= before + 1e-14 * abs(before)
        )
        step = next(lengths, 0) * step
        w = w + step
        if (np.abs(design @ step) <= 1e-8 * (1 + np.abs(design @ w))).all():
            break
    return w, root


def is_separable(free, fixed):
    """Whether a direction raises some of the `free` margins, lowers none, and moves no `fixed`."""
    rows = np.r_[free, fixed]
    typical = [np.median(np.abs(column[column != 0])) if column.any() else 1 for column in rows.T]
    rows = rows / typical
    rows /= np.abs(rows).max(1, keepdims=True)
    lower, upper = np.zeros(len(rows)), np.r_[np.ones(len(free)), np.zeros(len(fixed))]
    constraint = optimize.LinearConstraint(rows, lower, upper)
    found = optimize.milp(-upper @ rows, constraints=constraint, bounds=optimize.Bounds())
    return found.fun is not None and found.fun < -0.5
