"""Inverse-probability weighting of the complete rows.

With R marking a complete row and pi = P(R = 1 | z), the estimate solves sum (R / pi) psi = 0, where psi holds
x - mean and vech of (x - mean)(x - mean)' - cov. Estimating pi makes it more precise than knowing pi would,
so the sandwich uses the influence

    (R / pi) psi - (R - pi) z' inv(I) sum (R / pi) (1 - pi) z psi,

with I the logistic information. For weighting classes the factor after (R - pi) is the class mean of psi / pi.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.scaling import standardise
from jaxmiss.kernels.numerics.status import Status, require
from jaxmiss.kernels.regression.logistic import fit_logistic

THIN = 10  # effective complete rows


class Weighted(NamedTuple):
    mean: Array  # (p,)
    cov: Array  # (p, p): equals the sample covariance when all weights are equal
    cov_params: Array  # of (mean, vech cov)
    weights: Array  # (n,): 1 / pi in complete rows, else 0
    nobs: Array  # complete rows
    effective: Array  # Kish's effective sample size
    status: Array


def _weighted_moments(
    x: Array, complete: Array, probability: Array, project: Callable[[Array], Array], status: Array
) -> Weighted:
    """`project` maps the weighted psi (d, n) to the factor of R - pi in the influence."""
    weights = jnp.where(complete, 1 / probability, 0.0)
    total, count = weights.sum(), complete.sum()
    values = jnp.where(complete, x.T, 0.0)
    mean = values @ weights / total
    residual = values - mean[:, None]
    i, j = linalg.vech_indices(x.shape[1])
    products = residual[i] * residual[j]
    spread = products @ weights / total
    effective = total**2 / (weights @ weights)
    unbiased = effective / (effective - 1)
    psi = jnp.concatenate([residual, unbiased * (products - spread[:, None])]) * weights
    influence = (psi - (complete - probability) * project(psi)) / total
    cov_params = influence @ influence.T * unbiased
    status = require((effective >= THIN) | (effective > 0.999 * count), Status.UNRELIABLE, status)
    status = require(count > 1, Status.NOT_IDENTIFIED, status)
    return Weighted(mean, linalg.unvech(unbiased * spread, x.shape[1]), cov_params, weights, count, effective, status)


@jax.jit
def ipw(x: Array, predictors: Array, real: Array | None = None) -> Weighted:
    """Moments of `x` (n, p), weighted by a logistic model on the complete `predictors` (n, k).

    `real` (n,) is false in padding rows. The status is ``NOT_IDENTIFIED`` if the predictors mark off a group
    without complete rows, which no weight can stand in for, and ``UNRELIABLE`` if unequal weights leave fewer
    than ten effective rows.
    """
    real = jnp.ones(x.shape[0], bool) if real is None else real
    complete = real & ~jnp.isnan(x).any(1)
    columns, _ = standardise(jnp.where(real, predictors.T, jnp.nan))
    design = jnp.concatenate([real[None].astype(float), jnp.where(real, columns, 0.0)])
    model = fit_logistic(design, complete.astype(float), real.astype(float))
    probability = jnp.where(real, jax.nn.sigmoid(model.eta), 0.0)
    status = require(model.converged, Status.NOT_CONVERGED)
    status = require(~(real & ~complete & (model.drift < -0.5)).any(), Status.NOT_IDENTIFIED, status)

    def project(psi: Array) -> Array:
        return (psi * jax.nn.sigmoid(-model.eta)) @ design.T @ model.cov @ design

    return _weighted_moments(x, complete, probability, project, status)


@partial(jax.jit, static_argnames="count")
def weighting_class(x: Array, classes: Array, count: int) -> Weighted:
    """Moments of `x` (n, p), weighting each complete row by its class's rows over its class's complete rows.

    `classes` (n,) holds codes below `count`, and -1 in padding rows.
    """
    real = classes >= 0
    complete = real & ~jnp.isnan(x).any(1)
    size, responders = jax.ops.segment_sum(jnp.stack([real, complete], 1).astype(float), classes, count).T
    probability = jnp.where(real, (responders / size)[classes], 0.0)
    status = require(((responders > 0) | (size == 0)).all(), Status.NOT_IDENTIFIED)

    def project(psi: Array) -> Array:
        return (jax.ops.segment_sum(psi.T, classes, count) / jnp.maximum(responders, 1)[:, None])[classes].T

    return _weighted_moments(x, complete, probability, project, status)


def quantile_classes(columns: Array, count: int) -> Array:
    """Codes (n,) of `count` classes of equal size, cut on the sum of the standardised `columns` (n, k)."""
    score = standardise(columns.T)[0].sum(0)
    return (score > jnp.sort(score)[jnp.arange(1, count) * len(score) // count - 1][:, None]).sum(0)
