"""One Gibbs sweep, through the blocks that the model has.

1. The rows' missing covariates and their model (`gaps`).
2. The weights, s and the tail parameter (`errors`). A row without a response has weight zero.
3. The horseshoe's scales, and sigma (`coefficients`). Then the missing covariates that groups share.
4. For each latent effect in turn (`groups`, `processes`): the coefficients with that effect integrated out, then the
   effect. Without any, just the coefficients.

The first sweeps of the warm-up use a Cauchy fit's weights, which carry a chain from the median to a robust fit.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmiss.kernels.bayes import coefficients, errors, gaps, groups, processes
from jaxmiss.kernels.bayes.noise import Noise
from jaxmiss.kernels.bayes.problem import Conditions, Model, Priors, Standard
from jaxmiss.kernels.numerics import linalg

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


def covariate_tiers(model: Model, problem: Problem) -> Tiers | None:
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


def sweep(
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
