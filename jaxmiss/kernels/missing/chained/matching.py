"""Predictive mean matching: each gap copies one of the observed values whose predictions are nearest its own.

Donors are predicted with the estimated coefficients and gaps with drawn ones (type 1 matching). A prediction and its
row are packed into one integer, because XLA sorts a single array of integers several times faster than pairs.

Donors with equal predictions, as when all predictors are categories, form a class. A gap that lands in one draws
from a resample of the whole class (the approximate Bayesian bootstrap), so neither the order of the rows nor
a few donors at the class's edge decide the values.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxmiss.kernels.missing.chained import linear
from jaxmiss.kernels.missing.chained.view import Drawn, View
from jaxmiss.kernels.numerics.sums import take

RESOLUTION = 32  # bits of a prediction, over the donors' range
NO_DONOR = 1 << 61


def _scramble(number: Array, seed: Array) -> Array:
    """A uniform variate that depends only on `number` and `seed`, by the SplitMix64 generator."""
    z = number.astype(jnp.uint64) * jnp.uint64(0x9E3779B97F4A7C15) + (seed * 2.0**52).astype(jnp.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ (z >> shift)) * jnp.uint64(factor)
    return (z >> 32).astype(jnp.int64) * 2.0**-32


def match(view: View, donor: Array, scores: Array, uniform: Array, seed: Array) -> Array:
    """The row that each gap copies. `scores` (2, n) are the predictions as a donor and as a gap."""
    n, available = len(donor), donor.sum()
    bits, k = n.bit_length(), jnp.minimum(view.plan.donors, available)
    reach = jnp.where(donor, jnp.abs(scores[0]), 0.0).max()
    unit = 2.0**RESOLUTION / (reach + 1e-9)
    keys = (jnp.round(scores[0] * unit).astype(jnp.int64) << bits) | jnp.arange(n)
    keys = lax.sort(jnp.where(donor, keys, NO_DONOR), is_stable=False)
    ranked = keys >> bits

    def rank(position: Array) -> Array:
        return take(ranked, jnp.clip(position, 0, n - 1))

    def has_class_above(size: Array | int) -> Array:
        return ((ranked == rank(jnp.arange(n) + size)) & (jnp.arange(n) + size < available)).any()

    # No class is larger than 2^doublings.
    doublings = lax.while_loop(lambda d: has_class_above(1 << d), lambda d: d + 1, 0)

    def fill(rows: Array, real: Array, sources: Array) -> Array:
        twice, chance = 2 * unit * take(scores[1], rows), k * take(uniform, rows)

        def advance(turn: Array, start: Array) -> Array:
            """The k nearest are consecutive. A window moves right while it gains a nearer donor than it loses."""
            last = start + (1 << (bits - 1 - turn)) - 1
            return jnp.where((last + k < available) & (rank(last) + rank(last + k) < twice), last + 1, start)

        chosen = lax.fori_loop(0, bits, advance, jnp.zeros_like(rows, int)) + chance.astype(int)
        score = rank(chosen)

        def widen(turn: Array, ends: Array) -> Array:
            further = ends + jnp.array([[-1], [1]]) * (1 << (doublings - 1 - turn))
            return jnp.where((further >= 0) & (further < available) & (rank(further) == score), further, ends)

        first, last = lax.fori_loop(0, doublings, widen, jnp.stack([chosen, chosen]))
        size = last - first + 1
        slot = first + ((chance - jnp.floor(chance)) * size).astype(int)
        source = take(keys, first + (_scramble(slot, seed) * size).astype(int)) & ((1 << bits) - 1)
        return sources.at[jnp.where(real, rows, n)].set(source, mode="drop")

    return jnp.minimum(view.gaps.loop(view.plan, fill, jnp.zeros(n, int)), n - 1)


def pmm(view: View) -> Drawn:
    drawn, donor = linear.fit(view), view.weight > 0
    if view.bounds is not None:
        donor &= (view.bounds[0] <= view.values) & (view.values <= view.bounds[1])

    def sample(uniform: Array, _: Array | None) -> Array:
        scores = jnp.stack([drawn.estimate, drawn.beta]) @ view.design
        values = take(view.values, match(view, donor, scores, uniform, view.uniform[-1]))
        if view.delta is None:
            return values
        return values + view.delta if view.bounds is None else jnp.clip(values + view.delta, *view.bounds)

    return Drawn(sample, drawn.events, drawn.aliased)
