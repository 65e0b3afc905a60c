"""The covariance of a subject's residuals, with the meanings that R's mmrm gives these names.

Each arm's parameters are its variances and then its correlations; for ``us``, its covariances; and for ``sp_exp``,
the logarithm of the correlation's rate of decay. Where they make no covariance matrix, the result is NaN.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.kernels.numerics import linalg

BY_VISIT = ("us", "csh", "ar1h", "toeph", "adh")


@dataclass(frozen=True)
class Residual:
    """`positions` are the visits' places in their sequence, whose differences are the lags. ``sp_exp`` has none."""

    kind: str
    positions: tuple[int, ...] = ()
    arms: int = 1

    @property
    def family(self) -> str:
        return self.kind.removesuffix("h")

    @property
    def variances(self) -> int:
        return len(self.positions) if self.kind in BY_VISIT else 1

    @property
    def lags(self) -> np.ndarray:
        return np.abs(np.subtract.outer(self.positions, self.positions))

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """For each correlation parameter, the first two visits that have it."""
        visits = range(len(self.positions))
        if self.family == "toep":
            first = np.unique(self.lags, return_index=True)[1][1:]
            return [divmod(int(cell), len(visits)) for cell in first]
        if self.family == "ad":
            return [(j - 1, j) for j in visits[1:]]
        return [(i, j) for i in visits for j in visits[i + 1 :]] if self.kind == "us" else [(0, 1)]

    @property
    def start(self) -> np.ndarray:
        """(arms, parameters): unit variances and no correlation, or a half per unit of time."""
        rest = np.full(len(self.pairs), np.log(np.log(2)) if self.kind == "sp_exp" else 0.0)
        return np.tile(np.r_[np.ones(self.variances), rest], (self.arms, 1))

    def _table(self, parameters: Array) -> Array:
        """One arm's matrix over all visits."""
        count, variance, rho = len(self.positions), parameters[: self.variances], parameters[self.variances :]
        if self.kind == "us":
            index, upper = np.diag(np.arange(count)), np.triu_indices(count, 1)
            index[upper] = index.T[upper] = count + np.arange(len(rho))
            return parameters[index]
        if self.family == "cs":
            correlation = jnp.where(np.eye(count, dtype=bool), 1.0, rho[0])
        elif self.family == "toep":
            correlation = jnp.append(1.0, rho)[np.unique(self.lags, return_inverse=True)[1].reshape(count, count)]
        elif self.family == "ar1":
            correlation = _products(jnp.broadcast_to(rho, (self.lags.max(), 1)))[self.lags, 0]
        else:
            later = np.arange(count - 1)[:, None] >= np.arange(count)
            lower = jnp.tril(_products(jnp.where(later, rho[:, None], 1.0)), -1)
            correlation = lower + lower.T + np.eye(count)
        return correlation * (variance[0] if self.variances == 1 else jnp.sqrt(variance[:, None] * variance))

    def valid(self, parameters: Array) -> Array:
        """Whether every arm's matrix is positive definite."""
        positive = (parameters[:, : self.variances] > 0).all()
        if self.family in ("ar1", "ad"):
            return positive & (jnp.abs(parameters[:, self.variances :]) < 1).all()
        if self.kind == "sp_exp":
            return positive
        return positive & jnp.isfinite(jax.vmap(lambda p: linalg.inverse(self._table(p))[1])(parameters)).all()

    def cov(self, parameters: Array, visit: Array | None, arm: Array | None) -> Array:
        """(L, L, arms) over all visits; or (L, L, S) for subjects with the visits or times (L, S) and `arm` (S,)."""
        if visit is None:
            return jax.vmap(self._table, out_axes=2)(parameters)
        return self.between(parameters, visit[:, None], visit, jnp.zeros(1, int) if arm is None else arm)

    def between(self, parameters: Array, first: Array, second: Array, arm: Array) -> Array:
        """The covariances between the visits or times `first` and `second`, which broadcast with `arm`."""
        if self.kind == "sp_exp":
            return parameters[arm, 0] * jnp.exp(-jnp.exp(parameters[arm, 1]) * jnp.abs(first - second))
        return jax.vmap(self._table)(parameters)[arm, first, second]

    def components(self, parameters: Array) -> tuple[Array, Array]:
        """Each arm's variances and correlations. That of ``sp_exp`` is at a unit of time."""
        variance, rho = parameters[:, : self.variances], parameters[:, self.variances :]
        if self.kind == "us":
            first, second = np.transpose(self.pairs)
            rho = rho / jnp.sqrt(variance[:, first] * variance[:, second])
        return variance, jnp.exp(-jnp.exp(rho)) if self.kind == "sp_exp" else rho


def _products(factors: Array) -> Array:
    """The products of the first 0, 1, ... rows. A loop, since derivatives of ``cumprod`` compile slowly."""
    ones = jnp.ones(factors.shape[1])
    return jnp.vstack([ones, jax.lax.scan(lambda total, row: (total * row,) * 2, ones, factors)[1]])
