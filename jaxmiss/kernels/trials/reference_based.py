"""A whole reference-based analysis as one function, for many trials under ``vmap``."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.kernels.mixed.structures import Residual
from jaxmiss.kernels.numerics.mapping import map_in_batches
from jaxmiss.kernels.numerics.status import Status, require
from jaxmiss.kernels.trials import ancova, refits, strategies
from jaxmiss.kernels.trials.refits import Mmrm
from jaxmiss.kernels.trials.strategies import Groups

LANES = 64


def patterns(seen: Array, arm: Array, size: int) -> tuple[Array, Array]:
    """For at most `size` different columns of `seen` (L, N) and `arm` (N,): a subject of each, and each one's."""
    powers = 2 ** np.arange(min(len(seen), 50))
    if len(powers) < len(seen) or size >= len(arm):
        return jnp.arange(len(arm)), jnp.arange(len(arm))
    return jnp.unique(powers @ seen + 2 * powers[-1] * arm, return_index=True, return_inverse=True, size=size)[1:]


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
