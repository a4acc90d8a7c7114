"""Linear classifiers for JAX: Equinox modules with a loss, solved exactly or trained by Optax."""

from ._core.geometry import Hyperplane
from ._core.solution import ConvergenceWarning, Solution, Status
from ._fitting.moments import Moments
from ._fitting.solve import solve
from ._models.bases import RBF, OneHot, Polynomial, RandomFourier
from ._models.expansion import BasisExpansion
from ._models.fisher import FisherDiscriminant
from ._models.glm import GLM
from ._models.lda import LinearDiscriminantAnalysis
from ._models.least_squares import LeastSquaresClassifier
from ._models.logistic import LogisticRegression
from ._models.naive_bayes import BernoulliNaiveBayes, GaussianNaiveBayes
from ._models.qda import QuadraticDiscriminantAnalysis

__all__ = [
    "GLM",
    "RBF",
    "BasisExpansion",
    "BernoulliNaiveBayes",
    "ConvergenceWarning",
    "FisherDiscriminant",
    "GaussianNaiveBayes",
    "Hyperplane",
    "LeastSquaresClassifier",
    "LinearDiscriminantAnalysis",
    "LogisticRegression",
    "Moments",
    "OneHot",
    "Polynomial",
    "QuadraticDiscriminantAnalysis",
    "RandomFourier",
    "Solution",
    "Status",
    "solve",
]
