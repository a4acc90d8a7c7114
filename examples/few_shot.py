"""Learn an encoder through a solved head, then tell new digits apart from one example of each.

The encoder is trained on the digits 0 to 4, turned and mirrored into 40 classes, and tested on 5
to 9. Each image lies at a random place on a larger canvas. In every episode a least-squares head
is solved on the examples, and the gradient of its error on the queries goes back through `solve`.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import linjax as lj

WAYS, QUERIES, CANVAS, FEATURES = 5, 3, 10, 64
LABELS = np.tile(np.arange(WAYS), 1 + QUERIES)  # The examples, then the queries.

rng = np.random.default_rng(0)
digits = load_digits()
images = np.stack([digits.images[digits.target == k][:170] / 16 for k in range(10)])
turned = np.concatenate([np.rot90(images[:5], turns, (2, 3)) for turns in range(4)])
seen, unseen = np.concatenate([turned, turned[..., ::-1]]), images[5:]


def episodes(classes, count):
    """Flat images in the order of LABELS, from classes drawn anew for each episode."""
    chosen = rng.random((count, len(classes))).argsort(1)[:, LABELS]
    drawn = classes[chosen, rng.random((count, classes.shape[1])).argsort(1)[:, : len(LABELS)]]
    canvas = np.zeros((*chosen.shape, CANVAS, CANVAS), np.float32)
    top, left = rng.integers(0, CANVAS - 7, (2, *chosen.shape))
    for i, j in np.ndindex(CANVAS - 7, CANVAS - 7):
        here = (top == i) & (left == j)
        canvas[here, i : i + 8, j : j + 8] = drawn[here]
    return canvas.reshape(*chosen.shape, -1)


def query_scores(encoder, episode):
    features = jax.vmap(encoder)(episode)
    features /= jnp.linalg.norm(features, axis=1, keepdims=True)
    head = lj.LeastSquaresClassifier(features.shape[1], WAYS)
    return lj.solve(head, features[:WAYS], LABELS[:WAYS], l2=0.5).model(features[WAYS:])


def loss(encoder, batch):
    scores = jax.vmap(lambda episode: query_scores(encoder, episode))(batch)
    return -jax.nn.log_softmax(10 * scores)[:, np.arange(WAYS * QUERIES), LABELS[WAYS:]].mean()


@eqx.filter_jit
def step(encoder, state, batch):
    updates, state = optimizer.update(eqx.filter_grad(loss)(encoder, batch), state)
    return eqx.apply_updates(encoder, updates), state


@eqx.filter_jit
def accuracy(encoder, batch):
    scores = jax.vmap(lambda episode: query_scores(encoder, episode))(batch)
    return (scores.argmax(-1) == LABELS[WAYS:]).mean()


encoder = untrained = eqx.nn.MLP(CANVAS**2, FEATURES, 128, 2, key=jax.random.key(0))
optimizer = optax.adam(2e-3)
state = optimizer.init(eqx.filter(encoder, eqx.is_array))
for _ in range(500):
    encoder, state = step(encoder, state, episodes(seen, 16))

test = episodes(unseen, 500)
print("Accuracy on the unseen digits 5 to 9, from one example of each (chance is 20%)")
print(f"  pixels             {accuracy(lambda x: x, test):.1%}")
print(f"  untrained encoder  {accuracy(untrained, test):.1%}")
print(f"  trained encoder    {accuracy(encoder, test):.1%}")
