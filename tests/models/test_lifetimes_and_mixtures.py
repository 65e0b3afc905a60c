import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy import stats

import jaxmiss as jm
from tests import oracles


def test_censored_exponential_matches_survreg(reference):
    fit, theirs = jm.censored_exponential(pd.read_csv(oracles.DATA / "aml.csv")), reference["survreg"]
    assert np.log(fit.mean) == approx(theirs["log_mean"])
    assert fit.bse.item() / fit.mean == approx(theirs["std_error"])
    assert fit.llf == approx(theirs["llf"])
    assert fit.predict(fit.mean) == approx(np.exp(-1))


def test_heavy_censoring_reaches_the_closed_form():
    time = np.random.default_rng(0).uniform(1, 2, 100_000)
    fit = jm.censored_exponential({"time": time, "event": np.arange(100_000) < 1})
    assert (fit.status, fit.mean) == ("ok", approx(time.sum(), rel=1e-6))


@pytest.mark.parametrize(
    ("time", "event", "message"), [([1, -2], [1, 1], "negative"), ([1, 2], [1, 2], "Recode"), ([1, 2], [0, 0], "event")]
)
def test_bad_lifetimes_are_named(time, event, message):
    with pytest.raises(jm.InputError, match=message):
        jm.censored_exponential({"time": time, "event": event})


def test_mixture_matches_direct_maximisation_in_r(faithful, reference):
    fit, theirs = jm.mixture(faithful, 2, "waiting"), reference["optim_mixture"]
    assert_allclose(fit.params.drop("weight2"), theirs["estimate"], rtol=1e-5)
    assert_allclose(fit.bse.drop("weight2"), theirs["std_error"], rtol=1e-4)
    assert fit.llf == approx(theirs["llf"], abs=1e-7)
    assert (np.diff(fit.trace) >= 0).all()


def test_mixture_with_gaps_is_a_maximum_of_the_oracles_likelihood(faithful):
    data = jm.ampute(faithful.iloc[:250] / [1, 10], rate=0.15)
    fit, x = jm.mixture(data), data.to_numpy()

    def densities(theta):
        result = np.ones((len(x), 2)) * [1 - theta[5], theta[5]]
        for k, (m1, m2, v1, v2, c) in enumerate([theta[:5], theta[6:]]):
            both = stats.multivariate_normal([m1, m2], [[v1, c], [c, v2]]).pdf(x)
            first, second = stats.norm.pdf(x, [m1, m2], np.sqrt([v1, v2])).T
            result[:, k] *= pd.DataFrame([both, first, second, np.ones(len(x))]).bfill().iloc[0]
        return result

    def loglik(theta):
        return np.log(densities(theta).sum(1)).sum()

    theta = fit.params.to_numpy()[1:]
    assert fit.llf == approx(loglik(theta))
    assert_allclose(oracles.jacobian(loglik, theta, 1e-6), 0, atol=1e-4)
    assert_allclose(fit.bse.iloc[1:] ** 2, np.diagonal(np.linalg.inv(-oracles.hessian(loglik, theta, 3e-5))), rtol=1e-3)
    assert_allclose(fit.predict(), densities(theta) / densities(theta).sum(1, keepdims=True), atol=1e-10)


def test_a_component_never_collapses_onto_tied_values():
    values = np.r_[np.random.default_rng(0).normal(size=230), [4.0] * 42]
    with pytest.warns(jm.FitWarning, match="collapsed.*tied values"):
        fit = jm.mixture(values)
    assert fit.status == "not_identified"
    assert min(cov.iloc[0, 0] for cov in fit.covs.values()) > 1e-7


def test_mixture_refuses_what_it_cannot_fit(faithful):
    with pytest.raises(jm.InputError, match="at least 9 rows"):
        jm.mixture(faithful.iloc[:8], 3)
    with pytest.raises(jm.InputError, match="constant value: 'site'"):
        jm.mixture(faithful.assign(site=1))
