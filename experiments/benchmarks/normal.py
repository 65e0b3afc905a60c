"""The multivariate normal: B1, S1, a million replicates, and the shipped study."""

import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import jaxmiss as jm
from benchmarks.timing import CORES, PEERS, median_time, peak_gigabytes, peer_seconds, require_agreement, timed

NORM = ["Rscript", PEERS / "norm.R"]
B1 = {
    "methods": [{"name": "em", "standard_errors": False, "tolerance": 1e-6}],
    "data": {"model": "normal", "n": 500, "mean": [0] * 5, "correlation": 0.5},
    "missing": {"mechanism": "mcar", "rate": 0.3},
    "analysis": {"predictors": []},
}


def _peer_fit(folder, frame, times):
    frame.to_csv(folder / "x.csv", index=False)
    seconds = peer_seconds([*NORM, "fit", folder / "x.csv", folder / "answer.txt", times])
    answer = np.loadtxt(folder / "answer.txt")
    return seconds, answer[0], answer[1:]


def _study(folder, seed, replicates):
    return jm.run_study(B1 | {"seed": seed}, folder / str(seed), replicates=replicates, progress=False, report=False)


def b1(folder, peers):
    count = 100_000
    first, _ = timed(_study, folder, 0, count)
    seconds, study = median_time(lambda seed: _study(folder, seed, count), [1, 2, 3])
    result = {"row": "B1 normal EM, per replicate", "ours": seconds / count, "compile": first - seconds, "target": 4}
    result["memory"] = peak_gigabytes()
    if peers:
        result["peer"] = peer_seconds([*NORM, "replicates", 5000], CORES) / (5000 * CORES)
        differences = []
        for replicate in range(5):
            _, mean, cov = _peer_fit(folder, study.replay(replicate), 1)
            sd = np.sqrt(np.diagonal(cov))
            theirs = np.r_[mean, sd**2, (cov / np.outer(sd, sd))[np.triu_indices(5, 1)]]
            differences.append(np.abs(study.estimates.query("replicate == @replicate")["estimate"] - theirs).max())
        result["difference"] = require_agreement(max(differences), 1e-5)
    return [result]


def million(folder, peers):
    seconds, study = timed(_study, folder, 0, 1_000_000)
    assert (study.summary["n_ok"] == 1_000_000).all()
    return [{"row": "A million replicates of B1", "ours": seconds}]


def s1(folder, peers):
    def table(seed):
        rng = np.random.default_rng(seed)
        x = rng.multivariate_normal(np.zeros(20), 0.5 + 0.5 * np.eye(20), 100_000)
        return pd.DataFrame(np.where(rng.random(x.shape) < 0.2, np.nan, x))

    def fit(frame):
        result = jm.normal(frame, standard_errors=False, tolerance=1e-6)
        return result, result.tidy()

    first, _ = timed(fit, table(0))
    seconds, (ours, _) = median_time(fit, map(table, range(1, 8)))
    result = {"row": "S1 normal EM, 100,000 x 20", "ours": seconds, "compile": first - seconds, "target": 3}
    if peers:
        result["peer"], mean, cov = _peer_fit(folder, table(7), 5)
        difference = max(np.abs(ours.mean - mean).max(), np.abs(ours.cov.to_numpy() - cov).max())
        result["difference"] = require_agreement(difference, 1e-5)
    return [result]


def shipped(folder, peers):
    config = Path(__file__).parents[2] / "configs" / "missing_rate.toml"
    results = []
    for cache in ("empty", "filled"):
        command = [sys.executable, "-m", "jaxmiss.cli", "run", config, "--out", folder / cache]
        seconds, _ = timed(subprocess.run, command, check=True, capture_output=True)
        memory = peak_gigabytes(resource.RUSAGE_CHILDREN)
        results.append({"row": f"Shipped study, cache {cache}", "ours": seconds, "memory": memory})
    return results


ROWS = {"B1": b1, "S1": s1, "million": million, "shipped": shipped}
