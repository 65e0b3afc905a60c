"""Write configs/data/trial.csv, the simulated three-arm trial of docs/sensitivity.md."""

from pathlib import Path

import numpy as np
import pandas as pd

rng, weeks, n = np.random.default_rng(1), np.array([2, 4, 8, 12]), 78
arm, base, slope = np.arange(n) % 3, rng.normal(24, 4, n).round(), rng.normal(0, 0.4, n)
change = rng.normal(-2 - 0.3 * (base - 24), 2.5)[:, None] + np.outer(slope - np.array([0.2, 0.2, 0.3])[arm], weeks)
change += rng.normal(0, 1.6, change.shape)
leaves = rng.logistic(size=change.shape) < (-2.4 + 3 * slope)[:, None]  # those who do badly leave sooner
leaves[:, 0] = False
seen = (leaves.cumsum(1) == 0) & ((rng.random(change.shape) > 0.03) | (weeks == 2))
subject, visit = np.nonzero(seen)
columns = {"id": 101 + subject, "arm": np.array(["control", "dose1", "dose2"])[arm[subject]], "base": base[subject]}
table = pd.DataFrame(columns | {"week": weeks[visit], "change": change[seen].round(1)}).astype({"base": int})
table.to_csv(Path(__file__).parents[1] / "configs" / "data" / "trial.csv", index=False)
