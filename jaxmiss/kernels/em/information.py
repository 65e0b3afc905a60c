"""The observed information of a multivariate normal with gaps, in the parameters (mean, vech cov).

In the notation of `patterns`, with M = P S P - n P / 2 and symmetric directions D and E of the covariance,
each pattern contributes

    I[mean, mean] = n P,        I[mean, D] = P D P r,        I[D, E] = tr(D P E M).

All three are entries of one matrix product over the patterns.
"""

import jax.numpy as jnp
from jax import Array

from jaxmiss.kernels.em.patterns import Scores
from jaxmiss.kernels.numerics import linalg


def accumulate(s: Scores) -> Array:
    """The sums over patterns of vech(P) times (n, P r, vech M). They add across blocks."""
    right = [s.size[None], s.first, linalg.vech(s.second - s.size * s.precision / 2)]
    return linalg.vech(s.precision) @ jnp.concatenate(right).T


def ridge_sums(precision: Array, ridge: Array) -> Array:
    """`accumulate` for the prior of `ridge` rows with identity covariance, which says nothing of the mean."""
    second = ridge * (precision @ precision - precision / 2)
    right = jnp.concatenate([jnp.zeros(1 + precision.shape[0]), linalg.vech(second)])
    return jnp.outer(linalg.vech(precision), right)


def assemble(sums: Array, p: int) -> Array:
    """The information matrix from the result of `accumulate`."""
    at = linalg.vech_position
    a, b = map(jnp.asarray, linalg.vech_indices(p))
    half = jnp.where(a == b, 0.5, 1.0)
    first, second = sums[:, 1 : p + 1], sums[:, p + 1 :]
    j = jnp.arange(p)[:, None]
    mixed = half * (first[at(j, a), b] + first[at(j, b), a])
    c, d = a[:, None], b[:, None]
    pairs = ((a, b, c, d), (a, b, d, c), (b, a, c, d), (b, a, d, c))
    spread = half * half[:, None] * sum(second[at(i, k), at(j, m)] for i, j, k, m in pairs)
    return jnp.block([[linalg.unvech(sums[:, 0], p), mixed], [mixed.T, spread]])
