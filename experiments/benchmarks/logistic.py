"""Logistic regression with missing covariates: B3, B4, S3 and a large fit."""

import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd

import jaxmiss as jm
from benchmarks.timing import CORES, PEERS, median_time, peak_gigabytes, peer_seconds, require_agreement, timed

MISAEM = [sys.executable, PEERS / "misaem_peer.py"]
DESIGN = tomllib.loads((Path(__file__).parents[2] / "configs" / "saem_coverage.toml").read_text())["data"]
PEER_REPLICATES = 10


def _replicates(folder, peers, method, row, count, target):
    def study(seed):
        config = {"seed": seed, "methods": [method], "data": DESIGN | {"n": 200}, "missing": {"rate": 0.3}}
        return jm.run_study(config, folder / str(seed), replicates=count, progress=False, report=False)

    first, _ = timed(study, 0)
    seconds, last = timed(study, 1)
    result = {
        "row": row,
        "ours": seconds / count,
        "compile": first - seconds,
        "target": target,
        "memory": peak_gigabytes(),
    }
    if peers:
        paths = [folder / f"{replicate}.csv" for replicate in range(PEER_REPLICATES)]
        for replicate, path in enumerate(paths):
            last.replay(replicate).to_csv(path, index=False)
        result["peer"] = peer_seconds([*MISAEM, *paths], CORES) / (PEER_REPLICATES * CORES)
        ours = last.estimates.query("replicate < @PEER_REPLICATES")
        theirs = np.concatenate([np.loadtxt(path.with_suffix(".txt")) for path in paths])
        # The peer's own Monte Carlo error is a few tenths of a standard error here.
        result["difference"] = require_agreement(((ours["estimate"] - theirs).abs() / ours["std_error"]).median(), 0.5)
    return [result]


def _table(seed, n, p):
    rng = np.random.default_rng(seed)
    x = rng.multivariate_normal(np.zeros(p), 0.3 + 0.7 * np.eye(p), n)
    y = x @ np.linspace(-1, 1, p) * np.sqrt(10 / p) + rng.logistic(size=n) > 0
    return pd.DataFrame(np.where(rng.random(x.shape) < 0.2, np.nan, x)).add_prefix("x").assign(y=y.astype(int))


def _fit(frame):
    fit = jm.logistic("y ~ .", frame)
    assert fit.status == "ok"
    return fit.tidy()


def s3(folder, peers):
    first, _ = timed(_fit, _table(0, 10_000, 10))
    seconds, ours = median_time(_fit, [_table(seed, 10_000, 10) for seed in range(1, 8)])
    result = {"row": "S3 logistic, 10,000 x 10", "ours": seconds, "compile": first - seconds, "target": 100}
    if peers:
        _table(7, 10_000, 10).to_csv(folder / "x.csv", index=False)
        result["peer"] = peer_seconds([*MISAEM, folder / "x.csv"])
        gap = (ours["estimate"] - np.loadtxt(folder / "x.txt")).abs() / ours["std_error"]
        result["difference"] = require_agreement(gap.median(), 0.5)
    return [result]


def large(folder, peers):
    return [{"row": "Logistic, 100,000 x 30, cold", "ours": timed(_fit, _table(0, 100_000, 30))[0]}]


ROWS = {
    "B3": lambda folder, peers: _replicates(folder, peers, "saem", "B3 SAEM, per replicate", 1024, 100),
    "B4": lambda folder, peers: _replicates(folder, peers, "exact", "B4 exact, per replicate", 8192, 500),
    "S3": s3,
    "large": large,
}
