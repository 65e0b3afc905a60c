"""A formula and a table as the regression kernels' model and arrays."""

import itertools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, agreeing, listing
from jaxmiss.kernels.regression.model import Data, Model
from jaxmiss.models.aliasing import aliased_note
from jaxmiss.models.hypotheses import Hypotheses, categories
from jaxmiss.models.regression.scales import Scale, choose_scale
from jaxmiss.tables import frames
from jaxmiss.tables.formula.design import COMPARISONS, Design
from jaxmiss.tables.formula.model_frame import Binder, Formula, bind, independent, independent_of_constant

MAX_CONTINUOUS = 60
MAX_LEVELS = 50

Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Rebuild:
    """The model matrix from the kernels' arrays. Its state is the design's, and each category's level values."""

    design: Design
    continuous: tuple[tuple[str, Scale], ...]
    categorical: tuple[str, ...]
    fixed: tuple[str, ...]

    @property
    def modelled(self) -> list[str]:
        """The incomplete covariates, in the kernels' order."""
        return [*self.categorical, *(name for name, _ in self.continuous)]

    def __call__(self, x: Any, codes: Any, fixed: Any, state: Any, xp: Any = jnp) -> Any:
        columns = {name: scale.backward(x[j], xp) for j, (name, scale) in enumerate(self.continuous)}
        columns |= {name: state[1][j][codes[j]] for j, name in enumerate(self.categorical)}
        columns |= {name: fixed[j] for j, name in enumerate(self.fixed)}
        return self.design.matrix(columns, x.shape[1], state[0], xp)


def _stack(rows: list[np.ndarray], n: int) -> np.ndarray:
    return np.vstack([np.empty((0, n)), *rows])


def _redundant(values: np.ndarray) -> np.ndarray:
    """Which variables (p, n) are linear in earlier ones wherever all are observed, given enough such rows to tell."""
    complete = values[:, ~np.isnan(values).any(0)]
    if complete.shape[1] < len(values) + 20:
        return np.zeros(len(values), bool)
    return ~independent_of_constant(complete) & (np.ptp(complete, axis=1) > 0)


class Encoding:
    """Which covariates are conditioned on and which are modelled, fixed on the rows of one fit.

    `values` holds those `n` rows' covariates as numbers. `modelled` names covariates to model even if they are complete
    here. With `main_effects`, the kernel's z holds the complete covariates themselves, not the formula's terms in them.
    """

    def __init__(
        self,
        formula: Formula,
        frame: pd.DataFrame,
        y: np.ndarray,
        auxiliary: pd.DataFrame,
        modelled: frozenset[str] = frozenset(),
        main_effects: bool = False,
    ) -> None:
        self.covariates, self.notes, self._main_effects = formula.covariates, list[str](), main_effects
        binder = Binder.of(frame, self.covariates)
        self.coder, self.values, self.n = binder.coder, binder.columns, len(frame)
        observed = {name: values[~np.isnan(values)] for name, values in self.values.items()}
        if empty := [name for name in self.covariates if not len(observed[name])]:
            raise InputError(f"{agreeing(empty)} no observed value. Leave such a column out of the formula.")
        self.design, self.columns = bind(formula, binder)
        self._design_state, self._levels = tuple(binder.state), self._categories(observed)
        self.typical = {name: values[0] if name in self._levels else values.mean() for name, values in observed.items()}
        self.guess = np.nan_to_num(self.matrix(self.values, self.n)[:, ~np.isnan(y)])
        gappy = {name for name, values in observed.items() if len(values) < self.n}
        self.keep = self._estimable(gappy)
        self.notes += aliased_note(self.columns, self.keep)
        self._model_covariates(observed, gappy | modelled)
        self._model_auxiliary(auxiliary, y)
        self._check_size()

    def _model_covariates(self, observed: Columns, modelled: set[str]) -> None:
        """Choose the covariates that the kernels draw, and the regressors of their model."""
        used = {name for column in itertools.compress(self.columns, self.keep) for name in column.variables}
        self.needed = [name for name in self.covariates if name in used and np.ptp(observed[name]) > 0]
        self.incomplete = [name for name in self.needed if name in modelled]
        self.rebuild = self._rebuild(observed)
        self.state = self._design_state, tuple(self._levels[name] for name in self.rebuild.categorical)
        regressors, names = self._regressors(self.values, self.n)
        self._z_keep = independent_of_constant(regressors)
        self.regressor_names = list(itertools.compress(names, self._z_keep))

    def _model_auxiliary(self, frame: pd.DataFrame, y: np.ndarray) -> None:
        """Keep the auxiliary columns that vary, are seen with each other variable, and are not made of those."""
        self._auxiliary, self._useful = frame if self.incomplete else frame.iloc[:, :0], np.zeros(0, bool)
        if not self._auxiliary.shape[1]:
            return
        x = [scale.forward(self.values[name]) for name, scale in self.rebuild.continuous]
        others = _stack([y, self._regressors(self.values, self.n)[0][self._z_keep], *x], self.n)
        values, names = frames.predictors(frame, list(frame), MAX_CONTINUOUS)
        useful = (np.fmax.reduce(values) > np.fmin.reduce(values)) & (~np.isnan(others) @ ~np.isnan(values)).all(0)
        useful[useful] = ~_redundant(np.vstack([others, values.T[useful]]))[len(others) :]
        if not useful.all():
            dropped = listing(dict.fromkeys(itertools.compress(names, ~useful)))
            self.notes.append(f"Left out, as constant, redundant or never seen with a covariate: auxiliary {dropped}.")
        self._useful = useful

    def auxiliary(self, frame: pd.DataFrame) -> np.ndarray:
        """The auxiliary values (a, n) of any rows. A column that they lack, or a new level, is a gap."""
        if not self._useful.any():
            return np.empty((0, len(frame)))
        names = list(self._auxiliary)
        given = frame.reindex(columns=names)
        return frames.predictors(given, names, MAX_CONTINUOUS, self._auxiliary)[0].T[self._useful]

    def _categories(self, observed: Columns) -> Columns:
        """The values of each covariate that is text, has two of them, or is used as a category."""
        # A draw from a normal distribution would never equal a level, so a column compared with one counts too.
        compared = [node for f in self.design.factors for node in f.node.walk() if node.kind in COMPARISONS[:2]]
        coded = {*self.coder.levels, *categories(self.design), *(name for node in compared for name in node.columns)}
        return {
            name: np.unique(values)
            for name, values in observed.items()
            if name in coded or ((values == values.min()) | (values == values.max())).all()
        }

    def _estimable(self, gappy: set[str]) -> np.ndarray:
        """The columns that are not aliased, even where a copy of a covariate has gaps of its own."""
        numeric = sorted((name for name in self.covariates if name not in self._levels), key=gappy.__contains__)
        values = _stack([self.values[name] for name in numeric], self.n)
        copies = gappy & set(itertools.compress(numeric, _redundant(values)))
        keep = independent(self.guess * np.array([[not column.variables & copies] for column in self.columns]))
        if not keep.any():
            raise InputError("Every term of the formula is zero in the rows used.")
        return keep

    def _rebuild(self, observed: Columns) -> Rebuild:
        nodes = [factor.node for factor in self.design.factors]
        continuous = [name for name in self.incomplete if name not in self._levels]
        return Rebuild(
            self.design,
            tuple((name, choose_scale(name, observed[name], nodes)) for name in continuous),
            tuple(name for name in self.incomplete if name in self._levels),
            tuple(name for name in self.covariates if name not in self.incomplete),
        )

    def _check_size(self) -> None:
        if len(self.rebuild.continuous) + self._useful.sum() > MAX_CONTINUOUS:
            raise InputError(f"The limit is {MAX_CONTINUOUS} incomplete continuous covariates and auxiliary columns.")
        for name in self.rebuild.categorical:
            if len(self._levels[name]) > MAX_LEVELS:
                raise InputError(
                    f"Column {name!r} has gaps and {len(self._levels[name])} levels; the limit is {MAX_LEVELS}."
                )

    def model(self, linear: bool, ni: bool) -> Model:
        levels, auxiliary = tuple(map(len, self.state[1])), int(self._useful.sum())
        return Model(self.rebuild, linear, levels, auxiliary, ni and bool(self.incomplete))

    def matrix(self, columns: Columns, n: int) -> np.ndarray:
        """The model matrix with a typical value in each gap."""
        filled = {name: np.where(np.isnan(values), self.typical[name], values) for name, values in columns.items()}
        with np.errstate(all="ignore"):
            return self.design.matrix(filled, n, self._design_state)

    def _regressors(self, columns: Columns, n: int) -> tuple[np.ndarray, list[str]]:
        """The model's columns that need no incomplete covariate, and the complete covariates that are in none."""
        if not self.incomplete:
            return np.empty((0, n)), []
        own = self.keep & [
            not (self._main_effects or column.variables & set(self.incomplete)) for column in self.columns
        ]
        alone = {name for column, kept in zip(self.columns, own, strict=True) if kept for name in column.variables}
        rest = [name for name in self.needed if name not in alone and name not in self.incomplete]
        mains = [
            columns[name] == self._levels[name][1:, None] if name in self._levels else columns[name] for name in rest
        ]
        names = [column.name for column in itertools.compress(self.columns, own)]
        names += [name for name, main in zip(rest, mains, strict=True) for _ in np.atleast_2d(main)]
        return _stack([self.matrix(columns, n)[own], *mains], n), names

    def read(self, frame: pd.DataFrame) -> Columns:
        """The covariates of other rows, which must lie in the formula's domain and have no new level."""
        columns = self.coder(frame, self.covariates)
        binder = Binder(self.coder, columns, frame.dtypes)
        binder.state = list(self._design_state)
        for node, levels in self.design.factors:
            if np.all([~np.isnan(columns[name]) for name in node.columns], axis=0).any():
                values = binder.observed(node, f"A term in {', '.join(node.columns)}")
                if levels is not None and not np.isin(values, self._design_state[levels][0]).all():
                    raise InputError(f"Column {node.columns[0]!r} has a level that the fit never saw.")
        return columns

    def data(self, columns: Columns, y: np.ndarray, auxiliary: np.ndarray | None = None) -> Data:
        """Padded arrays. Without `auxiliary`, those columns count as missing."""
        n, rebuild = len(y), self.rebuild
        x = [scale.forward(columns[name]) for name, scale in rebuild.continuous]
        codes = []
        for name in rebuild.categorical:
            match = columns[name] == self._levels[name][:, None]
            if (~match.any(0) & ~np.isnan(columns[name])).any():
                raise InputError(
                    f"Column {name!r} was modelled as two values, {self._levels[name]}, but has another here."
                )
            codes.append(np.where(match.any(0), match.argmax(0), -1))
        fixed = [np.where(np.isnan(columns[name]), self.typical[name], columns[name]) for name in rebuild.fixed]
        x.append(np.full((self._useful.sum(), n), np.nan) if auxiliary is None else auxiliary)
        arrays = (
            y,
            np.ones(n),
            _stack(x, n),
            _stack(codes, n).astype(int),
            self._regressors(columns, n)[0][self._z_keep],
            _stack(fixed, n),
        )
        data = Data._make(map(frames.repeat_last, arrays))
        return data._replace(weight=data.weight * (np.arange(frames.bucket(n)) < n))

    def hypotheses(self, columns: Columns, n: int) -> Hypotheses:
        """For contrasts and means over `n` rows. Gaps take the observed mean, or the levels in their shares."""
        filled = {}
        for name, values in columns.items():
            gaps = np.isnan(values)
            filled[name] = np.where(gaps, np.nanmean(values), values)
            if name in self._levels and gaps.any():
                shares = (np.random.default_rng(0).permutation(gaps.sum()) + 0.5) / gaps.sum()
                filled[name][gaps] = np.quantile(values[~gaps], shares, method="inverted_cdf")
        return Hypotheses(self.design, self._design_state, self.columns, self.keep, filled, self.coder.levels, n)

    def is_linear_in_gaps(self, data: Data) -> bool:
        """Whether each continuous incomplete covariate enters linearly, with one slope for all rows."""
        q, n = data.x.shape
        if not q:
            return True
        rng, centre = np.random.default_rng(0), np.nanmean(data.x, 1, keepdims=True)
        seen = np.where(np.isnan(data.x), centre, data.x)
        codes = rng.integers(0, np.array([len(levels) for levels in self.state[1]], int)[:, None], data.codes.shape)
        spread, moved = np.nanstd(data.x, 1), rng.permuted(seen, axis=1)

        def change(x: np.ndarray, rows: Any) -> tuple[np.ndarray, np.ndarray]:
            origin, there = (
                self.rebuild(v, codes[:, rows], data.fixed[:, rows], self.state, np) for v in (centre + 0 * x, x)
            )
            return there - origin, np.abs(there) + np.abs(origin)

        with np.errstate(all="ignore"):
            slopes = change(centre + np.diag(spread), np.zeros(q, int))[0] / spread
            actual, size = change(moved, slice(n))
            error = np.abs(actual - slopes @ (moved - centre))
            return bool((error <= 1e-7 * np.abs(actual).max(1, keepdims=True) + 1e-13 * size)[self.keep].all())

    def scale_notes(self) -> list[str]:
        described = [
            f"{name!r} as normal" + ("" if s.kind == "plain" else f" on the {s.kind} scale")
            for name, s in self.rebuild.continuous
        ]
        described += [f"{name!r} as categorical" for name in self.rebuild.categorical]
        return [f"Modelled {', '.join(described)}."] if described else []
