import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmiss as jm
from jaxmiss.kernels import Status, normal_em
from tests import oracles

# A table of patterns, rows on all columns, and rows in tiers.
LAYOUTS = [(120, 3, 0.3), (60, 6, 0.15), (400, 11, 0.3)]


@pytest.mark.parametrize(("n", "p", "rate"), LAYOUTS)
def test_estimate_is_the_oracles_fixed_point(n, p, rate):
    for seed in range(3):
        x = oracles.normal_data(seed, n, p, rate) * np.arange(1, p + 1) + 10
        em = jax.device_get(normal_em(x, standard_errors=False))
        assert em.status == Status.OK
        assert_allclose(oracles.pack(*oracles.em_step(em.mean, em.cov, x)), oracles.pack(em.mean, em.cov), rtol=1e-7)
        assert_allclose(em.llf, oracles.loglik(em.mean, em.cov, x), rtol=1e-11)
        trace = em.trace[: em.iterations + 1]
        assert (np.diff(trace) >= 0).all()
        assert_allclose(trace[-1], em.llf, rtol=1e-14)


@pytest.mark.parametrize(("n", "p"), [(150, 3), (24, 4)])
def test_information_and_rate_match_finite_differences(n, p):
    x = oracles.normal_data(3, n, p, 0.12)
    x = x[~np.isnan(x).all(1)]
    em = jax.device_get(normal_em(x))
    theta = oracles.pack(em.mean, em.cov)
    information = -oracles.hessian(lambda t: oracles.loglik(*oracles.unpack(t, p), x), theta)
    assert_allclose(em.cov_params, np.linalg.inv(information), rtol=1e-4, atol=1e-6)
    em_map = oracles.jacobian(lambda t: oracles.pack(*oracles.em_step(*oracles.unpack(t, p), x)), theta)
    assert_allclose(em.rate, np.abs(np.linalg.eigvals(em_map)).max(), rtol=1e-4)


def test_plain_steps_are_the_textbooks():
    x = oracles.normal_data(0, 40, 2, 0.3)
    theta = start = np.array([1.0, -1.0]), 2 * np.eye(2)
    for _ in range(3):
        theta = oracles.em_step(*theta, x)
    empty = np.isnan(x).all(1).sum()
    em = normal_em(x, start=start, accelerate=False, max_iterations=3, empty_rows=empty, standard_errors=False)
    assert em.status == Status.NOT_CONVERGED
    assert_allclose(oracles.pack(em.mean, em.cov), oracles.pack(*theta))


def test_a_batch_equals_its_members_and_one_bad_member_harms_no_other():
    xs = oracles.normal_data(0, 120, 3, 0.3, size=(200,))
    xs[7, :, 2] = 2 * xs[7, :, 1]
    xs[8, :, 0] = np.nan
    batch = jax.device_get(jax.vmap(lambda x: normal_em(x, standard_errors=False))(xs))
    assert np.flatnonzero(batch.status).tolist() == [7, 8]
    assert (batch.status[7:9] == Status.NOT_IDENTIFIED).all()
    assert not (np.diff(np.delete(batch.trace, [7, 8], 0)) < 0).any()
    assert_allclose(batch.cov[5], normal_em(xs[5], standard_errors=False).cov, rtol=1e-8)


def test_a_gap_outside_the_listed_columns_is_not_silently_used():
    x = oracles.normal_data(0, 120, 3, 0.3)
    assert normal_em(x, np.array([0, 1]), standard_errors=False).status == Status.NOT_IDENTIFIED


def test_likelihood_under_every_transformation():
    x = oracles.normal_data(0, 30, 3, 0.3)
    x[0] = np.nan
    theta = oracles.pack(np.array([0.1, 0.0, -0.2]), 0.4 + np.diag([0.5, 1.0, 2.0]))
    lower = np.array([[3, 4, 6], [4, 5, 7], [6, 7, 8]])

    def ours(t, x=x):
        return jm.likelihood.normal(t[:3], t[lower], x)

    def slow(t):
        return oracles.loglik(*oracles.unpack(t, 3), x)

    assert_allclose(jax.jit(ours)(theta), slow(theta))
    assert_allclose(jax.jit(jax.grad(ours))(theta), oracles.jacobian(slow, theta), rtol=1e-6)
    assert_allclose(jax.jit(jax.hessian(ours))(theta), oracles.hessian(slow, theta), rtol=1e-4, atol=1e-4)
    assert_allclose(jax.vmap(ours, (None, 0))(theta, x.reshape(2, 15, 3)).sum(), slow(theta))
    assert np.isfinite(jax.jit(jax.grad(ours, 1))(theta, x)).all()
    with pytest.raises(jm.InputError, match="shapes"):
        jm.likelihood.normal(np.zeros(2), np.eye(2), x)
