"""A formula with random effects and offsets, and those parts of it bound to a table."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_choice, listing
from jaxmiss.tables.formula.design import Design, evaluate
from jaxmiss.tables.formula.expressions import compile_factor
from jaxmiss.tables.formula.lifting import lift
from jaxmiss.tables.formula.model_frame import Binder, Formula, bind
from jaxmiss.tables.formula.syntax import Factor

MAX_EFFECTS = 50


class GroupedFormula:
    """The parts of a mixed model's formula, checked against the columns `names`."""

    def __init__(self, text: str, names: tuple[str, ...]) -> None:
        lifted, blank = lift(text), pd.DataFrame(columns=list(names))
        self.text, self.random, self.repeated = text, lifted.random, lifted.repeated
        labels = [name for term in self.random for name in term.factors]
        if self.repeated:
            labels += [*self.repeated.subject, *self.repeated.by, self.repeated.visit]
        for name in labels:
            check_choice("column", name, names)
        self.labels = list(dict.fromkeys(labels))  # the columns that say where a row belongs
        self.offsets = {offset: compile_factor(Factor(offset.strip(), False), names) for offset in lifted.offsets}
        offset_columns = [name for node in self.offsets.values() for name in node.columns]
        self.fixed = Formula(f"{lifted.response} ~ {lifted.fixed}", blank, aside=[*self.labels, *offset_columns])
        self.effects = [Formula(f"{lifted.response} ~ {term.effects}", blank) for term in self.random]
        slopes = [name for effects in self.effects for name in effects.covariates]
        self.covariates = list(dict.fromkeys([*self.fixed.covariates, *slopes, *offset_columns]))
        if both := [name for name in self.fixed.response.columns if name in self.labels]:
            raise InputError(f"{listing(both)} is the response, so it cannot name groups or visits too.")


@lru_cache(maxsize=256)
def _parsed(text: str, names: tuple[str, ...]) -> GroupedFormula:
    return GroupedFormula(text, names)


def grouped_formula(text: Any, frame: pd.DataFrame) -> GroupedFormula:
    """The parsed formula, for a frame whose column names are text."""
    if not isinstance(text, str):
        raise InputError(f"The formula comes first, as text such as 'y ~ t + (1 | id)', not {type(text).__name__}.")
    return _parsed(text, tuple(frame.columns.tolist()))


def _factorize(values: Any) -> tuple[np.ndarray, Any]:
    """Sorted codes and levels. Whole numbers in a narrow range, as identifiers often are, need no hashing."""
    if isinstance(values.dtype, np.dtype) and values.dtype.kind == "i":
        values = np.asarray(values, int)
        if (span := int(values.max()) - int(values.min())) < 4 * len(values):
            shifted, present = values - values.min(), np.zeros(span + 1, bool)
            present[shifted] = True
            return (np.cumsum(present) - 1)[shifted], np.flatnonzero(present) + values.min()
    return pd.factorize(values, sort=True)


class Grouping:
    """The combinations of the columns `factors` that occur in a frame without gaps in them, in sorted order."""

    def __init__(self, frame: pd.DataFrame, factors: Sequence[str]) -> None:
        self.factors, self.name = tuple(factors), ":".join(factors)
        codes, self._values = zip(*(_factorize(frame[name]) for name in factors), strict=True)
        for name, values in zip(factors, self._values, strict=True):
            if values.dtype.kind == "f" and np.isinf(np.asarray(values, float)).any():
                raise InputError(f"Column {name!r} is infinite in some row. Use NaN for a missing value.")
            if values.dtype == object and len(set(map(str, values))) < len(values):
                raise InputError(f"Column {name!r} holds the same label as a number and as text. Give it one type.")
        self.codes, self._parts = codes[0], [np.arange(len(self._values[0]))]
        for inner, values in zip(codes[1:], self._values[1:], strict=True):
            self.codes, pairs = _factorize(self.codes * len(values) + inner)
            self._parts = [*(part[pairs // len(values)] for part in self._parts), pairs % len(values)]
        self.count = len(self._parts[0])

    @cached_property
    def levels(self) -> pd.Index:
        values = [np.asarray(v, object)[part] for v, part in zip(self._values, self._parts, strict=True)]
        if len(values) == 1:
            return pd.Index(values[0].tolist(), name=self.name)
        return pd.MultiIndex.from_arrays(values, names=self.factors)

    def require(self, frame: pd.DataFrame) -> None:
        """Refuse a frame in which no row could be placed."""
        if absent := [name for name in self.factors if name not in frame.columns]:
            raise InputError(f"The data lack {listing(absent)}. Add it, or predict with population=True.")

    def find(self, frame: pd.DataFrame) -> np.ndarray:
        """The code of each row of another frame: -1 for a new group, a gap or an absent column."""
        if not set(self.factors) <= set(frame.columns):
            return np.full(len(frame), -1)
        values = frame[list(self.factors)].astype(object)
        for name, known in zip(self.factors, self._values, strict=True):
            known, given = set(known.tolist()), values[name].dropna().unique().tolist()
            if alike := {str(v).removesuffix(".0") for v in given if v not in known} & {
                str(v).removesuffix(".0") for v in known
            }:
                raise InputError(f"{name!r} holds {min(alike)} as another type than in the fit: text against a number.")
        return self.levels.get_indexer(pd.MultiIndex.from_frame(values) if values.shape[1] > 1 else values.iloc[:, 0])


def parents(inner: np.ndarray, outer: np.ndarray) -> np.ndarray | None:
    """For two groupings of the rows as codes, the outer group that holds each inner one, if they are nested."""
    found = np.zeros(inner.max() + 1, int)
    found[inner] = outer
    return found if inner is outer or np.array_equal(found[inner], outer) else None


class RandomTerm(NamedTuple):
    """Random effects with a covariance matrix of their own. ``||`` makes one term per effect."""

    grouping: Grouping
    names: tuple[str, ...]
    design: Design
    take: tuple[int, ...]  # among the design's columns

    def matrix(self, columns: dict[str, Any], n: int, state: Any, xp: Any = np) -> Any:
        """The effects' columns (q, n)."""
        return self.design.matrix(columns, n, state, xp)[self.take[0] : self.take[-1] + 1]


def bind_random(formula: GroupedFormula, frame: pd.DataFrame, binder: Binder) -> list[RandomTerm]:
    """The random-effect terms, on rows without gaps in `formula.labels`. Their state is the `binder`'s."""
    groupings = {factors: Grouping(frame, factors) for factors in {term.factors: 0 for term in formula.random}}
    terms, seen = [], set()
    for term, effects in zip(formula.random, formula.effects, strict=True):
        design, columns = bind(effects, binder)
        grouping, every = groupings[term.factors], tuple(range(len(columns)))
        if len(columns) > MAX_EFFECTS:
            raise InputError(
                f"({term.effects} | {grouping.name}) has {len(columns)} effects; the limit is {MAX_EFFECTS}."
            )
        if grouping.count < 2:
            raise InputError(f"{grouping.name!r} has only one group in the rows used, so it can have no variance.")
        for column in columns:
            if (frozenset(term.factors), column.name) in seen:
                raise InputError(
                    f"The formula gives {grouping.name!r} a random {column.name} twice. Every term has an intercept "
                    f"unless it starts with '0 +', as in (1 | {grouping.name}) + (0 + t | {grouping.name})."
                )
            seen.add((frozenset(term.factors), column.name))
        for take in [every] if term.correlated else [(j,) for j in every]:
            terms.append(RandomTerm(grouping, tuple(columns[j].name for j in take), design, take))
    return terms


class Offset:
    """The sum of a formula's offsets. Its state is the `binder`'s."""

    def __init__(self, formula: GroupedFormula, binder: Binder) -> None:
        self._nodes = [binder.bind(node, text, outermost=False) for text, node in formula.offsets.items()]
        for node, text in zip(self._nodes, formula.offsets, strict=True):
            binder.observed(node, text)

    def __call__(self, columns: dict[str, Any], state: Any, xp: Any = np) -> Any:
        """(n,), or zero without offsets."""
        return sum((evaluate(node, columns, state, xp) for node in self._nodes), 0.0)
