"""Single imputation by the mean, by regression and by stochastic regression."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmiss.kernels.em import rows
from jaxmiss.kernels.em.rows import Rows
from jaxmiss.kernels.numerics import linalg, random
from jaxmiss.kernels.numerics.gaussian import Gaussian
from jaxmiss.kernels.numerics.scaling import Scaling


class Standardised(NamedTuple):
    """Data and a normal model for them, in the model's standard units."""

    columns: Array  # (p, n), with NaN
    scaling: Scaling
    model: Gaussian

    @classmethod
    def of(cls, x: Array, mean: Array, cov: Array) -> "Standardised":
        scale = jnp.sqrt(jnp.diagonal(cov))
        model = Gaussian.of(jnp.zeros_like(mean), cov / jnp.outer(scale, scale))
        return cls((x.T - mean[:, None]) / scale[:, None], Scaling(mean, scale, scale > 0), model)

    def completed(self, x: Array, filled: Array) -> Array:
        """`x` with its gaps taken from `filled` (p, n), and every observed value exactly as it was."""
        return jnp.where(jnp.isnan(x), self.scaling.restore(filled), x)


def noise_shape(layout: Rows) -> tuple[int, int, int]:
    """The shape of the standard normals that `draw_residuals` takes."""
    blocks, _, length = layout.blocks.values.shape
    return blocks, layout.incomplete.shape[0], length


def draw_residuals(layout: Rows, model: Gaussian, normals: Array) -> Array:
    """Residuals (blocks, p, G) with every gap drawn from its conditional distribution, in empty rows too."""
    p, q = model.mean.shape[0], layout.incomplete.shape[0]
    precision = model.precision[layout.incomplete][:, layout.incomplete]
    noise = jax.vmap(linalg.transform, (None, 0))(linalg.cholesky(precision), normals)
    residual = rows.fill(layout, model, noise)[0]
    if q < p:
        return residual
    cov = linalg.inverse(model.precision)[0][:, layout.incomplete]
    return jnp.where(layout.blocks.weight[:, None] > 0, residual, jax.vmap(linalg.transform, (None, 0))(cov, noise))


@jax.jit
def mean_impute(x: Array) -> Array:
    """`x` (n, p) with each NaN replaced by its column's observed mean."""
    return jnp.where(jnp.isnan(x), jnp.nanmean(x, 0), x)


@jax.jit
def regression_impute(
    x: Array, mean: Array, cov: Array, incomplete: Array | None = None, key: Array | None = None
) -> Array:
    """`x` (n, p) with each row's gaps predicted from its observed values under N(`mean`, `cov`).

    With a `key`, the residual noise is added, jointly over a row's gaps: stochastic regression.
    """
    data = Standardised.of(x, mean, cov)
    layout = rows.arrange_for_one_pass(data.columns, incomplete)
    if key is None:
        residual = rows.fill(layout, data.model)[0]
    else:
        residual = draw_residuals(layout, data.model, random.normal(key, noise_shape(layout)))
    return data.completed(x, rows.join(layout, residual, x.shape[0]))
