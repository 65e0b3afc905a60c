"""The block of one grouping factor's random effects, b_g ~ N(0, cov).

The effects are integrated out of the coefficients' draw, as a stack of small matrices, and drawn after it. Their
prior is Huang and Wand's: standard deviations half-t with 2 degrees of freedom, and correlations uniform.

    cov | c ~ InvWishart(q + 1, 4 diag(c)),      sqrt(c_j) ~ half-normal with variance 1/2.

Those conjugate steps stall when a variance is near zero. So each effect is then multiplied, with its row of cov and
sqrt(c_j), by a factor whose conditional is normal: a regression of the response on the current effects.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.kernels.bayes.coefficients import solve_with_noise
from jaxmiss.kernels.bayes.noise import Noise
from jaxmiss.kernels.bayes.problem import Conditions, Grouping, Groups, Nesting, column_scaling
from jaxmiss.kernels.numerics import linalg

DF = 2.0


class Layout(NamedTuple):
    of_row: Array  # (n,)
    z: Array  # (q, n), standardised
    transform: Array  # (q, q): the formula's effects are scale * transform @ effects
    informed: Array  # (groups,): which have a response. The others are drawn from the prior and inform nothing


class Effects(NamedTuple):
    values: Array  # (q, groups)
    cov: Array


def lay_out(grouping: Grouping, groups: Groups, seen: Array) -> Layout:
    """Slopes that are correlated with an intercept are centred, so that the prior does not depend on their origin."""
    blocks = np.array(grouping.blocks)
    centred = grouping.intercept & (blocks == blocks[0]) & (np.arange(len(blocks)) > 0)
    transform = column_scaling(groups.z, seen / seen.sum(), centred)
    informed = jax.ops.segment_sum(seen, groups.of_row, grouping.size) > 0
    return Layout(groups.of_row, transform.T @ groups.z, transform, informed)


def start(grouping: Grouping, spread: Array) -> Effects:
    q = len(grouping.blocks)
    return Effects(jnp.zeros((q, grouping.size)), jnp.eye(q) * spread**2)


def contribution(layout: Layout, effects: Effects) -> Array:
    return (layout.z * effects.values[:, layout.of_row]).sum(0)


def _sums(layout: Layout, a: Array, b: Array) -> Array:
    """Each group's cross-products (i, j, groups) of `a` (i, n) and `b` (j, n)."""
    sums = jax.ops.segment_sum(a.T[:, :, None] * b.T[:, None], layout.of_row, len(layout.informed))
    return linalg.materialise(jnp.moveaxis(sums, 0, -1))


def _covariance(
    noise: Noise, grouping: Grouping, layout: Layout, effects: Effects, precision: Array
) -> tuple[Array, Array]:
    blocks = np.array(grouping.blocks)
    sizes = (blocks[:, None] == blocks).sum(1)
    mixing = noise.gamma(jnp.asarray((DF + sizes) / 2)) / (DF * jnp.diagonal(precision) + 1)
    scatter = (effects.values * layout.informed) @ effects.values.T + 2 * DF * jnp.diag(mixing)
    return noise.inverse_wishart(scatter, DF + sizes - 1 + layout.informed.sum(), blocks), mixing


def collapse(
    noise: Noise, grouping: Grouping, layout: Layout, effects: Effects, given: Conditions
) -> tuple[Array, Callable[[Array], Effects]]:
    """The cross-products of `given.columns` with the effects integrated out, and how to go on.

    The function takes the combination of the columns that is the new residual, and draws the effects and their cov.
    """
    q, weight = len(layout.z), given.weight / given.variance
    weighted, precision = linalg.materialise(weight * layout.z), linalg.inverse(effects.cov)[0]
    own, cross = _sums(layout, weighted, layout.z), _sums(layout, weighted, given.columns)
    posterior = linalg.materialise(linalg.inverse(own + precision[:, :, None])[0])
    solved = linalg.materialise(linalg.product(posterior, cross))
    gram = (given.columns * weight) @ given.columns.T - jnp.einsum("aig,ajg->ij", cross, solved)

    def finish(residual: Array) -> Effects:
        normals = noise.normal(q, grouping.size)
        values = jnp.einsum("aig,i->ag", solved, residual) + linalg.apply(linalg.cholesky(posterior), normals)
        cov, mixing = _covariance(noise, grouping, layout, effects._replace(values=values), precision)
        information = (own * values[:, None] * values[None]).sum(-1) + 2 * jnp.diag(mixing)
        target = (jnp.einsum("aig,i->ag", cross, residual) * values).sum(-1)
        factor = jnp.add(*solve_with_noise(information, target, noise.normal(q))[:2])
        values = jnp.where(layout.informed, values, linalg.transform(linalg.cholesky(cov), normals))
        return Effects(values * factor[:, None], cov * jnp.outer(factor, factor))

    return gram, finish


def log_marginal(layout: Layout, effects: Effects, precision: Array, residual: Array) -> Array:
    """Each group's log density with its effects integrated out, up to a constant. `residual` still holds them."""
    q, both = len(layout.z), jnp.vstack([layout.z, residual])
    sums = _sums(layout, precision * both, both)
    posterior, logdet = linalg.inverse(sums[:q, :q] + linalg.inverse(effects.cov)[0][:, :, None])
    return ((linalg.apply(posterior, sums[:q, q]) * sums[:q, q]).sum(0) - sums[q, q] - logdet) / 2


def exchange(noise: Noise, pair: Nesting, layouts: tuple[Layout, ...], effects: list[Effects]) -> list[Effects]:
    """Move part of each outer group's effect into its inner groups'. The data cannot tell, so only the priors count."""
    outer, inner, a, b = effects[pair.outer], effects[pair.inner], pair.outer_effect, pair.inner_effect
    size, informed = outer.values.shape[1], layouts[pair.inner].informed
    parent = jnp.zeros(len(informed), int).at[layouts[pair.inner].of_row].set(layouts[pair.outer].of_row)
    above, below = linalg.inverse(outer.cov)[0][a], linalg.inverse(inner.cov)[0][b]
    children, pull = (jax.ops.segment_sum(informed * v, parent, size) for v in (1.0, below @ inner.values))
    precision = above[a] + children * below[b]
    shift = (pull - above @ outer.values) / precision + noise.normal(size) / jnp.sqrt(precision)
    effects = list(effects)
    effects[pair.outer] = outer._replace(values=outer.values.at[a].add(shift))
    effects[pair.inner] = inner._replace(values=inner.values.at[b].add(-shift[parent] * informed))
    return effects
