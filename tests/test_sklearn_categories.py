"""The estimators of categories, on frames as people have them."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import prince
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

from linjax import sklearn as ours

rng = np.random.default_rng(0)
LABELS = rng.choice(["stay", "leave", "unsure"], 300)
LEAN = np.unique(LABELS, return_inverse=True)[1]


def draw(*answers):
    picks = np.where(rng.random(300) < 0.5, LEAN, rng.integers(len(answers), size=300))
    return [answers[k] for k in picks]


SIZES = ["small", "medium", "large", "unused"]
ANSWERS = {
    "size": draw(*SIZES[:3]),
    "price": draw("$5 to $9", "free", "dear", None),
    "rooms": draw(10, 2, 3, None),
}
SURVEY = pd.DataFrame(ANSWERS).astype({"size": pd.CategoricalDtype(SIZES)})
FILLED = pd.DataFrame({item: list(map(str, answers)) for item, answers in ANSWERS.items()})
TABLE = pd.crosstab(FILLED["size"], FILLED["price"])

FORMS = {
    "pandas": SURVEY,
    "nullable": SURVEY.convert_dtypes(),
    "objects": SURVEY.astype(object),
    "categories": SURVEY.astype("category"),
    "polars": pl.DataFrame(ANSWERS),
    "polars categories": pl.DataFrame(ANSWERS).cast(
        {"size": pl.Enum(SIZES), "price": pl.Categorical, "rooms": pl.Float64}
    ),
    "array": SURVEY.to_numpy(),
    "lists": SURVEY.to_numpy().tolist(),
}
each_form = pytest.mark.parametrize("frame", FORMS.values(), ids=FORMS)


def assert_same_axes(found, expected):
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    assert_allclose(found * np.sign((found * expected).sum(0)), expected, atol=1e-8)


@each_form
def test_quantification_iii_is_multiple_correspondence_analysis(frame):
    peer, fitted = prince.MCA(engine="scipy").fit(FILLED), ours.QuantificationIII().fit(frame)
    assert_same_axes(fitted.transform(frame), peer.transform(FILLED))
    assert_allclose(fitted.eigenvalues_, peer.eigenvalues_)
    assert fitted.categories_[2] == [2, 3, 10, None]


@each_form
def test_quantification_ii_is_discriminant_analysis_of_dummies(frame):
    dummies = pd.get_dummies(FILLED, drop_first=True)
    peer = LinearDiscriminantAnalysis().fit(dummies, LABELS)
    fitted = pickle.loads(pickle.dumps(ours.QuantificationII().fit(frame, LABELS)))
    assert_allclose(fitted.predict_proba(frame), peer.predict_proba(dummies), atol=1e-9)
    assert_array_equal(fitted.predict(frame), peer.predict(dummies))


def test_results_are_labelled_in_the_frames_own_library():
    scores = ours.QuantificationIII().fit(SURVEY).category_coordinates_
    assert list(scores.loc["size"].index) == SIZES[:3]
    assert list(scores.loc["rooms"].index) == ["2", "3", "10", "missing"]
    peer = prince.MCA(engine="scipy").fit(FILLED).column_coordinates(FILLED)
    assert_allclose(abs(scores.loc["price", "missing"]), abs(peer.loc["price__None"]))
    polars = ours.QuantificationIII().fit(FORMS["polars categories"]).category_coordinates_
    assert polars.columns == ["item", "category", "axis 1", "axis 2"]
    assert list(zip(polars["item"], polars["category"], strict=True)) == list(scores.index)
    assert list(ours.QuantificationII().fit(SURVEY, LABELS).item_ranges_.index) == list(ANSWERS)
    assert type(ours.QuantificationIII().fit(FORMS["array"]).category_scores_) is np.ndarray


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("estimator", [ours.QuantificationII(), ours.QuantificationIII()], ids=str)
def test_an_unseen_answer_counts_as_the_mean_of_its_item(estimator, make):
    estimator.fit(make(ANSWERS), LABELS)
    others = {"price": ["free"] * 300, "rooms": [2] * 300}
    mean = estimator.transform(make({"size": ANSWERS["size"], **others})).mean(0)
    unseen = estimator.transform(make({"size": ["huge", None] * 150, **others}))
    assert_allclose(unseen[:2], [mean, mean], atol=1e-12)


def test_interactions_score_each_pattern_and_an_unseen_one_scores_zero():
    frame = pd.DataFrame({"a": list("xxyy") * 20, "b": list("pqpq") * 20})
    labels = np.array([0, 1, 1, 0] * 20) ^ (np.arange(80) < 4)
    fitted = ours.QuantificationII(interactions=True).fit(frame, labels)
    assert fitted.score(frame, labels) == 0.95
    assert_allclose(fitted.category_scores_.loc["y", "p"], fitted.transform(frame)[2])
    assert_array_equal(fitted.transform(pd.DataFrame({"a": ["z"], "b": ["p"]})), [[0]])


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])
def test_a_question_that_nobody_answered_changes_no_prediction(make):
    whole, blank = make(ANSWERS), make(ANSWERS | {"skipped": [None] * 300})
    found, expected = (
        ours.QuantificationII().fit(x, LABELS).predict_proba(x) for x in (blank, whole)
    )
    assert_allclose(found, expected, atol=1e-9)


def test_a_pipeline_survives_folds_that_lack_a_level():
    frame = FILLED.copy()
    frame.loc[0, "size"] = "unique"
    pipeline = make_pipeline(ours.QuantificationIII(), ours.LogisticRegression())
    assert cross_val_score(pipeline, frame, LABELS, error_score="raise").mean() > 0.6


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        TABLE.reset_index(),
        pl.DataFrame(TABLE.reset_index().to_dict("list")),
        TABLE.to_numpy(),
        sparse.csr_array(TABLE),
    ],
    ids=["index", "text column", "polars", "array", "sparse"],
)
def test_a_table_in_any_form_gives_the_same_map(table):
    peer, fitted = prince.CA(engine="scipy").fit(TABLE), ours.CorrespondenceAnalysis().fit(table)
    assert_same_axes(fitted.transform(table), peer.row_coordinates(TABLE))
    assert_allclose(fitted.total_inertia_, peer.total_inertia_)
    if hasattr(table, "columns"):
        assert (fitted.row_names_, fitted.column_names_) == (list(TABLE.index), list(TABLE))


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])
def test_cases_are_tabulated(make):
    expected = ours.CorrespondenceAnalysis().fit(TABLE).row_coordinates_
    cases = make({item: ANSWERS[item] for item in ("size", "price")})
    fitted = ours.CorrespondenceAnalysis().fit(cases)
    assert_same_axes(fitted.transform(cases), expected.loc[ANSWERS["size"]])
    assert fitted.column_names_ == ["$5 to $9", "dear", "free", "missing"]
    assert not fitted.transform(make({"size": ["huge"], "price": ["free"]})).any()


def test_one_of_the_two_columns_of_cases_may_be_numbers():
    fitted = ours.CorrespondenceAnalysis().fit(SURVEY[["size", "rooms"]])
    assert fitted.column_names_ == ["2", "3", "10", "missing"]


def test_weights_count_cases():
    long = TABLE.stack().reset_index(name="count")
    fitted = ours.CorrespondenceAnalysis().fit(long[["size", "price"]], None, long["count"])
    assert_allclose(fitted.eigenvalues_, prince.CA(engine="scipy").fit(TABLE).eigenvalues_)


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (lambda: ours.QuantificationIII().fit(SURVEY.assign(age=rng.random(300))), "'age' has 300"),
        (lambda: ours.QuantificationIII().fit(SURVEY[:1]), "same answers"),
        (lambda: ours.QuantificationIII().fit(SURVEY[:0]), "at least one row"),
        (lambda: ours.QuantificationIII().fit(SURVEY).transform(SURVEY.iloc[:, ::-1]), "'rooms'"),
        (lambda: ours.CorrespondenceAnalysis().fit(FILLED), "QuantificationIII"),
        (lambda: ours.CorrespondenceAnalysis().fit(FILLED.iloc[:, :2], None, -LEAN), "weight"),
        (lambda: ours.CorrespondenceAnalysis().fit(-TABLE), "row 0, column 0"),
    ],
)
def test_bad_input_is_refused_by_name(act, cause):
    with pytest.raises(ValueError, match=cause):
        act()
