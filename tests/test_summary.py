"""Standard errors and tests, against published tables and statsmodels."""

import json

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.api as sm
from data import blobs, mixing, reference, reference_path
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import linjax as lj
import linjax.sklearn

X, y = blobs(60, 4, 3, shift=1.0)
DESIGN, BINARY = sm.add_constant(X), y == 1
LOGISTIC, POISSON = lj.LogisticRegression(4, 2), lj.GLM(4, family="poisson")
GROUPS = np.random.default_rng(1).integers(0, 25, 180)


def summarise(model, X, y, robust=False, clusters=None, level=0.95, **keywords):
    fitted = lj.solve(model, X, y, **keywords).model
    return lj.summary(fitted, X, y, robust=robust, clusters=clusters, level=level, **keywords)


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
    assert_allclose(table.covariance, fitted.cov_params(), rtol=2e-5, atol=1e-7)
    assert_allclose(table.log_likelihood, fitted.llf, rtol=1e-9)
    gain = fitted.ess if peer is sm.OLS else fitted.llr
    assert_allclose(table.null_deviance - table.deviance, gain, rtol=1e-6)

    groups = {"groups": GROUPS}
    table = summarise(model, X, response, clusters=np.char.mod("g%d", GROUPS), level=0.8)
    fitted = peer(1.0 * response, DESIGN).fit(disp=0, cov_type="cluster", cov_kwds=groups)
    assert_allclose(table.stderr, fitted.bse.T, rtol=2e-5)
    assert_allclose(table.interval, fitted.conf_int(0.2), atol=5e-5)


RNG, LOG = np.random.default_rng(2), sm.families.links.Log()
MEAN, OFFSET = np.exp(0.5 + X[:, 0] / 3), np.sin(np.arange(180)) / 2
AMOUNTS, COUNTS = MEAN * RNG.gamma(4, 0.25, 180), RNG.poisson(MEAN * RNG.gamma(2, 0.5, 180))


@pytest.mark.parametrize(
    ("family", "peer", "response"),
    [
        ("cloglog", sm.families.Binomial(sm.families.links.CLogLog()), BINARY),
        ("gamma", sm.families.Gamma(LOG), AMOUNTS),
        (lj.losses.tweedie(1.5), sm.families.Tweedie(LOG, 1.5), COUNTS * AMOUNTS),
        (lj.losses.tweedie(1.8), sm.families.Tweedie(LOG, 1.8), MEAN + AMOUNTS / 3),
        (lj.losses.tweedie(1), sm.families.Tweedie(LOG, 1), COUNTS + 1),
        (lj.losses.tweedie(3), sm.families.InverseGaussian(LOG), AMOUNTS),
        (lj.losses.negative_binomial(0.5), sm.families.NegativeBinomial(alpha=0.5), COUNTS),
    ],
    ids=["cloglog", "gamma", "compound", "many-terms", "quasi", "inverse", "negative-binomial"],
)
def test_other_families_agree_with_statsmodels(family, peer, response):
    model, peer = lj.GLM(4, family=family), sm.GLM(1.0 * response, DESIGN, peer, offset=OFFSET)
    table, fitted = summarise(model, X, response, offset=OFFSET), peer.fit(tol=1e-14)
    assert_allclose(table.coef, fitted.params, atol=2e-6)
    assert_allclose(table.covariance, fitted.cov_params(), rtol=2e-5, atol=1e-8)
    assert_allclose(table.p_value, fitted.pvalues, rtol=2e-3)
    assert_allclose(
        [table.dispersion, table.deviance, table.null_deviance, table.log_likelihood],
        [fitted.scale, fitted.deviance, fitted.null_deviance, fitted.llf],
        rtol=1e-6,
    )
    fitted = peer.fit(tol=1e-14, cov_type="cluster", cov_kwds={"groups": GROUPS})
    table = summarise(model, X, response, clusters=GROUPS, offset=OFFSET)
    assert_allclose(table.stderr, fitted.bse, rtol=2e-5)


def test_the_test_of_a_gamma_model_scales_the_fall_in_deviance():
    tables = [summarise(lj.GLM(d, family="gamma"), X[:, :d], AMOUNTS) for d in (1, 4)]
    part, full = (sm.GLM(AMOUNTS, DESIGN[:, :d], sm.families.Gamma(LOG)).fit() for d in (2, 5))
    expected = (part.deviance - full.deviance) / full.scale, 3
    assert_allclose(lj.likelihood_ratio(*tables)[:2], expected, rtol=1e-5)


@pytest.mark.parametrize("robust", [False, True])
def test_ordinal_regression_agrees_with_statsmodels(robust):
    grades = np.minimum(COUNTS, 3)
    table = summarise(lj.OrdinalRegression(4, 4), X, grades, robust)
    peer = OrderedModel(grades, X, distr="logit")
    fitted = peer.fit(method="newton", disp=0, cov_type="HC0" if robust else "nonrobust")
    # Its parameters are the weights, the first threshold and the logarithms of the gaps.
    slopes = np.tri(3) * np.r_[1, np.exp(fitted.params[5:])]
    change = np.block([[np.zeros((3, 4)), slopes], [np.eye(4), np.zeros((4, 3))]])
    assert table.names[:4] == ("0|1", "1|2", "2|3", "x0")
    assert_allclose(table.coef, np.r_[slopes @ [fitted.params[4], 1, 1], fitted.params[:4]], 1e-5)
    assert_allclose(table.covariance, change @ fitted.cov_params() @ change.T, 1e-4, 1e-6)
    assert_allclose([table.aic, table.null_deviance], [fitted.aic, -2 * fitted.llnull], rtol=1e-8)
    with pytest.raises(ValueError, match="Class 1 has no rows"):
        summarise(lj.OrdinalRegression(4, 4), X, np.where(grades == 1, 0, grades))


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
    with pytest.raises(ValueError, match=r"separable.*concerned: 3"):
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


def test_an_arrow_table_gives_its_names():
    table = summarise(LOGISTIC, pa.table(dict(zip("abcd", X.T, strict=True))), BINARY)
    assert table.names == ("bias", *"abcd")


def test_robust_errors_for_counts_are_those_of_the_repeated_rows():
    counts = np.arange(180) % 4
    for clusters in (None, GROUPS):
        rows = np.arange(180).repeat(counts)
        again = None if clusters is None else clusters[rows]
        repeated = summarise(POISSON, X[rows], y[rows], True, again)
        weighted = summarise(POISSON, X, y, "counts", clusters, sample_weight=counts)
        assert_allclose(weighted.covariance, repeated.covariance, rtol=1e-4, atol=1e-8)
    peer = sm.GLM(y, DESIGN, sm.families.Poisson(), freq_weights=counts + 1).fit(cov_type="HC0")
    table = summarise(POISSON, X, y, "counts", sample_weight=counts + 1)
    assert_allclose(table.stderr, peer.bse, rtol=1e-5)


def test_clusters_with_sampling_weights_agree_with_statsmodels():
    weights = 1 + np.arange(180) % 4
    peer = sm.WLS(y, DESIGN, weights).fit(cov_type="cluster", cov_kwds={"groups": GROUPS})
    model = lj.GLM(4, family="gaussian")
    table = summarise(model, X, y, clusters=GROUPS, sample_weight=weights / 1000)
    assert_allclose(table.stderr, peer.bse, rtol=1e-6)
    assert "25 clusters" in str(table)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"clusters": GROUPS[1:]}, r"must be \(180,\)"),
        ({"clusters": 0 * GROUPS}, "two clusters"),
        ({"clusters": np.where(np.arange(180) == 7, np.nan, GROUPS)}, "row 7 is missing"),
        ({"clusters": pd.array(["a", None] * 90, "string")}, "row 1 is missing"),
        ({"level": 95}, "such as 0.95"),
        ({"robust": "HC3"}, "counts"),
    ],
)
def test_bad_options_are_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        summarise(LOGISTIC, X, BINARY, **keywords)


def test_every_route_gives_one_table():
    model = lj.solve(LOGISTIC, X, BINARY).model
    expected = lj.summary(model, X, BINARY, clusters=GROUPS)
    batches = [(X[i : i + 50], BINARY[i : i + 50]) for i in range(0, 180, 50)]
    for data in ((batches,), (sparse.csr_array(X), BINARY), jax.device_put((X, BINARY))):
        table = lj.summary(model, *data, clusters=GROUPS)
        assert_allclose(table.covariance, expected.covariance, rtol=1e-5, atol=1e-7)
        assert_allclose(table.null_deviance, expected.null_deviance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_deviances_of_huge_counts(dtype):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((40, 1)).astype(dtype)
    design, trials = sm.add_constant(x.astype(float)), np.full(40, 1e7)
    shares = rng.binomial(10**7, special.expit(design @ [0.2, 0.5])) / 1e7
    peer = sm.GLM(shares, design, sm.families.Binomial(), var_weights=trials).fit()
    table = summarise(lj.GLM(1, family="logit"), x, shares, sample_weight=trials)
    assert_allclose(table.deviance, peer.deviance, rtol=1e-6)

    counts = rng.poisson(1e12 * np.exp(design[:, 1] / 2)).astype(float)
    peer = sm.GLM(counts, design, sm.families.Poisson()).fit()
    table = summarise(lj.GLM(1, family="poisson"), x, counts)
    # At such counts, Pearson's statistic is the deviance to six digits, and has no cancellation.
    assert_allclose(table.deviance, peer.pearson_chi2, rtol=1e-5)
    assert_allclose(table.coef, peer.params, atol=1e-3 * peer.bse.min(), rtol=0)
    spread = np.log(2 * np.pi * counts).sum()
    assert_allclose(table.log_likelihood, -(peer.pearson_chi2 + spread) / 2, rtol=1e-6)


def test_a_probit_error_with_a_row_far_in_the_wrong_tail():
    rng = np.random.default_rng(0)
    x = np.r_[300, rng.standard_normal(99_999)].astype(np.float32)
    labels = np.r_[False, x[1:] > rng.standard_normal(99_999)]
    table = summarise(lj.GLM(1, family="probit"), x[:, None], labels)
    design = sm.add_constant(x.astype(float))
    margins = (2 * labels - 1) * (design @ table.coef)
    ratio = np.exp(stats.norm.logpdf(margins) - special.log_ndtr(margins))
    hessian = design.T * (ratio * (ratio + margins)) @ design
    assert_allclose(table.stderr, np.sqrt(np.diag(np.linalg.inv(hessian))), rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sentinel", [1e7, 1e12])
def test_a_sentinel_that_is_predicted_rightly_changes_no_error(sentinel, dtype):
    spoilt = np.vstack([X, [0, sentinel, 0, 0]], dtype=dtype)
    table = summarise(LOGISTIC, spoilt, np.r_[BINARY, True])
    assert_allclose(table.stderr, sm.Logit(BINARY, DESIGN).fit(disp=0).bse, rtol=1e-5)
    with pytest.raises(ValueError, match="unpenalised optimum"):
        lj.summary(lj.solve(LOGISTIC, X, BINARY, l2=0.01).model, spoilt, np.r_[BINARY, True])


def test_no_bias_and_offsets_agree_with_statsmodels():
    offset = np.sin(np.arange(180))
    table = summarise(lj.LogisticRegression(4, 2, use_bias=False), X + 3, BINARY, offset=offset)
    peer = sm.GLM(BINARY, X + 3, sm.families.Binomial(), offset=offset).fit()
    assert table.names == ("x0", "x1", "x2", "x3")
    assert_allclose(table.covariance, peer.cov_params(), rtol=1e-4)
    assert_allclose([table.aic, table.null_deviance], [peer.aic, peer.null_deviance], rtol=1e-8)
    table = summarise(lj.LogisticRegression(5, 3, use_bias=False), DESIGN, y)
    assert_allclose(table.stderr, sm.MNLogit(y, DESIGN).fit(disp=0).bse.T, rtol=2e-5)


@pytest.mark.parametrize(
    ("model", "peer", "response"),
    [
        (lambda d: lj.LogisticRegression(d, 2), sm.Logit, BINARY),
        (lambda d: lj.LogisticRegression(d, 3), sm.MNLogit, y),
        (lambda d: lj.GLM(d, family="poisson"), sm.Poisson, y),
        (lambda d: lj.GLM(d, family="gaussian"), sm.OLS, y),
    ],
    ids=["logit", "softmax", "poisson", "gaussian"],
)
def test_likelihood_ratios_down_to_no_features(model, peer, response):
    full, larger = peer(1.0 * response, DESIGN).fit(disp=0), summarise(model(4), X, response)
    for width in (0, 3):
        part = peer(1.0 * response, DESIGN[:, : width + 1]).fit(disp=0)
        smaller = summarise(model(width), X[:, :width], response)
        assert_allclose(smaller.stderr, part.bse.T, rtol=2e-5)
        statistic, freedom = 2 * (full.llf - part.llf), full.params.size - part.params.size
        expected = statistic, freedom, stats.chi2.sf(statistic, freedom)
        assert_allclose(lj.likelihood_ratio(smaller, larger), expected, rtol=1e-6)


def test_models_that_cannot_be_nested_are_not_compared():
    smaller = summarise(lj.LogisticRegression(2, 2), X[:, :2], BINARY)
    for larger, message in (
        (smaller, "contain the first"),
        (summarise(lj.LogisticRegression(3, 2), X[:, [0, 2, 3]], BINARY), "contain the first"),
        (summarise(LOGISTIC, X[1:], BINARY[1:]), "same rows"),
        (summarise(POISSON, X, BINARY), "one family"),
        (summarise(LOGISTIC, X, BINARY, True), "robust"),
    ):
        with pytest.raises(ValueError, match=message):
            lj.likelihood_ratio(smaller, larger)


def test_an_estimator_shows_its_labels():
    frame, labels = pd.DataFrame(X, columns=[*"abcd"]), np.array(["fox", "hen", "owl"])[y]
    estimator = linjax.sklearn.LogisticRegression().fit(frame, labels)
    table, peer = lj.summary(estimator, frame, labels), sm.MNLogit(y, DESIGN).fit(disp=0)
    assert "class owl against class fox" in str(table)
    found = table.to_frame()
    assert_allclose(found.stderr, peer.bse.T.ravel(), rtol=1e-8)
    assert_allclose(found.loc[("owl", "b"), ["lower", "upper"]], peer.conf_int()[1, 2], rtol=1e-8)

    labels = np.where(BINARY, "ill", "well")
    estimator = linjax.sklearn.LogisticRegression(class_weight={"ill": 2}).fit(frame, labels)
    table = lj.summary(estimator, frame, labels)
    assert str(table).startswith("Logit model of well against ill, 240 rows")
    assert list(table.to_frame().index) == ["bias", *"abcd"]
    with pytest.raises(ValueError, match="unpenalised"):
        lj.summary(estimator.set_params(l2=0.1).fit(frame, labels), frame, labels)

    grades = pd.Categorical.from_codes(y, ["low", "fair", "high"], ordered=True)
    table = lj.summary(linjax.sklearn.OrdinalRegression().fit(frame, grades), frame, grades)
    assert table.names == ("low|fair", "fair|high", *"abcd")

    estimator = linjax.sklearn.GLM(family="poisson").fit(X, y, offset=X[:, 0] ** 2 / 9)
    peer = sm.Poisson(y, DESIGN, offset=X[:, 0] ** 2 / 9).fit(disp=0)
    assert_allclose(lj.summary(estimator, X, y, offset=X[:, 0] ** 2 / 9).stderr, peer.bse, 1e-8)
