"""The built-in study methods by name, and those that delete, weight or impute."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from jaxmiss.kernels.em.normal import NormalEM, Ridge, normal_em
from jaxmiss.kernels.estimands import Estimates, pooled
from jaxmiss.kernels.missing import weighting
from jaxmiss.kernels.missing.augmentation import multiple_impute
from jaxmiss.kernels.missing.deletion import pairwise
from jaxmiss.kernels.missing.hot_deck import hot_deck
from jaxmiss.kernels.missing.impute import mean_impute, regression_impute
from jaxmiss.kernels.missing.ridge import imputation_model
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.scaling import standardise
from jaxmiss.kernels.numerics.status import Status, require
from jaxmiss.study.chained_method import Mice
from jaxmiss.study.families.contaminated_methods import Bayes, BayesMode
from jaxmiss.study.families.generalised import Generalised
from jaxmiss.study.families.logistic_methods import SAEM, Exact, Semiparametric
from jaxmiss.study.families.longitudinal_methods import LMM, LOCF, MMRM, LeastSquares, RepeatedAnova
from jaxmiss.study.families.nonlinear import Nonlinear
from jaxmiss.study.families.trial_methods import TRIAL_METHODS
from jaxmiss.study.method import Design, Method, Sample


class FullData(Method):
    """The analysis before any value is removed: the best that any method could do."""

    name = "full_data"
    families = (*Method.families, "regression", "generalised")

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        return design.estimands.analyse(sample.complete)


class CompleteCase(Method):
    name = "complete_case"
    families = (*Method.families, "regression", "generalised")

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        return design.estimands.analyse(sample.observed)


class Pairwise(Method):
    name = "pairwise"
    families = ("normal",)

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        return design.moments.classical(pairwise(sample.observed))


class IPW(Method):
    """Weights from a logistic model on the columns that are not amputed."""

    name = "ipw"
    families = ("normal",)

    def weigh(self, x: Array, design: Design) -> weighting.Weighted:
        return weighting.ipw(x, x[:, design.kept])

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        fit = self.weigh(sample.observed, design)
        return design.moments.delta(fit.mean, fit.cov, fit.cov_params, fit.effective - 1, fit.status)

    def cells(self, design: Design) -> int:
        return (4 * design.n + 4 * design.parameters) * design.parameters


class WeightingClass(IPW):
    """Weights by classes of equal size, cut on the sum of the standardised drivers."""

    name = "weighting_class"
    classes: Annotated[int, Field(ge=1, le=1000)] = 5

    def weigh(self, x: Array, design: Design) -> weighting.Weighted:
        return weighting.weighting_class(
            x, weighting.quantile_classes(x[:, np.array(design.drivers, int)], self.classes), self.classes
        )


class Mean(Method):
    name = "mean"

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        return design.estimands.analyse(mean_impute(sample.observed))


class Regression(Method):
    name = "regression"

    def fill(self, key: Array, x: Array, em: NormalEM, incomplete: Array) -> Array:
        return regression_impute(x, em.mean, em.cov, incomplete)

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        x = design.visible(sample.observed)
        model = imputation_model(x, design.incomplete)
        result = design.estimands.analyse(self.fill(key, x, model.em, design.incomplete))
        return result._replace(status=jnp.maximum(result.status, model.status))


class StochasticRegression(Regression):
    name = "stochastic_regression"

    def fill(self, key: Array, x: Array, em: NormalEM, incomplete: Array) -> Array:
        return regression_impute(x, em.mean, em.cov, incomplete, key)


class HotDeck(Regression):
    name = "hot_deck"
    families = (*Method.families, "generalised")
    donors: Annotated[int, Field(ge=1, le=1000)] = 5

    def fill(self, key: Array, x: Array, em: NormalEM, incomplete: Array) -> Array:
        return hot_deck(key, x, em.mean, em.cov, incomplete, self.donors)


class EM(Method):
    name = "em"
    families = ("normal",)
    standard_errors: bool = True
    tolerance: Annotated[float, Field(ge=1e-13, le=0.1)] = 1e-6
    max_iterations: Annotated[int, Field(ge=1, le=100_000)] = 1000

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        # A constant column is uncorrelated with the others, so a ridge on it alone leaves their fit as it is.
        varies = standardise(sample.observed.T)[1].varies
        ridge = Ridge(jnp.where(varies.all(), 0.0, 1e-30), jnp.where(varies, 0.0, 1e30 * design.n))
        em = normal_em(sample.observed, design.incomplete, ridge=ridge, **self.model_dump())
        identified = (em.pairs > 0).all() & (jnp.diagonal(em.pairs) > 1).all()
        status = require(identified, Status.NOT_IDENTIFIED, require(varies.all(), Status.BOUNDARY, em.status))
        both = jnp.outer(varies, varies)
        free = jnp.concatenate([varies, linalg.vech(both)])
        cov_params = None if em.cov_params is None else em.cov_params * jnp.outer(free, free)
        return design.moments.delta(em.mean, em.cov * both, cov_params, jnp.inf, status)

    def cells(self, design: Design) -> int:
        return super().cells(design) + 6 * self.standard_errors * design.parameters**2


class Multiple(Method):
    name = "multiple"
    m: Annotated[int, Field(ge=2, le=10_000)] = 20

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        imputed = multiple_impute(key, design.visible(sample.observed), self.m, design.incomplete)
        each = jax.vmap(design.estimands.analyse)(imputed.completed)
        return pooled(each, design.estimands.links[: each.estimate.shape[1]], imputed.status)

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
        Mice,
        Exact,
        SAEM,
        Semiparametric,
        Bayes,
        BayesMode,
        LMM,
        MMRM,
        LeastSquares,
        RepeatedAnova,
        LOCF,
        *TRIAL_METHODS,
        Generalised,
        Nonlinear,
    )
}
