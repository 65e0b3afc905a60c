"""The extremely heavy-tailed (EH) distribution of Hamura, Irie and Sugasawa (arXiv:2005.02800).

    f(e) = (1 - s) N(e; 0, 1) + s g(e),        g(e) = integral of N(e; 0, u) H(u) du,
    H(u) = gamma / (1 + u) l^-(1 + gamma),     l = 1 + log(1 + u),  whose distribution function is 1 - l^-gamma.

The integrals are trapezoid sums in t = log u, on nodes centred and scaled to each integrand's peak, with everything
in logarithms. g has a cusp at 0 that no finite sum of normals has. It comes from H near 0, so the part
gamma exp(-(2 + gamma) u) of H, which leaves a remainder of order u^2, is integrated exactly: to a Laplace density.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp, ndtr

from jaxmiss.kernels.numerics import random
from jaxmiss.kernels.numerics.gaussian import LOG_2PI

KNOTS = 512
_STEP = 0.36
_PLACES = _STEP * np.arange(-30, 42)
# Even steps near the peak, and growing ones to its right, where the integrand falls only as exp(-t / 2).
_NODES = _PLACES + 0.25 * np.exp(_PLACES / 3)
_LOG_WEIGHTS = np.log(_STEP * (1 + 0.25 / 3 * np.exp(_PLACES / 3)))


def _log_l(log_u: Array) -> Array:
    return jnp.log1p(jax.nn.softplus(log_u))


def log_mixing_density(log_u: Array, gamma: Array) -> Array:
    """log H(u)."""
    return jnp.log(gamma) - jax.nn.softplus(log_u) - (1 + gamma) * _log_l(log_u)


def _rule(size: Array, gamma: Array) -> tuple[Array, Array, Array]:
    """Nodes t, their log weights, and |e| / sqrt(u) at each, along a new last axis."""
    fixed, gamma = lax.stop_gradient((size, gamma))
    log_square = 2 * jnp.log(jnp.hypot(fixed, jnp.sqrt(1 / (2 + gamma))))
    # At the peak, e^2 / 2u balances the slope of the log of the other factors. That is also about its curvature.
    centre = log_square
    for _ in range(5):
        slope = 0.5 + (1 + gamma) * jax.nn.sigmoid(centre) / (1 + jax.nn.softplus(centre))
        centre = (centre + 2 * (log_square - jnp.log(2 * slope))) / 3
    width = lax.rsqrt(1 + slope / 4)[..., None]
    t = centre[..., None] + width * _NODES
    return t, jnp.log(width) + _LOG_WEIGHTS, size[..., None] * jnp.exp(-t / 2)


@jax.jit
def log_heavy_density(size: Array, gamma: Array) -> Array:
    """log g at the magnitudes `size`."""
    size, gamma = jnp.broadcast_arrays(size, gamma)
    (t, log_weights, z), rate = _rule(size, gamma), 2 + gamma
    log_h = log_mixing_density(t, gamma[..., None])
    excess = log_h - jnp.log(gamma[..., None]) + rate[..., None] * jnp.exp(jnp.minimum(t, 50.0))
    remainder = log_h + jnp.log(-jnp.expm1(-jnp.clip(excess, 1e-30, 100.0)))
    smooth = logsumexp(log_weights + remainder + (t - z * z - LOG_2PI) / 2, axis=-1)
    root = jnp.sqrt(2 * rate)
    return jnp.logaddexp(smooth, jnp.log(gamma / root) - root * jnp.minimum(size, 1e150))


def mix(size: Array, log_heavy: Array, s: Array) -> tuple[Array, Array]:
    """log f from log g, and the probability that the error came from g."""
    log_normal = -(jnp.minimum(size, 1e150) ** 2 + LOG_2PI) / 2
    # Weighting after exponentiating keeps the gradient in s finite at 0 and 1.
    top = jnp.where(s == 0, log_normal, jnp.where(s == 1, log_heavy, jnp.maximum(log_normal, log_heavy)))
    top = lax.stop_gradient(top)
    normal, heavy = (jnp.exp(jnp.minimum(part - top, 700.0)) for part in (log_normal, log_heavy))
    total = (1 - s) * normal + s * heavy
    return top + jnp.log(total), s * heavy / total


def _magnitude(e: Array) -> Array:
    """|e|, with gradient 0 at 0, and 0 in place of infinity."""
    return jnp.where((e == 0) | jnp.isinf(e), 0.0, jnp.abs(e))


def _valid(s: Array, gamma: Array) -> Array:
    return (s >= 0) & (s <= 1) & (gamma > 0)


@jax.jit
def log_density(e: Array, s: Array, gamma: Array) -> Array:
    """log f(e), elementwise."""
    size = _magnitude(e)
    value = jnp.where(jnp.isinf(e), -jnp.inf, mix(size, log_heavy_density(size, gamma), s)[0])
    return jnp.where(_valid(s, gamma), value, jnp.nan)


@jax.jit
def cdf(e: Array, s: Array, gamma: Array) -> Array:
    """P(error <= e), elementwise.

    By parts, g's tail is the integral of l^-gamma z N(z; 0, 1) / 2 over t, where z = |e| / sqrt(u).
    """
    size, gamma = jnp.broadcast_arrays(_magnitude(e), gamma)
    (t, log_weights, z), shape = _rule(size, gamma), gamma[..., None]
    # Here exp(-gamma u) is the part that integrates exactly, and again it leaves a remainder of order u^2.
    remainder = jnp.exp(-shape * _log_l(t)) - jnp.exp(-shape * jnp.exp(jnp.minimum(t, 700.0)))
    smooth = (remainder * z * jnp.exp(log_weights - (z * z + LOG_2PI) / 2)).sum(-1)
    heavy = (smooth + jnp.exp(-size * jnp.sqrt(2 * gamma))) / 2
    tail = jnp.where(jnp.isinf(e), 0.0, (1 - s) * ndtr(-size) + s * heavy)
    # The magnitude has no gradient at 0, but the distribution function has.
    at_zero = 0.5 + jnp.where(e == 0, e, 0.0) * jnp.exp(log_density(jnp.where(e == 0, e, 0.0), s, gamma))
    return jnp.where(_valid(s, gamma), jnp.where(e == 0, at_zero, jnp.where(e < 0, tail, 1 - tail)), jnp.nan)


def draw_log(key: Array, shape: tuple[int, ...], s: Array, gamma: Array) -> tuple[Array, Array]:
    """The signs and the log magnitudes of draws. A log magnitude beyond 1e300 is returned as 1e300."""
    normal_key, uniform_key = jax.random.split(key)
    z, (choice, level) = random.normal(normal_key, shape), jax.random.uniform(uniform_key, (2, *shape))
    log1p_u = jnp.minimum(jnp.expm1(-jnp.log1p(-level) / gamma), 2e300)
    log_u = jnp.where(choice < s, log1p_u + jnp.log(-jnp.expm1(-log1p_u)), 0.0)
    return jnp.sign(z), jnp.where(_valid(s, gamma), jnp.log(jnp.abs(z)) + log_u / 2, jnp.nan)


def tabulate(gamma: Array) -> Callable[[Array], Array]:
    """log g for one gamma as a cubic spline, for callers that need it at very many points up to 1e150."""
    top = math.log1p(math.log1p(1e150))

    def exact(place: Array) -> Array:
        log1p_size = jnp.expm1(place * top / KNOTS)
        return log_heavy_density(jnp.expm1(log1p_size), gamma) + log1p_size

    values, slopes = jax.jvp(exact, (jnp.arange(KNOTS + 1.0),), (jnp.ones(KNOTS + 1),))
    rise = jnp.diff(values)
    cubic = slopes[:-1] + slopes[1:] - 2 * rise
    pieces = jnp.stack([cubic, rise - slopes[:-1] - cubic, slopes[:-1], values[:-1]], axis=1)

    def spline(size: Array) -> Array:
        log1p_size = jnp.log1p(size)
        place = jnp.log1p(log1p_size) * (KNOTS / top)
        piece = jnp.clip(place.astype(int), 0, KNOTS - 1)
        (a, b, c, d), x = pieces[piece].T, place - piece
        return ((a * x + b) * x + c) * x + d - log1p_size

    return spline
