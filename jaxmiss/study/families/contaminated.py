"""The contaminated data model: a linear regression, perhaps in groups, some of whose errors are outliers."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from jaxmiss.errors import InputError, listing
from jaxmiss.kernels.estimands import Estimands, Estimates
from jaxmiss.kernels.missing.deletion import listwise
from jaxmiss.kernels.numerics import linalg, random
from jaxmiss.kernels.numerics.links import Link
from jaxmiss.models.gaps import mechanism
from jaxmiss.study import schema
from jaxmiss.study.method import Targets
from jaxmiss.study.source import Source, column_names, covariance, decaying

Share = Annotated[float, Field(ge=0, lt=1)]
GROUP_SD = "sd[group: Intercept]"
SCORED_GROUPS = 20


class ContaminatedData(schema.Section):
    model: str
    n: schema.Rows
    beta: Annotated[list[schema.Number], Field(min_length=2, max_length=schema.MAX_COLUMNS - 2)]
    sigma: schema.Positive = 1.0
    correlation: float | list[list[float]] = 0.0
    decay: Annotated[float, Field(gt=-1, lt=1)] = 0.0
    outliers: Share = 0.0
    shift: Annotated[float, Field(ge=-1e100, le=1e100)] = 10.0
    leverage: Share = 0.0
    leverage_shift: schema.Number = 5.0
    groups: Annotated[int, Field(ge=2)] | None = None
    group_sd: Annotated[float, Field(ge=0, le=1e30)] = 1.0
    columns: schema.Names | None = None


@dataclass(frozen=True, kw_only=True)
class Contaminated(Targets):
    """The terms are the coefficients and sigma."""

    family: ClassVar[str] = "contaminated"
    groups: int = 0

    @property
    def links(self) -> np.ndarray:
        return np.where(np.isin(self.terms, ["sigma", GROUP_SD]), Link.LOG, Link.IDENTITY)

    @property
    def featured(self) -> list[str]:
        return [*self.terms[:2], "sigma"]

    def analyse(self, x: Array) -> Estimates:
        """Least squares."""
        moments, k = listwise(x), self.response + 1
        fit = Estimands(k, self.response, self.predictors).classical(moments)
        assert fit.std_error is not None
        beta, df, n = fit.estimate[-k:], jnp.asarray(fit.df)[-k:], moments.counts[0, 0]
        sigma = jnp.sqrt((moments.cov[-1, -1] - beta[1:] @ moments.cov[-1, :-1]) * (n - 1) / df[0])
        errors = jnp.append(fit.std_error[-k:], sigma / jnp.sqrt(2 * df[0]))
        return Estimates(jnp.append(beta, sigma), errors, jnp.append(df, jnp.inf), fit.status)

    def gaps(self, columns: list[str], missing: schema.Missing) -> tuple[mechanism.Mechanism, bool]:
        """Gaps fall in the covariates and the response, and by default only those drive them."""
        own = columns[: self.response + 1]
        if not set(missing.columns or []).isdisjoint(columns[len(own) :]):
            raise InputError(f"only {listing(own)} can have gaps.")
        if not np.any(missing.rate):  # so that no method models covariates that are complete
            return super().gaps(columns, schema.Missing(rate=0.0, columns=own[-1:]))
        if self.groups and missing.drivers is None and missing.mechanism in ("mar", "dropout"):
            gappy = missing.columns or own[1:-1] or own[:1]
            missing = missing.model_copy(update={"columns": gappy, "drivers": [c for c in own if c not in gappy]})
        return super().gaps(columns, missing)


@dataclass(frozen=True, kw_only=True)
class Grouped(Contaminated):
    """Further terms: the groups' standard deviation, and the error in the effect of each of the first groups."""

    family: ClassVar[str] = "grouped contaminated"


@dataclass(frozen=True)
class _Generate:
    n: int
    groups: int

    def __call__(self, key: Array, parameters: tuple[Array, Array, Array]) -> Array:
        beta, factor, (sigma, outliers, shift, leverage, leverage_shift, group_sd) = parameters
        p, (normal_key, uniform_key) = len(factor), jax.random.split(key)
        normals = random.normal(normal_key, (p + 1 + bool(self.groups), self.n))
        outlying, moved, which = jax.random.uniform(uniform_key, (3, self.n))
        x = linalg.transform(factor, normals[:p])
        y = beta[0] + beta[1:] @ x + sigma * (normals[p] + shift * (outlying < outliers))
        x += leverage_shift * ((moved < leverage) & (jnp.floor(which * p) == np.arange(p)[:, None]))
        if not self.groups:
            return jnp.vstack([x, y]).T
        group = np.arange(self.n) * self.groups // self.n
        effect = group_sd * normals[-1, group]
        return jnp.vstack([x, y + effect, group, effect]).T


def contaminated(values: dict[str, Any]) -> Source:
    section = schema.parse(ContaminatedData, values, "data.")
    p, groups = len(section.beta) - 1, section.groups or 0
    names, others = column_names(section.columns, p), ["y", "group", "effect"][: 3 if groups else 1]
    if taken := set(names) & {*others, "Intercept", "sigma"}:
        raise InputError(f"data.columns cannot hold {listing(sorted(taken))}, which this model uses itself.")
    if section.decay and section.correlation:
        raise InputError("Give data.correlation or data.decay, not both.")
    if not groups and section.group_sd != ContaminatedData.model_fields["group_sd"].default:
        raise InputError("data.group_sd needs data.groups, the number of groups.")
    if 2 * groups > section.n:
        raise InputError(f"data.n counts all rows, so {groups} groups need at least {2 * groups}.")
    cov = covariance(p, 1.0, section.correlation or decaying(p, section.decay))
    numbers = section.model_dump(include={"sigma", "outliers", "shift", "leverage", "leverage_shift", "group_sd"})
    parameters = np.array(section.beta), np.linalg.cholesky(cov), np.array(list(numbers.values()))
    truth = dict(zip(["Intercept", *names], section.beta, strict=True)) | {"sigma": section.sigma}
    if groups:
        truth[GROUP_SD] = section.group_sd
        truth |= {f"effect_error[{g}]": 0.0 for g in range(min(groups, SCORED_GROUPS))}
    targets = (Grouped if groups else Contaminated)(
        terms=tuple(truth), response=p, predictors=tuple(range(p)), hidden=(p + 2,) * bool(groups), groups=groups
    )
    identity = {"model": "contaminated", "n": section.n, "groups": groups, "values": [a.tolist() for a in parameters]}
    resolved = section.model_dump() | {"columns": names}
    generate = _Generate(section.n, groups)
    return Source(generate, parameters, section.n, names + others, None, truth, identity, resolved, targets=targets)
