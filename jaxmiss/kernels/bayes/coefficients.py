"""The blocks of the coefficients and the error variance.

A half-Cauchy scale t with unit A is conjugate in two steps: t^2 | c ~ IG(1/2, c) and c ~ Ga(1/2, 1 / A^2), so that
c | t is exponential with rate 1 / t^2 + 1 / A^2 (Makalic and Schmidt). That serves sigma, and the horseshoe's
beta_k ~ N(0, sigma^2 tau^2 lambda_k^2).
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxmiss.kernels.bayes.noise import Noise
from jaxmiss.kernels.bayes.problem import Model, Priors

LAPACK_ABOVE = 64
# If more rows than coefficients fit exactly, heavy tails make the likelihood unbounded as sigma goes to 0.
VARIANCE_FLOOR = 1e-22


class Shrinkage(NamedTuple):
    local: Array  # (k,): lambda^2
    overall: Array  # tau^2


def shrunk(model: Model, free: Array) -> Array:
    """Which coefficients (k,) the prior applies to."""
    return free & (np.arange(len(free)) >= model.intercept)


def _mixing(noise: Noise, square: Array) -> Array:
    return noise.exponential(*square.shape) / (1 + 1 / square)


def update_shrinkage(noise: Noise, state: Shrinkage, beta: Array, variance: Array, which: Array) -> Shrinkage:
    halves = which * beta * beta / (2 * variance)
    local = (_mixing(noise, state.local) + halves / state.overall) / noise.exponential(len(beta))
    local = jnp.where(which, jnp.maximum(local, 1e-60), 1.0)
    rate = _mixing(noise, state.overall) + (halves / local).sum()
    return Shrinkage(local, jnp.maximum(rate / noise.gamma((which.sum()[None] + 1) / 2)[0], 1e-60))


def normal_precision(model: Model, priors: Priors, free: Array) -> Array:
    """(k,), of a flat or normal prior. A coefficient that is not estimated has a zero column, and gets precision 1."""
    return (model.prior == "normal") * shrunk(model, free) / priors.coefficients**2 + ~free


def prior_precision(model: Model, priors: Priors, state: Shrinkage, variance: Array, free: Array) -> Array:
    if model.prior != "horseshoe":
        return normal_precision(model, priors, free)
    return shrunk(model, free) / (variance * state.local * state.overall) + ~free


def variance_prior(priors: Priors, variance: Array, exponential: Array | float) -> tuple[Array, Array]:
    """The shape and rate of sigma^2's inverse gamma prior, with c made from a standard `exponential`."""
    (shape, rate), default = priors.sigma, jnp.isnan(priors.sigma[0])
    mixing = exponential / (1 + 1 / variance) + VARIANCE_FLOOR
    return jnp.where(default, 0.5, shape), jnp.where(default, mixing, rate)


def cross_products(x: Array, weight: Array, residual: Array) -> Array:
    """(k, k + 1): X'WX, then X'Wr."""
    return jnp.column_stack([(x * weight) @ x.T, x @ (weight * residual)])


def solve_with_noise(precision: Array, target: Array, normals: Array) -> tuple[Array, Array]:
    """precision^-1 target, and a draw from N(0, precision^-1) made from `normals`.

    Gauss-Jordan elimination is Cholesky's method and both substitutions in one loop, the noise entering each row as it
    becomes the pivot. Unlike LAPACK it can run on every core at once.
    """
    k = len(target)
    if k > LAPACK_ABOVE:
        root = jnp.linalg.cholesky(precision)
        halfway = jnp.stack([solve_triangular(root, target, lower=True), normals], axis=1)
        mean, noise = solve_triangular(root, halfway, lower=True, trans=1).T
        return mean, noise

    def pivot(a: Array, j: Array | int) -> tuple[Array, Array]:
        row = lax.dynamic_index_in_dim(a, j, 0, keepdims=False)
        value, z = (lax.dynamic_index_in_dim(v, j, 0, keepdims=False) for v in (row, normals))
        row = jnp.where(np.arange(k + 2) == k + 1, z * jnp.sqrt(value), row) / value
        return row, lax.dynamic_index_in_dim(a, j, 1, keepdims=False)

    def eliminate(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, row, column = state
        a = jnp.where(np.arange(k)[:, None] == j, row, a - column[:, None] * row)
        return a, *pivot(a, j + 1)

    a = jnp.column_stack([precision, target, target])
    solved = lax.fori_loop(0, k, eliminate, (a, *pivot(a, 0)))[0]
    return solved[:, k], solved[:, k + 1]


def step(normals: Array, gram: Array, prior: Array, beta: Array, correlation: Array | float) -> Array:
    """The change in `beta`, from the weighted cross-products of the model matrix with itself and the residual.

    The new value has the given `correlation` with the old about the conditional mean. A negative one is Adler's
    over-relaxation, which cancels the autocorrelation that the weights cause. Working with changes lets the small
    ridge that guards against rounding slow a step without biasing the draws.
    """
    k = len(beta)
    precision = gram[:k, :k] + jnp.diag(prior + 1e-14 * jnp.trace(gram[:k, :k]))
    mean, noise = solve_with_noise(precision, gram[:k, k] - prior * beta, normals)
    return (1 - correlation) * mean + jnp.sqrt(1 - correlation**2) * noise
