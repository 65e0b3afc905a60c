"""The first answer: a whole process that reads a small CSV file, fits one model and prints it."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.timing import median_time, timed

DATA = Path(__file__).parents[2] / "tests" / "data" / "airquality.csv"
PEER = f"""
import pandas, statsmodels.formula.api as smf
print(smf.ols("Ozone ~ Wind + Temp", pandas.read_csv({str(DATA)!r})).fit().summary())
"""
MODELS = {
    "normal": "jm.normal(data)",
    "little_test": "jm.little_test(data)",
    "listwise": "jm.listwise(data)",
    "pairwise": "jm.pairwise(data)",
    "ipw": "jm.ipw(data)",
    "impute": "jm.impute(data, 'hot_deck')",
    "multiple_impute": "jm.multiple_impute(data).fit(jm.listwise)",
    "mice": "jm.mice(data)",
    "mice, with pooling": "jm.mice(data).fit(jm.linear, 'Ozone ~ Solar.R + Wind + Temp')",
    "describe": "jm.describe(data)",
    "censored_exponential": "jm.censored_exponential(data.assign(event=data.Month < 9), 'Temp')",
    "mixture": "jm.mixture(data, 2, ['Ozone', 'Temp'])",
    "linear": "jm.linear('Ozone ~ Solar.R + Wind + Temp', data)",
    "logistic": "jm.logistic('I(Temp > 80) ~ Ozone + Solar.R + Wind', data)",
    "logistic by SAEM": "jm.logistic('I(Temp > 80) ~ Ozone * Solar.R', data)",
    "lmm": "jm.lmm('Ozone ~ Temp + (Wind | Month)', data)",
    "lmm, MMRM": "jm.lmm('Ozone ~ Temp + us(Month | Day)', data, df='kenward_roger')",
    "bayes": "jm.bayes('Ozone ~ Wind + Temp', data)",
    "bayes with gaps and groups": "jm.bayes('Ozone ~ Solar.R + Wind + (1 | Month)', data)",
    "bayes, mode": "jm.bayes('Ozone ~ Wind + Temp', data, method='mode')",
    "sensitivity": "jm.sensitivity(jm.lmm('Ozone ~ odd*C(Month) + us(Month | Day)', data.assign(odd=data.Day % 2)), "
    "'odd', 0, 'j2r')",
    "shared_parameter": "jm.shared_parameter('Ozone ~ Month + (1 | Day)', data, visit='Month')",
    "glmm": "jm.glmm('I(Ozone > 40) ~ Temp + (1 | Day)', data)",
    "glmm, crossed": "jm.glmm('Ozone ~ Temp + (1 | Day) + (1 | Month)', data, 'poisson')",
    "nlmm": "jm.nlmm('Ozone ~ logistic_growth(Temp) + (asymptote | Day)', data)",
    "maximize": "jm.maximize(lambda p: jm.likelihood.normal(*p, data[['Ozone', 'Wind']].to_numpy()), "
    "(numpy.ones(2), numpy.eye(2)), constraints=(None, 'covariance'))",
}


def _process(script, cache):
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, capture_output=True)


def first(folder, peers):
    peer = median_time(lambda _: _process(PEER, folder), range(7))[0] if peers else None
    results = []
    for name, call in MODELS.items():
        script = f"import numpy, jaxmiss as jm\ndata = jm.read_table({str(DATA)!r})\nprint({call})"
        cold, _ = timed(_process, script, folder / name)
        warm, _ = median_time(lambda cache, script=script: _process(script, cache), [folder / name] * 3)
        results.append({"row": f"{name}, cache empty", "ours": cold, "peer": peer, "target": 1 / 5})
        results.append({"row": f"{name}, cache filled", "ours": warm, "peer": peer, "target": 1 / 2})
    return results


ROWS = {"first": first}
