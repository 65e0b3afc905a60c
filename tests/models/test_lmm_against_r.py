"""jm.lmm against frozen answers of lme4, lmerTest, pbkrtest, mmrm, nlme and emmeans."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmiss as jm
from tests.oracles import ROOT

R = json.loads((ROOT / "tests" / "reference" / "mixed.json").read_text())
TRIAL = "FEV1 ~ RACE + SEX + FEV1_BL + ARMCD * AVISIT + "
UNSTRUCTURED = TRIAL + "us(AVISIT | USUBJID)"


@cache
def table(name):
    return pd.read_csv(next(ROOT.glob(f"[ct]*/data/{name.split()[0]}.csv*")))


def lme4(name, **options):
    weights = "WEIGHT" if "weighted" in name else None
    return jm.lmm(R["lme4"][name]["formula"], table(name), reml=R["lme4"][name]["reml"], weights=weights, **options)


def assert_agrees(fit, answer):
    ours = fit.tidy()
    assert np.abs((ours["estimate"] - answer["estimate"]) / ours["std_error"]).max() < 1e-4
    assert_allclose(ours["std_error"], answer["std_error"], rtol=1e-4)
    assert_allclose(ours["df"], answer["df"], rtol=1e-4)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.optimized] * (n == "insteval")) for n in R["lme4"]]
)
def test_random_effects(name):
    fit, answer = lme4(name), R["lme4"][name]
    assert fit.status == ("boundary" if name == "dyestuff2" else "ok")
    assert (fit.llf, fit.aic, fit.bic) == pytest.approx((answer["llf"], answer["aic"], answer["bic"]), abs=1e-4)
    assert_agrees(fit, answer["satterthwaite"])
    assert_allclose(sorted(fit.components["sd"].dropna() ** 2), sorted(answer["variances"]), rtol=1e-3)
    if "kenward_roger" in answer:
        assert_agrees(lme4(name, df="kenward_roger"), answer["kenward_roger"])


@pytest.mark.parametrize("term", R["structures"])
def test_residual_structures(term):
    fit, answer = jm.lmm(TRIAL + term, table("fev")), R["structures"][term]
    assert (fit.status, fit.llf) == ("ok", pytest.approx(answer["llf"], abs=1e-6))
    assert_agrees(fit, answer["satterthwaite"])
    assert_agrees(jm.lmm(TRIAL + term, table("fev"), df="kenward_roger"), answer["kenward_roger"])
    assert len(fit.components) == fit._free_parameters - 12


def test_blups_with_their_conditional_variances():
    fit, crossed = lme4("sleepstudy"), lme4("penicillin")
    assert_allclose(fit.random_effects(), R["extras"]["effects"], rtol=1e-4)
    assert_allclose(fit.conditional_cov()[0], R["extras"]["conditional_cov"], rtol=1e-5)
    assert_allclose(crossed.random_effects("sample")["Intercept"], R["extras"]["crossed_effects"], rtol=1e-5)
    assert_allclose(crossed.conditional_variances("sample")["Intercept"], R["extras"]["crossed_variances"], rtol=1e-5)


def test_profile_intervals():
    limits = lme4("sleepstudy ML").component_intervals()[["conf_low", "conf_high"]].to_numpy(copy=True)
    limits[[0, 1, 3]] **= 0.5
    assert_allclose(limits, R["extras"]["profile"], rtol=2e-4)


def test_type_three_tests_and_likelihood_ratio():
    for df, name in (("satterthwaite", "anova"), ("kenward_roger", "anova_kenward_roger")):
        tests, answer = lme4("fev", df=df).anova(), R["extras"][name]
        assert_allclose(tests[["statistic", "df_denominator"]].T, [answer["statistic"], answer["df"]], rtol=1e-5)
    test = lme4("sleepstudy").lr_test(jm.lmm("Reaction ~ 1 + (Days | Subject)", table("sleepstudy")))
    assert (test.statistic, test.df) == (pytest.approx(R["extras"]["likelihood_ratio"], abs=1e-4), 1)
    assert "Refitted by ML" in test.notes[0]


@pytest.mark.parametrize(("name", "options"), [("", {}), ("_kenward_roger", {"df": "kenward_roger"})])
def test_joint_tests(name, options):
    test, answer = jm.lmm(UNSTRUCTURED, table("fev"), **options).f_test(np.eye(12)[9:]), R["trial"][f"joint{name}"]
    ours = [test.df, test.df_denominator, test.statistic, test.pvalue]
    assert_allclose(ours, [answer[key] for key in ("num_df", "denom_df", "f_stat", "p_val")], rtol=1e-5)


def test_robust_errors_weights_and_the_covariance():
    robust = jm.lmm(UNSTRUCTURED, table("fev"), robust=True)
    assert_agrees(robust, R["trial"]["robust"])
    assert_allclose(robust.residual_cov(), R["trial"]["cov"], rtol=1e-4)
    weighted = jm.lmm(UNSTRUCTURED, table("fev"), weights="WEIGHT", reml=False)
    assert_agrees(weighted, R["trial"]["weighted"])
    assert weighted.llf == pytest.approx(R["trial"]["weighted"]["llf"], abs=1e-6)


def test_least_squares_means():
    fit = jm.lmm(UNSTRUCTURED, table("fev"), df="kenward_roger")
    for weights in ("equal", "proportional"):
        assert_agrees(fit.ls_means(["ARMCD", "AVISIT"], weights=weights), R["trial"][weights])
    assert_agrees(fit.ls_differences("ARMCD", "AVISIT"), R["trial"]["differences"])
    assert_agrees(lme4("fev").ls_means(["ARMCD", "AVISIT"]), R["extras"]["means"])


def test_a_random_intercept_with_serial_correlation():
    fit, answer = jm.lmm("Reaction ~ Days + (1 | Subject) + ar1(Days | Subject)", table("sleepstudy")), R["nlme"]
    assert -1e-8 < fit.llf - answer["llf"] < 1e-4
    assert_allclose([fit.params, fit.bse], [answer["estimate"], answer["std_error"]], rtol=1e-4)
    assert_allclose(fit.residuals("normalized")[:10], answer["normalized"], atol=1e-3)
