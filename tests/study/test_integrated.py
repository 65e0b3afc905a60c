"""Studies of generalised and nonlinear mixed models: bias, coverage, and agreement with the fits of frames."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmiss as jm
from jaxmiss.study.plan import Plan

BINARY = {"model": "generalised", "n": 200, "visits": 2, "beta": [-1, 1, 0, -1], "random_sd": 1.5}
GROWTH = {
    "model": "nonlinear",
    "curve": "logistic_growth",
    "n": 30,
    "times": [0, 2, 4, 6, 9],
    "parameters": {"asymptote": 10, "midpoint": 4, "scale": 1.5},
    "arm": {"midpoint": 0.5},
    "random_sd": {"midpoint": 0.8},
    "cv": 0.1,
}


def long(wide, times):
    y = wide.filter(regex=r"^y\d").to_numpy()
    subject = np.arange(y.size) // len(times)
    return {"id": subject, "t": np.tile(times, len(y)), "arm": wide["arm"].to_numpy()[subject], "y": y.ravel()}


def assert_valid(summary):
    assert (summary["n_failed"] <= 0.02 * summary["n_ok"]).all()
    assert (summary["bias"].abs() < 3 * summary["bias_mcse"] + 0.1 * summary["empirical_se"]).all()
    assert (summary["coverage"] > 0.95 - 3.5 * np.sqrt(0.95 * 0.05 / summary["n_ok"])).all()


def test_quadrature_is_unbiased_under_dropout():
    config = {"methods": ["glmm"], "data": BINARY, "missing": {"mechanism": "mar", "rate": 0.1}}
    study = jm.run_study(config, replicates=192, progress=False)
    summary = study.summary.set_index(["method", "term"])
    assert_valid(summary.loc["glmm"].loc[["Intercept", "t", "arm", "t:arm"]])
    assert 1.9 < study.estimates.query("term == 'var[id: Intercept]'")["estimate"].median() < 2.6
    fit = jm.glmm("y ~ t*arm + (1 | id)", long(study.replay(0), [0.0, 1.0]))
    own = study.estimates.query("method == 'glmm' and replicate == 0").set_index("term").loc[list(fit.terms)]
    assert_allclose(own[["estimate", "std_error"]], fit.tidy()[["estimate", "std_error"]], rtol=2e-3, atol=1e-4)


def test_a_nonlinear_study_has_its_nominal_coverage():
    config = {"methods": [{"name": "nlmm", "nodes": 3}], "data": GROWTH, "missing": {"mechanism": "mar", "rate": 0.1}}
    summary = jm.run_study(config, replicates=128, progress=False).summary.set_index("term")
    assert summary["truth"].to_dict() == pytest.approx(
        {"asymptote": 10, "midpoint": 4, "midpoint:arm": 0.5, "scale": 1.5}
        | {"var[id: midpoint]": 0.64, "var[Proportional]": 0.01}
    )
    assert_valid(summary.iloc[:4])
    assert (summary["bias"].abs() < 0.15 * summary["truth"]).all()


@pytest.mark.parametrize(
    ("data", "method", "message"),
    [
        (BINARY | {"times": [0, 1]}, "glmm", "either data.times"),
        (BINARY | {"family": "negative_binomial"}, "glmm", "data.dispersion"),
        (BINARY, {"name": "glmm", "family": "poisson"}, "binomial exactly when"),
        (BINARY, "lmm", "does not apply to a generalised study"),
        (GROWTH | {"random_sd": {"mid": 1.0}}, "nlmm", "parameter of logistic_growth"),
        (GROWTH | {"cv": 0.0}, "nlmm", "data.sd, data.cv"),
    ],
)
def test_a_bad_config_is_named(data, method, message):
    with pytest.raises(jm.InputError, match=message):
        Plan({"replicates": 1, "methods": [method], "data": data})
