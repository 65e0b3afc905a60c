"""Small-sample inference on a linear mixed model's fixed effects."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmiss.kernels.mixed.derivatives import Point
from jaxmiss.kernels.mixed.fitting import MixedFit
from jaxmiss.kernels.mixed.model import Model, Rows
from jaxmiss.kernels.mixed.reduction import reduce

DEGREES_OF_FREEDOM = ("satterthwaite", "kenward_roger")


def satterthwaite(contrasts: Any, cov: Any, slopes: Any, weights: Any) -> Any:
    """The degrees of freedom of each row of `contrasts` (r, p), in NumPy or JAX.

    `slopes` are the derivatives of `cov` in parameters whose own covariance is `weights`.
    """
    gradient = (contrasts @ slopes * contrasts).sum(-1)
    return 2 * (contrasts @ cov * contrasts).sum(-1) ** 2 / (weights @ gradient * gradient).sum(0)


@partial(jax.jit, static_argnames="model")
def kenward_roger(model: Model, rows: Rows, fit: MixedFit) -> tuple[Array, Array]:
    """The inflated covariance of a REML fit's coefficients, and the `weights` for its degrees of freedom.

    This is the variant without second derivatives of the covariance, which no parametrisation changes. It uses the
    expected information, as R's pbkrtest does, but with a residual structure the observed one, as SAS and mmrm do.
    """
    weights = fit.expected if model.residual is None else fit.observed
    inflation = Point(model, rows, reduce(model, rows), fit.theta).kenward_roger(weights[:-1, :-1])
    return fit.cov + fit.variance * (inflation + jnp.transpose(inflation)), weights


def wald_inference(model: Model, rows: Rows, fit: MixedFit, contrasts: Array, df: str) -> tuple[Array, Array]:
    """The standard errors and degrees of freedom of `contrasts` (r, p), by one of `DEGREES_OF_FREEDOM`."""
    cov, weights = kenward_roger(model, rows, fit) if df == "kenward_roger" else (fit.cov, fit.observed)
    return jnp.sqrt((contrasts @ cov * contrasts).sum(1)), satterthwaite(contrasts, fit.cov, fit.slopes, weights)
