"""Analyses of imputations that R's mice made, against its own pooling of them."""

import json
import pickle

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxmiss as jm
from jaxmiss.kernels.missing.pooling import joint_df
from tests.oracles import DATA, ROOT

R = json.loads((ROOT / "tests" / "reference" / "mice.json").read_text())["long"]
FORMULA, AGES = "chl ~ age + bmi", ["age[T.40-59]", "age[T.60-99]"]


@pytest.fixture(scope="module")
def imputations():
    return jm.from_long(jm.read_table(DATA / "mice_long.csv"))


@pytest.mark.parametrize("model", [jm.linear, smf.ols, lambda formula, frame: smf.ols(formula, frame).fit()])
def test_rubins_rules_and_d1_match_mice(imputations, model):
    pooled = pickle.loads(pickle.dumps(imputations.fit(model, FORMULA)))
    table, test = pooled.tidy(), pooled.f_test(AGES)
    for ours, theirs in {"estimate": "estimate", "within": "ubar", "between": "b", "df": "df", "fmi": "fmi"}.items():
        assert_allclose(table[ours], R["pooled"][theirs], rtol=1e-10)
    assert_allclose([test.statistic, test.df, test.df_denominator, test.pvalue], R["d1"][:4], rtol=1e-10)


def test_large_sample_d1_and_its_limits(imputations):
    fits = [smf.ols(FORMULA, frame).fit() for frame in imputations]
    test = jm.pool([fit.params for fit in fits], [fit.cov_params() for fit in fits]).f_test(AGES)
    assert_allclose([test.statistic, test.df, test.df_denominator, test.pvalue], R["d1_large"][:4], rtol=1e-10)
    assert joint_df(3, 5, 0.0, 50) == pytest.approx(50 * 51 / 53)
    assert all(0 < joint_df(k, m, r, v) < v for k in (1, 4) for m in (2, 50) for r in (0, 0.3, 30) for v in (2, 20))
    with pytest.raises(jm.InputError, match="covariance matrix"):
        jm.pool([[1, 2], [2, 4]], [[1, 1], [1, 1]]).f_test(np.eye(2))


def test_means_and_tests_by_term(imputations):
    pooled = imputations.fit(jm.linear, FORMULA)
    means = pooled.ls_means("age", at={"bmi": 25}).tidy()
    assert_allclose(means[["estimate", "std_error", "df"]].T, list(R["means"].values()), rtol=1e-10)
    assert_allclose(pooled.anova().loc["age"], R["d1"][:4], rtol=1e-10)
    assert_allclose(pooled.ls_differences("age").tidy().iloc[:, :7], pooled.tidy().loc[AGES].iloc[:, :7])
    mean = np.mean([frame["bmi"].mean() for frame in imputations])
    assert_allclose(pooled.ls_means("age").params, pooled.ls_means("age", at={"bmi": mean}).params)
    share = (lambda t: t["between"] / (t["between"] + t["within"]))(pooled.tidy()).max()
    assert pooled.imputations_needed == np.ceil(max(100 * share, 1 + 200 * share**2))
    assert f"about {pooled.imputations_needed} imputations" in pooled.notes[0]


def test_centres_are_frozen_across_imputations(imputations):
    plain, centred = (imputations.fit(jm.linear, f"chl ~ age + {x}").estimates for x in ("bmi", "center(bmi)"))
    assert np.ptp((centred["Intercept"] - plain["Intercept"]) / plain["bmi"]) < 1e-9


def test_odds_ratios_and_statsmodels_with_several_equations(imputations):
    ours, theirs = (imputations.fit(model, "I(1 * (bmi > 26)) ~ chl") for model in (jm.logistic, smf.logit))
    assert_allclose(ours.odds_ratios(), theirs.odds_ratios(), rtol=1e-5)
    several = imputations.fit(lambda d: smf.mnlogit("age ~ bmi", d.assign(age=d["age"].factorize()[0])).fit(disp=0))
    assert several.terms == ("Intercept[1]", "bmi[1]", "Intercept[2]", "bmi[2]")
    assert imputations.fit(smf.phreg, "chl ~ bmi").terms == ("bmi",)
    with pytest.raises(jm.InputError, match="need a jaxmiss formula"):
        several.anova()


def test_the_formula_may_be_named(imputations):
    assert imputations.fit(jm.linear, formula=FORMULA).params.equals(imputations.fit(jm.linear, FORMULA).params)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [((), {}, "Cannot call linear with 0 arguments"), ((FORMULA,), {"metod": "saem"}, "Did you mean 'method'")],
)
def test_a_call_that_cannot_be_made_is_named(imputations, arguments, options, message):
    with pytest.raises(jm.InputError, match=message):
        imputations.fit(jm.linear, *arguments, **options)


def test_gaps_left_in_one_imputation_are_fitted_as_gaps(imputations):
    long = imputations.long()
    long.loc[(long[".imp"] == 2) & (long[".id"] < 6), "bmi"] = np.nan
    uneven = jm.from_long(long)
    assert_allclose(uneven.fit(jm.linear, FORMULA).estimates.iloc[1], jm.linear(FORMULA, uneven[1]).params)


def test_a_bayesian_model_is_pooled_and_compared(imputations):
    options = {"method": "mode", "errors": "t", "df": 5}
    comparison = imputations.compare(jm.bayes, "chl ~ age", **options)
    assert list(comparison.fits) == ["complete_case", "imputed", "likelihood"]
    sigmas = [jm.bayes("chl ~ age", frame, **options).components.loc["sigma", "estimate"] for frame in imputations]
    assert comparison.fits["imputed"].components.loc["sigma", "estimate"] == pytest.approx(np.mean(sigmas))
    assert "do not resist outliers" in " ".join(comparison.notes)


def test_three_analyses_side_by_side(air):
    formula = "Ozone ~ Solar.R + Wind + Temp"
    comparison = jm.mice(air).compare(jm.linear, formula)
    table = comparison.tidy()
    assert table.loc["Wind", "rows"].to_dict() == {"complete_case": 111, "imputed": 153, "likelihood": 116}
    expected = smf.ols("Ozone ~ Q('Solar.R') + Wind + Temp", air).fit().params
    assert_allclose(table.xs("complete_case", level="method")["estimate"], expected)
    assert "likelihood" in repr(comparison)
    assert len(comparison.plot().legends[0].get_texts()) == 3
    assert comparison.fits["likelihood"].anova().loc["Wind", "statistic"] == pytest.approx(
        table.loc[("Wind", "likelihood"), "statistic"] ** 2
    )
    assert "did not model 'Wind:Temp'" in " ".join(jm.mice(air).fit(jm.linear, "Ozone ~ Wind * Temp").notes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.iloc[1:], "each '.id' once"),
        (lambda d: d[d[".imp"] > 0], "with their gaps"),
        (lambda d: d.drop(columns=".id"), "complete columns"),
    ],
)
def test_a_damaged_long_table_is_refused(imputations, change, message):
    with pytest.raises(jm.InputError, match=message):
        jm.from_long(change(imputations.long()))
