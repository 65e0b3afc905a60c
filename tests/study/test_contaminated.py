"""Studies of contaminated data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmiss as jm
from jaxmiss.study.plan import Plan

DATA = {"model": "contaminated", "n": 50, "beta": [0.5, 0.3, 0, 1], "sigma": 0.5, "decay": 0.2, "outliers": 0.1}
SHORT = {"name": "bayes", "warmup": 100, "draws": 400}
COEFFICIENTS = ["Intercept", "x1", "x2", "x3"]


@pytest.mark.optimized
def test_the_authors_linear_design():
    """A separate implementation of their sampler gave RMSE 0.090, coverage 0.936 and length 0.351 in 200 replicates."""
    theirs = SHORT | {"scale": 1, "sigma_prior": [0.5, 0.5], "s_prior": [0.5, 0.5]}
    study = jm.run_study({"seed": 1, "replicates": 256, "methods": [theirs], "data": DATA}, progress=False)
    summary, rows = (table[table["term"].isin(COEFFICIENTS)] for table in (study.summary, study.estimates))
    assert summary["n_failed"].max() <= 2
    assert np.sqrt((summary["rmse"] ** 2).mean()) == pytest.approx(0.090, abs=0.009)
    assert summary["coverage"].mean() == pytest.approx(0.936, abs=0.03)
    assert (rows["conf_high"] - rows["conf_low"]).mean() == pytest.approx(0.351, abs=0.015)
    assert (summary["bias"].abs() < 3.5 * summary["bias_mcse"]).all()


def test_least_squares_and_the_mode_with_gaps():
    config = {"replicates": 128, "methods": ["full_data", "bayes_mode"], "data": DATA, "missing": {"rate": 0.1}}
    study = jm.run_study(config, progress=False)
    rows, rmse = study.replay(3, complete=True).to_numpy(), study.summary.set_index(["method", "term"])["rmse"]
    beta, squares = np.linalg.lstsq(np.c_[np.ones(50), rows[:, :3]], rows[:, 3])[:2]
    own = study.estimates.query("replicate == 3 and method == 'full_data'")
    assert_allclose(own["estimate"], np.r_[beta, np.sqrt(squares / 46)])
    assert (rmse["bayes_mode"] < 0.7 * rmse["full_data"][COEFFICIENTS]).all()
    assert study.replay(3).isna().any().tolist() == [True, True, True, False]


def test_groups_with_gaps():
    data = DATA | {"n": 48, "groups": 12, "group_sd": 1.0, "beta": [0.5, 1], "outliers": 0.0}
    method = SHORT | {"errors": "normal", "draws": 203, "complete_cases": True}
    study = jm.run_study(
        {"replicates": 64, "methods": [method], "data": data, "missing": {"rate": 0.2}}, progress=False
    )
    summary = study.summary.set_index("term")
    effects = summary.filter(like="effect_error", axis=0)
    assert len(effects) == 12 and effects["coverage"].mean() == pytest.approx(0.95, abs=0.04)
    assert effects["rmse"].max() < 0.6 and summary.loc["sd[group: Intercept]", "coverage"] > 0.85


@pytest.mark.filterwarnings("error")
def test_remote_outliers_overflow_nothing_that_is_shown():
    study = jm.run_study({"replicates": 20, "methods": ["full_data"], "data": DATA | {"shift": 1e100}})
    assert study.summary["rmse"].between(1e97, 1e101).all()
    assert study.summary["rmse_mcse"].isna().all()
    assert max(map(len, study.table().splitlines())) < 100


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"methods": [{"name": "bayes", "errors": "laplace"}]}, "Unknown errors"),
        ({"methods": [{"name": "bayes_mode", "prior": "horseshoe"}]}, "cannot have the horseshoe"),
        ({"data": DATA | {"correlation": 0.3}}, "not both"),
        ({"data": DATA | {"n": 4, "beta": [0, 1, 1, 1]}}, "above the 4 coefficients"),
        ({"data": DATA | {"group_sd": 2.0}}, "needs data.groups"),
        ({"data": DATA | {"groups": 50}}, "counts all rows"),
        ({"data": DATA | {"groups": 5}, "methods": ["full_data"]}, "Choose from 'bayes'"),
        ({"data": DATA | {"groups": 5}, "missing": {"rate": 0.1, "columns": ["group"]}}, "can have gaps"),
    ],
)
def test_bad_configs(change, message):
    with pytest.raises(jm.InputError, match=message):
        Plan({"replicates": 10, "methods": ["bayes"], "data": DATA} | change)
