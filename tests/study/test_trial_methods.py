"""Reference-based imputation and the shared-parameter model as study methods."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmiss as jm
from tests import trial_oracles as oracle

DATA = {"model": "longitudinal", "times": [0, 1, 2, 3], "beta": [5, 0, 0, -0.4], "random_sd": [1, 0.6]}


def test_copy_increments_has_the_bias_that_its_assumption_implies_and_honest_errors():
    config = {
        "methods": [{"name": "cir", "delta": [0, 1]}],
        "data": DATA | {"n": 60, "base": 0.5},
        "missing": {"rate": [0.1, 0.2, 0.3]},
    }
    study = jm.run_study(config, replicates=128, progress=False)
    row = study.summary.iloc[0]
    # A tenth of the arm loses three, two and one steps of 0.4, and all three tenths take the delta.
    assert (row["term"], row["n_ok"]) == ("effect[4]", 128)
    assert row["bias"] == pytest.approx(0.1 * 0.4 * 6 + 0.3, abs=3 * row["bias_mcse"])
    assert row["model_se"] == pytest.approx(row["empirical_se"], abs=3 * row["empirical_se_mcse"])
    wide = study.replay(0)
    y, arm, base = wide.filter(regex=r"^y\d").to_numpy(), wide["arm"].to_numpy(int), wide["base"].to_numpy()
    x, start = oracle.design(arm, base), (1 + np.eye(4))[np.tril_indices(4)]
    used = x.any((0, 1))
    beta, first = np.zeros(len(used)), (~np.isnan(y)).sum(1)
    beta[used], found = oracle.reml(x[..., used], y, arm, oracle.unstructured, start)
    filled = oracle.conditional_means(y, arm, base, beta, oracle.unstructured(found), first, ["cir"] * 60)
    expected = np.linalg.lstsq(np.c_[arm, base, np.ones(60)], filled[:, 3] + arm * (first < 4))[0][0]
    assert study.estimates["estimate"].iloc[0] == pytest.approx(expected, rel=1e-5)


def test_dropout_by_the_random_slope_biases_the_mixed_model_alone():
    config = {
        "methods": ["shared_parameter", "lmm"],
        "data": DATA | {"n": 200},
        "missing": {"mechanism": "mnar", "drivers": ["b1"], "rate": 0.3, "strength": 1.5},
    }
    study = jm.run_study(config, replicates=64, progress=False)
    rows = study.summary.query("term == 't'").set_index("method")
    assert abs(rows.loc["shared_parameter", "bias"]) < 3 * rows.loc["shared_parameter", "bias_mcse"]
    assert rows.loc["shared_parameter", "coverage"] > 0.95 - 3 * np.sqrt(0.95 * 0.05 / 64)
    assert rows.loc["lmm", "bias"] < -10 * rows.loc["lmm", "bias_mcse"]
    long = pd.wide_to_long(study.replay(0).filter(regex="arm|y").reset_index(names="id"), "y", "id", "t").reset_index()
    fit = jm.shared_parameter("y ~ t*arm + (t | id)", long.assign(t=long["t"] - 1))
    own = study.estimates.query("replicate == 0 and method == 'shared_parameter'").set_index("term")
    assert_allclose(own.loc[list(fit.terms), ["estimate", "std_error"]], fit.tidy().iloc[:, :2], atol=1e-4)
    assert_allclose(own.loc[fit.components.index, "estimate"], fit.components["estimate"], atol=1e-4)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"name": "j2r", "formula": "y ~ t*arm + (t | id)"}, "a residual structure and no random effects"),
        ({"name": "cr", "visit": 5}, "visit 5 of 4"),
        ({"name": "shared_parameter", "formula": "y ~ t + us(visit | id)"}, "random effects and no residual"),
        ({"name": "shared_parameter", "association": {"slope": 1.0}}, "Unknown random effect"),
    ],
)
def test_bad_options_are_named(method, message):
    with pytest.raises(jm.InputError, match=message):
        jm.run_study({"methods": [method], "data": DATA | {"n": 60}, "missing": {"rate": 0.2}}, replicates=1)
