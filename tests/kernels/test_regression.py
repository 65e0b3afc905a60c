"""The regression kernels against slow oracles."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxmiss as jm
from jaxmiss.kernels import Status, fit_exact, fit_saem, fit_semiparametric, main_effects
from jaxmiss.kernels.numerics.quadrature import log_logistic_normal
from tests import oracles

GRID = np.linspace(-9, 9, 361)


def sample(seed, n, beta, rate, size=()):
    rng, x = np.random.default_rng(seed), oracles.normal_data(seed + 1, n, len(beta) - 1, size=size)
    y = 1.0 * (beta[0] + x @ beta[1:] + rng.logistic(size=(*size, n)) > 0)
    return np.where(rng.random(x.shape) < rate, np.nan, x), y


def response_chance(beta, mean, cov, row, y):
    filled, spread = oracles.conditional(mean, cov, row)
    eta = beta[0] + filled @ beta[1:] + np.sqrt(beta[1:] @ spread @ beta[1:]) * GRID
    return np.average(special.expit((2 * y - 1) * eta), weights=stats.norm.pdf(GRID))


@pytest.mark.parametrize("sd", [0.01, 0.5, 3, 10, 100])
def test_the_integral_is_accurate_for_any_spread_and_far_into_the_tails(sd):
    means = np.array([-5000, -300, -40, -8, -1, 0, 3, 30.0])
    expected = []
    for m in means:
        eta, step = np.linspace(m - 12 * sd, max(m, min(m + sd**2, 0)) + 12 * sd, 100_001, retstep=True)
        expected.append(special.logsumexp(special.log_expit(eta) + stats.norm.logpdf(eta, m, sd)) + np.log(step))
    assert_allclose(jax.jit(log_logistic_normal)(means, np.full(8, sd**2))[0], expected, rtol=1e-11, atol=1e-8)


def test_the_exact_fit_is_the_maximum_of_the_public_likelihood_which_is_the_oracles():
    x, y = sample(0, 120, np.array([0.3, 2.0, -1.0]), 0.25)
    y[:3] = np.nan
    fit = jax.device_get(fit_exact(*main_effects(x, y)))
    centre, scale, _ = fit.basis.x
    mean, cov = oracles.unpack(np.r_[fit.parameters.slopes[:, 0], fit.parameters.cov], 2)
    theta = np.r_[fit.beta, oracles.pack(centre + scale * mean, cov * np.outer(scale, scale))]

    def public(t):
        return jm.likelihood.logistic(t[:3], t[3:5], t[np.array([[5, 6], [6, 7]])], x, y)

    mean, cov = oracles.unpack(theta[3:], 2)
    conditional = sum(np.log(response_chance(fit.beta, mean, cov, *row)) for row in zip(x[3:], y[3:], strict=True))
    assert_allclose(
        [fit.conditional_llf, fit.llf], [conditional, conditional + oracles.loglik(mean, cov, x)], rtol=1e-9
    )
    assert_allclose(jax.vmap(public)(theta[None])[0], fit.llf, rtol=1e-12)
    assert_allclose(jax.jit(jax.grad(public))(theta), 0, atol=1e-6)
    assert_allclose(np.linalg.inv(-oracles.hessian(jax.jit(public), theta))[:3, :3], fit.cov, rtol=1e-4)


def test_a_binary_covariate_with_gaps_is_summed_over():
    x, y = sample(3, 150, np.array([0.3, 1.0, -1.0]), 0.25)
    x[:, 0] = np.where(np.isnan(x[:, 0]), np.nan, x[:, 0] > 0)
    fit = jax.device_get(fit_exact(*main_effects(x, y, binary=(0,))))

    def loglik(t):
        total = 0
        for level in (0, 1):
            mean, sd = t[4] + t[5] * level, np.exp(t[6])
            values = np.where(np.isnan(x[:, 1:]), mean + sd * GRID, x[:, 1:])
            chance = np.average(
                special.expit((2 * y[:, None] - 1) * (t[0] + t[1] * level + t[2] * values)), 1, np.exp(-(GRID**2) / 2)
            )
            density = np.nan_to_num(stats.norm.pdf(x[:, 1], mean, sd), nan=1)
            total += (x[:, 0] != 1 - level) * special.expit((2 * level - 1) * t[3]) * density * chance
        return np.log(total).sum() - t[3] ** 2 / 50

    (centre,), (scale,), _ = fit.basis.x
    slopes, sd = scale * fit.parameters.slopes[0], scale * np.sqrt(fit.parameters.cov[0])
    theta = np.r_[fit.beta, fit.parameters.categories[0].item(), centre + slopes[0], slopes[1], np.log(sd)]
    assert_allclose(fit.llf, loglik(theta) + theta[3] ** 2 / 50, rtol=1e-9)
    assert_allclose(oracles.jacobian(loglik, theta), 0, atol=1e-5)
    assert_allclose(np.linalg.inv(-oracles.hessian(loglik, theta))[:3, :3], fit.cov, rtol=1e-4, atol=1e-7)


def test_saem_under_vmap_scatters_around_the_exact_fit_by_its_stated_error():
    problem = main_effects(*sample(0, 120, np.array([0.3, 2.0, -1.0]), 0.25))
    exact = jax.device_get(fit_exact(*problem))
    runs = jax.device_get(jax.vmap(lambda key: fit_saem(key, *problem))(jax.random.split(jax.random.key(0), 100)))
    error = np.sqrt(np.diagonal(exact.cov))
    assert (runs.status == Status.OK).all()
    assert (np.abs(runs.beta.mean(0) - exact.beta) < 0.05 * error).all()
    assert_allclose(runs.beta.std(0), runs.mc_error.mean(0), rtol=0.3)
    assert_allclose(np.sqrt(np.diagonal(runs.cov.mean(0))), error, rtol=0.03)


@pytest.mark.optimized
def test_a_runaway_is_never_ok():
    """With few rows and a strong signal the likelihood often rises for ever."""
    xs, ys = sample(0, 40, np.array([0, 4.0, -2.0]), 0.3, size=(150,))
    exact = jax.device_get(jax.vmap(lambda x, y: fit_exact(*main_effects(x, y)))(xs, ys))
    saem = jax.vmap(lambda x, y: fit_saem(jax.random.key(0), *main_effects(x, y), max_iterations=600).status)(xs, ys)
    runaway, found = exact.status == Status.NOT_IDENTIFIED, exact.status <= Status.UNRELIABLE
    assert 10 < runaway.sum() == (~found).sum()
    assert (saem[runaway] != Status.OK).all()

    def along(i, factor):
        (centre, scale, _), theta = jax.tree.map(lambda a: a[i], (exact.basis.x, exact.parameters))
        mean, cov = oracles.unpack(np.r_[theta.slopes[:, 0], theta.cov], 2)
        return jm.likelihood.logistic(
            factor * exact.beta[i], centre + scale * mean, cov * np.outer(scale, scale), xs[i], ys[i]
        )

    assert all(along(i, 100) > along(i, 1) - 0.05 for i in np.flatnonzero(runaway))
    assert all(along(i, 1.5) < along(i, 1) for i in np.flatnonzero(found))


def test_the_semiparametric_estimate_solves_the_oracles_pseudo_score():
    x, y = sample(5, 150, np.array([0.3, 1.0, -1.0]), 0.2)
    keep = ~np.isnan(x).all(1)  # a row without covariates is equally near to every donor
    x, y = x[keep], y[keep]
    beta = np.asarray(fit_semiparametric(*main_effects(x, y)).beta)
    u, seen = (x - np.nanmean(x, 0)) / np.nanstd(x, 0), ~np.isnan(x)
    alphas = []
    for j in (0, 1):
        rows, alpha = seen[:, 1 - j], np.zeros(3)
        design, ridge = np.c_[np.ones(len(y)), u[:, 1 - j], y][rows], np.diag([0, 1.0, 1])
        for _ in range(30):
            p = special.expit(design @ alpha)
            alpha += np.linalg.solve(
                design.T * p * (1 - p) @ design + ridge, design.T @ (seen[rows, j] - p) - ridge @ alpha
            )
        alphas.append(alpha)

    def joint(values, y, pattern):
        chances = [special.expit(alphas[j] @ [1, values[1 - j], y]) for j in (0, 1)]
        p = special.expit(beta @ np.r_[1, values * np.nanstd(x, 0) + np.nanmean(x, 0)])
        return (p if y else 1 - p) * np.where(pattern, chances, 1 - np.array(chances)).prod(), p

    donors, score = u[seen.all(1)], np.zeros(3)
    for row, response, pattern in zip(u, y, seen, strict=True):
        nearest = donors[np.argsort(np.nansum((donors - row) ** 2, 1))[: int(np.ceil(len(donors) ** 0.5))]]
        filled = np.where(pattern, row, nearest)
        chance, p = np.transpose([joint(values, response, pattern) for values in filled])
        weight = chance / [joint(donor, 0, True)[0] + joint(donor, 1, True)[0] for donor in nearest]
        score += weight / weight.sum() * (response - p) @ np.c_[np.ones(len(filled)), filled]
    assert_allclose(score, 0, atol=1e-4)
