"""Regression with missing covariates by SAEM, for any design and for NI- missingness.

Each sweep takes two Metropolis steps per row: one proposes all its gaps afresh, and one moves the continuous gaps a
little. The design is rebuilt from every draw. Then each logistic model takes a damped Newton step with its
averaged information, and the normal models move toward their least-squares fits.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import block_diag
from jax.typing import ArrayLike

from jaxmiss.kernels.em import information
from jaxmiss.kernels.em.stochastic import Sweep, run_saem
from jaxmiss.kernels.numerics import linalg, random
from jaxmiss.kernels.numerics.status import Status, require
from jaxmiss.kernels.regression import categorical
from jaxmiss.kernels.regression import model as joint
from jaxmiss.kernels.regression.draws import Normal, Sampler, exponential
from jaxmiss.kernels.regression.importance import log_likelihoods
from jaxmiss.kernels.regression.model import Data, Model, Parameters, RegressionFit

LOCAL_MEMORY = 0.7
SEPARATED = 1000.0  # the root mean square standard error of the log odds


class _Update(NamedTuple):
    """One model's share of a sweep."""

    value: Any
    average: Any  # its averaged information
    scores: Array
    information: Array


def metropolis(sampler: Sampler, key: Array, theta: Parameters, normal: Normal, current: Data) -> Data:
    def log_target(rows: Data) -> Array:
        return sampler.response(theta, rows.y, sampler.eta(theta, rows)) + sampler.missingness(theta, rows)

    normals, target = random.normal(key, (2, 2 + sampler.normals_needed, sampler.n)), log_target(current)
    for step, memory in zip(normals, (0.0, LOCAL_MEMORY), strict=True):
        proposal, log_weight = sampler.draw(theta, normal, current, step[2:], memory)
        proposal = proposal._replace(x=linalg.materialise(proposal.x))
        proposed = log_target(proposal)
        ratio = proposed - target
        if sampler.model.levels and not memory:  # the observed covariates' density changes with the categories
            ratio += log_weight - sampler.draw(theta, normal, current, step[2:], 1.0)[1]
        accepted = -exponential(step) < ratio  # false if the design is not finite at the proposal
        x, codes = jnp.where(accepted, proposal.x, current.x), jnp.where(accepted, proposal.codes, current.codes)
        current, target = current._replace(x=x, codes=codes), jnp.where(accepted, proposed, target)
    return current


def _logit(
    coefficients: Array,
    regressors: Array,
    codes: Array,
    weight: Array,
    penalty: Array,
    free: Array,
    average: Array,
    step: Array,
) -> _Update:
    scores, complete = categorical.derivatives(coefficients, regressors, codes, weight)
    scores, flat = scores * weight * free[:, None], coefficients.ravel()
    average = average + step * (complete - average)
    change = linalg.inverse(linalg.restrict(average + penalty, free))[0] @ (scores.sum(1) - free * (penalty @ flat))
    flat = flat + step * change / jnp.maximum(jnp.abs(change).max(), 1.0)
    return _Update(flat.reshape(coefficients.shape), average, scores, complete)


def _linear(
    theta: Parameters, matrix: Array, y: Array, weight: Array, free: Array, average: Array, step: Array
) -> _Update:
    variance, n = jnp.exp(theta.log_variance), weight.sum()
    residual, gram = weight * (y - theta.beta @ matrix), (weight * matrix) @ matrix.T
    average = average + step * (gram - average)
    beta = theta.beta + step * linalg.inverse(linalg.restrict(average, free))[0] @ (matrix @ residual)
    updated = jnp.log(variance + step * (residual @ residual / n - variance))
    scores = jnp.vstack([matrix * residual / variance, (residual**2 / variance - weight) / 2])
    return _Update((beta, updated), average, scores, block_diag(gram / variance, n / 2))


def _normal(sampler: Sampler, theta: Parameters, normal: Normal, rows: Data, average: Array, step: Array) -> _Update:
    model, q, n, precision = sampler.model, sampler.q, rows.weight.sum(), normal.model.precision
    z, cov = joint.mean_regressors(model, rows, sampler.basis), linalg.unvech(theta.cov, q)
    residual, gram = rows.weight * (rows.x - linalg.transform(theta.slopes, z)), (rows.weight * z) @ z.T
    average = average + step * (gram - average)
    inverse = linalg.inverse(average + 1e-9 * jnp.eye(len(z)))[0]
    change = residual @ z.T @ inverse
    if model.auxiliary:  # generalised least squares, under the constraint that only auxiliary means depend on y
        own = q - model.auxiliary
        carried = cov[:, :own] @ linalg.inverse(cov[:own, :own])[0] @ change[:own, -1]
        change = (change - jnp.outer(carried, inverse[-1] / inverse[-1, -1])).at[:own, -1].set(0.0)
    u, (a, b) = linalg.materialise(linalg.transform(precision, residual)), linalg.vech_indices(q)
    spread = information.multiplicity(q)[:, None] * (u[a] * u[b] - precision[a, b, None] * rows.weight) / 2
    value = theta.slopes + step * change, linalg.vech(cov + step * (residual @ residual.T / n - cov))
    return _Update(
        value, average, jnp.concatenate([linalg.outer(u, z), spread]), information.complete(precision, gram, n)
    )


def _maximise(
    sampler: Sampler, theta: Parameters, normal: Normal, rows: Data, free: Parameters, averages: list[Any], step: Array
) -> tuple[Parameters, list[_Update]]:
    """The M step, with each model's update in the order of the flattened parameters."""
    model, basis, average = sampler.model, sampler.basis, iter(averages)
    weight, y = rows.weight * ~jnp.isnan(rows.y), jnp.nan_to_num(rows.y)
    matrix = linalg.materialise(jnp.where(weight > 0, joint.design(model, rows, basis), 0.0))
    if model.linear:
        outcome = _linear(theta, matrix, y, weight, free.beta, next(average), step)
        beta, log_variance = outcome.value
    else:
        outcome = _logit(theta.beta[None], matrix, y, weight, basis.penalty, free.beta, next(average), step)
        beta, log_variance = outcome.value[0], theta.log_variance
    updates = [outcome, _normal(sampler, theta, normal, rows, next(average), step)]
    for j, value in enumerate(theta.categories):
        penalty, z = joint.CATEGORY_PENALTY * jnp.eye(value.size), joint.regressors(model, rows, j)
        updates.append(
            _logit(value, z, rows.codes[j], rows.weight, penalty, free.categories[j].ravel(), next(average), step)
        )
    categories, missingness = tuple(update.value for update in updates[2:]), theta.missingness
    if model.ni:
        features = joint.features(model, rows, basis)
        penalty = joint.missingness_penalty(len(features))
        each = jax.vmap(_logit, (0, None, 0, None, None, 0, 0, None))(
            missingness[:, None],
            features,
            joint.observed(sampler.rows),
            rows.weight,
            penalty,
            free.missingness,
            next(average),
            step,
        )
        missingness = each.value[:, 0]
        updates.append(
            each._replace(scores=each.scores.reshape(-1, sampler.n), information=block_diag(*each.information))
        )
    slopes, cov = updates[1].value
    return Parameters(beta, log_variance, slopes, cov, categories, missingness), updates


@partial(jax.jit, static_argnames=("model", "max_iterations", "draws"))
def fit_saem(
    key: Array,
    model: Model,
    data: Data,
    state: Any = None,
    keep: Array | None = None,
    penalty: ArrayLike = 0.0,
    *,
    tolerance: ArrayLike = 0.1,
    max_iterations: int = 1000,
    draws: int = 0,
) -> RegressionFit:
    """Fit `model` by SAEM, until the coefficients' Monte Carlo error is `tolerance` standard errors.

    Standard errors come from Louis's formula over all parameters, and include that error. The log-likelihoods take
    `draws` draws of importance sampling, and are NaN without. Weights must be 0 or 1. See `model.prepare` for `keep`
    and `penalty`.
    """
    rows, basis, first = joint.prepare(model, data, state, keep, penalty)
    sampler, (start, unravel), k = Sampler(model, rows, basis), ravel_pytree(first), len(first.beta)
    free = joint.free_parameters(model, data, basis, first)

    def sweep(key: Array, state: tuple[Array, Array, list[Any]], flat: Array, step: Array) -> Sweep:
        theta = unravel(flat)
        normal = Normal.of(theta)
        current = metropolis(sampler, key, theta, normal, rows._replace(x=state[0], codes=state[1]))
        theta, updates = _maximise(sampler, theta, normal, current, free, state[2], step)
        scores, complete = jnp.concatenate([u.scores for u in updates]), block_diag(*(u.information for u in updates))
        return Sweep((current.x, current.codes, [u.average for u in updates]), ravel_pytree(theta)[0], scores, complete)

    guess = joint.filled(rows)
    sizes = [k, first.slopes.shape[1], *(a.size for a in first.categories)]
    averages = [jnp.zeros((size, size)) for size in sizes]
    averages += [jnp.zeros((*first.missingness.shape, first.missingness.shape[1]))] * model.ni
    chain_key, likelihood_key = jax.random.split(key)
    found = run_saem(
        chain_key,
        sweep,
        (guess.x, guess.codes, averages),
        start,
        watch=basis.y_scale * basis.transform @ jnp.eye(k, len(start)),
        free=ravel_pytree(free)[0],
        prior=joint.prior_precision(basis, first),
        hopeless=lambda flat: flat[k] < joint.PERFECT_FIT if model.linear else flat[:k] @ flat[:k] > joint.RUNAWAY**2,
        tolerance=tolerance,
        max_iterations=max_iterations,
    )
    theta = unravel(found.theta)
    # Under separation the chain seems settled, because the standard error grows even faster than the coefficient.
    status = require(model.linear | ~(jnp.trace(found.cov[:k, :k]) > SEPARATED**2), Status.NOT_IDENTIFIED, found.status)
    beta, cov, df, status = joint.coefficients(model, rows, basis, theta.beta, found.cov, status)
    cov += jnp.diag(found.mc_error**2)
    llf, conditional = log_likelihoods(likelihood_key, sampler, theta, draws) if draws else (jnp.array(jnp.nan),) * 2
    variance, runaway = jnp.exp(theta.log_variance.sum()) * basis.y_scale**2, jnp.zeros(k)
    return RegressionFit(
        beta,
        cov,
        df,
        variance,
        llf,
        conditional,
        runaway,
        found.iterations,
        status,
        theta,
        basis,
        found.mc_error,
        found.trace,
    )
