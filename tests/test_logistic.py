import warnings

import equinox as eqx
import jax
import numpy as np
import oracles
import pytest
import statsmodels.api as sm
from data import blobs, mixing, reference, vowel_errors
from scipy import optimize, special
from sklearn import linear_model

import linjax as lj


def solve(X, y, classes=3, **keywords):
    return lj.solve(lj.LogisticRegression(np.shape(X)[1], classes), X, y, **keywords)


def gradient(model, X, y, l2):
    """Of the smooth part of the loss, in float64, with the bias last."""
    weight, bias = np.asarray(model.weight, float), np.asarray(model.bias, float)
    scores = X @ weight.T + bias
    residuals = (
        special.expit(scores) - y[:, None]
        if len(bias) == 1
        else special.softmax(scores, 1) - np.eye(len(bias))[y]
    )
    return residuals.T @ oracles.with_ones(X) / len(X) + l2 * np.c_[weight, 0 * bias]


def test_the_vowel_table():
    assert vowel_errors(lj.LogisticRegression(10, 11)) == (118, 237)


def test_the_heart_disease_coefficients():
    table = reference("saheart").assign(famhist=lambda t: t.famhist == "Present")
    columns = ["sbp", "tobacco", "ldl", "famhist", "obesity", "alcohol", "age"]
    model = solve(table[columns], table.chd, 2).model
    published = [-4.130, 0.006, 0.080, 0.185, 0.939, -0.035, 0.001, 0.043]
    np.testing.assert_allclose(np.r_[model.bias, model.weight[0]], published, atol=5e-4)


def test_the_score_is_the_log_odds():
    X, y = blobs(30, 4, 2)
    model = solve(X, y, 2, l2=0.1).model
    score, p = model(X)[:, 1], np.asarray(model.predict_proba(X), float)
    np.testing.assert_allclose(p, np.c_[special.expit(-score), special.expit(score)], atol=1e-6)
    np.testing.assert_allclose(np.log(p[:, 1] / p[:, 0]), score, atol=2e-6)


def test_the_softmax_hessian_has_one_class_fewer_in_rank():
    X, y = blobs(30, 4, 3)
    model = solve(X, y, l2=0.1).model
    hessian = oracles.softmax_hessian(
        oracles.with_ones(X), special.softmax(np.asarray(model(X), float), 1)
    )
    assert np.linalg.matrix_rank(hessian.reshape(15, 15)) == 5 * 2
    np.testing.assert_allclose(np.c_[model.weight, model.bias].sum(0), 0, atol=1e-6)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("shape", [(30, 4), (4, 30)], ids=["tall", "wide"])
def test_c_is_one_over_l2_n(classes, shape):
    X, y = blobs(*shape, classes)
    peer = linear_model.LogisticRegression(C=0.5, tol=1e-12, solver="newton-cholesky").fit(X, y)
    model = solve(X, y, classes, l2=2 / len(X)).model
    np.testing.assert_allclose(model.weight, peer.coef_, atol=5e-6)
    np.testing.assert_allclose(model.bias, peer.intercept_, atol=5e-6)


@pytest.mark.parametrize(
    ("rows", "features", "classes", "condition"),
    [(100, 4, 2, 1), (100, 4, 3, 100), (4, 30, 3, 1), (1000, 60, 10, 30), (10, 300, 2, 1)],
)
@pytest.mark.parametrize("l2", [0.0, 0.01])
def test_l1_meets_the_optimality_conditions(rows, features, classes, condition, l2):
    X, y = blobs(rows, features, classes)
    X, l1 = 3 * X @ mixing(features, condition), 0.02
    solution = solve(X, y, classes, l1=l1, l2=l2)
    weight, slope = np.asarray(solution.model.weight), gradient(solution.model, X, y, l2)
    assert solution.converged
    assert 0 < (weight == 0).sum() < weight.size
    assert np.abs(slope[:, :-1][weight == 0]).max() <= l1 + 3e-5
    np.testing.assert_allclose((slope[:, :-1] + l1 * np.sign(weight))[weight != 0], 0, atol=3e-5)
    np.testing.assert_allclose(slope[:, -1], 0, atol=3e-5)
    assert solution.loss == pytest.approx(float(solution.model.loss(X, y, l1=l1, l2=l2)), rel=1e-5)


def test_many_classes_share_one_preconditioner():
    X, y = blobs(3, 256, 300, shift=4)
    solution = solve(X, y, 300, l2=1e-2)
    assert solution.converged
    np.testing.assert_allclose(gradient(solution.model, X, y, 1e-2), 0, atol=2e-6)


def test_soft_labels_are_weighted_copies():
    X, _ = blobs(30, 4, 3)
    T = np.random.default_rng(0).dirichlet(np.ones(3), len(X))
    copies = np.tile(X, (3, 1)), np.repeat(np.arange(3), len(X))
    peer = linear_model.LogisticRegression(C=np.inf, tol=1e-12, solver="newton-cg").fit(
        *copies, T.T.ravel()
    )
    np.testing.assert_allclose(solve(X, T).model.predict_proba(X), peer.predict_proba(X), atol=5e-6)


def test_scaled_columns_take_as_many_steps():
    X, y = blobs(100, 4, 2)
    plain, scaled = solve(X, y, 2), solve(X * [1e-4, 1e4, 1, 1], y, 2)
    assert abs(plain.steps - scaled.steps) <= 1
    np.testing.assert_allclose(
        scaled.model.predict_proba(X * [1e-4, 1e4, 1, 1]), plain.model.predict_proba(X), atol=5e-6
    )


def test_the_search_starts_from_the_given_model():
    X, y = blobs(30, 4, 3)
    first = solve(X, y, l2=1e-3)
    assert lj.solve(first.model, X, y, l2=1e-3).steps <= 2 < first.steps


def test_a_wild_start_reaches_the_same_optimum():
    X, y = blobs(100, 4, 3)
    wild = lj.solve(lj.LogisticRegression(4, 3, key=jax.random.key(0)), 1e6 * X, y)
    np.testing.assert_allclose(
        wild.model.predict_proba(1e6 * X), oracles.logistic_probabilities(X, y, 3), atol=5e-6
    )


def test_running_out_of_steps_warns_and_gives_a_usable_model():
    X, y = blobs(30, 4, 3)
    with pytest.warns(lj.ConvergenceWarning, match="max_steps"):
        solution = solve(X, y, l2=1e-6, max_steps=1)
    assert solution.steps == 1
    assert solution.loss == pytest.approx(float(solution.model.loss(X, y, l2=1e-6)), rel=1e-5)
    assert (solution.model.predict(X) == y).mean() > 0.8


def is_separable(X, y, classes):
    """Whether some direction raises a margin and lowers none: a linear programme."""
    design = oracles.with_ones(X)
    gaps = np.eye(classes)[y][:, None] - np.eye(classes)
    margins = (gaps[..., None] * design[:, None, None]).reshape(len(X) * classes, -1)
    return (
        -optimize.linprog(-margins.sum(0), -margins, np.zeros(len(margins)), bounds=(-1, 1)).fun
        > 1e-6
    )


@pytest.mark.parametrize("classes", [2, 3])
def test_separation_is_reported_exactly_when_there_is_no_minimum(classes, both_precisions):
    verdicts = []
    for seed in range(40):
        X, y = blobs(10 + seed, 4, classes, seed=seed, shift=2.5)
        X = X.round() if seed % 2 else X
        with warnings.catch_warnings(action="ignore", category=lj.ConvergenceWarning):
            solution = solve(X, y, classes)
        assert np.isfinite(solution.model.weight).all()
        verdicts.append(
            (
                bool(solution.status == lj.Status.separable),
                bool(solution.converged),
                is_separable(X, y, classes),
            )
        )
    assert all(reported == truth != converged for reported, converged, truth in verdicts), verdicts
    assert 5 < sum(truth for *_, truth in verdicts) < 35


@pytest.mark.parametrize(
    ("rows", "features", "classes"), [(5, 1, 2), (20_000, 60, 2), (4000, 60, 10)]
)
def test_a_rare_dummy_with_one_outcome_is_quasi_separation(rows, features, classes):
    X, y = blobs(rows, features, classes, shift=1.0)
    X[:, -1] = np.arange(len(X)) >= len(X) - 3
    with pytest.warns(lj.ConvergenceWarning, match="separable"):
        assert not solve(X, y, classes).converged


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("start", [0.0, 20.0, 200.0])
def test_quasi_separation_is_reported_from_any_start(classes, start):
    X, y = blobs(100, 4, classes, shift=1.0)
    X[:, 3] = (y == 1) & (X[:, 0] > 0)
    model = lj.LogisticRegression(4, classes)
    model = eqx.tree_at(lambda m: m.weight, model, model.weight.at[classes - 2, 3].set(start))
    with pytest.warns(lj.ConvergenceWarning, match="separable"):
        assert not lj.solve(model, X, y).converged


def test_a_thin_overlap_is_not_separation():
    x = np.random.default_rng(0).standard_normal((20_000, 1)).astype(np.float32)
    y = (x[:, 0] + np.random.default_rng(1).logistic(size=len(x)) / 1000 > 0).astype(int)
    assert x[y == 0].max() > x[y == 1].min()
    peer = sm.Logit(y, sm.add_constant(x.astype(float)))
    with np.errstate(over="ignore", divide="ignore"):
        expected = peer.fit(disp=0, maxiter=100).params[1]
    assert solve(x, y, 2).model.weight[0, 0] == pytest.approx(expected, rel=1e-4)


def test_a_separable_fit_classifies_but_has_no_derivative():
    X, y = blobs(30, 4, 2, shift=20)

    def held_out(X):
        model = solve(X, y, 2).model
        return model.weight.sum(), model.predict(X)

    slope, predicted = jax.jit(jax.grad(held_out, has_aux=True))(X)
    assert np.isnan(slope).all()
    np.testing.assert_array_equal(predicted, y)


def test_an_absent_class_gets_no_probability():
    X, y = blobs(100, 4, 2)
    probabilities = solve(X, 2 * y).model.predict_proba(X)
    assert probabilities[:, 1].max() < 1e-30
    np.testing.assert_allclose(
        probabilities[:, ::2], oracles.logistic_probabilities(X, y, 2), atol=5e-6
    )


FAMILIES = {
    "gaussian": sm.families.Gaussian(),
    "logit": sm.families.Binomial(),
    "probit": sm.families.Binomial(sm.families.links.Probit()),
    "poisson": sm.families.Poisson(),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_glms_agree_with_statsmodels(family):
    X, y = blobs(100, 4, 2, shift=1.0)
    rng, offset = np.random.default_rng(0), X[:, 2] ** 2 / 5
    y = {
        "gaussian": X[:, 0] + rng.standard_normal(200),
        "poisson": rng.poisson(np.exp(X[:, 0] + 2)),
    }.get(family, y)
    peer = sm.GLM(y, sm.add_constant(X), FAMILIES[family], offset=offset).fit(tol=1e-13)
    solution = lj.solve(lj.GLM(4, family=family), X, y, offset=offset)
    model = solution.model
    np.testing.assert_allclose(np.r_[model.bias, model.weight[0]], peer.params, atol=5e-6)
    np.testing.assert_allclose(model.predict(X, offset=offset), peer.mu, rtol=2e-5, atol=2e-6)
    likelihood = FAMILIES[family].loglike(y, peer.mu, scale=1.0) / len(X)
    np.testing.assert_allclose(
        [solution.loss, model.loss(X, y, offset=offset)], -likelihood, rtol=1e-5
    )


def test_a_level_with_only_zero_counts_has_no_estimate():
    x, y = np.repeat([0.0, 1], 5)[:, None], [3, 1, 4, 1, 5, 0, 0, 0, 0, 0]
    with pytest.warns(lj.ConvergenceWarning, match="separable"):
        model = lj.solve(lj.GLM(1, family="poisson"), x, y).model
    np.testing.assert_allclose(model.predict([[0.0], [1.0]]), [2.8, 0], atol=1e-5)


@pytest.mark.parametrize(("rows", "classes"), [(25_000, 2), (500, 20)])
def test_a_start_deep_among_separated_rows_is_noticed_with_a_sampled_hessian(rows, classes):
    X, y = blobs(rows, 16, classes, shift=1.0)
    X[:, 15] = np.arange(len(X)) < 5  # All five are of class 0.
    model = lj.LogisticRegression(16, classes)
    for _start in ("the guess from the moments", "the last fit"):
        with pytest.warns(lj.ConvergenceWarning, match="separable"):
            model = lj.solve(model, X, y).model
