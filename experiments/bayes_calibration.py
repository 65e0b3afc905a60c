"""Simulation-based calibration of every block of the Gibbs sampler, at a larger size than the tests'.

python experiments/bayes_calibration.py [SIMULATIONS [CASE NUMBER ...]]
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import jaxmiss  # noqa: F401  (turns on float64)
from tests import calibration

count, *chosen = map(int, sys.argv[1:] or [2000])
for number, (name, model) in enumerate(calibration.CASES.items()):
    if number in chosen or not chosen:
        found = calibration.p_values(calibration.ranks(model, count, 40, seed=1))
        print(f"{name}: " + ", ".join(f"{term} {p:.2g}" for term, p in found.items()), flush=True)
