"""Running the chains until they have mixed, and their draws by name."""

from contextlib import AbstractContextManager, nullcontext
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmiss.batch.devices import core_count, on_cpu
from jaxmiss.batch.effort import call, is_small
from jaxmiss.batch.replicates import stream
from jaxmiss.batch.runner import run_in_order
from jaxmiss.errors import InputError
from jaxmiss.kernels.bayes import diagnostics, sampler
from jaxmiss.kernels.bayes.coefficients import LAPACK_ABOVE
from jaxmiss.kernels.bayes.problem import Priors
from jaxmiss.kernels.numerics.linalg import LAPACK_STACKS_ABOVE
from jaxmiss.models.bayes import far_groups
from jaxmiss.models.bayes.encoding import Encoded
from jaxmiss.report.progress import long_work

LARGE = 8192  # cells of the model matrix
FIRST_DRAWS, MOST_DRAWS = 1000, 10_000
WANTED_R_HAT, WANTED_ESS = 1.01, 400
SNAPSHOT_VALUES = 20_000_000
MAX_VALUES = 100_000_000


class Mixing(NamedTuple):
    """Per parameter; NaN for one that never moves."""

    r_hat: np.ndarray
    ess: np.ndarray
    ess_tail: np.ndarray


class Run(NamedTuple):
    draws: dict[str, np.ndarray]  # (chains, draws) for each component
    beta: np.ndarray  # (chains, draws, k)
    mixing: Mixing  # of the coefficients, then the components
    means: Any  # a `sampler.Latent`
    snapshots: Any  # a `sampler.Snapshot` with one leading axis
    basis: Any  # of the covariates' model


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    from scipy.special import ndtri

    _, place, counts = np.unique(draws.ravel(), return_inverse=True, return_counts=True)
    ranks = counts.cumsum() - (counts - 1) / 2
    return ndtri((ranks - 3 / 8) / (draws.size + 1 / 4))[place].reshape(draws.shape)


def mixing(series: list[np.ndarray]) -> Mixing:
    """Rank-normalised R-hat and the bulk and tail effective sample sizes, of draws (chains, draws)."""
    found = []
    with np.errstate(all="ignore"):
        for draws in series:
            halves = diagnostics.split(draws, np)
            low, middle, high = np.quantile(draws, [0.05, 0.5, 0.95])
            views = [_normal_scores(halves), _normal_scores(np.abs(halves - middle)), halves <= low, halves <= high]
            r_hat, ess = diagnostics.of_halves(np.stack(views), np)
            found.append((np.fmax(*r_hat[:2]), ess[0], np.fmin(*ess[2:])) if np.ptp(draws) != 0 else (np.nan,) * 3)
    return Mixing(*np.array(found).T)


def components(encoded: Encoded, priors: Priors, drawn: Any) -> dict[str, np.ndarray]:
    """The parameters besides the coefficients, by name."""
    model, named = encoded.model, {"sigma": drawn.sigma}
    if model.errors == "eh" and np.isnan(priors.fixed_share):
        named["s"] = drawn.share
    if model.estimate_tail:
        named["gamma" if model.errors == "eh" else "df"] = drawn.tail
    if model.prior == "horseshoe":
        named["shrinkage"] = drawn.shrinkage
    for factor, cov in zip(encoded.factors, getattr(drawn, "covariances", ()), strict=True):
        sd, group, names = np.sqrt(np.einsum("...ii->...i", cov)), factor.grouping.name, factor.names
        named |= {f"sd[{group}: {name}]": sd[..., j] for j, name in enumerate(names)}
        for i, j in zip(*np.nonzero(np.triu(np.equal.outer(factor.blocks, factor.blocks), 1)), strict=True):
            named[f"cor[{group}: {names[i]}, {names[j]}]"] = cov[..., i, j] / (sd[..., i] * sd[..., j])
    for place, own in zip(encoded.places, getattr(drawn, "processes", ()), strict=True):
        if place.kind == "level":
            named["sd[level]"] = own[..., 0]
        else:
            named |= {"sd[spatial]": own[..., 0], "range[spatial]": own[..., 1] * place.unit}
    return named


def _joined(parts: list[Any], axis: int) -> Any:
    return jax.tree.map(lambda *a: np.concatenate(a, axis), *parts)


def _stride(encoded: Encoded, chains: int) -> int:
    """Sweeps between snapshots: as few as memory allows."""
    size = len(encoded.terms) + sum(g.size * len(g.blocks) for g in encoded.model.groups)
    size += sum(place.count for place in encoded.places)
    return next((s for s in (5, 10, 25) if size * chains * FIRST_DRAWS // s <= SNAPSHOT_VALUES), 50)


class _Chains:
    """Runs the chains a segment at a time, so that any length of run compiles once and Ctrl-C is heard.

    An accelerator has all chains under one vmap. A CPU's threads take two each, or one if the problem is large.
    """

    def __init__(self, encoded: Encoded, priors: Priors, seed: int, chains: int, warmup: int, most: int) -> None:
        self.model, data = encoded.model, encoded.data
        self.lapack = len(data.x) > LAPACK_ABOVE or any(kind != "level" for kind in self.model.processes)
        apart = on_cpu() and (self.lapack or data.x.size > LARGE)
        keys = np.stack([stream("bayes", seed, chain) for chain in range(chains)])
        problem, start = call(sampler.prepare, keys, self.model, data, priors, hasty=is_small(data.x.T))
        self.problem = jax.device_put(problem)
        lanes = 1 if apart else 2 if on_cpu() and chains % 2 == 0 else chains
        self.states = [jax.tree.map(itemgetter(slice(j, j + lanes)), start) for j in range(0, chains, lanes)]
        # Stacks of this many gaps go to batched LAPACK, which must not run in two threads.
        self.workers = 1 if data.covariates and len(data.covariates.x) > LAPACK_STACKS_ABOVE else core_count()
        self.segment, self.stride = 50 if apart else 250, _stride(encoded, chains)
        # The warm-up is lengthened to whole segments, so that each segment is either dropped or kept.
        self.done, self.first = 0, -(-warmup // self.segment) * self.segment
        self.counted = np.array([self.first, self.first + most])
        self.kept: list[Any] = []
        self.snapshots: list[Any] = []
        self.spacing = 1

    def _advance(self, state: sampler.Chain) -> Any:
        lengths = np.int64(self.done), self.counted, self.segment // self.stride, self.stride
        return call(sampler.advance, self.model, self.problem, state, *lengths)

    def _limits(self) -> AbstractContextManager[Any]:
        """LAPACK's own threads spin while they wait for a core, which is ruinous when there is none to spare."""
        if not self.lapack:
            return nullcontext()
        import scipy.linalg  # noqa: F401  (loads the library that JAX calls)
        from threadpoolctl import threadpool_limits

        return threadpool_limits(max(1, core_count() // (2 * len(self.states))), "blas")

    def _sweep(self) -> list[Any]:
        """One segment of every chain."""
        results = list(run_in_order(self._advance, self.states, self.workers))
        self.states, self.done = [result[0] for result in results], self.done + self.segment
        return [result[1:] for result in results]

    def warm_up(self, progress: bool | None) -> None:
        """Chains that `far_groups` moves warm up for as long again."""
        length = self.first
        with self._limits(), long_work("Warm-up", length, progress) as advance:
            while self.done < self.first:
                self._sweep()
                advance(self.segment * (self.done <= length))
                if self.done == length and self.model.groups and self.model.errors != "normal":
                    problem, self.states = jax.device_get(self.problem), jax.tree.map(np.array, self.states)
                    moved = [far_groups.release(self.model, problem, chains.state) for chains in self.states]
                    if any(moved):
                        self.first, self.counted = self.first + length, self.counted + length

    def run(self, draws: int, progress: bool | None) -> Any:
        """Go on until there are that many draws, and return their `sampler.Parameters`."""
        with self._limits(), long_work("Draws", self.first + draws - self.done, progress) as advance:
            while (left := self.first + draws - self.done) > 0:
                drawn, snapped = _joined(self._sweep(), 0)
                self.snapshots += [snapped] * (len(self.kept) % self.spacing == 0)
                self.kept.append(drawn)
                advance(min(left, self.segment))
                if len(self.snapshots) * self.segment == 2 * FIRST_DRAWS:  # a long run keeps no more than a short one
                    self.snapshots, self.spacing = self.snapshots[::2], 2 * self.spacing
        return jax.tree.map(lambda a: a[:, :draws], _joined(self.kept, 1))


def sample(
    encoded: Encoded, priors: Priors, seed: int, chains: int, warmup: int, draws: int | None, progress: bool | None
) -> Run:
    """`draws` per chain, or if that is None as many as R-hat and the effective sample size call for."""
    width = len(encoded.terms) + 4 + sum(len(factor.names) ** 2 for factor in encoded.factors)
    if chains * (draws or MOST_DRAWS) * width > MAX_VALUES:
        raise InputError(f"chains x draws x {width} parameters exceeds the limit of {MAX_VALUES:,} values.")
    running, goal = _Chains(encoded, priors, seed, chains, warmup, draws or MOST_DRAWS), draws or FIRST_DRAWS
    running.warm_up(progress)
    while True:
        whole = running.run(goal, progress)
        named = components(encoded, priors, whole)
        found = mixing([*np.moveaxis(whole.beta, -1, 0), *named.values()])
        mixed = not ((found.r_hat > WANTED_R_HAT) | (found.ess < WANTED_ESS)).any()
        if draws or mixed or goal == MOST_DRAWS or not np.isfinite(whole.sigma).all():
            break
        goal = min(MOST_DRAWS, -(-goal * 3 // 500) * 250)
    problem = running.problem
    means = jax.tree.map(lambda a: a.mean(0) / goal, _joined([state.totals for state in running.states], 0))
    flat = jax.tree.map(lambda a: a.reshape(a.shape[0] * a.shape[1], *a.shape[2:]), _joined(running.snapshots, 1))
    # With the snapshots centred on the means of all draws, a prediction agrees with the coefficients shown.
    flat = flat._replace(
        parameters=flat.parameters._replace(beta=_centred(flat.parameters.beta, whole.beta.mean((0, 1)))),
        groups=tuple(map(_centred, flat.groups, means.groups)),
        processes=tuple(map(_centred, flat.processes, means.processes)),
    )
    basis = jax.device_get(problem.gaps.basis) if problem.gaps else None
    return Run(named, whole.beta, found, means, flat, basis)


def _centred(snapshots: np.ndarray, mean: np.ndarray) -> np.ndarray:
    return snapshots - snapshots.mean(0) + mean
