"""The mean of right-censored exponential lifetimes, by EM.

A lifetime censored at c has expectation c + mean, so the step is mean <- (sum of times + censored * mean) / n.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmiss.kernels.em.driver import run_em
from jaxmiss.kernels.numerics.status import Status, require


class CensoredEM(NamedTuple):
    mean: Array
    std_error: Array  # from the observed information
    rate: Array
    llf: Array
    trace: Array
    iterations: Array
    status: Array


@partial(jax.jit, static_argnames=("max_iterations", "accelerate"))
def censored_em(
    time: Array,
    event: Array,
    *,
    start: ArrayLike | None = None,
    tolerance: ArrayLike = 1e-12,
    max_iterations: int = 1000,
    accelerate: bool = True,
) -> CensoredEM:
    """Fit `time` (n,), where `event` (n,) is false for a censored lifetime. Rows with NaN time are skipped."""
    seen = ~jnp.isnan(time)
    n, events, exposure = seen.sum(), (seen & event.astype(bool)).sum(), jnp.nansum(time)
    unit = exposure / n

    def loglik(mean: Array) -> Array:
        return -events * jnp.log(mean) - exposure / mean

    def update(theta: Array) -> Array:
        return 1 + (n - events) * theta / n

    first = jnp.array(1.0) if start is None else start / unit
    # The answer is n / events in these units, and a step cannot be resolved below its rounding error.
    em = run_em(
        lambda theta: (loglik(unit * theta), update(theta)),
        first,
        tolerance=jnp.maximum(tolerance, 1e-15 * n / jnp.maximum(events, 1)),
        max_iterations=max_iterations,
        accelerate=accelerate,
    )
    mean = unit * em.params
    status = require((events > 0) & (exposure > 0), Status.NOT_IDENTIFIED, em.status)
    std_error = (-jax.grad(jax.grad(loglik))(mean)) ** -0.5
    return CensoredEM(mean, std_error, jax.grad(update)(em.params), em.llf, em.trace, em.iterations, status)
