"""The four core classifiers on handwritten digits, each solved exactly and trained by Optax."""

import time
import warnings

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import linjax as lj

X, y = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(
    np.float32(X / 16), y, test_size=0.3, stratify=y, random_state=0
)

lbfgs = {"optimizer": optax.lbfgs(), "steps": 500}
one_row_a_step = {"optimizer": optax.sgd(1.0), "steps": 100 * len(X), "batch_size": 1}
# Each model, the keywords of its loss, and how to train it.
MODELS = [
    (lj.LeastSquaresClassifier(64, 10), {"l2": 1e-3}, lbfgs),
    (lj.FisherDiscriminant(64, 10), {"l2": 1e-3}, lbfgs),
    (lj.LogisticRegression(64, 10), {"l2": 1e-3}, lbfgs),
    (lj.Perceptron(64, 10), {}, one_row_a_step),
]


def timed(fit, model, **keywords):
    """A fit's solution, and its time in milliseconds."""
    start = time.perf_counter()
    solution = jax.block_until_ready(fit(model, X, y, **keywords))
    return solution, 1000 * (time.perf_counter() - start)


# The table says whether each fit converged.
warnings.simplefilter("ignore", lj.ConvergenceWarning)

print(f"Digits: {len(X):,} images of 8 x 8 pixels to fit, and {len(X_test)} held out.")
print("A first call includes compilation.\n")
print(f"{'model':24}{'fit':6}{'accuracy':>9}{'loss':>11}{'first call':>12}{'again':>11}  converged")
for model, keywords, training in MODELS:
    for fit, settings in (lj.solve, {}), (lj.train, training):
        _, first = timed(fit, model, **keywords, **settings)
        solution, again = timed(fit, model, **keywords, **settings)
        accuracy = np.mean(np.asarray(solution.model.predict(X_test)) == y_test)
        print(
            f"{type(model).__name__:24}{fit.__name__:6}{accuracy:9.1%}{solution.loss:11.5f}"
            f"{first:9.0f} ms{again:8.1f} ms  {'yes' if solution.converged else 'no'}"
        )
