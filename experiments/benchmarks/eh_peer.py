"""The collapsed Gibbs sweep for EH regression with the article's gamma variables, in vectorised NumPy.

python eh_peer.py RELAXATION FILE ...   Each CSV file holds the covariates and then y; the draws go beside it.
"""

import sys
import time
from pathlib import Path

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs, dtrtrs

WARMUP, DRAWS = 500, 1000


def chain(rng, x, y, relaxation):
    """Draws of beta under jaxmiss's default priors, with gamma = 1."""
    n, k = x.shape
    unit = (1.4826 * np.median(np.abs(y - np.median(y)))) ** 2
    beta, u, heavy, variance, kept = np.zeros(k), np.ones(n), np.zeros(n, bool), unit, []
    for sweep in range(WARMUP + DRAWS):
        weighted = x.T / u
        root = dpotrf(weighted @ x, lower=1)[0]
        mean, noise = dpotrs(root, weighted @ y, lower=1)[0], dtrtrs(root, rng.standard_normal(k), lower=1, trans=1)[0]
        pull = relaxation * (sweep > 30)
        beta = mean - pull * (beta - mean) + np.sqrt(variance * (1 - pull**2)) * noise
        square = (y - x @ beta) ** 2
        variance = (rng.exponential() / (1 / variance + 1 / unit) + (square / u).sum() / 2) / rng.gamma((n + 1) / 2)
        square /= variance
        kept.append(beta)
        if sweep < 30:  # a robust start
            u, heavy = (1 + square) / 2, square > 9
            continue
        m, size = np.count_nonzero(heavy), np.sqrt(square)
        s = rng.beta(1 + m, 1 + n - m)
        w = rng.standard_gamma(1.0 + heavy) / (1 + heavy * np.log1p(u))
        log_v = np.log(rng.standard_gamma(w + 1)) - np.where(heavy, np.log1p(u), rng.standard_exponential(n) / w)
        rate = np.exp(log_v / 2) * np.sqrt(2)
        log_odds = np.log(s / (1 - s) * np.sqrt(np.pi)) + log_v / 2 - size * rate + square / 2
        heavy = rng.logistic(size=n) < log_odds
        size, rate, u = size[heavy], rate[heavy], np.ones(n)
        u[heavy] = rng.wald(size / rate, size * size) + (rng.standard_normal(len(size)) / rate) ** 2
    return np.array(kept[WARMUP:])


if __name__ == "__main__":
    paths, generator = list(map(Path, sys.argv[2:])), np.random.default_rng(0)
    tables = [np.loadtxt(path, delimiter=",", skiprows=1) for path in paths]
    start = time.perf_counter()
    chains = [chain(generator, np.c_[np.ones(len(t)), t[:, :-1]], t[:, -1], float(sys.argv[1])) for t in tables]
    seconds = time.perf_counter() - start
    for path, draws in zip(paths, chains, strict=True):
        np.save(path.with_suffix(".npy"), draws)
    print(seconds)
