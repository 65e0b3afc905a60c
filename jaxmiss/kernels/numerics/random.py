"""Random draws in bulk. Each call to the generator costs compile time, so callers draw once and slice."""

import math

import jax
import jax.numpy as jnp
from jax import Array

CANDIDATES = 10
NORMALS_PER_CHI_SQUARE = 3 * CANDIDATES


def _series(x2: Array, first_power: int) -> Array:
    """The Taylor series of cos x (first_power 0) or sin x / x (1), exact to rounding for |x| <= pi / 2."""
    total = jnp.zeros_like(x2)
    for k in reversed(range(12)):
        total = total * x2 + (-1) ** k / math.factorial(2 * k + first_power)
    return total


def normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Standard normal float64 draws by the Box-Muller method.

    On a CPU, XLA does not vectorise the float64 ``erf_inv`` behind ``jax.random.normal``, nor ``sin`` and
    ``cos``. The half angle's series does vectorise.
    """
    size = math.prod(shape)
    u = jax.random.uniform(key, (2, (size + 1) // 2))
    radius = jnp.sqrt(-2 * jnp.log(1 - u[0]))
    half = math.pi * (u[1] - 0.5)
    cos, sin = _series(half * half, 0), half * _series(half * half, 1)
    draws = jnp.concatenate([radius * (cos - sin) * (cos + sin), radius * 2 * sin * cos])
    return draws[:size].reshape(shape)


def chi_square(normals: Array, df: Array) -> Array:
    """Chi-square draws for df >= 2 (k,), made from standard normals (NORMALS_PER_CHI_SQUARE, k).

    Marsaglia and Tsang's rejection sampler without a loop: the first accepted of ten candidates. Each is
    accepted with probability above 0.95, so all fail (and the mode is returned) less than once in 1e13.
    """
    z, a, b = normals.reshape(3, CANDIDATES, -1)
    d = df / 2 - 1 / 3
    v = (1 + z / jnp.sqrt(9 * d)) ** 3
    log_uniform = -(a * a + b * b) / 2
    accepted = log_uniform < z * z / 2 + d * (1 - v + jnp.log(v))  # NaN, hence false, where v < 0
    chosen = jnp.ones_like(d)
    for k in range(CANDIDATES):
        chosen = jnp.where(accepted[k], v[k], chosen)
    return 2 * d * chosen


def resampling_index(key: Array, length: int, n: Array | int) -> Array:
    """Draws with replacement from the first `n` of `length` places. The others, which are padding, stay."""
    place = jnp.arange(length)
    return jnp.where(place < n, (jax.random.uniform(key, (length,)) * n).astype(int), place)
