"""Standardising columns by their observed values, so that no kernel depends on units."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Scaling(NamedTuple):
    centre: Array  # (p,)
    scale: Array  # (p,): the standard deviation with divisor n, or 1 for a constant column
    varies: Array  # (p,)

    def restore(self, columns: Array) -> Array:
        """Standardised columns (p, n) as rows (n, p) in the data's units."""
        return (self.centre[:, None] + self.scale[:, None] * columns).T


def standardise(columns: Array) -> tuple[Array, Scaling]:
    """Standardise `columns` (p, n), keeping NaN. A constant column becomes zeros."""
    seen = ~jnp.isnan(columns)
    count = jnp.maximum(seen.astype(float).sum(1), 1)
    centre = jnp.where(seen, columns, 0.0).sum(1) / count
    deviation = columns - centre[:, None]
    spread = jnp.sqrt(jnp.where(seen, deviation * deviation, 0.0).sum(1) / count)
    varies = spread > 1e-13 * jnp.abs(centre)  # above what rounding the mean leaves in a constant column
    scale = jnp.where(varies, spread, 1.0)
    return deviation * (varies / scale)[:, None], Scaling(centre, scale, varies)
