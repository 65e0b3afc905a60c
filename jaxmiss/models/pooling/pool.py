"""``jm.pool``: Rubin's rules."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, listing
from jaxmiss.models.pooling.pooled import PooledFit


def _floats(name: str, values: Any) -> np.ndarray:
    try:
        array = np.array(values, float)
    except (TypeError, ValueError):
        raise InputError(f"{name} must hold numbers, in the same shape for every imputation.") from None
    if not np.isfinite(array).all():
        first = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0, 0]
        raise InputError(f"{name} of imputation {first} are not all finite.")
    return array


def by_term(values: Any, terms: list[Any] | None) -> Any:
    """Labelled values in the order of `terms`, so that none is matched by position."""
    if isinstance(values, list | tuple) and any(isinstance(v, pd.Series | pd.DataFrame) for v in values):
        return [by_term(v, terms) if isinstance(v, pd.Series) else square(v, terms) for v in values]
    if terms is None or not isinstance(values, pd.Series | pd.DataFrame):
        return values
    labels = list(values.axes[-1])
    if set(labels) != set(terms) or len(labels) != len(terms):
        raise InputError(f"Every imputation must have the same terms, but got {listing(terms)} and {listing(labels)}.")
    return values.loc[terms] if isinstance(values, pd.Series) else values[terms]


def square(matrix: Any, terms: list[Any] | None) -> Any:
    return by_term(by_term(matrix, terms).T, terms) if isinstance(matrix, pd.DataFrame) else matrix


def pool(estimates: Any, variances: Any, df_complete: Any = np.inf) -> PooledFit:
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
        _floats("The estimates", by_term(estimates, terms)),
        _floats("The variances", by_term(variances, terms)),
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
    return PooledFit.of(terms, q, u.mean(0) if within is None else within, df.astype(float))
