"""`vmap` with bounded memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def map_in_batches(function: Callable[[Any], Any], inputs: Any, size: int) -> Any:
    """Map over the leading axis, at most `size` at a time.

    ``lax.map`` with a batch size compiles the function again for the remainder. This repeats the last input
    to fill the final batch.
    """
    n = jax.tree.leaves(inputs)[0].shape[0]
    if size >= n:
        return jax.vmap(function)(inputs)
    if size == 1:
        return lax.map(function, inputs)
    count = -(-n // size)
    index = jnp.minimum(jnp.arange(count * -(-n // count)), n - 1).reshape(count, -1)
    results = lax.map(jax.vmap(function), jax.tree.map(lambda a: a[index], inputs))
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:n], results)
