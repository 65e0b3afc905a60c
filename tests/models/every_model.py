"""The table of models that test_every_model.py runs over.

Most have the data and formula of their own test file, whose compiled code they then share.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

import jaxmiss as jm
from jaxmiss.models.multivariate.impute import METHODS
from tests.integrated_oracle import read
from tests.mixed_oracle import trial

COLUMNS = ["Ozone", "Solar.R", "Wind", "Temp"]
AIR = read("airquality")[COLUMNS].assign(season=np.tile(["a", "b", "c"], 51), hot=lambda d: 1 * (d["Temp"] > 75))
GROWTH = trial().reset_index(drop=True).assign(season=lambda d: np.array(["a", "b", "c"])[d["id"] % 3])
TRIAL, TERMS = read("trial"), "Ozone + Solar.R + Wind * season"


class Model(NamedTuple):
    function: Callable
    options: dict
    formula: str = ""
    data: pd.DataFrame = AIR
    measures: tuple = ("Ozone", "Wind", "Temp")  # the columns whose unit may change
    shifted: tuple | None = None  # those that may also be shifted, if not all
    noise: float = 0.0  # in standard errors: how far Monte Carlo error may move an estimate

    def __call__(self, data, formula=None, **options):
        first = [formula or self.formula] if self.formula else []
        return self.function(*first, data, **self.options | options)


def sensitivity(formula, data, **options):
    fit = jm.lmm(formula, data)
    reference = fit.ls_means("arm").labels["arm"][0]
    return jm.sensitivity(fit, **{"arm": "arm", "reference": reference, "strategy": "cir"} | options)


SOME, SHORT = {"columns": COLUMNS}, {"warmup": 250, "draws": 250, "s": 0.1}
MODELS = {
    "describe": Model(jm.describe, {"columns": [*COLUMNS, "season"]}),
    "little_test": Model(jm.little_test, SOME),
    "ni_test": Model(jm.ni_test, {}, "Temp ~ Ozone + Solar.R + Wind"),
    "ampute": Model(jm.ampute, {"mechanism": "mar", "columns": "Wind", "drivers": "Temp"}, noise=3),
    "normal": Model(jm.normal, SOME),
    "listwise": Model(jm.listwise, SOME),
    "pairwise": Model(jm.pairwise, SOME),
    "ipw": Model(jm.ipw, SOME | {"predictors": ["Wind", "season"]}),
    "weighting_class": Model(jm.ipw, SOME | {"classes": "season"}),
    "mixture": Model(jm.mixture, {"columns": ["Ozone", "Temp"]}),
    "censored": Model(jm.censored_exponential, {"time": "Ozone", "event": "hot"}, shifted=()),
    **{name: Model(jm.impute, SOME | {"method": name}, noise=3 * (name not in METHODS[:2])) for name in METHODS},
    "multiple_impute": Model(jm.multiple_impute, SOME, noise=1),
    "mice": Model(jm.mice, SOME, noise=1),
    "linear": Model(jm.linear, {}, f"Temp ~ {TERMS}"),
    "logistic": Model(jm.logistic, {}, f"hot ~ {TERMS}"),
    "complete_case": Model(jm.logistic, {"method": "complete_case"}, f"hot ~ {TERMS}"),
    "saem": Model(jm.logistic, {"method": "saem"}, f"hot ~ {TERMS}", noise=0.25),
    "semiparametric": Model(jm.logistic, {"method": "semiparametric", "bootstrap": 0}, f"hot ~ {TERMS}"),
    "lmm": Model(jm.lmm, {}, "y ~ t*season + x + (t | id)", GROWTH, ("y", "x", "t")),
    "mmrm": Model(jm.lmm, {}, "y ~ t*season + x + us(visit | id)", GROWTH, ("y", "x", "t")),
    "glmm": Model(
        jm.glmm, {"family": "poisson"}, "y ~ log(base) + trt + period + (1 | subject)", read("epil"), ("period",)
    ),
    "nlmm": Model(
        jm.nlmm,
        {},
        "circumference ~ logistic_growth(age) + (asymptote | Tree)",
        read("orange"),
        ("circumference", "age"),
        ("age",),
    ),
    "bayes": Model(jm.bayes, SHORT, "Ozone ~ Wind", noise=0.3),
    "mode": Model(jm.bayes, {"method": "mode"}, "Ozone ~ Wind"),
    "sensitivity": Model(
        sensitivity, {}, "change ~ base*C(week) + arm*C(week) + us(week | id)", TRIAL, ("change", "base")
    ),
    "shared_parameter": Model(
        jm.shared_parameter,
        {},
        "change ~ base + week*arm + (week | id)",
        TRIAL,
        ("change", "base", "week"),
        ("change", "base"),
    ),
}
