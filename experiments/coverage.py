"""Coverage in the shipped study at 2,000 replicates, and the README's figure.

python experiments/coverage.py [FOLDER]
"""

import sys
from pathlib import Path

import pandas as pd

import jaxmiss as jm

ROOT = Path(__file__).parents[1]

if __name__ == "__main__":
    folder = sys.argv[1] if len(sys.argv) > 1 else "results/missing_rate"
    study = jm.run_study(ROOT / "configs" / "missing_rate.toml", folder, replicates=2000)
    at_random = study.summary[study.summary["missing.mechanism"] != "mnar"]
    coverage = at_random.groupby("method", sort=False)["coverage"]
    outside = coverage.agg(lambda cells: (~cells.between(0.93, 0.97)).sum()).rename("outside 93-97%")
    print(pd.concat([coverage.agg(["size", "mean", "min", "max"]), outside], axis=1).round(4).to_string())
    exceptions = at_random.query("method in ['full_data', 'em', 'multiple'] and not 0.93 <= coverage <= 0.97")
    print(exceptions[["missing.mechanism", "missing.rate", "method", "term", "coverage", "coverage_mcse"]].to_string())
    study.plot("var[x3]").savefig(Path(folder) / "variance.png", dpi=80)
