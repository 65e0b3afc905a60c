"""The trial behind an MMRM fit: every subject at every visit, in its own arm and in the reference arm."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_choice
from jaxmiss.models.mixed.result import LinearMixedFit
from jaxmiss.models.trials.dropout import arms_of
from jaxmiss.models.trials.grid import Grid, position, spread
from jaxmiss.tables.formula.syntax import quoted
from jaxmiss.tables.frames import with_text_names

MAX_CELLS = 100_000_000


def _check(fit: Any) -> None:
    example = "jm.lmm('y ~ base + arm*visit + us(visit | id)', data)"
    if not isinstance(fit, LinearMixedFit):
        raise InputError(f"The first argument must be an MMRM fit, such as {example}, not {type(fit).__name__}.")
    data = fit._problem.data
    if data.visits is None or data.terms or data.weight is not None:
        raise InputError(
            f"Imputation needs a residual structure, and no random effects or weights, as in {example}. "
            "For random effects, see jm.shared_parameter."
        )
    if not fit._valid:
        raise InputError(f"The MMRM has status {fit.status}, so it cannot impute. {' '.join(fit.notes[-1:])}")


def _with_further_columns(frame: pd.DataFrame, data: Any, labels: list[str]) -> pd.DataFrame:
    more = with_text_names(data)
    for name in labels:
        same = name in more and len(more) == len(frame)
        if not same or not np.array_equal(*(pd.factorize(table[name])[0] for table in (frame, more))):
            raise InputError("data must be the table that the MMRM was fitted to, with its rows in the same order.")
    return frame.assign(**{name: more[name].array.copy() for name in more if name not in frame})


class Trial:
    """`own` and `switched` hold the model's columns for the cells of the `grid`, visit by visit."""

    def __init__(self, fit: Any, arm: Any, reference: Any, data: Any) -> None:
        _check(fit)
        self.fit, dataset = fit, fit._problem.data
        self.formula, term = dataset.formula, dataset.visits.term
        names, frame = list(dataset.frame), dataset.frame
        if data is not None:
            frame = _with_further_columns(frame, data, [*term.subject, term.visit])
        check_choice("arm column", arm, frame.columns)
        self.arm, self.grid = arm, Grid(frame, dataset.response, term.subject, term.visit, [arm, *names])
        grid = self.grid
        if grid.y.size * len(dataset.columns) > MAX_CELLS:
            raise InputError(
                f"Subjects x visits x coefficients is {grid.y.size * len(dataset.columns):,}; "
                f"the limit is {MAX_CELLS:,}."
            )
        self.arms, self.arm_of = arms_of(grid, arm)
        self.reference = position(f"reference level of {arm}", reference, self.arms)
        own, switched, self.by_arm = {}, {}, []
        visits = np.arange(len(grid.visits))[:, None] * len(self.arms)
        for name in names:
            codes, values, constant = grid.column(name)
            other = codes
            # Whatever the arm and the visit determine, such as a dose or a coded interaction, switches with the arm.
            if (table := spread(codes, visits + self.arm_of)) is not None:
                codes, other = table[visits + self.arm_of], table[visits + self.reference + 0 * self.arm_of]
            elif not constant:
                grid.notes.append(f"{grid.changes(name)}, so the default analysis does not adjust for it.")
            grid.refuse_gaps(name, codes < 0)
            self.by_arm += [name] * (not np.array_equal(codes, other))
            own[name], switched[name] = values.take(codes.ravel()), values.take(other.ravel())
        if not set(self.by_arm) & set(self.formula.covariates):
            raise InputError(f"No term of the MMRM depends on {arm!r}. Add it, as in {arm}*{term.visit}.")
        self.own, self.switched = pd.DataFrame(own), pd.DataFrame(switched)

    @property
    def default_analysis(self) -> str:
        """The response on the arm, as a factor, and on the MMRM's baseline covariates."""
        fixed, arm = self.formula.fixed, quoted(self.arm)
        numbered = self.arms.dtype.kind in "fiu" and self.arms.tolist() != [0, 1]
        terms = [f"C({arm})" if numbered else arm, *self.grid.baseline_terms(fixed, self.by_arm)]
        return f"{fixed.typed_response} ~ {' + '.join(terms)}"
