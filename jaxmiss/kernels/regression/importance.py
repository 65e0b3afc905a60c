"""Likelihoods and predictions of a SAEM fit, by importance sampling from the covariate model."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmiss.kernels.numerics import random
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
    """The response's mean (n,) given each row's observed covariates and, under NI-, its gaps. `data.y` is not read."""
    sampler = Sampler(model, joint.standard_rows(data._replace(y=jnp.zeros_like(data.y)), basis), basis)
    return basis.y_scale * _average(key, sampler, theta, draws, partial(_marginal, sampler, theta))[1]
