"""The peer of B7 and S7, on each data set of a CSV file. Writes the last coefficients, and prints the seconds taken."""

import sys
import time

import lme_python
import numpy as np
import polars

formula, source, target = sys.argv[1:]
sets = polars.read_csv(source).partition_by("set")
lme_python.glmer(formula, sets[0], "binomial")
start = time.perf_counter()
for data in sets:
    fit = lme_python.glmer(formula, data, "binomial")
    errors = fit.std_errors
seconds = time.perf_counter() - start
np.savetxt(target, fit.coefficients)
print(seconds)
