"""Multinomial logit models, for incomplete categorical covariates and for the indicators of missingness.

Coefficients are (levels - 1, r) against the first level, and regressors are (r, n).
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxmiss.kernels.numerics import linalg


def indicators(codes: Array, levels: int) -> Array:
    """(levels - 1, n): which level other than the first each row has."""
    return (codes == jnp.arange(1, levels)[:, None]).astype(float)


def log_probabilities(coefficients: Array, regressors: Array) -> Array:
    """(levels, n)."""
    eta = linalg.transform(coefficients, regressors)
    return jax.nn.log_softmax(jnp.concatenate([jnp.zeros_like(eta[:1]), eta]), axis=0)


def log_likelihood(coefficients: Array, regressors: Array, codes: Array) -> Array:
    """(n,)."""
    logs = log_probabilities(coefficients, regressors)
    return jnp.where(codes == jnp.arange(len(logs))[:, None], logs, 0.0).sum(0)


def derivatives(coefficients: Array, regressors: Array, codes: Array, weight: Array) -> tuple[Array, Array]:
    """Each row's unweighted score (size, n) in the flattened coefficients, and the weighted information."""
    count, r = coefficients.shape
    eta = linalg.transform(coefficients, regressors)
    probability = jax.nn.sigmoid(eta) if count == 1 else jnp.exp(log_probabilities(coefficients, regressors))[1:]
    scores = linalg.outer(indicators(codes, count + 1) - probability, regressors)
    spread = weight * probability[:, None] * (jnp.eye(count)[:, :, None] - probability)
    if count == 1:
        information = (spread[:, :, None] * regressors) @ regressors.T
    else:  # each pair of levels once
        blocks = (linalg.vech(spread)[:, None] * regressors) @ regressors.T
        information = linalg.unvech(blocks, count)
    return scores, information.transpose(0, 2, 1, 3).reshape(count * r, count * r)
