"""Proper multiple imputation under the multivariate normal, by data augmentation (Tanner and Wong; Schafer).

    I step: draw each row's gaps given its observed values, the mean and the covariance.
    P step: with the Jeffreys prior, cov ~ InvWishart(n - 1, S) and mean ~ N(xbar, cov / n).

The chain starts at the EM estimate. Its slowest autocorrelation at lag k is about rate^k, where rate is EM's
rate of convergence, and that sets the burn-in and the spacing.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmiss.kernels.em import rows
from jaxmiss.kernels.em.normal import NormalEM, Ridge
from jaxmiss.kernels.missing.impute import Standardised, draw_residuals, noise_shape
from jaxmiss.kernels.missing.ridge import Fitted, with_weakest_ridge
from jaxmiss.kernels.numerics import linalg, random
from jaxmiss.kernels.numerics.gaussian import Gaussian
from jaxmiss.kernels.numerics.scaling import standardise
from jaxmiss.kernels.numerics.status import Status, require, usable

BURN_IN_MEMORY = 0.001  # what is left of the start at the first imputation
SPACING_MEMORY = 0.05  # the slowest autocorrelation of the parameters behind successive imputations
MAX_SPACING = 500


class Imputed(NamedTuple):
    completed: Array  # (m, n, p), or (m, cells)
    burn_in: Array
    spacing: Array
    model: Fitted
    status: Array


def _steps(rate: Array, memory: float) -> Array:
    return jnp.ceil(math.log(memory) / jnp.log(jnp.clip(rate, 1e-6, 1 - 1e-6)))


def _draw_parameters(mean: Array, scatter: Array, n: Array, df: Array, normals: Array) -> Gaussian:
    """The P step, by Bartlett's decomposition, from normals (NORMALS_PER_CHI_SQUARE + p + 1, p)."""
    p = mean.shape[0]
    diagonal = jnp.sqrt(random.chi_square(normals[p + 1 :], df - jnp.arange(p)))
    bartlett = jnp.tril(normals[:p], -1) + jnp.diag(diagonal)
    root = linalg.product(linalg.cholesky(linalg.inverse(scatter)[0]), bartlett)
    precision = linalg.product(root, root.T)
    cov, logdet = linalg.inverse(precision)
    return Gaussian(mean + linalg.apply(cov, linalg.apply(root, normals[p])) / jnp.sqrt(n), precision, -logdet)


def _chain(
    key: Array,
    x: Array,
    m: int,
    incomplete: Array | None,
    cells: Array | None,
    em: NormalEM,
    ridge: Ridge,
    valid: Array,
) -> tuple[tuple[Array, Array, Array], Array]:
    """The completed copies, the burn-in and the spacing, then the status."""
    n, p = x.shape
    data = Standardised.of(x, em.mean, em.cov)
    layout = rows.arrange(data.columns, rows.incomplete_columns(incomplete, p))
    shape = noise_shape(layout)
    size = math.prod(shape)
    # The ridge is stated in the observed standard deviations, and the chain runs in the model's.
    prior = jnp.diag(ridge.rows * ridge.variances * standardise(data.columns)[1].scale ** 2)
    df = em.nobs - 1 + ridge.rows
    status = require(valid & (df >= p + 1), Status.NOT_IDENTIFIED)
    assert em.rate is not None
    spacing = _steps(em.rate, SPACING_MEMORY)
    status = require(spacing <= MAX_SPACING, Status.UNRELIABLE, status)
    spacing = jnp.where(usable(status), jnp.fmin(spacing, MAX_SPACING), 1).astype(int)
    burn_in = jnp.where(usable(status), jnp.fmin(_steps(em.rate, BURN_IN_MEMORY), 3 * MAX_SPACING), 1).astype(int)

    def sweep(step: Array, state: tuple[Gaussian, Array]) -> tuple[Gaussian, Array]:
        model, _ = state
        count = size + (random.NORMALS_PER_CHI_SQUARE + p + 1) * p
        normals = random.normal(jax.random.fold_in(key, step), (count,))
        residual = draw_residuals(layout, model, normals[:size].reshape(shape))
        informative = residual * layout.blocks.weight[:, None]
        shift = informative.sum((0, 2)) / em.nobs
        scatter = (informative @ informative.mT).sum(0) - em.nobs * jnp.outer(shift, shift) + prior
        drawn = _draw_parameters(model.mean + shift, scatter, em.nobs, df, normals[size:].reshape(-1, p))
        return drawn, model.mean[:, None] + residual

    def impute(state: tuple[Gaussian, Array], index: Array) -> tuple[tuple[Gaussian, Array], Array]:
        last = 1 + burn_in + index * spacing
        state = lax.fori_loop(jnp.where(index == 0, 0, last - spacing), last, sweep, state)
        completed = data.completed(x, rows.join(layout, state[1], n))
        return state, completed if cells is None else linalg.materialise(completed).ravel()[cells]

    (model, _), completed = lax.scan(impute, (data.model, jnp.zeros_like(layout.blocks.values)), jnp.arange(m))
    # Under the Jeffreys prior, sparse data can leave the posterior improper: the chain then turns singular.
    proper = jnp.isfinite(model.logdet) & (jnp.diagonal(model.precision) < 1e11).all()
    return (completed, burn_in, spacing), require(proper, Status.NOT_IDENTIFIED, status)


@partial(jax.jit, static_argnames="m")
def multiple_impute(
    key: Array, x: Array, m: int = 20, incomplete: Array | None = None, cells: Array | None = None
) -> Imputed:
    """Fit the normal model to `x` (n, p) by EM, with a ridge if it needs one, and draw `m` completed copies.

    With `cells`, positions in the flattened `x`, only those are kept of each copy.
    """
    fitted = with_weakest_ridge(x, incomplete, partial(_chain, key, x, m, incomplete, cells))
    completed, burn_in, spacing = fitted.result
    return Imputed(completed, burn_in, spacing, fitted._replace(result=None), fitted.status)
