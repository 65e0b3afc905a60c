"""What the fits of linear, generalised and nonlinear mixed models share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_choice, listing
from jaxmiss.models import mixed
from jaxmiss.models.bootstrap import Resampler, refitted
from jaxmiss.models.contrasts import FormulaFit
from jaxmiss.models.hypotheses import Hypotheses
from jaxmiss.models.significance import TestResult
from jaxmiss.report import figures

MOST_COMPONENTS = 24  # in a summary


def boundary_note(names: list[str], values: np.ndarray) -> str:
    pairs = zip(names, values, strict=True)
    edge = listing(name for name, v in pairs if (abs(v) > 1 - 1e-6 if name.startswith("cor") else v == 0))
    where = f"{edge or 'a covariance matrix'} is at the edge of its range"
    return f"The estimate of {where}. The fit is valid, and a simpler model would fit as well."


def component_table(names: list[str], values: Any, errors: Any) -> pd.DataFrame:
    sd = np.sqrt(np.where([name.startswith("var") for name in names], values, np.nan))
    return pd.DataFrame({"estimate": values, "std_error": errors, "sd": sd}, pd.Index(names, name="component"))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GroupedFit(FormulaFit):
    """`params` holds the fixed effects."""

    formula: str
    iterations: int
    _problem: Any
    _estimate: Any

    @property
    def _hypotheses(self) -> Hypotheses:
        return self._problem.hypotheses

    @property
    def _equations(self) -> "mixed.equations.Equations":
        raise NotImplementedError

    @property
    def _fitted(self) -> Any:
        if not np.isfinite(self.llf):
            raise InputError(f"The fit has no estimates: its status is {self.status}.")
        return self._estimate

    @property
    def groups(self) -> dict[str, int]:
        """The number of groups of each grouping."""
        return {name: grouping.count for name, grouping in self._problem.data.groupings.items()}

    @property
    def _with_effects(self) -> list[str]:
        return list(dict.fromkeys(term.grouping.name for term in self._problem.data.terms))

    @property
    def components(self) -> pd.DataFrame:
        """The variances, each with its root `sd`, and the correlations. Weights divide a residual variance."""
        names, values = self._problem.component_names, self._estimate.components
        correlation = np.array([name.startswith("cor") for name in names], bool)
        edge = np.where(correlation, np.abs(values) > 1 - 1e-9, values == 0) | np.isnan(self._errors()).all()
        table = component_table(names, values, np.where(edge, np.nan, self._estimate.errors))
        return table.loc[self._problem.shown_components]

    def _percentiles(self, resampler: Resampler, names: list[str], alpha: float, n: int, seed: int) -> np.ndarray:
        """The limits (names, 2) of a parametric bootstrap of the components."""
        table = pd.DataFrame(refitted(resampler, n, seed), columns=self._problem.component_names)[names]
        return table.quantile([alpha / 2, 1 - alpha / 2]).T.to_numpy()

    def _beside_components(self, names: list[str], limits: np.ndarray) -> pd.DataFrame:
        return self.components.loc[names, ["estimate"]].assign(conf_low=limits[:, 0], conf_high=limits[:, 1])

    def random_effects(self, grouping: str | None = None) -> pd.DataFrame:
        """The conditional modes, which in a linear model are the BLUPs: a row per group and a column per effect.

        `grouping` defaults to the formula's first.
        """
        return mixed.prediction.effects(self._equations, grouping)

    def conditional_cov(self, grouping: str | None = None) -> np.ndarray:
        """The covariances (groups, effects, effects) of the groups' effects given the data and the estimates."""
        return mixed.prediction.conditional_cov(self._equations, grouping)

    def conditional_variances(self, grouping: str | None = None) -> pd.DataFrame:
        """The diagonals of `conditional_cov`, laid out like `random_effects`."""
        effects = self.random_effects(grouping)
        return pd.DataFrame(np.einsum("gii->gi", self.conditional_cov(grouping)), effects.index, effects.columns)

    def random_cov(self, grouping: str | None = None) -> pd.DataFrame:
        """The covariance matrix of a grouping's effects."""
        return mixed.prediction.effects_cov(self._equations, grouping)

    def _by_row(self, values: np.ndarray, name: str) -> pd.Series:
        return pd.Series(self._problem.data.by_row(values), self._problem.data.index, name=name)

    def residuals(self) -> pd.Series:
        raise NotImplementedError

    @property
    def resid(self) -> pd.Series:
        return self.residuals()

    def _responses(self, n: int, seed: int) -> np.ndarray:
        """(rows used, n)"""
        raise NotImplementedError

    def simulate(self, n: int = 1, seed: int = 0) -> pd.DataFrame:
        """`n` new responses, one per column, with new effects for every group. Rows that were not used are NaN."""
        data = self._problem.data
        return pd.DataFrame(data.by_row(self._responses(n, seed)), data.index).rename_axis(columns="replicate")

    def lr_test(self, other: "GroupedFit") -> TestResult:
        """The likelihood-ratio test between this fit and another, one of which is nested in the other."""
        return mixed.comparison.lr_test(self, other)

    def _facts(self) -> dict[str, Any]:
        counts = {f"{name} groups": count for name, count in self.groups.items()}
        return {"rows": self.nobs} | counts | super()._facts()

    @property
    def _model(self) -> str:
        """What tells this model from others in a comparison."""
        return self.formula

    def _heading(self) -> list[str]:
        title, facts = super()._heading()
        return [title, self.formula, facts]

    def _more_tables(self) -> dict[str, pd.DataFrame]:
        table = self.components
        shown = table if len(table) <= MOST_COMPONENTS else table.dropna(subset="sd").iloc[:MOST_COMPONENTS]
        return {"Components": shown} if len(table) else {}

    def _plot(
        self, overview: Callable[[Any], Any], kinds: dict[str, Any], kind: str | None, grouping: str | None
    ) -> Any:
        if kind is None:
            return figures.figure(self.title, overview(self))
        check_choice("kind of plot", kind, kinds)
        return figures.figure(self.formula, kinds[kind](self, grouping))
