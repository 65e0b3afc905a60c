"""The blocks of the Gaussian processes: a spatial effect, and a local level (a random walk in time from zero).

Each site's rows reduce to a precision D and weighted means. With K the process's covariance, those means, times
sqrt(D), have covariance B = I + sqrt(D) K sqrt(D). B is well conditioned however singular K is, and is factorised by
Cholesky's method in space and by the Kalman filter in time.

The process's standard deviation, its range and sigma trade off against each other, and given the process itself they
could hardly move. So they take Metropolis steps together with the process integrated out, from a proposal that is
tuned during the warm-up (Vihola's robust adaptive Metropolis).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular

from jaxmiss.kernels.bayes.groups import DF
from jaxmiss.kernels.bayes.noise import Noise
from jaxmiss.kernels.bayes.problem import Conditions, Sites
from jaxmiss.kernels.numerics import linalg

NUGGET = 1e-8  # the share of the spatial variance that is independent between sites
TYPICAL_RANGE = 0.25  # the log-normal prior's median, in the unit of the positions; its log has standard deviation 1
ACCEPTANCE = 0.3
FEW_SITES = 128  # up to here, where the posterior is far from normal and steps are cheap, a sweep takes 4, not 2
CORRELATIONS: dict[str, Callable[[Any, Any], Any]] = {  # of the distance over the range
    "gaussian": lambda d, xp: xp.exp(-d * d / 2),
    "matern": lambda d, xp: (1 + 3**0.5 * d) * xp.exp(-(3**0.5) * d),
    "exponential": lambda d, xp: xp.exp(-d),
}


class Process(NamedTuple):
    values: Array  # (sites,)
    logs: Array  # of the standard deviation, and in space of the range
    proposal: Array  # a square root of the covariance of the steps in (log sigma, logs)


class _Factor(NamedTuple):
    whitened: Array  # (k + 1, sites): the scaled means, times a square root of B's inverse
    logdet: Array
    parts: tuple[Array, ...]  # what a draw needs


class _Walk(NamedTuple):
    logs: Array  # of sigma, then as in `Process`
    target: Array
    proposal: Array


def distances(a: Any, b: Any) -> Any:
    """Between the positions (dimensions, i) and (dimensions, j)."""
    return sum((u[:, None] - v) ** 2 for u, v in zip(a, b, strict=True)) ** 0.5


def correlation(kind: str, distance: Any, xp: Any) -> Any:
    """At `distance` ranges. The floor keeps the factorisation clear of subnormal numbers, which are slow."""
    return xp.maximum(CORRELATIONS[kind](distance, xp), 1e-20)


def geometry(kind: str, sites: Sites) -> Array:
    return sites.position if kind == "level" else distances(sites.position, sites.position)


def start(kind: str, sites: Sites, spread: Array, count: Array) -> Process:
    logs = jnp.log(jnp.stack([spread / 4] if kind == "level" else [spread / 2, TYPICAL_RANGE]))
    steps = jnp.full(1 + len(logs), 0.2).at[0].set(1 / jnp.sqrt(count))
    return Process(jnp.zeros(sites.position.shape[-1]), logs, jnp.diag(steps))


def _cholesky(symmetric: Array, diagonal: Array) -> Array:
    """Of their sum. LAPACK wants columns contiguous, which the transpose has without a copy."""
    whole = symmetric.at[jnp.diag_indices(len(symmetric))].add(diagonal)
    return lax.linalg.cholesky(linalg.materialise(whole).T, symmetrize_input=False)


# Chains take turns at LAPACK. Two batched calls at once, each waiting for the other's thread, would hang for ever.
def _factor_space(kind: str, distance: Array, logs: Array, root: Array, scaled: Array) -> _Factor:
    @sequential_vmap
    def factorise(distance: Array, logs: Array, root: Array, scaled: Array) -> _Factor:
        variance, rate, root = linalg.materialise((jnp.exp(2 * logs[0]), jnp.exp(-logs[1]), root))
        cov = linalg.materialise(variance * correlation(kind, distance * rate, jnp))
        nugget = NUGGET * variance
        factor = _cholesky(root[:, None] * cov * root, 1 + nugget * root * root)
        whitened = solve_triangular(factor, scaled.T, lower=True).T
        return _Factor(whitened, 2 * jnp.log(jnp.diagonal(factor)).sum(), (cov, nugget, factor, root))

    return factorise(distance, logs, root, scaled)


@sequential_vmap
def _draw_space(normals: Array, found: _Factor, residual: Array) -> Array:
    """A draw from the prior, corrected toward the data (Matheron's rule)."""
    cov, nugget, factor, root = found.parts
    prior = _cholesky(cov, nugget) @ normals[0]
    gap = residual @ found.whitened - solve_triangular(factor, root * prior + normals[1], lower=True)
    pull = root * solve_triangular(factor, gap, lower=True, trans=1)
    return prior + cov @ pull + nugget * pull


def _factor_time(steps: Array, logs: Array, root: Array, scaled: Array) -> _Factor:
    def advance(state: tuple[Array, Array], site: tuple[Array, ...]) -> tuple[tuple[Array, Array], Any]:
        (mean, variance), (step, root, values) = state, site
        total = 1 + root * root * (variance + step)
        variance = (variance + step) / total
        state = mean + variance * root * (values - root * mean), variance
        return state, state

    steps = jnp.exp(2 * logs[0]) * steps
    _, (means, variances) = lax.scan(advance, (jnp.zeros(len(scaled)), jnp.zeros(())), (steps, root, scaled.T))
    earlier, before = (jnp.concatenate([jnp.zeros_like(a[:1]), a[:-1]]) for a in (means, variances))
    total = 1 + root * root * (before + steps)
    return _Factor((scaled - root * earlier.T) * lax.rsqrt(total), jnp.log(total).sum(), (means, variances, steps))


def _draw_time(normals: Array, found: _Factor, residual: Array) -> Array:
    """Backward sampling from the filter's means and variances."""
    means, variances, steps = found.parts
    memory = jnp.where(variances > 0, variances / (variances + jnp.append(steps[1:], jnp.inf)), 0.0)
    own = (1 - memory) * (means @ residual) + jnp.sqrt(variances * (1 - memory)) * normals[0]
    return lax.scan(lambda later, site: (site[0] * later + site[1],) * 2, jnp.zeros(()), (memory, own), reverse=True)[1]


def _log_prior(logs: Array, given: Conditions) -> Array:
    """Of (log sigma, log standard deviation, log range)."""
    shape, rate = given.variance_prior
    half_t = logs[1] - (DF + 1) / 2 * jnp.log1p(jnp.exp(2 * logs[1]) / DF)
    reach = ((logs[2:] - jnp.log(TYPICAL_RANGE)) ** 2).sum() / 2
    return -2 * shape * logs[0] - rate * jnp.exp(-2 * logs[0]) + half_t - reach


def collapse(
    noise: Noise, kind: str, index: Array, shape: Array, state: Process, given: Conditions, gain: Array
) -> tuple[Array, Array, Callable[[Array], Process]]:
    """As `groups.collapse`, with the new error variance in second place. `gain` is how fast the proposal adapts."""
    size, columns, weight = len(state.values), given.columns, given.weight
    sums = jax.ops.segment_sum(jnp.vstack([weight, weight * columns]).T, index, size).T
    root, means = jnp.sqrt(sums[0]), jnp.where(sums[0] > 0, sums[1:] / sums[0], 0.0)
    within = columns - means[:, index]
    within = (within * weight) @ within.T

    def factorise(logs: Array, means: Array) -> _Factor:
        precise = root * jnp.exp(-logs[0])
        factor = _factor_time if kind == "level" else partial(_factor_space, kind)
        return factor(shape, logs[1:], precise, precise * means)

    def metropolis(walk: _Walk, inputs: tuple[Array, Array, Array]) -> tuple[_Walk, None]:
        real, direction, uniform = inputs
        move = real * walk.proposal @ direction
        logs = walk.logs + move
        found = factorise(logs, means[-1:])
        square = within[-1, -1] * jnp.exp(-2 * logs[0]) + (found.whitened**2).sum()
        target = _log_prior(logs, given) - given.data.n * logs[0] - (square + found.logdet) / 2
        allowed = jnp.exp(2 * logs[0]) >= given.data.least_variance
        chance = allowed * jnp.nan_to_num(jnp.exp(jnp.minimum(target - walk.target, 0.0)))
        stretch = (jnp.sqrt(1 + gain * (chance - ACCEPTANCE)) - 1) / (direction @ direction)
        taken, proposal = ~real | (uniform < chance), walk.proposal + stretch * jnp.outer(move, direction)
        return _Walk(jnp.where(taken, logs, walk.logs), jnp.where(taken, target, walk.target), proposal), None

    # The first step goes nowhere. It evaluates the current values, with the code that the others need anyway.
    here, count = jnp.append(jnp.log(given.variance) / 2, state.logs), 1 + (4 if size <= FEW_SITES else 2)
    inputs = jnp.arange(count) > 0, noise.normal(count, len(here)), noise.uniform(count)
    logs, _, proposal = lax.scan(metropolis, _Walk(here, jnp.zeros(()), state.proposal), inputs)[0]
    found, variance = factorise(logs, means), jnp.exp(2 * logs[0])

    def finish(residual: Array) -> Process:
        draw, count = (_draw_time, 1) if kind == "level" else (_draw_space, 2)
        return Process(draw(noise.normal(count, size), found, residual), logs[1:], proposal)

    return within / variance + found.whitened @ found.whitened.T, variance, finish
