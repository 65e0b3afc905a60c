"""Incomplete rows reduced to cross-products per missingness pattern, so that an E step's cost is free of n.

For a pattern with n rows, let P be inv(cov[o, o]) padded with zeros, and r and S the sum and cross-product of
the residuals, which are zero in the gaps. Its log-likelihood is -(n log det cov[o, o] + tr(P S)) / 2 plus a
constant, with gradients P r in the mean and (P S P - n P) / 2 in the covariance.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmiss.kernels.em.rows import Expected, as_block, block_length, split
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.gaussian import LOG_2PI, Block, observed_part


class Patterns(NamedTuple):
    observed: Array  # (p, G)
    size: Array  # (G,)
    total: Array  # (p, G)
    cross: Array  # (p, p, G)


class Scores(NamedTuple):
    """Each pattern's share of the likelihood's derivatives."""

    size: Array  # (G,)
    precision: Array  # (p, p, G): P
    first: Array  # (p, G): P r
    second: Array  # (p, p, G): P S P


def worthwhile(n: int, p: int, q: int) -> bool:
    """Whether a table of all 2^q patterns makes a cheaper E step than the rows do."""
    return 2**q * p**3 <= 100 * n and 2**q * p * p <= 1 << 20


def tabulate(columns: Array, incomplete: Array) -> Patterns:
    """Reduce `columns` (p, n) to the 2^q patterns of the columns `incomplete`."""
    (p, n), q = columns.shape, incomplete.shape[0]
    bits = ((jnp.arange(p)[:, None] == incomplete) << jnp.arange(q)).sum(1, dtype=jnp.int32)
    length = block_length(n, (p + 1) ** 2)

    def add(sums: Array, block: Block) -> tuple[Array, None]:
        z = jnp.concatenate([block.weight[None], block.values]).T
        pattern = (block.gaps * bits[:, None]).sum(0, dtype=jnp.int32)
        return sums.at[pattern].add(z[:, :, None] * z[:, None], mode="promise_in_bounds"), None

    blocks = jax.tree.map(lambda a: split(a, length), as_block(columns, incomplete))
    sums = jnp.moveaxis(lax.scan(add, jnp.zeros((2**q, p + 1, p + 1)), blocks)[0], 0, -1)
    return Patterns(bits[:, None] & jnp.arange(2**q) == 0, sums[0, 0], sums[0, 1:], sums[1:, 1:])


def pair_sums(patterns: Patterns) -> tuple[Array, Array]:
    """How often each pair of columns is observed together, and the sum of their products there."""
    return (patterns.observed[:, None] * patterns.observed * patterns.size).sum(-1), patterns.cross.sum(-1)


def scores(patterns: Patterns, mean: Array, cov: Array) -> tuple[Array, Scores]:
    """The log-likelihood and each pattern's scores."""
    precision, logdet = linalg.masked_inverse(cov[:, :, None], patterns.observed)
    centre = jnp.where(patterns.observed, mean[:, None], 0.0)
    total = patterns.total - patterns.size * centre
    cross = patterns.cross - total[:, None] * centre[None] - centre[:, None] * patterns.total[None]
    weighted = linalg.product(precision, cross)
    constant = patterns.observed.sum(0) * LOG_2PI
    loglik = -(patterns.size * (logdet + constant) + jnp.trace(weighted)).sum() / 2
    first, second = linalg.apply(precision, total), linalg.product(weighted, precision)
    return loglik, Scores(patterns.size, precision, first, second)


def row_scores(block: Block, mean: Array, cov: Array) -> Scores:
    """Scores with each row as a pattern of its own."""
    precision, first, _ = observed_part(cov, ~block.gaps, (block.values - mean[:, None]) * block.weight)
    return Scores(block.weight, precision, first, first[:, None] * first[None])


def expect(patterns: Patterns, mean: Array, cov: Array) -> Expected:
    """The E step."""
    loglik, s = scores(patterns, mean, cov)
    gradient = (s.second - s.size * s.precision).sum(-1)
    cross = patterns.size.sum() * cov + linalg.product(linalg.product(cov, gradient), cov)
    return Expected(loglik, linalg.apply(cov, s.first.sum(-1)), cross)
