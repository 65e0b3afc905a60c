"""Bias, coverage and size of the kernels that no study method reaches, each under vmap."""

import jax
import numpy as np
import pytest

from jaxmiss import kernels
from tests import oracles

pytestmark = pytest.mark.optimized


def test_littles_test_has_its_size_and_power():
    xs = oracles.normal_data(0, 300, 3, size=(2000,))
    gaps = np.random.default_rng(1).random(xs.shape) < 0.2
    gaps[1000:, :, 0], gaps[1000:, :, 1] = False, gaps[1000:, :, 1] & (xs[1000:, :, 0] > 0)
    rejected = np.asarray(jax.vmap(kernels.little_test)(np.where(gaps, np.nan, xs)).pvalue) < 0.05
    oracles.assert_share(rejected[:1000], 0.05)
    assert rejected[1000:].mean() > 0.9


def test_censored_exponential_covers():
    life = np.random.default_rng(0).exponential(100, (2000, 400))
    em = jax.vmap(kernels.censored_em)(np.minimum(life, 80), life < 80)
    assert not em.status.any()
    oracles.assert_unbiased(np.log(em.mean), np.log(100))
    oracles.assert_share(np.abs(np.log(em.mean / 100)) < 1.96 * em.std_error / em.mean, 0.95)


def test_mixture_covers():
    rng = np.random.default_rng(0)
    xs = np.where(rng.random((300, 600, 1)) < 0.4, 0, 5) + rng.normal(size=(300, 600, 1))
    em = jax.vmap(lambda x: kernels.mixture_em(jax.random.key(0), x, 2, starts=2, tolerance=1e-6))(xs)
    assert not em.status.any()
    weights, means, covs = jax.device_get(em.components)
    estimates = np.c_[weights[:, 0], means[:, 0], covs[:, 0, 0], means[:, 1], covs[:, 1, 0]]
    errors = np.sqrt(np.diagonal(em.cov_params, axis1=1, axis2=2))[:, [0, 2, 3, 4, 5]]
    oracles.assert_unbiased(estimates, [0.4, 0, 1, 5, 1])
    oracles.assert_share(np.abs(estimates - [0.4, 0, 1, 5, 1]) < 1.96 * errors, 0.95)


def test_imputations_follow_the_exact_posterior_predictive():
    """With gaps in one column the predictive is a known t distribution, which only a proper chain reproduces."""
    from scipy import stats

    x = oracles.normal_data(0, 16, 2)
    x[10:, 1] = np.nan
    incomplete = np.array([1])
    chain = kernels.multiple_impute(jax.random.key(0), x, 20_000, incomplete)
    design = np.c_[np.ones(16), x[:, 0]]
    slopes, (squares,), *_ = np.linalg.lstsq(design[:10], x[:10, 1])
    df = 10 - 1  # the Jeffreys prior on the joint covariance gives one more than least squares
    leverage = design[12] @ np.linalg.solve(design[:10].T @ design[:10], design[12])
    exact = stats.t(df, design[12] @ slopes, np.sqrt(squares / df * (1 + leverage)))
    assert stats.kstest(np.asarray(chain.completed[:, 12, 1]), exact.cdf).pvalue > 1e-3
    means = np.asarray(chain.completed[:, :, 1]).mean(1)
    assert abs(np.corrcoef(means[1:], means[:-1])[0, 1]) < 0.05
