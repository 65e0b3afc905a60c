"""One row's likelihood when the linear predictor is linear in its missing continuous covariates.

With eta = offset + b'x and x ~ N(mean, cov), eta given the observed x is N(m, v), so the row contributes
log N(observed x) + h(m, v), where h is the log of the response's density averaged over eta. With P the padded
inverse of cov[o, o], u = P (x - mean) and w = b - P cov b:

    m = offset + b'(mean + cov u),        v = w' cov w.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmiss.kernels.em import rows
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.gaussian import LOG_2PI, observed_part
from jaxmiss.kernels.numerics.quadrature import log_logistic_normal


class Given(NamedTuple):
    """G rows, given their observed covariates."""

    log_density: Array  # (G,), of the observed x
    precision: Array  # (q, q, G): P
    u: Array  # (q, G)
    w: Array  # (q, G)
    expected: Array  # (q, G): E x
    shared: Array  # (q, G): cov(x, eta) = cov w
    m: Array  # (G,)
    v: Array  # (G,)


def condition(x: Array, mean: Array, cov: Array, offset: Array, b: Array) -> Given:
    """Condition on `x` (q, G), which holds NaN, with means (q, G or 1)."""
    seen = ~jnp.isnan(x)
    residual = jnp.where(seen, jnp.where(seen, x, 0.0) - mean, 0.0)
    precision, u, log_density = observed_part(cov, seen, residual)
    w = linalg.materialise(b[:, None] - linalg.apply(precision, (cov @ b)[:, None]))
    expected, shared = mean + linalg.transform(cov, u), jnp.where(seen, 0.0, linalg.transform(cov, w))
    return Given(log_density, precision, u, w, expected, shared, offset + b @ expected, b @ shared)


def response(y: Array, m: Array, v: Array | None, variance: Array | None) -> tuple[Array, ...]:
    """h and its first four derivatives in m; zeros where y is NaN.

    `variance` is a linear model's, or None for a logistic one. `v` is None if no covariate is ever missing.
    """
    known, y = ~jnp.isnan(y), jnp.nan_to_num(y)
    zero, sign = jnp.zeros_like(m), 2 * y - 1
    if variance is not None:
        total = variance + (zero if v is None else v)
        h = -((y - m) ** 2 / total + jnp.log(total) + LOG_2PI) / 2, (y - m) / total, -1 / total, zero, zero
    elif v is None:
        miss = jax.nn.sigmoid(-sign * m)
        h = jax.nn.log_sigmoid(sign * m), sign * miss, -miss * jax.nn.sigmoid(sign * m), zero, zero
    else:
        value, first, second, third, fourth = log_logistic_normal(sign * m, v)
        h = value, sign * first, second, sign * third, fourth
    return tuple(jnp.where(known, part, 0.0) for part in h)


@jax.jit
def logistic_loglik(beta: Array, mean: Array, cov: Array, x: Array, y: Array) -> Array:
    """The joint log density of `y` (n,) and the observed part of `x` (n, p). beta[0] is the intercept."""
    n, p = x.shape
    scale = lax.stop_gradient(jnp.sqrt(jnp.diagonal(cov)))
    seen = ~jnp.isnan(x)
    table = jnp.vstack([((jnp.where(seen, x, 0.0) - mean) / scale).T, y])
    known = jnp.vstack([seen.T, ~jnp.isnan(y)])
    correlation = (cov + cov.T) / (2 * jnp.outer(scale, scale))

    @jax.checkpoint
    def block(inputs: tuple[Array, Array]) -> Array:
        values = jnp.where(inputs[1], inputs[0], jnp.nan)
        given = condition(values[:p], jnp.zeros((p, 1)), correlation, beta[0] + beta[1:] @ mean, beta[1:] * scale)
        return (given.log_density + response(values[p], given.m, given.v, None)[0]).sum()

    length = rows.block_length(n, p * p + 64)
    return lax.map(block, (rows.split(table, length), rows.split(known, length))).sum() - seen.sum(0) @ jnp.log(scale)
