"""The Hessian of a convex objective, and its inverse: for `summary`, `posterior` and Newton steps.

It is measured in a `Frame`, where it is near the identity whatever the columns' units and
correlations. The parameters are one vector: each output's coefficients on the frame's terms, and
then the family's `extras`, which have a constant alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float

from .._backend import attach, epsilon, is_differentiated, loop, rounded, scan, stop_gradient, xp
from .._convex.family import AbstractFamily, Derivatives, Point, Scores
from .._convex.problem import scores_of, weighted
from .._data.design import combine, gram, zeroed
from .._data.limits import require_room
from .._data.rows import AbstractRows, Block
from .._models.linear import as_point, indicators
from .._numerics.cholesky import (
    diagonal,
    diagonal_matrix,
    inverse_factor,
    row_inflations,
    safe_inverse_factor,
)
from .._numerics.guarded import positive_or_one
from .frame import Frame
from .objective import Objective

Terms = Float[Array, "terms rows"]
Matrix = Float[Array, "parameters parameters"]

# The rows are measured again, in a better frame, while the Hessian's inverse would have an error
# of more than this many epsilons. Each pass divides the error by about `1 / sqrt(eps)`.
_MOST_ERROR, _MOST_PASSES = 50, 4


# The vector of parameters


def flat(point: Point, extras: int) -> Float[Array, " parameters"]:
    """A matrix of outputs by terms, as a vector of parameters."""
    count = len(point) - extras
    return xp.concatenate([point[:count].ravel(), point[count:, -1]])


def unflat(vectors: Float[Array, "*lead parameters"], terms: int, extras: int) -> Array:
    """The inverse of `flat`, for the last axis. The extras get weights of 0."""
    count, lead = vectors.shape[-1] - extras, vectors.shape[:-1]
    constants = vectors[..., count:, None] * (xp.arange(terms) == terms - 1)
    return xp.concatenate([vectors[..., :count].reshape(*lead, -1, terms), constants], -2)


def parameters(frame: Frame, on_terms: Float[Array, "*lead outputs terms"], extras: int) -> Array:
    """Coefficients on a frame's terms, as weights and biases."""
    count = on_terms.shape[-2] - extras
    return xp.concatenate(
        [frame.parameters(on_terms[..., :count, :]), on_terms[..., count:, :]], -2
    )


def _groups(z: Terms, outputs: int, extras: int) -> list[tuple[slice, Terms]]:
    """The outputs that have weights, and the extras if there are any, each with their terms."""
    count = outputs - extras
    return [(slice(count), z), (slice(count, None), xp.ones_like(z[:1]))][: 1 + (extras > 0)]


def gradients(slopes: Scores, z: Terms, extras: int) -> Float[Array, "parameters rows"]:
    """Each row's derivative in the parameters, from its `slopes` in the scores."""
    groups = _groups(z, len(slopes), extras)
    parts = [(slopes[k, None] * terms).reshape(-1, z.shape[1]) for k, terms in groups]
    return xp.concatenate(parts) if extras else parts[0]


def row_hessians(
    family: AbstractFamily, found: Derivatives
) -> Float[Array, "outputs outputs rows"]:
    """Each row's second derivatives in its scores."""
    identity = xp.eye(len(found.slope), dtype=found.slope.dtype)

    def column(_: None, unit: Array) -> tuple[None, Scores]:
        return None, family.times(
            found.curvature, xp.broadcast_to(unit[:, None], found.slope.shape)
        )

    return scan(column, None, identity)[1]


def in_blocks_for(rows: AbstractRows, entries: int) -> AbstractRows:
    """The rows in blocks that leave room for this many `entries` for each row."""
    return rows.then(_unchanged, width=max(entries, rows.width))


def _unchanged(block: Block) -> Block:
    return block


# The pass


class Totals(NamedTuple):
    """Weighted sums over the rows. A row's curvature is the trace of its Hessian in the scores.

    Attributes:
        counts: The weight of each output's class. An output whose class has no rows is left out.
        curvatures: Of each output.
        drift: Of the features less the frame's centre, times the curvature.
        moments: Of the products of the terms, times the curvature.
    """

    loss: Float[Array, ""]
    weight: Float[Array, ""]
    counts: Float[Array, " outputs"]
    curvatures: Float[Array, " outputs"]
    drift: Float[Array, " features"]
    gradient: Point
    moments: Float[Array, "terms terms"]
    hessian: Matrix


Measure = Callable[[AbstractFamily, Derivatives, Array, Terms], tuple[Scores, Array, Matrix]]
"""From a block's derivatives, weights and terms: the diagonals of its rows' weighted Hessians, its
`moments` and its `hessian`.
"""


def centred(objective: Objective, frame: Frame, block: Block) -> tuple[Array, Scores]:
    """The features less the frame's centre, and from them the scores, in which nothing cancels."""
    weight, bias = objective.point[:, :-1], objective.point[:, -1]
    x = block.x - xp.asarray(frame.center, block.x.dtype)
    # A deleted row is zeros, which may be so far from the others that its loss overflows.
    x = zeroed((block.weight == 0) & ~xp.asarray(is_differentiated(block.weight)), x)
    point = as_point(weight, bias + weight @ frame.center)
    return x, scores_of(point, block._replace(x=x), objective.family.extras)


def _totals(block: Block, objective: Objective, frame: Frame, measure: Measure) -> Totals:
    family, (x, scores) = objective.family, centred(objective, frame, block)
    z, found = frame.centred_terms(x), family.derivatives(scores, block)
    curvatures, moments, hessian = measure(family, found, block.weight, z)
    slopes, count = weighted(found.slope, block.weight), len(scores) - family.extras
    counts = xp.ones(len(scores))
    if family.extras:  # A gap between thresholds belongs to a class.
        counts = (indicators(block, len(scores) + 1) @ block.weight)[1:-1]
        counts = xp.pad(counts, (1, 0), constant_values=1)
    elif count > 1:
        counts = indicators(block, count) @ block.weight
    return Totals(
        weighted(found.loss, block.weight).sum(),
        block.weight.sum(),
        counts,
        curvatures.sum(1),
        combine(curvatures[:count].sum(0, keepdims=True), x)[0],
        xp.where(xp.arange(len(scores))[:, None] < count, slopes @ z.T, slopes.sum(1)[:, None]),
        moments,
        hessian,
    )


def _whole_hessian(
    family: AbstractFamily, found: Derivatives, weight: Array, z: Terms
) -> tuple[Scores, Array, Matrix]:
    hessians, extras = weighted(row_hessians(family, found), weight), family.extras
    parts = []
    for k, terms in _groups(z, len(hessians), extras):

        def of_output(_: None, row: Scores, terms: Terms = terms) -> tuple[None, Array]:
            return None, terms @ gradients(row, z, extras).T

        parts.append(scan(of_output, None, hessians[k])[1])
    count, size = parts[0].shape[:2]
    blocks = parts[0][..., : count * size].reshape(count, size, count, size)
    hessian = xp.concatenate([part.reshape(-1, part.shape[-1]) for part in parts])
    return xp.diagonal(hessians).T, xp.trace(blocks, axis1=0, axis2=2), hessian


def measured(
    rows: AbstractRows, objective: Objective, frame: Frame, measure: Measure, size: int
) -> tuple[Frame, Totals]:
    """The totals, with a Hessian of this `size`, in a frame where they are well-conditioned.

    The given frame is one unless the curvature is very uneven, as it is with an outlier.
    """
    outputs, terms = objective.point.shape
    fixed_rows, fixed, frame = stop_gradient((rows, objective, frame))

    def once(state: tuple) -> tuple:
        _, _, frame, passes, _ = state
        totals = fixed_rows.sum(_totals, fixed, frame, measure)
        better, inflation = _rewhitened(frame, totals, fixed, rows.epsilon)
        return frame, totals, better, passes + 1, inflation * rows.epsilon > _MOST_ERROR * epsilon()

    shapes = (), (), outputs, outputs, terms - 1, (outputs, terms), (terms, terms), (size, size)
    frame = frame._replace(center=rounded(frame.center))
    state = frame, Totals(*map(xp.zeros, shapes)), frame, 0, True
    frame, totals, *_ = loop(lambda state: state[4] & (state[3] < _MOST_PASSES), once, state)
    return frame, attach(totals, lambda: rows.sum(_totals, objective, frame, measure))


def _rewhitened(
    frame: Frame, totals: Totals, objective: Objective, precision: float
) -> tuple[Frame, Array]:
    """The frame that whitens the `moments`, and their largest variance inflation factor."""
    count = len(totals.curvatures) - objective.family.extras
    total = positive_or_one(totals.curvatures[:count].sum())
    matrix = (totals.moments + count * totals.weight * frame.penalty(objective.l2)) / total
    # With the constant first, the rest of the factor whitens the covariance about the new centre.
    matrix = xp.roll(matrix + gram(frame.null.T), (1, 1), (0, 1))
    factor = safe_inverse_factor(matrix, precision)
    change = factor[1:, 1:]
    better = frame._replace(
        center=rounded(frame.center + frame.one * totals.drift / total),
        matrix=change @ frame.matrix,
        null=xp.concatenate([change @ frame.null[:-1], frame.null[-1:]]),
        log_det=frame.log_det + xp.log(diagonal(change)).sum(),
    )
    return better, row_inflations(factor, diagonal(matrix)).max()


# The inverse


def contrasts(family: AbstractFamily, totals: Totals) -> Float[Array, "outputs outputs"]:
    """The projector on the changes of the scores that the rows can tell apart.

    A `shift_invariant` loss sees only the differences between the classes that have rows.
    """
    present = 1.0 * (totals.counts > 0)
    shift = xp.outer(present, present) / present.sum() if family.shift_invariant else 0
    return diagonal_matrix(present) - shift


class Inverse(NamedTuple):
    """The inverse of the Hessian is `root' root`, among the directions that change the loss.

    Attributes:
        log_det: Of the Hessian among those directions, in the weights and biases themselves.
        inflation: Its largest variance inflation factor.
    """

    root: Matrix
    log_det: Float[Array, ""]
    inflation: Float[Array, ""]


def parameter_count(objective: Objective) -> int:
    """The length of the vector of parameters."""
    (outputs, terms), extras = objective.point.shape, objective.family.extras
    return (outputs - extras) * terms + extras


def information(
    rows: AbstractRows, objective: Objective, frame: Frame
) -> tuple[Frame, Totals, Inverse]:
    """The whole Hessian's inverse, with the frame that it is in."""
    size, outputs = parameter_count(objective), len(objective.point)
    require_room("The Hessian", (size, size), "Use fewer features or classes.")
    rows = in_blocks_for(rows, max(size, outputs**2))
    frame, totals = measured(rows, objective, frame, _whole_hessian, size)
    return frame, totals, _inverse(objective, frame, totals)


def _inverse(objective: Objective, frame: Frame, totals: Totals) -> Inverse:
    family, terms = objective.family, objective.point.shape[1]
    count = len(totals.counts) - family.extras
    projector = contrasts(family, totals)[:count, :count]
    # Holding the largest class still conditions the differences best.
    held = family.shift_invariant & (xp.arange(len(totals.counts)) == totals.counts.argmax())
    moving: Bool[Array, " outputs"] = (totals.counts > 0) & ~held
    free = flat(xp.repeat(moving[:, None], terms, 1), family.extras)
    # A direction that no row has is given the curvature of those that they do, and is not used.
    fill = stop_gradient(positive_or_one(totals.curvatures * moving)[:count])
    added = xp.kron(projector, totals.weight * frame.penalty(objective.l2))
    added += xp.kron(diagonal_matrix(fill), gram(frame.null.T))
    hessian = totals.hessian + xp.pad(added, (0, family.extras))
    hessian = xp.where(free & free[:, None], hessian, xp.eye(len(free)))
    factor = inverse_factor(hessian)
    root = factor * free
    log_det = -2 * (xp.log(diagonal(factor)).sum() + moving[:count].sum() * frame.log_det)
    log_det -= (terms - frame.rank) * xp.log(fill).sum()
    if family.shift_invariant:  # From differences with one class to scores that sum to zero.
        root = (projector @ root.reshape(len(root), count, terms)).reshape(root.shape)
        log_det += frame.rank * xp.log((totals.counts > 0).sum())
    return Inverse(root, log_det, row_inflations(factor, diagonal(hessian)).max())


def score_covariances(
    covariance: Matrix, z: Terms, extras: int
) -> Float[Array, "outputs outputs rows"]:
    """The covariance of each row's scores, from that of the parameters."""
    covariance, size = xp.asarray(covariance, z.dtype), len(covariance) - extras
    count = size // len(z)
    parts = []
    for lines, terms in ((covariance[:size], z), (covariance[size:], xp.ones_like(z[:1]))):

        def of_output(_: Any, lines: Array, terms: Terms = terms) -> tuple[None, Scores]:
            product = lines.T @ terms
            scores = xp.einsum("ktn,tn->kn", product[:size].reshape(count, *z.shape), z)
            return None, xp.concatenate([scores, product[size:]])

        if len(lines):
            parts.append(scan(of_output, None, lines.reshape(-1, len(terms), len(covariance)))[1])
    return xp.concatenate(parts)
