"""Every model, with a small data set that it can fit. A new model is one more line of `CASES`."""

import dataclasses
from collections.abc import Callable

import numpy as np
import optax
from data import blobs
from scipy.special import softmax

import linjax as lj

ROWS = 90
LEVELS = (3, 2, 3, 2)


def _overlapping(classes):
    """Classes that no line separates, in a mixed order."""
    X, y = blobs(ROWS // classes, 4, classes, shift=1.2)
    order = np.random.default_rng(1).permutation(ROWS)
    return X[order].astype(np.float32), y[order]


_X, _Y = THREE = _overlapping(3)
BITS = ((_X > 0.4).astype(np.float32), _Y)
CODES = (np.minimum(np.digitize(_X, [0, 1]), np.array(LEVELS) - 1).astype(np.float32), _Y)
COUNTS = (_X, np.random.default_rng(2).poisson(np.exp(_X[:, 0] / 2)))
LABELS = (_X, np.stack([_Y > 0, _Y < 2], 1).astype(np.float32))
TABLE = (np.round(4 * np.exp(_X * [0.8, 0.5, 0.2, 0.1])).astype(np.float32), None)


@dataclasses.dataclass(frozen=True)
class Case:
    """`build(rows)` is a model for that many rows of `data`, and `keywords` are its penalties."""

    build: Callable
    data: tuple = THREE
    keywords: dict = dataclasses.field(default_factory=dict)

    @property
    def model(self):
        return self.build(ROWS)

    def outputs(self, model):
        """What users see of a fit. It leaves out whatever the loss doesn't fix."""
        X = self.data[0]
        if hasattr(model, "predict_proba"):
            return np.asarray(model.predict_proba(X))
        if isinstance(model, lj.CorrespondenceAnalysis):
            return np.asarray(model.row_coordinates(X))
        if getattr(model, "row_loss", None) is _CROSS_ENTROPY:
            return softmax(np.asarray(model(X)), 1)
        return np.asarray(model(X) if callable(model) else model.transform(X))


def _case(kind, *sizes, data=THREE, fit=None, **options):
    return Case(lambda rows: kind(*sizes, **options), data, fit or {})


L2 = {"l2": 0.05}
_CROSS_ENTROPY = optax.softmax_cross_entropy_with_integer_labels
_SQUARES = lj.Polynomial(4, 2)
_BINARY = lj.LogisticRegression(4, 2)

CASES = {
    "least_squares": _case(lj.LeastSquaresClassifier, 4, 3, fit=L2),
    "fisher": _case(lj.FisherDiscriminant, 4, 3, fit=L2),
    "softmax": _case(lj.LogisticRegression, 4, 3, fit=L2),
    "perceptron": _case(lj.Perceptron, 4, 3),
    "lda": _case(lj.LinearDiscriminantAnalysis, 4, 3, fit=L2 | {"shrinkage": 0.2}),
    "qda": _case(lj.QuadraticDiscriminantAnalysis, 4, 3, fit=L2 | {"pooling": 0.3}),
    "gaussian_bayes": _case(lj.GaussianNaiveBayes, 4, 3, fit=L2),
    "bernoulli_bayes": _case(lj.BernoulliNaiveBayes, 4, 3, data=BITS, fit={"smoothing": 2.0}),
    "multinomial_bayes": _case(lj.MultinomialNaiveBayes, 4, 3, data=BITS, fit={"smoothing": 2.0}),
    "poisson": _case(lj.GLM, 4, family="poisson", data=COUNTS, fit=L2),
    "squared_hinge": _case(lj.LinearClassifier, 4, 3, row_loss=lj.losses.squared_hinge, fit=L2),
    "own_loss": _case(lj.LinearClassifier, 4, 3, row_loss=_CROSS_ENTROPY, fit=L2),
    "ordinal": _case(lj.OrdinalRegression, 4, 3, fit=L2),
    "multilabel": _case(lj.Multilabel, _BINARY, 2, data=LABELS, fit=L2),
    "one_vs_rest": _case(lj.OneVsRest, _BINARY, 3, fit=L2),
    "one_vs_one": _case(lj.OneVsOne, lj.LeastSquaresClassifier(4, 2), 3, fit=L2),
    "expansion": _case(
        lj.BasisExpansion, _SQUARES, lj.LeastSquaresClassifier(_SQUARES.out_features, 3), fit=L2
    ),
    "nonlinear": _case(lj.NonlinearDiscriminant, lj.GaussianNaiveBayes(4, 3), fit=L2),
    "quantification_2": _case(lj.QuantificationII, LEVELS, 3, data=CODES),
    "quantification_3": _case(
        lj.QuantificationIII, LEVELS, num_components=2, data=(CODES[0], None)
    ),
    "correspondence": Case(lambda n: lj.CorrespondenceAnalysis(n, 4, num_components=2), TABLE),
}
