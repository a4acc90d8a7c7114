"""Learn how often labels are wrong, by the gradient of a held-out loss through the exact fit.

A third of the training digits are labelled as the next digit. The loss allows for such slips at
some rate, and a few trusted rows say which rate gives the best model.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import linjax as lj

RATE, L2 = 0.35, 1e-3

rng = np.random.default_rng(0)
X, y = load_digits(return_X_y=True)
train, trusted, test = np.split(rng.permutation(len(X)), [1000, 1100])
X, noisy = X / 16, (y + (rng.random(len(y)) < RATE)) % 10


def allowing_for_slips(scores, y, rate):
    """The negative log probability of a label: the digit is that one, or the one before."""
    p = jax.nn.softmax(scores)
    as_labelled = (1 - rate) * p + rate * jnp.roll(p, 1, axis=1)
    return -jnp.log(jnp.sum(jax.nn.one_hot(y, 10) * as_labelled, axis=1))


start = lj.LinearClassifier(64, 10, row_loss=allowing_for_slips)


def trusted_loss(log_odds):
    model = lj.solve(start, X[train], noisy[train], l2=L2, rate=jax.nn.sigmoid(log_odds)).model
    return lj.losses.cross_entropy(model(X[trusted]), y[trusted]).mean(), model


slope_and_model = jax.jit(jax.grad(trusted_loss, has_aux=True))
optimizer = optax.adam(optax.linear_schedule(0.5, 0.05, 10), b1=0.5)
log_odds = np.float32(-3)
state = optimizer.init(log_odds)
for _ in range(10):
    updates, state = optimizer.update(slope_and_model(log_odds)[0], state)
    log_odds = np.float32(optax.apply_updates(log_odds, updates))

logistic = lj.LogisticRegression(64, 10)
print(f"The true rate is {RATE}; from 0.05, ten steps reach {jax.nn.sigmoid(log_odds):.2f}.")
for name, model in {
    "cross-entropy of the noisy labels": lj.solve(logistic, X[train], noisy[train], l2=L2).model,
    "the learnt loss of the noisy labels": slope_and_model(log_odds)[1],
    "cross-entropy of the true labels": lj.solve(logistic, X[train], y[train], l2=L2).model,
}.items():
    print(f"  {name:36} test accuracy {np.mean(model.predict(X[test]) == y[test]):.3f}")
