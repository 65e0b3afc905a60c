"""An imputer and the rows to complete, as the kernel's plan and arrays."""

import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, listing
from jaxmiss.kernels.missing.chained.chain import Table, gap_block
from jaxmiss.kernels.missing.chained.plan import Plan, Settings, Visit, arrange
from jaxmiss.models.chained import expressions
from jaxmiss.models.chained.clusters import Clusters
from jaxmiss.models.chained.expressions import Computed, with_derived
from jaxmiss.models.chained.imputer import Imputer
from jaxmiss.models.chained.variables import Variable
from jaxmiss.tables import frames
from jaxmiss.tables.frames import bucket, pad_rows

TWINS_ABOVE = 0.97  # the correlation at which two columns that are missing together would hold each other still
MAX_COEFFICIENTS = 3000


class Problem:
    """The training rows, followed by the `new` ones if there are any. Only training rows inform the models."""

    def __init__(self, imputer: Imputer, new: pd.DataFrame | None = None) -> None:
        self.imputer, self.variables, self.trained = imputer, imputer.variables, len(imputer.frame)
        self.frames = [imputer.frame]
        if new is not None:
            for name, computed in imputer.derived.items():
                new = with_derived(new, name, computed, check=False)
            self.frames.append(new)
        self.n = sum(map(len, self.frames))
        if (cells := self.n * sum(max(1, variable.count - 1) for variable in self.variables)) > frames.MAX_CELLS:
            raise InputError(f"The rows times the predictors make {cells:,} cells; the limit is {frames.MAX_CELLS:,}.")
        self.x = np.array([np.concatenate([v.encode(frame) for frame in self.frames]) for v in self.variables])
        labels = [frame[imputer.cluster] for frame in self.frames]
        self.clusters = Clusters.of(pd.concat(labels)) if imputer.cluster else None
        for values, variable in zip(self.x, self.variables, strict=True):
            if variable.method == "constant":
                values[:] = 0
            elif variable.between and self.clusters:
                values[self.trained :] = self.clusters.known(values)[self.trained :]
                values[: self.trained] = Clusters._make(a[: self.trained] for a in self.clusters).known(
                    values[: self.trained]
                )
        self.gap = np.isnan(self.x)
        self.wanted = self.gap[:, 0 if new is None else self.trained :].any(1)
        self.twins = self._twins()
        self.visits = self._visits() if self.wanted.any() else []

    def names(self, which: Any) -> list[Hashable]:
        return [variable.name for variable in itertools.compress(self.variables, which)]

    def _twins(self) -> list[list[int]]:
        """Groups of nearly collinear columns that have gaps in the same rows."""
        plain = [
            v.levels is None and v.method in ("pmm", "normal", "two_level") and not v.compatible for v in self.variables
        ]
        candidates = np.flatnonzero(self.wanted & plain)
        if len(candidates) < 2:
            return []
        x, gap = self.x[candidates, : self.trained : 1 + self.trained // 4096], self.gap[candidates].astype(np.float32)
        close = np.abs(pd.DataFrame(x.T).corr(min_periods=8).to_numpy()) > TWINS_ABOVE
        close &= gap @ gap.T > 0
        groups, free = [], np.ones(len(candidates), bool)
        for row in close:
            if (row & free).sum() > 1:
                groups.append(candidates[row & free].tolist())
                free &= ~row
        return groups

    def _delta(self, variable: Variable, gap: np.ndarray) -> np.ndarray | None:
        delta = self.imputer.delta.get(variable.name)
        if not isinstance(delta, Computed):
            return np.full(bucket(self.n), delta) if delta else None
        values = np.concatenate([delta(frame) for frame in self.frames])
        if not np.isfinite(values[gap]).all():
            raise InputError(
                f"delta[{variable.name!r}] has no value in some rows with a gap. Use complete columns in it."
            )
        return pad_rows(np.where(gap, values, 0.0), 0.0)

    def _visit(self, j: int) -> Visit:
        variable = self.variables[j]
        with np.errstate(all="ignore"):
            ends = variable.scale.forward(np.array(self.imputer.bounds.get(variable.name, (-np.inf, np.inf))))
        low, high = np.sort(np.where(np.isnan(ends), -np.inf, ends))
        low = max(low, 0.0) if variable.scale.kind == "sqrt" else low
        settings = variable.compatible, variable.between, (low, high), self._delta(variable, self.gap[j])
        return Visit(j, variable.method, self.imputer.predictors(variable), *settings)

    def _visits(self) -> list[Visit]:
        """Left to right, with the analysis first. Each derived column follows its sources."""
        methods = [variable.method for variable in self.variables]
        order = [j for j in np.flatnonzero(self.wanted).tolist() if methods[j] not in ("derived", "outcome")]
        order.sort(key=lambda j: next((group[0] for group in self.twins if j in group), j))
        weighed = [j for j in order if self.variables[j].compatible]
        if "outcome" in methods:
            # Where the response is missing, covariates are drawn without it, so it is drawn again after them.
            y = methods.index("outcome")
            order = [y] * bool(weighed) + weighed + [y] * int(self.wanted[y]) + [j for j in order if j not in weighed]
        position = {variable.name: j for j, variable in enumerate(self.variables)}
        visits = []
        for j in order:
            visits.append(visit := self._visit(j))
            if later := [other for group in self.twins if j in group for other in group if other > j]:
                rest = [other for other in visit.predictors if other not in later]
                visits.append(visit._replace(predictors=rest, only=pad_rows(self.gap[later].all(0), False)))
            sources = self.imputer.sources
            visits += [Visit(position[name], "derived") for name in sources if self.variables[j].name in sources[name]]
        return visits or [Visit(position[name], "derived") for name in self.imputer.derived]

    def arrays(self, iterations: int, donors: int) -> tuple[Plan, Settings, Table]:
        imputer, variables, analysis = self.imputer, self.variables, self.imputer.analysis
        names = [variable.name for variable in variables]
        derived = {names.index(name): computed for name, computed in imputer.derived.items()}
        read = {*(analysis.covariates if analysis else ()), *(name for c in derived.values() for name in c.sources)}
        state = {
            "lookups": expressions.lookups(variables, read),
            "derived": {j: computed.state for j, computed in derived.items()},
            "terms": analysis and analysis.state,
        }
        plan, settings = arrange(
            [variable.count for variable in variables],
            self.visits,
            gap_block(bucket(self.n)),
            iterations=iterations,
            donors=donors,
            clusters=bucket(int(self.clusters.codes.max()) + 2) if self.clusters else 0,
            derived=tuple((j, expressions.derived_expression(c, variables, j)) for j, c in derived.items()),
            outcome=analysis.outcome(variables) if analysis else None,
            state=state,
        )
        if large := [number for number, step in enumerate(plan.steps) if step.parameters > MAX_COEFFICIENTS]:
            columns = [names[j] for j in settings.visits.column[np.isin(settings.visits.step, large)]]
            raise InputError(
                f"The models of {listing(columns)} have over {MAX_COEFFICIENTS:,} coefficients (levels times "
                "predictors). Merge levels, or give these columns fewer `predictors`."
            )
        # Padding holds an observed value, so that it has no gaps and stays within every formula's domain.
        x = pad_rows(self.x.T, self.x[np.arange(len(self.x)), np.argmin(self.gap, 1)]).T
        table = Table(
            np.ascontiguousarray(x), 1.0 * (np.arange(x.shape[1]) < self.trained), terms=analysis and analysis.keep
        )
        if self.clusters:
            codes, leaders = pad_rows(self.clusters.codes, plan.clusters - 1), pad_rows(self.clusters.leaders, 0)
            table = table._replace(cluster=codes, leader=leaders)
        return plan, settings, table
