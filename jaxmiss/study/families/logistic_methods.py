"""The study methods for a logistic regression that use the incomplete rows as they are."""

from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import Field

from jaxmiss.kernels.estimands import Coefficients, Estimates
from jaxmiss.kernels.numerics.mapping import map_in_batches
from jaxmiss.kernels.numerics.random import resampling_index
from jaxmiss.kernels.numerics.status import usable
from jaxmiss.kernels.regression.exact import fit_exact
from jaxmiss.kernels.regression.model import Data, Model
from jaxmiss.kernels.regression.saem import fit_saem
from jaxmiss.kernels.regression.semiparametric import fit_semiparametric
from jaxmiss.study.method import Design, Method, Sample


class _Likelihood(Method):
    families = ("logistic",)
    penalty: bool | Annotated[float, Field(ge=0, le=1e6)] = False

    def problem(self, sample: Sample, design: Design, ni: bool = False) -> tuple[Model, Data]:
        assert isinstance(design.estimands, Coefficients)
        return design.estimands.problem(sample.observed, design.amputed, ni)


class Exact(_Likelihood):
    name = "exact"

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        return Coefficients.wald(fit_exact(*self.problem(sample, design), penalty=float(self.penalty)))

    def cells(self, design: Design) -> int:
        assert isinstance(design.estimands, Coefficients)
        return 10 * design.n * design.parameters * 2 ** len(set(design.estimands.binary) & set(design.amputed))


class SAEM(_Likelihood):
    name = "saem"
    mechanism: Literal["mar", "ni"] = "mar"
    tolerance: Annotated[float, Field(gt=0, lt=1)] = 0.2
    max_iterations: Annotated[int, Field(ge=200, le=100_000)] = 1000

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        problem, limits = self.problem(sample, design, self.mechanism == "ni"), {"tolerance", "max_iterations"}
        return Coefficients.wald(
            fit_saem(key, *problem, penalty=float(self.penalty), **self.model_dump(include=limits))
        )

    def cells(self, design: Design) -> int:
        # On a CPU, chains that need different numbers of sweeps are quicker one by one than side by side.
        return max(8 * design.n * design.parameters, (1 << 19) * (jax.default_backend() == "cpu"))


class Semiparametric(_Likelihood):
    name = "semiparametric"
    bootstrap: Annotated[int, Field(ge=0, le=10_000)] = 100

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        model, data = self.problem(sample, design)

        def refit(index: Array) -> tuple[Array, Array]:
            """The data themselves for index 0, so that the fit compiles once, and otherwise a resample."""
            rows = jnp.where(
                index == 0, jnp.arange(design.n), resampling_index(jax.random.fold_in(key, index), design.n, design.n)
            )
            fit = fit_semiparametric(model, jax.tree.map(lambda a: a[..., rows], data), penalty=float(self.penalty))
            return fit.beta, fit.status

        beta, status = map_in_batches(refit, jnp.arange(1 + self.bootstrap), 1)
        error = (
            jnp.nanstd(jnp.where(usable(status[1:, None]), beta[1:], jnp.nan), 0, ddof=1) if self.bootstrap else None
        )
        return Estimates(beta[0], error, jnp.inf, status[0])

    def cells(self, design: Design) -> int:
        return 10 * int(design.n**1.5) * design.p + min(design.n**2, 1 << 20)
