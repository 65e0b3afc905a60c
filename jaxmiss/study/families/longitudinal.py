"""The longitudinal data model: a two-arm trial with one row per subject.

The columns are ``arm`` (0 for the first half, then 1), a standard normal covariate ``base``, the responses ``y1`` to
``yT``, and the subject's latent intercept ``b0`` and slope ``b1``.
"""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from jaxmiss.errors import InputError, check_choice, listing
from jaxmiss.kernels.estimands import Estimates
from jaxmiss.kernels.numerics import linalg, random
from jaxmiss.kernels.numerics.status import Status, require
from jaxmiss.models.gaps import mechanism
from jaxmiss.study import schema
from jaxmiss.study.method import Targets
from jaxmiss.study.source import Source, covariance, decaying

ARM, BASE, FIRST = 0, 1, 2
MAX_VISITS = schema.MAX_COLUMNS - 4
Spread = Annotated[float, Field(ge=0, le=1e30)]


class LongitudinalData(schema.Data):
    n: Annotated[int, Field(ge=4, le=schema.MAX_ROWS, multiple_of=2)]
    times: Annotated[list[schema.Number], Field(min_length=2, max_length=MAX_VISITS)]
    beta: Annotated[list[schema.Number], Field(min_length=4, max_length=4)] | None = None
    means: list[list[schema.Number]] | None = None
    base: schema.Number = 0.0
    random_sd: Spread | Annotated[list[Spread], Field(min_length=1, max_length=2)] = 0.0
    random_correlation: Annotated[float, Field(ge=-1, le=1)] = 0.0
    sd: schema.Positive | list[schema.Positive] = 1.0
    correlation: float | list[list[float]] = 0.0
    autocorrelation: Annotated[float, Field(gt=-1, lt=1)] | None = None


@dataclass(frozen=True, kw_only=True)
class Trial(Targets):
    """The terms are functions of the arms' means at ``base`` = 0, and then any variance components."""

    family: ClassVar[str] = "longitudinal"
    times: tuple[float, ...]
    effects: tuple[str, ...]  # the data's random effects
    inert: tuple[str, ...]  # those of base, b0 and b1 that play no part in the response

    @property
    def responses(self) -> slice:
        return slice(FIRST, FIRST + len(self.times))

    @property
    def contrasts(self) -> np.ndarray:
        """(terms, 2, T): the least-squares line through the means, and the arms' difference at each visit."""
        line, visits = np.linalg.pinv(np.vander(self.times, 2, increasing=True)), np.eye(len(self.times))
        return np.concatenate(
            [np.stack([w * a for w in arms], 1) for arms, a in (((1, 0), line), ((-1, 1), line), ((-1, 1), visits))]
        )

    @property
    def featured(self) -> list[str]:
        return ["t:arm", f"effect[{len(self.times)}]"]

    def completers(self, x: Array) -> Array:
        """`x` without the responses of the subjects who miss a visit."""
        y = x[:, self.responses]
        return x.at[:, self.responses].set(jnp.where(jnp.isnan(y).any(1, keepdims=True), jnp.nan, y))

    def analyse(self, x: Array) -> Estimates:
        """Two-sample t tests on the subjects with every visit, which suit any covariance."""
        y, contrasts = x[:, self.responses], self.contrasts
        member = (x[:, ARM] == np.arange(2)[:, None]) & ~jnp.isnan(y).any(1)
        y, count = jnp.nan_to_num(y), member.sum(1)
        means = member @ y / count[:, None]
        scores = ((member.any(0)[:, None] * y - member.T @ means) @ contrasts[:, 0].T) ** 2
        df, both = count.sum() - 2.0, contrasts[:, 1].any(1)
        error = jnp.sqrt(scores.sum(0) / df * (1 / count[0] + both / count[1]))
        estimate, status = (contrasts * means).sum((1, 2)), require((count > 0).all() & (df > 0), Status.NOT_IDENTIFIED)
        return Estimates(estimate, error, jnp.full(len(error), df), status)

    @property
    def analysed(self) -> list[str]:
        return list(self.terms[: len(self.contrasts)])

    def gaps(self, columns: list[str], missing: schema.Missing) -> tuple[mechanism.Mechanism, bool]:
        """Under MAR the driver is the visit before, or without `monotone` the first; under MNAR the visit itself."""
        check_choice("mechanism", missing.mechanism, ("mcar", "mar", "mnar"))
        visits, monotone = columns[self.responses], missing.monotone is not False
        amputed = missing.columns or visits[1:]
        if amputed != [name for name in visits if name in amputed] or (monotone and amputed != visits[-len(amputed) :]):
            raise InputError(f"columns must list visits in order, and under dropout up to the last: {listing(visits)}.")
        drivers = missing.drivers
        if missing.mechanism == "mar" and set(drivers or ()) & {"b0", "b1"}:
            raise InputError("b0 and b1 are never observed, so gaps that they drive are 'mnar'.")
        if constant := set(drivers or ()) & set(self.inert) - {"base"}:
            raise InputError(f"{listing(sorted(constant))} does not vary, so it can drive no gaps. Set data.random_sd.")
        plan = mechanism.plan(
            list(columns), missing.mechanism, missing.rate, amputed, drivers, missing.strength, monotone
        )
        if drivers is None and missing.mechanism == "mar":
            sources = (
                plan.columns - 1 if monotone else np.full(len(amputed), FIRST if visits[0] not in amputed else BASE)
            )
            plan = plan._replace(weights=np.eye(len(columns))[sources])
        elif drivers is not None and plan.weights is not None:
            plan.weights[np.arange(len(amputed)), plan.columns] *= np.isin(amputed, list(drivers))
        return plan, monotone


def wald_estimates(
    terms: list[str], estimate: Array, error: Array, status: Array, df: Any = (), edge: float = 1e-9
) -> Estimates:
    """The first terms have `df`, and the rest normal intervals. A correlation within `edge` of ±1 has no error."""
    extreme = np.array([term.startswith("cor") for term in terms]) & (jnp.abs(estimate) > 1 - edge)
    df = jnp.append(jnp.asarray(df, float), np.full(len(terms) - len(df), np.inf))
    return Estimates(estimate, jnp.where(extreme, 0.0, error), df, status)


@dataclass(frozen=True)
class _Generate:
    n: int

    def __call__(self, key: Array, parameters: tuple[Array, ...]) -> Array:
        means, base, lines, effects, residual = parameters
        normals, arm = random.normal(key, (3 + len(lines), self.n)), jnp.arange(self.n) >= self.n // 2
        b = linalg.transform(effects, normals[1:3])
        y = jnp.where(arm, means[1, :, None], means[0, :, None]) + base * normals[0]
        y += linalg.transform(lines, b) + linalg.transform(residual, normals[3:])
        return jnp.vstack([arm, normals[0], y, b]).T


def _means(section: LongitudinalData, lines: np.ndarray) -> np.ndarray:
    if (section.beta is None) == (section.means is None):
        raise InputError("Give either data.beta = [Intercept, t, arm, t:arm], or data.means with a row for each arm.")
    if section.beta is not None:
        return np.cumsum(np.reshape(section.beta, (2, 2)) @ lines.T, 0)
    if [len(row) for row in section.means or []] != [len(lines)] * 2:
        raise InputError(f"data.means must have two rows, control and then treated, of {len(lines)} values each.")
    return np.array(section.means, float)


def longitudinal(values: dict[str, Any]) -> Source:
    section = schema.parse(LongitudinalData, values, "data.")
    count, correlation, rho = len(section.times), section.correlation, section.random_correlation
    if (np.diff(section.times) <= 0).any():
        raise InputError(f"data.times must rise from visit to visit, unlike {section.times}.")
    if section.autocorrelation is not None:
        if correlation != 0:
            raise InputError("Give data.correlation or data.autocorrelation, not both.")
        correlation = decaying(count, section.autocorrelation)
    cov, lines = (
        covariance(count, section.sd, correlation),
        np.vander(np.array(section.times, float), 2, increasing=True),
    )
    first, second = np.append(section.random_sd, 0.0)[:2]
    effects = np.array([[first, 0], [second * rho, second * np.sqrt(1 - rho**2)]])
    names = ("Intercept", "t")[: np.size(section.random_sd)]
    parameters = _means(section, lines), np.float64(section.base), lines, effects, np.linalg.cholesky(cov)
    components = {f"var[id: {name}]": sd**2 for name, sd in zip(names, (first, second), strict=False)}
    components |= {"cor[id: Intercept, t]": rho} if first * second else {}
    components = components | {"var[Residual]": cov[0, 0]} if (cov == cov[0, 0] * np.eye(count)).all() else {}
    terms = ["Intercept", "t", "arm", "t:arm", *(f"effect[{j + 1}]" for j in range(count))]
    trial = Trial(
        terms=(*terms, *components),
        response=FIRST + count - 1,
        predictors=(),
        hidden=(FIRST + count, FIRST + count + 1),
        times=tuple(map(float, section.times)),
        effects=names,
        inert=tuple(name for name, size in (("base", section.base), ("b0", first), ("b1", second)) if not size),
    )
    true = (trial.contrasts * parameters[0]).sum((1, 2))
    true[np.abs(true) < 1e-13 * np.abs(trial.contrasts * parameters[0]).sum((1, 2))] = 0
    truth = {term: float(value) for term, value in (dict(zip(terms, true, strict=True)) | components).items()}
    columns = ["arm", "base", *(f"y{j + 1}" for j in range(count)), "b0", "b1"]
    identity = {"model": "longitudinal", "n": section.n, "values": [a.tolist() for a in parameters]}
    truth |= section.truth
    return Source(
        _Generate(section.n), parameters, section.n, columns, None, truth, identity, section.model_dump(), targets=trial
    )
