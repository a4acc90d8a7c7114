"""Linear classifiers for JAX: Equinox modules with a loss, solved exactly or trained by Optax."""

from ._core.geometry import Hyperplane
from ._core.solution import ConvergenceWarning, Solution, Status
from ._fitting.moments import Moments
from ._fitting.solve import solve
from ._models.fisher import FisherDiscriminant
from ._models.least_squares import LeastSquaresClassifier

__all__ = [
    "ConvergenceWarning",
    "FisherDiscriminant",
    "Hyperplane",
    "LeastSquaresClassifier",
    "Moments",
    "Solution",
    "Status",
    "solve",
]
