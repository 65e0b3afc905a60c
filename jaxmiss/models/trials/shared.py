"""``jm.shared_parameter``."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_integer, listing
from jaxmiss.kernels.numerics.quadrature import MAX_NODES
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.kernels.trials.shared import SharedFit
from jaxmiss.models.aliasing import with_aliased
from jaxmiss.models.contrasts import FormulaFit
from jaxmiss.models.fit import Fit
from jaxmiss.models.hypotheses import Hypotheses
from jaxmiss.models.mixed.grouped_fit import component_table
from jaxmiss.models.result import status_label
from jaxmiss.models.significance import TestResult, chi_squared_test
from jaxmiss.models.trials.association import AssociationGrid, read_association, refit_over
from jaxmiss.models.trials.joint import Joint
from jaxmiss.report import figures, fit_plots
from jaxmiss.tables.frames import with_text_names


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SharedParameterFit(FormulaFit):
    """`params` holds the outcome's fixed effects, and `llf` the joint log-likelihood of outcomes and dropout."""

    formula: str
    _joint_model: Joint
    _fit: SharedFit
    _association: np.ndarray

    @property
    def _hypotheses(self) -> Hypotheses:
        return self._joint_model.problem.hypotheses

    def _part(self, title: str, names: list[str], values: np.ndarray, cov: Any) -> Fit:
        known = self._valid & (np.diagonal(cov) > 0)
        cov = np.where(known[:, None] & known, cov, np.nan)
        return Fit(title=title, terms=tuple(names), status=self.status, _estimates=values, _covariance=cov)

    @cached_property
    def association(self) -> Fit:
        """The log odds ratio of dropping out per standard deviation of each random effect. Fixed ones have no error."""
        joint, fit, part = self._joint_model, self._fit, self._joint_model.parts[4]
        values = np.where(fit.free[part], fit.association, self._association)
        return self._part("Association of dropout with the random effects", joint.effects, values, fit.association_cov)

    @cached_property
    def hazard(self) -> Fit:
        """The log odds of dropping out at each visit where some do, and the log odds ratios of the covariates."""
        joint, fit = self._joint_model, self._fit
        part = slice(joint.parts[2].start, joint.parts[3].stop)
        rows, names = joint.hazard[fit.free[part]], np.array(joint.hazard_names)[fit.free[part]].tolist()
        return self._part("Hazard of dropout", names, rows @ fit.x[part], rows @ fit.cov[part, part] @ rows.T)

    @property
    def components(self) -> pd.DataFrame:
        """The variances, each with its root `sd`, and the correlations."""
        names, fit = self._joint_model.problem.shown_components, self._fit
        return component_table(names, fit.components, fit.errors if self._valid else np.nan)

    def predict(self, data: Any = None) -> pd.Series:
        """Each row's mean from the fixed effects, had nobody dropped out. A row that lacks a covariate gives NaN."""
        dataset, keep = self._joint_model.problem.data, self._joint_model.problem.keep
        frame = dataset.frame if data is None else with_text_names(data)
        encoded, known = dataset.encode_frame(frame)
        mean = self._estimates[keep] @ encoded.x[keep] + encoded.offset
        known &= self._hypotheses.estimable(encoded.x.T)
        return pd.Series(np.where(known, mean, np.nan), frame.index, name="prediction")

    def association_test(self) -> TestResult:
        """The likelihood-ratio test that the associations estimated are zero."""
        estimated = self._fit.free[self._joint_model.parts[4]]
        if not estimated.any():
            raise InputError("The fit estimates no association, so there is none to test.")
        null = self._joint_model.fit(np.nan_to_num(self._association))
        statistic, df = max(2 * float(self._fit.llf - null.llf), 0.0), int(estimated.sum())
        status = Status(int(max(self._fit.status, null.status))).label
        note = "It rests on the effects being normal and on the form of the hazard, and is no test of MAR."
        return chi_squared_test("Likelihood-ratio test of no association", statistic, df, status, [note])

    def grid(self, association: Any = None, contrast: Any = None, *, progress: bool | None = None) -> AssociationGrid:
        """Refit with each of these values as `association`: a list, or {effect: a list or "estimate"} for every
        combination. The default runs from -2 to 2. `contrast` defaults to the last coefficient.
        """
        joint, hypotheses = self._joint_model, self._hypotheses
        matrix = hypotheses.parse(np.array(self.terms)[hypotheses.keep].tolist()[-1] if contrast is None else contrast)
        if len(matrix) != 1 or not hypotheses.estimable(matrix.to_numpy())[0]:
            raise InputError("The grid needs one estimable contrast.")
        start = self._fit.x * (np.arange(len(self._fit.x)) < joint.parts[4].start) if self.status == "ok" else None
        return refit_over(joint, association, matrix.iloc[0][hypotheses.keep], start, progress)

    def _facts(self) -> dict[str, Any]:
        joint = self._joint_model
        counts = {"subjects": len(joint.grid.subjects), "dropouts": int(joint.subjects.leaves.sum())}
        return {"rows": self.nobs} | counts | super()._facts()

    def _heading(self) -> list[str]:
        title, facts = super()._heading()
        return [title, f"{self.formula}; dropout ~ {self._joint_model.dropout}", facts]

    def _dropout_table(self) -> pd.DataFrame:
        tables = [
            self.association._table().rename("per SD of {}".format),
            self.hazard._table().rename("dropout {}".format),
        ]
        return pd.concat(tables).drop(columns="df", errors="ignore").rename_axis("dropout term")

    def _more_tables(self) -> dict[str, pd.DataFrame]:
        return {"Components": self.components, "Dropout": self._dropout_table()}

    def _panels(self) -> dict[str, figures.Panel]:
        label = "Log odds of dropout and 95% intervals"
        dropout = partial(fit_plots.forest, table=self._dropout_table(), label=label, zero=True)
        return super()._panels() | {"dropout": dropout}


def _advice(joint: Joint, fit: SharedFit) -> list[str]:
    if fit.status == Status.BOUNDARY:
        part, dropouts, own = joint.parts[3], joint.subjects.leaves.sum(), slice(len(joint.grid.visits), None)
        slopes, names = joint.hazard[own, own], np.array(joint.hazard_names[own])
        loose = dropouts * (slopes @ fit.cov[part, part] * slopes).sum(1) > 30 * (slopes**2).sum(1)
        edge = "A variance, a correlation or a hazard is at the edge of its range"
        if loose.any():
            edge = f"All or none of some group drop out, so the hazard cannot estimate {listing(names[loose].tolist())}"
        return [f"{edge}. The fixed effects are valid."]
    if fit.status <= Status.UNRELIABLE:
        return []
    variances = dict(zip(joint.problem.shown_components, fit.components, strict=True))
    sizes = [value for name, value in variances.items() if name.startswith("var")]
    shares = np.concatenate([(basis * basis).sum(1) for basis in joint.units.effects]) / joint.units.residual
    if void := [name for name, v, s in zip(joint.effects, sizes, shares, strict=False) if v < 1e-3 * s * sizes[-1]]:
        return [f"The variance of the random {listing(void)} runs to zero, so it cannot drive dropout. Leave it out."]
    cause = "No maximum was found" if fit.status == Status.NOT_CONVERGED else "The data do not determine the model"
    return [f"{cause}. Fix the association and vary it with grid(), or choose fewer random effects."]


def shared_parameter(
    formula: str,
    data: Any,
    *,
    visit: str | None = None,
    dropout: str | None = None,
    association: Any = None,
    nodes: int | None = None,
) -> SharedParameterFit:
    """A mixed model, such as ``y ~ t*arm + (t | id)``, fitted jointly with a hazard of dropout that shares its effects.

    A subject drops out at the first `visit` after its last outcome; the column defaults to the random slope's. The
    hazard has a constant for each visit and the terms `dropout`, by default the formula's baseline covariates.
    `association` is the log odds ratio of dropout per standard deviation of a random effect. By default all are
    estimated. A number fixes that of the last effect, and {effect: a number or "estimate"} those it names; the rest
    are then zero. `nodes` counts the adaptive Gauss-Hermite nodes: 9 by default, and more for a strong association.
    """
    joint = Joint(formula, data, visit, dropout, None if nodes is None else check_integer("nodes", nodes, 1, MAX_NODES))
    fixed = read_association(joint.effects, association)
    fit, keep = joint.fit(fixed), joint.problem.keep
    estimates, cov = (with_aliased(keep, values) for values in joint.coefficients(fit))
    advice = _advice(joint, fit)
    return SharedParameterFit(
        title="Shared-parameter model by ML",
        terms=tuple(joint.problem.hypotheses.names),
        status=status_label(fit.status, advice),
        notes=(*joint.notes, *advice),
        nobs=joint.problem.data.n,
        llf=joint.llf(fit),
        formula=formula,
        _estimates=estimates,
        _covariance=cov if fit.status <= Status.UNRELIABLE else np.nan * cov,
        _free_parameters=int(fit.free.sum()),
        _resampler=joint.resampler(fixed, fit),
        _joint_model=joint,
        _fit=fit,
        _association=fixed,
    )
