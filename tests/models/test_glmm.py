"""jm.glmm against lme4, brute-force integration and a dense Laplace approximation, and on awkward input."""

from functools import cache

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import jaxmiss as jm
from jaxmiss.kernels.integrated.families import FAMILIES
from jaxmiss.models.integrated import links
from tests.integrated_oracle import REFERENCE, assert_is_the_maximum, brute_force, dense_laplace, read

HERDS = "cbind(incidence, size - incidence) ~ C(period) + (1 | herd)"
NAILS = "outcome ~ treatment*month + (1 | ID)"
SEIZURES = "y ~ log(base) + trt + period + (1 | subject)"
CASES = {
    "cbpp_1": (HERDS, {"nodes": 1}),
    "cbpp_25": (HERDS, {"nodes": 25}),
    "cbpp_probit": (HERDS, {"nodes": 25, "link": "probit"}),
    "cbpp_cloglog": (HERDS, {"nodes": 25, "link": "cloglog"}),
    "toenail_1": (NAILS, {"nodes": 1}),
    "toenail_25": (NAILS, {"nodes": 25}),
    "verbagg": ("r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)", {}),
    "epil_poisson": (SEIZURES, {"nodes": 1, "family": "poisson"}),
    "epil_negative": (SEIZURES, {"family": "negative_binomial"}),
}


@cache
def fitted(case):
    return jm.glmm(CASES[case][0], read(case.partition("_")[0]), **CASES[case][1])


@pytest.mark.parametrize("case", CASES)
def test_against_lme4(case):
    fit, expected = fitted(case), REFERENCE[case]
    assert fit.status == "ok"
    assert ((fit.params - expected["estimate"]).abs() < 1e-3 * fit.bse).all()
    assert_allclose(fit.bse, expected["std_error"], rtol=1e-3)
    assert fit.llf == pytest.approx(expected["llf"], abs=1e-5)
    assert_allclose(fit.components["estimate"], np.r_[expected["variances"], expected.get("dispersion", [])], rtol=1e-4)
    assert_allclose(fit.random_effects().iloc[:3, 0], expected["modes"], atol=1e-4)
    if fit.link == "logit" or fit.family == "poisson":  # otherwise lme4 takes the expected curvature
        assert_allclose(fit.conditional_variances().iloc[:3, 0] ** 0.5, expected["mode_sd"], rtol=1e-4)


def test_the_default_adds_nodes_until_the_answer_stays():
    default, many = (jm.glmm(NAILS, read("toenail"), nodes=nodes) for nodes in (None, 121))
    assert 25 < default.nodes < 121
    assert ((default.params - many.params).abs() < 0.002 * many.bse).all()
    assert default.llf == pytest.approx(many.llf, abs=0.002)
    assert abs(fitted("toenail_1").params - many.params)["Intercept"] > 2 * many.bse["Intercept"]


def test_vector_effects_against_brute_force():
    """With weights, an offset, and groups so unequal that they are cut into stacks."""
    rng = np.random.default_rng(1)
    codes = np.repeat(np.arange(14), [131, *rng.integers(1, 9, 13)])
    t, weight, offset = rng.normal(size=len(codes)), rng.uniform(0.5, 1.5, len(codes)), rng.normal(0, 0.2, len(codes))
    weight[codes == 0] /= 20
    b = rng.normal(size=(2, 14))[:, codes]
    y = rng.poisson(np.exp(offset + 0.3 + 0.7 * b[0] + (0.2 + 0.5 * b[1]) * t))
    data = pd.DataFrame({"y": y, "t": t, "o": offset, "id": codes})
    fit = jm.glmm("y ~ t + offset(o) + (t | id)", data, "poisson", weights=weight, nodes=25)

    def loglik(x):
        def log_density(u):
            eta = offset + x[0] + x[2] * u[0] + (x[1] + x[3] * u[0] + x[4] * u[1]) * t
            return weight * (y * eta - np.exp(eta) - special.gammaln(y + 1))

        return brute_force(log_density, codes, 2, step=0.1)

    factor = np.linalg.cholesky(fit.random_cov())
    assert_is_the_maximum(fit, loglik, np.r_[fit.params, factor[np.tril_indices(2)]], 1e-5)
    # The default's later rules borrow the Hessian of an earlier one.
    default = jm.glmm("y ~ t + offset(o) + (t | id)", data, "poisson", weights=weight)
    assert_allclose((default.params - fit.params) / fit.bse, 0, atol=0.005)
    assert_allclose(default.bse, fit.bse, rtol=0.005)
    with pytest.raises(jm.InputError, match="whole number of rows"):
        fit.bootstrap(10)


def test_nested_groups_against_a_dense_laplace_approximation():
    rng = np.random.default_rng(3)
    ward, t = np.repeat(np.arange(36), 4), rng.normal(size=144)
    site = np.sort(rng.integers(0, 12, 36))[ward]
    eta = rng.normal(size=12)[site] + (0.3 + 0.7 * rng.normal(size=12)[site]) * t + rng.normal(size=36)[ward]
    data = pd.DataFrame({"y": rng.binomial(5, special.expit(eta)), "t": t, "site": site, "ward": ward})
    fit = jm.glmm("y ~ t + (t | site) + (1 | ward)", data, trials=5)
    sites, wards = (pd.get_dummies(codes, dtype=float).to_numpy() for codes in (site, ward))

    def columns(x):
        return np.hstack([sites * (x[2] + x[3] * t)[:, None], sites * x[4] * t[:, None], wards * x[5]])

    def laplace(x):
        return dense_laplace(
            lambda eta: stats.binom.logpmf(data["y"], 5, special.expit(eta)),
            lambda eta: (data["y"].to_numpy() - 5 * special.expit(eta), 5 * special.expit(eta) * special.expit(-eta)),
            x[0] + x[1] * t,
            columns(x),
        )

    factor = np.linalg.cholesky(fit.random_cov("site"))
    x = np.r_[fit.params, factor[np.tril_indices(2)], fit.components["sd"].iloc[-1]]
    cov = assert_is_the_maximum(fit, lambda x: laplace(x)[0], x, 1e-8)
    (_, u, curvature), z = laplace(x), columns(x)
    assert_allclose(fit.random_effects("ward")["Intercept"], x[5] * u[-36:], atol=1e-5)
    assert_allclose(
        fit.conditional_variances("ward")["Intercept"], x[5] ** 2 * np.diag(np.linalg.inv(curvature))[-36:], 1e-5
    )
    table = fit.predict(scale="link", interval="confidence")
    moves = np.transpose([[1, t][j] + z @ (laplace(x + 1e-6 * np.eye(6)[j])[1] - u) / 1e-6 for j in range(2)])
    assert_allclose(table["prediction"], x[0] + x[1] * t + z @ u, atol=1e-5)
    assert_allclose(
        table["std_error"] ** 2, np.diag(z @ np.linalg.solve(curvature, z.T) + moves @ cov[:2, :2] @ moves.T), 1e-3
    )


@pytest.mark.parametrize("seed", range(3))
def test_errors_are_those_of_the_converged_mode(seed):
    rng = np.random.default_rng(seed)
    t, arm = np.meshgrid(np.arange(7) / 6, np.arange(300) % 2)
    y = -1 - t * arm + 3 * rng.normal(size=(300, 1)) + rng.logistic(size=t.shape) > 0
    data = pd.DataFrame(
        {"outcome": y.ravel(), "month": t.ravel(), "treatment": arm.ravel(), "ID": np.arange(2100) // 7}
    )
    fit = jm.glmm(NAILS, data, nodes=1)

    def loglik(x):
        fixed, u = x[0] + x[1] * arm + x[2] * t + x[3] * arm * t, np.zeros((300, 1))
        for _ in range(25):
            p = special.expit(fixed + x[4] * u)
            curvature = 1 + x[4] ** 2 * (p * (1 - p)).sum(1, keepdims=True)
            u += np.clip((x[4] * (y - p).sum(1, keepdims=True) - u) / curvature, -0.3, 0.3)
        return np.log(np.where(y, p, 1 - p)).sum() - (u * u + np.log(curvature)).sum() / 2

    assert_is_the_maximum(fit, loglik, np.r_[fit.params, fit.components["sd"]], 1e-8)


def test_every_way_to_give_successes_agrees():
    data, plain = read("cbpp"), fitted("cbpp_25")
    right = "~ C(period) + (1 | herd)"
    share = jm.glmm(f"I(incidence / size) {right}", data, weights="size", nodes=25)
    for fit in share, jm.glmm(f"incidence {right}", data, trials="size", nodes=25):
        assert_allclose([*fit.params, fit.llf], [*plain.params, plain.llf], rtol=1e-9)
    nails = read("toenail").assign(outcome=lambda d: np.where(d["outcome"], "severe", "mild"))
    assert_allclose(jm.glmm(NAILS, nails, nodes=1, event="mild").params, -fitted("toenail_1").params, rtol=1e-5)


def test_a_weight_repeats_its_row_in_the_fit_and_in_simulations():
    data = read("cbpp").assign(w=lambda d: 1 + (d["herd"] == 2) * (d["period"] == 1))
    weighted, repeated = jm.glmm(HERDS, data, weights="w"), jm.glmm(HERDS, data.loc[data.index.repeat(data["w"])])
    assert_allclose([*weighted.bse, weighted.llf], [*repeated.bse, repeated.llf], rtol=1e-7)
    assert_allclose(weighted._problem.resampled.rows.trials, repeated._problem.arranged.rows.trials)


def test_no_group_variance_gives_the_plain_model():
    data = read("epil").assign(y=lambda d: 5 + d["period"] % 2 + (d["trt"] == "placebo"))
    fit, plain = jm.glmm(SEIZURES, data, "negative_binomial"), jm.glmm("y ~ log(base) + trt + period", data, "poisson")
    x = np.column_stack([np.ones(236), np.log(data["base"]), data["trt"] != "placebo", data["period"]])
    mean = np.exp(x @ plain.params)
    assert_allclose(x.T @ (data["y"] - mean), 0, atol=1e-6)
    assert_allclose(plain.cov_params(), np.linalg.inv((x.T * mean) @ x), rtol=1e-4, atol=1e-9)
    assert fit.status == "boundary" and (fit.components["estimate"] == 0).all()
    assert_allclose([*fit.params, *fit.bse, fit.llf], [*plain.params, *plain.bse, plain.llf], rtol=1e-4, atol=1e-7)
    assert fit.lr_test(plain).pvalue == 1


def test_separation_is_named_and_a_penalty_offered():
    data = read("toenail").assign(rare=lambda d: np.arange(len(d)) == 0)
    formula = "outcome ~ treatment + month + rare + (1 | ID)"
    with pytest.warns(jm.FitWarning, match="'rare.*' separates the outcomes.*penalty=True"):
        fit = jm.glmm(formula, data, nodes=1)
    assert fit.status == "not_identified" and fit.bse.isna().all()
    assert jm.glmm(formula, data, nodes=1, penalty=True).status == "ok"
    with pytest.warns(jm.FitWarning, match="No 'ID' has both"):
        assert jm.glmm(NAILS, data.assign(outcome=data["ID"] % 2), nodes=1).status == "not_identified"


def test_separation_names_the_cause_and_no_bystander():
    data = read("toenail")
    with pytest.warns(jm.FitWarning, match="maximum: 'treatment' separates"):
        jm.glmm(NAILS, data.assign(outcome=data["outcome"] * (1 - data["treatment"])), nodes=1)
    with pytest.warns(jm.FitWarning, match="Given each group's effects"):
        assert jm.glmm(NAILS, data.assign(outcome=data["month"] < data["ID"] % 9), nodes=25).status == "unreliable"


def test_a_failed_search_names_its_cause():
    data = read("epil").assign(days=10.0 * np.arange(236))
    with pytest.warns(jm.FitWarning, match=r"offset\(log"):
        jm.glmm(SEIZURES + " + offset(days)", data, "poisson")
    with pytest.warns(jm.FitWarning, match="Raise max_iterations"):
        jm.glmm(SEIZURES, data, "poisson", max_iterations=1)


def test_shares_as_a_file_rounds_them():
    data, formula = read("cbpp"), "p ~ C(period) + (1 | herd)"
    for digits in 2, 4:
        data["p"] = (data["incidence"] / data["size"]).round(digits)
        assert_allclose(jm.glmm(formula, data, weights="size", nodes=25).params, fitted("cbpp_25").params)
    for options, message in (
        ({"weights": "size", "event": 0}, "`event` cannot"),
        ({"weights": data["size"] + 1}, "not one whole number"),
        ({}, "holds shares"),
    ):
        with pytest.raises(jm.InputError, match=message):
            jm.glmm(formula, data, **options)


def test_the_plot_of_counts_shows_the_zeros_alone():
    ax = fitted("epil_poisson").plot("counts").axes[0]
    counts, rows = ax.lines[0].get_data()
    assert (counts[0], rows[0], rows.sum()) == (0, (read("epil")["y"] == 0).sum(), 236)
    assert "ranges of 2" in ax.get_xlabel()


def test_an_aliased_column_is_named():
    fit = jm.glmm(SEIZURES + " + twice", read("epil").assign(twice=lambda d: 2 * d["period"]), "poisson", nodes=1)
    assert "'twice'" in fit.notes[0] and np.isnan(fit.params["twice"])
    assert_allclose(fit.params.dropna(), fitted("epil_poisson").params, rtol=1e-6)
    assert np.isfinite(fit.contrast({"period": 1, "twice": 2}).bse).all()


def test_likelihoods_share_one_scale_and_comparisons_one_approximation():
    laplace, negative = fitted("epil_poisson"), fitted("epil_negative")
    assert jm.glmm(SEIZURES, read("epil"), "poisson", nodes=11).aic == pytest.approx(laplace.aic, abs=0.5)
    test = laplace.lr_test(negative)
    assert test.statistic == pytest.approx(
        2 * (jm.glmm(SEIZURES, read("epil"), "negative_binomial", nodes=1).llf - laplace.llf)
    )
    assert test.pvalue == pytest.approx(stats.chi2.sf(test.statistic, 1) / 2, rel=1e-6, abs=0)
    assert jm.compare(fitted("cbpp_25"), fitted("cbpp_probit")).table["p_value"].isna().all()
    assert negative.anova().loc["trt", "p_value"] == pytest.approx(negative.pvalues["trt[T.progabide]"])


@pytest.mark.parametrize("link", links.MEANS)
def test_population_averages_against_numerical_integration(link):
    for eta, sd in (-6.0, 0.5), (0.7, 2.0), (3.0, 2.5 if link == "log" else 8.0):
        exact = integrate.quad(lambda z, e=eta, s=sd: links.MEANS[link](e + s * z) * stats.norm.pdf(z), -12, 12)[0]
        assert links.MEANS[link](links.averaged(link, np.array([eta]), np.array([sd**2]))) == pytest.approx(exact, 1e-7)


def test_predictions():
    fit, new = fitted("epil_poisson"), read("epil").head(3).assign(subject=[1, 999, 1], base=[11, 11, np.nan])
    own, average, typical = (fit.predict(new, population=kind) for kind in (False, True, "typical"))
    assert own[0] == pytest.approx(fit.fittedvalues[0]) and own[1] == average[1] and np.isnan(own[2])
    assert average[0] == pytest.approx(typical[0] * np.exp(fit.components["estimate"].iloc[0] / 2))
    table = fit.predict(new, population="typical", scale="link", interval="confidence")
    assert table["std_error"][0] == pytest.approx(fit.contrast([1, np.log(11), 0, 1]).bse.iloc[0], rel=1e-6)


def test_draws_have_the_family_s_moments():
    eta, family = np.repeat(np.log([[0.3], [40.0], [1e7]]), 4000, 1), FAMILIES["negative_binomial"]["log"]
    for alpha in 0.0, 2.0:
        y, mean = np.asarray(jax.jit(family.draw)(jax.random.key(0), eta, None, alpha)), np.exp(eta)
        z = (y - mean) / np.sqrt(mean + alpha * mean**2)
        assert (np.abs(z.mean(1)) < 4 / np.sqrt(4000)).all()
        assert (np.abs((z * z).mean(1) - 1) < 4 * (z * z).std(1) / np.sqrt(4000)).all()


def test_simulation_the_bootstrap_and_overdispersion():
    fit = jm.glmm(SEIZURES, read("epil"), "poisson")
    draws = fit.simulate(400)
    assert (draws.mean(axis=1) / fit.predict(population=True)).mean() == pytest.approx(1, abs=0.02)
    assert_allclose(fit.bootstrap(192).std(), fit.bse, rtol=0.2)
    low, high = fit.component_intervals(n=128).iloc[0, 1:]
    assert low < fit.components["estimate"].iloc[0] < high
    real, null = fit.overdispersion(63), jm.glmm(SEIZURES, read("epil").assign(y=draws[0]), "poisson")
    assert real.statistic > 1.7 and real.pvalue == 1 / 64
    assert null.overdispersion(63).statistic == pytest.approx(1, abs=0.3)
    assert stats.kstest(null.residuals("quantile"), "uniform").statistic < 0.15
    assert len(fit.plot().axes) == 6
    with pytest.raises(jm.InputError, match="cannot be overdispersed"):
        fitted("toenail_1").overdispersion()


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        (SEIZURES, {}, "more than two values"),
        ("y/base ~ trt + (1 | subject)", {}, r"cbind\(y, base - y\).*offset\(log\(base"),
        (SEIZURES, {"family": "poison"}, "Did you mean 'poisson'"),
        (SEIZURES, {"family": "poisson", "link": "logit"}, "link of the poisson family"),
        (SEIZURES, {"family": "poisson", "penalty": np.ones(2)}, "penalty must be"),
        (SEIZURES, {"family": "poisson", "weights": read("epil")["y"] == 0}, "zero in all 23 rows"),
        ("trt ~ period + (1 | subject)", {"family": "poisson"}, "family='binomial'"),
        (SEIZURES, {"trials": 20.0}, "successes out of 20 trials"),
        ("I(y / 3) ~ trt + (1 | subject)", {"family": "poisson"}, "whole numbers.*offset"),
        ("y ~ trt + (1 | subject) + (1 | period)", {"family": "poisson", "nodes": 5}, "needs one grouping"),
        ("y ~ trt + us(period | subject)", {"family": "poisson"}, "for jm.lmm"),
        ("I(y > 3) ~ trt + (1 | subject:period)", {}, "one binary response"),
    ],
)
def test_bad_input_is_named(formula, options, message):
    with pytest.raises(jm.InputError, match=message):
        jm.glmm(formula, read("epil"), **options)


def test_fits_pool_over_imputations():
    data = read("cbpp").assign(p=lambda d: d["period"] + np.random.default_rng(0).normal(size=len(d)))
    imputations = jm.multiple_impute(data.assign(p=data["p"].mask(data.index % 4 == 0)), m=3)
    formula = "cbind(incidence, size - incidence) ~ p + period + I(period == 1) + (1 | herd)"
    pooled, each = imputations.fit(jm.glmm, formula), [jm.glmm(formula, frame) for frame in imputations]
    estimates, within = np.array([fit.params for fit in each]), np.mean([fit.bse**2 for fit in each], 0)
    assert_allclose([pooled.params, pooled.bse**2], [estimates.mean(0), within + 4 / 3 * estimates.var(0, ddof=1)])
    assert_allclose(pooled.components["estimate"], np.mean([fit.components["estimate"] for fit in each]))
    assert pooled.odds_ratios().loc["p", "odds_ratio"] == pytest.approx(np.exp(pooled.params["p"]))


def test_a_large_crossing_against_a_dense_laplace_approximation():
    """With so many outer effects the mode is found by conjugate gradients."""
    rng = np.random.default_rng(0)
    a, b = (rng.permutation(np.arange(1000) % count) for count in (270, 260))
    y = rng.poisson(np.exp(1 + 0.7 * rng.normal(size=270)[a] + 0.5 * rng.normal(size=260)[b]))
    fit = jm.glmm("y ~ 1 + (1 | a) + (1 | b)", {"y": y, "a": a, "b": b}, "poisson")
    first, second = fit.components["sd"]
    llf, u, _ = dense_laplace(
        lambda eta: stats.poisson.logpmf(y, np.exp(eta)),
        lambda eta: (y - np.exp(eta), np.exp(eta)),
        fit.params["Intercept"],
        np.hstack([first * np.eye(270)[a], second * np.eye(260)[b]]),
    )
    assert fit.status == "ok" and fit.llf == pytest.approx(llf, abs=1e-7)
    assert_allclose(fit.random_effects("b")["Intercept"], second * u[270:], atol=1e-5)
