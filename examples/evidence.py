"""Tune a penalty with no held-out rows, by the gradient of the evidence of a Laplace posterior."""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_breast_cancer

import linjax as lj

X, y = load_breast_cancer(return_X_y=True)
X = (X - X.mean(0)) / X.std(0)
train, test = np.split(np.random.default_rng(0).permutation(len(X)), [200])


def posterior_at(log_l2):
    l2 = jnp.exp(log_l2)
    model = lj.solve(lj.LogisticRegression(30, 2), X[train], y[train], l2=l2).model
    return lj.posterior(model, X[train], y[train], l2=l2)


slope = jax.jit(jax.grad(lambda log_l2: posterior_at(log_l2).log_evidence))

print("Diagnosing tumours from 200 rows                 test loss of")
print("  step       l2  log evidence    slope    the fit  the posterior")
log_l2 = np.float32(0)
for step in range(7):
    found, rise = posterior_at(log_l2), np.asarray(slope(log_l2))
    fit, averaged = (
        -np.log(np.asarray(one.predict_proba(X[test]))[np.arange(len(test)), y[test]]).mean()
        for one in (found.model, found)
    )
    numbers = f"{np.exp(log_l2):7.1e}  {found.log_evidence:12.2f}  {rise:7.2f}"
    print(f"  {step:4}  {numbers}  {fit:9.4f}  {averaged:13.4f}")
    log_l2 += np.clip(rise / 4, -2, 2)
