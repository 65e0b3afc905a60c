"""The result of a hypothesis test."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxmiss.models.result import Result
from jaxmiss.report.document import Document


@dataclass(frozen=True, repr=False)
class TestResult(Result):
    """A test statistic with its degrees of freedom and p-value."""

    __test__ = False  # not a test for pytest to collect

    title: str
    statistic: float
    df: float
    pvalue: float
    status: str = "ok"
    notes: tuple[str, ...] = ()
    df_denominator: float | None = None  # of an F test

    def tidy(self) -> pd.DataFrame:
        """One row, with the columns of a fit's ``anova``."""
        figures = {"statistic": self.statistic, "df": self.df, "df_denominator": self.df_denominator}
        return pd.DataFrame(figures | {"p_value": self.pvalue}, pd.Index([self.title], name="test"), dtype=float)

    @property
    def _line(self) -> str:
        df = f"{self.df:g}" if self.df_denominator is None else f"{self.df:g} and {self.df_denominator:.4g}"
        status = "" if self.status == "ok" else f" (status {self.status})"
        return f"{self.title}: statistic {self.statistic:.6g}, df {df}, p-value {self.pvalue:.4g}{status}"

    def _document(self) -> Document:
        return Document([self._line], {}, self.notes, {"status": self.status})


def chi_squared_test(title: str, statistic: float, df: int, status: str, notes: Sequence[str]) -> TestResult:
    return TestResult(title, statistic, df, f_tail(statistic / df, df, np.inf), status, tuple(notes))


def f_tail(statistic: float, df: float, df_denominator: float) -> float:
    """The p-value of an F test, whose denominator may have infinite degrees of freedom."""
    from scipy.special import chdtrc, fdtrc

    return float(chdtrc(df, df * statistic) if np.isinf(df_denominator) else fdtrc(df, df_denominator, statistic))


def holm(pvalues: np.ndarray) -> np.ndarray:
    """Holm's adjustment for the tests whose p-values are not NaN."""
    order, adjusted = np.argsort(pvalues), np.empty(len(pvalues))
    remaining = np.isfinite(pvalues).sum() - np.arange(len(pvalues))
    adjusted[order] = np.minimum(1, np.maximum.accumulate(pvalues[order] * remaining))
    return adjusted
