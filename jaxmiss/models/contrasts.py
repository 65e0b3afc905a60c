"""Contrasts, joint tests and least-squares means of any fit to a formula."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_choice, check_flag, listing, warn
from jaxmiss.models.fit import Fit
from jaxmiss.models.hypotheses import MAX_MEANS, WEIGHTINGS, Hypotheses
from jaxmiss.models.significance import TestResult, f_tail, holm
from jaxmiss.report import figures, fit_plots
from jaxmiss.tables.formula.model_frame import independent
from jaxmiss.tables.frames import Columns, select


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Contrasts(Fit):
    """Linear functions of a fit's coefficients. `matrix` holds their weights, and `labels` the levels they are at."""

    matrix: pd.DataFrame
    labels: pd.DataFrame
    _around_zero: bool = True

    def tidy(self, alpha: float = 0.05) -> pd.DataFrame:
        table = super().tidy(alpha)
        return pd.concat(
            [table, self.labels.set_axis(table.index).rename(columns=lambda c: c + "_" * (c in table))], axis=1
        )

    def _table(self) -> pd.DataFrame:
        table = super()._table()
        return table.iloc[:, : table.shape[1] - self.labels.shape[1]]

    def _forest(self) -> figures.Panel:
        return partial(fit_plots.forest, table=self.tidy(), zero=self._around_zero)

    def _panels(self) -> dict[str, figures.Panel]:
        if self.labels.shape[1] < 2:
            return super()._panels()
        return {"profiles": partial(fit_plots.profiles, table=self.tidy(), labels=self.labels, zero=self._around_zero)}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FormulaFit(Fit):
    """A fit whose `params` are a formula's coefficients. Subclasses can refine `_combine` and `_joint`."""

    _log_odds: bool = False

    @property
    def _hypotheses(self) -> Hypotheses:
        raise NotImplementedError

    def _combine(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        """The estimates, covariance and degrees of freedom of estimable functions of the coefficients not aliased."""
        keep = self._hypotheses.keep
        return (
            matrix @ self._estimates[keep],
            matrix @ self._covariance[np.ix_(keep, keep)] @ matrix.T,
            np.min(self._df),
        )

    def _joint(self, matrix: np.ndarray) -> tuple[float, float]:
        """The F statistic of such functions, which are independent, and its denominator's degrees of freedom."""
        estimate, cov, df = self._combine(matrix)
        return wald(estimate, cov) / len(matrix), float(np.min(df))

    def _contrasts(self, title: str, matrix: pd.DataFrame, notes: list[str], **fields: Any) -> Contrasts:
        weights = matrix.to_numpy()
        good = self._hypotheses.estimable(weights)
        with np.errstate(all="ignore"):
            estimate, cov, df = self._combine(weights[:, self._hypotheses.keep])
        if not good.all():
            notes.append(f"Not estimable, for an empty cell or an aliased column: {listing(matrix.index[~good])}.")
        return Contrasts(
            title=title,
            terms=tuple(matrix.index),
            status=self.status,
            notes=tuple(notes),
            nobs=self.nobs,
            matrix=matrix,
            _estimates=np.where(good, estimate, np.nan),
            _covariance=np.where(np.outer(good, good), cov, np.nan),
            _df=np.where(good, df, np.nan),
            **{"labels": pd.DataFrame(index=range(len(matrix)))} | fields,
        )

    def _forest(self) -> figures.Panel:
        table = self.tidy()
        slopes = table.drop("Intercept", errors="ignore")
        return partial(fit_plots.slopes, table=slopes) if len(slopes) else super()._forest()

    def odds_ratios(self, alpha: float = 0.05) -> pd.DataFrame:
        """A logistic model's odds ratios, with their intervals and p-values. In a mixed model, within a group."""
        return odds_ratios(self, self.tidy(alpha))

    def contrast(self, contrast: Any) -> Contrasts:
        """Estimate a coefficient's name, {name: weight} or an array of weights; or a list, dict or frame of several."""
        return self._contrasts("Contrasts", self._hypotheses.parse(contrast), [])

    def _test(self, matrix: np.ndarray) -> tuple[float, int, float, float]:
        matrix = matrix[:, self._hypotheses.keep]
        matrix = matrix[independent(np.vstack([np.zeros(matrix.shape[1]), matrix]))[1:]]
        if not len(matrix) or not np.isfinite(self._combine(matrix)[1]).all():
            return np.nan, len(matrix), np.nan, np.nan
        statistic, df = self._joint(matrix)
        return statistic, len(matrix), df, f_tail(statistic, len(matrix), df)

    def f_test(self, contrast: Any) -> TestResult:
        """The F test that several contrasts, given as to `contrast`, are all zero."""
        matrix = self._hypotheses.parse(contrast)
        if not (good := self._hypotheses.estimable(matrix.to_numpy())).all():
            raise InputError(f"Not estimable, for an empty cell or an aliased column: {listing(matrix.index[~good])}.")
        statistic, rank, df, pvalue = self._test(matrix.to_numpy())
        return TestResult(f"F test of {listing(matrix.index, 4)}", statistic, rank, pvalue, self.status, (), df)

    def anova(self) -> pd.DataFrame:
        """Type III F tests. A term is averaged equally over the factors it interacts with, at covariates of zero."""
        whole = self._hypotheses.type_three()
        parts = {term: self._hypotheses.estimable_part(matrix) for term, matrix in whole.items()}
        if cut := [term for term in whole if len(parts[term]) < len(whole[term])]:
            warn(f"For an empty cell or an aliased column, only the estimable part of {listing(cut)} is tested.")
        tests = {term: self._test(matrix) for term, matrix in parts.items()}
        columns = ["statistic", "df", "df_denominator", "p_value"]
        return pd.DataFrame(list(tests.values()), pd.Index(tests, name="term"), columns)

    def _labelled(self, labels: pd.DataFrame, matrix: Any, skip: int = 0) -> pd.DataFrame:
        """The first `skip` columns of `labels` need no name."""
        names = [
            ", ".join(str(v) if j < skip else f"{name}={v}" for j, (name, v) in enumerate(row.items())) or "mean"
            for row in labels.to_dict("index").values()
        ]
        return pd.DataFrame(matrix, names, self.terms)

    def ls_means(self, by: Columns = None, *, at: Mapping[str, Any] | None = None, weights: str = "equal") -> Contrasts:
        """Least-squares means for each combination of the covariates `by`, and of the values `at` for others.

        `weights` is ``"equal"`` or ``"proportional"`` for the other factors' levels, with the other covariates at
        their means; or ``"counterfactual"``, an average over the rows. Offsets are left out.
        """
        labels, matrix = self._hypotheses.means(by, at, weights)
        notes = [f"Weighting: {WEIGHTINGS[weights]}."]
        table = self._labelled(labels, matrix)
        return self._contrasts("Least-squares means", table, notes, labels=labels, _around_zero=False)

    def ls_differences(
        self,
        factor: str,
        by: Columns = None,
        *,
        reference: Any = None,
        pairwise: bool = False,
        at: Mapping[str, Any] | None = None,
        weights: str = "equal",
    ) -> Contrasts:
        """Differences of `ls_means` between the levels of `factor`, at each combination of `by`.

        Each level is set against `reference`, by default the first; or with `pairwise`, against each earlier one.
        """
        others = [] if by is None else select(self._hypotheses.values, by, "covariate")
        labels, matrix = self._hypotheses.means([factor, *others], at, weights)
        levels = list(dict.fromkeys(labels[factor].tolist()))
        if reference is not None:
            check_choice(f"level of {factor}", reference, levels)
        base = 0 if reference is None else levels.index(reference)
        pairs = [(base, j) for j in range(len(levels)) if j != base]
        pairs = list(itertools.combinations(range(len(levels)), 2)) if check_flag("pairwise", pairwise) else pairs
        if not 0 < len(pairs) * len(labels) // len(levels) <= MAX_MEANS:
            raise InputError(f"{factor!r} must have two levels or more, and make at most {MAX_MEANS:,} differences.")
        first, second = (
            np.add.outer(np.arange(0, len(labels), len(levels)), side).ravel() for side in np.transpose(pairs)
        )
        labels = labels.iloc[first].reset_index(drop=True)
        labels[factor] = [
            f"{levels[b % len(levels)]} - {levels[a % len(levels)]}" for a, b in zip(first, second, strict=True)
        ]
        notes = [f"Weighting: {WEIGHTINGS[weights]}."]
        notes += ["Only p_holm allows for the number of differences."] * (len(first) > 1)
        table = self._labelled(labels, matrix[second] - matrix[first], skip=1)
        result = self._contrasts(f"Differences of least-squares means by {factor}", table, notes, labels=labels)
        result._columns.update({"p_holm": holm(result.pvalues.to_numpy())} if len(first) > 1 else {})
        return result


def odds_ratios(fit: FormulaFit, table: pd.DataFrame, carried: Sequence[str] = ()) -> pd.DataFrame:
    """A tidy table of the `fit`'s log odds, as ratios and without the intercept, and with its columns `carried`."""
    if not fit._log_odds:
        raise InputError("Only a logistic model has odds ratios.")
    table = table[table.index.get_level_values("term") != "Intercept"]
    with np.errstate(over="ignore"):
        ratios = np.exp(table[["estimate", "conf_low", "conf_high"]])
    return ratios.rename(columns={"estimate": "odds_ratio"}).join(table[["p_value", *carried]])


def wald(estimate: np.ndarray, cov: np.ndarray) -> float:
    """The squared length of `estimate` in the metric of its covariance. NaN if that is singular."""
    sd = np.sqrt(np.diagonal(cov))
    values, vectors = np.linalg.eigh(cov / np.outer(sd, sd))
    return float(((estimate / sd @ vectors) ** 2 / values).sum()) if values[0] > 1e-13 else np.nan
