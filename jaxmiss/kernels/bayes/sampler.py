"""The Gibbs sampler: one sweep through the blocks that the model has, in a ``lax.scan``, with chains under vmap.

1. The rows' missing covariates and their model (`gaps`).
2. The weights, s and the tail parameter (`errors`). A row without a response has weight zero.
3. The horseshoe's scales, and sigma (`coefficients`). Then the missing covariates that groups share.
4. For each latent effect in turn (`groups`, `processes`): the coefficients with that effect integrated out, then the
   effect. Without any, just the coefficients.

The first sweeps of the warm-up use a Cauchy fit's weights, which carry a chain from the median to a robust fit.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmiss.kernels.bayes import coefficients, diagnostics, errors, gaps, groups, processes
from jaxmiss.kernels.bayes.noise import Noise, with_noise
from jaxmiss.kernels.bayes.problem import DEFAULT_PRIORS, Conditions, Data, Model, Priors, Standard, standardise
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.status import Status, require

ROBUST_SWEEPS = 60


class Problem(NamedTuple):
    """Everything that the sweeps read and never change."""

    data: Standard
    priors: Priors
    groups: tuple[groups.Layout, ...]
    sites: tuple[tuple[Array, Array], ...]  # each process's index and geometry
    gaps: gaps.Layout | None


class State(NamedTuple):
    beta: Array
    variance: Array
    variance_prior: tuple[Array, Array]
    fitted: Array  # (n,)
    errors: errors.Errors
    shrinkage: coefficients.Shrinkage
    groups: tuple[groups.Effects, ...]
    processes: tuple[processes.Process, ...]
    gaps: gaps.Gaps | None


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


Tiers = tuple[gaps.Tier, gaps.GroupTier | None]
Regressors = tuple[Array, list[groups.Layout]]  # the standardised model matrix, and the groups' layouts


def _rebuilt(model: Model, problem: Problem, x: Array, codes: Array) -> Regressors:
    """The regressors for completed covariates."""
    assert model.covariates is not None and problem.gaps is not None
    raw, layouts = gaps.matrix(model.covariates, problem.gaps, x, codes), []
    for grouping, layout in zip(model.groups, problem.groups, strict=True):
        z = layout.z
        for j, source in enumerate(grouping.sources):
            if source >= 0:
                z = z.at[j].set(raw[source] * layout.transform[j, j] + (j > 0) * layout.transform[0, j])
        layouts.append(layout._replace(z=z))
    return linalg.transform(problem.data.transform.T, raw), layouts


def _effects(problem: Problem, layouts: list[groups.Layout], state: State) -> list[Array]:
    """What each grouping, then each process, adds to the rows."""
    smooth = [process.values[index] for (index, _), process in zip(problem.sites, state.processes, strict=True)]
    return [*map(groups.contribution, layouts, state.groups), *smooth]


def _fitted(problem: Problem, regressors: Regressors, state: State) -> Array:
    return sum(_effects(problem, regressors[1], state), state.beta @ regressors[0])


def _tiers(model: Model, problem: Problem) -> Tiers | None:
    if model.covariates is None or problem.gaps is None:
        return None
    rows, shared = gaps.Tier(model.covariates, problem.gaps, model.shared), model.shared
    if shared is None:
        return rows, None
    index, size = problem.groups[shared.grouping].of_row, model.groups[shared.grouping].size
    return rows, gaps.GroupTier(model.covariates, problem.gaps, shared, index, size)


def _draw_gaps(
    noise: Noise, model: Model, problem: Problem, tiers: Tiers, state: State, of_groups: bool
) -> tuple[State, Regressors]:
    """The rows' covariates, or the groups'. After the groups', their effects are stale until drawn again."""
    assert state.gaps is not None
    precision = problem.data.seen * state.errors.weight / state.variance

    def misfit(x: Array, codes: Array) -> Array:
        return problem.data.y - _fitted(problem, _rebuilt(model, problem, x, codes), state)

    def marginal(x: Array, codes: Array) -> Array:
        assert model.shared is not None
        layout, effects = (
            _rebuilt(model, problem, x, codes)[1][model.shared.grouping],
            state.groups[model.shared.grouping],
        )
        return groups.log_marginal(layout, effects, precision, misfit(x, codes) + groups.contribution(layout, effects))

    if of_groups and tiers[1] is not None:
        drawn = gaps.update_groups(noise, tiers[0], tiers[1], state.gaps, marginal)
    else:
        drawn = gaps.update_rows(noise, tiers[0], state.gaps, misfit, precision, model.linear_in_gaps)
    regressors = linalg.materialise(_rebuilt(model, problem, drawn.x, drawn.codes))
    return state._replace(gaps=drawn, fitted=_fitted(problem, regressors, state)), regressors


def _variance_prior(model: Model, problem: Problem, state: State) -> tuple[Array, Array]:
    """The shape and rate of sigma^2's distribution given everything but the response."""
    shape, rate = state.variance_prior
    if model.prior != "horseshoe":
        return shape, rate
    which, scales = coefficients.shrunk(model, problem.data.free), state.shrinkage
    return shape + which.sum() / 2, rate + which @ (state.beta**2 / scales.local) / (2 * scales.overall)


def _draw_scales(noise: Noise, model: Model, problem: Problem, state: State, squares: Array) -> State:
    """The horseshoe's scales, and sigma^2 given the weighted sum of squared residuals."""
    prior = coefficients.variance_prior(problem.priors, state.variance, noise.exponential())
    state = state._replace(variance_prior=prior)
    if model.prior == "horseshoe":
        which = coefficients.shrunk(model, problem.data.free)
        scales = coefficients.update_shrinkage(noise, state.shrinkage, state.beta, state.variance, which)
        state = state._replace(shrinkage=scales)
    shape, rate = _variance_prior(model, problem, state)
    variance = (rate + squares / 2) / noise.gamma((shape + problem.data.n / 2)[None])[0]
    return state._replace(variance=jnp.maximum(variance, problem.data.least_variance))


def _draw_means(
    noise: Noise, model: Model, problem: Problem, state: State, regressors: Regressors, relax: Array, gain: Array
) -> State:
    """The coefficients and the latent effects."""
    data, (matrix, layouts) = problem.data, regressors
    residual, weight = data.seen * (data.y - state.fitted), data.seen * state.errors.weight

    def move(state: State, gram: Array, correlation: Array | float) -> tuple[State, Array]:
        """New coefficients, and the combination of the columns that is now the residual."""
        normals = noise.normal(len(state.beta))

        def given(scales: coefficients.Shrinkage) -> coefficients.Conditional:
            prior = coefficients.prior_precision(model, problem.priors, scales, state.variance, data.free)
            return coefficients.conditional(normals, gram, prior, state.beta)

        if model.prior == "horseshoe":
            scales, found, moved = coefficients.move_overall(noise, state.shrinkage, given)
            state, change = state._replace(shrinkage=scales), found.change(~moved * correlation)
        else:
            change = given(state.shrinkage).change(correlation)
        return state._replace(beta=state.beta + change), jnp.append(-change, 1.0)

    effects, grouped, smooth = _effects(problem, layouts, state), list(state.groups), list(state.processes)
    if not effects:
        state = move(state, coefficients.cross_products(matrix, weight, residual) / state.variance, relax)[0]
    first = model.shared.grouping if model.shared else 0
    for j in sorted(range(len(effects)), key=lambda j: j != first):
        # Filling a spare row is much faster than concatenating under vmap.
        columns = jnp.pad(matrix, ((0, 1), (0, 0))).at[-1].set(residual + data.seen * effects[j])
        columns, i = linalg.materialise(columns), j - len(grouped)
        given = Conditions(columns, weight, state.variance, _variance_prior(model, problem, state), data)
        if i < 0:
            gram, draw_groups = groups.collapse(noise, model.groups[j], layouts[j], grouped[j], given)
            state, combination = move(state, gram, relax * (j == first))
            grouped[j] = draw_groups(combination)
            effects[j] = groups.contribution(layouts[j], grouped[j])
        else:
            kind, (index, geometry) = model.processes[i], problem.sites[i]
            gram, variance, draw = processes.collapse(noise, kind, index, geometry, smooth[i], given, gain)
            state, combination = move(state._replace(variance=variance), gram, relax * (j == first))
            smooth[i] = draw(combination)
            effects[j] = smooth[i].values[index]
        residual = data.seen * (combination @ columns - effects[j])
    for pair in model.nested:
        grouped = groups.exchange(noise, pair, problem.groups, grouped)
    return state._replace(fitted=sum(effects, state.beta @ matrix), groups=tuple(grouped), processes=tuple(smooth))


def _sweep(
    noise: Noise, model: Model, problem: Problem, tiers: Tiers | None, state: State, at: Array, warmup: Array
) -> State:
    data, robust = problem.data, at < jnp.minimum(ROBUST_SWEEPS, warmup // 2)
    regressors = data.x, list(problem.groups)
    if tiers and state.gaps and state.gaps.thetas[0]:
        state, regressors = _draw_gaps(noise, model, problem, tiers, state, False)
    residual = data.seen * (data.y - state.fitted)
    rows = errors.update(
        noise, model, problem.priors, state.errors, residual / jnp.sqrt(state.variance), data.seen, robust
    )
    state = _draw_scales(noise, model, problem, state._replace(errors=rows), (rows.weight * residual) @ residual)
    if tiers and model.shared:
        state, regressors = _draw_gaps(noise, model, problem, tiers, state, True)
    gain = (at < warmup) * jnp.minimum(1.0, 3 / jnp.sqrt(at + 1.0))
    return _draw_means(noise, model, problem, state, regressors, ~robust * errors.relaxation(model, rows), gain)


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
            gaps.start(tiers) if (tiers := _tiers(model, problem)) else None,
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
    tiers = _tiers(model, problem)

    def sweep(chain: Chain, at: Array) -> tuple[Chain, Parameters]:
        key, state = with_noise(
            lambda noise: _sweep(noise, model, problem, tiers, chain.state, at, counted[0]), chain.key
        )
        counts = (at >= counted[0]) & (at < counted[1])
        totals = jax.tree.map(lambda a, b: a + jnp.where(counts, b, 0.0), chain.totals, latent(problem, state))
        return Chain(key, state, totals), parameters(problem, state)

    def round_(chain: Chain, numbers: Array) -> tuple[Chain, tuple[Parameters, Snapshot]]:
        chain, draws = lax.scan(sweep, chain, numbers)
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
