"""The blocks of the coefficients and the error variance.

A half-Cauchy scale t with unit A is conjugate in two steps: t^2 | c ~ IG(1/2, c) and c ~ Ga(1/2, 1 / A^2), so that
c | t is exponential with rate 1 / t^2 + 1 / A^2 (Makalic and Schmidt). That serves sigma, and the horseshoe's
beta_k ~ N(0, sigma^2 tau^2 lambda_k^2).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular

from jaxmiss.kernels.bayes.noise import Noise
from jaxmiss.kernels.bayes.problem import Model, Priors
from jaxmiss.kernels.numerics.sums import BLOCK_CELLS, sum_over_rows

BLOCK = 1024  # rows whose weighted copy stays in a CPU's cache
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

    def block(x: Array, weight: Array, residual: Array) -> Array:
        return jnp.column_stack([(x * weight) @ x.T, x @ (weight * residual)])

    return sum_over_rows(block, (x, weight, residual), BLOCK_CELLS // BLOCK)


@sequential_vmap  # two batched LAPACK calls at once can hang
def _solve_by_lapack(precision: Array, target: Array, normals: Array) -> tuple[Array, Array, Array]:
    root = jnp.linalg.cholesky(precision)
    halfway = jnp.stack([solve_triangular(root, target, lower=True), normals], axis=1)
    mean, noise = solve_triangular(root, halfway, lower=True, trans=1).T
    return mean, noise, 2 * jnp.log(jnp.diagonal(root)).sum()


def solve_with_noise(precision: Array, target: Array, normals: Array) -> tuple[Array, Array, Array]:
    """precision^-1 target, a draw from N(0, precision^-1) made from `normals`, and the precision's log-determinant.

    Gauss-Jordan elimination is Cholesky's method and both substitutions in one loop, the noise entering each row as it
    becomes the pivot. Unlike LAPACK it can run on every core at once.
    """
    k = len(target)
    if k > LAPACK_ABOVE:
        return _solve_by_lapack(precision, target, normals)

    def pivot(a: Array, j: Array | int) -> tuple[Array, Array, Array]:
        row = lax.dynamic_index_in_dim(a, j, 0, keepdims=False)
        value, z = (lax.dynamic_index_in_dim(v, j, 0, keepdims=False) for v in (row, normals))
        row = jnp.where(np.arange(k + 2) == k + 1, z * jnp.sqrt(value), row) / value
        return row, lax.dynamic_index_in_dim(a, j, 1, keepdims=False), value

    def eliminate(j: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        a, logdet, row, column, value = state
        a = jnp.where(np.arange(k)[:, None] == j, row, a - column[:, None] * row)
        return a, logdet + jnp.log(value), *pivot(a, j + 1)

    a = jnp.column_stack([precision, target, target])
    solved, logdet, *_ = lax.fori_loop(0, k, eliminate, (a, jnp.zeros(()), *pivot(a, 0)))
    return solved[:, k], solved[:, k + 1], logdet


class Conditional(NamedTuple):
    """Of the change in the coefficients."""

    mean: Array
    noise: Array
    log_evidence: Array  # the response's log density with the coefficients integrated out, up to a constant

    def change(self, correlation: Array | float) -> Array:
        """A draw with which the new coefficients have that correlation with the old, about the conditional mean.

        A negative one is Adler's over-relaxation, which cancels the autocorrelation that the weights cause.
        """
        return (1 - correlation) * self.mean + jnp.sqrt(1 - correlation**2) * self.noise


def conditional(normals: Array, gram: Array, prior: Array, beta: Array) -> Conditional:
    """From the weighted cross-products of the model matrix with itself and the residual, and the prior's precision.

    Working with changes lets the small ridge that guards against rounding slow a step without moving its target.
    """
    k = len(beta)
    precision, target = gram[:k, :k] + jnp.diag(prior + 1e-14 * jnp.trace(gram[:k, :k])), gram[:k, k] - prior * beta
    mean, noise, logdet = solve_with_noise(precision, target, normals)
    volume = jnp.log(jnp.where(prior > 0, prior, 1.0)).sum() - logdet
    return Conditional(mean, noise, (volume + target @ mean - prior @ beta**2) / 2)


def move_overall(
    noise: Noise, state: Shrinkage, given: Callable[[Shrinkage], Conditional]
) -> tuple[Shrinkage, Conditional, Array]:
    """A Metropolis step in tau with the coefficients integrated out, since many small ones would hold it fast.

    Returns the scales, the coefficients' conditional, and whether tau moved, which makes the old coefficients stale.
    """
    length = 3.0 * 0.1 ** noise.uniform()  # a random length suits few signals and many
    squares = state.overall * jnp.exp(jnp.array([0.0, 1.0]) * length * noise.normal())
    both = jax.vmap(lambda overall: given(state._replace(overall=overall)))(squares)
    targets = both.log_evidence + jnp.log(squares) / 2 - jnp.log1p(squares)
    moved = -noise.exponential() < targets[1] - targets[0]
    overall, chosen = jax.tree.map(lambda a: jnp.where(moved, a[1], a[0]), (squares, both))
    return state._replace(overall=overall), chosen, moved
