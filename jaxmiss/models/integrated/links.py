"""A link's inverse, and the link of the mean over a normal linear predictor, for NumPy arrays."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit, ndtr

MOST_POINTS = 4000


def _cloglog_mean(eta: np.ndarray) -> np.ndarray:
    return -np.expm1(-np.exp(np.minimum(eta, 100)))


MEANS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "logit": expit,
    "probit": ndtr,
    "cloglog": _cloglog_mean,
    "log": np.exp,
}


def _expected(function: Callable[[np.ndarray], np.ndarray], mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """By the trapezoid rule, which unlike Hermite's stays exact to 1e-8 where the curve looks like a step."""
    z = np.linspace(-10, 10, min(MOST_POINTS, 1 + 40 * int(np.ceil(sd.max(initial=1.0)))))
    weights = np.exp(-z * z / 2)
    total = sum(weight * function(mean + sd * point) for point, weight in zip(z, weights / weights.sum(), strict=True))
    return np.maximum(total, 1e-300)


def averaged(link: str, eta: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """link(E mean), where the linear predictor is normal around `eta`."""
    if link in ("log", "probit"):
        return eta + variance / 2 if link == "log" else eta / np.sqrt(1 + variance)
    result, spread = eta.copy(), variance > 0
    eta, sd = eta[spread], np.sqrt(variance[spread])
    if link == "logit":
        rare = _expected(expit, -np.abs(eta), sd)
        result[spread] = np.sign(eta) * (np.log1p(-rare) - np.log(rare))
    else:
        p, rest = _expected(_cloglog_mean, eta, sd), _expected(lambda v: np.exp(-np.exp(np.minimum(v, 100))), eta, sd)
        result[spread] = np.log(np.where(p < 0.5, -np.log1p(-np.minimum(p, 0.5)), -np.log(rest)))
    return result
