"""Profile-likelihood intervals for a linear mixed model's variance components."""

from functools import cache

import jax
import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri

from jaxmiss.kernels.mixed.components import pulled
from jaxmiss.models.mixed.problem import Estimate, Problem

DOUBLINGS = 40


def _limit(
    problem: Problem, estimate: Estimate, rows: object, index: int, side: int, critical: float, size: float
) -> float:
    """Where the root of the deviance reaches `critical`; infinite if it never does, and NaN if a search fails."""
    model, fit, centre = problem.layout.model, estimate.fit, float(estimate.components[index])
    variance = problem.component_names[index].startswith("var")
    # A factor of zero is a stationary point whatever the pull, so no search may start there.
    starts = {0.0: np.append(fit.theta, np.log(fit.variance))}

    @cache
    def visit(reach: float) -> tuple[float, float]:
        start = starts[max(known for known in starts if known <= reach)].copy()
        start[:-1] += 0.05 * (model.is_pivot & (np.abs(start[:-1]) < 1e-3))
        step = size * reach
        if variance and centre > 0:  # on the log scale, so that the target stays positive
            step = centre * abs(np.expm1(side * np.log1p(step / centre) * (1 if side > 0 else 1.5)))
        target = centre + side * step if variance else float(np.clip(centre + side * step, -1.001, 1.001))
        slack = 0.05 * (target if variance else min(size, max(1 - abs(target), 1e-3)))
        arguments = problem.units, np.float64(estimate.reml), start, index, target, min(slack, 0.2 * step)
        x, value, llf, converged = jax.device_get(pulled(model, rows, *arguments))
        starts[reach] = x
        return float(value), np.sqrt(2 * max(0.0, fit.llf - llf)) - critical if converged else np.nan

    low = 0.0
    for high in critical * 2.0 ** np.arange(DOUBLINGS):
        value, excess = visit(high)
        if np.isnan(excess):
            return np.nan
        if excess > 0:
            try:
                return visit(brentq(lambda r: visit(r)[1] if r else -critical, low, high, xtol=1e-5, rtol=1e-5))[0]
            except ValueError:  # a search in between failed
                return np.nan
        if (side < 0 and value < 1e-7 * centre) if variance else side * value > 1 - 1e-6:
            break
        low = high
    return side * np.inf


def intervals(problem: Problem, estimate: Estimate, alpha: float, wanted: list[str]) -> np.ndarray:
    """The limits (wanted, 2) of these components."""
    names, rows, critical = problem.component_names, jax.device_put(problem.layout.rows), ndtri(1 - alpha / 2)
    sizes, owners, shown = [], [], [problem.data.terms[j] for j in problem.layout.order]
    for term, basis in zip(shown, problem.units.effects, strict=True):
        first, (a, b) = len(sizes), np.triu_indices(len(basis), 1)
        # About the smallest variance that the data could detect, for one that is estimated as zero.
        smallest = estimate.fit.variance * (basis**2).sum(1) * np.sqrt(term.grouping.count) / problem.data.n
        sizes += [*smallest, *[0.05] * len(a)]
        owners += [()] * len(basis) + list(zip(first + a, first + b, strict=True))

    @cache
    def limit(index: int, side: int) -> float:
        variance, random = names[index].startswith("var"), index < len(sizes)
        # A correlation can be anything where one of its variances can be zero.
        if (random and any(limit(owner, -1) == 0 for owner in owners[index])) or (
            variance and side < 0 and estimate.components[index] == 0
        ):
            found = side * np.inf
        else:
            size = np.fmax(estimate.errors[index], sizes[index] if random else 0.0)
            found = _limit(problem, estimate, rows, index, side, critical, size if variance else min(size, 0.3))
        return float(np.clip(found, 0, np.inf) if variance else np.clip(found, -1, 1))

    return np.array([[limit(names.index(name), side) for side in (-1, 1)] for name in wanted])
