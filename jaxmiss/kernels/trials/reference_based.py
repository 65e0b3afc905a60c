"""A whole reference-based analysis as one function, for many trials under ``vmap``."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.kernels.mixed.fitting import MixedFit
from jaxmiss.kernels.mixed.model import Rows
from jaxmiss.kernels.mixed.structures import Residual
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.mapping import map_in_batches
from jaxmiss.kernels.numerics.status import Status, require
from jaxmiss.kernels.trials import ancova, refits, strategies
from jaxmiss.kernels.trials.refits import Mmrm
from jaxmiss.kernels.trials.strategies import STRATEGIES, Groups

LANES = 64


class Effect(NamedTuple):
    estimate: Array
    std_error: Array
    df: Array
    status: Array


def _patterns(seen: Array, arm: Array, size: int) -> tuple[Array, Array]:
    """For at most `size` different columns of `seen` (L, N) and `arm` (N,): a subject of each, and each one's."""
    powers = 2 ** np.arange(min(len(seen), 50))
    if len(powers) < len(seen) or size >= len(arm):
        return jnp.arange(len(arm)), jnp.arange(len(arm))
    return jnp.unique(powers @ seen + 2 * powers[-1] * arm, return_index=True, return_inverse=True, size=size)[1:]


def around_fit(
    fit: MixedFit, rows: Rows, x: Any, features: Array, matrix: Array, times: Any, strategy: str, size: int
) -> tuple[Mmrm, Groups]:
    """A fit's rows in at most `size` patterns, with each dropout as an event.

    `x` holds `Mmrm.x` and `Groups.x`, and `matrix` (N,) says which covariance matrix each subject has.
    """
    member, group = _patterns(rows.weight, matrix, size)
    seen, own, code = rows.weight[:, member], matrix[member], STRATEGIES.index(strategy)
    # The refits lose no digits to a large mean if they start from the fit's residuals.
    y = rows.weight * (rows.y - jnp.tensordot(fit.beta, rows.x, 1))
    model = Mmrm(x[0], features, y, group, seen, own, times, 1.0, fit.theta, fit.variance, fit.cov_theta)
    first, shift = (seen * np.arange(1, len(y) + 1)[:, None]).max(0), jnp.tensordot(fit.beta, x[1] - x[0], 1)
    return model, Groups(x[1], shift, group, seen, first, jnp.full(len(own), code), own, own * (code == 0))


def arm_effect(
    key: Any,
    structure: Residual,
    fit: MixedFit,
    model: Mmrm,
    events: Groups,
    visit: int,
    columns: Array,
    delta: Any,
    m: int,
) -> Effect:
    """The coefficient of the first of the ANCOVA's `columns` (q, N), for the arrays `around_fit`."""
    transform = linalg.cholesky(linalg.inverse(columns @ columns.T)[0])
    known = fit.beta @ model.x[:, visit] @ model.features + (events.first[events.group] <= visit) * delta
    result, status = reference_based(key, structure, model, events, visit, transform.T @ columns, known[None], m)
    estimate, cov = result.at(jnp.zeros(0), jnp)
    variance = (transform[:1] @ cov * transform[:1]).sum(1)
    df = result.freedom(transform[:1], variance, jnp)
    return Effect(transform[0] @ estimate, jnp.sqrt(variance[0]), df[0], jnp.maximum(status, fit.status))


@partial(jax.jit, static_argnames=("structure", "m"))
def reference_based(
    key: Array, structure: Residual, model: Mmrm, events: Groups, visit: Any, design: Array, known: Array, m: int = 0
) -> tuple[ancova.Ancova, Array]:
    """The ANCOVA at `visit` and its status: by conditional means and the jackknife, or from `m` imputations."""
    (q, n), moments, sums = design.shape, refits.summarise(model), strategies.crossed(model, events, design)

    def without(subject: Array) -> tuple[Array, ...]:
        parameters, status = refits.without(structure, model, moments, subject)
        return *strategies.projected(model, events, parameters, visit, sums, subject), status

    def impute(key: Array) -> tuple[Array, Array]:
        first, second = jax.random.split(key)
        parameters, accepted = refits.posterior_draw(first, structure, model, moments)
        return strategies.complete(model, events, parameters, visit, second), accepted

    if not m:
        totals, own, status = map_in_batches(without, jnp.arange(n + 1), LANES)
        return ancova.jackknife(design, known, totals, own, jnp), require(~status.any(), Status.UNRELIABLE)
    completed, accepted = map_in_batches(impute, jax.random.split(key, m), LANES)
    status = require(accepted.mean() >= refits.LEAST_ACCEPTED, Status.UNRELIABLE)
    return ancova.rubin(design, known, completed, n - q, jnp), status
