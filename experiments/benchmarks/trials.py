"""Sensitivity analysis for trials: S9."""

import numpy as np
import pandas as pd

import jaxmiss as jm
from benchmarks.mixed import _frames, _repeated
from benchmarks.timing import PEERS, median_time, peer_seconds, require_agreement, timed

MMRM = "y ~ base*C(visit) + arm*C(visit) + us(visit | id)"
DELTAS = np.linspace(-5, 5, 50)


def everything(frame):
    """From the frame: the MMRM, the four strategies with the jackknife, and a 50 x 50 grid for each."""
    result = jm.sensitivity(jm.lmm(MMRM, frame), "arm", 0, analysis="y ~ arm + base")
    for each in result.by_strategy().values():
        each.tipping(DELTAS)
    return result.compare().tidy()[["estimate", "std_error"]].to_numpy()


def against_mmrm(folder, frame, ours):
    frame.dropna().to_csv(folder / "x.csv", index=False)
    seconds = peer_seconds(["Rscript", PEERS / "reference_based.R", folder / "x.csv", folder / "table.csv"])
    theirs = pd.read_csv(folder / "table.csv")[["estimate", "std_error"]].to_numpy()
    return {"peer": seconds, "difference": require_agreement(np.abs((ours - theirs) / ours[:, 1:]).max(), 5e-3)}


def s9(folder, peers):
    frames = _frames(_repeated(172, 4), 12)
    first, _ = timed(everything, frames[0])
    seconds, ours = median_time(everything, frames[1:])
    result = {"row": "S9 four strategies, with grids", "ours": seconds, "compile": first - seconds, "target": 50}
    return [result | (against_mmrm(folder, frames[-1], ours) if peers else {})]


ROWS = {"S9": s9}
