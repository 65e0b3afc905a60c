"""``jm.listwise`` and ``jm.pairwise``."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jax import Array

from jaxmiss.batch.effort import call, is_small
from jaxmiss.errors import InputError, listing
from jaxmiss.kernels.missing import deletion
from jaxmiss.kernels.missing.deletion import Moments
from jaxmiss.kernels.numerics import gaussian
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.bootstrap import Resampler
from jaxmiss.models.multivariate import moments
from jaxmiss.models.multivariate.moments import MomentsFit, MomentTerms
from jaxmiss.models.result import status_label
from jaxmiss.tables.frames import Columns, pad_rows

KERNELS = {"listwise": deletion.listwise, "pairwise": deletion.pairwise}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ListwiseFit(MomentsFit):
    """The sample moments of the complete rows, with normal-theory standard errors."""

    def cov_params(self) -> pd.DataFrame:
        p, take = len(self.columns), MomentTerms.of(list(self.columns)).positions()
        moments.check_width(p, moments.MAX_COLUMNS_WITH_ERRORS)
        matrix = np.array(gaussian.sampling_cov(self.cov.to_numpy(), self.nobs or 0))
        matrix[p:, p:] *= (self.nobs or 0) / ((self.nobs or 0) - 1)
        return pd.DataFrame(matrix[np.ix_(take, take)], index=list(self.terms), columns=list(self.terms))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PairwiseFit(MomentsFit):
    """Moments that each use their own rows. `indefinite` is true if no data could have them all at once."""

    indefinite: bool
    _corr: np.ndarray
    _counts: np.ndarray

    @property
    def corr(self) -> pd.DataFrame:
        return self._frame(self._corr)

    @property
    def counts(self) -> pd.DataFrame:
        """How many rows each pair of columns shares."""
        return self._frame(self._counts)


@dataclass(frozen=True)
class _Refit:
    kernel: str

    def __call__(self, x: Array, _: None) -> tuple[Array, Array]:
        result = KERNELS[self.kernel](x)
        return moments.pack(result.mean, result.cov), result.status


def _fit(kernel: str, values: np.ndarray, names: list[Hashable]) -> tuple[Moments, dict[str, Any]]:
    x = pad_rows(values)
    result, terms = call(KERNELS[kernel], x, hasty=is_small(x)), MomentTerms.of(names)
    variance, count = np.diagonal(result.cov), np.where(result.counts > 1, result.counts, np.nan)
    second = (np.outer(variance, variance) + result.cov**2) / (count - 1)
    return result, terms.fields(np.where(np.diagonal(result.counts) > 0, result.mean, np.nan), result.cov) | {
        "_covariance": terms.values(variance / np.diagonal(count), second),
        "_df": terms.values(np.diagonal(count) - 1, np.full_like(second, np.inf)),
        "_resampler": Resampler(_Refit(kernel), x, None, len(values), terms.positions()),
    }


def complete_rows(values: np.ndarray, names: list[Hashable]) -> int:
    """The number of rows without gaps, which must be at least two."""
    gaps = np.isnan(values)
    count, worst = int((~gaps.any(1)).sum()), gaps.sum(0).argmax()
    if count < 2:
        raise InputError(
            f"Only {count} of {len(values)} rows {'is' if count == 1 else 'are'} complete; column {names[worst]!r} "
            f"lacks the most values ({gaps[:, worst].sum()}). Leave it out with `columns`, or use jm.normal."
        )
    return count


def listwise(data: Any, columns: Columns = None) -> ListwiseFit:
    """Means and covariances of `columns` (default: all) from the rows without gaps. Unbiased under MCAR."""
    _, names, values = moments.read(data, columns)
    count = complete_rows(values, names)
    notes = (f"Dropped {len(values) - count} of {len(values)} rows for their gaps.",) if count < len(values) else ()
    return ListwiseFit(
        title="Listwise deletion", status="ok", notes=notes, nobs=count, **_fit("listwise", values, names)[1]
    )


def pairwise(data: Any, columns: Columns = None) -> PairwiseFit:
    """Each mean, covariance and correlation from the rows that have its columns. Unbiased under MCAR.

    The matrices can be indefinite; the status is then ``"unreliable"``, and the notes give the eigenvalue.
    """
    _, names, values = moments.read(data, columns)
    result, fields = _fit("pairwise", values, names)
    notes = []
    if result.status == Status.UNRELIABLE:
        sd = np.sqrt(np.diagonal(result.cov))
        scaled = [result.cov / np.outer(sd + (sd == 0), sd + (sd == 0)), np.nan_to_num(result.cor)]
        notes.append(
            f"The pairwise matrix is indefinite (smallest eigenvalue {np.linalg.eigvalsh(scaled).min():.3g} on the "
            "correlation scale), so it implies a negative variance. jm.normal always gives a valid one."
        )
    if result.status == Status.NOT_IDENTIFIED:
        pairs = [(names[i], names[j]) for i, j in np.argwhere(np.triu(result.counts < 2))]
        notes.append(f"Observed together in fewer than two rows, so not identified: {listing(pairs)}.")
    return PairwiseFit(
        title="Pairwise deletion",
        status=status_label(result.status, notes),
        notes=tuple(notes),
        nobs=int((~np.isnan(values)).any(1).sum()),
        indefinite=bool(result.status == Status.UNRELIABLE),
        _corr=np.asarray(result.cor),
        _counts=np.asarray(result.counts, int),
        **fields,
    )
