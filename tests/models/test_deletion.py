import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import jaxmiss as jm
from tests import oracles


def test_listwise_matches_r_and_the_t_interval(air, reference):
    fit = jm.listwise(air)
    assert_allclose(fit.mean, reference["listwise"]["mean"])
    assert_allclose(fit.cov, reference["listwise"]["cov"])
    assert_allclose(fit.conf_int().iloc[0], stats.ttest_1samp(air.dropna()["Ozone"], 0).confidence_interval())
    assert fit.notes == ("Dropped 42 of 153 rows for their gaps.",)


def test_pairwise_matches_r_and_pandas(air, reference):
    fit = jm.pairwise(air)
    assert_allclose(fit.cov, reference["pairwise"]["cov"])
    assert_allclose(fit.corr, reference["pairwise"]["cor"])
    assert_allclose(fit.mean, air.mean())
    assert (fit.indefinite, fit.counts.loc["Ozone", "Solar.R"]) == (False, 111)


def test_an_indefinite_pairwise_matrix_is_reported():
    up, gap = [1, 2, 3, 4.0], [np.nan] * 4
    data = pd.DataFrame({"a": up + gap + up, "b": up + up + gap, "c": gap + up + up[::-1]})
    with pytest.warns(jm.FitWarning, match="indefinite.*eigenvalue -1"):
        fit = jm.pairwise(data)
    assert (fit.indefinite, fit.status) == (True, "unreliable")
    with pytest.warns(jm.FitWarning, match="'a', 'c'"):
        assert np.isnan(jm.pairwise(data.iloc[:8]).cov.loc["a", "c"])
    with pytest.raises(jm.InputError, match="Only 0 of 12 rows are complete"):
        jm.listwise(data)


def test_ipw_matches_r(air, reference):
    fit = jm.ipw(air.set_axis(air.index + 10))
    assert_allclose(fit.weights, reference["ipw"]["weights"], rtol=1e-8)
    assert fit.weights.index[0] == 10
    assert_allclose(fit.mean, reference["ipw"]["mean"])
    assert_allclose(fit.cov, reference["ipw"]["cov"])


def test_ipw_errors_match_the_stacked_estimating_equations(air):
    fit = jm.ipw(air, "Ozone", predictors=["Wind", "Temp"])
    seen, y = air["Ozone"].notna().to_numpy(), air["Ozone"].fillna(0).to_numpy()
    z = sm.add_constant(stats.zscore(air[["Wind", "Temp"]].to_numpy()))

    def equations(theta):
        chance = 1 / (1 + np.exp(-z @ theta[1:]))
        return np.c_[seen / chance * (y - theta[0]), z * (seen - chance)[:, None]]

    theta = np.r_[fit.mean, sm.Logit(seen, z).fit(disp=0).params]
    influence = equations(theta) @ np.linalg.inv(oracles.jacobian(lambda t: equations(t).sum(0), theta)).T
    correction = fit.effective_size / (fit.effective_size - 1)
    assert_allclose(fit.bse.iloc[0] ** 2, correction * (influence[:, 0] ** 2).sum(), rtol=1e-6)


def test_weighting_classes_are_the_saturated_logistic_model(air):
    data = air.assign(group=np.repeat(["a", "b", "c"], 51))
    data.loc[data["group"] == "c", ["Ozone", "Solar.R"]] = data[["Ozone", "Solar.R"]].ffill()  # all respond
    assert_allclose(jm.ipw(data, classes="group").tidy(), jm.ipw(data, predictors="group").tidy(), rtol=1e-6)


def test_a_group_without_complete_rows_cannot_be_weighted_for(air):
    data = air.assign(group=np.where(air["Ozone"].isna() & (air.index < 40), "lost", "rest"))
    with pytest.raises(jm.InputError, match="no complete row.*lost"):
        jm.ipw(data, classes="group")
    with pytest.warns(jm.FitWarning, match="none is complete"):
        assert jm.ipw(data).status == "not_identified"
    with pytest.raises(jm.InputError, match="'Ozone' has gaps"):
        jm.ipw(data, predictors="Ozone")
