"""scikit-learn's own checks of an estimator."""

import pytest
from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks

from linjax import sklearn as estimators

# Most of the checks' data sets are separable, which an unpenalised fit rightly warns of.
pytestmark = pytest.mark.filterwarnings("ignore::linjax.ConvergenceWarning")

ESTIMATORS = [
    estimators.LeastSquaresClassifier(),
    estimators.FisherDiscriminant(),
    estimators.LogisticRegression(),
    estimators.Perceptron(),
    estimators.LinearDiscriminantAnalysis(),
    estimators.QuadraticDiscriminantAnalysis(),
    estimators.GaussianNaiveBayes(),
    # The checks' features are continuous, and the model refuses values outside [0, 1].
    estimators.BernoulliNaiveBayes(binarize=0.0),
    estimators.MultinomialNaiveBayes(),
    estimators.OneVsRest(estimators.LeastSquaresClassifier()),
    estimators.OneVsOne(estimators.LeastSquaresClassifier()),
    estimators.LinearClassifier(l2=0.01),
    estimators.OrdinalRegression(l2=0.01),
    estimators.GLM(),
    estimators.GLM(family="poisson"),
    estimators.CorrespondenceAnalysis(),
    estimators.QuantificationII(),
    estimators.QuantificationIII(),
]

WEIGHTS_AS_REPEATS = [
    "check_sample_weight_equivalence_on_dense_data",
    "check_sample_weight_equivalence_on_sparse_data",
]

# Those two checks fit 15 rows of 30 columns. Without a penalty the within-class covariance is
# singular there, and the scores grow without end: there are no seven digits of them to compare.
NEED_A_PENALTY = (
    estimators.FisherDiscriminant,
    estimators.LinearDiscriminantAnalysis,
    estimators.QuadraticDiscriminantAnalysis,
)


def cannot_apply(estimator):
    if isinstance(estimator, estimators.Perceptron):
        reason = "The check shuffles the rows, and the perceptron's answer depends on their order."
        return dict.fromkeys(WEIGHTS_AS_REPEATS, reason)
    if isinstance(estimator, estimators.QuantificationII | estimators.QuantificationIII):
        reason = "Each value of the check's columns is a category of one row, so the axes are tied."
        return dict.fromkeys(WEIGHTS_AS_REPEATS, reason)
    if isinstance(estimator, estimators.MultinomialNaiveBayes):
        checks = ["check_class_weight_classifiers", "check_decision_proba_consistency"]
        return dict.fromkeys(checks, "The check gives negative counts, whatever the tags say.")
    if isinstance(estimator, estimators.OrdinalRegression):
        return {"check_classifiers_classes": "The check gives text labels, and no order for them."}
    return {}


@parametrize_with_checks(ESTIMATORS, expected_failed_checks=cannot_apply)
def test_estimator_passes_the_common_check(estimator, check, request):
    if isinstance(estimator, NEED_A_PENALTY) and any(
        name in request.node.name for name in WEIGHTS_AS_REPEATS
    ):
        estimator = clone(estimator).set_params(l2=0.1)
    check(estimator)
