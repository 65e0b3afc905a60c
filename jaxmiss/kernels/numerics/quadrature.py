"""Integrals over normal variables: adaptive Gauss-Hermite quadrature, and the logistic-normal integral.

For each of G groups with effects u ~ N(0, I) of length q, and h(u) = log p(y | u) - u'u / 2,

    log E p(y | u) = log |R| + log sum_k w_k exp(h(mode + R z_k) + z_k'z_k / 2),

where R R' is the inverse curvature of h at its mode, and (z_k, w_k) is the product grid. One node is Laplace's
approximation. The number of nodes is a traced value, and memory does not grow with it.
"""

import math
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.sums import by_group, take

MAX_NODES = 201
MODE_STEPS = 100
MODE_TOLERANCE = 1e-12  # of the squared step in standard deviations; the step is then taken, which squares it again
LONGEST_STEP = 3.0
NODES = 26
FAR = 25.0  # standard deviations beyond which Phi is taken from its asymptotic series


def _mixing_rule() -> tuple[np.ndarray, np.ndarray]:
    variance, j = np.geomspace(0.16, 70, NODES), np.arange(1, 60)[:, None]
    weights = variance * ((-1.0) ** (j + 1) * j**2 * np.exp(-(j**2) * variance / 2)).sum(0)
    return variance[:, None], weights / weights.sum()


_VARIANCES, _WEIGHTS = _mixing_rule()


def log_logistic_normal(m: Array, v: Array) -> tuple[Array, Array, Array, Array, Array]:
    """log F(m, v) = log E expit(eta) for eta ~ N(m, v), with m and v vectors, and its first four derivatives in m.

    Gauss-Hermite quadrature in eta fails once sqrt(v) passes about 3, where the logistic curve looks like a step. But a
    logistic variable is normal with a random variance V, whose density is sum_j (-1)^(j+1) j^2 exp(-j^2 V / 2), so

        F(m, v) = E Phi(m / sqrt(v + V)),

    which is smooth in log V for every v, and suits the trapezoid rule. The identity F(m, v) = exp(m + v / 2)
    F(-m - v, v) brings the far left tail back to m >= -v / 2. Together they give log F to within 1e-8.
    """
    mirrored = m < -v / 2
    scale = lax.rsqrt(v + _VARIANCES)
    z = jnp.where(mirrored, -m - v, m) * scale
    # In the left tail every term is scaled up by the same factor, lest all underflow.
    far = z[-1] < -FAR
    shift = lax.stop_gradient(jnp.where(far, z[-1] ** 2 / 2, 0.0))
    density = jnp.exp(shift - z * z / 2) / math.sqrt(2 * math.pi)
    t = 1 / jnp.where(far, z, 1.0)
    ratio = -t * (1 - t * t * (1 - 3 * t * t * (1 - 5 * t * t * (1 - 7 * t * t))))
    cdf = jnp.where(far, density * ratio, lax.erfc(-z / math.sqrt(2)) / 2)
    first = density * scale
    terms = [cdf, first, -first * scale * z, first * scale**2 * (z * z - 1), first * scale**3 * z * (3 - z * z)]
    total, *moments = (_WEIGHTS @ term for term in terms)
    a, b, c, d = (moment / total for moment in moments)
    third, fourth = c - 3 * a * b + 2 * a**3, d - 4 * a * c - 3 * b * b + 12 * a * a * b - 6 * a**4
    value = jnp.log(total) - shift + jnp.where(mirrored, m + v / 2, 0.0)
    return value, jnp.where(mirrored, 1 - a, a), b - a * a, jnp.where(mirrored, -third, third), fourth


class Rule(NamedTuple):
    """Gauss-Hermite nodes in one dimension, padded so that every rule has the same shape."""

    nodes: Any
    points: Any  # (MAX_NODES,)
    log_weights: Any  # (MAX_NODES,), plus points^2 / 2

    def at(self, k: Any, q: int) -> tuple[Array, Array]:
        """Point k (q,) of the product grid, and its log weight."""
        digits = jnp.stack([k // self.nodes**j % self.nodes for j in range(q)])
        return jnp.asarray(self.points)[digits], jnp.asarray(self.log_weights)[digits].sum()


@lru_cache(maxsize=64)
def hermite_rule(nodes: int) -> Rule:
    """The rule for the standard normal density."""
    points, weights = np.polynomial.hermite_e.hermegauss(nodes)
    padded = (np.pad(a, (0, MAX_NODES - nodes)) for a in (points, np.log(weights / weights.sum()) + points**2 / 2))
    return Rule(np.int64(nodes), *padded)


class Posterior(Protocol):
    """G independent log densities h of the columns of u (q, G). It is hashable."""

    def value(self, parameters: Any, data: Any, u: Array) -> Array: ...

    def score(self, parameters: Any, data: Any, u: Array) -> Array: ...

    def solve(self, parameters: Any, data: Any, u: Array, right: Array, ascend: bool) -> Array:
        """Minus the inverse Hessian times `right`. With `ascend`, a definite matrix replaces one that is not."""


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def find_mode(posterior: Posterior, parameters: Any, data: Any, start: Array) -> tuple[Array, Array]:
    """The modes (q, G), NaN where none is found, and about the value of h there, which carries no derivative.

    The modes' derivatives in `parameters` are exact to every order, by the implicit function theorem.
    """

    def turn(state: tuple[Array, ...]) -> tuple[Array, ...]:
        u, value, step, size, count = state
        trial = u + step
        reached, score = posterior.value(parameters, data, trial), posterior.score(parameters, data, trial)
        onward = posterior.solve(parameters, data, trial, score, True)
        squared = (onward * score).sum(0)
        better = ((reached >= value - 1e-13 * jnp.abs(value)) | (size < 1e-4)) & jnp.isfinite(reached + squared)
        onward = onward / jnp.maximum(jnp.abs(onward).max(0) / LONGEST_STEP, 1.0)
        moved, stayed = (trial, reached, onward, squared), (u, value, 0.3 * step, size)
        return *(jnp.where(better, a, b) for a, b in zip(moved, stayed, strict=True)), count + 1

    def active(state: tuple[Array, ...]) -> Array:
        _, value, _, size, count = state
        return (count == 0) | (((size > MODE_TOLERANCE) & (value > -jnp.inf)).any() & (count < MODE_STEPS))

    far = jnp.full(start.shape[1], jnp.inf)
    first: tuple[Array, ...] = (start, -far, jnp.zeros_like(start), far, jnp.array(0))
    u, value, step, size, _ = lax.while_loop(active, turn, first)
    return jnp.where(size <= MODE_TOLERANCE, u + step, jnp.nan), value


@find_mode.defjvp
def _mode_tangent(posterior: Posterior, primals: Any, tangents: Any) -> Any:
    parameters, data, start = primals
    u, value = find_mode(posterior, parameters, data, start)
    push = jax.jvp(lambda moved: posterior.score(moved, data, u), (parameters,), (tangents[0],))[1]
    return (u, value), (posterior.solve(parameters, data, u, push, False), jnp.zeros_like(value))


@dataclass(frozen=True)
class Integrand:
    """log p(y | u) for S stacks of rows. Subclass it as a frozen dataclass.

    `local` holds all that derivatives are wanted in, as float arrays whose last axis is the stacks', so a shared
    parameter is broadcast to (..., S). `data` is any other arrays, and u is (q, S).
    """

    def log_density(self, local: Any, data: Any, u: Array) -> Array:
        """(S,)"""
        raise NotImplementedError

    def score(self, local: Any, data: Any, u: Array) -> Array:
        """The gradient in u (q, S)."""
        return jax.grad(lambda u: self.log_density(local, data, u).sum())(u)

    def information(self, local: Any, data: Any, u: Array) -> Array:
        """Minus the Hessian in u (q, q, S)."""
        return -jnp.moveaxis(jax.jacfwd(lambda v: self.score(local, data, u + v[:, None]))(jnp.zeros(len(u))), 2, 0)

    def expected(self, local: Any, data: Any, u: Array) -> Array | None:
        """Unless the density is log-concave, a semidefinite stand-in for the information. It also scales the grid."""
        return None


@dataclass(frozen=True)
class _Groups:
    """An integrand's `Posterior`, whose data are (the integrand's, the stacks' owners)."""

    integrand: Integrand

    def _summed(self, method: Any, local: Any, data: Any, u: Array) -> Any:
        found = method(local, data[0], take(u, data[1]))
        return None if found is None else by_group(found, data[1], u.shape[1])

    def value(self, local: Any, data: Any, u: Array) -> Array:
        return self._summed(self.integrand.log_density, local, data, u) - (u * u).sum(0) / 2

    def score(self, local: Any, data: Any, u: Array) -> Array:
        return self._summed(self.integrand.score, local, data, u) - u

    def spread(self, local: Any, data: Any, u: Array, expected: bool) -> tuple[Array, Array]:
        """The inverse curvature of h, and the curvature's log-determinant."""
        curvature = self._summed(self.integrand.expected, local, data, u) if expected else None
        curvature = self._summed(self.integrand.information, local, data, u) if curvature is None else curvature
        return linalg.inverse(curvature + np.eye(len(u))[:, :, None])

    def solve(self, local: Any, data: Any, u: Array, right: Array, ascend: bool) -> Array:
        cov, logdet = self.spread(local, data, u, False)
        if ascend and type(self.integrand).expected is not Integrand.expected:
            cov = jnp.where(jnp.isfinite(logdet), cov, self.spread(local, data, u, True)[0])
        return linalg.apply(cov, right)


def _over_nodes(groups: _Groups, moving: Any, data: Any, peak: Array, rule: Rule, slopes: bool) -> tuple[Array, Any]:
    """The log of the sum over the grid, and its derivatives in `moving`, which is (local, mode, R)."""
    q, owner = len(moving[1]), data[1]

    def masked(keep: Array, tree: Any) -> Any:
        return jax.tree.map(lambda a: jnp.where(keep, a, 0.0), tree)

    def add(k: Array, sums: tuple[Array, Any]) -> tuple[Array, Any]:
        z, log_weight = rule.at(k, q)

        def h(local: Any, mode: Array, root: Array) -> Array:
            return groups.value(local, data, mode + linalg.apply(root, z[:, None]))

        value, back = jax.vjp(h, *moving) if slopes else (h(*moving), None)
        counts = value - peak > -300  # false too where the density overflows, far out
        share = masked(counts, jnp.exp(value - peak + log_weight))
        if back is None:
            return sums[0] + share, None
        local, *own = back(share)
        parts = masked(take(counts, owner), local), *masked(counts, own)
        return sums[0] + share, jax.tree.map(jnp.add, sums[1], parts)

    nothing = jnp.zeros_like(peak), jax.tree.map(jnp.zeros_like, moving) if slopes else None
    total, sums = lax.fori_loop(0, rule.nodes**q, add, nothing)
    if slopes:
        share = 1 / total
        sums = jax.tree.map(lambda a: a * take(share, owner), sums[0]), sums[1] * share, sums[2] * share
    return jnp.log(total) + peak, sums


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_sum(groups: _Groups, moving: Any, data: Any, peak: Array, rule: Rule) -> Array:
    return _over_nodes(groups, moving, data, peak, rule, False)[0]


@_log_sum.defjvp
def _log_sum_tangent(groups: _Groups, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Reverse mode cannot pass through a loop of traced length, so the loop gathers its own gradient."""
    moving, data, peak, rule = primals
    value, slopes = _over_nodes(groups, moving, data, lax.stop_gradient(peak), rule, True)
    local, *own = jax.tree.map(lambda a, b: (a * b).reshape(-1, a.shape[-1]).sum(0), slopes, tangents[0])
    return value, by_group(sum(jax.tree.leaves(local), jnp.zeros(())), data[1], len(peak)) + sum(own)


class Adapted(NamedTuple):
    mode: Array  # (q, G)
    cov: Array  # (q, q, G): the inverse curvature there
    logdet: Array  # (G,), of the curvature
    peak: Array  # (G,): about h at the mode, without derivatives


def adapt(integrand: Integrand, local: Any, data: Any, start: Array, owner: Array | None = None) -> Adapted:
    """Each group's normal approximation, searching from `start` (q, G).

    Each stack is a group, unless `owner` (S,) names the group of each.
    """
    groups = _Groups(integrand)
    mode, peak = find_mode(groups, local, (data, owner), start)
    return Adapted(mode, *groups.spread(local, (data, owner), mode, True), lax.stop_gradient(peak))


def log_integrals(
    integrand: Integrand, local: Any, data: Any, at: Adapted, rule: Rule, owner: Array | None = None
) -> Array:
    """log E p(y | u) for each group (G,), on the grid that `adapt` placed.

    ``grad``, ``jacfwd`` and ``hessian`` give the exact derivatives of this approximation, with the grid's movement.
    """
    moving = local, at.mode, linalg.cholesky(at.cov)
    return _log_sum(_Groups(integrand), moving, (data, owner), at.peak, rule) - at.logdet / 2
