"""The imputation model as the kernels' arrays, and the kernels run over its refits and draws."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.batch.effort import call
from jaxmiss.batch.replicates import replicate, stream
from jaxmiss.errors import InputError, listing
from jaxmiss.kernels.mixed.structures import Residual
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.kernels.trials import refits, strategies
from jaxmiss.kernels.trials.refits import Mmrm, Moments, Parameters
from jaxmiss.models.mixed.dataset import Dataset
from jaxmiss.models.mixed.problem import Estimate, Problem
from jaxmiss.models.trials.grid import padded
from jaxmiss.models.trials.trial import Trial
from jaxmiss.tables.formula.model_frame import independent

MAX_CELLS = 200_000_000
HASTY_CELLS = 2_000_000  # over all refits, below which they take less time than optimising their code would


def _packed(parameters: Parameters) -> Array:
    return jnp.append(parameters.beta, parameters.cov)


def _unpacked(model: Mmrm, item: Array) -> Parameters:
    p, length, _ = model.x.shape
    return Parameters(item[:p], item[p:].reshape(length, length, -1))


@dataclass(frozen=True)
class _Without:
    structure: Residual

    def __call__(self, key: Array, subject: Array, shared: tuple[Mmrm, Moments]) -> tuple[Array, Array]:
        parameters, status = refits.without(self.structure, *shared, subject)
        return _packed(parameters), status


@dataclass(frozen=True)
class _Draw:
    structure: Residual

    def __call__(self, key: Array, _: Array, shared: tuple[Mmrm, Moments]) -> tuple[Array, Array]:
        parameters, accepted = refits.posterior_draw(key, self.structure, *shared)
        return _packed(parameters), accepted


def _projected(key: Array, item: Array, shared: tuple[Any, ...]) -> tuple[Array, Array]:
    model, events, visit, sums = shared
    return strategies.projected(model, events, _unpacked(model, item[1:]), visit, sums, item[0].astype(int))


def _drawn(key: Array, item: Array, shared: tuple[Any, ...]) -> Array:
    model, events, visit = shared
    return strategies.complete(model, events, _unpacked(model, item), visit, key)


def _expected(key: Array, item: Array, shared: tuple[Any, ...]) -> Array:
    model, events, visit = shared
    return strategies.complete(model, events, _unpacked(model, item), visit)


def _run(kernel: Any, shared: Any, items: np.ndarray, cells: int, *identity: Any) -> Any:
    hasty = len(items) * cells < HASTY_CELLS
    return replicate(kernel, shared, len(items), stream("sensitivity", *identity), 8 * cells, items, hasty)


def _groups(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct columns of `keys` (k, N), padded, and each subject's. The padding's key is all zeros."""
    keys = np.ascontiguousarray(np.vstack([padded(keys).T, np.zeros(len(keys))]), np.int16)
    _, first, group = np.unique(keys.view(f"V{2 * keys.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    step = max(16, (1 << len(first).bit_length()) // 8)
    return padded(keys[first].T.astype(np.int32), -(-len(first) // step) * step), group[:-1].astype(np.int32)


def _features(columns: np.ndarray) -> np.ndarray:
    """A basis (r, N), orthonormal in the mean, of a constant and the `columns` (..., N)."""
    n = columns.shape[-1]
    distinct = {row.tobytes(): row for row in (np.ones(n), *columns.reshape(-1, n) + 0.0) if row.any()}
    candidates = np.array(list(distinct.values()))
    return np.linalg.qr(candidates[independent(candidates)].T)[0].T * np.sqrt(n)


def _fitted(trial: Trial, used: np.ndarray) -> tuple[Problem, Estimate]:
    """The user's fit if it has just the outcomes `used`, and otherwise the same model fitted to those."""
    fit, grid = trial.fit, trial.grid
    if np.array_equal(np.sort(grid.row[used]), np.flatnonzero(fit._problem.data.used)):
        return fit._problem, fit._estimate
    context = "Without the outcomes after reference-based events,"
    if not used.any(1).all():
        raise InputError(f"{context} none is left at {grid.named(*grid.visits[~used.any(1)])}.")
    problem = Problem(Dataset(trial.formula, trial.own, np.where(used, grid.y, np.nan).ravel(), None))
    estimate = problem.fit(fit.reml, "profiled", 200)
    if estimate.fit.status > Status.UNRELIABLE:
        status = Status(int(estimate.fit.status)).label
        raise InputError(f"{context} the MMRM has status {status}. Choose a simpler covariance.")
    return problem, estimate


class Imputer:
    """The MMRM of the outcomes `used` (L, N). An outcome is `base` plus `scale` times the kernels' value."""

    def __init__(self, trial: Trial, used: np.ndarray) -> None:
        (problem, estimate), shape = _fitted(trial, used), used.shape
        data, basis, fit, self.trial, self.used = problem.data, problem.basis, estimate.fit, trial, used
        assert data.visits is not None
        self.structure, self.scale, self.status = data.visits.schedule.structure, basis.scale, Status(int(fit.status))
        frames = trial.own, trial.switched
        encoded = [data.encode(data.coder(frame, data.formula.covariates), used.size) for frame in frames]
        x = np.array([part.x for part in encoded])
        offsets = np.array([part.offset + np.zeros(used.size) for part in encoded])
        if not (np.isfinite(x).all() and np.isfinite(offsets).all()):
            raise InputError("The MMRM's formula is not finite at some of the visits that were missed.")
        self._estimable = [problem.hypotheses.estimable(part.T).reshape(shape) for part in x]
        features = _features(np.append(x, offsets[:, None], 1).reshape(-1, shape[1]))
        base = (basis.shift @ x[:, problem.keep] + offsets).reshape(2, *shape)
        self._x = (basis.fixed.T @ x[:, problem.keep] / self.scale).reshape(2, -1, *shape)
        own, self._switched = self._x @ features.T / shape[1]
        self.base, self._shift = base[0], (base[1] - base[0]) @ features.T / (shape[1] * self.scale)
        self._matrices, times = np.zeros((2, shape[1]), int), np.zeros(shape[0])
        if arms := data.visits.arms:
            self._matrices = np.array([arms.find(frame.iloc[: shape[1]]) for frame in frames])
            if (self._matrices < 0).any():
                raise InputError(f"Some subjects need the covariance of a level of {arms.name!r} without outcomes.")
        if self.structure.kind == "sp_exp":
            times = data.visits.find(trial.own.iloc[:: shape[1]]).visit
        keys, pattern = _groups(np.vstack([used, self._matrices[0]]))
        y = padded(np.nan_to_num(trial.grid.y - self.base) / self.scale)
        parameters = np.float64(estimate.reml), fit.theta, fit.variance, fit.cov_theta
        self.model = Mmrm(own, padded(features), y, pattern, keys[:-1] > 0, keys[-1], times, *parameters)
        if (cells := max(self.cells(), len(pattern) * (len(features) + shape[0]) ** 2)) > MAX_CELLS:
            raise InputError(
                f"Refitting would hold {cells:,} numbers; the limit is {MAX_CELLS:,}. Use fewer visits or covariates."
            )
        self._summary = self.model, call(refits.summarise, self.model, hasty=True)
        self._refits: dict[Any, tuple[np.ndarray, list[str]]] = {}

    def cells(self) -> int:
        """About how many numbers one refit holds."""
        (p, length, r), groups = self.model.x.shape, len(self.model.arm)
        return groups * (6 * length**2 + (length + r) ** 2) + 3 * (
            (length * r) ** 2 + p * p + self.model.cov_theta.size
        )

    def _imputing_cells(self, events: strategies.Groups) -> int:
        _, length, r = self.model.x.shape
        return len(events.first) * (8 * length**2 + 3 * r)

    def events(self, first: np.ndarray, strategy: np.ndarray) -> strategies.Groups:
        """For each subject's first visit after the event, and strategy."""
        grid = self.trial.grid
        strategy = strategy * (self.trial.arm_of != self.trial.reference) * ~grid.seen.all(0)
        after = (strategy > 0) & (np.arange(len(grid.visits))[:, None] >= first)
        unknown = np.where(after, ~self._estimable[1], ~grid.seen & ~self._estimable[0])
        unknown |= ~self._estimable[1] & (strategy == strategies.STRATEGIES.index("cr"))
        if unknown.any():
            visit, subject = np.argwhere(unknown)[0]
            raise InputError(
                f"The MMRM has no mean with which to impute {grid.subjects.tolist()[subject]!r} at "
                f"{grid.named(grid.visits[visit])}, since no outcome that it uses is like that one. Choose a "
                "simpler formula."
            )
        own, reference = self._matrices
        keys = np.vstack([grid.seen, first * (strategy > 0), strategy, own, np.where(strategy > 0, reference, own)])
        keys, group = _groups(keys)
        return strategies.Groups(self._switched, self._shift, group, keys[:-4] > 0, *keys[-4:])

    def _indispensable(self) -> list[Any]:
        """The subjects without whom some other's gap would have no mean."""
        x, found = self._x[0] * self.used / np.sqrt(self.used.sum()), []
        for subject in np.flatnonzero((x * x).sum((0, 1)) > 1 - 1e-6):
            vectors, values, _ = np.linalg.svd(x[..., subject], full_matrices=False)
            reach = np.tensordot(vectors[:, values > 1 - 1e-7].T, self._x[0] * ~self.trial.grid.seen, 1)
            if np.abs(np.delete(reach, subject, 2)).max(initial=0) > 1e-6:
                found.append(self.trial.grid.subjects.tolist()[subject])
        return found

    def jackknife(self) -> tuple[np.ndarray, list[str]]:
        """The parameters without each subject and then with all, and why they are unreliable if they are."""
        if None not in self._refits:
            subjects = self.trial.grid.subjects
            parameters, status = _run(
                _Without(self.structure), self._summary, np.arange(len(subjects) + 1), self.cells()
            )
            failed, alone, doubts = subjects[status[:-1] > 0], self._indispensable(), []
            if len(failed):
                doubts.append(
                    f"The MMRM has no maximum without any one of {listing(failed, 5)}. Simplify its covariance."
                )
            if alone:
                doubts.append(
                    f"Some imputations rest on one subject alone ({listing(alone, 5)}), so the jackknife "
                    "understates their variance."
                )
            self._refits[None] = parameters, doubts
        return self._refits[None]

    def posterior(self, m: int, seed: int) -> tuple[np.ndarray, list[str]]:
        """m draws of the parameters, and why they are unreliable if they are."""
        if (m, seed) not in self._refits:
            parameters, accepted = _run(_Draw(self.structure), self._summary, np.arange(m), self.cells(), seed)
            poor = accepted.mean() < refits.LEAST_ACCEPTED or not np.isfinite(parameters).all()
            doubt = (
                f"The sampler accepted {accepted.mean():.0%} of its proposals: the covariance has too many "
                "parameters for so few subjects. Choose a simpler one."
            )
            kept = {key: value for key, value in self._refits.items() if key is None}
            self._refits = kept | {(m, seed): (parameters, [doubt] * bool(poor))}
        return self._refits[m, seed]

    def projected(self, events: strategies.Groups, visit: int, design: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`strategies.projected` for each of the `jackknife`'s refits, in the outcome's units."""
        parameters = self.jackknife()[0]
        sums = call(strategies.crossed, self.model, events, padded(design), hasty=True)
        items, shared = np.c_[np.arange(len(parameters)), parameters], (self.model, events, np.int64(visit), sums)
        totals, own = _run(_projected, shared, items, self._imputing_cells(events))
        return self.scale * totals, self.scale * own

    def completed(self, events: strategies.Groups, visit: int, parameters: np.ndarray, seed: int | None) -> np.ndarray:
        """The outcomes (draws, N) less `base`. Without a `seed`, the gaps hold conditional means."""
        cells = self._imputing_cells(events) + 4 * self.model.y.size
        shared = self.model, events, np.int64(visit)
        values = _run(_expected if seed is None else _drawn, shared, parameters, cells, "outcomes", seed)
        return self.scale * values[:, : self.used.shape[1]]
