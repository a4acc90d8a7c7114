"""The models as scikit-learn estimators: `pip install "linjax[sklearn]"`.

Each has its model's name and keywords, less the sizes, which come from the data.
"""

from .._extras import publish, require_extra

require_extra("sklearn", "sklearn", "scikit-learn")

from ._base import ConvergenceWarning  # noqa: E402
from ._categorical import CorrespondenceAnalysis, QuantificationII, QuantificationIII  # noqa: E402
from ._convert import from_sklearn  # noqa: E402
from ._convex import LinearClassifier, Multilabel, OrdinalRegression  # noqa: E402
from ._estimators import (  # noqa: E402
    BernoulliNaiveBayes,
    FisherDiscriminant,
    GaussianNaiveBayes,
    LeastSquaresClassifier,
    LinearDiscriminantAnalysis,
    LogisticRegression,
    MultinomialNaiveBayes,
    OneVsOne,
    OneVsRest,
    Perceptron,
    QuadraticDiscriminantAnalysis,
)
from ._regression import GLM  # noqa: E402

__all__ = [
    "GLM",
    "BernoulliNaiveBayes",
    "ConvergenceWarning",
    "CorrespondenceAnalysis",
    "FisherDiscriminant",
    "GaussianNaiveBayes",
    "LeastSquaresClassifier",
    "LinearClassifier",
    "LinearDiscriminantAnalysis",
    "LogisticRegression",
    "Multilabel",
    "MultinomialNaiveBayes",
    "OneVsOne",
    "OneVsRest",
    "OrdinalRegression",
    "Perceptron",
    "QuadraticDiscriminantAnalysis",
    "QuantificationII",
    "QuantificationIII",
    "from_sklearn",
]

publish(globals())
