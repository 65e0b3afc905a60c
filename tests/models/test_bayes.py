"""jm.bayes. Most fits have at most 256 rows and the same two-coefficient shape, and so share their compiled code."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxmiss as jm
from jaxmiss.models.bayes import posterior
from jaxmiss.models.bayes.places import Space, Time
from tests.oracles import DATA, ROOT

R = json.loads((ROOT / "tests" / "reference" / "bayes.json").read_text())
SHORT = {"warmup": 250, "draws": 500}


def line(n=60, outliers=(8, 12, -1e4, 1e100)):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    y = 1 + 2 * x + rng.normal(size=n) + np.pad(np.array(outliers, float), (0, n - len(outliers)))
    return pd.DataFrame({"x": x, "y": y}, index=[f"r{i}" for i in range(n)])


@pytest.fixture(scope="module")
def fit():
    return jm.bayes("y ~ x", line(), draws=2500)


@cache
def _log_heavy():
    """jm.likelihood.eh at s = 1, on a grid fine enough to interpolate."""
    grid = np.r_[np.linspace(0, 4, 2000), np.linspace(4.01, 240, 1000)]
    return grid, np.asarray(jm.likelihood.eh(np.expm1(grid), 1.0, 1.0))


def log_posterior(theta, data):
    """Of (beta, log sigma, logit s), a row each, under the default priors. Also each row's outlier probability."""
    y, sigma, s = data["y"].to_numpy(), np.exp(theta[2])[:, None], 1 / (1 + np.exp(-theta[3]))[:, None]
    e = np.abs(y - theta[0][:, None] - theta[1][:, None] * data["x"].to_numpy()) / sigma
    heavy = np.log(s) + np.interp(np.log1p(e), *_log_heavy())
    rows = np.logaddexp(heavy, np.log1p(-s) - e * e / 2 - np.log(2 * np.pi) / 2)
    unit = 1.4826 * np.median(np.abs(y - np.median(y)))
    prior = np.log(sigma * s * (1 - s)) - np.log1p((sigma / unit) ** 2)
    return (rows - np.log(sigma)).sum(1) + prior[:, 0], np.exp(heavy - rows)


def test_the_posterior_agrees_with_importance_sampling_on_the_likelihood(fit):
    proposal = stats.multivariate_t([1, 2, 0, -1], np.diag([0.16, 0.17, 0.13, 0.6]) ** 2, df=4, seed=0)
    theta = proposal.rvs(60_000).T
    logs, outlying = log_posterior(theta, line())
    weight = np.exp(logs - proposal.logpdf(theta.T) - logs.max())
    weight /= weight.sum()
    values = np.array([theta[0], theta[1], np.exp(theta[2]), 1 / (1 + np.exp(-theta[3]))])
    mean = values @ weight
    sd = np.sqrt((values - mean[:, None]) ** 2 @ weight)
    table = pd.concat([fit.tidy(), fit.components])
    noise = np.sqrt(1 / table[["ess", "ess_tail"]].min(axis=1) + weight @ weight)
    assert fit.status == "ok" and noise.max() < 0.03
    assert (np.abs(table["estimate"] - mean) / sd < 3.5 * noise).all()
    assert (np.abs(table["std_error"] / sd - 1) < 3.5 * noise).all()
    assert_allclose(fit.outlier_probability, weight @ outlying, atol=0.025)


def test_the_mode_maximises_that_posterior():
    data = line()
    mode = jm.bayes("y ~ x", data, method="mode")
    sigma, s = mode.components["estimate"]
    theta = np.array([*mode.params, np.log(sigma), np.log(s / (1 - s))])
    best = optimize.OptimizeResult(x=theta + 0.02)
    for _ in range(6):  # the simplex collapses on the cusps, and needs restarting
        best = optimize.minimize(lambda t: -log_posterior(t[:, None], data)[0][0], best.x, method="Nelder-Mead")
    assert mode.status == "ok" and log_posterior(theta[:, None], data)[0][0] > -best.fun - 1e-4
    assert_allclose(theta, best.x, atol=0.01)
    e = (mode.resid / sigma).to_numpy()
    assert mode.llf == pytest.approx(float(jm.likelihood.eh(e, s, 1.0).sum()) - 60 * np.log(sigma), abs=1e-6)
    assert_allclose(mode.bootstrap(64).std(), mode.bse, rtol=0.35)
    assert_allclose(mode.predict(), mode.fittedvalues)
    mode.plot().canvas.draw()


def test_the_mode_with_normal_errors_is_least_squares():
    mode = jm.bayes("loss ~ .", pd.read_csv(DATA / "stackloss.csv"), errors="normal", method="mode")
    assert_allclose([mode.params, mode.bse], [R["stackloss"]["estimate"], R["stackloss"]["std_error"]], rtol=1e-6)


def test_remote_outliers_leave_the_clean_rows_posterior():
    fixed = {"s": 0.1, "scale": 1.0, "draws": 1500}
    clean, *others = (jm.bayes("y ~ x", line(outliers=[size] * 8), **fixed).draws for size in (np.nan, 10, 1e100))
    near, far = ((draws.mean() - clean.mean()).abs() / clean.std() for draws in others)
    assert far.max() < 0.08 < near["sigma"]


@pytest.mark.parametrize("gamma", [1e-6, 0.2, 20])
def test_no_gamma_overflows(gamma):
    found = jm.bayes("y ~ x", line(), gamma=gamma)
    assert_allclose(found.params, [1, 2], atol=0.4)
    assert_allclose(found.outlier_probability.iloc[2:4], 1)


def test_the_result(fit):
    table, draws = fit.tidy(0.1), fit.draws
    assert list(draws) == ["Intercept", "x", "sigma", "s"] and draws.index.levshape == (4, 2500)
    assert_allclose(table[["conf_low", "conf_high"]], draws[["Intercept", "x"]].quantile([0.05, 0.95]).T)
    assert_allclose(fit.cov_params(), draws[["Intercept", "x"]].cov())
    assert_allclose(fit.pvalues, 2 / 10_001)
    assert_allclose(fit.contrast({"Intercept": 1, "x": 1}).params, fit.params.sum())
    assert_allclose(fit.predict(), fit.params["Intercept"] + fit.params["x"] * line()["x"])
    assert_allclose(fit.fittedvalues, fit.predict())
    for figure in (fit.plot(), fit.plot_traces("sigma")):
        figure.canvas.draw()


def test_predictive_intervals(fit):
    new, draws = pd.DataFrame({"x": [3.0]}), fit.draws
    mean, sigma, s = (a.to_numpy()[::20] for a in (draws["Intercept"] + 3 * draws["x"], draws["sigma"], draws["s"]))
    usual, mixture, inner = (fit.predict_interval(new, kind=k).iloc[0] for k in ("non_outlying", "mixture", "mean"))
    assert (usual["interval"], mixture["interval"]) == ("95%, non-outlying row", "95%, any row")
    assert stats.norm.cdf(usual["low"], mean, sigma).mean() == pytest.approx(0.025, abs=0.005)
    assert np.mean(jm.eh.cdf((mixture["high"] - mean) / sigma, s)) == pytest.approx(0.975, abs=0.002)
    assert (mean < inner["high"]).mean() == pytest.approx(0.975, abs=0.02)


def test_diagnostics_and_export_agree_with_arviz(fit):
    arviz = pytest.importorskip("arviz")
    exported, table = fit.to_arviz(), pd.concat([fit.tidy(), fit.components])
    assert_allclose(exported.posterior["beta"].sel(term="x"), fit.draws["x"].unstack())
    theirs = arviz.summary(exported, kind="diagnostics", round_to="none")
    assert_allclose(table["r_hat"], theirs["r_hat"].astype(float), atol=1e-6)
    assert_allclose(table["ess"], theirs["ess_bulk"].astype(float), rtol=0.02)


def test_chains_that_disagree_or_are_short_are_reported():
    apart = np.random.default_rng(0).normal(size=(4, 500)) + np.array([[0], [0], [0], [2]])
    assert posterior.mixing([apart]).r_hat > 1.2
    with pytest.warns(jm.FitWarning, match="have not mixed"):
        assert jm.bayes("y ~ x", line(), draws=20).status != "ok"


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda d: d.assign(y=3 * d["x"]), "fit exactly"), (lambda d: d.assign(y=(d["x"] / 3).round()), "many ties")],
)
def test_a_collapsed_sigma_is_not_ok(change, message):
    data = change(line())
    with pytest.warns(jm.FitWarning, match=message):
        jm.bayes("y ~ x", data.assign(x=data["x"].to_numpy()[:: -1 if "ties" in message else 1]), **SHORT)


def test_a_binary_response_is_not_said_to_be_outliers():
    data = line(outliers=[])
    with pytest.warns(jm.FitWarning, match="rests on its floor"):
        assert jm.bayes("y ~ x", data.assign(y=1.0 * (data["y"] > 1)), **SHORT).outlier_probability.max() < 0.5


@pytest.mark.parametrize("options", [SHORT, {"method": "mode"}])
def test_a_category_of_two_rows_that_disagree_is_not_ok(options):
    data = line(outliers=[1e6]).assign(x=["rare"] * 2 + ["common"] * 58)
    with pytest.warns(jm.FitWarning, match="half of the rows with 'x = rare'"):
        assert jm.bayes("y ~ x", data, **options).status == "unreliable"


def test_a_far_group_gets_its_effect_unless_its_rows_are_likelier_outliers():
    """Thirty rows 1,000 sigmas out cost about 300 in log-likelihood, and three 30. Widening the prior costs 60."""
    data = line(240, outliers=[]).assign(id=np.arange(240) // 30)
    large = jm.bayes("y ~ x + (1 | id)", data.assign(y=data["y"] + 1000 * (data["id"] == 0)), chains=2, **SHORT)
    effects = large.random_effects()["Intercept"]
    assert effects[0] - effects[1:].mean() == pytest.approx(1000, abs=1)
    assert large.outlier_probability.max() < 0.9 and not large.notes
    data.iloc[:3] += [0, 1000, 99]
    small = jm.bayes("y ~ x + (1 | id)", data, chains=2, **SHORT)
    assert abs(small.random_effects().loc[99].item()) < 1 and "Every row of id 99 counts" in small.notes[0]


def test_an_unseen_level_leaves_other_missing_responses_predicted():
    found = jm.bayes("y ~ x", line(outliers=[np.nan] * 3).assign(x=["c", "b"] + ["a", "b"] * 29), **SHORT)
    assert found.predict().isna().tolist() == [True] + [False] * 59


def test_a_coefficient_may_have_a_components_name():
    found = jm.bayes("y ~ s", line().rename(columns={"x": "s"}), **SHORT)
    assert list(found.draws) == ["Intercept", "s", "sigma", "s[model]"]
    assert found.draws["s[model]"].mean() == pytest.approx(found.components.loc["s[model]", "estimate"])


def test_sleepstudy_is_close_to_reml():
    reml = json.loads((ROOT / "tests" / "reference" / "mixed.json").read_text())["lme4"]["sleepstudy"]
    data = pd.read_csv(ROOT / "configs" / "data" / "sleepstudy.csv")
    found = jm.bayes(reml["formula"], data, errors="normal")
    assert_allclose(found.params, reml["satterthwaite"]["estimate"], atol=0.4)
    assert_allclose(
        found.bse / reml["satterthwaite"]["std_error"], 1.15, atol=0.15
    )  # allowing for the variances' error
    scales = found.components.loc[["sd[Subject: Intercept]", "sd[Subject: Days]", "sigma"]]
    assert (np.abs(scales["estimate"] - np.sqrt(reml["variances"])) < scales["std_error"]).all()
    effects = found.random_effects().loc[data["Subject"]] + found.params
    assert_allclose(found.predict(), effects["Intercept"].to_numpy() + effects["Days"].to_numpy() * data["Days"])
    old, new = found.predict_interval({"Days": [9, 9], "Subject": [308, -1]}).to_dict("records")
    assert new["prediction"] == pytest.approx(found.params @ [1, 9])
    assert new["high"] - new["low"] > 2 * (old["high"] - old["low"])
    shifted = jm.bayes(reml["formula"], data.assign(Days=data["Days"] + 1e6), errors="normal")
    assert_allclose(shifted.fittedvalues, found.fittedvalues, atol=1.5)


def test_outliers_and_gaps_together():
    rng, group = np.random.default_rng(1), np.arange(240) // 6
    age = rng.normal(size=40)[group]
    x = 0.5 * age + rng.normal(size=240)
    y = x + age + 0.5 * rng.normal(size=40)[group] + 0.5 * rng.normal(size=240) + 30 * (np.arange(240) % 20 == 0)
    data = pd.DataFrame({"y": y, "x": x, "age": age, "id": group, "base": 10.0})
    data.loc[(y > 0.5) & (rng.random(240) < 0.6), "x"] = np.nan
    data.loc[(group % 8 == 1) | (np.arange(240) % 7 == 0), "age"] = np.nan
    data.loc[[3, 100], "y"] = np.nan
    with pytest.warns(jm.FitWarning, match="have not mixed"):
        found = jm.bayes("y ~ x + age + offset(base) + (1 | id)", data, chains=2, warmup=250, draws=250)
    assert (np.abs(found.params - [-10, 1, 1]) < 2.5 * found.bse).all() and found.bse["x"] < 0.06
    assert found.nobs == 238 and "Drew 'age' once for each group of id." in found.notes
    assert ((found.outlier_probability > 0.95) == ((np.arange(240) % 20 == 0) & data["y"].notna())).all()
    limits, ordinary = found.predict_interval(), np.arange(240) % 20 > 0
    assert ((limits["low"] < y) & (y < limits["high"]))[ordinary].mean() > 0.93
    widths = (limits["high"] - limits["low"]).groupby(data["x"].isna()).median()
    assert widths[True] > 1.5 * widths[False]
    with pytest.raises(jm.InputError, match="gaps that the fit has no model of"):
        found.predict({"x": [0.0], "age": [np.nan], "id": [-1], "base": [0.0]})


def test_the_level_of_the_nile_is_close_to_structts():
    data = pd.read_csv(DATA / "nile.csv")
    data["date"] = pd.date_range("2000-01-01", periods=100, freq="7D").astype(str)
    found = jm.bayes("flow ~ 1", data.iloc[::-1], errors="normal", time="date", chains=2, **SHORT)
    scales, level = found.components, found.level()
    assert (np.abs(scales["estimate"] - [R["nile"]["sigma"], R["nile"]["sd"]]) < 0.7 * scales["std_error"]).all()
    assert (np.abs(level["estimate"] - R["nile"]["smooth"]) < 0.4 * level["std_error"]).all()
    assert found.predict({"date": ["2005-01-01"]}).item() == pytest.approx(level["estimate"].iloc[-1])
    found.plot().canvas.draw()


def test_the_level_spans_the_times_without_a_response():
    data = pd.read_csv(DATA / "nile.csv").assign(hour=pd.to_timedelta(range(100), unit="h"))
    data["flow"] = data["flow"].where(~data.index.isin([*range(40, 50), 98, 99]))
    found = jm.bayes("flow ~ 1", data, errors="normal", time="hour", chains=2, **SHORT)
    level, limits = found.level(), found.predict_interval(kind="mean")
    assert level.index.equals(pd.Index(data["hour"])) and "1 hour in" in found.notes[-1]
    assert_allclose(level["estimate"], limits["prediction"])
    assert_allclose(level["conf_high"] - level["conf_low"], limits["high"] - limits["low"], rtol=0.15)
    assert Time(pd.DataFrame({"t": pd.Categorical([2, 4, 6])}), "t").step == "2"


def spatial_posterior(places, y):
    """The posterior means of sigma, the spatial standard deviation and the range, on a grid of their logs."""
    unit, extent = 1.4826 * np.median(np.abs(y - np.median(y))), np.sqrt(2 * places.var(0).sum())
    sigma, sd, reach = np.meshgrid(
        *(np.geomspace(*ends, 40) for ends in [(1, 50), (20, 400), (300, 8000)]), indexing="ij"
    )
    logs = np.log(sigma * sd) - np.log1p((sigma / unit) ** 2) - 1.5 * np.log1p((sd / unit) ** 2 / 2)
    logs -= np.log(reach / (0.25 * extent)) ** 2 / 2
    for j, value in enumerate(reach[0, 0]):
        values, vectors = np.linalg.eigh(np.exp(-((places[:, None] - places) ** 2).sum(-1) / (2 * value**2)))
        precision, ones, z = (
            1 / (sigma[..., j, None] ** 2 + sd[..., j, None] ** 2 * values),
            vectors.sum(0),
            y @ vectors,
        )
        square = precision @ z**2 - (precision @ (ones * z)) ** 2 / (precision @ ones**2)
        logs[..., j] += (np.log(precision).sum(-1) - np.log(precision @ ones**2) - square) / 2
    return [np.average(grid, weights=np.exp(logs - logs.max())) for grid in (sigma, sd, reach)]


@pytest.mark.optimized
def test_the_spatial_effect_agrees_with_nlme_and_a_grid():
    data = pd.read_csv(DATA / "topo.csv")
    data[["x", "y"]] = 1000 * data[["x", "y"]] + 1e6
    found = jm.bayes("z ~ .", data, errors="normal", spatial=["x", "y"], chains=2, warmup=200, draws=400)
    table, topo = pd.concat([found.tidy(), found.components]), R["topo"]
    reml = [topo["intercept"], topo["sigma"], topo["sd"], 1000 * topo["range"]]
    assert ((table["conf_low"] < reml) & (reml < table["conf_high"])).all()
    exact = spatial_posterior(data[["x", "y"]].to_numpy(), data["z"].to_numpy())
    assert (np.abs(table["estimate"][1:] - exact) < 3.5 * (table["std_error"] / np.sqrt(table["ess"]))[1:]).all()
    assert_allclose(found.predict(data.iloc[:3] + 1e-3), found.predict().iloc[:3], atol=0.05)
    found.plot().canvas.draw()


def test_processes_extend_to_new_sites_as_a_dense_normal_does():
    known, new, values = np.array([0.0, 1, 2, 5]), np.array([0.5, 3, 7]), np.array([0, 0.3, -1, 2])
    frame, every = pd.DataFrame({"t": known}), np.r_[known, new]
    space = Space(frame, ["t"], "exponential")
    cases = [
        (Time(frame, "t"), [2.0], 4 * np.minimum.outer(every, every) + 1e-12 * np.eye(7)),
        (space, [2.0, 3 / space.unit], 4 * np.exp(-np.abs(every - every[:, None]) / 3)),
    ]
    for place, parameters, cov in cases:
        gain = np.linalg.solve(cov[:4, :4], cov[:4, 4:]).T
        expected = gain @ values, np.diagonal(cov[4:, 4:] - gain @ cov[:4, 4:])
        assert_allclose(
            np.vstack(place.extend(values[None], np.array([parameters]), new[:, None])), expected, atol=1e-6
        )


def test_an_aliased_column_is_named():
    found = jm.bayes("y ~ x", line(outliers=[]).assign(x=3.0), **SHORT)
    assert np.isnan(found.tidy().loc["x", ["estimate", "conf_low", "p_value"]]).all() and "'x'" in found.notes[0]


@pytest.mark.parametrize(
    ("formula", "change", "options", "message"),
    [
        ("y ~ x", {}, {"errors": "EH"}, "Did you mean 'eh'"),
        ("y ~ x", {}, {"df": 3}, "df belongs to errors='t'"),
        ("y ~ x", {}, {"gamma": 0}, "gamma must be a number above 0"),
        ("y ~ x", {}, {"prior_sd": 0.1}, "needs prior='normal'"),
        ("y ~ x", {}, {"gamma_prior": (1, 1)}, "needs gamma='estimate'"),
        ("y ~ x", {}, {"s": 0.1, "s_prior": (1, 9)}, "with s estimated"),
        ("y ~ x", {}, {"correlation": "matern"}, "belongs to a spatial effect"),
        ("y ~ x", {}, {"time": "y"}, "is the response"),
        ("y ~ x", {}, {"s_prior": 1}, "pair of positive numbers"),
        ("y ~ x", {}, {"draws": 10**6, "chains": 64}, "exceeds the limit"),
        ("y ~ x", {"y": 1e200}, {}, "limit for a response"),
        ("y ~ x", {"y": 2.0}, {}, "only one value"),
        ("y ~ x", {"y": [1.0, 2] + [np.nan] * 58}, {}, "too few"),
        ("y ~ x + (1 | g)", {"g": range(60)}, {}, "a group for every row"),
        ("y ~ x + (1 | g)", {"g": [0, 1] * 30}, {"method": "mode"}, "cannot have random effects"),
        ("y ~ x + us(t | g)", {"g": 0, "t": 0}, {}, "no residual structures"),
        ("y ~ 0 + x", {"t": range(60)}, {"time": "t"}, "needs one"),
        ("y ~ x", {"t": "03/04/2020"}, {"time": "t"}, "year-month-day"),
        ("y ~ x", {"east": 1.0}, {"spatial": "east"}, "from 3 to 2,000"),
        ("y ~ x", {}, {"spatial": ["lat"]}, "Unknown spatial column"),
    ],
)
def test_bad_input_names_its_cause(formula, change, options, message):
    with pytest.raises(jm.InputError, match=message):
        jm.bayes(formula, line().assign(**change), **options)
