"""Save a small fit of each model, with what it predicts, for every later version to open.

Run it after adding a model or a format version. It never replaces a file.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import linjax as lj

FOLDER = Path(__file__).parent / "v2"


def fits():
    """Each file's name, model, features, labels, keywords, and the method that is recorded."""
    y = np.arange(60) % 3
    X = np.random.default_rng(0).standard_normal((60, 4)) + np.eye(3, 4)[y]
    codes, levels = np.digitize(X, [0, 1]), (3, 3, 3, 3)
    table = np.array([[20, 5, 5], [5, 20, 5], [2, 8, 30]])
    member, ridge = lj.LogisticRegression(4, 2), {"l2": 0.1}
    for model, x, labels, keywords, method in [
        (lj.LeastSquaresClassifier(4, 2, targets="fisher"), X, y == 1, {}, "__call__"),
        (lj.FisherDiscriminant(4, 3, threshold="midpoint"), X, y, {}, "predict_proba"),
        (lj.LogisticRegression(4, 3), X, y, ridge, "predict_proba"),
        (lj.Perceptron(4, 3, shuffle=False), X + 9 * np.eye(3, 4)[y], y, {}, "__call__"),
        (lj.LinearDiscriminantAnalysis(4, 3), X, y, {}, "predict_proba"),
        (lj.QuadraticDiscriminantAnalysis(4, 3), X, y, {}, "predict_proba"),
        (lj.GaussianNaiveBayes(4, 3), X, y, {}, "predict_proba"),
        (lj.BernoulliNaiveBayes(4, 3), X > 0.5, y, {}, "predict_proba"),
        (lj.GLM(4, family="poisson"), X, y, {}, "predict"),
        (lj.OneVsRest(member, 3, reference_class=True), X, y, ridge, "predict_proba"),
        (lj.OneVsOne(member, 3), X, y, ridge, "predict_proba"),
        (lj.NonlinearDiscriminant(lj.GaussianNaiveBayes(4, 3)), X, y, {}, "transform"),
        (lj.QuantificationII(levels, 3), codes, y, {}, "transform"),
        (lj.QuantificationIII(levels, num_components=2), codes, None, {}, "transform"),
        (lj.CorrespondenceAnalysis(3, 3, num_components=2), table, None, {}, "row_coordinates"),
        (lj.MultinomialNaiveBayes(4, 3), codes, y, {}, "predict_proba"),
        (lj.LinearClassifier(4, 3, row_loss=lj.losses.squared_hinge), X, y, ridge, "__call__"),
        (lj.OrdinalRegression(4, 3), X, y, {}, "predict_proba"),
        (lj.Multilabel(member, 4), X, codes == 1, ridge, "predict_proba"),
    ]:
        yield type(model).__name__, model, x, labels, keywords, method
    tweedie = lj.GLM(4, family=lj.losses.tweedie(1.5), use_bias=False)
    yield "GLM-tweedie", tweedie, X, y, {}, "predict"
    wide = np.tile(X[:6], 65)
    model = lj.LinearDiscriminantAnalysis(260, 3)
    yield "LinearDiscriminantAnalysis-wide", model, wide.round(2), y[:6], ridge, "predict_proba"
    for basis, x in [
        (lj.Polynomial(4, 2), X),
        (lj.RBF(X[:12], 2.0), X),
        (lj.RandomFourier(4, 12, width=2.0, key=jax.random.key(0)), X),
        (lj.OneHot(levels), codes),
    ]:
        model = lj.BasisExpansion(basis, lj.LeastSquaresClassifier(basis.out_features, 3))
        yield f"BasisExpansion-{type(basis).__name__}", model, x, y, ridge, "__call__"


def main():
    FOLDER.mkdir(exist_ok=True)
    for name, model, x, labels, keywords, method in fits():
        if not (FOLDER / f"{name}.npz").exists():
            frame = pd.DataFrame(x).add_prefix("x")
            fitted, rows = lj.solve(model, frame, labels, **keywords).model, x[:3]
            result = getattr(fitted, method)(rows).tolist()
            record = {"method": method, "X": rows.tolist(), "result": result}
            (FOLDER / f"{name}.json").write_text(json.dumps(record) + "\n")
            lj.save(FOLDER / f"{name}.npz", fitted)


if __name__ == "__main__":
    main()
