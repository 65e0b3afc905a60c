"""Any formula or config gives a result or an InputError. Nothing here compiles."""

import copy
import random
import tomllib
from contextlib import suppress

import numpy as np
import pytest

import jaxmiss as jm
from jaxmiss.models.mixed.dataset import Dataset
from jaxmiss.models.mixed.problem import Problem
from jaxmiss.study.plan import Plan
from jaxmiss.tables.formula.grouped import grouped_formula
from tests.mixed_oracle import trial
from tests.oracles import ROOT

PIECES = [
    *"+-*/:^|~().,`'\"{}[]=<% \\\n",
    *["**", "||", "==", "0", "1", "2", "-1", "1e999", "0.5", "()", "%in%", "é", "年", "\x00", "None", "lambda", "y"],
    *["t", "x", "id", "arm", "visit", "season", "C(", "I(", "log(", "poly(", "bs(", "cr(", "scale(", "offset("],
    *["us(", "ar1(", "sp_exp(", "df=4", "contr.sum", "(1 | id)", "(t || site/id)", "cs(visit | arm / id)", "C(visit)"],
    *["C(x>2)", "cr(x,0)", "center(1)", "I(1/0)", "I(x**x)", "{season}", "scale(x,'a')"],
]
FORMULAS = [
    "y ~ t * C(season, contr.sum) + poly(x, 2) + (1 + t | site / id) + offset(log(w))",
    "log(w) ~ bs(t, df=4) : arm - 1 + I(season == 'a') + ar1(visit | arm / id) + (1 | rater)",
    "y ~ (t + x + season) ** 2 + . + sp_exp(t | site : id)",
]
VALUES = [
    *[None, True, -1, 0, 1, 2, 3, 10**30, 0.5, -0.5, 1e308, float("nan"), float("inf"), "", "x1", "y", "mar", "y ~"],
    *[[], {}, [[]], [0], [0, 1], [1, "a"], [[1, 2], [3]], ["x1", "x1"], ["b1"], {"x1": 1}, {"name": 3}, [{"a": None}]],
    *[2**70, "em", [None], [0.5], ["x1"], {"a": {}}, [{"name": []}], [{"name": "em", "label": 0.5}]],
]


def test_formulas(count=600, seed=0):
    rng, data, bound = random.Random(seed), trial(subjects=10), 0
    data["season"] = np.array(["a", "b", "c"])[data["id"] % 3]
    for _ in range(count):
        text = rng.choice(FORMULAS).replace("(", "( ").replace(")", " )").split()
        for _ in range(rng.randint(1, 2)):
            place = rng.randrange(len(text))
            text[place : place + rng.randint(0, 2)] = rng.choices(PIECES, k=rng.randint(0, 2))
        with suppress(jm.InputError):
            formula = grouped_formula(rng.choice(["", " "]).join(text), data)
            bound += Problem(Dataset(formula, data, data["y"].to_numpy(), None)).data.n > 0
    assert 0 < bound < count


OPTIONAL = {
    "": ["seed", "chunk_size", "analysis", "report"],
    "data": ["sd", "truth", "correlation", "columns"],
    "missing": ["columns", "drivers", "strength", "mechanism", "monotone"],
    "analysis": ["response", "predictors", "level", "family"],
    "report": ["terms"],
    "grid": ["data.n", "missing.columns"],
}


def places(value):
    """Every (container, key) within a config."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_configs(path, monkeypatch, count=40, seed=0):
    monkeypatch.chdir(path.parent)
    rng, original, refused = random.Random(f"{path.name}{seed}"), tomllib.loads(path.read_text("utf-8")), 0
    original["grid"] = {key: values[:1] for key, values in original.get("grid", {}).items()}
    for _ in range(count):
        config = copy.deepcopy(original)
        container, key = rng.choice(places(config))
        if rng.random() < 0.25:
            section = rng.choice(list(OPTIONAL))
            container, key = config.setdefault(section, {}) if section else config, rng.choice(OPTIONAL[section])
        container[key] = copy.deepcopy(rng.choice(VALUES))
        if rng.random() < 0.15:
            del container[key]
        try:
            Plan(config).record()
        except jm.InputError:
            refused += 1
    assert refused
