"""The result of a hypothesis test."""

from dataclasses import dataclass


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

    def __repr__(self) -> str:
        figures = f"statistic {self.statistic:.6g}, df {self.df:g}, p-value {self.pvalue:.4g}"
        status = "" if self.status == "ok" else f" (status {self.status})"
        return "\n".join([f"{self.title}: {figures}{status}", *(f"Note: {note}" for note in self.notes)])
