"""Moves a warmed-up chain to the better of two modes, when a whole group lies far from the others.

Under heavy tails its rows may all be outliers, or its intercept may be large. No Gibbs step crosses between the two,
and a robust start finds the first even where the second has nearly all of the posterior.
"""

from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxmiss.kernels.bayes import eh
from jaxmiss.kernels.bayes.errors import LARGEST, log_student
from jaxmiss.kernels.bayes.groups import DF
from jaxmiss.kernels.bayes.problem import Model
from jaxmiss.kernels.bayes.sweep import Problem, State

NEAREST = 6.0  # in sigmas; the sampler crosses shorter distances itself
FARTHEST = 1e6  # beyond it, integrating the effects out would round the coefficients' precision away


def _log_density(model: Model, state: State, residual: np.ndarray) -> np.ndarray:
    size, errors = np.minimum(np.abs(residual) / np.sqrt(state.variance), LARGEST), state.errors
    if model.errors == "eh":
        return np.asarray(eh.log_density(size, errors.share, errors.tail))
    return np.asarray(log_student(size * size, errors.tail))


def _shifts(model: Model, problem: Problem, state: State, which: int) -> np.ndarray:
    """What to add to each intercept of a grouping: its rows' median residual, or zero."""
    layout, seen = problem.groups[which], problem.data.seen > 0
    group, residual, size = layout.of_row[seen], np.asarray(problem.data.y - state.fitted)[seen], len(layout.informed)
    medians = pd.Series(residual).groupby(group).median().reindex(range(size), fill_value=0.0).to_numpy()
    distance, shifts = np.abs(medians) / np.sqrt(state.variance), np.zeros(size)
    far = np.flatnonzero((distance > NEAREST) & (distance < FARTHEST))
    if not len(far):
        return shifts
    far = far[np.argsort(distance[far])]
    gains = _log_density(model, state, residual - medians[group]) - _log_density(model, state, residual)
    effects = state.groups[which]
    squares = effects.values[0] ** 2 @ layout.informed + effects.cov[0, 0]
    # The rows gain in likelihood. The intercepts' prior, with their variance integrated out, loses.
    cost = (layout.informed.sum() + DF) / 2 * np.log1p(np.cumsum(medians[far] ** 2) / squares)
    chosen = far[: np.argmax(np.r_[0.0, np.bincount(group, gains, size)[far].cumsum() - cost])]
    shifts[chosen] = medians[chosen]
    return shifts


def release(model: Model, problem: Problem, states: Any) -> bool:
    """Give far groups their intercepts where that raises the posterior, in the NumPy `states` of stacked chains.

    Returns whether any moved.
    """
    moved = False
    for chain in range(len(states.variance)):
        state = jax.tree.map(lambda a, chain=chain: a[chain], states)
        for which, (grouping, layout) in enumerate(zip(model.groups, problem.groups, strict=True)):
            if grouping.intercept and (shifts := _shifts(model, problem, state, which)).any():
                state.groups[which].values[0] += shifts
                state.groups[which].cov[0, 0] += shifts @ shifts / layout.informed.sum()
                state.fitted[:] += shifts[layout.of_row]
                moved = True
    return moved
