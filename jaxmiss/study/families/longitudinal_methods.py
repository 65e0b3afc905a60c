"""The study methods for longitudinal data."""

from typing import ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmiss.errors import InputError
from jaxmiss.kernels.estimands import Estimates
from jaxmiss.kernels.mixed import components
from jaxmiss.kernels.mixed.fitting import BATCH_TOLERANCE, fit_lmm
from jaxmiss.kernels.mixed.inference import wald_inference
from jaxmiss.study.families.long_formula import LongFormula, long_formula, trial_of
from jaxmiss.study.families.longitudinal import wald_estimates
from jaxmiss.study.method import Design, Method, Sample


class LMM(Method):
    """By default the data's own random effects, and a line for each arm."""

    name = "lmm"
    families = ("longitudinal",)
    default: ClassVar[str] = "y ~ t*arm + ({effects} | id)"
    formula: str | None = None
    reml: bool = True
    df: Literal["satterthwaite", "kenward_roger"] = "satterthwaite"

    def bound(self, design: Design) -> LongFormula:
        trial = trial_of(design)
        if self.df == "kenward_roger" and not self.reml:
            raise InputError("Kenward and Roger's method needs reml = true.")
        return long_formula(self.formula or self.default.format(effects="t" if "t" in trial.effects else "1"), trial)

    def terms(self, design: Design) -> list[str]:
        return self.bound(design).terms

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        bound = self.bound(design)
        rows = bound.rows(sample.observed)
        fit = fit_lmm(bound.model, rows, self.reml, tolerance=BATCH_TOLERANCE)
        estimate, (error, df) = (
            bound.contrasts @ fit.beta,
            wald_inference(bound.model, rows, fit, bound.contrasts, self.df),
        )
        if not bound.components:
            return Estimates(estimate, error, df, fit.status)
        values, errors = (v[np.array(bound.components)] for v in components.estimate(bound.model, bound.units, fit))
        return wald_estimates(bound.terms, jnp.append(estimate, values), jnp.append(error, errors), fit.status, df)

    def cells(self, design: Design) -> int:
        bound = self.bound(design)
        count, c = len(bound.trial.times), bound.contrasts.shape[1] + 1
        return (
            design.n
            * count
            * (2 * c + (4 + bound.model.k * bool(bound.model.inner)) * count * bool(bound.model.residual))
        )


class MMRM(LMM):
    name = "mmrm"
    default = "y ~ base + arm*visit + us(visit | id)"


class LeastSquares(LMM):
    """Every row as if it were independent."""

    name = "least_squares"
    default = "y ~ t*arm"


class RepeatedAnova(LMM):
    """Repeated-measures ANOVA, which is compound symmetry on the subjects with every visit."""

    name = "rm_anova"
    default = "y ~ arm*visit + cs(visit | id)"

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        observed = trial_of(design).completers(sample.observed)
        return super().__call__(key, sample._replace(observed=observed), design)


class LOCF(Method):
    """The last observation carried forward."""

    name = "locf"
    families = ("longitudinal",)

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        responses = trial_of(design).responses
        y = sample.observed[:, responses]
        last = lax.cummax(jnp.where(jnp.isnan(y), 0, np.arange(y.shape[1])), 1)
        return design.estimands.analyse(sample.observed.at[:, responses].set(jnp.take_along_axis(y, last, 1)))
