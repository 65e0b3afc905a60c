"""The study methods for dropout that may not be at random."""

from typing import Annotated, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from jaxmiss.errors import InputError
from jaxmiss.kernels.estimands import Estimates
from jaxmiss.kernels.mixed.fitting import BATCH_TOLERANCE, MixedFit, fit_lmm
from jaxmiss.kernels.numerics.quadrature import MAX_NODES, hermite_rule
from jaxmiss.kernels.trials import shared
from jaxmiss.kernels.trials.reference_based import LANES, arm_effect, around_fit
from jaxmiss.kernels.trials.refits import Mmrm
from jaxmiss.kernels.trials.strategies import Groups
from jaxmiss.models.trials.association import read_association
from jaxmiss.study.families.long_formula import LongFormula, long_formula, trial_of
from jaxmiss.study.families.longitudinal import ARM, BASE, wald_estimates
from jaxmiss.study.families.longitudinal_methods import LMM
from jaxmiss.study.method import Design, Method, Sample
from jaxmiss.study.schema import Number

# Every curve in (arm, base) that a formula makes is told apart at these points.
_ARMS, _BASES = np.repeat([0.0, 1.0], 32), np.tile(np.linspace(-3.1, 3.2, 32), 2)


class _TrialMethod(Method):
    families = ("longitudinal",)

    def __hash__(self) -> int:
        """Equal methods share compiled code, also with lists and tables among their options."""
        return hash(self.name)


class MissingAtRandom(_TrialMethod):
    """The MMRM imputes from each dropout on, and ANCOVA on arm and base compares the arms at one visit."""

    name = "mar"
    formula: str = "y ~ base*visit + arm*visit + us(visit | id)"
    inference: Literal["jackknife", "bayes"] = "jackknife"
    m: Annotated[int, Field(ge=2, le=10_000)] = 50
    visit: Annotated[int, Field(ge=1)] | None = None
    delta: Number | Annotated[list[Number], Field(min_length=2, max_length=2)] = 0.0

    def bound(self, design: Design) -> LongFormula:
        bound = long_formula(self.formula, trial_of(design))
        if bound.model.residual is None or bound.model.inner or "arm" not in bound.problem.data.formula.covariates:
            raise InputError(f"{self.name} needs a formula with arm, a residual structure and no random effects.")
        if (self.visit or 1) > len(bound.trial.times):
            raise InputError(f"{self.name} cannot analyse visit {self.visit} of {len(bound.trial.times)}.")
        return bound

    def terms(self, design: Design) -> list[str]:
        last = len(self.bound(design).trial.times)
        return [f"effect[{self.visit or last}]"]

    def _patterns(self, design: Design) -> int:
        """How many there can be."""
        structure, count = self.bound(design).model.residual, len(design.amputed)
        assert structure is not None
        return min(design.n, structure.arms * (count + 1 if design.monotone else 2**count))

    def _arrays(self, observed: Array, design: Design) -> tuple[Mmrm, Groups, MixedFit]:
        bound, arm, base = self.bound(design), observed[:, ARM], observed[:, BASE]
        rows, (p, length, _) = bound.rows(observed), (typical := bound.columns(_ARMS, _BASES, np)[0]).shape
        fit = fit_lmm(bound.model, rows, tolerance=BATCH_TOLERANCE)
        both = np.vstack([typical, bound.columns(0 * _ARMS, _BASES, np)[0]]).reshape(2 * p * length, -1)
        left, values, _ = np.linalg.svd(both, full_matrices=False)
        basis = left[:, values > 1e-9 * values[0]]
        columns = jnp.vstack([rows.x, bound.columns(0 * arm, base)[0]]).reshape(len(basis), -1)
        x, matrix = basis.reshape(2, p, length, -1), (arm * (bound.model.residual.arms - 1)).astype(int)  # type: ignore[union-attr]
        times = np.unique(bound.problem.arrays.schedule.visit)  # type: ignore[union-attr]
        return *around_fit(fit, rows, x, basis.T @ columns, matrix, times, self.name, self._patterns(design)), fit

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        (model, events, fit), arm = self._arrays(sample.observed, design), sample.observed[:, ARM]
        visit, structure = (self.visit or len(model.y)) - 1, self.bound(design).model.residual
        columns = jnp.stack([arm, sample.observed[:, BASE], jnp.ones_like(arm)])
        delta = self.delta if isinstance(self.delta, list) else [0.0, self.delta]
        moved, m = jnp.where(arm == 1, delta[1], delta[0]), self.m * (self.inference == "bayes")
        assert structure is not None
        estimate, error, df, status = arm_effect(key, structure, fit, model, events, visit, columns, moved, m)
        return Estimates(estimate[None], error[None], df[None], status)

    def cells(self, design: Design) -> int:
        length = len(self.bound(design).trial.times)
        return LANES * (12 * self._patterns(design) * length**2 + 30 * length**2) + 30 * design.n * length**2


class JumpToReference(MissingAtRandom):
    name = "j2r"


class CopyReference(MissingAtRandom):
    name = "cr"


class CopyIncrements(MissingAtRandom):
    name = "cir"


class SharedParameter(_TrialMethod):
    """By default the data's own random effects, a line for each arm, and a hazard that depends on the arm."""

    name = "shared_parameter"
    formula: str | None = None
    dropout: list[Literal["arm", "base"]] = Field(["arm"])
    association: float | dict[str, float | Literal["estimate"]] | None = None
    nodes: Annotated[int, Field(ge=1, le=MAX_NODES)] = shared.NODES

    def bound(self, design: Design) -> tuple[LongFormula, np.ndarray]:
        bound = LMM(formula=self.formula).bound(design)
        if bound.model.residual is not None or not bound.model.inner:
            raise InputError(f"{self.name} needs a formula with random effects and no residual structure.")
        effects = [name for term in bound.problem.data.terms for name in term.names]
        return bound, read_association(effects, self.association)

    def terms(self, design: Design) -> list[str]:
        return self.bound(design)[0].terms

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        (bound, association), observed = self.bound(design), sample.observed
        rows = bound.rows(observed)
        y = rows.y
        covariates = {"arm": 2 * observed[:, ARM] - 1, "base": observed[:, BASE]}
        w = jnp.array([covariates[name] for name in dict.fromkeys(self.dropout)]).reshape(-1, 1, design.n) + 0 * y
        subjects = shared.Subjects(rows.x, jnp.concatenate(rows.z), y, rows.weight, w, *shared.risk(rows.weight))
        options = bound.units, hermite_rule(self.nodes), association, BATCH_TOLERANCE
        (beta, cov, fit), chosen = shared.fit_unscaled(bound.model, subjects, *options), np.array(bound.components, int)
        estimate, error = bound.contrasts @ beta, jnp.sqrt((bound.contrasts @ cov * bound.contrasts).sum(1))
        estimate, error = jnp.append(estimate, fit.components[chosen]), jnp.append(error, fit.errors[chosen])
        return wald_estimates(bound.terms, estimate, error, fit.status, edge=1e-6)

    def cells(self, design: Design) -> int:
        length = len(trial_of(design).times)
        return 12 * (length + 12) * design.n * length


TRIAL_METHODS = MissingAtRandom, JumpToReference, CopyReference, CopyIncrements, SharedParameter
