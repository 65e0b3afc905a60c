"""Every layout of the mixed kernels, and all that is derived from a fit, against dense matrices."""

from functools import cache

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxmiss as jm
from jaxmiss.models.mixed import diagnostics, layout
from tests.mixed_oracle import Dense, ar1_by_arm, distance, same, slopes, trial

DATA = trial()
LINE = ["Intercept", "t"]
CASES = {
    "slopes": ("(t | id)", [("id", LINE)], None),
    "sparse crossed": (
        "(1 | id) + (x | rater) + (1 | site)",
        [("id", LINE[:1]), ("rater", ["Intercept", "x"]), ("site", LINE[:1])],
        None,
    ),
    "serial with effects": (
        "(1 | id) + (1 | rater) + ar1(visit | arm / id)",
        [("id", LINE[:1]), ("rater", LINE[:1])],
        ar1_by_arm,
    ),
}


@cache
def fitted(case, reml=True, df="satterthwaite"):
    formula, terms, residual = CASES[case]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "is_sparse", lambda *_: "sparse" in case)
        fit = jm.lmm(f"y ~ t + x + arm + {formula}", DATA, reml=reml, weights="w", df=df)
    assert fit.status == "ok"
    oracle = Dense(DATA, ["t", "x", "arm"], terms, residual, weighted=True)
    return fit, oracle, oracle.parameters(fit)


def covariance_of(oracle, at, reml):
    return np.linalg.inv(-slopes(lambda v: slopes(lambda u: oracle.llf(u, reml), v, 3e-4), at, 3e-4))


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_the_fit_is_the_maximum_and_has_satterthwaites_df(case, reml):
    fit, oracle, at = fitted(case, reml)
    (beta, cov, _), weights = oracle.gls(at), covariance_of(oracle, at, reml)
    gradient, change = slopes(lambda v: oracle.llf(v, reml), at), slopes(lambda v: np.diag(oracle.gls(v)[1]), at)
    assert gradient @ weights @ gradient < 1e-9
    assert fit.llf == pytest.approx(oracle.llf(at, reml), abs=1e-6)
    assert_allclose(fit.params, beta, rtol=1e-6)
    assert_allclose(fit.cov_params(), cov, rtol=1e-6, atol=1e-9)
    assert_allclose(fit.tidy()["df"], 2 * np.diag(cov) ** 2 / np.diag(change.T @ weights @ change), rtol=1e-4)
    assert fit.components["std_error"].iloc[0] == pytest.approx(np.sqrt(weights[0, 0]), rel=1e-4)


@pytest.mark.parametrize("case", list(CASES)[1:])
def test_kenward_and_rogers_covariance(case):
    fit, oracle, at = fitted(case, df="kenward_roger")
    inverse, cov, changes = np.linalg.inv(oracle.v(at)), oracle.gls(at)[1], slopes(oracle.v, at)
    lever = inverse @ oracle.x @ cov
    projection = inverse - lever @ oracle.x.T @ inverse
    expected = np.linalg.inv(np.einsum("iab,jba->ij", *[projection @ changes] * 2) / 2)
    weights = covariance_of(oracle, at, True) if fit.structure else expected
    inflation = np.einsum("ij,iax,jay->xy", weights, changes @ lever, projection @ changes @ lever)
    assert_allclose(fit.cov_params() - cov, 2 * inflation, rtol=1e-3, atol=1e-8)


@pytest.mark.parametrize("case", CASES)
def test_blups_residuals_and_clustering(case):
    fit, oracle, at = fitted(case)
    (beta, _, blups), (g, r), v = oracle.gls(at), oracle.matrices(at), oracle.v(at)
    found = [
        np.concatenate([get(name).to_numpy().ravel() for name, _ in oracle.terms])
        for get in (fit.random_effects, fit.conditional_variances)
    ]
    assert_allclose(found[0], blups, atol=1e-7)
    assert_allclose(found[1], np.diag(g - g @ oracle.z.T @ np.linalg.solve(v, oracle.z @ g)), rtol=1e-6)
    residuals = oracle.y - oracle.x @ beta - oracle.z @ blups
    assert fit.resid.index.equals(DATA.index)
    assert_allclose(fit.resid.dropna(), residuals, atol=1e-7)
    assert_allclose(fit.predict()[oracle.data.index], oracle.y - residuals, atol=1e-7)
    assert (fit.residuals("normalized") ** 2).sum() == pytest.approx(residuals @ np.linalg.solve(r, residuals))
    assert fit.effective_sample_size == pytest.approx(len(v) * np.trace(v) / v.sum())


@pytest.mark.parametrize("case", CASES)
def test_predictions_are_kriging(case):
    fit, oracle, at = fitted(case)
    lacking = DATA[DATA["y"].isna() & DATA["id"].isin(oracle.data["id"])].drop_duplicates("id").iloc[:4]
    new = pd.concat([lacking, DATA.iloc[:1].assign(id=99), DATA.iloc[1:2].assign(id=98, rater=99, site=99)])
    both = Dense(pd.concat([oracle.data, new.assign(y=0.0)]), ["t", "x", "arm"], *CASES[case][1:], weighted=True)
    n, v, (beta, cov, _) = len(oracle.y), both.v(at), oracle.gls(at)
    gain = np.linalg.solve(v[:n, :n], v[:n, n:]).T
    lever = both.x[n:] - gain @ oracle.x
    result = fit.predict(new, interval="prediction", weights="w")
    assert_allclose(result["prediction"], both.x[n:] @ beta + gain @ (oracle.y - oracle.x @ beta), atol=1e-7)
    assert_allclose(result["std_error"] ** 2, np.diag(v[n:, n:] - gain @ v[:n, n:] + lever @ cov @ lever.T), rtol=1e-6)
    assert_allclose(fit.predict(interval="prediction").loc[lacking.index], result[:4])
    mean = fit.predict(new, population=True, interval="confidence")
    assert_allclose(mean[["prediction", "conf_low"]], fit.contrast(both.x[n:]).tidy()[["estimate", "conf_low"]])


@pytest.mark.parametrize("case", CASES)
def test_cooks_distances_are_those_of_deleting_rows(case, monkeypatch):
    fit, oracle, at = fitted(case)
    (beta, cov, blups), g = oracle.gls(at), oracle.matrices(at)[0]

    def deleting(rows):
        less, _, others = oracle.gls(at, ~np.asarray(rows))
        effects = sum(len(effects) for _, effects in oracle.terms)
        return [d @ np.linalg.solve(m, d) / k for d, m, k in ((less - beta, cov, 4), (others - blups, g, effects))]

    index = oracle.data.index
    assert_allclose(fit.cooks_distance().loc[index[:5]], [deleting(index == row) for row in index[:5]], rtol=1e-5)
    for size in (256, 3):
        monkeypatch.setattr(diagnostics, "ROWS_AT_ONCE", size)
        for name in ["id"] if fit.structure else fit.groups:
            found = fit.cooks_distance(name).iloc[:5]
            assert_allclose(found, [deleting(oracle.data[name] == group) for group in found.index], rtol=1e-5)


def test_hausmans_test_compares_with_fixed_group_effects():
    fit, oracle, at = fitted("slopes")
    (beta, cov, _), r = oracle.gls(at), oracle.matrices(at)[1]
    columns = np.column_stack([oracle.x[:, 2], oracle.z]) / np.sqrt(np.diag(r))[:, None]
    within = np.linalg.pinv(columns)[0]
    statistic = (within @ (oracle.y / np.sqrt(np.diag(r))) - beta[2]) ** 2 / (within @ within - cov[2, 2])
    test = fit.hausman()
    assert (test.statistic, test.df, test.pvalue) == pytest.approx(
        (statistic, 1, stats.chi2.sf(statistic, 1)), rel=1e-5
    )


@pytest.mark.parametrize("case", list(CASES)[1:])
def test_simulated_responses_have_the_fitted_distribution(case):
    fit, oracle, at = fitted(case)
    draws = fit.simulate(4000, seed=1).dropna().to_numpy()
    white = np.linalg.solve(np.linalg.cholesky(oracle.v(at)), draws - (oracle.x @ fit.params)[:, None])
    assert np.abs(white.mean(1)).max() < 4.5 / np.sqrt(4000)
    assert np.abs(np.cov(white) - np.eye(len(white))).max() < 6 / np.sqrt(4000)


@pytest.mark.parametrize(
    ("case", "method"),
    [
        *(("slopes", method) for method in ("em", "newton", "fisher")),
        pytest.param("serial with effects", "em", marks=pytest.mark.optimized),
    ],
)
def test_every_method_reaches_the_same_optimum(case, method):
    for reml in (True, False):
        best = fitted(case, reml)[0]
        fit = jm.lmm(best.formula, DATA, reml=reml, weights="w", method=method)
        assert (fit.status, fit.llf) == ("ok", pytest.approx(best.llf, abs=1e-7))
        assert_allclose(fit.tidy(), best.tidy(), rtol=1e-3, atol=1e-6)


def test_the_public_likelihoods_are_the_oracles():
    _, oracle, at = fitted("slopes")
    x, z = DATA.assign(one=1.0)[["one", "t", "x", "arm"]].to_numpy(), np.column_stack([np.ones(len(DATA)), DATA["t"]])
    y, cov, options = DATA["y"].to_numpy(), at[[[0, 1], [1, 2]]], {"weights": DATA["w"].to_numpy(), "counts": 30}
    restricted = jax.jit(lambda scale, ids: jm.likelihood.reml(scale * cov, at[3], x, y, z, ids, **options))
    assert restricted(1.0, DATA["id"].to_numpy()) == pytest.approx(fitted("slopes")[0].llf)
    assert restricted(0.0, DATA["id"].to_numpy()) == pytest.approx(oracle.llf(at * [0, 0, 0, 1], True))
    serial = 0.4 ** np.abs(np.subtract.outer(range(4), range(4))) * 2
    terms, beta = [("id", LINE), ("rater", LINE[:1])], np.array([3, 1, 0.2, 0])
    dense = Dense(DATA, ["t", "x", "arm"], terms, lambda d, _: same(d, "id") * 2 * 0.4 ** distance(d, "visit"))
    groups = [DATA["id"].astype(str), DATA["rater"]]
    value = jax.jit(
        lambda b: jm.likelihood.mixed(b, [cov, 0.5], serial, x, y, [z, z[:, 0]], groups, visits=DATA["visit"])
    )
    assert value(beta) == pytest.approx(
        stats.multivariate_normal(dense.x @ beta, dense.v(np.r_[at[:3], 0.5])).logpdf(dense.y)
    )


def test_optax_reaches_the_reml_optimum():
    fit, oracle, _ = fitted("slopes")

    def loglik(p):
        return jm.likelihood.reml(*p, oracle.x, oracle.y, oracle.x[:, :2], oracle.data["id"], weights=oracle.data["w"])

    found = jm.maximize(loglik, (np.eye(2), 1.0), constraints=("covariance", "positive"), optimizer=optax.adam(0.05))
    assert found.llf == pytest.approx(fit.llf, abs=1e-8)
    assert_allclose(found.optimum[0], fit.random_cov(), rtol=1e-4)


def test_robust_joint_tests_follow_pustejovsky_and_tipton():
    fit, oracle, at = fitted("slopes")
    root, contrasts = np.linalg.cholesky(oracle.v(at)), np.eye(4)[1:]
    x, y = np.linalg.solve(root, oracle.x), np.linalg.solve(root, oracle.y)
    lever = contrasts @ np.linalg.pinv(x)
    rest, parts = np.eye(len(x)) - x @ np.linalg.pinv(x), []
    for site in range(6):
        own = (oracle.data["site"] == site).to_numpy()
        values, vectors = np.linalg.eigh(rest[np.ix_(own, own)])
        parts.append(lever[:, own] @ (vectors / np.sqrt(values)) @ vectors.T @ rest[own])
    p, scores = np.array(parts), np.array(parts) @ y
    p = np.linalg.solve(np.linalg.cholesky(np.einsum("isn,itn->st", p, p)), p)
    g = np.einsum("isn,jtn->stij", p, p)
    eta = 12 / (np.einsum("stij,tsij", g, g) + np.einsum("ssij,ttij", g, g))
    statistic = lever @ y @ np.linalg.solve(scores.T @ scores, lever @ y) * (eta - 2) / (3 * eta)
    robust = jm.lmm(fit.formula, DATA, weights="w", robust="site")
    test = robust.f_test(contrasts)
    assert (test.statistic, test.df_denominator) == pytest.approx((statistic, eta - 2), rel=1e-6)
    with pytest.warns(jm.FitWarning, match="3 clusters are too few"):
        few = jm.lmm(fit.formula, DATA.assign(site=DATA["site"] // 2), weights="w", robust="site").f_test(contrasts)
    assert np.isnan(few.pvalue)
