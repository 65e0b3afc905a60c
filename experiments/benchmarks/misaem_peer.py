"""The peer of B3, B4 and S3. Fits each CSV file given, with standard errors, and prints the seconds taken.

The response is the last column. The coefficients of FILE.csv go to FILE.txt.
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from misaem import SAEMLogisticRegression

warnings.simplefilter("ignore")
seconds = 0.0
for path in map(Path, sys.argv[1:]):
    table = pd.read_csv(path).to_numpy()
    start = time.perf_counter()
    fit = SAEMLogisticRegression(random_state=0).fit(table[:, :-1], table[:, -1], progress_bar=False)
    seconds += time.perf_counter() - start
    np.savetxt(path.with_suffix(".txt"), np.r_[np.ravel(fit.intercept_), np.ravel(fit.coef_)])
print(seconds)
