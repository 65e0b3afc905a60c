"""The block of the missing covariates, under the covariate model of `kernels.regression.model`.

Where the regression is linear in a row's continuous gaps they are drawn exactly: a draw from the covariate model,
corrected toward the response by Matheron's rule. Otherwise, and for categories, the steps are SAEM's Metropolis steps.

Covariates that are constant within groups form a tier of their own, with one value per group, on which the rows'
tier is conditioned. A group's random effects could trade off against them, so they are integrated out of that step.

In standardised units the normal model has cov ~ InvWishart(q + 1, VAGUE I) and slopes ~ N(0, cov / VAGUE), which are
conjugate. Each multinomial model takes a Metropolis step whose proposal is a partial Newton step with noise.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxmiss.kernels.bayes.noise import Noise, typed
from jaxmiss.kernels.bayes.problem import Shared
from jaxmiss.kernels.em import rows as layouts
from jaxmiss.kernels.numerics import linalg, random
from jaxmiss.kernels.regression import categorical
from jaxmiss.kernels.regression import model as joint
from jaxmiss.kernels.regression.draws import Normal, Sampler, exponential
from jaxmiss.kernels.regression.model import Basis, Data, Model, Parameters
from jaxmiss.kernels.regression.saem import metropolis

VAGUE = 0.01


class Gaps(NamedTuple):
    x: Array  # (q, n), standardised and complete
    codes: Array
    thetas: tuple[Parameters | None, Parameters | None]  # of the rows' tier and the groups', where they have variables


class Layout(NamedTuple):
    rows: Data  # standardised, with their gaps
    basis: Basis


def lay_out(model: Model, data: Data, state: Any) -> Layout:
    """Only the covariates' part of the joint model is used, so it is given a response of zeros."""
    rows, basis, _ = joint.prepare(model, data._replace(y=jnp.zeros_like(data.y)), state, None, 0.0)
    return Layout(rows, basis._replace(transform=jnp.zeros(0), penalty=jnp.zeros(0)))


def matrix(model: Model, layout: Layout, x: Array, codes: Array) -> Array:
    """The formula's model matrix (k, n) for completed covariates."""
    return model.design(layout.basis.x.restore(x).T, codes, layout.rows.fixed, layout.basis.state)


class Tier(Sampler):
    """Some of the incomplete covariates, with a model of their own. Its units are the rows."""

    log_likelihood: Callable[[Data], Array]  # per unit; set for each Metropolis step

    def __init__(self, model: Model, layout: Layout, shared: Shared | None) -> None:
        self.whole, self.all_levels = layout.rows, model.levels
        self.upper = (
            np.array(shared.continuous if shared else (), int),
            np.array(shared.categorical if shared else (), int),
        )
        self.own = self._choose()
        own_model = replace(model, levels=tuple(model.levels[j] for j in self.own[1]))
        super().__init__(own_model, self.view(layout.rows.x, layout.rows.codes), layout.basis)
        self.order = None if self.layout is None or self.layout.place is None else jnp.argsort(self.layout.place)

    def lay_out(self, values: Array) -> Array:
        """`layouts.lay_out` by a gather, which is several times faster than its scatter under vmap."""
        assert self.layout is not None
        if self.order is not None:
            values = linalg.materialise(linalg.materialise(values).at[:, self.order].get(mode="promise_in_bounds"))
        return layouts.lay_out(self.layout._replace(place=None), values)

    def _choose(self) -> tuple[np.ndarray, np.ndarray]:
        x, codes = (
            np.setdiff1d(np.arange(len(a)), upper) for a, upper in zip(self.whole[2:4], self.upper, strict=True)
        )
        return x, codes

    def view(self, x: Array, codes: Array) -> Data:
        """The tier's own data, from all the covariates (q, n). The groups' covariates are regressors of the rows'."""
        dummies = [categorical.indicators(codes[j], self.all_levels[j]) for j in self.upper[1]]
        z = jnp.concatenate([self.whole.z, x[self.upper[0]], *dummies])
        return self.whole._replace(x=x[self.own[0]], codes=codes[self.own[1]], z=z)

    def merge(self, x: Array, codes: Array, part: Data) -> tuple[Array, Array]:
        """All the covariates, with the tier's own replaced."""
        if len(part.x) == len(x) and len(part.codes) == len(codes):
            return part.x, part.codes
        return x.at[self.own[0]].set(part.x), codes.at[self.own[1]].set(part.codes)

    def start(self) -> Parameters | None:
        if not self.q and not self.model.levels:
            return None
        sizes = [len(joint.regressors(self.model, self.rows, j)) for j in range(len(self.model.levels) + 1)]
        categories = tuple(
            jnp.zeros((levels - 1, size)) for levels, size in zip(self.model.levels, sizes, strict=False)
        )
        empty = jnp.zeros(0)
        return Parameters(empty, empty, jnp.zeros((self.q, sizes[-1])), linalg.vech(jnp.eye(self.q)), categories, empty)

    def log_density(self, theta: Parameters, rows: Data) -> Array:
        """Of completed `rows` under the tier's model, up to a constant."""
        total = jnp.zeros(self.n)
        for j, value in enumerate(theta.categories):
            total += categorical.log_likelihood(value, joint.regressors(self.model, rows, j), rows.codes[j])
        if self.q:
            residual = rows.x - linalg.transform(theta.slopes, joint.regressors(self.model, rows))
            total -= (linalg.transform(Normal.of(theta).model.precision, residual) * residual).sum(0) / 2
        return rows.weight * total

    def eta(self, theta: Parameters, current: Data) -> Array:
        return self.log_likelihood(current)

    def response(self, theta: Parameters, y: Array, eta: Array) -> Array:
        return eta


class GroupTier(Tier):
    """The covariates that groups share. Its regressors are the groups' means of the complete covariates."""

    def __init__(self, model: Model, layout: Layout, shared: Shared, index: Array, size: int) -> None:
        self.index, self.member = index, jnp.zeros(size, int).at[index].set(jnp.arange(len(index)))
        rows = layout.rows
        sums = jax.ops.segment_sum((jnp.vstack([jnp.ones_like(rows.y), rows.z]) * rows.weight).T, index, size).T
        self.groups = Data(0 * sums[0], 1.0 * (sums[0] > 0), *rows[2:4], sums[1:] / jnp.maximum(sums[0], 1), sums[:0])
        super().__init__(model, layout, shared)

    def _choose(self) -> tuple[np.ndarray, np.ndarray]:
        return self.upper

    def view(self, x: Array, codes: Array) -> Data:
        return self.groups._replace(x=x[self.own[0]][:, self.member], codes=codes[self.own[1]][:, self.member])

    def merge(self, x: Array, codes: Array, part: Data) -> tuple[Array, Array]:
        return super().merge(x, codes, part._replace(x=part.x[:, self.index], codes=part.codes[:, self.index]))


def start(tiers: tuple[Tier, GroupTier | None]) -> Gaps:
    (rows, groups), values = tiers, joint.filled(tiers[0].whole)[2:4]
    if groups is not None:
        values = groups.merge(*values, groups.view(*values))
    return Gaps(*values, (rows.start(), groups.start() if groups else None))


def _exact(
    noise: Noise, sampler: Tier, theta: Parameters, current: Data, misfit_of: Callable[[Data], Array], precision: Array
) -> Data:
    layout, n, normal = sampler.layout, sampler.n, Normal.of(theta)
    assert layout is not None
    mean = linalg.transform(theta.slopes, joint.regressors(sampler.model, current))
    misfit, backward = jax.vjp(lambda x: misfit_of(current._replace(x=x)), current.x)
    slopes = linalg.materialise(backward(jnp.ones(n))[0])
    prior = linalg.transform(normal.root, noise.normal(sampler.q, n))
    blocks = layout.blocks._replace(values=sampler.lay_out(current.x - mean))

    def fill(push: Array) -> Array:
        filled = layouts.fill(layout._replace(blocks=blocks), normal.model, sampler.lay_out(push))[0]
        return jnp.where(jnp.isnan(sampler.rows.x), mean + layouts.join(layout, filled, n), current.x)

    drawn, pushed = jax.vmap(fill)(jnp.stack([prior, prior + slopes]))
    direction = pushed - drawn  # minus the gaps' conditional covariance times slopes
    misfit += (slopes * (drawn - current.x)).sum(0)
    size = (precision * misfit + jnp.sqrt(precision) * noise.normal(n)) / (1 - precision * (slopes * direction).sum(0))
    return current._replace(x=drawn + size * direction)


def _alone(function: Callable[[Array], Any], a: Array) -> Any:
    """Chains take turns at a matrix large enough for LAPACK, since two batched calls at once can hang."""
    return (sequential_vmap(function) if len(a) > linalg.LAPACK_ABOVE else function)(a)


def _normal_model(noise: Noise, model: Model, rows: Data) -> tuple[Array, Array]:
    z, q = joint.regressors(model, rows), len(rows.x)
    spread = _alone(linalg.inverse, (z * rows.weight) @ z.T + VAGUE * jnp.eye(len(z)))[0]
    cross = (rows.x * rows.weight) @ z.T
    scatter = (rows.x * rows.weight) @ rows.x.T - cross @ spread @ cross.T + VAGUE * jnp.eye(q)
    cov = noise.inverse_wishart(scatter, jnp.full(q, rows.weight.sum() + q + 1), np.zeros(q))
    return cross @ spread + linalg.cholesky(cov) @ noise.normal(q, len(z)) @ _alone(
        linalg.cholesky, spread
    ).T, linalg.vech(cov)


def _multinomial(noise: Noise, value: Array, z: Array, codes: Array, weight: Array) -> Array:
    memory = noise.uniform()  # a random step length, so that some steps are short enough for any posterior

    def local(flat: Array) -> tuple[Array, Array, Array]:
        """The log posterior, and the mean and the root of the precision of a proposal from here."""
        scores, information = categorical.derivatives(flat.reshape(value.shape), z, codes, weight)
        information += joint.CATEGORY_PENALTY * jnp.eye(value.size)
        newton = _alone(linalg.inverse, information)[0] @ (scores @ weight - joint.CATEGORY_PENALTY * flat)
        log_posterior = weight @ categorical.log_likelihood(flat.reshape(value.shape), z, codes)
        root = _alone(linalg.cholesky, information / (1 - memory**2))
        return log_posterior - joint.CATEGORY_PENALTY * flat @ flat / 2, flat + (1 - memory) * newton, root

    def log_move(start: tuple[Array, Array, Array], end: Array) -> Array:
        return start[0] + jnp.log(jnp.diagonal(start[2])).sum() - (((end - start[1]) @ start[2]) ** 2).sum() / 2

    here = local(value.ravel())
    proposal = here[1] + _alone(linalg.inverse, here[2] @ here[2].T)[0] @ here[2] @ noise.normal(value.size)
    accepted = -noise.exponential() < log_move(local(proposal), value.ravel()) - log_move(here, proposal)
    return jnp.where(accepted, proposal.reshape(value.shape), value)


def _step(noise: Noise, tier: Tier, theta: Parameters, current: Data, log_likelihood: Callable[[Data], Array]) -> Data:
    tier = copy.copy(tier)
    tier.log_likelihood = log_likelihood
    return metropolis(tier, typed(noise.key()), theta, Normal.of(theta), current)


def _parameters(noise: Noise, model: Model, theta: Parameters, rows: Data) -> Parameters:
    if len(rows.x):
        slopes, cov = _normal_model(noise, model, rows)
        theta = theta._replace(slopes=slopes, cov=cov)
    categories = tuple(
        _multinomial(noise, value, joint.regressors(model, rows, j), rows.codes[j], rows.weight)
        for j, value in enumerate(theta.categories)
    )
    return theta._replace(categories=categories)


def update_rows(
    noise: Noise, tier: Tier, state: Gaps, misfit: Callable[[Array, Array], Array], precision: Array, linear: bool
) -> Gaps:
    """The response is normal with `precision` (n,), and its residual is ``misfit(x, codes)``."""
    theta, current = state.thetas[0], tier.view(state.x, state.codes)
    assert theta is not None

    def residual(rows: Data) -> Array:
        return misfit(*tier.merge(state.x, state.codes, rows))

    if tier.model.levels or not linear:
        current = _step(noise, tier, theta, current, lambda rows: -precision * residual(rows) ** 2 / 2)
    if tier.q and linear:
        current = linalg.materialise(_exact(noise, tier, theta, current, residual, precision))
    thetas = _parameters(noise, tier.model, theta, current), state.thetas[1]
    return Gaps(*tier.merge(state.x, state.codes, current), thetas)


def update_groups(
    noise: Noise, lower: Tier, tier: GroupTier, state: Gaps, response: Callable[[Array, Array], Array]
) -> Gaps:
    """``response(x, codes)`` is the log-likelihood of each group's responses."""
    below, theta = state.thetas
    assert theta is not None

    def log_likelihood(groups: Data) -> Array:
        values = tier.merge(state.x, state.codes, groups)
        if below is None:
            return response(*values)
        return response(*values) + jax.ops.segment_sum(
            lower.log_density(below, lower.view(*values)), tier.index, tier.n
        )

    current = _step(noise, tier, theta, tier.view(state.x, state.codes), log_likelihood)
    return Gaps(*tier.merge(state.x, state.codes, current), (below, _parameters(noise, tier.model, theta, current)))


class Kept(NamedTuple):
    """What predictions need from one sweep."""

    theta: Parameters | None  # of the rows' tier
    x: Array  # (shared covariates, groups)
    codes: Array


def keep(tiers: tuple[Tier, GroupTier | None], state: Gaps) -> Kept:
    shared = tiers[1].view(state.x, state.codes)[2:4] if tiers[1] else (state.x[:0, :1], state.codes[:0, :1])
    return Kept(state.thetas[0], *shared)


@partial(jax.jit, static_argnames=("model", "shared"))
def impute(
    key: Array, model: Model, shared: Shared | None, data: Data, basis: Basis, group: Array, kept: Kept
) -> Array:
    """Model matrices (draws, k, n) for new rows, one for each of `kept`, with the gaps drawn without a response.

    A gap in a shared covariate takes the value of the row's `group` (n,).
    """
    layout = Layout(joint.standard_rows(data, basis), basis)
    tier, rows = Tier(model, layout, shared), layout.rows

    def one(inputs: tuple[Array, Kept]) -> Array:
        key, (theta, group_x, group_codes) = inputs
        (x, codes), (own_x, own_codes) = joint.filled(rows)[2:4], tier.upper
        x = x.at[own_x].set(jnp.where(jnp.isnan(rows.x[own_x]), group_x[:, group], x[own_x]))
        codes = codes.at[own_codes].set(jnp.where(rows.codes[own_codes] < 0, group_codes[:, group], codes[own_codes]))
        if theta is None:
            return matrix(model, layout, x, codes)
        normal = Normal.of(theta)

        def propose(state: tuple[Data, Array], normals: Array) -> tuple[tuple[Data, Array], None]:
            new = tier.draw(theta, normal, state[0], normals[2:], 0.0)
            accepted = -exponential(normals) < new[1] - state[1]
            return jax.tree.map(lambda a, b: jnp.where(accepted, a, b), new, state), None

        # Drawn categories must be weighted by how well they explain the observed covariates.
        normals = random.normal(key, (20 if tier.model.levels else 1, 2 + tier.normals_needed, tier.n))
        drawn = lax.scan(propose, (tier.view(x, codes), jnp.full(tier.n, -jnp.inf)), normals)[0][0]
        return matrix(model, layout, *tier.merge(x, codes, drawn))

    return lax.map(one, (jax.random.split(typed(key), len(kept.x)), kept))
