"""Accelerators round the factors of a float32 product unless asked not to. A CPU can't show it."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from everywhere import CASES, WEIGHT, X, Y

import linjax as lj


def products(function, *args):
    """The lowered program's products: how many there are, and those not at full precision."""
    found = re.findall(
        r"stablehlo\.(?:dot|convolution).*", jax.jit(function).lower(*args).as_text()
    )
    return len(found), [line for line in found if line.count("HIGHEST") != 2]


def assert_precise(function, *args):
    count, rounded = products(function, *args)
    assert count
    assert not rounded


def total(tree):
    return sum(leaf.sum() for leaf in jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array)))


def test_a_product_at_default_precision_would_be_seen():
    assert len(products(lambda x: x.T @ x, X)[1]) == 1


@pytest.mark.parametrize("name", CASES)
def test_a_fit_and_its_gradient_ask_for_full_precision(name):
    case = CASES[name]
    model = case.build()

    def fitted(x, weight):
        solution = case.fit(x, case.y, weight, model=model)
        return total((solution, case.answer(solution.model)))

    assert_precise(jax.value_and_grad(fitted, (0, 1)), case.x.astype("float32"), WEIGHT)


@pytest.mark.parametrize("name", ["Fisher", "logistic"])
def test_so_does_a_fit_with_more_columns_than_rows(name):
    model = type(CASES[name].build())(40, 3)

    def fitted(x):
        return total(lj.solve(model, x, jnp.arange(9) % 3, l2=0.1))

    assert_precise(jax.value_and_grad(fitted), X[:90].reshape(9, 40))


def test_so_does_the_perceptron():
    assert_precise(lambda x: lj.solve(lj.Perceptron(4, 3), x, Y), X)


@pytest.mark.parametrize(
    ("name", "optimizer", "batch_size"),
    [("logistic", optax.lbfgs(), None), ("Fisher", optax.adam(0.1), 64)],
    ids=["line search", "minibatches"],
)
def test_so_does_training(name, optimizer, batch_size):
    model = CASES[name].build()

    def trained(x):
        options = {"optimizer": optimizer, "steps": 3, "batch_size": batch_size}
        return total(lj.train(model, x, Y, **options).model)

    assert_precise(trained if batch_size is None else jax.value_and_grad(trained), X)
