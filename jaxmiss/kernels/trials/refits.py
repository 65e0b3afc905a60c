"""An MMRM's parameters near a fit: refitted without one subject or with weights, or drawn from their posterior.

Subject i's model matrix is linear in a few features s_i, such as (1, arm, baseline). The likelihood then needs only
the cross-products of u_i = (s_i, y_i) for each pattern of visits, and a refit costs the same however many subjects
there are. With K_g the inverse of pattern g's covariance, n_g its count, and R_g the cross-products of its residuals
(under REML, plus the covariance of their means),

    d loglik / d Sigma = sum_g (K_g R_g K_g - n_g K_g) / 2.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmiss.kernels.mixed.structures import Residual
from jaxmiss.kernels.numerics import linalg, random
from jaxmiss.kernels.numerics.optimize import bfgs
from jaxmiss.kernels.numerics.status import Status, require

RIDGE = 1e-9  # per row, so that a coefficient that only the subject left out informs stays finite
TRAJECTORIES = 8
LEAST_ACCEPTED = 0.5


class Mmrm(NamedTuple):
    """N subjects at L visits in G patterns, and their fit. Padding has zero features and a pattern without visits."""

    x: Any  # (p, L, r): subject i's model matrix is x @ features[:, i]
    features: Any  # (r, N)
    y: Any  # (L, N), finite
    pattern: Any  # (N,)
    seen: Any  # (L, G): the visits that the model uses
    arm: Any  # (G,): which covariance matrix
    times: Any  # (L,): the visits' codes, or for ``sp_exp`` their times
    reml: Any
    theta: Any  # these three as in `MixedFit`
    variance: Any
    cov_theta: Any


class Parameters(NamedTuple):
    beta: Array  # (p,)
    cov: Array  # (L, L, arms)


class Moments(NamedTuple):
    products: Array  # (r + L, r + L, G)
    subjects: Array  # (G,)


class _Chart:
    """Coordinates in which the fit is at zero with unit information, and variances stay positive.

    Unstructured matrices are F T T' F', for the fit's factor F and a triangle T whose diagonal is an exponential.
    """

    def __init__(self, structure: Residual, model: Mmrm) -> None:
        self.structure, self.times, self.size = structure, model.times, len(model.cov_theta)
        centre, root = jnp.append(1.0, model.theta).reshape(structure.arms, -1), linalg.cholesky(model.cov_theta)
        self.is_variance = np.arange(centre.shape[1]) < structure.variances
        scaled = self.is_variance | (structure.kind == "us")
        slopes = (
            jnp.pad(root[:-1], ((1, 0), (0, 0))).reshape(*centre.shape, -1) + (scaled * centre)[..., None] * root[-1]
        )
        unit = jnp.where(scaled, model.variance, 1.0)
        self.centre, self.slopes = centre * unit, slopes * unit[:, None]
        if structure.kind == "us":
            fitted = self._matrices(self.centre)
            self.factor = jax.vmap(linalg.cholesky, 2, 2)(fitted)
            whiten = linalg.product(self.factor.swapaxes(0, 1), jax.vmap(linalg.inverse, 2, (2, 0))(fitted)[0])
            self.slopes = jnp.einsum("ias,absk,jbs->ijsk", whiten, jax.vmap(self._matrices, 2, 3)(self.slopes), whiten)

    def _matrices(self, parameters: Array) -> Array:
        if self.structure.kind != "sp_exp":
            return self.structure.cov(parameters, None, None)
        times = self.times[:, None, None]
        return self.structure.between(parameters, times, times.swapaxes(0, 1), jnp.arange(self.structure.arms))

    def __call__(self, u: Array) -> tuple[Array, Array]:
        """The covariance matrices and the log prior: Jeffreys's if unstructured, and otherwise flat in the logarithms
        of the variances and in the correlations.
        """
        step = self.slopes @ u
        if self.structure.kind == "us":
            count = len(step)
            eye, logs = np.eye(count)[..., None], (step * np.eye(count)[..., None]).sum(0) / 2
            factor = linalg.product(self.factor, step * np.tri(count, k=-1)[..., None] + eye * jnp.exp(logs))
            return linalg.product(factor, factor.swapaxes(0, 1)), -(np.arange(count)[:, None] * logs).sum()
        growth = jnp.exp(step * self.is_variance / jnp.where(self.is_variance, self.centre, 1.0))
        parameters = jnp.where(self.is_variance, self.centre * growth, self.centre + step)
        cov = jnp.where(self.structure.valid(lax.stop_gradient(parameters)), self._matrices(parameters), jnp.nan)
        rate = parameters[:, -1]
        return cov, (rate - jnp.exp(rate)).sum() if self.structure.kind == "sp_exp" else jnp.zeros(())


def summarise(model: Mmrm, weight: Array | None = None) -> Moments:
    """The one pass over the subjects, each counted `weight` (N,) times."""
    columns, count = jnp.concatenate([model.features, model.y * model.seen[:, model.pattern]]), len(model.arm)
    weight = jnp.ones(len(model.pattern)) if weight is None else weight
    terms = jnp.vstack([linalg.outer(columns, columns * weight), weight])
    sums = jax.ops.segment_sum(terms.T, model.pattern, count).T
    return Moments(sums[:-1].reshape(len(columns), len(columns), count), sums[-1])


@jax.jit
def _loglik(model: Mmrm, moments: Moments, cov: Array, reml: ArrayLike) -> tuple[Array, Array, Array]:
    """The log-likelihood up to a constant, differentiable once in `cov`; the best beta, and its covariance."""
    (p, length, r), products = model.x.shape, moments.products
    ss, sy, yy, x = products[:r, :r], products[:r, r:], products[r:, r:], model.x.reshape(p, -1)
    own = cov[:, :, model.arm] if cov.shape[2] > 1 else cov
    k, logdet = linalg.masked_inverse(lax.stop_gradient(own), model.seen)
    k = linalg.materialise(k)
    gram = x @ jnp.einsum("abg,stg->asbt", k, ss).reshape(length * r, -1) @ x.T
    ridge = RIDGE * (moments.subjects * model.seen).sum() / model.variance
    c, restricted = linalg.inverse(gram + ridge * np.eye(p))
    side = x @ jnp.einsum("abg,sbg->as", k, sy).reshape(-1)
    beta = (c * side).sum(1)
    value = -((moments.subjects * logdet).sum() + reml * restricted + (k * yy).sum() - (beta * side).sum()) / 2
    means = (x.T @ (jnp.outer(beta, beta) + reml * c) @ x).reshape(length, r, length, r)
    cross = jnp.tensordot((beta @ x).reshape(length, r), sy, 1)
    residuals = yy - cross - cross.swapaxes(0, 1) + jnp.einsum("asbt,stg->abg", means, ss)
    pull = (
        linalg.product(linalg.materialise(linalg.product(k, linalg.materialise(residuals))), k) - moments.subjects * k
    )
    return value + (pull * (own - lax.stop_gradient(own))).sum() / 2, beta, c


def refit(structure: Residual, model: Mmrm, moments: Moments) -> tuple[Parameters, Array]:
    """The fit to these `moments`, and its status."""
    chart = _Chart(structure, model)
    # One subject moves the fit by about size / subjects squared standard errors.
    tolerance = 1e-10 * chart.size / (moments.subjects * model.seen.any(0)).sum()

    @jax.jit
    def deviance(u: Array) -> Array:
        return -_loglik(model, moments, chart(u)[0], model.reml)[0]

    found = bfgs(deviance, jnp.zeros(chart.size), tolerance=tolerance, max_evaluations=300)
    cov, flat = chart(found.x)[0], (found.gradient @ found.gradient < 1e-5) & jnp.isfinite(found.value)
    parameters = Parameters(_loglik(model, moments, cov, model.reml)[1], cov)
    return parameters, require(flat | (found.status == Status.OK), Status.NOT_CONVERGED)


def without(structure: Residual, model: Mmrm, moments: Moments, subject: Array) -> tuple[Parameters, Array]:
    """`refit` without one subject, or with all for an index beyond them."""
    pattern = model.pattern[subject]
    column = jnp.append(model.features[:, subject], model.y[:, subject] * model.seen[:, pattern])
    own = (np.arange(len(model.arm)) == pattern) & (subject < len(model.pattern))
    fewer = Moments(moments.products - jnp.outer(column, column)[..., None] * own, moments.subjects - own)
    return refit(structure, model, fewer)


def posterior_draw(key: Array, structure: Residual, model: Mmrm, moments: Moments) -> tuple[Parameters, Array]:
    """One draw under a flat prior on beta, and the share of its chain's proposals that were accepted.

    The restricted likelihood is the covariance's own. Each draw ends a chain of its own, by Hamiltonian Monte Carlo
    from the normal approximation. A trajectory lasts a quarter period, after which a normal target has no memory.
    """
    chart, p = _Chart(structure, model), len(model.x)
    size, steps = chart.size, math.ceil(1.8 * chart.size**0.25)
    normals = random.normal(key, (TRAJECTORIES + 2, max(size + 3, p)))

    def density(u: Array) -> tuple[Array, tuple[Array, ...]]:
        cov, prior = chart(u)
        value, beta, c = _loglik(model, moments, cov, 1.0)
        return value + prior, (beta, c, cov)

    def trajectory(state: tuple[Any, ...], noise: Array) -> tuple[tuple[Any, ...], Array]:
        momentum, (a, b, jitter) = noise[:size], noise[size : size + 3]
        length = math.pi / 2 / steps * (0.9 + 0.3 * jnp.tanh(jitter))

        def leapfrog(_: Array, moving: tuple[Any, Array]) -> tuple[Any, Array]:
            (u, gradient, *_), velocity = moving
            velocity = velocity + length / 2 * gradient
            (value, rest), gradient = jax.value_and_grad(density, has_aux=True)(u + length * velocity)
            return (u + length * velocity, gradient, value, rest), velocity + length / 2 * gradient

        proposal, velocity = lax.fori_loop(0, steps, leapfrog, (state, momentum))
        gain = proposal[2] - state[2] + (momentum @ momentum - velocity @ velocity) / 2
        accepted = gain > -(a * a + b * b) / 2  # the logarithm of a uniform
        return jax.tree.map(lambda new, old: jnp.where(accepted, new, old), proposal, state), accepted

    # The start has no density, so the first valid proposal is taken, and the density is compiled once.
    length = len(model.times)
    blank = jnp.zeros(p), jnp.full((p, p), jnp.nan), jnp.zeros((length, length, structure.arms))
    first = jnp.zeros(size), jnp.zeros(size), jnp.array(-jnp.inf), blank
    (*_, (beta, c, cov)), accepted = lax.scan(trajectory, first, normals[1:])
    return Parameters(beta + linalg.cholesky(c) @ normals[0, :p], cov), accepted[1:].mean()
