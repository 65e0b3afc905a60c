import json

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from pytest import approx
from scipy import special, stats

import jaxmiss as jm
from tests import oracles

R = json.loads((oracles.ROOT / "tests" / "reference" / "regression.json").read_text())
MISAEM = np.array(json.loads((oracles.ROOT / "tests" / "reference" / "misaem.json").read_text())["estimates"])
AIR = "Ozone ~ Solar.R + Wind + Temp"


@pytest.fixture
def pima():
    return pd.read_csv(oracles.DATA / "pima.csv")


def assert_near(fit, truth, errors=4):
    assert (np.abs(fit.params - truth) < errors * fit.bse).all(), fit


def test_on_pima_exact_saem_and_misaem_agree(pima):
    exact, saem = jm.logistic("type ~ .", pima), jm.logistic("type ~ .", pima, method="saem")
    assert (exact.method, exact.nobs, exact.event, exact.status, saem.status) == ("exact", 300, "Yes", "ok", "ok")
    assert "Chose the exact likelihood" in exact.summary()
    assert_near(saem, exact.params, 0.1)
    assert_allclose(saem.bse, exact.bse, rtol=0.02)
    assert (saem.tidy()["mc_error"] < 0.031 * saem.bse).all()
    assert (saem.llf, saem.bic) == approx((exact.llf, exact.bic), abs=0.1)
    assert_allclose(saem.predict(), exact.predict(), atol=0.01)
    assert len(saem.plot().axes[1].lines[0].get_ydata()) == len(saem.trace)
    for fit in (exact, saem):
        assert (np.abs(fit.params - MISAEM.mean(0)) < 3 * MISAEM.std(0, ddof=1)).all()
    assert_allclose(jm.logistic("type ~ .", pima, event="No").params, -exact.params)
    assert_allclose(exact.odds_ratios()[["odds_ratio", "conf_low"]], np.exp(exact.tidy()[["estimate", "conf_low"]][1:]))


def test_complete_cases_match_glm(pima):
    fit = jm.logistic("type ~ .", pima, method="complete_case")
    assert_allclose(fit.params, R["glm"]["estimate"], rtol=1e-8)
    assert_allclose(fit.bse, R["glm"]["std_error"], rtol=1e-5)
    test = fit.lr_test(["bp", "skin"])
    assert (fit.bic, test.statistic, test.df) == approx((R["glm"]["bic"], R["glm"]["lr_bp_skin"], 2))
    assert "Dropped 100 of 300 rows" in fit.summary()


def test_linear_matches_lavaan_once_the_correction_is_undone(air):
    fit = jm.linear(AIR, air)
    assert_allclose(fit.params, R["lavaan"]["estimate"], rtol=1e-6)
    assert_allclose(fit.bse * np.sqrt(fit.tidy()["df"] / (fit.tidy()["df"] + 4)), R["lavaan"]["std_error"], rtol=1e-5)
    saem = jm.linear(AIR, air, method="saem")
    assert_near(saem, fit.params, 0.1)
    assert_allclose(saem.bse, fit.bse, rtol=0.02)
    assert (saem.scale, saem.llf) == approx((fit.scale, fit.llf), rel=0.005)


def test_linear_without_gaps_is_least_squares(air):
    data, formula = (
        air.dropna().assign(hot=lambda d: np.where(d["Temp"] > 80, "yes", "no")),
        "np.log(Ozone) ~ Wind * hot",
    )
    fit, ols = jm.linear(formula, data), smf.ols(formula, data).fit()
    expected = pd.concat([ols.params, ols.bse, ols.tvalues, ols.pvalues, ols.conf_int()], axis=1)
    assert_allclose(fit.tidy().drop(columns="df"), expected.loc[fit.params.index], rtol=1e-8)
    assert (fit.llf, fit.scale) == approx((ols.llf, ols.scale))
    pd.testing.assert_series_equal(fit.predict(), ols.fittedvalues, check_names=False)


def test_predictions_integrate_over_gaps_even_in_columns_that_were_complete(air):
    fit, normal = jm.linear(AIR, air), jm.normal(air)
    new = air.iloc[:8].assign(Ozone=np.nan, Wind=lambda d: d["Wind"].mask(d.index % 2 == 0)).set_axis(list("abcdefgh"))
    assert_allclose(fit.predict(new), normal.predict(new)["Ozone"], rtol=1e-3)
    assert fit.predict(new).index.equals(new.index)


def test_auxiliary_values_inform_the_gaps_of_a_prediction(air):
    fit, rows = jm.linear("Temp ~ Ozone", air, auxiliary=["Solar.R", "Wind"]), air[air["Ozone"].isna()]
    ozone = jm.normal(air).predict(rows.assign(Temp=np.nan))["Ozone"]  # the same joint model
    assert_allclose(fit.predict()[rows.index], fit.params["Intercept"] + fit.params["Ozone"] * ozone, atol=0.25)
    assert_allclose(fit.predict(rows[["Ozone"]]), air["Temp"].mean())
    assert_allclose(fit.predict(air.dropna()), fit.predict(air.dropna()[["Ozone"]]))


@pytest.mark.optimized
def test_categories_with_gaps_interactions_and_auxiliaries_agree_between_exact_and_saem():
    rng, n = np.random.default_rng(0), 2000
    z, level = rng.normal(size=n), rng.choice(3, n, p=[0.5, 0.3, 0.2])
    x = np.exp(0.5 * z + 0.5 * level + rng.normal(size=n))
    y = np.log(x) - z + np.array([0, 1, -1])[level] + 0.5 * z * (level == 1) + rng.logistic(size=n) > 0
    data = pd.DataFrame({"y": y, "z": z, "g": np.array(list("abc"))[level], "x": x})
    # The proxy predicts y even given x, and drives the gaps.
    data["proxy"] = np.log(x) + y + 0.5 * rng.normal(size=n)
    data = jm.ampute(data, "mar", rate=0.4, columns=["x", "g"], drivers="proxy", strength=2)
    exact, saem = (jm.logistic("y ~ log(x) + z * g", data, auxiliary="proxy", method=m) for m in ("auto", "saem"))
    assert "'x' as normal on the log scale, 'g' as categorical" in exact.summary()
    assert_near(exact, [0, 1, -1, 1, -1, 0.5, 0])
    assert_near(saem, exact.params, 0.12)
    assert_allclose(saem.bse, exact.bse, rtol=0.03)
    assert_allclose(saem.predict(data[:100]), exact.predict(data[:100]), atol=0.03)
    gaps = data[data["x"].isna()][:250]  # whose high proxies go with events
    assert exact.predict(gaps.drop(columns="proxy")).mean() + 0.05 < exact.predict(gaps).mean() < gaps["y"].mean()
    assert exact.bse["log(x)"] < 0.95 * jm.logistic("y ~ log(x) + z * g", data).bse["log(x)"]
    assert_allclose(exact.bootstrap(100).std(), exact.bse, rtol=0.3)


@pytest.mark.parametrize("name", ["log", "sqrt"])
def test_a_transformed_covariate_is_modelled_on_that_scale(air, name):
    fit = jm.linear(f"Ozone ~ {name}(`Solar.R`) + Wind + Temp", air)
    by_hand = jm.linear(AIR, air.assign(**{"Solar.R": getattr(np, name)(air["Solar.R"])}))
    assert f"on the {name} scale" in fit.summary()
    assert_allclose(fit.tidy(), by_hand.tidy(), rtol=1e-6)


def test_saem_rebuilds_products_and_squares_from_each_draw():
    rng, data = np.random.default_rng(0), oracles.normal_frame(1, 2000, 2)
    data["y"] = data.eval("x1 - x2 + x1 * x2 - 0.5 * x1 ** 2") + rng.normal(size=2000)
    data = jm.ampute(data, "mar", rate=0.3, columns=["x1", "x2"], drivers="y")
    fit = jm.linear("y ~ x1 * x2 + I(x1**2)", data, tolerance=0.1)
    assert (fit.method, fit.status) == ("saem", "ok")
    assert_near(fit, [0, 1, -1, -0.5, 1])
    with pytest.raises(jm.InputError, match="does not apply.*interaction"):
        jm.linear("y ~ x1 * x2", data, method="exact")


@pytest.mark.optimized
def test_under_ni_the_joint_model_removes_the_bias_and_the_test_sees_the_dependence():
    rng, data, truth = np.random.default_rng(0), oracles.normal_frame(1, 10_000, 3), np.array([-0.5, 1, -1, 0.5])
    data["y"] = (truth[0] + data.to_numpy() @ truth[1:] + rng.logistic(size=10_000) > 0).astype(int)
    options = {"rate": 0.3, "columns": ["x1", "x2", "x3"], "strength": 2}
    gappy, full = (
        jm.ampute(data, "ni", drivers={"y": 1.4, "x1": 1, "x2": 1, "x3": 1}, **options),
        jm.logistic("y ~ .", data),
    )
    ignorable, joint = jm.logistic("y ~ .", gappy), jm.logistic("y ~ .", gappy, mechanism="ni", tolerance=0.15)
    # An efficient fit to part of the data differs from the fit to all of it by this much.
    gaps = [(fit.params - full.params).abs() / np.sqrt(fit.bse**2 - full.bse**2) for fit in (ignorable, joint)]
    assert gaps[0].max() > 3.5 > gaps[1].max()
    assert joint.predict(gappy[:1000].dropna()).mean() == approx(gappy[:1000].dropna()["y"].mean(), abs=0.06)
    assert jm.ni_test("y ~ .", gappy).pvalue < 1e-10
    assert jm.ni_test("y ~ .", jm.ampute(data, "mar", drivers="y", **options)).pvalue > 0.01


@pytest.mark.optimized
def test_under_ni_a_linear_model_loses_its_bias_too():
    data, truth = oracles.normal_frame(1, 4000, 2), np.array([0, 1, -1])
    data["y"] = data.to_numpy() @ truth[1:] + np.random.default_rng(0).normal(size=4000)
    gappy = jm.ampute(data, "ni", rate=0.3, columns=["x1", "x2"], drivers={"x1": 1, "x2": -1, "y": -0.6}, strength=2)
    ignorable, joint = jm.linear("y ~ .", gappy), jm.linear("y ~ .", gappy, mechanism="ni", tolerance=0.15)
    assert (np.abs(ignorable.params - truth) / ignorable.bse).max() > 4
    assert_near(joint, truth, 3)
    assert joint.scale == approx(1, abs=0.1)


def test_ni_test_matches_statsmodels():
    data = jm.ampute(oracles.normal_frame(0, 250, 4), "ni", rate=0.2, columns=["x1", "x2", "x3"])
    test = jm.ni_test("x4 ~ .", data)
    rows = data.dropna(subset=["x2", "x3"]).assign(seen=lambda d: d["x1"].notna().astype(int))
    full, reduced = (smf.logit(f"seen ~ {terms}", rows).fit(disp=0) for terms in ("x2 + x3 + x4", "x4"))
    assert test.table.loc["x1", "p_value"] == approx(stats.chi2.sf(2 * (full.llf - reduced.llf), 2))
    assert test.wald.loc[("x1", "x3"), "p_value"] == approx(full.pvalues["x3"], rel=1e-4)
    assert test.pvalue == approx(3 * test.table["p_value"].min())


def test_selection_finds_the_true_terms_and_scores_candidates_like_single_fits():
    rng, data = np.random.default_rng(0), oracles.normal_frame(1, 1000, 12)
    data["y"] = data.eval("x1 - x3 + x1 * x3") + rng.normal(size=1000)
    small = jm.linear("y ~ x1 * x3 + x2", data).select()
    assert (small.formula, len(small.table)) == ("y ~ x1 + x3 + x1:x3", 10)
    assert small.table["bic"].iloc[0] == approx(jm.linear(small.formula, data).bic)
    data.loc[:300, "x2"] = np.nan
    assert jm.linear("y ~ . + x1:x3", data).select(always="x2").terms == ("x1", "x2", "x3", "x1:x3")


def test_separation_is_named_and_the_penalty_cures_it(pima):
    data = pima.assign(rare=pima.index == 7)
    with pytest.warns(jm.FitWarning, match="no maximum: 'rare' separate.*penalty=True"):
        assert jm.logistic("type ~ glu + skin + rare", data).status == "not_identified"
    with pytest.warns(jm.FitWarning, match="no maximum: 'rare' separate"):
        jm.logistic("type ~ glu + skin + rare", data, method="saem", max_iterations=500)
    assert jm.logistic("type ~ glu + skin + rare", data, penalty=True).status == "ok"
    data = pima.dropna().assign(type=lambda d: d["glu"] > 120)
    with pytest.warns(jm.FitWarning, match="'glu'"):
        jm.logistic("type ~ .", data)
    fit, x = jm.logistic("type ~ .", data, penalty=True), data.drop(columns="type")
    score = (data["type"] - special.expit(fit.params.iloc[0] + x @ fit.params.iloc[1:])) @ x
    assert_allclose(score, fit.params.iloc[1:] * x.var(ddof=0), rtol=1e-5)


def test_aliased_columns_are_named_and_the_others_stay_in_place(air):
    data = air.assign(zero=0, same=3.5, copy=2 * air["Solar.R"])
    fit, plain = jm.linear("Ozone ~ zero + Solar.R + same + copy + Wind + Temp", data), jm.linear(AIR, air)
    assert "not estimated: 'zero', 'same', 'copy'" in fit.summary()
    assert_allclose(fit.tidy().dropna(), plain.tidy(), rtol=1e-6)
    assert_allclose(fit.predict(), plain.predict(), rtol=1e-6)


def test_semiparametric_is_close_on_pima_and_unreliable_with_few_complete_rows(pima):
    fit, exact = jm.logistic("type ~ .", pima, method="semiparametric", bootstrap=100), jm.logistic("type ~ .", pima)
    assert_near(fit, exact.params, 0.5)
    assert_allclose(fit.bse, exact.bse, rtol=0.35)
    assert_allclose(fit.predict(), exact.predict(), atol=0.08)
    with pytest.warns(jm.FitWarning, match="biased toward zero"):
        thin = pima.assign(skin=pima["skin"].where(pima.index < 35))
        assert jm.logistic("type ~ .", thin, method="semiparametric", bootstrap=0).status == "unreliable"


def test_observed_values_on_a_cut_point_stay_on_their_side():
    for seed in range(4):
        rng = np.random.default_rng(seed)
        data = pd.DataFrame({"x": 1.0 * rng.integers(0, 11, 250)})
        data["y"] = 2 * (data["x"] >= 1) + rng.normal(size=250)
        for formula in ("y ~ I(x >= 1)", "y ~ I(x == 0)"):
            assert_near(
                jm.linear(formula, data.assign(x=data["x"].mask(data.index == 0))), jm.linear(formula, data).params, 0.6
            )


def test_what_no_row_informs_is_named(air):
    apart = air.assign(**{"Solar.R": air["Solar.R"].where(air.index < 70), "Wind": air["Wind"].where(air.index >= 70)})
    with pytest.warns(jm.FitWarning, match="Never observed together.*'Solar.R', 'Wind'"):
        assert jm.linear(AIR, apart).status == "not_identified"
    with pytest.warns(jm.FitWarning, match="'Solar.R' is never observed where 'late'"):
        assert jm.linear("Ozone ~ Solar.R + late + Temp", apart.assign(late=air.index >= 70)).status == "not_identified"


def test_copies_with_gaps_of_their_own_are_left_out(air):
    data, plain = air.assign(copy=(2 * air["Wind"] + 1).mask(air.index % 4 == 0)), jm.linear(AIR, air)
    assert_allclose(jm.linear(AIR + " + copy", data).params.dropna(), plain.params, rtol=1e-6)
    assert "auxiliary 'copy'" in jm.linear(AIR, data, auxiliary="copy").summary()


def test_small_linear_fits_cover():
    xs = oracles.normal_data(0, 30, 3, size=(2000,))
    ys = xs @ [1, -0.7, 0.5] + np.random.default_rng(1).normal(size=(2000, 30))
    xs[..., :2][np.random.default_rng(2).random((2000, 30, 2)) < 0.3] = np.nan
    fits = jax.device_get(
        jax.vmap(lambda x, y: jm.kernels.fit_exact(*jm.kernels.main_effects(x, y, (0, 1), linear=True)))(xs, ys)
    )
    reach = stats.t.ppf(0.975, fits.df[:, None]) * np.sqrt(np.diagonal(fits.cov, axis1=1, axis2=2))
    covered = (np.abs(fits.beta - [0, 1, -0.7, 0.5]) < reach)[fits.status == 0]
    assert len(covered) > 1900
    assert 0.93 < covered.mean() < 0.97


def test_regressions_pool_over_imputations(air):
    assert_near(jm.multiple_impute(air).fit(jm.linear, AIR), jm.linear(AIR, air).params, 0.5)


def test_a_new_level_is_refused_at_prediction(pima):
    data = pima.assign(g=np.where(pima["age"] > 30, "old", "young"))
    with pytest.raises(jm.InputError, match="'g' has the level 'new'"):
        jm.logistic("type ~ g", data).predict(data.assign(g="new"))
    data.loc[0, ["type", "g"]] = None, "new"
    assert jm.logistic("type ~ g", data).predict().isna().tolist() == [True] + [False] * 299


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("npreg ~ glu", {}, "two different values"),
        ("type ~ glu", {"event": "yes"}, "Did you mean 'Yes'"),
        ("type ~ glu", {"method": "sam"}, "Did you mean 'saem'"),
        ("type ~ lost", {}, "'lost' has no observed value"),
        ("type ~ stray", {}, "holds 'n.d.'"),
        ("type ~ skin", {"auxiliary": "skin"}, "auxiliary too"),
        ("type ~ skin", {"penalty": -1}, "penalty"),
        ("type ~ C(ped) * C(npreg)", {}, "coefficients"),
    ],
)
def test_bad_input_is_named(pima, formula, options, message):
    data = pima.assign(lost=np.nan, stray=["n.d.", *map(str, range(299))])
    with pytest.raises(jm.InputError, match=message):
        jm.logistic(formula, data, **options)
