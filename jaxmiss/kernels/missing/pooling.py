"""Rubin's rules, with the small-sample degrees of freedom of Barnard and Rubin (1999).

total = within + (1 + 1 / m) between,        lambda = (1 + 1 / m) between / total,
1 / df = lambda^2 / (m - 1) + 1 / (v (v + 1) / (v + 3) (1 - lambda))       for complete-data df v.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class Pooled(NamedTuple):
    estimate: Array  # (k,), as are all the others
    within: Array
    between: Array
    total: Array
    df: Array
    fmi: Array  # the fraction of missing information
    mc_error: Array  # of the estimate, from using m imputations and not infinitely many


@jax.jit
def pool(estimates: Array, variances: Array, df_complete: ArrayLike = jnp.inf) -> Pooled:
    """Pool `estimates` (m, k) and their `variances` (m, k) over m imputations."""
    m = estimates.shape[0]
    within, between = variances.mean(0), (estimates - estimates[0]).var(0, ddof=1)
    total = within + (1 + 1 / m) * between
    share = jnp.where(between > 0, (1 + 1 / m) * between / total, 0.0)
    v = jnp.asarray(df_complete, float)
    observed = jnp.where(jnp.isinf(v), 0.0, (v + 3) / (v * (v + 1) * (1 - share)))
    df = 1 / (share**2 / (m - 1) + observed)
    fmi = share + (1 - share) * 2 / (df + 3)
    return Pooled(estimates.mean(0), within, between, total, df, fmi, jnp.sqrt(between / m))
