"""Gaussian mixtures with unrestricted covariances, by EM. The labels are missing, and values may be too.

The likelihood is unbounded: a component can collapse onto a few rows. A start is abandoned when a component
holds fewer than p + 1 rows, or is a million times narrower in variance than the pooled components in some
direction. The best start that is left wins.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmiss.kernels.em import rows
from jaxmiss.kernels.em.driver import EMResult, run_em
from jaxmiss.kernels.numerics import gaussian, linalg
from jaxmiss.kernels.numerics.gaussian import Block, Conditional, Gaussian
from jaxmiss.kernels.numerics.mapping import map_in_batches
from jaxmiss.kernels.numerics.scaling import standardise
from jaxmiss.kernels.numerics.status import Status, require

NARROWEST = 1e-6
WORK_CELLS = 1 << 22  # bounds the arrays of the starts, or of the derivatives, that run at once


class Components(NamedTuple):
    weights: Array  # (k,)
    means: Array  # (k, p)
    covs: Array  # (k, p, p)


class MixtureEM(NamedTuple):
    components: Components  # ordered by the first column's mean
    cov_params: Array | None  # of `pack(components)`, from the observed information
    rate: Array | None
    llf: Array
    trace: Array
    iterations: Array
    start_llf: Array  # (starts,): NaN where a start collapsed
    status: Array


def pack(components: Components) -> Array:
    """The weights, then each component's mean and vech cov in turn."""
    weights, means, covs = components
    return jnp.concatenate([weights, jnp.hstack([means, jax.vmap(linalg.vech)(covs)]).ravel()])


def _unpack(free: Array, k: int, p: int) -> Components:
    """Undo `pack` for a vector that lacks the first weight."""
    weights, moments = free[: k - 1], free[k - 1 :].reshape(k, -1)
    weights = jnp.concatenate([1 - weights.sum(keepdims=True), weights])
    return Components(weights, moments[:, :p], jax.vmap(lambda v: linalg.unvech(v, p))(moments[:, p:]))


def _complete_cov(theta: Components, n: Array) -> Array:
    """The covariance that the estimate of `pack(theta)[1:]` would have if no label or value were missing."""
    weights = theta.weights[1:]
    blocks = jax.vmap(gaussian.sampling_cov)(theta.covs, n * theta.weights)
    return jax.scipy.linalg.block_diag((jnp.diag(weights) - jnp.outer(weights, weights)) / n, *blocks)


def _expect(theta: Components, block: Block, incomplete: Array) -> tuple[Array, Array, Conditional]:
    """The log-likelihood, membership probabilities (k, n) and each component's view of the gaps."""
    given = jax.vmap(lambda m, c: gaussian.condition(Gaussian.of(m, c), block, incomplete))(theta.means, theta.covs)
    joint = jnp.log(theta.weights)[:, None] + given.log_density
    marginal = jax.nn.logsumexp(joint, 0)
    return marginal @ block.weight, jnp.exp(joint - marginal) * block.weight, given


def _step(theta: Components, block: Block, incomplete: Array) -> tuple[Array, Components]:
    p = block.values.shape[0]
    llf, share, given = _expect(theta, block, incomplete)

    def update(share: Array, given: Conditional) -> tuple[Array, Array]:
        share = share / share.sum()
        shift = given.residual @ share
        hidden = gaussian.total_cov(given, share, incomplete)
        cov = (given.residual * share) @ given.residual.T + hidden - jnp.outer(shift, shift)
        return shift, (cov + cov.T) / 2

    shifts, covs = jax.vmap(update)(share, given)
    sizes = share.sum(1)
    weights = sizes / sizes.sum()
    pooled = jnp.tensordot(weights, covs, 1)
    _, margin = jax.vmap(linalg.inverse)(covs - NARROWEST * pooled - 1e-20 * jnp.eye(p))
    sound = (sizes >= p + 1).all() & jnp.isfinite(margin).all()
    return jnp.where(sound, llf, jnp.nan), Components(weights, theta.means + shifts, covs)


def _start(uniform: Array, block: Block, index: Array) -> Components:
    """Centres by k-means++ from `uniform` (k,) in even starts, and at random rows in odd ones."""
    (p, _), k = block.values.shape, uniform.shape[0]

    def pick(distance: Array, u: Array) -> tuple[Array, Array]:
        mass = jnp.cumsum(block.weight * jnp.where(index % 2 == 0, distance, distance > 0))
        centre = block.values[:, (mass <= u * mass[-1]).sum()]
        return jnp.minimum(distance, ((block.values - centre[:, None]) ** 2).sum(0)), centre

    _, centres = lax.scan(pick, jnp.full_like(block.weight, 1e6), uniform)
    return Components(jnp.full(k, 1 / k), centres, jnp.broadcast_to(jnp.eye(p) / k, (k, p, p)))


@jax.jit
def membership(components: Components, x: Array) -> Array:
    """Each row's probability (n, k) of belonging to each component, given its observed values."""
    incomplete = rows.incomplete_columns(None, x.shape[1])
    block, scale = rows.as_block(x.T, incomplete), jnp.sqrt(jnp.diagonal(components.covs[0]))
    scaled = Components(components.weights, components.means / scale, components.covs / jnp.outer(scale, scale))
    share = _expect(scaled, block._replace(values=block.values / scale[:, None]), incomplete)[1]
    return jnp.where(block.weight[:, None] > 0, share.T, components.weights)


@partial(jax.jit, static_argnames=("k", "starts", "max_iterations", "standard_errors"))
def mixture_em(
    key: Array,
    x: Array,
    k: int,
    incomplete: Array | None = None,
    *,
    starts: int = 10,
    start: Components | None = None,
    tolerance: ArrayLike = 1e-9,
    max_iterations: int = 2000,
    standard_errors: bool = True,
) -> MixtureEM:
    """Fit `k` components to `x` (n, p), which may hold NaN, from `starts` random starts.

    A given `start` replaces the random ones, and its order of components is kept.
    """
    n, p = x.shape
    incomplete = rows.incomplete_columns(incomplete, p)
    columns, scaling = standardise(x.T)
    block = rows.as_block(columns, incomplete)
    step = partial(_step, block=block, incomplete=incomplete)
    at_once = max(1, WORK_CELLS // (n * k * (p + len(incomplete) ** 2)))

    units = jnp.outer(scaling.scale, scaling.scale)

    def run(first: Components) -> EMResult:
        return run_em(step, first, tolerance=tolerance, max_iterations=max_iterations)

    if start is None:
        uniform = jax.random.uniform(key, (starts, k))
        firsts = lax.map(lambda a: _start(a[0], block, a[1]), (uniform, jnp.arange(starts)))
    else:
        means = (start.means - scaling.centre) / scaling.scale
        firsts = Components(start.weights[None], means[None], start.covs[None] / units)
    runs = map_in_batches(run, firsts, at_once)
    start_llf = jnp.where(runs.status == Status.NOT_IDENTIFIED, jnp.nan, runs.llf)
    # Among starts that reach the same maximum, prefer one that converged.
    winner = jnp.nanargmax(start_llf - 1e-6 * runs.status)
    best = jax.tree.map(lambda a: a[winner], runs)
    order = jnp.argsort(best.params.means[:, 0]) if start is None else jnp.arange(k)
    theta = jax.tree.map(lambda a: a[order], best.params)
    seen = (~jnp.isnan(columns)).astype(float)
    status = require(scaling.varies.all() & (seen @ seen.T > 0).all(), Status.NOT_IDENTIFIED, best.status)

    def restore(theta: Components) -> Components:
        return Components(theta.weights, scaling.centre + scaling.scale * theta.means, theta.covs * units)

    cov_params = rate = None
    if standard_errors:
        # The EM map's Jacobian is J = I - inv(complete information) (observed information), at a maximum.
        free, complete = pack(theta)[1:], _complete_cov(theta, block.weight.sum())

        def derivative(direction: Array) -> Array:
            return jax.jvp(lambda v: pack(step(_unpack(v, k, p))[1])[1:], (free,), (direction,))[1]

        em_map = map_in_batches(derivative, jnp.eye(free.size), at_once).T
        middle = complete - em_map @ complete
        inverse, logdet = linalg.inverse((middle + middle.T) / 2)
        outer = jax.jacfwd(lambda v: pack(restore(_unpack(v, k, p))))(free) @ complete
        cov_params = jnp.where(jnp.isfinite(logdet), outer @ inverse @ outer.T, jnp.nan)
        rate = linalg.dominant_eigenvalue(em_map)
        status = require(jnp.isfinite(logdet) | (status > 0), Status.NOT_IDENTIFIED, status)
    # A handful of rows that happen to lie close together also make a maximum, but a spurious one.
    status = require((theta.weights * block.weight.sum() >= 5 * (p + 1)).all() | (k == 1), Status.UNRELIABLE, status)
    shift = seen.sum(1) @ jnp.log(scaling.scale)
    return MixtureEM(
        restore(theta),
        cov_params,
        rate,
        best.llf - shift,
        best.trace - shift,
        best.iterations,
        start_llf - shift,
        status,
    )
