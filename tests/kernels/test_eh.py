"""The EH distribution, against plain sums on a fine grid."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import jaxmiss as jm
from jaxmiss.kernels.bayes import eh

SIZES = np.r_[0, 1e-300, 1e-12, np.geomspace(1e-6, 1e3, 28), 1e6, 1e12, 1e50, 1e100]


def slow(e, s, gamma):
    """The log density and the upper tail, by integrating over t = log u."""
    t = np.arange(-100, 600, 0.02)
    log1p_u = np.logaddexp(0, t)
    log_mass = np.log(0.02 * gamma) + t - log1p_u - (1 + gamma) * np.log1p(log1p_u)
    z = np.minimum(e * np.exp(-t / 2), 1e100)
    heavy = special.logsumexp(log_mass - t / 2 - z * z / 2) - np.log(2 * np.pi) / 2
    beyond = (1 + t[-1] + 0.01) ** -gamma / 2  # the rest of H, so wide that half of it lies above e
    tail = (1 - s) * stats.norm.sf(e) + s * (np.exp(log_mass) @ special.ndtr(-z) + beyond)
    return np.logaddexp(np.log(s) + heavy, np.log1p(-s) + stats.norm.logpdf(e)), tail


@pytest.mark.parametrize(("s", "gamma"), [(0.1, 1.0), (0.999, 0.01), (0.5, 0.2), (0.999, 7.0), (0.01, 100.0)])
def test_density_and_distribution_function(s, gamma):
    log_density, tail = np.transpose([slow(e, s, gamma) for e in SIZES])
    assert_allclose(jm.likelihood.eh(-SIZES, s, gamma), log_density, rtol=0, atol=1e-8)
    assert_allclose(jm.eh.cdf(-SIZES, s, gamma), tail, rtol=1e-6)
    assert_allclose(jm.eh.cdf(SIZES, s, gamma), 1 - tail, atol=1e-9)


def test_gradients():
    point = np.array(np.meshgrid([-1e100, -30, -1e-3, 0.5, 4], [0.05, 0.9], [0.3, 2.0])).reshape(3, -1)
    point = np.c_[point, [0, 0.3, 1], [1e-200, 1, 1], [2, 0, 1]]
    found = np.array(jax.jit(jax.vmap(jax.grad(jm.likelihood.eh, (0, 1, 2))))(*point))
    for j, step in enumerate(1e-5 * np.eye(3)[:, :, None] * point[:, :-3]):
        ahead, behind = (
            np.array([slow(abs(e), *rest)[0] for e, *rest in (point[:, :-3] + d).T]) for d in (step, -step)
        )
        assert_allclose(found[j, :-3], (ahead - behind) / (2 * step[j]), rtol=2e-5)
    assert found[0, -3] == 0  # at the cusp
    assert found[0, -2] == pytest.approx(-1 / np.exp(slow(0, 1 - 1e-15, 1)[0]))  # beside it, g falls at rate gamma
    assert found[0, -1] == pytest.approx(-2) and np.isfinite(found).all()


def test_edges():
    e = np.resize([np.inf, -np.inf, np.nan, 1e308, 3.0], len(SIZES))
    assert_allclose(jm.likelihood.eh(e, 0.1, 1.0)[:3], [-np.inf, -np.inf, np.nan])
    assert np.isfinite(jm.likelihood.eh(e, 0.1, 1.0)[3])
    assert_allclose(jm.eh.cdf(e, 0.1, 1.0)[:3], [1, 0, np.nan])
    assert_allclose(jm.likelihood.eh(SIZES, 0.0, 1.0), stats.norm.logpdf(SIZES))
    assert np.isnan([jm.likelihood.eh(SIZES, s, gamma) for s, gamma in [(1.1, 1.0), (-0.1, 1.0), (0.1, 0.0)]]).all()


@pytest.mark.parametrize("gamma", [1e-3, 1.0, 5.0])
def test_draws_follow_the_distribution_function(gamma):
    sign, log_size = map(np.asarray, jm.eh.sample_log(jax.random.key(0), (20_000,), 0.6, gamma))
    assert np.isfinite(log_size).all() and abs(sign.mean()) < 0.03
    inside = (log_size[:, None] <= np.log(SIZES + 1e-300)).mean(0)
    assert np.abs(inside - (1 - 2 * jm.eh.cdf(-SIZES, 0.6, gamma))).max() < 1.63 / np.sqrt(20_000)  # Kolmogorov, 1%
    with np.errstate(over="ignore"):
        assert_allclose(jm.eh.sample(jax.random.key(0), (20_000,), 0.6, gamma), sign * np.exp(log_size))


def test_the_mixing_density_integrates_to_its_distribution_function():
    u = np.expm1(np.linspace(0, 5, 4001))
    assert_allclose(integrate.simpson(np.asarray(jm.eh.mixing_pdf(u, 0.7)), x=u), 1 - 6**-0.7, rtol=1e-8)
    assert_allclose(jm.eh.mixing_cdf(np.array([-1, 0, u[-1], np.inf]), 0.7), [0, 0, 1 - 6**-0.7, 1])
    assert_allclose(jm.eh.mixing_pdf(np.array([-1.0, 0.0, np.inf]), 0.7), [0, 0.7, 0])


def test_the_spline_agrees_with_the_quadrature():
    spline = jax.jit(lambda size, gamma: eh.tabulate(gamma)(size))
    assert_allclose(spline(SIZES, 0.5), jm.likelihood.eh(SIZES, 1.0, 0.5), rtol=0, atol=1e-8)
