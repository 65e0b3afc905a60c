"""Profile-likelihood intervals for a linear mixed model's variance components."""

from functools import cache
from typing import Any

import jax
import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri

from jaxmiss.batch.effort import call
from jaxmiss.kernels.mixed.components import pulled
from jaxmiss.models.mixed.problem import Estimate, Problem

DOUBLINGS = 30


def _limit(problem: Problem, estimate: Estimate, rows: Any, index: int, step: float, critical: float) -> float:
    """The component's value where the root of the deviance reaches `critical`, or else the end of its range.

    A spring pulls it ever more `step`s from its estimate. NaN if a search fails.
    """
    model, fit, centre = problem.layout.model, estimate.fit, float(estimate.components[index])
    starts, variance = {0.0: np.append(fit.theta, np.log(fit.variance))}, problem.component_names[index][0] == "v"

    flattens = step > 0 if variance else centre * step < 0 and abs(centre) > 0.9  # away from an edge; a softer spring

    @cache
    def visit(reach: float) -> tuple[float, float]:
        start = starts[max(known for known in starts if known <= reach)].copy()
        # A factor of zero is a stationary point whatever the pull, so no search may start there.
        start[:-1] += 0.05 * (model.is_pivot & (np.abs(start[:-1]) < 1e-3))
        slack = abs(step) * max(0.5, 0.1 * reach * flattens)
        arguments = problem.units, np.float64(estimate.reml), start, np.int64(index), centre + reach * step, slack
        starts[reach], value, llf, converged = call(pulled, model, rows, *arguments, hasty=problem.layout.cells < 1e5)
        excess = np.sqrt(2 * max(0.0, fit.llf - llf)) - critical if converged else np.nan
        return float(value), excess * (abs(excess) > 1e-6)  # a zero ends the search

    low, last = 0.0, np.inf
    for high in 1.3 * critical * 2.0 ** np.arange(DOUBLINGS):  # a quadratic profile would take 1.25
        value, excess = visit(high)
        if not excess <= 0:
            try:
                return visit(brentq(lambda r: visit(r)[1] if r else -critical, low, high, xtol=1e-5, rtol=1e-5))[0]
            except ValueError:  # a search failed
                return np.nan
        if abs(value - last) < 1e-8 * abs(step):
            return 0.0 if variance else round(value, 6)
        low, last = high, value
    return np.sign(step) * np.inf


def intervals(problem: Problem, estimate: Estimate, alpha: float, wanted: list[str]) -> np.ndarray:
    """The limits (wanted, 2) of these components."""
    names, rows, critical = problem.component_names, jax.device_put(problem.layout.rows), ndtri(1 - alpha / 2)
    floors, owners = np.zeros(len(names)), list[tuple[int, ...]]()
    for j, basis in zip(problem.layout.order, problem.units.effects, strict=True):
        first, (a, b) = len(owners), np.triu_indices(len(basis), 1)
        owners += [*[()] * len(basis), *zip((first + a).tolist(), (first + b).tolist(), strict=True)]
        # About the smallest variance that the data could detect, for one that is estimated as zero.
        detectable = estimate.fit.variance * np.sqrt(problem.data.terms[j].grouping.count) / problem.data.n
        floors[first : len(owners)] = [*detectable * (basis**2).sum(1), *[0.05] * len(a)]

    @cache
    def limit(index: int, side: int) -> float:
        # A correlation can be anything where one of its variances can be zero.
        if index < len(owners) and any(limit(owner, -1) == 0 for owner in owners[index]):
            return side
        size = np.fmax(estimate.errors[index], floors[index])
        size = size if names[index].startswith("var") else np.clip(size, 1e-6, 0.2)
        return _limit(problem, estimate, rows, index, side * size, critical)

    return np.array([[limit(names.index(name), side) for side in (-1, 1)] for name in wanted], float)
