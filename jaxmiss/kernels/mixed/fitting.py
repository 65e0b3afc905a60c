"""Maximising a linear mixed model's likelihood."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmiss.kernels.mixed import em
from jaxmiss.kernels.mixed.derivatives import Derivatives, Point
from jaxmiss.kernels.mixed.model import Model, Rows
from jaxmiss.kernels.mixed.reduction import Blocks, reduce
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.optimize import Curvature, Maximum, newton
from jaxmiss.kernels.numerics.status import Status, require

METHODS = ("profiled", "newton", "fisher", "em")
BATCH_TOLERANCE = 1e-8  # a ten-thousandth of a standard error
NEGLIGIBLE = 1e-7  # a variance, against that of the mean residual of an average group
LARGEST = 1e6  # a standard deviation, against the residual's


class MixedFit(NamedTuple):
    beta: Array  # (p,)
    cov: Array  # (p, p)
    theta: Array  # (k,)
    variance: Array  # sigma^2
    llf: Array
    slopes: Array  # (k + 1, p, p): the derivatives of `cov` in (phi, log sigma^2)
    observed: Array  # (k + 1, k + 1): the covariance of those, from the observed information
    expected: Array  # and from the expected
    cov_theta: Array  # that of (theta, log sigma^2), from the observed information
    evaluations: Array
    status: Array


def _jacobian(model: Model, theta: Array) -> Array:
    """Of (phi, log sigma^2) in (theta, log sigma^2)."""
    return jnp.pad(model.jacobian(theta), (0, 1)) + np.diag(np.arange(model.k + 1) == model.k)


def in_theta(model: Model, theta: Array, at: Derivatives, scoring: bool = False) -> Curvature:
    """The likelihood in (theta, log sigma^2). With `scoring`, the information in phi is the expected one."""
    jacobian = _jacobian(model, theta)
    expected = jacobian.T @ at.expected @ jacobian
    information = expected if scoring else jacobian.T @ at.observed @ jacobian
    information -= jnp.pad(model.bend(at.gradient), (0, 1))
    # At a variance of zero the expected information in theta vanishes, and the gradient in phi sets the curvature.
    floor = np.append(model.is_factor, False) * jnp.sqrt(jnp.abs(jnp.diagonal(at.expected))) + 1e-3
    metric = expected + jnp.diag(floor)
    return Curvature(at.value, at.gradient @ jacobian, information, metric, at, rounding=at.rounding)


def _scoring_step(model: Model, theta: Array, at: Derivatives) -> Array:
    """Fisher's step in the variances themselves, which lands near the optimum from anywhere, as a step in theta."""
    step = linalg.inverse(at.expected)[0] @ at.gradient
    step = step[:-1] / jnp.maximum(1 + step[-1], 1e-3)
    pieces = []
    for factor, part in zip(model.factors(theta), model.parts, strict=True):
        old = factor @ factor.T
        new = old + linalg.unvech(step[part], len(factor))
        pieces.append(linalg.vech(_nearest_factor(new, 0.03 * jnp.diagonal(factor) ** 2)) - theta[part])
    pieces.insert(len(model.inner), step[model.residual_part])
    return jnp.concatenate(pieces)


def _nearest_factor(matrix: Array, floor: Array) -> Array:
    """The Cholesky factor of a matrix whose pivots are raised to `floor`, and whose correlations stay below one."""
    position = jnp.arange(len(matrix))

    def eliminate(rest: Array, j: Array) -> tuple[Array, Array]:
        bound = jnp.sqrt(jnp.maximum(jnp.diagonal(rest), floor))
        column = jnp.where(position == j, bound, jnp.clip(rest[j] / bound[j], -bound, bound) * (position > j))
        return rest - jnp.outer(column, column), column

    return jax.lax.scan(eliminate, matrix, position)[1].T


def _profiled(full: Curvature) -> Curvature:
    """Without log sigma^2, which is at its best."""

    def reduced(a: Array) -> Array:
        return a[:-1, :-1] - jnp.outer(a[-1, :-1], a[-1, :-1]) / a[-1, -1]

    return full._replace(
        gradient=full.gradient[:-1], information=reduced(full.information), metric=reduced(full.metric)
    )


def runs_away(model: Model, x: Array, *_: Array) -> Array:
    return (jnp.abs(x[: model.k]) > np.where(model.is_factor, LARGEST, LARGEST**2)).any()


def _finish(model: Model, blocks: Blocks, found: Maximum) -> MixedFit:
    theta, at = found.x[: model.k], found.at.extra
    sizes = np.ones(model.k)
    for j, (term, part) in enumerate(zip(model.terms, model.parts, strict=True)):
        sizes[part] = term.groups * (blocks.dense.shape[-1] if j < len(model.inner) else 1)
    closer = theta + found.step[: model.k]
    vanishes = model.is_factor & (closer * closer * blocks.n / sizes < NEGLIGIBLE)
    boundary = (vanishes & model.is_pivot).any()
    scale = jax.lax.rsqrt(jnp.diagonal(at.expected))
    matrices = jnp.stack([in_theta(model, theta, at).information, at.expected * jnp.outer(scale, scale)])
    (cov_theta, expected), logdets = jax.vmap(linalg.inverse)(matrices)
    identified = jnp.isfinite(logdets[1]) & (jnp.diagonal(expected).max() < 1e10)
    if model.residual is not None and model.residual.kind == "sp_exp":
        boundary |= (scale[model.residual_part] > 1e3).any()
    status = require(~boundary, Status.BOUNDARY)
    status = require(found.converged & (at.rounding < 1e-2), Status.NOT_CONVERGED, status)
    status = require(identified & ~runs_away(model, theta), Status.NOT_IDENTIFIED, status)
    jacobian = _jacobian(model, theta)
    return MixedFit(
        at.beta,
        at.cov,
        jnp.where(vanishes & boundary, 0.0, theta),
        at.variance,
        at.value,
        at.slopes,
        jacobian @ cov_theta @ jacobian.T,
        expected * jnp.outer(scale, scale),
        cov_theta,
        found.evaluations,
        status,
    )


@partial(jax.jit, static_argnames=("model", "method", "max_iterations"))
def fit_lmm(
    model: Model,
    rows: Rows,
    reml: ArrayLike = True,
    start: Array | None = None,
    tolerance: ArrayLike = 1e-10,
    *,
    method: str = "profiled",
    max_iterations: int = 200,
) -> MixedFit:
    """Fit by REML or ML, from theta = `start`, until the squared Newton step in standard errors is below `tolerance`.

    ``"profiled"`` takes a few scoring steps and then Newton's, with sigma^2 profiled out. ``"newton"`` and
    ``"fisher"`` take only their own steps, in sigma^2 too. ``"em"`` treats the effects and residuals as missing data.
    """
    blocks, k = reduce(model, rows), model.k
    x = jnp.asarray(model.start) if start is None else start

    def evaluate(x: Array) -> Curvature:
        at = Point(model, rows, blocks, x[:k]).derivatives(reml, None if method == "profiled" else jnp.exp(x[k]))
        full = in_theta(model, x[:k], at, method == "fisher")
        return _profiled(full)._replace(leap=_scoring_step(model, x, at)) if method == "profiled" else full

    limits = {"tolerance": tolerance, "max_evaluations": max_iterations}
    if method != "profiled":
        x = jnp.append(x, jnp.log(Point(model, rows, blocks, x).solution.rss / blocks.n))
    if method == "em":
        # EM creeps toward a variance of zero, so one look at the Newton step judges how near it has come.
        x, steps = em.iterate(model, rows, blocks, reml, x, max_iterations)
        limits = {"tolerance": 1e-6, "max_evaluations": 1}
    found = newton(evaluate, x, partial(runs_away, model), damping=0.0, **limits)  # type: ignore[arg-type]
    return _finish(model, blocks, found._replace(evaluations=steps) if method == "em" else found)
