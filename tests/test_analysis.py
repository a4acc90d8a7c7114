"""The hat matrix, leave-one-out scores, and the directions that separate two classes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import blobs, mixing
from numpy.testing import assert_allclose
from scipy import optimize, stats

import linjax as lj

X, Y = blobs(8, 4, 3)
WIDE, WIDE_Y = blobs(4, 30, 3)
LEAST_SQUARES, LDA = lj.LeastSquaresClassifier, lj.LinearDiscriminantAnalysis


def hat(x):
    design = np.c_[np.ones(len(x)), x]
    return design @ np.linalg.pinv(design)


def refits(model, x, y, l2, **each):
    def score(i):
        others = np.arange(len(x)) != i
        rest = {name: values[others] for name, values in each.items()}
        return lj.solve(model, x[others], y[others], l2=l2, **rest).model(x[i])

    return np.array([score(i) for i in range(len(x))])


def test_hat_matrix_is_the_projection_that_gives_the_fitted_values():
    matrix = np.asarray(lj.hat_matrix(X))
    assert_allclose(matrix, hat(X), atol=1e-6)
    assert_allclose(matrix, matrix.T, atol=1e-7)
    assert_allclose(matrix @ matrix, matrix, atol=1e-6)
    assert_allclose(np.trace(matrix), 5, atol=1e-5)
    assert_allclose(matrix @ np.eye(3)[Y], lj.solve(LEAST_SQUARES(4, 3), X, Y).model(X), atol=5e-6)


@pytest.mark.parametrize(
    ("x", "same_span", "tolerance"),
    [
        (X, X, 1e-6),
        (X * [1e-20, 1, 1e10, 1e20], X, 1e-6),
        (X + 1e3, X, 1e-3),
        (X @ mixing(4, 1e4), X, 1e-3),
        (np.c_[X[:, :2], X[:, 0], np.ones(24)], X[:, :2], 1e-6),
        (WIDE, WIDE, 5e-6),
    ],
    ids=["plain", "units", "offset", "ill-conditioned", "collinear", "wide"],
)
def test_leverage_is_the_hat_diagonal_of_the_span(x, same_span, tolerance):
    assert_allclose(lj.leverage(x), np.diag(hat(same_span)), atol=tolerance)


def test_leverage_works_where_the_hat_matrix_is_refused():
    x = np.random.default_rng(0).standard_normal((20_001, 4))
    with pytest.raises(ValueError, match=r"20,001 x 20,001.*leverage"):
        lj.hat_matrix(x)
    assert_allclose(np.asarray(lj.leverage(x), float).sum(), 5, rtol=1e-5)


def test_traced_hat_matrix_is_nan_for_bad_data_alone():
    good, bad = jax.vmap(lj.hat_matrix)(np.stack([X, np.where(X > 3, np.nan, X)]))
    assert_allclose(good, hat(X), atol=1e-6)
    assert np.isnan(bad).all()


@pytest.mark.parametrize(
    "call",
    [
        lj.leverage,
        lj.hat_matrix,
        lambda x: lj.leave_one_out(LEAST_SQUARES(4, 3), x, Y),
        lambda x: lj.leave_one_out(LDA(4, 3), x, Y),
        lambda x: lj.leave_one_out(lj.LogisticRegression(4, 3), x, Y, l2=0.1),
        lambda x: lj.mean_difference(x, Y == 0),
    ],
)
def test_a_nan_is_named(call):
    x = X.copy()
    x[5, 2] = np.nan
    with pytest.raises(ValueError, match="row 5, column 2"):
        call(x)


def test_held_out_residual_is_the_residual_over_one_less_leverage():
    t = np.eye(3)[Y]
    expected = t - (t - hat(X) @ t) / (1 - np.diag(hat(X)))[:, None]
    assert_allclose(lj.leave_one_out(LEAST_SQUARES(4, 3), X, Y), expected, atol=5e-6)


LONE_DUMMY = np.c_[X[:, :3], np.arange(24) == 3]
OUTLIER = X + 1e3 * np.outer(np.arange(24) == 3, [1, 0, 0, 0])


@pytest.mark.parametrize("family", [LEAST_SQUARES, LDA])
@pytest.mark.parametrize(
    ("x", "y", "l2"),
    [
        (X, Y, 0.0),
        (X, Y, 0.3),
        (X, np.minimum(Y, 1), 0.3),
        (X, np.where(np.arange(24) == 23, 2, Y % 2), 0.0),
        (np.c_[X[:, :3], X[:, 0]], Y, 0.0),
        (LONE_DUMMY, Y, 0.0),
        (LONE_DUMMY, Y, 1e-3),
        (OUTLIER, Y, 0.0),
        (WIDE, WIDE_Y, 0.5),
    ],
    ids=["plain", "l2", "absent", "one-row", "repeat", "dummy", "dummy-l2", "outlier", "wide"],
)
def test_leave_one_out_equals_refits(family, x, y, l2):
    model = family(x.shape[1], 3)
    scores = lj.leave_one_out(model, x, y, l2=l2)
    assert_allclose(scores, refits(model, x, y, l2), rtol=5e-5, atol=5e-5)


@pytest.mark.parametrize("x", [WIDE, WIDE[[0, *range(11)]]], ids=["distinct", "repeated-row"])
def test_unpenalised_wide_leave_one_out_equals_shortest_refits(x):
    model = LEAST_SQUARES(30, 3)
    assert_allclose(lj.leave_one_out(model, x, WIDE_Y), refits(model, x, WIDE_Y, 0.0), atol=1e-5)


@pytest.mark.parametrize(
    "model", [LEAST_SQUARES(4, 2), LEAST_SQUARES(4, 2, targets="fisher"), LDA(4, 2)]
)
def test_two_class_leave_one_out_equals_refits(model):
    scores = lj.leave_one_out(model, X, Y == 0, l2=0.1)
    assert_allclose(scores, refits(model, X, Y == 0, 0.1), atol=2e-5)


@pytest.mark.parametrize(
    ("family", "x", "y"), [(LEAST_SQUARES, WIDE, WIDE_Y), (LDA, LONE_DUMMY, Y)], ids=["dual", "LDA"]
)
def test_leave_one_out_is_differentiable_in_the_penalty(x64, family, x, y):
    def scores(l2):
        return lj.leave_one_out(family(x.shape[1], 3), x, y, l2=l2)

    l2, step = (1e-2, 1e-6) if family is LEAST_SQUARES else (1e-6, 1e-10)
    value, slope = jax.jit(lambda l2: jax.jvp(scores, (l2,), (1.0,)))(l2)
    assert_allclose(value, scores(l2), rtol=1e-9, atol=1e-9)
    assert_allclose(slope, (scores(l2 + step) - scores(l2 - step)) / (2 * step), 1e-5, 1e-4)


@pytest.mark.parametrize("family", [LEAST_SQUARES, LDA])
@pytest.mark.parametrize(
    ("x", "y", "l2"),
    [
        (X, Y, 0.0),
        (X, Y, 0.3),
        (X, Y, np.array([0, 1, 0.1, 5])),
        (X, np.where(np.arange(24) == 23, 2, Y % 2), 0.3),
        (WIDE, WIDE_Y, 0.5),
    ],
    ids=["plain", "l2", "each-l2", "one-row", "wide"],
)
def test_weighted_leave_one_out_equals_refits(family, x, y, l2):
    model, weight = family(x.shape[1], 3), np.arange(len(x)) % 5 * 0.7
    scores = lj.leave_one_out(model, x, y, l2=l2, sample_weight=weight)
    assert_allclose(scores, refits(model, x, y, l2, sample_weight=weight), rtol=5e-5, atol=5e-5)


@pytest.mark.parametrize(("x", "y"), [(X + 2, Y), (WIDE + 2, WIDE_Y)], ids=["tall", "wide"])
def test_leave_one_out_without_a_bias_equals_refits(x, y):
    model = LEAST_SQUARES(x.shape[1], 3, use_bias=False)
    assert_allclose(lj.leave_one_out(model, x, y, l2=0.5), refits(model, x, y, 0.5), atol=2e-5)


TALL, TALL_Y = blobs(40, 4, 3, shift=1.0)
UNEVEN, OFFSET = np.arange(120) % 4 * 0.7, np.sin(np.arange(120))


@pytest.mark.parametrize(
    ("model", "x", "y", "l2", "each"),
    [
        (lj.LogisticRegression(4, 2), TALL, TALL_Y == 1, 0.0, {}),
        (lj.LogisticRegression(4, 3), TALL, TALL_Y, 0.0, {}),
        (lj.LogisticRegression(4, 3), TALL, TALL_Y, 0.1, {"sample_weight": UNEVEN}),
        (lj.LogisticRegression(4, 2, use_bias=False), TALL, TALL_Y == 1, [0, 1, 0.1, 5], {}),
        (lj.GLM(4, family="probit"), TALL, TALL_Y == 1, 0.01, {"offset": OFFSET}),
        (lj.GLM(4, family="poisson"), TALL, TALL_Y, 0.0, {"sample_weight": UNEVEN}),
        (lj.OrdinalRegression(4, 3), TALL, TALL_Y, 0.01, {}),
        (lj.GLM(4, family="gamma"), TALL, TALL_Y + 0.5, 0.01, {}),
        (lj.LogisticRegression(30, 3), WIDE, WIDE_Y, 2.0, {}),
        (lj.LogisticRegression(30, 3, use_bias=False), WIDE + 1, WIDE_Y, 2.0, {}),
    ],
    ids=[
        "logit",
        "softmax",
        "weights",
        "no-bias",
        "offset",
        "poisson",
        "ordinal",
        "gamma",
        "wide",
        "wide-no-bias",
    ],
)
def test_one_newton_step_goes_most_of_the_way_to_each_refit(model, x, y, l2, each):
    offset = each.get("offset", 0 * y)[:, None]
    exact = refits(model, x, y, l2, **each) + offset
    gap = np.abs(lj.solve(model, x, y, l2=l2, **each).model(x) + offset - exact)
    error = np.abs(lj.leave_one_out(model, x, y, l2=l2, **each) - exact)
    assert error.mean() < (0.1 if len(x) < 20 else 0.05) * gap.mean()
    assert error.max() < 0.15 * gap.max()


@pytest.mark.parametrize("x", [X, LONE_DUMMY, OUTLIER], ids=["plain", "dummy", "outlier"])
def test_one_newton_step_is_exact_for_a_gaussian(x):
    model = lj.GLM(4, family="gaussian")
    scores = lj.leave_one_out(model, x, Y, l2=1e-3)
    assert_allclose(scores, refits(model, x, Y, 1e-3), rtol=5e-5, atol=5e-5)


def test_a_basis_expansion_is_left_out_in_its_features():
    basis, head = lj.Polynomial(1, 2), lj.LogisticRegression(2, 3)
    scores = lj.leave_one_out(lj.BasisExpansion(basis, head), TALL[:, :1], TALL_Y, l2=0.1)
    assert_allclose(scores, lj.leave_one_out(head, basis(TALL[:, :1]), TALL_Y, l2=0.1), atol=1e-5)


def test_newton_steps_are_differentiable_in_the_penalty(x64):
    def scores(l2):
        return lj.leave_one_out(lj.LogisticRegression(4, 3), TALL, TALL_Y, l2=l2)

    slope = jax.jit(jax.jacfwd(scores))(0.1)
    assert_allclose(slope, (scores(0.1 + 1e-5) - scores(0.1 - 1e-5)) / 2e-5, atol=1e-5)


def test_leave_one_out_points_other_models_to_cross_validate():
    with pytest.raises(TypeError, match=r"GaussianNaiveBayes.*cross_validate"):
        lj.leave_one_out(lj.GaussianNaiveBayes(4, 3), X, Y)
    with pytest.raises(ValueError, match=r"l1.*cross_validate"):
        lj.leave_one_out(lj.LogisticRegression(4, 3), X, Y, l1=0.1)


# Two classes of unequal size and shape.
LABELS = np.repeat([0, 1], [70, 30])
PAIR = np.random.default_rng(1).standard_normal((100, 4))
PAIR[70:] = PAIR[70:] @ (3 * mixing(4, 10)) + [2, 1, 0, -1]
GAP = PAIR[70:].mean(0) - PAIR[:70].mean(0)
S1, S2 = np.cov(PAIR[70:].T, bias=True), np.cov(PAIR[:70].T, bias=True)


def unit(vector):
    return np.ravel(vector) / np.linalg.norm(vector)


def score_moments(weight, bias):
    f = PAIR @ np.ravel(weight) + bias
    return f[70:].mean(), f[70:].var(), f[:70].mean(), f[:70].var()


def unweighted(m1, v1, m2, v2):
    return (m1 - m2) ** 2 / (v1 + v2)


def variance_ratio(m1, v1, m2, v2):
    mean = 0.3 * m1 + 0.7 * m2
    return (0.3 * (m1 - mean) ** 2 + 0.7 * (m2 - mean) ** 2) / (0.3 * v1 + 0.7 * v2)


def margin(m1, v1, m2, v2):
    return (m1 - m2) / (v1**0.5 + v2**0.5)


def gaussian_error(m1, v1, m2, v2, cdf=jax.scipy.stats.norm.cdf):
    return 0.3 * cdf(-m1 / v1**0.5) + 0.7 * cdf(m2 / v2**0.5)


def squared_error(m1, v1, m2, v2):
    return 0.3 * ((m1 - 1) ** 2 + v1) + 0.7 * ((m2 + 1) ** 2 + v2)


def test_mean_difference_parts_the_means_most_but_ignores_the_spread():
    direction = np.asarray(lj.mean_difference(PAIR, LABELS))
    assert_allclose(direction, unit(GAP), atol=1e-6)
    fisher = unit(np.linalg.solve(0.3 * S1 + 0.7 * S2, GAP))
    assert direction @ GAP > fisher @ GAP
    assert variance_ratio(*score_moments(direction, 0)) < variance_ratio(*score_moments(fisher, 0))


def test_equal_means_give_no_direction():
    with pytest.raises(ValueError, match="same mean"):
        lj.mean_difference(np.r_[np.eye(4), np.eye(4)], np.repeat([0, 1], 4))


def test_a_criterion_that_ignores_class_sizes_mixes_the_covariances_equally():
    solution = lj.discriminant_analysis(unweighted, PAIR, LABELS, l2=0.2)
    assert_allclose(solution.model.share, 0.5, rtol=1e-6)
    expected = np.linalg.solve((S1 + S2) / 2 + 0.2 * np.eye(4), GAP)
    assert_allclose(unit(solution.model.weight), unit(expected), atol=1e-6)
    assert_allclose(solution.loss, solution.model.loss(PAIR, LABELS, l2=0.2), rtol=1e-5)


def test_the_variance_ratio_mixes_by_the_priors_and_is_lda():
    solution = lj.discriminant_analysis(variance_ratio, PAIR, LABELS)
    model, lda = solution.model, lj.solve(LDA(4, 2), PAIR, LABELS).model
    assert_allclose(model.share, 0.3, rtol=1e-6)
    length = np.linalg.norm(lda.weight) / np.linalg.norm(model.weight)
    assert_allclose(model(PAIR) * length, lda(PAIR), atol=2e-5)
    w = np.ravel(model.weight)
    fisher_ratio = (w @ GAP) ** 2 / (w @ (30 * S1 + 70 * S2) @ w)
    assert_allclose(-solution.loss, 30 * 70 / 100 * fisher_ratio, rtol=1e-5)


def test_the_variance_ratio_has_the_textbook_partial_derivatives():
    m, v, p = np.array([1.5, -0.5]), np.array([2.0, 0.7]), np.array([0.3, 0.7])
    between, within = p @ (m - p @ m) ** 2, p @ v
    slopes = np.array(jax.jit(jax.grad(variance_ratio, (0, 2, 1, 3)))(m[0], v[0], m[1], v[1]))
    assert_allclose(slopes, np.r_[2 * p * (m - p @ m) / within, -p * between / within**2], 1e-5)


def test_a_share_that_depends_on_the_weight_is_a_fixed_point():
    solution = lj.discriminant_analysis(margin, PAIR, LABELS)
    model = solution.model
    _, v1, _, v2 = score_moments(model.weight, 0)
    share = v1**-0.5 / (v1**-0.5 + v2**-0.5)
    assert_allclose(model.share, share, atol=1e-5)
    expected = np.linalg.solve(share * S1 + (1 - share) * S2, GAP)
    assert_allclose(unit(model.weight), unit(expected), atol=1e-5)
    best = optimize.minimize(lambda w: -margin(*score_moments(w, 0)), GAP)
    assert_allclose(solution.loss, best.fun, rtol=1e-5)


def test_a_criterion_of_the_threshold_sets_it():
    model = lj.discriminant_analysis(gaussian_error, PAIR, LABELS).model
    best = optimize.minimize(
        lambda p: gaussian_error(*score_moments(p[1:], p[0]), stats.norm.cdf),
        np.r_[-3, GAP],
        tol=1e-12,
    )
    assert_allclose(unit(np.r_[model.bias, model.weight[0]]), unit(best.x), atol=1e-5)


def test_a_criterion_of_the_length_sets_it():
    model = lj.discriminant_analysis(squared_error, PAIR, LABELS).model
    expected = np.linalg.lstsq(np.c_[np.ones(100), PAIR], 2 * LABELS - 1)[0]
    assert_allclose(np.r_[model.bias, model.weight[0]], expected, atol=1e-5)


def test_a_fixed_point_out_of_steps_warns():
    with pytest.warns(lj.ConvergenceWarning, match="max_steps"):
        lj.discriminant_analysis(gaussian_error, PAIR, LABELS, max_steps=1)


def test_a_criterion_that_ignores_the_variances_is_refused():
    with pytest.raises(ValueError, match=r"h_v1 \+ h_v2"):
        lj.discriminant_analysis(lambda m1, v1, m2, v2: m1 - m2, PAIR, LABELS)


def test_the_fixed_point_is_differentiable(x64):
    direction = np.random.default_rng(2).standard_normal(PAIR.shape)

    def total(t):
        model = lj.discriminant_analysis(gaussian_error, PAIR + t * direction, LABELS).model
        return jnp.sin(model.weight).sum() + model.bias[0] + model.share

    both = jax.jit(lambda t: jax.jvp(total, (t,), (1.0,)))
    assert_allclose(both(0.0)[1], (both(1e-5)[0] - both(-1e-5)[0]) / 2e-5, rtol=1e-6)
