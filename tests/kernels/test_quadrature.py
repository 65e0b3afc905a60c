"""Adaptive Gauss-Hermite quadrature against a dense grid, and its derivatives against finite differences."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from jaxmiss.kernels.numerics.quadrature import Integrand, adapt, hermite_rule, log_integrals

RNG = np.random.default_rng(0)
T, Y, OWNER = RNG.normal(size=(3, 5)), RNG.poisson(2.0, (3, 5)).astype(float), np.array([0, 1, 1, 2, 0])
X = np.array([0.3, 0.8, -0.5])


@dataclass(frozen=True)
class Counts(Integrand):
    def log_density(self, local, data, u):
        eta = local[0] + local[1] * u[0] + (local[2] * u[1] + 0.2 * u[0]) * data[0]
        return (data[1] * eta - jnp.exp(eta)).sum(0)


def total(x, rule):
    local = x[:, None] * jnp.ones(5)
    at = adapt(Counts(), local, (T, Y), jnp.zeros((2, 3)), OWNER)
    return log_integrals(Counts(), local, (T, Y), at, rule, OWNER).sum()


def test_the_integral_and_its_derivatives_through_the_mode():
    @jax.jit
    def derivatives(x, rule):
        (value, gradient), (_, hessian) = jax.vmap(
            lambda v: jax.jvp(lambda x: jax.value_and_grad(total)(x, rule), (x,), (v,)), out_axes=(None, 0)
        )(np.eye(3))
        return value, gradient, hessian

    a, b = (u.reshape(-1, 1, 1) for u in np.meshgrid(*[np.arange(-8, 8, 0.08)] * 2))
    eta = X[0] + X[1] * a + (X[2] * b + 0.2 * a) * T
    h = (Y * eta - np.exp(eta)).sum(1) @ np.eye(3)[OWNER] - (a * a + b * b)[:, 0] / 2
    assert_allclose(derivatives(X, hermite_rule(31))[0], (logsumexp(h, 0) + np.log(0.08**2 / 2 / np.pi)).sum(), 1e-9)
    for rule in map(hermite_rule, (1, 2, 5)):
        _, gradient, hessian = derivatives(X, rule)
        ahead, behind = ([derivatives(X + sign * 1e-5 * v, rule) for v in np.eye(3)] for sign in (1, -1))
        for order, exact in enumerate((gradient, hessian)):
            differences = [(a[order] - b[order]) / 2e-5 for a, b in zip(ahead, behind, strict=True)]
            assert_allclose(exact, differences, rtol=1e-6, atol=1e-7)
