"""The likelihood: the blocks are eliminated as a batch of small matrices, and what is left is dense.

V is the covariance of y without the outer effects, in units of sigma^2. The outer effects are scaled by their
factors to unit variance, so that with M = W' V^-1 W,

    A = M without its last row and column, plus the identity on the outer effects;    C = A^-1;
    log det cov(y) + log det X' cov(y)^-1 X = log det V + log det A + (n - p) log sigma^2.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmiss.kernels.mixed.model import Covariances, Model
from jaxmiss.kernels.mixed.reduction import Blocks
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.gaussian import LOG_2PI


class Solution(NamedTuple):
    """For block g, Z_g is its inner columns, or the identity with a residual structure."""

    k: Array  # (d, d, G): Z_g' V_g^-1 Z_g
    t: Array  # (d, d, G): W_g' V_g^-1 Z_g = D_g t_g
    c: Array  # (c, c): C, padded with zeros for y
    gamma: Array  # (c,): minus the outer and fixed effects, and 1; so W gamma is the residual
    rss: Array
    precision: Array  # (p, p): X' cov(y)^-1 X sigma^2
    logdet: Array  # of cov(y) / sigma^2
    restricted: Array  # of `precision`
    total: Array  # y' y, against which rss is rounded


def mix(model: Model, matrices: tuple[Array, ...], v: Array, axis: int = 0) -> Array:
    """`v` with each outer term's effects multiplied by its matrix, along an `axis` that runs over W's columns."""
    if all(term.q == 1 for term in model.outer):
        sizes = [jnp.full(term.groups, matrix[0, 0]) for term, matrix in zip(model.outer, matrices, strict=True)]
        scale = jnp.concatenate([*sizes, jnp.ones(v.shape[axis] - model.m)])
        return v * scale.reshape(-1, *[1] * (v.ndim - 1 - axis % v.ndim)) if model.outer else v
    v = jnp.moveaxis(v, axis, 0)
    parts = [
        linalg.transform(matrix, v[span].reshape(len(matrix), -1)).reshape(-1, *v.shape[1:])
        for span, matrix in zip(model.spans, matrices, strict=True)
    ]
    return jnp.moveaxis(jnp.concatenate([*parts, v[model.m :]]), 0, axis)


def congruent(model: Model, matrices: tuple[Array, ...], v: Array) -> Array:
    """`mix` along both of the last two axes."""
    return mix(model, matrices, mix(model, matrices, v, -1), -2)


def _eliminate(model: Model, blocks: Blocks, cov: Covariances) -> tuple[Array, Array, Array, Array]:
    """k, t, M and log det V."""
    copies = [
        jnp.kron(f, np.eye(term.groups)) if term.groups > 1 else f
        for term, f in zip(model.inner, cov.factors, strict=False)
    ]
    factor = (copies[0] if len(copies) == 1 else jax.scipy.linalg.block_diag(jnp.zeros((0, 0)), *copies))[:, :, None]
    scaled = linalg.product(factor.swapaxes(0, 1), blocks.z)
    if blocks.total is not None:
        identity = jnp.eye(model.q)[:, :, None]
        inverse, logdet = linalg.inverse(linalg.product(scaled, factor) + identity)
        posterior = linalg.materialise(linalg.product(linalg.product(factor, inverse), factor.swapaxes(0, 1)))
        t = identity - linalg.product(posterior, blocks.z)
        return linalg.product(blocks.z, t), t, blocks.total - blocks.gram(posterior), logdet.sum()
    assert cov.residual is not None and blocks.observed is not None
    sets, stacks = cov.residual.shape[2], blocks.observed.shape[1]
    v = jnp.repeat(cov.residual, stacks // sets, 2) if sets > 1 else cov.residual
    k, logdet = linalg.masked_inverse(
        v + linalg.product(scaled.swapaxes(0, 1), scaled) if copies else v, blocks.observed
    )
    k = linalg.materialise(k)
    return k, k, blocks.gram(k), logdet.sum()


def solve(model: Model, blocks: Blocks, cov: Covariances) -> Solution:
    k, t, gram, logdet = _eliminate(model, blocks, cov)
    m, total = model.m, gram[-1, -1] if blocks.total is None else blocks.total[-1, -1]
    gram = congruent(model, tuple(f.T for f in cov.factors[len(model.inner) :]), gram)
    c, both = linalg.inverse(gram[:-1, :-1] + jnp.diag(np.arange(blocks.c - 1) < m) if m else gram[:-1, :-1])
    effects = c @ gram[:-1, -1]
    precision, restricted = gram[:-1, :-1], both
    if m:
        precision, negative = linalg.inverse(c[m:, m:])
        restricted, logdet = -negative, logdet + both + negative
    rss = gram[-1, -1] - (effects * gram[:-1, -1]).sum()
    gamma = jnp.append(-effects, 1.0)
    return Solution(k, t, jnp.pad(c, (0, 1)), gamma, rss, precision, logdet - blocks.log_weight, restricted, total)


def freedom(blocks: Blocks, solution: Solution, reml: ArrayLike) -> Array:
    """The degrees of freedom of sigma^2."""
    return blocks.n - jnp.asarray(reml) * len(solution.precision)


def loglik(blocks: Blocks, solution: Solution, variance: Array, reml: ArrayLike) -> Array:
    """The restricted log-likelihood, or the full one at the best fixed effects. `variance` is sigma^2."""
    scale = freedom(blocks, solution, reml) * (LOG_2PI + jnp.log(variance))
    return -(scale + solution.logdet + reml * solution.restricted + solution.rss / variance) / 2
