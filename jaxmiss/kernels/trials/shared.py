"""A shared-parameter model: a linear mixed model whose random effects b also move the hazard of dropping out.

    y = X beta + Z b + e,        logit P(leave at visit j | still there) = alpha_j + w_j' eta + s,
    s = sum_k gamma_k b_k / sd(b_k).

Given y, the effects are normal, and so is s. A subject's likelihood is therefore the mixed model's density of y times
an integral over s alone, however many effects there are.

With b = F u for standard normal u, s = a' u. If every gamma is estimated, the search is in a, which stays regular
when a variance vanishes or a correlation reaches one.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmiss.kernels.mixed.components import Units, components
from jaxmiss.kernels.mixed.model import Model
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.gaussian import LOG_2PI
from jaxmiss.kernels.numerics.optimize import Curvature, bfgs, by_differences, newton
from jaxmiss.kernels.numerics.quadrature import Integrand, Rule, adapt, log_integrals
from jaxmiss.kernels.numerics.status import Status, require

NODES = 9
STRONGEST = 15.0  # an association at which dropout is all but a function of the effects
FARTHEST = 10.0  # log odds beyond which a weak penalty holds back the hazard of a group where nobody leaves
STEP = 1e-6  # of the differences of the exact gradient that make the Hessian


class Subjects(NamedTuple):
    """N subjects at L visits, with columns of moderate size. Padding is neither seen nor at risk."""

    x: Any  # (p, L, N), finite, as all are
    z: Any  # (q, L, N): the terms' effects, one after the other
    y: Any  # (L, N)
    seen: Any  # (L, N)
    w: Any  # (h, L, N): the hazard's covariates, without a constant
    at_risk: Any  # (L, N): up to the visit of leaving
    leaves: Any  # (L, N): that visit, which is the first after the last outcome


class SharedFit(NamedTuple):
    """`x` is (beta, the Cholesky factors of the effects' covariance, log sigma^2, alpha, eta, gamma or a)."""

    x: Array
    cov: Array  # zero for what is not `free`
    free: Array  # false for a fixed association, and for the hazard at a visit where nobody leaves
    components: Array  # the variances and correlations
    errors: Array
    association: Array  # gamma
    association_cov: Array
    llf: Array
    evaluations: Array
    status: Array


def risk(seen: Any, real: Any = True) -> tuple[Any, Any]:
    """`at_risk` and `leaves`, in NumPy or JAX, for the subjects that are `real`. An intermittent gap is no dropout,
    and nobody is at risk at a visit where nobody leaves, since the hazard's estimate there is zero.
    """
    visits = np.arange(len(seen))[:, None]
    first = ((visits + 1) * seen).max(0)
    leaves = (visits == first) & real
    return (visits <= first) & real & leaves.any(1)[:, None], leaves


def parts(model: Model, subjects: Subjects) -> list[slice]:
    """Where beta, the factors with log sigma^2, alpha, eta and gamma lie in `SharedFit.x`."""
    stops = np.cumsum([0, len(subjects.x), model.k + 1, len(subjects.y), len(subjects.w), model.q]).tolist()
    return list(map(slice, stops, stops[1:]))


@jax.custom_jvp
def _log_product(odds: Array) -> Array:
    """The sum of log(1 + odds) over the visits, for the price of one logarithm."""
    return jnp.log((1 + odds).prod(0))


_log_product.defjvps(lambda tangent, _, odds: (tangent / (1 + odds)).sum(0))


@dataclass(frozen=True)
class _Hazard(Integrand):
    """`local` is each visit's odds of leaving at the mean of s, and the sd of s. `data` is whether the subject left."""

    def log_density(self, local: Any, data: Any, u: Array) -> Array:
        return data * local[1] * u[0] - _log_product(local[0] * jnp.exp(local[1] * u))

    def _staying(self, local: Any, u: Array) -> Array:
        return 1 / (1 + local[0] * jnp.exp(local[1] * u))

    def score(self, local: Any, data: Any, u: Array) -> Array:
        return local[1] * (data - (1 - self._staying(local, u)).sum(0))[None]

    def information(self, local: Any, data: Any, u: Array) -> Array:
        staying = self._staying(local, u)
        return local[1] ** 2 * (staying * (1 - staying)).sum(0)[None, None]


def _directions(model: Model, units: Units, theta: Array) -> tuple[Array, Array]:
    """Each effect over its sd as a row (q, q) of weights on u, and its share in the variance of an average y."""
    basis = jax.scipy.linalg.block_diag(*units.effects)
    rows = basis @ jax.scipy.linalg.block_diag(*model.factors(theta))
    variances = (rows * rows).sum(1)
    return rows * jax.lax.rsqrt(variances + 1e-300)[:, None], variances / (basis * basis).sum(1)


def _hazard(subjects: Subjects, alpha: Array, eta: Array, loading: Array) -> tuple[Array, Array]:
    """The log odds (L, N) without s, and the penalty on them, which is zero unless they run away."""
    logit = alpha[:, None] + jnp.tensordot(eta, subjects.w, 1)
    excess = subjects.at_risk * jnp.maximum(jnp.abs(logit) - FARTHEST - loading @ loading / 2, 0.0)
    return logit, 1e-4 * (excess * excess).sum()


def loglik(model: Model, subjects: Subjects, units: Units, rule: Rule, direct: ArrayLike, x: Array) -> Array:
    """The joint log-likelihood of the outcomes and the dropout times. If `direct`, x ends in a, and not in gamma."""
    (beta, theta, alpha, eta, gamma), z = (x[part] for part in parts(model, subjects)), subjects.z * subjects.seen
    factors, precision = model.factors(theta), jnp.exp(-theta[-1])
    loading = jnp.where(direct, gamma, gamma @ _directions(model, units, theta)[0])
    factor = jax.scipy.linalg.block_diag(*factors)[..., None]
    residual = subjects.seen * (subjects.y - jnp.tensordot(beta, subjects.x, 1))
    crossed = linalg.product(factor.swapaxes(0, 1), linalg.product((z[:, None] * z).sum(2), factor))
    cov, logdet = linalg.inverse(precision * crossed + np.eye(model.q)[..., None])
    pull = precision * linalg.apply(factor.swapaxes(0, 1), (z * residual).sum(1))
    mean = linalg.apply(cov, pull)
    rest = residual - (z * linalg.apply(factor, mean)[:, None]).sum(0)
    quadratic = precision * (rest * rest).sum() + (mean * mean).sum()  # no cancellation, however small sigma is
    outcomes = -(subjects.seen.sum() * (LOG_2PI + theta[-1]) + logdet.sum() + quadratic) / 2
    logit, penalty = _hazard(subjects, alpha, eta, loading)
    logit += loading @ mean
    # The integral is smooth in the variance of s, but the root is not at zero.
    sd = jnp.sqrt(loading @ linalg.apply(cov, loading[:, None]) + 1e-11)
    local, left = linalg.materialise((subjects.at_risk * jnp.exp(logit), sd)), 1.0 * subjects.leaves.any(0)
    at = adapt(_Hazard(), local, left, jnp.zeros((1, len(sd))))
    return outcomes - penalty + (subjects.leaves * logit).sum() + log_integrals(_Hazard(), local, left, at, rule).sum()


def first_guess(model: Model, subjects: Subjects, xp: Any = jnp) -> Any:
    """For a y of mean 0 and variance 1, and orthonormal z: the hazards observed, and no association."""
    left, stayed = subjects.leaves.sum(1), (subjects.at_risk & ~subjects.leaves).sum(1)
    outcome = np.r_[np.zeros(len(subjects.x)), model.start * np.sqrt(0.6 / model.q), np.log(0.4)]
    return xp.concatenate([outcome, xp.log((left + 0.5) / (stayed + 0.5)), np.zeros(len(subjects.w) + model.q)])


@partial(jax.jit, static_argnames=("model", "many"))
def fit_shared(
    model: Model,
    subjects: Subjects,
    units: Units,
    rule: Rule,
    association: Array,
    start: Array | None = None,
    tolerance: ArrayLike = 1e-10,
    *,
    many: bool = False,
) -> SharedFit:
    """Maximise `loglik`. `association` (q,) fixes gamma, and is NaN where it is to be estimated.

    With `many`, BFGS leads up to Newton's method, which is slower to compile and quicker to run.
    """
    _, theta, alpha, eta, gamma = parts(model, subjects)
    x, dropouts = first_guess(model, subjects) if start is None else start, subjects.leaves.sum()
    x = x.at[gamma].set(jnp.where(jnp.isnan(association), x[gamma], association))
    hazards = jnp.append(np.ones(len(subjects.w), bool), jnp.isnan(association)) & (dropouts > 0)
    free = jnp.concatenate([np.ones(alpha.start, bool), subjects.leaves.any(1), hazards])
    floor = jnp.where(np.arange(len(x)) < alpha.start, 0.1 * subjects.seen.any(0).sum(), 0.01)

    direct = jnp.isnan(association).all()
    objective = jax.jit(partial(loglik, model, subjects, units, rule, direct))

    def evaluate(x: Array) -> Curvature:
        value, gradient, information, _ = by_differences(lambda x, _: (objective(x), None), x, STEP)
        information = linalg.restrict(information, free)
        metric = jnp.diag(jnp.abs(jnp.diagonal(information)) + floor)
        return Curvature(value, jnp.where(free, gradient, 0.0), information, metric)

    def runs_away(x: Array, *_: Array) -> Array:
        void = ~direct & (x[gamma] != 0) & (_directions(model, units, x[theta])[1] < 1e-5 * jnp.exp(x[theta][-1]))
        return (void | (jnp.abs(x[gamma]) > STRONGEST)).any() | (x[theta][-1] < -25)

    if many:
        counts = [np.full(alpha.start, 3.0) * subjects.seen.any(0).sum(), subjects.leaves.sum(1)]
        counts += [np.ones(len(subjects.w)) * dropouts, np.full(model.q, 0.2) * dropouts]
        errors = free * jax.lax.rsqrt(jnp.concatenate(counts) + 1)  # about
        near = bfgs(lambda u: -objective(x + errors * u), 0 * x, tolerance=tolerance / 10, max_evaluations=100)
        x += errors * near.x
    found = newton(evaluate, x, runs_away, tolerance=tolerance, max_evaluations=100, damping=0.0 if many else 0.5)
    x, cov = found.x, jnp.where(free[:, None] & free, found.cov, 0.0)

    def reported(x: Array) -> tuple[Array, Array]:
        own, rows = x[theta], _directions(model, units, x[theta])[0]
        variances = components(model, units, jnp.append(own[:-1] * jnp.exp(-own[-1] / 2), own[-1]))
        solved = linalg.inverse(rows @ rows.T + 1e-14 * np.eye(model.q))[0] @ (rows @ x[gamma])
        return (jnp.append(jnp.where(direct, solved, x[gamma]), variances),) * 2

    (jacobian, values), q = jax.jacfwd(reported, has_aux=True)(x), model.q
    spread = jacobian @ cov @ jacobian.T
    vanishes = (model.is_pivot & (x[theta][:-1] ** 2 < 1e-7 * jnp.exp(x[theta][-1]))).any()
    status = require(~vanishes & (_hazard(subjects, x[alpha], x[eta], x[gamma])[1] == 0), Status.BOUNDARY)
    status = require(found.converged | found.abandoned, Status.NOT_CONVERGED, status)
    status = require(~found.abandoned & ~(jnp.diagonal(cov)[gamma] > 1e4).any(), Status.NOT_IDENTIFIED, status)
    gammas = values[:q], spread[:q, :q]
    return SharedFit(
        x, cov, free, values[q:], jnp.sqrt(jnp.diagonal(spread)[q:]), *gammas, found.at.value, found.evaluations, status
    )


def fit_unscaled(
    model: Model, subjects: Subjects, units: Units, rule: Rule, association: Any, tolerance: float
) -> tuple[Array, Array, SharedFit]:
    """beta and its covariance for a y of any size, and the fit to its standardised least-squares residuals."""
    x, y, seen = subjects.x, subjects.y, subjects.seen
    beta = linalg.inverse(jnp.tensordot(x * seen, x, ((1, 2), (1, 2))))[0] @ jnp.tensordot(x * seen, y, 2)
    residual, p = seen * (y - jnp.tensordot(beta, x, 1)), len(x)
    scale = jnp.sqrt((residual * residual).sum() / seen.sum())
    units = Units(tuple(scale * basis for basis in units.effects), scale**2)
    fit = fit_shared(model, subjects._replace(y=residual / scale), units, rule, association, None, tolerance, many=True)
    return beta + scale * fit.x[:p], scale**2 * fit.cov[:p, :p], fit
