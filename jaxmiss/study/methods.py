"""The built-in study methods. Each is a section of options that calls the library's own kernels."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from jaxmiss.kernels.em.normal import NormalEM, normal_em
from jaxmiss.kernels.estimands import Estimands, Estimates
from jaxmiss.kernels.missing import weighting
from jaxmiss.kernels.missing.augmentation import multiple_impute
from jaxmiss.kernels.missing.deletion import pairwise
from jaxmiss.kernels.missing.hot_deck import hot_deck
from jaxmiss.kernels.missing.impute import mean_impute, regression_impute
from jaxmiss.study.schema import Section


class Sample(NamedTuple):
    """One replicate's data, each (n, p)."""

    complete: Array
    observed: Array


@dataclass(frozen=True)
class Design:
    """What a method may know of a scenario. Scenarios with equal designs share compiled code."""

    n: int
    p: int
    amputed: tuple[int, ...]
    estimands: Estimands

    @property
    def incomplete(self) -> Array:
        return jnp.array(self.amputed, jnp.int32)

    @property
    def kept(self) -> np.ndarray:
        return np.array([j for j in range(self.p) if j not in self.amputed], int)

    @property
    def parameters(self) -> int:
        """How many means, variances and covariances there are."""
        return self.p * (self.p + 3) // 2


class Method(Section):
    name: ClassVar[str]

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        raise NotImplementedError

    def cells(self, design: Design) -> int:
        """About how many numbers one replicate holds at a time."""
        return 6 * design.n * design.p


class FullData(Method):
    """The analysis before any value is removed: the best that any method could do."""

    name = "full_data"

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        return design.estimands.analyse(sample.complete)


class CompleteCase(Method):
    name = "complete_case"

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        return design.estimands.analyse(sample.observed)


class Pairwise(Method):
    name = "pairwise"

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        return design.estimands.classical(pairwise(sample.observed))


class IPW(Method):
    """Weights from a logistic model on the columns that are not amputed."""

    name = "ipw"

    def weigh(self, x: Array, predictors: Array) -> weighting.Weighted:
        return weighting.ipw(x, predictors)

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        fit = self.weigh(sample.observed, sample.observed[:, design.kept])
        return design.estimands.delta(fit.mean, fit.cov, fit.cov_params, fit.effective - 1, fit.status)

    def cells(self, design: Design) -> int:
        return (4 * design.n + 4 * design.parameters) * design.parameters


class WeightingClass(IPW):
    """Weights by classes of equal size, cut on that logistic model's probability."""

    name = "weighting_class"
    classes: Annotated[int, Field(ge=1, le=1000)] = 5

    def weigh(self, x: Array, predictors: Array) -> weighting.Weighted:
        return weighting.weighting_class(x, weighting.propensity_classes(x, predictors, self.classes), self.classes)


class Mean(Method):
    name = "mean"

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        return design.estimands.analyse(mean_impute(sample.observed))


class Regression(Method):
    name = "regression"

    def fill(self, key: Array, x: Array, em: NormalEM, incomplete: Array) -> Array:
        return regression_impute(x, em.mean, em.cov, incomplete)

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        em = normal_em(sample.observed, design.incomplete, tolerance=1e-6, standard_errors=False)
        result = design.estimands.analyse(self.fill(key, sample.observed, em, design.incomplete))
        return result._replace(status=jnp.maximum(result.status, em.status))


class StochasticRegression(Regression):
    name = "stochastic_regression"

    def fill(self, key: Array, x: Array, em: NormalEM, incomplete: Array) -> Array:
        return regression_impute(x, em.mean, em.cov, incomplete, key)


class HotDeck(Regression):
    name = "hot_deck"
    donors: Annotated[int, Field(ge=1, le=1000)] = 5

    def fill(self, key: Array, x: Array, em: NormalEM, incomplete: Array) -> Array:
        return hot_deck(key, x, em.mean, em.cov, incomplete, self.donors)


class EM(Method):
    name = "em"
    standard_errors: bool = True
    tolerance: Annotated[float, Field(ge=1e-13, le=0.1)] = 1e-6
    max_iterations: Annotated[int, Field(ge=1, le=100_000)] = 1000

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        em = normal_em(sample.observed, design.incomplete, **self.model_dump())
        return design.estimands.delta(em.mean, em.cov, em.cov_params, jnp.inf, em.status)

    def cells(self, design: Design) -> int:
        return super().cells(design) + 6 * self.standard_errors * design.parameters**2


class Multiple(Method):
    name = "multiple"
    m: Annotated[int, Field(ge=2, le=10_000)] = 20

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        imputed = multiple_impute(key, sample.observed, self.m, design.incomplete)
        return design.estimands.pooled(jax.vmap(design.estimands.analyse)(imputed.completed), imputed.status)

    def cells(self, design: Design) -> int:
        return (8 + 2 * self.m) * design.n * design.p + 6 * design.parameters**2


METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (
        FullData,
        CompleteCase,
        Pairwise,
        IPW,
        WeightingClass,
        Mean,
        Regression,
        StochasticRegression,
        HotDeck,
        EM,
        Multiple,
    )
}
