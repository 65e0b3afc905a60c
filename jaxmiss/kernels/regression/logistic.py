"""Logistic regression on complete covariates, by damped Newton steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmiss.kernels.numerics.optimize import Curvature, newton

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
    """Regress the binary `y` (n,) on `design` (k, n), whose rows should be of order one. Aliased rows do no harm.

    `penalty` (k, k) subtracts beta' penalty beta / 2 from the log-likelihood.
    """
    k = len(design)
    penalty, sign = jnp.zeros((k, k)) if penalty is None else penalty, 2 * y - 1

    def evaluate(beta: Array) -> Curvature:
        margin, pull = sign * (beta @ design), penalty @ beta
        hit, miss = jax.nn.sigmoid(margin), jax.nn.sigmoid(-margin)
        information = (design * (weight * hit * miss)) @ design.T + penalty
        metric = jnp.eye(k) * (information + 1e-18)
        value = weight @ jax.nn.log_sigmoid(margin) - beta @ pull / 2
        return Curvature(value, design @ (weight * sign * miss) - pull, information + 1e-12 * metric, metric)

    found = newton(evaluate, jnp.zeros(k), tolerance=1e-9, max_evaluations=steps, damping=0.0)
    beta = found.x + found.step
    return Logistic(beta, beta @ design, found.cov, found.step @ design, found.converged)
