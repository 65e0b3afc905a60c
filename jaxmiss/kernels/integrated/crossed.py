"""Laplace's approximation for a generalised linear mixed model with several groupings, nested or crossed.

The grouping with the most effects is *inner*: its G groups own the stacks, and are eliminated as a batch of small
blocks A. The other effects are *outer*. They fall into B independent clusters of m, each solved as a dense matrix:
one cluster for crossed groupings, and one per outermost group for nested ones. With C the curvature between the two,

    log |H| = sum log |A| + sum log |D - C' inv(A) C|.

u is one column: the inner effects (q, G), and then the outer ones (m, B).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.sparse.linalg import cg

from jaxmiss.kernels.integrated.glmm import GLMM, Rows
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.quadrature import Rule, by_group, by_stack, find_mode

ITERATE_ABOVE = 256  # outer effects, beyond which conjugate gradients find the mode sooner than factorising does


class Outer(NamedTuple):
    column: Any  # (outer effects, L, S): the place of each row's effects among its cluster's m
    cluster: Any  # (G,)


@jax.custom_jvp
def _inverse(a: Array) -> tuple[Array, Array]:
    """`linalg.inverse` of (m, m, B), whose derivatives need not retrace its m steps."""
    if a.shape[2] > 1:
        return linalg.inverse(a)
    inverse, logdet = linalg.inverse(a[:, :, 0])
    return inverse[:, :, None], logdet[None]


@_inverse.defjvp
def _inverse_tangent(primals: Any, tangents: Any) -> Any:
    (inverse, logdet), (change,) = _inverse(*primals), tangents
    moved = -linalg.product(linalg.product(inverse, change), inverse)
    return (inverse, logdet), (moved, (inverse * change).sum((0, 1)))


class _Curvature(NamedTuple):
    inner: Array  # (q, q, G): inv(A)
    explained: Array  # (q, m, G): inv(A) C
    outer: Array  # (m, m, B): the inverse of what is left
    logdet: Array


@dataclass(frozen=True, kw_only=True)
class Crossed(GLMM):
    """The first `q` effects of its terms are inner. As a `Posterior`, its parameters are (fixed, F'z, alpha)."""

    q: int
    m: int
    clusters: int

    def shape(self, rows: Rows) -> tuple[int, int]:
        return self.q * self.count(rows) + self.m * self.clusters, 1

    def cells(self, rows: Rows) -> int:
        return super().cells(rows) + self.m * self.count(rows) * (self.q if self.clusters == 1 else self.m)

    def halves(self, u: Any) -> tuple[Any, Any]:
        cut = len(u) - self.m * self.clusters
        return u[:cut].reshape(self.q, -1), u[cut:].reshape(self.m, self.clusters)

    def _places(self, rows: Rows) -> Array:
        """Those of each row's outer effects in the flattened (m, B)."""
        return rows.outer.column * self.clusters + by_stack(rows.outer.cluster, rows.owner)

    def spherical(self, rows: Rows, u: Array) -> Array:
        inner, outer = self.halves(u)
        own = jnp.broadcast_to(by_stack(inner, rows.owner)[:, None], (self.q, *rows.y.shape))
        return jnp.concatenate([own, by_stack(outer.ravel(), self._places(rows))])

    def _arguments(self, parameters: Any, rows: Rows, u: Array) -> tuple[Any, ...]:
        fixed, columns, alpha = parameters
        return fixed + (columns * self.spherical(rows, u)).sum(0), rows.y, rows.trials, alpha

    def value(self, parameters: Any, rows: Rows, u: Array) -> Array:
        density = self.family.log_density(*self._arguments(parameters, rows, u))
        return (rows.weight * density).sum() - (u * u).sum(0) / 2

    def _gathered(self, pull: Array, rows: Rows) -> Array:
        """The sums of (effects, L, S) over the rows of each effect, shaped like u."""
        inner = by_group(pull[: self.q].sum(1), rows.owner, self.count(rows))
        outer = by_group(pull[self.q :], self._places(rows), self.m * self.clusters)
        return jnp.append(inner, outer)[:, None]

    def _slopes(self, parameters: Any, rows: Rows, u: Array) -> list[Array]:
        return [rows.weight * slope for slope in self.family.slopes(*self._arguments(parameters, rows, u))]

    def score(self, parameters: Any, rows: Rows, u: Array) -> Array:
        return self._gathered(parameters[1] * self._slopes(parameters, rows, u)[0], rows) - u

    def _by_cluster(self, values: Array, rows: Rows) -> Array:
        if self.clusters == 1:
            return values.sum(-1, keepdims=True)
        return by_group(values, rows.outer.cluster, self.clusters)

    def _curvature(self, parameters: Any, rows: Rows, u: Array) -> _Curvature:
        q, m, groups, column = self.q, self.m, self.count(rows), rows.outer.column
        own, others = parameters[1][:q], parameters[1][q:]
        weight = self._slopes(parameters, rows, u)[1]
        blocks = by_group((own[:, None] * own * weight).sum(2), rows.owner, groups)
        inner, logdet = linalg.inverse(blocks + np.eye(q)[:, :, None])
        cells = column * groups + by_stack(jnp.arange(groups), rows.owner)
        cross = by_group(own[:, None] * others * weight, cells, m * groups).reshape(q, m, groups)
        cells = column[:, None] * (m * self.clusters) + self._places(rows)
        dense = by_group(others[:, None] * others * weight, cells, m * m * self.clusters).reshape(m, m, -1)
        explained = linalg.product(inner, cross)
        if self.clusters == 1:
            taken = jnp.einsum("qig,qjg->ij", cross, explained)[:, :, None]
        else:
            taken = self._by_cluster(linalg.product(cross.swapaxes(0, 1), explained), rows)
        outer, rest = _inverse(dense - taken + jnp.eye(m)[:, :, None])
        return _Curvature(inner, explained, outer, logdet.sum() + rest.sum())

    def solve(self, parameters: Any, rows: Rows, u: Array, right: Array, ascend: bool) -> Array:
        if ascend and self.m > ITERATE_ABOVE:
            columns, weighted = parameters[1], parameters[1] * self._slopes(parameters, rows, u)[1]
            diagonal = 1 + self._gathered(columns * weighted, rows)

            def times(v: Array) -> Array:
                return v + self._gathered(weighted * (columns * self.spherical(rows, v)).sum(0), rows)

            return cg(times, right, tol=1e-5, maxiter=500, M=lambda v: v / diagonal)[0]
        at, (inner, outer) = self._curvature(parameters, rows, u), self.halves(right)
        outer = (at.outer * (outer - self._by_cluster((at.explained * inner[:, None]).sum(0), rows))).sum(1)
        spread = outer if self.clusters == 1 else by_stack(outer, rows.outer.cluster)
        return jnp.append(linalg.apply(at.inner, inner) - (at.explained * spread).sum(1), outer)[:, None]

    def integral(
        self, fixed: Array, factor: Array, alpha: Array, rows: Rows, rule: Rule, guess: Array
    ) -> tuple[Array, Array]:
        parameters = fixed, linalg.apply(factor.T[:, :, None, None], rows.z), alpha
        u, _ = find_mode(self, parameters, rows, guess)
        return self.value(parameters, rows, u)[0] - self._curvature(parameters, rows, u).logdet / 2, u
