"""The SAEM loop that every stochastic EM model runs on.

A model supplies one sweep: draw the missing values, then move the parameters a fraction `step` of the way to the
complete-data maximum. The step is 1 during the burn-in and (k - burn-in)^-0.6 afterwards.

After the burn-in the driver averages the parameters, and builds Louis's observed information

    I = E[complete information] - sum over rows of Var(score | observed).

Since the mean score is about I (maximum - average), the estimate is the average plus inv(I) times the mean score.
That Newton step removes what EM's slow convergence leaves, and its size is the check of convergence: beyond half
a standard error, the chain jumps there and the averages begin again. Means over batches of sweeps give the Monte
Carlo error, and sweeps go on until that is small enough.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.status import Status, require

BATCH = 25
BURN_IN = 2 * BATCH
FEWEST_BATCHES = 6
SETTLED = 0.5  # standard errors
COARSEST = 0.3  # the Monte Carlo error, in standard errors, beyond which running out of sweeps is a failure


class Sweep(NamedTuple):
    state: Any
    theta: Array  # (d,), after the update
    scores: Array  # (d, n): each row's complete-data score before it
    information: Array  # (d, d): the complete-data information before it


class SAEMResult(NamedTuple):
    theta: Array
    cov: Array
    mc_error: Array  # of `watch @ theta`
    trace: Array  # (max_iterations, k): `watch @ theta` after each sweep, then NaN
    iterations: Array
    status: Array


class _Averages(NamedTuple):
    """Sums over the sweeps that count."""

    theta: Array
    scores: Array  # (d, n)
    squares: Array  # (d, d)
    information: Array


class _Run(NamedTuple):
    state: Any
    theta: Array
    sums: _Averages
    batches: Array  # that count
    moments: Array  # (2 d, 2 d): the sum over those batches of the outer product of (mean theta, mean score)
    result: SAEMResult
    done: Array


def run_saem(
    key: Array,
    sweep: Callable[[Array, Any, Array, Array], Sweep],
    state: Any,
    start: Array,
    *,
    watch: Array,
    free: Array,
    prior: Array,
    hopeless: Callable[[Array], Array],
    tolerance: ArrayLike,
    max_iterations: int,
) -> SAEMResult:
    """Run ``sweep(key, state, theta, step)`` until `watch @ theta` is known to `tolerance` standard errors.

    `free` (d,) marks the parameters that are estimated, and `prior` (d, d) is the precision of their penalty.
    ``hopeless(theta)`` ends the run as ``NOT_IDENTIFIED``.
    """
    sweep, d, batches = jax.jit(sweep), len(start), -(-max_iterations // BATCH)
    shapes = jax.eval_shape(sweep, key, state, start, jnp.array(1.0))
    nothing = _Averages(jnp.zeros(d), jnp.zeros_like(shapes.scores), jnp.zeros((d, d)), jnp.zeros((d, d)))

    def one(carry: tuple[Any, Array, _Averages], inputs: tuple[Array, Array]) -> Any:
        state, theta, sums = carry
        new = sweep(inputs[0], state, theta, jnp.maximum(inputs[1] + 1.0 - BURN_IN, 1.0) ** -0.6)
        scores = linalg.materialise(new.scores)
        sums = jax.tree.map(jnp.add, sums, _Averages(theta, scores, scores @ scores.T, new.information))
        return (new.state, new.theta, sums), watch @ new.theta

    def batch(run: _Run) -> _Run:
        first = run.result.iterations
        inputs = jax.random.split(jax.random.fold_in(key, first), BATCH), first + jnp.arange(BATCH)
        (state, theta, sums), path = lax.scan(one, (run.state, run.theta, run.sums), inputs)
        count, total = run.batches + 1, sums.scores.sum(1)
        draws = count * BATCH
        latest = jnp.concatenate([sums.theta - run.sums.theta, total - run.sums.scores.sum(1)]) / BATCH
        moments, mean = run.moments + jnp.outer(latest, latest), jnp.concatenate([sums.theta, total]) / draws
        lost = (sums.squares - sums.scores @ sums.scores.T / draws) / (draws - 1)
        cov, logdet = linalg.inverse(linalg.restrict(sums.information / draws + prior - lost, free))
        cov = cov * free
        correction = cov @ (mean[d:] - prior @ mean[:d])
        response = watch @ cov
        linear = jnp.hstack([watch - response @ prior, response])
        between = (linear @ (moments / count - jnp.outer(mean, mean)) * linear).sum(1) / jnp.maximum(count - 1, 1)
        # A few batches can agree by luck, but the error is never below that of independent draws.
        mc_error = jnp.sqrt(jnp.maximum(between, (response @ lost * response).sum(1) / draws))
        std_error = jnp.sqrt((response * watch).sum(1)) + 1e-300
        noise, distance = (mc_error / std_error).max(), (jnp.abs(watch @ correction) / std_error).max()
        judged = (count >= FEWEST_BATCHES) & jnp.isfinite(logdet)
        settled, failed = judged & (distance <= SETTLED), hopeless(theta) | ~jnp.isfinite(theta).all()
        status = require(~failed, Status.NOT_IDENTIFIED, require(settled & (noise <= COARSEST), Status.NOT_CONVERGED))
        result = SAEMResult(
            theta=mean[:d] + jnp.where(settled, correction, 0.0),
            cov=jnp.where(settled, cov, jnp.nan),
            mc_error=jnp.where(settled, mc_error, jnp.nan),
            trace=lax.dynamic_update_slice_in_dim(run.result.trace, path, first, 0),
            iterations=first + BATCH,
            status=status,
        )
        # Near the end of the budget a fresh start could not finish. The jump is at most one standard error overall.
        jump = (
            judged
            & ~settled
            & (noise <= distance / 2)
            & (result.iterations + FEWEST_BATCHES * BATCH <= batches * BATCH)
        )
        theta = jnp.where(jump, mean[:d] + correction / jnp.maximum(distance, 1.0), theta)
        restart = jump | (result.iterations <= BURN_IN)
        sums, count, moments = jax.tree.map(lambda a: jnp.where(restart, 0, a), (sums, count, moments))
        return _Run(state, theta, sums, count, moments, result, failed | (settled & (noise <= tolerance)))

    zero, trace = jnp.array(0), jnp.full((batches * BATCH, len(watch)), jnp.nan)
    result = SAEMResult(
        start, nothing.squares, jnp.zeros(len(watch)), trace, zero, require(False, Status.NOT_CONVERGED)
    )
    run = _Run(state, start, nothing, zero, jnp.zeros((2 * d, 2 * d)), result, jnp.array(False))
    return lax.while_loop(lambda run: ~run.done & (run.result.iterations < max_iterations), batch, run).result
