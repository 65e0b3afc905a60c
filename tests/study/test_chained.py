"""Seeded simulations of chained equations. configs/chained*.toml are the same at full size."""

import tomllib

import pytest

import jaxmiss as jm
from tests.oracles import ROOT

QUICK = {"name": "mice", "m": 6, "iterations": 5}


def config(name, *methods, **data):
    values = tomllib.loads((ROOT / "configs" / f"{name}.toml").read_text())
    return values | {"methods": list(methods), "grid": {}, "data": values["data"] | {"n": 200} | data}


def summary(*arguments, **data):
    return jm.run_study(config(*arguments, **data), replicates=128, report=False).summary.set_index(["method", "term"])


def assert_valid(table, conservative=()):
    assert (table["n_ok"] == 128).all()
    assert (table["bias"].abs() < 3.5 * table["bias_mcse"]).all()
    assert 0.92 < table["coverage"].mean() < 0.98
    ratio = table["model_se"] / table["empirical_se"]
    assert (ratio > 0.8).all()
    assert (ratio.drop(list(conservative)) < 1.25).all()


def test_every_type_of_covariate():
    # Proportional odds assumes more about the middle levels than the analysis does; see docs/chained.md.
    assert_valid(summary("chained", QUICK).loc["mice"], conservative=["o[T.1]", "o[T.2]"])


def test_clusters():
    assert_valid(summary("chained_clusters", QUICK))


def test_only_the_compatible_method_keeps_an_interaction():
    table = summary("chained_interaction", QUICK, QUICK | {"compatible": True, "label": "compatible"})
    assert table.loc[("mice", "x:z"), "bias"] < -0.07
    assert_valid(table.loc["compatible"])


@pytest.mark.parametrize(
    ("method", "data", "message"),
    [
        ({"method": "two_level"}, {}, "needs clusters"),
        ({"compatible": True, "method": "pmm"}, {}, "without clusters or matching"),
        ({}, {"beta": [1]}, "needs 8 values, for 'Intercept', 'x', 'b"),
        ({}, {"cluster_size": 7}, "divides n"),
        ({}, {"formula": "x ~ b"}, "must model y"),
        ({}, {"formula": "y ~ log(x)"}, "not finite"),
    ],
)
def test_bad_configs_are_named(method, data, message):
    with pytest.raises(jm.InputError, match=message):
        jm.run_study(config("chained", QUICK | method, **data))
