"""The Gibbs sampler's blocks. experiments/bayes_calibration.py runs every case of the calibration, at a larger size."""

import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxmiss.kernels.bayes import coefficients, sampler
from jaxmiss.kernels.bayes.noise import Noise, with_noise
from jaxmiss.kernels.bayes.problem import Model, Priors
from jaxmiss.kernels.numerics import random
from tests import calibration


@pytest.mark.parametrize("case", ["EH, horseshoe, nested groups", "t, space, level", "Cauchy, gaps in groups"])
def test_simulation_based_calibration(case):
    found = calibration.p_values(calibration.ranks(calibration.CASES[case], 100, 6))
    assert min(found.values()) > 0.01 / len(found), found


def test_the_calibration_notices_a_posterior_that_is_too_narrow():
    rng = np.random.default_rng(0)
    ranks = (rng.normal(size=(100, calibration.KEPT)) * 0.6 < rng.normal(size=(100, 1))).sum(1)
    assert calibration.p_values({"x": ranks})["x"] < 1e-3


def test_gamma_draws():
    def draw(key):
        few = with_noise(Noise.gamma, jax.random.key_data(key), np.repeat([0.05, 0.5, 30.0], 2000))[1]
        return *few.reshape(3, -1), random.many_gammas(key, 1.0, 2001)

    for shape, draws in zip([0.05, 0.5, 30, 1], jax.jit(draw)(jax.random.key(0)), strict=True):
        assert stats.kstest(draws, "gamma", (shape,)).pvalue > 0.01


@pytest.mark.parametrize("k", [7, coefficients.LAPACK_ABOVE + 1])
def test_the_gaussian_draw_is_choleskys(k):
    rng = np.random.default_rng(k)
    x, (target, normals) = rng.normal(size=(k, 3 * k)) * np.geomspace(1e-8, 1e8, k)[:, None], rng.normal(size=(2, k))
    root = np.linalg.cholesky(x @ x.T)
    mean, noise, logdet = jax.jit(coefficients.solve_with_noise)(x @ x.T, target, normals)
    assert_allclose(mean, np.linalg.solve(root.T, np.linalg.solve(root, target)), rtol=1e-7)
    assert_allclose(noise, np.linalg.solve(root.T, normals), rtol=1e-7)
    assert logdet == pytest.approx(2 * np.log(np.diagonal(root)).sum())


def test_no_call_to_lapack_is_batched():
    """Two batched calls at once can wait for each other's threads for ever."""
    model = Model("normal", prior="horseshoe", processes=("gaussian",))
    data = calibration.simulate(np.random.default_rng(0), model)[1]._replace(x=np.ones((70, calibration.N)))
    text = sampler.gibbs.lower(jax.random.key(0), model, data, Priors(), chains=3).as_text()
    operands = re.findall(r"@lapack_.*: \(tensor<([0-9x]+)xf64>", text)
    assert len(operands) >= 4 and all(shape.count("x") == 1 for shape in operands), operands
