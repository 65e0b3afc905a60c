"""Regression with missing covariates by the exact likelihood, with its gradient and Hessian in closed form.

The notation is that of `integral`. The response's density satisfies the heat equation, so h_v = (h_mm + h_m^2) / 2,
and derivatives in m give all the others. With A = I - cov P and C = A cov,

    dm  = d offset + db' E x + w'(d mean + d cov u)           dv  = 2 db' cov w + w' d cov w
    d2m = 2 (A'db - P d cov w)'(d mean + d cov u)             d2v = 2 db' C db + 4 db' A d cov w - 2 w' d cov P d cov w.

The terms in P have the form of a normal sample's information, with u + h_m w in place of u. A row that lacks
categorical covariates stands as one copy per combination of their levels, and its likelihood is the copies' sum.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import block_diag
from jax.typing import ArrayLike

from jaxmiss.kernels.em import information
from jaxmiss.kernels.em.patterns import Scores
from jaxmiss.kernels.em.rows import block_length, split
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.optimize import Curvature, newton
from jaxmiss.kernels.numerics.status import Status, require
from jaxmiss.kernels.regression import categorical, integral
from jaxmiss.kernels.regression import model as joint
from jaxmiss.kernels.regression.integral import Given
from jaxmiss.kernels.regression.model import Basis, Data, Model, Parameters, RegressionFit


class Copies(NamedTuple):
    """The ways to fill each row's categorical gaps."""

    row: Array  # (N,)
    codes: Array  # (categorical covariates, N)
    valid: Array  # (N,)


def every_copy(model: Model, data: Data) -> Copies:
    """Every combination of levels for every row, valid where it agrees with what the row shows."""
    n, combinations = len(data.y), np.indices(model.levels).reshape(len(model.levels), -1)
    row, codes = jnp.tile(jnp.arange(n), combinations.shape[1]), jnp.repeat(combinations, n, axis=1)
    return Copies(row, codes, ((data.codes[:, row] < 0) | (data.codes[:, row] == codes)).all(0))


class _Block(NamedTuple):
    rows: Data
    base: Array  # (k, G): the design where x is zero
    row: Array
    valid: Array


class _Sums(NamedTuple):
    value: Array
    gradient: Array
    outer: Array  # (d, d): the part of the Hessian that is a sum of outer products
    by_precision: Array  # vech(P) times the normal information's features, and h_m w, f and h_v; see `_Problem.sums`
    plain: Array  # those last three, summed alone
    metric: Array  # (k + 1 or k, the same)
    gram: Array
    categories: tuple[Array, ...]


class _Problem:
    """The rows in blocks, and the likelihood's pieces on them."""

    def __init__(self, model: Model, rows: Data, basis: Basis, copies: Copies | None) -> None:
        self.model, self.basis, self.weight, (self.q, self.n) = model, basis, rows.weight, rows.x.shape
        row, valid = jnp.arange(self.n), jnp.ones(self.n, bool)
        if model.levels:
            row, codes, valid = every_copy(model, rows) if copies is None else copies
            rows = jax.tree.map(lambda a: a[..., row], rows)._replace(codes=codes)
        origin = rows._replace(x=jnp.zeros_like(rows.x))
        valid = valid & (rows.weight > 0)
        base = jnp.where(valid, joint.design(model, origin, basis), 0.0)
        one = jax.tree.map(lambda a: a[..., jnp.argmax(valid), None], origin)
        self.slopes = jax.jacfwd(lambda x: joint.design(model, one._replace(x=x[:, None]), basis)[:, 0])(
            jnp.zeros(self.q)
        )
        cells = 2 * self.q**2 + (len(rows.z) + sum(model.levels) + self.q) ** 2 + len(base) + 64
        length = max(block_length(len(row), cells // 2), min(len(row), 256))
        self.blocks = jax.tree.map(lambda a: split(a, length), _Block(rows, base, row, valid))

    def terms(self, theta: Parameters, block: _Block) -> tuple[Given, tuple[Array, ...], Array]:
        """The conditioning, h with its derivatives, and the log density of the observed covariates."""
        model, rows = self.model, block.rows
        mean = linalg.transform(theta.slopes, joint.mean_regressors(model, rows, self.basis))
        cov = linalg.unvech(theta.cov, self.q)
        given = integral.condition(rows.x, mean, cov, theta.beta @ block.base, theta.beta @ self.slopes)
        variance = jnp.exp(theta.log_variance[0]) if model.linear else None
        covariates = given.log_density
        for j, coefficients in enumerate(theta.categories):
            covariates += categorical.log_likelihood(coefficients, joint.regressors(model, rows, j), rows.codes[j])
        return given, integral.response(rows.y, given.m, given.v if self.q else None, variance), covariates

    def log_sum(self, logs: Array) -> Array:
        """Each row's log of the sum over its copies (n,), from logs (blocks, G)."""
        logs, row = jnp.where(self.blocks.valid, logs, -1e300).ravel(), self.blocks.row.ravel()
        top = jax.ops.segment_max(logs, row, self.n)
        return jnp.where(
            self.weight > 0, top + jnp.log(jax.ops.segment_sum(jnp.exp(logs - top[row]), row, self.n)), 0.0
        )

    def each(self, theta: Parameters) -> tuple[Array, Array, Array]:
        """m, h and the covariates' log density of every copy, each (blocks, G)."""

        def run(block: _Block) -> tuple[Array, Array, Array]:
            given, h, covariates = self.terms(theta, block)
            return given.m, h[0], covariates

        return lax.map(run, self.blocks)

    def sums(self, theta: Parameters, block: _Block, weight: Array) -> tuple[_Sums, Array]:
        """One block's weighted sums, and each copy's score (d, G)."""
        model, rows = self.model, block.rows
        given, h, covariates = self.terms(theta, block)
        h0, h1, h2, h3, h4 = linalg.materialise(h)
        h_v, h_mv = (h2 + h1 * h1) / 2, h3 / 2 + h1 * h2
        h_vv = (h4 / 2 + h2 * h2 + h1 * h3) / 2 + h1 * h_mv
        z, u, w = linalg.materialise(joint.mean_regressors(model, rows, self.basis)), given.u, given.w
        (a, b), times = linalg.vech_indices(self.q), information.multiplicity(self.q)[:, None]
        variance = jnp.broadcast_to(jnp.exp(theta.log_variance)[:, None], (len(theta.log_variance), len(h1)))
        expected = block.base + linalg.transform(self.slopes, given.expected)
        wz = linalg.outer(w, z)
        dm = jnp.concatenate([expected, 0 * variance, wz, times * (w[a] * u[b] + w[b] * u[a]) / 2])
        dv = jnp.concatenate([2 * linalg.transform(self.slopes, given.shared), variance, 0 * wz, times * w[a] * w[b]])
        dm, dv = linalg.materialise((dm, dv))
        outer = (weight * (h2 * dm + h_mv * dv)) @ dm.T
        if self.q or model.linear:
            outer += (weight * (h_mv * dm + h_vv * dv)) @ dv.T

        tilted = linalg.materialise(u + h1 * w)
        second = tilted[:, None] * tilted + h2 * w[:, None] * w
        normal = information.features(Scores(weight, given.precision, weight * tilted, weight * second), z)
        cross = weight * jnp.concatenate([h1 * z, h1 * u + 2 * h_v * w, h_v[None]])
        precision = linalg.vech(given.precision)
        own = [
            jnp.zeros_like(dm[: len(expected) + len(variance)]),
            linalg.outer(u, z),
            times * (u[a] * u[b] - precision) / 2,
        ]
        parts = [
            categorical.derivatives(coefficients, joint.regressors(model, rows, j), rows.codes[j], weight)
            for j, coefficients in enumerate(theta.categories)
        ]
        scores = jnp.concatenate([h1 * dm + h_v * dv + jnp.concatenate(own), *(score for score, _ in parts)])
        sums = _Sums(
            value=weight @ (h0 + covariates),
            gradient=scores @ weight,
            outer=outer,
            by_precision=precision @ jnp.concatenate([normal, cross]).T,
            plain=cross.sum(1),
            metric=block_diag(
                (weight * jnp.abs(h2) * expected) @ expected.T,
                (weight * (h2 * variance) ** 2).sum(1)[:, None] * jnp.eye(len(variance)) / 2,
            ),
            gram=(weight * z) @ z.T,
            categories=tuple(part for _, part in parts),
        )
        return sums, scores

    def evaluate(self, theta: Parameters) -> Curvature:
        """The log-likelihood with its derivatives."""
        weights, mixed = self.blocks.rows.weight * self.blocks.valid, bool(self.model.levels)
        if mixed:
            _, h, covariates = self.each(theta)
            total = self.log_sum(h + covariates)
            weights = weights * jnp.exp(jnp.where(self.blocks.valid, h + covariates - total[self.blocks.row], 0.0))
        sums_of = jax.jit(self.sums)  # traced once, for its shapes and for the loop

        def add(carry: Any, inputs: tuple[_Block, Array]) -> tuple[Any, None]:
            sums, scores = sums_of(theta, *inputs)
            mixing = carry[1]
            if mixed:
                weighted = scores * inputs[1]
                mixing = mixing[0] + weighted @ scores.T, mixing[1].at[inputs[0].row].add(weighted.T)
            return (jax.tree.map(jnp.add, carry[0], sums), mixing), None

        inputs = self.blocks, weights
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(sums_of, theta, *jax.tree.map(lambda a: a[0], inputs))[0])
        d = len(zeros.gradient)
        (sums, mixing), _ = lax.scan(
            add, (zeros, (jnp.zeros((d, d)), jnp.zeros((self.n, d))) if mixed else None), inputs
        )
        observed, metric = self._information(theta, sums)
        if not mixed:
            return Curvature(sums.value, sums.gradient, observed, metric)
        # Not knowing the levels costs the variance of the score across a row's copies.
        assert mixing is not None
        lost = mixing[0] - mixing[1].T @ (mixing[1] / jnp.where(self.weight > 0, self.weight, 1.0)[:, None])
        return Curvature(self.weight @ total, sums.gradient, observed - lost, metric)

    def log_likelihoods(self, theta: Parameters) -> tuple[Array, Array]:
        """The joint log-likelihood, and that of the response given the observed covariates."""
        _, h, covariates = self.each(theta)
        if self.model.levels:
            total = self.log_sum(h + covariates)
            return self.weight @ total, self.weight @ (total - self.log_sum(covariates))
        weights = self.blocks.rows.weight * self.blocks.valid
        return (weights * (h + covariates)).sum(), (weights * h).sum()

    def _information(self, theta: Parameters, sums: _Sums) -> tuple[Array, Array]:
        q, r, k = self.q, theta.slopes.shape[1], len(theta.beta)
        cov, width = linalg.unvech(theta.cov, q), len(sums.plain)
        # The sums of A times each feature, (q, q, r + q + 1).
        by_a = jnp.eye(q)[:, :, None] * sums.plain - jnp.tensordot(
            cov, linalg.unvech(sums.by_precision[:, -width:], q), 1
        )
        by_design = jnp.tensordot(self.slopes, by_a, 1)
        mixed = jnp.hstack([by_design[..., :r].reshape(k, q * r), information.by_covariance(by_design[..., r:-1])])
        mixed = jnp.pad(mixed, ((0, len(theta.log_variance)), (0, 0)))
        own = block_diag(
            2 * by_design[..., -1] @ cov @ self.slopes.T, jnp.diag(sums.plain[-1] * jnp.exp(theta.log_variance))
        )
        normal = information.assemble(sums.by_precision[:, :-width], q, r)
        observed = block_diag(jnp.block([[-own, -mixed], [-mixed.T, normal]]) - sums.outer, *sums.categories)
        complete = information.complete(linalg.inverse(cov)[0], sums.gram, self.weight.sum())
        return (observed + observed.T) / 2, block_diag(sums.metric, complete, *sums.categories)


@partial(jax.jit, static_argnames="model")
def fit_exact(
    model: Model,
    data: Data,
    state: Any = None,
    keep: Array | None = None,
    penalty: ArrayLike = 0.0,
    copies: Copies | None = None,
) -> RegressionFit:
    """Maximise the likelihood of a `model` whose design is linear in x, with slopes that are the same in all rows.

    Standard errors come from the observed information of all parameters. The status is ``NOT_IDENTIFIED`` if
    the likelihood keeps rising as the coefficients grow. See `model.prepare` for `keep` and `penalty`.
    """
    rows, basis, first = joint.prepare(model, data, state, keep, penalty)
    problem, (start, unravel), k = _Problem(model, rows, basis, copies), ravel_pytree(first), len(first.beta)
    free, prior = ravel_pytree(joint.free_parameters(model, data, basis, first))[0], joint.prior_precision(basis, first)

    def evaluate(theta: Array) -> Curvature:
        at, pull = problem.evaluate(unravel(theta)), prior @ theta
        observed, metric = (linalg.restrict(matrix + prior, free) for matrix in (at.information, at.metric))
        # A response far from zero leaves its rounding error in every residual.
        rounding = 1e-15 * problem.n * jnp.abs(theta[:k]).sum() / jnp.exp(theta[k] / 2) if model.linear else None
        return Curvature(at.value - theta @ pull / 2, free * (at.gradient - pull), observed, metric, rounding=rounding)

    def hopeless(theta: Array, step: Array, squared: Array) -> Array:
        """Whether a step that would gain next to nothing would still move the linear predictor far."""
        return theta[k] < joint.PERFECT_FIT if model.linear else (squared < 1e-2) & (step[:k] @ step[:k] > 15**2)

    found = newton(evaluate, start, hopeless)
    theta, step = unravel(found.x + found.converged * found.step), found.step[:k]
    # Under separation the Newton step keeps moving some rows' log odds by about 1, however little it gains.
    running = jnp.abs(step @ problem.blocks.base).max() + jnp.abs(step @ problem.slopes).sum() > 0.1
    running = running & (found.converged | found.abandoned) & (not model.linear)
    status = require(
        ~(found.abandoned | running), Status.NOT_IDENTIFIED, require(found.converged, Status.NOT_CONVERGED)
    )
    cov = jnp.where(found.converged, found.cov, jnp.nan)
    beta, cov, df, status = joint.coefficients(model, rows, basis, theta.beta, cov, status)
    (response_units, covariate_units), (llf, conditional) = joint.log_units(rows, basis), problem.log_likelihoods(theta)
    return RegressionFit(
        beta=beta,
        cov=cov,
        df=df,
        variance=jnp.exp(theta.log_variance.sum()) * basis.y_scale**2,
        llf=llf - response_units - covariate_units,
        conditional_llf=conditional - response_units,
        runaway=running * (basis.transform @ step),
        iterations=found.evaluations,
        status=status,
        parameters=theta,
        basis=basis,
    )


@partial(jax.jit, static_argnames="model")
def predict_exact(model: Model, data: Data, theta: Parameters, basis: Basis, copies: Copies | None = None) -> Array:
    """The response's mean (n,) given each row's observed covariates. `data.y` is not read."""
    rows = joint.standard_rows(data, basis)._replace(y=jnp.ones_like(data.y))
    problem = _Problem(model, rows, basis, copies)
    m, h, covariates = problem.each(theta)
    row, valid = problem.blocks.row, problem.blocks.valid
    share = jnp.where(valid, jnp.exp(covariates - problem.log_sum(covariates)[row]), 0.0)
    return jax.ops.segment_sum(
        (share * (m * basis.y_scale if model.linear else jnp.exp(h))).ravel(), row.ravel(), problem.n
    )
