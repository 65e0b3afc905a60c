"""What a study estimates from multivariate data: moments with a linear regression, or a logistic one."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.kernels.missing.deletion import Moments, correlation, listwise
from jaxmiss.kernels.missing.pooling import pool
from jaxmiss.kernels.numerics import linalg, links
from jaxmiss.kernels.numerics.links import Link
from jaxmiss.kernels.numerics.status import Status, require
from jaxmiss.kernels.regression.exact import fit_exact
from jaxmiss.kernels.regression.model import Data, Model, RegressionFit, main_effects


class Estimates(NamedTuple):
    """One method's answer on one data set. All but the status have one entry per term."""

    estimate: Array
    std_error: Array | None
    df: Array | float
    status: Array
    draws: Array | None = None  # (terms, draws) from a posterior, whose quantiles are then the interval


@dataclass(frozen=True)
class Estimands:
    """The terms for p columns and the regression of `response` on `predictors`, if there are any."""

    p: int
    response: int
    predictors: tuple[int, ...]

    def names(self, columns: list[str]) -> list[str]:
        names = [f"{kind}[{column}]" for kind in ("mean", "var") for column in columns]
        names += [f"cor[{columns[i]},{columns[j]}]" for i, j in zip(*self._pairs, strict=True)]
        return names + (["Intercept"] + [columns[j] for j in self.predictors] if self.predictors else [])

    @property
    def links(self) -> np.ndarray:
        counts = [self.p, self.p, len(self._pairs[0]), len(self.predictors) + bool(self.predictors)]
        return np.repeat([Link.IDENTITY, Link.LOG, Link.FISHER_Z, Link.IDENTITY], counts)

    @property
    def _pairs(self) -> tuple[np.ndarray, ...]:
        return np.triu_indices(self.p, 1)

    def _regression(self, mean: Array, cov: Array) -> tuple[Array, Array, Array]:
        """The coefficients, the residual variance and the predictors' precision. NaN if they are collinear."""
        x = np.array(self.predictors)
        sd = jnp.sqrt(jnp.diagonal(cov))[x]
        inverse, _ = linalg.inverse(correlation(cov)[np.ix_(x, x)])
        precision = jnp.where(jnp.abs(inverse).max() < 1e11, inverse, jnp.nan) / jnp.outer(sd, sd)
        slopes = linalg.apply(precision, cov[x, self.response])
        intercept = mean[self.response] - (slopes * mean[x]).sum()
        residual = cov[self.response, self.response] - (slopes * cov[x, self.response]).sum()
        return jnp.concatenate([intercept[None], slopes]), residual, precision

    def values(self, mean: Array, cov: Array, cor: Array | None = None) -> Array:
        """The terms' values for a mean and a covariance."""
        parts = [mean, jnp.diagonal(cov), (correlation(cov) if cor is None else cor)[self._pairs]]
        return jnp.concatenate(parts + ([self._regression(mean, cov)[0]] if self.predictors else []))

    def classical(self, moments: Moments) -> Estimates:
        """The usual complete-data inference: t intervals, log variances, Fisher's z and least squares."""
        mean, cov, cor, count, status = moments
        n, variance, pairs = jnp.diagonal(count).astype(float), jnp.diagonal(cov), count[self._pairs]
        fisher = jnp.where(pairs > 3, (1 - cor[self._pairs] ** 2) / jnp.sqrt(pairs - 3.0), jnp.nan)
        errors = [jnp.sqrt(variance / n), variance * jnp.sqrt(2 / (n - 1)), fisher]
        df = [n - 1, jnp.full(self.p + len(pairs), jnp.inf)]
        if self.predictors:
            x, used = np.array(self.predictors), np.array([self.response, *self.predictors])
            _, residual, precision = self._regression(mean, cov)
            rows = count[np.ix_(used, used)].min().astype(float)
            spare = jnp.where(rows > len(used), rows - len(used), jnp.nan)
            leverage = (rows - 1) / rows + (mean[x] * linalg.apply(precision, mean[x])).sum()
            errors.append(jnp.sqrt(residual / spare * jnp.concatenate([leverage[None], jnp.diagonal(precision)])))
            df.append(jnp.full(len(used), spare))
        return Estimates(self.values(mean, cov, cor), jnp.concatenate(errors), jnp.concatenate(df), status)

    def analyse(self, x: Array) -> Estimates:
        """The complete-data analysis, of those rows of `x` that are complete."""
        return self.classical(listwise(x))

    def delta(self, mean: Array, cov: Array, cov_params: Array | None, df: Array | float, status: Array) -> Estimates:
        """Inference by the delta method from the covariance of (mean, vech cov)."""
        if cov_params is None:
            return Estimates(self.values(mean, cov), None, df, status)
        packed = jnp.concatenate([mean, linalg.vech(cov)])
        jacobian = jax.jacfwd(lambda v: self.values(v[: self.p], linalg.unvech(v[self.p :], self.p)))(packed)
        return Estimates(self.values(mean, cov), jnp.sqrt((jacobian @ cov_params * jacobian).sum(1)), df, status)


@dataclass(frozen=True)
class Coefficients:
    """The terms of the logistic regression of `response` on all other columns, of which `binary` are 0 or 1."""

    p: int
    response: int
    binary: tuple[int, ...] = ()

    @property
    def predictors(self) -> tuple[int, ...]:
        return tuple(j for j in range(self.p) if j != self.response)

    def names(self, columns: list[str]) -> list[str]:
        return ["Intercept", *(columns[j] for j in self.predictors)]

    @property
    def links(self) -> np.ndarray:
        return np.full(self.p, Link.IDENTITY)

    def problem(self, x: Array, incomplete: tuple[int, ...], ni: bool = False) -> tuple[Model, Data]:
        gappy, binary = (tuple(map(self.predictors.index, group)) for group in (incomplete, self.binary))
        return main_effects(x[:, np.array(self.predictors)], x[:, self.response], gappy, binary, ni=ni)

    @staticmethod
    def wald(fit: RegressionFit) -> Estimates:
        return Estimates(fit.beta, jnp.sqrt(jnp.diagonal(fit.cov)), jnp.inf, fit.status)

    def analyse(self, x: Array) -> Estimates:
        """The complete-data analysis, of those rows of `x` that are complete."""
        model, data = self.problem(jnp.nan_to_num(x), ())
        data = data._replace(weight=1.0 - jnp.isnan(x).any(1), z=data.z[:0])
        fit = fit_exact(model, data)
        return self.wald(
            fit._replace(status=require(jnp.diagonal(fit.cov).min() > 0, Status.NOT_IDENTIFIED, fit.status))
        )

    def accuracy(self, beta: Array, x: Array) -> Array:
        """The share of the complete rows `x` whose response `beta` predicts."""
        return (
            ((beta[0] + x[:, np.array(self.predictors)] @ beta[1:] > 0) == (x[:, self.response] == 1))
            .astype(float)
            .mean()
        )


def pooled(each: Estimates, scales: np.ndarray, status: Array) -> Estimates:
    """Rubin's rules over the leading axis of `each`, on the scales of the intervals."""
    assert each.std_error is not None
    linked, slope = links.forward(each.estimate, scales)
    result = pool(linked, (each.std_error * slope) ** 2, jnp.asarray(each.df)[0])
    estimate = links.backward(result.estimate, scales)
    error = jnp.sqrt(result.total) / links.forward(estimate, scales)[1]
    return Estimates(estimate, error, result.df, jnp.maximum(status, each.status.max()))
