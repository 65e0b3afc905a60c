"""Log-likelihoods as pure JAX functions. jit, grad, hessian and vmap all work on them."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmiss.errors import InputError
from jaxmiss.kernels.em import normal as _normal


def normal(mean: ArrayLike, cov: ArrayLike, x: ArrayLike) -> Array:
    """The log density of the observed values of `x` (n, p) under N(`mean`, `cov`). NaN marks a gap.

    The result is not finite unless `cov` is positive definite.
    """
    mean, cov, x = (jnp.asarray(a, float) for a in (mean, cov, x))
    p = mean.size
    if mean.shape != (p,) or cov.shape != (p, p) or x.ndim not in (1, 2) or x.shape[-1] != p or not x.size:
        raise InputError(
            f"mean, cov and x must have shapes (p,), (p, p) and (n, p), not {mean.shape}, {cov.shape} and {x.shape}."
        )
    return _normal.loglik(mean, cov, jnp.atleast_2d(x))
