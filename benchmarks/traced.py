"""Jobs that compile: fits under `jit`, `vmap` and `grad`, a user's own loss, and `train`."""

import dataclasses

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
import optax
import optimistix
from jax.experimental.sparse import BCOO
from scipy import sparse

import linjax as lj

from . import models, objectives
from .datasets import synthetic
from .harness import TOLERANCES, Contender, Job

L2 = 1e-3


def on_device(X, y):
    X = BCOO.from_scipy_sparse(X) if sparse.issparse(X) else X
    return jax.block_until_ready(jax.device_put((X, y)))


def jitted(name, fit, tolerances=()):
    """A contender that is one JAX program, whose data is on the device already."""
    program = jax.jit(fit, static_argnums=(2,) if tolerances else ())
    return Contender(name, program, tolerances, prepare=on_device, dtypes=["float32"])


def under_jit(job):
    return dataclasses.replace(job, ours=jitted("linjax", job.ours.fit))


def cross_entropy(scores, y):
    """As a user would write it."""
    return optax.softmax_cross_entropy_with_integer_labels(scores, y)


def softmax_loss(point, X, y, l2):
    weight, bias = point
    return cross_entropy(X @ weight.T + bias, y).mean() + l2 / 2 * (weight**2).sum()


def zeros(X, classes):
    return jnp.zeros((classes, X.shape[1])), jnp.zeros(classes)


def by_optimistix(X, y, classes, l2, tol):
    def loss(point, data):
        return softmax_loss(point, *data)

    solver, start = optimistix.LBFGS(tol, tol), zeros(X, classes)
    return optimistix.minimise(loss, solver, start, (X, y, l2), max_steps=1000, throw=False).value


def by_jaxopt(X, y, classes, l2, tol):
    return jaxopt.LBFGS(softmax_loss, tol=tol).run(zeros(X, classes), X, y, l2).params


def softmax(X, y, solver=by_optimistix):
    """A jitted fit, beside a general minimiser's L-BFGS."""
    classes, name = int(y.max()) + 1, solver.__name__.removeprefix("by_")
    ours = models.solving(lambda: lj.LogisticRegression(X.shape[1], classes), l2=L2)
    peer = jitted(name, lambda X, y, tol: solver(X, y, classes, L2, tol), (1e-2, *TOLERANCES[:3]))
    return under_jit(
        Job(X, y, ours, [peer], objectives.mean_loss(objectives.cross_entropy, X, y, L2))
    )


def own_loss(X, y, beside_built_in=False):
    """An eager fit under a user's cross-entropy, beside optimistix or `LogisticRegression`."""
    job, sizes = softmax(X, y), (X.shape[1], int(y.max()) + 1)
    ours = models.solving(lambda: lj.LinearClassifier(*sizes, row_loss=cross_entropy), l2=L2)
    built_in = models.solving(lambda: lj.LogisticRegression(*sizes), l2=L2)
    built_in = dataclasses.replace(built_in, name="linjax's own softmax", dtypes=["float32"])
    return dataclasses.replace(job, ours=ours, peers=[built_in] if beside_built_in else job.peers)


def gradient(X, y):
    """Of a held-out loss, in the penalty and in every feature, through a softmax fit."""
    classes, rows = int(y.max()) + 1, len(y) * 10 // 11

    def by_linjax(X, y, classes, l2):
        model = lj.solve(lj.LogisticRegression(X.shape[1], classes), X, y, l2=l2).model
        return model.weight, model.bias

    def through(solver):
        def held_out(X, l2, y, *tol):
            point = solver(X[:rows], y[:rows], classes, l2, *tol)
            return softmax_loss(point, X[rows:], y[rows:], 0), point

        return lambda X, y, *tol: jax.grad(held_out, (0, 1), has_aux=True)(X, L2, y, *tol)

    loss = objectives.mean_loss(objectives.cross_entropy, X[:rows], y[:rows], L2)
    ours, peer = (
        jitted("linjax", through(by_linjax)),
        jitted("jaxopt", through(by_jaxopt), TOLERANCES),
    )
    return Job(X, y, ours, [peer], lambda result: loss(result[1]))


def many_fits(X, y, count=1000):
    """Two-class fits of the shape of `X`: under `vmap`, and by liblinear in a loop."""
    (rows, width), make = X.shape, models.logistic_solvers(X, 2)["liblinear"]
    sets = (synthetic(rows, width, 2, seed=seed) for seed in range(count))
    X, y = map(np.stack, zip(*sets, strict=True))
    ours = models.solving(lambda: lj.LogisticRegression(width, 2), l2=1 / rows)

    def in_turn(X, y, tol):
        return [make(tol=tol).fit(*data) for data in zip(X, y, strict=True)]

    def objective(fits):
        weight, bias = objectives.parameters(fits)
        scores = np.einsum("fnd,fd->fn", X, weight) + bias[:, None]
        return objectives.binary_cross_entropy(scores, y).mean() + (weight**2).sum() / 2 / y.size

    peer = Contender("liblinear", in_turn, TOLERANCES, dtypes=["float64"])
    return Job(X, y, jitted("linjax", jax.vmap(ours.fit)), [peer], objective)


def episodes(X, y, count=64, l2=0.1):
    """The gradient through few-shot ridge heads, whose support and query have the shape of `X`."""
    (rows, width), classes = X.shape, int(y.max()) + 1
    X = np.random.default_rng(0).standard_normal((count, 2, rows, width), dtype=np.float32)
    targets = np.eye(classes, dtype=np.float32)[y]

    def by_linjax(support, query):
        return lj.solve(lj.LeastSquaresClassifier(width, classes), support, y, l2=l2).model(query)

    def by_hand(support, query):
        centred = support - support.mean(0)
        kernel = centred @ centred.T + rows * l2 / 2 * jnp.eye(rows)
        dual = jax.scipy.linalg.solve(kernel, targets - targets.mean(0), assume_a="pos")
        return (query - support.mean(0)) @ (centred.T @ dual) + targets.mean(0)

    def through(head):
        return jax.grad(lambda X, y: ((jax.vmap(head)(X[:, 0], X[:, 1]) - targets) ** 2).mean())

    return Job(
        X, y, jitted("linjax", through(by_linjax)), [jitted("JAX by hand", through(by_hand))]
    )


def training(X, y, steps=200):
    """Adam on the whole data, by `train` and by a hand-written loop."""
    classes, optimizer = int(y.max()) + 1, optax.adam(1e-2)

    def ours(X, y):
        model = lj.LogisticRegression(X.shape[1], classes)
        return lj.train(model, X, y, optimizer=optimizer, steps=steps, l2=L2).model

    def theirs(X, y):
        def step(_, carry):
            point, state = carry
            updates, state = optimizer.update(jax.grad(softmax_loss)(point, X, y, L2), state)
            return optax.apply_updates(point, updates), state

        start = zeros(X, classes)
        return jax.lax.fori_loop(0, steps, step, (start, optimizer.init(start)))[0]

    return Job(X, y, Contender("linjax", ours), [jitted("Optax by hand", theirs)])
