"""The pieces of chained equations, each against a slow and obvious version."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from jaxmiss.kernels.missing.chained import categories, linear, matching, two_level
from jaxmiss.kernels.missing.chained.view import Gaps
from jaxmiss.kernels.numerics.sums import cross_products

rng = np.random.default_rng(0)


def design(k, n):
    return np.vstack([np.ones(n), np.random.default_rng(1).normal(size=(k - 1, n))])


@pytest.mark.parametrize("d", [6, 70])
def test_inverse_root_skips_unused_and_aliased_rows(d):
    x = design(d, 8192)
    x[d - 2] = x[1] - x[2]
    gram, use = jax.jit(cross_products)(x, np.ones(8192)), np.arange(d) != 3
    root, kept = jax.jit(linear.inverse_root)(gram, use)
    assert np.flatnonzero(~kept).tolist() == [3, d - 2]
    assert_allclose((root.T @ root)[np.ix_(kept, kept)], np.linalg.inv(x[kept] @ x[kept].T), atol=1e-15)


def test_linear_draws_follow_the_posterior():
    x, uniform = design(4, 14), rng.random((20_000, linear.uniforms_needed(4)))
    drawn = jax.jit(jax.vmap(lambda u: linear.draw_linear(u, jnp.asarray(x @ x.T), jnp.arange(4) < 3, 3, 14)))(uniform)
    beta, (rss,) = np.linalg.lstsq(x[:3].T, x[3])[:2]
    assert_allclose(drawn.estimate[0], [*beta, 0], atol=1e-12)
    assert stats.kstest(rss / np.asarray(drawn.sigma) ** 2, stats.chi2(11).cdf).pvalue > 0.01
    scale = np.sqrt(rss / 11 * np.linalg.inv(x[:3] @ x[:3].T)[1, 1])
    assert stats.kstest(np.asarray(drawn.beta)[:, 1], stats.t(11, beta[1], scale).cdf).pvalue > 0.01


@jax.jit
def matched(donor, scores, uniform, seed):
    gaps = Gaps(jnp.argsort(donor), (~donor).sum())
    view = SimpleNamespace(plan=SimpleNamespace(donors=5, block=64), gaps=gaps)
    return matching.match(view, donor, scores, uniform, seed)


@pytest.mark.parametrize("donors", [1, 4, 5, 300, 1023])
def test_matching_draws_evenly_from_the_five_nearest(donors):
    donor, scores = rng.permutation(1024) < donors, rng.normal(size=(2, 1024)) * [[1], [2]]
    count = min(5, donors)
    found = np.array([matched(donor, scores, np.full(1024, (j + 0.5) / count), 0.5) for j in range(count)])
    distance = np.where(donor, np.abs(scores[1, ~donor, None] - scores[0]), np.inf)
    assert (np.sort(found.T[~donor]) == np.sort(np.argsort(distance)[:, :count])).all()


def test_tied_donors_are_resampled_as_a_class():
    donor, group = np.arange(1024) < 400, np.arange(1024) % 2
    scores = np.array([group, group + 0.01])
    found = np.array([matched(donor, scores, rng.random(1024), seed)[400:] for seed in rng.random(400)])
    assert (group[found] == group[400:]).all()
    assert len(np.unique(found)) == 400
    # The mean of 312 draws from a resample of 200 values varies as 1 / 200 + 1 / 312.
    assert found[:, ::2].mean(1).var() == pytest.approx(np.arange(0, 400, 2).var() * (1 / 200 + 1 / 312), rel=0.2)


def test_multinomial_draws_are_normal_about_the_mode():
    x, codes, weight = design(3, 400), rng.integers(3, size=400), 1.0 * (np.arange(400) < 350)
    codes[x[1] > 1] = 2
    prior = np.kron(2 * (np.eye(2) - 1 / 3), np.diag([0.01, 0.16, 0.16]))

    def loss(theta):
        logs = special.log_softmax(np.vstack([np.zeros(400), theta.reshape(2, 3) @ x]), 0)
        return theta @ prior @ theta / 2 - logs[codes, np.arange(400)] @ weight

    mode = optimize.minimize(loss, np.zeros(6)).x
    cov = np.linalg.inv(optimize.approx_fprime(mode, lambda t: optimize.approx_fprime(t, loss, 1e-4), 1e-4))
    known = x, np.ones(3, bool), codes, weight, np.arange(3) < 2  # a fourth level is padding
    draw = jax.jit(lambda u, start: categories.draw_multinomial(u, *map(jnp.asarray, known), start))
    first = draw(np.full(9, 0.5), np.zeros(9))
    assert np.abs((first.mode[:6] - mode) / np.sqrt(np.diagonal(cov))).max() < 0.1
    root = (
        np.array([draw(u, first.mode).draw for u in stats.norm.cdf(np.eye(9))]) - draw(np.full(9, 0.5), first.mode).draw
    )
    assert_allclose((root.T @ root)[:6, :6], cov, atol=0.01 * cov.max())
    assert not root[:, 6:].any()


def test_ordinal_derivatives_match_finite_differences():
    x, y, weight = design(3, 50)[1:], rng.integers(3, size=50), rng.random(50)

    def loglik(theta):
        below = special.expit(np.r_[-np.inf, theta[:2], np.inf][:, None] - theta[3:] @ x)
        return np.log(np.diff(below, axis=0)[y, np.arange(50)]) @ weight

    theta, run = np.array([-0.5, 1, 7, 0.3, -0.8]), jax.jit(categories._ordinal_derivatives)
    value, score, information = run(theta, np.arange(3) < 2, x, y, weight)
    assert value == pytest.approx(loglik(theta))
    assert_allclose(score, optimize.approx_fprime(theta, loglik), atol=1e-5)
    slopes = optimize.approx_fprime(theta, lambda t: np.asarray(run(t, np.arange(3) < 2, x, y, weight)[1]))
    assert_allclose(information, -slopes, atol=1e-5)


def test_the_variance_ratio_follows_its_density():
    cluster = np.repeat(np.arange(6), [1, 2, 3, 4, 5, 6])
    residual, same = rng.normal(size=6)[cluster] + rng.normal(size=21), cluster[:, None] == cluster
    grid = np.linspace(-16, 10, 2000)
    cov = np.eye(21) + np.exp(grid)[:, None, None] * same
    logs = -np.linalg.slogdet(cov)[1] / 2 - 21 / 2 * np.log(np.linalg.inv(cov) @ residual @ residual)
    density = np.exp(logs) * stats.halfcauchy.pdf(np.exp(grid / 2)) * np.exp(grid / 2)
    known = np.bincount(cluster) * 1.0, np.bincount(cluster, residual), residual @ residual, 21
    draws = jax.jit(jax.vmap(lambda u: two_level._draw_log_ratio(u, *map(jnp.asarray, known))))(rng.random((2000, 2)))
    assert stats.kstest(draws, lambda v: np.interp(v, grid, density.cumsum() / density.sum())).pvalue > 0.01
