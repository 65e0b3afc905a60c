"""``jm.mixture``: Gaussian mixtures by EM."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array

from jaxmiss.batch.effort import call, is_small
from jaxmiss.errors import InputError, check_flag, check_integer, check_seed, counted
from jaxmiss.kernels.em import mixture as kernel
from jaxmiss.kernels.em.mixture import Components
from jaxmiss.kernels.numerics.links import Link
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.bootstrap import Resampler
from jaxmiss.models.fit import MAX_ITERATIONS, EMFit, finite_trace, not_converged_note
from jaxmiss.models.multivariate.moments import MomentTerms, read
from jaxmiss.models.multivariate.normal_model import NormalData
from jaxmiss.models.result import status_label
from jaxmiss.report import figures, fit_plots
from jaxmiss.tables.frames import Columns, as_frame, numbers, pad_rows, select

MAX_PARAMETERS = 3000
MAX_WORK_CELLS = 200_000_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MixtureFit(EMFit):
    """Components numbered from 1 in the order of the first column's mean."""

    columns: tuple[Hashable, ...]
    start_llf: np.ndarray  # where each start ended; NaN if it collapsed
    _components: Components
    _data: pd.DataFrame

    @property
    def _labels(self) -> pd.Index:
        return pd.RangeIndex(1, len(self._components.weights) + 1, name="component")

    @property
    def weights(self) -> pd.Series:
        return pd.Series(self._components.weights, index=self._labels, name="weight", copy=True)

    @property
    def means(self) -> pd.DataFrame:
        return pd.DataFrame(self._components.means, index=self._labels, columns=list(self.columns), copy=True)

    @property
    def covs(self) -> dict[int, pd.DataFrame]:
        names = list(self.columns)
        return {k: pd.DataFrame(self._components.covs[k - 1], names, names, copy=True) for k in self._labels}

    def predict(self, data: Any = None) -> pd.DataFrame:
        """Each row's probability of belonging to each component; by default for the rows that were fitted."""
        frame = self._data if data is None else as_frame(data)
        x = pad_rows(numbers(frame, select(frame.columns, self.columns)))
        shares = call(kernel.membership, self._components, x, hasty=is_small(x))[: len(frame)]
        return pd.DataFrame(shares, index=frame.index, columns=self._labels)

    def _panels(self) -> dict[str, figures.Panel]:
        weights, means, covs = map(np.asarray, self._components)
        margins = {
            f"density of {name}": partial(
                fit_plots.densities,
                values=self._data[name],
                weights=weights,
                means=means[:, j],
                sds=covs[:, j, j] ** 0.5,
            )
            for j, name in enumerate(self.columns[:3])
        }
        return {**margins, **self._trace_panel()}


def _refit(x: Array, settings: tuple[Array, Components]) -> tuple[Array, Array]:
    incomplete, start = settings
    em = kernel.mixture_em(
        jax.random.key(0),
        x,
        len(start.weights),
        incomplete,
        start=start,
        tolerance=1e-7,
        standard_errors=False,
    )
    return kernel.pack(em.components), em.status


def mixture(
    data: Any,
    components: int = 2,
    columns: Columns = None,
    *,
    starts: int = 10,
    seed: int = 0,
    standard_errors: bool = True,
    max_iterations: int = 5000,
) -> MixtureFit:
    """Fit a mixture of `components` normal distributions to `columns` (default: all), which may have gaps.

    EM runs from `starts` random starts at once. Those in which a component collapses onto a few rows are
    dropped, and the best of the others is returned, with standard errors from the observed information.
    """
    frame, names, values = read(data, columns)
    k, p = check_integer("components", components, 1, 100), len(names)
    prepared, size = NormalData.of(values, names), p * (p + 1) // 2
    if not prepared.fitted.all():
        raise InputError(" ".join(["Every column must vary; drop these with `columns`.", *prepared.notes]))
    n = int((~np.isnan(values)).any(1).sum())
    if n < k * (p + 1):
        raise InputError(
            f"With components={k} and {counted(p, 'column')}, it takes at least {k * (p + 1)} rows, not {n}."
        )
    if k * (1 + p + size) > MAX_PARAMETERS or n * k * (p + len(prepared.incomplete) ** 2) > MAX_WORK_CELLS:
        raise InputError(
            f"The mixture is too large: the limits are {MAX_PARAMETERS:,} parameters, and {MAX_WORK_CELLS:,} for "
            "rows x components x (columns + incomplete columns squared)."
        )
    em = call(
        kernel.mixture_em,
        jax.random.key(check_seed(seed)),
        prepared.x,
        k,
        prepared.incomplete,
        starts=check_integer("starts", starts, 1, 1000),
        max_iterations=check_integer("max_iterations", max_iterations, 1, MAX_ITERATIONS // 10),
        standard_errors=check_flag("standard_errors", standard_errors),
        hasty=is_small(prepared.x, k * starts),
    )
    collapsed, reached = int(np.isnan(em.start_llf).sum()), int((em.start_llf > em.llf - 1e-3).sum())
    notes = [f"Of {counted(starts, 'start')}, {reached} reached this maximum and {collapsed} collapsed."]
    advice = {
        Status.UNRELIABLE: "A component holds so few rows that it may be spurious. Try fewer components.",
        Status.NOT_CONVERGED: not_converged_note(max_iterations),
        Status.NOT_IDENTIFIED: "The data do not determine these components. Try fewer, and look for tied values, "
        "collinear columns, or columns that are never observed together.",
    }
    notes += [advice[Status(int(em.status))]] if em.status else []
    terms = MomentTerms.of(names)
    take = np.concatenate([np.r_[c, k + c * (p + size) + terms.positions()] for c in range(k)])
    weights, means, covs = map(np.asarray, em.components)
    return MixtureFit(
        title=f"Mixture of {counted(k, 'normal distribution')} by EM",
        terms=tuple(term for c in range(1, k + 1) for term in [f"weight{c}", *terms.labels(str(c))]),
        status=status_label(em.status, notes),
        notes=tuple(notes),
        nobs=n,
        llf=float(em.llf) if collapsed < starts else np.nan,
        trace=finite_trace(np.asarray(em.trace)),
        rate=np.nan if em.rate is None else float(em.rate),
        columns=tuple(names),
        start_llf=np.asarray(em.start_llf),
        _components=em.components,
        _data=pd.DataFrame(values, index=frame.index, columns=names),
        _estimates=np.concatenate([np.r_[weights[c], terms.values(means[c], covs[c])] for c in range(k)]),
        _covariance=np.full(len(take), np.nan)
        if em.cov_params is None
        else np.asarray(em.cov_params)[np.ix_(take, take)],
        _links=np.tile(np.r_[Link.LOGIT, terms.links()], k),
        _free_parameters=len(take) - 1,
        _resampler=Resampler(_refit, prepared.x, (prepared.incomplete, em.components), prepared.n, take),
    )
