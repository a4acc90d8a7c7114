"""From rows to the optimum: measure the features, choose a preconditioner and a start, descend."""

import dataclasses
from typing import Any, NamedTuple

from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from .._backend import Boxed, epsilon, known, rounded, stop_gradient, xp
from .._data.rows import AbstractRows, Block
from .._numerics.covariance import Blend
from .._numerics.guarded import positive_or_one
from .._numerics.moments import class_sums, target_sums
from .._numerics.penalty import for_each_feature
from .._numerics.whitening import Whitening, whiten
from . import implicit, newton
from .diagonal import Diagonal
from .factored import Factored, Frame, Layout, pass_cost
from .family import AbstractFamily, Point
from .problem import Problem, scores_of

# The most features for which a Hessian is factorised: of dense rows, and of sparse or few rows.
_MOST_FACTORED, _MOST_FACTORED_SPARSE = 4096, 512
# The diagonal preconditioner is used first if a Hessian would cost more passes than this.
_DEAR = 64
# A column is centred if its mean is this many times its spread. Less costs under a digit.
_FAR = 8
# A fit is unresolved if rounding its parameters could cost this share of the loss without features.
_UNRESOLVED = 3e-3
_DEFAULT_STEPS = 200


class Task(NamedTuple):
    """What is asked for, beside the rows.

    Attributes:
        start: Zeros are replaced by a guess from the moments.
        l2, l1: One number, or one for each feature. `l1` may be None.
    """

    family: AbstractFamily
    start: Point
    l2: Any
    l1: Any = None
    max_steps: Any = None
    tol: Any = None
    use_bias: bool = True


class Minimum(NamedTuple):
    """Where the search ended, and why.

    Attributes:
        stalled: Whether no step would lower the loss, though the optimum was not proved.
        separating: The terms that can grow without end, if the loss has no minimum.
        unresolved: The features whose weights `float_dtype` can't hold finely enough.
        finite: Whether the features are.
        counts: Each class's weight, or one total if there are no classes.
    """

    point: Point
    loss: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    stalled: Bool[Array, ""]
    separating: Bool[Array, " terms"]
    unresolved: Bool[Array, " features"]
    finite: Bool[Array, ""]
    counts: Float[Array, " classes"]


class _Fit(NamedTuple):
    """A minimum for the features less `origin`, and what its derivative needs."""

    minimum: Minimum
    origin: Float[Array, " features"]
    problem: Problem
    preconditioner: newton.Preconditioner


def minimise(rows: AbstractRows, task: Task) -> Minimum:
    """Minimise `mean family(weight @ x + bias + offset) + l2/2 weight^2 + l1 |weight|`.

    The minimum's point is differentiable in the rows, the penalties and the family's leaves.
    """
    width = rows.width
    few = rows.sparse or rows.is_wide
    factored = task.l1 is None and width <= (_MOST_FACTORED_SPARSE if few else _MOST_FACTORED)
    rows = (rows.densified() if factored else rows).retained()
    fixed_rows, fixed = stop_gradient((rows, task))
    patience = _hessian_cost(rows, task) // 4 if factored else Factored.patience
    fit = None
    if not factored or (4 * patience > _DEAR and known(xp.all(fixed.l2 > 0))):
        fit = _fit(fixed_rows, fixed, min(patience, Factored.patience - factored))
        fixed = fixed._replace(start=_uncentred(fit.minimum.point, fit.origin))
    if fit is None or (factored and fit.minimum.stalled):
        fit = _fit(fixed_rows, fixed, None)
    minimum, origin, problem, preconditioner = fit
    l2, l1 = _penalties(task, width)
    inputs = _centred(rows, origin), dataclasses.replace(problem, family=task.family, l2=l2, l1=l1)
    optimum = implicit.Optimum(minimum.point, preconditioner, ~minimum.separating.any())
    point = _uncentred(implicit.differentiable(optimum, Boxed(inputs)), origin)
    if task.family.shift_invariant:  # Under `l1` the weights don't sum to zero over the classes.
        bias = (
            point[:, -1]
            - problem.present * (problem.present @ point[:, -1]) / problem.present.sum()
        )
        point = xp.concatenate([point[:, :-1], bias[:, None]], 1)
    return minimum._replace(point=point)


def _hessian_cost(rows: AbstractRows, task: Task) -> int:
    """About how many passes a fit's factorised Hessians cost. Batches are taken to be many."""
    size, terms = rows.size or 2**20, rows.width + 1
    return int((size + terms) * terms**2 / pass_cost(size, terms, len(task.start)) * 2)


def _penalties(task: Task, width: int) -> tuple[Array, Array | None]:
    """`l2` and `l1` for each term. The bias has none."""
    l2 = xp.append(for_each_feature("l2", task.l2, width), 0)
    return l2, None if task.l1 is None else xp.append(for_each_feature("l1", task.l1, width), 0)


def _uncentred(point: Point, origin: Float[Array, " features"]) -> Point:
    """The same scores, from parameters for the features less `origin`."""
    if known(~origin.any()):
        return point
    weight = rounded(point[:, :-1])
    return xp.concatenate([weight, (point[:, -1] - weight @ origin)[:, None]], 1)


def _centred(rows: AbstractRows, origin: Float[Array, " features"]) -> AbstractRows:
    return rows if rows.sparse or known(~origin.any()) else rows.then(Partial(_shifted, origin))


def _shifted(origin: Array, block: Block) -> Block:
    return block._replace(x=block.x - xp.asarray(origin, block.x.dtype))


def _mirrored(block: Block) -> Block:
    """The rows and their negatives, whose covariance is the rows' moments about zero."""
    twice = (None if a is None else xp.concatenate([a, a]) for a in block[1:])
    return Block(xp.concatenate([block.x, -block.x]), *twice)


def _without_features(block: Block) -> Block:
    return block._replace(x=xp.zeros_like(block.weight)[:, None])


def _targets(family: AbstractFamily, block: Block) -> Array:
    """The family's targets, and a last one whose weighted sum counts the rows."""
    return xp.concatenate([family.targets(block), 1 / positive_or_one(block.weight)[None]])


def _fit(rows: AbstractRows, task: Task, patience: int | None) -> _Fit:
    """The fit with a factorised Hessian; or, given its `patience`, with the diagonal."""
    family, (outputs, terms) = task.family, task.start.shape
    surveyed = rows if task.use_bias or patience is not None else rows.then(_mirrored)
    targets = Partial(_targets, family)
    if patience is None:
        sums = of_targets = target_sums(surveyed, targets)
    else:
        sums = class_sums(rows, 1, "diagonal")
        of_targets = target_sums(rows.then(_without_features, width=1), targets)
    assert of_targets.targets is not None
    share = 1 if surveyed is rows else 0.5
    total, (means, squares, products) = sums.total_weight, of_targets.targets
    mean, spread = sums.means[0], sums.spread()
    far = (xp.abs(mean) > _FAR * spread) & (task.use_bias and not rows.sparse)
    origin = xp.where(far, rounded(mean) if rows.epsilon > 1e-10 else mean, 0)
    scale = positive_or_one(xp.hypot(mean - origin, spread))
    l2, l1 = _penalties(task, terms - 1)
    given = _uncentred(task.start, -origin)

    if patience is None:
        size = rows.size or max(int(xp.nan_to_num(means[-1] * total * share)), 1)
        whitening = whiten(surveyed, sums, Blend(1.0, task.l2), "preconditioner")
        frame, keep = _frame(whitening, task, mean - origin)
        hidden = whitening.unresolved
        layout = Layout.of(family, size, terms, outputs)
        preconditioner = Factored.of_frame(frame, scale, layout, outputs, family.extras)
        covariance = products[:-1] / total @ frame.matrix[:-1, :-1].T if task.use_bias else None
        # A start may have weight in directions that the rows don't, where no step would remove it.
        weight = keep(given[:, :-1])
        bias = given[:, -1] + (given[:, :-1] - weight) @ (mean - origin)
        given, movable = xp.concatenate([weight, bias[:, None]], 1), xp.ones(terms - 1, bool)
    else:
        uniform = ~(l2 > 0).any() & (rows.is_wide and l1 is None)
        preconditioner = Diagonal.empty(outputs, scale, uniform, patience)
        covariance, movable = None, (spread > 0) | (not task.use_bias)
        hidden = xp.zeros(terms - 1, bool)

    shares, bias, loss, guess, present = family.start(means[:-1], squares[:-1] / total, covariance)
    present, bias = present & xp.ones(outputs, bool), bias * xp.ones(outputs)
    problem = Problem(family, total * share, l2, l1, present, xp.append(movable, task.use_bias))
    rows = _centred(rows, origin)
    rows = rows if known(~origin.any()) else rows.retained()
    null = xp.pad(bias[:, None], ((0, 0), (terms - 1, 0)))
    if not task.use_bias:
        weighted_outputs = xp.arange(outputs) < outputs - family.extras
        null, loss = xp.where(weighted_outputs[:, None], 0, null), None
    if loss is None:
        loss = rows.sum(_loss, family, null) / problem.total_weight
    cold = null if guess is None else guess @ frame.matrix
    start = xp.where(task.start.any() & xp.isfinite(given).all(), given, cold)
    start, null = (
        problem.free(point) + xp.where(present[:, None], 0, null) for point in (start, null)
    )

    # With nothing to fit, or a fault in the data, a NaN ends the search at once.
    finite = xp.isfinite(sums.residual).all()
    fittable = ((shares > 0).sum() >= min(len(shares), 2)) & finite & (l2 >= 0).all()
    limits = newton.Limits(
        _DEFAULT_STEPS if task.max_steps is None else task.max_steps,
        epsilon() ** 1.5 if task.tol is None else task.tol,
        xp.abs(loss),
    )
    state = newton.begin(null, xp.where(fittable, loss, xp.nan), start, preconditioner)
    end = newton.descend(rows, problem, limits, state)
    minimum = Minimum(
        end.point,
        xp.where(end.steps < 0, xp.nan, end.loss),
        xp.maximum(end.steps, 0),
        end.converged,
        ~end.converged & (end.steps < limits.max_steps),
        end.separating,
        hidden | _unresolved(end, origin, present, limits.baseline),
        finite,
        shares * problem.total_weight,
    )
    return _Fit(minimum, origin, problem, end.preconditioner)


def _loss(block: Block, family: AbstractFamily, point: Point) -> Array:
    return family(scores_of(point, block, family.extras), block) @ block.weight


def _frame(whitening: Whitening, task: Task, mean: Array) -> tuple[Frame, Any]:
    """The coordinates in which `(x, 1)` is white, and the map to the shortest equal weights."""
    factor, keep, scale = whitening.factor[0], whitening.keep, whitening.scale
    full_rank = known(~whitening.null.any())
    matrix = (factor if full_rank else factor @ keep) / scale
    bias = xp.append(-matrix @ mean, 1) * task.use_bias
    matrix = xp.concatenate([xp.pad(matrix, ((0, 1), (0, 0))), bias[:, None]], 1)
    null = None
    if not (full_rank and task.use_bias):
        corner = xp.diag(xp.append(xp.zeros_like(mean), not task.use_bias))
        null = xp.pad(factor @ whitening.null, (0, 1)) + corner
    return Frame(matrix, null, xp.ones(())), lambda w: w if full_rank else w * scale @ keep / scale


def _unresolved(end: newton.State, origin: Array, present: Array, baseline: Array) -> Array:
    """The features that matter in the rounding error of the model's scores, if it is too large."""
    size = xp.hypot(end.preconditioner.size, origin)
    errors = newton.rounding_errors(end.point, size, epsilon())[:, :-1]
    cost = (end.preconditioner.curvature * present) @ errors**2
    return end.converged & (cost.sum() > _UNRESOLVED * baseline) & (cost > cost.max() / 100)
