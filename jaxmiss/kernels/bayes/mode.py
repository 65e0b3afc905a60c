"""The posterior mode of (beta, log sigma, logit s) in a regression without latent effects, by reweighted least squares.

The weights are the E step's, E[w | e] = -f'(e) / (e f(e)). The EH density's cusp makes them infinite at e = 0, and a
mode has some residuals there, where no gradient vanishes. So the weights are capped, and convergence is judged on the
objective. As in the sampler, a Cauchy fit comes first.

The cusp also leaves the Hessian useless. The covariance is Huber's for an M-estimator, with the score's mean
slope taken over a window on each side of the residual, which spans the cusp.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmiss.kernels.bayes import coefficients, eh, errors
from jaxmiss.kernels.bayes.problem import DEFAULT_PRIORS, Data, Model, Priors, standardise
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.gaussian import LOG_2PI
from jaxmiss.kernels.numerics.status import Status, require

NEAREST = 1e-6  # to the cusp, for a weight
ROBUST_STEPS = 100
WINDOW = 0.5  # in sigmas


class Mode(NamedTuple):
    beta: Array  # (k,), in the data's units
    cov: Array
    sigma: Array
    share: Array
    outlying: Array  # (n,)
    llf: Array
    iterations: Array
    status: Array


class _Rows(NamedTuple):
    log_density: Array
    weight: Array
    outlying: Array


class _Iterate(NamedTuple):
    beta: Array
    variance: Array
    share: Array
    objective: Array
    change: Array  # in the objective
    robust: Array
    steps: Array


def _share_step(share: Array, outlying: Array, seen: Array, priors: Priors) -> Array:
    """A Newton step in s, in which the objective is concave. EM would take hundreds."""
    score, (a, b) = seen * (outlying - share) / (share * (1 - share)), priors.share
    step = (score.sum() + a / share - b / (1 - share)) / (score @ score + a / share**2 + b / (1 - share) ** 2)
    return jnp.where(jnp.isnan(priors.fixed_share), jnp.clip(share + step, share / 2, (1 + share) / 2), share)


def _error_model(model: Model, priors: Priors) -> Callable[[Array, Array], _Rows]:
    """The function from the residuals' magnitudes and s to what each row adds."""
    tail = jnp.asarray(priors.tail, float)
    spline = eh.tabulate(tail) if model.errors == "eh" else None

    def rows(size: Array, share: Array) -> _Rows:
        if spline is not None:
            log_heavy, slope = linalg.materialise(jax.jvp(spline, (size,), (jnp.ones_like(size),)))
            log_density, outlying = eh.mix(size, log_heavy, share)
            return _Rows(log_density, outlying * -slope / jnp.maximum(size, NEAREST) + (1 - outlying), outlying)
        square, outlying = size * size, 1.0 * (size > errors.OUTLYING)
        if model.errors == "normal":
            return _Rows(-(square + LOG_2PI) / 2, jnp.ones_like(size), outlying)
        return _Rows(errors.log_student(square, tail), (tail + 1) / (tail + square), outlying)

    return rows


@partial(jax.jit, static_argnames="model")
def posterior_mode(
    model: Model,
    data: Data,
    priors: Priors = DEFAULT_PRIORS,
    *,
    tolerance: ArrayLike = 1e-9,
    max_iterations: ArrayLike = 5000,
) -> Mode:
    """Stops when a step changes the log posterior by less than `tolerance` per row."""
    standard, describe = standardise(model, data, priors), _error_model(model, priors)
    x, y, seen, n = standard.x, standard.y, standard.seen, standard.n
    prior = coefficients.normal_precision(model, priors, standard.free)
    half_cauchy, mixed = jnp.isnan(priors.sigma[0]), model.errors == "eh"

    def step(state: _Iterate) -> _Iterate:
        residual, variance, share = seen * (y - state.beta @ x), state.variance, state.share
        size = jnp.minimum(jnp.abs(residual) / jnp.sqrt(variance), errors.LARGEST)
        rows = linalg.materialise(describe(size, share))
        shape, rate = coefficients.variance_prior(priors, variance, 1.0)
        objective = seen @ rows.log_density - n / 2 * jnp.log(variance) - prior @ state.beta**2 / 2
        objective += jnp.where(
            half_cauchy, jnp.log(variance) / 2 - jnp.log1p(variance), -shape * jnp.log(variance) - rate / variance
        )
        if mixed:
            objective += priors.share[0] * jnp.log(share) + priors.share[1] * jnp.log1p(-share)
            share = jnp.where(state.robust, share, _share_step(share, rows.outlying, seen, priors))
        weight = seen * jnp.where(state.robust, 2 / (1 + size * size), rows.weight)
        gram = coefficients.cross_products(x, weight, residual) / variance
        change = coefficients.conditional(jnp.zeros_like(prior), gram, prior, state.beta).mean
        residual -= change @ x
        variance = jnp.maximum((2 * rate + (weight * residual) @ residual) / (2 * shape + n), standard.least_variance)
        robust = state.robust & (jnp.abs(variance / state.variance - 1) > 0.01) & (state.steps < ROBUST_STEPS)
        gain = jnp.where(state.robust, jnp.inf, jnp.abs(objective - state.objective))
        return _Iterate(state.beta + change, variance, share, objective, gain, robust, state.steps + 1)

    def moving(state: _Iterate) -> Array:
        return (state.change > tolerance * n) & (state.steps < max_iterations)

    share, far = errors.start(model, priors, 0, jnp.array(0.2)).share, jnp.array(jnp.inf)
    robust = jnp.array(model.errors != "normal")
    first = _Iterate(standard.start, standard.spread**2, share, -far, far, robust, jnp.array(0))
    end = lax.while_loop(moving, step, first)
    e = (y - end.beta @ x) / jnp.sqrt(end.variance) + WINDOW * jnp.array([[-1.0], [0.0], [1.0]])
    size = jnp.minimum(jnp.abs(e), errors.LARGEST)
    rows = jax.tree.map(lambda a: a.reshape(e.shape), describe(size.ravel(), end.share))
    below, score, above = seen * jnp.sign(e) * jnp.maximum(size, NEAREST) * rows.weight
    slope, spare = (above - below).sum() / (2 * WINDOW * n), jnp.maximum(n - standard.free.sum(), 1)
    information = (x * seen) @ x.T * slope**2 * spare / (score @ score * end.variance)
    transform, sigma = standard.scale * standard.transform, standard.scale * jnp.sqrt(end.variance)
    cov = transform @ linalg.inverse(information + jnp.diag(prior))[0] @ transform.T
    status = require(end.change <= tolerance * n, Status.NOT_CONVERGED)
    status = require(standard.identified, Status.NOT_IDENTIFIED, status)
    llf = seen @ rows.log_density[1] - n * jnp.log(sigma)
    return Mode(transform @ end.beta, cov, sigma, end.share, rows.outlying[1], llf, end.steps, status)
