"""The distribution of a response y given its linear predictor eta, with the derivatives in eta in closed form.

All are log-concave in eta. Log densities leave out the term in y alone: log C(trials, y), or -log y!.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmiss.kernels.numerics import random

SHIFT = 8  # the argument from which Stirling's series is exact to 1e-11


@jax.custom_jvp
def _expit(eta: Array) -> Array:
    small = jnp.exp(-jnp.abs(eta))
    return jnp.where(eta > 0, 1.0, small) / (1 + small)


@jax.custom_jvp
def _softplus(eta: Array) -> Array:
    return jnp.maximum(eta, 0.0) + jnp.log(1 + jnp.exp(-jnp.abs(eta)))


_expit.defjvps(lambda tangent, p, _: tangent * (p * (1 - p)))
_softplus.defjvps(lambda tangent, _, eta: tangent * _expit(eta))


def _log1p_ratio(t: Array) -> Array:
    """log(1 + t) / t, smooth at zero."""
    small = t < 1e-3
    safe = jnp.where(small, 1.0, t)
    return jnp.where(small, 1 + t * (t * (1 / 3 + t * (t / 5 - 1 / 4)) - 1 / 2), jnp.log1p(safe) / safe)


def _poisson(key: Array, mean: Array) -> Array:
    """``jax.random.poisson`` rounds to float32, which spoils large means. This binomial's variance is 1e-6 short."""
    trials = jnp.ceil(1e6 * jnp.maximum(mean, 1.0))
    return jax.random.binomial(key, trials, mean / trials)


@dataclass(frozen=True)
class Family:
    """`alpha` is the dispersion, of a family that has one."""

    dispersed: ClassVar[bool] = False

    def mean(self, eta: Array) -> Array:
        """Per trial."""
        raise NotImplementedError

    def variance(self, mean: Array, alpha: Any) -> Array:
        raise NotImplementedError

    def guess(self, y: Array, trials: Array) -> Array:
        """About the eta at which y is typical."""
        raise NotImplementedError

    def log_density(self, eta: Array, y: Array, trials: Array, alpha: Any) -> Array:
        """The terms that depend on eta."""
        raise NotImplementedError

    def slopes(self, eta: Array, y: Array, trials: Array, alpha: Any) -> tuple[Array, Array]:
        """The first derivative, and minus the second."""
        raise NotImplementedError

    def rest(self, y: Array, alpha: Any) -> Any:
        """The terms in alpha and y."""
        return 0.0

    def draw(self, key: Array, eta: Array, trials: Array | None, alpha: Any) -> Array:
        raise NotImplementedError


class Logit(Family):
    def mean(self, eta: Array) -> Array:
        return _expit(eta)

    def variance(self, mean: Array, alpha: Any) -> Array:
        return mean * (1 - mean)

    def guess(self, y: Array, trials: Array) -> Array:
        return jnp.log((y + 0.5) / (trials - y + 0.5))

    def log_density(self, eta: Array, y: Array, trials: Array, alpha: Any) -> Array:
        return y * eta - trials * _softplus(eta)

    def slopes(self, eta: Array, y: Array, trials: Array, alpha: Any) -> tuple[Array, Array]:
        p = _expit(eta)
        return y - trials * p, trials * p * (1 - p)

    def draw(self, key: Array, eta: Array, trials: Array | None, alpha: Any) -> Array:
        if trials is None:
            return (jax.random.uniform(key, eta.shape) < self.mean(eta)).astype(float)
        return jax.random.binomial(key, trials, self.mean(eta))


class Probit(Logit):
    def mean(self, eta: Array) -> Array:
        return lax.erfc(-eta / math.sqrt(2)) / 2

    def guess(self, y: Array, trials: Array) -> Array:
        return super().guess(y, trials) / 1.7

    def _sides(self, eta: Array) -> tuple[Array, Array]:
        """eta and -eta, short of where Phi underflows, and Phi of them."""
        both = jnp.multiply.outer(np.array([1.0, -1.0]), jnp.clip(eta, -25, 25))
        return both, self.mean(both)

    def log_density(self, eta: Array, y: Array, trials: Array, alpha: Any) -> Array:
        logs = jnp.log(self._sides(eta)[1])
        return y * logs[0] + (trials - y) * logs[1]

    def slopes(self, eta: Array, y: Array, trials: Array, alpha: Any) -> tuple[Array, Array]:
        both, p = self._sides(eta)
        hazard = jnp.exp(-both * both / 2 - jnp.log(p)) / math.sqrt(2 * math.pi)
        bend = hazard * (hazard + both)
        return y * hazard[0] - (trials - y) * hazard[1], y * bend[0] + (trials - y) * bend[1]


class Cloglog(Logit):
    def _rate(self, eta: Array) -> Array:
        return jnp.exp(jnp.clip(eta, -100, 100))

    def mean(self, eta: Array) -> Array:
        return -jnp.expm1(-self._rate(eta))

    def guess(self, y: Array, trials: Array) -> Array:
        return jnp.log(jnp.log((trials + 1) / (trials - y + 0.5)))

    def log_density(self, eta: Array, y: Array, trials: Array, alpha: Any) -> Array:
        return y * jnp.log(self.mean(eta)) - (trials - y) * self._rate(eta)

    def slopes(self, eta: Array, y: Array, trials: Array, alpha: Any) -> tuple[Array, Array]:
        rate = self._rate(eta)
        ratio = rate / self.mean(eta)
        first = ratio * jnp.exp(-rate)
        return y * first - (trials - y) * rate, y * first * (ratio - 1) + (trials - y) * rate


class Poisson(Family):
    def mean(self, eta: Array) -> Array:
        return jnp.exp(eta)

    def variance(self, mean: Array, alpha: Any) -> Array:
        return mean * (1 + alpha * mean)

    def guess(self, y: Array, trials: Array) -> Array:
        return jnp.log(y + 0.5)

    def log_density(self, eta: Array, y: Array, trials: Array, alpha: Any) -> Array:
        return y * eta - jnp.exp(eta)

    def slopes(self, eta: Array, y: Array, trials: Array, alpha: Any) -> tuple[Array, Array]:
        return y - jnp.exp(eta), jnp.exp(eta)

    def draw(self, key: Array, eta: Array, trials: Array | None, alpha: Any) -> Array:
        return _poisson(key, jnp.exp(eta))


class NegativeBinomial(Poisson):
    """The variance is mean + alpha mean^2. Every term is smooth at alpha = 0, which is Poisson's distribution."""

    dispersed = True

    def log_density(self, eta: Array, y: Array, trials: Array, alpha: Any) -> Array:
        mean = jnp.exp(eta)
        return y * eta - (1 + alpha * y) * mean * _log1p_ratio(alpha * mean)

    def slopes(self, eta: Array, y: Array, trials: Array, alpha: Any) -> tuple[Array, Array]:
        mean = jnp.exp(eta)
        share = 1 / (1 + alpha * mean)
        return (y - mean) * share, mean * share * share * (1 + alpha * y)

    def rest(self, y: Array, alpha: Any) -> Array:
        """The sum of log(1 + j alpha) over j < y: the first few terms as they are, the others by Stirling's series."""
        j = np.arange(SHIFT + 1.0).reshape(-1, *[1] * y.ndim)
        later, shifted = jnp.maximum(y - SHIFT, 0), alpha / (1 + SHIFT * alpha)
        first = (jnp.where(j < SHIFT, j < y, later) * jnp.log1p(j * alpha)).sum(0)
        t = later * shifted
        inverse = jnp.stack([shifted / (1 + t), jnp.broadcast_to(shifted, t.shape)])
        s = inverse * inverse
        series = inverse * (1 / 12 + s * (s * (1 / 1260 - s / 1680) - 1 / 360))
        return first + (later + t * (later - 0.5)) * _log1p_ratio(t) - later + series[0] - series[1]

    def draw(self, key: Array, eta: Array, trials: Array | None, alpha: Any) -> Array:
        """Poisson, with the mean times a gamma variable: one of shape a + 1 times U^(1 / a) has shape a."""
        mixing, counting = jax.random.split(key)
        alpha, normals = jnp.maximum(alpha, 1e-10), random.normal(mixing, (random.NORMALS_PER_CHI_SQUARE + 2, eta.size))
        gamma = random.chi_square(normals[2:], jnp.full(eta.size, 2 / alpha + 2)) / 2
        gamma *= jnp.exp(-alpha * (normals[0] ** 2 + normals[1] ** 2) / 2)
        return _poisson(counting, jnp.exp(eta) * alpha * gamma.reshape(eta.shape))


FAMILIES: dict[str, dict[str, Family]] = {
    "binomial": {"logit": Logit(), "probit": Probit(), "cloglog": Cloglog()},
    "poisson": {"log": Poisson()},
    "negative_binomial": {"log": NegativeBinomial()},
}
