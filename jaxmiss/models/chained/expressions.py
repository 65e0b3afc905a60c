"""The formulas among the options of ``jm.mice``: derived columns, delta shifts and the analysis."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxmiss.errors import InputError
from jaxmiss.kernels.missing.chained.plan import Column, Expression, Outcome
from jaxmiss.models.chained.variables import Variable
from jaxmiss.models.regression.scales import Scale, choose_scale
from jaxmiss.tables import frames
from jaxmiss.tables.formula.design import Design, evaluate
from jaxmiss.tables.formula.expressions import Node, compile_factor
from jaxmiss.tables.formula.model_frame import Binder, Formula, bind, independent
from jaxmiss.tables.formula.syntax import MAX_LENGTH, Factor

AGREEMENT = 0.05  # the median relative difference allowed between a derived column and its expression


class Computed:
    """An expression in a frame's columns, with its levels and centres frozen."""

    def __init__(self, what: str, text: Any, frame: pd.DataFrame) -> None:
        if not isinstance(text, str) or len(text) > MAX_LENGTH:
            raise InputError(f"{what} must be an expression such as 'weight / height**2', not {str(text)[:100]!r}.")
        frame = frame.rename(columns=str)
        node = compile_factor(Factor(text.strip(), False), list(frame.columns))
        binder = Binder.of(frame, node.columns)
        self.text, self.sources, self.node = text, node.columns, binder.bind(node, text, outermost=False)
        binder.observed(self.node, text)
        self._coder, self.state = binder.coder, tuple(binder.state)

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        """Its values, NaN in the rows that lack one of its columns."""
        columns = self._coder(frame.rename(columns=str), self.sources)
        with np.errstate(all="ignore"):
            values = evaluate(self.node, columns, self.state, np)
        return np.where(np.isnan(list(columns.values())).any(0), np.nan, values)


def with_derived(frame: pd.DataFrame, name: Hashable, computed: Computed, check: bool) -> pd.DataFrame:
    """`frame` with the column `name` worked out where it is missing or absent, and its sources are not."""
    values, frame = computed(frame), frame.copy(deep=False)
    if name not in frame:
        frame[name] = values
        return frame
    given = frames.numbers(frame, [name])[:, 0]
    both = ~np.isnan(given + values)
    if check and both.any() and np.median(np.abs(given - values)[both]) > AGREEMENT * np.mean(np.abs(given[both])):
        row = np.nanargmax(np.abs(given - values))
        raise InputError(
            f"Column {name!r} does not equal {computed.text!r}: in row {frame.index.tolist()[row]!r} it is "
            f"{given[row]:g}, and the expression gives {values[row]:g}. Check the units."
        )
    found = np.isnan(given) & ~np.isnan(values)
    frame[name] = frames.with_numbers(frame[name], found, values[found], not (values[found] % 1).any())
    return frame


class _Reader(NamedTuple):
    """From the kernel's codes and scales to the values that a formula sees."""

    entries: tuple[tuple[str, int, Scale], ...]

    @classmethod
    def of(cls, variables: list[Variable], names: Iterable[str]) -> "_Reader":
        positions = {str(variable.name): j for j, variable in enumerate(variables)}
        return cls(tuple((name, positions[name], variables[positions[name]].scale) for name in names))

    def __call__(self, column: Column, lookups: Mapping[int, Array]) -> dict[str, Array]:
        return {
            name: lookups[j][column(j).astype(int)] if j in lookups else scale.backward(column(j), jnp)
            for name, j, scale in self.entries
        }


def lookups(variables: list[Variable], names: set[str]) -> dict[int, np.ndarray]:
    """The value of each code, for the numeric columns among `names` that are modelled as categories."""
    return {
        j: variable.levels.to_numpy(float)
        for j, variable in enumerate(variables)
        if variable.levels is not None
        and str(variable.name) in names
        and pd.api.types.infer_dtype(variable.levels) not in ("string", "categorical")
    }


@dataclass(frozen=True)
class _Derived:
    node: Node
    reader: _Reader
    column: int

    def __call__(self, column: Column, state: Any) -> Array:
        return evaluate(self.node, self.reader(column, state["lookups"]), state["derived"][self.column], jnp)


def derived_expression(computed: Computed, variables: list[Variable], column: int) -> Expression:
    return _Derived(computed.node, _Reader.of(variables, computed.sources), column)


@dataclass(frozen=True)
class _Terms:
    design: Design
    reader: _Reader

    def __call__(self, column: Column, state: Any) -> Array:
        ones = jnp.ones_like(column(0))
        return jnp.vstack(
            [ones, self.design.matrix(self.reader(column, state["lookups"]), len(ones), state["terms"], jnp)]
        )


class Analysis:
    """The regression that the imputations must be compatible with."""

    def __init__(self, text: Any, frame: pd.DataFrame) -> None:
        if not isinstance(text, str):
            raise InputError(f"analysis must be a formula such as 'y ~ x * z', not {type(text).__name__}.")
        frame = frame.rename(columns=str)
        self.formula = formula = Formula(text, frame)
        response = formula.response
        self.response, self.covariates = response.columns[0], formula.covariates
        self._nodes = [response, *formula.factors.values()]
        transformed = response.kind in ("log", "log2", "log10", "log1p", "sqrt") and len(response.columns) == 1
        if response.kind != "column" and not (transformed and self.scale(self.response, np.zeros(1)).kind != "plain"):
            raise InputError(
                f"The analysis's response {formula.response_text!r} must be a column, or its log or square root. "
                "Store it as a column of its own."
            )
        binder = Binder.of(frame, self.covariates)
        self._design, _ = bind(formula, binder)
        self.state = tuple(binder.state)
        # Terms are aliased if they are so with observed values at random in the gaps.
        rng, filled = np.random.default_rng(0), {}
        for name, values in binder.columns.items():
            filled[name] = np.where(np.isnan(values), rng.choice(values[~np.isnan(values)], len(values)), values)
        with np.errstate(all="ignore"):
            matrix = self._design.matrix(filled, len(frame), self.state)
        self.keep = independent(np.vstack([np.ones(len(frame)), np.nan_to_num(matrix, posinf=0, neginf=0)]))
        self.factors = {
            name
            for f in self._design.factors
            if f.levels is not None and f.node.kind == "column"
            for name in f.node.columns
        }

    def scale(self, name: str, observed: np.ndarray) -> Scale:
        return choose_scale(name, observed, self._nodes)

    def outcome(self, variables: list[Variable]) -> Outcome:
        column = [str(variable.name) for variable in variables].index(self.response)
        terms = _Terms(self._design, _Reader.of(variables, self.covariates))
        return Outcome(column, variables[column].levels is None, terms, len(self.keep))
