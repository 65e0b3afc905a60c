"""Little's (1988) test that values are missing completely at random.

    d^2 = sum over patterns of n (ybar - mean[o])' inv(cov[o, o]) (ybar - mean[o]),

with the EM estimates, on sum(observed columns per pattern) - p degrees of freedom. The quadratic form equals
r' inv(cov) r for the residual r completed by its conditional means, so the rows' E step computes it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmiss.kernels.em import rows
from jaxmiss.kernels.em.normal import normal_em
from jaxmiss.kernels.missing.impute import Standardised

WORD = 62


class Little(NamedTuple):
    statistic: Array
    df: Array
    pvalue: Array
    patterns: Array
    status: Array


def pattern_codes(missing: Array) -> Array:
    """Number the distinct columns of `missing` (p, n) from 0, for any p."""
    words = rows.split(missing.T, min(WORD, missing.shape[0])).astype(int)
    words = (words << jnp.arange(words.shape[-1])).sum(-1)
    order = jnp.lexsort(words)
    changed = (words[:, order[1:]] != words[:, order[:-1]]).any(0)
    return jnp.zeros_like(order).at[order[1:]].set(jnp.cumsum(changed))


@jax.jit
def little_test(
    x: Array, incomplete: Array | None = None, estimates: tuple[Array, Array, Array] | None = None
) -> Little:
    """Test `x` (n, p), which holds NaN. `estimates` is EM's mean, covariance and status, if already fitted."""
    n, p = x.shape
    if estimates is None:
        em = normal_em(x, incomplete, standard_errors=False)
        estimates = em.mean, em.cov, em.status
    data = Standardised.of(x, *estimates[:2])
    missing = jnp.isnan(data.columns)
    codes = pattern_codes(missing)
    size = jnp.zeros(n).at[codes].add(1.0)[codes]
    means = jax.ops.segment_sum(data.columns.T, codes, n)[codes].T / size
    layout = rows.arrange_for_one_pass(means, incomplete)
    residual = rows.fill(layout, data.model)[0]
    statistic = ((residual @ residual.mT).sum(0) * data.model.precision).sum()
    df = jnp.round(((~missing).sum(0) / size).sum()) - p
    patterns = jnp.round(((~missing).any(0) / size).sum())
    pvalue = jnp.where(df > 0, jax.scipy.special.gammaincc(df / 2, statistic / 2), jnp.nan)
    return Little(statistic, df, pvalue, patterns, estimates[2])
