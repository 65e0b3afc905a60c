"""A trial's sensitivity analysis as the command line shows it."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError
from jaxmiss.models.mixed.result import LinearMixedFit
from jaxmiss.models.trials.events import WORDS
from jaxmiss.models.trials.grid import Grid
from jaxmiss.models.trials.sensitivity import SensitivityFit
from jaxmiss.report import figures, fit_plots
from jaxmiss.report.document import Document
from jaxmiss.tables import frames
from jaxmiss.tables.formula.syntax import quoted


def mmrm_formula(frame: pd.DataFrame, outcome: Any, subject: Any, visit: Any, arm: str, covariates: list[str]) -> str:
    """The arm and the numeric covariates have an effect at each visit, and the covariance is unstructured."""
    names = frames.select(frame.columns, [outcome, subject, visit, arm, *covariates])
    if any("`" in str(name) for name in names):
        raise InputError("A formula cannot name a column that holds a backtick. Rename it.")
    grid = Grid(frame, np.where(frame[outcome].isna(), np.nan, 0.0), [subject], visit)
    for name in covariates:
        if not grid.column(name)[2]:
            raise InputError(f"{grid.changes(name)}, so it is no baseline covariate. Correct it, or use --formula.")
    by_visit = f"*C({quoted(visit)})"
    terms = [quoted(name) + by_visit * (frames.kind(frame[name]) == "number") for name in covariates]
    terms += [f"C({quoted(arm)}){by_visit}", f"us({quoted(visit)} | {quoted(subject)})"]
    return f"{quoted(outcome)} ~ {' + '.join(terms)}"


def _stacked(tables: dict[str, pd.DataFrame], name: str) -> pd.DataFrame:
    return pd.concat(tables, names=["strategy", name])


def _notes(fits: dict[str, SensitivityFit], alpha: float) -> list[str]:
    """The key to the main table, and each note of the `fits` once, with the strategies that it is about."""
    notes = [
        "; ".join(f"{name}: {words}" for name, words in WORDS.items()) + ".",
        f"tipping_delta, added to that arm's outcomes imputed after an event, brings the p-value to {alpha:g}.",
    ]
    for note in dict.fromkeys(note for each in fits.values() for note in each.notes):
        names = [name for name, each in fits.items() if note in each.notes]
        if not note.startswith("Imputed at") or names == ["as listed"]:
            notes.append(note if len(names) == len(fits) else f"For {', '.join(names)}: {note}")
    return notes


def documents(
    fit: LinearMixedFit, result: SensitivityFit, source: str, file_notes: list[str], reach: float | None, alpha: float
) -> tuple[Document, Document]:
    """The whole report, and its main tables for the terminal."""
    trial, fits = result._plan.trial, result.by_strategy()
    arms, visit = trial.arms[result._plan.analysis.others], trial.grid.visit
    effects = _stacked({name: each.effects._table() for name, each in fits.items()}, trial.arm)
    points = [each.tipping([0], arm=arm, alpha=alpha).point for each in fits.values() for arm in arms]
    main = {"Effects by strategy": effects.assign(tipping_delta=points)}
    means = {name: each.ls_means(trial.arm, weights="counterfactual")._table() for name, each in fits.items()}
    tables = main | {
        "LS-means by strategy": _stacked(means, "mean").drop(columns=["statistic", "p_value"]),
        "Dropout by arm": result.dropout,
    }
    panels = [result._panels()[kind] for kind in ("dropout", "means")]
    forest = partial(fit_plots.forest, table=result.compare().tidy(), label="Effect and 95% interval", zero=True)
    plots = [
        partial(figures.figure, f"Dropout, and means under {result._plan.assumption}", panels),
        partial(
            figures.figure,
            f"Effects at {trial.grid.named(result.visit)}",
            [forest],
            max(3.0, 1 + 0.25 * len(effects)),
        ),
    ]
    if {trial.arm, visit} <= set(fit._hypotheses.values):
        reference = trial.arms.tolist()[trial.reference]
        differences = fit.ls_differences(trial.arm, visit, reference=reference, weights="counterfactual")
        tables["MMRM LS-means"] = (
            fit.ls_means([trial.arm, visit], weights="counterfactual")._table().drop(columns=["statistic", "p_value"])
        )
        tables["MMRM differences by visit"] = differences._table().drop(columns="p_holm", errors="ignore")
    tables |= {"MMRM coefficients": fit._table(), "MMRM covariance": fit._more_tables()["Components"]}
    grids = [result.tipping(reach and np.linspace(-reach, reach, 51), arm=arm, alpha=alpha) for arm in arms]
    boundaries = {grid.arms[1]: grid.boundary.iloc[::5].to_frame() for grid in grids}
    tables[f"Tipping boundary under {result._plan.assumption}"] = pd.concat(boundaries, names=["arm"])
    _, inference, analysis, facts = result._heading()
    heading = [f"Sensitivity analysis of {source}", f"MMRM: {fit.formula}", fit._heading()[0]]
    heading += [f"ANCOVA at {trial.grid.named(result.visit)}: {analysis}", inference, facts]
    notes = [*_notes(fits, alpha), *fit.notes, *file_notes]
    known = {"status": result.compare().status, "visit": result.visit, "variance": result.variance}
    whole = Document(heading, tables, notes, known, [*plots, *(grid.plot for grid in grids)])
    return whole, Document(heading, main | {"Dropout by arm": result.dropout}, notes)
