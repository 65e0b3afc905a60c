"""The logistic-normal integral F(m, v) = E expit(eta) for eta ~ N(m, v).

Gauss-Hermite quadrature in eta fails once sqrt(v) passes about 3, where the logistic curve looks like a step.
But a logistic variable is normal with a random variance V, whose density is sum_j (-1)^(j+1) j^2 exp(-j^2 V / 2), so

    F(m, v) = E Phi(m / sqrt(v + V)),

which is smooth in log V for every v, and suits the trapezoid rule. The identity F(m, v) = exp(m + v / 2) F(-m - v, v)
brings the far left tail back to m >= -v / 2. Together they give log F to within 1e-8.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

NODES = 26
FAR = 25.0  # standard deviations beyond which Phi is taken from its asymptotic series


def _mixing_rule() -> tuple[np.ndarray, np.ndarray]:
    variance, j = np.geomspace(0.16, 70, NODES), np.arange(1, 60)[:, None]
    weights = variance * ((-1.0) ** (j + 1) * j**2 * np.exp(-(j**2) * variance / 2)).sum(0)
    return variance[:, None], weights / weights.sum()


_VARIANCES, _WEIGHTS = _mixing_rule()


def log_logistic_normal(m: Array, v: Array) -> tuple[Array, Array, Array, Array, Array]:
    """log F(m, v) for vectors m and v, and its first four derivatives in m."""
    mirrored = m < -v / 2
    scale = lax.rsqrt(v + _VARIANCES)
    z = jnp.where(mirrored, -m - v, m) * scale
    # In the left tail every term is scaled up by the same factor, lest all underflow.
    far = z[-1] < -FAR
    shift = lax.stop_gradient(jnp.where(far, z[-1] ** 2 / 2, 0.0))
    density = jnp.exp(shift - z * z / 2) / math.sqrt(2 * math.pi)
    t = 1 / jnp.where(far, z, 1.0)
    ratio = -t * (1 - t * t * (1 - 3 * t * t * (1 - 5 * t * t * (1 - 7 * t * t))))
    cdf = jnp.where(far, density * ratio, lax.erfc(-z / math.sqrt(2)) / 2)
    first = density * scale
    terms = [cdf, first, -first * scale * z, first * scale**2 * (z * z - 1), first * scale**3 * z * (3 - z * z)]
    total, *moments = (_WEIGHTS @ term for term in terms)
    a, b, c, d = (moment / total for moment in moments)
    third, fourth = c - 3 * a * b + 2 * a**3, d - 4 * a * c - 3 * b * b + 12 * a * a * b - 6 * a**4
    value = jnp.log(total) - shift + jnp.where(mirrored, m + v / 2, 0.0)
    return value, jnp.where(mirrored, 1 - a, a), b - a * a, jnp.where(mirrored, -third, third), fourth
