"""One suite of invariances and of the common interface, run over every model."""

import dataclasses
import pickle
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jaxmiss as jm
from tests.oracles import assert_reproduced

COLUMNS = ["Ozone", "Solar.R", "Wind", "Temp"]
MODELS = {
    "normal": lambda d: jm.normal(d, COLUMNS),
    "listwise": lambda d: jm.listwise(d, COLUMNS),
    "pairwise": lambda d: jm.pairwise(d, COLUMNS),
    "ipw": lambda d: jm.ipw(d, COLUMNS, predictors=["Wind", "season"]),
    "weighting_class": lambda d: jm.ipw(d, COLUMNS, classes="season"),
    "mixture": lambda d: jm.mixture(d, 2, ["Ozone", "Temp"]),
    "censored": lambda d: jm.censored_exponential(d, "Ozone", "hot"),
}
SAME_DATA = {
    "shuffled": lambda d: d.sample(frac=1, random_state=0),
    "columns reordered": lambda d: d.iloc[:, ::-1],
    "levels renamed": lambda d: d.assign(season="level " + d["season"]),
    "unused level": lambda d: d.assign(season=pd.Categorical(d["season"], ["unused", "a", "b", "c"])),
    "duplicated index": lambda d: d.set_axis(["row"] * len(d)),
    "nullable": lambda d: d.convert_dtypes(),
    "objects": lambda d: d.astype(object).where(d.notna(), None),
    "empty rows": lambda d: d.reindex(range(-5, len(d) + 5)),
    "polars": lambda d: pytest.importorskip("polars").from_pandas(d),
    "arrow": pa.Table.from_pandas,
}


@pytest.fixture
def data(air):
    return air.assign(season=np.repeat(["a", "b", "c"], 51), hot=(air["Temp"] > 75).astype(int))


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]


@pytest.mark.parametrize("change", SAME_DATA)
def test_the_same_data_give_the_same_answer(model, data, change):
    before, expected = data.copy(), model(data).tidy()
    pd.testing.assert_frame_equal(model(SAME_DATA[change](data)).tidy(), expected, rtol=1e-5)
    pd.testing.assert_frame_equal(data, before)


@pytest.mark.parametrize("unit", [1e-8, 1e11])
def test_units_scale_the_answer(model, data, unit):
    plain, scaled = model(data), model(data.assign(Ozone=data["Ozone"] * unit))
    power = np.array([term.count("Ozone") * (1 + term.startswith("var")) + (term == "mean") for term in plain.terms])
    assert_allclose(scaled.params / unit**power, plain.params, rtol=1e-6)
    assert_allclose(scaled.bse / unit**power, plain.bse, rtol=1e-6)


def test_a_shift_moves_only_the_mean(model, data):
    plain, shifted = model(data), model(data.assign(Temp=data["Temp"] + 1e6))
    moved = np.array([term.startswith("mean") and "Temp" in term for term in plain.terms])
    assert_allclose(shifted.params - 1e6 * moved, plain.params, rtol=1e-6)
    assert_allclose(shifted.bse, plain.bse, rtol=1e-6)


def test_infinite_values_are_refused_by_name(model, data):
    data.loc[3, "Ozone"] = np.inf
    with pytest.raises(jm.InputError, match="'Ozone' is infinite in row 3"):
        model(data)


def test_the_common_interface(model, data):
    fit = model(data)
    table = fit.tidy()
    assert list(table)[:7] == ["estimate", "std_error", "statistic", "df", "p_value", "conf_low", "conf_high"]
    assert (table["conf_low"] < table["estimate"]).all()
    assert (fit.conf_int(0.01)["conf_high"] > table["conf_high"]).all()
    assert_allclose(np.diagonal(fit.cov_params()), fit.bse**2)
    assert all(note in fit.summary() for note in fit.notes)
    assert "<table" in fit._repr_html_()
    fit.plot().canvas.draw()
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.status = "changed"
    params = fit.params
    params.iloc[0] = 0
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(fit)).tidy(), table)


def test_bootstrap_agrees_with_the_standard_error_of_a_mean(model, data, faithful):
    fit = pickle.loads(pickle.dumps(model(data)))
    if fit.terms == ("mean",):  # the model's error holds only if the lifetimes are exponential
        fit = jm.censored_exponential({"time": np.random.default_rng(0).exponential(size=200), "event": [1] * 200})
    if "weight1" in fit.terms:
        fit = jm.mixture(faithful.iloc[:250])
    draws, term = fit.bootstrap(400, seed=1), next(term for term in fit.terms if term.startswith("mean"))
    assert draws[term].std() == pytest.approx(fit.bse[term], rel=0.2)
    assert (np.abs(draws.mean() - fit.params) < draws.std()).all()
    assert_reproduced(fit.bootstrap(70, seed=1), draws.iloc[:70])


REGRESSIONS = {
    "linear": lambda d, terms: jm.linear(f"Temp ~ {terms}", d),
    "logistic": lambda d, terms: jm.logistic(f"hot ~ {terms}", d),
    "saem": lambda d, terms: jm.logistic(f"hot ~ {terms}", d, method="saem"),
    "semiparametric": lambda d, terms: jm.logistic(f"hot ~ {terms}", d, method="semiparametric", bootstrap=0),
}
RESCALED = {
    "tiny": lambda d: d.assign(Ozone=d["Ozone"] * 1e-8, Wind=d["Wind"] * 1e-8),
    "huge": lambda d: d.assign(Ozone=d["Ozone"] * 1e11, Wind=d["Wind"] * 1e11),
    "shifted": lambda d: d.assign(Ozone=d["Ozone"] + 1e6, Wind=d["Wind"] + 1e6),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.optimized] * (n == "saem")) for n in REGRESSIONS])
def test_regressions_do_not_depend_on_how_the_data_are_held(name, data):
    data["season"] = np.tile(["a", "b", "c"], 51)
    terms, before, complete = "Ozone + Solar.R + Wind * season", data.copy(), data.dropna()
    plain = REGRESSIONS[name](data, terms)
    # A chain changes by its Monte Carlo error when the rows move.
    tolerance = {"atol": 0.03} if name == "saem" else {"rtol": 1e-5, "atol": 1e-7}
    for label, change in (SAME_DATA | RESCALED).items():
        if label != "polars" or find_spec("polars"):
            fit = REGRESSIONS[name](change(data), terms)
            same_rows = RESCALED.get(label, SAME_DATA["levels renamed"] if label == "levels renamed" else lambda d: d)
            assert_allclose(fit.predict(same_rows(complete)), plain.predict(complete), **tolerance, err_msg=label)
            assert_allclose(fit.tvalues["Ozone"], plain.tvalues["Ozone"], rtol=0.05 if name == "saem" else 1e-5)
    reordered = REGRESSIONS[name](data, "Wind * season + Solar.R + Ozone")
    assert_allclose(reordered.predict(complete), plain.predict(complete), **tolerance)
    assert pickle.loads(pickle.dumps(plain)).summary() == plain.summary()
    plain.plot().canvas.draw()
    pd.testing.assert_frame_equal(data, before)
    with pytest.raises(jm.InputError, match="'Wind' is infinite"):
        REGRESSIONS[name](data.assign(Wind=np.inf), terms)


def test_names_stay_text(air):
    fit = jm.listwise(air.set_axis(["<b>", "$x^", "$", "=1+1"], axis=1))
    assert "<b>" not in fit._repr_html_()
    fit.plot().canvas.draw()
