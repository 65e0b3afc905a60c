"""``jm.pool``: Rubin's rules."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, listing
from jaxmiss.kernels.missing import pooling
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.fit import Fit


def _floats(name: str, values: Any) -> np.ndarray:
    try:
        array = np.array(values, float)
    except (TypeError, ValueError):
        raise InputError(f"{name} must hold numbers, in the same shape for every imputation.") from None
    if not np.isfinite(array).all():
        first = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0, 0]
        raise InputError(f"{name} of imputation {first} are not all finite.")
    return array


def _by_term(values: Any, terms: list[Any] | None) -> Any:
    """Labelled values in the order of `terms`, so that none is matched by position."""
    if isinstance(values, list | tuple) and any(isinstance(v, pd.Series | pd.DataFrame) for v in values):
        return [_by_term(v, terms) if isinstance(v, pd.Series) else _square(v, terms) for v in values]
    if terms is None or not isinstance(values, pd.Series | pd.DataFrame):
        return values
    labels = list(values.axes[-1])
    if set(labels) != set(terms) or len(labels) != len(terms):
        raise InputError(f"Every imputation must have the same terms, but got {listing(terms)} and {listing(labels)}.")
    return values.loc[terms] if isinstance(values, pd.Series) else values[terms]


def _square(matrix: Any, terms: list[Any] | None) -> Any:
    return _by_term(_by_term(matrix, terms).T, terms) if isinstance(matrix, pd.DataFrame) else matrix


def _pooled(terms: list[Any], estimates: np.ndarray, variances: np.ndarray, within: np.ndarray | None, df: Any) -> Fit:
    """`within` is the mean covariance matrix, if it is known."""
    m = len(estimates)
    result = jax.tree.map(np.asarray, pooling.pool(estimates, variances, df))
    covariance = result.total if within is None else within + (1 + 1 / m) * np.atleast_2d(np.cov(estimates.T))
    return Fit(
        title=f"Pooled over {m} imputations by Rubin's rules",
        terms=tuple(map(str, terms)),
        status="ok",
        _estimates=result.estimate,
        _covariance=covariance,
        _df=result.df,
        _columns={name: getattr(result, name) for name in ("within", "between", "fmi", "mc_error")},
    )


def pool(estimates: Any, variances: Any, df_complete: Any = np.inf) -> Fit:
    """Combine the analyses of m imputations.

    `estimates` is (m,) or (m, k): an array, a frame with a column per term, or a list of series. `variances` has
    the same shape (squared standard errors), or holds m covariance matrices. `df_complete` is the degrees of
    freedom the analysis would have without gaps. ``tidy()`` gains ``within``, ``between``, ``fmi`` (the fraction of
    missing information) and ``mc_error`` (the Monte Carlo error of the estimate).
    """
    first = estimates[0] if isinstance(estimates, list | tuple) and estimates else None
    terms = list(estimates.columns) if isinstance(estimates, pd.DataFrame) else None
    terms = list(first.index) if isinstance(first, pd.Series) else terms
    q, u = (
        _floats("The estimates", _by_term(estimates, terms)),
        _floats("The variances", _by_term(variances, terms)),
    )
    if q.ndim not in (1, 2) or len(q) < 2 or not q.size:
        raise InputError(f"Pooling needs estimates of shape (m,) or (m, k) with m of at least 2, not {q.shape}.")
    if u.shape not in (q.shape, q.shape + q.shape[1:]):
        raise InputError(
            f"Estimates of shape {q.shape} need variances of that shape or covariance matrices, not {u.shape}."
        )
    within = u.mean(0) if u.ndim == 3 else None
    q, u = q.reshape(len(q), -1), np.diagonal(u, axis1=1, axis2=2) if u.ndim == 3 else u.reshape(len(q), -1)
    if (u < 0).any():
        raise InputError("Variances cannot be negative.")
    df = np.asarray(np.inf if df_complete is None else df_complete)
    if df.dtype.kind not in "iuf" or df.shape not in ((), q.shape[1:]) or not (df > 0).all():
        raise InputError(f"df_complete must be positive: one number, or one per term. Got {df_complete!r}.")
    terms = terms or (["estimate"] if q.shape[1] == 1 else [f"estimate[{j}]" for j in range(q.shape[1])])
    return _pooled(terms, q, u, within, df.astype(float))


def pool_fits(fits: Iterable[Any], notes: tuple[str, ...], status: str) -> Fit:
    """Pool jaxmiss or statsmodels fits, one per imputation, holding one covariance matrix at a time."""
    estimates, variances, dfs, statuses, terms, within = [], [], [], [status], None, np.zeros(())
    for fit in fits:
        if not (hasattr(fit, "params") and hasattr(fit, "cov_params")):
            raise InputError(f"The analysis returned {type(fit).__name__}, not a fit with params and cov_params().")
        terms = terms or list(pd.Series(fit.params).index)
        covariance = np.asarray(_square(fit.cov_params(), terms), float)
        estimates.append(np.asarray(_by_term(fit.params, terms), float))
        variances.append(np.diagonal(covariance).copy())
        within = within + covariance
        if isinstance(fit, Fit):
            dfs.append(np.broadcast_to(fit._df, len(terms)))
            statuses.append(fit.status)
            notes += tuple(note for note in fit.notes if note not in notes)
        else:
            dfs.append(np.asarray(fit.df_resid if getattr(fit, "use_t", False) else np.inf))
    assert terms is not None
    pooled = _pooled(terms, np.array(estimates), np.array(variances), within / len(estimates), np.mean(dfs, axis=0))
    nobs = getattr(fit, "nobs", None)
    return replace(
        pooled,
        status=max(statuses, key=lambda label: Status[label.upper()]),
        notes=notes,
        nobs=None if nobs is None else int(nobs),
        _links=fit._links if isinstance(fit, Fit) else pooled._links,
    )
