"""Student t critical values on the device, for degrees of freedom that vary by replicate."""

from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

SMALLEST_DF = 0.5
DEGREE = 40


@cache
def _coefficients(level: float) -> np.ndarray:
    from scipy.special import stdtrit

    def log_quantile(x: np.ndarray) -> np.ndarray:
        return np.log(stdtrit(SMALLEST_DF / ((x + 1) / 2) ** 2, (1 + level) / 2))

    return np.polynomial.chebyshev.chebinterpolate(log_quantile, DEGREE)


def critical_value(df: Array, level: float) -> Array:
    """The t with P(|T| < t) = `level`, from a Chebyshev series for log t in df^(-1/2). df may be infinite."""
    x = 2 * jnp.sqrt(SMALLEST_DF / jnp.maximum(df, SMALLEST_DF)) - 1
    constant, rest = _coefficients(level)[0], _coefficients(level)[:0:-1]

    def clenshaw(state: tuple[Array, Array], coefficient: Array) -> tuple[tuple[Array, Array], None]:
        return (coefficient + 2 * x * state[0] - state[1], state[0]), None

    (first, second), _ = lax.scan(clenshaw, (jnp.zeros_like(x), jnp.zeros_like(x)), jnp.asarray(rest))
    return jnp.exp(constant + x * first - second)
