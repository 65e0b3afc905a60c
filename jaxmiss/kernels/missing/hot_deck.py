"""Hot deck: each gap borrows the observed value of a similar row.

Rows are similar, for one column, when their other observed values predict it alike. That makes the search
one-dimensional, so it costs a sort.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmiss.kernels.em import rows
from jaxmiss.kernels.missing.impute import Standardised


def nearest_donor(score: Array, observed: Array, uniform: Array, donors: int) -> Array:
    """For each row, one of the `donors` observed rows nearest in `score` (n,), chosen by `uniform` (2, n)."""
    available = observed.sum()
    k = jnp.minimum(donors, available)
    # Ties are broken at random, or all rows of a class would share the same few donors.
    score = score + 1e-9 * uniform[0]
    ranked, order = lax.sort_key_val(jnp.where(observed, score, jnp.inf), jnp.arange(score.shape[0]))
    # The k nearest are consecutive. A window moves right while the donor it gains is nearer than the one lost.
    position = jnp.arange(score.shape[0])
    midpoints = jnp.where(position + k < available, (ranked + jnp.roll(ranked, -k)) / 2, jnp.inf)
    return order[jnp.searchsorted(midpoints, score) + (uniform[1] * k).astype(int)]


@partial(jax.jit, static_argnames="donors")
def hot_deck_sources(
    key: Array, x: Array, mean: Array, cov: Array, incomplete: Array | None = None, donors: int = 5
) -> Array:
    """The row (n, p) from which each cell of `x` takes its value: its own, where it is observed."""
    n, p = x.shape
    incomplete = rows.incomplete_columns(incomplete, p)
    data = Standardised.of(x, mean, cov)

    def sources(inputs: tuple[Array, Array]) -> Array:
        column, uniform = inputs
        layout = rows.arrange(data.columns.at[column].set(jnp.nan), incomplete)
        score = rows.join(layout, rows.fill(layout, data.model)[0], n)[column]
        observed = ~jnp.isnan(data.columns[column])
        return jnp.where(observed, jnp.arange(n), nearest_donor(score, observed, uniform, donors))

    found = lax.map(sources, (incomplete, jax.random.uniform(key, (incomplete.shape[0], 2, n))))
    return jnp.broadcast_to(jnp.arange(n), (p, n)).at[incomplete].set(found).T


def hot_deck(key: Array, x: Array, mean: Array, cov: Array, incomplete: Array | None = None, donors: int = 5) -> Array:
    """`x` (n, p) with each gap copied from one of the `donors` rows that N(`mean`, `cov`) finds most similar."""
    return jnp.take_along_axis(x, hot_deck_sources(key, x, mean, cov, incomplete, donors), 0)
