"""The pictures show the models' own numbers, and users' names as they were typed."""

import io
import itertools

import equinox as eqx
import jax.numpy as jnp
import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
import pytest
from data import blobs
from matplotlib.colors import to_rgb
from matplotlib.contour import ContourSet
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist

import linjax as lj
from linjax import plot
from linjax.sklearn import (
    BernoulliNaiveBayes,
    FisherDiscriminant,
    QuantificationII,
    QuantificationIII,
)

mpl.use("agg")

X, y = blobs(50, 4, 3, shift=1.5)
NAMES = ["$5 to $9", "_hidden", r"$\nonsense{$"]
TABLE = np.array([[20, 5, 5], [5, 20, 5], [2, 8, 30]])


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def fisher(x=X, labels=y):
    return lj.solve(lj.FisherDiscriminant(x.shape[1], labels.max() + 1), x, labels).model


def drawn_texts(ax):
    """The strings that reach a picture whole. A formula would be cut into glyphs."""
    picture = io.StringIO()
    with mpl.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(picture, format="svg")
    return {part.rpartition(">")[2] for part in picture.getvalue().split("</text>")}


def filled_regions(ax):
    return [region for region in ax.collections if isinstance(region, ContourSet) and region.filled]


def test_each_region_holds_its_class_in_its_points_colour():
    model, given = fisher(X[:, :2]), plt.subplots()[1]
    ax = plot.decision_regions(model, X[:, :2], y, ax=given)
    assert ax is given
    clear = X[np.max(model.predict_proba(X[:, :2]), 1) > 0.6, :2]
    for k, region in enumerate(filled_regions(ax)):
        assert_array_equal(region.get_paths()[0].contains_points(clear), model.predict(clear) == k)
        assert_allclose(region.get_facecolor()[0, :3], to_rgb(f"C{k}"))
        assert_allclose(ax.collections[k - 3].get_facecolor()[0, :3], to_rgb(f"C{k}"))
        assert_array_equal(ax.collections[k - 3].get_offsets(), X[y == k, :2])


def test_undecided_areas_are_hatched():
    # The members claim x > 1, y > 1 and x + y < -1.
    model = eqx.tree_at(
        lambda model: (model.members.weight, model.members.bias),
        lj.OneVsRest(lj.LogisticRegression(2, 2), 3),
        (jnp.array([[[1.0, 0]], [[0, 1]], [[-1, -1]]]), -jnp.ones((3, 1))),
    )
    ax = plot.decision_regions(model, [[-3, -3], [3, 3]])
    (hatched,) = (region for region in filled_regions(ax) if region.hatches[0])
    nobody, two, one = [0, 0], [2, 2], [2, 0]
    assert hatched.get_paths()[0].contains_points([nobody, two, one]).tolist() == [
        True,
        True,
        False,
    ]
    assert "undecided" in drawn_texts(ax)


def test_an_estimator_brings_its_labels_and_a_frame_its_column_names():
    frame, labels = pd.DataFrame(X[:, :2], columns=["$a$", "b^2"]), np.array(NAMES)[y]
    ax = plot.decision_regions(FisherDiscriminant().fit(frame, labels), frame, labels)
    assert {*NAMES, "$a$", "b^2"} <= drawn_texts(ax)


def test_a_projection_shows_the_chosen_axes():
    ax = plot.projection(fisher(), X, y, components=(1, 0), class_names=NAMES)
    points = np.concatenate([group.get_offsets() for group in ax.collections])
    assert_array_equal(points[:, ::-1], fisher().transform(X))
    assert ax.get_xlabel().startswith("Axis 2")
    assert set(NAMES) <= drawn_texts(ax)


def test_one_axis_gives_a_histogram_of_each_class():
    ax = plot.projection(fisher(X, y // 2), X, y // 2)
    assert [bars.get_data().values.sum() for bars in ax.patches] == [100, 50]


def test_a_map_keeps_the_chi_square_distance_and_the_names():
    model = lj.solve(lj.CorrespondenceAnalysis(3, 3, num_components=2), TABLE).model
    ax = plot.correspondence_map(model, row_names=NAMES)
    rows, profiles = ax.collections[0].get_offsets(), TABLE / TABLE.sum(1, keepdims=True)
    squared = ((profiles[0] - profiles[1]) ** 2 / TABLE.sum(0)).sum() * TABLE.sum()
    assert_allclose(((rows[0] - rows[1]) ** 2).sum(), squared, rtol=1e-5)
    assert {*NAMES, "column 2", "Axis 1 (63.9% of the inertia)"} <= drawn_texts(ax)


def test_a_map_of_items_shows_their_categories():
    model = lj.solve(lj.QuantificationIII((3,) * 4, num_components=2), np.digitize(X, [0, 1])).model
    items = plot.correspondence_map(model).collections
    points = np.concatenate([item.get_offsets() for item in items])
    assert_array_equal(points, model.category_coordinates)


@pytest.mark.parametrize("estimator", [QuantificationII(), QuantificationIII()], ids=str)
def test_an_estimator_of_answers_names_its_map(estimator):
    answers = pd.DataFrame({"$a$": np.array(NAMES)[y], "b": np.where(X[:, 0] > 0, "yes", None)})
    labels = np.array(NAMES)[np.digitize(X[:, 0] + X[:, 1], [0, 2])]
    ax = plot.correspondence_map(estimator.fit(answers, labels))
    points = np.concatenate([item.get_offsets() for item in ax.collections])
    assert_allclose(points, getattr(estimator, "category_coordinates_", estimator.category_scores_))
    assert {"$a$", "$a$: $5 to $9", "b: missing"} <= drawn_texts(ax)
    assert set(NAMES) <= drawn_texts(plot.projection(estimator, answers, labels))


def test_regions_follow_the_names_of_a_frames_columns():
    frame = pd.DataFrame(X[:, :2], columns=["a", "b"])
    ax = plot.decision_regions(fisher(frame), frame[["b", "a"]], y, resolution=30)
    assert ax.get_xlabel() == "a"
    assert_array_equal(ax.collections[-3].get_offsets(), X[y == 0, :2])


def assert_apart(texts):
    boxes = [text.get_window_extent() for text in texts]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


@pytest.mark.parametrize("size", [None, (6, 5)], ids=["its own figure", "resized"])
def test_a_crowded_map_shows_each_name_clear_of_the_others_in_its_items_colour(size):
    rng, levels = np.random.default_rng(0), (2, 3, 4, 5, 4, 3, 5)
    codes = rng.integers(levels, size=(600, 7))
    codes[:, 3], codes[:, 4] = codes[:, 6], codes[:, 2]  # The other items crowd the middle.
    model = lj.solve(lj.QuantificationIII(levels, num_components=2), codes).model
    ax = plot.correspondence_map(model, item_names="abcdefg")
    if size:
        ax.figure.set_size_inches(size)
    ax.figure.canvas.draw()
    assert sum(text.get_visible() for text in ax.texts) == 26
    assert_apart(ax.texts)
    colour = {text.get_text(): to_rgb(text.get_color()) for text in ax.texts}
    for column, item in enumerate(np.repeat(range(7), levels)):
        assert colour[f"column {column}"] == to_rgb(f"C{item}")
    assert set("abcdefg") <= drawn_texts(ax)


def cielab(rgb):
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    to_xyz = np.array([[41.24, 35.76, 18.05], [21.26, 71.52, 7.22], [1.93, 11.92, 95.05]])
    x, y, z = np.cbrt(linear @ to_xyz.T / to_xyz.sum(1)).T
    return np.column_stack([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize("classes", [11, 26])
def test_many_classes_have_colours_that_can_be_told_apart(classes):
    x, labels = blobs(5, 2, classes)
    ax = plot.projection(fisher(x, labels), x, labels)
    shown = [group.get_facecolor()[0, :3] for group in ax.collections]
    assert pdist(cielab(np.array(shown))).min() > 15  # About 2.3 is just noticeable.
    assert len(ax.get_legend().get_texts()) == classes


@pytest.mark.parametrize("unit", [30, 1, 0.1, 0.01])
@pytest.mark.parametrize("given", [False, True], ids=["its own figure", "given axes"])
def test_forty_odds_ratios_have_names_apart_and_a_tick_at_one(unit, given):
    rng = np.random.default_rng(0)
    x, labels = unit * rng.standard_normal((400, 40)), rng.integers(2, size=400)
    table = lj.summary(lj.solve(lj.LogisticRegression(40, 2), x, labels).model, x, labels)
    ax = plot.odds_ratios(table, ax=plt.subplots()[1] if given else None)
    ax.figure.draw_without_rendering()
    assert_apart(ax.get_yticklabels())
    assert_apart(ax.get_xticklabels())
    assert given or ax.get_yticklabels()[0].get_size() == 10
    assert "1" in [label.get_text() for label in ax.get_xticklabels()]


@pytest.mark.filterwarnings("ignore::linjax.ConvergenceWarning")
def test_training_curves_share_axes_and_show_the_excess_loss():
    model = lj.LeastSquaresClassifier(4, 3)
    run, best = lj.train(model, X, y, optimizer=optax.sgd(0.05), steps=20), lj.solve(model, X, y)
    ax = plot.training_curve(run, optimum=best.loss, label=NAMES[0])
    plot.training_curve(run, optimum=best.loss, label=NAMES[1], ax=ax)
    assert_allclose(ax.lines[0].get_ydata(), run.history - best.loss, rtol=1e-6)
    assert ax.get_yscale() == "log"
    assert set(NAMES[:2]) <= drawn_texts(ax)


def test_a_cross_validation_curve_for_each_value_of_the_other_keyword():
    grid = {"l2": [1.0, 0.0, 0.01], "shrinkage": [0.1, 0.5]}
    result = lj.cross_validate(lj.FisherDiscriminant(4, 3), X, y, grid=grid)
    ax = plot.cross_validation_curve(result, keyword="l2", metric="accuracy")
    *curves, best = ax.lines
    assert [curve.get_label() for curve in curves] == ["shrinkage = 0.1", "shrinkage = 0.5"]
    assert_allclose(curves[1].get_xdata(), [0, 0.01, 1])
    point = (result.grid["l2"] == 1) & (result.grid["shrinkage"] == 0.5)
    assert_allclose(curves[1].get_ydata()[-1], np.asarray(result.accuracy)[point].mean())
    assert_allclose(best.get_xdata(), result.best["l2"])
    assert ax.get_xscale() == "symlog"


@pytest.mark.parametrize("classes", [2, 3])
def test_odds_ratios_come_with_their_intervals(classes):
    x, labels = np.column_stack([X[:, :3], np.ones(len(X))]), y % classes
    model = lj.solve(lj.LogisticRegression(4, classes), x, labels).model
    table = lj.summary(model, x, labels, feature_names=[*NAMES, "ones"])
    ax = plot.odds_ratios(table)
    bars, points = ax.collections[-2:]
    coef, stderr = (np.atleast_2d(part)[-1, 1:4] for part in (table.coef, table.stderr))
    assert_allclose(points.get_offsets()[:3, 0], np.exp(coef), rtol=1e-5)
    ends = np.exp(coef[:, None] + 1.959964 * np.outer(stderr, [-1, 1]))
    assert_allclose(np.array(bars.get_segments()[:3])[..., 0], ends, rtol=1e-5)
    assert {*NAMES, " not identified"} <= drawn_texts(ax)


@pytest.mark.parametrize(
    ("draw", "error", "cause"),
    [
        (lambda: plot.decision_regions(fisher(), X, y), ValueError, r"\(rows, 2\)"),
        (lambda: plot.projection(fisher(), X, y + 1), ValueError, "labels"),
        (lambda: plot.projection(fisher(), X, y, class_names="ab"), ValueError, "2 names"),
        (lambda: plot.projection(fisher(), X, components=(0, 2)), ValueError, "components"),
        (lambda: plot.projection(lj.LogisticRegression(4, 3), X), TypeError, "no axes"),
        (lambda: plot.correspondence_map(fisher()), TypeError, "CorrespondenceAnalysis"),
        (lambda: plot.training_curve(lj.solve(fisher(), X, y)), ValueError, "no history"),
    ],
)
def test_what_cannot_be_drawn_is_refused(draw, error, cause):
    with pytest.raises(error, match=cause):
        draw()


def test_regions_go_through_an_estimators_own_preparation():
    estimator = BernoulliNaiveBayes(binarize=0.7).fit(X[:, :2], y)
    ax = plot.decision_regions(estimator, X[:, :2], y, resolution=30)
    filled = [c for c in ax.collections if isinstance(c, ContourSet) and c.filled]
    assert len(filled) == len(set(estimator.predict([[0, 0], [0, 1], [1, 0], [1, 1]])))
