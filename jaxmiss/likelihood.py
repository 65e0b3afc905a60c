"""Log-likelihoods as pure JAX functions. jit, grad, hessian and vmap all work on them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmiss.eh import logpdf as eh  # noqa: F401
from jaxmiss.errors import InputError
from jaxmiss.kernels.em import normal as _normal
from jaxmiss.kernels.mixed.marginal import marginal
from jaxmiss.kernels.regression.integral import logistic_loglik


def _checked(mean: ArrayLike, cov: ArrayLike, x: ArrayLike) -> tuple[Array, Array, Array]:
    mean, cov, x = (jnp.asarray(a, float) for a in (mean, cov, x))
    p = mean.size
    if mean.shape != (p,) or cov.shape != (p, p) or x.ndim not in (1, 2) or x.shape[-1] != p or not x.size:
        raise InputError(
            f"mean, cov and x must have shapes (p,), (p, p) and (n, p), not {mean.shape}, {cov.shape} and {x.shape}."
        )
    return mean, cov, jnp.atleast_2d(x)


def normal(mean: ArrayLike, cov: ArrayLike, x: ArrayLike) -> Array:
    """The log density of the observed values of `x` (n, p) under N(`mean`, `cov`). NaN marks a gap.

    The result is not finite unless `cov` is positive definite.
    """
    return _normal.loglik(*_checked(mean, cov, x))


def logistic(beta: ArrayLike, mean: ArrayLike, cov: ArrayLike, x: ArrayLike, y: ArrayLike) -> Array:
    """The joint log density of the 0/1 responses `y` (n,) and the observed values of `x` (n, p).

    The rows of x are N(`mean`, `cov`), and y is logistic in them with coefficients `beta` (p + 1,), intercept first.
    NaN marks a gap in either.
    """
    mean, cov, x = _checked(mean, cov, x)
    beta, y = jnp.asarray(beta, float), jnp.atleast_1d(jnp.asarray(y, float))
    if beta.shape != (x.shape[1] + 1,) or y.shape != x.shape[:1]:
        raise InputError(
            f"For x of shape {x.shape}, beta and y must be (p + 1,) and (n,), not {beta.shape} and {y.shape}."
        )
    return logistic_loglik(beta, mean, cov, x, y)


def _codes(labels: Any, n: int, count: int | None) -> tuple[Array, int]:
    """Groups as codes, and how many there are at most."""
    if np.shape(labels) != (n,):
        raise InputError(f"groups must have shape ({n},), one for each row, not {np.shape(labels)}.")
    if isinstance(labels, jax.core.Tracer):
        return jnp.unique(labels, return_inverse=True, size=count or n)[1], count or n
    levels, codes = np.unique(np.asarray(labels), return_inverse=True)
    return jnp.asarray(codes), len(levels)


def _mixed(
    beta: Any,
    cov: Any,
    residual: Any,
    x: Any,
    y: Any,
    z: Any,
    groups: Any,
    visits: Any = None,
    weights: Any = None,
    counts: Any = None,
) -> Array:
    x, y, residual = (jnp.asarray(a, float) for a in (x, y, residual))
    n, several = y.size, isinstance(z, list | tuple)
    covs, zs, groups = ([cov], [z], [groups]) if not several else (cov, z, groups)
    if x.ndim != 2 or y.shape != x.shape[:1] or not (beta is None or np.shape(beta) == x.shape[1:]):
        raise InputError(f"beta, x and y must have shapes (p,), (n, p) and (n,); x and y are {x.shape} and {y.shape}.")
    if z is None:
        covs, zs = [], []
    elif not len(covs) == len(zs) == len(groups):
        raise InputError("For several random terms, cov, z and groups are lists of one length.")
    covs, zs = [jnp.atleast_2d(jnp.asarray(c, float)) for c in covs], [jnp.asarray(own, float) for own in zs]
    zs = [own[:, None] if own.ndim == 1 else own for own in zs]
    if any(own.shape != (n, len(c)) or c.shape != (len(c), len(c)) for own, c in zip(zs, covs, strict=True)):
        raise InputError("Each z must have shape (n, q), and its cov (q, q).")
    if residual.shape != (() if visits is None else residual.shape[:1] * 2) or (
        visits is not None and np.shape(visits) != (n,)
    ):
        raise InputError("residual is a variance; or a matrix (T, T), with visits (n,) that number its rows from 0.")
    if (
        visits is not None
        and not isinstance(visits, jax.core.Tracer)
        and not np.isin(visits, range(len(residual))).all()
    ):
        raise InputError(f"visits must be whole numbers from 0 to {len(residual) - 1}.")
    codes, sizes = zip(
        *(_codes(g, n, c) for g, c in zip(groups, np.broadcast_to(counts, len(groups)).tolist(), strict=True)),
        strict=True,
    )
    weights = jnp.ones(n) if weights is None else jnp.asarray(weights, float)
    beta, visits = (
        None if beta is None else jnp.asarray(beta, float),
        None if visits is None else jnp.asarray(visits, int),
    )
    return marginal(beta, covs, residual, x, y, zs, list(codes), list(sizes), visits, weights)


def mixed(
    beta: ArrayLike, cov: Any, residual: ArrayLike, x: ArrayLike, y: ArrayLike, z: Any, groups: Any, **options: Any
) -> Array:
    """The log density of `y` (n,) = `x` (n, p) `beta` + `z` (n, q) b + e. A row with NaN is left out.

    Each of the `groups` (n,) has its own b ~ N(0, `cov`). For several terms, `cov`, `z` and `groups` are lists, with
    the most numerous groups first; for none, `cov` and `z` are None. `residual` is the variance of e; or, given
    ``visits=`` (n,), the covariance (T, T) of e within each of the first groups. ``weights=`` (n,) divide the variance
    of e. If `groups` are traced, ``counts=`` gives their numbers, which are otherwise taken to be n.
    """
    return _mixed(beta, cov, residual, x, y, z, groups, **options)


def reml(cov: Any, residual: ArrayLike, x: ArrayLike, y: ArrayLike, z: Any, groups: Any, **options: Any) -> Array:
    """The restricted log-likelihood of the model of `mixed`, with lme4's constant. `x` must have full rank."""
    return _mixed(None, cov, residual, x, y, z, groups, **options)
