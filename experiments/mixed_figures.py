"""The figures and tables of docs/mixed_study.md.

    python experiments/mixed_figures.py [FOLDER]

The studies' results go to FOLDER, by default results/, and the figure to docs/mixed_study.png.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import pyplot

import jaxmiss as jm

ROOT = Path(__file__).parents[1]


def pooling(axes):
    rng, sizes = np.random.default_rng(3), np.array([2, 3, 4, 6, 10, 15, 25, 40])
    group = np.repeat(np.arange(len(sizes)), sizes)
    x = rng.uniform(0, 10, len(group))
    data = pd.DataFrame(
        {"g": group, "x": x, "y": 2 + 0.5 * x + 1.2 * rng.normal(size=8)[group] + 2 * rng.normal(size=len(x))}
    )
    formulas = {"Complete pooling": "y ~ x", "Partial pooling": "y ~ x + (1 | g)", "No pooling": "y ~ x + C(g)"}
    ends, centres = pd.DataFrame({"g": np.repeat(range(8), 2), "x": [0, 10] * 8}), {}
    for ax, (title, formula) in zip(axes[0], formulas.items(), strict=True):
        lines = jm.lmm(formula, data).predict(ends).to_numpy().reshape(8, 2)
        ax.scatter(data["x"], data["y"], 10, [f"C{g}" for g in group], alpha=0.6)
        ax.plot([0, 10], lines.T, **({"color": "k"} if formula == "y ~ x" else {}))
        ax.set(title=title, xlabel="x", ylabel="y")
        centres[title] = lines[:, 0]
    ax, fit = axes[1, 0], jm.lmm(formulas["Partial pooling"], data)
    for g, (start, end) in enumerate(zip(centres["No pooling"], centres["Partial pooling"], strict=True)):
        ax.plot(g, start, "o", color=f"C{g}", markerfacecolor="white")
        ax.plot([g, g], [start, end], "-o", color=f"C{g}", markevery=[1])
    ax.axhline(fit.params["Intercept"], color="0.4", linewidth=0.8)
    ax.set_xticks(range(8), sizes)
    ax.set(title="Shrinkage: no pooling (open) to BLUP (filled)", xlabel="Rows in the group", ylabel="Intercept")


def curves(ax, table, x, measure, reference, **labels):
    for method, rows in table.groupby("method", sort=False):
        ax.errorbar(rows[x], rows[measure], 1.96 * rows[f"{measure}_mcse"], fmt="o-", label=method)
    ax.axhline(reference, color="0.4", linewidth=0.8)
    ax.set(**labels)
    ax.legend(frameon=False)
    print(table.pivot(index="method", columns=x, values=[measure, "empirical_se"]).round(3).to_string(), "\n")


def main(folder="results"):
    def study(name, term):
        result = jm.run_study(ROOT / "configs" / f"{name}.toml", Path(folder) / name, report=False)
        return result.summary[result.summary["term"] == term]

    figure, axes = pyplot.subplots(2, 3, figsize=(13, 7.5), layout="constrained")
    pooling(axes)
    bias = study("reml_bias", "var[id: Intercept]")
    curves(axes[1, 1], bias, "data.n", "bias", 0, title="A between-group variance of 1", xlabel="Groups", ylabel="Bias")
    size = study("clustering", "arm").assign(icc=lambda d: (1 - 1 / (1 + d["data.random_sd"] ** 2)).round(2))
    curves(axes[1, 2], size, "icc", "power", 0.05, title="A test at the 5% level", xlabel="ICC", ylabel="Type I error")
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "mixed_study.png", dpi=80)
    for term in ("t", "effect[5]"):
        dropout = study("dropout", term).query("`missing.rate` == 0.3")
        print(
            term,
            dropout.pivot(index="method", columns="missing.mechanism", values=["bias", "bias_mcse", "coverage"])
            .round(3)
            .to_string(),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
