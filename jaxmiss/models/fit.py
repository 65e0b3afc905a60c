"""The result that every model returns."""

import re
from dataclasses import dataclass, field, fields
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_between, counted
from jaxmiss.kernels.numerics.links import Link, interval
from jaxmiss.models.bootstrap import Resampler, refitted
from jaxmiss.models.result import Plotted
from jaxmiss.report import figures, fit_plots
from jaxmiss.report.document import Document

MAX_ITERATIONS = 1_000_000


@lru_cache(maxsize=64)
def _index(labels: tuple[str, ...], name: str | None = None) -> pd.Index:
    """Cached, since building an index of text takes longer than a small fit's arithmetic."""
    return pd.Index(labels, name=name)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(Plotted):
    """Estimates with their uncertainty. Immutable and picklable."""

    title: str
    terms: tuple[str, ...]
    status: str
    notes: tuple[str, ...] = ()
    nobs: int | None = None
    llf: float = np.nan
    _estimates: np.ndarray
    _covariance: np.ndarray  # (k, k), or the (k,) variances where nothing more is known
    _df: np.ndarray | float = np.inf
    _links: np.ndarray | int = Link.IDENTITY
    _free_parameters: int = 0
    _columns: dict[str, np.ndarray] = field(default_factory=dict)  # further columns of tidy()
    _resampler: Resampler | None = None

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if isinstance(value, np.ndarray):
                value.setflags(write=False)

    def _series(self, values: Any, name: str) -> pd.Series:
        return pd.Series(values, index=_index(self.terms, "term").copy(), name=name, dtype=float, copy=True)

    def _by_term(self, columns: dict[str, Any]) -> pd.DataFrame:
        table = np.empty((len(self.terms), len(columns)))
        for j, values in enumerate(columns.values()):
            table[:, j] = values
        return pd.DataFrame(table, _index(self.terms, "term").copy(), _index(tuple(columns)).copy(), copy=False)

    def _errors(self) -> np.ndarray:
        variances = self._covariance if self._covariance.ndim == 1 else np.diagonal(self._covariance)
        return np.sqrt(np.where(variances >= 0, variances, np.nan))

    def _statistics(self) -> np.ndarray:
        testable = (self._links == Link.IDENTITY) | (self._links == Link.FISHER_Z)
        with np.errstate(all="ignore"):
            return np.where(testable, self._estimates / self._errors(), np.nan)

    def _pvalues(self) -> np.ndarray:
        from scipy.special import stdtr

        return 2 * stdtr(self._df, -np.abs(self._statistics()))

    def _interval(self, alpha: float) -> tuple[np.ndarray, np.ndarray]:
        from scipy.special import stdtrit

        with np.errstate(all="ignore"):
            return interval(self._estimates, stdtrit(self._df, 1 - alpha / 2) * self._errors(), self._links, np)

    @property
    def params(self) -> pd.Series:
        return self._series(self._estimates, "estimate")

    @property
    def bse(self) -> pd.Series:
        return self._series(self._errors(), "std_error")

    @property
    def tvalues(self) -> pd.Series:
        """Wald statistics against zero. NaN for a parameter that cannot be zero, such as a variance."""
        return self._series(self._statistics(), "statistic")

    @property
    def pvalues(self) -> pd.Series:
        return self._series(self._pvalues(), "p_value")

    @property
    def _criterion_llf(self) -> float:
        return self.llf

    @property
    def aic(self) -> float:
        return -2 * self._criterion_llf + 2 * self._free_parameters

    @property
    def bic(self) -> float:
        return -2 * self._criterion_llf + self._free_parameters * float(np.log(self.nobs or np.nan))

    def cov_params(self) -> pd.DataFrame:
        """The estimates' covariance matrix. NaN off the diagonal where the method gives only variances."""
        matrix = self._covariance
        if matrix.ndim == 1:
            matrix = np.where(np.eye(len(matrix), dtype=bool), matrix, np.nan)
        return pd.DataFrame(matrix, index=list(self.terms), columns=list(self.terms), copy=True)

    def _limits(self, alpha: float) -> dict[str, np.ndarray]:
        return dict(zip(("conf_low", "conf_high"), self._interval(check_between("alpha", alpha, 0, 1)), strict=True))

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Intervals of level 1 - `alpha`: on the log scale for positive parameters, the logit for shares."""
        return self._by_term(self._limits(alpha))

    def tidy(self, alpha: float = 0.05) -> pd.DataFrame:
        """One row per term."""
        first = {"estimate": self._estimates, "std_error": self._errors(), "statistic": self._statistics()}
        return self._by_term(first | {"df": self._df, "p_value": self._pvalues()} | self._limits(alpha) | self._columns)

    def bootstrap(self, n: int = 1000, seed: int = 0, *, progress: bool | None = None) -> pd.DataFrame:
        """The estimates refitted to `n` resamples of the rows, one per row. A refit that fails gives NaN."""
        if self._resampler is None:
            raise InputError(f"This result ({self.title}) holds no rows to resample.")
        draws = refitted(self._resampler, n, seed, progress)
        return pd.DataFrame(draws, columns=list(self.terms)).rename_axis("replicate")

    def _facts(self) -> dict[str, Any]:
        """What the summary's heading states."""
        return {"rows": self.nobs, "log-likelihood": self.llf, "AIC": self.aic, "BIC": self.bic}

    def _heading(self) -> list[str]:
        facts = {name: value for name, value in self._facts().items() if not pd.isna(value)}
        shown = [
            f"{name} {value:.6g}" if isinstance(value, float) else f"{name} {value}" for name, value in facts.items()
        ]
        return [self.title, ", ".join([f"status {self.status}", *shown])]

    def _table(self) -> pd.DataFrame:
        table = self.tidy()
        return table.drop(columns="df") if np.isinf(table["df"]).all() else table

    def _more_tables(self) -> dict[str, pd.DataFrame]:
        """What the summary shows below the estimates."""
        return {}

    def _document(self) -> Document:
        facts = {re.sub("[ -]", "_", name.lower()): value for name, value in self._facts().items()}
        tables = {"Estimates": self._table()} | self._more_tables()
        return Document(self._heading(), tables, self.notes, {"status": self.status} | facts, [self.plot])

    def _forest(self) -> figures.Panel:
        return partial(fit_plots.forest, table=self.tidy())

    def _panels(self) -> dict[str, figures.Panel]:
        return {"coefficients": self._forest()}

    def _choices(self) -> dict[str, figures.Panel]:
        return {"coefficients": self._forest()} | self._panels()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EMFit(Fit):
    """A fit by EM. `rate` is EM's rate of convergence, which is the largest fraction of missing information."""

    trace: np.ndarray  # the log-likelihood at the start and after each step
    rate: float

    @property
    def iterations(self) -> int:
        return len(self.trace) - 1

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"EM steps": self.iterations, "missing information": round(self.rate, 3)}

    def _trace_panel(self) -> dict[str, figures.Panel]:
        return {"trace": partial(fit_plots.trace, values=self.trace)}


def finite_trace(trace: np.ndarray) -> np.ndarray:
    """A kernel's trace without its padding."""
    return trace[np.isfinite(trace)]


def not_converged_note(max_iterations: int) -> str:
    return f"EM had not converged after {counted(max_iterations, 'step')}. Raise max_iterations."
