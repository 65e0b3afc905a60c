"""Bayesian linear regression from cross-products, and imputation by its normal predictive distribution.

With a flat prior on beta and log sigma, and R'R = inv(X'X):

    sigma^2 = rss / chi^2(n - k),        beta = R' (R X'y + sigma z).
"""

import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmiss.kernels.missing.chained.view import Drawn, Event, View, flag, to_normal
from jaxmiss.kernels.numerics import linalg, random
from jaxmiss.kernels.numerics.sums import take

ALIASED_BELOW = 1e-9  # the share of a predictor's sum of squares that the earlier ones leave
EXACT_BELOW = 1e-3  # the same share of the response's
FEWEST_DF = 3
PIVOTS = 24


def _by_pivots(a: Array, floor: Array) -> Array:
    """Cholesky's elimination on (a, I) leaves the factor's inverse on the right. A pivot below `floor` is skipped."""
    d = len(a)

    def eliminate(k: Array, both: Array) -> Array:
        row = lax.dynamic_index_in_dim(both, k, keepdims=False)
        row = row * jnp.where(row[k] > floor[k], lax.rsqrt(row[k]), 0.0)
        position = jnp.arange(d)[:, None]
        return jnp.where(position == k, row, both - jnp.where(position > k, row[:d, None], 0.0) * row)

    return lax.fori_loop(0, d, eliminate, jnp.hstack([a, jnp.eye(d)]))[:, d:]


def _by_blocks(a: Array, floor: Array) -> Array:
    """The same for several pivots at a time, so that most of the work is in matrix products."""
    d, size = len(a), PIVOTS * (1 + len(a) // 512)
    a, floor = jnp.pad(a, (0, -d % size)), jnp.pad(floor, (0, -d % size))

    def eliminate(index: Array, both: Array) -> Array:
        piece = partial(lax.dynamic_slice_in_dim, start_index=index * size, slice_size=size)
        rows = _by_pivots(piece(piece(both), axis=1), piece(floor)) @ piece(both)
        later = jnp.where(jnp.arange(len(a)) >= (index + 1) * size, rows[:, : len(a)], 0.0)
        return lax.dynamic_update_slice_in_dim(both - later.T @ rows, rows, index * size, 0)

    return lax.fori_loop(0, len(a) // size, eliminate, jnp.hstack([a, jnp.eye(len(a))]))[:d, len(a) : len(a) + d]


def inverse_root(a: Array, use: Array) -> tuple[Array, Array]:
    """R (d, d) with R'R the inverse of `a` on the rows in `use` that earlier ones do not determine, and those rows."""
    a = linalg.restrict(a, use)
    floor = jnp.where(use, ALIASED_BELOW * (jnp.diagonal(a) + 1e-3), jnp.inf)
    root = (_by_pivots if len(a) <= 2 * PIVOTS else _by_blocks)(a, floor)
    return root, jnp.diagonal(root) > 0


def uniforms_needed(k: int) -> int:
    return k + random.NORMALS_PER_CHI_SQUARE


class Linear(NamedTuple):
    estimate: Array  # (k,)
    beta: Array  # (k,): a draw
    sigma: Array
    events: Array
    aliased: Array  # (k,)


def draw_linear(uniform: Array, gram: Array, use: Array, response: Array | int, n: Array) -> Linear:
    """Regress the row `response` on the rows `use` of a design with cross-products `gram`. Row 0 is the constant."""
    k = len(gram)
    normals = to_normal(uniform[: uniforms_needed(k)])
    # A ridge worth as many rows as there are slopes expects them to explain half the variance between them.
    thin = n - use.sum() < FEWEST_DF
    root, kept = inverse_root(gram + jnp.diag(thin * use.sum() * (jnp.arange(k) > 0)), use)
    column = gram[response]
    rotated = (root * column).sum(1)
    total = column[response] - column[0] ** 2 / gram[0, 0]
    rss = jnp.maximum(column[response] - (rotated * rotated).sum(), 1e-15 * column[response])
    df = jnp.maximum(n - jnp.where(thin, 1, kept.sum()), 2)
    sigma = jnp.sqrt(rss / random.chi_square(normals[k:], df[None])[0])
    estimate, beta = jnp.stack([rotated, rotated + sigma * normals[:k]]) @ root
    events = (
        flag((use & ~kept).any(), Event.ALIASED) | flag(thin, Event.THIN) | flag(rss < EXACT_BELOW * total, Event.EXACT)
    )
    return Linear(estimate, beta, sigma, events, use & ~kept)


def fit(view: View) -> Linear:
    return draw_linear(view.uniform, view.gram(), view.predictors, view.row, view.weight.sum())


def sample_normal(view: View, mean: Array, sigma: Array, uniform: Array, rows: Array | None) -> Array:
    """Values from N(`mean`, `sigma`^2) in standard units, shifted by delta and truncated to the bounds."""
    mean, sigma = view.centre + view.scale * take(mean, rows), view.scale * sigma
    if view.delta is not None:
        mean = mean + take(view.delta, rows)
    if view.bounds is None:
        return mean + sigma * to_normal(uniform)
    low, high = ((1 + lax.erf((bound - mean) / (math.sqrt(2) * sigma))) / 2 for bound in view.bounds)
    return jnp.clip(mean + sigma * to_normal(low + uniform * (high - low)), *view.bounds)


def normal(view: View) -> Drawn:
    drawn = fit(view)
    mean = drawn.beta @ view.design
    return Drawn(
        lambda uniform, rows: sample_normal(view, mean, drawn.sigma, uniform, rows), drawn.events, drawn.aliased
    )
