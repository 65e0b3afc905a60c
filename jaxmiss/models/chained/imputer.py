"""The options of ``jm.mice``, checked and bound to a frame: what is imputed from what, and how."""

import numbers
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_between, counted, listing, warn
from jaxmiss.kernels.missing.chained.plan import CATEGORICAL
from jaxmiss.models.chained import variables
from jaxmiss.models.chained.clusters import Clusters
from jaxmiss.models.chained.expressions import Analysis, Computed, with_derived
from jaxmiss.models.chained.variables import DEFAULTS, Variable
from jaxmiss.tables import frames
from jaxmiss.tables.column_types import ColumnType, column_type
from jaxmiss.tables.frames import LARGEST, Columns, select

MAX_DESIGN = 1000


@dataclass(frozen=True)
class Options:
    columns: Columns
    methods: Any
    predictors: Any
    bounds: Any
    derived: Any
    delta: Any
    cluster: Columns
    analysis: Any


def _by_column(option: str, value: Any, available: Iterable[Hashable] | None) -> dict[Hashable, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise InputError(f"{option} must be a dict from column names to their settings, not {type(value).__name__}.")
    if value and available is not None:
        select(available, list(value), f"column in {option}:")
    return dict(value or {})


def _bounds(name: Hashable, pair: Any) -> tuple[float, float]:
    if (
        isinstance(pair, tuple | list)
        and len(pair) == 2
        and all(v is None or isinstance(v, numbers.Real) for v in pair)
    ):
        low, high = (default if v is None else float(v) for v, default in zip(pair, (-np.inf, np.inf), strict=True))
        if low < high:
            return low, high
    raise InputError(f"The bounds of {name!r} must be (low, high), with None for no limit; got {pair!r}.")


class Imputer:
    """Everything that is fixed on the training rows, `frame`, to which the derived columns have been added."""

    def __init__(self, frame: pd.DataFrame, options: Options) -> None:
        self.derived: dict[Hashable, Computed] = {}
        self.notes: list[str] = []
        given = frame
        for name, text in _by_column("derived", options.derived, None).items():
            self.derived[name] = Computed(f"derived[{name!r}]", text, frame)
            frame = with_derived(frame, name, self.derived[name], check=True)
        self.frame, self._by_text = frame, {str(name): name for name in frame}
        self.sources = self._sources(given)
        self.cluster = [] if options.cluster is None else select(frame.columns, options.cluster, "cluster column")
        self.analysis = None if options.analysis is None else Analysis(options.analysis, frame)
        if self.analysis and self.cluster:
            raise InputError("`analysis` is a model for independent rows, so it does not go with `cluster`.")
        self._numeric_method = options.methods if isinstance(options.methods, str) else None
        self._methods = _by_column("methods", None if self._numeric_method else options.methods, frame.columns)
        self._predictors = {
            name: select(frame.columns, chosen, f"predictor of {name!r}:") if chosen != [] else []
            for name, chosen in _by_column("predictors", options.predictors, frame.columns).items()
        }
        self.bounds = {
            name: _bounds(name, v) for name, v in _by_column("bounds", options.bounds, frame.columns).items()
        }
        self.delta = {
            name: self._delta(name, v) for name, v in _by_column("delta", options.delta, frame.columns).items()
        }
        self.variables = self._variables(options.columns)
        for variable in self.variables:
            self._check_settings(variable)

    def _sources(self, given: pd.DataFrame) -> dict[Hashable, set[Hashable]]:
        """The columns that each derived one comes from, at any remove."""
        sources: dict[Hashable, set[Hashable]] = {}
        for name, computed in self.derived.items():
            direct = [self._by_text[source] for source in computed.sources]
            if early := [source for source in direct if source in self.derived and source not in sources]:
                raise InputError(f"Derived column {name!r} needs {listing(early)}, which must be derived before it.")
            sources[name] = set(direct).union(*(sources.get(source, ()) for source in direct))
            if name in given and (kept := (given[name].notna() & self.frame[direct].isna().any(axis=1)).sum()):
                self.notes.append(
                    f"In {counted(kept, 'row')} {name!r} is observed and a source is not, so the two can disagree."
                )
        return sources

    def _delta(self, name: Hashable, value: Any) -> float | Computed:
        if isinstance(value, str):
            return Computed(f"delta[{name!r}]", value, self.frame)
        return check_between(f"delta[{name!r}]", value, -LARGEST, LARGEST)

    def _with_sources(self, names: Iterable[str]) -> set[Hashable]:
        own = {self._by_text[name] for name in names}
        return own.union(*(self.sources.get(name, ()) for name in own))

    def _variables(self, columns: Columns) -> list[Variable]:
        frame, analysis = self.frame, self.analysis
        self.analysed = self._with_sources([analysis.response, *analysis.covariates]) if analysis else set()
        needed = self.analysed.union(self._methods, self._predictors, self.bounds, self.delta, self.derived)
        needed = needed.union(*self._predictors.values(), *self.sources.values())
        listed = set(select(frame.columns, columns))
        types = {name: column_type(frame[name]) for name in frame if name in (listed | needed) - set(self.cluster)}
        types |= {name: "number" for name in self.derived if name in types}
        used, notes = variables.choose(frame, types, needed if columns is None else needed | listed)
        if unusable := [name for name in frame if name in needed and name not in used]:
            raise InputError(
                f"The options name {listing(unusable)}, which cannot take part: each is the cluster, an identifier, "
                "a date or free text, or has too few values or too many levels."
            )
        if not used:
            raise InputError(" ".join(["The table has no numeric or categorical column to impute from.", *notes]))
        self.notes += notes
        left = [name for name, held in types.items() if name not in used and held in ("empty", *DEFAULTS)]
        if left := [name for name in left if frame[name].hasnans]:
            self.notes.append(f"Gaps remain in {listing(left)}, which cannot be imputed.")
            warn(self.notes[-1])
        chosen = [self._variable(name, held) for name, held in used.items()]
        if (size := 1 + sum(max(1, variable.count - 1) for variable in chosen)) > MAX_DESIGN:
            raise InputError(
                f"The columns and levels make {size:,} predictors; the limit is {MAX_DESIGN:,}. Use fewer `columns`."
            )
        if self.cluster:
            clusters = Clusters.of(frame[self.cluster])
            chosen = [self._in_clusters(variable, clusters) for variable in chosen]
        return chosen

    def _variable(self, name: Hashable, held: ColumnType) -> Variable:
        column, method, analysis = self.frame[name], self._methods.get(name), self.analysis
        is_response = analysis is not None and str(name) == analysis.response
        if method is not None and (name in self.derived or is_response):
            raise InputError(f"Column {name!r} is derived or is the analysis's response, so it takes no method.")
        if name in self.derived:
            if is_response:
                raise InputError(f"The analysis's response {name!r} cannot be derived. Compute it first.")
            return Variable(name, held, "derived")
        if held == "constant":
            return Variable(name, held, "constant", variables.levels_of(column))
        compatible = name in self.analysed and not is_response
        if analysis and held == "number" and str(name) in analysis.factors:
            method = method or "multinomial"
        if method is None and held == "number":
            method = "normal" if name in self.analysed else self._numeric_method
        if method is not None:
            variables.check_method(column, held, method, bool(self.cluster))
        method = method or DEFAULTS.get(held, "two_level" if self.cluster else "pmm")
        if compatible and method == "pmm":
            raise InputError(f"Matching cannot make {name!r} compatible with the analysis. Use 'normal' with `bounds`.")
        if is_response and (held not in ("number", "binary") or method == "multinomial"):
            raise InputError(f"The analysis's response {name!r} must be numeric or have two values.")
        categorical = method in CATEGORICAL or frames.kind(column) != "number"
        variable = Variable(name, held, "outcome" if is_response else method, compatible=compatible)
        if categorical:
            return replace(variable, levels=variables.levels_of(column))
        if analysis and name in self.analysed:
            return replace(variable, scale=analysis.scale(str(name), column.dropna().to_numpy(float)))
        return variable

    def _in_clusters(self, variable: Variable, clusters: Clusters) -> Variable:
        if variable.method in ("derived", "constant") or not clusters.is_constant_within(variable.encode(self.frame)):
            return variable
        return replace(variable, between=True, method="pmm" if variable.method == "two_level" else variable.method)

    def _check_settings(self, variable: Variable) -> None:
        name = variable.name
        if variable.method in ("derived", "constant") and any(
            name in o for o in (self.bounds, self.delta, self._predictors)
        ):
            raise InputError(f"Column {name!r} is {variable.method}, so it takes no bounds, delta or predictors.")
        if name in self.bounds:
            if variable.levels is not None:
                raise InputError(f"Column {name!r} is imputed as a category, so it takes no bounds.")
            low, high = self.bounds[name]
            inside = self.frame[name].dropna().astype(float).between(low, high)
            if not inside.any():
                raise InputError(f"No observed value of {name!r} lies within its bounds, {low:g} to {high:g}.")
            if not inside.all():
                self.notes.append(f"Kept {counted((~inside).sum(), 'observed value')} of {name!r} outside its bounds.")
        if name in self.delta:
            if variable.compatible or variable.scale.kind != "plain":
                raise InputError(
                    f"With `analysis`, a delta can shift the plain response or an auxiliary column, not {name!r}."
                )
            if variable.levels is not None and (
                variable.method == "pmm" or (variable.method == "multinomial" and variable.count > 2)
            ):
                raise InputError(
                    f"A delta for the category {name!r} shifts log odds, so it needs the logistic or ordinal method."
                )

    def predictors(self, variable: Variable) -> list[int]:
        """The positions of the columns that predict `variable`."""
        name, chosen = variable.name, self._predictors.get(variable.name)
        barred = {name, *(derived for derived, sources in self.sources.items() if name in sources)}
        if self.analysis and name in self.analysed:
            # The response reaches its covariates through the analysis, which takes only the others as they stand.
            modelled = self.analysed if variable.method == "outcome" else {self._by_text[self.analysis.response]}
            barred |= modelled | {derived for derived, sources in self.sources.items() if sources & modelled}
        return [
            j
            for j, other in enumerate(self.variables)
            if other.method != "constant" and other.name not in barred and (chosen is None or other.name in chosen)
        ]
