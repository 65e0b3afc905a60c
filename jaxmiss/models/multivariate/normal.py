"""``jm.normal``: the multivariate normal by EM."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jax import Array

from jaxmiss.batch.effort import call, is_small
from jaxmiss.errors import InputError, agreeing, check_between, check_flag, check_integer, counted
from jaxmiss.kernels.em.normal import NormalEM, Ridge, normal_em, thin_columns
from jaxmiss.kernels.missing.impute import regression_impute
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.bootstrap import Resampler
from jaxmiss.models.fit import MAX_ITERATIONS, EMFit, finite_trace, not_converged_note
from jaxmiss.models.multivariate import moments
from jaxmiss.models.multivariate.moments import MomentsFit, MomentTerms
from jaxmiss.models.multivariate.normal_model import SLIGHT_RIDGE, NormalData, ridge_note
from jaxmiss.models.result import status_label
from jaxmiss.report import figures
from jaxmiss.tables.frames import Columns, as_frame, numbers, pad_rows, select


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NormalFit(EMFit, MomentsFit):
    """The maximum likelihood `mean` and `cov` (with divisor n)."""

    _values: np.ndarray
    _index: pd.Index

    def predict(self, data: Any = None) -> pd.DataFrame:
        """The model's columns, each gap replaced by its expectation given the rest of its row.

        By default the rows are those given to the fit.
        """
        frame = pd.DataFrame(self._values, self._index, list(self.columns)) if data is None else as_frame(data)
        mean, cov = self.mean.to_numpy(), self.cov.to_numpy()
        if np.isnan(cov).any():
            raise InputError("Part of the covariance is not identified, so gaps cannot be predicted. See the notes.")
        values = numbers(frame, select(frame.columns, self.columns))
        result, varies = np.where(np.isnan(values), mean, values), np.diagonal(cov) > 0
        x = pad_rows(values[:, varies])
        filled = call(regression_impute, x, mean[varies], cov[np.ix_(varies, varies)], hasty=is_small(x))
        result[:, varies] = np.asarray(filled)[: len(frame)]
        return pd.DataFrame(result, index=frame.index, columns=list(self.columns))

    def _panels(self) -> dict[str, figures.Panel]:
        return super()._panels() | self._trace_panel()


def _refit(x: Array, settings: tuple[Array, Ridge]) -> tuple[Array, Array]:
    em = normal_em(x, settings[0], ridge=settings[1], tolerance=1e-7, standard_errors=False)
    return moments.pack(em.mean, em.cov), em.status


def _check_start(start: Any, fitted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    p = len(fitted)
    try:
        mean, cov = (np.asarray(part, float) for part in start)
        mean, cov = mean.reshape(p), cov.reshape(p, p)
        valid = np.isfinite(mean).all() and np.allclose(cov, cov.T) and np.isfinite(np.linalg.cholesky(cov)).all()
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise InputError(f"start must be a mean of length {p} and a positive definite {p} x {p} covariance.")
    return mean[fitted], cov[np.ix_(fitted, fitted)]


def _label(data: NormalData, em: NormalEM, names: list[Hashable]) -> dict[str, Any]:
    """The estimates and their covariance for all columns: zero variance if constant, NaN if not identified."""
    terms, constant = MomentTerms.of(names), ~data.fitted & (data.counts > 1)
    known = data.fitted | constant
    mean, cov = data.highest.copy(), np.where(np.outer(known, known), 0.0, np.nan)
    mean[data.fitted], cov[np.ix_(data.fitted, data.fitted)] = em.mean, np.where(em.pairs > 0, em.cov, np.nan)
    take = terms.positions(data.fitted)
    covariance = np.full(len(take), np.nan)
    if em.cov_params is not None:
        unknown = np.isnan(terms.values(np.where(known, mean, np.nan), cov))
        factor = np.where(unknown, np.nan, take >= 0)
        covariance = np.asarray(em.cov_params)[np.ix_(take, take)] * np.outer(factor, factor)
    return terms.fields(mean, cov) | {
        "_covariance": covariance,
        "_free_parameters": int((take >= 0).sum() - (em.pairs == 0).sum() // 2),
    }


def normal(
    data: Any,
    columns: Columns = None,
    *,
    standard_errors: bool = True,
    tolerance: float = 1e-10,
    max_iterations: int = 10_000,
    start: tuple[Any, Any] | None = None,
    accelerate: bool = True,
) -> NormalFit:
    """Estimate the mean and covariance of `columns` (default: all) by maximum likelihood, using every row.

    Valid when values are missing at random. Standard errors come from the observed information. EM stops when a
    step moves no parameter by more than `tolerance` standard deviations. `start` is a (mean, covariance) pair,
    and ``accelerate=False`` takes the textbook's steps.
    """
    frame, names, values = moments.read(data, columns)
    standard_errors, accelerate = check_flag("standard_errors", standard_errors), check_flag("accelerate", accelerate)
    if standard_errors:
        remedy = "Choose fewer with `columns`, or pass standard_errors=False."
        moments.check_width(len(names), moments.MAX_COLUMNS_WITH_ERRORS, remedy)
    prepared = NormalData.of(values, names)
    prepared.require_columns()
    options = {
        "tolerance": check_between("tolerance", tolerance, 0, 1),
        "max_iterations": check_integer("max_iterations", max_iterations, 1, MAX_ITERATIONS),
        "start": None if start is None else _check_start(start, prepared.fitted),
        "accelerate": accelerate,
        "standard_errors": standard_errors,
        "empty_rows": 0 if accelerate else int(np.isnan(prepared.x[: prepared.n]).all(1).sum()),
    }
    em, ridge = prepared.fit(0.0, **options), 0.0
    status, singular = int(em.status), prepared.singular_note(em.unexplained)
    notes = prepared.notes + prepared.apart_note(em) + singular
    if singular:
        ridge = SLIGHT_RIDGE * prepared.n
        em = prepared.fit(ridge, **options)
        notes += ["The likelihood has no maximum; leave one of them out.", ridge_note(ridge)]
    if em.iterations >= max_iterations and em.status > Status.UNRELIABLE:
        notes.append(not_converged_note(max_iterations))
    elif status == Status.NOT_IDENTIFIED and em.cov_params is not None and np.isnan(em.cov_params).all():
        notes.append("The information is singular: some columns are too rarely observed together.")
    elif status == Status.UNRELIABLE:
        thin = [name for name, few in zip(prepared.names, thin_columns(em.pairs, em.nobs), strict=True) if few]
        notes.append(f"{agreeing(thin)} so few values that the intervals are too narrow. Use jm.multiple_impute.")
    if not prepared.fitted.all():
        status = max(status, Status.BOUNDARY if (prepared.counts > 1).all() else Status.NOT_IDENTIFIED)
    if empty := prepared.n - int(em.nobs):
        notes.append(f"{counted(empty, 'row')} of {prepared.n:,} without any value did not affect the estimates.")
    labelled = _label(prepared, em, names)
    take = MomentTerms.of(names).positions(prepared.fitted)
    return NormalFit(
        title="Multivariate normal by EM",
        status=status_label(status, notes),
        notes=tuple(notes),
        nobs=int(em.nobs),
        llf=np.nan if singular else float(em.llf),
        trace=finite_trace(np.asarray(em.trace)),
        rate=np.nan if em.rate is None else float(1 - (1 - em.rate) * em.nobs / prepared.n),
        _resampler=Resampler(
            _refit, prepared.x, (prepared.incomplete, prepared.ridge(ridge)), prepared.n, take, labelled["_estimates"]
        ),
        _values=prepared.x[: prepared.n] if prepared.fitted.all() else values,
        _index=frame.index,
        **labelled,
    )
