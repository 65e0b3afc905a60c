"""The rows that a mixed model uses, and its formula bound to them."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_choice, counted, listing
from jaxmiss.models.aliasing import aliased_note
from jaxmiss.models.hypotheses import Hypotheses
from jaxmiss.models.mixed.visits import Visits, in_visit_order
from jaxmiss.tables import frames
from jaxmiss.tables.formula.grouped import GroupedFormula, Grouping, Offset, bind_random
from jaxmiss.tables.formula.model_frame import Binder, Coder, bind

FEW_GROUPS = 5


class Encoded(NamedTuple):
    x: np.ndarray  # (p, n), with the aliased columns
    z: list[np.ndarray]  # (q, n) for each random term
    offset: Any


def row_weights(weights: Any, frame: pd.DataFrame) -> np.ndarray:
    if isinstance(weights, str):
        check_choice("weights column", weights, frame.columns)
        weights = frame[weights]
    if np.shape(weights) != (len(frame),) or (isinstance(weights, pd.Series) and not weights.index.equals(frame.index)):
        raise InputError("weights must name a column, or hold one number for each row, in the order of the rows.")
    values = frames.numbers(pd.Series(weights).to_frame("weights"), ["weights"])[:, 0]
    if (values < 0).any():
        raise InputError(f"The weight of row {frame.index[values < 0][:1].tolist()[0]!r} is negative.")
    return values


def _copied(column: pd.Series) -> Any:
    return column.to_numpy(copy=True) if isinstance(column.dtype, np.dtype) else column.array.copy()


class Dataset:
    """`frame` and `response` hold every row given, and `used` marks those with nothing missing."""

    def __init__(self, formula: GroupedFormula, frame: pd.DataFrame, y: np.ndarray, weights: Any) -> None:
        self.formula, self.notes, self.index, self.response = formula, list[str](), frame.index, y
        self._given = {name: _copied(frame[name]) for name in dict.fromkeys([*formula.covariates, *formula.labels])}
        if formula.repeated:
            self._given[formula.repeated.visit] = _copied(in_visit_order(frame[formula.repeated.visit]))
        weight = None if weights is None else row_weights(weights, frame)
        self.given_weight = weight
        self.used = self._usable(y, weight)
        take = slice(None) if self.used.all() else np.flatnonzero(self.used)
        self.y, self.weight = y[take], None if weight is None else weight[take]
        self.n = len(self.y)
        index, given = self.index[take], self._given.items()
        rows = frames.Picked({name: pd.Series(v[take], index, v.dtype, name, copy=False) for name, v in given}, index)
        self.coder = Coder(rows, formula.covariates)
        self.values = self.coder(rows, formula.covariates)
        binder = Binder(self.coder, self.values, {name: values.dtype for name, values in self._given.items()})
        self.design, self.columns = bind(formula.fixed, binder)
        self.terms, self._offset = bind_random(formula, rows, binder), Offset(formula, binder)
        self.state, self.visits = binder.state, Visits(formula.repeated, rows) if formula.repeated else None
        self.notes += [
            f"{name!r} has only {counted(grouping.count, 'group')}, so its variance is poorly determined."
            for name, grouping in self.groupings.items()
            if grouping.count < FEW_GROUPS
        ]

    def _usable(self, y: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
        scored, gaps = ~np.isnan(y), {name: pd.isna(values) for name, values in self._given.items()}
        gaps |= {} if weight is None else {"a positive weight": ~(weight > 0)}
        gaps = {name: gap for name, gap in gaps.items() if (gap & scored).any()}
        used = scored & ~np.any([np.zeros_like(scored), *gaps.values()], axis=0)
        if not used.any():
            empty = [name for name, gap in gaps.items() if gap[scored].all()] or list(gaps)
            raise InputError(f"No row has the response and {listing(empty)}. Leave such columns out of the formula.")
        if absent := len(y) - int(scored.sum()):
            lack = counted(absent, "row lacks", "rows lack")
            self.notes.append(f"{lack} the response. The likelihood uses the rest, which assumes MAR.")
        if gaps:
            counts = ", ".join(f"{name} in {int((gap & scored).sum()):,}" for name, gap in gaps.items())
            self.notes.append(f"Dropped {counted((scored & ~used).sum(), 'row')} with a response, for gaps: {counts}.")
        return used

    @cached_property
    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self._given, self.index)

    @cached_property
    def groupings(self) -> dict[str, Grouping]:
        found = [term.grouping for term in self.terms] + ([self.visits.subjects] if self.visits else [])
        return {grouping.name: grouping for grouping in found}

    def grouping(self, name: str | None) -> Grouping:
        """One of the formula's groupings; by default the first."""
        if not self.groupings:
            raise InputError("The model has no groups.")
        name = next(iter(self.groupings)) if name is None else name
        check_choice("grouping", name, self.groupings)
        return self.groupings[name]

    def encode(self, values: dict[str, np.ndarray] | None = None, n: int = 0) -> Encoded:
        """The model's columns in the rows used, or for `n` rows of other coded `values`."""
        values, n = (self.values, self.n) if values is None else (values, n)
        with np.errstate(all="ignore"):
            z = [term.matrix(values, n, self.state) for term in self.terms]
            return Encoded(self.design.matrix(values, n, self.state), z, self._offset(values, self.state))

    def encode_frame(self, frame: pd.DataFrame) -> tuple[Encoded, np.ndarray]:
        """The model's columns in another frame, and which of its rows have them all. The others hold zeros."""
        values, n = self.coder(frame, self.formula.covariates), len(frame)
        known = ~np.isnan([np.zeros(n), *values.values()]).any(0)
        x, z, offset = self.encode({name: np.where(known, v, self.values[name][0]) for name, v in values.items()}, n)
        known &= np.isfinite(np.vstack([x, *z, offset * np.ones(n)])).all(0)
        return Encoded(np.where(known, x, 0.0), [np.where(known, own, 0.0) for own in z], offset), known

    def hypotheses(self, keep: np.ndarray) -> Hypotheses:
        """`keep` marks the columns that are not aliased."""
        values = {name: self.values[name] for name in self.formula.fixed.covariates}
        return Hypotheses(self.design, self.state, self.columns, keep, values, self.coder.levels, self.n)

    def notes_with(self, keep: np.ndarray) -> list[str]:
        return self.notes + aliased_note(self.columns, keep)

    def by_row(self, values: np.ndarray) -> np.ndarray:
        """Values (n, ...) of the rows used, among all the rows given."""
        result = np.full((len(self.used), *values.shape[1:]), np.nan)
        result[self.used] = values
        return result

    def component_names(self, order: list[int]) -> list[str]:
        """Those of the random terms in this order."""
        names = []
        for grouping, effects, *_ in (self.terms[j] for j in order):
            names += [f"var[{grouping.name}: {effect}]" for effect in effects]
            names += [f"cor[{grouping.name}: {a}, {b}]" for j, a in enumerate(effects) for b in effects[j + 1 :]]
        return names
