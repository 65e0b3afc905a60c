"""Imputation under a random-intercept model, for clustered data.

    y = x' beta + xbar' gamma + u + e,        u ~ N(0, ratio sigma^2),  e ~ N(0, sigma^2),

where xbar holds the predictors' cluster means, so that relations may differ within and between clusters. Each visit
is one sweep of a collapsed Gibbs sampler: (beta, gamma, sigma) given the ratio, the ratio given (beta, gamma), and
then sigma and u. The ratio's square root has a half-Cauchy prior.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxmiss.kernels.missing.chained import linear
from jaxmiss.kernels.missing.chained.view import Drawn, Event, View, to_normal
from jaxmiss.kernels.numerics import random
from jaxmiss.kernels.numerics.sums import by_group, group_means, take

CONTEXT_PRECISION = 0.25  # of gamma / sigma, which few clusters, or a cluster-level predictor, leave free
GRID, ZOOMS = 48, 3
LOG_RATIOS = -16.0, 20.0


def uniforms_needed(k: int, clusters: int) -> int:
    return linear.uniforms_needed(2 * k) + random.NORMALS_PER_CHI_SQUARE + clusters + 2


def _draw_log_ratio(uniform: Array, sizes: Array, sums: Array, squares: Array, n: Array) -> Array:
    """From its density with sigma integrated out, on a grid that closes in on the bulk. `sums` are of residuals."""

    def zoom(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high = state[0]
        grid = low + (high - low) * (jnp.arange(GRID) + 0.5) / GRID
        ratio = jnp.exp(grid)[:, None]
        rss = jnp.maximum(squares - (ratio / (1 + sizes * ratio)) @ (sums * sums), 1e-15 * squares)
        logs = grid / 2 - jnp.logaddexp(0, grid) - (jnp.log1p(sizes * ratio).sum(1) + n * jnp.log(rss)) / 2
        bulk, cell = logs > logs.max() - 10, grid[1] - grid[0]
        ends = jnp.stack([jnp.where(bulk, grid, high).min() - cell, jnp.where(bulk, grid, low).max() + cell])
        return jnp.clip(ends, *LOG_RATIOS), grid, logs

    _, grid, logs = lax.fori_loop(0, ZOOMS, zoom, (jnp.array(LOG_RATIOS), jnp.zeros(GRID), jnp.zeros(GRID)))
    cumulative = jnp.tri(GRID) @ jnp.exp(logs - logs.max())
    return grid[0] + (grid[1] - grid[0]) * ((cumulative < uniform[0] * cumulative[-1]).sum() + uniform[1] - 0.5)


def two_level(view: View) -> Drawn:
    assert view.cluster is not None
    k, clusters, n = len(view.design), view.plan.clusters, view.weight.sum()
    means = group_means(view.design, view.cluster, clusters)
    sums = by_group(view.design * view.weight, view.cluster, clusters)
    sizes, ratio = sums[0], jnp.exp(view.memory[0])
    cross = sums @ means.T
    plain = jnp.block([[view.gram(), cross], [cross.T, (means * sizes) @ means.T + CONTEXT_PRECISION * jnp.eye(k)]])
    sums = jnp.vstack([sums, means * sizes])
    use = jnp.concatenate([view.predictors, view.predictors & (jnp.arange(k) > 0)])
    # The prior on gamma counts as one more row for each of its entries.
    rows = n + use[k:].sum()
    drawn = linear.draw_linear(
        view.uniform, plain - (sums * (ratio / (1 + sizes * ratio))) @ sums.T, use, view.row, rows
    )

    rest = view.uniform[linear.uniforms_needed(2 * k) :]
    contrast = (jnp.arange(2 * k) == view.row) - drawn.beta
    residuals, squares = contrast @ sums, jnp.maximum(contrast @ plain @ contrast, 1e-15 * n)
    log_ratio = _draw_log_ratio(rest[:2], sizes, residuals, squares, rows)
    shrunk = 1 / (jnp.exp(-log_ratio) + sizes)
    normals = to_normal(rest[2 : 2 + clusters + random.NORMALS_PER_CHI_SQUARE])
    rss = jnp.maximum(squares - shrunk @ (residuals * residuals), 1e-15 * squares)
    sigma = jnp.sqrt(rss / random.chi_square(normals[clusters:], jnp.maximum(rows, 2)[None])[0])
    effects = drawn.beta[k:] @ means + shrunk * residuals + sigma * jnp.sqrt(shrunk) * normals[:clusters]
    mean = drawn.beta[:k] @ view.design + take(effects, view.cluster)
    return Drawn(
        lambda uniform, rows: linear.sample_normal(view, mean, sigma, uniform, rows),
        drawn.events & ~int(Event.EXACT),
        drawn.aliased[:k],
        log_ratio[None],
    )
