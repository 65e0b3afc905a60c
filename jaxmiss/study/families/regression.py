"""The regression data model: covariates of mixed types, and a response that follows a formula.

The covariates are correlated standard normals, and those with `levels` are cut into equally likely codes. The
response is the last column. With `cluster_size`, consecutive rows share a random intercept in every column.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from pydantic import Field

from jaxmiss.errors import InputError, check_choice, listing
from jaxmiss.kernels.estimands import Estimates
from jaxmiss.kernels.missing.chained.plan import Column
from jaxmiss.kernels.mixed import model as mixed
from jaxmiss.kernels.mixed.fitting import BATCH_TOLERANCE, fit_lmm
from jaxmiss.kernels.mixed.inference import wald_inference
from jaxmiss.kernels.numerics import linalg, random
from jaxmiss.kernels.regression.exact import fit_exact
from jaxmiss.kernels.regression.model import Data, Model
from jaxmiss.study import schema
from jaxmiss.study.method import Targets
from jaxmiss.study.source import Source, column_names, covariance
from jaxmiss.tables.formula.model_frame import Binder, Coder, Formula, bind, independent

TYPICAL_ROWS = 10_000


class RegressionData(schema.Data):
    n: schema.Rows
    columns: schema.Names
    formula: str
    beta: list[schema.Number]
    family: Literal["linear", "logistic"] = "linear"
    sd: schema.Positive = 1.0
    correlation: float | list[list[float]] = 0.0
    levels: dict[str, Annotated[int, Field(ge=2, le=20)]] = Field(default_factory=dict)
    ordered: list[str] = Field(default_factory=list)
    cluster_size: Annotated[int, Field(ge=2)] | None = None
    icc: Annotated[float, Field(ge=0, lt=1)] = 0.0


class Terms:
    """A formula in the `covariates` and y, bound to a typical sample."""

    def __init__(self, text: str, covariates: tuple[str, ...], levels: tuple[int, ...]) -> None:
        rng = np.random.default_rng(0)
        frame = pd.DataFrame(
            {
                name: pd.Categorical(rng.integers(count, size=TYPICAL_ROWS)) if count else rng.normal(size=TYPICAL_ROWS)
                for name, count in zip((*covariates, "y"), (*levels, 0), strict=True)
            }
        )
        formula = Formula(text, frame)
        coder = Coder(frame, list(covariates))
        binder = Binder(coder, coder(frame, list(covariates)), frame.dtypes)
        self._design, columns = bind(formula, binder)
        self._covariates, self._state, self.names = covariates, binder.state, tuple(c.name for c in columns)
        matrix = self._design.matrix(binder.columns, TYPICAL_ROWS, self._state)
        if formula.response_text != "y" or not independent(matrix).all():
            raise InputError(f"data.formula must model y, without aliased terms, unlike {text!r}.")
        self.used = [covariates.index(name) for name in formula.covariates]
        self.beside_constant = independent(np.vstack([np.ones(TYPICAL_ROWS), matrix]))

    def matrix(self, column: Column) -> Array:
        values = {name: column(j) for j, name in enumerate(self._covariates)}
        return self._design.matrix(values, len(column(0)), self._state, jnp)

    def __call__(self, x: Array, codes: Array, fixed: Array, state: Any) -> Array:
        """As the regression kernels' design, of complete covariates."""
        return self.matrix(fixed.__getitem__)


_terms = lru_cache(maxsize=256)(Terms)


@dataclass(frozen=True, kw_only=True)
class Regression(Targets):
    """The terms are the formula's coefficients."""

    family: ClassVar[str] = "regression"
    formula: Terms
    linear: bool
    levels: tuple[int, ...]  # of every column; 0 for a number
    ordered: tuple[int, ...]
    cluster_size: int | None

    @property
    def featured(self) -> list[str]:
        return list(self.terms[-4:])

    def analyse(self, x: Array) -> Estimates:
        """The formula on the rows that have its columns; in clusters, with a random intercept."""
        weight = 1.0 - jnp.isnan(x[:, np.array([*self.formula.used, self.response])]).any(1)
        *_, y = columns = jnp.nan_to_num(x.T)
        if self.cluster_size is None:
            none = columns[:0]
            fit = fit_exact(Model(self.formula, self.linear), Data(y, weight, none, none.astype(int), none, columns))
            return Estimates(fit.beta, jnp.sqrt(jnp.diagonal(fit.cov)), jnp.full(len(fit.beta), fit.df), fit.status)
        arrays = self.formula.matrix(columns.__getitem__), y, weight, jnp.ones_like(columns[:1])
        design, y, weight, ones = (a.reshape(*a.shape[:-1], -1, self.cluster_size).mT for a in arrays)
        model, rows = mixed.Model((mixed.Term(1),)), mixed.Rows(design, y, weight, (ones,), (None,))
        clustered = fit_lmm(model, rows, tolerance=BATCH_TOLERANCE)
        error, df = wald_inference(model, rows, clustered, jnp.eye(len(design)), "satterthwaite")
        return Estimates(clustered.beta, error, df, clustered.status)


@dataclass(frozen=True)
class _Generate:
    n: int
    targets: Regression

    def __call__(self, key: Array, parameters: tuple[Array, ...]) -> Array:
        (factor, beta, sd, icc), targets = parameters, self.targets
        size = targets.cluster_size or self.n
        normals, shared = jnp.split(random.normal(key, (len(factor) + 1, self.n + self.n // size)), [self.n], 1)
        normals = jnp.sqrt(1 - icc) * normals + jnp.sqrt(icc) * jnp.repeat(shared, size, 1)
        x, counts = linalg.transform(factor, normals[1:]), np.array(targets.levels[:-1])[:, None]
        x = jnp.where(counts > 0, jnp.minimum(jnp.floor(counts * jax.scipy.special.ndtr(x)), counts - 1), x)
        eta = beta @ targets.formula.matrix(x.__getitem__)
        y = eta + sd * normals[0] if targets.linear else jax.scipy.special.ndtr(normals[0]) < jax.nn.sigmoid(eta)
        return jnp.vstack([x, y]).T


def regression(values: dict[str, Any]) -> Source:
    section = schema.parse(RegressionData, values, "data.")
    columns, linear = column_names([*section.columns, "y"], len(section.columns) + 1), section.family == "linear"
    for name in section.levels:
        check_choice("column in data.levels", name, section.columns)
    for name in section.ordered:
        check_choice("column in data.ordered", name, section.levels)
    size = section.cluster_size
    if (size is None and section.icc) or (size is not None and (section.n % size or section.n == size or not linear)):
        raise InputError("Clusters need the linear family, and a data.cluster_size that divides n into several.")
    levels = tuple(section.levels.get(name, 0) for name in section.columns)
    formula = _terms(section.formula, tuple(section.columns), levels)
    if len(section.beta) != len(formula.names):
        raise InputError(f"data.beta needs {len(formula.names)} values, for {listing(formula.names, 30)}.")
    targets = Regression(
        terms=formula.names,
        response=len(levels),
        predictors=tuple(range(len(levels))),
        formula=formula,
        linear=linear,
        levels=(*levels, 0 if linear else 2),
        ordered=tuple(map(columns.index, section.ordered)),
        cluster_size=size,
    )
    factor = np.linalg.cholesky(covariance(len(levels), 1.0, section.correlation))
    parameters = factor, np.array(section.beta, float), np.float64(section.sd), np.float64(section.icc)
    truth = dict(zip(formula.names, map(float, section.beta), strict=True)) | section.truth
    identity, generate = section.model_dump(exclude={"truth"}), _Generate(section.n, targets)
    return Source(
        generate, parameters, section.n, columns, None, truth, identity, section.model_dump(), targets=targets
    )
