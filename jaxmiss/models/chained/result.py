"""The imputations that ``jm.mice`` returns."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, counted, listing
from jaxmiss.models.chained import convergence, running
from jaxmiss.models.chained.log import event_table, judge
from jaxmiss.models.chained.problem import Problem
from jaxmiss.models.pooling.congeniality import Scope
from jaxmiss.models.pooling.imputations import Imputations
from jaxmiss.report import imputation_plots
from jaxmiss.report.document import Document
from jaxmiss.tables.frames import Columns, as_frame, select

STATISTICS = ["mean", "sd", "association"]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ChainedImputations(Imputations):
    """`events` has a row for each column and kind of trouble that its model met."""

    events: pd.DataFrame
    _problem: Problem
    _chains: running.Chains
    _effort: running.Effort

    def __len__(self) -> int:
        return self._effort.m

    @property
    def _rows(self) -> slice:
        """Of the problem's: the new ones, if it has any."""
        return slice(self._problem.n - len(self._frame), None)

    @cached_property
    def _cells(self) -> dict[int, tuple[np.ndarray, np.ndarray, bool]]:
        """For each column with gaps: their known values (NaN if drawn), the draws, and whether all are whole."""
        problem, cells = self._problem, {}
        ends = np.cumsum(problem.gap.sum(1))
        for j, variable in enumerate(problem.variables):
            known = problem.x[j, self._rows][self._incomplete[variable.name].isna().to_numpy()]
            draws = self._chains.draws[:, ends[j] - np.isnan(known).sum() : ends[j]]
            if len(known):
                whole = variable.scale.kind == "plain" and not ((draws % 1).any() or (known % 1 > 0).any())
                cells[j] = known, draws, whole
        return cells

    def _filled(self, index: int, names: list[Hashable]) -> dict[Hashable, Any]:
        filled = {}
        for j, (known, draws, whole) in self._cells.items():
            variable, values = self._problem.variables[j], known.copy()
            if variable.name in names:
                values[np.isnan(known)] = draws[index]
                filled[variable.name] = variable.decode(self._incomplete[variable.name], values, whole)
        return filled

    @property
    def _incomplete(self) -> pd.DataFrame:
        return self._problem.frames[-1]

    @property
    def _scope(self) -> Scope:
        imputer, variables = self._problem.imputer, self._problem.variables
        predictors = {
            str(v.name): {str(variables[k].name) for k in imputer.predictors(v)} | set(map(str, imputer.analysed))
            for j, v in enumerate(variables)
            if j in self._cells and v.method not in ("derived", "constant")
        }
        derived = {str(name): set(map(str, sources)) for name, sources in imputer.sources.items()}
        terms = (
            {frozenset(f.text for f in term) for term in imputer.analysis.formula.terms} if imputer.analysis else set()
        )
        return Scope(predictors, derived, terms, set(map(str, imputer.cluster)))

    @property
    def iterations(self) -> int:
        """How many sweeps each chain made."""
        return self._chains.trace.shape[1]

    @property
    def models(self) -> pd.DataFrame:
        """For each imputed column: its type, its number of gaps, its method and its predictors."""
        imputer, variables, rows = self._problem.imputer, self._problem.variables, {}
        for j, (known, _, _) in self._cells.items():
            variable = variables[j]
            method = {"outcome": "analysis"}.get(
                variable.method, variable.method
            ) + ", compatible" * variable.compatible
            used = [variables[k].name for k in imputer.predictors(variable) if method != "constant"]
            if variable.method == "outcome":
                used = [v.name for v in variables if v is not variable and v.name in imputer.analysed] + used
            if variable.method == "derived":
                used = [v.name for v in variables if v.name in imputer.sources[variable.name]]
            rows[variable.name] = variable.type, len(known), method, tuple(used)
        table = pd.DataFrame(rows.values(), list(rows), ["type", "gaps", "method", "predictors"])
        return table.rename_axis("column")

    @property
    def trace(self) -> pd.DataFrame:
        """By column, imputation and sweep: the imputed values' `mean` and `sd` (of the codes, for a category), and
        the column's `association`, its mean squared correlation with the others."""
        wanted, (m, iterations) = self._problem.wanted, self._chains.trace.shape[:2]
        levels = [self._problem.names(wanted), range(m), range(1, iterations + 1)]
        values = self._chains.trace[..., wanted].transpose(3, 0, 1, 2).reshape(-1, len(STATISTICS))
        return pd.DataFrame(
            values, pd.MultiIndex.from_product(levels, names=["column", "imputation", "iteration"]), STATISTICS
        )

    @property
    def rhat(self) -> pd.DataFrame:
        """R-hat of each trace over the second half of the sweeps. Near 1, the chains have mixed."""
        wanted = self._problem.wanted
        table = pd.DataFrame(convergence.rhat(self._chains.trace).T[wanted], self._problem.names(wanted), STATISTICS)
        return table.rename_axis("column")

    def plot_trace(self, columns: Columns = None) -> Any:
        """A matplotlib figure of each chain's `trace`. Settled chains mingle and show no trend."""
        if not self.iterations:
            raise InputError("Nothing was imputed by a model, so there are no traces.")
        return imputation_plots.traces(self.trace, self.rhat.loc[select(self.rhat.index, columns, "imputed column")])

    def apply(self, data: Any) -> "ChainedImputations":
        """Imputations of new rows, one from each chain. The new rows inform neither the models nor the donors."""
        problem, new = self._problem, as_frame(data).copy()
        if len(self._frame) < problem.n:
            raise InputError("These are imputations of new rows. Apply those that jm.mice returned.")
        needed = [*problem.imputer.cluster, *(v.name for v in problem.variables if v.method != "derived")]
        if absent := [name for name in needed if name not in new]:
            raise InputError(f"The new rows lack the columns {listing(absent)}. Add them, as NaN if they are unknown.")
        both = Problem(problem.imputer, new)
        start = np.full((len(self), both.gap.sum()), np.nan)
        start[:, np.nonzero(both.gap)[1] < both.trained] = self._chains.draws
        rounds = max(1, self.iterations // running.ROUND)
        chains = running.run(both, self._effort, start, rounds)
        events = event_table(both, chains)
        judge(both, chains, events)
        return replace(self, _frame=new, events=events, _problem=both, _chains=chains)

    def _document(self) -> Document:
        title = self._title("by chained equations")
        models = self.models
        tables = {
            "Models": models.assign(predictors=models["predictors"].map(len), rhat=self.rhat.max(axis=1).round(2))
        }
        if len(self.events):
            tables["Events"] = self.events.set_index("column")
        facts = {
            "status": self.status,
            "imputations": len(self),
            "rows": len(self._frame),
            "iterations": self.iterations,
        }
        figures = [self.plot, self.plot_trace] if self.iterations else []
        heading = [title, f"status {self.status}, {counted(self.iterations, 'sweep')}"]
        return Document(heading, tables, self.notes, facts, figures)
