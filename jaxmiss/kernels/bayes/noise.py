"""All the random numbers of one sweep, from one call to the generator.

Each call costs about 0.4 s of compile time, and a sweep has up to twenty uses for random numbers. So the sweep is
first traced with a `Noise` that only counts, and then with one that hands out slices of a pool of that size.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmiss.kernels.numerics import linalg, random


class Noise:
    def __init__(self, pools: dict[str, Array] | None = None) -> None:
        self._pools, self.used = pools, {"bits": 0, "normals": 0}

    def _take(self, pool: str, shape: tuple[int, ...], dtype: Any) -> Array:
        start = self.used[pool]
        self.used[pool] += math.prod(shape)
        if self._pools is None:
            return jnp.ones(shape, dtype)
        return lax.slice_in_dim(self._pools[pool], start, self.used[pool]).reshape(shape)

    def key(self) -> Array:
        """The data of a new threefry key."""
        return lax.bitcast_convert_type(self._take("bits", (), jnp.uint64), jnp.uint32)

    def uniform(self, *shape: int) -> Array:
        return _uniform(self._take("bits", shape, jnp.uint64))

    def normal(self, *shape: int) -> Array:
        return self._take("normals", shape, float)

    def exponential(self, *shape: int) -> Array:
        return -jnp.log(self.uniform(*shape))

    def gamma(self, shapes: Array) -> Array:
        """A draw with rate 1 for each of a few `shapes` (k,)."""
        above = random.chi_square(self.normal(random.NORMALS_PER_CHI_SQUARE, len(shapes)), 2 * shapes + 2) / 2
        return above * jnp.exp(-jnp.minimum(self.exponential(len(shapes)) / shapes, 600.0))

    def inverse_wishart(self, scatter: Array, df: Array, blocks: np.ndarray) -> Array:
        """A covariance matrix with an independent diagonal block for each label in `blocks` (q,), with `df` (q,)."""
        q, together = len(blocks), blocks[:, None] == blocks
        diagonal = jnp.sqrt(2 * self.gamma((df - np.tril(together, -1).sum(1)) / 2))
        bartlett = np.tril(together, -1) * self.normal(q, q) + jnp.diag(diagonal)
        root = linalg.cholesky(scatter * together)
        return root @ linalg.inverse(bartlett @ bartlett.T)[0] @ root.T


def _uniform(bits: Array) -> Array:
    """Uniforms strictly between 0 and 1."""
    return lax.bitcast_convert_type(bits >> 12 | np.uint64(1023 << 52), float) - (1 - 2.0**-53)


def typed(key: Array) -> Array:
    """The key whose data `key` holds."""
    return jax.random.wrap_key_data(key, impl="threefry2x32")


def with_noise(function: Callable[..., Any], key: Array, *arguments: Any) -> tuple[Array, Any]:
    """The next key's data, and ``function(noise, *arguments)``."""
    counter = Noise()
    counter.key()
    jax.eval_shape(lambda: function(counter, *arguments))
    plain, pairs = counter.used["bits"], (counter.used["normals"] + 1) // 2
    bits = linalg.materialise(jax.random.bits(typed(key), (plain + 2 * pairs,), jnp.uint64))
    normals = linalg.materialise(random.box_muller(_uniform(bits[plain:].reshape(2, pairs))))
    noise = Noise({"bits": bits, "normals": normals})
    return noise.key(), function(noise, *arguments)
