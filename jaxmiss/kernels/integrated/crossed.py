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
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from jaxmiss.kernels.integrated.glmm import GLMM, Rows
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.quadrature import Rule, find_mode
from jaxmiss.kernels.numerics.sums import by_group, take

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


@jax.custom_jvp
def _gram(half: Array) -> Array:
    """(m, m) from (q, m, G). By symmetry, a derivative takes one product, not two."""
    return jnp.einsum("qig,qjg->ij", half, half)


@_gram.defjvp
def _gram_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    change = jnp.einsum("qig,qjg->ij", *tangents, *primals)
    return _gram(*primals), change + change.T


class _Curvature(NamedTuple):
    root: Array  # (q, q, G): R, where R R' = inv(A)
    half: Array  # (q, m, G): R'C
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
        return rows.outer.column * self.clusters + take(rows.outer.cluster, rows.owner)

    def spherical(self, rows: Rows, u: Array) -> Array:
        inner, outer = self.halves(u)
        own = jnp.broadcast_to(take(inner, rows.owner)[:, None], (self.q, *rows.y.shape))
        return jnp.concatenate([own, take(outer.ravel(), self._places(rows))])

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
        root = linalg.cholesky(inner)
        whitened = linalg.apply(take(root, rows.owner).swapaxes(0, 1)[:, :, None], own)
        cells = column * groups + take(jnp.arange(groups), rows.owner)
        half = by_group(whitened[:, None] * others * weight, cells, m * groups).reshape(q, m, groups)
        cells = column[:, None] * (m * self.clusters) + self._places(rows)
        dense = by_group(others[:, None] * others * weight, cells, m * m * self.clusters).reshape(m, m, -1)
        if self.clusters == 1:
            taken = _gram(half)[:, :, None]
        else:
            taken = self._by_cluster(linalg.product(half.swapaxes(0, 1), half), rows)
        outer, rest = _inverse(dense - taken + jnp.eye(m)[:, :, None])
        return _Curvature(root, half, outer, logdet.sum() + rest.sum())

    def solve(self, parameters: Any, rows: Rows, u: Array, right: Array, ascend: bool) -> Array:
        if ascend and self.m > ITERATE_ABOVE:
            columns, weighted = parameters[1], parameters[1] * self._slopes(parameters, rows, u)[1]
            diagonal = 1 + self._gathered(columns * weighted, rows)

            def times(v: Array) -> Array:
                return v + self._gathered(weighted * (columns * self.spherical(rows, v)).sum(0), rows)

            return cg(times, right, tol=1e-3, maxiter=500, M=lambda v: v / diagonal)[0]
        return self._divide(self._curvature(parameters, rows, u), rows, right)

    def _divide(self, at: _Curvature, rows: Rows, right: Array) -> Array:
        inner, outer = self.halves(right)
        inner = linalg.apply(at.root.swapaxes(0, 1), inner)
        if self.clusters == 1:
            outer = at.outer[:, :, 0] @ (outer[:, 0] - jnp.einsum("qig,qg->i", at.half, inner))
            inner -= outer @ at.half
        else:
            outer = (at.outer * (outer - self._by_cluster((at.half * inner[:, None]).sum(0), rows))).sum(1)
            inner -= (at.half * take(outer, rows.outer.cluster)).sum(1)
        return jnp.append(linalg.apply(at.root, inner), outer)[:, None]

    @staticmethod
    def _parameters(fixed: Array, factor: Array, alpha: Array, rows: Rows) -> tuple[Array, Array, Array]:
        return fixed, linalg.apply(factor.T[:, :, None, None], rows.z), alpha

    def rough_information(self, x: Array, rows: Rows, u: Array) -> Array:
        """The average information of the linear mixed model that matches at the modes u.

        It takes a pass over the rows per parameter, where the exact one takes several products of dense matrices.
        """
        parameters, extra = self._parameters(*self.parts(x, rows), rows), np.arange(len(x)) >= len(x) - len(self.extras)
        weight, at = self._slopes(parameters, rows, u)[1], self._curvature(parameters, rows, u)
        columns = jnp.moveaxis(jax.jacfwd(lambda x: self.predictor(x, rows, u)[0])(x), -1, 0)
        columns *= np.where(self.roles(len(x))[0], np.sqrt(2), 1)[:, None, None]

        def unexplained(column: Array) -> Array:
            effects = self._divide(at, rows, self._gathered(parameters[1] * weight * column, rows))
            return jnp.tensordot(columns, weight * (column - (parameters[1] * self.spherical(rows, effects)).sum(0)), 2)

        information = lax.map(unexplained, columns)
        if not self.extras:
            return information
        eta = self._arguments(parameters, rows, u)[0]
        score = jax.jacfwd(
            lambda s: self.family.log_density(eta, rows.y, rows.trials, s * s) + self.family.rest(rows.y, s * s)
        )(x[-1])
        return information + np.diag(extra) * (rows.weight * score * score).sum()

    def integral(
        self, fixed: Array, factor: Array, alpha: Array, rows: Rows, rule: Rule, guess: Array
    ) -> tuple[Array, Array]:
        parameters = self._parameters(fixed, factor, alpha, rows)
        u, _ = find_mode(self, parameters, rows, guess)
        return self.value(parameters, rows, u)[0] - self._curvature(parameters, rows, u).logdet / 2, u
