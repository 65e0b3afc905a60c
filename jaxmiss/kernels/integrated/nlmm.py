"""A nonlinear mixed model with one grouping: y ~ N(f, (a^2 + b^2 f^2) / weight), with f = curve(inputs, phi).

Each of the curve's r parameters, or its log, is ``unit * (its columns of x times beta + its effect)``. The grid is
scaled by the expected information, so one node is the Gauss-Newton form of Laplace's approximation, as in lme4.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from jaxmiss.kernels.integrated.curves import Curve
from jaxmiss.kernels.integrated.model import Model, Moments, per_stack
from jaxmiss.kernels.mixed.components import Units
from jaxmiss.kernels.numerics import linalg, random
from jaxmiss.kernels.numerics.optimize import Curvature, newton
from jaxmiss.kernels.numerics.quadrature import Integrand, Rule, adapt, log_integrals
from jaxmiss.kernels.numerics.sums import take

ERRORS = {"additive": (0,), "proportional": (1,), "combined": (0, 1)}  # which of a and b each has


class Rows(NamedTuple):
    """S stacks of L rows. Padding repeats rows at which the curve is finite."""

    x: Any  # (p, L, S): each parameter's columns, orthonormal in the mean; (p, 1, S) if none varies within a stack
    inputs: Any  # (inputs, L, S)
    y: Any  # (L, S)
    weight: Any  # (L, S): the residual's relative precision; zero for a gap or padding
    owner: Any = None  # (S,): each stack's group
    unit: Any = None  # (r,), and
    noise: Any = None  # (2,): the units of a and b; `prepare` sets both


@dataclass(frozen=True, kw_only=True)
class NLMM(Model, Integrand):
    """`fixed` and `random` hold the parameter that each coefficient, and each effect, belongs to.

    As an `Integrand`, its local parameters are the fixed part of phi (r, L or 1, S), F (q, q, S) and (a^2, b^2) (2, S).
    """

    differenced = True  # an exact Hessian needs the curve's third derivatives, which triple the time to compile
    curve: Curve
    logged: tuple[bool, ...]
    fixed: tuple[int, ...]
    random: tuple[int, ...]
    error: str = "additive"

    @property
    def extras(self) -> tuple[bool, ...]:
        """A single error's standard deviation is held as its log."""
        return (self.error == "combined",) * len(ERRORS[self.error])

    def dispersions(self, extras: Array, unit: Array) -> Array:
        return (unit[np.array(ERRORS[self.error])] * (extras if self.error == "combined" else jnp.exp(extras))) ** 2

    def units(self, rows: Rows, xp: Any = jnp) -> Units:
        each = np.split(np.array(self.random, int), np.cumsum(self.terms))[:-1]
        return Units(tuple(xp.diag(rows.unit[own]) for own in each), rows.noise)

    def belongs(self) -> np.ndarray:
        """(r, p)"""
        return 1.0 * (np.arange(len(self.logged))[:, None] == self.fixed)

    def local(self, x: Array, rows: Rows) -> tuple[Array, Array, Array]:
        beta, factors, extras = self.split(x)
        factor = rows.unit[np.array(self.random, int), None] * block_diag(*factors or [jnp.zeros((0, 0))])
        phi, stacks = jnp.tensordot(rows.unit[:, None] * self.belongs() * beta, rows.x, 1), rows.y.shape[1]
        return phi, per_stack(factor, stacks), per_stack(self.dispersions(extras, rows.noise), stacks)

    def mean(self, phi: Array, inputs: Array, effects: Any = ()) -> Array:
        """f, where `effects` are added to the random ones among `phi`."""
        shifts = dict(zip(self.random, effects, strict=False))
        values = [own + shifts[j] if j in shifts else own for j, own in enumerate(phi)]
        return self.curve(inputs, [jnp.exp(v) if log else v for v, log in zip(values, self.logged, strict=True)])

    def _noise(self, f: Array, variances: Array, rows: Rows) -> tuple[Array, Array]:
        """The variance at a weight of one, and the expected information about f."""
        a = 0.0 if self.error == "proportional" else variances[0]
        if self.error == "additive":
            return a, rows.weight / a  # type: ignore[return-value]
        variance = jnp.where(rows.weight > 0, a + variances[-1] * f * f, 1.0)
        return variance, rows.weight / variance + (rows.weight > 0) * 2 * (variances[-1] * f / variance) ** 2

    def given(self, local: Any, rows: Rows, u: Array) -> tuple[Array, Array]:
        """The mean and the variance at a weight of one, for each stack's u."""
        f = self.mean(local[0], rows.inputs, linalg.apply(local[1], u) if self.random else ())
        f = jnp.where(rows.weight > 0, f, 0.0)
        return f, self._noise(f, local[2], rows)[0]

    def log_density(self, local: Any, data: Rows, u: Array) -> Array:
        f, variance = self.given(local, data, u)
        if self.error == "additive":
            return (
                -((data.weight * (data.y - f) ** 2).sum(0) / variance + (data.weight > 0).sum(0) * jnp.log(variance))
                / 2
            )
        return -(data.weight * (data.y - f) ** 2 / variance + jnp.log(variance)).sum(0) / 2

    def expected(self, local: Any, data: Rows, u: Array) -> Array:
        def slope(direction: Array) -> tuple[Array, Array]:
            return jax.jvp(lambda u: self.given(local, data, u)[0], (u,), (per_stack(direction, u.shape[1]),))

        f, slopes = jax.vmap(slope, out_axes=(None, 0))(jnp.eye(len(u)))
        return (slopes[:, None] * slopes * self._noise(f, local[2], data)[1]).sum(2)

    def loglik(self, x: Array, rows: Rows, rule: Rule, guess: Array) -> tuple[Array, Array]:
        local, seen = self.local(x, rows), rows.weight > 0
        constant = (jnp.log(jnp.where(seen, rows.weight, 1.0)).sum() - seen.sum() * math.log(2 * math.pi)) / 2
        if not self.terms:
            return constant + self.log_density(local, rows, guess).sum(), guess
        data = rows._replace(x=None)
        at = adapt(self, local, data, guess, rows.owner)
        return constant + log_integrals(self, local, data, at, rule, rows.owner).sum(), at.mode

    def moments(self, x: Array, rows: Rows, u: Array) -> Moments:
        local = self.local(x, rows)
        f, variance = self.given(local, rows, take(u, rows.owner))
        return Moments(f, variance / jnp.where(rows.weight > 0, rows.weight, 1.0), self._noise(f, local[2], rows)[1])

    def draw(self, key: Array, x: Array, rows: Rows) -> Array:
        shape = self.shape(rows)
        u, noise = jnp.split(
            linalg.materialise(random.normal(key, (math.prod(shape) + rows.y.size,))), [math.prod(shape)]
        )
        mean, variance, _ = self.moments(x, rows, u.reshape(shape))
        return mean + jnp.sqrt(variance) * noise.reshape(rows.y.shape)


@partial(jax.jit, static_argnames="model")
def prepare(model: NLMM, rows: Rows, values: Array | None = None) -> tuple[Rows, Array]:
    """The rows with their units, and a start for x.

    It is the curve's own guess, or least squares without random effects from the parameters' `values` (r,). A
    parameter's unit moves the curve by as much as that fit's residuals.
    """
    share, belongs = rows.weight / (rows.weight > 0).sum(), model.belongs()
    polish = values is not None
    if values is None:
        assert model.curve.guess is not None
        values = model.curve.guess(rows.inputs.reshape(len(rows.inputs), -1), rows.y.ravel(), share.ravel())
    values = jnp.where(np.array(model.logged), jnp.log(values), values)
    beta = values[np.array(model.fixed)] * (rows.x * (rows.weight > 0)).sum((1, 2)) / (rows.weight > 0).sum()

    def linearise(beta: Array) -> tuple[Array, Array]:
        phi = jnp.tensordot(belongs * beta, rows.x, 1)
        slopes, f = jax.jacfwd(lambda v: (model.mean(phi + v[:, None, None], rows.inputs),) * 2, has_aux=True)(
            0 * values
        )
        return f, jnp.moveaxis(slopes, -1, 0)

    def evaluate(beta: Array) -> Curvature:
        f, slopes = linearise(beta)
        columns, residual = (slopes[np.array(model.fixed)] * rows.x).reshape(len(beta), -1), (rows.y - f).ravel()
        variance = share.ravel() @ residual**2
        scaled = columns * share.ravel() / variance
        gram = scaled @ columns.T
        return Curvature(-jnp.log(variance) / 2, scaled @ residual, gram, jnp.diag(jnp.diagonal(gram) + 1e-200))

    if polish:
        beta = newton(evaluate, beta, tolerance=1e-5, max_evaluations=60).x
    f, slopes = linearise(beta)
    spread, size = jnp.sqrt((share * (rows.y - f) ** 2).sum()), jnp.sqrt((share * f * f).sum())
    unit = spread / jnp.sqrt((share * slopes * slopes).sum((1, 2)))
    unit = jnp.minimum(jnp.where(jnp.isfinite(unit), unit, 1.0), np.where(model.logged, 1.0, np.inf))
    rest = np.r_[0.7 * model.covariance.start / np.sqrt(max(len(model.random), 1)), np.where(model.extras, 0.5, -0.3)]
    start = jnp.append(beta / unit[np.array(model.fixed)], rest)
    return rows._replace(unit=unit, noise=jnp.stack([spread, spread / size])), start
