"""Means and covariances from the complete rows (listwise) or from each pair's rows (pairwise)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.scaling import standardise
from jaxmiss.kernels.numerics.status import Status, require


class Moments(NamedTuple):
    mean: Array  # (p,)
    cov: Array  # (p, p), with divisor count - 1
    cor: Array  # (p, p)
    counts: Array  # (p, p): the rows behind each entry
    status: Array


def correlation(cov: Array) -> Array:
    """The correlation matrix of a covariance matrix."""
    sd = jnp.sqrt(jnp.diagonal(cov))
    return cov / jnp.outer(sd, sd)


@jax.jit
def listwise(x: Array) -> Moments:
    """Sample moments of the rows of `x` (n, p) without NaN. Not identified with fewer than two."""
    complete = ~jnp.isnan(x.T).any(0)
    count = complete.sum()
    mean = jnp.where(complete, x.T, 0.0).sum(1) / count
    residual = jnp.where(complete, x.T - mean[:, None], 0.0)
    cov = residual @ residual.T / (count - 1)
    return Moments(mean, cov, correlation(cov), jnp.full(cov.shape, count), require(count > 1, Status.NOT_IDENTIFIED))


@jax.jit
def pairwise(x: Array) -> Moments:
    """Each covariance and correlation from the rows where both columns are observed, as R's ``cov`` and ``cor``.

    The entries come from different rows, so the matrices can be indefinite; the status is then
    ``UNRELIABLE``. A pair with fewer than two rows gives NaN and ``NOT_IDENTIFIED``.
    """
    columns, scaling = standardise(x.T)
    seen, values = (~jnp.isnan(columns)).astype(float), jnp.nan_to_num(columns)
    count, sums = seen @ seen.T, values @ seen.T
    cross = values @ values.T - sums * sums.T / count
    squares = (values * values) @ seen.T - sums * sums / count
    cov = jnp.where(count > 1, cross / (count - 1), jnp.nan)
    cor = jnp.where(count > 1, jnp.clip(cross / jnp.sqrt(squares * squares.T), -1, 1), jnp.nan)
    slack = 1e-10 * jnp.eye(x.shape[1])
    _, logdets = jax.vmap(linalg.inverse)(jnp.stack([cov, jnp.nan_to_num(cor)]) + slack)
    status = require(jnp.isfinite(logdets).all(), Status.UNRELIABLE)
    status = require((count > 1).all(), Status.NOT_IDENTIFIED, status)
    return Moments(scaling.centre, cov * jnp.outer(scaling.scale, scaling.scale), cor, count, status)
