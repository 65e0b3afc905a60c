"""What the fits of generalised and nonlinear mixed models share."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import check_between, check_choice
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models import mixed
from jaxmiss.models.aliasing import with_aliased
from jaxmiss.models.integrated import prediction, simulation
from jaxmiss.models.integrated.problem import Estimate, Problem
from jaxmiss.models.mixed.grouped_fit import GroupedFit, boundary_note
from jaxmiss.models.result import status_label
from jaxmiss.report import integrated_plots
from jaxmiss.report.integrated_plots import Simulated
from jaxmiss.tables.frames import Columns, select, with_text_names

SIMULATIONS = 250
PLOTTED_ROWS = 10_000
PLOTTED_CELLS = 30_000_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class IntegratedMixedFit(GroupedFit):
    """`nodes` is the number of quadrature nodes per effect behind `llf`; 1 is Laplace's approximation."""

    nodes: int

    @cached_property
    def _equations(self) -> "mixed.equations.Equations":
        return prediction.equations(self._problem, self._fitted)

    def component_intervals(
        self, method: str = "bootstrap", alpha: float = 0.05, *, only: Columns = None, n: int = 1000, seed: int = 0
    ) -> pd.DataFrame:
        """Intervals for the `components`, or `only` some, by the percentiles of `n` parametric bootstrap refits."""
        check_choice("method", method, ("bootstrap",))
        names = [str(name) for name in select(self._problem.shown_components, only, "component")]
        resampler = simulation.resampler(self._problem, self._fitted, "components")
        limits = self._percentiles(resampler, names, check_between("alpha", alpha, 0, 1), n, seed)
        return self._beside_components(names, limits)

    def predict(
        self,
        data: Any = None,
        *,
        population: bool | str = False,
        scale: str = "response",
        interval: str | None = None,
        alpha: float = 0.05,
    ) -> Any:
        """Each row's mean given its groups' modes. For a binomial response it is the chance of a success.

        For a new group, or with ``population=True``, the mean is averaged over the groups. ``population="typical"``
        sets every effect to zero instead, which is not the same. ``scale="link"`` gives the link of that mean.
        ``interval="confidence"`` gives a frame with its interval. A row that lacks a covariate gives NaN.
        """
        from scipy.special import ndtri

        check_choice("population", population, (False, True, "typical"))
        check_choice("scale", scale, ("response", "link"))
        check_choice("interval", interval, (None, "confidence"))
        problem, average = self._problem, population != "typical"
        frame = problem.data.frame if data is None else with_text_names(data)
        predictor, known = prediction.of_frame(problem, self._fitted, frame, bool(population))
        mean = problem.mean if scale == "response" else np.positive
        with np.errstate(all="ignore"):
            centre = np.where(known, predictor.centre(average=average), np.nan)
            if interval is None:
                return pd.Series(mean(centre), frame.index, name="prediction")
            error = np.sqrt(predictor.variance(self._equations, average)) if self._valid else np.nan
            half = error * ndtri(1 - check_between("alpha", alpha, 0, 1) / 2)
            spread = (mean(centre + 1e-4 * error) - mean(centre - 1e-4 * error)) / 2e-4
            limits = {"conf_low": mean(centre - half), "conf_high": mean(centre + half)}
            return pd.DataFrame({"prediction": mean(centre), "std_error": spread} | limits, frame.index)

    def _means(self, population: bool) -> np.ndarray:
        return self._problem.mean(prediction.of_rows_used(self._problem, self._fitted, population).centre())

    @property
    def fittedvalues(self) -> pd.Series:
        return self._by_row(self._means(False), "fitted")

    def residuals(self, kind: str = "conditional", *, n: int = SIMULATIONS, seed: int = 0) -> pd.Series:
        """The response less its mean: ``"conditional"`` on the modes, ``"marginal"`` from the population's, or
        ``"pearson"``, the conditional ones over their standard deviation. ``"quantile"`` gives each response's place
        among `n` simulated ones, which is uniform from 0 to 1 if the model holds, whatever the family.
        """
        check_choice("kind of residual", kind, ("conditional", "marginal", "pearson", "quantile"))
        problem = self._problem
        if kind == "quantile":
            values = np.column_stack([problem.data.y, self._responses(n, seed)])
            return self._by_row(simulation.quantiles(values, problem.discrete, seed)[:, 0], "residual")
        if kind == "pearson":
            mean, variance, _ = problem.moments(self._fitted)
            return self._by_row((problem.data.y - mean) / np.sqrt(np.maximum(variance, 1e-300)), "residual")
        return self._by_row(problem.observed - self._means(kind == "marginal"), "residual")

    def _responses(self, n: int, seed: int) -> np.ndarray:
        return simulation.responses(self._problem, self._problem.arranged, self._fitted, n, seed)

    @cached_property
    def _simulated(self) -> Simulated:
        """The data beside data sets drawn from the fit, in a random share of the rows if they are many."""
        problem = self._problem
        arranged = problem.resampled
        count, source = arranged.rows.y.size, arranged.stacks.source.ravel()[arranged.stacks.place]
        draws = simulation.responses(
            problem, arranged, self._fitted, min(SIMULATIONS, max(20, PLOTTED_CELLS // count)), 0
        )
        shown = np.random.default_rng(0).permutation(len(source))[:PLOTTED_ROWS]
        values = np.column_stack([problem.data.y[source[shown]], draws[shown]])
        quantiles = simulation.quantiles(values, problem.discrete, 0)
        return Simulated(source[shown], values, quantiles, self._means(True)[source[shown]])

    @property
    def _kinds(self) -> list[str]:
        """The plots that suit this fit."""
        counts = self._problem.discrete and not self._problem.binary
        return [
            "coefficients",
            "qq",
            "residuals",
            *["counts"] * counts,
            *["effects_qq", "caterpillar"] * bool(self.groups),
        ]

    def plot(self, kind: str | None = None, grouping: str | None = None) -> Any:
        """A figure of the diagnostics together, or of one `kind`: ``"coefficients"``, ``"qq"``, ``"residuals"``,
        ``"effects_qq"`` or ``"caterpillar"``; for counts, ``"counts"``; for a nonlinear model, ``"curves"``,
        ``"predictive"`` or ``"pearson"``; and after SAEM, ``"trace"``.
        """
        kinds = {name: integrated_plots.KINDS[name] for name in self._kinds}
        return self._plot(partial(integrated_plots.overview, kinds=self._kinds), kinds, kind, grouping)


def method_name(problem: Problem, estimate: Estimate) -> str:
    if not problem.data.terms:
        return ""
    return (
        " by Laplace's approximation" if estimate.fit.nodes == 1 else f" by quadrature with {estimate.fit.nodes} nodes"
    )


def labelled(problem: Problem, estimate: Estimate, status: int, notes: list[str]) -> dict[str, Any]:
    """The fields of an `IntegratedMixedFit`, but for its title."""
    data, keep, fit, fixed = problem.data, problem.keep, estimate.fit, problem.basis.fixed
    p = len(fixed)
    cov = fixed @ fit.cov[:p, :p] @ fixed.T if status <= Status.UNRELIABLE else np.full((p, p), np.nan)
    if status == Status.BOUNDARY:
        notes = [*notes, boundary_note(problem.component_names, estimate.components)]
    return {
        "terms": tuple(column.name for column in data.columns),
        "status": status_label(status, notes),
        "notes": tuple(notes),
        "nobs": data.n,
        "llf": problem.llf(estimate),
        "formula": data.formula.text,
        "nodes": int(fit.nodes),
        "iterations": int(fit.evaluations),
        "_estimates": with_aliased(keep, fixed @ fit.x[:p]),
        "_covariance": with_aliased(keep, cov),
        "_free_parameters": problem.size,
        "_resampler": simulation.Bootstrap(problem, estimate),
        "_problem": problem,
        "_estimate": estimate._replace(fit=fit._replace(status=np.int8(status))),
    }
