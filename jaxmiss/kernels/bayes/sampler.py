"""The Gibbs sampler: sweeps in a ``lax.scan``, with chains under vmap, and their draws in the data's units."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmiss.kernels.bayes import coefficients, diagnostics, errors, gaps, groups, processes
from jaxmiss.kernels.bayes.noise import with_noise
from jaxmiss.kernels.bayes.problem import DEFAULT_PRIORS, Data, Model, Priors, standardise
from jaxmiss.kernels.bayes.sweep import Problem, State, covariate_tiers, sweep
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.status import Status, require


class Parameters(NamedTuple):
    """What is kept from every sweep, in the data's units."""

    beta: Array  # (k,)
    sigma: Array
    share: Array  # s
    tail: Array  # gamma, or the degrees of freedom
    shrinkage: Array  # the horseshoe's tau
    covariances: tuple[Array, ...]  # (q, q) per grouping
    processes: tuple[Array, ...]  # per process, its standard deviation and, in space, its range


class Latent(NamedTuple):
    """What is too large to keep from every sweep, in the data's units."""

    outlying: Array  # (n,)
    fitted: Array  # (n,)
    groups: tuple[Array, ...]  # (q, groups) per grouping
    processes: tuple[Array, ...]  # (sites,) per process


class Chain(NamedTuple):
    key: Array  # its raw data
    state: State
    totals: Latent  # over the sweeps that count


class Snapshot(NamedTuple):
    """One sweep's whole draw, for predictions."""

    parameters: Parameters
    groups: tuple[Array, ...]
    processes: tuple[Array, ...]
    covariates: gaps.Kept | None


class Posterior(NamedTuple):
    draws: Parameters  # each with leading axes (chains, draws)
    means: Latent
    snapshots: Snapshot  # each with leading axes (chains, snapshots)
    r_hat: Array  # (k + 1,): of the coefficients and sigma
    ess: Array
    status: Array


def parameters(problem: Problem, state: State) -> Parameters:
    scale = problem.data.scale
    return Parameters(
        scale * problem.data.transform @ state.beta,
        scale * jnp.sqrt(state.variance),
        state.errors.share,
        state.errors.tail,
        jnp.sqrt(state.shrinkage.overall),
        tuple(
            scale**2 * g.transform @ b.cov @ g.transform.T for g, b in zip(problem.groups, state.groups, strict=True)
        ),
        tuple(jnp.exp(process.logs).at[0].multiply(scale) for process in state.processes),
    )


def latent(problem: Problem, state: State) -> Latent:
    scale = problem.data.scale
    return Latent(
        state.errors.outlying,
        scale * state.fitted,
        tuple(
            linalg.transform(scale * g.transform, b.values) for g, b in zip(problem.groups, state.groups, strict=True)
        ),
        tuple(scale * process.values for process in state.processes),
    )


@partial(jax.jit, static_argnames="model")
def prepare(keys: Array, model: Model, data: Data, priors: Priors) -> tuple[Problem, Chain]:
    """The problem, and the start of a chain for each of the raw `keys` (chains, 2). The chains start at different s."""
    standard = standardise(model, data, priors)
    problem = Problem(
        standard,
        jax.tree.map(lambda a: jnp.asarray(a, float), priors),
        tuple(groups.lay_out(g, rows, standard.seen) for g, rows in zip(model.groups, data.groups, strict=True)),
        tuple((s.of_row, processes.geometry(kind, s)) for kind, s in zip(model.processes, data.sites, strict=True)),
        gaps.lay_out(model.covariates, data.covariates, data.state) if model.covariates and data.covariates else None,
    )

    def start(key: Array, share: Array) -> Chain:
        spread, count = standard.spread, standard.n
        state = State(
            standard.start,
            spread**2,
            (jnp.ones(()), jnp.ones(())),
            standard.start @ standard.x,
            errors.start(model, priors, len(standard.y), share),
            coefficients.Shrinkage(jnp.ones_like(standard.start), jnp.ones(())),
            tuple(groups.start(grouping, spread) for grouping in model.groups),
            tuple(processes.start(kind, s, spread, count) for kind, s in zip(model.processes, data.sites, strict=True)),
            gaps.start(tiers) if (tiers := covariate_tiers(model, problem)) else None,
        )
        return Chain(key, state, jax.tree.map(jnp.zeros_like, latent(problem, state)))

    return problem, jax.vmap(start)(keys, jnp.linspace(0.6, 0.0, len(keys) + 2)[1:-1])


@partial(jax.jit, static_argnames=("model", "rounds", "stride"))
def advance(
    model: Model, problem: Problem, chains: Chain, first: ArrayLike, counted: Any, rounds: int, stride: int
) -> tuple[Chain, Parameters, Snapshot]:
    """Run `rounds` times `stride` sweeps, numbered from `first`, with a snapshot after each round.

    The sweeps in the range ``counted = (from, to)`` add to the chains' totals, and those before it are the warm-up.
    """
    tiers = covariate_tiers(model, problem)

    def step(chain: Chain, at: Array) -> tuple[Chain, Parameters]:
        key, state = with_noise(
            lambda noise: sweep(noise, model, problem, tiers, chain.state, at, counted[0]), chain.key
        )
        counts = (at >= counted[0]) & (at < counted[1])
        totals = jax.tree.map(lambda a, b: a + jnp.where(counts, b, 0.0), chain.totals, latent(problem, state))
        return Chain(key, state, totals), parameters(problem, state)

    def round_(chain: Chain, numbers: Array) -> tuple[Chain, tuple[Parameters, Snapshot]]:
        chain, draws = lax.scan(step, chain, numbers)
        last, effects = jax.tree.map(lambda a: a[-1], draws), latent(problem, chain.state)
        covariates = gaps.keep(tiers, chain.state.gaps) if tiers and chain.state.gaps else None
        return chain, (draws, Snapshot(last, effects.groups, effects.processes, covariates))

    numbers = jnp.arange(rounds * stride).reshape(rounds, stride) + first
    chains, (draws, snapshots) = jax.vmap(lambda chain: lax.scan(round_, chain, numbers))(chains)
    return chains, jax.tree.map(lambda a: lax.collapse(a, 1, 3), draws), snapshots


@partial(jax.jit, static_argnames=("model", "chains", "warmup", "draws", "thin"))
def gibbs(
    key: Array,
    model: Model,
    data: Data,
    priors: Priors = DEFAULT_PRIORS,
    *,
    chains: int = 1,
    warmup: int = 500,
    draws: int = 1000,
    thin: int = 0,
) -> Posterior:
    """Sample the posterior, with a snapshot of the latent effects every `thin` draws, or else only at the end.

    The status is that of `diagnostics.status` for the coefficients and log sigma.
    """
    problem, start = prepare(jax.random.key_data(jax.random.split(key, chains)), model, data, priors)
    total, stride = warmup + draws, thin or warmup + draws
    end, kept, snapshots = advance(model, problem, start, 0, (warmup, total), -(-total // stride), stride)
    kept = jax.tree.map(lambda a: a[:, warmup:total], kept)
    snapshots = jax.tree.map(lambda a: a[:, warmup // stride :], snapshots)
    watched = jnp.concatenate([jnp.moveaxis(kept.beta, -1, 0), jnp.log(kept.sigma)[None]])
    r_hat, ess = diagnostics.mixing(watched, jnp)
    status = diagnostics.status(r_hat, ess, chains, jnp.append(problem.data.free, True))
    status = require(problem.data.identified, Status.NOT_IDENTIFIED, status)
    return Posterior(kept, jax.tree.map(lambda a: a.mean(0) / draws, end.totals), snapshots, r_hat, ess, status)
