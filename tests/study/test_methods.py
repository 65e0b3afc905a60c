"""Every built-in method in one seeded study: what theory says of each, and that each is the public function."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import jaxmiss as jm
from jaxmiss.study.methods import METHODS as ALL

pytestmark = pytest.mark.optimized

METHODS = [name for name, method in ALL.items() if "normal" in method.families]
REPLICATES = 3000


@pytest.fixture(scope="module")
def study():
    return jm.run_study(
        {
            "seed": 1,
            "replicates": REPLICATES,
            "methods": [name for name in METHODS if name != "multiple"] + [{"name": "multiple", "m": 10}],
            "data": {"model": "normal", "n": 400, "mean": [0, 1, 2], "sd": [1, 2, 3], "correlation": 0.5},
            "missing": {"columns": ["x3"], "rate": 0.3},
            "grid": {"missing.mechanism": ["mcar", "mar", "mnar"]},
        }
    )


def rows(study, method, mechanism):
    return study.summary.set_index(["method", "missing.mechanism", "term"]).sort_index().loc[method, mechanism]


def assert_valid(table, coverage=True):
    # Ratios and products are biased by order 1 / n, which is a twentieth of a standard error here.
    assert (table["bias"].abs() < 4 * table["bias_mcse"] + 0.05 * table["empirical_se"]).all()
    assert (table["n_failed"] == 0).all()
    if coverage:
        assert ((table["coverage"] - 0.95).abs() < 4 * np.sqrt(0.95 * 0.05 / REPLICATES)).all()


@pytest.mark.parametrize("mechanism", ["mcar", "mar"])
@pytest.mark.parametrize("method", ["full_data", "em", "multiple"])
def test_likelihood_and_multiple_imputation_are_valid_at_random(study, method, mechanism):
    assert_valid(rows(study, method, mechanism))


@pytest.mark.parametrize("method", ["complete_case", "ipw", "weighting_class"])
def test_deletion_and_weighting_are_valid_under_mcar(study, method):
    assert_valid(rows(study, method, "mcar"))


def test_under_mar_complete_cases_bias_means_but_not_a_regression_on_the_drivers(study):
    table = rows(study, "complete_case", "mar")
    assert table.loc["mean[x3]", "coverage"] < 0.5
    assert_valid(table.loc[["Intercept", "x1", "x2"]])
    assert_valid(rows(study, "ipw", "mar").loc[["mean[x3]"]])
    assert abs(rows(study, "weighting_class", "mar").loc["mean[x3]", "bias"]) < abs(table.loc["mean[x3]", "bias"]) / 4


def test_single_imputation_fails_as_theory_says(study):
    assert rows(study, "mean", "mcar").loc["var[x3]", "bias"] == pytest.approx(-0.3 * 9, abs=0.1)
    assert rows(study, "mean", "mcar").loc["cor[x1,x3]", "bias"] == pytest.approx(0.5 * (0.7**0.5 - 1), abs=0.01)
    assert rows(study, "regression", "mcar").loc["cor[x1,x3]", "bias"] > 0.04
    assert_valid(rows(study, "pairwise", "mcar"), coverage=False)
    for method in ("stochastic_regression", "hot_deck"):
        table = rows(study, method, "mar")
        assert_valid(table.loc[["mean[x3]"]], coverage=False)
        assert abs(table.loc["var[x3]", "bias"]) < 0.02 * 9
        assert table.loc["mean[x3]", "coverage"] < 0.92


def test_nothing_is_valid_under_mnar(study):
    assert all(rows(study, method, "mnar").loc["mean[x3]", "bias"] < -0.3 for method in set(METHODS) - {"full_data"})


def test_a_replayed_replicate_gives_the_same_estimates_through_the_public_functions(study):
    data, kept = study.replay(777, {"missing.mechanism": "mar"}), ["mean[x3]", "var[x3]"]
    stored = study.estimates.query("replicate == 777 and `missing.mechanism` == 'mar'").set_index(["method", "term"])
    fits = {
        "full_data": jm.listwise(study.replay(777, 1, complete=True)),
        "complete_case": jm.listwise(data),
        "pairwise": jm.pairwise(data),
        "ipw": jm.ipw(data),
        "mean": jm.listwise(jm.impute(data, "mean")),
        "regression": jm.listwise(jm.impute(data, "regression")),
        "em": jm.normal(data),
    }
    columns = ["estimate", "std_error", "conf_low", "conf_high"]
    for method, fit in fits.items():
        assert_allclose(stored.loc[method].loc[kept, columns], fit.tidy().loc[kept, columns], rtol=1e-5)
    ols, own = smf.ols("x3 ~ x1 + x2", data).fit(), stored.loc["complete_case"]
    assert_allclose(own.loc[ols.params.index, columns], np.c_[ols.params, ols.bse, ols.conf_int()], rtol=1e-8)
    fisher = stats.pearsonr(*data.dropna()[["x1", "x3"]].to_numpy().T).confidence_interval()
    assert_allclose(own.loc["cor[x1,x3]", columns[2:]].tolist(), fisher, rtol=1e-8)


def test_measures_follow_their_definitions(study):
    draws = study.estimates.query("method == 'em' and term == 'mean[x2]' and `missing.mechanism` == 'mar'")
    error, variance, n = draws["estimate"] - 1, draws["std_error"] ** 2, len(draws)
    covered = ((draws["conf_low"] < 1) & (draws["conf_high"] > 1)).mean()
    rmse, model = np.sqrt((error**2).mean()), np.sqrt(variance.mean())
    expected = {
        "truth": 1,
        "n_ok": REPLICATES,
        "n_failed": 0,
        "bias": error.mean(),
        "bias_mcse": error.sem(),
        "empirical_se": error.std(),
        "empirical_se_mcse": error.std() / np.sqrt(2 * (n - 1)),
        "model_se": model,
        "model_se_mcse": variance.sem() / (2 * model),
        "rmse": rmse,
        "rmse_mcse": (error**2).sem() / (2 * rmse),
        "coverage": covered,
        "coverage_mcse": np.sqrt(covered * (1 - covered) / n),
        "power": 1,
        "power_mcse": 0,
    }
    assert list(study.summary)[:18] == ["missing.mechanism", "method", "term", *expected]
    assert rows(study, "em", "mar").loc["mean[x2]", list(expected)].to_dict() == pytest.approx(expected)
    assert rows(study, "em", "mar").loc["mean[x1]", "power"] == pytest.approx(0.05, abs=0.016)
