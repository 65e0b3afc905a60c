"""Making values missing at a chosen rate.

For the k-th amputed column, P(missing) = expit(d_k + strength * score_k), where score_k is a weighted sum of
standardised columns, standardised again. The mechanisms differ only in which weights are non-zero. The
intercept d_k is solved on the data at hand, so that the mean probability is the rate. Standardising and
solving read only the values that the score reads, which is what keeps MAR at random.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmiss.kernels.numerics.scaling import standardise

MECHANISMS = ("mcar", "mar", "mnar", "ni", "dropout")


class Amputed(NamedTuple):
    x: Array  # (n, p), with NaN
    probability: Array  # (n, q): of being missing; for dropout, of leaving at this column


def driver_weights(mechanism: str, p: int, columns: list[int], drivers: list[int] | None = None) -> np.ndarray:
    """The weights (q, p) with which each amputed column's gaps depend on the p columns.

    ``mcar``: none. ``mar``: the columns that are not amputed. ``mnar``: the column itself, and any `drivers`.
    ``ni``: every other column. ``dropout``: the previous amputed column, and for the first, those not amputed.
    `drivers` replaces these defaults.
    """
    weights = np.zeros((len(columns), p))
    kept = [j for j in range(p) if j not in columns]
    for k, column in enumerate(columns):
        defaults = {"mar": kept, "ni": list(range(p)), "dropout": [columns[k - 1]] if k else kept}
        weights[k, defaults.get(mechanism, []) if drivers is None else drivers] = mechanism != "mcar"
        weights[k, column] = mechanism == "mnar"
    return weights


def dropout_rates(rate: Array, q: int) -> Array:
    """Missing shares of q successive columns that average `rate`, under one hazard of leaving."""
    visits = np.arange(1, q + 1)

    def newton(_: Array, stay: Array) -> Array:
        excess = (stay**visits).mean() - (1 - rate)
        return stay - excess / (visits * stay ** (visits - 1)).mean()

    return 1 - lax.fori_loop(0, 60, newton, jnp.array(1.0)) ** visits


def _calibrate(score: Array, at_risk: Array, rate: Array) -> Array:
    """Probabilities expit(d + score) (..., n) whose mean over the rows at risk is `rate` (...)."""
    count = at_risk.sum(-1)
    inner = jnp.clip(rate, 1e-12, 1 - 1e-12)
    centre = jnp.log(inner / (1 - inner))
    reach = jnp.abs(score).max(-1) + 1

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        d, low, high, _, turn = state
        probability = at_risk * jax.nn.sigmoid(d[..., None] + score)
        excess = probability.sum(-1) - inner * count
        low, high = jnp.where(excess < 0, d, low), jnp.where(excess < 0, high, d)
        newton = d - excess / (probability * (1 - probability)).sum(-1)
        done = jnp.abs(excess) <= 1e-10 * count
        d = jnp.where(done, d, jnp.where((newton > low) & (newton < high), newton, (low + high) / 2))
        return d, low, high, done.all(), turn + 1

    first: tuple[Array, ...] = (centre, centre - reach, centre + reach, jnp.array(False), jnp.array(0))
    d = lax.while_loop(lambda state: ~state[3] & (state[4] < 100), step, first)[0]
    return at_risk * jnp.where(rate[..., None] > 0, jax.nn.sigmoid(d[..., None] + score), 0.0)


def _scores(weights: Array, values: Array) -> Array:
    """Standardised weighted sums (k, n) of the standardised `values` (p, n). NaN counts as the mean."""
    summed = weights @ jnp.nan_to_num(standardise(values)[0])
    return jnp.where(jnp.abs(summed).max(-1, keepdims=True) > 1e-9, summed, 0.0)


@partial(jax.jit, static_argnames="monotone")
def ampute(
    key: Array,
    x: Array,
    rate: ArrayLike,
    columns: Array | None = None,
    weights: Array | None = None,
    strength: ArrayLike = 1.0,
    *,
    monotone: bool = False,
) -> Amputed:
    """Put NaN in `columns` (q,) of the complete `x` (n, p); by default in all.

    `rate` is each column's expected missing share: one number or (q,). `weights` come from `driver_weights`;
    None is MCAR. Rows of NaN are ignored, so they can pad `x`. With `monotone`, a row that lacks one column
    lacks all later ones, so the shares must not fall, and one number is their average (see `dropout_rates`).
    """
    n, p = x.shape
    columns = jnp.arange(p) if columns is None else jnp.asarray(columns)
    q = columns.shape[0]
    rate = jnp.asarray(rate, float)
    rates = dropout_rates(rate, q) if monotone and rate.ndim == 0 else jnp.broadcast_to(rate, (q,))
    uniform, real = jax.random.uniform(key, (q, n)), ~jnp.isnan(x[:, 0])

    def probabilities(weights: Array, at_risk: Array, rate: Array) -> Array:
        raw = _scores(weights, jnp.where(at_risk, x.T, jnp.nan))
        score = jnp.nan_to_num(standardise(jnp.where(at_risk, raw, jnp.nan))[0])
        return _calibrate(score * strength, jnp.broadcast_to(at_risk, score.shape), rate)

    if monotone:

        def visit(present: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            weight, hazard, u = inputs
            leaving = probabilities(weight[None], present, hazard[None])[0]
            present = present & (u >= leaving)
            return present, (~present, leaving)

        before = jnp.concatenate([jnp.zeros(1), rates[:-1]])
        inputs = (jnp.zeros((q, p)) if weights is None else weights, (rates - before) / (1 - before), uniform)
        missing, probability = lax.scan(visit, real, inputs)[1]
    else:
        probability = jnp.broadcast_to(rates[:, None], (q, n))
        if weights is not None:
            probability = probabilities(weights, real, rates)
        missing = uniform < probability
    match = jnp.arange(p)[:, None] == columns
    gaps = missing[match.argmax(1)] & match.any(1)[:, None]
    return Amputed(jnp.where(gaps.T, jnp.nan, x), probability.T)
