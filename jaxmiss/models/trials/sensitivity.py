"""``jm.sensitivity``."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_choice, check_integer, listing
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.kernels.trials import ancova
from jaxmiss.kernels.trials.strategies import STRATEGIES
from jaxmiss.models.aliasing import with_aliased
from jaxmiss.models.contrasts import Contrasts, FormulaFit
from jaxmiss.models.fit import Fit
from jaxmiss.models.hypotheses import Hypotheses
from jaxmiss.models.result import status_label, worst
from jaxmiss.models.trials.dropout import counts
from jaxmiss.models.trials.events import UNSTATED
from jaxmiss.models.trials.grid import position
from jaxmiss.models.trials.plan import MAX_DRAWN, VARIANCES, Plan, checked
from jaxmiss.models.trials.resampling import resampler
from jaxmiss.models.trials.tipping import Surface, Tipping, tipping
from jaxmiss.models.trials.trial import Trial
from jaxmiss.report import figures, fit_plots, trial_plots


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SensitivityFit(FormulaFit):
    """`params` holds the coefficients of the `analysis` at `visit`.

    `variance` is ``"frequentist"`` from the jackknife, or ``"information-anchored"`` from Rubin's rules.
    """

    analysis: str
    visit: Any
    variance: str
    _plan: Plan
    _ancova: ancova.Ancova

    @property
    def _hypotheses(self) -> Hypotheses:
        return self._plan.analysis.hypotheses

    def _combine(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        return _combined(self._plan, self._ancova, matrix)

    @cached_property
    def effects(self) -> Contrasts:
        """Each arm's difference from the reference, averaged over the subjects' covariates."""
        trial, analysis = self._plan.trial, self._plan.analysis
        labels = [f"{trial.arms[j]} - {trial.arms[trial.reference]}" for j in analysis.others]
        return self._contrasts(
            f"Effects of {trial.arm}: {self.title}", pd.DataFrame(analysis.effects, labels, self.terms), []
        )

    @property
    def dropout(self) -> pd.DataFrame:
        """How many of each arm have an outcome at each visit, have an intermittent gap, or have dropped out."""
        trial = self._plan.trial
        return counts(trial.grid, trial.arms, trial.arm_of)

    def update(self, **changes: Any) -> "SensitivityFit":
        """The analysis with another `strategy`, `events`, `analysis`, `visit`, `delta`, `method`, `m` or `seed`.

        It reuses the imputation model's refits wherever they still apply.
        """
        for name in changes:
            check_choice("argument", name, ("strategy", "events", "analysis", "visit", "delta", "method", "m", "seed"))
        plan = self._plan
        fields = checked(plan.trial, changes, self.analysis, self.visit)
        return _result(replace(plan, for_all=plan.for_all and "events" not in changes, **fields))

    @cached_property
    def _alternatives(self) -> dict[str, "SensitivityFit"]:
        plan = self._plan
        fits = {"as listed": self} if (plan.events.stated != UNSTATED).any() else {}
        for j, name in enumerate(STRATEGIES):
            same = np.array_equal(plan.strategies, plan.events.strategies(j, True))
            fits[name] = self if same else _result(replace(plan, strategy=j, for_all=True))
        return fits

    def by_strategy(self) -> dict[str, "SensitivityFit"]:
        """The analysis with each strategy applied to every event, and ``"as listed"`` if the events state their own."""
        return dict(self._alternatives)

    def compare(self) -> Fit:
        """The `effects` of `by_strategy`, side by side."""
        plan, fits = self._plan, self._alternatives
        effects = [fit.effects for fit in fits.values()]
        several = len(effects[0].terms) > 1
        what = f"Effects of {plan.trial.arm}" if several else f"Effect of {plan.trial.arm} ({effects[0].terms[0]})"
        return Fit(
            title=f"{what} at {plan.trial.grid.named(self.visit)}, by strategy ({self.variance} variance)",
            terms=tuple(f"{name}: {term}" if several else name for name in fits for term in effects[0].terms),
            status=worst(*(fit.status for fit in fits.values())).label,
            _estimates=np.concatenate([effect._estimates for effect in effects]),
            _covariance=np.concatenate([effect._errors() ** 2 for effect in effects]),
            _df=np.concatenate([effect._df for effect in effects]),
        )

    def tipping(
        self, delta: Any = None, reference_delta: Any = None, *, arm: Any = None, points: int = 51, alpha: float = 0.05
    ) -> Tipping:
        """The effect of `arm` for each `delta` of its own and each `reference_delta`, which defaults to the same.

        They replace any deltas that the two arms have. By default, `points` of them span the tipping point.
        """
        plan, trial, analysis = self._plan, self._plan.trial, self._plan.analysis
        if arm is None and len(analysis.others) > 1:
            raise InputError(f"Name the arm to compare with the reference: {listing(trial.arms[analysis.others])}.")
        which = 0 if arm is None else position("arm, other than the reference,", arm, trial.arms[analysis.others])
        if np.isnan(self.effects._estimates[which]):
            raise InputError(f"The analysis cannot estimate the effect {self.effects.terms[which]}.")
        pair, visit = (trial.reference, analysis.others[which]), analysis.visit
        contrast = analysis.effects[which, analysis.hypotheses.keep] @ analysis.transform
        surface = Surface(self._ancova, contrast, plan.delta[:, visit], pair)
        title = f"Tipping points at {trial.grid.named(self.visit)} under {plan.assumption} ({self.variance} variance)"
        labels = f"{trial.arm}={trial.arms[pair[0]]}", f"{trial.arm}={trial.arms[pair[1]]}"
        sd = float(np.nanstd(trial.grid.y[visit])) or plan.imputer.scale
        return tipping(
            surface, (reference_delta, delta), points, alpha, sd, title=title, arms=labels, status=self.status
        )

    def imputed(self, n: int | None = None) -> pd.DataFrame:
        """Every subject at every visit, with the outcome completed and the deltas added, and a column ``imputed``.

        The gaps hold conditional means. After multiple imputation they hold draws, and the first `n` tables (by
        default all) follow each other, numbered by ``imputation``.
        """
        plan, trial, shape = self._plan, self._plan.trial, self._plan.trial.grid.y.shape
        most = plan.m if plan.method == "bayes" else 1
        count = check_integer("n", most if n is None else n, 1, min(most, MAX_DRAWN // trial.own.size))
        order = np.tile(np.arange(len(trial.own)).reshape(shape).T.ravel(), count)
        first = list(dict.fromkeys([*trial.grid.subject, trial.grid.visit, *trial.own]))
        table = trial.own[first].iloc[order].reset_index(drop=True)
        added = {trial.formula.fixed.response_text: plan.completed(count).mT.ravel()}
        added["imputed"] = ~trial.grid.seen.ravel()[order]
        added |= {"imputation": np.arange(count).repeat(len(trial.own))} if plan.method == "bayes" else {}
        return table.assign(**{name + "_" * (name in table): values for name, values in added.items()})

    def _facts(self) -> dict[str, Any]:
        return {"subjects": self.nobs}

    def _heading(self) -> list[str]:
        (title, facts), plan = super()._heading(), self._plan
        how = f"Rubin's rules over {plan.m:,} Bayesian imputations"
        how = how if plan.method == "bayes" else "Conditional means and the jackknife"
        reference = f"reference {plan.trial.arm}={plan.trial.arms[plan.trial.reference]}"
        return [title, f"{how}: {self.variance} variance", self.analysis, f"{facts}, {reference}"]

    def _more_tables(self) -> dict[str, pd.DataFrame]:
        means = self.ls_means(self._plan.trial.arm, weights="counterfactual")._table()
        tables = [means.rename("LS-mean {}".format), self.effects._table().rename("Effect {}".format)]
        return {"Means and effects": pd.concat(tables)}

    def _panels(self) -> dict[str, figures.Panel]:
        plan, trial = self._plan, self._plan.trial
        arms, visits = [f"{trial.arm}={level}" for level in trial.arms], trial.grid.visits
        completed, observed = (
            pd.DataFrame(values.T, columns=visits).groupby(trial.arm_of).mean().set_axis(arms)
            for values in (plan.completed(min(plan.m, 100)).mean(0), trial.grid.y)
        )
        response = trial.formula.fixed.response_text
        return {
            "dropout": partial(trial_plots.dropout, table=self.dropout),
            "means": partial(trial_plots.means, completed=completed, observed=observed, label=response),
            "effects": partial(fit_plots.forest, table=self.effects.tidy(), label="Effect and 95% interval", zero=True),
        }


def _combined(plan: Plan, result: ancova.Ancova, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    own, (estimate, cov) = matrix @ plan.analysis.transform, result.at(plan.delta[:, plan.analysis.visit], np)
    cov = own @ cov @ own.T
    return own @ estimate, cov, result.freedom(own, np.diagonal(cov), np)


def _result(plan: Plan) -> SensitivityFit:
    analysis, grid, result = plan.analysis, plan.trial.grid, plan.analyse()
    keep, doubts = analysis.hypotheses.keep, plan.parameters()[1]
    estimates, cov, df = (with_aliased(keep, values) for values in _combined(plan, result, np.eye(keep.sum())))
    status = max(plan.imputer.status, Status.UNRELIABLE if doubts else Status.OK)
    status = status if np.isfinite(result.total).all() else Status.NOT_CONVERGED
    columns, visit = {}, grid.visits.tolist()[analysis.visit]
    if result.each is not None:
        pooled = result.pooled(analysis.transform, np.diagonal(cov)[keep], np)
        for name in ("within", "between", "fmi", "mc_error"):
            columns[name] = with_aliased(keep, getattr(pooled, name))
    known = np.append(1.0, plan.delta[:, analysis.visit]) @ plan.known(analysis.visit)
    return SensitivityFit(
        title=f"ANCOVA at {grid.named(visit)} under {plan.assumption}",
        terms=tuple(analysis.hypotheses.names),
        status=status_label(status, doubts),
        notes=(*plan.notes(), *doubts),
        nobs=analysis.n,
        analysis=analysis.text,
        visit=visit,
        variance=VARIANCES[plan.method],
        _estimates=estimates,
        _covariance=cov,
        _df=df,
        _columns=columns,
        _resampler=resampler(plan.imputer, plan.groups, analysis, known),
        _plan=plan,
        _ancova=result,
    )


def sensitivity(
    fit: Any,
    arm: str,
    reference: Any,
    strategy: str = "mar",
    analysis: str | None = None,
    *,
    events: Any = None,
    visit: Any = None,
    delta: Any = None,
    method: str = "jackknife",
    m: int = 500,
    seed: int = 0,
    data: Any = None,
) -> SensitivityFit:
    """Impute a trial's gaps from the MMRM `fit`, and compare the arms by ANCOVA at `visit`, by default the last.

    `strategy` is ``"mar"``, ``"j2r"`` (jump to the `reference` arm), ``"cr"`` (copy it) or ``"cir"`` (copy its
    increments). It starts at each dropout, or at the `events`: a table of subjects with the first visit after their
    event, and optionally a ``strategy`` each. Other gaps are MAR. `analysis` defaults to the arm and the MMRM's
    baseline covariates; for other columns, pass the MMRM's table as `data`. `delta` is added to the outcomes imputed
    after an event: a number for the arms other than the reference, or {arm: a number, or {visit: number}}.
    `method` is ``"jackknife"``, of conditional means, or ``"bayes"``, with `m` imputations and Rubin's rules.
    """
    trial = Trial(fit, arm, reference, data)
    given = {"strategy": strategy, "events": events, "analysis": analysis, "visit": visit, "delta": delta}
    return _result(Plan(trial, **checked(trial, given), method=method, m=m, seed=seed))
