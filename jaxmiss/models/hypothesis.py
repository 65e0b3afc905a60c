"""The result of a hypothesis test."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TestResult:
    """A test statistic with its degrees of freedom and p-value."""

    __test__ = False  # not a test for pytest to collect

    title: str
    statistic: float
    df: float
    pvalue: float
    status: str = "ok"
    notes: tuple[str, ...] = ()
    df_denominator: float | None = None  # of an F test

    def __repr__(self) -> str:
        df = f"{self.df:g}" if self.df_denominator is None else f"{self.df:g} and {self.df_denominator:.4g}"
        figures = f"statistic {self.statistic:.6g}, df {df}, p-value {self.pvalue:.4g}"
        status = "" if self.status == "ok" else f" (status {self.status})"
        return "\n".join([f"{self.title}: {figures}{status}", *(f"Note: {note}" for note in self.notes)])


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
