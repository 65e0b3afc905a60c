"""One regression three ways: on the complete cases, pooled over imputations, and by likelihood on every row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError
from jaxmiss.models.chained.clusters import Clusters
from jaxmiss.models.contrasts import odds_ratios
from jaxmiss.models.fit import Fit
from jaxmiss.models.pooling.analyses import REGRESSIONS, formula_columns, is_bayes, parsed
from jaxmiss.models.pooling.pooled import PooledFit
from jaxmiss.models.result import Result
from jaxmiss.report import imputation_plots
from jaxmiss.report.document import Document

LABELS = {"complete_case": "Complete cases", "imputed": "Imputed", "likelihood": "Likelihood"}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """`fits` holds the ``"complete_case"``, ``"imputed"`` and ``"likelihood"`` fits, less any that a note explains.

    `status` is the imputed one's.
    """

    formula: str
    fits: dict[str, Fit]
    notes: tuple[str, ...]
    status: str
    _pooled: PooledFit

    def tidy(self, alpha: float = 0.05) -> pd.DataFrame:
        """One row per term and method, with the rows that the method used and its status."""
        tables = {
            method: fit.tidy(alpha).iloc[:, :7].assign(rows=fit.nobs, status=fit.status)
            for method, fit in self.fits.items()
        }
        table = pd.concat(tables, names=["method", "term"]).swaplevel()
        terms = dict.fromkeys([*self.fits["imputed"].terms, *table.index.get_level_values("term")])
        return table.loc[[(term, method) for term in terms for method in tables if (term, method) in table.index]]

    def odds_ratios(self, alpha: float = 0.05) -> pd.DataFrame:
        """`tidy` as odds ratios, for a logistic model."""
        return odds_ratios(self._pooled, self.tidy(alpha), ["rows", "status"])

    def plot(self) -> Any:
        """A matplotlib forest plot, of odds ratios for a logistic model."""
        terms = list(self.fits["imputed"].terms)
        tables = {f"{LABELS[method]} ({fit.nobs:,} rows)": fit.tidy() for method, fit in self.fits.items()}
        slopes = [term for term in terms if term != "Intercept"] or terms
        return imputation_plots.side_by_side(self.formula, tables, slopes, self._pooled._log_odds)

    def _document(self) -> Document:
        lines = [f"{method}: {fit.nobs} rows, status {fit.status}" for method, fit in self.fits.items()]
        tables = {"Estimates": self.tidy().drop(columns=["statistic", "df", "rows", "status"])}
        return Document([self.formula, *lines], tables, self.notes, self._pooled._document().facts, [self.plot])


def compare(
    pooled: PooledFit, data: pd.DataFrame, model: Callable[..., Any], written: str, options: dict[str, Any]
) -> Comparison:
    formula = parsed(model, (written,), data, options)
    if formula is None:
        raise InputError("compare takes a jaxmiss model with a formula, as in compare(jm.logistic, 'y ~ x + z').")
    complete, notes = data[formula_columns(formula, data, {})].notna().all(axis=1).to_numpy(), list[str]()
    runs = {"complete_case": lambda: model(written, data[complete], **options)}
    if model in REGRESSIONS:
        runs["complete_case"] = lambda: model(
            written, data, **options | {"method": "complete_case", "mechanism": "mar", "auxiliary": None}
        )
    elif formula.labels:
        subject = formula.repeated.subject if formula.repeated else formula.random[0].factors
        codes = Clusters.of(data.rename(columns=str)[list(subject)]).codes
        complete = np.bincount(codes, ~complete)[codes] == 0
        rows = "" if is_bayes(model) else " The likelihood uses every complete row."
        notes.append(f"Complete cases are the groups without any gap.{rows}")
    if model in REGRESSIONS or formula.labels or is_bayes(model):
        runs["likelihood"] = lambda: model(written, data, **options)
    fits: dict[str, Fit] = {"imputed": pooled}
    for method, run in runs.items():
        try:
            fits[method] = run()
        except InputError as error:
            notes.append(f"{method} is left out: {error}")
    fits = {method: fits[method] for method in LABELS if method in fits}
    said = {
        note: [method for method, fit in fits.items() if note in fit.notes]
        for fit in fits.values()
        for note in fit.notes
    }
    notes += [note if len(methods) == len(fits) else f"({', '.join(methods)}) {note}" for note, methods in said.items()]
    return Comparison(written, fits, tuple(notes), pooled.status, pooled)
