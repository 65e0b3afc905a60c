"""What jm.lmm does with awkward input, and the properties of what it returns."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import jaxmiss as jm
from jaxmiss.models.mixed.simulation import _resized
from tests.mixed_oracle import trial

SLOPES, REPEATED = "y ~ t*season + x + (t | id)", "y ~ t*season + x + us(visit | id)"


@pytest.fixture
def data():
    frame = trial().reset_index(drop=True)
    return frame.assign(season=np.array(["a", "b", "c"])[frame["id"] % 3])


def test_no_group_variance_gives_least_squares(data):
    data = data.dropna().reset_index()
    data["y"] = data["y"] - data.groupby("id")["y"].transform("mean") + 2 * data["arm"]
    expected = smf.ols("y ~ arm", data).fit()
    for formula, status in (("y ~ arm + (1 | id)", "boundary"), ("y ~ arm", "ok")):
        fit = jm.lmm(formula, data)
        assert fit.status == status
        assert_allclose(
            [fit.params, fit.bse, fit.pvalues], [expected.params, expected.bse, expected.pvalues], atol=1e-8
        )
    assert jm.lmm("y ~ arm + (1 | id)", data).components["estimate"].iloc[0] == 0
    assert jm.lmm("y ~ arm + (1 | id)", data, method="em").status == "boundary"


def test_two_visits_give_the_paired_t_test():
    extra = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0, 2, 1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    sleep = {"extra": extra, "drug": np.repeat(["a", "b"], 10), "id": np.tile(range(10), 2)}  # Student (1908)
    row = jm.lmm("extra ~ drug + us(drug | id)", sleep, df="kenward_roger").tidy().iloc[1]
    assert (row["std_error"], row["df"]) == pytest.approx((0.3890, 9), abs=5e-5)
    assert row["p_value"] == pytest.approx(stats.ttest_rel(extra[10:], extra[:10]).pvalue)


def test_visits_are_ordered_and_lags_count_declared_levels(data):
    data = data[data["visit"] != 2]

    def fit(visit, kind="ar1"):
        return jm.lmm(f"y ~ t + {kind}(v | id)", data.assign(v=visit))

    cov = fit(pd.Categorical(data["visit"], range(4), ordered=True)).residual_cov().to_numpy()
    assert cov[1, 2] / cov[0, 0] == pytest.approx((cov[0, 1] / cov[0, 0]) ** 2)
    assert_allclose(fit(data["visit"] * 7, "sp_exp").residual_cov(), cov, rtol=1e-4)
    weeks = fit(data["visit"].map({0: "Week 2", 1: "Week 10", 3: "Week 12"}))
    assert list(weeks.residual_cov()) == ["Week 2", "Week 10", "Week 12"]
    assert "successive visits: 'Week 2', 'Week 10', 'Week 12'" in weeks.notes[-1]
    dates = (pd.Timestamp("2020-01-01") + pd.to_timedelta(data["visit"] * 7, "D")).astype(str)
    assert_allclose(fit(dates, "sp_exp").residual_cov(), cov, rtol=1e-4)
    assert weeks.llf == pytest.approx(fit(data["visit"].clip(0, 2)).llf)
    with pytest.raises(jm.InputError, match="unevenly spaced.*Categorical.*sp_exp"):
        fit(data["visit"])
    with pytest.raises(jm.InputError, match="depends on the order.*ordered=True"):
        fit(data["visit"].map({0: "Baseline", 1: "Middle", 3: "End"}))


def test_dropped_rows_few_groups_and_aliases_are_noted(data):
    data.loc[data["y"].dropna().index[:3], "x"] = np.nan
    plain = jm.lmm(SLOPES, data)
    assert "Dropped 3 rows with a response, for gaps: x in 3." in plain.notes
    assert plain.predict().isna().sum() == 3
    fit = jm.lmm("y ~ t*season + x + zero + one + copy + (t | id)", data.assign(zero=0, one=1, copy=2 * data["x"]))
    assert "'zero', 'one', 'copy'" in fit.notes[-1]
    assert_allclose(fit.tidy().dropna(), plain.tidy(), rtol=1e-6)
    assert_allclose(fit.ls_differences("season").tidy()["std_error"], plain.ls_differences("season").bse)
    estimates = fit.contrast(["x", {"x": 1, "copy": 2}]).params
    assert np.isnan(estimates.iloc[0])
    assert estimates.iloc[1] == pytest.approx(plain.params["x"])
    assert any("only 3 groups" in note for note in jm.lmm("y ~ arm + (1 | season)", data).notes)


def test_a_structure_that_fails_is_named_and_falls_back(data):
    data = data[data["visit"] != 3 * (data["id"] % 2)]
    with pytest.warns(jm.FitWarning, match=r"both the visits \(0, 3\)"):
        failed = jm.lmm(REPEATED, data)
    assert failed.status == "not_identified"
    assert failed.bse.isna().all()
    fit = jm.lmm(REPEATED, data, fallback=["csh", "cs"])
    assert (fit.status, fit.structure) == ("ok", "csh")
    assert "Fell back to csh, after us (not_identified)." in fit.notes
    with pytest.warns(jm.FitWarning, match="runs to zero"):
        jm.lmm(SLOPES, data.assign(y=data["id"] ** 2))


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ("(1 | id) + us(visit | id)", {}, "us already holds"),
        ("(t | id) + cs(visit | id)", {}, "cs already holds"),
        ("(1 | id) + ar1(visit | id)", {"fallback": "cs"}, "cs already holds"),
        ("us(visit | site)", {}, r"twice: \(.*site:site"),
        ("us(visit | rater / id)", {}, "keep one 'rater'"),
        ("season + (1 | season)", {}, "fixed or random"),
        ("(1 | x)", {}, "has one row"),
        ("(1 | id) + (1 | site:id)", {}, "the same groups"),
        ("(1 | id) + (t | id)", {}, "Intercept twice"),
        ("(t + I(2*t) | id)", {}, "repeat earlier"),
        ("(1 | Id)", {}, "Did you mean 'id'"),
        ("(1 | y)", {}, "is the response"),
        ("1 | id", {}, "in brackets"),
        ("x*(1 | id)", {}, "in brackets"),
        ("(1 | log(id))", {}, "name of a column"),
        ("(1 | id", {}, "do not match"),
        ("exp(t | id)", {}, "Did you mean 'sp_exp'"),
        ("ar1(visit | id) + cs(visit | id)", {}, "only one residual"),
        ("sp_exp(season | id:visit)", {}, "two visits"),
        ("us(visit | id)", {"fallback": 5}, "Unknown fallback structure"),
        ("(1 | id)", {"fallback": ["cs"]}, "formula has none"),
        ("(1 | id)", {"weights": "x"}, "is negative"),
        ("(1 | id)", {"weights": [1, 2]}, "one number for each row"),
        ("(1 | id)", {"df": "kenward_roger", "reml": False}, "needs reml=True"),
        ("(t | id)", {"robust": "rater"}, "independent clusters"),
        ("I(2*t) + offset(y) + (1 | id)", {}, "exactly"),
    ],
)
def test_bad_input_is_refused_with_its_cause(data, terms, options, message):
    with pytest.raises(jm.InputError, match=message):
        jm.lmm(f"y ~ t + {terms}", data, **options)


def test_labels_and_visits_that_would_mislead_are_refused(data):
    for change, message in [
        ({"id": data["id"].replace(3, np.inf)}, "'id' is infinite"),
        ({"id": data["id"].astype(object).mask(data.index % 2 == 0, data["id"].astype(str))}, "one type"),
        ({"y": data["y"] * (data["visit"] > 0)}, "the same for everyone at visit 0"),
    ]:
        with pytest.raises(jm.InputError, match=message):
            jm.lmm(REPEATED, data.assign(**change))
    for new, message in [(data.drop(columns="id"), "population=True"), (data.astype({"id": str}), "another type")]:
        with pytest.raises(jm.InputError, match=message):
            jm.lmm(SLOPES, data).predict(new)


def test_with_an_empty_cell_type_three_tests_ignore_the_labels(data):
    data, tables = data[(data["season"] != "a") | (data["arm"] != 0)], []
    for labels in ({}, {"a": "z"}):
        with pytest.warns(jm.FitWarning, match="only the estimable part"):
            fit = jm.lmm("y ~ C(arm)*C(season) + x + (t | id)", data.replace({"season": labels}))
            tables.append(fit.anova())
    assert_allclose(*tables, rtol=1e-5)
    assert tables[0]["df"].tolist() == [0, 1, 1, 1]
    assert tables[0].loc["C(season)", "statistic"] == pytest.approx(fit.ls_differences("season").tvalues.iloc[0] ** 2)


def test_comparison(data):
    fits = [jm.lmm(f"y ~ t*season + x + {terms}", data) for terms in ("(t | id)", "(1 | id)", "us(visit | id)")]
    table = jm.compare(*fits).table
    assert table["against"].tolist() == ["", "1", "1"]
    statistic = 2 * (fits[0].llf - fits[1].llf)
    assert table["p_value"].iloc[1] == pytest.approx(stats.chi2.sf(statistic, [1, 2]).mean(), rel=1e-9, abs=0)
    assert table["p_value"].iloc[2] == pytest.approx(stats.chi2.sf(table["statistic"].iloc[2], 8), rel=1e-9, abs=0)
    with pytest.raises(jm.InputError, match="Neither model"):
        fits[0].lr_test(fits[2])
    with pytest.raises(jm.InputError, match="different orders"):
        fits[0].lr_test(jm.lmm(fits[1].formula, data.iloc[::-1]))
    with pytest.raises(jm.InputError, match="different rows"):
        fits[0].lr_test(jm.lmm(fits[1].formula, data.dropna().iloc[1:]))


def test_effects_of_subgroups_are_nested_in_a_covariance_between_them(data):
    data["late"] = data["visit"] > 1
    small, large = (jm.lmm(f"y ~ t*season + x + {terms}", data) for terms in ("(1 | id/late)", "(late | id)"))
    test = small.lr_test(large)
    assert (test.df, test.pvalue) == pytest.approx((1, stats.chi2.sf(2 * (large.llf - small.llf), 1)))
    assert small.lr_test(jm.lmm(REPEATED, data)).df == 7


def test_means_and_type_three_tests_ignore_the_coding(data):
    fit = jm.lmm("y ~ arm*season + x + (t | id)", data)
    recoded = jm.lmm("y ~ arm*C(season, contr.sum) + x + (t | id)", data)
    assert_allclose(recoded.anova(), fit.anova(), rtol=1e-5)
    rows = data.dropna()
    expected = [fit.predict(rows.assign(arm=arm), population=True).mean() for arm in (0, 1)]
    assert_allclose(recoded.ls_means("arm", weights="counterfactual").params, expected, rtol=1e-6)
    pairs = fit.ls_differences("season", at={"x": 2}, pairwise=True)
    assert pairs.terms == ("b - a, x=2", "c - a, x=2", "c - b, x=2")
    assert fit.ls_differences("season", reference="c").params.iloc[0] == pytest.approx(-pairs.params.iloc[1])
    assert fit.f_test(pairs.matrix).df == 2
    with pytest.raises(jm.InputError, match="Choose a few"):
        fit.ls_means("x")


@pytest.mark.optimized
def test_bootstrap_and_power_agree_with_theory():
    rng, subject = np.random.default_rng(0), np.repeat(range(12), 5)
    data = pd.DataFrame(
        {"id": subject, "arm": subject % 2, "y": rng.normal(size=60) + 2 * rng.normal(size=12)[subject]}
    )
    fit = jm.lmm("y ~ arm + (1 | id)", data)
    between, within = fit.components["estimate"]
    assert fit.icc["id"] == pytest.approx(between / (between + within))
    assert fit.effective_sample_size == pytest.approx(60 / (1 + 4 * fit.icc["id"]))
    draws = fit.bootstrap(2000, seed=3)
    assert_allclose(draws.std(), fit.bse, rtol=0.06)
    assert_allclose(jm.lmm(fit.formula, data.assign(y=fit.simulate(2, seed=3)[1])).params, draws.iloc[1])
    limits = fit.component_intervals("bootstrap", n=2000).iloc[1, 1:]
    assert_allclose(limits, within * stats.chi2.ppf([0.025, 0.975], 48) / 48, rtol=0.04)
    for groups, row in fit.power("arm", [12, 30], effect=2, n=2000).iterrows():
        shift, critical = 2 / (fit.bse["arm"] * np.sqrt(12 / groups)), stats.t.ppf(0.975, groups - 2)
        assert abs(row["power"] - stats.nct.sf(critical, groups - 2, shift)) < 3.5 * row["power_mcse"]


def test_a_resized_trial_keeps_the_arms_shares(data):
    problem = jm.lmm("y ~ base + arm + t + (t | id)", data.assign(base=np.cos(data["id"] ** 2)))._problem
    for count in (10, 20, 46):
        rows = _resized(problem, problem.arrays.codes[0], count).rows
        arm = np.linalg.solve(problem.basis.fixed.T / problem.basis.scale, rows.x[:, 0])[2]
        assert len(np.unique(rows.block[arm > 0.5])) == count / 2


def test_autocorrelation_is_as_expected_under_the_model_and_not_under_serial_errors():
    rng, (subject, t) = np.random.default_rng(0), np.divmod(np.arange(256), 8)
    noise = rng.normal(size=(32, 8))
    for errors, serial in ((noise, False), (noise.cumsum(1), True)):
        data = pd.DataFrame({"id": subject, "t": t, "y": errors.ravel() + 2 * np.cos(subject)}).sample(
            frac=1, random_state=0
        )
        first = jm.lmm("y ~ t + (1 | id)", data).autocorrelation(order="t").iloc[0]
        assert (abs(first["autocorrelation"] - first["expected"]) > 2 / np.sqrt(first["pairs"])) == serial


def test_plots_and_pages_keep_names_as_text(data):
    data = data.rename(columns={"id": "<b>$"})
    fit = jm.lmm("y ~ t*season + x + (t | `<b>$`)", data)
    assert "<b>" not in fit._repr_html_()
    figures = [fit.plot(), fit.plot("influence"), fit.ls_means("season", at={"t": [0, 3]}).plot()]
    assert [len(figure.axes) for figure in figures] == [9, 4, 1]
    for figure in figures:
        figure.canvas.draw()
