"""Tune a penalty by the gradient of the validation loss, taken through the exact fit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import linjax as lj

X, y = load_digits(return_X_y=True)
thirds = np.array_split(np.random.default_rng(0).permutation(len(X)), 3)
train, validation, test = ((X[rows] / 16, y[rows]) for rows in thirds)


@jax.jit
@jax.value_and_grad
def loss_and_slope(log_l2, held_out):
    model = lj.solve(lj.LogisticRegression(64, 10), *train, l2=jnp.exp(log_l2)).model
    return model.loss(*held_out)


optimizer = optax.sgd(30.0)
log_l2 = default = np.float32(np.log(1 / len(thirds[0])))
state = optimizer.init(log_l2)
for _ in range(6):
    updates, state = optimizer.update(loss_and_slope(log_l2, validation)[1], state)
    log_l2 = optax.apply_updates(log_l2, updates)

grid = np.log(np.logspace(-6, 0, 13, dtype=np.float32))
best = min(grid, key=lambda value: loss_and_slope(value, validation)[0])

print("Logistic regression on handwritten digits    l2       validation  test loss")
for name, value in {
    "scikit-learn's default, C = 1": default,
    "the best of a grid of 13": best,
    "6 steps down the gradient": log_l2,
}.items():
    losses = (loss_and_slope(value, rows)[0] for rows in (validation, test))
    print(f"  {name:42} {np.exp(value):.1e}  " + "      ".join(f"{loss:.4f}" for loss in losses))
