"""Standard errors and tests, against published tables and statsmodels."""

import json

import equinox as eqx
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from data import blobs, mixing, reference, reference_path
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import linjax as lj
from linjax._analysis import student

X, y = blobs(60, 4, 3, shift=1.0)
DESIGN, BINARY = sm.add_constant(X), y == 1
LOGISTIC, POISSON = lj.LogisticRegression(4, 2), lj.GLM(4, family="poisson")


def summarise(model, X, y, robust=False, **keywords):
    return lj.summary(lj.solve(model, X, y, **keywords).model, X, y, robust=robust, **keywords)


def dummies(frame):
    """Treatment coding, with the first level to appear as each factor's base."""
    return np.column_stack([frame[c] == level for c in frame for level in frame[c].unique()[1:]])


def test_heart_disease_table():
    heart = reference("saheart")
    heart["famhist"] = heart.famhist == "Present"
    names = ["sbp", "tobacco", "ldl", "famhist", "obesity", "alcohol", "age"]
    table = summarise(lj.LogisticRegression(7, 2), heart[names], heart.chd)
    assert table.names == ("bias", *names)
    assert_allclose(table.coef, [-4.13, 0.006, 0.08, 0.185, 0.939, -0.035, 0.001, 0.043], atol=5e-4)
    assert_allclose(
        table.stderr, [0.964, 0.006, 0.026, 0.057, 0.225, 0.029, 0.004, 0.01], atol=5e-4
    )


def test_default_table():
    credit = reference("default")
    features = np.column_stack([credit.balance, credit.income / 1000, credit.student == "Yes"])
    table = summarise(lj.LogisticRegression(3, 2), features, credit.default == "Yes")
    # The book prints four places, from a fit that stopped a step short of the last one.
    assert_allclose(table.coef, [-10.8690, 0.0057, 0.0030, -0.6468], atol=1e-4)
    assert_allclose(table.stderr, [0.4923, 0.0002, 0.0082, 0.2362], atol=1e-4)


def test_dobson_table():
    trial = reference("dobson")
    table = summarise(POISSON, dummies(trial[["outcome", "treatment"]]), trial.counts)
    assert_allclose(table.coef, [3.045, -0.4543, -0.2930, 0, 0], rtol=1.7e-4, atol=1e-5)
    assert_allclose(table.stderr, [0.1709, 0.2022, 0.1927, 0.2, 0.2], atol=5e-5)
    assert (round(table.deviance, 4), round(table.aic, 3)) == (5.1291, 56.761)


def test_warpbreaks_table():
    looms = reference("warpbreaks")
    table = summarise(
        lj.GLM(3, family="poisson"), dummies(looms[["wool", "tension"]]), looms.breaks
    )
    assert_allclose(table.coef, [3.69196, -0.20599, -0.32132, -0.51849], atol=6e-6)
    assert (round(table.deviance, 2), round(table.aic, 2)) == (210.39, 493.06)


def test_insurance_table_with_an_offset():
    policies = reference("insurance")
    features, offset = dummies(policies[["District", "Group", "Age"]]), np.log(policies.Holders)
    table = summarise(lj.GLM(9, family="poisson"), features, policies.Claims, offset=offset)
    assert_allclose(table.coef[1:4], [0.025868, 0.038524, 0.234205], atol=1e-6)
    assert_allclose(table.deviance, 51.42003, rtol=1e-6)


@pytest.mark.parametrize(("name", "digits"), [("longley", 13), ("filip", 7)])
def test_nist_certified_errors(name, digits, x64):
    certified = json.loads(reference_path("nist_certified.json").read_text())[name]
    values = reference(name).to_numpy()
    features = values[:, 1:] ** (np.arange(1, 11) if name == "filip" else 1)
    table = summarise(lj.GLM(features.shape[1], family="gaussian"), features, values[:, 0])
    assert_allclose(table.coef, certified["coef"], rtol=10.0**-digits)
    assert_allclose(table.stderr, certified["se"], rtol=10.0**-digits)


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize(
    ("model", "peer", "response"),
    [
        (LOGISTIC, sm.Logit, BINARY),
        (lj.LogisticRegression(4, 3), sm.MNLogit, y),
        (lj.GLM(4, family="probit"), sm.Probit, BINARY),
        (POISSON, sm.Poisson, y),
        (lj.GLM(4, family="gaussian"), sm.OLS, y),
    ],
    ids=["logit", "softmax", "probit", "poisson", "gaussian"],
)
def test_agrees_with_statsmodels(model, peer, response, robust):
    table = summarise(model, X, response, robust)
    fitted = peer(1.0 * response, DESIGN).fit(disp=0, cov_type="HC0" if robust else "nonrobust")
    assert_allclose(table.coef, fitted.params.T, atol=2e-5)
    assert_allclose(table.stderr, fitted.bse.T, rtol=2e-5)
    assert_allclose(table.p_value, fitted.pvalues.T, rtol=2e-3)
    assert_allclose(table.interval, fitted.conf_int(), atol=5e-5)
    assert_allclose(table.aic, fitted.aic + 2 * (peer is sm.OLS), rtol=1e-6)


def test_weights_are_counts_unless_the_errors_are_robust():
    counts = np.arange(180) % 3
    repeated = summarise(LOGISTIC, X.repeat(counts, 0)[::-1], BINARY.repeat(counts)[::-1])
    spoilt = np.where(counts[:, None] == 0, np.nan, X)
    weighted = summarise(LOGISTIC, spoilt, BINARY, sample_weight=counts)
    assert_allclose([*weighted.stderr, weighted.aic], [*repeated.stderr, repeated.aic], rtol=1e-5)
    p = 1 / (1 + np.exp(-DESIGN @ weighted.coef))
    bread = np.linalg.inv(DESIGN.T * (counts * p * (1 - p)) @ DESIGN)
    influence = (DESIGN * (counts * (p - BINARY))[:, None]) @ bread
    robust = summarise(LOGISTIC, spoilt, BINARY, True, sample_weight=counts / 1000)
    assert_allclose(robust.stderr, np.linalg.norm(influence, axis=0), rtol=1e-5)


def test_proportions_have_the_binomial_deviance():
    shares = (y + 1) / 4
    table = summarise(lj.GLM(4, family="logit"), X, shares, sample_weight=np.full(180, 4))
    peer = sm.GLM(np.c_[4 * shares, 4 - 4 * shares], DESIGN, sm.families.Binomial()).fit()
    assert_allclose([*table.stderr, table.deviance], [*peer.bse, peer.deviance], rtol=1e-5)


@pytest.mark.parametrize(
    ("matrix", "shift", "error"),
    [
        (np.diag([1e-20, 1e-4, 1e4, 1e20]), 0, 1e-5),
        (np.eye(4), 1e4, 2e-3),
        (mixing(4, 1e4), 0, 1e-3),
    ],
    ids=["units", "offset", "condition"],
)
def test_errors_keep_their_digits_in_float32(matrix, shift, error):
    change = np.block([[1, np.full((1, 4), shift)], [np.zeros((4, 1)), matrix]])
    back = np.linalg.inv(change)
    covariance = back @ sm.Logit(BINARY, DESIGN).fit(disp=0).cov_params() @ back.T
    table = summarise(LOGISTIC, X @ matrix + shift, BINARY)
    assert_allclose(table.stderr, np.sqrt(np.diag(covariance)), rtol=error)


def test_errors_survive_curvatures_of_very_different_sizes():
    features = np.column_stack([X[:, :3], BINARY])
    counts = np.random.default_rng(0).poisson(np.exp(12.0 * BINARY))
    table = summarise(POISSON, features, counts)
    design = sm.add_constant(features)
    hessian = design.T * np.exp(design @ table.coef) @ design
    assert_allclose(table.stderr, np.sqrt(np.diag(np.linalg.inv(hessian))), rtol=1e-4)


@pytest.mark.parametrize(
    ("extra", "unknown"),
    [(1000 * X[:, 0], [1, 4]), (0 * y + 5, [0, 4]), (0 * y, [4]), (1 - X[:, 1], [0, 2, 4])],
    ids=["repeated", "constant", "zero", "complement"],
)
def test_only_unidentified_coefficients_are_nan(extra, unknown):
    table = summarise(LOGISTIC, np.column_stack([X[:, :3], extra]), BINARY)
    peer = sm.Logit(BINARY, DESIGN[:, :4]).fit(disp=0)
    known = np.setdiff1d(np.arange(5), unknown)
    assert_array_equal(np.flatnonzero(np.isnan(table.coef)), unknown)
    assert_allclose([*table.stderr[known], table.aic], [*peer.bse[known], peer.aic], rtol=1e-5)


def test_an_absent_class_is_not_identified():
    table = summarise(lj.LogisticRegression(4, 3), X, 2 * BINARY)
    assert np.isnan(table.stderr[0]).all()
    assert_allclose(table.stderr[1], sm.Logit(BINARY, DESIGN).fit(disp=0).bse, rtol=2e-5)


def test_a_basis_expansion_is_summarised_in_its_features():
    basis = lj.Polynomial(1, 4)
    table = summarise(lj.BasisExpansion(basis, LOGISTIC), X[:, 1:2], BINARY)
    peer = sm.Logit(BINARY, sm.add_constant(np.asarray(basis(X[:, 1:2]), float))).fit(disp=0)
    assert_allclose(table.stderr, peer.bse, rtol=1e-4)


@pytest.mark.parametrize(("rates", "ratio"), [((0.1, 0.01), 1 / 11), ((0.5, 0.45), 9 / 11)])
def test_odds_ratios_of_two_failure_rates(rates, ratio):
    weights = 100 * np.array([[1 - rate, rate] for rate in rates]).ravel()
    groups = np.pad([[0], [0], [1], [1]], ((0, 0), (0, 3)))
    table = summarise(LOGISTIC, groups, [0, 1, 0, 1], sample_weight=weights)
    assert_allclose(table.odds_ratio[1], ratio, rtol=1e-5)


@pytest.mark.parametrize("weight", [16, 25, 500])
def test_quasi_separation_is_refused(weight):
    x, labels = np.pad([[0]] * 10 + [[1]] * 5, ((0, 0), (0, 3))), [0, 1] * 5 + [1] * 5
    model = eqx.tree_at(lambda m: m.weight, LOGISTIC, weight * np.eye(1, 4, dtype=np.float32))
    with pytest.raises(ValueError, match="separable"):
        lj.summary(model, x, labels)


@pytest.mark.filterwarnings("ignore::linjax.ConvergenceWarning")
@pytest.mark.parametrize("model", [LOGISTIC, lj.LogisticRegression(4, 3), POISSON])
def test_a_fit_with_one_separating_column_is_refused(model):
    features = np.column_stack([X[:, :3], (y == 0) & (X[:, 0] > 1)])
    with pytest.raises(ValueError, match="separable"):
        summarise(model, features, BINARY if model is LOGISTIC else y)


def test_anything_but_the_unpenalised_optimum_is_refused():
    penalised = lj.solve(LOGISTIC, X, BINARY, l2=1e-3).model
    for model, keywords in ((LOGISTIC, {}), (penalised, {}), (penalised, {"l2": 1e-3})):
        with pytest.raises(ValueError, match="unpenalised optimum"):
            lj.summary(model, X, BINARY, **keywords)
    with pytest.raises(ValueError, match="row 0"):
        lj.summary(penalised, X * np.nan, BINARY)
    with pytest.raises(ValueError, match="2 names"):
        lj.summary(penalised, X, BINARY, feature_names=["a", "b"])
    with pytest.raises(TypeError, match="FisherDiscriminant"):
        lj.summary(lj.FisherDiscriminant(4, 2), X, BINARY)


def test_names_stay_text():
    table = summarise(LOGISTIC, pd.DataFrame(X, columns=["<b>", "a & b", "{0}", "x\ny"]), BINARY)
    lines, page = str(table).splitlines(), table._repr_html_()
    assert [line[:5].strip() for line in lines[2:]] == ["bias", "<b>", "a & b", "{0}", r"x\ny"]
    assert "&lt;b&gt;" in page
    assert "<b>" not in page


@pytest.mark.parametrize("freedom", [1, 2.5, 30, 1e7])
def test_students_distribution(freedom):
    t = np.array([0, 0.3, 2, 9, 30])
    assert_allclose(student.two_sided(t, freedom), 2 * stats.t.sf(t, freedom), rtol=1e-8)
    assert_allclose(student.critical(0.05, freedom), stats.t.isf(0.025, freedom), rtol=1e-8)
