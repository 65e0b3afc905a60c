"""The peer of B5: mixedlm-rs's `fit` alone, on each data set of a CSV file. Prints the seconds taken."""

import sys
import time
import warnings

import mixedlm_rs
import pandas as pd

warnings.simplefilter("ignore")
sets = pd.read_csv(sys.argv[1]).dropna().groupby("set")
models = [mixedlm_rs.mixedlm("y ~ t*arm", data, groups="id", re_formula="~t") for _, data in sets]
models[0].fit()
start = time.perf_counter()
for model in models * 10:
    fit = model.fit()
    errors = fit.bse_fe
print((time.perf_counter() - start) / 10)
