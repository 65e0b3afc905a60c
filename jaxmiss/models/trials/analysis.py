"""The ANCOVA at one visit, bound to the subjects' covariates."""

from typing import Any

import numpy as np

from jaxmiss.errors import InputError, counted, listing
from jaxmiss.models.aliasing import aliased_note
from jaxmiss.models.hypotheses import Hypotheses
from jaxmiss.models.trials.trial import Trial
from jaxmiss.tables.formula.model_frame import Binder, Formula, bind, independent


def _parsed(trial: Trial, text: Any) -> Formula:
    if not isinstance(text, str):
        raise InputError(f"analysis must be a formula, such as {trial.default_analysis!r}, not {text!r}.")
    response, grid = trial.formula.fixed.response, trial.grid
    blank = grid.frame.iloc[:0].reindex(columns=list(dict.fromkeys([*grid.frame, *response.columns])))
    try:
        formula = Formula(text, blank, aside=[*grid.subject, grid.visit])
    except InputError as error:
        hint = " For a column that the MMRM does not use, pass its table as data." * ("Unknown column" in str(error))
        raise InputError(f"In the analysis: {error}{hint}") from None
    if formula.response != response or trial.arm not in formula.covariates:
        raise InputError(
            f"The analysis needs the MMRM's response and {trial.arm!r} as a term, as in {trial.default_analysis!r}."
        )
    return formula


class Analysis:
    """`design` (q, N) has orthonormal rows, and zeros for a subject that lacks a covariate. The coefficients that are
    not aliased are `transform` times those of the design.
    """

    def __init__(self, trial: Trial, text: Any, visit: int) -> None:
        formula, grid = _parsed(trial, text), trial.grid
        self.text, self.visit, self.notes = text, visit, list[str]()
        cells = np.zeros(grid.y.shape, bool)
        cells[visit] = True
        rows = grid.table(formula.covariates, cells)
        if not (used := rows.notna().to_numpy().all(1)).all():
            lacking = listing(rows.columns[rows.isna().any()])
            self.notes.append(f"The analysis leaves out {counted((~used).sum(), 'subject')} without {lacking}.")
            if len(np.unique(trial.arm_of[used])) < len(trial.arms):
                raise InputError(f"In some arm no subject has {lacking}. Leave it out of the analysis.")
            rows = rows[used]
        if (lone := np.bincount(trial.arm_of[used]) < 2).any():
            raise InputError(
                f"The arm {listing(trial.arms[lone].tolist())} has only one subject to analyse, which gives its "
                f"effect no standard error. Correct {trial.arm!r}, or leave the subject out."
            )
        binder, self.n = Binder.of(rows, formula.covariates), len(rows)
        values = binder.columns
        design, columns = bind(formula, binder)
        x = design.matrix(values, self.n, binder.state)
        keep = independent(x)
        if self.n < keep.sum() + 2:
            raise InputError(f"The analysis has {keep.sum()} coefficients for {self.n} subjects. Choose fewer.")
        self.hypotheses = Hypotheses(design, binder.state, columns, keep, values, binder.coder.levels, self.n)
        self.notes += aliased_note(columns, keep)
        basis, triangle = np.linalg.qr(x[keep].T)
        self.design, self.transform = np.zeros((keep.sum(), len(used))), np.linalg.inv(triangle)
        self.design[:, used], self.used = basis.T, used
        codes = values[trial.arm][np.unique(trial.arm_of[used], return_index=True)[1]]
        means = np.array(
            [design.matrix(values | {trial.arm: np.full(self.n, code)}, self.n, binder.state).mean(1) for code in codes]
        )
        self.others = [j for j in range(len(codes)) if j != trial.reference]
        self.effects = means[self.others] - means[trial.reference]  # on all the coefficients
