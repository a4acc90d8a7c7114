"""The estimators of other losses, beside scikit-learn's and statsmodels'."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from data import blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model, svm
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from statsmodels.miscmodels.ordinal_model import OrderedModel

import linjax as lj
from linjax import sklearn as ours

X, y = blobs(50, 4, 3, shift=1.5)
N = len(y)
ORDER = ["low", "medium", "high"]
GRADES = np.array(ORDER)[y]


@pytest.mark.parametrize(
    ("family", "peer"),
    [
        ("poisson", linear_model.PoissonRegressor(alpha=0.1, tol=1e-12, solver="newton-cholesky")),
        ("gaussian", linear_model.TweedieRegressor(alpha=0.1, tol=1e-12, solver="newton-cholesky")),
        ("gamma", linear_model.GammaRegressor(alpha=0.1, tol=1e-12, solver="newton-cholesky")),
        (
            lj.losses.tweedie(1.5),
            linear_model.TweedieRegressor(
                power=1.5, alpha=0.1, tol=1e-12, solver="newton-cholesky"
            ),
        ),
    ],
)
def test_a_glm_equals_scikit_learns(family, peer):
    weight = 1 + np.arange(N) % 3
    fitted = clone(ours.GLM(family=family, l2=0.1)).fit(X, y + 1, weight)
    peer.fit(X, y + 1, weight)
    assert_allclose(fitted.coef_, peer.coef_, atol=1e-8, strict=True)
    assert_allclose(fitted.intercept_, peer.intercept_, atol=1e-8, strict=True)
    assert_allclose(fitted.predict(X), peer.predict(X), rtol=1e-7)


def test_an_offset_of_log_exposure_fits_the_rates():
    exposure = 1.0 + np.arange(N) % 4
    fitted = ours.GLM(family="poisson").fit(X, y, offset=np.log(exposure))
    rates = linear_model.PoissonRegressor(alpha=0, tol=1e-12, solver="newton-cholesky")
    expected = rates.fit(X, y / exposure, exposure).predict(X) * exposure
    assert_allclose(fitted.predict(X, offset=pd.Series(np.log(exposure))), expected, rtol=1e-7)


def test_a_users_family_takes_its_keywords():
    def scaled(predictor, y, *, scale):
        return scale * jnp.square(predictor - y)

    fitted = ours.GLM(family=scaled, loss_keywords={"scale": 5.0}, l2=1.0).fit(X, y)
    assert_allclose(fitted.coef_, linear_model.Ridge(N / 10).fit(X, y).coef_, atol=1e-9)


def test_a_classifier_takes_an_offset():
    offset = np.linspace(-1, 1, N)
    fitted = ours.LogisticRegression(use_bias=False).fit(X, y == 1, offset=offset)
    peer = sm.GLM(1.0 * (y == 1), X, sm.families.Binomial(), offset=offset).fit(tol=1e-12)
    assert_allclose(fitted.coef_[0], peer.params, atol=1e-8)
    assert_allclose(fitted.predict_proba(X, offset)[:, 1], peer.fittedvalues, atol=1e-8)
    assert_array_equal(fitted.predict(X, offset), peer.fittedvalues > 0.5)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_squared_hinge_is_linear_svc(classes):
    fitted = ours.LinearClassifier(l2=1 / (0.5 * N), use_bias=False).fit(X, y % classes)
    peer = svm.LinearSVC(C=0.5, fit_intercept=False, tol=1e-12).fit(X, y % classes)
    loaded = pickle.loads(pickle.dumps(fitted))
    assert_allclose(loaded.decision_function(X), peer.decision_function(X), atol=1e-6)


@pytest.mark.parametrize(
    ("labels", "order"),
    [
        (GRADES, ["unused", *ORDER]),
        (pd.Series(pd.Categorical(GRADES, ORDER, ordered=True)), None),
        (pl.Series(GRADES, dtype=pl.Enum(ORDER)), None),
    ],
    ids=["given", "pandas", "polars"],
)
def test_ordinal_regression_keeps_the_order_of_its_labels(labels, order):
    peer = OrderedModel(y, X, distr="logit").fit(method="newton", disp=False)
    fitted, expected = ours.OrdinalRegression(order=order).fit(X, labels), peer.predict(X)
    assert (list(fitted.order_), list(fitted.classes_)) == (ORDER, sorted(ORDER))
    assert_allclose(fitted.coef_[0], peer.params[:4], atol=1e-6)
    assert_allclose(fitted.predict_proba(X), expected[:, [2, 0, 1]], atol=1e-6)
    assert_array_equal(fitted.predict(X), np.array(ORDER)[expected.argmax(1)])
    assert_allclose(lj.summary(fitted, X, labels).stderr[-4:], peer.bse[:4], rtol=1e-4)


@pytest.mark.parametrize(("order", "cause"), [(None, "order="), (ORDER[:2], r"\['high'\]")])
def test_ordinal_regression_guesses_no_order_for_text(order, cause):
    with pytest.raises(ValueError, match=cause):
        ours.OrdinalRegression(order=order).fit(X, GRADES)


@pytest.mark.parametrize("count", [2, 3])
def test_multilabel_is_a_fit_for_each_label(count):
    labels = np.column_stack([y == 1, y > 0, np.arange(N) % 2])[:, :count]
    estimator = ours.Multilabel(ours.LogisticRegression(l2=1 / N))
    member = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12)
    peer = OneVsRestClassifier(member).fit(X, labels)
    fitted = clone(estimator).fit(X, sparse.csr_array(labels))
    for method in ("predict", "predict_proba", "decision_function"):
        assert_allclose(getattr(fitted, method)(X), getattr(peer, method)(X), atol=1e-7)
    folds = [(np.arange(0, N, 3), np.arange(1, N, 3))]
    found, expected = (
        cross_val_score(e, X, labels, cv=folds, scoring="roc_auc") for e in (estimator, peer)
    )
    assert_allclose(found, expected, atol=0.02)
