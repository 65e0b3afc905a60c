"""Fit 1,000 random small unbalanced designs with jm.lmm and with lme4, and compare the optima.

    python experiments/lmm_optima.py [COUNT] [SEED]

Needs Rscript with lme4. Many of the true variances are zero, and many correlations are one.
"""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import jaxmiss as jm

TERMS = ["(1 | g)", "(t | g)", "(t || g)", "(1 | g) + (1 | h)", "(1 | g/k)", "(t + x | g)"]
LME4 = """
suppressMessages(library(lme4))
for (d in split(all <- read.csv(commandArgs(TRUE)), all$design)) {
  control <- lmerControl(calc.derivs = FALSE, check.nobs.vs.nRE = "ignore")
  cat(sprintf("%.10f\\n", logLik(suppressMessages(lmer(d$formula[1], d, REML = d$reml[1] == 1, control = control)))))
}
"""


def design(number, rng):
    count = rng.integers(3, 16)
    g = np.repeat(np.arange(count), np.r_[6, 6, rng.integers(1, 10, count - 2)])
    n, (t, x) = len(g), rng.normal(size=(2, len(g)))
    h, k = rng.permutation(n) % rng.integers(2, 9), np.arange(n) % 2
    sd = rng.choice([0, 0.1, 0.5, 1, 3, 30], 5)
    b = rng.normal(size=(5, 2 * count + 9))
    b[1] = b[0] if rng.random() < 0.3 else b[1]
    parts = np.array([b[0, g], b[1, g] * t, b[2, g] * x, b[3, h], b[4, 2 * g + k]])
    term = TERMS[number % len(TERMS)]
    y = 1 + t + (sd * [1, "t" in term, "x" in term, "h" in term, "k" in term]) @ parts + rng.normal(size=n)
    columns = {"y": y, "t": t + rng.choice([0, 3]), "x": x, "g": g, "h": h, "k": k}
    return pd.DataFrame(columns).assign(design=number, formula=f"y ~ t + x + {term}", reml=rng.integers(2))


def main(count=1000, seed=0):
    rng = np.random.default_rng(seed)
    designs = [design(number, rng) for number in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        pd.concat(designs).to_csv(path := Path(folder) / "designs.csv", index=False)
        (script := Path(folder) / "fit.R").write_text(LME4)
        theirs = subprocess.run(["Rscript", script, path], check=True, capture_output=True, text=True).stdout.split()
    warnings.simplefilter("ignore", jm.FitWarning)
    fits = [jm.lmm(d["formula"][0], d, reml=bool(d["reml"][0])) for d in designs]
    table = pd.DataFrame({"formula": [fit.formula for fit in fits], "status": [fit.status for fit in fits]})
    table["gain"] = [fit.llf for fit in fits] - np.array(theirs, float)
    table["optimum"] = pd.cut(table["gain"], [-np.inf, -1e-4, 1e-4, np.inf], labels=["lower", "same", "higher"])
    print(pd.crosstab(table["status"], table["optimum"], dropna=False))
    print(table[(table["optimum"] == "lower") | ~table["status"].isin(["ok", "boundary"])].to_string())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
