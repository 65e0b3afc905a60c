"""A study method's formula, bound once so that it can build any replicate's arrays."""

from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxmiss.errors import InputError
from jaxmiss.kernels.mixed import components
from jaxmiss.kernels.mixed.model import Model, Rows, Term
from jaxmiss.models.mixed.dataset import Dataset
from jaxmiss.models.mixed.problem import Problem
from jaxmiss.study.families.longitudinal import ARM, BASE, Trial
from jaxmiss.study.method import Design
from jaxmiss.tables.formula.grouped import grouped_formula

TYPICAL_SUBJECTS = 200


class LongFormula:
    """A formula in the columns id, arm, base, t, visit and y, bound to a typical trial."""

    def __init__(self, text: str, trial: Trial) -> None:
        self.trial, count, rng = trial, len(trial.times), np.random.default_rng(0)
        visit, subject = np.divmod(np.arange(count * TYPICAL_SUBJECTS), TYPICAL_SUBJECTS)
        frame = pd.DataFrame({"id": subject, "arm": subject % 2, "base": rng.normal(size=TYPICAL_SUBJECTS)[subject]})
        frame = frame.assign(t=np.array(trial.times)[visit], visit=pd.Categorical(visit + 1, ordered=True), y=0.0)
        formula = grouped_formula(text, frame)
        repeated, owners = formula.repeated, {term.factors for term in formula.random}
        regular = not repeated or (
            repeated.subject == ("id",) and repeated.visit in ("t", "visit") and repeated.by in ((), ("arm",))
        )
        if (
            formula.fixed.response_text != "y"
            or formula.offsets
            or owners - {("id",)}
            or not regular
            or "id" in formula.covariates
        ):
            raise InputError(f"The formula {text!r} must model y, without offsets, and with id as its only grouping.")
        self.problem = problem = Problem(Dataset(formula, frame, rng.normal(size=len(frame)), None))
        self.model = Model(tuple(Term(len(z)) for z in problem.arrays.z), (), problem.layout.model.residual)
        self.units = components.Units(tuple(basis / problem.basis.scale for basis in problem.basis.random), 1.0)
        contrasts = np.einsum("kaj,pja->kp", trial.contrasts, self.columns(np.arange(2.0), np.zeros(2), np)[0])
        moves = np.linalg.norm(contrasts, axis=1) > 1e-9 * np.linalg.norm(trial.contrasts, axis=(1, 2))
        self.contrasts, self.terms = (
            contrasts[moves],
            [term for term, kept in zip(trial.terms, moves, strict=False) if kept],
        )
        own = [term.names for term in problem.data.terms] == [trial.effects] and repeated is None
        own &= "base" in trial.inert or "base" in formula.fixed.covariates  # or it adds to the intercepts' variance
        self.components = [j for j, name in enumerate(problem.component_names) if own and name in trial.terms]
        self.terms += [problem.component_names[j] for j in self.components]

    def columns(self, arm: Any, base: Any, xp: Any = jnp) -> list[Array]:
        """x and then each z, as (columns, T, subjects)."""
        problem, times, data = self.problem, np.array(self.trial.times), self.problem.data
        values = {"arm": arm[None], "base": base[None], "t": times[:, None], "visit": np.arange(len(times))[:, None]}
        shape = len(times), len(arm)
        values = {name: xp.broadcast_to(value, shape).reshape(-1) for name, value in values.items()}
        x = data.design.matrix(values, shape[0] * shape[1], data.state, xp)[np.flatnonzero(problem.keep)]
        parts = [x, *(term.matrix(values, shape[0] * shape[1], data.state, xp) for term in data.terms)]
        bases = [problem.basis.fixed / problem.basis.scale, *self.units.effects]
        return [(basis.T @ part).reshape(-1, *shape) for basis, part in zip(bases, parts, strict=True)]

    def rows(self, observed: Array) -> Rows:
        """One replicate's `observed` (n, p), with subjects along the last axis."""
        y, (x, *z) = observed[:, self.trial.responses].T, self.columns(observed[:, ARM], observed[:, BASE])
        rows = Rows(x, jnp.nan_to_num(y), ~jnp.isnan(y), tuple(z), (None,) * len(z))
        schedule = self.problem.arrays.schedule
        if schedule is None or not (z or schedule.structure.kind == "sp_exp"):
            return rows
        visit = np.unique(schedule.visit)[:, None]
        if schedule.structure.arms == 1:
            return rows._replace(visit=visit)
        return rows._replace(visit=np.repeat(visit, 2, 1), arm=np.arange(2))


long_formula = lru_cache(maxsize=256)(LongFormula)


def trial_of(design: Design) -> Trial:
    assert isinstance(design.estimands, Trial)
    return design.estimands
