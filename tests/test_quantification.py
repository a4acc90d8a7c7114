"""Quantification II and III: discriminant and correspondence analysis of category codes."""

import jax
import numpy as np
import optax
import pandas as pd
import prince
import pytest
import scipy.linalg
from data import reference
from numpy.testing import assert_allclose, assert_array_equal
from tables import analysis, assert_same_axes, indicator, slope_checker

import linjax as lj

LEVELS = (3, 2, 4)
RNG = np.random.default_rng(0)
CODES = RNG.integers(0, LEVELS, (200, 3))
CODES[:80, 2] = CODES[:80, 0]
Y = np.where(RNG.random(200) < 0.6, (CODES[:, 0] + CODES[:, 1]) % 3, RNG.integers(0, 3, 200))
DUMMIES = indicator(CODES, LEVELS)

THIRD = lj.QuantificationIII(LEVELS, num_components=2)
SECOND = lj.QuantificationII(LEVELS, 3)
PATTERNS = lj.QuantificationII(LEVELS, 3, interactions=True)
each_model = pytest.mark.parametrize(
    ("model", "y"), [(THIRD, None), (SECOND, Y), (PATTERNS, Y)], ids=["III", "II", "patterns"]
)


def fit(*arguments, **keywords):
    return lj.solve(*arguments, **keywords).model


def scatters(x, y):
    """The covariances within and between the classes."""
    means = np.stack([x[y == k].mean(0) for k in range(y.max() + 1)])[y]
    return np.cov((x - means).T, bias=True), np.cov(means.T, bias=True)


def test_the_third_method_is_correspondence_analysis_of_the_dummies():
    model, (eigenvalues, rows, columns) = fit(THIRD, CODES), analysis(DUMMIES, 2)
    assert_allclose(model.eigenvalues, eigenvalues, atol=1e-6)
    assert_same_axes(model.category_scores, columns, 2e-5)
    assert_same_axes(model.transform(CODES), rows * eigenvalues**0.5, 2e-5)
    assert_allclose(model.total_inertia, 9 / 3 - 1, rtol=1e-6)


def test_each_items_range_and_correlation_ratio():
    model = fit(THIRD, CODES)
    z, scores = (
        np.asarray(model.transform(CODES)),
        np.split(np.asarray(model.category_scores), [3, 5]),
    )
    ratios = [np.diag(scatters(z, item)[1]) / z.var(0) for item in CODES.T]
    assert_allclose(model.correlation_ratios, ratios, atol=2e-6)
    assert_allclose(model.item_ranges, [np.ptp(item, axis=0) for item in scores], atol=1e-6)


def test_the_farms_give_the_published_singular_values():
    frame = reference("farms")[["Mois", "Manag", "Use", "Manure"]]
    codes = np.stack([pd.factorize(frame[name])[0] for name in frame], 1)
    model = fit(lj.QuantificationIII(codes.max(0) + 1, num_components=2), codes)
    assert_allclose(np.sqrt(model.eigenvalues), [0.806, 0.745], atol=5e-4)


def test_prince_agrees_on_multiple_correspondence_analysis():
    frame = pd.DataFrame(CODES, columns=list("abc")).astype("category")
    model, peer = fit(THIRD, CODES), prince.MCA(2, engine="scipy").fit(frame)
    assert_allclose(model.eigenvalues, peer.eigenvalues_, atol=1e-6)
    assert_same_axes(model.transform(CODES), peer.row_coordinates(frame), 2e-5)
    assert_same_axes(model.category_coordinates, peer.column_coordinates(frame), 2e-5)


def test_items_with_many_levels_are_counted_without_drift():
    rng, levels = np.random.default_rng(0), (100, 2)
    first = np.minimum(rng.geometric(0.7, 20_000) - 1, 5)
    codes = np.stack([first, rng.random(len(first)) < 0.2 + first / 10], 1)
    table = pd.crosstab(*codes.T).to_numpy()
    model = lj.QuantificationIII(levels, num_components=1)
    fitted = fit(model, codes, sample_weight=np.full(len(codes), 0.1))
    assert_allclose(fitted.eigenvalues, (1 + analysis(table, 1)[0] ** 0.5) / 2, atol=1e-6)


@pytest.mark.usefixtures("x64")
def test_the_second_method_is_fishers_discriminant_on_the_dummies():
    model, x = fit(SECOND, CODES, Y), np.delete(DUMMIES, [0, 3, 5], 1)
    within, between = scatters(x, Y)
    ratios, axes = (part[..., :-3:-1] for part in scipy.linalg.eigh(between, within))
    assert_allclose(model.eigenvalues, ratios, rtol=1e-5)
    z = np.asarray(model.transform(CODES))
    assert_same_axes(z, (x - x.mean(0)) @ axes, 1e-10)
    assert_allclose(model.correlation_ratios, np.diag(scatters(z, Y)[1]) / z.var(0), rtol=1e-5)


def test_the_second_method_predicts_as_fishers_discriminant_on_a_one_hot_basis():
    model = fit(SECOND, CODES, Y)
    expansion = fit(lj.BasisExpansion(lj.OneHot(LEVELS), lj.FisherDiscriminant(9, 3)), CODES, Y)
    assert_allclose(model.predict_proba(CODES), expansion.predict_proba(CODES), atol=5e-6)


@pytest.mark.usefixtures("x64")
def test_interactions_give_the_analysis_of_the_class_by_pattern_table():
    pattern = np.ravel_multi_index(CODES.T, LEVELS)
    eigenvalues, rows, _ = analysis(pd.crosstab(pattern, Y), 2)
    model = fit(PATTERNS, CODES, Y)
    assert_allclose(model.eigenvalues, eigenvalues / (1 - eigenvalues), rtol=1e-10)
    seen = np.asarray(model.category_scores)[np.unique(pattern)]
    assert_same_axes(seen, rows / np.sqrt(1 - eigenvalues), 1e-10)


def test_only_interactions_find_a_noisy_exclusive_or():
    cells = np.array([[a, b, y] for a in (0, 1) for b in (0, 1) for y in (0, 1)])
    codes, y = cells[:, :2], cells[:, 2]
    weight = np.where(y == codes[:, 0] ^ codes[:, 1], 90, 10)
    additive, joint = (
        fit(lj.QuantificationII((2, 2), 2, interactions=flag), codes, y, sample_weight=weight)
        for flag in (False, True)
    )
    assert_allclose(additive.predict_proba(codes), 0.5, atol=1e-6)
    assert_allclose(joint.correlation_ratios, 0.8**2, rtol=1e-5)
    assert_array_equal(joint.predict(codes), codes[:, 0] ^ codes[:, 1])
    assert_allclose(joint.item_ranges, 2 / 0.6, rtol=1e-5)


def test_an_item_that_repeats_another_or_the_label_is_handled():
    repeated, telling = CODES.copy(), CODES.copy()
    repeated[:, 2], telling[:, 0] = CODES[:, 0], Y
    constant = repeated * [1, 1, 0]
    expected = fit(SECOND, constant, Y).predict_proba(constant)
    assert_allclose(fit(SECOND, repeated, Y).predict_proba(repeated), expected, atol=5e-6)
    assert_array_equal(fit(SECOND, telling, Y).predict(telling), Y)


def test_too_many_patterns_are_refused_at_once():
    with pytest.raises(ValueError, match="68,719,476,736 response patterns, past the limit"):
        lj.QuantificationII((8,) * 12, 3, interactions=True)


@each_model
def test_an_unseen_category_contributes_nothing(model, y):
    fitted = fit(model, CODES, y, sample_weight=CODES[:, 2] != 1)
    scores = np.asarray(fitted.category_scores)
    expected = {id(THIRD): (scores[0] + scores[3]) / 3, id(SECOND): scores[0] + scores[3]}
    assert_allclose(fitted.transform([0, 0, 1]), expected.get(id(model), 0), atol=1e-6)
    assert np.all(fitted.eigenvalues > 0)


@each_model
def test_a_code_outside_its_levels_is_named(model, y):
    codes = CODES.copy()
    codes[5, 1] = 2
    for use in (lambda: fit(model, codes, y), lambda: model.transform(codes)):
        with pytest.raises(ValueError, match=r"X\[5, 1\].*levels=\(3, 2, 4\)"):
            use()


@each_model
def test_weights_and_batches_equal_repeated_rows(model, y):
    weight = np.arange(200) % 3
    index = np.repeat(np.arange(200), weight)
    batches = [(CODES[i], None if y is None else y[i]) for i in np.split(index, [70])]
    weighted = fit(model, np.where(weight[:, None], CODES, -7), y, sample_weight=weight)
    assert_allclose(weighted.category_scores, fit(model, batches).category_scores, atol=1e-5)


def test_the_gradients_are_the_analytic_ones():
    gradient = jax.jit(jax.grad(lambda model, y: model.loss(CODES, y)))
    f, p = np.asarray(THIRD.category_coordinates), DUMMIES.mean(0) / 3
    expected = 4 * (p[:, None] * f @ (f.T * p @ f) - np.cov(DUMMIES.T / 3, bias=True) @ f)
    assert_allclose(gradient(THIRD, None).categories.coordinates, expected, atol=1e-7)
    w, (within, between) = np.asarray(SECOND.category_scores), scatters(DUMMIES, Y)
    inverse, b = np.linalg.inv(w.T @ within @ w), w.T @ between @ w
    expected = -2 * (between @ w - within @ w @ inverse @ b) @ inverse
    assert_allclose(gradient(SECOND, Y).category_scores, expected, atol=5e-6)


@pytest.mark.parametrize(("model", "y"), [(THIRD, None), (SECOND, Y)], ids=["III", "II"])
def test_train_finds_the_scores_that_solve_does(model, y):
    trained = lj.train(model, CODES, y, optimizer=optax.sgd(0.3), steps=4000)
    exact = lj.solve(model, CODES, y)
    assert trained.converged
    assert_allclose(trained.loss, exact.loss, rtol=1e-5)
    assert_allclose(trained.model.category_scores, exact.model.category_scores, atol=1e-3)


@pytest.mark.usefixtures("x64")
@each_model
def test_derivatives_in_the_weights_are_right_on_a_balanced_design(model, y):
    """Renaming the classes and the three-way categories alike changes nothing, so two axes tie."""
    cells = np.array([[a, b, c] for a in range(3) for b in range(2) for c in range(3)])
    labels = None if y is None else cells[:, 2].copy()
    tied = np.where(cells[:, 0] == cells[:, 2], 4.0, 1.0)
    if y is not None:
        cells[:, 2] = np.where(cells[:, 1], 3, cells[:, 0])

    def spread(weight):
        fitted = fit(model, cells, labels, sample_weight=weight)
        return (
            (np.arange(18.0) ** 2 @ fitted.transform(cells)) ** 2
        ).sum() + fitted.eigenvalues.sum()

    check = slope_checker(spread)
    check(tied)
    check(tied + np.arange(18) / 10)


def test_a_bad_code_in_a_batch_of_fits_fails_alone():
    fits = jax.jit(jax.vmap(lambda codes: lj.solve(THIRD, codes)))(np.stack([CODES, CODES + 1]))
    assert_allclose(fits.model.eigenvalues[0], analysis(DUMMIES, 2)[0], atol=1e-6)
    with pytest.raises(ValueError, match=r"Fit 1 \(1 of 2 at fault\): X holds"):
        fits.check()
