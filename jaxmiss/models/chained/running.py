"""Running the chains on every core, in rounds until they have settled."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.batch.replicates import over_items, stream
from jaxmiss.kernels.missing.chained.chain import Chain, run_chain
from jaxmiss.kernels.missing.chained.plan import Plan
from jaxmiss.models.chained.convergence import drifting
from jaxmiss.models.chained.problem import Problem
from jaxmiss.models.pooling.imputations import check_draws
from jaxmiss.report.progress import long_work
from jaxmiss.tables.frames import pad_rows

ROUND, MOST_ROUNDS = 10, 10
HASTY_WORK = 4e6  # cells of the table times visits in one chain, too few to repay optimising


@dataclass(frozen=True)
class _Round:
    """A chain from the values `start` in the `cells` of the flattened table, of which only those are kept."""

    plan: Plan

    def __call__(self, key: Array, start: Array, shared: Any) -> Chain:
        settings, table, cells = shared
        given = jnp.full(table.x.size, jnp.nan).at[cells].set(start, mode="drop").reshape(table.x.shape)
        chain = run_chain(key, self.plan, settings, table, given)
        return chain._replace(values=chain.values.ravel().at[cells].get(mode="clip"))


class Chains(NamedTuple):
    draws: np.ndarray  # (m, gaps), column by column
    trace: np.ndarray  # (m, iterations, 3, p)
    events: np.ndarray  # (m, iterations, visits)
    involved: np.ndarray  # (visits, p): the predictors behind the events


class Effort(NamedTuple):
    m: int
    iterations: int | None
    donors: int
    seed: int
    progress: bool | None


def _padded(draws: np.ndarray, index: int) -> np.ndarray:
    return pad_rows(draws[index])


def run(problem: Problem, effort: Effort, start: np.ndarray | None = None, rounds: int = MOST_ROUNDS) -> Chains:
    """Without `effort.iterations`, up to `rounds` of ten sweeps. `start` (m, gaps) may hold NaN."""
    m, (p, _), (columns, rows) = effort.m, problem.x.shape, np.nonzero(problem.gap)
    check_draws(m, len(rows) + 4 * p * (effort.iterations or ROUND))  # with the traces
    draws = np.full((m, len(rows)), np.nan) if start is None else start
    if not problem.visits:
        return Chains(draws, np.empty((m, 0, 3, p)), np.empty((m, 0, 0), int), np.empty((0, p), bool))
    plan, settings, table = problem.arrays(effort.iterations or ROUND, effort.donors)
    cells = pad_rows(columns * table.x.shape[1] + rows, table.x.size)
    size = table.x.shape[1] * (len(settings.owner) + p)
    work = size * len(problem.visits) * plan.iterations
    traces, events, involved = [], [], np.zeros(settings.visits.predictors.shape, bool)
    for number in range(1 if effort.iterations else rounds):
        label = f"Sweeps {number * plan.iterations + 1}-{(number + 1) * plan.iterations}"
        key = stream("mice", effort.seed, number, problem.n > problem.trained)
        starts, shared = partial(_padded, draws), (settings, table, cells)
        with long_work(label, m, effort.progress) as advance:
            chain = over_items(_Round(plan), starts, shared, m, key, 32 * size, advance, work < HASTY_WORK)
        draws, involved = chain.values[:, : len(rows)], involved | chain.involved.any(0)
        traces.append(chain.trace)
        events.append(chain.events)
        if not drifting(np.concatenate(traces, 1))[problem.wanted].any():
            break
    owners = settings.owner[:, None] == np.arange(p)
    return Chains(draws, np.concatenate(traces, 1), np.concatenate(events, 1), involved @ owners)
