"""Logistic regression on complete covariates, by damped Newton steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmiss.kernels.numerics import linalg

MAX_STEPS = 80


class Logistic(NamedTuple):
    beta: Array  # (k,)
    eta: Array  # (n,): the linear predictor
    cov: Array  # (k, k): the inverse information
    drift: Array  # (n,): the last step's change in eta. It stays near +1 or -1 in separated rows
    converged: Array


def fit_logistic(
    design: Array, y: Array, weight: Array, penalty: Array | None = None, steps: int = MAX_STEPS
) -> Logistic:
    """Regress `y` (n,) on `design` (k, n), whose rows should be of order one. Aliased rows do no harm.

    `penalty` (k, k) subtracts beta' penalty beta / 2 from the log-likelihood.
    """
    k, n = design.shape
    penalty = jnp.zeros((k, k)) if penalty is None else penalty

    def step(state: tuple[Logistic, Array]) -> tuple[Logistic, Array]:
        fit, count = state
        probability, complement = jax.nn.sigmoid(fit.eta), jax.nn.sigmoid(-fit.eta)
        score = design @ (weight * (y * complement - (1 - y) * probability)) - penalty @ fit.beta
        information = (design * (weight * probability * complement)) @ design.T + penalty
        cov, _ = linalg.inverse(information + jnp.eye(k) * (1e-12 * information + 1e-30))
        change = cov @ score
        drift, decrement = change @ design, score @ change
        # A full step can overshoot from far away; near the maximum it is always taken.
        damping = jnp.where(decrement > 1, jnp.minimum(1, 4 / jnp.sqrt(weight @ drift**2 / weight.sum())), 1)
        return Logistic(fit.beta + damping * change, fit.eta + damping * drift, cov, drift, decrement < 1e-9), count + 1

    first = Logistic(jnp.zeros(k), jnp.zeros(n), jnp.zeros((k, k)), jnp.zeros(n), jnp.array(False))
    return lax.while_loop(lambda s: ~s[0].converged & (s[1] < steps), step, (first, jnp.array(0)))[0]
