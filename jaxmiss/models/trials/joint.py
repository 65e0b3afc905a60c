"""A shared-parameter model bound to its data: the outcomes, the dropout times and the hazard's covariates."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxmiss.batch.effort import call
from jaxmiss.errors import InputError, check_choice, listing
from jaxmiss.kernels.mixed.components import Units
from jaxmiss.kernels.mixed.fitting import BATCH_TOLERANCE
from jaxmiss.kernels.mixed.model import Model, Term
from jaxmiss.kernels.numerics.quadrature import MAX_NODES, Rule, hermite_rule
from jaxmiss.kernels.trials.shared import NODES, SharedFit, Subjects, first_guess, fit_shared, parts, risk
from jaxmiss.models.aliasing import kept_places
from jaxmiss.models.bootstrap import Resampler
from jaxmiss.models.mixed.dataset import Dataset
from jaxmiss.models.mixed.problem import Problem
from jaxmiss.models.regression.response import encode_response
from jaxmiss.models.trials.grid import Grid, padded
from jaxmiss.tables.formula.grouped import GroupedFormula, grouped_formula
from jaxmiss.tables.formula.model_frame import Binder, Formula, bind, independent
from jaxmiss.tables.frames import with_text_names

MAX_EFFECTS = 6
MAX_PARAMETERS = 300
MAX_CELLS = 100_000_000
HASTY_CELLS = 500_000  # fits x parameters x visits, below which they take less time than optimising their code would


def _visit_column(formula: GroupedFormula, visit: Any, columns: Any) -> str:
    owners = {term.factors for term in formula.random}
    if len(owners) != 1 or formula.repeated:
        raise InputError(
            "A shared-parameter model needs random effects of the subjects alone, and no residual structure, as in "
            "'y ~ t*arm + (t | id)'."
        )
    slopes = list(dict.fromkeys(name for effects in formula.effects for name in effects.covariates))
    if visit is None and len(slopes) != 1:
        raise InputError("Name the column of scheduled visits, as in visit='week'.")
    check_choice("visit column", slopes[0] if visit is None else visit, columns)
    return slopes[0] if visit is None else visit


@dataclass(frozen=True)
class _Refit:
    """The fixed effects, from `Subjects` whose first axis is the subjects'."""

    model: Model

    def __call__(self, rows: Subjects, settings: tuple[Any, ...]) -> tuple[Array, Array]:
        *arguments, shift, fixed = settings
        subjects = jax.tree.map(lambda a: a.transpose(*range(1, a.ndim), 0), rows)
        at_risk = subjects.at_risk & subjects.leaves.any(1)[:, None]
        fit = fit_shared(self.model, subjects._replace(at_risk=at_risk), *arguments, BATCH_TOLERANCE, many=True)
        return shift + fixed @ fit.x[: len(shift)], fit.status


class Joint:
    """The hazard's coefficients are `hazard` times the kernel's (alpha, eta), with the names `hazard_names`."""

    def __init__(self, text: Any, data: Any, visit: Any, dropout: Any, nodes: int | None) -> None:
        frame = with_text_names(data)
        formula = grouped_formula(text, frame)
        visit, subject = _visit_column(formula, visit, frame.columns), formula.random[0].factors
        y = encode_response(formula.fixed, frame, True, None)[0]
        default = dropout is None
        if default:
            dropout = " + ".join(Grid(frame, y, subject, visit).baseline_terms(formula.fixed)) or "1"
        if not isinstance(dropout, str) or "~" in dropout.strip()[1:]:
            raise InputError(f"dropout lists the hazard's covariates, such as 'arm + age' or '1'; got {dropout!r}.")
        self.dropout, self.nodes = dropout.strip().removeprefix("~").strip() or "1", nodes
        hazard = Formula(f"{formula.fixed.typed_response} ~ {self.dropout}", frame, aside=[*subject, visit])
        self.grid = grid = Grid(frame, y, subject, visit, [*formula.covariates, *hazard.covariates])
        placed = np.zeros(len(y), bool)
        placed[grid.row[grid.seen]] = True
        for name in formula.fixed.covariates if default else ():
            codes, _, constant = grid.column(name)
            if not constant and np.ptp(codes, 1).any() and all(name not in e.covariates for e in formula.effects):
                grid.notes.append(f"{grid.changes(name)}, so the default hazard does not use it.")
        self.problem = problem = Problem(Dataset(formula, frame, np.where(placed, y, np.nan), None))
        self.effects = [name for term in problem.data.terms for name in term.names]
        self.model = Model(tuple(Term(len(z)) for z in problem.arrays.z))
        self.units = Units(problem.basis.random, np.float64(problem.basis.scale**2))
        at_risk, leaves = risk(grid.seen)
        w, arrays = self._covariates(hazard, at_risk), problem.arrays
        count = len(arrays.x) + self.model.k + 1 + len(grid.visits) + len(w) + self.model.q
        if self.model.q > MAX_EFFECTS or count > MAX_PARAMETERS or count * grid.y.size > MAX_CELLS:
            raise InputError(
                f"The model has {self.model.q} random effects and {count:,} parameters for {grid.y.size:,} visits. The "
                f"limits are {MAX_EFFECTS}, {MAX_PARAMETERS}, and {MAX_CELLS:,} for parameters x visits."
            )
        seen = grid.seen & problem.data.used[grid.row]
        place = (problem.data.used.cumsum() - 1)[grid.row]
        outcome = (values[..., place] * seen for values in (arrays.x, np.concatenate(arrays.z), arrays.y))
        self.subjects = Subjects(*map(padded, (*outcome, seen, w, at_risk, leaves)))
        self.parts = parts(self.model, self.subjects)

    def _covariates(self, formula: Formula, at_risk: np.ndarray) -> np.ndarray:
        """(h, L, N), orthonormal over the visits at risk and orthogonal to each visit's constant."""
        grid, count = self.grid, len(at_risk)
        self.hazard, self.hazard_names = np.eye(count), [f"{grid.visit}[{level}]" for level in grid.visits]
        self.aliased: list[str] = []
        if not at_risk.any() or not formula.covariates:
            return np.zeros((0, *at_risk.shape))
        rows = grid.table(formula.covariates, at_risk)
        binder = Binder.of(rows, formula.covariates)
        design, columns = bind(formula, binder)
        raw = design.matrix(binder.columns, len(rows), binder.state)
        visits = np.nonzero(at_risk)[0] == np.arange(count)[:, None]
        keep = independent(np.vstack([np.ones(len(rows)), visits, raw]))[count + 1 :]
        self.aliased = [c.name for c, kept in zip(columns, keep, strict=True) if not kept and c.name != "Intercept"]
        self.hazard_names += [column.name for column, kept in zip(columns, keep, strict=True) if kept]
        means = raw[keep] @ visits.T / np.maximum(visits.sum(1), 1)
        basis, triangle = np.linalg.qr((raw[keep] - means @ visits).T)
        slopes = np.linalg.inv(triangle) * np.sqrt(len(rows))
        self.hazard = np.block([[np.eye(count), -means.T @ slopes], [np.zeros((len(slopes), count)), slopes]])
        w = np.zeros((len(slopes), *at_risk.shape))
        w[:, at_risk] = basis.T * np.sqrt(len(rows))
        return w

    def fit(self, association: np.ndarray, start: np.ndarray | None = None, count: int = 1) -> SharedFit:
        """One of `count` fits."""
        start = first_guess(self.model, self.subjects, np) if start is None else start
        hasty = count * len(start) * self.subjects.y.size < HASTY_CELLS
        run = partial(call, fit_shared, self.model, self.subjects, self.units, hasty=hasty)
        first = self._rule(np.nan_to_num(association))
        fit = run(first, association, start)
        rule = self._rule(fit.x[self.parts[4]])
        return fit if rule.nodes <= first.nodes else run(rule, association, fit.x)

    def _rule(self, association: Any) -> Rule:
        """A strong association makes the hazard a step in the effects, which takes more nodes."""
        size = np.nan_to_num(np.abs(association).sum())
        return hermite_rule(self.nodes or int(np.clip(size * size, NODES, MAX_NODES)))

    def llf(self, fit: SharedFit) -> float:
        return float(fit.llf - self.problem.data.n * np.log(self.problem.basis.scale))

    def coefficients(self, fit: SharedFit) -> tuple[np.ndarray, np.ndarray]:
        """The fixed effects that are not aliased, and their covariance."""
        (shift, fixed, *_), part = self.problem.basis, self.parts[0]
        return shift + fixed @ fit.x[part], fixed @ fit.cov[part, part] @ fixed.T

    def resampler(self, association: np.ndarray, fit: SharedFit) -> Resampler:
        keep, rows = self.problem.keep, jax.tree.map(lambda a: np.moveaxis(a, -1, 0), self.subjects)
        settings = self.units, self._rule(fit.x[self.parts[4]]), association, fit.x, *self.problem.basis[:2]
        take, cells = kept_places(keep), 4 * len(fit.x) * self.subjects.y.size
        return Resampler(_Refit(self.model), rows, settings, len(self.grid.subjects), take, np.nan, cells)

    @property
    def notes(self) -> list[str]:
        grid, leaves = self.grid, self.subjects.leaves
        notes = grid.notes + [note for note in self.problem.notes if "assumes MAR" not in note]
        if not leaves.any():
            return [*notes, "Nobody dropped out, so this is the mixed model by ML, and no association is estimated."]
        if gaps := int((~grid.seen & (np.arange(len(grid.visits))[:, None] < grid.dropout)).sum()):
            notes.append(f"Gaps before a subject's last outcome are taken as missing at random: {gaps:,} in all.")
        if (quiet := ~leaves.any(1) & (np.arange(len(leaves)) > 0)).any():
            notes.append(f"Nobody dropped out at {grid.named(*grid.visits[quiet])}: the hazard there is zero.")
        return notes + [f"Aliased in the hazard, and left out: {listing(self.aliased)}."] * bool(self.aliased)
