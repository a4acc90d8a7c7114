"""Before the descent: measure the features, and choose an origin, a preconditioner and a start."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from .._backend import known, rounded, xp
from .._data.design import finite_rows
from .._data.rows import AbstractRows, Block, mirrored
from .._numerics.covariance import Blend
from .._numerics.guarded import positive_or_one
from .._numerics.moments import Sums, class_sums, power_of_two, target_sums
from .._numerics.penalty import for_each_feature
from .._numerics.whitening import Whitening, whiten
from . import lasso, newton
from .diagonal import Diagonal
from .factored import Factored, Frame
from .family import AbstractFamily, Point, Start
from .hessian import Layout
from .problem import Problem, scores_of

# A column is centred if its mean is this many times its spread. Less costs under a digit, and
# would let an outlier, which moves the mean, spoil the column for all the other rows.
_FAR = 4


class Task(NamedTuple):
    """The loss, start, penalties and limits of a fit: all but its rows.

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

    def penalties(self) -> tuple[Array, Array | None]:
        """`l2` and `l1` for each term. The bias has none."""
        width, zero = self.start.shape[1] - 1, xp.zeros(1)
        l2 = xp.append(for_each_feature("l2", self.l2, width), zero)
        l1 = None if self.l1 is None else xp.append(for_each_feature("l1", self.l1, width), zero)
        return l2, l1


class Prepared(NamedTuple):
    """A problem in the features less `origin`, whose `rows` these are, and its first `state`.

    Attributes:
        counts: Each class's weight, or one total if there are no classes.
        finite: Whether the features are.
        unresolved: The features in a difference that matters, but that rounding hides.
    """

    rows: AbstractRows
    origin: Float[Array, " features"]
    problem: Problem
    state: newton.State
    counts: Float[Array, " classes"]
    finite: Bool[Array, ""]
    unresolved: Any


def with_whitening(rows: AbstractRows, task: Task) -> Prepared:
    """Prepare for factorised Hessians. The rows' covariance gives the rank, a frame and a guess."""
    surveyed, copies = (rows, 1) if task.use_bias else (rows.then(mirrored), 2)
    sums = target_sums(surveyed, functools.partial(_targets, task.family, rows.size is None))
    assert sums.targets is not None
    total, (means, squares, products) = sums.total_weight, sums.targets
    size = rows.size or max(int(xp.nan_to_num(means[-1] * total / copies)), 1)
    own, outputs = slice(None if rows.size else -1), len(task.start)
    start = task.family.start(means[own], squares[own] / total, None)
    curvature = positive_or_one(start.curvature * xp.ones(outputs))
    # Over the mean curvature, the Hessian without features is the covariance plus this ridge.
    level = xp.mean(positive_or_one(start.curvature))
    whitening = whiten(surveyed, sums, Blend(1.0, task.l2 / level), "preconditioner")
    origin, scale = _units(sums, task.use_bias and not rows.sparse)
    frame = _frame(whitening, (sums.anchor[0] - origin) + sums.residual[0], task.use_bias)
    if task.use_bias:
        covariance = products[own] / total @ frame.matrix[:-1, :-1].T
        guess = task.family.start(means[own], squares[own] / total, covariance).guess
        start = start._replace(guess=None if guess is None else guess @ frame.matrix)
    frame = Frame(frame.matrix / xp.sqrt(level), frame.null, level)
    layout = Layout.of(task.family, size, rows.width + 1, outputs)

    def preconditioner(problem: Problem) -> Factored:
        return Factored.guessed(problem, frame, scale, curvature, layout)

    if not known(~whitening.null.any()):  # No step would remove a start's part in the null space.
        weight = task.start[:, :-1] * whitening.scale @ whitening.keep / whitening.scale
        bias = task.start[:, -1:] + (task.start[:, :-1] - weight) @ sums.means.T
        task = task._replace(start=xp.concatenate([weight, bias], 1))
    finite = xp.isfinite(sums.residual).all()
    prepared = _prepared(
        rows, task, origin, sums.counts.sum() / copies, start, finite, preconditioner
    )
    return prepared._replace(unresolved=whitening.unresolved)


def without_whitening(rows: AbstractRows, task: Task) -> Prepared:
    """Prepare for the diagonal preconditioner, at a cost that follows the stored entries."""
    sums = target_sums(rows.then(_without_features, width=1), task.family.targets)
    assert sums.targets is not None
    total, finite = sums.total_weight, xp.isfinite(sums.residual).all()
    start = task.family.start(sums.targets.mean, sums.targets.squares / total, None)
    origin, scale = xp.zeros(rows.width), xp.ones(rows.width)
    if not rows.sparse:
        sums = class_sums(rows, 1, "diagonal")
        origin, scale = _units(sums, task.use_bias)[0], positive_or_one(sums.unit)

    def preconditioner(problem: Problem) -> Diagonal | lasso.Hessian:
        uniform = ~(problem.l2 > 0).any() & (rows.is_wide and task.l1 is None)
        diagonal = Diagonal.empty(len(task.start), scale, uniform, rows.sparse)
        return diagonal if task.l1 is None else lasso.Hessian.empty(rows, task.family, diagonal)

    return _prepared(rows, task, origin, sums.counts.sum(), start, finite, preconditioner)


def _prepared(
    rows: AbstractRows,
    task: Task,
    origin: Array,
    total_weight: Array,
    start: Start,
    finite: Array,
    preconditioner: Callable[[Problem], newton.Preconditioner],
) -> Prepared:
    """The first state: the task's start or else the guess, with the null model in reserve."""
    family, (outputs, terms) = task.family, task.start.shape
    # Without a bias, only its weights can rule out a class that has no rows.
    present = (start.present | (not task.use_bias)) & xp.ones(outputs, bool)
    movable = xp.append(xp.ones(terms - 1, bool), task.use_bias)
    problem = Problem(family, total_weight, *task.penalties(), present, movable)
    rows, bias, loss = centred(rows, origin).retained(), start.bias * xp.ones(outputs), start.loss
    if not task.use_bias:
        bias, loss = bias * (xp.arange(outputs) >= outputs - family.extras), None
    null = xp.concatenate([xp.zeros((outputs, terms - 1)), bias[:, None]], 1)
    if loss is None:
        loss = rows.sum(_loss, family, null) / total_weight
    given = with_origin(task.start, -origin)
    usable = task.start.any() & xp.isfinite(given).all()
    first = xp.where(usable, given, null if start.guess is None else start.guess)
    fixed = null * ~(present[:, None] & movable)
    # With nothing to fit, or a fault in the data, a NaN ends the search at once.
    classes = (start.shares > 0).sum() >= min(len(start.shares), 2)
    loss = xp.where(classes & finite & (problem.l2 >= 0).all() & (total_weight > 0), loss, xp.nan)
    null, first = problem.free(null) + fixed, problem.free(first) + fixed
    if rows.sparse:  # Its products take and give matrices that are stored by columns.
        null, first = null.T.copy().T, first.T.copy().T
    state = newton.begin(null, loss, first, preconditioner(problem))
    return Prepared(rows, origin, problem, state, start.shares * total_weight, finite, False)


def _units(sums: Sums, movable: bool) -> tuple[Array, Array]:
    """The features' origin, which is 0 unless `movable`, and their root mean square about it."""
    anchor, mean, spread = sums.anchor[0], sums.means[0], sums.spread()
    # On this grid, a dummy that is mostly 1 becomes mostly 0.
    grid = power_of_two(2 * spread)
    near_mean = xp.where(grid > 0, xp.round(anchor / positive_or_one(grid)) * grid, anchor)
    origin = xp.where((xp.abs(mean) > _FAR * spread) & movable, near_mean, 0)
    return origin, positive_or_one(xp.hypot(mean - origin, spread))


def centred(rows: AbstractRows, origin: Float[Array, " features"]) -> AbstractRows:
    """The rows less `origin`."""
    return rows if rows.sparse or known(~origin.any()) else rows.then(Partial(_shifted, origin))


def with_origin(point: Point, origin: Float[Array, " features"]) -> Point:
    """Turn parameters for `x - origin` into parameters for `x` with the same scores."""
    if known(~origin.any()):
        return point
    weight = rounded(point[:, :-1])
    return xp.concatenate([weight, (point[:, -1] - weight @ origin)[:, None]], 1)


def _frame(whitening: Whitening, mean: Float[Array, " features"], use_bias: bool) -> Frame:
    """The coordinates in which `(x, 1)` is white. A bias that isn't used is a null direction."""
    factor, full_rank = whitening.factor[0], known(~whitening.null.any())
    matrix = (factor if full_rank else factor @ whitening.keep) / whitening.scale
    bias = xp.append(-matrix @ mean, 1) * use_bias
    matrix = xp.concatenate([xp.concatenate([matrix, xp.zeros_like(mean)[None]]), bias[:, None]], 1)
    if full_rank and use_bias:
        return Frame(matrix, None, xp.ones(()))
    corner = xp.diag(xp.append(xp.zeros_like(mean), not use_bias))
    return Frame(matrix, xp.pad(factor @ whitening.null, (0, 1)) + corner, xp.ones(()))


def _shifted(origin: Array, block: Block) -> Block:
    return block._replace(x=block.x - xp.asarray(origin, block.x.dtype))


def _without_features(block: Block) -> Block:
    """One feature in place of all, which is 0 if they are finite and NaN if not."""
    return block._replace(x=xp.where(finite_rows(block.x), 0 * block.weight, xp.nan)[:, None])


def _targets(family: AbstractFamily, counting: bool, block: Block) -> Array:
    """Batches don't tell their size. The weighted sum of one more target counts their rows."""
    targets = family.targets(block)
    return (
        xp.concatenate([targets, 1 / positive_or_one(block.weight)[None]]) if counting else targets
    )


def _loss(block: Block, family: AbstractFamily, point: Point) -> Array:
    return family(scores_of(point, block, family.extras), block) @ block.weight
