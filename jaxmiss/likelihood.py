"""Log-likelihoods as pure JAX functions. jit, grad, hessian and vmap all work on them."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmiss.errors import InputError
from jaxmiss.kernels.em import normal as _normal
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
