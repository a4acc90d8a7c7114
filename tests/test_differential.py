"""A quick sample of the random trials in `differential/`."""

import pytest
import routes
from differential.problems import SHAPES
from differential.trial import MODELS, route_of, trial


@pytest.mark.parametrize("name", MODELS)
def test_on_the_host(name):
    seeds = range(MODELS.index(name), 30 * len(MODELS), len(MODELS))
    outcomes = [trial(s, **route_of(s)) for s in seeds if route_of(s)["route"] is not routes.jit]
    assert outcomes.count("right") > len(outcomes) / 2


@pytest.mark.parametrize("name", ["least squares", "logistic", "LDA"])
def test_under_jit(name):
    outcomes = [trial(seed, routes.jit, name, SHAPES[0]) for seed in range(1, 200, 5)]
    assert outcomes.count("right") > len(outcomes) / 2
