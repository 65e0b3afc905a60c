"""Generalised linear mixed models: B7, S7 and VerbAgg."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import jaxmiss as jm
from benchmarks.mixed import _difference, _frames, _one_fit, _replicates, _write
from benchmarks.timing import CORES, PEERS, peer_seconds, require_agreement

INTERCEPT = "y ~ t*arm + (1 | id)"
VERBAGG = "r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)"
B7 = {
    "methods": [{"name": "glmm", "nodes": 1}],
    "data": {"model": "generalised", "n": 50, "times": list(range(10)), "beta": [-0.5, 0.1, 0, 0.1], "random_sd": 1.0},
}


def _lme4(folder, fit, frame):
    """Its seconds at its default settings, and how far our answer is from that of a tight tolerance."""
    command = ["Rscript", PEERS / "glmer.R", fit.formula, _write(folder, [frame]), folder / "table.csv"]
    seconds, table = peer_seconds(command), pd.read_csv(folder / "table.csv")
    return {"peer": seconds, "difference": _difference(fit, table["Estimate"], table["Std. Error"])}


def _lme_python(folder, fit, frames, copies=1):
    """The peer does not maximise Laplace's approximation over the coefficients, so it agrees only loosely."""
    command = [sys.executable, PEERS / "lme_python_peer.py", fit.formula, _write(folder, frames), folder / "beta.txt"]
    seconds = peer_seconds(command, copies) / (len(frames) * copies)
    gap = np.abs((fit.params - np.loadtxt(folder / "beta.txt")) / fit.bse).max()
    return {"peer": seconds, "difference": require_agreement(gap, 3)}


def b7(folder, peers):
    frames = _frames(B7, 200)
    fit = jm.glmm(INTERCEPT, frames[-1], nodes=1)

    def peer():
        _lme4(folder, fit, frames[-1])
        return _lme_python(folder, fit, frames, CORES)

    return _replicates(folder, "B7 binomial GLMM", B7, fit, 8192, 4, peer if peers else dict)


def s7(folder, peers):
    frames = [frame[["id", "t", "arm", "y"]] for frame in _frames(B7, 6, n=5000)]
    result, fit = _one_fit("S7 binomial GLMM, 5,000 groups", 2, INTERCEPT, frames, jm.glmm, nodes=1)
    return [result | (_lme_python(folder, fit, frames[1:]) if peers else {})]


def verbagg(folder, peers):
    frame = pd.read_csv(Path(__file__).parents[2] / "tests" / "data" / "verbagg.csv.xz")
    frames = [frame.sample(frac=1, random_state=seed) for seed in range(6)]
    result, fit = _one_fit("VerbAgg, crossed binomial", 3, VERBAGG, frames, jm.glmm)
    return [result | (_lme4(folder, fit, frames[-1]) if peers else {})]


ROWS = {"B7": b7, "S7": s7, "VerbAgg": verbagg}
