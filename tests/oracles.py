"""The fits, written plainly in float64 NumPy, that linjax's are compared with."""

import numpy as np
from scipy.special import log_softmax, softmax


def targets(y, classes):
    """+1 and -1 for two classes, and one-hot for more."""
    return np.eye(classes)[y] if classes > 2 else 2.0 * y[:, None] - 1


def with_ones(X):
    return np.c_[X, np.ones(len(X))]


def white(X):
    """Centred, uncorrelated columns of unit variance that span those of X."""
    centred = X.astype(float) - X.astype(float)[0]
    centred -= centred.mean(0)
    size = np.abs(centred).max(0)
    left, singular, _ = np.linalg.svd(centred / np.where(size > 0, size, 1), full_matrices=False)
    return left[:, singular > 1e-10 * singular[0]] * len(X) ** 0.5


def ridge(X, T, l2=0.0):
    """The shortest weight, and the bias, that minimise the mean squared error + l2/2 |weight|^2."""
    design = np.r_[X - X.mean(0), (l2 * len(X) / 2) ** 0.5 * np.eye(X.shape[1])]
    right = np.r_[T - T.mean(0), np.zeros((X.shape[1], T.shape[1]))]
    weight = np.linalg.lstsq(design, right, rcond=1e-11)[0].T
    return weight, T.mean(0) - weight @ X.mean(0)


def least_squares_scores(X, y, classes):
    Z, T = white(X), targets(y, classes)
    return Z @ (Z.T @ T) / len(X) + T.mean(0)


def scatters(X, y, classes):
    """The class means, and the within-class and between-class scatter sums."""
    means = np.stack([X[y == k].mean(0) for k in range(classes)])
    within, between = X - means[y], means[y] - X.mean(0)
    return means, within.T @ within, between.T @ between


def lda_probabilities(X, y, classes, l2=0.0, shrinkage=0.0, at=None):
    means, within, _ = scatters(X, y, classes)
    covariance = ((1 - shrinkage) * within + shrinkage * np.diag(np.diag(within))) / len(X)
    factor = np.linalg.cholesky(np.linalg.inv(covariance + l2 * np.eye(X.shape[1])))
    distances = ((((X if at is None else at)[:, None] - means) @ factor) ** 2).sum(-1)
    return softmax(np.log(np.bincount(y)) - distances / 2, 1)


def softmax_hessian(design, probabilities):
    """H[k, i, l, j] = mean_n x_ni x_nj p_nk ([k = l] - p_nl)."""
    classes = probabilities.shape[1]
    weights = probabilities[:, :, None] * (np.eye(classes) - probabilities[:, None, :])
    blocks = [
        [(design.T * weights[:, k, j]) @ design for j in range(classes)] for k in range(classes)
    ]
    return np.array(blocks).transpose(0, 2, 1, 3) / len(design)


def logistic_probabilities(X, y, classes):
    """The unpenalised fit, by Newton's method with step halving."""
    design, T = with_ones(white(X)), np.eye(classes)[y]
    weight = np.zeros((classes, design.shape[1]))

    def loss(weight):
        return -(T * log_softmax(design @ weight.T, 1)).sum(1).mean()

    for _ in range(100):
        probabilities = softmax(design @ weight.T, 1)
        gradient = (probabilities - T).T @ design / len(X)
        hessian = softmax_hessian(design, probabilities).reshape(weight.size, -1)
        step = np.linalg.lstsq(hessian, gradient.ravel(), rcond=1e-13)[0].reshape(weight.shape)
        if np.vdot(step, gradient) < 1e-20:
            return probabilities
        while loss(weight - step) > loss(weight) + 1e-14:
            step /= 2
        weight -= step
    raise AssertionError("The oracle did not converge.")
