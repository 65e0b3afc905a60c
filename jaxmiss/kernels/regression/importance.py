"""Likelihoods and predictions of a SAEM fit, by importance sampling from the covariate model."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmiss.kernels.numerics import linalg, random
from jaxmiss.kernels.numerics.gaussian import Block, Gaussian, condition
from jaxmiss.kernels.regression import model as joint
from jaxmiss.kernels.regression.draws import Normal, Sampler
from jaxmiss.kernels.regression.model import Basis, Data, Model, Parameters

Logs = Callable[[Data, Array, Array], tuple[Array, Array]]


def _average(key: Array, sampler: Sampler, theta: Parameters, draws: int, terms: Logs) -> tuple[Array, Array]:
    """For ``terms(rows, eta, normal) -> (logs, values)``: log E exp(logs), and the mean of values in that weight.

    Draws come in antithetic pairs, and `normal` (n,) is one more standard normal for `terms` to use.
    """
    normal, guess = Normal.of(theta), joint.filled(sampler.rows)

    def draw(index: Array) -> tuple[Array, Array]:
        normals = random.normal(jax.random.fold_in(key, index // 2), (1 + sampler.normals_needed, sampler.n))
        normals = normals * (1 - 2 * (index % 2))
        rows, log_weight = sampler.draw(theta, normal, guess, normals[1:], 0.0)
        logs, values = terms(rows, sampler.eta(theta, rows), normals[0])
        finite = jnp.isfinite(logs + values)
        return jnp.where(finite, logs + log_weight, -1e300), jnp.where(finite, values, 0.0)

    def add(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        logs, values = draw(index)
        total = jnp.logaddexp(sums[0], logs)
        return total, sums[1] + jnp.exp(logs - total) * (values - sums[1])

    shape = jax.eval_shape(terms, guess, guess.y, guess.y)[0].shape
    total, mean = lax.fori_loop(0, draws, add, (jnp.full(shape, -jnp.inf), jnp.zeros(shape)))
    return total - jnp.log(draws), mean


def _marginal(sampler: Sampler, theta: Parameters, rows: Data, eta: Array, normal: Array) -> tuple[Array, Array]:
    """The log probability of a row's gaps with y averaged out, and y's mean given them."""
    if not sampler.model.ni:
        return jnp.zeros_like(eta), eta if sampler.model.linear else jax.nn.sigmoid(eta)
    if sampler.model.linear:
        y = eta + jnp.exp(theta.log_variance / 2) * normal
        return sampler.missingness(theta, rows._replace(y=y)), y
    either = [jnp.full_like(eta, y) for y in (0, 1)]
    logs = [sampler.response(theta, y, eta) + sampler.missingness(theta, rows._replace(y=y)) for y in either]
    return jnp.logaddexp(*logs), jax.nn.sigmoid(logs[1] - logs[0])


def _given_auxiliary(
    sampler: Sampler, theta: Parameters, seen: Array, rows: Data, eta: Array, normal: Array
) -> tuple[Array, Array]:
    """The log density of the auxiliary values `seen`, given completed `rows` and a y drawn from them; and y's mean."""
    linear, a, gaps = sampler.model.linear, len(seen), jnp.isnan(seen)
    mean = eta if linear else jax.nn.sigmoid(eta)
    y = eta + jnp.exp(theta.log_variance / 2) * normal if linear else 1.0 * (jax.scipy.special.ndtr(normal) < mean)
    rows = rows._replace(y=y, x=rows.x.at[-a:].set(jnp.nan_to_num(seen)))
    residual = rows.x - linalg.transform(theta.slopes, joint.mean_regressors(sampler.model, rows, sampler.basis))
    precision = Normal.of(theta).model.precision[-a:]
    cov, logdet = linalg.inverse(precision[:, -a:])
    block = Block(jnp.where(gaps, 0.0, linalg.transform(cov @ precision, residual)), gaps, rows.weight)
    return condition(Gaussian(jnp.zeros(a), precision[:, -a:], -logdet), block, jnp.arange(a)).log_density, mean


def log_likelihoods(key: Array, sampler: Sampler, theta: Parameters, draws: int) -> tuple[Array, Array]:
    """The joint log-likelihood, and that of the response given everything else that is observed."""

    def terms(rows: Data, eta: Array, normal: Array) -> tuple[Array, Array]:
        whole = sampler.response(theta, rows.y, eta) + sampler.missingness(theta, rows)
        return jnp.stack([whole, _marginal(sampler, theta, rows, eta, normal)[0]]), jnp.zeros((2, sampler.n))

    weight, units = sampler.rows.weight, joint.log_units(sampler.rows, sampler.basis)
    whole, rest = jnp.where(weight > 0, _average(key, sampler, theta, draws, terms)[0], 0.0) @ weight
    return whole - units[0] - units[1], whole - rest - units[0]


@partial(jax.jit, static_argnames="model")
def predict_by_sampling(key: Array, model: Model, data: Data, theta: Parameters, basis: Basis, draws: int) -> Array:
    """The regression's mean (n,), averaged over each row's gaps given all that it shows but y, which is not read.

    That is its observed covariates and auxiliary values or, under NI-, its pattern of gaps.
    """
    rows, a = joint.standard_rows(data._replace(y=jnp.zeros_like(data.y)), basis), model.auxiliary
    sampler = Sampler(model, rows._replace(x=rows.x.at[-a:].set(jnp.nan)) if a else rows, basis)
    terms = partial(_given_auxiliary, sampler, theta, rows.x[-a:]) if a else partial(_marginal, sampler, theta)
    return basis.y_scale * _average(key, sampler, theta, draws, terms)[1]
