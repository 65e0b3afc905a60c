"""Slow, obvious NumPy versions of the estimators, which share no code with the package."""

from pathlib import Path

import jax
import numpy as np
import pandas as pd
from scipy import stats

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"


def normal_data(seed, n, p, rate=0.0, correlation=0.5, size=()):
    """Equicorrelated standard normal data with MCAR gaps."""
    rng = np.random.default_rng(seed)
    cov = correlation + (1 - correlation) * np.eye(p)
    # NumPy's default factor is by SVD, which for repeated eigenvalues differs between processors.
    x = rng.multivariate_normal(np.zeros(p), cov, (*size, n), method="cholesky")
    return np.where(rng.random(x.shape) < rate, np.nan, x)


def normal_frame(seed, n, p, rate=0.0):
    return pd.DataFrame(normal_data(seed, n, p, rate), columns=[f"x{j + 1}" for j in range(p)])


def _patterns(x):
    for seen in np.unique(~np.isnan(x), axis=0):
        yield seen, (~np.isnan(x) == seen).all(1)


def loglik(mean, cov, x):
    return sum(
        np.sum(stats.multivariate_normal(mean[o], cov[np.ix_(o, o)]).logpdf(x[rows][:, o]))
        for o, rows in _patterns(x)
        if o.any()
    )


def conditional(mean, cov, row):
    """The row with its gaps' conditional means, and their conditional covariance padded with zeros."""
    o, m = ~np.isnan(row), np.isnan(row)
    slopes = np.linalg.solve(cov[np.ix_(o, o)], cov[np.ix_(o, m)]).T
    filled, spread = row.copy(), np.zeros_like(cov)
    filled[m] = mean[m] + slopes @ (row[o] - mean[o])
    spread[np.ix_(m, m)] = cov[np.ix_(m, m)] - slopes @ cov[np.ix_(o, m)]
    return filled, spread


def em_step(mean, cov, x):
    filled, spreads = zip(*(conditional(mean, cov, row) for row in x), strict=True)
    return np.mean(filled, 0), np.atleast_2d(np.cov(np.transpose(filled), bias=True)) + np.mean(spreads, 0)


def pack(mean, cov):
    return np.r_[mean, cov[np.tril_indices(len(mean))]]


def unpack(theta, p):
    cov = np.zeros((p, p))
    cov[np.tril_indices(p)] = theta[p:]
    return theta[:p], cov + np.tril(cov, -1).T


def jacobian(function, theta, step=1e-5):
    steps = step * np.eye(len(theta))
    return np.stack([(function(theta + h) - function(theta - h)) / (2 * step) for h in steps], -1)


def hessian(function, theta, step=1e-4):
    return jacobian(lambda t: jacobian(function, t, step), theta, step)


def little(mean, cov, x):
    statistic, df = 0.0, -x.shape[1]
    for o, rows in _patterns(x):
        gap = x[rows][:, o].mean(0) - mean[o]
        statistic, df = statistic + rows.sum() * gap @ np.linalg.solve(cov[np.ix_(o, o)], gap), df + o.sum()
    return statistic, df


def assert_share(hits, expected, z=4):
    """The share of true `hits` is within z binomial standard errors of `expected`."""
    hits = np.asarray(hits)
    assert abs(hits.mean() - expected) < z * np.sqrt(expected * (1 - expected) / hits.size), hits.mean()


def assert_unbiased(draws, truth, z=4):
    """The mean over the first axis is within z Monte Carlo errors of `truth`."""
    draws = np.asarray(draws)
    assert np.all(np.abs(draws.mean(0) - truth) <= z * draws.std(0) / np.sqrt(len(draws))), draws.mean(0)


def assert_reproduced(first, second):
    """Equal to the last bit on a CPU. A GPU adds in no fixed order, so there only to rounding."""
    exact = {"check_exact": True} if jax.default_backend() == "cpu" else {"rtol": 1e-9, "atol": 1e-12}
    pd.testing.assert_frame_equal(first, second, **exact)
