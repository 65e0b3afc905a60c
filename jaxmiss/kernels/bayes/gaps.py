"""The block of the missing covariates, under the covariate model of `kernels.regression.model`.

Where the regression is linear in a row's continuous gaps they are drawn exactly: a draw from the covariate model,
corrected toward the response by Matheron's rule. Otherwise, and for categories, the steps are SAEM's Metropolis steps.

In standardised units the normal model has cov ~ InvWishart(q + 1, VAGUE I) and slopes ~ N(0, cov / VAGUE), which are
conjugate. Each multinomial model takes a Metropolis step whose proposal is a partial Newton step with noise.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmiss.kernels.bayes.noise import Noise, typed
from jaxmiss.kernels.em import rows as layouts
from jaxmiss.kernels.numerics import linalg, random
from jaxmiss.kernels.regression import categorical
from jaxmiss.kernels.regression import model as joint
from jaxmiss.kernels.regression.draws import Normal, Sampler, exponential
from jaxmiss.kernels.regression.model import Basis, Data, Model, Parameters
from jaxmiss.kernels.regression.saem import _metropolis

VAGUE = 0.01


class Gaps(NamedTuple):
    x: Array  # (q, n), standardised and complete
    codes: Array
    theta: Parameters


class Layout(NamedTuple):
    rows: Data  # standardised, with their gaps
    basis: Basis
    first: Parameters


def lay_out(model: Model, data: Data, state: Any) -> Layout:
    """Only the covariates' part of the joint model is used, so it is given a response of zeros."""
    rows, basis, first = joint.prepare(model, data._replace(y=jnp.zeros_like(data.y)), state, None, 0.0)
    empty = jnp.zeros(0)
    return Layout(rows, basis._replace(transform=empty, penalty=empty), first._replace(beta=empty, log_variance=empty))


def start(layout: Layout) -> Gaps:
    guess = joint.filled(layout.rows)
    return Gaps(guess.x, guess.codes, layout.first)


def matrix(model: Model, layout: Layout, x: Array, codes: Array) -> Array:
    """The formula's model matrix (k, n) for completed covariates."""
    return model.design(layout.basis.x.restore(x).T, codes, layout.rows.fixed, layout.basis.state)


class Given(Sampler):
    """A `Sampler` whose response is normal, with a residual that ``misfit(x, codes)`` gives and a precision per row."""

    misfit: Callable[[Array, Array], Array]
    precision: Array

    def eta(self, theta: Parameters, current: Data) -> Array:
        return self.misfit(current.x, current.codes)

    def response(self, theta: Parameters, y: Array, eta: Array) -> Array:
        return -self.precision * eta * eta / 2


def _exact(noise: Noise, sampler: Given, theta: Parameters, normal: Normal, current: Data) -> Data:
    layout, n = sampler.layout, sampler.n
    assert layout is not None
    mean = linalg.transform(theta.slopes, joint.regressors(sampler.model, current))
    misfit, backward = jax.vjp(lambda x: sampler.misfit(x, current.codes), current.x)
    slopes, prior = backward(jnp.ones(n))[0], linalg.transform(normal.root, noise.normal(sampler.q, n))
    blocks = layout.blocks._replace(values=layouts.lay_out(layout, current.x - mean))

    def fill(push: Array) -> Array:
        filled = layouts.fill(layout._replace(blocks=blocks), normal.model, layouts.lay_out(layout, push))[0]
        return jnp.where(jnp.isnan(sampler.rows.x), mean + layouts.join(layout, filled, n), current.x)

    drawn, pushed = jax.vmap(fill)(jnp.stack([prior, prior + slopes]))
    direction, precision = pushed - drawn, sampler.precision  # minus the gaps' conditional covariance times slopes
    misfit += (slopes * (drawn - current.x)).sum(0)
    size = (precision * misfit + jnp.sqrt(precision) * noise.normal(n)) / (1 - precision * (slopes * direction).sum(0))
    return current._replace(x=drawn + size * direction)


def _normal_model(noise: Noise, model: Model, rows: Data) -> tuple[Array, Array]:
    z, q = joint.regressors(model, rows), len(rows.x)
    spread = linalg.inverse((z * rows.weight) @ z.T + VAGUE * jnp.eye(len(z)))[0]
    cross = (rows.x * rows.weight) @ z.T
    scatter = (rows.x * rows.weight) @ rows.x.T - cross @ spread @ cross.T + VAGUE * jnp.eye(q)
    cov = noise.inverse_wishart(scatter, jnp.full(q, rows.weight.sum() + q + 1), np.zeros(q))
    return cross @ spread + linalg.cholesky(cov) @ noise.normal(q, len(z)) @ linalg.cholesky(spread).T, linalg.vech(cov)


def _multinomial(noise: Noise, value: Array, z: Array, codes: Array, weight: Array) -> Array:
    memory = noise.uniform()  # a random step length, so that some steps are short enough for any posterior

    def local(flat: Array) -> tuple[Array, Array, Array]:
        """The log posterior, and the mean and the root of the precision of a proposal from here."""
        scores, information = categorical.derivatives(flat.reshape(value.shape), z, codes, weight)
        information += joint.CATEGORY_PENALTY * jnp.eye(value.size)
        newton = linalg.inverse(information)[0] @ (scores @ weight - joint.CATEGORY_PENALTY * flat)
        log_posterior = weight @ categorical.log_likelihood(flat.reshape(value.shape), z, codes)
        root = linalg.cholesky(information / (1 - memory**2))
        return log_posterior - joint.CATEGORY_PENALTY * flat @ flat / 2, flat + (1 - memory) * newton, root

    def log_move(start: tuple[Array, Array, Array], end: Array) -> Array:
        return start[0] + jnp.log(jnp.diagonal(start[2])).sum() - (((end - start[1]) @ start[2]) ** 2).sum() / 2

    here = local(value.ravel())
    proposal = here[1] + linalg.inverse(here[2] @ here[2].T)[0] @ here[2] @ noise.normal(value.size)
    accepted = -noise.exponential() < log_move(local(proposal), value.ravel()) - log_move(here, proposal)
    return jnp.where(accepted, proposal.reshape(value.shape), value)


def update(noise: Noise, sampler: Given, state: Gaps, linear: bool) -> Gaps:
    model, theta, normal = sampler.model, state.theta, Normal.of(state.theta)
    current = sampler.rows._replace(x=state.x, codes=state.codes)
    if model.levels or not linear:
        current = _metropolis(sampler, typed(noise.key()), theta, normal, current)
    if sampler.q:
        current = linalg.materialise(_exact(noise, sampler, theta, normal, current)) if linear else current
        slopes, cov = _normal_model(noise, model, current)
        theta = theta._replace(slopes=slopes, cov=cov)
    categories = tuple(
        _multinomial(noise, value, joint.regressors(model, current, j), current.codes[j], current.weight)
        for j, value in enumerate(theta.categories)
    )
    return Gaps(current.x, current.codes, theta._replace(categories=categories))


@partial(jax.jit, static_argnames="model")
def impute(key: Array, model: Model, data: Data, basis: Basis, thetas: Parameters) -> Array:
    """Model matrices (draws, k, n) for new rows, their gaps drawn without a response, one for each of `thetas`."""
    layout = Layout(joint.standard_rows(data, basis), basis, thetas)
    sampler = Sampler(model, layout.rows, basis)

    def one(inputs: tuple[Array, Parameters]) -> Array:
        key, theta = inputs
        normal = Normal.of(theta)

        def propose(state: tuple[Data, Array], normals: Array) -> tuple[tuple[Data, Array], None]:
            new = sampler.draw(theta, normal, state[0], normals[2:], 0.0)
            accepted = -exponential(normals) < new[1] - state[1]
            return jax.tree.map(lambda a, b: jnp.where(accepted, a, b), new, state), None

        # Drawn categories must be weighted by how well they explain the observed covariates.
        normals = random.normal(key, (20 if model.levels else 1, 2 + sampler.normals_needed, sampler.n))
        rows = lax.scan(propose, (joint.filled(layout.rows), jnp.full(sampler.n, -jnp.inf)), normals)[0][0]
        return matrix(model, layout, rows.x, rows.codes)

    return lax.map(one, (jax.random.split(typed(key), len(thetas.cov)), thetas))
