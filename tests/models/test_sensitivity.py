"""``jm.sensitivity``. The trials here have the shape of the manual's, so that all share compiled code."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import jaxmiss as jm
from tests import trial_oracles as oracle
from tests.oracles import DATA, ROOT

MMRM = "change ~ base*C(week) + arm*C(week) + us(week | id)"
WEEKS, STRATEGIES = np.array([2, 4, 8, 12]), ["mar", "j2r", "cr", "cir"]
TRIAL = pd.read_csv(ROOT / "configs" / "data" / "trial.csv")
ANTIDEPRESSANT = ROOT.parent / "shared" / "data" / "antidepressant.csv"


def analyse(table, formula=MMRM, strategy="cir", **options):
    return jm.sensitivity(jm.lmm(formula, table), "arm", "control", strategy, **options)


@pytest.fixture(scope="module")
def result():
    return analyse(TRIAL)


class Oracle:
    """The jackknife's refits for a trial's long table and its events, which are by default the dropouts."""

    def __init__(self, data, covariance=oracle.unstructured, start=None, events=None):
        people = data.groupby("id").first()
        self.y = data.pivot(index="id", columns="week", values="change").to_numpy()
        self.arm, self.base = pd.factorize(people["arm"], sort=True)[0], people["base"].to_numpy(float)
        self.first, self.strategies = (~np.isnan(self.y) * np.arange(1, 5)).max(1), np.full(len(people), "mar")
        if events is not None:
            listed = people.index.get_indexer(events["id"])
            self.first[listed], self.strategies[listed] = np.searchsorted(WEEKS, events["week"]), events["strategy"]
        self.after = np.arange(4) >= self.first[:, None]
        used = np.where(self.after & (self.strategies != "mar")[:, None], np.nan, self.y)
        x, self.fits = oracle.design(self.arm, self.base), []
        start = (4 + 4 * np.eye(4))[np.tril_indices(4)] if start is None else start
        for i in range(-1, len(people)):
            kept = np.arange(len(people)) != i
            beta, found = oracle.reml(x[kept], used[kept], self.arm[kept], covariance, start)
            start = found if i < 0 else start
            self.fits.append((kept, beta, covariance(found)))

    def completed(self, fit, strategy=None, delta=0.0):
        strategies = self.strategies if strategy is None else [strategy] * len(self.y)
        filled = oracle.conditional_means(self.y, self.arm, self.base, *fit[1:], self.first, strategies)
        return filled + np.broadcast_to(delta, (3, 4))[self.arm] * (self.after & np.isnan(self.y))

    def check(self, result, visit=3, **options):
        x = np.column_stack([np.ones(len(self.y)), self.arm == 1, self.arm == 2, self.base])
        each = [np.linalg.lstsq(x[fit[0]], self.completed(fit, **options)[fit[0], visit])[0] for fit in self.fits]
        estimate, error = oracle.jackknife(np.array(each))
        assert_allclose(result.params, estimate, rtol=1e-5)
        assert_allclose(result.bse, error, rtol=1e-5)
        assert_allclose(result.imputed()["change"], self.completed(self.fits[0], **options).ravel(), atol=1e-5)


def test_each_strategy_and_delta_against_the_oracle(result):
    plain, small = Oracle(TRIAL[TRIAL["id"] < 149]), analyse(TRIAL[TRIAL["id"] < 149])
    for strategy, fit in small.by_strategy().items():
        plain.check(fit, strategy=strategy)
    delta = np.array([[0, 0, -1, 0], [1, 2, 3, 4], [0.5] * 4])
    moved = small.update(visit=8, delta={"control": {8: -1}, "dose1": [1, 2, 3, 4], "dose2": 0.5})
    plain.check(moved, 2, strategy="cir", delta=delta)
    assert_allclose(result.update(strategy="mar", delta=0).tidy(), result.by_strategy()["mar"].tidy())


def test_events_per_subject_with_later_outcomes_and_a_covariance_per_arm():
    data, rng = TRIAL[TRIAL["id"] < 149].copy(), np.random.default_rng(0)
    data.loc[data["id"] == 102, "change"] = np.nan  # randomised, and never seen again
    data.loc[(data["id"] % 5 == 0) & (data["week"] == 4), "change"] = np.nan
    events = pd.DataFrame({"id": range(102, 130), "week": rng.choice(WEEKS, 28), "strategy": np.tile(STRATEGIES, 7)})
    declared = data.assign(week=pd.Categorical(data["week"], ordered=True))
    fit = analyse(declared, MMRM.replace("us(week | id)", "ar1(week | arm / id)"), events=events, delta=2)
    plain = Oracle(data, oracle.ar1_by_arm, np.tile([10, 0.5], 3), events)
    plain.check(fit, delta=np.array([[0], [2], [2]]))
    later = (~np.isnan(plain.y) & plain.after & (plain.strategies != "mar")[:, None]).sum()
    assert f"{later} outcomes after reference-based events" in fit.summary()
    assert fit.nobs == 48


def test_against_r_on_the_milk_data():
    fit = jm.lmm("y ~ base*C(visit) + arm*C(visit) + us(visit | id)", pd.read_csv(DATA / "milk.csv"))
    table, columns = jm.sensitivity(fit, "arm", "barley").compare().tidy(), ["estimate", "std_error"]
    assert_allclose(table[columns], pd.read_csv(ROOT / "tests" / "reference" / "sensitivity.csv")[columns], rtol=1e-4)


@pytest.mark.skipif(not ANTIDEPRESSANT.exists(), reason="The antidepressant trial is not part of the project.")
def test_against_r_on_the_antidepressant_trial():
    fit = jm.lmm("change ~ base*C(visit) + drug*C(visit) + us(visit | patient)", jm.read_table(ANTIDEPRESSANT))
    table = jm.sensitivity(fit, arm="drug", reference=0, analysis="change ~ drug + base").compare().tidy()
    expected = [[-2.802, 1.107], [-2.126, 0.858], [-2.371, 0.981], [-2.449, 1.001]]
    assert_allclose(table[["estimate", "std_error"]], expected, atol=5e-4)


def test_mar_gives_the_mmrm_s_own_effects(result):
    differences = jm.lmm(MMRM, TRIAL).ls_differences("arm", at={"week": 12})
    assert_allclose(result.update(strategy="mar").effects.params, differences.params, rtol=1e-6)


def test_without_gaps_it_is_least_squares(result):
    table = result.imputed()
    table["change"] += np.random.default_rng(0).normal(size=len(table))
    expected = smf.ols("change ~ arm + base", table[table["week"] == 12]).fit()
    fit = analyse(table, method="bayes", m=5, delta=3)
    assert_allclose(fit.params, expected.params)
    assert_allclose(fit.bse, expected.bse)
    assert_allclose(fit.update(method="jackknife").bse, expected.HC3_se, rtol=0.01)
    assert np.isnan(fit.tipping(arm="dose1").point)


def test_bayesian_imputations_follow_the_exact_posterior():
    """With monotone gaps, the last visit given the others is a regression, whose predictions have a t distribution."""
    y = TRIAL.pivot(index=["id", "arm", "base"], columns="week", values="change").add_prefix("y").reset_index()
    y[["y4", "y8"]] = y[["y4", "y8"]].fillna(0) + np.random.default_rng(0).normal(size=(78, 2))
    y.loc[y.dropna().index[24:], "y12"] = np.nan
    long = pd.wide_to_long(y, "y", "id", "week").reset_index().rename(columns={"y": "change"})
    draws = analyse(long, strategy="mar", method="bayes", m=3000).imputed().query("imputed")["change"].to_numpy()
    regression = smf.ols("y12 ~ arm + base + y2 + y4 + y8", y).fit()
    prediction, df = regression.get_prediction(y[y["y12"].isna()]), regression.df_resid + 3  # by Jeffreys's prior
    scale = prediction.se_obs * np.sqrt(regression.df_resid / df)
    scores = (draws.reshape(3000, -1) - prediction.predicted_mean) / scale
    assert stats.kstest(scores[np.arange(3000), np.arange(3000) % scores.shape[1]], stats.t(df).cdf).pvalue > 0.01
    assert scores.var() == pytest.approx(df / (df - 2), rel=0.035)


def test_rubin_s_rules_are_those_of_the_completed_tables(result):
    fit = result.update(method="bayes", m=8, delta={"dose1": 2}, visit=8)
    tables = [table for _, table in fit.imputed().query("week == 8").groupby("imputation")]
    each = [smf.ols("change ~ arm + base", table).fit() for table in tables]
    expected = jm.pool([f.params for f in each], [f.cov_params() for f in each], each[0].df_resid)
    pd.testing.assert_frame_equal(fit.tidy(), expected.tidy(), rtol=1e-7)
    assert_allclose(fit.cov_params(), expected.cov_params())
    assert_allclose(fit.effects.tidy()["df"], expected.tidy()["df"].iloc[1:3])
    assert (fit.variance, result.variance) == ("information-anchored", "frequentist")
    assert all(f"{each.variance} variance" in each.summary() for each in (fit, result))
    assert fit.update(seed=1).params["base"] != fit.params["base"] == fit.update(seed=0).params["base"]


def test_the_two_variances_differ_as_they_should(result):
    fits, means = result.update(method="bayes").by_strategy(), result.by_strategy()
    for name, fit in fits.items():
        assert (np.abs(fit.params - means[name].params) < 4 * fit.tidy()["mc_error"]).all()
    assert_allclose(fits["mar"].effects.bse, means["mar"].effects.bse, rtol=0.12)
    assert (means["j2r"].effects.bse < 0.85 * fits["j2r"].effects.bse).all()
    assert_allclose(result.bootstrap(300)[["arm[T.dose1]", "base"]].std(), result.bse.iloc[[1, 3]], rtol=0.15)


@pytest.mark.parametrize("method", ["jackknife", "bayes"])
def test_the_grid_and_its_boundary_are_those_of_separate_analyses(result, method):
    fit = result.update(method=method, m=20, delta={"dose1": 1, "dose2": 9})
    grid = fit.tipping([-1, 4], [-2, 0, 3], arm="dose2", alpha=0.1)

    def effect(reference, delta):
        return fit.update(delta={"control": reference, "dose1": 1, "dose2": delta}).effects.tidy(0.1).iloc[1]

    table = grid.tidy()
    assert_allclose(table.loc[3, -1], effect(3, -1)[table.columns])
    assert effect(-2, grid.boundary[-2])["p_value"] == pytest.approx(0.1)
    assert effect(0, grid.point)["conf_high"] == pytest.approx(0, abs=1e-8)
    default = fit.tipping(arm="dose2")
    assert default.p_value.shape == (51, 51)
    assert 0 < default.point < default.p_value.columns[-1]
    assert "ceases" in default.summary()


def test_the_ways_to_lay_out_a_trial_give_one_answer(result):
    full = result.imputed().assign(change=lambda d: d["change"].mask(d["imputed"]))
    changes = {
        "rows for the gaps": lambda _: full,
        "without their covariates": lambda _: full.assign(base=full["base"].mask(full["imputed"])),
        "labelled visits": lambda d: d.assign(week="Week " + d["week"].astype(str)),
    }
    for name, change in changes.items():
        assert_allclose(analyse(change(TRIAL)).tidy(), result.tidy(), rtol=1e-5, err_msg=name)
    assert analyse(changes["labelled visits"](TRIAL)).title.startswith("ANCOVA at Week 12 under")
    aliased = analyse(TRIAL.assign(copy=TRIAL["base"]), "change ~ us(week | id) + C(week)*(arm + base) + copy")
    assert_allclose(aliased.effects.tidy(), result.effects.tidy(), rtol=1e-5)
    assert np.isnan(aliased.params["copy"])


def test_columns_that_the_arm_determines_switch_with_it(result):
    data = TRIAL.assign(dose=TRIAL["arm"].map({"control": 5, "dose1": 10, "dose2": 20}))
    fit = analyse(data, MMRM.replace("arm", "C(dose)"), data=data)
    assert_allclose(fit.tidy(), result.tidy(), rtol=1e-5)


def test_events_as_another_file_spells_them(result):
    first = TRIAL.groupby("id")["week"].max().map({2: "4", 4: "8.0", 8: " 12"})
    events = pd.DataFrame({"ID": first.index.astype(str), "Week": first.to_numpy()})
    assert_allclose(result.update(events=events).tidy(), result.tidy())
    listed = result.update(events=events.dropna().assign(Strategy="JR"))
    assert_allclose(listed.tidy(), result.by_strategy()["j2r"].tidy())
    assert list(listed.by_strategy()) == ["as listed", *STRATEGIES]
    blanks = result.update(events=events.fillna("").assign(strategy=" "))
    assert_allclose(blanks.tidy(), result.tidy())
    for none in events.iloc[:0], {"id": [], "week": np.zeros(0)}:
        assert_allclose(result.update(events=none).tidy(), result.by_strategy()["mar"].tidy())
        assert result.update(events=none).title.endswith("missing at random")


def test_notes_name_a_changing_covariate_and_a_visit_without_outcomes(result):
    full = result.imputed().assign(change=lambda d: d["change"].mask(d["imputed"]))
    full.loc[3, "base"] += 1
    fit = analyse(pd.concat([full, full.query("week == 12").assign(week=16, change=np.nan)]))
    assert (fit.analysis, fit.visit) == ("change ~ arm", 12)
    assert "'base' changes within subjects (101), so the default analysis" in fit.summary()
    assert "Nobody has an outcome at week 16" in fit.summary()


def test_an_analysis_with_further_columns_and_a_site_of_one():
    data = TRIAL.assign(site=np.where(TRIAL["id"] == 101, "x", "y"), age=(TRIAL["id"] % 7).where(TRIAL["id"] != 103))
    fit = analyse(data, analysis="change ~ arm*age + site", data=data)
    table = fit.imputed().query("week == 12").merge(data[["id", "site", "age"]].drop_duplicates())
    assert_allclose(fit.params, smf.ols("change ~ arm*age + site", table).fit().params[fit.params.index])
    assert (fit.nobs, fit.status) == (77, "ok")
    assert np.isfinite(fit.effects.bse).all()
    assert_allclose(np.diff(fit.ls_means("arm", weights="counterfactual").params[:2]), fit.effects.params.iloc[0])


def test_imputations_that_rest_on_one_subject_are_unreliable():
    keeper = TRIAL.query("arm == 'dose2' and week == 12")["id"].iloc[0]
    with pytest.warns(jm.FitWarning, match=f"one subject alone .{keeper}"):
        assert (
            analyse(TRIAL.query("arm != 'dose2' or week < 12 or id == @keeper"), strategy="mar").status == "unreliable"
        )


def test_the_result(result):
    assert result.analysis == "change ~ arm + base"
    assert result.dropout.loc[("dose1", 12), "observed"] == len(TRIAL.query("arm == 'dose1' and week == 12"))
    assert (result.dropout[["observed", "intermittent", "dropped_out"]].sum(axis=1) == 26).all()
    assert result.anova().loc["base", "p_value"] == pytest.approx(result.pvalues["base"])
    assert pickle.loads(pickle.dumps(result)).update(strategy="cr").summary() == result.by_strategy()["cr"].summary()
    odd = analyse(TRIAL.replace({"dose1": "<b>$x^", "dose2": "$"}))
    for shown in odd, odd.tipping(arm="<b>$x^", points=5):
        assert "<b>" not in shown._repr_html_()
        shown.plot().canvas.draw()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "jtr"}, "Did you mean 'j2r'"),
        ({"visit": 7}, "Unknown week 7. Choose from 2, 4, 8, 12"),
        ({"method": "rubin"}, "Unknown method"),
        ({"method": "bayes", "m": 1}, "m must be"),
        ({"delta": {"drug": 1}}, "Unknown arm in delta"),
        ({"delta": [1, 2]}, "one for each of the visits"),
        ({"delta": [[1], [2, 3]]}, "one for each of the visits"),
        ({"events": {"id": [[101]], "week": [4]}}, "subject that has no place"),
        ({"events": {"id": [101], "week": [4], "method": ["J2R"]}}, "'method' holds strategies"),
        ({"delta": np.inf}, "delta must be a number"),
        ({"analysis": "change ~ base"}, "'arm' as a term"),
        ({"analysis": "base ~ arm"}, "the MMRM's response"),
        ({"analysis": "change ~ arm + age"}, "pass its table as data"),
        ({"events": {"id": [101]}}, "need the columns 'id', 'week'"),
        ({"events": {"id": [1], "week": [4]}}, "subject that has no place in the fit: 1"),
        ({"events": {"id": [101], "week": [5]}}, "week that has no place"),
        ({"events": {"id": [101, 101], "week": [4, 8]}}, "list 101 twice"),
        ({"events": {"id": [101], "week": [None], "strategy": ["cr"]}}, "lacks its 'week'"),
        ({"events": {"id": range(101, 179), "week": [12] * 78}}, "none is left at week 12"),
    ],
)
def test_bad_arguments_are_named(result, options, message):
    with pytest.raises(jm.InputError, match=message):
        result.update(**options)


def test_fits_that_cannot_impute_are_refused(result):
    fit = jm.lmm(MMRM, TRIAL)
    named = TRIAL.assign(week=TRIAL["week"].map({2: "start", 4: "early", 8: "late", 12: "end"}))
    varying = TRIAL.assign(base=TRIAL["base"] + np.arange(len(TRIAL)) % 5)
    lone = TRIAL.query("arm == 'dose2'")["id"].iloc[0]
    aged = TRIAL.assign(age=TRIAL["id"].where((TRIAL["arm"] != "dose2") | (TRIAL["id"] == lone)))
    for call, message in [
        (lambda: jm.sensitivity(TRIAL, "arm", "control"), "must be an MMRM fit"),
        (lambda: jm.sensitivity(fit, "arm", "placebo"), "Choose from 'control', 'dose1', 'dose2'"),
        (lambda: jm.sensitivity(fit, "week", 2), "changes within subjects"),
        (lambda: jm.sensitivity(fit, "arm", "control", data=TRIAL[::-1]), "in the same order"),
        (lambda: jm.sensitivity(fit, "sex", 0, data=TRIAL.assign(sex=TRIAL["id"] % 2)), "No term of the MMRM"),
        (lambda: analyse(named), "order of the visits"),
        (lambda: analyse(varying), "'base' changes within subjects .101, 102, .*, and is unknown for"),
        (lambda: analyse(TRIAL.assign(id=TRIAL["id"].mask(TRIAL.index == 3))), "Row 3 has an outcome but no 'id'"),
        (lambda: analyse(TRIAL.assign(week=TRIAL["week"].mask(TRIAL.index == 3))), "an outcome but no 'week'"),
        (lambda: analyse(TRIAL.replace({"dose1": "Control"})), "several ways: 'Control', 'control'"),
        (lambda: jm.sensitivity(fit, "arm", "control", analysis="change ~ arm + age", data=aged), "only one subject"),
        (lambda: result.tipping(), "Name the arm"),
        (lambda: result.tipping([np.nan], arm="dose1"), "finite numbers"),
    ]:
        with pytest.raises(jm.InputError, match=message):
            call()
