"""Train an encoder on Fisher's criterion, in an ordinary Equinox loop.

The discriminant is the network's last layer, and its loss is the only one. That loss fixes just
the span of the axes, so `calibrate` sets their scale and the thresholds at the end.
"""

import equinox as eqx
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import linjax as lj

X, y = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(np.float32(X / 16), y, test_size=0.4, random_state=0)


class Network(eqx.Module):
    encoder: eqx.nn.MLP
    head: lj.FisherDiscriminant

    def features(self, X):
        return jax.vmap(self.encoder)(X)


def loss(network, X, y):
    return network.head.loss(network.features(X), y, l2=0.1)


@eqx.filter_jit
def step(network, state, X, y):
    updates, state = optimizer.update(eqx.filter_grad(loss)(network, X, y), state)
    return eqx.apply_updates(network, updates), state


network = Network(
    eqx.nn.MLP(64, 32, 128, 1, final_activation=jax.nn.tanh, key=jax.random.key(0)),
    lj.FisherDiscriminant(32, 10, criterion="determinant"),
)
optimizer = optax.adam(3e-3)
state = optimizer.init(eqx.filter(network, eqx.is_array))
rng = np.random.default_rng(0)
for _ in range(300):
    batch = rng.choice(len(X), 256, replace=False)
    network, state = step(network, state, X[batch], y[batch])

head = network.head.calibrate(network.features(X), y, l2=0.1)
on_pixels = lj.solve(lj.FisherDiscriminant(64, 10), X, y, shrinkage="auto").model

print("Held-out accuracy of Fisher's discriminant on handwritten digits")
print(f"  on the pixels           {np.mean(on_pixels.predict(X_test) == y_test):.1%}")
print(f"  on the trained encoder  {np.mean(head.predict(network.features(X_test)) == y_test):.1%}")
