"""Linear classifiers for JAX: Equinox modules with a loss, solved exactly or trained by Optax."""

from . import losses
from ._analysis.directions import discriminant_analysis, mean_difference
from ._analysis.inference import summary
from ._analysis.leave_one_out import leave_one_out
from ._analysis.leverage import hat_matrix, leverage
from ._analysis.posterior import Posterior, posterior
from ._analysis.table import LikelihoodRatio, Summary, likelihood_ratio
from ._analysis.tables import cross_coefficients, deviations
from ._core.geometry import Hyperplane
from ._core.solution import ConvergenceWarning, Solution, Status
from ._extras import publish as _publish
from ._fitting.cross_validation import CrossValidation, cross_validate
from ._fitting.descent import TrainState
from ._fitting.moments import Moments
from ._fitting.path import path
from ._fitting.solve import solve
from ._fitting.train import train
from ._models.bases import RBF, OneHot, Polynomial, RandomFourier
from ._models.classifier import LinearClassifier
from ._models.correspondence import CorrespondenceAnalysis
from ._models.expansion import BasisExpansion
from ._models.fisher import FisherDiscriminant
from ._models.glm import GLM
from ._models.lda import LinearDiscriminantAnalysis
from ._models.least_squares import LeastSquaresClassifier
from ._models.logistic import LogisticRegression
from ._models.multiclass import OneVsOne, OneVsRest
from ._models.multilabel import Multilabel
from ._models.multinomial_bayes import MultinomialNaiveBayes
from ._models.multiple_correspondence import QuantificationIII
from ._models.naive_bayes import BernoulliNaiveBayes, GaussianNaiveBayes
from ._models.nonlinear import NonlinearDiscriminant
from ._models.ordinal import OrdinalRegression
from ._models.perceptron import Perceptron
from ._models.qda import QuadraticDiscriminantAnalysis
from ._models.quantification import QuantificationII
from ._storage import load, save

__all__ = [
    "GLM",
    "RBF",
    "BasisExpansion",
    "BernoulliNaiveBayes",
    "ConvergenceWarning",
    "CorrespondenceAnalysis",
    "CrossValidation",
    "FisherDiscriminant",
    "GaussianNaiveBayes",
    "Hyperplane",
    "LeastSquaresClassifier",
    "LikelihoodRatio",
    "LinearClassifier",
    "LinearDiscriminantAnalysis",
    "LogisticRegression",
    "Moments",
    "Multilabel",
    "MultinomialNaiveBayes",
    "NonlinearDiscriminant",
    "OneHot",
    "OneVsOne",
    "OneVsRest",
    "OrdinalRegression",
    "Perceptron",
    "Polynomial",
    "Posterior",
    "QuadraticDiscriminantAnalysis",
    "QuantificationII",
    "QuantificationIII",
    "RandomFourier",
    "Solution",
    "Status",
    "Summary",
    "TrainState",
    "cross_coefficients",
    "cross_validate",
    "deviations",
    "discriminant_analysis",
    "hat_matrix",
    "leave_one_out",
    "leverage",
    "likelihood_ratio",
    "load",
    "losses",
    "mean_difference",
    "path",
    "posterior",
    "save",
    "solve",
    "summary",
    "train",
]

_publish(globals())
