"""`posterior`: the Laplace approximation, a Gaussian around a fit."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._backend import dispatched, float_dtype, stop_gradient, xp
from .._convex.problem import scores_of
from .._core.keywords import in_range
from .._core.model import require_count
from .._core.running import per_row, report, run
from .._core.solution import Solution, Status, conclude, first_of
from .._data.design import gram
from .._data.inputs import rows_of
from .._data.limits import require_room
from .._data.rows import AbstractRows, Block
from .._data.schema import Schema
from .._display import Displayed, Table, abridged
from .._models.convex import AbstractConvexModel
from .._models.expansion import on_rows
from .._models.families import AbstractGLMFamily, Gaussian
from .._numerics.cholesky import diagonal_matrix
from .._numerics.guarded import positive_or_one, root
from .._numerics.penalty import penalty
from . import predictive
from .frame import Frame, frame_of, moments
from .information import (
    Matrix,
    centred,
    contrasts,
    in_blocks_for,
    information,
    parameter_count,
    parameters,
    score_covariances,
    unflat,
)
from .kronecker import Kronecker, kronecker
from .likelihood import is_dispersed, log_likelihood, pearson
from .objective import (
    Objective,
    at_point,
    extras_of,
    flat_terms,
    head_of,
    head_rows,
    objective_of,
    point_of,
    require_smooth,
    term_names,
    with_head,
)

# Past this many parameters, the Hessian of several outputs takes too long, and is factored.
_MOST_WHOLE = 2048


class _Whole(NamedTuple):
    """The covariance `root' root` of the coefficients on a frame's terms."""

    root: Matrix
    covariance: Matrix


class Posterior(Displayed, eqx.Module):
    """A Gaussian over a model's parameters, whose mean is the fit. A pytree.

    The parameters are in one vector: for each output its bias, and then its weights.

    Attributes:
        model: The fit.
        log_evidence: The logarithm of the probability of the labels, with the parameters
            integrated out.
        dispersion: What the loss is divided by, to be the negative log-likelihood.
    """

    model: Any
    log_evidence: Float[Array, ""]
    dispersion: Float[Array, ""]
    _frame: Frame
    _form: _Whole | Kronecker
    _shift: Float[Array, "outputs terms"]
    """The prior's spread along the shift of all classes' weights, of which the rows say nothing."""

    @property
    @dispatched
    def mean(self) -> Float[Array, " parameters"]:
        """The fit's parameters."""
        head = head_of(self.model)
        return flat_terms(head, point_of(head))

    @property
    @dispatched
    def covariance(self) -> Float[Array, "parameters parameters"]:
        """The inverse of the Hessian of the negative log posterior."""
        size = self._noise_size
        require_room("The covariance", (size, size), "Use stderr, variance or sample.")
        return gram(flat_terms(head_of(self.model), self._deviations(xp.eye(size))))

    @property
    @dispatched
    def stderr(self) -> Float[Array, " parameters"]:
        """The square roots of the covariance's diagonal."""
        form, head = self._form, head_of(self.model)
        if isinstance(form, _Whole):
            return xp.sqrt(xp.diagonal(self.covariance))
        variances = form.outputs**2 @ form.variances @ self._frame.parameters(form.terms) ** 2
        return xp.sqrt(flat_terms(head, self.dispersion * (variances + self._shift**2)))

    def sample(self, key: PRNGKeyArray, count: int) -> Any:
        """`count` models drawn from the posterior, stacked as `jax.vmap` takes them."""
        shape = require_count("count", count, 1), self._noise_size
        return self._drawn(jax.random.normal(key, shape, float_dtype()))

    def variance(self, X: ArrayLike) -> Float[Array, "*batch outputs"]:
        """The variance of each output's score; in a softmax, less the mean of the scores."""
        return self._per_row(_variance, X, None)

    def predict_proba(
        self, X: ArrayLike, *, offset: ArrayLike | None = None
    ) -> Float[Array, "*batch classes"]:
        """Each class's probability, averaged over the posterior."""
        predictive.require_probabilities(head_of(self.model))
        return self._per_row(_probabilities, X, offset)

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The model's."""
        return self.model.feature_names

    @property
    def _schema(self) -> Schema:
        return self.model._schema

    def _per_row(self, method: Any, X: Any, offset: Any) -> Array:
        each = {} if offset is None else {"offset": offset}
        return on_rows(self.model, lambda x, **each: per_row(method, self, x, **each), X, **each)

    @property
    def _noise_size(self) -> int:
        form = self._form
        size = len(form.root) if isinstance(form, _Whole) else form.variances.size
        return size + self._shift.shape[1]

    def _deviations(
        self, noise: Float[Array, "count noise"]
    ) -> Float[Array, "count outputs terms"]:
        """Standard normal noise, as deviations of the weights and biases from the fit."""
        form, terms, extras = self._form, self._shift.shape[1], extras_of(head_of(self.model))
        noise, shared = noise[:, :-terms], noise[:, None, -terms:]
        if isinstance(form, _Whole):
            on_terms = unflat(noise @ form.root, terms, extras)
        else:
            independent = noise.reshape(-1, *form.variances.shape) * root(form.variances)
            on_terms = form.outputs @ independent @ form.terms
        deviations = parameters(self._frame, on_terms, extras) + shared * self._shift
        return deviations * xp.sqrt(self.dispersion)

    @dispatched
    def _drawn(self, noise: Array) -> Any:
        head = head_of(self.model)
        stack = jax.tree.map(
            lambda a: xp.broadcast_to(a, (len(noise), *a.shape)) if eqx.is_array(a) else a,
            self.model,
        )
        return with_head(stack, at_point(head, point_of(head) + self._deviations(noise)))

    def _table(self) -> Table:
        if np.ndim(self.log_evidence):
            evidence = np.ravel(self.log_evidence)
            lines = abridged(len(evidence), lambda i: [str(i), f"{evidence[i]:.6g}"])
            return Table(f"{len(evidence)} posteriors", [["", "log evidence"], *lines])
        head, mean, stderr = head_of(self.model), np.asarray(self.mean), np.asarray(self.stderr)
        names = term_names(head, self.feature_names if head is self.model else None)
        several = len(mean) > len(names)

        def line(i: int) -> list[str]:
            output, term = divmod(i, len(names))
            name = f"{output}: " * several + names[term]
            return [name, f"{mean[i]:.4g}", f"{stderr[i]:.4g}"]

        form = "Kronecker-factored posterior" if isinstance(self._form, Kronecker) else "Posterior"
        caption = (
            f"{form} of {type(head).__name__}: {len(mean):,} parameters, "
            f"log evidence {float(self.log_evidence):.6g}"
        )
        return Table(caption, [["", "mean", "stderr"], *abridged(len(mean), line)])


def posterior(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    dispersion: Any = None,
    factored: bool | None = None,
    **keywords: Any,
) -> Posterior:
    """The Laplace approximation: the Gaussian that has the curvature of the loss at a fit.

    The posterior is proportional to `exp(-N loss)`, for `N` rows. So each weight has a normal prior
    of precision `N l2`, and a bias has a flat one. A pure function: it can be jitted, batched,
    differentiated and given sharded rows.

    Args:
        model: A fit of a smooth convex loss, or a `BasisExpansion` of one.
        X: The features that it was fitted to, or the batches.
        y: The labels.
        sample_weight: How many times each row counts.
        dispersion: Divides the loss and its penalty: in the Gaussian family, the noise's variance.
            `"auto"` is Pearson's estimate, the default for gamma and Tweedie. Else it is 1.
        factored: Whether to approximate the Hessian by a Kronecker product. By default, if the
            model has several outputs and over 2,048 parameters.
        **keywords: Those of the fit, such as `l2` and `offset`.

    Raises:
        ValueError: On bad data, or if the Hessian is not positive definite. Under a transformation
            that hides the values, the results are NaN instead.

    Example:
        ```python
        model = lj.solve(lj.LogisticRegression(4, 3), X, y, l2=1e-2).model
        probabilities = lj.posterior(model, X, y, l2=1e-2).predict_proba(X)
        ```
    """
    head = head_of(model)
    if not isinstance(head, AbstractConvexModel) and getattr(head, "targets", None) != "standard":
        raise TypeError(
            "posterior needs a fit of a smooth convex loss, such as a LogisticRegression or a GLM, "
            f"not a {type(head).__name__}. From a Solution, pass its model."
        )
    rows, checked = model._read(X, y, sample_weight, keywords, fitting=False)
    require_smooth("posterior", checked, "Fit the features that it kept again, with l2.")
    result, frame = run(_posterior, rows, model, checked, _read_dispersion(dispersion), factored)
    report(frame, model._schema, rows)
    if not isinstance(result.log_evidence, Tracer) and np.isnan(result.log_evidence):
        raise ValueError(
            "The Hessian is not positive definite here, so there is no Gaussian to give. Pass a "
            "finite fit with the keywords that it had, and add l2 if the outcomes are separable."
        )
    return result


def _read_dispersion(value: Any) -> Any:
    if value is None or isinstance(value, Tracer) or (isinstance(value, str) and value == "auto"):
        return value
    if isinstance(value, str) or np.ndim(value) or not 0 < float(value) < math.inf:
        raise ValueError(f'dispersion must be a positive number or "auto", not {value!r}.')
    return np.asarray(value, float)


def _posterior(
    rows: AbstractRows, model: Any, keywords: dict, dispersion: Any, factored: bool | None
) -> tuple[Posterior, Solution[Frame]]:
    rows = head_rows(model, rows).retained()
    objective = objective_of(head_of(model), rows, keywords)
    family, point, l2, use_bias = objective
    start = frame_of(*moments(*stop_gradient((rows, l2)), use_bias, "preconditioner"), use_bias)
    if factored is None:
        factored = parameter_count(objective) > _MOST_WHOLE
    if factored and len(point) > 1 and not family.extras:
        frame, totals, form = kronecker(rows, objective, start.model)
        log_det = form.log_det
    else:
        frame, totals, (factor, log_det, _) = information(rows, objective, start.model)
        form = _Whole(factor, gram(factor))

    total, projector = totals.weight, contrasts(family, totals)
    count = xp.round(xp.trace(stop_gradient(projector))) - family.extras
    size = count * frame.rank + family.extras
    if dispersion is None:
        dispersion = "auto" if is_dispersed(family) and not isinstance(family, Gaussian) else 1.0
    if isinstance(dispersion, str):
        if not (isinstance(family, AbstractGLMFamily) and isinstance(form, _Whole)):
            raise ValueError("Only a GLM of a built-in family has a dispersion to estimate.")
        # The penalty gives back this many of the parameters' degrees of freedom.
        shrunk = total * (form.covariance * frame.penalty(l2)).sum()
        dispersion = rows.sum(_pearson, objective, frame) / (total - size + shrunk)

    # The likelihood and the prior's density at the fit, times the Gaussian's volume.
    scale, precision = 2 * math.pi * dispersion, total * l2
    log_evidence = (
        log_likelihood(rows, family, totals.loss, dispersion)
        - total * penalty(point[:, :-1], l2) / dispersion
        + count * xp.log(xp.where(l2 > 0, precision / scale, 1)).sum() / 2
        + (size * xp.log(scale) - log_det) / 2
    )
    shared = xp.diagonal(diagonal_matrix(1.0 * (totals.counts > 0)) - projector)
    spread = xp.pad(xp.where(l2 > 0, positive_or_one(precision) ** -0.5, 0), (0, 1))
    shift = xp.outer(root(stop_gradient(shared)), spread)
    status = first_of((~in_range(keywords), Status.bad_keyword), otherwise=start.status)
    log_evidence, form = conclude((log_evidence, form), log_evidence, status).model
    return Posterior(model, log_evidence, xp.asarray(dispersion), frame, form, shift), start


def _pearson(block: Block, objective: Objective, frame: Frame) -> Float[Array, ""]:
    return pearson(objective.family, centred(objective, frame, block)[1], block) @ block.weight


def _of_blocks(function: Any, posterior: Posterior, x: Array, offset: Array | None) -> Array:
    outputs, terms = posterior._shift.shape
    entries = outputs * max(outputs, terms) if isinstance(posterior._form, _Whole) else outputs
    rows = head_rows(posterior.model, rows_of(Block(x, offset=offset)))
    return in_blocks_for(rows, entries).map(function, posterior)


def _variance(posterior: Posterior, x: Array) -> Array:
    return _of_blocks(_block_variance, posterior, x, None)


def _probabilities(posterior: Posterior, x: Array, offset: Array | None = None) -> Array:
    return _of_blocks(_block_probabilities, posterior, x, offset)


def _spread(block: Block, posterior: Posterior) -> Array:
    """The covariances of each row's scores; from the factored form, only their variances."""
    form, z = posterior._form, posterior._frame.terms(block.x)
    if isinstance(form, _Whole):
        spread = score_covariances(form.covariance, z, extras_of(head_of(posterior.model)))
    else:
        spread = form.outputs**2 @ (form.variances @ (form.terms @ z) ** 2)
    return spread * posterior.dispersion


def _block_variance(block: Block, posterior: Posterior) -> Float[Array, "rows outputs"]:
    spread = _spread(block, posterior)
    return spread.T if spread.ndim == 2 else xp.diagonal(spread)


def _block_probabilities(block: Block, posterior: Posterior) -> Float[Array, "rows classes"]:
    head = head_of(posterior.model)
    scores = scores_of(point_of(head), block, extras_of(head))
    return predictive.probabilities(head, scores, _spread(block, posterior)).T
