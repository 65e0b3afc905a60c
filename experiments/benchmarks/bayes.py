"""Bayesian regression with EH errors: B8, and large fits."""

import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd

import jaxmiss as jm
from benchmarks.timing import CORES, PEERS, peak_gigabytes, peer_seconds, require_agreement, timed
from jaxmiss.kernels.bayes.diagnostics import mixing

DESIGN = tomllib.loads((Path(__file__).parents[2] / "configs" / "eh_sparse.toml").read_text())["data"]
REPLICATES, PEER_REPLICATES = 512, 24
# The peer's coefficients are drawn as the article does, and then over-relaxed as ours are.
PEER_SWEEPS = {"B8 EH Gibbs, per effective draw": 0.0, "B8, the peer over-relaxed too": 0.9}


def _worst_ess(chains):
    """The mean over replicates of the smallest effective sample size among the coefficients of one chain."""
    return mixing(np.swapaxes(chains, 1, 2)[:, :, None], np)[1].min(1).mean()


def b8(folder, peers):
    def study(seed, count):
        config = {"seed": seed, "methods": ["bayes"], "data": DESIGN | {"outliers": 0.1}}
        return jm.run_study(config, folder / str(seed), replicates=count, progress=False, report=False)

    first, _ = timed(study, 0, 32)
    seconds, last = timed(study, 1, REPLICATES)
    common = {"compile": first - seconds * 32 / REPLICATES, "memory": peak_gigabytes()}
    tables = [last.replay(replicate) for replicate in range(PEER_REPLICATES)]
    # A study stores no draws, so their effective number comes from the same sampler on the same data.
    ours = np.stack([jm.bayes("y ~ .", table, chains=2, draws=1000).draws.loc[0].iloc[:, :-2] for table in tables])
    common["ours"] = seconds / REPLICATES / _worst_ess(ours)
    print(f"ours: {1e6 * seconds / REPLICATES / 1500:.1f} us a sweep, {_worst_ess(ours):.0f} effective of 1,000 draws")
    if not peers:
        return [common | {"row": next(iter(PEER_SWEEPS))}]
    paths, results = [folder / f"{replicate}.csv" for replicate in range(PEER_REPLICATES)], []
    for table, path in zip(tables, paths, strict=True):
        table.to_csv(path, index=False)
    scored = last.estimates.query("replicate < @PEER_REPLICATES and term != 'sigma'")
    for row, relaxation in PEER_SWEEPS.items():
        each = peer_seconds([sys.executable, PEERS / "eh_peer.py", relaxation, *paths], CORES) / (len(paths) * CORES)
        theirs = np.stack([np.load(path.with_suffix(".npy")) for path in paths])
        print(f"peer: {1e6 * each / 1500:.1f} us a sweep, {_worst_ess(theirs):.0f} effective of 1,000 draws")
        gap = (scored["estimate"] - theirs.mean(1).ravel()).abs() / scored["std_error"]
        agreement = {"difference": require_agreement(gap.median(), 0.1), "target": 2}
        results.append(common | agreement | {"row": row, "peer": each / _worst_ess(theirs)})
    return results


def large(folder, peers):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100_000, 20))
    y = x @ np.linspace(-1, 1, 20) + rng.normal(size=len(x)) + 10 * (rng.random(len(x)) < 0.1)
    seconds, fit = timed(jm.bayes, "y ~ .", pd.DataFrame(x).add_prefix("x").assign(y=y))
    assert fit.status == "ok"
    return [{"row": "EH Gibbs, 100,000 x 20, cold", "ours": seconds}]


def spatial(folder, peers):
    rng = np.random.default_rng(0)
    x, east, north = rng.random((3, 500))
    y = x + np.sin(6 * east) + np.cos(5 * north) + 0.5 * rng.normal(size=500) + 5 * (rng.random(500) < 0.05)
    data = {"y": y, "x": x, "east": east, "north": north}
    return [
        {
            "row": "EH Gibbs, 500 places, cold",
            "ours": timed(jm.bayes, "y ~ x", data, spatial=["east", "north"], draws=1000)[0],
        }
    ]


ROWS = {"B8": b8, "bayes_large": large, "bayes_spatial": spatial}
