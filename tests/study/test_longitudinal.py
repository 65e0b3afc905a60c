import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxmiss as jm
from jaxmiss.study.plan import Plan

pytestmark = pytest.mark.optimized

DATA = {"model": "longitudinal", "n": 60, "times": [0, 1, 2, 4], "beta": [10, -0.2, 0, -0.5], "random_sd": [1, 0.5]}
CONFIG = {
    "replicates": 1000,
    "methods": ["complete_case", "locf", "rm_anova", "least_squares", "lmm", {"name": "mmrm", "df": "kenward_roger"}],
    "data": DATA | {"random_correlation": 0.3},
    "missing": {"rate": 0.25, "strength": 1.5},
    "grid": {"missing.mechanism": ["mar", "mnar"]},
}


@pytest.fixture(scope="module")
def study():
    return jm.run_study(CONFIG)


@pytest.fixture(scope="module")
def summary(study):
    return study.summary.set_index(["missing.mechanism", "method", "term"]).sort_index()


@pytest.mark.parametrize("method", ["lmm", "mmrm"])
def test_likelihood_is_valid_under_mar_dropout(summary, method):
    rows = summary.loc["mar", method]
    assert (rows["n_failed"] == 0).all()
    means = rows[~rows.index.str.contains("var|cor")]
    assert (means["bias"].abs() < 3.5 * means["bias_mcse"]).all()
    assert means["coverage"].between(0.925, 0.975).all()
    assert summary.loc[("mnar", method, "t"), "bias"] < -0.05


def test_completers_are_biased_and_least_squares_is_too_sure(summary):
    for method in ("complete_case", "rm_anova"):
        row = summary.loc["mar", method, "t"]
        assert row["bias"] < -10 * row["bias_mcse"]
    assert summary.loc[("mar", "least_squares", "effect[3]"), "coverage"] < 0.85
    assert abs(summary.loc[("mar", "lmm", "var[Residual]"), "bias"]) < 0.03


def test_a_replayed_replicate_gives_the_same_answers_on_a_frame(study):
    wide, found = study.replay(3, 0), study.estimates.query("replicate == 3 and `missing.mechanism` == 'mar'")
    found = found.set_index(["method", "term"])[["estimate", "std_error", "df"]].sort_index()
    y = wide.filter(like="y")
    assert wide[["b0", "b1"]].isna().all(axis=None)
    assert (y.isna().astype(int).diff(axis=1).iloc[:, 1:] >= 0).all(axis=None)
    long = pd.wide_to_long(wide.reset_index(names="id"), "y", "id", "visit").reset_index()
    long["t"] = np.array(DATA["times"])[long["visit"] - 1]
    fit = jm.lmm("y ~ t*arm + (t | id)", long)
    assert_allclose(found.loc["lmm"].loc[list(fit.terms)], fit.tidy()[found.columns], rtol=1e-3)
    assert_allclose(found.loc["lmm"].loc[fit.components.index, "estimate"], fit.components["estimate"], rtol=1e-3)
    for method, rows in (("complete_case", y.dropna()), ("locf", y.ffill(axis=1))):
        test = stats.ttest_ind(*(rows.loc[wide["arm"] == arm, "y4"] for arm in (1, 0)))
        estimate, error, df = found.loc[method, "effect[4]"]
        assert (estimate / error, df) == pytest.approx((test.statistic, test.df))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": DATA | {"means": [[0] * 4] * 2}}, "either data.beta"),
        ({"data": DATA | {"times": [0, 2, 1, 3]}}, "must rise"),
        ({"data": DATA | {"n": 31}}, "multiple of 2"),
        ({"missing": {"rate": 0.2, "drivers": ["b1"]}}, "never observed"),
        (
            {
                "data": DATA | {"random_sd": 1},
                "missing": {"rate": 0.2, "mechanism": "mnar", "drivers": ["b1"]},
                "grid": {},
            },
            "does not vary",
        ),
        ({"missing": {"rate": 0.2, "columns": ["y2"]}}, "up to the last"),
        ({"methods": [{"name": "lmm", "formula": "y ~ t + (1 | arm)"}]}, "only grouping"),
        ({"methods": ["em"]}, "does not apply to a longitudinal study"),
    ],
)
def test_bad_configs(change, message):
    with pytest.raises(jm.InputError, match=message):
        Plan(CONFIG | change)
