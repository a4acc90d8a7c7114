"""What the generative classifiers share: class priors, and drawing rows from the model."""

import abc

import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._backend import (
    compiled,
)
from .._core.model import (
    AbstractClosedForm,
    require_count,
)
from .._numerics.guarded import log_softmax
from . import linear
from .priors import AbstractPriorClassifier


class AbstractBayesClassifier(AbstractPriorClassifier, AbstractClosedForm):
    """A likelihood `p(x | k)` and a prior for each class."""

    @property
    def num_classes(self) -> int:
        """The number of classes."""
        return self.log_priors.shape[-1]

    def _label_loss(self, shares: Float[Array, " classes"]) -> Float[Array, ""]:
        """The mean of `-log P(y)`, for labels in the given shares."""
        return -(shares * log_softmax(self.log_priors)).sum()


class AbstractGenerativeClassifier(AbstractBayesClassifier):
    """A density `p(x | k)` and a prior for each class. The scores are `log p(x | k) + log P(k)`."""

    @abc.abstractmethod
    def _draw(self, key: PRNGKeyArray, y: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        """A row from the density of each class in `y`."""

    def sample(
        self, key: PRNGKeyArray, num_samples: int
    ) -> tuple[Float[Array, "rows features"], Int[Array, " rows"]]:
        """Draw `(X, y)`: labels from the priors, and a row from each label's density."""
        return self._sample(key, require_count("num_samples", num_samples, 0))

    @compiled
    def _sample(self, key: PRNGKeyArray, size: int) -> tuple[Array, Array]:
        label_key, row_key = jax.random.split(key)
        y = jax.random.choice(label_key, self.num_classes, (size,), p=self.priors)
        return self._draw(row_key, y), y


def initial(
    in_features: int, num_classes: int, key: PRNGKeyArray | None
) -> tuple[Float[Array, "classes features"], Float[Array, " classes"]]:
    """A location for each class, zero or random, and equal log priors."""
    return linear.initial(
        require_count("in_features", in_features, 1),
        require_count("num_classes", num_classes, 2),
        key,
    )
