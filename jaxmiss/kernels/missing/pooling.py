"""Rubin's rules, with the small-sample degrees of freedom of Barnard and Rubin (1999).

total = within + (1 + 1 / m) between,        lambda = (1 + 1 / m) between / total,
1 / df = lambda^2 / (m - 1) + 1 / (v (v + 1) / (v + 3) (1 - lambda))       for complete-data df v.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class Pooled(NamedTuple):
    estimate: Any  # (k,), as are all the others
    within: Any
    between: Any
    total: Any
    df: Any
    fmi: Any  # the fraction of missing information
    mc_error: Any  # of the estimate, from using m imputations and not infinitely many


def rubin(estimates: Any, variances: Any, df_complete: Any, xp: Any) -> Pooled:
    """`pool` in ``jax.numpy`` or ``numpy``, which needs no compiling for each number of terms."""
    m = estimates.shape[0]
    within, between = variances.mean(0), (estimates - estimates[0]).var(0, ddof=1)
    total = within + (1 + 1 / m) * between
    share = xp.where(between > 0, (1 + 1 / m) * between / total, 0.0)
    v = xp.asarray(df_complete, float)
    observed = xp.where(xp.isinf(v), 0.0, (v + 3) / (v * (v + 1) * (1 - share)))
    df = 1 / (share**2 / (m - 1) + observed)
    fmi = share + (1 - share) * 2 / (df + 3)
    return Pooled(estimates.mean(0), within, between, total, df, fmi, xp.sqrt(between / m))


@jax.jit
def pool(estimates: Array, variances: Array, df_complete: ArrayLike = jnp.inf) -> Pooled:
    """Pool `estimates` (m, k) and their `variances` (m, k) over m imputations."""
    return rubin(estimates, variances, df_complete, jnp)


def joint_df(k: int, m: int, increase: float, df_complete: float) -> float:
    """The denominator's degrees of freedom in D1 for k estimates, whose variances the gaps raise by `increase`.

    For finite complete-data df they are Reiter's (2007). Where his expansion fails, for very few imputations or
    rows, the large-sample df are combined with the observed-data df as Barnard and Rubin do.
    """
    t, r, v = k * (m - 1), max(increase, 1e-100), df_complete
    large = 4 + (t - 4) * (1 + (1 - 2 / t) / r) ** 2 if t > 4 else t * (1 + 1 / k) * (1 + 1 / r) ** 2 / 2
    if math.isinf(v):
        return large if increase > 1e-100 else math.inf
    star, a = v * (v + 1) / (v + 3), r * t / max(t - 2, 1)
    c1, c2 = star - 2 * (1 + a), star - 4 * (1 + a)
    if t <= 4 or c2 <= 0:
        return 1 / (1 / large + (1 + r) / star)
    terms = c1 / ((1 + a) ** 2 * c2) + (8 * c1 / c2 + 4) / ((1 + a) * c2) + 4 / (c1 * c2) + 16 * c1 / c2**3 + 8 / c2**2
    return 4 + 1 / (1 / c2 + a * a * terms / (t - 4))
