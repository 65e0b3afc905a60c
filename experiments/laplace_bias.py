"""The figure and tables of docs/integrated_study.md.

    python experiments/laplace_bias.py [FOLDER]

The studies' results go to FOLDER, by default results/, and the figure to docs/laplace_bias.png.
"""

import sys
from pathlib import Path

from matplotlib import pyplot

import jaxmiss as jm

ROOT = Path(__file__).parents[1]
GRID = ["data.visits", "missing.rate"]
TRUTH = {"Intercept": -1, "t": 1, "var[id: Intercept]": 4}


def laplace(folder):
    study = jm.run_study(ROOT / "configs" / "laplace_bias.toml", folder / "laplace_bias")
    summary = study.summary.set_index(["term", "method", *GRID]).sort_index()
    # With two visits, a few of Laplace's estimates are huge, so that the mean says little.
    scored = study.estimates[study.estimates["status"].isin(["ok", "boundary", "unreliable"])]
    summary["median"] = scored.groupby(["term", "method", *GRID], observed=True)["estimate"].median()
    print(summary.loc[list(TRUTH), ["n_failed", "median", "bias", "bias_mcse", "coverage"]].round(3).to_string())
    figure, axes = pyplot.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
    for ax, (term, truth) in zip(axes, TRUTH.items(), strict=True):
        for (method, rate), rows in summary.loc[term].reset_index().groupby(["method", GRID[1]]):
            style = {"color": "#d55e00" if method == "laplace" else "#0072b2", "label": f"{method}, {rate:.0%} lost"}
            ax.plot(rows[GRID[0]], rows["median"], {0: "o-", 0.2: "s--", 0.4: "^:"}[rate], **style)
        ax.axhline(truth, color="0.4", linewidth=0.8)
        ax.set(title=term, xlabel="Visits planned", ylabel="Median estimate", xticks=[2, 4, 8])
        ax.spines[["top", "right"]].set_visible(False)
    axes[-1].legend(frameon=False, fontsize=8)
    figure.savefig(ROOT / "docs" / "laplace_bias.png", dpi=80)


def pharmacokinetics(folder):
    summary = jm.run_study(ROOT / "configs" / "pharmacokinetics.toml", folder / "pharmacokinetics").summary
    print(summary[["method", "term", "truth", "n_failed", "bias", "bias_mcse", "coverage"]].round(3).to_string())


if __name__ == "__main__":
    results = Path(sys.argv[1] if len(sys.argv) > 1 else "results")
    laplace(results)
    pharmacokinetics(results)
