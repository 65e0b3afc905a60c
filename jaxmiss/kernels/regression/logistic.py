"""Logistic regression on complete covariates, by damped Newton steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmiss.kernels.numerics import linalg

MAX_STEPS = 80


class Logistic(NamedTuple):
    eta: Array  # (n,): the linear predictor
    cov: Array  # (k, k): the inverse information
    drift: Array  # (n,): the last step's change in eta. It stays near +1 or -1 in separated rows
    converged: Array


def fit_logistic(design: Array, y: Array, weight: Array) -> Logistic:
    """Regress `y` (n,) on `design` (k, n), whose rows should be of order one. Aliased rows do no harm."""
    k, n = design.shape

    def step(state: tuple[Logistic, Array]) -> tuple[Logistic, Array]:
        fit, count = state
        probability, complement = jax.nn.sigmoid(fit.eta), jax.nn.sigmoid(-fit.eta)
        score = design @ (weight * (y * complement - (1 - y) * probability))
        information = (design * (weight * probability * complement)) @ design.T
        cov, _ = linalg.inverse(information + jnp.eye(k) * (1e-12 * information + 1e-30))
        drift = (cov @ score) @ design
        decrement = score @ cov @ score
        # A full step can overshoot from far away; near the maximum it is always taken.
        damping = jnp.where(decrement > 1, jnp.minimum(1, 4 / jnp.sqrt(weight @ drift**2 / weight.sum())), 1)
        return Logistic(fit.eta + damping * drift, cov, drift, decrement < 1e-9), count + 1

    first = Logistic(jnp.zeros(n), jnp.zeros((k, k)), jnp.zeros(n), jnp.array(False))
    return lax.while_loop(lambda s: ~s[0].converged & (s[1] < MAX_STEPS), step, (first, jnp.array(0)))[0]
