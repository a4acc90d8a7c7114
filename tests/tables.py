"""Correspondence analysis in plain NumPy, and checks that its relatives' tests share."""

import jax
import numpy as np
from numpy.testing import assert_allclose


def margins(table):
    joint = np.asarray(table, float) / np.sum(table)
    return joint, joint.sum(1), joint.sum(0)


def analysis(table, count):
    """Eigenvalues and standard coordinates of a table with no empty row or column."""
    joint, p, r = margins(table)
    left, values, right = np.linalg.svd((joint - np.outer(p, r)) / np.sqrt(np.outer(p, r)))
    rows, columns = left[:, :count] / p[:, None] ** 0.5, right[:count].T / r[:, None] ** 0.5
    return values[:count] ** 2, rows, columns


def indicator(codes, levels):
    return np.hstack([np.eye(count)[column] for count, column in zip(levels, codes.T, strict=True)])


def assert_same_axes(actual, expected, atol):
    """Columns equal up to their signs."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert_allclose(actual * np.sign((actual * expected).sum(0)), expected, atol=atol)


def slope_checker(function):
    """A check of `function`'s gradient against a central difference, compiled once."""
    both = jax.jit(jax.value_and_grad(function))

    def check(point):
        change = point * np.random.default_rng(1).standard_normal(point.shape)
        slope = (both(point + 1e-6 * change)[0] - both(point - 1e-6 * change)[0]) / 2e-6
        assert_allclose(np.vdot(both(point)[1], change), slope, rtol=1e-5)

    return check
