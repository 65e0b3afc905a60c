"""Simulating from a linear mixed model: new responses, the parametric bootstrap and power."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.batch.replicates import replicate, stream
from jaxmiss.errors import InputError, check_integer, check_seed
from jaxmiss.kernels.mixed.components import Units, components
from jaxmiss.kernels.mixed.draws import draw
from jaxmiss.kernels.mixed.fitting import BATCH_TOLERANCE, fit_lmm
from jaxmiss.kernels.mixed.inference import wald_inference
from jaxmiss.kernels.mixed.model import Model, Rows
from jaxmiss.models.aliasing import kept_places
from jaxmiss.models.bootstrap import MAX_VALUES, Resampler
from jaxmiss.models.mixed.layout import Arrays, Layout, arrange
from jaxmiss.models.mixed.problem import Estimate, Problem
from jaxmiss.tables.formula.grouped import parents

MAX_ROWS = 20_000_000


class Settings(NamedTuple):
    beta: Any
    theta: Any
    variance: Any
    reml: Any
    units: Units
    shift: Any  # (r,) and
    contrasts: Any  # (r, p): the functions of beta that are returned


@dataclass(frozen=True)
class _Draw:
    model: Model

    def __call__(self, key: Array, rows: Rows, settings: Settings) -> Rows:
        return rows._replace(y=draw(key, self.model, rows, *settings[:3]))


@dataclass(frozen=True)
class _Response:
    model: Model

    def __call__(self, key: Array, _: None, shared: tuple[Rows, Settings]) -> Array:
        return _Draw(self.model)(key, *shared).y.reshape(-1)


@dataclass(frozen=True)
class _Refit:
    """The contrasts, and then the variance components or, given `df`, the contrasts' errors and their df."""

    model: Model
    df: str | None = None

    def __call__(self, rows: Rows, settings: Settings) -> tuple[Array, Array]:
        fit = fit_lmm(self.model, rows, settings.reml, tolerance=BATCH_TOLERANCE)
        if self.df is None:
            rest = [components(self.model, settings.units, jnp.append(fit.theta, jnp.log(fit.variance)))]
        else:
            rest = list(wald_inference(self.model, rows, fit, settings.contrasts, self.df))
        return jnp.concatenate([settings.shift + settings.contrasts @ fit.beta, *rest]), fit.status


def _settings(problem: Problem, estimate: Estimate) -> Settings:
    fit, basis = estimate.fit, problem.basis
    return Settings(fit.beta, fit.theta, fit.variance, float(estimate.reml), problem.units, basis.shift, basis.fixed)


def resampler(problem: Problem, estimate: Estimate, of_components: bool = False) -> Resampler:
    layout, keep = problem.layout, problem.keep
    take = keep.sum() + np.arange(len(estimate.components)) if of_components else kept_places(keep)
    settings = _settings(problem, estimate)
    return Resampler(_Refit(layout.model), layout.rows, settings, 0, take, np.nan, layout.cells, _Draw(layout.model))


def simulate(problem: Problem, estimate: Estimate, count: int, seed: int) -> np.ndarray:
    """Responses (rows used, count), with new effects for every group."""
    layout, data = problem.layout, problem.data
    check_integer("n", count, 1, max(1, MAX_VALUES // layout.rows.y.size))
    shared, key = (
        jax.tree.map(np.asarray, (layout.rows, _settings(problem, estimate))),
        stream("bootstrap", check_seed(seed)),
    )
    draws = replicate(_Response(layout.model), shared, count, key, 8 * layout.cells)[:, layout.place]
    return (data.y + problem.basis.scale * (draws - problem.arrays.y)).T


def _resized(problem: Problem, unit: np.ndarray, count: int) -> Layout:
    """The design with `count` groups of `unit`, taken at even steps along those there are, sorted by covariates."""
    arrays = problem.arrays
    sizes, order = np.bincount(unit), np.argsort(unit, kind="stable")
    if count * sizes.mean() > MAX_ROWS:
        raise InputError(f"{count:,} groups would have more than the limit of {MAX_ROWS:,} rows.")
    means = [(np.bincount(unit, values) / sizes).round(10) for values in problem.data.values.values()]
    # The covariates with the fewest values lead the sort, so that arms keep their shares.
    ranked = np.lexsort([sizes, *sorted(means, key=lambda values: -len(np.unique(values)))])
    chosen = ranked[((np.arange(count) + 0.5) * len(sizes) / count).astype(int)]
    copy = np.repeat(np.arange(count), sizes[chosen])
    rows = order[np.arange(len(copy)) + (np.cumsum(sizes)[chosen] - np.cumsum(sizes[chosen]))[copy]]

    def renumbered(codes: np.ndarray) -> np.ndarray:
        nested = parents(codes, unit) is not None
        return np.unique(codes[rows] + nested * copy * (codes.max() + 1), return_inverse=True)[1]

    schedule, weight = arrays.schedule, None if arrays.weight is None else arrays.weight[rows]
    if schedule is not None:
        if parents(schedule.subject, unit) is None:
            raise InputError("Only the subjects, or groups that hold them whole, can change in number.")
        schedule = schedule._replace(
            subject=renumbered(schedule.subject), visit=schedule.visit[rows], arm=schedule.arm[rows]
        )
    z, codes = [z[:, rows] for z in arrays.z], list(map(renumbered, arrays.codes))
    return arrange(Arrays(arrays.x[:, rows], arrays.y[rows], weight, z, codes, schedule))


def pvalues(
    problem: Problem,
    estimate: Estimate,
    contrast: np.ndarray,
    effect: float,
    df: str,
    unit: np.ndarray,
    groups: int,
    count: int,
    seed: int,
) -> np.ndarray:
    """Those of a `contrast` (p,) whose true value is `effect`, in `count` trials. NaN where the fit fails."""
    from scipy.special import stdtr

    old, layout, settings = problem.layout, _resized(problem, unit, groups), _settings(problem, estimate)
    own, theta = contrast @ problem.basis.fixed, layout.model.start.copy()
    theta[layout.model.residual_part] = settings.theta[old.model.residual_part]
    for j, part in zip(layout.order, layout.model.parts, strict=True):
        theta[part] = settings.theta[old.model.parts[old.order.index(j)]]
    # The test depends on the coefficients only through the contrast's true value.
    settings = settings._replace(beta=0 * own, theta=theta, shift=np.array([effect]), contrasts=own[None])
    trials = Resampler(
        _Refit(layout.model, df), layout.rows, settings, 0, np.arange(3), np.nan, layout.cells, _Draw(layout.model)
    )
    value, error, freedom = trials.run(count, seed)[0].T
    return 2 * stdtr(freedom, -np.abs(value / error))
