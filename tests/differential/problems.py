"""Draw a whole problem from a seed: untidy columns, labels, weights and penalties."""

import dataclasses

import numpy as np
from scipy.special import softmax

# Traced fits take one of these shapes, so that they share programs.
SHAPES = [(200, 8, 2), (200, 8, 3), (24, 40, 3), (3000, 6, 2)]


@dataclasses.dataclass
class Problem:
    X: np.ndarray
    classes: int
    labels: np.ndarray
    predictor: np.ndarray
    weight: np.ndarray
    traits: list
    rng: np.random.Generator


def draw(seed, shape=None):
    rng = np.random.default_rng(seed)
    traits = []

    def has(trait, chance):
        if present := rng.random() < chance:
            traits.append(trait)
        return present

    if shape is None:
        wide = has("wide", 0.12)
        rows = rng.integers(10, 40) if wide else int(10 ** rng.uniform(1.7, 3.7))
        shape = (
            rows,
            rng.integers(45, 90) if wide else rng.integers(6, 20),
            rng.choice([2, 2, 3, 5]),
        )
    rows, width, classes = map(int, shape)

    Z = (
        rng.standard_t(2, (rows, width))
        if has("heavy tails", 0.2)
        else rng.normal(size=(rows, width))
    )
    if has("correlated", 0.3):
        Z[:, :4] = Z[:, :1] + Z[:, :4] * np.r_[0, 10 ** -rng.uniform(0, 3, 3)]
    if has("dummies", 0.3):
        shares = [0.7, 0.29, 0.01] if has("rare level", 0.4) else [0.5, 0.3, 0.2]
        Z[:, -3:] = np.eye(3)[rng.choice(3, rows, p=shares)]
    scores = (
        np.clip(Z, -4, 4) @ rng.normal(size=(width, classes)) * rng.uniform(0.3, 2) / width**0.5
    )
    scores[:, 0] -= 4 * has("rare class", 0.15)
    labels = (softmax(scores, 1).cumsum(1) < rng.random((rows, 1))).sum(1)
    labels[: 2 * classes] = np.arange(2 * classes) % classes

    if has("outlier", 0.2):
        Z[rng.integers(rows), rng.integers(3)] = rng.choice([-1, 1]) * 10 ** rng.uniform(2, 7)
    if has("sentinel", 0.1):
        missing = rng.random(rows) < 0.05
        Z[np.ix_(missing, np.arange(rng.integers(1, 4)))] = -rng.choice([999, 99999, 9999999])
    if has("offsets", 0.25):
        Z[:, :3] += 10 ** rng.uniform(0, 4.5, 3)
    if has("units", 0.4):
        Z *= 2.0 ** rng.integers(-12, 13, width)
    X = Z.astype(np.float64 if has("float64", 0.3) else np.float32)
    if has("duplicate", 0.2):
        X[:, 1] = X[:, 0]
    if has("constant", 0.2):
        X[:, 2] = rng.choice([0, 0.1, 1e6])

    weight = np.ones(rows)
    if has("uneven weights", 0.25):
        weight = np.exp(rng.normal(0, 2, rows))
    elif has("balanced", 0.15):
        weight = rows / np.bincount(labels)[labels]
    if has("zero weights", 0.2):
        deleted = (rng.random(rows) < 0.2) & (np.arange(rows) >= 2 * classes)
        weight[deleted], X[deleted, 0] = 0, rng.choice([np.nan, 1e30, 5])
    predictor = scores[:, -1] + rng.uniform(5, 14) * has("large counts", 0.2)
    return Problem(X, classes, labels, predictor, np.float32(weight), traits, rng)
