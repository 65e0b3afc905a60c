"""A shared-parameter model's association: as it is given, and varied over a grid."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_between, check_choice, warn
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.kernels.trials.shared import STRONGEST
from jaxmiss.models.fit import Fit
from jaxmiss.models.result import Plotted
from jaxmiss.models.trials.joint import Joint
from jaxmiss.models.trials.tipping import read_grid
from jaxmiss.report import figures, trial_plots
from jaxmiss.report.document import Document
from jaxmiss.report.progress import tracked

MAX_FITS = 2500
DEFAULT_GRID = np.linspace(-2, 2, 17)


def read_association(effects: list[str], given: Any) -> np.ndarray:
    """The fixed values, and NaN where one is to be estimated."""
    if given is None:
        return np.full(len(effects), np.nan)
    values = np.zeros(len(effects))
    for name, value in given.items() if isinstance(given, Mapping) else [(effects[-1], given)]:
        check_choice("random effect", name, effects)
        estimated = isinstance(value, str) and value == "estimate"
        values[effects.index(name)] = (
            np.nan if estimated else check_between("association", value, -STRONGEST, STRONGEST)
        )
    return values


@dataclass(frozen=True, eq=False, repr=False)
class AssociationGrid(Plotted):
    """One contrast under each fixed association. `status` is the worst of the fits'."""

    title: str
    term: str
    status: str
    notes: tuple[str, ...]
    _table: pd.DataFrame

    def tidy(self) -> pd.DataFrame:
        """The contrast's figures, `llf`, its `deviance` from the grid's best, and `status`, by association."""
        return self._table.copy()

    def _document(self) -> Document:
        table = self._table.drop(columns="llf")
        points = table.index.to_frame(index=False).to_dict("records")
        labels = [", ".join(f"{name}: {value:.4g}" for name, value in point.items()) for point in points]
        return Document([self.title], {"Grid": table.set_axis(labels)}, self.notes, figures=[self.plot])

    def _panels(self) -> dict[str, figures.Panel]:
        deviance = self._table["deviance"].to_frame("estimate")
        return {
            "estimate": partial(trial_plots.association, table=self._table, label=f"{self.term} and 95% interval"),
            "deviance": partial(trial_plots.association, table=deviance, label="Deviance from the best fit"),
        }


def _points(effects: list[str], association: Any) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """The values of each effect that varies, and the association at every combination of them."""
    if not isinstance(association, Mapping):
        association = {effects[-1]: DEFAULT_GRID if association is None else association}
    axes = {name: read_grid("association", v, MAX_FITS) for name, v in association.items() if not isinstance(v, str)}
    if not axes:
        raise InputError(f"The grid needs values for some effect, as in {{{effects[-1]!r}: [-1, 0, 1]}}.")
    if (count := np.prod([float(len(values)) for values in axes.values()])) > MAX_FITS:
        raise InputError(f"The grid has {count:,.0f} points; the limit is {MAX_FITS:,}.")
    points = itertools.product(*(values.tolist() for values in axes.values()))
    return axes, [read_association(effects, {**association, **dict(zip(axes, p, strict=True))}) for p in points]


def refit_over(
    joint: Joint, association: Any, contrast: pd.Series, start: np.ndarray | None, progress: bool | None
) -> AssociationGrid:
    """`contrast` holds the weights of the coefficients that are not aliased."""
    (axes, points), weights, rows = _points(joint.effects, association), contrast.to_numpy(), []
    with tracked("Fits", points, progress) as steps:
        for point in steps:
            fit = joint.fit(point, start, len(points))
            (beta, cov), valid = joint.coefficients(fit), np.where(fit.status <= Status.UNRELIABLE, 1.0, np.nan)
            rows.append((*valid * np.array([weights @ beta, weights @ cov @ weights, joint.llf(fit)]), fit.status))
    estimates, variances, llf, codes = np.transpose(rows)
    notes, statuses = [], [Status(int(code)) for code in codes]
    if failed := int(np.isnan(estimates).sum()):
        notes.append(f"{failed} of the grid's {len(rows)} fits failed, and gave NaN.")
        warn(notes[0])
    table = Fit(title="", terms=("",) * len(rows), status="ok", _estimates=estimates, _covariance=variances).tidy()
    table = table.drop(columns="df").assign(
        llf=llf, deviance=2 * (np.fmax.reduce(llf) - llf), status=[status.label for status in statuses]
    )
    index = pd.MultiIndex.from_product(list(axes.values()), names=list(axes))
    table = table.set_axis(index if len(axes) > 1 else index.levels[0])
    title = f"{contrast.name} by the association of dropout with {' and '.join(axes)}"
    return AssociationGrid(title, str(contrast.name), max(statuses).label, tuple(notes), table)
