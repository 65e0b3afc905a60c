"""The nonlinear data model, a two-arm trial whose subjects follow a built-in curve, and its method ``nlmm``.

The columns are those of a longitudinal trial, with one latent column ``b0``, ``b1`` ... for each random effect.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from jaxmiss.errors import InputError, check_choice, listing
from jaxmiss.kernels.estimands import Estimates
from jaxmiss.kernels.integrated.curves import CURVES
from jaxmiss.kernels.integrated.fitting import BATCH_TOLERANCE, estimate_components, fit_integrated, ladder
from jaxmiss.kernels.integrated.nlmm import ERRORS, NLMM, Rows, prepare
from jaxmiss.kernels.integrated.saem import chains_for, fit_nlmm_saem
from jaxmiss.kernels.numerics import random
from jaxmiss.study import schema
from jaxmiss.study.families.generalised import Nodes
from jaxmiss.study.families.longitudinal import ARM, BASE, FIRST, MAX_VISITS, Spread, Trial, wald_estimates
from jaxmiss.study.method import Design, Method, Sample
from jaxmiss.study.source import Source

NOISE = ("var[Residual]", "var[Proportional]")


class NonlinearData(schema.Data):
    n: Annotated[int, Field(ge=4, le=schema.MAX_ROWS, multiple_of=2)]
    curve: str
    times: Annotated[list[schema.Number], Field(min_length=2, max_length=MAX_VISITS - 1)]
    dose: schema.Positive = 1.0
    parameters: dict[str, schema.Number]
    arm: dict[str, schema.Number] = Field(default_factory=dict)
    base: dict[str, schema.Number] = Field(default_factory=dict)
    random_sd: Annotated[dict[str, Spread], Field(min_length=1)]
    sd: Spread = 0.0
    cv: Spread = 0.0


@dataclass(frozen=True, kw_only=True)
class CurveTrial(Trial):
    """`model` is the data's own, and `columns` the covariate of each of its coefficients: none, `ARM` or `BASE`."""

    family: ClassVar[str] = "nonlinear"
    model: NLMM
    columns: tuple[int | None, ...]
    dose: float

    @property
    def featured(self) -> list[str]:
        return list(self.terms[:6])

    @property
    def analysed(self) -> list[str]:
        return list(self.terms)

    def analyse(self, x: Array) -> Estimates:
        return Nonlinear().fit(None, self, self.completers(x))

    def rows(self, x: Array) -> Rows:
        """Of one replicate (n, p), with each column scaled to about unit size."""
        y, ones = x[:, self.responses].T, jnp.ones(len(x))
        inputs = {"dose": self.dose * ones, "time": np.array(self.times)[:, None] * ones}
        columns = [ones if j is None else 2 * x[:, j] - 1 if j == ARM else x[:, j] for j in self.columns]
        given = jnp.stack([jnp.broadcast_to(inputs[name], y.shape) for name in self.model.curve.inputs])
        return Rows(jnp.stack(columns)[:, None], given, jnp.nan_to_num(y), 1.0 * ~jnp.isnan(y))

    @property
    def coefficients(self) -> np.ndarray:
        """The terms from the coefficients of `rows`, in which the arms are -1 and 1."""
        arm, first = np.array(self.columns) == ARM, np.array([j is None for j in self.columns])
        return np.diag(1.0 + arm) - np.outer(first, arm) * np.equal.outer(self.model.fixed, self.model.fixed)


class Nonlinear(Method):
    """The data's own curve, covariates and uncorrelated effects, from the curve's own starting values."""

    name = "nlmm"
    families = ("nonlinear",)
    method: Literal["quadrature", "laplace", "saem"] = "quadrature"
    nodes: Annotated[Nodes, Field(le=45)] | None = None
    error: Literal["additive", "proportional", "combined"] | None = None

    def fit(self, key: Any, trial: CurveTrial, observed: Array) -> Estimates:
        model, p = replace(trial.model, error=self.error or trial.model.error), len(trial.columns)
        rows, start = prepare(model, trial.rows(observed))
        if self.method == "saem":
            x, cov, *_, status = fit_nlmm_saem(key, model, rows, start, chains=chains_for(len(observed)))
        else:
            rules = ladder(len(model.random), 1 if self.method == "laplace" else self.nodes, True)
            x, cov, *_, status = fit_integrated(model, rows, start, rules, None, BATCH_TOLERANCE)
        matrix = trial.coefficients * rows.unit[np.array(model.fixed)]
        values, errors = estimate_components(model, model.units(rows), x, cov)
        error = jnp.append(jnp.sqrt((matrix @ cov[:p, :p] * matrix).sum(1)), errors)
        return wald_estimates(self._names(trial), jnp.append(matrix @ x[:p], values), error, status)

    def _names(self, trial: CurveTrial) -> list[str]:
        noise = [NOISE[j] for j in ERRORS[self.error or trial.model.error]]
        return [term for term in trial.terms if term not in NOISE] + noise

    def terms(self, design: Design) -> list[str]:
        if self.nodes is not None and self.method != "quadrature":
            raise InputError("nodes is for method = 'quadrature'.")
        return self._names(cast(CurveTrial, design.estimands))

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        return self.fit(key, cast(CurveTrial, design.estimands), sample.observed)

    def cells(self, design: Design) -> int:
        # Chains that need different numbers of sweeps are quicker one by one than side by side.
        return max(100 * design.n * design.p, (1 << 19) * (self.method == "saem"))


@dataclass(frozen=True)
class _Generate:
    n: int
    trial: CurveTrial

    def __call__(self, key: Array, parameters: tuple[Array, ...]) -> Array:
        (beta, sd, noise), model, visits = parameters, self.trial.model, len(self.trial.times)
        base, b, e = jnp.split(random.normal(key, (1 + len(sd) + visits, self.n)), [1, 1 + len(sd)])
        arm, b = (jnp.arange(self.n) >= self.n // 2)[None], sd[:, None] * b
        rows = self.trial.rows(jnp.vstack([arm, base, e]).T)
        f = model.mean(jnp.tensordot(model.belongs() * beta, rows.x, 1), rows.inputs, b)
        return jnp.vstack([arm, base, f + jnp.hypot(noise[0], noise[1] * f) * e, b]).T


def nonlinear(values: dict[str, Any]) -> Source:
    section = schema.parse(NonlinearData, values, "data.")
    check_choice("data.curve", section.curve, CURVES)
    curve, count = CURVES[section.curve], len(section.times)
    for name in [*section.parameters, *section.arm, *section.base, *section.random_sd]:
        check_choice(f"parameter of {section.curve}", name, curve.parameters)
    if len(section.parameters) < len(curve.parameters) or any(section.parameters[name] <= 0 for name in curve.positive):
        positive = ", all above zero" * bool(curve.positive)
        raise InputError(f"data.parameters needs {listing(curve.parameters)}{positive}.")
    if (np.diff(section.times) <= 0).any() or not (section.sd or section.cv):
        raise InputError("data.times must rise from visit to visit, and data.sd, data.cv or both must be above zero.")
    if not section.sd and curve.positive and section.times[0] <= 0 and "ka" in curve.parameters:
        raise InputError("The concentration at time 0 is zero, so data.cv alone gives it no variance. Add data.sd.")
    labels = {name: f"log({name})" if name in curve.positive else name for name in curve.parameters}
    slopes = ((ARM, "arm", section.arm), (BASE, "base", section.base))
    listed: list[tuple[str, float, int, int | None]] = []  # each coefficient's term, value, parameter and column
    for j, (name, label) in enumerate(labels.items()):
        value = section.parameters[name]
        listed.append((label, np.log(value) if name in curve.positive else value, j, None))
        listed += [(f"{label}:{key}", given[name], j, column) for column, key, given in slopes if name in given]
    terms, sizes, fixed, columns = zip(*listed, strict=True)
    truth = dict(zip(terms, sizes, strict=True))
    beta, effects = np.array(list(truth.values())), [name for name in labels if name in section.random_sd]
    noise, sd = np.array([section.sd, section.cv]), np.array([section.random_sd[name] for name in effects])
    truth |= {f"var[id: {labels[name]}]": section.random_sd[name] ** 2 for name in effects}
    truth |= {name: size**2 for name, size in zip(NOISE, noise, strict=True) if size}
    model = NLMM(
        terms=(1,) * len(effects),
        curve=curve,
        logged=tuple(name in curve.positive for name in labels),
        fixed=tuple(fixed),
        random=tuple(map(curve.parameters.index, effects)),
        error=next(kind for kind, own in ERRORS.items() if own == tuple(np.flatnonzero(noise))),
    )
    trial = CurveTrial(
        terms=tuple(truth),
        response=FIRST + count - 1,
        predictors=(),
        hidden=tuple(range(FIRST + count, FIRST + count + len(effects))),
        times=tuple(map(float, section.times)),
        effects=tuple(effects),
        inert=tuple(f"b{j}" for j, size in enumerate(sd) if not size),
        model=model,
        columns=tuple(columns),
        dose=section.dose,
    )
    names = ["arm", "base", *(f"y{j + 1}" for j in range(count)), *(f"b{j}" for j in range(len(effects)))]
    parameters, resolved = (np.linalg.solve(trial.coefficients, beta), sd, noise), section.model_dump()
    truth = {term: float(value) for term, value in truth.items()} | section.truth
    identity = section.model_dump(exclude={"truth"})
    return Source(
        _Generate(section.n, trial), parameters, section.n, names, None, truth, identity, resolved, targets=trial
    )
