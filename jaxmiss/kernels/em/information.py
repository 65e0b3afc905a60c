"""The observed information of a multivariate normal with gaps, in the parameters (mean, vech cov).

In the notation of `patterns`, with M = P S P - n P / 2 and symmetric directions D and E of the covariance,
each pattern contributes

    I[mean, mean] = n P,        I[mean, D] = P D P r,        I[D, E] = tr(D P E M).

All three are entries of one matrix product over the patterns. When the mean is B z, for regressors z (r,) that
vary by row, the first two gain the factors z z' and z.
"""

import jax.numpy as jnp
from jax import Array

from jaxmiss.kernels.em.patterns import Scores
from jaxmiss.kernels.numerics import linalg


def features(s: Scores, z: Array | None = None) -> Array:
    """(n z z', P r z', vech M) for each pattern, along the first axis."""
    z = jnp.ones_like(s.size)[None] if z is None else z
    spread = linalg.vech(s.second - s.size * s.precision / 2)
    return jnp.concatenate([linalg.outer(s.size * z, z), linalg.outer(s.first, z), spread])


def accumulate(s: Scores) -> Array:
    """The sums over patterns of vech(P) times `features`. They add across blocks."""
    return linalg.vech(s.precision) @ features(s).T


def ridge_sums(precision: Array, rows: Array, variances: Array) -> Array:
    """`accumulate` for the prior of uncorrelated `rows` with these `variances`, which says nothing of the mean."""
    second = rows * (precision * variances @ precision - precision / 2)
    right = jnp.concatenate([jnp.zeros(1 + precision.shape[0]), linalg.vech(second)])
    return jnp.outer(linalg.vech(precision), right)


def multiplicity(p: int) -> Array:
    """How many times each entry of vech stands in the symmetric matrix."""
    a, b = linalg.vech_indices(p)
    return jnp.asarray(2.0 - (a == b))


def by_covariance(sums: Array) -> Array:
    """From sums (..., p, p) of f_a g_b, the sums of f' D g for each direction D of vech cov."""
    a, b = linalg.vech_indices(sums.shape[-1])
    return multiplicity(sums.shape[-1]) * (sums[..., a, b] + sums[..., b, a]) / 2


def assemble(sums: Array, p: int, r: int = 1) -> Array:
    """The information matrix of (B row by row, vech cov) from the result of `accumulate`."""
    at, size = linalg.vech_position, sums.shape[0]
    a, b = map(jnp.asarray, linalg.vech_indices(p))
    gram, first, second = jnp.split(sums, [r * r, r * r + p * r], axis=1)
    means = linalg.unvech(gram, p).reshape(p, p, r, r).transpose(0, 2, 1, 3).reshape(p * r, p * r)
    mixed = by_covariance(linalg.unvech(first, p).reshape(p, p, p, r).transpose(0, 3, 1, 2)).reshape(p * r, size)
    c, d, half = a[:, None], b[:, None], multiplicity(p) / 2
    pairs = ((a, b, c, d), (a, b, d, c), (b, a, c, d), (b, a, d, c))
    spread = half * half[:, None] * sum(second[at(i, k), at(j, m)] for i, j, k, m in pairs)
    return jnp.block([[means, mixed], [mixed.T, spread]])


def complete(precision: Array, gram: Array, n: Array) -> Array:
    """The expected information of n complete rows whose regressors have the cross-product `gram`."""
    p, r = precision.shape[0], gram.shape[0]
    right = jnp.concatenate([gram.ravel(), jnp.zeros(p * r), linalg.vech(n * precision / 2)])
    return assemble(jnp.outer(linalg.vech(precision), right), p, r)
