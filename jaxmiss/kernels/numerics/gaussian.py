"""Conditioning a multivariate normal on the observed part of each row.

With precision K, a row's residual r = x - mean set to zero in its gaps m, and C = inv(K[m, m]):

    r[m] | observed ~ N(-C (K r)[m], C),        log det cov[o, o] = log det cov + log det K[m, m].

Only a matrix as large as the row's number of gaps is inverted. The derivatives of a likelihood need the inverse of
cov[o, o] itself, which `observed_part` gives. Rows lie along the last axis.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.sums import IN_BOUNDS

LOG_2PI = math.log(2 * math.pi)


class Gaussian(NamedTuple):
    mean: Array  # (p,)
    precision: Array  # (p, p)
    logdet: Array  # of the covariance; not finite unless that is positive definite

    @classmethod
    def of(cls, mean: Array, cov: Array) -> "Gaussian":
        return cls(mean, *linalg.inverse(cov))


class Block(NamedTuple):
    """G rows, whose gaps all lie in q of the p columns."""

    values: Array  # (p, G), zero in the gaps
    gaps: Array  # (p, G)
    weight: Array  # (G,), zero for an empty row, which is stored without gaps
    slots: Array | None = None  # (w, G): which of the q columns each row lacks; q + k if slot k is spare


class Conditional(NamedTuple):
    residual: Array  # (p, G): x - mean, the gaps holding their conditional means (or draws)
    log_density: Array  # (G,), of the observed values
    cov: Array  # (w, w, G), of the gaps in the order of `slots`, or of all q columns without slots
    cells: Array | None  # (w, w, G): where `cov` lies in the flattened, padded matrix of all q columns


def condition(model: Gaussian, block: Block, incomplete: Array, noise: Array | None = None) -> Conditional:
    """Condition each row's gaps on its observed values. `incomplete` (q,) lists the columns with gaps, in order.

    `noise` (q, G), whose columns are N(0, K[incomplete, incomplete]), turns the conditional means into
    draws, since C noise[m] is N(0, C).
    """
    p, q = model.mean.shape[0], incomplete.shape[0]
    residual = jnp.where(block.gaps, 0.0, block.values - model.mean[:, None])
    pull = linalg.transform(model.precision, residual)
    quadratic = (pull * residual).sum(0)
    among = slice(None) if q == p else incomplete
    precision = model.precision[among][:, among]
    if block.slots is None:
        cov, logdet = linalg.pattern_inverse(precision, block.gaps[among])
        pull, cells = pull[among], None
    else:
        real, slots = block.slots < q, jnp.minimum(block.slots, q - 1)
        # An identity block after the q x q precision serves the spare slots.
        cells = linalg.materialise(block.slots[:, None] * (q + len(slots)) + block.slots[None])
        padded = jnp.eye(q + slots.shape[0]).at[:q, :q].set(precision).reshape(-1)
        gathered = padded.at[cells].get(**IN_BOUNDS)
        cov, logdet = linalg.materialise(linalg.inverse(linalg.materialise(gathered)))
        columns = incomplete[slots]
        pull = real * jnp.take_along_axis(pull, columns, 0, **IN_BOUNDS)
        if noise is not None:
            noise = real * jnp.take_along_axis(noise, slots, 0, **IN_BOUNDS)
    shift = linalg.apply(cov, pull)
    quadratic = quadratic - (shift * pull).sum(0)
    if noise is not None:
        shift = linalg.apply(cov, pull + noise)
    if block.slots is None and q == p:
        residual = residual - shift
    elif block.slots is None:
        residual = residual - linalg.transform((jnp.arange(p)[:, None] == incomplete).astype(float), shift)
    else:
        residual = residual.at[columns, jnp.arange(residual.shape[1])].add(linalg.materialise(-shift), **IN_BOUNDS)
    observed = p - block.gaps.sum(0, dtype=jnp.int32)
    return Conditional(residual, -(quadratic + logdet + model.logdet + observed * LOG_2PI) / 2, cov, cells)


def observed_part(cov: Array, seen: Array, residual: Array) -> tuple[Array, Array, Array]:
    """P (p, p, G), which is inv(cov[o, o]) padded with zeros; P `residual`; and the observed values' log density."""
    precision, logdet = linalg.materialise(linalg.pattern_inverse(cov, seen))
    pull = linalg.materialise(linalg.apply(precision, residual))
    return precision, pull, -((residual * pull).sum(0) + logdet + seen.sum(0) * LOG_2PI) / 2


def total_cov(given: Conditional, weight: Array, incomplete: Array) -> Array:
    """The weighted sum (p, p) over rows of the gaps' conditional covariance."""
    p, q = given.residual.shape[0], incomplete.shape[0]
    if given.cells is None:
        total = (given.cov * weight).sum(-1)
    else:
        size, weighted = q + given.cells.shape[0], linalg.materialise(given.cov * weight)
        total = jnp.zeros(size * size).at[given.cells].add(weighted, **IN_BOUNDS).reshape(size, size)[:q, :q]
    return jnp.zeros((p, p)).at[incomplete[:, None], incomplete].set(total)


@jax.jit
def sampling_cov(cov: Array, n: Array | float) -> Array:
    """The covariance of (mean, vech cov) estimated from n complete normal rows."""
    a, b = linalg.vech_indices(cov.shape[0])
    second = cov[a][:, a] * cov[b][:, b] + cov[a][:, b] * cov[b][:, a]
    zeros = jnp.zeros((cov.shape[0], len(a)))
    return jnp.block([[cov, zeros], [zeros.T, second]]) / n


def unexplained(cov: Array, precision: Array) -> Array:
    """1 - R^2 of each column on all the others: near zero for collinear columns."""
    return 1 / (jnp.diagonal(cov) * jnp.diagonal(precision))
