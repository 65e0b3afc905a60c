"""The fit of a linear mixed model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_between, check_choice, check_flag, check_integer, warn
from jaxmiss.models import mixed
from jaxmiss.models.bootstrap import MAX_DRAWS
from jaxmiss.models.mixed import simulation
from jaxmiss.models.mixed.dataset import row_weights
from jaxmiss.models.mixed.grouped_fit import GroupedFit
from jaxmiss.models.mixed.inference import ClusterRobust, KenwardRoger, Satterthwaite
from jaxmiss.models.mixed.problem import Estimate, Problem
from jaxmiss.models.significance import TestResult
from jaxmiss.report import mixed_plots
from jaxmiss.tables.frames import LARGEST, Columns, select, with_text_names


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LinearMixedFit(GroupedFit):
    """`params` holds the fixed effects. `llf` is the restricted log-likelihood if `reml`.

    `structure` names the residual structure that was fitted, which can be one of the fallbacks.
    """

    reml: bool
    structure: str | None
    _problem: Problem
    _estimate: Estimate
    _inference: Satterthwaite

    @cached_property
    def _equations(self) -> "mixed.equations.Equations":
        return mixed.equations.Equations(self._problem, self._fitted.fit)

    def _combine(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        own = matrix @ self._problem.basis.fixed
        cov = own @ self._inference.cov @ own.T * (1.0 if self._valid else np.nan)
        return matrix @ self._estimates[self._problem.keep], cov, self._inference.df(own)

    def _joint(self, matrix: np.ndarray) -> tuple[float, float]:
        return self._inference.joint(matrix @ self._problem.basis.fixed, self._combine(matrix)[0])

    def component_intervals(
        self, method: str = "profile", alpha: float = 0.05, *, only: Columns = None, n: int = 1000, seed: int = 0
    ) -> pd.DataFrame:
        """Intervals for the `components`, or `only` some: by the fit's own ``"profile"`` likelihood, or by the
        percentiles of a parametric ``"bootstrap"`` with `n` draws.
        """
        check_choice("method", method, ("profile", "bootstrap"))
        check_between("alpha", alpha, 0, 1)
        names = [str(name) for name in select(self._problem.shown_components, only, "component")]
        if method == "profile":
            limits = mixed.profile.intervals(self._problem, self._fitted, alpha, names)
            if np.isnan(limits).any():
                warn("Some profiles could not be followed, and their limits are NaN. Use method='bootstrap'.")
        else:
            resampler = simulation.resampler(self._problem, self._fitted, of_components=True)
            limits = self._percentiles(resampler, names, alpha, n, seed)
        return self._beside_components(names, limits)

    def residual_cov(self, arm: Any = None) -> pd.DataFrame:
        """The covariance matrix of a subject's residuals by visit. If arms have their own, name the `arm`."""
        return mixed.prediction.visit_cov(self._equations, arm)

    @property
    def icc(self) -> pd.Series:
        """Each grouping's share of a row's variance. With slopes or a residual structure it is an average."""
        return pd.Series(mixed.prediction.clustering(self._equations)[0], name="icc", dtype=float)

    @property
    def effective_sample_size(self) -> float:
        """How many independent rows would give the overall mean as precisely."""
        return float(mixed.prediction.clustering(self._equations)[1])

    def residuals(self, kind: str = "conditional") -> pd.Series:
        """``"conditional"`` on the BLUPs; ``"marginal"``, from the fixed effects alone; or ``"normalized"``, which
        are the conditional ones divided by the root of their modelled covariance.
        """
        check_choice("kind of residual", kind, ("conditional", "marginal", "normalized"))
        equations, arrays = self._equations, self._problem.arrays
        if kind == "normalized":
            return self._by_row(equations.residuals / np.sqrt(equations.variance), "residual")
        fitted = equations.plain @ equations.effects if kind == "conditional" else self._estimate.fit.beta @ arrays.x
        return self._by_row(self._problem.basis.scale * (arrays.y - fitted), "residual")

    @property
    def fittedvalues(self) -> pd.Series:
        return (self._by_row(self._problem.data.y, "fitted") - self.resid.to_numpy()).rename("fitted")

    def predict(
        self,
        data: Any = None,
        *,
        population: bool = False,
        interval: str | None = None,
        alpha: float = 0.05,
        weights: Any = None,
    ) -> Any:
        """Each row's mean given its groups; for a new group, or with `population`, from the fixed effects alone.

        A visit that a known subject lacks also borrows from its other residuals. With `interval` the result is a
        frame: ``"confidence"`` bounds the mean, and ``"prediction"`` a new response with these `weights`: by
        default 1, or without `data` the fit's own. A row that lacks a covariate gives NaN.
        """
        from scipy.special import stdtrit

        check_choice("interval", interval, (None, "confidence", "prediction"))
        frame = self._problem.data.frame if data is None else with_text_names(data)
        weight = np.ones(len(frame)) if weights is None else row_weights(weights, frame)
        if data is None and weights is None and (own := self._problem.data.given_weight) is not None:
            weight = np.where(own > 0, own, 1.0)
        mean, variance, noise, x = mixed.prediction.predict(
            self._equations, frame, check_flag("population", population), weight, interval is not None
        )
        if interval is None:
            return pd.Series(mean, frame.index, name="prediction")
        with np.errstate(all="ignore"):
            distinct, which = np.unique(x, axis=0, return_inverse=True)
            df = np.concatenate(
                [self._inference.df(part) for part in np.array_split(distinct, 1 + len(distinct) // 1000)]
            )[which]
            cov = self._inference.cov - self._estimate.fit.cov  # what Kenward-Roger or robust errors add
            variance = variance + self._problem.basis.scale**2 * (x @ cov * x).sum(1)
            error = np.sqrt(variance + noise if interval == "prediction" else variance)
        half = error * stdtrit(np.where(np.isnan(df), np.inf, df), 1 - check_between("alpha", alpha, 0, 1) / 2)
        return pd.DataFrame(
            {"prediction": mean, "std_error": error, "conf_low": mean - half, "conf_high": mean + half}, frame.index
        )

    def _responses(self, n: int, seed: int) -> np.ndarray:
        return simulation.simulate(self._problem, self._fitted, n, seed)

    def power(
        self,
        contrast: Any,
        groups: Any = None,
        *,
        effect: float | None = None,
        grouping: str | None = None,
        alpha: float = 0.05,
        n: int = 1000,
        seed: int = 0,
    ) -> pd.DataFrame:
        """The power of the test of one `contrast`, from `n` simulated trials for each number of `groups`.

        The trials repeat this fit's groups, with their covariates and gaps. `effect` replaces the contrast's
        estimate as its true value. Trials whose fit fails are counted apart.
        """
        matrix, unit = self._hypotheses.parse(contrast).to_numpy(), self._problem.data.grouping(grouping)
        if len(matrix) != 1 or not self._hypotheses.estimable(matrix)[0] or isinstance(self._inference, ClusterRobust):
            raise InputError("Power needs one estimable contrast, and a fit without robust errors.")
        weights, rows = matrix[0, self._problem.keep], {}
        effect = weights @ self._estimates[self._problem.keep] if effect is None else effect
        effect = check_between("effect", effect, -LARGEST, LARGEST)
        df = "kenward_roger" if isinstance(self._inference, KenwardRoger) else "satterthwaite"
        check_between("alpha", alpha, 0, 1)
        check_integer("n", n, 1, MAX_DRAWS)
        counts = np.ravel(unit.count if groups is None else groups).tolist()
        for count in [check_integer("groups", count, 2, 10**7) for count in counts]:
            pvalues = simulation.pvalues(self._problem, self._fitted, weights, effect, df, unit.codes, count, n, seed)
            scored = int(np.isfinite(pvalues).sum())
            power = (pvalues < alpha).sum() / scored if scored else np.nan
            rows[count] = effect, power, np.sqrt(power * (1 - power) / max(scored, 1)), scored, n - scored
        columns = ["effect", "power", "power_mcse", "n_ok", "n_failed"]
        return pd.DataFrame(list(rows.values()), pd.Index(rows, name=unit.name), columns)

    def cooks_distance(self, grouping: str | None = None) -> pd.DataFrame:
        """The influence of each row, or each group of a `grouping`, on the `fixed` effects and the `random` ones.

        Each is the squared change on deletion, at the fitted variances, in the metric of its covariance and per effect.
        """
        data = self._problem.data
        if grouping is None:
            return pd.DataFrame(
                data.by_row(mixed.diagnostics.row_influence(self._equations)), data.index, ["fixed", "random"]
            )
        unit = data.grouping(grouping)
        return pd.DataFrame(mixed.diagnostics.group_influence(self._equations, unit), unit.levels, ["fixed", "random"])

    def autocorrelation(self, grouping: str | None = None, *, order: str | None = None, lags: int = 12) -> pd.DataFrame:
        """That of the normalized residuals within groups, in the order of the column `order`.

        By default the groups are the subjects or the smallest ones, and the order is that of the visits, the first
        random slope's covariate, or the rows.
        """
        data = self._problem.data
        unit = (
            data.visits.subjects
            if data.visits and grouping is None
            else data.grouping(grouping or max(self.groups, key=self.groups.__getitem__, default=None))
        )
        slopes = [name for effects in data.formula.effects for name in effects.covariates]
        if order is None:
            time = (
                data.visits.schedule.visit if data.visits else data.values[slopes[0]] if slopes else np.arange(data.n)
            )
        else:
            time = pd.factorize(
                data.frame.loc[data.used, select(data.frame.columns, order, "column of the formula")[0]], sort=True
            )[0]
        return mixed.diagnostics.autocorrelation(
            self._equations, unit.codes, time, check_integer("lags", lags, 1, 10_000)
        )

    def hausman(self) -> TestResult:
        """Hausman's test that the random effects are unrelated to the covariates."""
        return mixed.diagnostics.hausman(self._equations, self._estimate.fit, self.status)

    @property
    def _model(self) -> str:
        """The formula, and the structure that took the place of its own."""
        own = self.structure is None or f"{self.structure}(" in self.formula.replace(" ", "")
        return self.formula if own else f"{self.formula} [as {self.structure}]"

    def _heading(self) -> list[str]:
        title, _, facts = super()._heading()
        return [f"{title}, with {self._inference.label}", self._model, facts]

    def plot(self, kind: str | None = None, grouping: str | None = None) -> Any:
        """A figure of the diagnostics together, or of one `kind`: ``"coefficients"``, ``"residuals"``, ``"scale"``,
        ``"qq"``, ``"autocorrelation"``, ``"effects_qq"``, ``"caterpillar"`` or ``"influence"``.
        """
        return self._plot(mixed_plots.overview, mixed_plots.KINDS, kind, grouping)
