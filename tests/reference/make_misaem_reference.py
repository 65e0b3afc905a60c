"""Writes misaem.json: that package's fits to pima.csv under ten seeds. Needs `pip install misaem`."""

import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
from misaem import SAEMLogisticRegression

here = Path(__file__).parent
pima = pd.read_csv(here.parent / "data" / "pima.csv")
x, y = pima.drop(columns="type").to_numpy(float), (pima["type"] == "Yes").to_numpy(float)
options = {"lr_kwargs": {"C": np.inf, "solver": "newton-cholesky", "tol": 1e-10}}
fits = [SAEMLogisticRegression(random_state=seed, **options).fit(x, y, progress_bar=False) for seed in range(10)]
estimates = [np.r_[np.ravel(fit.intercept_), np.ravel(fit.coef_)].tolist() for fit in fits]
(here / "misaem.json").write_text(json.dumps({"version": version("misaem"), "estimates": estimates}, indent=1))
