"""The logistic study: bias, coverage and the further measures."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmiss as jm
from tests import oracles

BETA = [-0.5, 0.5, 1.0, -1.0]
DATA = {
    "model": "logistic",
    "n": 500,
    "mean": [0, 0, 0],
    "beta": BETA,
    "binary": {"x1": 0.3},
    "shift": {"x2": {"x1": 1}},
}
CONFIG = {
    "seed": 1,
    "data": DATA,
    "missing": {"mechanism": "mar", "rate": 0.3, "columns": ["x1", "x2"], "drivers": ["y"]},
}


@pytest.fixture(scope="module")
def study():
    methods = ["complete_case", "exact", "saem", {"name": "semiparametric", "bootstrap": 0}]
    return jm.run_study(CONFIG | {"replicates": 500, "methods": methods})


@pytest.mark.optimized
def test_likelihood_methods_are_valid_where_complete_cases_are_not(study):
    table = study.summary.set_index("method")
    valid = table.loc[["exact", "saem"]]
    # Logistic estimates are inflated by order 1 / n, which is about a tenth of a standard error here.
    assert (valid["bias"].abs() < 4 * valid["bias_mcse"] + 0.1 * valid["empirical_se"]).all()
    assert ((valid["coverage"] - 0.95).abs() < 4 * np.sqrt(0.95 * 0.05 / 500)).all()
    assert (table["n_failed"] == 0).all()
    assert table.loc["complete_case", "coverage"].iloc[0] < 0.1
    assert (table.loc["semiparametric", "bias"].abs() < 0.1).all()
    assert (study.timing["seconds"] > 0).all()


def test_a_replayed_replicate_gives_the_same_fit_and_measures(study):
    stored, complete = study.estimates.query("replicate == 9 and method == 'exact'"), study.replay(9, complete=True)
    fit = jm.logistic("y ~ .", study.replay(9))
    assert_allclose(stored[["estimate", "std_error"]], fit.tidy()[["estimate", "std_error"]], rtol=1e-5)
    assert_allclose(stored["accuracy"], ((fit.predict(complete) > 0.5) == complete["y"]).mean())
    draws, row = study.estimates.query("method == 'exact' and term == 'x1'"), study.summary.iloc[5]
    assert row["relative_error"] == pytest.approx((draws["estimate"] / 0.5 - 1).abs().mean())
    assert row["test_accuracy_mcse"] == pytest.approx(draws["test_accuracy"].sem())
    assert row["test_accuracy"] < row["accuracy"]


def test_the_generator_has_the_stated_margins(study):
    rows = pd.concat(study.replay(replicate, complete=True) for replicate in range(20))
    oracles.assert_share(rows["x1"], 0.3)
    oracles.assert_unbiased(np.c_[rows["x2"] - rows["x1"], (rows["x2"] - rows["x1"]) ** 2], [0, 1])


def test_a_real_table_has_its_own_fit_as_the_truth(tmp_path):
    table = pd.read_csv(oracles.DATA / "pima.csv")[["glu", "age"]].assign(
        y=pd.read_csv(oracles.DATA / "pima.csv")["type"].eq("Yes") * 1
    )
    methods = [{"name": "multiple", "m": 5}, {"name": "semiparametric", "bootstrap": 20}]
    config = {"methods": methods, "data": {"model": "table", "frame": table}, "missing": {"rate": 0.2}}
    summary = jm.run_study(config | {"replicates": 64, "analysis": {"family": "logistic"}}, tmp_path).summary
    assert_allclose(summary["truth"][:3], jm.logistic("y ~ .", table).params)
    assert_allclose(summary["model_se"], summary["empirical_se"], rtol=0.35)
    assert "test_accuracy" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"methods": ["em"]}, "does not apply to a logistic study"),
        ({"data": DATA | {"beta": [1, 2]}}, "needs 4 values"),
        ({"data": DATA | {"correlation": 0.3}}, "correlation 0"),
        ({"data": DATA | {"shift": {"x2": {"x3": 1}}}}, "come before"),
        ({"missing": {"rate": 0.1, "columns": ["y"]}}, "only removes covariates"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(jm.InputError, match=message):
        jm.run_study(CONFIG | {"replicates": 1, "methods": ["exact"]} | change)
