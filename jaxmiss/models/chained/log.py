"""What happened in the chains, as a table of events and as notes."""

import itertools

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, counted, listing
from jaxmiss.kernels.missing.chained.plan import CATEGORICAL
from jaxmiss.kernels.missing.chained.view import Event
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.chained.convergence import drifting, rhat
from jaxmiss.models.chained.problem import Problem
from jaxmiss.models.chained.running import Chains

COLUMNS = ["column", "event", "predictors", "imputations", "first_iteration", "last_iteration"]
SLOW_ABOVE = 1.5  # R-hat, which is noisy over so few sweeps
# Each event's name, its status, and its note, in which {} stands for the columns.
EVENTS = {
    Event.ALIASED: ("collinear", Status.OK, "Collinear predictors were left out of the models of {}; see `events`."),
    Event.THIN: (
        "ridge",
        Status.UNRELIABLE,
        "{} have too few values for their predictors, and got a ridge. Choose fewer `predictors`.",
    ),
    Event.PRIOR: (
        "prior",
        Status.OK,
        "Separation or collinearity left a weak ridge prior to hold coefficients for {}; see `events`.",
    ),
    Event.UNFINISHED: (
        "not fitted",
        Status.NOT_CONVERGED,
        "The models of {} did not converge. Use fewer `predictors`.",
    ),
    Event.EXACT: (
        "determined",
        Status.OK,
        "Other columns all but determine {}. If one is computed from others, list it in `derived`.",
    ),
    Event.NOT_FINITE: (
        "not finite",
        Status.NOT_IDENTIFIED,
        "Imputed values leave {} without a finite value. Give its sources `bounds`.",
    ),
}


def event_table(problem: Problem, chains: Chains) -> pd.DataFrame:
    """A row for each column and kind of event."""
    rows, visited = [], np.array([visit.column for visit in problem.visits], int)
    for j, (event, (label, _, _)) in itertools.product(np.unique(visited), EVENTS.items()):
        happened = (chains.events[..., visited == j] & event).any(-1)
        if happened.any():
            sweeps = 1 + np.flatnonzero(happened.any(0))
            involved = chains.involved[visited == j].any(0) & (event in (Event.ALIASED, Event.PRIOR))
            predictors = ", ".join(map(str, problem.names(involved)))
            rows.append([problem.variables[j].name, label, predictors, happened.any(1).sum(), sweeps[0], sweeps[-1]])
    return pd.DataFrame(rows, columns=COLUMNS)


def _model_notes(problem: Problem) -> list[str]:
    imputer, wanted = problem.imputer, list(itertools.compress(problem.variables, problem.wanted))
    incomplete = [v for v in problem.variables if imputer.frame[v.name].hasnans]
    groups = {
        "Constant within clusters, and imputed once for each: {}.": [v for v in incomplete if v.between],
        "The models of the categories {} have no cluster effect, so the imputed ones are less alike within clusters.": [
            v for v in wanted if imputer.cluster and v.method in CATEGORICAL and not v.between
        ],
    }
    for kind in ("log", "sqrt"):
        groups[f"Modelled on the {kind} scale, as in the analysis: {{}}."] = [v for v in wanted if v.scale.kind == kind]
    notes = [note.format(listing(v.name for v in group)) for note, group in groups.items() if group]
    if imputer.analysis:
        extra = ", with the other columns as main effects" * (len(problem.variables) > len(imputer.analysed))
        notes.append(f"Compatible with {imputer.analysis.formula.text}{extra}.")
    if imputer.cluster and (alone := imputer.frame[imputer.cluster].isna().any(axis=1).sum()):
        notes.append(f"Rows that lack the cluster ({alone}) each count as a cluster of their own.")
    for name, delta in imputer.delta.items():
        notes.append(f"Not MAR: the imputations of {name!r} are shifted by {getattr(delta, 'text', delta)}.")
    for group in problem.twins:
        names = listing(problem.variables[j].name for j in group)
        notes.append(
            f"Columns {names} are nearly collinear. Where all are missing, the first is drawn without the rest."
        )
    return notes


def judge(problem: Problem, chains: Chains, events: pd.DataFrame) -> tuple[Status, list[str]]:
    """The status and the notes. Refuses imputations that are not all finite."""
    status, notes = Status.OK, problem.imputer.notes + _model_notes(problem)
    for label, severity, note in EVENTS.values():
        if names := events.loc[events["event"] == label, "column"].tolist():
            if severity == Status.NOT_IDENTIFIED:
                raise InputError(note.format(listing(names)))
            status, notes = max(status, severity), [*notes, note.format(listing(names))]
    drawn = problem.wanted & [variable.method != "derived" for variable in problem.variables]
    seen, names = (~problem.gap[drawn]).astype(np.float32), problem.names(drawn)
    if apart := [(names[i], names[j]) for i, j in np.argwhere(np.triu(seen @ seen.T == 0))]:
        status = max(status, Status.UNRELIABLE)
        notes.append(f"Never observed together, so their imputed relation is arbitrary: {listing(apart)}.")
    if moving := problem.names(drifting(chains.trace) & problem.wanted):
        status = max(status, Status.NOT_CONVERGED)
        sweeps = counted(chains.trace.shape[1], "sweep")
        notes.append(f"After {sweeps} the values of {listing(moving)} still drift. Raise `iterations`.")
    elif slow := problem.names((rhat(chains.trace) > SLOW_ABOVE).any(0) & problem.wanted):
        notes.append(
            f"The chains of {listing(slow)} show no drift, but move slowly (R-hat above {SLOW_ABOVE}). Check that "
            "more `iterations` leave the results alone."
        )
    return status, notes
