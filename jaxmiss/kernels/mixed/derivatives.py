"""The likelihood's derivatives in (phi, log sigma^2), in closed form.

With P the REML projection and V_i the derivative of the covariance in parameter i, they are made of tr(P V_i),
y'P V_i P y, tr(P V_i P V_j) and y'P V_i P V_j P y. For ML the traces take cov(y)^-1 in place of P. A block's
parameter has V_i = Z_g A_i Z_g', and enters through B_g = W_g' V_g^-1 Z_g and P_i = sum_g B_g A_i B_g'.
Automatic differentiation would cost one pass over the blocks per parameter, and compile for much longer.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmiss.kernels.mixed.likelihood import Solution, congruent, freedom, loglik, mix, solve
from jaxmiss.kernels.mixed.model import Model, Rows, directions
from jaxmiss.kernels.mixed.reduction import Blocks
from jaxmiss.kernels.numerics import linalg

RIDGE = 1e-8  # on an outer variance times its groups' size, since the outer factors are inverted


class Derivatives(NamedTuple):
    value: Array
    variance: Array  # sigma^2
    gradient: Array  # (k + 1,)
    expected: Array  # (k + 1, k + 1): the information
    observed: Array
    beta: Array
    cov: Array  # (p, p)
    slopes: Array  # (k + 1, p, p): the derivatives of `cov`
    rounding: Array  # about how far off `value` can be


class Point:
    """The model at theta."""

    def __init__(self, model: Model, rows: Rows, blocks: Blocks, theta: Array) -> None:
        self.model, self.rows, self.blocks, self.theta = model, rows, blocks, theta
        cov, count = model.covariances(theta, rows), len(model.inner)
        self.outer = tuple(
            linalg.cholesky(f @ f.T + (RIDGE * term.groups / blocks.n + 1e-13 * (f * f).sum()) * np.eye(term.q))
            for term, f in zip(model.outer, cov.factors[count:], strict=True)
        )
        self.cov = cov._replace(factors=cov.factors[:count] + self.outer)
        self.solution: Solution = solve(model, blocks, self.cov)
        self.fixed = slice(model.m, blocks.c - 1)
        self.a = self._block_directions()
        inverses = [f.T @ linalg.inverse(f @ f.T)[0] for f in self.outer]
        self.a_outer = [inverse @ directions(len(inverse)) @ inverse.T for inverse in inverses]
        self.p = congruent(model, tuple(f.T for f in self.outer), self._sandwiches())

    def _residual_cov(self, own: Array) -> Array:
        assert self.model.residual is not None
        return self.model.residual.cov(self.model.residual_parameters(own), self.rows.visit, self.rows.arm)

    def _block_directions(self) -> Array:
        """A_i (i, d, d, sets), where each set of consecutive blocks shares one."""
        inner, z = jnp.asarray(self.model.inner_directions), self.blocks.z
        if self.model.residual is None:
            return inner[..., None]
        residual = jnp.moveaxis(jax.jacfwd(self._residual_cov)(self.theta[self.model.residual_part]), -1, 0)
        if not self.model.inner:
            return residual
        inner = jnp.einsum("iab,alg,bmg->ilmg", inner, z, z)
        return jnp.concatenate([inner, jnp.repeat(residual, z.shape[-1] // residual.shape[-1], -1)])

    def by_set(self, v: Array) -> Array:
        return v.reshape(*v.shape[:-1], self.a.shape[-1], v.shape[-1] // self.a.shape[-1])

    def _sandwiches(self) -> Array:
        """P_i (i, c, c)."""
        t = self.solution.t
        if self.blocks.sparse is None:
            b = self.by_set(linalg.materialise(linalg.product(self.blocks.dense, t)))
            return jnp.einsum("iabs,cash,dbsh->icd", self.a, b, b)
        middles = jnp.einsum("iabs,cash,dbsh->icdsh", self.a, self.by_set(t), self.by_set(t))
        return jax.lax.map(self.blocks.gram, middles.reshape(len(middles), *t.shape))

    def along(self, v: Array) -> Array:
        """v' B_g (r, d, G) for vectors (c, r)."""
        return linalg.product(self.blocks.along(mix(self.model, self.outer, v)), self.solution.t)

    def _by_group(self, v: Array) -> list[Array]:
        """Each outer term's rows of `v` (c, ...), as (q, groups, ...)."""
        terms = zip(self.model.outer, self.model.spans, strict=True)
        return [v[span].reshape(term.q, term.groups, *v.shape[1:]) for term, span in terms]

    def _images(self, v: Array) -> tuple[Array, Array]:
        """W' V^-1 V_i P y for v = gamma, or the like for other columns (c, r): (k, c, r), and its outer parameters'."""
        parts = [jnp.zeros((0, *v.shape))]
        for a, own, span in zip(self.a_outer, self._by_group(v), self.model.spans, strict=True):
            image = jnp.einsum("iab,bgr->iagr", a, own).reshape(len(a), -1, v.shape[1])
            parts.append(jnp.pad(image, ((0, 0), (span.start, len(v) - span.stop), (0, 0))))
        return jnp.concatenate([self.p @ v, *parts]), jnp.concatenate(parts)

    def _traced(self, reml: Array) -> tuple[Array, Array, Array]:
        """The C of the traces, which for ML leaves out the fixed effects; its products with the P_i; and C's."""
        c, fixed = self.solution.c, self.fixed
        products = c @ self.p
        if not self.model.outer:
            return reml * c, reml * products, products
        lever = (1 - reml) * c[:, fixed] @ self.solution.precision
        return c - lever @ c[fixed], products - lever @ products[:, fixed], products

    def _outer_traces(self, c: Array, products: Array) -> tuple[Array, Array, Array]:
        """tr(P V_i) for the outer parameters, and tr(P V_i P V_j) with the block's parameters and with each other."""
        first, cross, second = [], [], []
        rest, own = self._by_group(jnp.eye(len(c)) - c), self._by_group(c)
        for j, (a, span) in enumerate(zip(self.a_outer, self.model.spans, strict=True)):
            pairs = [
                rest[j][:, :, other].reshape(*own[j].shape[:2], term.q, term.groups)
                for term, other in zip(self.model.outer, self.model.spans, strict=True)
            ]
            first.append(jnp.einsum("iab,agbg->i", a, pairs[j]))
            mixed = products[:, span].reshape(len(products), *own[j].shape)
            cross.append(jnp.einsum("iab,jagc,bgc->ij", a, mixed, own[j]))
            row = zip(self.a_outer, pairs, strict=True)
            second.append([jnp.einsum("iab,jcd,agch,bgdh->ij", a, other, pair, pair) for other, pair in row])
        return jnp.concatenate(first), jnp.concatenate(cross), jnp.block(second)

    def _spreads(self, c: Array, variance: Array) -> tuple[Array, Array]:
        """B_g' C B_g, and the outer product of B_g' gamma with itself over sigma^2."""
        t, r = self.solution.t, self.along(self.solution.gamma[:, None])
        spread = self.blocks.spread(congruent(self.model, self.outer, c))
        return linalg.product(t.swapaxes(0, 1), linalg.product(spread, t)), r * r.swapaxes(0, 1) / variance

    def pull(self, reml: ArrayLike, variance: Array) -> Array:
        """The gradient (d, d, sets) in the matrix that each set's blocks share."""
        spread, squares = self._spreads(self._traced(jnp.asarray(reml, float))[0], variance)
        return self.by_set(squares - self.solution.k + spread).sum(-1) / 2

    def derivatives(self, reml: ArrayLike, variance: Array | None = None) -> Derivatives:
        """At sigma^2 = `variance`; by default at the best one."""
        solution, fixed = self.solution, self.fixed
        df = freedom(self.blocks, solution, reml)
        variance = solution.rss / df if variance is None else variance
        c, products, full = self._traced(jnp.asarray(reml, float))
        spread, squares = self._spreads(c, variance)
        k, *parts = map(self.by_set, linalg.materialise((solution.k, solution.k - 2 * spread, squares)))
        left, squared = (k.sum(-1) + parts[0].sum(-1)) / 2, parts[1].sum(-1)
        trace = (self.a * left).sum((1, 2, 3))
        traces, quadratics = (jnp.einsum("iabs,bcsh,jcds,dash->ij", self.a, k, self.a, part) for part in parts)
        traces += jnp.einsum("icd,jdc->ij", products, products)
        images, outer = (v[..., 0] for v in self._images(solution.gamma[:, None]))
        slopes = full[:, fixed] @ solution.c[:, fixed]
        if self.model.outer:
            first, cross, second = self._outer_traces(c, products)
            trace, traces = jnp.append(trace, first), jnp.block([[traces, cross.T], [cross, second]])
            quadratics = jax.scipy.linalg.block_diag(quadratics, outer @ outer.T / variance)
            slopes = jnp.concatenate([slopes, solution.c[fixed] @ self._images(solution.c[:, fixed])[1]])
        quadratic = images @ solution.gamma / variance
        observed = quadratics - images @ solution.c @ images.T / variance - traces / 2
        if self.model.residual is not None and self.model.residual.kind != "us":
            part, pull = self.model.residual_part, (squared - left) / 2
            pull = pull.reshape(*self.cov.residual.shape, -1).sum(-1)  # type: ignore[union-attr]
            bend = jax.hessian(lambda own: (self._residual_cov(own) * pull).sum())(self.theta[part])
            observed = observed.at[part, part].add(-bend)
        cov, ratio = solution.c[fixed, fixed], solution.rss / variance
        return Derivatives(
            value=loglik(self.blocks, solution, variance, reml),
            variance=variance,
            gradient=jnp.append(quadratic - trace, ratio - df) / 2,
            expected=_bordered(traces, trace, df) / 2,
            observed=_bordered(observed, quadratic / 2, ratio / 2),
            beta=-solution.gamma[fixed],
            cov=variance * cov,
            slopes=variance * jnp.concatenate([slopes, cov[None]]),
            rounding=1e-15 * self.blocks.n * (1 + solution.total / solution.rss),
        )

    def kenward_roger(self, weights: Array) -> Array:
        """The sum of weights_ij U' V_i P V_j U for U = cov(y)^-1 X cov(beta), in units of sigma^2."""
        c, count = self.solution.c, len(self.a)
        u, k = self.by_set(self.along(c[:, self.fixed])), self.by_set(self.solution.k)
        middle = jnp.einsum("ij,iabs,bcsh,jcds->adsh", weights[:count, :count], self.a, k, self.a)
        images, outer = self._images(c[:, self.fixed])
        direct = jnp.einsum("xash,absh,ybsh->xy", u, middle, u)
        direct += jnp.einsum("ij,icx,jcy->xy", weights[count:, count:], outer, outer)
        return direct - jnp.einsum("ij,icx,cd,jdy->xy", weights, images, c, images)


def _bordered(matrix: Array, edge: Array, corner: Array) -> Array:
    return jnp.vstack([jnp.column_stack([matrix, edge]), jnp.append(edge, corner)])
