"""Slow, obvious likelihoods of generalised and nonlinear mixed models, which share no code with the package."""

import itertools
import json

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from tests.oracles import DATA, ROOT

REFERENCE = json.loads((ROOT / "tests" / "reference" / "integrated.json").read_text())


def read(name):
    return pd.read_csv(
        next(path for folder in (DATA, ROOT / "configs" / "data") for path in folder.glob(f"{name}.csv*"))
    )


def brute_force(log_density, codes, q, step=0.1):
    """The sum over groups of log E exp(the sum of their rows of ``log_density(u)``), by a dense grid in u (q, K, 1)."""
    u = np.array(list(itertools.product(np.arange(-7, 7, step), repeat=q))).T[:, :, None]
    h = log_density(u) @ np.eye(codes.max() + 1)[codes] - (u * u).sum(0) / 2
    return (logsumexp(h, axis=0) + q * np.log(step / np.sqrt(2 * np.pi))).sum()


def dense_laplace(log_density, slopes, fixed, z):
    """Laplace's approximation for eta = fixed + z u, with the mode and the curvature there."""
    u = np.zeros(z.shape[1])
    for _ in range(100):
        first, second = slopes(fixed + z @ u)
        curvature = (z.T * second) @ z + np.eye(len(u))
        step = np.linalg.solve(curvature, z.T @ first - u)
        if np.abs(step).max() < 1e-12:
            break
        u += step / max(1.0, np.abs(step).max())
    return log_density(fixed + z @ u).sum() - u @ u / 2 - np.linalg.slogdet(curvature)[1] / 2, u, curvature


def assert_is_the_maximum(fit, loglik, x, tolerance, h=1e-3):
    """`loglik` at x, which begins with the coefficients, gives the fit's value and errors, and has no slope."""
    steps = h * np.eye(len(x))
    ahead, behind, value = np.array([loglik(x + s) for s in steps]), np.array([loglik(x - s) for s in steps]), loglik(x)
    own, hessian = ahead + behind - 2 * value, np.zeros((len(x), len(x)))
    for i, j in itertools.combinations(range(len(x)), 2):
        both = loglik(x + steps[i] + steps[j]) + loglik(x - steps[i] - steps[j]) - 2 * value
        hessian[i, j] = hessian[j, i] = (both - own[i] - own[j]) / 2
    cov = np.linalg.inv(-(hessian + np.diag(own)) / h**2)
    errors = np.sqrt(np.diagonal(cov))
    assert abs(fit.llf - value) < tolerance
    assert np.abs(cov @ (ahead - behind) / (2 * h) / errors).max() < 1e-3
    np.testing.assert_allclose(fit.bse, errors[: len(fit.terms)], rtol=1e-3)
    return cov
