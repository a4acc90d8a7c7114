"""The classifiers as scikit-learn estimators: `pip install "linjax[sklearn]"`.

Each has its model's name and keywords, less the sizes, which come from the data.
"""

from .._extras import require_extra

require_extra("sklearn", "sklearn", "scikit-learn")

from ._convert import from_sklearn  # noqa: E402
from ._estimators import (  # noqa: E402
    BernoulliNaiveBayes,
    FisherDiscriminant,
    GaussianNaiveBayes,
    LeastSquaresClassifier,
    LinearDiscriminantAnalysis,
    LogisticRegression,
    OneVsOne,
    OneVsRest,
    Perceptron,
    QuadraticDiscriminantAnalysis,
)

__all__ = [
    "BernoulliNaiveBayes",
    "FisherDiscriminant",
    "GaussianNaiveBayes",
    "LeastSquaresClassifier",
    "LinearDiscriminantAnalysis",
    "LogisticRegression",
    "OneVsOne",
    "OneVsRest",
    "Perceptron",
    "QuadraticDiscriminantAnalysis",
    "from_sklearn",
]
