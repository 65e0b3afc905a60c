"""New responses from a linear mixed model."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.kernels.mixed.model import Model, Rows
from jaxmiss.kernels.numerics import linalg, random


def draw(key: Array, model: Model, rows: Rows, beta: Array, theta: Array, variance: Array) -> Array:
    """y (L, S), with new effects for every group."""
    cov, stacks = model.covariances(theta, rows), rows.y.shape[1]
    block, blocks = (np.arange(stacks), stacks) if rows.block is None else (rows.block, model.blocks)
    counts = [term.groups * (blocks if j < len(model.inner) else 1) for j, term in enumerate(model.terms)]
    sizes = np.cumsum([rows.y.size, *(term.q * count for term, count in zip(model.terms, counts, strict=True))])
    noise, *effects = jnp.split(random.normal(key, (int(sizes[-1]),)), sizes[:-1])
    noise, observed = noise.reshape(rows.y.shape), rows.weight > 0
    if cov.residual is not None:
        matrix = jnp.repeat(cov.residual, stacks // cov.residual.shape[2], 2)
        padded = jnp.where(observed[:, None] & observed, matrix, np.eye(len(matrix))[:, :, None])
        noise = linalg.apply(linalg.cholesky(padded), noise)
    noise = noise / jnp.sqrt(jnp.where(observed, rows.weight, 1.0))
    for j, (term, factor, own) in enumerate(zip(model.terms, cov.factors, effects, strict=True)):
        group = 0 if rows.group[j] is None else rows.group[j]
        index = block[None] * term.groups + group if j < len(model.inner) else group
        noise += (rows.z[j] * linalg.materialise(linalg.transform(factor, own.reshape(term.q, -1)))[:, index]).sum(0)
    return jnp.tensordot(beta, rows.x, 1) + jnp.sqrt(variance) * linalg.materialise(noise)
