"""The likelihoods as functions of the covariance matrices themselves, on rows in any order."""

import jax.numpy as jnp
from jax import Array

from jaxmiss.kernels.mixed.likelihood import loglik, solve
from jaxmiss.kernels.mixed.model import Covariances, Model, Rows, Term
from jaxmiss.kernels.mixed.reduction import reduce
from jaxmiss.kernels.mixed.structures import Residual
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.scaling import whiten


def _factor(cov: Array) -> Array:
    """The Cholesky factor, also of a matrix with variances of zero."""
    zero = jnp.diagonal(cov) == 0
    return linalg.cholesky(linalg.restrict(cov, ~zero) * (1 + 1e-15 * jnp.eye(len(cov)))) * ~zero


def marginal(
    beta: Array | None,
    covs: list[Array],
    residual: Array,
    x: Array,
    y: Array,
    zs: list[Array],
    groups: list[Array],
    counts: list[int],
    visits: Array | None,
    weights: Array,
) -> Array:
    """The log density of y, or the restricted one if `beta` is None. The first grouping makes the blocks."""
    used = ~jnp.isnan(jnp.column_stack([x, y, *zs])).any(1)
    weights, x, y = weights * used, jnp.where(used, x.T, 0.0), jnp.where(used, y, 0.0)
    zs, variance = [jnp.where(used, z.T, 0.0) for z in zs], residual.reshape(-1)[0]
    transform = whiten(x, weights)
    logdet, white = jnp.log(jnp.abs(jnp.diagonal(transform))).sum(), transform.T @ x
    # Without its least-squares fit y has the same restricted likelihood, and loses no digits to a large mean.
    y = y - (beta @ x if beta is not None else (white @ (weights * y) / weights.sum()) @ white)

    def laid(values: Array) -> Array:
        if visits is None:
            return values[..., None, :]
        blank = jnp.zeros((*values.shape[:-1], len(residual), counts[0]), values.dtype)
        return blank.at[..., visits, groups[0]].add(values)

    terms = [Term(len(z), count if j else 1) for j, (z, count) in enumerate(zip(zs, counts, strict=False))]
    structure = None if visits is None else Residual("us", tuple(range(len(residual))))
    model = Model(tuple(terms[:1]), tuple(terms[1:]), structure, counts[0])
    group = (None, *map(laid, groups[1:]))
    rows = Rows(laid(white), laid(y), laid(weights), tuple(map(laid, zs)), group, groups[0] if visits is None else None)
    factors = tuple(_factor(cov / variance) for cov in covs)
    blocks = reduce(model, rows)
    solution = solve(model, blocks, Covariances(factors, None if visits is None else residual[:, :, None] / variance))
    if beta is None:
        return loglik(blocks, solution, variance, 1.0) + logdet
    distance = solution.gamma[model.m : -1]
    return loglik(blocks, solution, variance, 0.0) - distance @ solution.precision @ distance / (2 * variance)


def grouped(x: Array, y: Array, z: Array, groups: Array, count: int) -> tuple[Model, Rows]:
    """The arguments of `fit_lmm` for x (n, p), y (n,) with NaN in the gaps, and effects z (n, q) of `count` groups."""
    rows = Rows(x.T[:, None], jnp.nan_to_num(y)[None], ~jnp.isnan(y)[None], (z.T[:, None],), (None,), groups)
    return Model((Term(z.shape[1]),), blocks=count), rows
