"""Standardising columns by their observed values, so that no kernel depends on units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmiss.kernels.numerics import linalg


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
    # In a constant column, all that deviates is the mean's rounding error, which is the same in every row.
    varies = spread > 1.000001 * jnp.abs(_observed_sums(deviation)[1]) / jnp.maximum(count, 1)
    scale = jnp.where(varies, spread, 1.0)
    return deviation * (varies / scale)[:, None], Scaling(centre, scale, varies)


def whiten(columns: Array, weight: Array, keep: Array | None = None) -> Array:
    """T (k, k) such that the rows of T' `columns` (k, n) are orthonormal in the weighted mean.

    T is zero in the rows and columns that `keep` leaves out. Cross-products square the condition number, so
    it takes three passes, each of which can remove a factor of 1e5.
    """
    k, share = columns.shape[0], weight / weight.sum()
    size = jnp.sqrt((columns * columns) @ share)
    keep = size > 0 if keep is None else keep & (size > 0)

    def refine(_: Array, transform: Array) -> Array:
        rotated = transform.T @ columns
        gram = linalg.restrict((rotated * share) @ rotated.T, keep)
        return transform @ linalg.cholesky(linalg.inverse(gram + 1e-11 * jnp.eye(k))[0])

    return lax.fori_loop(0, 3, refine, jnp.diag(jnp.where(keep, 1 / size, 0.0)))
