"""The generalised data model, a longitudinal trial with binary or count responses, and its method ``glmm``."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from jaxmiss.errors import InputError, check_choice
from jaxmiss.kernels.estimands import Estimates
from jaxmiss.kernels.integrated.families import FAMILIES, Family
from jaxmiss.kernels.integrated.fitting import BATCH_TOLERANCE, estimate_components, fit_integrated, ladder
from jaxmiss.kernels.integrated.glmm import GLMM, Rows
from jaxmiss.kernels.numerics.links import Link
from jaxmiss.kernels.numerics.quadrature import MAX_NODES
from jaxmiss.study import schema
from jaxmiss.study.families.long_formula import LongFormula, long_formula
from jaxmiss.study.families.longitudinal import MAX_VISITS, Spread, Trial, longitudinal, wald_estimates
from jaxmiss.study.method import Design, Method, Sample
from jaxmiss.study.source import Source

Nodes = Annotated[int, Field(ge=1, le=MAX_NODES)]
FamilyName = Literal["binomial", "poisson", "negative_binomial"]


class GeneralisedData(schema.Data):
    n: int
    times: list[schema.Number] | None = None
    visits: Annotated[int, Field(ge=2, le=MAX_VISITS)] | None = None
    beta: list[schema.Number] | None = None
    means: list[list[schema.Number]] | None = None
    base: schema.Number = 0.0
    random_sd: Spread | list[Spread] = 1.0
    random_correlation: float = 0.0
    family: FamilyName = "binomial"
    link: str | None = None
    trials: Annotated[int, Field(ge=1, le=10**9)] = 1
    dispersion: Annotated[float, Field(ge=0, le=1000)] | None = None


@dataclass(frozen=True, kw_only=True)
class GeneralisedTrial(Trial):
    """The terms are those of a `Trial` on the link's scale."""

    family: ClassVar[str] = "generalised"
    distribution: FamilyName
    link: str
    trials: int

    @property
    def links(self) -> np.ndarray:
        return np.where(np.array(self.terms) == "dispersion", Link.LOG, super().links)

    @property
    def featured(self) -> list[str]:
        return ["t", "t:arm", "var[id: Intercept]"]

    @property
    def analysed(self) -> list[str]:
        return Generalised().bound(self)[2]

    def analyse(self, x: Array) -> Estimates:
        return Generalised().fit(self, self.completers(x))


class Generalised(Method):
    """By default the data's own family and random effects, a line for each arm, and as many nodes as each fit needs."""

    name = "glmm"
    families = ("generalised",)
    formula: str | None = None
    family: FamilyName | None = None
    link: str | None = None
    nodes: Nodes | None = None

    def bound(self, trial: GeneralisedTrial) -> tuple[LongFormula, GLMM, list[str], list[int]]:
        """The formula, the model, its terms, and the places of those among them that are components."""
        bound = long_formula(self.formula or f"y ~ t*arm + ({'t' if 't' in trial.effects else '1'} | id)", trial)
        family, link = self.family or trial.distribution, self.link or trial.link
        if bound.model.residual or (family == "binomial") != (trial.distribution == "binomial"):
            raise InputError("glmm takes no residual structure, and is binomial exactly when the data are.")
        check_choice(f"link of the {family} family", link, FAMILIES[family])
        model = GLMM(terms=tuple(term.q for term in bound.model.terms), family=FAMILIES[family][link])
        if (self.nodes or 1) ** sum(model.terms) > 100_000:
            raise InputError(f"{self.nodes} nodes for each of {sum(model.terms)} effects are over 100,000 points.")
        dispersed = model.family.dispersed and "dispersion" in trial.terms
        return bound, model, bound.terms + ["dispersion"] * dispersed, bound.components + [-1] * dispersed

    def fit(self, trial: GeneralisedTrial, observed: Array) -> Estimates:
        bound, model, terms, own = self.bound(trial)
        linear, p = bound.rows(observed), bound.contrasts.shape[1]
        z = jnp.concatenate([linear.x[:0], *linear.z])
        rows = Rows(linear.x, z, linear.y, 1.0 * linear.weight, float(trial.trials))
        fit = fit_integrated(model, rows, model.start(rows), ladder(len(z), self.nodes, True), None, BATCH_TOLERANCE)
        values, errors = (a[np.array(own, int)] for a in estimate_components(model, bound.units, fit.x, fit.cov))
        error = jnp.sqrt((bound.contrasts @ fit.cov[:p, :p] * bound.contrasts).sum(1))
        return wald_estimates(
            terms, jnp.append(bound.contrasts @ fit.x[:p], values), jnp.append(error, errors), fit.status
        )

    def terms(self, design: Design) -> list[str]:
        return self.bound(cast(GeneralisedTrial, design.estimands))[2]

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        return self.fit(cast(GeneralisedTrial, design.estimands), sample.observed)

    def cells(self, design: Design) -> int:
        return 12 * design.n * design.p


@dataclass(frozen=True)
class _Generate:
    """The linear model without residuals gives the linear predictor."""

    linear: Any
    trial: GeneralisedTrial

    def __call__(self, key: Array, parameters: tuple[Array, ...]) -> Array:
        (first, second), trial = jax.random.split(key), self.trial
        x, family = self.linear(first, parameters[:-1]), FAMILIES[trial.distribution][trial.link]
        trials = None if trial.trials == 1 else jnp.array(float(trial.trials))
        return x.at[:, trial.responses].set(family.draw(second, x[:, trial.responses], trials, parameters[-1]))


def generalised(values: dict[str, Any]) -> Source:
    section = schema.parse(GeneralisedData, values, "data.")
    link = section.link or next(iter(FAMILIES[section.family]))
    check_choice(f"data.link of the {section.family} family", link, FAMILIES[section.family])
    family: Family = FAMILIES[section.family][link]
    if (section.times is None) == (section.visits is None):
        raise InputError("Give either data.times, or data.visits for so many times spread evenly from 0 to 1.")
    if family.dispersed != (section.dispersion is not None) or (section.family != "binomial" and section.trials > 1):
        raise InputError("data.dispersion goes with family = 'negative_binomial', and data.trials with 'binomial'.")
    times = np.linspace(0, 1, section.visits).tolist() if section.visits else section.times
    own = {"visits", "family", "link", "trials", "dispersion", "truth"}
    linear = longitudinal(section.model_dump(exclude=own) | {"times": times})
    truth = {term: value for term, value in linear.truth.items() if term != "var[Residual]"}
    truth |= {} if section.dispersion is None else {"dispersion": section.dispersion}
    shared = {item.name: getattr(linear.targets, item.name) for item in fields(Trial)}
    shared["terms"] = tuple(truth)
    trial = GeneralisedTrial(**shared, distribution=section.family, link=link, trials=section.trials)
    alpha = section.dispersion or 0.0
    return linear._replace(
        generate=_Generate(linear.generate, trial),
        parameters=(*linear.parameters[:-1], 0 * linear.parameters[-1], np.float64(alpha)),
        truth=truth | section.truth,
        values=linear.values | {"model": "generalised", "response": [section.family, link, section.trials, alpha]},
        resolved=section.model_dump() | {"link": link},
        targets=trial,
    )
