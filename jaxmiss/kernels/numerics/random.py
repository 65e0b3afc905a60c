"""Random draws in bulk. Each call to the generator costs compile time, so callers draw once and slice."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

CANDIDATES = 10
NORMALS_PER_CHI_SQUARE = 3 * CANDIDATES


def _series(x2: Array, first_power: int) -> Array:
    """The Taylor series of cos x (first_power 0) or sin x / x (1), exact to rounding for |x| <= pi / 2."""
    total = jnp.zeros_like(x2)
    for k in reversed(range(12)):
        total = total * x2 + (-1) ** k / math.factorial(2 * k + first_power)
    return total


def box_muller(u: Array) -> Array:
    """Standard normals (2 k,) from uniforms (2, k).

    On a CPU, XLA does not vectorise the float64 ``erf_inv`` behind ``jax.random.normal``, nor ``sin`` and
    ``cos``. The half angle's series does vectorise.
    """
    radius = jnp.sqrt(-2 * jnp.log(1 - u[0]))
    half = math.pi * (u[1] - 0.5)
    cos, sin = _series(half * half, 0), half * _series(half * half, 1)
    return jnp.concatenate([radius * (cos - sin) * (cos + sin), radius * 2 * sin * cos])


def normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Standard normal float64 draws."""
    size = math.prod(shape)
    return box_muller(jax.random.uniform(key, (2, (size + 1) // 2)))[:size].reshape(shape)


def _candidate(z: Array, log_uniform: Array, d: Array) -> tuple[Array, Array]:
    """Marsaglia and Tsang's candidate for a gamma draw of shape d + 1 / 3, over d, and whether it is accepted."""
    v = (1 + z / jnp.sqrt(9 * d)) ** 3
    return v, log_uniform < z * z / 2 + d * (1 - v + jnp.log(v))  # NaN, hence false, where v < 0


def chi_square(normals: Array, df: Array) -> Array:
    """Chi-square draws for df >= 2 (k,), made from standard normals (NORMALS_PER_CHI_SQUARE, k).

    Marsaglia and Tsang's rejection sampler without a loop: the first accepted of ten candidates. Each is
    accepted with probability above 0.95, so all fail (and the mode is returned) less than once in 1e13.
    """
    z, a, b = normals.reshape(3, CANDIDATES, -1)
    d = df / 2 - 1 / 3
    v, accepted = _candidate(z, -(a * a + b * b) / 2, d)
    chosen = jnp.ones_like(d)
    for k in range(CANDIDATES):
        chosen = jnp.where(accepted[k], v[k], chosen)
    return 2 * d * chosen


def many_gammas(key: Array, shape: Array, count: int) -> Array:
    """`count` gamma draws with one `shape` >= 1, by one rejection loop over the whole array."""
    d, pairs = shape - 1 / 3, (count + 1) // 2

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        u = jax.random.uniform(jax.random.fold_in(key, state[0]), (4, pairs))
        v, accepted = _candidate(box_muller(u[:2]), jnp.log(u[2:].ravel()), d)
        return state[0] + 1, jnp.where((state[1] == 0) & accepted, v, state[1])

    def unfinished(state: tuple[Array, Array]) -> Array:
        return (state[1] == 0).any() & (state[0] < 50)

    return d * lax.while_loop(unfinished, attempt, (jnp.array(0), jnp.zeros(2 * pairs)))[1][:count]


def resampling_index(key: Array, length: int, n: Array | int) -> Array:
    """Draws with replacement from the first `n` of `length` places. The others, which are padding, stay."""
    place = jnp.arange(length)
    return jnp.where(place < n, (jax.random.uniform(key, (length,)) * n).astype(int), place)
