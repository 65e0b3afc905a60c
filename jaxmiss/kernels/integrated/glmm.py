"""A generalised linear mixed model with one grouping, or none: eta = offset + x'beta + z'F u."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from jaxmiss.kernels.integrated.families import Family, Logit
from jaxmiss.kernels.integrated.model import Model, Moments, per_stack
from jaxmiss.kernels.numerics import linalg, random
from jaxmiss.kernels.numerics.quadrature import Integrand, Rule, adapt, log_integrals
from jaxmiss.kernels.numerics.sums import take

START_SD = 0.7


class Rows(NamedTuple):
    """S stacks of L rows, all finite, with columns of moderate size that are far from collinear."""

    x: Any  # (p, L, S)
    z: Any  # (effects, L, S), term by term
    y: Any  # (L, S): successes, or counts
    weight: Any  # (L, S): multiplies the row's log density; zero for a gap or padding
    trials: Any = 1.0  # (L, S)
    offset: Any = 0.0  # (L, S)
    owner: Any = None  # (S,): each stack's group
    outer: Any = None  # where the effects of further groupings lie; see `crossed`


@dataclass(frozen=True)
class _Response(Integrand):
    """Its local parameters are the fixed part of eta (L, S), F (q, q, S) and the dispersion (S,)."""

    family: Family

    def _arguments(self, local: Any, rows: Rows, u: Array) -> tuple[Any, ...]:
        fixed, factor, alpha = local
        return fixed + linalg.apply(rows.z[None], linalg.apply(factor, u)[:, None])[0], rows.y, rows.trials, alpha

    def log_density(self, local: Any, data: Rows, u: Array) -> Array:
        return (data.weight * self.family.log_density(*self._arguments(local, data, u))).sum(0)

    def score(self, local: Any, data: Rows, u: Array) -> Array:
        first = data.weight * self.family.slopes(*self._arguments(local, data, u))[0]
        return linalg.apply(local[1].swapaxes(0, 1), (data.z * first).sum(1))

    def information(self, local: Any, data: Rows, u: Array) -> Array:
        second = data.weight * self.family.slopes(*self._arguments(local, data, u))[1]
        gram = (data.z[:, None] * data.z * second).sum(2)
        return linalg.product(local[1].swapaxes(0, 1), linalg.product(gram, local[1]))


@dataclass(frozen=True, kw_only=True)
class GLMM(Model):
    """`binary` says that every row is one trial, which is quicker to draw."""

    concave = True
    family: Family = Logit()  # noqa: RUF009 (it is frozen)
    binary: bool = False

    @property
    def extras(self) -> tuple[bool, ...]:
        return (True,) * self.family.dispersed

    def parts(self, x: Array, rows: Rows) -> tuple[Array, Array, Any]:
        """The fixed part of eta, the terms' factors as one matrix, and the dispersion."""
        beta, factors, extras = self.split(x)
        factor = block_diag(*factors) if factors else jnp.zeros((0, 0))
        return rows.offset + jnp.tensordot(beta, rows.x, 1), factor, (extras * extras).sum()

    def spherical(self, rows: Rows, u: Array) -> Array:
        """Each row's u, as (effects, L or 1, S)."""
        return take(u, rows.owner)[:, None]

    def predictor(self, x: Array, rows: Rows, u: Array) -> tuple[Array, Any]:
        """eta and the dispersion."""
        fixed, factor, alpha = self.parts(x, rows)
        return fixed + (rows.z * jnp.tensordot(factor, self.spherical(rows, u), 1)).sum(0), alpha

    def integral(
        self, fixed: Array, factor: Array, alpha: Array, rows: Rows, rule: Rule, guess: Array
    ) -> tuple[Array, Array]:
        integrand, stacks = _Response(self.family), rows.y.shape[1]
        if not self.terms:
            return (rows.weight * self.family.log_density(fixed, rows.y, rows.trials, alpha)).sum(), guess
        local = fixed, per_stack(factor, stacks), per_stack(alpha, stacks) if self.family.dispersed else None
        at = adapt(integrand, local, rows, guess, rows.owner)
        return log_integrals(integrand, local, rows, at, rule, rows.owner).sum(), at.mode

    def loglik(self, x: Array, rows: Rows, rule: Rule, guess: Array) -> tuple[Array, Array]:
        """Without the term in y alone."""
        fixed, factor, alpha = self.parts(x, rows)
        value, u = self.integral(fixed, factor, alpha, rows._replace(x=None), rule, guess)
        return value + (rows.weight * self.family.rest(rows.y, alpha)).sum(), u

    def start(self, rows: Rows) -> Array:
        """One step of reweighted least squares from each row's own best eta, and moderate variances."""
        eta, columns = self.family.guess(rows.y, rows.trials), rows.x.reshape(len(rows.x), -1)
        first, second = self.family.slopes(eta, rows.y, rows.trials, 0.0)
        # Beside a random effect, no row is worth much more than a unit of information.
        weight = rows.weight * second / (1 + second)
        working = weight * (eta - rows.offset + first / second)
        gram = (columns * weight.ravel()) @ columns.T + 1e-9 * np.eye(len(columns))
        spreads = np.r_[self.covariance.start / np.sqrt(max(self.terms, default=1)), self.extras]
        return jnp.append(linalg.inverse(gram)[0] @ (columns @ working.ravel()), START_SD * spreads)

    def runs_away(self, rows: Rows, step: Array) -> Array:
        return (jnp.abs(step[: len(rows.x)]) * jnp.abs(rows.x).max((1, 2))).sum() > 0.1

    def moments(self, x: Array, rows: Rows, u: Array) -> Moments:
        eta, alpha = self.predictor(x, rows, u)
        mean, information = self.family.mean(eta), self.family.slopes(eta, rows.y, rows.trials, alpha)[1]
        return Moments(rows.trials * mean, rows.trials * self.family.variance(mean, alpha), information)

    def draw(self, key: Array, x: Array, rows: Rows) -> Array:
        effects, responses = jax.random.split(key)
        eta, alpha = self.predictor(x, rows, linalg.materialise(random.normal(effects, self.shape(rows))))
        return self.family.draw(responses, eta, None if self.binary else rows.trials, alpha)
