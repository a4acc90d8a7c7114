"""Linear classifiers for JAX: Equinox modules with a loss, solved exactly or trained by Optax."""

from ._core.geometry import Hyperplane as Hyperplane
from ._core.solution import ConvergenceWarning as ConvergenceWarning
from ._core.solution import Solution as Solution
from ._core.solution import Status as Status
from ._fitting.moments import Moments as Moments
from ._fitting.solve import solve as solve
from ._models.fisher import FisherDiscriminant as FisherDiscriminant
from ._models.least_squares import LeastSquaresClassifier as LeastSquaresClassifier
