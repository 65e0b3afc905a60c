"""The tables of docs/bayes_study.md: RMSE, coverage and interval length, averaged over the coefficients.

python experiments/eh_tables.py configs/eh_linear.toml [--out DIR] [--replicates N]
"""

import argparse
from pathlib import Path

import numpy as np

import jaxmiss as jm

KINDS = {"sigma": "sigma", "sd": "group sd", "effect_error": "group effects"}


def table(study):
    """A row per scenario and method, and for each kind of term its three measures."""
    rows = study.estimates
    keys = [key for key in rows if key.startswith(("data.", "missing."))]
    rows = rows[~rows["status"].isin(["not_converged", "not_identified"])].assign(
        kind=lambda d: d["term"].astype(str).str.partition("[")[0].map(KINDS).fillna("coefficients"),
        rmse=lambda d: (d["estimate"] - d["truth"]) ** 2,
        coverage=lambda d: d["covered"].astype(float),
        length=lambda d: d["conf_high"] - d["conf_low"],
    )
    means = rows.groupby([*keys, "method", "kind"], observed=True)[["rmse", "coverage", "length"]].mean()
    wide = means.assign(rmse=np.sqrt(means["rmse"])).unstack("kind").swaplevel(axis=1)
    counts = study.summary.groupby([*keys, "method"], observed=True)[["n_unreliable", "n_failed"]].max()
    for name in counts:
        wide["replicates", name] = counts[name]
    return wide.sort_index(axis=1, level=0, sort_remaining=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--replicates", type=int)
    options = parser.parse_args()
    out = options.out or Path("results") / options.config.stem
    print(table(jm.run_study(options.config, out, replicates=options.replicates, report=False)).round(3).to_string())
