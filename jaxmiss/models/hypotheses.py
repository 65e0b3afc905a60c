"""Linear functions of a formula's coefficients: contrasts, type III hypotheses and least-squares means."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_between, check_choice, listing
from jaxmiss.tables.formula.design import COMPARISONS, Design
from jaxmiss.tables.formula.model_frame import Column, independent
from jaxmiss.tables.frames import LARGEST, Columns, select

MAX_MEANS = 2000
MAX_GRID = 50_000_000
WEIGHTINGS = {
    "equal": "the levels of other factors weighted equally, and covariates at their means",
    "proportional": "the levels of other factors weighted by their counts, and covariates at their means",
    "counterfactual": "an average over the rows used, each with its own covariates",
}


def categories(design: Design) -> list[str]:
    """The covariates that a formula treats as categories."""
    coded = [f.node for f in design.factors if f.levels is not None and f.node.kind not in COMPARISONS]
    return list(dict.fromkeys(name for node in coded for name in node.columns))


@dataclass(frozen=True, eq=False)
class Hypotheses:
    """A bound formula with the rows it was fitted to.

    `values` holds each covariate as its `Coder` gives it, without gaps, and `levels` the labels of the coded ones.
    `keep` marks the columns that are not aliased. A hypothesis is a frame with a column per coefficient.
    """

    design: Design
    state: Any
    columns: list[Column]
    keep: np.ndarray
    values: dict[str, np.ndarray]
    levels: Mapping[str, pd.Index]
    n: int

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def _matrix(self, values: dict[str, np.ndarray], n: int, state: Any = None) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.design.matrix(values, n, self.state if state is None else state)

    def _express(self, columns: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The coefficients (basis, columns) that make `columns` (j, n) from the rows of `basis`."""
        q, r = np.linalg.qr(basis.T)
        solved = np.linalg.solve(r, (columns @ q).T)
        noise = 1e-9 * np.linalg.norm(columns, axis=1) / np.linalg.norm(basis, axis=1)[:, None]
        return np.where(np.abs(solved) > noise, solved, 0.0)

    @cached_property
    def _aliases(self) -> np.ndarray:
        matrix = self._matrix(self.values, self.n)
        return self._express(matrix[~self.keep], matrix[self.keep])

    def estimable(self, matrix: np.ndarray) -> np.ndarray:
        """Which rows have a value that does not depend on which of the aliased columns were dropped."""
        excess, size = self._excess(matrix)
        return (np.abs(excess) <= 1e-7 * size).all(1)

    def _excess(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row along the directions that the data leave free, and the size against which that is rounded."""
        kept, dropped = matrix[:, self.keep], matrix[:, ~self.keep]
        if self.keep.all():
            return dropped, dropped
        return kept @ self._aliases - dropped, np.abs(kept) @ np.abs(self._aliases) + np.abs(dropped)

    def parse(self, contrast: Any) -> pd.DataFrame:
        """A coefficient's name, {name: weight} or an array of weights; a list, dict or frame of several."""
        if isinstance(contrast, pd.DataFrame):
            contrast = {label: row.to_dict() for label, row in contrast.iterrows()}
        elif isinstance(contrast, pd.Series):
            contrast = contrast.to_dict()
        elif hasattr(contrast, "__array__"):
            contrast = np.asarray(contrast).tolist()
        items = contrast.values() if isinstance(contrast, Mapping) else contrast
        nested = isinstance(contrast, Mapping | list | tuple) and any(
            np.ndim(v) or not np.isreal(v) or isinstance(v, Mapping | str) for v in items
        )
        several = contrast if nested else [contrast]
        rows = [self._weights(item) for item in (several.values() if isinstance(several, Mapping) else several)]
        labels = list(map(str, several)) if isinstance(several, Mapping) else [self._label(row) for row in rows]
        return pd.DataFrame(rows, labels, self.names)

    def _weights(self, item: Any) -> np.ndarray:
        item = {item: 1} if isinstance(item, str) else item.to_dict() if isinstance(item, pd.Series) else item
        if isinstance(item, Mapping):
            for name in item:
                check_choice("coefficient", name, self.names)
            item = [item.get(name, 0) for name in self.names]
        try:
            row = np.array(item, float)
        except (TypeError, ValueError):
            row = np.zeros(0)
        if row.shape != self.keep.shape or not np.isfinite(row).all() or not row.any():
            raise InputError(
                f"A contrast is a coefficient's name, a dict such as {{{self.names[-1]!r}: 1}}, or {len(self.names)} "
                "weights, which are finite and not all zero."
            )
        return row

    def _label(self, row: np.ndarray) -> str:
        parts = [
            f"{'-' if weight < 0 else '+'} {'' if abs(weight) == 1 else f'{abs(weight):g} '}{name}"
            for name, weight in zip(self.names, row, strict=True)
            if weight
        ]
        return " ".join(parts).removeprefix("+ ")

    def type_three(self) -> dict[str, np.ndarray]:
        """Each term's hypothesis, averaged equally over the factors it interacts with, and at covariates of zero.

        These are the term's own coefficients once every contrast is centred, so the coding does not matter.
        """
        state, values, n = list(self.state), self.values, self.n
        for factor in self.design.factors:
            if factor.levels is not None:
                known = state[factor.levels][0]
                state[factor.levels] = known, np.eye(len(known))[:, 1:] - 1 / len(known)
        if not self.keep.all():  # covariates drawn independently leave no cell empty
            rng, n = np.random.default_rng(0), 30 * len(self.keep)
            values = {name: rng.choice(np.unique(column), n) for name, column in values.items()}
        centred = self._matrix(values, n, state)
        keep = independent(centred)
        rows = np.zeros((len(keep), len(keep)))
        rows[keep] = self._express(self._matrix(values, n), centred[keep])
        terms = np.array([column.term for column in self.columns])
        return {term: rows[keep & (terms == term)] for term in dict.fromkeys(terms.tolist()) if term != "Intercept"}

    def estimable_part(self, matrix: np.ndarray) -> np.ndarray:
        """A basis of those combinations of the rows that are `estimable`."""
        if self.estimable(matrix).all():
            return matrix
        excess, size = self._excess(matrix)
        vectors, values, _ = np.linalg.svd(excess / np.maximum(size.max(0), 1e-300))
        return vectors[:, np.count_nonzero(values > 1e-7) :].T @ matrix

    @cached_property
    def factors(self) -> dict[str, np.ndarray]:
        """The values of each covariate that is used as a category, or is 0/1."""
        names = {*self.levels, *categories(self.design)}
        return {name: np.unique(v) for name, v in self.values.items() if name in names or np.isin(v, (0, 1)).all()}

    def code(self, name: str, level: Any) -> float:
        """A covariate's value as it stands in `values`."""
        if name in self.levels:
            check_choice(f"level of {name}", level, self.levels[name])
            return float(list(self.levels[name]).index(level))
        value = check_between(
            f"The value of {name!r}", float(level) if isinstance(level, bool) else level, -LARGEST, LARGEST
        )
        if name in self.factors and not np.isin(self.factors[name], (0, 1)).all():
            check_choice(f"level of {name}", value, self.factors[name].tolist())
        return value

    def label(self, name: str, code: float) -> Any:
        return self.levels[name][int(code)] if name in self.levels else int(code) if code % 1 == 0 else float(code)

    def means(self, by: Columns, at: Mapping[str, Any] | None, weights: str) -> tuple[pd.DataFrame, np.ndarray]:
        """A row of labels for each combination of `by` and `at`, the first varying fastest, and its hypothesis."""
        check_choice("weighting", weights, WEIGHTINGS)
        if not (at is None or isinstance(at, Mapping)):
            raise InputError(f"at must be a dict such as {{'time': [0, 12]}}, not {at!r}.")
        at = at or {}
        names = [
            str(name)
            for given in (by, list(at))
            if given is not None and np.asarray(given).size
            for name in select(self.values, given, "covariate")
        ]
        grid = {}
        for name in dict.fromkeys(names):
            given = np.array(at.get(name, []), object).ravel()
            codes = list(dict.fromkeys(self.code(name, level) for level in given))
            grid[name] = codes if name in at else np.unique(self.values[name]).tolist()
            if not 0 < len(grid[name]) <= (MAX_MEANS if name in at or name in self.factors else 30):
                raise InputError(f"{name!r} has {len(grid[name])} values. Choose a few, as in at={{{name!r}: [0, 1]}}.")
        if (count := math.prod(map(len, grid.values()))) > MAX_MEANS:
            raise InputError(f"{listing(grid)} have {count:,} combinations; the limit is {MAX_MEANS:,}.")
        cells = [dict(zip(reversed(grid), codes, strict=True)) for codes in itertools.product(*reversed(grid.values()))]
        matrix = np.zeros((count, len(self.columns)))
        for variables in {column.variables for column in self.columns}:
            own = [column.variables == variables for column in self.columns]
            others, share = self._averaged(sorted(variables - set(grid)), weights)
            found: dict[tuple[float, ...], np.ndarray] = {}
            for row, cell in zip(matrix, cells, strict=True):
                key = tuple(cell[name] for name in grid if name in variables)
                if key not in found:
                    fixed = {name: np.full(len(share), cell.get(name, v[0])) for name, v in self.values.items()}
                    found[key] = self._matrix(fixed | others, len(share))[own] @ share
                row[own] = found[key]
        if not np.isfinite(matrix).all():
            raise InputError("The formula is not finite at these values of the covariates.")
        return pd.DataFrame(
            {name: [self.label(name, cell[name]) for cell in cells] for name in grid}, range(count)
        ), matrix

    def _averaged(self, names: list[str], weights: str) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The values of the covariates `names` that a mean runs over, and their shares."""
        varying = [name for name in names if name in self.factors or weights == "counterfactual"]
        if weights == "equal" or not varying:
            if (count := math.prod(len(self.factors[name]) for name in varying)) * len(self.columns) > MAX_GRID:
                raise InputError(f"{listing(varying)} have {count:,} combinations. Use weights='proportional'.")
            rows = np.array([*itertools.product(*(self.factors[name] for name in varying))])
            counts: np.ndarray = np.ones(count)
        else:
            rows, counts = np.unique(
                np.column_stack([self.values[name] for name in varying]), axis=0, return_counts=True
            )
        means = {name: np.full(len(rows), self.values[name].mean()) for name in names}
        return means | dict(zip(varying, rows.T, strict=True)), counts / counts.sum()
