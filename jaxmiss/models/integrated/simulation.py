"""Simulating from a generalised or nonlinear mixed model: new responses, the bootstrap and quantile residuals."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.batch.replicates import replicate, stream
from jaxmiss.errors import check_integer, check_seed
from jaxmiss.kernels.integrated.fitting import BATCH_TOLERANCE, RUNGS, STILL, Ladder, fit_integrated, ladder
from jaxmiss.kernels.integrated.model import Model
from jaxmiss.kernels.mixed.components import Units
from jaxmiss.kernels.numerics.quadrature import Rule
from jaxmiss.models.aliasing import kept_places
from jaxmiss.models.bootstrap import MAX_VALUES, Resampler
from jaxmiss.models.integrated.problem import Arranged, Estimate, Problem

SMALLEST_START = 0.2  # of a standard deviation, on the kernel's scale


class Settings(NamedTuple):
    x: Any
    cov: Any
    start: Any
    rule: Rule | Ladder
    prior: Any
    units: Units
    fixed: Any  # (p, p): the user's coefficients from the kernel's


@dataclass(frozen=True)
class _Draw:
    model: Model

    def __call__(self, key: Array, rows: Any, settings: Settings) -> Any:
        return rows._replace(y=self.model.draw(key, settings.x, rows))


@dataclass(frozen=True)
class _Response:
    model: Model

    def __call__(self, key: Array, _: None, shared: tuple[Array, Any]) -> Array:
        return self.model.draw(key, *shared).ravel()


@dataclass(frozen=True)
class _Refit:
    """The coefficients, the variance components, and Pearson's statistic."""

    model: Model

    def __call__(self, rows: Any, settings: Settings) -> tuple[Array, Array]:
        search = settings.start, settings.rule, settings.prior, BATCH_TOLERANCE
        fit = fit_integrated(self.model, rows, *search, cov=settings.cov)
        mean, variance, _ = self.model.moments(fit.x, rows, fit.modes)
        pearson = jnp.where((rows.weight > 0) & (variance > 0), (rows.y - mean) ** 2 / variance, 0.0).sum()
        parts = settings.fixed @ fit.x[: len(settings.fixed)], self.model.components(settings.units, fit.x)
        return jnp.concatenate([*parts, pearson[None]]), fit.status


def _drawing(problem: Problem, model: Any) -> Model:
    return replace(model, binary=True) if getattr(problem, "binary", False) else model


def resampler(problem: Problem, estimate: Estimate, of: str = "coefficients") -> Resampler:
    """The parametric bootstrap `of` the ``"coefficients"``, the ``"components"`` or ``"pearson"``'s statistic."""
    (model, rows, _), fit, keep, p = problem.resampled, estimate.fit, problem.keep, len(problem.basis.fixed)
    takes = {
        "coefficients": kept_places(keep),
        "components": p + np.arange(len(estimate.components)),
        "pearson": np.array([p + len(estimate.components)]),
    }
    # The last rung of the default rules only confirmed the one before.
    nodes = RUNGS[RUNGS.index(fit.nodes) - 1] if 0 < fit.moved < STILL else int(fit.nodes)
    start = np.where(model.roles(len(fit.x))[1] & (np.abs(fit.x) < SMALLEST_START), SMALLEST_START, fit.x)
    rule = ladder(sum(model.terms), nodes, bare=problem.hasty() and not model.differenced)
    settings = Settings(fit.x, fit.cov, start, rule, problem.prior, problem.units, problem.basis.fixed)
    cells = 8 * rows.y.size
    return Resampler(_Refit(model), rows, settings, 0, takes[of], np.nan, cells, _Draw(_drawing(problem, model)))


class Bootstrap(NamedTuple):
    """A `Resampler` of the coefficients that is built on first use."""

    problem: Problem
    estimate: Estimate

    def run(self, count: int, seed: int, progress: bool | None) -> tuple[np.ndarray, int]:
        return resampler(self.problem, self.estimate).run(count, seed, progress)


def responses(problem: Problem, arranged: Arranged, estimate: Estimate, count: int, seed: int) -> np.ndarray:
    """(rows, count), with new effects for every group."""
    model, rows, stacks = arranged
    check_integer("n", count, 1, max(1, MAX_VALUES // rows.y.size))
    shared, key = jax.tree.map(np.asarray, (estimate.fit.x, rows)), stream("bootstrap", check_seed(seed))
    return replicate(_Response(_drawing(problem, model)), shared, count, key, 64 * rows.y.size)[:, stacks.place].T


def quantiles(values: np.ndarray, discrete: bool, seed: int) -> np.ndarray:
    """Where each of `values` (rows, data sets) lies among those of its row, from 0 to 1, with ties broken at random."""
    rng = np.random.default_rng(seed)
    order, ranks = np.argsort(values + discrete * rng.random(values.shape), 1), np.empty(values.shape)
    np.put_along_axis(ranks, order, np.arange(values.shape[1]), 1)
    return (ranks + rng.random(values.shape)) / values.shape[1]
