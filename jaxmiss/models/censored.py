"""``jm.censored_exponential``: lifetimes with right censoring."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from jax import Array

from jaxmiss.batch.effort import call
from jaxmiss.errors import InputError, check_between, check_flag, check_integer
from jaxmiss.kernels.em.censored import censored_em
from jaxmiss.kernels.numerics.links import Link
from jaxmiss.models.bootstrap import Resampler
from jaxmiss.models.fit import MAX_ITERATIONS, EMFit, finite_trace, not_converged_note
from jaxmiss.models.result import status_label
from jaxmiss.report import figures, fit_plots
from jaxmiss.tables.frames import as_frame, numbers, pad_rows, select


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CensoredFit(EMFit):
    """The `mean` of exponential lifetimes."""

    _time: np.ndarray
    _event: np.ndarray

    @property
    def mean(self) -> float:
        return float(self._estimates[0])

    def predict(self, times: Any) -> Any:
        """The probability of surviving beyond each of `times`."""
        try:
            return np.exp(-np.maximum(times, 0) / self.mean)
        except TypeError:
            raise InputError(f"times must be numbers, not {times!r}.") from None

    def _panels(self) -> dict[str, figures.Panel]:
        curve = partial(fit_plots.survival, time=self._time, event=self._event, mean=self.mean)
        return {"survival": curve, **self._trace_panel()}


def _refit(rows: tuple[Array, Array], _: None) -> tuple[Array, Array]:
    em = censored_em(*rows)
    return em.mean[None], em.status


def censored_exponential(
    data: Any,
    time: Hashable = "time",
    event: Hashable = "event",
    *,
    start: float | None = None,
    max_iterations: int = 10_000,
    accelerate: bool = True,
) -> CensoredFit:
    """Estimate the mean of exponential lifetimes by EM.

    The column `event` is 1 or true where the life ended at `time`, and 0 or false where observation did.
    ``accelerate=False`` takes the textbook's steps from `start`.
    """
    frame = as_frame(data)
    values = numbers(frame, select(frame.columns, [time, event]))
    known = ~np.isnan(values).any(1)
    times, codes = values[known].T
    if (times < 0).any():
        raise InputError(f"Column {time!r} holds the negative time {times.min():g}.")
    if not np.isin(codes, (0, 1)).all():
        found = codes[~np.isin(codes, (0, 1))][0]
        raise InputError(
            f"Column {event!r} must be 1 for an event and 0 for censoring, but holds {found:g}. Recode it."
        )
    if not codes.any() or not times.any():
        raise InputError(f"The mean has no estimate unless {event!r} holds an event and {time!r} a positive time.")
    rows = pad_rows(times), pad_rows(codes == 1, False)
    em = call(
        censored_em,
        *rows,
        start=None if start is None else check_between("start", start, 0, np.inf),
        max_iterations=check_integer("max_iterations", max_iterations, 1, MAX_ITERATIONS),
        accelerate=check_flag("accelerate", accelerate),
        hasty=True,  # it passes over the rows only once
    )
    notes = [] if known.all() else [f"Dropped {(~known).sum()} of {len(frame)} rows that lack the time or the event."]
    notes += [not_converged_note(max_iterations)] if em.status else []
    return CensoredFit(
        title=f"Exponential lifetimes by EM, {int((codes == 0).sum())} censored",
        terms=("mean",),
        status=status_label(em.status, notes),
        notes=tuple(notes),
        nobs=len(times),
        llf=float(em.llf),
        trace=finite_trace(np.asarray(em.trace)),
        rate=float(em.rate),
        _time=times,
        _event=codes == 1,
        _estimates=np.array([em.mean]),
        _covariance=np.array([[em.std_error**2]]),
        _links=Link.LOG,
        _free_parameters=1,
        _resampler=Resampler(_refit, rows, None, len(times), np.array([0])),
    )
