"""A mixed model's variances and correlations, with their standard errors and profile likelihoods."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmiss.kernels.mixed.derivatives import Point
from jaxmiss.kernels.mixed.fitting import MixedFit, in_theta, runs_away
from jaxmiss.kernels.mixed.model import Model, Rows
from jaxmiss.kernels.mixed.reduction import reduce
from jaxmiss.kernels.numerics.optimize import Curvature, newton


class Units(NamedTuple):
    """What turns the kernel's parameters into the user's."""

    effects: tuple[Any, ...]  # (q, q) for each term, to multiply its effects by
    residual: Any  # to multiply the residual variances by


def term_components(factor: Array) -> tuple[Array, Array]:
    """The variances and correlations, row by row, of ``factor @ factor.T``. A correlation is 0 if a variance is."""
    cov, (first, second) = factor @ factor.T, np.triu_indices(len(factor), 1)
    variance = jnp.diagonal(cov)
    sd = jnp.sqrt(jnp.where(variance > 0, variance, 1.0))
    return variance, cov[first, second] / (sd[first] * sd[second])


def components(model: Model, units: Units, x: Array) -> Array:
    """The variances and correlations of each term, and then of each arm's residuals, at (theta, log sigma^2)."""
    parts = [term_components(basis @ factor) for basis, factor in zip(units.effects, model.factors(x), strict=True)]
    if model.residual is None:
        parts.append((units.residual * jnp.ones(1), jnp.zeros(0)))
    else:
        variances, correlations = model.residual.components(model.residual_parameters(x[model.residual_part]))
        parts += zip(units.residual * variances, correlations, strict=True)
    return jnp.concatenate([piece for variance, cor in parts for piece in (jnp.exp(x[-1]) * variance, cor)])


def estimate(model: Model, units: Units, fit: MixedFit) -> tuple[Array, Array]:
    """The `components` with their standard errors by the delta method."""
    x = jnp.append(fit.theta, jnp.log(fit.variance))
    jacobian, values = jax.jacfwd(lambda x: (components(model, units, x),) * 2, has_aux=True)(x)
    return values, jnp.sqrt((jacobian @ fit.cov_theta * jacobian).sum(1))


@partial(jax.jit, static_argnames="model")
def pulled(
    model: Model, rows: Rows, units: Units, reml: ArrayLike, start: Array, index: Array, target: Array, slack: Array
) -> tuple[Array, Array, Array, Array]:
    """The maximum of the likelihood times a normal density, with sd `slack`, of component `index` around `target`.

    No other point with that value of the component has a higher likelihood, so the result lies on its profile.
    Returns (theta, log sigma^2), the component, the log-likelihood, and whether the search converged.
    """
    blocks = reduce(model, rows)

    def distance(x: Array) -> Array:
        return (components(model, units, x)[index] - target) / slack

    def evaluate(x: Array) -> Curvature:
        at = in_theta(model, x[:-1], Point(model, rows, blocks, x[:-1]).derivatives(reml, jnp.exp(x[-1])))
        d, slope = jax.value_and_grad(distance)(x)
        square = jnp.outer(slope, slope)
        information = at.information + square + d * jax.hessian(distance)(x)
        return Curvature(
            at.value - d * d / 2,
            at.gradient - d * slope,
            information,
            at.metric + square,
            at.value,
            rounding=at.rounding,
        )

    found = newton(evaluate, start, partial(runs_away, model), damping=0.0, max_evaluations=2000)
    flat = found.step @ found.at.gradient * (1 + found.damping) < 1e-5
    return found.x, components(model, units, found.x)[index], found.at.extra, found.converged | flat
