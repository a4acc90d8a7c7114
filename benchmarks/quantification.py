"""Correspondence analysis and its multiple form. The objective is five components' inertia."""

import numpy as np
import pandas as pd
import prince

import linjax as lj

from .harness import Contender, Job


def contenders(ours, theirs):
    return [
        Contender("linjax", [ours], lambda solution: np.sum(solution.model.eigenvalues)),
        Contender("prince", [theirs], lambda fit: np.sum(fit.eigenvalues_)),
    ]


def table():
    rng = np.random.default_rng(0)
    affinity = rng.standard_normal((5000, 8)) @ rng.standard_normal((8, 500)) / 4
    counts = rng.poisson(3 * np.exp(affinity)).astype(np.float32)
    frame = pd.DataFrame(counts)
    return contenders(
        lambda: lj.solve(lj.CorrespondenceAnalysis(5000, 500, num_components=5), counts),
        lambda: prince.CA(n_components=5).fit(frame),
    )


def items():
    rng = np.random.default_rng(0)
    traits = rng.standard_normal((100_000, 5)) @ rng.standard_normal((5, 12)) / 2
    codes = np.digitize(traits + rng.standard_normal(traits.shape), np.linspace(-2, 2, 7))
    frame = pd.DataFrame(codes).astype("category")
    return contenders(
        lambda: lj.solve(lj.QuantificationIII((8,) * 12, num_components=5), codes),
        lambda: prince.MCA(n_components=5).fit(frame),
    )


JOBS = [
    Job("Correspondence analysis, 5,000 x 500", 3, table),
    Job("Quantification III, 100,000 x 12 items of 8 levels", 10, items),
]
