"""A nonlinear mixed model by SAEM.

The missing data are each group's own parameters psi = M beta + F u, where M holds the group's mean columns. Unlike u,
psi is well known from the group's rows, so that EM is quick. A sweep moves psi by Metropolis-Hastings steps that would
be exact draws if its distribution were the normal one at its mode, and then takes a scoring step in all parameters.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import block_diag
from jax.typing import ArrayLike

from jaxmiss.kernels.em.stochastic import COARSEST, SAEMResult, Sweep, run_saem
from jaxmiss.kernels.integrated.fitting import LARGEST
from jaxmiss.kernels.integrated.nlmm import NLMM, Rows
from jaxmiss.kernels.numerics import linalg, random
from jaxmiss.kernels.numerics.quadrature import adapt
from jaxmiss.kernels.numerics.sums import by_group, take

FEWEST_CHAINS = 100  # over all groups: with fewer, the noise of one sweep can drive a variance to zero
MEMORY = np.array([0.0, 0.0, 0.8, 0.0])  # how much of the last draw each proposal keeps
WIDER = 1.2  # the proposal, against the normal approximation
COOLING = 0.9  # a standard deviation keeps at least this share in one sweep


def chains_for(groups: int) -> int:
    """How many chains each group needs, as a power of two."""
    return 1 << (-(-FEWEST_CHAINS // groups) - 1).bit_length()


@partial(jax.jit, static_argnames=("model", "chains", "max_iterations"))
def fit_nlmm_saem(
    key: Array,
    model: NLMM,
    rows: Rows,
    start: Array,
    tolerance: ArrayLike = 0.1,
    *,
    chains: int = 1,
    max_iterations: int = 2000,
) -> SAEMResult:
    """Run until every parameter's Monte Carlo error is below `tolerance` standard errors."""
    (q, groups), d, p, owner = model.shape(rows), len(start), len(model.fixed), rows.owner
    seen, (spreads, pivots) = 1.0 * (rows.weight > 0), model.roles(d)
    sizes = by_group(seen.sum(0), owner, groups)
    means = by_group((rows.x * seen).sum(1), owner, groups) / jnp.maximum(sizes, 1)
    of_effects = pivots & (np.arange(d) < d - len(model.extras))

    def frame(x: Array) -> tuple[Array, Array, Array]:
        """M beta, F and inv(F)."""
        beta, factors, _ = model.split(x)
        factor = block_diag(*factors)
        centre = (model.belongs()[np.array(model.random)] * beta) @ means
        return centre, factor, linalg.inverse(factor.T @ factor)[0] @ factor.T

    def posterior(local: Any, u: Array) -> Array:
        return by_group(model.log_density(local, rows, take(u, owner)), owner, groups) - (u * u).sum(0) / 2

    def complete(x: Array, psi: Array) -> tuple[Array, ...]:
        """For each chain: the groups' complete-data log-likelihoods, u, and the rows' means and variances."""
        local, (centre, _, inverse) = model.local(x, rows), frame(x)
        u, logdet = inverse @ (psi - centre), jnp.log(jnp.abs(x[of_effects])).sum()
        given = jax.vmap(lambda u: jnp.broadcast_arrays(*model.given(local, rows, take(u, owner))))(u)
        return (jax.vmap(partial(posterior, local))(u) - logdet) * (sizes > 0), u * (sizes > 0), *given

    def sweep(key: Array, state: tuple[Array, Array], x: Array, step: Array) -> Sweep:
        local, (centre, factor, inverse) = model.local(x, rows), frame(x)
        at = adapt(model, local, rows, state[1], owner)
        found = jnp.isfinite(at.mode).all(0)
        mode, root = (
            jnp.where(found, at.mode, 0.0),
            jnp.where(found, linalg.cholesky(at.cov), 0.3 * np.eye(q)[:, :, None]),
        )
        precision = linalg.inverse(linalg.product(root, root.swapaxes(0, 1)))[0] / WIDER**2

        def move(chain: tuple[Array, Array], inputs: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
            (old, level), (memory, normals) = chain, inputs
            new = memory * old + jnp.sqrt(1 - memory**2) * WIDER * (root * normals[:, None, :q]).sum(2)
            excess = jax.vmap(lambda v: posterior(local, mode + v) + (v * linalg.apply(precision, v)).sum(0) / 2)(new)
            accept = excess - level > -(normals[:, q:] ** 2).sum(1) / 2
            return (jnp.where(accept[:, None], new, old), jnp.where(accept, excess, level)), None

        # The first move proposes where the chain stands, to learn its density under the new parameters.
        inputs = np.r_[1.0, MEMORY], linalg.materialise(random.normal(key, (len(MEMORY) + 1, chains, q + 2, groups)))
        first = inverse @ (state[0] - centre) - mode, jnp.full((chains, groups), -jnp.inf)
        psi = centre + factor @ (mode + lax.scan(move, first, inputs)[0][0])

        slopes, (_, _, _, variance) = jax.jacfwd(lambda x: (complete(x, psi),) * 2, has_aux=True)(x)
        scores, du, df, dv = (a.reshape(-1, d) for a in slopes)
        metric = (df.T * (rows.weight / variance).ravel()) @ df + (dv.T * (seen / variance**2 / 2).ravel()) @ dv
        metric += du.T @ du + jnp.diag(chains * (sizes > 0).sum() * of_effects / jnp.where(pivots, x * x, 1.0))
        change = step * linalg.inverse(metric)[0] @ scores.sum(0)
        change = jnp.where(np.arange(d) < p, change / jnp.maximum(jnp.abs(change[:p]).max(), 1), change.clip(-0.5, 0.5))
        moved = jnp.where(pivots, x * jnp.clip(1 + change / x, COOLING, 2.0), x + change)
        information = -jax.hessian(lambda x: complete(x, psi)[0].sum())(x)
        return Sweep((psi, mode), moved, scores.T, information)

    # To the driver, the chains are so many copies of the data, whose standard errors are smaller by their root.
    result = run_saem(
        key,
        sweep,
        (jnp.broadcast_to(frame(start)[0], (chains, q, groups)), jnp.zeros((q, groups))),
        start,
        watch=jnp.eye(d),
        free=jnp.ones(d, bool),
        prior=jnp.zeros((d, d)),
        hopeless=lambda x: (jnp.abs(x * spreads) > LARGEST).any(),
        tolerance=jnp.minimum(tolerance * np.sqrt(chains), COARSEST),
        max_iterations=max_iterations,
    )
    return result._replace(cov=chains * result.cov)
