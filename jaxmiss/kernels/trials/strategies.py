"""Imputation after an intercurrent event, from the subject's own arm or from the reference arm.

Before the event the outcomes y1 follow the own arm, with mean m and covariance S. After it, y2 given y1 has the
reference arm's regression P = R[:, 1] R[1, 1]^-1 and residual covariance (Carpenter, Roger and Kenward, 2013):

    cov = R + P (S - R) P',        mean = m_ref + A (m - m_ref).

A is the identity before the event. After it, A is zero for a jump to reference, repeats its last row to copy
increments, and is P to copy the reference. MAR is an event that never comes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.kernels.numerics import linalg, random
from jaxmiss.kernels.trials.refits import Mmrm, Parameters

STRATEGIES = ("mar", "j2r", "cr", "cir")


class Groups(NamedTuple):
    """The subjects in H groups that share their gaps, event and covariance matrices."""

    x: Any  # (p, L, r): as `Mmrm.x`, had the subject been in the reference arm
    shift: Any  # (L, r): what that adds to the mean, apart from beta
    group: Any  # (N,)
    seen: Any  # (L, H)
    first: Any  # (H,): the first visit after the event
    strategy: Any  # (H,): a place in `STRATEGIES`
    own: Any  # (H,): which covariance matrix
    reference: Any  # (H,)


def _regression(cov: Array, given: Array) -> Array:
    return linalg.materialise(linalg.product(cov, linalg.materialise(linalg.masked_inverse(cov, given)[0])))


def _conditional(model: Mmrm, events: Groups, parameters: Parameters, visit: Array) -> tuple[Array, Array]:
    """The weights (r + L, H) on (features, y) of the conditional mean at `visit`, and the gaps' covariance."""
    (beta, cov), visits = parameters, np.arange(len(model.times))[:, None]
    before = (visits < events.first) | (events.strategy == STRATEGIES.index("mar"))
    if cov.shape[2] == 1:
        past, given = jnp.split(_regression(cov, jnp.hstack([before, events.seen])), 2, 2)
    else:
        own, reference = cov[:, :, events.own], cov[:, :, events.reference]
        past = _regression(reference, before)
        cov = reference + linalg.product(linalg.materialise(linalg.product(past, own - reference)), past.swapaxes(0, 1))
        given = _regression(linalg.materialise(cov), events.seen)
    last = (visits == events.first - 1) & (events.strategy == STRATEGIES.index("cir"))
    carried = jnp.where(events.strategy == STRATEGIES.index("cr"), past, last)
    carried = jnp.where(before[:, None], np.eye(len(visits))[..., None], carried)
    rest = (visits == visit) - given[visit]
    reference_mean = jnp.tensordot(beta, events.x, 1) + events.shift
    difference = jnp.tensordot(beta, model.x, 1) - reference_mean
    on_features = reference_mean.T @ rest + difference.T @ (rest[:, None] * carried).sum(0)
    return jnp.concatenate([on_features, given[visit]]), cov - linalg.product(given, cov)


def complete(model: Mmrm, events: Groups, parameters: Parameters, visit: Array, key: Array | None = None) -> Array:
    """The outcomes (N,) at `visit`, with conditional means in the gaps. With a `key`, they are draws, and the same
    key gives the other visits of the same joint draw.
    """
    weights, cov = _conditional(model, events, parameters, visit)
    columns = [model.features, model.y]
    if key is not None:
        gaps = ~events.seen
        root = linalg.cholesky(jnp.where(gaps[:, None] & gaps, cov, np.eye(len(cov))[..., None]))
        weights, columns = jnp.concatenate([weights, root[visit]]), [*columns, random.normal(key, model.y.shape)]
    filled = (linalg.materialise(weights)[:, events.group] * jnp.concatenate(columns)).sum(0)
    return jnp.where(events.seen[visit, events.group], model.y[visit], filled)


def crossed(model: Mmrm, events: Groups, design: Array) -> Array:
    """The sums (H, r + L, q) over each group of (features, y) times the rows of `design` (q, N)."""
    columns = jnp.concatenate([model.features, model.y])
    sums = jax.ops.segment_sum(linalg.outer(columns, design).T, events.group, len(events.first))
    return sums.reshape(len(sums), len(columns), -1)


def projected(
    model: Mmrm, events: Groups, parameters: Parameters, visit: Array, sums: Array, subject: Array
) -> tuple[Array, Array]:
    """``design @ complete(...)`` from the design's `crossed` sums, and one subject's outcome."""
    weights = _conditional(model, events, parameters, visit)[0]
    column = jnp.append(model.features[:, subject], model.y[:, subject])
    return jnp.tensordot(weights.T, sums, 2), (weights[:, events.group[subject]] * column).sum()
