import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pytest import approx

import jaxmiss as jm
from tests import oracles


def test_airquality_matches_norm_and_lavaan(air, reference):
    fit = jm.normal(air)
    assert fit.status == "ok"
    assert_allclose(fit.mean, reference["norm"]["mean"], rtol=0, atol=1e-6)
    assert_allclose(fit.cov, reference["norm"]["cov"], rtol=0, atol=1e-6)
    errors = pd.Series(reference["lavaan"]["std_error"])
    assert_allclose(fit.bse[errors.index], errors, rtol=1e-5)
    assert fit.llf == approx(reference["lavaan"]["llf"], abs=1e-6)
    assert float(jm.likelihood.normal(fit.mean, fit.cov, air)) == approx(fit.llf, rel=1e-12)
    assert fit.aic == approx(2 * 14 - 2 * fit.llf)
    assert (np.diff(fit.trace) >= 0).all()


def test_nothing_missing_gives_the_complete_data_answer(air):
    complete = air.dropna()
    fit, n = jm.normal(complete), len(complete)
    assert_allclose(fit.cov, complete.cov(ddof=0))
    assert_allclose(fit.bse.iloc[:8], np.r_[complete.std(ddof=0) / n**0.5, complete.var(ddof=0) * (2 / n) ** 0.5])
    assert fit.rate == approx(0, abs=1e-9)


def test_prediction_is_the_conditional_mean(air):
    fit = jm.normal(air)
    expected = [oracles.conditional(fit.mean.to_numpy(), fit.cov.to_numpy(), row)[0] for row in air.to_numpy()]
    assert_allclose(fit.predict(air), expected)
    assert_allclose(fit.predict(air.iloc[[4], ::-1]), expected[4:5])


def test_columns_never_observed_together():
    data = oracles.normal_frame(0, 200, 3)
    data.loc[:99, "x1"], data.loc[100:, "x2"] = np.nan, np.nan
    with pytest.warns(jm.FitWarning, match=r"Never observed together.*'x1', 'x2'"):
        fit = jm.normal(data)
    assert fit.status == "not_identified"
    assert fit.params.index[fit.params.isna()].tolist() == fit.bse.index[fit.bse.isna()].tolist() == ["cov[x1,x2]"]
    alone = jm.normal(data[["x1", "x3"]])
    assert_allclose(fit.tidy().loc["cov[x1,x3]"], alone.tidy().loc["cov[x1,x3]"], rtol=1e-6)


def test_constant_and_empty_columns_are_named_and_leave_the_rest_alone(air):
    plain = jm.normal(air)
    fit = jm.normal(air.assign(site=0.1)[["site", *air]])
    assert fit.status == "boundary"
    assert "constant value: 'site'" in fit.summary()
    assert (fit.mean["site"], fit.cov["site"].abs().max()) == (0.1, 0)
    assert_allclose(fit.tidy().loc[plain.params.index], plain.tidy())
    with pytest.warns(jm.FitWarning, match="no observed value: 'lost'"):
        fit = jm.normal(air.assign(lost=None))
    assert np.isnan(fit.mean["lost"])
    assert_allclose(fit.bse[plain.params.index], plain.bse)


def test_a_duplicated_column_is_named_and_estimates_stay_finite(air):
    with pytest.warns(jm.FitWarning, match="'Ozone', 'copy' are collinear"):
        fit = jm.normal(air.assign(copy=2 * air["Ozone"]))
    plain = jm.normal(air)
    assert_allclose(fit.params[plain.params.index], plain.params, rtol=1e-3)
    assert_allclose(fit.bse[plain.params.index], plain.bse, rtol=1e-2)


def test_a_column_with_a_handful_of_values_is_unreliable(air):
    with pytest.warns(jm.FitWarning, match="'Ozone' has so few values"):
        assert jm.normal(air.assign(Ozone=air["Ozone"].where(air.index < 12))).status == "unreliable"


def test_too_few_steps_are_reported(air):
    with pytest.warns(jm.FitWarning, match="max_iterations"):
        assert jm.normal(air, max_iterations=2, standard_errors=False).status == "not_converged"


def test_seventy_columns_with_scattered_gaps():
    x = oracles.normal_data(0, 600, 70, 0.03)
    fit = jm.normal(x, standard_errors=False)
    mean, cov = fit.mean.to_numpy(), fit.cov.to_numpy()
    assert_allclose(oracles.em_step(mean, cov, x)[1], cov, atol=1e-8)
    test = jm.little_test(x)
    assert (test.statistic, test.df) == approx(oracles.little(mean, cov, x))


def test_littles_test_matches_naniar(reference):
    test, theirs = jm.little_test(jm.read_table(oracles.DATA / "airquality.csv")), reference["naniar"]
    # naniar stops EM at norm's default tolerance of 1e-4.
    assert (test.statistic, test.df, test.pvalue) == approx((theirs["statistic"], 14, theirs["p.value"]), rel=1e-4)


def test_littles_test_without_gaps_says_so(air):
    test = jm.little_test(air.dropna())
    assert np.isnan(test.pvalue)
    assert "nothing to test" in repr(test)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("file.csv", {}, "read_table"),
        (pd.DataFrame({"a": []}), {}, "empty"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, "twice"),
        ({"a": [1, 2, 3], "b": ["u", "v", "u"]}, {}, "'b' is not numeric"),
        ({"a": ["1.5", "n.d.", "2", "3"]}, {}, "row 1 holds 'n.d.'"),
        ({"a": ["n.d.", "n.d.", "<0.1", "0.5"]}, {}, "row 0 holds 'n.d.'"),
        ({"age": [1, 2, 3]}, {"columns": "Age"}, "Did you mean 'age'"),
        ({"a": [1, 1, 1]}, {}, "two different"),
        ({"a": [1, 2, 1e200]}, {}, "Rescale"),
        ({"a": [1, 2, 3]}, {"start": ([0], [[-1]])}, "positive definite"),
        ({"a": [1, 2, 3]}, {"tolerance": 0}, "tolerance"),
        (np.ones((3, 101)), {}, "limit is 100"),
    ],
)
def test_bad_input_is_named(data, options, message):
    with pytest.raises(jm.InputError, match=message):
        jm.normal(data, **options)
