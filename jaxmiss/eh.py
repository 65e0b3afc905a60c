"""The EH error distribution, as pure JAX functions. All are elementwise, broadcast, and work under jit and vmap."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmiss.kernels.bayes import eh


def _floats(*values: ArrayLike) -> list[Array]:
    return [jnp.asarray(value, float) for value in values]


def logpdf(e: ArrayLike, s: ArrayLike, gamma: ArrayLike = 1.0) -> Array:
    """The log density of standardised errors `e`: standard normal with probability 1 - `s`, and otherwise heavy.

    The heavy component's tails fall as 1 / (|e| log(|e|)^(1 + `gamma`)). The gradient at the cusp e = 0 is taken as
    0. The result is NaN unless `s` is from 0 to 1 and `gamma` is positive.
    """
    return eh.log_density(*_floats(e, s, gamma))


def cdf(e: ArrayLike, s: ArrayLike, gamma: ArrayLike = 1.0) -> Array:
    """The distribution function. By symmetry ``cdf(-e)`` is the upper tail, without the rounding of ``1 - cdf(e)``."""
    return eh.cdf(*_floats(e, s, gamma))


def sample_log(key: Array, shape: int | tuple[int, ...], s: ArrayLike, gamma: ArrayLike = 1.0) -> tuple[Array, Array]:
    """Draws as their signs and the logs of their magnitudes, which stay finite where the draws would not."""
    return eh.draw_log(key, (shape,) if isinstance(shape, int) else tuple(shape), *_floats(s, gamma))


def sample(key: Array, shape: int | tuple[int, ...], s: ArrayLike, gamma: ArrayLike = 1.0) -> Array:
    """Draws. A share of about s / 1420^gamma lies beyond floating point, and is infinite; see `sample_log`."""
    sign, log_size = sample_log(key, shape, s, gamma)
    return sign * jnp.exp(log_size)


def mixing_pdf(u: ArrayLike, gamma: ArrayLike = 1.0) -> Array:
    """H(u) = gamma / (1 + u) / (1 + log(1 + u))^(1 + gamma), the density of the heavy component's variance."""
    u, gamma = _floats(u, gamma)
    log1p_u = jnp.log1p(jnp.maximum(u, 0.0))
    return jnp.where(u < 0, 0.0, gamma * jnp.exp(-log1p_u - (1 + gamma) * jnp.log1p(log1p_u)))


def mixing_cdf(u: ArrayLike, gamma: ArrayLike = 1.0) -> Array:
    """H's distribution function."""
    u, gamma = _floats(u, gamma)
    return -jnp.expm1(-gamma * jnp.log1p(jnp.log1p(jnp.maximum(u, 0.0))))
