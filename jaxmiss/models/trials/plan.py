"""A sensitivity analysis's arguments, checked, and the imputations that follow from them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jaxmiss.errors import InputError, check_choice, check_integer, check_seed, counted
from jaxmiss.kernels.trials import ancova
from jaxmiss.kernels.trials.strategies import STRATEGIES, Groups
from jaxmiss.models.trials.analysis import Analysis
from jaxmiss.models.trials.events import WORDS, Events, read_delta, read_events, strategy_code
from jaxmiss.models.trials.grid import position
from jaxmiss.models.trials.imputer import Imputer
from jaxmiss.models.trials.trial import Trial

VARIANCES = {"jackknife": "frequentist", "bayes": "information-anchored"}
MAX_IMPUTATIONS = 100_000
MAX_DRAWN = 200_000_000


@dataclass(frozen=True, eq=False)
class Plan:
    """The arguments, checked. Plans made from one another share their `imputers`, and with them the refits."""

    trial: Trial
    events: Events
    strategy: int
    analysis: Analysis
    delta: np.ndarray  # (arms, L)
    method: str
    m: int
    seed: int
    for_all: bool = False  # whether `strategy` overrules those that the events state
    imputers: dict[bytes, Imputer] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("method", self.method, VARIANCES)
        check_integer("m", self.m, 2, MAX_IMPUTATIONS), check_seed(self.seed)
        if self.method == "bayes" and (drawn := self.m * len(self.events.first)) > MAX_DRAWN:
            raise InputError(f"Imputations x subjects is {drawn:,}; the limit is {MAX_DRAWN:,}. Lower m.")

    @cached_property
    def strategies(self) -> np.ndarray:
        return self.events.strategies(self.strategy, self.for_all)

    @cached_property
    def after(self) -> np.ndarray:
        return np.arange(len(self.trial.grid.visits))[:, None] >= self.events.first

    @cached_property
    def imputer(self) -> Imputer:
        used = self.trial.grid.seen & ~(self.after & (self.strategies > 0))
        if used.tobytes() not in self.imputers:
            for stale in list(self.imputers)[:-2]:
                del self.imputers[stale]
            self.imputers[used.tobytes()] = Imputer(self.trial, used)
        return self.imputers[used.tobytes()]

    @cached_property
    def groups(self) -> Groups:
        return self.imputer.events(self.events.first, self.strategies)

    def known(self, visit: int) -> np.ndarray:
        """The outcomes' fixed part, and then for each arm the values that its delta moves."""
        trial = self.trial
        member = trial.arm_of == np.arange(len(trial.arms))[:, None]
        return np.vstack([self.imputer.base[visit], member & self.after[visit] & ~trial.grid.seen[visit]])

    def parameters(self) -> tuple[np.ndarray, list[str]]:
        return self.imputer.posterior(self.m, self.seed) if self.method == "bayes" else self.imputer.jackknife()

    def completed(self, count: int) -> np.ndarray:
        """The first `count` draws (count, L, N) of the outcomes with their deltas, or the conditional means."""
        grid, parameters, seed = self.trial.grid, self.parameters()[0], self.seed if self.method == "bayes" else None
        parameters = parameters[-1:] if seed is None else parameters[:count]
        values = [
            np.append(1.0, self.delta[:, j]) @ self.known(j) + self.imputer.completed(self.groups, j, parameters, seed)
            for j in range(len(grid.visits))
        ]
        return np.where(grid.seen, grid.y, np.stack(values, 1))

    def analyse(self) -> ancova.Ancova:
        visit, design, used = self.analysis.visit, self.analysis.design, self.analysis.used
        if self.method == "jackknife":
            return ancova.jackknife(design, self.known(visit), *self.imputer.projected(self.groups, visit, design), np)
        completed = self.imputer.completed(self.groups, visit, self.parameters()[0], self.seed)
        return ancova.rubin(design, self.known(visit) * used, completed * used, used.sum() - len(design), np)

    @property
    def assumption(self) -> str:
        listed, complete = self.events.listed, not self.after.any()
        found = np.unique(self.strategies[listed]) if listed.any() else [self.strategy if complete else 0]
        return WORDS[STRATEGIES[found[0]]] if len(found) == 1 else "a strategy per subject"

    def notes(self) -> list[str]:
        trial, grid, visit, events = self.trial, self.trial.grid, self.analysis.visit, self.events
        counts = {
            WORDS[name]: int((~grid.seen[visit] & (self.strategies * self.after[visit] == j)).sum())
            for j, name in enumerate(STRATEGIES)
        }
        imputed = ", ".join(f"{count:,} by {words}" for words, count in counts.items() if count)
        notes = [f"Imputed at this visit: {imputed.replace('by missing', 'as missing') or 'none'}."]
        if absent := int((grid.row < 0).sum()):
            notes.append(f"Added {counted(absent, 'absent visit row')}.")
        if gaps := int((~grid.seen & ~self.after).sum()):
            notes.append(f"Gaps before any event are missing at random, and take no delta: {gaps:,} over all visits.")
        if unlisted := int((~events.listed & (events.first < len(grid.visits))).sum()):
            notes.append(
                f"Missing at random, for dropping out without an event in the table: {counted(unlisted, 'subject')}."
            )
        if later := int((grid.seen & ~self.imputer.used).sum()):
            outcomes = counted(later, "outcome")
            notes.append(f"The analysis has {outcomes} after reference-based events, which the imputation model omits.")
        if self.delta.any():
            deltas = zip(trial.arms, self.delta[:, visit], strict=True)
            shown = ", ".join(f"{value:g} for {trial.arm}={level}" for level, value in deltas)
            notes.append(f"Delta at this visit, added to what is imputed after an event: {shown}.")
        if self.strategies.any():
            notes.append(
                "This is the estimator's variance over repeated trials. Under a reference-based strategy, Rubin's "
                "rules (method 'bayes') give a larger one."
                if self.method == "jackknife"
                else "Under a reference-based strategy, this variance is anchored to that of MAR. The estimator's "
                "variance over repeated trials (method 'jackknife') is smaller."
            )
        return grid.notes + self.analysis.notes + notes


def checked(trial: Trial, given: dict[str, Any], analysis: Any = None, visit: Any = None) -> dict[str, Any]:
    """The arguments `given` as fields of a `Plan`. `analysis` and `visit` stand in for those that are not."""
    fields, visits = dict(given), trial.grid.visits
    if "strategy" in given:
        fields["strategy"] = strategy_code(given["strategy"])
    if "events" in given:
        fields["events"] = read_events(trial.grid, given["events"])
    if "delta" in given:
        fields["delta"] = read_delta(given["delta"], trial.arms, trial.reference, visits)
    if "analysis" in given or "visit" in given:
        analysis, visit = given.get("analysis", analysis), fields.pop("visit", visit)
        place = len(visits) - 1 if visit is None else position(visits.name, visit, visits)
        fields["analysis"] = Analysis(trial, trial.default_analysis if analysis is None else analysis, place)
    return fields
