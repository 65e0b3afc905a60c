"""Standardising columns by their observed values, so that no kernel depends on units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Scaling(NamedTuple):
    centre: Array  # (p,)
    scale: Array  # (p,): the standard deviation with divisor n, or 1 for a constant column
    varies: Array  # (p,)

    def restore(self, columns: Array) -> Array:
        """Standardised columns (p, n) as rows (n, p) in the data's units."""
        return (self.centre[:, None] + self.scale[:, None] * columns).T


def _observed_sums(columns: Array) -> tuple[Array, Array]:
    """The count and the sum of each column's values that are not NaN."""
    terms = (~jnp.isnan(columns)).astype(float), jnp.where(jnp.isnan(columns), 0.0, columns)
    if columns.size < 1 << 17 or jax.default_backend() != "cpu":
        return terms[0].sum(1), terms[1].sum(1)
    # On a CPU a plain sum is quicker, but first writes its terms to memory, which dominates for a large table.
    return lax.reduce(terms, (0.0, 0.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), (1,))


def standardise(columns: Array) -> tuple[Array, Scaling]:
    """Standardise `columns` (p, n), keeping NaN. A constant column becomes zeros."""
    count, total = _observed_sums(columns)
    centre = total / jnp.maximum(count, 1)
    deviation = columns - centre[:, None]
    spread = jnp.sqrt(_observed_sums(deviation * deviation)[1] / jnp.maximum(count, 1))
    varies = spread > 1e-13 * jnp.abs(centre)  # above what rounding the mean leaves in a constant column
    scale = jnp.where(varies, spread, 1.0)
    return deviation * (varies / scale)[:, None], Scaling(centre, scale, varies)
